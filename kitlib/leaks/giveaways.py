"""Columns that a model must not learn from: those the test set lacks, and those that give the label away."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from kitlib.data.records.foreign import SHARD_COLUMN
from kitlib.data.tables.table import FOLD, Table, group_keys, label_matrix, take, target_columns, task_of
from kitlib.tasks.metrics import score

_LEAST_AUC = 0.95
_LEAST_ROWS = 5  # With fewer on one side of a label, any column can separate it by chance.
_PARTS = 5
_BINS = 64
_MOST_LABELS = 128
_SAMPLED_ROWS = 20_000
_SAMPLED_LABELS = 8


def training_only_columns(train: Table, test: Table) -> tuple[str, ...]:
    """The columns that the training table fills, and that the test table lacks or leaves empty."""
    filled = {str(name).casefold() for name in test.frame if test.frame[name].notna().any()}
    lacking = (name for name in _feature_columns(train) if str(name).casefold() not in filled)
    return tuple(name for name in lacking if train.frame[name].notna().any())


def is_copy_of_label(codes: np.ndarray, train: Table) -> bool:
    """Whether a few values, here as numbers from -1, each come with a single label."""
    count = codes.max() + 1 + (codes < 0).any()
    if not 1 < count <= len(codes) / 10:
        return False
    any_row = np.zeros(codes.max() + 2, "int64")
    any_row[codes] = np.arange(len(codes))
    labels = (train.frame[name].to_numpy() for name in target_columns(train))
    return any((cells == cells[any_row[codes]]).all() and (cells != cells[0]).any() for cells in labels)


def predictive_among(train: Table, names: Sequence[str]) -> dict[str, float]:
    """`predictive_columns` for these columns. A long table is judged by a sample."""
    if not names:
        return {}
    roles = filter(None, [train.id, train.group, train.case, *target_columns(train)])
    table = replace(train, frame=train.frame[list(dict.fromkeys([*roles, *names]))])
    most_labels = _MOST_LABELS
    if len(table) > _SAMPLED_ROWS:
        most_labels = _SAMPLED_LABELS
        rows = np.arange(len(table))
        # Each side of a binary target has its own sample, since one may be rare.
        is_positive = label_matrix(table)[:, 0] > 0.5 if table.task == "binary" else rows < 0
        sides = (rows[is_positive], rows[~is_positive])
        table = take(table, np.concatenate([side[:: len(side) // _SAMPLED_ROWS + 1] for side in sides]))
    return {name: auc for name, auc in predictive_columns(table, most_labels).items() if name in names}


def predictive_columns(train: Table, most_labels: int = _MOST_LABELS) -> dict[str, float]:
    """The columns that alone predict the label nearly perfectly, each with its AUC, best first.

    For numbers and grades, the AUC is that of telling the upper half from the lower.
    """
    if train.task is None:
        return {}
    task = task_of(train)
    labels = label_matrix(train)
    if task.scaled:
        labels = np.column_stack([_upper_half(values) for values in labels.T])
    else:
        labels = task.decisions(labels)
    rarer_side = np.minimum(labels.sum(axis=0), (~labels).sum(axis=0))
    commonest = np.sort(np.argsort(-rarer_side, kind="stable")[:most_labels])
    usable = commonest[rarer_side[commonest] >= _LEAST_ROWS]
    labels = labels[:, usable]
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
    """A mask of the values above the median. Those at it go to the side that leaves the halves more even."""
    middle = np.median(values)
    return min(values > middle, values >= middle, key=lambda half: abs(half.mean() - 0.5))


def _feature_columns(table: Table) -> list[str]:
    targets = target_columns(table) if table.task else []
    roles = {table.id, FOLD, SHARD_COLUMN, *targets}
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
        has_many_values = column.nunique() > 4 * _BINS
        bins = numbers * _BINS // len(numbers) if has_many_values else numbers
        codes = pd.factorize(bins)[0]
    else:
        codes = pd.factorize(column.astype(str))[0]
    codes = np.where(present, codes + 1, 0)  # Code 0 stands for a missing value.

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
    values = codes.max() + 1
    shape = (_PARTS, values)
    cells = parts * values + codes
    rows_within = np.bincount(cells, minlength=np.prod(shape)).reshape(shape)
    hits_within = np.bincount(cells, label, rows_within.size).reshape(shape)
    # For each part and value, the counts in all the other parts.
    rows = rows_within.sum(axis=0) - rows_within
    hits = hits_within.sum(axis=0) - hits_within
    # An unseen value gets the rate of all rows that have a value: being filled in can be the leak.
    usual = hits[:, 1:].sum(axis=1, keepdims=True) / np.maximum(rows[:, 1:].sum(axis=1, keepdims=True), 1)
    return np.where(rows > 0, hits / np.maximum(rows, 1), usual)[parts, codes]
