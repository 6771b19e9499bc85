"""Scoring with a metric, whether it is built in or the user's own."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from kitlib._arguments import check_choice
from kitlib._errors import KitError, in_python, setting, some, warn
from kitlib._functions import function_name
from kitlib.identity.digests import function_digest, same_function
from kitlib.tasks.formulas import (
    FORMULAS,
    MOST_GUESSES,
    Formula,
    formula_named,
    has_both_classes,
    sorted_score,
)
from kitlib.tasks.kinds import TASKS, Binary, Ordinal, Task, is_soft, sums_to_one

_FORM = "It is called as function(y, pred) with NumPy arrays, and must return one finite number."


class Metric:
    """A metric of your own, for wherever a metric's name is accepted.

    `y` and `pred` are flat for a single target, and have a column each for several. With several classes,
    `y` holds each row's class number and `pred` a column for each class, as scikit-learn expects. Soft labels
    come as shares, in the shape of `pred`.

    Args:
        function: `function(y, pred)` gives the score as one number.
        higher_is_better: False for an error or a loss.

    >>> worst = Metric(lambda y, pred: abs(y - pred).max(), higher_is_better=False)
    >>> score([1.0, 5.0], [2.0, 8.0], worst)
    3.0
    """

    def __init__(
        self, function: Callable[[np.ndarray, np.ndarray], float], higher_is_better: bool = True
    ) -> None:
        if not callable(function):
            raise KitError(f"Metric takes a function, not a {type(function).__name__}. {_FORM}")
        check_choice("higher_is_better", higher_is_better, (True, False))
        self.function: Callable[..., Any] | None = function
        self.higher_is_better = bool(higher_is_better)
        self.name = function_name(function).replace("<lambda>", "metric")
        self._digest: str | None = function_digest(function)  # None for a built-in one.

    @property
    def title(self) -> str:
        formula = formula_of(self)
        return formula.title if formula else self.name

    def to_dict(self) -> dict[str, Any]:
        """What a run stores of the metric.

        Returns:
            Its name, its direction and a digest of what the function does.

        >>> Metric(max).to_dict()["name"]
        'max'
        """
        return {"name": self.name, "higher_is_better": self.higher_is_better, "digest": self._digest}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Metric":
        """Read a stored metric.

        Args:
            stored: What `to_dict` gave.

        Returns:
            A Metric that equals the original, but has no function to score with.

        >>> Metric.from_dict(Metric(max).to_dict()) == Metric(max)
        True
        """
        metric = cls.__new__(cls)
        metric.function = None
        metric.name = str(stored["name"])
        metric._digest = stored["digest"]
        metric.higher_is_better = bool(stored["higher_is_better"])
        return metric

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Metric) or hash(self) != hash(other):
            return False
        return same_function(self._digest, other._digest) or same_function(other._digest, self._digest)

    def __hash__(self) -> int:
        return hash((self.name, self.higher_is_better))

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"Metric({self.name}, higher_is_better={self.higher_is_better})"


def as_metric(metric: object) -> Metric:
    """A name or a Metric as a Metric, whatever the task."""
    if isinstance(metric, Metric):
        return metric
    if callable(metric):
        name = function_name(metric)
        remedy = in_python(": metric=kit.Metric(function, higher_is_better=...)", " with a Metric")
        raise KitError(f"Say which way {name} points{remedy}.")
    formula = formula_named(metric) if isinstance(metric, str) else None
    if formula is None:
        raise KitError(
            f"{setting('metric', metric)} is not valid. Choose from: {', '.join(map(repr, FORMULAS))}, or "
            f"'map@<k>' with k from 1 to {MOST_GUESSES}."
        )
    return Metric.from_dict({"name": metric, "higher_is_better": formula.higher_is_better, "digest": None})


def metric_for(metric: str | Metric, task: Task) -> Metric:
    """The metric, if it suits the task. "auc", being the default, stands for the task's own default."""
    is_default = isinstance(metric, str) and metric == "auc"
    found = as_metric(task.default_metric if is_default else metric)
    formula = formula_of(found)
    if formula and task.name not in formula.tasks:
        suitable = [repr(name) for name, other in FORMULAS.items() if task.name in other.tasks]
        raise KitError(
            f"{setting('metric', found.name)} does not suit a target that is {task.name}. Choose from: "
            f"{', '.join(suitable)}; or read the labels with {setting('task', formula.tasks[0])}."
        )
    return found


def formula_of(metric: Metric) -> Formula | None:
    return formula_named(metric.name) if metric._digest is None else None


def as_setting(metric: Metric) -> str | Metric:
    """As a user would give it: a built-in metric by its name."""
    return metric.name if formula_of(metric) else metric


def can_score(metric: Metric) -> bool:
    """False for a user's metric that was stored, and so has lost its function."""
    return metric.function is not None or formula_of(metric) is not None


