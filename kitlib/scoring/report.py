"""Scores per fold and pooled, with their intervals."""

import numpy as np
import pandas as pd

from kitlib._errors import check_choice
from kitlib.data.table import FOLD, Table, fold_numbers, group_keys, label_matrix, prediction_columns, take
from kitlib.scoring.bootstrap import interval, resampled_scores
from kitlib.scoring.ensemble import ranks
from kitlib.scoring.matching import finite_values, id_index, positions
from kitlib.scoring.metrics import METRICS, MIN_TPR, has_both_classes, score_matrix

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
    pred = finite_values(oof, prediction_columns(table), ids, name)
    rows = positions(ids, id_index(table.ids, "the table"), "the table", "Pass the training table.")
    table = take(table, rows)
    folds = oof[FOLD].to_numpy() if FOLD in oof else fold_numbers(table)
    y, groups = label_matrix(table), pd.factorize(group_keys(table), sort=True)[0]

    def row(title: str, values: np.ndarray, keep: np.ndarray) -> tuple[str, int, float, float, float]:
        if title != POOLED and metric in MIN_TPR and not has_both_classes(y[keep]).any():
            return title, int(keep.sum()), np.nan, np.nan, np.nan
        value = score_matrix(y[keep], values[keep], metric, table.task)
        (samples,) = resampled_scores(y[keep], [values[keep]], groups[keep], metric, table.task)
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
