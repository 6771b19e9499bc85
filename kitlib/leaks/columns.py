"""Columns that a model must not learn from: those the test set lacks, and those that give the label away."""

import numpy as np
import pandas as pd

from kitlib.data.records.foreign import SHARD_COLUMN
from kitlib.data.tables.table import FOLD, Table, group_keys, label_matrix, target_columns, task_of
from kitlib.tasks.metrics import score

_LEAST_AUC = 0.95
_LEAST_ROWS = 5  # With fewer on one side of a label, any column can separate it by chance.
_PARTS = 5
_BINS = 64
_MOST_LABELS = 128


def training_only_columns(train: Table, test: Table) -> tuple[str, ...]:
    """A column that the test table has, but leaves empty, counts too."""
    filled = {str(name).casefold() for name in test.frame if test.frame[name].notna().any()}
    lacking = (name for name in _feature_columns(train) if str(name).casefold() not in filled)
    return tuple(name for name in lacking if train.frame[name].notna().any())


def predictive_columns(train: Table) -> dict[str, float]:
    """The columns that alone predict the label nearly perfectly, each with its AUC, best first.

    For numbers and grades, the AUC is that of telling the upper half from the lower.
    """
    if train.task is None:
        return {}
    task, labels = task_of(train), label_matrix(train)
    labels = np.column_stack(list(map(_upper_half, labels.T))) if task.scaled else task.decisions(labels)
    fewer = np.minimum(labels.sum(axis=0), (~labels).sum(axis=0))
    commonest = np.sort(np.argsort(-fewer, kind="stable")[:_MOST_LABELS])
    labels = labels[:, commonest[fewer[commonest] >= _LEAST_ROWS]]
    if not labels.size:
        return {}
    groups = pd.factorize(group_keys(train), sort=True)[0]
    parts = np.random.default_rng(0).permutation(groups.max() + 1)[groups] % _PARTS
    found = {}
    for name in _feature_columns(train):
        aucs = _aucs(train.frame[name], labels, parts)
        auc = max(aucs) if train.task in ("multilabel", "regression") else float(np.mean(aucs))
        if auc >= _LEAST_AUC:
            found[name] = auc
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def _upper_half(values: np.ndarray) -> np.ndarray:
    """Those at the median go to the side that leaves the halves more even."""
    middle = np.median(values)
    return min(values > middle, values >= middle, key=lambda half: abs(half.mean() - 0.5))


def _feature_columns(table: Table) -> list[str]:
    roles = {table.id, FOLD, SHARD_COLUMN, *(target_columns(table) if table.task else ())}
    return [name for name in table.frame if name not in roles]


def _aucs(column: pd.Series, labels: np.ndarray, parts: np.ndarray) -> list[float]:
    """How well the column predicts each label: as categories, or as a number if that does better."""
    present = column.notna().to_numpy()
    numbers = None
    if column.dtype.kind in "iuf" and present.any():
        ranks = column.rank().fillna((present.sum() + 1) / 2)
        numbers = ranks.to_numpy(dtype="float64")
        if column.dtype.kind != "f" and column.is_unique and np.ptp(column.dropna().to_numpy()) < len(column):
            return [0.5]  # A running number is an id, even where the table is sorted by its label.
        many = column.nunique() > 4 * _BINS
        codes = pd.factorize(numbers * _BINS // len(numbers) if many else numbers)[0]
    else:
        codes = pd.factorize(column.astype(str))[0]
    codes = np.where(present, codes + 1, 0)

    aucs = []
    for label in labels.T:
        auc = score(label, _held_out_rates(codes, label, parts))
        if numbers is not None:
            direct = score(label, numbers)
            auc = max(auc, direct, 1 - direct)
        aucs.append(auc)
    return aucs


def _held_out_rates(codes: np.ndarray, label: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """The label's rate for each row's value among other groups, so that memorising ids earns nothing."""
    cells, shape = parts * (codes.max() + 1) + codes, (_PARTS, codes.max() + 1)
    rows = np.bincount(cells, minlength=np.prod(shape)).reshape(shape)
    hits = np.bincount(cells, label, rows.size).reshape(shape)
    rows, hits = rows.sum(axis=0) - rows, hits.sum(axis=0) - hits
    # An unseen value gets the rate of all rows that have a value: being filled in can be the leak.
    usual = hits[:, 1:].sum(axis=1, keepdims=True) / np.maximum(rows[:, 1:].sum(axis=1, keepdims=True), 1)
    return np.where(rows > 0, hits / np.maximum(rows, 1), usual)[parts, codes]
