"""The one check of each kind of argument: a choice, a whole number, a number and a path."""

import math
import os
from collections.abc import Collection
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeVar

from kitlib._errors import KitError

T = TypeVar("T")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(value == choice for choice in choices):
        raise KitError(f"{name}={value!r} is not valid. Choose from: {', '.join(map(repr, choices))}.")


def check_type(name: str, value: object, kind: type[T], what: str, remedy: str) -> T:
    if not isinstance(value, kind):
        raise KitError(f"`{name}` must be {what}, but it is a {type(value).__name__}. {remedy}")
    return value


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= least and (most is None or number <= most):
            return number
    expected = f"of at least {least}" if most is None else f"from {least} to {most}"
    raise KitError(f"{name}={value!r} is not valid. Give a whole number {expected}.")


def real_number(name: str, value: object, interval: str) -> float:
    """A finite number in an interval that is written as in "[0, 1)"."""
    low, high = (float(end) for end in interval[1:-1].split(","))
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        above = low <= number if interval[0] == "[" else low < number
        below = number <= high if interval[-1] == "]" else number < high
        if math.isfinite(number) and above and below:
            return number
    raise KitError(f"{name}={value!r} is not valid. Give a number in {interval}.")


def local_path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise KitError(f"`{name}` must be a path, but it is a {type(value).__name__}.")
    if "://" in str(value):
        raise KitError(
            f"`{name}` is the address '{value}', and kitlib uses local files only. "
            "Download the data, or on Kaggle use its path under /kaggle/input."
        )
    return Path(value).expanduser()


def as_list(values: Any, single: Any = str) -> list[Any]:
    """One value of the type `single`, or several."""
    return [values] if isinstance(values, single) else list(values)
