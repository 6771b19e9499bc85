"""What a target means: its labels as numbers, the model's outputs, and its loss.

A new kind of target is a subclass of `Task`, listed in `TASKS`.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from kitlib._errors import KitError

Array = Any  # JAX's inside the step, and NumPy's on the host.


@dataclass(frozen=True)
class Task:
    """The base class gives each of `classes` an independent sigmoid. Subclasses change what differs."""

    name: ClassVar[str]
    activation: ClassVar[str] = "sigmoid"
    loss_names: ClassVar[tuple[str, ...]] = ("cross_entropy", "focal")  # The first is the default.
    default_metric: ClassVar[str] = "auc"
    exclusive: ClassVar[bool] = False  # Whether a row's predictions add up to 1.
    scaled: ClassVar[bool] = False  # Whether labels are numbers in their own units, and not shares of 1.

    classes: tuple[str, ...]
    positive_class: str | None = None  # The one class that is scored, where the others are only learnt.

    @property
    def columns(self) -> list[str]:
        """The names of a prediction's columns, one for each output of the model."""
        return [f"pred_{name}" for name in self.classes]

    @property
    def outputs(self) -> int:
        return len(self.columns)

    def labels(self, cells: pd.DataFrame) -> np.ndarray:
        """The table's target columns as float32 [row, output], with NaN for what is no label."""
        labels = _numbers(cells)
        return np.where((labels >= 0) & (labels <= 1), labels, np.nan)

    def activate(self, logits: Array) -> Array:
        return logits.__array_namespace__().exp(self._log_probabilities(logits))

    def scored(self, outputs: np.ndarray) -> np.ndarray:
        """The outputs that the table's own target is about."""
        if self.positive_class is None:
            return outputs
        return outputs[:, [self.classes.index(self.positive_class)]]

    def frame(self, id: str, ids: np.ndarray, pred: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame({id: ids, **dict(zip(self.columns, pred.T, strict=True))})

    def decisions(self, pred: np.ndarray) -> np.ndarray:
        """Which labels the predictions, or soft labels, stand for."""
        return pred > 0.5

    def true_and_chosen(self, labels: np.ndarray, pred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Two masks of [row, class]."""
        return self.decisions(labels), self.decisions(pred)

    def loss_named(self, name: str) -> str:
        """The loss, if it suits the task. "cross_entropy", being the default, stands for the task's own."""
        if name not in (*self.loss_names, Task.loss_names[0]):
            raise KitError(
                f"loss={name!r} does not suit a target that is {self.name}. Choose from: "
                f"{', '.join(map(repr, self.loss_names))}; or read the table with another task=."
            )
        return name if name in self.loss_names else self.loss_names[0]

    def smoothed(self, labels: Array, amount: float) -> Array:
        return labels * (1 - amount) + amount / 2

    def losses(self, name: str, labels: Array, logits: Array, focal_gamma: float) -> Array:
        """The loss of each row and term, in the shape that `loss_weights` gives."""
        gamma = focal_gamma if name == "focal" else None
        return self._surprise(labels, logits, gamma) + self._surprise(1 - labels, -logits, gamma)

    def loss_weights(self, labels: np.ndarray, epoch: np.ndarray, class_weights: Any) -> np.ndarray:
        """Each row's weight in each term.

        `class_weights` is None, an array with a weight for each class, or "balanced", which evens out the
        classes of the rows in `epoch`.
        """
        if isinstance(class_weights, str):
            share = _shares(labels[epoch])
            absent = 0.5 / (1 - share)
            present = 1 / (2 * share)
        else:
            weights = np.ones(len(self.classes)) if class_weights is None else class_weights
            absent, present = weights if self.name == "binary" else (1, weights)
        return (labels * present + (1 - labels) * absent).astype(np.float32)

    def _log_probabilities(self, logits: Array) -> Array:
        return -logits.__array_namespace__().logaddexp(0, -logits)

    def _surprise(self, labels: Array, logits: Array, gamma: float | None) -> Array:
        xp = logits.__array_namespace__()
        log_p = self._log_probabilities(logits)
        if gamma is not None:  # The floor keeps the gradient finite for a gamma below 1.
            log_p = log_p * xp.maximum(-xp.expm1(log_p), 1e-12) ** gamma
        return -labels * log_p


class Multilabel(Task):
    """`classes` are labels, of which a row can have any number."""

    name = "multilabel"


class Binary(Task):
    """`classes` are (negative, positive), and the one output is for the second."""

    name = "binary"

    @property
    def columns(self) -> list[str]:
        return ["pred"]

    def true_and_chosen(self, labels: np.ndarray, pred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        true, chosen = super().true_and_chosen(labels, pred)
        return np.hstack([~true, true]), np.hstack([~chosen, chosen])


class Multiclass(Task):
    """Each row is one of `classes`."""

    name = "multiclass"
    activation = "softmax"
    exclusive = True

    def labels(self, cells: pd.DataFrame) -> np.ndarray:
        if cells.shape[1] > 1:  # One-hot columns.
            labels = super().labels(cells)
            return np.where(np.isclose(labels.sum(axis=1, keepdims=True), 1, atol=0.02), labels, np.nan)
        codes = pd.Index(self.classes).get_indexer(cells.iloc[:, 0].astype(str))
        labels = (codes[:, None] == np.arange(len(self.classes))).astype("float32")
        labels[codes < 0] = np.nan
        return labels

    def decisions(self, pred: np.ndarray) -> np.ndarray:
        return pred.argmax(axis=1)[:, None] == np.arange(pred.shape[1])

    def smoothed(self, labels: Array, amount: float) -> Array:
        return labels * (1 - amount) + amount / labels.shape[1]

    def losses(self, name: str, labels: Array, logits: Array, focal_gamma: float) -> Array:
        gamma = focal_gamma if name == "focal" else None
        return self._surprise(labels, logits, gamma).sum(axis=1, keepdims=True)

    def loss_weights(self, labels: np.ndarray, epoch: np.ndarray, class_weights: Any) -> np.ndarray:
        weights = np.ones(len(self.classes)) if class_weights is None else class_weights
        if isinstance(class_weights, str):
            weights = 1 / (len(self.classes) * _shares(labels[epoch]))
        return (labels @ weights[:, None]).astype(np.float32)

    def _log_probabilities(self, logits: Array) -> Array:
        xp = logits.__array_namespace__()
        shifted = logits - logits.max(axis=1, keepdims=True)
        return shifted - xp.log(xp.exp(shifted).sum(axis=1, keepdims=True))


class Regression(Task):
    """`classes` are the names of the target columns, each of which holds a number."""

    name = "regression"
    activation = "linear"
    loss_names = ("mse", "mae", "huber")
    default_metric = "rmse"
    scaled = True

    @property
    def columns(self) -> list[str]:
        return ["pred"] if len(self.classes) == 1 else super().columns

    def labels(self, cells: pd.DataFrame) -> np.ndarray:
        return _numbers(cells)

    def activate(self, logits: Array) -> Array:
        return logits

    def decisions(self, pred: np.ndarray) -> np.ndarray:
        return pred

    def losses(self, name: str, labels: Array, logits: Array, focal_gamma: float) -> Array:
        xp = logits.__array_namespace__()
        name = self.loss_named(name)
        error = logits - labels
        if name == "huber":
            return xp.where(xp.abs(error) < 1, error**2 / 2, xp.abs(error) - 0.5)
        return xp.abs(error) if name == "mae" else error**2

    def loss_weights(self, labels: np.ndarray, epoch: np.ndarray, class_weights: Any) -> np.ndarray:
        return np.ones(labels.shape, np.float32)


class Ordinal(Regression):
    """`classes` are grades, from the lowest up. The one output is a number among them."""

    name = "ordinal"
    default_metric = "qwk"

    @property
    def columns(self) -> list[str]:
        return ["pred"]

    @property
    def grades(self) -> np.ndarray:
        """The number that each class stands for: its own, or for words 0, 1, 2, ..."""
        own = np.asarray(pd.to_numeric(list(self.classes), errors="coerce"), "float64")
        rising = (np.diff(own) > 0).all() and np.isfinite(own).all()
        return own if rising else np.arange(len(own), dtype=float)

    def labels(self, cells: pd.DataFrame) -> np.ndarray:
        codes = pd.Index(self.classes).get_indexer(cells.iloc[:, 0].astype(str))[:, None]
        return np.where(codes >= 0, self.grades[codes], _numbers(cells)).astype("float32")

    def nearest(self, values: np.ndarray) -> np.ndarray:
        """The position in `classes` of the grade that is nearest to each value."""
        grades = self.grades
        return np.searchsorted((grades[1:] + grades[:-1]) / 2, values)

    def decisions(self, pred: np.ndarray) -> np.ndarray:
        return self.grades[self.nearest(pred)]

    def true_and_chosen(self, labels: np.ndarray, pred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        positions = np.arange(len(self.classes))
        return self.nearest(labels) == positions, self.nearest(pred) == positions


_KINDS: list[type[Task]] = [Binary, Multiclass, Multilabel, Regression, Ordinal]
TASKS = {task.name: task for task in _KINDS}
LOSSES = tuple(dict.fromkeys(name for task in TASKS.values() for name in task.loss_names))


def is_soft(labels: np.ndarray, task: Task) -> bool:
    return not task.scaled and bool(((labels != 0) & (labels != 1)).any())


def sums_to_one(pred: np.ndarray) -> bool:
    """Whether the columns are probabilities of exclusive classes, allowing for bfloat16."""
    return pred.ndim == 2 and pred.shape[1] > 1 and bool(np.allclose(pred.sum(axis=1), 1, atol=0.02))


def _shares(labels: np.ndarray) -> np.ndarray:
    """Each class's share of the rows. An absent class counts as one row, so that its weight is finite."""
    least = 1 / max(len(labels), 2)
    return labels.mean(axis=0).clip(least, 1 - least)


def _numbers(cells: pd.DataFrame) -> np.ndarray:
    numbers = cells.apply(pd.to_numeric, errors="coerce").to_numpy(dtype="float64", na_value=np.nan)
    return np.where(np.abs(numbers) <= np.finfo("float32").max, numbers, np.nan).astype("float32")
