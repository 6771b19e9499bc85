"""The built-in metrics. Each is a function of sums over rows, which makes resampling and searching cheap."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kitlib._errors import KitError
from kitlib.tasks.kinds import Task

# The true-positive rate that each area under the ROC curve counts from.
MIN_TPR = {"auc": 0.0, "pauc": 0.8}
MOST_GUESSES = 1000
_EDGE = float(np.finfo("float64").eps)


@dataclass(frozen=True)
class Formula:
    title: str
    tasks: tuple[str, ...]
    # What it looks at: a column's "order", a row's "ranking", "decisions", "probabilities" or "values".
    reads: str
    statistics: Callable[[np.ndarray, np.ndarray, Task], list[Any]]  # Matrices of [row, statistic].
    terms: Callable[[np.ndarray], np.ndarray]  # From one matrix's sums to [..., term]; NaN where undefined.
    higher_is_better: bool = True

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


def are_probabilities(pred: ArrayLike) -> bool:
    return not (np.min(pred) < -1e-6 or np.max(pred) > 1 + 1e-6)


def has_both_classes(y: np.ndarray) -> np.ndarray:
    return np.asarray(y.any(axis=0) & ~y.all(axis=0))


def sorted_score(positives: np.ndarray, negatives: np.ndarray, name: str) -> float:
    """The metric `name`, from each class's negated and sorted predictions.

    In a blend's search, this is far quicker than counting the cells of `_curve_cells`.
    """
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
    """For each column, a sparse matrix that puts every row into one cell along the curve.

    The levels of the curve are the predictions that positives have and the gaps between them, highest
    first. Each level has two cells: one for its negatives, and one for its positives.
    """
    from scipy import sparse

    rows = len(y)
    true = task.decisions(y)
    parts = []
    for column in np.flatnonzero(has_both_classes(true)):
        is_positive = true[:, column]
        negated = -pred[:, column]
        steps = np.unique(negated[is_positive])
        level = np.searchsorted(steps, negated, "left") + np.searchsorted(steps, negated, "right")
        cells = (np.ones(rows), 2 * level + is_positive, np.arange(rows + 1))
        parts.append(sparse.csr_array(cells, shape=(rows, 4 * len(steps) + 2)))
    return parts


def _area(counts: np.ndarray, floor: float) -> np.ndarray:
    """The area under the ROC curve that lies above the true-positive rate `floor`."""
    negatives = counts[..., ::2]
    positives = counts[..., 1::2]
    total = positives.sum(axis=-1, keepdims=True)
    found = np.cumsum(positives, axis=-1)
    start = np.maximum((found - positives) / total - floor, 0)
    end = np.maximum(found / total - floor, 0)
    # Tied rows make a sloping segment of the curve, of which only a share may be above the floor.
    share = np.where(start > 0, 1, end * total / np.maximum(positives, 1))
    area = (negatives * share * (start + end) / 2).sum(axis=-1) / negatives.sum(axis=-1)
    return area[..., None]


def _precision(counts: np.ndarray) -> np.ndarray:
    negatives = counts[..., ::2]
    positives = counts[..., 1::2]
    precision = positives.cumsum(axis=-1) / np.maximum((positives + negatives).cumsum(axis=-1), 1)
    return ((positives * precision).sum(axis=-1) / positives.sum(axis=-1))[..., None]


def _ratios(sums: np.ndarray) -> np.ndarray:
    """The first half of the sums over the second."""
    above, below = np.split(sums, 2, axis=-1)
    return above / below


def _mean_of(values: np.ndarray) -> list[np.ndarray]:
    """The values beside ones, so that `_ratios` of their sums is their mean."""
    values = values.reshape(len(values), -1)
    return [np.hstack([values, np.ones_like(values)])]


def _overlap(true: np.ndarray, chosen: np.ndarray) -> list[np.ndarray]:
    return [np.hstack([2 * true.view("uint8") * chosen, true.view("uint8") + chosen])]


def _correct(y: np.ndarray, pred: np.ndarray, task: Task) -> list[np.ndarray]:
    return _mean_of(np.equal(*task.true_and_chosen(y, pred)).all(axis=1))


def _recalled(y: np.ndarray, pred: np.ndarray, task: Task) -> list[np.ndarray]:
    true, chosen = task.true_and_chosen(y, pred)
    return [np.hstack([true & chosen, true])]


def _f_score(beta: int, y: np.ndarray, pred: np.ndarray, task: Task) -> list[np.ndarray]:
    true = task.decisions(y)
    chosen = task.decisions(pred)
    numerator = (1 + beta**2) * (true & chosen).sum(axis=1)
    denominator = beta**2 * true.sum(axis=1) + chosen.sum(axis=1)
    if task.name == "binary":
        return [np.column_stack([numerator, denominator])]
    return _mean_of(np.where(denominator, numerator / np.maximum(denominator, 1), 1))


def _all_overlaps(y: np.ndarray, pred: np.ndarray, task: Task) -> list[np.ndarray]:
    true, chosen = task.true_and_chosen(y, pred)
    return [np.column_stack([2 * (true & chosen).sum(axis=1), true.sum(axis=1) + chosen.sum(axis=1)])]


def likeliest(pred: np.ndarray, count: int) -> np.ndarray:
    """Each row's best columns, in order. Of equals the first wins, in a score and in a submission alike."""
    left = pred.astype("float64")
    rows = np.arange(len(pred))
    best = np.empty((len(pred), min(count, pred.shape[1])), "int64")
    for place in best.T:  # For a few guesses among thousands of classes, far quicker than sorting.
        place[:] = left.argmax(axis=1)
        left[rows, place] = -np.inf
    return best


