"""Where to cut predictions into labels, scored on rows that had no say in the cuts."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from kitlib._display import Report
from kitlib._errors import KitError
from kitlib.data.records.records import Records
from kitlib.data.tables.table import Table, fold_numbers, task_of
from kitlib.scoring.compare import paired, score_table
from kitlib.scoring.intervals import interval_note
from kitlib.scoring.matching import finite_values, id_index
from kitlib.scoring.members import Member, MemberLike
from kitlib.scoring.pool import Pool, line_up, with_one_split
from kitlib.scoring.submission import always_labelled, predictions_frame
from kitlib.tasks.kinds import Ordinal, Task
from kitlib.tasks.metrics import (
    Metric,
    as_metric,
    as_setting,
    formula_of,
    metric_for,
    reads,
    score_each,
    sign_of,
)

_PASSES = 10
_SUMS_AT_ONCE = 200_000
_OWN_CANDIDATES = 50  # A user's function is called for each.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Thresholds(Report):
    """Made by `tune_thresholds`. A prediction above a threshold gets the label that indexes it.

    `thresholds` are chosen on all rows, and give `.test`, `.predict` and `.in_sample_score`.
    `fold_thresholds` has a column per fold: those chosen without that fold, which give `.score`.
    """

    metric: str | Metric
    thresholds: pd.Series
    fold_thresholds: pd.DataFrame
    scores: pd.DataFrame
    caveats: tuple[str, ...]
    _table: Table
    _member: Member

    @property
    def score(self) -> float:
        """The held-out score: each fold is cut with the thresholds of the others."""
        return float(self.scores["score"].iloc[0])

    @property
    def in_sample_score(self) -> float:
        """The score of `thresholds` on the rows that chose them, which flatters."""
        return float(self.scores["score"].iloc[1])

    @property
    def test(self) -> pd.DataFrame | None:
        """The member's test predictions as labels: 0 and 1, or grades. None if it has none."""
        return None if self._member.test is None else self._labels(self._member.test)

    def predict(self, table: Table | Records, images: Any = None, **options: Any) -> pd.DataFrame:
        """Labels for new images. The arguments are those of the member's own `predict`."""
        if self._member.model is None:
            raise KitError(f"'{self._member.name}' came as files, with no model to predict with. Use .test.")
        return self._labels(self._member.model.predict(table, images, **options))

    def _labels(self, frame: pd.DataFrame) -> pd.DataFrame:
        task, cuts, name = task_of(self._table), self.thresholds.to_numpy(), "the test predictions"
        pred = finite_values(frame, task.columns, id_index(frame.iloc[:, 0], name), name)
        labels = _cut(task, pred, cuts)
        if always_labelled(self._table):
            labels[np.arange(len(pred)), (pred - cuts).argmax(axis=1)] = 1
        labels = labels.astype("int64") if (labels % 1 == 0).all() else labels
        result = predictions_frame(self._table, frame.columns[0], frame.iloc[:, 0].to_numpy(), labels)
        result.attrs = frame.attrs | result.attrs
        return result

    def _sections(self) -> list[str | pd.DataFrame]:
        title = f"Thresholds for '{self._member.name}': held-out {as_metric(self.metric).title}"
        cuts = self.thresholds.rename_axis("label").reset_index()
        return [f"{title} {self.score:.4f}", self.scores, cuts, *self.caveats]


