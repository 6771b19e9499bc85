"""Checks of arguments that several functions of this package share."""

import os
from numbers import Integral
from pathlib import Path

from kitlib._errors import KitError


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= least and (most is None or number <= most):
            return number
    expected = f"of at least {least}" if most is None else f"from {least} to {most}"
    raise KitError(f"{name}={value!r} is not valid. Pass a whole number {expected}.")


def local_path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise KitError(f"`{name}` must be a path, but it is a {type(value).__name__}.")
    if "://" in str(value):
        raise KitError(
            f"`{name}` is the address '{value}', and kitlib uses local files only. "
            "Download the data, or on Kaggle use its path under /kaggle/input."
        )
    return Path(value).expanduser()
