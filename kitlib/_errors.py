"""The errors and warnings that users see, and the wording they share."""

import sys
import traceback
import warnings
from collections.abc import Iterable
from itertools import islice, takewhile


class KitError(Exception):
    """The base of every error that a user's input can cause. It names the cause and the remedy."""


class KitWarning(UserWarning):
    """Something the user should know, which does not stop the work."""


def warn(message: str) -> None:
    """Point at the user's own line, however deep in the kit the cause was found."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    inside = takewhile(lambda name: name.split(".")[0] in ("kitlib", "functools", "contextlib"), modules)
    warnings.warn(message, KitWarning, stacklevel=1 + sum(1 for _ in inside))


def some(items: Iterable[object], limit: int = 5) -> str:
    """Name the first few items.

    >>> some(range(8), limit=3)
    '0, 1, 2 and 5 more'
    """
    rest = iter(items)
    shown = ", ".join(str(item) for item in islice(rest, limit))
    hidden = sum(1 for _ in rest)
    return f"{shown} and {hidden:,} more" if hidden else shown