def _precision_at(count: int, y: np.ndarray, pred: np.ndarray, task: Task) -> list[np.ndarray]:
    true = task.decisions(y)
    hits = np.take_along_axis(true, likeliest(pred, count), axis=1)
    precision = hits.cumsum(axis=1) / np.arange(1, hits.shape[1] + 1)
    return _mean_of((hits * precision).sum(axis=1) / true.sum(axis=1).clip(1, count))


def _probabilities(pred: np.ndarray, task: Task) -> np.ndarray:
    if not are_probabilities(pred):
        raise KitError(
            f"This metric needs probabilities, but the predictions run from {pred.min():g} to "
            f"{pred.max():g}. Apply a sigmoid or a softmax first."
        )
    pred = pred.clip(_EDGE, 1 - _EDGE)
    return pred / pred.sum(axis=1, keepdims=True) if task.exclusive else pred


def _cross_entropy(y: np.ndarray, pred: np.ndarray, task: Task) -> np.ndarray:
    pred = _probabilities(pred, task)
    if task.exclusive:  # Shares that were rounded add up to 1 only nearly.
        return -(y * np.log(pred)).sum(axis=1) / y.sum(axis=1)
    return -(y * np.log(pred) + (1 - y) * np.log(1 - pred))


def _surprise(y: np.ndarray, pred: np.ndarray, task: Task) -> list[np.ndarray]:
    return _mean_of(_cross_entropy(y, pred, task))


def _divergence(y: np.ndarray, pred: np.ndarray, task: Task) -> list[np.ndarray]:
    return _mean_of(_cross_entropy(y, pred, task) - _cross_entropy(y, y, task))


def _distances(y: np.ndarray, pred: np.ndarray, task: Task) -> list[np.ndarray]:
    true, chosen = (mask.argmax(axis=1) for mask in task.true_and_chosen(y, pred))
    return [np.column_stack([(true - chosen) ** 2, true**2 + chosen**2, true, chosen, np.ones_like(true)])]


def _kappa(sums: np.ndarray) -> np.ndarray:
    observed, squares, true, chosen, rows = np.split(sums, 5, axis=-1)
    expected = squares - 2 * true * chosen / rows
    return 1 - observed / expected


def _root_of_ratios(sums: np.ndarray) -> np.ndarray:
    return _ratios(sums) ** 0.5


def _errors(power: int, y: np.ndarray, pred: np.ndarray, task: Task) -> list[np.ndarray]:
    return _mean_of(np.abs(y - pred) ** power)


def _spreads(y: np.ndarray, pred: np.ndarray, task: Task) -> list[np.ndarray]:
    centred = y - y.mean(axis=0)
    return [np.hstack([(y - pred) ** 2, centred**2, centred, np.ones_like(y)])]


def _explained(sums: np.ndarray) -> np.ndarray:
    errors, squares, total, rows = np.split(sums, 4, axis=-1)
    spread = squares - total**2 / rows
    return 1 - errors / np.where(spread > 1e-12 * squares, spread, np.nan)


def _log_errors(y: np.ndarray, pred: np.ndarray, task: Task) -> list[np.ndarray]:
    """A negative prediction counts as 0, which is what a submission gets for it."""
    if y.min() < 0:
        raise KitError(f"RMSLE needs labels of 0 or more, unlike {y.min():g}. Choose another metric.")
    return _errors(2, np.log1p(y), np.log1p(pred.clip(0)), task)


def _agreements(y: np.ndarray, pred: np.ndarray, task: Task) -> list[np.ndarray]:
    true, chosen = task.true_and_chosen(y, pred)
    return [np.hstack([true, chosen, true & chosen])]


def _matthews(sums: np.ndarray) -> np.ndarray:
    true, chosen, right = np.split(sums, 3, axis=-1)
    rows = true.sum(axis=-1)
    covariance = rows * right.sum(axis=-1) - (true * chosen).sum(axis=-1)
    of_labels, of_choices = (rows**2 - (counts**2).sum(axis=-1) for counts in (true, chosen))
    return (covariance / np.sqrt(of_labels * np.maximum(of_choices, 1)))[..., None]


