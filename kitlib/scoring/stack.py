"""Gradient-boosted trees on out-of-fold scores and the table, fitted on the members' own folds."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some, warn
from kitlib.data.table import Table, check_table, fold_numbers, label_matrix, prediction_columns, take
from kitlib.scoring.combined import Combined, choose_method, scale_caveats, transformed
from kitlib.scoring.compare import paired, score_table
from kitlib.scoring.ensemble import restore, sums_to_one, transform
from kitlib.scoring.features import Features, choose_features
from kitlib.scoring.matching import id_index, positions
from kitlib.scoring.members import Members
from kitlib.scoring.pool import line_up, line_up_tests, with_one_split

# Small, slow and damped, since there are few positives. Early stopping would split patients.
_TREES = {
    "max_iter": 150,
    "learning_rate": 0.05,
    "max_depth": 3,
    "l2_regularization": 5.0,
    "max_features": 0.5,
    "early_stopping": False,
}
_ROWS_FOR_THREADS = 100_000
_LEAK = (
    "A stack's score can be a little too high: the trees that predict a fold learnt from the other folds' "
    "scores, and those came from models that had trained on this fold. Trying many stacks adds to that."
)


def _threads_for(rows: int) -> Any:
    """On small tables the trees' threads mostly wait for each other, and on busy cores for minutes."""
    return _thread_pools().limit(limits=1 if rows < _ROWS_FOR_THREADS else None, user_api="openmp")


@cache
def _thread_pools() -> Any:
    import sklearn.ensemble  # noqa: F401 - Only a library that is loaded can be limited.
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@dataclass(frozen=True, eq=False)
class _Trees:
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
        labels = y.argmax(axis=1)[:, None] if self.table.task == "multiclass" else y.astype(int)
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
        multiclass = self.table.task == "multiclass"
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


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Stack(Combined):
    """Made by `stack`. `scores` sets its held-out score beside the plain mean and the best member."""

    name = "stack"

    _trees: _Trees

    @property
    def features(self) -> tuple[str, ...]:
        """The names of the trees' inputs."""
        return tuple(self._trees.training.columns)

    def _check_table(self, table: Table) -> None:
        super()._check_table(table)
        self._trees.features.check(table)

    def _combine(self, table: Table, predictions: list[np.ndarray]) -> np.ndarray:
        trees = self._trees
        if (drift := np.abs(trees.held_out - self._held_out).max()) > 1e-6:
            warn(
                f"Fitted again here, the stack's out-of-fold predictions move by up to {drift:.2g}. "
                "For the very same trees, use the version of scikit-learn that made the stack."
            )
        x = trees.features.build(table, [transform(pred, self.method) for pred in predictions]).to_numpy()
        return np.mean([trees.predict(fold, x) for fold in trees.models], axis=0)

    def _state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        trees = self._trees
        return {"features": asdict(trees.features), "params": trees.params}, {"inputs": trees.inputs}

    @classmethod
    def _restore(cls, values: dict[str, Any], arrays: dict[str, np.ndarray], **shared: Any) -> "Stack":
        trees = _Trees(shared["table"], arrays["inputs"], Features(**values["features"]), values["params"])
        return cls(_trees=trees, **shared)

    def _sections(self) -> list[str | pd.DataFrame]:
        return self._summary()


