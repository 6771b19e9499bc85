"""Where to cut predictions into labels, scored on rows that had no say in the cuts."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from kitlib._errors import KitError
from kitlib.data.tables.table import Table, task_of
from kitlib.hardware.clock import keep_time
from kitlib.members.combining.candidates import Candidates
from kitlib.members.combining.combined import Arrays, Combined, choices_by_fold, stored_parts
from kitlib.members.entrants import MemberLike
from kitlib.members.opening import Opener, Saved
from kitlib.members.pool import line_up
from kitlib.scoring.predictions import Output
from kitlib.tasks.kinds import Ordinal
from kitlib.tasks.metrics import Metric, formula_of, metric_for, score_each, scores_labels, sign_of

LEAST = 1e-12  # The least probability that a class counts with, so that a ratio to it is defined.
_PASSES = 10
_SUMS_AT_ONCE = 200_000
_OWN_CANDIDATES = 50  # A user's function is called for each.
_DEFAULT_METRICS = {"binary": "f1", "multilabel": "f1", "multiclass": "macro_f1", "ordinal": "qwk"}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Thresholds(Combined):
    """Made by `tune_thresholds`: a member whose predictions are labels.

    A prediction above a threshold gets the label that indexes it. Of several classes, a row gets the one
    whose probability is the greatest multiple of its threshold.

    `thresholds` are chosen on all rows, and give `.test`, `.predict` and `.in_sample_score`.
    `fold_thresholds` has a column per fold: those chosen without that fold, which give `.oof` and `.score`.

    >>> len(kit.tune_thresholds(run).thresholds)
    1
    """

    kind = "tuned member"

    thresholds: pd.Series
    fold_thresholds: pd.DataFrame

    @property
    def in_sample_score(self) -> float:
        """The score of `thresholds` on the rows that chose them, which flatters."""
        return float(self.scores["score"].iloc[1])

    def _output(self, *inputs: pd.DataFrame) -> Output:
        return Output.of(self.table, self._metric, "label")

    def _combine(self, table: Table, predictions: list[np.ndarray]) -> np.ndarray:
        labels = cut(self._output(), predictions[0], self.thresholds.to_numpy())
        return labels.astype("int64") if (labels % 1 == 0).all() else labels

    @property
    def _teaches_what_it_fitted(self) -> bool:
        return False

    def _combine_without(self, fold: int, table: Table, predictions: list[np.ndarray]) -> np.ndarray:
        return predictions[0]

    def _fitted(self) -> Arrays:
        return {"thresholds": self.thresholds.to_numpy(), "fold_thresholds": self.fold_thresholds.to_numpy()}

    def _settings(self) -> dict[str, Any]:
        return {"names": list(self.thresholds.index)}

    def _details(self) -> list[pd.DataFrame]:
        return [self.thresholds.rename_axis("label").reset_index()]


def tune_thresholds(
    member: MemberLike, metric: str | Metric | None = None, table: Table | None = None
) -> Thresholds:
    """Find where to cut predictions into labels, and score each fold with the cuts of the others.

    A binary target gets one threshold, several labels or classes one each, and grades one between each two.

    Args:
        member: Any member, or an `(oof_csv, submission_csv)` pair.
        metric: One that scores labels. By default the member's own if it does, or else "f1"; for several
            classes "macro_f1", and for grades "qwk".
        table: Labels and groups, for files that lack them. A run brings its own.

    Returns:
        A member with `.thresholds`, the held-out `.score` and the flattering `.in_sample_score`. Its `.oof`,
        `.test` and `.predict` give labels, and `.save` stores it for `load_blend`.

    >>> rows = pd.DataFrame({"id": range(40), "target": [0, 1] * 20, "fold": [0] * 20 + [1] * 20})
    >>> tuned = tune_thresholds(rows.assign(pred=rows.target / 4))
    >>> tuned.score, tuned.thresholds.tolist()
    (1.0, [0.125])
    """
    pool = line_up([member], table, metric)
    task = task_of(pool.table)
    if task.name not in _DEFAULT_METRICS:
        raise KitError(
            f"A target that is {task.name} has no thresholds to tune. If its values are grades, read the "
            'table with task="ordinal".'
        )
    if not scores_labels(pool.metric):
        if metric is not None:
            raise KitError(
                f"{pool.metric.title} does not score labels, so thresholds cannot help it. Choose a metric "
                f'such as "{_DEFAULT_METRICS[task.name]}".'
            )
        pool = replace(pool, metric=metric_for(_DEFAULT_METRICS[task.name], task))
    found = Candidates(pool, "mean", allow_other_folds=True)
    output = Output.of(pool.images, pool.metric)
    y = pool.y.astype("float64")
    pred = found.values[0]
    cuts = _search(y, pred, output)
    by_fold = found.by_fold("Thresholds", lambda rows: _search(y[rows], pred[rows], output))
    held_out = found.held_out(by_fold, lambda chosen: cut(output, pred, chosen))
    untuned = "likeliest class" if task.exclusive else "cut at 0.5"
    names = list(task.classes[-len(cuts) :])
    return found.result(
        Thresholds,
        predictions={"thresholds, held out": held_out, "thresholds, in sample": cut(output, pred, cuts)},
        baselines={"rounded" if task.scaled else untuned: task.decisions(pred).astype("float64")},
        used=found.names,
        test=found.tests.rows(found.names),
        notes=[f"The thresholds are for '{found.names[0]}'."],
        caveats=[],
        thresholds=pd.Series(cuts, names, name="threshold"),
        fold_thresholds=pd.DataFrame(by_fold, names),
        _source=pred,
    )


def open_thresholds(saved: Saved, opener: Opener) -> Thresholds:
    table, arrays = stored_parts(saved, opener)
    return Thresholds._restored(
        saved,
        opener,
        table,
        arrays,
        thresholds=pd.Series(arrays["thresholds"], saved["names"], name="threshold"),
        fold_thresholds=choices_by_fold(arrays["fold_thresholds"], saved["names"], table),
    )


def cut(output: Output, pred: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Labels in the shape of `pred`: grades, or 0 and 1."""
    if isinstance(output.task, Ordinal):
        return output.task.grades[np.searchsorted(thresholds, pred)]
    if output.task.exclusive:
        return output.task.decisions(pred.clip(LEAST) / thresholds).astype("float64")
    return output.labelled(pred > thresholds, pred).astype("float64")


