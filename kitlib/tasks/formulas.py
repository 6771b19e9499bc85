"""The built-in metrics. Each is a function of sums over rows, which makes resampling and searching cheap."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from kitlib._errors import KitError
from kitlib.tasks.kinds import Task

# The true-positive rate that each area under the ROC curve counts from.
MIN_TPR = {"auc": 0.0, "pauc": 0.8}
_EDGE = float(np.finfo("float64").eps)


@dataclass(frozen=True)
class Formula:
    title: str
    tasks: tuple[str, ...]
    reads: str  # What it looks at in predictions: their "order", "decisions", "probabilities" or "values".
    statistics: Callable[[np.ndarray, np.ndarray, Task], list[Any]]  # Matrices of [row, statistic].
    terms: Callable[[np.ndarray], np.ndarray]  # From one matrix's sums to [..., term]; NaN where undefined.
    higher_is_better: bool = True
    # scikit-learn's own function, which gives the score that is reported. Its first argument is the module.
    reported: Callable[[Any, np.ndarray, np.ndarray, Task], float] | None = None

    def all_terms(self, sums: list[np.ndarray]) -> np.ndarray:
        with np.errstate(invalid="ignore", divide="ignore"):
            return np.concatenate([self.terms(part.astype("float64", copy=False)) for part in sums], axis=-1)

    def from_sums(self, sums: list[np.ndarray]) -> np.ndarray:
        """The mean of the terms that are defined."""
        terms = self.all_terms(sums)
        with np.errstate(invalid="ignore"):
            return np.nansum(terms, axis=-1) / np.isfinite(terms).sum(axis=-1)

    def sums(self, y: np.ndarray, pred: np.ndarray, task: Task) -> list[np.ndarray]:
        return [part.sum(axis=0) for part in self.statistics(y, pred, task)]


def has_both_classes(y: np.ndarray) -> np.ndarray:
    return np.asarray(y.any(axis=0) & ~y.all(axis=0))


def sorted_score(positives: np.ndarray, negatives: np.ndarray, name: str) -> float:
    """From each class's negated, sorted predictions. In a blend's search it is far quicker than cells."""
    if name == "auc":
        lost = negatives.searchsorted(positives).sum() + negatives.searchsorted(positives, "right").sum()
        return float(1 - lost / (2 * len(positives) * len(negatives)))
    steps, tied = np.unique(positives, return_counts=True)
    edges = np.column_stack([negatives.searchsorted(steps), negatives.searchsorted(steps, "right")])
    counts = np.zeros(4 * len(steps) + 2)
    counts[::2] = np.diff(edges.ravel(), prepend=0, append=len(negatives))
    counts[3::4] = tied
    return float(FORMULAS[name].from_sums([counts]))


def _curve_cells(y: np.ndarray, pred: np.ndarray, task: Task) -> list[Any]:
    """Two cells (negative, positive) for each value that a positive has and each gap, highest first."""
    from scipy import sparse

    parts, y, n = [], y > 0.5, len(y)
    for j in np.flatnonzero(has_both_classes(y)):
        steps = np.unique(-pred[y[:, j], j])
        level = np.searchsorted(steps, -pred[:, j], "left") + np.searchsorted(steps, -pred[:, j], "right")
        cells = (np.ones(n), 2 * level + y[:, j], np.arange(n + 1))
        parts.append(sparse.csr_array(cells, shape=(n, 4 * len(steps) + 2)))
    return parts


def _area(counts: np.ndarray, floor: float) -> np.ndarray:
    negatives, positives = counts[..., ::2], counts[..., 1::2]
    total = positives.sum(axis=-1, keepdims=True)
    found = np.cumsum(positives, axis=-1)
    start = np.maximum((found - positives) / total - floor, 0)
    end = np.maximum(found / total - floor, 0)
    # Tied rows make a sloping segment of the curve, of which only a share may be above the floor.
    share = np.where(start > 0, 1, end * total / np.maximum(positives, 1))
    return ((negatives * share * (start + end) / 2).sum(axis=-1) / negatives.sum(axis=-1))[..., None]


def _precision(counts: np.ndarray) -> np.ndarray:
    negatives, positives = counts[..., ::2], counts[..., 1::2]
    precision = positives.cumsum(axis=-1) / np.maximum((positives + negatives).cumsum(axis=-1), 1)
    return ((positives * precision).sum(axis=-1) / positives.sum(axis=-1))[..., None]


def _ratios(sums: np.ndarray) -> np.ndarray:
    """The first half of the sums over the second."""
    above, below = np.split(sums, 2, axis=-1)
    return above / below


def _mean_of(values: np.ndarray) -> list[np.ndarray]:
    values = values.reshape(len(values), -1)
    return [np.hstack([values, np.ones_like(values)])]


def _overlap(true: np.ndarray, chosen: np.ndarray) -> list[np.ndarray]:
    return [np.hstack([2 * true.view("uint8") * chosen, true.view("uint8") + chosen])]


def _correct(y: np.ndarray, pred: np.ndarray, task: Task) -> list[np.ndarray]:
    return _mean_of(np.equal(*task.true_and_chosen(y, pred)).all(axis=1))


def _recalled(y: np.ndarray, pred: np.ndarray, task: Task) -> list[np.ndarray]:
    true, chosen = task.true_and_chosen(y, pred)
    return [np.hstack([true & chosen, true])]


def _f1(y: np.ndarray, pred: np.ndarray, task: Task) -> list[np.ndarray]:
    true, chosen = y > 0.5, task.decisions(pred)
    if task.name == "binary":
        return _overlap(true, chosen)
    named = true.sum(axis=1) + chosen.sum(axis=1)
    return _mean_of(np.where(named, 2 * (true & chosen).sum(axis=1) / np.maximum(named, 1), 1))


def _probabilities(pred: np.ndarray, task: Task) -> np.ndarray:
    if pred.min() < -1e-6 or pred.max() > 1 + 1e-6:
        raise KitError(
            f"This metric needs probabilities, but the predictions run from {pred.min():g} to "
            f"{pred.max():g}. Apply a sigmoid or a softmax first."
        )
    pred = pred.clip(_EDGE, 1 - _EDGE)
    return pred / pred.sum(axis=1, keepdims=True) if task.exclusive else pred


def _surprise(y: np.ndarray, pred: np.ndarray, task: Task) -> list[np.ndarray]:
    pred = _probabilities(pred, task)
    given = (y * pred).sum(axis=1) if task.exclusive else np.where(y > 0.5, pred, 1 - pred)
    return _mean_of(-np.log(given))


def _class_numbers(y: np.ndarray, pred: np.ndarray, task: Task) -> list[np.ndarray]:
    return [side.argmax(axis=1) for side in task.true_and_chosen(y, pred)]


def _distances(y: np.ndarray, pred: np.ndarray, task: Task) -> list[np.ndarray]:
    a, b = _class_numbers(y, pred, task)
    return [np.column_stack([(a - b) ** 2, a**2 + b**2, a, b, np.ones_like(a)])]


def _kappa(sums: np.ndarray) -> np.ndarray:
    observed, squares, a, b, rows = np.split(sums, 5, axis=-1)
    return 1 - observed / (squares - 2 * a * b / rows)


def _spreads(y: np.ndarray, pred: np.ndarray, task: Task) -> list[np.ndarray]:
    centred = y - y.mean(axis=0)
    return [np.hstack([(y - pred) ** 2, centred**2, centred, np.ones_like(y)])]


def _explained(sums: np.ndarray) -> np.ndarray:
    errors, squares, total, rows = np.split(sums, 4, axis=-1)
    spread = squares - total**2 / rows
    return 1 - errors / np.where(spread > 1e-12 * squares, spread, np.nan)


def _their_precision(sklearn: Any, y: np.ndarray, pred: np.ndarray, task: Task) -> float:
    scored = np.flatnonzero(has_both_classes(y > 0.5))
    return float(np.mean([sklearn.average_precision_score(y[:, j] > 0.5, pred[:, j]) for j in scored]))


def _their_f1(sklearn: Any, y: np.ndarray, pred: np.ndarray, task: Task) -> float:
    if task.name == "binary":
        return sklearn.f1_score(y[:, 0] > 0.5, pred[:, 0] > 0.5)
    return sklearn.f1_score(y > 0.5, pred > 0.5, average="samples", zero_division=1.0)


def _their_log_loss(sklearn: Any, y: np.ndarray, pred: np.ndarray, task: Task) -> float:
    pred = _probabilities(pred, task)
    if task.exclusive:
        return sklearn.log_loss(y.argmax(axis=1), pred, labels=np.arange(y.shape[1]))
    return sklearn.log_loss(y.ravel().round(), pred.ravel(), labels=[0, 1])


def _their_recall(sklearn: Any, y: np.ndarray, pred: np.ndarray, task: Task) -> float:
    """`balanced_accuracy_score`, without its warning about a class that is only ever predicted."""
    true, chosen = _class_numbers(y, pred, task)
    return sklearn.recall_score(true, chosen, labels=np.unique(true), average="macro")


def _their_kappa(sklearn: Any, y: np.ndarray, pred: np.ndarray, task: Task) -> float:
    grades = np.arange(len(task.classes))
    return sklearn.cohen_kappa_score(*_class_numbers(y, pred, task), labels=grades, weights="quadratic")


def _their_r2(sklearn: Any, y: np.ndarray, pred: np.ndarray, task: Task) -> float:
    varies = np.ptp(y, axis=0) > 0
    return sklearn.r2_score(y[:, varies], pred[:, varies])


_LABELS = ("binary", "multiclass", "multilabel")
_NUMBERS = ("regression", "ordinal")
FORMULAS = {
    "auc": Formula("AUC", _LABELS, "order", _curve_cells, partial(_area, floor=MIN_TPR["auc"])),
    "pauc": Formula("pAUC", _LABELS, "order", _curve_cells, partial(_area, floor=MIN_TPR["pauc"])),
    "accuracy": Formula("accuracy", (*_LABELS, "ordinal"), "decisions", _correct, _ratios),
    "macro_f1": Formula(
        "macro F1",
        (*_LABELS, "ordinal"),
        "decisions",
        lambda y, pred, task: _overlap(*task.true_and_chosen(y, pred)),
        _ratios,
    ),
    "log_loss": Formula("log loss", _LABELS, "probabilities", _surprise, _ratios, False, _their_log_loss),
    "balanced_accuracy": Formula(
        "balanced accuracy",
        ("binary", "multiclass", "ordinal"),
        "decisions",
        _recalled,
        _ratios,
        reported=_their_recall,
    ),
    "average_precision": Formula(
        "average precision", _LABELS, "order", _curve_cells, _precision, reported=_their_precision
    ),
    "f1": Formula("F1", ("binary", "multilabel"), "decisions", _f1, _ratios, reported=_their_f1),
    "pf1": Formula(
        "pF1",
        ("binary",),
        "probabilities",
        lambda y, pred, task: [np.hstack([2 * y * _probabilities(pred, task), y + pred])],
        _ratios,
    ),
    "qwk": Formula(
        "quadratic kappa", ("ordinal", "multiclass"), "decisions", _distances, _kappa, reported=_their_kappa
    ),
    "rmse": Formula(
        "RMSE",
        _NUMBERS,
        "values",
        lambda y, pred, task: _mean_of((y - pred) ** 2),
        lambda sums: np.sqrt(_ratios(sums)),
        False,
        lambda sklearn, y, pred, task: sklearn.root_mean_squared_error(y, pred),
    ),
    "mae": Formula(
        "MAE",
        _NUMBERS,
        "values",
        lambda y, pred, task: _mean_of(np.abs(y - pred)),
        _ratios,
        False,
        lambda sklearn, y, pred, task: sklearn.mean_absolute_error(y, pred),
    ),
    "r2": Formula("R²", _NUMBERS, "values", _spreads, _explained, reported=_their_r2),
}