def stack(
    members: Members,
    table: Table | None = None,
    *,
    test: Table | None = None,
    columns: Sequence[str] | None = None,
    relative: bool = True,
    metric: str | None = None,
    method: str | None = None,
    params: Mapping[str, Any] | None = None,
    seed: int = 42,
    allow_other_folds: bool = False,
    allow_missing_ids: bool = False,
) -> Stack:
    """Fit scikit-learn's gradient boosting on the members' out-of-fold scores, fold by fold.

    `test` is the test table, or its public stub. Only columns that it has can be features: by default
    all of them, or else `columns`. `relative` adds each score and number relative to the image's group.
    `params` go to `HistGradientBoostingClassifier`. The other arguments are as in `blend`.

    >>> rows = pd.DataFrame({"id": range(200), "target": [0, 1] * 100, "fold": [0] * 100 + [1] * 100})
    >>> stack([rows.assign(pred=rows.target)], params={"max_iter": 5}).score
    1.0
    """
    if test is not None:
        check_table(test, "test")
    settings = _settings(params, seed)
    pool = line_up(members, table, metric, allow_missing_ids=allow_missing_ids)
    pool = with_one_split(pool, allow_other_folds=allow_other_folds)
    method, tests = choose_method(pool, method), line_up_tests(pool)
    names, inputs = [member.name for member in pool.members], transformed(pool, method)
    score_names = [f"{name}: {column}" for name in names for column in prediction_columns(pool.table)]
    features, left_out = choose_features(pool.table, test, score_names, columns, relative=relative)
    trees = _Trees(pool.table, inputs, features, settings)

    one_class = all(map(sums_to_one, pool.predictions))
    mean, *singles = (restore(one, method, one_class=one_class) for one in [inputs.mean(axis=0), *inputs])
    best = int(np.argmax([pool.score(single) for single in singles]))
    scores, samples = score_table(
        pool,
        ["stack, held out", "plain mean", f"best member: {names[best]}"],
        [trees.held_out, mean, singles[best]],
    )
    used = [f"the scores of {some(names, 10)}", *features.numbers, *features.categories]
    relation = f"; scores and numbers also relative to '{features.group}'" if features.group else ""
    notes = [paired(pool.metric, scores, samples, (0, 1)).verdict, f"Features: {some(used, 20)}{relation}."]
    if left_out:
        notes.append(f"Left out: {some((f'{name} ({why})' for name, why in left_out.items()), 20)}.")
    rows = _test_rows(pool.table, test, features, names, tests)
    if isinstance(rows, str):
        notes.append(f"The stack has no .test, as {rows}.")
    result = Stack(
        table=pool.table,
        metric=pool.metric,
        method=method,
        scores=scores,
        test=None,
        caveats=(
            _LEAK,
            "A stack's interval leaves out the variance of fitting the trees.",
            *pool.caveats,
            *scale_caveats(pool, tests, method),
        ),
        _held_out=trees.held_out,
        _models={member.name: member.model for member in pool.members},
        _notes=tuple(notes),
        _trees=trees,
    )
    if isinstance(rows, str):
        return result
    return replace(result, test=result._apply(rows, [tests[name].to_numpy() for name in names]))


def _settings(params: Mapping[str, Any] | None, seed: int) -> dict[str, Any]:
    """As they will be after saving and loading, so that the same trees grow again."""
    try:
        settings = {**_TREES, "random_state": int(seed), **(params or {})}
        return dict(json.loads(json.dumps(settings, default=lambda value: value.item())))
    except (AttributeError, TypeError, ValueError) as error:
        raise KitError(
            f"params={params!r} with seed={seed!r} cannot be stored. "
            "Pass a dict of numbers, text and lists, and a whole number."
        ) from error


def _test_rows(
    train: Table, test: Table | None, features: Features, names: list[str], tests: dict[str, pd.DataFrame]
) -> Table | str:
    """The table of the members' test predictions, or the reason why there is none."""
    if untested := [f"'{name}'" for name in names if name not in tests]:
        return f"there are no test predictions from {some(untested)}"
    ids = tests[names[0]].index
    if test is not None:
        wanted, held = id_index(ids, "the test predictions"), id_index(test.ids, "the test table")
        return take(
            test, positions(wanted, held, "the test table", "Pass the table that the members predicted.")
        )
    if features.group is not None:
        return f"it needs the test images' '{features.group}': pass test=<the test table>"
    return Table(pd.DataFrame({train.id: ids}), train.id)
