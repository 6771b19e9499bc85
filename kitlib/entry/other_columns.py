"""What `baseline` makes of the table's other columns: inputs, groups, and finer classes to learn."""

from contextlib import suppress
from dataclasses import replace

import pandas as pd

from kitlib._errors import KitError
from kitlib.data.records.foreign import SHARD_COLUMN
from kitlib.data.tables.table import FOLD, Table, label_matrix, target_columns
from kitlib.inputs.metadata import Encoder, as_word, column_sizes
from kitlib.leaks.report import Audit
from kitlib.scoring.combining.trees import choose_features

_MOST_CATEGORIES = 50
_MOST_FINER_CLASSES = 12
_LEAST_REPEATED = 0.05  # The share of examples that repeat a value, for a column to be a group.


def safe_columns(train: Table, test: Table | None, report: Audit) -> list[str]:
    """Those that the test set has too, that name no row, and that do not give the label away."""
    barred = {*report.predictive_columns, *report.training_only_columns}
    safe = []
    for name in (name for name in _without_a_role(train) if name not in barred):
        cells = train.frame[name]
        serial = cells.dtype.kind in "iu" and cells.nunique() == train.frame[train.case or train.id].nunique()
        many = not pd.api.types.is_numeric_dtype(cells) and cells.nunique() > _MOST_CATEGORIES
        if serial or many or cells.nunique(dropna=False) < 2 or test is None:
            continue
        with suppress(KitError):  # What a stack or a model would refuse.
            choose_features(train, test, [], [name], relative=False)
            Encoder.fit(train.frame, column_sizes(train.frame, [name])).encode(test.frame)
            safe.append(name)
    return safe


def with_likely_group(train: Table, test: Table | None) -> Table:
    """Where a column's values repeat but never occur in the test set, the host has split by it."""
    if train.group or test is None:
        return train
    examples, found = train.frame.drop_duplicates(train.case or train.id), {}
    for name in (name for name in _without_a_role(train) if name in test.frame):
        cells, theirs = examples[name].dropna(), test.frame[name].dropna()
        if cells.dtype.kind != "f" and cells.nunique() > _MOST_CATEGORIES and len(theirs) > _MOST_CATEGORIES:
            apart = not theirs.astype(str).isin(cells.astype(str)).any()
            if apart and cells.duplicated().mean() >= _LEAST_REPEATED:
                found[name] = cells.nunique()
    return replace(train, group=min(found, key=found.__getitem__)) if found else train


def finer_target(train: Table, report: Audit) -> dict[str, str]:
    """The settings to learn a column that divides the negatives, as a diagnosis does."""
    labels = label_matrix(train)[:, 0]
    for name in report.training_only_columns if train.task == "binary" else ():
        cells = train.frame[name]
        is_usable = cells.notna().all() and 2 < cells.nunique() <= _MOST_FINER_CLASSES
        if is_usable and ((cells == (positive := cells.iloc[labels.argmax()])) == labels).all():
            return {"train_target": name, "positive_class": as_word(positive)}
    return {}


def _without_a_role(table: Table) -> list[str]:
    roles = {table.id, table.group, table.case, table.slot, table.weight, FOLD, SHARD_COLUMN}
    return [name for name in table.frame if name not in {*roles, *target_columns(table)}]
