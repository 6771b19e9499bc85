"""The one reading of a table's other columns: each is an input, a group or neither, for a reason."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from kitlib._errors import KitError
from kitlib.data.records.foreign import SHARD_COLUMN
from kitlib.data.tables.cells import check_categories
from kitlib.data.tables.table import FOLD, Table, take, target_columns
from kitlib.leaks.coverage import STUB_ROWS, Values
from kitlib.leaks.giveaways import is_copy_of_label, predictive_among
from kitlib.leaks.groups import Groups, find_groups, units_of

INPUT = "input"
GROUP = "group"
NEITHER = "left out"
NAMES_ROWS = "is text that differs from row to row"
_SAMPLED_ROWS = 50_000


class Column(NamedTuple):
    """`reason` continues the column's name. A column that `misleads` is refused even if it is asked for."""

    kind: str
    use: str
    reason: str
    misleads: bool = False


class Reading(NamedTuple):
    columns: dict[str, Column]
    groups: Groups

    def used_as(self, use: str) -> list[str]:
        return [name for name, column in self.columns.items() if column.use == use]


def other_columns(table: Table) -> list[str]:
    """Those that have no role."""
    roles = {table.id, table.group, table.case, table.weight, FOLD, SHARD_COLUMN, *target_columns(table)}
    return [name for name in table.frame if name not in roles]


def values_in(ours: pd.DataFrame, test: Table | None, group: str | None) -> dict[str, Values]:
    """Each of these training columns, beside the test table's. `group` is the training table's."""
    theirs = pd.DataFrame() if test is None else test.frame
    draws = _draws(test, group)
    return {name: Values(ours[name], theirs.get(name), draws) for name in ours}


def _draws(test: Table | None, group: str | None) -> int:
    """How many groups or cases the test table has, or else rows."""
    if test is None:
        return 0
    units = (test.frame[name] for name in (test.case, group) if name in test.frame)
    return min((cells.nunique() + cells.isna().sum() for cells in units), default=len(test))


def read_columns(train: Table, test: Table | None, names: Sequence[str], folds: int | None = None) -> Reading:
    """Read these columns. Groups are looked for among them only if the number of `folds` is given."""
    values = values_in(train.frame[list(names)], test, train.group)
    # Of a long table's measurements, some rows say enough.
    sampled = np.arange(0, len(train), len(train) // _SAMPLED_ROWS + 1)
    measured = [name for name in names if len(sampled) < len(train) and values[name].is_fractional]
    whole = {name: column for name, column in values.items() if name not in measured}
    groups = Groups(units_of(train)) if folds is None else find_groups(train, whole, folds)
    group = train.group or next(iter(groups.kept), None)
    sample = take(train, sampled) if measured else train
    values |= values_in(sample.frame[measured], test, group)
    draws = _draws(test, group)
    columns = {}
    for name, column in values.items():
        column.draws = draws
        kind = "numbers" if column.is_number else "categories"
        table, units = (sample, groups.units[sampled]) if name in measured else (train, groups.units)
        if name in groups.kept:
            columns[name] = Column(kind, GROUP, _why_grouped(column), misleads=True)
        elif objection := _objection(column, table, units):
            columns[name] = Column(kind, NEITHER, *objection)
        else:
            columns[name] = Column(kind, INPUT, "has test values that training covers")
    return Reading(columns, groups)


def without_suspects(reading: Reading, train: Table) -> Reading:
    """For work that nobody watches: only the user knows whether such a column comes before the label."""
    columns = dict(reading.columns)
    for name, auc in predictive_among(train, reading.used_as(INPUT)).items():
        reason = f"predicts the label nearly perfectly (AUC {auc:.3f})"
        columns[name] = Column(columns[name].kind, NEITHER, reason)
    return Reading(columns, reading.groups)


def _why_grouped(column: Values) -> str:
    if column.test_count and column.new_share:
        return f"has values that repeat, and new ones in {column.new_share:.0%} of the test rows"
    return "has values that repeat, and the test table does not show that it shares them"


def _objection(column: Values, train: Table, units: np.ndarray) -> tuple[str, bool] | None:
    """Why the column is no input, and whether it would mislead."""
    shortfall = column.shortfall(units)
    if column.test_count and is_copy_of_label(column.codes, train):
        return "gives the label away", True
    rows = len(train)
    is_text = not column.is_number
    if is_text and column.test_count and column.count > max(rows / 2, STUB_ROWS):
        return NAMES_ROWS, True
    if shortfall:
        return shortfall
    if column.count + (column.codes < 0).any() < 2:
        return "is the same in every row", False
    if column.ours.dtype.kind in "iu" and column.count == _examples(train):
        return "numbers the rows", False
    try:
        check_categories(column.ours)
    except KitError:
        return "holds numbers among words", False
    if is_text and column.count**2 > max(rows, STUB_ROWS**2):
        return f"has {column.count:,} values, with too few rows of each to learn from", False
    return None


def _examples(train: Table) -> int:
    return len(train) if train.case is None else train.frame[train.case].nunique()
