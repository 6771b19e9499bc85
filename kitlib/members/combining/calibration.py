"""Rescaling probabilities for log loss, scored on rows that had no say in the scale."""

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
from kitlib.tasks.formulas import are_probabilities
from kitlib.tasks.kinds import Task
from kitlib.tasks.metrics import Metric, metric_for, reads

_LEAST = 1e-7  # A probability counts as no nearer to 0 or 1 than this.
_PENALTY = 2  # It holds the slope near 1 and the offsets near 0 where few rows speak of them.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Calibration(Combined):
    """Made by `calibrate`: a member whose logits are multiplied by one slope, and moved by an offset each.

    `scale` holds the slope and then the offsets. It is fitted on all rows, and gives `.test` and `.predict`.
    `fold_scales` has a column per fold: the scale fitted without that fold, which gives `.oof` and `.score`.

    >>> kit.calibrate(run).scale.index.tolist()
    ['slope', 'offset of pred']
    """

    kind = "calibrated member"

    scale: pd.Series
    fold_scales: pd.DataFrame

    def _combine(self, table: Table, predictions: list[np.ndarray]) -> np.ndarray:
        return _rescaled(task_of(self.table), predictions[0], self.scale.to_numpy())

    def _combine_without(self, fold: int, table: Table, predictions: list[np.ndarray]) -> np.ndarray:
        scale = self.fold_scales.get(fold, self.scale)
        return _rescaled(task_of(self.table), predictions[0], scale.to_numpy())

    def _fitted(self) -> Arrays:
        return {"scale": self.scale.to_numpy(), "fold_scales": self.fold_scales.to_numpy()}

    def _settings(self) -> dict[str, Any]:
        return {"names": list(self.scale.index)}

    def _details(self) -> list[pd.DataFrame]:
        return [self.scale.rename_axis("term").reset_index()]


def calibrate(
    member: MemberLike, metric: str | Metric | None = None, table: Table | None = None
) -> Calibration:
    """Rescale probabilities that are too sure or too shy, and score each fold with the scale of the others.

    Args:
        member: Any member that predicts classes or labels, or an `(oof_csv, submission_csv)` pair.
        metric: What to score it by. By default the member's own if that is "kl" or one of yours, or else
            "log_loss". The scale always minimises the log loss.
        table: Labels and groups, for files that lack them. A run brings its own.

    Returns:
        A member with `.scale` and the held-out `.score`. `.save` stores it for `load_blend`.

    >>> rows = pd.DataFrame({"id": range(400), "target": [0, 1] * 200, "fold": [0] * 200 + [1] * 200})
    >>> calibrate(rows.assign(pred=0.3 + 0.4 * rows.target)).score < 0.1
    True
    """
    pool = line_up([member], table, metric)
    task = task_of(pool.table)
    name = pool.members[0].name
    if task.scaled:
        raise KitError(
            f"'{name}' predicts a target that is {task.name}, so it has no probabilities to calibrate. For "
            "grades, use tune_thresholds."
        )
    if metric is None and reads(pool.metric) not in ("probabilities", None):
        pool = replace(pool, metric=metric_for("log_loss", task))
    found = Candidates(pool, "mean", allow_other_folds=True)
    y = pool.y.astype("float64")
    pred = found.values[0]
    if not are_probabilities(pred):
        raise KitError(f"'{name}' has predictions outside 0 to 1. Pass its probabilities.")
    scale = _fit(task, y, pred)
    by_fold = found.by_fold("A scale", lambda rows: _fit(task, y[rows], pred[rows]))
    held_out = found.held_out(by_fold, lambda chosen: _rescaled(task, pred, chosen))
    names = ["slope", *(f"offset of {column}" for column in task.columns)]
    return found.result(
        Calibration,
        predictions={"calibrated, held out": held_out},
        baselines={"as it was": pred},
        used=found.names,
        test=found.tests.rows(found.names),
        notes=[f"The scale is for '{name}'."],
        caveats=[],
        scale=pd.Series(scale, names, name="value"),
        fold_scales=pd.DataFrame(by_fold, names),
    )


def open_calibration(saved: Saved, opener: Opener) -> Calibration:
    table, arrays = stored_parts(saved, opener)
    return Calibration._restored(
        saved,
        opener,
        table,
        arrays,
        scale=pd.Series(arrays["scale"], saved["names"], name="value"),
        fold_scales=choices_by_fold(arrays["fold_scales"], saved["names"], table),
    )


def _logits(task: Task, pred: np.ndarray) -> np.ndarray:
    pred = pred.astype("float64").clip(_LEAST, 1 - _LEAST)
    return np.log(pred) if task.exclusive else np.log(pred / (1 - pred))


def _rescaled(task: Task, pred: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return task.activate(scale[0] * _logits(task, pred) + scale[1:])


def _fit(task: Task, y: np.ndarray, pred: np.ndarray) -> np.ndarray:
    """The slope, and then the offsets."""
    from scipy.optimize import minimize

    logits = _logits(task, pred)
    unchanged = np.r_[1.0, np.zeros(y.shape[1])]

    def loss_and_gradient(scale: np.ndarray) -> tuple[float, np.ndarray]:
        keep_time("calibrating")
        moved = scale[0] * logits + scale[1:]
        errors = task.activate(moved) - y
        change = scale - unchanged
        loss = task.losses("cross_entropy", y, moved, 0).sum() + _PENALTY * (change @ change) / 2
        return loss, np.r_[(errors * logits).sum(), errors.sum(axis=0)] + _PENALTY * change

    bounds = [(0, None), *[(None, None)] * y.shape[1]]  # A negative slope would turn the order around.
    return minimize(loss_and_gradient, unchanged, jac=True, method="L-BFGS-B", bounds=bounds).x