def reads(metric: Metric) -> str | None:
    """What a built-in metric looks at, as `Formula.reads` names it. None for the user's own."""
    formula = formula_of(metric)
    return formula.reads if formula else None


def scores_labels(metric: Metric) -> bool:
    """Whether it can be given labels in place of probabilities, as a metric of the user's own may."""
    return reads(metric) in (None, "decisions") or metric.name == "pf1"


def sign_of(metric: Metric) -> int:
    """The factor that makes a higher score the better one."""
    return 1 if metric.higher_is_better else -1


def score(y: ArrayLike, pred: ArrayLike, metric: str | Metric = "auc", task: str | None = None) -> float:
    """Score predictions against labels, row for row.

    Args:
        y: Labels, shares or numbers in the shape of `pred`; or each row's class, as its column number.
        pred: A prediction for each row, or a column for each class, label or target.
        metric: "auc", "pauc" (ISIC 2024's area above 80% true-positive rate: 0.02 is chance and 0.2 perfect),
            "average_precision", "log_loss", "accuracy", "balanced_accuracy", "f1", "macro_f1", "pf1", "qwk",
            "micro_f1", "f2", "map@<k>" (as in "map@5"), "kl", "rmse", "mae", "r2", "mcc", "spearman",
            "rmsle" or a `Metric`.
        task: As for `read_table`. It is needed only where `y` is one-hot and `pred` does not add up to 1:
            that can be classes, of which the likeliest is chosen, or separate labels, which are cut at 0.5.

    Returns:
        The score. With several columns, an area or an error is the mean over them.

    >>> score([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    0.75
    >>> score([0, 2], [[0.7, 0.2, 0.1], [0.5, 0.1, 0.4]], "accuracy")
    0.5
    """
    check_choice("task", task, (None, *TASKS))
    keyed = pd.Series | pd.DataFrame
    if isinstance(y, keyed) and isinstance(pred, keyed) and _reordered(y.index, pred.index):
        raise KitError("y and pred hold the same rows in different orders. Pass pred.loc[y.index].")
    labels = _matrix(y, "y")
    values = _matrix(pred, "pred")
    columns = values.shape[1]
    kind = TASKS[task or _guess_task(labels, values, as_metric(metric))]
    if labels.shape[1] == 1 and columns > 1 and kind.exclusive:
        if not np.isin(labels, np.arange(columns)).all():
            raise KitError(f"pred has {columns} columns, so y must hold class numbers 0 to {columns - 1}.")
        labels = labels == np.arange(columns)
    if labels.shape != values.shape:
        raise KitError(f"y has shape {np.shape(y)} and pred {np.shape(pred)}. Pass one prediction per label.")
    if kind.name != "regression" and (columns == 1) != (kind in (Binary, Ordinal)):
        raise KitError(f"task={task!r} does not suit a pred of {columns} column(s). Check both.")
    outside = (labels < 0) | (labels > 1)
    if not kind.scaled and outside.any():
        odd = np.unique(labels[outside])
        raise KitError(
            f"y must hold 0 and 1, or shares between them, but holds {some(odd)}. Pass y == <the positive "
            'class>, votes divided by their sum, or for numbers a metric such as "rmse" or "qwk".'
        )
    if kind.exclusive and not sums_to_one(labels):
        raise KitError('With task="multiclass", each row of y must add up to 1. Pass task="multilabel".')
    names = np.arange(2 if kind is Binary else columns)
    if kind is Ordinal:  # A grade that is only ever predicted is a grade too.
        names = np.union1d(labels, values) if (values % 1 == 0).all() else np.unique(labels)
    target = kind(tuple(map(str, names)))
    chosen = metric_for(metric, target)
    if lacking := left_out(labels, values, chosen, target):
        if reads(chosen) == "order":
            raise KitError(
                f"{chosen.title} needs positives and negatives, but y has a single class in column "
                f"{some(lacking)}. Leave such columns out, or score more rows."
            )
        warn(left_out_note(lacking, chosen))
    return score_matrix(labels, values, chosen, target)


def score_matrix(y: np.ndarray, pred: np.ndarray, metric: str | Metric, task: Task) -> float:
    """`score` for [n, k] matrices. A mean leaves out the columns that have no score: see `left_out`."""
    metric = metric_for(metric, task)
    y, pred = (np.asarray(side, "float64").reshape(len(side), -1) for side in (y, pred))
    return float(score_each(y, pred[None], metric, task)[0])