def tune_thresholds(
    member: MemberLike, metric: str | Metric | None = None, table: Table | None = None
) -> Thresholds:
    """Find where to cut predictions into labels, and score each fold with the cuts of the others.

    A binary target gets one threshold, several labels one each, and grades one between each two.

    Args:
        member: A run, a blend, a stack or an `(oof_csv, submission_csv)` pair.
        metric: One that scores labels. By default the member's own if it does, or else "f1", and for grades
            "qwk".
        table: Labels and groups, for files that lack them. A run brings its own.

    Returns:
        The `.thresholds`, with the held-out `.score` and the flattering `.in_sample_score`. `.test` and
        `.predict` give labels to submit.

    >>> rows = pd.DataFrame({"id": range(40), "target": [0, 1] * 20, "fold": [0] * 20 + [1] * 20})
    >>> tuned = tune_thresholds(rows.assign(pred=rows.target / 4))
    >>> tuned.score, tuned.thresholds.tolist()
    (1.0, [0.125])
    """
    pool = _with_a_metric_of_labels(line_up([member], table, metric), given=metric is not None)
    task, folds, (pred,) = task_of(pool.table), fold_numbers(pool.table), pool.predictions
    cuts, held_out, by_fold = _search(pool.y, pred, pool.metric, task), np.empty(pred.shape), {}
    for fold in np.unique(folds):
        try:
            by_fold[fold] = _search(pool.y[folds != fold], pred[folds != fold], pool.metric, task)
        except KitError as error:
            raise KitError(f"Thresholds cannot be chosen without fold {fold}. {error}") from error
        held_out[folds == fold] = _cut(task, pred[folds == fold], by_fold[fold])

    untuned = "rounded" if task.scaled else "cut at 0.5"
    rows = {
        "thresholds, held out": held_out,
        "thresholds, in sample": _cut(task, pred, cuts),
        untuned: task.decisions(pred).astype("float64"),
    }
    scores, samples = score_table(pool, list(rows), list(rows.values()))
    names = list(task.classes[-len(cuts) :])
    return Thresholds(
        metric=as_setting(pool.metric),
        thresholds=pd.Series(cuts, names, name="threshold"),
        fold_thresholds=pd.DataFrame(by_fold, names),
        scores=scores,
        caveats=(
            paired(pool.metric, scores, samples, (0, 2)).verdict,
            interval_note(pool.images),
            *pool.caveats,
        ),
        _table=pool.images,
        _member=pool.members[0],
    )


def _with_a_metric_of_labels(pool: Pool, *, given: bool) -> Pool:
    task, member = task_of(pool.table), pool.members[0]
    if task.name in ("multiclass", "regression"):
        raise KitError(
            f"A target that is {task.name} has no thresholds to tune. If its values are grades, read the "
            'table with task="ordinal".'
        )
    if getattr(getattr(member.model, "config", None), "ensemble", None) == "rank":
        raise KitError(
            f"The test predictions of '{member.name}' are ranks, so thresholds for its out-of-fold "
            'probabilities would not suit them. Pass kit.blend([run], metric="auc", method="rank").'
        )
    if reads(pool.metric) not in (None, "decisions") and pool.metric.name != "pf1":
        if given:
            raise KitError(
                f"{pool.metric.title} does not score labels, so thresholds cannot help it. Choose a metric "
                'such as "f1", "pf1" or "qwk".'
            )
        pool = pool.with_metric(metric_for("qwk" if task.scaled else "f1", task))
    return with_one_split(pool, allow_other_folds=True)


def _cut(task: Task, pred: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    if isinstance(task, Ordinal):
        return task.grades[np.searchsorted(cuts, pred)]
    return (pred > cuts).astype("float64")


def _search(y: np.ndarray, pred: np.ndarray, metric: Metric, task: Task) -> np.ndarray:
    """Move one threshold at a time to its best place, until none moves."""
    y, starts = y.astype("float64"), [np.full(pred.shape[1], 0.5)]
    if isinstance(
        task, Ordinal
    ):  # Predictions huddle around the mean, so also start from the grades' shares.
        between = (task.grades[1:] + task.grades[:-1]) / 2
        starts = [between, np.quantile(pred, (y < between).mean(axis=0))]
    for cuts in starts:
        for _ in range(_PASSES):
            if not sum(_move(y, pred, cuts, j, metric, task) for j in range(len(cuts))):
                break
    scores = score_each(y, np.array([_cut(task, pred, cuts) for cuts in starts]), metric, task)
    return starts[np.argmax(sign_of(metric) * scores)]


def _move(y: np.ndarray, pred: np.ndarray, cuts: np.ndarray, j: int, metric: Metric, task: Task) -> bool:
    from scipy import sparse

    def labels(cut: float) -> np.ndarray:
        return _cut(task, pred, np.where(np.arange(len(cuts)) == j, cut, cuts))

    def candidates(most: int) -> np.ndarray:
        inside = np.unique(values[(values > low) & (values <= high)])
        places = np.r_[np.nextafter(inside[:1], -np.inf), (inside[1:] + inside[:-1]) / 2, inside[-1:]]
        return np.union1d(places[:: len(places) // most + 1], cuts[j])

    values = pred[:, 0 if task.scaled else j]
    low, high = np.r_[-np.inf, cuts, np.inf][[j, j + 2]] if task.scaled else (-np.inf, np.inf)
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
    if moved := bool(scores.max() > scores[np.searchsorted(places, cuts[j])] + 1e-12):
        cuts[j] = places[scores.argmax()]
    return moved
