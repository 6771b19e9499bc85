"""Intervals from resampling whole groups, since one patient's images succeed and fail together."""

import numpy as np
import pandas as pd

from kitlib.data.table import Task
from kitlib.scoring.metrics import cells, from_counts

RESAMPLES = 1000
_COUNTS_AT_ONCE = 2_000_000


def resampled_scores(
    y: np.ndarray, pred: np.ndarray, groups: np.ndarray, metric: str, task: Task | None
) -> np.ndarray:
    """The score on each resample of the groups, or NaN where it drew a single class.

    The draws depend on the set of groups alone. So the order of the rows does not matter,
    and two calls on the same rows are paired.
    """
    from scipy import sparse

    group, names = pd.factorize(groups, sort=True)
    n = len(names)
    tallies = [
        sparse.csr_array((np.ones(len(cell)), (cell, group)), shape=(size, n))
        for cell, size in cells(y > 0.5, pred, metric, task)
    ]
    random = np.random.default_rng(0)
    scores = np.full(RESAMPLES, np.nan)
    chunk = max(1, _COUNTS_AT_ONCE // len(y))
    for start in range(0, RESAMPLES if tallies else 0, chunk):
        draws = random.integers(n, size=(min(chunk, RESAMPLES - start), n))
        copies = np.column_stack([np.bincount(draw, minlength=n) for draw in draws]).astype("float64")
        terms = np.array([from_counts((tally @ copies).T, metric) for tally in tallies])
        with np.errstate(invalid="ignore"):
            scores[start : start + chunk] = np.nansum(terms, axis=0) / np.isfinite(terms).sum(axis=0)
    return scores


def interval(samples: np.ndarray) -> tuple[float, float]:
    """The middle 95% of the resamples that could be scored."""
    samples = samples[np.isfinite(samples)]
    low, high = np.quantile(samples, [0.025, 0.975]) if len(samples) else (np.nan, np.nan)
    return float(low), float(high)