def score_each(y: np.ndarray, preds: np.ndarray, metric: Metric, task: Task) -> np.ndarray:
    """The score of each of the [m, n, k] predictions, quickly."""
    if not np.isfinite(preds).all():
        raise KitError("The predictions hold NaN or infinity, so they cannot be scored.")
    formula = formula_of(metric)
    if formula is None:
        return np.array([_call(metric, y, pred, task) for pred in preds])
    if formula.reads != "order":
        scores = np.array([formula.from_sums(formula.sums(y, pred, task)) for pred in preds])
        if np.isnan(scores).any():
            raise KitError(
                f"{metric.title} is not defined where all {len(y):,} labels are the same. Score more rows, "
                "or use fewer folds."
            )
        return scores
    y = task.decisions(y)
    areas = []
    for column in np.flatnonzero(has_both_classes(y)):
        positives = np.sort(-preds[..., column].compress(y[:, column], axis=1))
        negatives = np.sort(-preds[..., column].compress(~y[:, column], axis=1))
        areas.append([sorted_score(*sides, metric.name) for sides in zip(positives, negatives, strict=True)])
    if not areas:
        raise KitError(
            f"{metric.title} needs positives and negatives, but these {len(y):,} labels hold a single "
            "class. Score rows of both classes: use more rows, or fewer folds."
        )
    return np.mean(areas, axis=0)


def left_out(y: np.ndarray, pred: np.ndarray, metric: Metric, task: Task) -> list[str]:
    """The classes or columns that have no score on these rows, and so are no part of the metric's mean."""
    formula = formula_of(metric)
    if formula is None:
        return []
    if formula.reads == "order":
        undefined = ~has_both_classes(task.decisions(y))
    else:
        undefined = np.isnan(formula.all_terms(formula.sums(y.astype("float64"), pred, task)))
    if len(undefined) <= 1:
        return []
    return [task.classes[column] for column in np.flatnonzero(undefined)]


def left_out_note(names: list[str], metric: Metric) -> str:
    return f"The mean {metric.title} leaves out {some(names, 12)}, whose labels are the same in every row."


def soft_labels_note(y: np.ndarray, metric: Metric, task: Task) -> str:
    """How a metric that needs hard labels got them, if these are soft."""
    if reads(metric) in (None, "probabilities") or not is_soft(y, task):
        return ""
    hard = "each row's largest share" if task.exclusive else "a share above 0.5"
    return f'The labels are soft, and {metric.title} takes {hard} as true. "kl" scores the shares themselves.'


def _call(metric: Metric, y: np.ndarray, pred: np.ndarray, task: Task) -> float:
    if metric.function is None:
        raise KitError(
            f"The function of the metric '{metric.name}' is not stored with a run. Define it again, and pass "
            f"metric=kit.Metric({metric.name}, higher_is_better={metric.higher_is_better})."
        )
    if not (task.scaled or is_soft(y, task)):
        y = y.argmax(axis=1)[:, None] if task.exclusive else y.astype("int64")
    arguments = [(side[:, 0] if side.shape[1] == 1 else side).copy() for side in (y, pred)]
    try:
        value = float(np.asarray(metric.function(*arguments)).item())
    except Exception as error:
        raise KitError(
            f"The metric '{metric.name}' failed on y of shape {arguments[0].shape} and pred of shape "
            f"{arguments[1].shape}: {error!r}. {_FORM}"
        ) from error
    if not math.isfinite(value):
        raise KitError(f"The metric '{metric.name}' gave {value} for {len(y):,} rows. {_FORM}")
    return value


def _guess_task(labels: np.ndarray, pred: np.ndarray, metric: Metric) -> str:
    formula = formula_of(metric)
    columns = pred.shape[1]
    if labels.shape[1] == 1 and columns > 1:
        return "multiclass"
    if formula is None and not np.isin(labels, (0, 1)).all():
        return "regression"
    if formula and (formula.reads == "values" or (columns == 1 and formula.tasks[0] == "ordinal")):
        return formula.tasks[0]
    if columns == 1:
        return "binary"
    if not sums_to_one(labels) or (formula and "multiclass" not in formula.tasks):
        return "multilabel"
    task_matters = formula is None or (
        "multilabel" in formula.tasks and formula.reads not in ("order", "ranking")
    )
    if task_matters and not sums_to_one(pred):
        raise KitError(
            'The rows of y add up to 1, but those of pred do not. Pass task="multiclass" to '
            'choose one class in each row, or task="multilabel" to score each column by itself.'
        )
    return "multiclass"


def _reordered(a: pd.Index, b: pd.Index) -> bool:
    return len(a) == len(b) and not a.equals(b) and bool(a.isin(b).all())


def _matrix(values: ArrayLike, name: str) -> np.ndarray:
    try:
        matrix = np.asarray(values, dtype="float64")
    except (TypeError, ValueError) as error:
        raise KitError(f"{name} must hold numbers only ({error}). Convert it before scoring.") from error
    if matrix.ndim not in (1, 2) or not matrix.size:
        raise KitError(f"{name} has shape {matrix.shape}. Pass a value, or a row of values, for each image.")
    if bad := int((~np.isfinite(matrix)).sum()):
        raise KitError(f"{name} holds {bad:,} NaN or infinite values. Fill them, or leave those rows out.")
    return matrix.reshape(len(matrix), -1)
