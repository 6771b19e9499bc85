"""The user's own scikit-learn estimator as a second stage. It is never stored, but fitted again."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from kitlib._errors import KitError
from kitlib._functions import calling, mistake
from kitlib.tasks.kinds import Task


def check_estimator(estimator: Any, task: Task) -> None:
    needed = ("get_params", "fit", "predict" if task.scaled else "predict_proba")
    is_classifier = hasattr(estimator, "predict_proba")
    if (
        isinstance(estimator, type)
        or not all(hasattr(estimator, name) for name in needed)
        or (task.scaled and is_classifier)
    ):
        wanted = "regressor, such as Ridge()" if task.scaled else "classifier with predict_proba"
        raise KitError(
            f"estimator={estimator!r} does not suit a target that is {task.name}. "
            f"Pass a scikit-learn {wanted}."
        )


@dataclass(frozen=True)
class Fitted:
    """A copy of the estimator for each target. Where its rows had one class, that class stands in."""

    task: Task
    models: list[Any]

    @classmethod
    def fit(cls, estimator: Any, task: Task, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> "Fitted":
        """`weights` are [row, 1] or [row, output]."""
        weights = np.broadcast_to(weights, y.shape)
        if task.exclusive:
            return cls(task, [_classifier(estimator, x, y * weights)])
        models = []
        for labels, own in zip(y.T, weights.T, strict=True):
            if task.scaled:
                models.append(_fitted(estimator, x, labels, own))
            else:
                models.append(_classifier(estimator, x, np.column_stack([1 - labels, labels]) * own[:, None]))
        return cls(task, models)

    def predict(self, x: np.ndarray) -> np.ndarray:
        if self.task.scaled:
            return np.column_stack([model.predict(x) for model in self.models]).astype("float64")
        shares = np.zeros((len(self.models), len(x), len(self.task.classes) if self.task.exclusive else 2))
        for own, model in zip(shares, self.models, strict=True):
            if isinstance(model, int):
                own[:, model] = 1
            else:
                own[:, model.classes_] = model.predict_proba(x)
        return shares[0] if self.task.exclusive else shares[:, :, 1].T


def own_columns(features: Any, frame: pd.DataFrame) -> pd.DataFrame:
    """What the user's function makes of the frame, as numbers. It may add them to the frame itself."""
    with calling("features"):
        found = pd.DataFrame(features(frame.copy()))
        if set(frame) <= set(found):
            found = found.drop(columns=list(frame))
        if len(found) != len(frame) or found.columns.empty:
            raise mistake("features", f"function gave the shape {found.shape} for {len(frame):,} rows")
        if set(found.index) == set(frame.index):  # It may have sorted the rows.
            found = found.loc[frame.index]
        found = found.reset_index(drop=True).rename(columns=str).astype("float64")
    return found.replace([np.inf, -np.inf], np.nan)


def require_again(name: str, given: Any, what: str) -> Any:
    if given is None:
        raise KitError(
            f"This {what} was made with `{name}` of your own, which is not stored. "
            f"Pass the same again, as in load_blend(folder, {name}=...)."
        )
    return given


def check_same(again: np.ndarray, stored: np.ndarray, what: str) -> None:
    if again.shape != stored.shape or not np.allclose(again, stored, atol=1e-5):
        raise KitError(
            f"With what was passed, this {what} predicts differently than when it was saved. Pass the same "
            f"`estimator` and `features`, under the same scikit-learn, or make the {what} again."
        )


def _classifier(estimator: Any, x: np.ndarray, shares: np.ndarray) -> Any:
    """A soft row comes once for each of its classes, with that share as its weight."""
    rows, classes = np.nonzero(shares)
    if len(np.unique(classes)) == 1:
        return int(classes[0])
    return _fitted(estimator, x[rows], classes, shares[rows, classes])


def _fitted(estimator: Any, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Any:
    from sklearn.base import clone

    model = clone(estimator)
    unseeded = (name for name, value in model.get_params().items() if value is None)
    model.set_params(**{name: 0 for name in unseeded if name.endswith("random_state")})
    last_step = f"{model.steps[-1][0]}__" if hasattr(model, "steps") else ""
    options = {} if (weights == 1).all() else {f"{last_step}sample_weight": weights}
    try:
        return model.fit(x, y, **options)
    except (TypeError, ValueError) as error:
        hint = " Soft labels and weights need one whose fit takes sample_weight." * bool(options)
        raise KitError(f"Your estimator could not be fitted: {error}{hint}") from error
