"""One column across the training and the test table: whether training covers the test rows' values."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from kitlib._errors import some
from kitlib.data.tables.cells import as_text
from kitlib.data.tables.labels import meaning_of

STUB_ROWS = 20  # A shorter test table stands in for a hidden one, and its shares mean nothing.
_CHANCE = 0.01
_STRAYS = 0.1  # The share of test rows that may have new values, beyond the share that validation meets.
_SHIFT = 0.2  # The share of test rows that may have moved within the training values.
_LOST = 0.2  # The share of the variance that rounding may take.
_MOST_DECIMALS = 3
_COMPARED = 20_000


class Shortfall(NamedTuple):
    """How the test rows differ. If it is `severe`, a score with the column is false."""

    reason: str
    severe: bool


class Values:
    """`ours` is the column in training, and `theirs` in the test table, if that has it.

    `draws` counts the test table's groups, since the rows of one say little more than a single row.
    """

    def __init__(self, ours: pd.Series, theirs: pd.Series | None, draws: int) -> None:
        self.ours = ours
        self.theirs = theirs
        self.is_number = pd.api.types.is_numeric_dtype(ours)
        self.is_stub = theirs is not None and len(theirs) < STUB_ROWS
        self.draws = draws

    @cached_property
    def numbers(self) -> np.ndarray:
        return _numbers(self.ours)

    @cached_property
    def is_fractional(self) -> bool:
        return self.is_number and bool((np.floor(self.numbers) < self.numbers).any())

    @cached_property
    def _codes(self) -> tuple[np.ndarray, np.ndarray]:
        theirs = self.ours.iloc[:0] if self.theirs is None else self.theirs
        if self.is_number:
            codes = pd.factorize(np.concatenate([self.numbers, _numbers(theirs)]))[0]
        else:
            cells = np.concatenate([self.ours.to_numpy(object), theirs.to_numpy(object)])
            codes = _codes_by_meaning(pd.Series(cells, dtype=object), len(self.ours))
        return codes[: len(self.ours)], codes[len(self.ours) :]

    @property
    def codes(self) -> np.ndarray:
        """A number for each training row's value, however it is spelled. -1 is a gap."""
        return self._codes[0]

    @cached_property
    def count(self) -> int:
        """Of the different values in training."""
        return int(self.codes.max()) + 1

    @cached_property
    def test_count(self) -> int:
        """Of the different values in the test table."""
        return len(pd.unique(self._filled_test_codes))

    @cached_property
    def _filled_test_codes(self) -> np.ndarray:
        return self._codes[1][self._codes[1] >= 0]

    @cached_property
    def new_share(self) -> float:
        """Of the test rows that have a value, those whose value training lacks."""
        return float((self._filled_test_codes >= self.count).mean()) if self.test_count else 0.0

    def shared_share(self, units: np.ndarray) -> float:
        """Of the training rows that have a value, those whose value another unit has too."""
        filled = self.codes >= 0
        codes = self.codes[filled]
        any_unit = np.zeros(self.count, "int64")
        any_unit[codes] = units[filled]
        is_shared = np.bincount(codes, units[filled] != any_unit[codes]) > 0
        return float(is_shared[codes].mean()) if len(codes) else 0.0

    def is_new(self, units: np.ndarray) -> bool:
        """Whether the test rows bring more new values than a held-out unit does."""
        if self.new_share == 1 and not self.is_number:
            return True
        return self._exceeds(self.new_share, 1 - self.shared_share(units) + _STRAYS)

    def shortfall(self, units: np.ndarray) -> Shortfall | None:
        """None if training covers the test rows. The rows of each of the `units` stay in one fold."""
        if self.theirs is None:
            return Shortfall("exists in training only", True)
        if self.theirs.isna().all():
            is_filled = self.ours.notna().any()
            return Shortfall("is filled in training only", not self.is_stub) if is_filled else None
        if not self.count:
            return Shortfall("is empty in training", False)
        if self.is_number and (found := self._beyond_the_numbers(self.theirs)):
            return found
        if self.is_new(units) and (self.new_share == 1 or not self.is_stub):
            # A model can tell where a new number lies, unless the numbers are only names.
            severe = self.new_share > (0.9 if self.is_number else 0.5)
            return Shortfall(
                f"has values that training lacks in {self.new_share:.0%} of the test rows", severe
            )
        if self.is_stub:
            return None
        found = self._placeholder(self.theirs) or self._shift(self.theirs)
        if found and (rounded := self._rounded_as(self.theirs)):
            return rounded._placeholder(self.theirs) or rounded._shift(self.theirs)
        return found

    def _rounded_as(self, theirs: pd.Series) -> "Values | None":
        """With as few decimals in training as the test table was saved with, if that loses little."""
        if not self.is_fractional or self.test_count < 2:  # A single value is a placeholder.
            return None
        numbers = _finite(_numbers(theirs))
        for decimals in range(_MOST_DECIMALS + 1):
            if (numbers.round(decimals) == numbers).all():
                rounded = self.numbers.round(decimals)
                is_close = np.nanvar(self.numbers - rounded) <= _LOST * np.nanvar(self.numbers)
                return Values(pd.Series(rounded), theirs, self.draws) if is_close else None
        return None

    def _exceeds(self, share: float, expected: float) -> bool:
        """Whether chance cannot explain that so many test rows are of a kind."""
        from scipy.special import bdtrc

        seen = round(share * self.draws)
        return share > expected and bool(bdtrc(seen - 1, self.draws, expected) < _CHANCE)

    def _beyond_the_numbers(self, theirs: pd.Series) -> Shortfall | None:
        words = theirs[pd.to_numeric(theirs, errors="coerce").isna() & theirs.notna()]
        if len(words):
            examples = some(map(repr, words.unique()), 3)
            return Shortfall(f"holds numbers in training, but in the test table also {examples}", True)
        numbers = _finite(_numbers(theirs))
        low = np.nanmin(self.numbers)
        high = np.nanmax(self.numbers)
        outside = np.count_nonzero((numbers < low) | (numbers > high)) / max(len(numbers), 1)
        if outside == 1 or (not self.is_stub and self._exceeds(outside, _STRAYS)):
            reason = f"lies outside training's range, {low:g} to {high:g}, in {outside:.0%} of the test rows"
            return Shortfall(reason, bool(outside > 0.5))
        return None

    def _placeholder(self, theirs: pd.Series) -> Shortfall | None:
        """A value, or a gap, that stands in the test table where training has other values."""
        width = max(codes.max() for codes in self._codes) + 2
        usual, found = (np.bincount(codes + 1, minlength=width) / len(codes) for codes in self._codes)
        replaced = (found - usual) / np.maximum(1 - usual, 1e-9)
        code = replaced.argmax()
        if not self._exceeds(found[code], usual[code] + _SHIFT * (1 - usual[code])):
            return None
        cell = theirs.iloc[np.argmax(self._codes[1] + 1 == code)] if code else "empty"
        reason = f"is {cell} in {found[code]:.0%} of the test rows, and in {usual[code]:.0%} in training"
        return Shortfall(reason, bool(replaced[code] > 0.5))

    def _shift(self, theirs: pd.Series) -> Shortfall | None:
        """By Kolmogorov and Smirnov's distance."""
        if not self.is_number or not self.test_count:
            return None
        sides = [_finite(numbers) for numbers in (self.numbers, _numbers(theirs))]
        sides = [np.sort(side[:: len(side) // _COMPARED + 1]) for side in sides]
        steps = np.sort(np.concatenate(sides))
        usual, found = (side.searchsorted(steps, "right") / len(side) for side in sides)
        distance = np.abs(usual - found).max()
        by_chance = 1.95 * np.sqrt(1 / len(sides[0]) + 1 / min(len(sides[1]), self.draws))
        if distance < max(_SHIFT, by_chance):
            return None
        ours, others = map(np.median, sides)
        reason = f"is shifted in the test table: its median is {others:g} there, and {ours:g} in training"
        return Shortfall(reason, bool(distance > 0.5))


def _numbers(cells: pd.Series) -> np.ndarray:
    numbers = pd.to_numeric(cells, errors="coerce").to_numpy("float64", na_value=np.nan)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _finite(numbers: np.ndarray) -> np.ndarray:
    return numbers[np.isfinite(numbers)]


def _codes_by_meaning(cells: pd.Series, training_rows: int) -> np.ndarray:
    """Numbered in the order of their first rows, so that those of training come first."""
    try:
        codes, spellings = pd.factorize(cells)
    except TypeError:  # Cells that hold lists.
        codes, spellings = pd.factorize(as_text(cells))
    if codes[:training_rows].max() + 1 == training_rows:  # Names of rows, which are not worth the time.
        return codes
    meanings = pd.factorize(np.array(list(map(meaning_of, spellings)), dtype=object))[0]
    return np.append(meanings, -1)[codes]
