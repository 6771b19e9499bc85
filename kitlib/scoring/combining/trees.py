"""A stack's trees, and their inputs: members' scores, table columns, and both relative to the patient."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some
from kitlib.data.tables.cells import check_categories
from kitlib.data.tables.labels import class_positions, meaning_of
from kitlib.data.tables.table import (
    FOLD,
    Table,
    group_keys,
    held_out_parts,
    label_matrix,
    target_columns,
    task_of,
)
from kitlib.scoring.combining.estimators import Fitted, own_columns
from kitlib.scoring.combining.forest import Forest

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
        numbers = [pd.to_numeric(table.frame[one], errors="coerce").astype(float) for one in self.numbers]
        values = pd.concat([own, *numbers], axis=1).replace([np.inf, -np.inf], np.nan)
        parts: list[pd.DataFrame | pd.Series] = [values]
        if self.group is not None:
            groups = pd.factorize(group_keys(replace(table, group=self.group)))[0]
            patient = values.groupby(groups)
            spread = patient.transform("std").where(lambda spread: spread > 1e-12)
            parts += [
                pd.Series(np.bincount(groups)[groups], name="images in the group"),
                own.groupby(groups).transform("mean").add_suffix(": group mean"),
                (own - own.groupby(groups).transform("max")).add_suffix(": below group maximum"),
                ((values - patient.transform("mean")) / spread).add_suffix(": z in group"),
            ]
        for name, known in self.categories.items():
            cells = table.frame[name].dropna().astype(str)
            codes = pd.Series(class_positions(cells.unique(), known), cells.unique())
            parts.append(cells.map(codes[codes >= 0]).reindex(own.index))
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
    check_categories(values)
    counts = values.dropna().astype(str).value_counts().sort_index()
    spellings = {meaning_of(name): name for name in counts.index}
    counts = counts.groupby(lambda name: spellings[meaning_of(name)]).sum()
    return sorted(counts.sort_values(ascending=False, kind="stable").index[:_MAX_CATEGORIES])


@dataclass(frozen=True, eq=False)
class Trees:
    """For each fold, a forest for each target. Formats 1 and 2 stored none, so theirs are fitted again."""

    table: Table
    inputs: np.ndarray  # [member, row, column], transformed
    features: Features
    params: dict[str, Any]
    stored: dict[int, list[Forest]] | None = None
    estimator: Any = None  # The user's own, in place of the forests.
    function: Any = None  # The user's own, which gives further columns.

    @cached_property
    def training(self) -> pd.DataFrame:
        return self._built(self.table, list(self.inputs))

    def matrix(self, table: Table, scores: Sequence[np.ndarray]) -> np.ndarray:
        """Of new rows."""
        built = self._built(table, scores)
        if list(built) != list(self.training):
            raise KitError(
                f"Your `features` gave other columns for the test rows than for the training rows: "
                f"{some(set(built) ^ set(self.training) or ['another order'])}. Make it give the same."
            )
        return built.to_numpy()

    def _built(self, table: Table, scores: Sequence[np.ndarray]) -> pd.DataFrame:
        built = self.features.build(table, scores)
        if self.function is None:
            return built
        shown = table.frame.drop(columns=[FOLD, *target_columns(self.table)], errors="ignore")
        own = own_columns(self.function, pd.concat([shown, built[self.features.scores]], axis=1))
        last = built.shape[1] - len(self.features.categories)
        return pd.concat([built.iloc[:, :last], own, built.iloc[:, last:]], axis=1)

    def _for_estimator(self, x: np.ndarray) -> np.ndarray:
        """Most take neither gaps nor codes: a gap gets the median, and a category a column for each value."""
        last = x.shape[1] - len(self.features.categories)
        numbers = np.where(np.isnan(x[:, :last]), self._medians[:last], x[:, :last])
        known = enumerate(self.features.categories.values(), last)
        return np.hstack([numbers, *(x[:, [place]] == np.arange(len(names)) for place, names in known)])

    @cached_property
    def _medians(self) -> np.ndarray:
        return self.training.apply(lambda cells: cells.dropna().median()).fillna(0).to_numpy()

    @cached_property
    def models(self) -> dict[int, Any]:
        if self.stored:
            return self.stored
        x, y, folds = self.training.to_numpy(), label_matrix(self.table), held_out_parts(self.table)
        task = task_of(self.table)
        if self.estimator is not None:
            x, ones = self._for_estimator(x), np.ones((len(x), 1))
            others = {fold: folds != fold for fold in np.unique(folds)}
            return {
                n: Fitted.fit(self.estimator, task, x[rows], y[rows], ones[rows])
                for n, rows in others.items()
            }
        if task.exclusive:
            targets = [y]
        else:
            targets = [one.astype(float) if task.scaled else np.column_stack([1 - one, one]) for one in y.T]
        with _threads_for(len(x)):
            return {
                fold: [self._fit(x[folds != fold], target[folds != fold]) for target in targets]
                for fold in np.unique(folds)
            }

    @cached_property
    def held_out(self) -> np.ndarray:
        x, folds = self.training.to_numpy(), held_out_parts(self.table)
        pred = np.empty(self.inputs.shape[1:])
        for fold in self.models:
            pred[folds == fold] = self.predict(fold, x[folds == fold])
        return pred

    def predict(self, fold: int, x: np.ndarray) -> np.ndarray:
        if self.estimator is not None:
            return self.models[fold].predict(self._for_estimator(x))
        return np.hstack([self._predicted(forest, x) for forest in self.models[fold]])

    def _predicted(self, forest: Forest, x: np.ndarray) -> np.ndarray:
        from scipy.special import softmax

        task, raw = task_of(self.table), forest.raw(x)
        if task.scaled:
            return np.exp(raw) if self.params.get("loss") in ("poisson", "gamma") else raw
        if len(forest.classes) == 2:
            raw = np.hstack([np.zeros_like(raw), raw])
        # A class that these folds never saw keeps probability 0.
        pred = np.zeros((len(x), len(task.classes) if task.exclusive else 2))
        pred[:, forest.classes] = softmax(raw, axis=1)
        return pred if task.exclusive else pred[:, 1:]

    def _fit(self, x: np.ndarray, y: np.ndarray) -> Forest:
        """`y` holds amounts, or shares as [row, class]."""
        from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

        task = task_of(self.table)
        kind = HistGradientBoostingRegressor if task.scaled else HistGradientBoostingClassifier
        weights = None
        if not task.scaled:  # The trees take classes, so a soft row comes once for each, with its share.
            rows, classes = np.nonzero(y)
            weights = y[rows, classes] if len(rows) > len(y) else None
            x, y = x[rows], classes
        if not task.scaled and len(np.unique(y)) == 1:  # One leaf.
            return Forest.of(HistGradientBoostingRegressor(max_iter=1).fit([[0]], [0]))._replace(
                classes=y[:1]
            )
        position = np.arange(x.shape[1])
        fixed = {"categorical_features": position >= x.shape[1] - len(self.features.categories)}
        if task.outputs == 1:  # A higher score from a member never lowers the prediction.
            fixed["monotonic_cst"] = (position < len(self.features.scores)).astype(int)
        x = np.where(np.isnan(x).all(axis=0), 0, x)  # A column with no value at all cannot be binned.
        settings = fixed | self.params
        try:
            if isinstance(settings.get("class_weight"), dict) and not task.scaled:
                by_class = self._class_weights(settings.pop("class_weight"))[y]
                weights = by_class if weights is None else by_class * weights
            model = kind(**settings).fit(x, y, weights)
        except (TypeError, ValueError) as error:
            raise KitError(f"scikit-learn could not fit the stack: {error} Check params=.") from error
        forest, some_rows = Forest.of(model), x[:: len(x) // 200 + 1]
        if not np.allclose(forest.raw(some_rows), model._raw_predict(some_rows)):
            raise KitError(
                "This scikit-learn lays out its trees in an unknown way. Install version 1.10 or older."
            )
        return forest

    def _class_weights(self, by_name: dict[str, float]) -> np.ndarray:
        """A class goes by its spelling. Of two, or of each of several labels, 0 and 1 will do."""
        task = task_of(self.table)
        spellings = [task.classes] * (task.name != "multilabel") + [("0", "1")] * (not task.exclusive)
        for classes in spellings:
            if (places := class_positions(by_name, classes)).min(initial=0) >= 0:
                weights = np.ones(len(classes))
                weights[places] = list(by_name.values())
                return weights
        raise KitError(f"class_weight names {some(by_name)}, but the classes are {some(spellings[0], 12)}.")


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
