"""The errors and warnings that users see, and the wording they share."""

import json
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice


class KitError(Exception):
    """The base of every error that a user's input can cause. It names the cause and the remedy."""


class MissingPackage(KitError):
    """The input may well be sound, so it is neither skipped nor filled in."""


class KitWarning(UserWarning):
    """Something the user should know, which does not stop the work."""


class SeveralReadings(KitError):
    """The data can be read in several ways. Each of `readings` holds the settings that choose one."""

    def __init__(self, doubt: str, readings: Sequence[Mapping[str, object]] = ()) -> None:
        self.doubt = doubt
        self.readings = readings
        options = (" with ".join(setting(*item) for item in reading.items()) for reading in readings)
        super().__init__(f"{doubt} Pass {' or '.join(options)}." if readings else doubt)


Speller = Callable[[str, object], str]
_spellers: list[Speller] = []  # Not a context variable, which the threads that read images would not see.


def setting(name: str, value: object = ...) -> str:
    """A setting that a message asks for, as its reader gives it: an argument, a flag or a key of LAYOUT.

    >>> setting("task", "ordinal"), setting("case")
    ('task="ordinal"', 'case=')
    """
    if _spellers:
        return _spellers[0](name, value)
    return f"{name}=" if value is ... else f"{name}={as_code(value)}"


def in_python(advice: str, otherwise: str = "") -> str:
    """Advice that only a caller of the library can follow."""
    return otherwise if _spellers else advice


def as_code(value: object) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


@contextmanager
def spelling_settings(speller: Speller) -> Iterator[None]:
    """Within it, messages spell settings in this way. The outermost speller is the one that the user sees."""
    _spellers.append(speller)
    try:
        yield
    finally:
        _spellers.pop()


def warn(message: str) -> None:
    """Point at the user's own line, however deep in the kit the cause was found."""
    level = 1
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package = frame.f_globals.get("__name__", "").split(".")[0]
        if package not in ("kitlib", "functools", "contextlib"):
            break
        level += 1
    warnings.warn(message, KitWarning, stacklevel=level)


def some(items: Iterable[object], limit: int = 5) -> str:
    """Name the first few items.

    >>> some(range(8), limit=3)
    '0, 1, 2 and 5 more'
    """
    rest = iter(items)
    shown = ", ".join(str(item) for item in islice(rest, limit))
    hidden = sum(1 for _ in rest)
    return f"{shown} and {hidden:,} more" if hidden else shown
