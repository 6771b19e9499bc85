"""What a target means: its labels as numbers, the model's outputs, its loss, and its place in a submission.

A new kind of target is a subclass of `Task`, listed in `TASKS`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some, warn

Array = Any  # JAX's inside the step, and NumPy's on the host.


@dataclass(frozen=True)
class Task:
    """As it stands, an independent sigmoid for each of `classes`. Subclasses change what differs."""

    name: ClassVar[str]
    activation: ClassVar[str] = "sigmoid"
    loss_names: ClassVar[tuple[str, ...]] = ("cross_entropy", "focal")  # The first is the default.
    default_metric: ClassVar[str] = "auc"
    exclusive: ClassVar[bool] = False  # Whether a row's predictions add up to 1.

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
        labels = cells.apply(pd.to_numeric, errors="coerce").to_numpy(dtype="float32", na_value=np.nan)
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
        """Which labels the predictions stand for."""
        return pred > 0.5

    def smoothed(self, labels: Array, amount: float) -> Array:
        return labels * (1 - amount) + amount / 2

    def losses(self, name: str, labels: Array, logits: Array, focal_gamma: float) -> Array:
        """[row, term], in the shape of `loss_weights`."""
        gamma = focal_gamma if name == "focal" else None
        return self._surprise(labels, logits, gamma) + self._surprise(1 - labels, -logits, gamma)

    def loss_weights(self, labels: np.ndarray, epoch: np.ndarray, class_weights: Any) -> np.ndarray:
        """Each row's weight in each term. "balanced" evens out the classes of the rows in `epoch`."""
        if class_weights == "balanced":
            share = _shares(labels[epoch])
            absent, present = 0.5 / (1 - share), 1 / (2 * share)
        else:
            absent, present = self._absent_and_present(class_weights or {})
        return (labels * present + (1 - labels) * absent).astype(np.float32)

    def submission(self, sample: pd.DataFrame, pred: np.ndarray) -> list[np.ndarray]:
        """The values of each of the `sample`'s columns, which are all but its id."""
        names = [column.removeprefix("pred_") for column in self.columns]
        wanted = [str(column) for column in sample.columns]
        if set(wanted) <= set(names):
            return [pred[:, names.index(name)] for name in wanted]
        if len(wanted) > 1:
            raise KitError(
                f"The sample has the columns {some(wanted, 12)}, but the predictions are for "
                f"{some(names, 12)}. Name them pred_<column>, or for a binary target pass "
                "classes=(negative, positive)."
            )
        return [self._in_one_column(sample.iloc[:, 0].dropna(), pred)]

    def _in_one_column(self, examples: pd.Series, pred: np.ndarray) -> np.ndarray:
        if not self.exclusive:
            warn(
                "The predictions of a row do not sum to 1, so they may be ranks or separate labels. The "
                "largest was written as the row's one class. For class labels, average probabilities and not "
                "ranks."
            )
        if len(examples) and not _holds_words(examples) and _holds_words(pd.Series(self.classes)):
            warn(
                f"The sample's '{examples.name}' holds numbers, but the classes written are "
                f"{some(self.classes)}. If it wants one class's probability, rename that column of the "
                "predictions to 'pred'."
            )
        return np.array(self.classes, dtype=object)[pred.argmax(axis=1)]

    def _log_probabilities(self, logits: Array) -> Array:
        return -logits.__array_namespace__().logaddexp(0, -logits)

    def _surprise(self, labels: Array, logits: Array, gamma: float | None) -> Array:
        xp, log_p = logits.__array_namespace__(), self._log_probabilities(logits)
        if gamma is not None:  # The floor keeps the gradient finite for a gamma below 1.
            log_p = log_p * xp.maximum(-xp.expm1(log_p), 1e-12) ** gamma
        return -labels * log_p

    def _absent_and_present(self, named: Mapping[str, float]) -> tuple[np.ndarray, np.ndarray]:
        if unknown := [name for name in named if name not in self.classes]:
            raise KitError(f"class_weights names {unknown}, but the classes are: {', '.join(self.classes)}.")
        return np.ones(len(self.classes)), np.array([named.get(name, 1.0) for name in self.classes])


class Multilabel(Task):
    """`classes` are the table's label columns, each of 0 and 1."""

    name = "multilabel"


class Binary(Task):
    """`classes` are (negative, positive), and the one output is for the second."""

    name = "binary"

    @property
    def columns(self) -> list[str]:
        return ["pred"]

    def _in_one_column(self, examples: pd.Series, pred: np.ndarray) -> np.ndarray:
        if _holds_words(examples):
            raise KitError(
                f"The sample's '{examples.name}' holds labels such as {examples.iloc[0]!r}, but the "
                "predictions are probabilities. Name the labels with classes=(negative, positive)."
            )
        return pred[:, 0]

    def _absent_and_present(self, named: Mapping[str, float]) -> tuple[np.ndarray, np.ndarray]:
        named = {self.classes[int(name)] if name in ("0", "1") else name: w for name, w in named.items()}
        weights = super()._absent_and_present(named)[1]
        return weights[:1], weights[1:]


class Multiclass(Task):
    """Each row is one of `classes`."""

    name = "multiclass"
    activation = "softmax"
    exclusive = True

    def labels(self, cells: pd.DataFrame) -> np.ndarray:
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
        if class_weights == "balanced":
            weights = 1 / (len(self.classes) * _shares(labels[epoch]))
        else:
            weights = self._absent_and_present(class_weights or {})[1]
        return (labels @ weights[:, None]).astype(np.float32)

    def _log_probabilities(self, logits: Array) -> Array:
        xp, shifted = logits.__array_namespace__(), logits - logits.max(axis=1, keepdims=True)
        return shifted - xp.log(xp.exp(shifted).sum(axis=1, keepdims=True))


TASKS: dict[str, type[Task]] = {task.name: task for task in (Binary, Multiclass, Multilabel)}
LOSSES = tuple(dict.fromkeys(name for task in TASKS.values() for name in task.loss_names))


def guess_task(classes: Sequence[str], values: np.ndarray) -> Task:
    """For labels or predictions that come without their table, a column for each of `classes`."""
    if len(classes) == 1:
        return Binary(("0", "1"))
    return (Multiclass if sums_to_one(values) else Multilabel)(tuple(classes))


def sums_to_one(pred: np.ndarray) -> bool:
    """Whether the columns are probabilities of exclusive classes, allowing for bfloat16."""
    return pred.ndim == 2 and pred.shape[1] > 1 and bool(np.allclose(pred.sum(axis=1), 1, atol=0.02))


def _shares(labels: np.ndarray) -> np.ndarray:
    return labels.mean(axis=0).clip(1e-9, 1 - 1e-9)


def _holds_words(cells: pd.Series) -> bool:
    return bool(pd.to_numeric(cells, errors="coerce").isna().any())
