"""A stack's trees: their settings, fitting them, and storing them."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from functools import cache
from typing import Any

import numpy as np

from kitlib._errors import KitError, some
from kitlib.data.tables.labels import class_positions
from kitlib.members.combining.boosting import DEEPEST, Boosting
from kitlib.members.combining.columns import Features
from kitlib.members.combining.combined import Arrays
from kitlib.members.combining.forest import Forest, ForestModel
from kitlib.members.second_stage import Estimator, Estimators, Lesson
from kitlib.tasks.kinds import Task

# Small, slow and damped, since there are few positives. Early stopping would split patients.
_DEFAULTS = {
    "max_iter": 150,
    "learning_rate": 0.05,
    "max_depth": 3,
    "l2_regularization": 5.0,
    "max_features": 0.5,
    "early_stopping": False,
}
_ROWS_FOR_THREADS = 100_000
_MOST_THREADS = 8


def tree_settings(params: Mapping[str, Any] | None, seed: int) -> dict[str, Any]:
    """As they will be after saving and loading."""
    try:
        settings = {**_DEFAULTS, "random_state": int(seed), **(params or {})}
        if isinstance(weights := settings.get("class_weight"), Mapping):
            settings["class_weight"] = {str(name): weight for name, weight in weights.items()}
        return dict(json.loads(json.dumps(settings, default=lambda value: value.item())))
    except (AttributeError, TypeError, ValueError) as error:
        raise KitError(
            f"params={params!r} with seed={seed!r} cannot be stored. "
            "Pass a dict of numbers, text and lists, and a whole number."
        ) from error


def can_be_stored(settings: Mapping[str, Any]) -> bool:
    """Whether the kit's own boosting has all these settings. For any other, scikit-learn grows the trees."""
    known = {field.name for field in fields(Boosting)} | {"class_weight", "early_stopping"}
    is_shallow = settings["max_depth"] in range(DEEPEST + 1)
    return set(settings) <= known and is_shallow and settings["early_stopping"] is False


@dataclass(frozen=True)
class Trees:
    """Fits a fold's trees to its lesson. Only those that are `stored` can be kept as arrays."""

    task: Task
    features: Features
    settings: dict[str, Any]
    stored: bool

    def __call__(self, lesson: Lesson) -> Estimators:
        return Estimators.fit(self._fit, lesson)

    def _fit(self, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Estimator:
        settings = dict(self.settings)
        if not self.task.scaled:
            weights = weights * self._class_weights(settings.pop("class_weight", None), y)
        # A higher score from a member never lowers the prediction.
        rising = len(self.features.scores) if self.task.outputs == 1 else 0
        categories = len(self.features.categories)
        try:
            if not self.stored:
                return self._by_scikit_learn(settings, x, y, weights, categories, rising)
            del settings["early_stopping"]
            classify = not self.task.scaled
            forest = Boosting(**settings).fit(
                x, y, weights, classify=classify, categories=categories, rising=rising
            )
            return ForestModel(forest)
        except (KitError, TypeError, ValueError) as error:
            raise KitError(f"The stack's trees could not be fitted: {error} Check params=.") from error

    def _by_scikit_learn(
        self,
        settings: dict[str, Any],
        x: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray,
        categories: int,
        rising: int,
    ) -> Estimator:
        from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

        position = np.arange(x.shape[1])
        fixed = {"categorical_features": position >= x.shape[1] - categories}
        if rising:
            fixed["monotonic_cst"] = (position < rising).astype(int)
        x = np.where(np.isnan(x).all(axis=0), 0, x)  # A column with no value at all cannot be binned.
        kind = HistGradientBoostingRegressor if self.task.scaled else HistGradientBoostingClassifier
        with threads_for(len(x)):
            return kind(**fixed | settings).fit(x, y, None if (weights == 1).all() else weights)

    def _class_weights(self, setting: object, y: np.ndarray) -> np.ndarray:
        """For each row. A class goes by its spelling. Of two, or of each of several labels, 0 and 1 do."""
        if setting is None:
            return np.ones(len(y), np.float32)
        if setting == "balanced":
            return len(y) / (len(np.unique(y)) * np.bincount(y)[y])
        spellings = [] if self.task.name == "multilabel" else [self.task.classes]
        if not self.task.exclusive:
            spellings.append(("0", "1"))
        if not isinstance(setting, dict):
            raise KitError(f'class_weight={setting!r} is not valid. In params=, give a dict or "balanced".')
        for classes in spellings:
            places = class_positions(setting, classes)
            if (places >= 0).all():
                by_class = np.ones(len(classes))
                by_class[places] = list(setting.values())
                return by_class[y]
        raise KitError(f"class_weight names {some(setting)}, but the classes are {some(spellings[0], 12)}.")


def forest_arrays(fold: int, fitted: Estimators) -> Arrays:
    """A target whose rows had one class has that class alone."""
    arrays: Arrays = {}
    for target, model in enumerate(fitted.models):
        parts = {"classes": np.array([model])} if isinstance(model, int) else model.forest._asdict()
        arrays |= {f"forest_{fold}_{target}_{name}": array for name, array in parts.items()}
    return arrays


def stored_forests(fold: int, arrays: Mapping[str, np.ndarray], trees: Trees) -> Estimators:
    logarithmic = trees.settings.get("loss") in ("poisson", "gamma")
    models: list[Estimator] = []
    for target in range(1 if trees.task.exclusive else trees.task.outputs):
        prefix = f"forest_{fold}_{target}_"
        if len(classes := arrays[prefix + "classes"]) == 1:
            models.append(int(classes[0]))
        else:
            models.append(
                ForestModel(Forest(*(arrays[prefix + name] for name in Forest._fields)), logarithmic)
            )
    return Estimators(trees.task, models)


def threads_for(rows: int) -> AbstractContextManager[object]:
    """On small tables or many cores, scikit-learn's threads mostly wait for each other, at times minutes."""
    pools = _thread_pools().select(user_api="openmp")
    most = 1 if rows < _ROWS_FOR_THREADS else _MOST_THREADS
    return pools.limit(limits=min([most, *(pool["num_threads"] for pool in pools.info())]))


@cache
def _thread_pools() -> Any:
    import sklearn.ensemble  # noqa: F401 - Only a library that is loaded can be limited.
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
