"""Checks and JSON forms shared by the frozen settings classes."""

import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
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
        """Change some settings.

        Args:
            changes: The new values, by name.

        Returns:
            A copy, which is checked anew.

        >>> kit.Config().replace(epochs=3)
        Config(epochs=3)
        """
        return type(self)(**{**self._values(), **changes})

    def to_dict(self) -> dict[str, Any]:
        """Every setting.

        Returns:
            A dict of JSON values. A function becomes its name.

        >>> kit.Config().to_dict()["epochs"]
        12
        """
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

    def _check_numbers(self, names: str, check: Callable[..., float], *bounds: object) -> None:
        """None is accepted where it is the default."""
        for name in names.split():
            if (value := getattr(self, name)) is not None or getattr(type(self), name) is not None:
                self._set(name, check(name, value, *bounds))

    def _check_switches(self, names: str) -> None:
        for name in names.split():
            if not isinstance(getattr(self, name), bool):
                raise KitError(f"{name}={getattr(self, name)!r} is not valid. Choose from: True, False.")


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
