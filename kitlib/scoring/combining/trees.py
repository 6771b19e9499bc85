"""A stack's trees, and their inputs: members' scores, table columns, and both relative to the patient."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some
from kitlib.data.tables.table import (
    FOLD,
    Table,
    fold_numbers,
    group_keys,
    label_matrix,
    target_columns,
    task_of,
)

_ROWS_FOR_THREADS = 100_000
_MOST_THREADS = 8
_MAX_CATEGORIES = 250
_STUB_ROWS = 20


@dataclass(frozen=True)
class Features:
    """Which columns to use, and how. It holds JSON values only, and nothing learnt from labels."""

    scores: list[str]
    numbers: list[str]
    categories: dict[str, list[str]]
    group: str | None

    def check(self, table: Table) -> None:
        needed = [*self.numbers, *self.categories, *([self.group] if self.group else [])]
        if absent := [column for column in needed if column not in table.frame]:
            raise KitError(
                f"The stack needs the columns {some(absent)}, which the test table lacks. "
                "Read the test metadata with all its columns."
            )

    def build(self, table: Table, scores: Sequence[np.ndarray]) -> pd.DataFrame:
        """The scores come first and the categories last. Unseen categories count as missing."""
        own = pd.DataFrame(np.hstack(list(scores)), columns=self.scores)
        numbers = [
            pd.to_numeric(table.frame[name], errors="coerce").astype("float64") for name in self.numbers
        ]
        values = pd.concat([own, *numbers], axis=1).replace([np.inf, -np.inf], np.nan)
        parts: list[pd.DataFrame | pd.Series] = [values]
        if self.group is not None:
            groups = pd.factorize(group_keys(replace(table, group=self.group)))[0]
            patient = values.groupby(groups)
            spread = patient.transform("std")
            parts += [
                pd.Series(np.bincount(groups)[groups], name="images in the group"),
                own.groupby(groups).transform("mean").add_suffix(": group mean"),
                (own - own.groupby(groups).transform("max")).add_suffix(": below group maximum"),
                ((values - patient.transform("mean")) / spread.where(spread > 1e-12)).add_suffix(
                    ": z in group"
                ),
            ]
        for name, known in self.categories.items():
            codes = {value: code for code, value in enumerate(known)}
            parts.append(table.frame[name].dropna().astype(str).map(codes).reindex(own.index))
        return pd.concat(parts, axis=1).astype("float64")


def choose_features(
    train: Table, test: Table | None, scores: list[str], columns: Sequence[str] | None, *, relative: bool
) -> tuple[Features, dict[str, str]]:
    """The features, and why each other column is left out. A column that was asked for is never dropped."""
    if columns is None:
        roles = [train.id, train.group, FOLD, *target_columns(train)]
        wanted = [column for column in train.frame.columns if column not in roles and test is not None]
    else:
        wanted = [columns] if isinstance(columns, str) else list(dict.fromkeys(columns))
    left_out = {column: reason for column in wanted if (reason := _objection(column, train, test))}
    if columns is not None and left_out:
        reasons = "; ".join(f"'{column}' {reason}" for column, reason in left_out.items())
        raise KitError(f"A stack cannot use these columns: {reasons}. Take them out of columns=.")
    frame = train.frame[[column for column in wanted if column not in left_out]]
    numbers = [column for column in frame.columns if pd.api.types.is_numeric_dtype(frame[column])]
    categories = {column: _commonest(frame[column]) for column in frame.columns if column not in numbers}
    group = train.group if relative else None
    if group is not None and test is not None and group not in test.frame:
        raise KitError(
            f"The test table has no '{group}' column, so features relative to the group cannot be worked out "
            "for it. Add the column, or pass relative=False."
        )
    return Features(scores, numbers, categories, group), left_out


def _objection(column: str, train: Table, test: Table | None) -> str | None:
    if column in target_columns(train):
        return "is the label"
    if column in (train.id, train.group, FOLD):
        return "identifies rows, groups or folds"
    if column not in train.frame:
        return "is not in the training table"
    if test is None:
        return "is not known to exist at test time (pass test=<the test table>)"
    if column not in test.frame or (len(test) >= _STUB_ROWS and test.frame[column].isna().all()):
        return "exists in training only"
    values = train.frame[column]
    distinct = values.nunique(dropna=False)
    if not pd.api.types.is_numeric_dtype(values) and distinct > max(len(values) / 2, _STUB_ROWS):
        return "is text that differs from row to row"
    if 1 < distinct <= len(values) / 10:
        labels = train.frame[target_columns(train)].groupby(pd.factorize(values)[0]).nunique()
        if ((labels == 1).all() & (train.frame[target_columns(train)].nunique() > 1)).any():
            return "gives the label away"
    return None


def _commonest(values: pd.Series) -> list[str]:
    counts = values.dropna().astype(str).value_counts().sort_index()
    return sorted(counts.sort_values(ascending=False, kind="stable").index[:_MAX_CATEGORIES])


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
        task = task_of(self.table)
        labels = y.argmax(axis=1)[:, None] if task.exclusive else y.astype(float if task.scaled else int)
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
        if task_of(self.table).scaled:
            with _threads_for(len(x)):
                return np.column_stack([model.predict(x) for model in self.models[fold]])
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
        from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

        task = task_of(self.table)
        kind = HistGradientBoostingRegressor if task.scaled else HistGradientBoostingClassifier
        if not task.scaled and len(np.unique(y)) == 1:
            return DummyClassifier().fit(x, y)
        position = np.arange(x.shape[1])
        fixed = {"categorical_features": position >= x.shape[1] - len(self.features.categories)}
        if task.outputs == 1:  # A higher score from a member never lowers the prediction.
            fixed["monotonic_cst"] = (position < len(self.features.scores)).astype(int)
        x = np.where(np.isnan(x).all(axis=0), 0, x)  # A column with no value at all cannot be binned.
        try:
            return kind(**(fixed | self.params)).fit(x, y)
        except (TypeError, ValueError) as error:
            raise KitError(
                f"scikit-learn could not fit the stack: {error} Check params= and seed=."
            ) from error


def _threads_for(rows: int) -> Any:
    """On small tables or many cores the trees' threads mostly wait for each other, at times for minutes."""
    pools = _thread_pools().select(user_api="openmp")
    most = 1 if rows < _ROWS_FOR_THREADS else _MOST_THREADS
    return pools.limit(limits=min([most, *(pool["num_threads"] for pool in pools.info())]))


@cache
def _thread_pools() -> Any:
    import sklearn.ensemble  # noqa: F401 - Only a library that is loaded can be limited.
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
