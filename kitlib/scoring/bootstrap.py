"""Intervals from resampling whole groups, since one patient's images succeed and fail together."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from kitlib.data.table import Task
from kitlib.scoring.metrics import cells, from_counts

RESAMPLES = 1000
_COUNTS_AT_ONCE = 2_000_000


def resampled_scores(
    y: np.ndarray, preds: Sequence[np.ndarray], groups: np.ndarray, metric: str, task: Task | None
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
