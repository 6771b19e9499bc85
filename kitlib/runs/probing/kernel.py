"""Kernel ridge regression for any task: a row's prediction comes from the examples that resemble it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from kitlib._errors import KitError
from kitlib.hardware.clock import keep_time
from kitlib.members.second_stage import Lesson
from kitlib.runs.probing.linear import held_out_parts, weighted_loss
from kitlib.tasks.kinds import Task

KERNEL = "kernel"
MOST_EXAMPLES = 15_000  # The likeness of each pair is in memory, twice.
_PENALTIES = 10 ** np.arange(1.5, -2.1, -0.5)  # Beside an example's likeness to itself, which is 1.
_SLOPES = (0.25, 8)  # A steeper one would round confident predictions to 1, and so tie them.
_LEAST_NOISE = 1e-3
_ROWS_AT_ONCE = 4096


class Shape(NamedTuple):
    """What a fit finds beside its coefficients."""

    width: float  # The mean squared distance of two examples.
    noise: float  # An estimate of a share that is below this says little.
    slope: float  # Of the logits.


@dataclass(frozen=True)
class KernelModel:
    task: Task
    lesson: Callable[[], Lesson]  # Made at each use, since the examples of all folds would fill the memory.
    coefficients: np.ndarray  # [example, output], with the labels' mean as a last row.
    shape: Shape

    @classmethod
    def fit(cls, lesson: Callable[[], Lesson]) -> Self:
        given = lesson()
        examples = given.x - given.x.mean(axis=0)
        width = 2 * float((examples**2).sum(axis=1).mean()) or 1.0
        likeness = _likeness(examples, examples, width)
        weights = given.weights.mean(axis=1) / given.weights.mean()
        penalty, rows, estimates = _best_penalty(likeness, given, weights)
        shape = Shape(width, *_link(given.task, estimates, given.labels[rows], given.weights[rows]))
        return cls(given.task, lesson, _solve(likeness, given.labels, weights, penalty), shape)

    def predict(self, x: np.ndarray) -> np.ndarray:
        examples = self.lesson().x
        centre = examples.mean(axis=0)
        examples = examples - centre
        parts = np.split(x - centre, range(_ROWS_AT_ONCE, len(x), _ROWS_AT_ONCE))
        estimates = np.vstack(
            [_estimates(_likeness(part, examples, self.shape.width), self.coefficients) for part in parts]
        )
        return self.task.activate(self.shape.slope * _logits(self.task, estimates, self.shape.noise))


def check_examples(count: int) -> None:
    if count > MOST_EXAMPLES:
        raise KitError(
            f"A kernel model takes at most {MOST_EXAMPLES:,} examples, and there are {count:,}. Leave out "
            "`estimator`, to fit a linear model."
        )


def _likeness(x: np.ndarray, examples: np.ndarray, width: float) -> np.ndarray:
    """The Gaussian kernel, as [row, example]. Both are centred, or rounding would spoil their distances."""
    keep_time("the kernel model")
    found = x @ examples.T
    found *= 2
    found -= np.einsum("ij,ij->i", x, x)[:, None]
    found -= np.einsum("ij,ij->i", examples, examples)
    found /= width
    return np.exp(found, out=found)


def _estimates(likeness: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    return (likeness @ coefficients[:-1]).astype(np.float64) + coefficients[-1]


def _solve(likeness: np.ndarray, y: np.ndarray, weights: np.ndarray, penalty: float) -> np.ndarray:
    """It overwrites `likeness`. The weights multiply both sides, so that a row may have none."""
    from scipy.linalg import cho_factor, cho_solve

    keep_time("the kernel model")
    mean = weights @ y / (weights.sum() or 1)
    roots = np.sqrt(weights, dtype=np.float32)[:, None]
    likeness *= roots
    likeness *= roots.T
    likeness[np.diag_indices(len(y))] += penalty
    factor = cho_factor(likeness.T, overwrite_a=True, check_finite=False)
    solved = cho_solve(factor, (roots * (y - mean)).astype(np.float32), check_finite=False)
    return np.vstack([roots * solved, mean], dtype=np.float32)


def _best_penalty(
    likeness: np.ndarray, lesson: Lesson, weights: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """The penalty with the least held-out error; the rows that were held out, and their estimates.

    In that error a row counts by the root of its weight, or the few rows of a rare class would choose alone.
    """
    y = lesson.labels.astype(np.float64)
    masks = held_out_parts(lesson.groups, y.shape[1])
    if not masks:
        return _PENALTIES[0], np.empty(0, int), y[:0]
    rows = np.concatenate(list(map(np.flatnonzero, masks)))
    units = np.where(y.std(axis=0) > 0, y.std(axis=0), 1) if lesson.task.scaled else 1
    tried: list[tuple[float, float, np.ndarray]] = []
    for penalty in _PENALTIES:
        by_part = []
        for out in masks:
            coefficients = _solve(likeness[np.ix_(~out, ~out)], y[~out], weights[~out], penalty)
            by_part.append(_estimates(likeness[np.ix_(out, ~out)], coefficients))
        estimates = np.vstack(by_part)
        error = np.sqrt(weights[rows]) @ (((estimates - y[rows]) / units) ** 2).sum(axis=1)
        if tried and error > tried[-1][0]:
            break
        tried.append((error, penalty, estimates))
    _, penalty, estimates = tried[-1]
    return penalty, rows, estimates


def _link(task: Task, estimates: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """The noise and the slope that turn held-out estimates of shares into the best probabilities."""
    from scipy.optimize import minimize_scalar

    if task.scaled or not len(y):
        return _LEAST_NOISE, 1.0
    # No share is below 0 or above 1, so whatever lies there is noise.
    beyond = np.r_[estimates[estimates < 0], estimates[estimates > 1] - 1]
    noise = max(float(np.sqrt((beyond**2).sum() / max(len(beyond), 1))), _LEAST_NOISE)
    logits = _logits(task, estimates, noise)

    def loss(slope: float) -> float:
        keep_time("the kernel model")
        return weighted_loss(task, slope * logits, y, weights)

    return noise, float(minimize_scalar(loss, bounds=_SLOPES, method="bounded", options={"xatol": 0.02}).x)


def _logits(task: Task, estimates: np.ndarray, noise: float) -> np.ndarray:
    def logarithm(shares: np.ndarray) -> np.ndarray:
        """It goes on as a straight line below zero, so that the order of the rows is kept."""
        scaled = shares / noise
        return np.where(scaled < -30, scaled, np.log(np.logaddexp(0, scaled.clip(-30))))

    if task.scaled:
        return estimates
    return logarithm(estimates) if task.exclusive else logarithm(estimates) - logarithm(1 - estimates)