def _search(y: np.ndarray, pred: np.ndarray, output: Output) -> np.ndarray:
    """Move one threshold at a time to its best place, until none moves."""
    task = output.task
    starts = [np.full(pred.shape[1], 0.5)]
    # Predictions huddle around the mean and the common classes, so also start from the labels' shares.
    if isinstance(task, Ordinal):
        between = (task.grades[1:] + task.grades[:-1]) / 2
        starts = [between, np.quantile(pred, (y < between).mean(axis=0))]
    elif task.exclusive:
        starts.append(np.where(y.any(axis=0), y.mean(axis=0), 1))
    for cuts in starts:
        for _ in range(_PASSES):
            if not sum(_move(y, pred, cuts, j, output) for j in range(len(cuts))):
                break
    scores = score_each(y, np.array([cut(output, pred, cuts) for cuts in starts]), output.metric, task)
    return starts[np.argmax(sign_of(output.metric) * scores)]


def _move(y: np.ndarray, pred: np.ndarray, cuts: np.ndarray, j: int, output: Output) -> bool:
    from scipy import sparse

    def labels(place: float) -> np.ndarray:
        return cut(output, pred, np.where(np.arange(len(cuts)) == j, place, cuts))

    def candidates(most: int) -> np.ndarray:
        inside = np.unique(values[(values > low) & (values <= high)])
        places = np.r_[np.nextafter(inside[:1], -np.inf), (inside[1:] + inside[:-1]) / 2, inside[-1:]]
        if task.exclusive:  # Clear of the ends, where rounding would decide a tie between two classes.
            places[[0, -1]] *= (0.99, 1.01)
        return np.union1d(places[:: len(places) // most + 1], cuts[j])

    keep_time("the thresholds")
    task = output.task
    metric = output.metric
    values = pred[:, 0 if task.scaled else j]
    low, high = np.r_[-np.inf, cuts, np.inf][[j, j + 2]] if task.scaled else (-np.inf, np.inf)
    if task.exclusive:  # The threshold below which class j beats the best of the others.
        values = values.clip(LEAST) / np.delete(pred.clip(LEAST) / cuts, j, axis=1).max(axis=1)
        low = values.min() / 2
    if formula := formula_of(metric):
        # A row counts in one of two ways, so a running sum scores every candidate at once.
        above, below = (formula.statistics(y, labels(end), task)[0].astype("float64") for end in (low, high))
        places = candidates(max(_SUMS_AT_ONCE // above.shape[1], _OWN_CANDIDATES))
        bins = (np.ones(len(y)), (np.searchsorted(places, values), np.arange(len(y))))
        changes = sparse.csr_array(bins, shape=(len(places) + 1, len(y))) @ (below - above)
        scores = formula.from_sums([above.sum(axis=0) + changes.cumsum(axis=0)[:-1]])
    else:
        places = candidates(_OWN_CANDIDATES)
        scores = np.concatenate([score_each(y, labels(place)[None], metric, task) for place in places])
    scores = np.nan_to_num(sign_of(metric) * scores, nan=-np.inf)
    moved = bool(scores.max() > scores[np.searchsorted(places, cuts[j])] + 1e-12)
    if moved:
        cuts[j] = places[scores.argmax()]
    return moved