def _levels(y: np.ndarray, pred: np.ndarray, task: Task) -> list[Any]:
    """Ranks change with the rows that are drawn, so each row keeps statistics of its own.

    For each column, they are a 1 and the places of the row's label and prediction among the distinct values.
    """
    from scipy import sparse

    rows = len(y)
    cells = (np.arange(rows)[:, None] + rows * np.arange(3)).ravel()
    parts = []
    for sides in zip(y.T, pred.T, strict=True):
        levels = [np.unique(side, return_inverse=True)[1] for side in sides]
        values = np.column_stack([np.ones(rows), *levels]).ravel()
        parts.append(sparse.csr_array((values, cells, 3 * np.arange(rows + 1)), shape=(rows, 3 * rows)))
    return parts


def _rank_correlation(sums: np.ndarray) -> np.ndarray:
    if sums.ndim > 1:
        return np.array(list(map(_rank_correlation, sums)))
    copies, *sides = np.split(sums, 3)
    ranks = []
    for side in sides:
        levels = (side / np.maximum(copies, 1)).round().astype("int64")
        tied = np.bincount(levels, copies)
        ranks.append((tied.cumsum() - tied / 2 - copies.sum() / 2)[levels])  # The mean rank is 0.
    true, predicted = ranks
    # As for the MCC, predictions that are all the same score 0.
    spread = (copies @ true**2) * (copies @ predicted**2 or 1)
    return np.array([copies @ (true * predicted) / np.sqrt(spread)])


def _class_overlaps(y: np.ndarray, pred: np.ndarray, task: Task) -> list[np.ndarray]:
    return _overlap(*task.true_and_chosen(y, pred))


def _soft_overlap(y: np.ndarray, pred: np.ndarray, task: Task) -> list[np.ndarray]:
    return [np.hstack([2 * y * _probabilities(pred, task), y + pred])]


_LABELS = ("binary", "multiclass", "multilabel")
_CLASSES = ("binary", "multiclass", "ordinal")
_NUMBERS = ("regression", "ordinal")
FORMULAS = {
    "auc": Formula("AUC", _LABELS, "order", _curve_cells, partial(_area, floor=MIN_TPR["auc"])),
    "pauc": Formula("pAUC", _LABELS, "order", _curve_cells, partial(_area, floor=MIN_TPR["pauc"])),
    "accuracy": Formula("accuracy", (*_LABELS, "ordinal"), "decisions", _correct, _ratios),
    "macro_f1": Formula("macro F1", (*_LABELS, "ordinal"), "decisions", _class_overlaps, _ratios),
    "log_loss": Formula("log loss", _LABELS, "probabilities", _surprise, _ratios, higher_is_better=False),
    "kl": Formula("KL divergence", _LABELS, "probabilities", _divergence, _ratios, higher_is_better=False),
    "balanced_accuracy": Formula("balanced accuracy", _CLASSES, "decisions", _recalled, _ratios),
    "average_precision": Formula("average precision", _LABELS, "order", _curve_cells, _precision),
    "f1": Formula("F1", ("binary", "multilabel"), "decisions", partial(_f_score, 1), _ratios),
    "f2": Formula("F2", ("binary", "multilabel"), "decisions", partial(_f_score, 2), _ratios),
    "micro_f1": Formula("micro F1", (*_LABELS, "ordinal"), "decisions", _all_overlaps, _ratios),
    "pf1": Formula("pF1", ("binary",), "probabilities", _soft_overlap, _ratios),
    "qwk": Formula("quadratic kappa", ("ordinal", "multiclass"), "decisions", _distances, _kappa),
    "rmse": Formula("RMSE", _NUMBERS, "values", partial(_errors, 2), _root_of_ratios, higher_is_better=False),
    "mae": Formula("MAE", _NUMBERS, "values", partial(_errors, 1), _ratios, higher_is_better=False),
    "r2": Formula("R²", _NUMBERS, "values", _spreads, _explained),
    "mcc": Formula("MCC", _CLASSES, "decisions", _agreements, _matthews),
    "spearman": Formula("Spearman correlation", _NUMBERS, "values", _levels, _rank_correlation),
    "rmsle": Formula("RMSLE", _NUMBERS, "values", _log_errors, _root_of_ratios, higher_is_better=False),
}


def guesses_of(name: str) -> int | None:
    """The k of "map@<k>"."""
    match = re.fullmatch(r"map@([1-9][0-9]{0,3})", name)
    return int(match[1]) if match and int(match[1]) <= MOST_GUESSES else None


def formula_named(name: str) -> Formula | None:
    if count := guesses_of(name):
        return Formula(name.upper(), _LABELS[1:], "ranking", partial(_precision_at, count), _ratios)
    return FORMULAS.get(name)
