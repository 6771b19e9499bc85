"""A stack's gradient-boosted trees."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import pandas as pd

from kitlib._errors import KitError
from kitlib.data.tables.table import Table, fold_numbers, label_matrix, task_of
from kitlib.scoring.combining.stack_features import Features

_ROWS_FOR_THREADS = 100_000


@dataclass(frozen=True, eq=False)
class Trees:
    """A model per fold. They are fitted when first needed, so that saving needs only their inputs."""

    table: Table
    inputs: np.ndarray  # [member, row, column], transformed
    features: Features
    params: dict[str, Any]

    @cached_property
    def training(self) -> pd.DataFrame:
        return self.features.build(self.table, list(self.inputs))

    @cached_property
    def models(self) -> dict[int, list[Any]]:
        x, y, folds = self.training.to_numpy(), label_matrix(self.table), fold_numbers(self.table)
        labels = y.argmax(axis=1)[:, None] if task_of(self.table).exclusive else y.astype(int)
        with _threads_for(len(x)):
            return {
                fold: [self._fit(x[folds != fold], column) for column in labels[folds != fold].T]
                for fold in np.unique(folds)
            }

    @cached_property
    def held_out(self) -> np.ndarray:
        x, folds = self.training.to_numpy(), fold_numbers(self.table)
        pred = np.empty(self.inputs.shape[1:])
        for fold in self.models:
            pred[folds == fold] = self.predict(fold, x[folds == fold])
        return pred

    def predict(self, fold: int, x: np.ndarray) -> np.ndarray:
        multiclass = task_of(self.table).exclusive
        columns = []
        for model in self.models[fold]:
            # A class that these folds never saw keeps probability 0.
            pred = np.zeros((len(x), len(self.table.classes) if multiclass else 2))
            with _threads_for(len(x)):
                pred[:, model.classes_] = model.predict_proba(x)
            columns.append(pred if multiclass else pred[:, 1:])
        return np.hstack(columns)

    def _fit(self, x: np.ndarray, y: np.ndarray) -> Any:
        from sklearn.dummy import DummyClassifier
        from sklearn.ensemble import HistGradientBoostingClassifier

        if len(np.unique(y)) == 1:
            return DummyClassifier().fit(x, y)
        position = np.arange(x.shape[1])
        fixed = {"categorical_features": position >= x.shape[1] - len(self.features.categories)}
        if self.table.task == "binary":  # A higher score from a member never lowers the prediction.
            fixed["monotonic_cst"] = (position < len(self.features.scores)).astype(int)
        x = np.where(np.isnan(x).all(axis=0), 0, x)  # A column with no value at all cannot be binned.
        try:
            return HistGradientBoostingClassifier(**(fixed | self.params)).fit(x, y)
        except (TypeError, ValueError) as error:
            raise KitError(
                f"scikit-learn could not fit the stack: {error} Check params= and seed=."
            ) from error


def _threads_for(rows: int) -> Any:
    """On small tables the trees' threads mostly wait for each other, and on busy cores for minutes."""
    return _thread_pools().limit(limits=1 if rows < _ROWS_FOR_THREADS else None, user_api="openmp")


@cache
def _thread_pools() -> Any:
    import sklearn.ensemble  # noqa: F401 - Only a library that is loaded can be limited.
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
