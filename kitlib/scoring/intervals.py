"""Scores with intervals. They resample whole groups, since one patient's images succeed and fail together."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some
from kitlib.data.tables.table import (
    FOLD,
    Table,
    case_numbers,
    case_table,
    fold_numbers,
    group_keys,
    label_matrix,
    take,
    task_of,
)
from kitlib.hardware.clock import keep_time
from kitlib.scoring.ensemble import pool_rows, ranks
from kitlib.scoring.matching import finite_values, id_index, positions
from kitlib.tasks.kinds import Task
from kitlib.tasks.metrics import Metric, formula_of, left_out, metric_for, reads, score_matrix

RESAMPLES = 1000
OWN_RESAMPLES = 200  # A user's function is called on the rows of each one.
_COUNTS_AT_ONCE = 2_000_000
POOLED = "pooled"
RANKED = "pooled, ranked within folds"


def score_table_rows(table: Table, pred: np.ndarray, metric: str | Metric, case_pool: str = "mean") -> float:
    """The score of predictions that are row for row with the table. Its cases are pooled first."""
    y = label_matrix(case_table(table))
    return score_matrix(y, pool_rows(table, pred, case_pool), metric, task_of(table))


def fold_scores(
    table: Table, oof: pd.DataFrame, metric: str | Metric, case_pool: str = "mean"
) -> pd.DataFrame:
    """`fold, rows, score, low, high` for each fold of `oof`, then for all its rows together.

    `low` and `high` bound a 95% interval. A fold that has no score, as with a single class, shows NaN. Only
    metrics of the order have a ranked row. Where a mean lacks some class, a column `left_out` names it.
    With cases, `rows` counts those.
    """
    task = task_of(table)
    name = "the out-of-fold predictions"
    chosen = metric_for(metric, task)
    ids = id_index(oof[table.id], name)
    rows = positions(ids, id_index(table.ids, "the table"), "the table", "Pass the training table.")
    table = take(table, rows)
    row_folds = oof[FOLD].to_numpy() if FOLD in oof else fold_numbers(table)
    _, first_rows = case_numbers(table)
    folds = row_folds[first_rows]
    pred = pool_rows(table, finite_values(oof, task.columns, ids, name), case_pool)
    table = case_table(table)
    y = label_matrix(table)
    groups = pd.factorize(group_keys(table), sort=True)[0]

    def row(title: str, values: np.ndarray, keep: np.ndarray) -> tuple[str, int, float, float, float, str]:
        try:
            value = score_matrix(y[keep], values[keep], chosen, task)
        except KitError:
            if title == POOLED:
                raise
            return title, int(keep.sum()), np.nan, np.nan, np.nan, ""
        (samples,) = resampled_scores(y[keep], [values[keep]], groups[keep], chosen, task)
        lacking = some(left_out(y[keep], values[keep], chosen, task))
        return title, int(keep.sum()), value, *interval(samples), lacking

    everything = np.ones(len(y), bool)
    lines = [row(str(fold), pred, folds == fold) for fold in np.unique(folds)]
    lines.append(row(POOLED, pred, everything))
    if reads(chosen) == "order":
        lines.append(row(RANKED, ranks(pred, folds), everything))
    scores = pd.DataFrame(lines, columns=["fold", "rows", "score", "low", "high", "left_out"])
    return scores if (scores["left_out"] != "").any() else scores.drop(columns="left_out")


def interval_note(table: Table) -> str:
    """The sentence that says what an interval resampled."""
    scored = "" if table.case is None else f"The images of each '{table.case}' are scored as one. "
    if table.group is None:
        return (
            f"{scored}The 95% intervals resample {'cases' if scored else 'rows'}, as no groups are known. "
            f"They are too narrow if several {'cases' if scored else 'images'} share a patient."
        )
    return f"{scored}The 95% intervals resample whole groups of '{table.group}'."


def resampled_scores(
    y: np.ndarray, preds: Sequence[np.ndarray], groups: np.ndarray, metric: str | Metric, task: Task
) -> np.ndarray:
    """[prediction, resample]: the scores on the same resamples of the groups, or NaN where there is none.

    The draws depend on the set of groups alone, so the order of the rows does not matter.
    """
    from scipy import sparse

    metric = metric_for(metric, task)
    y = y.astype("float64")
    group = pd.factorize(groups, sort=True)[0]
    formula = formula_of(metric)
    if formula is None:
        return _resampled_by_calls(y, preds, group, metric, task)
    members = sparse.csr_array((np.ones(len(y)), (np.arange(len(y)), group)))
    tallies = []  # For each prediction, each of the formula's statistics, summed by group.
    for pred in preds:
        statistics = map(sparse.csr_array, formula.statistics(y, pred, task))
        tallies.append([sparse.csr_array(statistic.T @ members) for statistic in statistics])
    if not all(tallies):
        return np.full((len(preds), RESAMPLES), np.nan)

    def scores_of(by_group: list[sparse.csr_array], copies: np.ndarray) -> np.ndarray:
        return formula.from_sums([(tally @ copies).T for tally in by_group])

    chunks = [[scores_of(by_group, copies) for by_group in tallies] for copies in _draws(group, RESAMPLES)]
    return np.hstack(chunks)


def _draws(group: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """[group, resample]: how often each group is drawn, for a few resamples at a time."""
    random = np.random.default_rng(0)
    groups = group.max() + 1
    chunk = max(1, _COUNTS_AT_ONCE // len(group))
    for start in range(0, count, chunk):
        keep_time("the intervals of the scores")
        draws = random.integers(groups, size=(min(chunk, count - start), groups))
        copies = np.array([np.bincount(draw, minlength=groups) for draw in draws])
        yield copies.T.astype("float64", order="C")


def _resampled_by_calls(
    y: np.ndarray, preds: Sequence[np.ndarray], group: np.ndarray, metric: Metric, task: Task
) -> np.ndarray:
    scores = np.full((len(preds), OWN_RESAMPLES), np.nan)
    draws = (copies for chunk in _draws(group, OWN_RESAMPLES) for copies in chunk.T)
    # A resample can lack a class. The function's warnings are shown when it scores the real rows.
    with warnings.catch_warnings(action="ignore"):
        for resample, copies in enumerate(draws):
            keep_time("the intervals of the scores")
            rows = np.arange(len(y)).repeat(copies[group].astype("int64"))
            for place, pred in enumerate(preds):
                with suppress(KitError):
                    scores[place, resample] = score_matrix(y[rows], pred[rows], metric, task)
    return scores


def interval(samples: np.ndarray) -> tuple[float, float]:
    """The middle 95% of the resamples that could be scored."""
    samples = samples[np.isfinite(samples)]
    if not len(samples):
        return np.nan, np.nan
    low, high = np.quantile(samples, [0.025, 0.975])
    return float(low), float(high)
