"""Exact metrics. Each is a function of a few counts, which is what makes the bootstrap cheap."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from kitlib._arguments import check_choice
from kitlib._errors import KitError, some
from kitlib.tasks.kinds import Task, guess_task

METRICS = ("auc", "pauc", "accuracy", "macro_f1")
TITLES = {"auc": "AUC", "pauc": "pAUC", "accuracy": "accuracy", "macro_f1": "macro F1"}
# The metrics that look only at the order of predictions, and the true-positive rate that each counts from.
MIN_TPR = {"auc": 0.0, "pauc": 0.8}


def score(y: ArrayLike, pred: ArrayLike, metric: str = "auc") -> float:
    """Score predictions against labels, row for row.

    Args:
        y: Labels of 0 and 1, in the shape of `pred`; or each row's class, as its column number.
        pred: A prediction for each row, or a column for each class or label.
        metric: "auc", "pauc" (ISIC 2024's area above 80% true-positive rate: 0.02 is chance and 0.2 perfect),
            "accuracy" or "macro_f1".

    Returns:
        The score. With several columns, an area is the mean over them.

    >>> score([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    0.75
    >>> score([0, 2], [[0.7, 0.2, 0.1], [0.5, 0.1, 0.4]], "accuracy")
    0.5
    """
    check_choice("metric", metric, METRICS)
    keyed = pd.Series | pd.DataFrame
    if isinstance(y, keyed) and isinstance(pred, keyed) and _reordered(y.index, pred.index):
        raise KitError("y and pred hold the same rows in different orders. Pass pred.loc[y.index].")
    labels, values = _matrix(y, "y"), _matrix(pred, "pred")
    columns = values.shape[1]
    if labels.shape[1] == 1 < columns:
        if not np.isin(labels, np.arange(columns)).all():
            raise KitError(f"pred has {columns} columns, so y must hold class numbers 0 to {columns - 1}.")
        labels = labels == np.arange(columns)
    if labels.shape != values.shape:
        raise KitError(f"y has shape {np.shape(y)} and pred {np.shape(pred)}. Pass one prediction per label.")
    if not np.isin(labels, (0, 1)).all():
        others = np.setdiff1d(labels, (0, 1))
        raise KitError(f"y must hold 0 and 1, but holds {some(others)}. Pass y == <the positive class>.")
    if metric in MIN_TPR and columns > 1 and len(flat := np.flatnonzero(~has_both_classes(labels))):
        raise KitError(
            f"{TITLES[metric]} needs positives and negatives, but y has a single class in column "
            f"{some(flat)}. Leave such columns out, or score more rows."
        )
    return score_matrix(labels, values, metric, guess_task(list(map(str, range(columns))), labels))


def score_matrix(y: np.ndarray, pred: np.ndarray, metric: str, task: Task) -> float:
    """`score` for [n, k] matrices. Areas leave out the columns with one class, as a fold may lack a class."""
    return float(score_each(y, np.reshape(pred, (1, len(pred), -1)), metric, task)[0])


def score_each(y: np.ndarray, preds: np.ndarray, metric: str, task: Task) -> np.ndarray:
    """`score_matrix` of each of the [m, n, k] predictions."""
    y = np.reshape(y, (len(y), -1)) > 0.5
    if not np.isfinite(preds).all():
        raise KitError("The predictions hold NaN or infinity, so they cannot be scored.")
    if metric not in MIN_TPR:
        counts = [
            [np.bincount(cell, minlength=size) for cell, size in cells(y, pred, metric, task)]
            for pred in preds
        ]
        return np.nanmean(from_counts(np.array(counts), metric), axis=1)
    areas = []
    for j in np.flatnonzero(has_both_classes(y)):
        sides = (np.sort(-preds[..., j].compress(side, axis=1)) for side in (y[:, j], ~y[:, j]))
        areas.append(
            [_area(positives, negatives, metric) for positives, negatives in zip(*sides, strict=True)]
        )
    if not areas:
        raise KitError(
            f"{TITLES[metric]} needs positives and negatives, but these {len(y):,} labels hold a single "
            "class. Score rows of both classes: use more rows, or fewer folds."
        )
    return np.mean(areas, axis=0)


def has_both_classes(y: np.ndarray) -> np.ndarray:
    return np.asarray(y.any(axis=0) & ~y.all(axis=0))


def cells(y: np.ndarray, pred: np.ndarray, metric: str, task: Task) -> list[tuple[np.ndarray, int]]:
    """For each term of the metric's mean: the cell that each row counts in, and the number of cells."""
    if metric in MIN_TPR:
        return [_roc_cells(y[:, j], pred[:, j]) for j in np.flatnonzero(has_both_classes(y))]
    chosen = task.decisions(pred)
    if metric == "accuracy":
        return [((chosen == y).all(axis=1).astype(int), 2)]
    if y.shape[1] == 1:  # The mean is over both classes.
        y, chosen = np.hstack([~y, y]), np.hstack([~chosen, chosen])
    return [(2 * chosen[:, j] + y[:, j], 4) for j in range(y.shape[1])]


def from_counts(counts: np.ndarray, metric: str) -> np.ndarray:
    """One term of the metric from the rows in each of its cells (the last axis); NaN where undefined."""
    with np.errstate(invalid="ignore", divide="ignore"):
        if metric == "accuracy":
            return counts[..., 1] / counts.sum(axis=-1)
        if metric == "macro_f1":
            return 2 * counts[..., 3] / (2 * counts[..., 3] + counts[..., 1] + counts[..., 2])
        negatives, positives = counts[..., ::2], counts[..., 1::2]
        total = positives.sum(axis=-1, keepdims=True)
        found = np.cumsum(positives, axis=-1)
        start = np.maximum((found - positives) / total - MIN_TPR[metric], 0)
        end = np.maximum(found / total - MIN_TPR[metric], 0)
        # Tied rows make a sloping segment of the curve, of which only a share may be above the floor.
        share = np.where(start > 0, 1, end * total / np.maximum(positives, 1))
        return (negatives * share * (start + end) / 2).sum(axis=-1) / negatives.sum(axis=-1)


def _roc_cells(y: np.ndarray, pred: np.ndarray) -> tuple[np.ndarray, int]:
    """Two cells (negative, positive) for each value that a positive has and each gap, highest first."""
    steps = np.unique(-pred[y])
    level = np.searchsorted(steps, -pred, "left") + np.searchsorted(steps, -pred, "right")
    return 2 * level + y, 4 * len(steps) + 2


def _area(positives: np.ndarray, negatives: np.ndarray, metric: str) -> float:
    """From each class's negated, sorted predictions. In a blend's search it is far quicker than cells."""
    if metric == "auc":
        lost = negatives.searchsorted(positives).sum() + negatives.searchsorted(positives, "right").sum()
        return float(1 - lost / (2 * len(positives) * len(negatives)))
    steps, tied = np.unique(positives, return_counts=True)
    edges = np.column_stack([negatives.searchsorted(steps), negatives.searchsorted(steps, "right")])
    counts = np.zeros(4 * len(steps) + 2)
    counts[::2] = np.diff(edges.ravel(), prepend=0, append=len(negatives))
    counts[3::4] = tied
    return float(from_counts(counts, metric))


def _reordered(a: pd.Index, b: pd.Index) -> bool:
    return len(a) == len(b) and not a.equals(b) and bool(a.isin(b).all())


def _matrix(values: Any, name: str) -> np.ndarray:
    try:
        matrix = np.asarray(values, dtype="float64")
    except (TypeError, ValueError) as error:
        raise KitError(f"{name} must hold numbers only ({error}). Convert it before scoring.") from error
    if matrix.ndim not in (1, 2) or not matrix.size:
        raise KitError(f"{name} has shape {matrix.shape}. Pass a value, or a row of values, for each image.")
    if bad := int((~np.isfinite(matrix)).sum()):
        raise KitError(f"{name} holds {bad:,} NaN or infinite values. Fill them, or leave those rows out.")
    return matrix.reshape(len(matrix), -1)
