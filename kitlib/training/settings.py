"""Checks and JSON forms shared by the frozen settings classes."""

import difflib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, Self

from kitlib._errors import KitError


@dataclass(frozen=True)
class StoredFunction:
    """A user's function, of which a stored Config keeps only the name."""

    name: str

    def __call__(self, *args: Any) -> Any:
        raise KitError(
            f"This Config came from a file, which keeps only the name of your function '{self.name}'. "
            f"Pass it again, as in config.replace(backbone={self.name}), or augment= or loss=."
        )


def function_name(function: Callable[..., Any]) -> str:
    if isinstance(function, StoredFunction):
        return function.name
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


class Settings:
    """The base of a frozen dataclass that validates itself in `__post_init__`."""

    def __new__(cls, *args: Any, **settings: Any) -> Self:
        names = list(cls.__dataclass_fields__)  # type: ignore[attr-defined]
        for unknown in (name for name in settings if name not in names):
            close = difflib.get_close_matches(unknown, names, 1)
            hint = f"Did you mean {close[0]!r}? " if close else ""
            raise KitError(f"{cls.__name__} has no setting {unknown!r}. {hint}It has: {', '.join(names)}.")
        return super().__new__(cls)

    def replace(self, **changes: Any) -> Self:
        """A copy with these settings changed."""
        return type(self)(**{**self._values(), **changes})

    def to_dict(self) -> dict[str, Any]:
        """The settings as JSON values. A function becomes its name."""
        return {name: _plain(value) for name, value in self._values().items()}

    def __repr__(self) -> str:
        defaults = {field.name: field.default for field in fields(self)}  # type: ignore[arg-type]
        changed = (
            f"{name}={function_name(value) if callable(value) else repr(value)}"
            for name, value in self._values().items()
            if value != defaults[name]
        )
        return f"{type(self).__name__}({', '.join(changed)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.to_dict() == other.to_dict()

    def __hash__(self) -> int:
        return hash(tuple(value for value in self.to_dict().values() if not isinstance(value, dict | list)))

    def _values(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _check_numbers(
        self, names: str, interval: str, *, whole: bool = False, optional: bool = False
    ) -> None:
        """Hold each of `names` to an interval written as in "[0, 1)"."""
        for name in names.split():
            if (value := getattr(self, name)) is not None or not optional:
                self._set(name, checked_number(name, value, interval, whole=whole))

    def _check_switches(self, names: str) -> None:
        for name in names.split():
            if not isinstance(getattr(self, name), bool):
                raise KitError(f"{name}={getattr(self, name)!r} is not valid. Choose from: True, False.")


def checked_number(name: str, value: Any, interval: str, *, whole: bool = False) -> Any:
    low, high = (float(end) for end in interval[1:-1].split(","))
    valid = (
        isinstance(value, Integral if whole else Real)
        and not isinstance(value, bool)
        and math.isfinite(value)
        and (low <= float(value) if interval[0] == "[" else low < float(value))
        and (float(value) <= high if interval[-1] == "]" else float(value) < high)
    )
    if not valid:
        raise KitError(f"{name}={value!r} is not valid. Give a {'whole ' * whole}number in {interval}.")
    return int(value) if whole else float(value)


def restore_function(value: Any) -> Any:
    if isinstance(value, Mapping) and set(value) == {"function"}:
        return StoredFunction(value["function"])
    return value


def _plain(value: Any) -> Any:
    if isinstance(value, Settings):
        return value.to_dict()
    if callable(value):
        return {"function": function_name(value)}
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, tuple) else value
