"""Scores with intervals. They resample whole groups, since one patient's images succeed and fail together."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from kitlib._arguments import check_choice
from kitlib.data.tables.table import FOLD, Table, fold_numbers, group_keys, label_matrix, take, task_of
from kitlib.scoring.ensemble import ranks
from kitlib.scoring.matching import finite_values, id_index, positions
from kitlib.tasks.kinds import Task
from kitlib.tasks.metrics import METRICS, MIN_TPR, cells, from_counts, has_both_classes, score_matrix

RESAMPLES = 1000
_COUNTS_AT_ONCE = 2_000_000
POOLED = "pooled"
RANKED = "pooled, ranked within folds"


def fold_scores(table: Table, oof: pd.DataFrame, metric: str) -> pd.DataFrame:
    """`fold, rows, score, low, high` for each fold of `oof`, then for all its rows together.

    `low` and `high` bound a 95% interval. A fold with a single class has no area, and shows NaN.
    Accuracy and macro F1 have no ranked row, since ranks are not probabilities.
    """
    check_choice("metric", metric, METRICS)
    name = "the out-of-fold predictions"
    ids = id_index(oof[table.id], name)
    pred = finite_values(oof, task_of(table).columns, ids, name)
    rows = positions(ids, id_index(table.ids, "the table"), "the table", "Pass the training table.")
    table = take(table, rows)
    folds = oof[FOLD].to_numpy() if FOLD in oof else fold_numbers(table)
    y, groups = label_matrix(table), pd.factorize(group_keys(table), sort=True)[0]

    def row(title: str, values: np.ndarray, keep: np.ndarray) -> tuple[str, int, float, float, float]:
        if title != POOLED and metric in MIN_TPR and not has_both_classes(y[keep]).any():
            return title, int(keep.sum()), np.nan, np.nan, np.nan
        value = score_matrix(y[keep], values[keep], metric, task_of(table))
        (samples,) = resampled_scores(y[keep], [values[keep]], groups[keep], metric, task_of(table))
        return title, int(keep.sum()), value, *interval(samples)

    everything = np.ones(len(y), bool)
    lines = [row(str(fold), pred, folds == fold) for fold in np.unique(folds)]
    lines.append(row(POOLED, pred, everything))
    if metric in MIN_TPR:
        lines.append(row(RANKED, ranks(pred, folds), everything))
    return pd.DataFrame(lines, columns=["fold", "rows", "score", "low", "high"])


def interval_note(table: Table) -> str:
    """The sentence that says what an interval resampled."""
    if table.group is None:
        return (
            "The 95% intervals resample rows, as no groups are known. "
            "They are too narrow if several images share a patient."
        )
    return f"The 95% intervals resample whole groups of '{table.group}'."


def resampled_scores(
    y: np.ndarray, preds: Sequence[np.ndarray], groups: np.ndarray, metric: str, task: Task
) -> np.ndarray:
    """[prediction, resample]: the scores on the same resamples of the groups, or NaN for a single class.

    The draws depend on the set of groups alone, so the order of the rows does not matter.
    """
    from scipy import sparse

    group, names = pd.factorize(groups, sort=True)
    n = len(names)
    tallies = [
        [
            sparse.csr_array((np.ones(len(cell)), (cell, group)), shape=(size, n))
            for cell, size in cells(y > 0.5, pred, metric, task)
        ]
        for pred in preds
    ]
    random = np.random.default_rng(0)
    scores = np.full((len(preds), RESAMPLES), np.nan)
    chunk = max(1, _COUNTS_AT_ONCE // len(y))
    for start in range(0, RESAMPLES if all(tallies) else 0, chunk):
        draws = random.integers(n, size=(min(chunk, RESAMPLES - start), n))
        copies = np.array([np.bincount(draw, minlength=n) for draw in draws]).T.astype("float64", order="C")
        for row, own in zip(scores, tallies, strict=True):
            terms = np.array([from_counts((tally @ copies).T, metric) for tally in own])
            with np.errstate(invalid="ignore"):
                row[start : start + chunk] = np.nansum(terms, axis=0) / np.isfinite(terms).sum(axis=0)
    return scores


def interval(samples: np.ndarray) -> tuple[float, float]:
    """The middle 95% of the resamples that could be scored."""
    samples = samples[np.isfinite(samples)]
    low, high = np.quantile(samples, [0.025, 0.975]) if len(samples) else (np.nan, np.nan)
    return float(low), float(high)
