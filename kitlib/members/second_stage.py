"""A second stage: a model for each fold on a matrix, as probes and stacks have.

A probe's matrix holds a backbone's features, and a stack's holds its members' scores. Both add the table's
columns, and both take the user's scikit-learn estimator in place of their own model.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, Self

import numpy as np

from kitlib._errors import KitError
from kitlib.tasks.kinds import Task

Estimator = Any  # scikit-learn has no types.


@dataclass(frozen=True)
class Lesson:
    """The examples that one fold's model learns from, row for row."""

    task: Task
    x: np.ndarray
    labels: np.ndarray
    weights: np.ndarray  # As `Target.weights` gives them.
    groups: np.ndarray


class Model(Protocol):
    def predict(self, x: np.ndarray) -> np.ndarray:
        """[row, output]: probabilities, grades or amounts."""
        ...


Learner = Callable[[Lesson], Model]


class Matrix(Protocol):
    """The training examples of a second stage."""

    @property
    def folds(self) -> np.ndarray:
        """For each row that is scored, the fold that holds it out."""
        ...

    def lesson(self, fold: int) -> Lesson: ...

    def held_out_inputs(self, fold: int) -> np.ndarray:
        """Of the rows that this fold scores."""
        ...


def fit_folds(matrix: Matrix, learner: Learner) -> dict[int, Model]:
    folds = np.unique(matrix.folds[matrix.folds >= 0]).tolist()
    return {fold: learner(matrix.lesson(fold)) for fold in folds}


def held_out_predictions(matrix: Matrix, models: Mapping[int, Model]) -> np.ndarray:
    """[row, output], with zeros for the rows that no fold scores."""
    by_fold = {fold: model.predict(matrix.held_out_inputs(fold)) for fold, model in models.items()}
    outputs = next(iter(by_fold.values())).shape[1]
    held_out = np.zeros((len(matrix.folds), outputs))
    for fold, predictions in by_fold.items():
        held_out[matrix.folds == fold] = predictions
    return held_out


@dataclass(frozen=True)
class Estimators:
    """A scikit-learn model for each target. Where a target's rows had one class, that class stands in."""

    task: Task
    models: list[Estimator | int]

    @classmethod
    def fit(cls, fit_one: Callable[[np.ndarray, np.ndarray, np.ndarray], Estimator], lesson: Lesson) -> Self:
        """`fit_one` takes inputs, classes or amounts, and a weight for each row."""
        task = lesson.task
        weights = np.broadcast_to(lesson.weights, lesson.labels.shape)

        def classifier(shares: np.ndarray) -> Estimator | int:
            # A soft row comes once for each of its classes, with that share as its weight.
            rows, classes = np.nonzero(shares)
            if len(np.unique(classes)) == 1:
                return int(classes[0])
            return fit_one(lesson.x[rows], classes, shares[rows, classes])

        if task.exclusive:
            return cls(task, [classifier(lesson.labels * weights)])
        models = []
        for labels, row_weights in zip(lesson.labels.T, weights.T, strict=True):
            if task.scaled:
                models.append(fit_one(lesson.x, labels, row_weights))
            else:
                models.append(classifier(np.column_stack([1 - labels, labels]) * row_weights[:, None]))
        return cls(task, models)

    def predict(self, x: np.ndarray) -> np.ndarray:
        by_target = [self._predicted(model, x) for model in self.models]
        return np.column_stack(by_target).astype("float64")

    def _predicted(self, model: Estimator, x: np.ndarray) -> np.ndarray:
        if self.task.scaled:
            return model.predict(x)
        # A class that the model never saw keeps probability 0.
        shares = np.zeros((len(x), len(self.task.classes) if self.task.exclusive else 2))
        if isinstance(model, int):
            shares[:, model] = 1
        else:
            shares[:, model.classes_] = model.predict_proba(x)
        return shares if self.task.exclusive else shares[:, 1]


def learner_of(estimator: Estimator, task: Task) -> Learner:
    """The user's estimator, if it suits the task."""
    needed = ("get_params", "fit", "predict" if task.scaled else "predict_proba")
    is_complete = not isinstance(estimator, type) and all(hasattr(estimator, name) for name in needed)
    if not is_complete or (task.scaled and hasattr(estimator, "predict_proba")):
        wanted = "regressor, such as Ridge()" if task.scaled else "classifier with predict_proba"
        raise KitError(
            f"estimator={estimator!r} does not suit a target that is {task.name}. "
            f"Pass a scikit-learn {wanted}."
        )
    return partial(Estimators.fit, partial(_fitted_copy, estimator))


def check_same(again: np.ndarray, stored: np.ndarray, kind: str) -> None:
    """No code is stored, so a second stage with the user's own parts is fitted again when it is loaded."""
    if again.shape != stored.shape or not np.allclose(again, stored, atol=1e-5):
        raise KitError(
            f"With what was passed, this {kind} predicts differently than when it was saved. Pass the same "
            f"`estimator` and `features`, under the same scikit-learn, or make the {kind} again."
        )


def _fitted_copy(estimator: Estimator, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Estimator:
    from sklearn.base import clone

    model = clone(estimator)
    unset = [name for name, value in model.get_params().items() if value is None]
    model.set_params(**{name: 0 for name in unset if name.endswith("random_state")})
    last_step = f"{model.steps[-1][0]}__" if hasattr(model, "steps") else ""
    options = {} if (weights == 1).all() else {f"{last_step}sample_weight": weights}
    try:
        return model.fit(x, y, **options)
    except (TypeError, ValueError) as error:
        hint = " Soft labels and weights need one whose fit takes sample_weight." if options else ""
        raise KitError(f"Your estimator could not be fitted: {error}{hint}") from error
