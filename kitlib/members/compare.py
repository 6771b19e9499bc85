"""Whether one model is better than another, or only luckier on these patients."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from kitlib._display import Report
from kitlib.data.tables.table import Table, group_keys, task_of
from kitlib.members.entrants import MemberLike
from kitlib.members.pool import Pool, line_up
from kitlib.scoring.intervals import interval, interval_note, resampled_scores
from kitlib.tasks.metrics import Metric, as_metric, as_setting


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Report):
    """`difference` is the first model's score minus the second's; `low` and `high` bound its 95% interval.

    `scores` has each model's own `score`, `low` and `high`, and `verdict` is the answer in a sentence.
    Where a lower score is better, a negative difference favours the first.

    >>> kit.compare(run, run).exceeds_noise
    False
    """

    metric: str | Metric
    scores: pd.DataFrame
    difference: float
    low: float
    high: float
    caveats: tuple[str, ...]

    @property
    def exceeds_noise(self) -> bool:
        return self.low > 0 or self.high < 0

    @property
    def verdict(self) -> str:
        a, b = self.scores["model"]
        metric = as_metric(self.metric)
        answer = "is within the noise: neither is shown to be better"
        if self.exceeds_noise:
            answer = f"exceeds the noise: '{a if (self.low > 0) == metric.higher_is_better else b}' is better"
        return (
            f"'{a}' minus '{b}' is {self.difference:+.4f} in {metric.title} "
            f"(95% interval {self.low:+.4f} to {self.high:+.4f}). That {answer}."
        )

    def _sections(self) -> list[str | pd.DataFrame]:
        return [self.verdict, self.scores, *self.caveats]


def compare(
    a: MemberLike,
    b: MemberLike,
    table: Table | None = None,
    *,
    metric: str | Metric | None = None,
    allow_missing_ids: bool = False,
) -> Comparison:
    """The difference between two out-of-fold scores, with both models scored on the same resamples.

    Args:
        a, b: Any member, an out-of-fold file or an `(oof_csv, submission_csv)` pair. Runs of
            some folds are compared on those that both have finished.
        table: Labels and groups, for files that lack them. A run brings its own.
        metric: By default the runs' own, or else the task's: AUC, RMSE or quadratic kappa.
        allow_missing_ids: Score only the ids that both have.

    Returns:
        The Comparison, whose `verdict` says whether the difference exceeds the noise.

    >>> good = pd.DataFrame({"id": range(40), "target": [0, 1] * 20, "pred": [0.1, 0.9] * 20})
    >>> comparison = compare(good, good.assign(pred=0.5))
    >>> comparison.difference, comparison.exceeds_noise
    (0.5, True)
    """
    pool = line_up([a, b], table, metric, allow_missing_ids=allow_missing_ids, allow_parts=True).as_scored()
    scores, samples = score_table(pool, [member.name for member in pool.members], pool.predictions)
    caveats = [
        interval_note(pool.images),
        "They leave out the luck of training: the same settings with another seed can score differently.",
        *pool.caveats,
    ]
    if pool.other_folds:
        caveats.append("The two may not share their folds, so the split may be part of the difference.")
    return paired(pool.metric, scores, samples, (0, 1), tuple(caveats))


def score_table(
    pool: Pool, names: list[str], predictions: list[np.ndarray]
) -> tuple[pd.DataFrame, np.ndarray]:
    """`model, score, low, high` for each of the predictions, and the resampled scores behind them."""
    scores = [pool.score(pred) for pred in predictions]
    samples = resampled_scores(pool.y, predictions, group_keys(pool.table), pool.metric, task_of(pool.table))
    low, high = zip(*map(interval, samples), strict=True)
    return pd.DataFrame({"model": names, "score": scores, "low": low, "high": high}), samples


def paired(
    metric: Metric,
    scores: pd.DataFrame,
    samples: np.ndarray,
    rows: tuple[int, int],
    caveats: tuple[str, ...] = (),
) -> Comparison:
    """Compare two rows of a `score_table`."""
    a, b = rows
    difference = float(scores["score"][a] - scores["score"][b])
    both = scores.iloc[[a, b]].reset_index(drop=True)
    return Comparison(as_setting(metric), both, difference, *interval(samples[a] - samples[b]), caveats)
