"""Finding the columns whose rows must stay in one fold, as a patient's must."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from kitlib.data.folds import spans_folds, strata_of
from kitlib.data.tables.table import FOLD, Table, fold_numbers, group_keys, label_matrix, linked, task_of
from kitlib.leaks.coverage import Values

_LEAST_SHARED = 0.05  # Of the rows, for a column's values to count as repeated.
_ALL_NEW = 0.9
_LEAST_TIE = 0.1
_LARGEST_GROUP = 1.5  # In folds.
_SPREAD_LABELS = 0.8  # The share of the labels whose classes every fold must be able to have.


@dataclass
class Groups:
    """`units` numbers the sets of rows that stay together, once the columns in `kept` are kept whole.

    The values of a column in `split` say much about the label, but the folds do not keep them together.
    """

    units: np.ndarray
    kept: list[str] = field(default_factory=list)
    split: list[str] = field(default_factory=list)


def units_of(table: Table) -> np.ndarray:
    """A number for each row, which is equal within a group and within a case."""
    if table.group is not None:
        return pd.factorize(group_keys(table))[0]
    return np.arange(len(table)) if table.case is None else pd.factorize(table.frame[table.case])[0]


def find_groups(table: Table, columns: Mapping[str, Values], folds: int) -> Groups:
    """Values that repeat, and are new in the test table or absent from it, stay in one fold.

    A table without a group takes the likeliest such column. Any further one counts only if its values share
    their labels.
    """
    groups = Groups(units_of(table))
    labels = _Labels(table, folds)
    left = {} if table.group == table.id else dict(columns)
    while left := {name: values for name, values in left.items() if _may_be_group(values, groups.units)}:
        ties = {name: labels.tie(_names(values), groups.units) for name, values in left.items()}
        name = _likeliest(left, ties)
        values = left.pop(name)
        is_first = table.group is None and not groups.kept
        is_plain = _is_all_new(values) or not (_is_in_test(values) or values.is_fractional)
        if not ties[name] and not (is_first and is_plain):
            continue
        joined = _joined(groups.units, _names(values))
        if labels.can_be_dealt(joined) and not _own_folds_split(table, joined):
            groups.units = joined
            groups.kept.append(name)
        elif ties[name] and (_is_in_test(values) or labels.can_be_dealt(_alone(values))):
            groups.split.append(name)
    return groups


def _is_in_test(values: Values) -> bool:
    """A single value in all test rows is a placeholder, and says no more than a missing column does."""
    return values.test_count > 1


def _is_all_new(values: Values) -> bool:
    return _is_in_test(values) and values.new_share > _ALL_NEW and not values.is_fractional


def _may_be_group(values: Values, units: np.ndarray) -> bool:
    if values.count < 2 or values.shared_share(units) < _LEAST_SHARED:
        return False
    if not values.test_count or values.is_new(units):
        return True
    if values.is_number:
        return values.new_share == 1 and not values.is_fractional
    # A stub may be copied from training, and so cannot show that the hidden rows have known values.
    return values.is_stub and values.count**2 > len(units)


def _likeliest(columns: Mapping[str, Values], ties: Mapping[str, float]) -> str:
    """The widest column by which the host has split, or else the one that says most about the labels."""
    if new := [name for name, values in columns.items() if _is_all_new(values)]:
        return min(new, key=lambda name: columns[name].count)
    return max(
        columns, key=lambda name: (not columns[name].is_fractional, round(ties[name], 1), columns[name].count)
    )


def _names(values: Values) -> np.ndarray:
    """Each row's value as a number. As in `group_keys`, a gap and -1 name no group."""
    return np.where(values.ours.isin((-1, "-1")), -1, values.codes)


def _alone(values: Values) -> np.ndarray:
    return _joined(np.arange(len(values.codes)), _names(values))


def _joined(units: np.ndarray, names: np.ndarray) -> np.ndarray:
    named = names >= 0
    first_name = units.max() + 1
    return linked(units[named], first_name + names[named], first_name + names.max() + 1)[units]


def _own_folds_split(table: Table, units: np.ndarray) -> bool:
    return FOLD in table.frame and spans_folds(units, fold_numbers(table))


@dataclass
class _Labels:
    table: Table
    folds: int

    @cached_property
    def _matrix(self) -> sparse.csr_array:
        if not task_of(self.table).scaled:
            return strata_of(self.table).astype("float64")
        numbers = label_matrix(self.table).astype("float64")
        return sparse.csr_array((numbers - numbers.mean(axis=0)) / numbers.std(axis=0).clip(1e-12))

    def tie(self, names: np.ndarray, units: np.ndarray) -> float:
        """The correlation of the labels of two units that share a value. 0 if it is slight, or chance."""
        is_first = ~pd.Series(units * (names.max() + 1) + names).where(names >= 0).duplicated().to_numpy()
        rows = np.flatnonzero(is_first & (names >= 0))
        sizes = np.bincount(names[rows]).astype("float64")
        pairs = sizes @ (sizes - 1)
        if not pairs:
            return 0.0
        labels = self._matrix[rows]
        sums = _sums_by(names[rows], labels)
        mean = labels.mean(axis=0)
        squares = labels.power(2).sum()
        products = sums.power(2).sum() - squares - 2 * (sizes - 1) @ (sums @ mean) + pairs * mean @ mean
        correlation = products / pairs / max(squares / len(rows) - mean @ mean, 1e-12)
        return float(correlation) if correlation > max(_LEAST_TIE, 4 * np.sqrt(2 / pairs)) else 0.0

    def can_be_dealt(self, units: np.ndarray) -> bool:
        """Whether these units make even folds that have the classes. Those of a diagnosis do not."""
        sizes = np.bincount(units)
        if np.count_nonzero(sizes) < self.folds or sizes.max() > _LARGEST_GROUP * len(units) / self.folds:
            return False
        if task_of(self.table).scaled:
            return True
        counts = _sums_by(units, self._matrix)
        is_spread = (counts > 0).sum(axis=0) >= self.folds
        if self.table.task == "binary":
            return bool(is_spread.all() and (counts.toarray()[:, 0] < sizes).sum() >= self.folds)
        return bool(counts.sum(axis=0) @ is_spread >= _SPREAD_LABELS * counts.sum())


def _sums_by(keys: np.ndarray, rows: sparse.csr_array) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(keys)), (keys, np.arange(len(keys))))) @ rows
