"""A linear model for any task, with the penalty that does best on parts of its own training rows."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pandas as pd

from kitlib.hardware import machine
from kitlib.hardware.clock import keep_time
from kitlib.members.second_stage import Lesson
from kitlib.tasks.kinds import Task

_PENALTIES = 10 ** np.arange(5, -1.5, -0.5)  # On half the squared weights, beside the sum of the losses.
_PARTS = 3
_MOST_THREADS = 16
_ROWS_FOR_ONE_PART = 5000  # With more, a single held-out part tells the penalties apart.
_OUTPUTS_A_ROW = 20  # With many outputs, a row costs and tells as much as several.
_INTERCEPT_PENALTY = 0.01  # Only so that a class which no row has gets a finite one.
_CURVATURE = 0.05  # A typical second derivative of the cross-entropy. It sets the speed, not the result.


@dataclass(frozen=True)
class LinearModel:
    task: Task
    coefficients: np.ndarray  # [column, output], with the intercepts as a last row.
    centre: np.ndarray = field(default_factory=lambda: np.empty(0))  # The mean of its inputs, once fitted.

    @classmethod
    def fit(cls, lesson: Lesson) -> Self:
        coefficients = fit_linear(lesson.task, lesson.x, lesson.labels, lesson.weights, lesson.groups)
        return cls(lesson.task, coefficients, lesson.x.mean(axis=0))

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.task.activate(x @ self.coefficients[:-1] + self.coefficients[-1])


def fit_linear(
    task: Task, x: np.ndarray, y: np.ndarray, weights: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """The coefficients as [column, output], with the intercepts as a last row.

    `weights` are as `task.loss_weights` gives them.
    """
    from threadpoolctl import threadpool_limits

    keep_time("the linear fit")
    centre = x.mean(axis=0)
    axes = _principal_axes(x - centre)
    # The penalty is the same along any axes, and along these the solver needs a tenth of the steps.
    turned = np.hstack([(x - centre) @ axes, np.ones((len(x), 1), np.float32)])
    mean = y.mean(axis=0) if task.scaled else 0
    deviation = y.std(axis=0) if task.scaled else np.ones(1)
    y = (y - mean) / np.where(deviation > 0, deviation, 1)
    weights = weights / weights.mean()
    # NumPy and SciPy each have their own threads, which would wait for each other.
    threads = min(max(machine.cores() // 2, 1), _MOST_THREADS)
    with threadpool_limits(threads, "blas"):
        penalty, start = _best_penalty(task, turned, y, weights, groups)
        solved = _solve(task, turned, y, weights, penalty, start) * deviation
    slopes = axes @ solved[:-1]
    return np.vstack([slopes, solved[-1] + mean - centre @ slopes])


def _principal_axes(x: np.ndarray) -> np.ndarray:
    from scipy.linalg import eigh

    wide = x.shape[1] > len(x)
    if wide:  # These axes are divided by small numbers below. The others need only be at right angles.
        x = x.astype(np.float64)
    squares, axes = eigh(x @ x.T if wide else x.T @ x, overwrite_a=True, driver="evd")
    kept = squares > 1e-9 * squares.max()
    axes = x.T @ axes[:, kept] / np.sqrt(squares[kept]) if wide else axes[:, kept]
    return axes.astype(np.float32)


def _best_penalty(
    task: Task, x: np.ndarray, y: np.ndarray, weights: np.ndarray, groups: np.ndarray
) -> tuple[float, np.ndarray]:
    """The penalty with the least held-out loss, and a solution to start from.

    Penalties are tried from the strongest down, until that loss rises.
    """
    masks = held_out_parts(groups, y.shape[1])
    start = np.zeros((x.shape[1], y.shape[1]))
    solved = [start] * len(masks)
    best = (_PENALTIES[0], start)
    if not masks:
        return best
    least = np.inf
    for penalty in _PENALTIES:
        loss = 0.0
        for place, out in enumerate(masks):
            solved[place] = _solve(task, x[~out], y[~out], weights[~out], penalty, solved[place])
            loss += weighted_loss(task, x[out] @ solved[place].astype(np.float32), y[out], weights[out])
        if loss < least:
            least = loss
            best = (penalty, solved[0])
        elif loss > 1.01 * least:
            break
    return best


def held_out_parts(groups: np.ndarray, outputs: int) -> list[np.ndarray]:
    """Masks of whole groups, on which to choose a penalty. With a single group, no rows can be held out."""
    numbers = pd.factorize(groups, sort=True)[0]
    parts = np.random.default_rng(0).permutation(numbers.max() + 1)[numbers] % _PARTS
    masks = [parts == part for part in np.unique(parts)] if numbers.any() else []
    is_large = len(groups) * max(outputs // _OUTPUTS_A_ROW, 1) > _ROWS_FOR_ONE_PART
    return masks[:1] if is_large else masks


def weighted_loss(task: Task, logits: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    losses = task.losses(task.loss_names[0], y, logits.astype(np.float64), 0)
    return float((weights * losses).sum()) / (2 if task.scaled else 1)


def _solve(
    task: Task, x: np.ndarray, y: np.ndarray, weights: np.ndarray, penalty: float, start: np.ndarray
) -> np.ndarray:
    from scipy.optimize import minimize

    penalties = np.r_[np.full(x.shape[1] - 1, penalty), _INTERCEPT_PENALTY][:, None]
    squares = np.einsum("ij,ij->j", x, x)[:, None]
    scale = (squares * (1 if task.scaled else _CURVATURE) + penalties) ** -0.5

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        keep_time("the linear fit")
        coefficients = flat.reshape(start.shape) * scale
        logits = x @ coefficients.astype(np.float32)
        errors = (weights * (task.activate(logits) - y)).astype(np.float32)
        loss = weighted_loss(task, logits, y, weights) + (penalties * coefficients**2).sum() / 2
        gradient = (errors.T @ x).T + penalties * coefficients
        return loss, (gradient * scale).ravel()

    options = {"maxiter": 100, "ftol": 1e-6}
    found = minimize(loss_and_gradient, (start / scale).ravel(), jac=True, method="L-BFGS-B", options=options)
    return found.x.reshape(start.shape) * scale
