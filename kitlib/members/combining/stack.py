"""Gradient-boosted trees on out-of-fold scores and the table, fitted on the members' own folds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some
from kitlib._functions import argument_count
from kitlib.data.tables.table import Table, check_table, take, task_of
from kitlib.members.combining.candidates import Candidates
from kitlib.members.combining.columns import Features, StackMatrix, cases_of, choose_features
from kitlib.members.combining.combined import Arrays, Combined, stored_parts
from kitlib.members.combining.trees import Trees, can_be_stored, forest_arrays, stored_forests, tree_settings
from kitlib.members.entrants import Members
from kitlib.members.opening import Opener, Saved
from kitlib.members.pool import line_up
from kitlib.members.second_stage import (
    Estimator,
    Estimators,
    Model,
    check_same,
    fit_folds,
    held_out_predictions,
    learner_of,
)
from kitlib.scoring.ensemble import transform
from kitlib.scoring.matching import id_index, positions
from kitlib.tasks.metrics import Metric

_LEAK = (
    "A stack's score can be a little too high: the trees that predict a fold learnt from the other folds' "
    "scores, and those came from models that had trained on this fold. Trying many stacks adds to that."
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Stack(Combined):
    """Made by `stack`. `scores` sets its held-out score beside the plain mean and the best member.

    >>> kit.stack([run], relative=False).features
    ('tiny: pred',)
    """

    kind = "stack"

    _matrix: StackMatrix
    _trees: Trees
    _by_fold: dict[int, Model] = field(default_factory=dict)  # Empty if scikit-learn is to grow them again.

    @property
    def features(self) -> tuple[str, ...]:
        """The names of the trees' inputs."""
        return tuple(self._matrix.training.columns)

    @cached_property
    def _fold_models(self) -> dict[int, Model]:
        if self._by_fold:
            return self._by_fold
        models = fit_folds(self._matrix, self._trees)
        drift = np.abs(held_out_predictions(self._matrix, models) - self._held_out).max()
        if drift > 1e-6:
            raise KitError(
                "This stack was saved without its trees, and this scikit-learn grows others: its predictions "
                f"move by up to {drift:.2g}. Use its .test, make the stack again, or predict under the "
                "version of scikit-learn that made it."
            )
        return models

    def _check_can_predict(self, table: Table) -> None:
        self._matrix.features.check(table)
        super()._check_can_predict(table)

    def _inputs(self, table: Table, predictions: list[np.ndarray]) -> np.ndarray:
        return self._matrix.new_inputs(table, [transform(pred, self.method) for pred in predictions])

    def _combine(self, table: Table, predictions: list[np.ndarray]) -> np.ndarray:
        x = self._inputs(table, predictions)
        return np.mean([model.predict(x) for model in self._fold_models.values()], axis=0)

    def _combine_without(self, fold: int, table: Table, predictions: list[np.ndarray]) -> np.ndarray:
        return self._fold_models[fold].predict(self._inputs(table, predictions))

    def _fitted(self) -> Arrays:
        assert self._held_out is not None
        arrays = {"inputs": self._matrix.scores, "held_out": self._held_out}
        for fold, model in self._by_fold.items():
            if self._trees.stored and isinstance(model, Estimators):
                arrays |= forest_arrays(fold, model)
        return arrays

    def _settings(self) -> dict[str, Any]:
        own = {"estimator": self._matrix.for_estimator, "features": self._matrix.own_features is not None}
        task = self._trees.task
        return {
            "features": asdict(self._matrix.features),
            "params": self._trees.settings,
            "own": [name for name, is_own in own.items() if is_own],
            "columns": list(self.features),
            "forests": (1 if task.exclusive else task.outputs) if self._trees.stored else 0,
        }


def stack(
    members: Members,
    table: Table | None = None,
    *,
    test: Table | None = None,
    columns: Sequence[str] | None = None,
    relative: bool = True,
    metric: str | Metric | None = None,
    method: str | None = None,
    params: Mapping[str, Any] | None = None,
    seed: int = 42,
    allow_other_folds: bool = False,
    allow_missing_ids: bool = False,
    estimator: Estimator = None,
    features: Callable[[pd.DataFrame], Any] | None = None,
) -> Stack:
    """Fit gradient-boosted trees to the members' out-of-fold scores, fold by fold.

    Args:
        members: A list, or a dict by name, of members and `(oof_csv, submission_csv)` pairs.
        table: Labels and groups, for files that lack them. A run brings its own.
        metric: By default the runs' own, or else the task's: AUC, RMSE or quadratic kappa.
        method: The scale of the members' scores, as for `blend`.
        test: The test table, or its public stub. Only columns whose values there are like training's
            can be features.
        columns: The table's columns to use. By default, all that are safe.
        relative: Add each score and number relative to the image's group.
        params: The trees' settings, under the names of scikit-learn's `HistGradientBoosting` models.
        seed: For the trees.
        allow_other_folds: Accept members whose folds differ, which can flatter the score.
        allow_missing_ids: Use only the ids that all members have.
        estimator: A scikit-learn estimator, in place of the trees. It gets gaps filled with the median, and
            categories as columns of 0 and 1.
        features: Your function from a DataFrame to further columns of numbers. It gets the table without
            labels, folds and columns that would mislead, and with each member's scores as "<member>: pred".

    Returns:
        The Stack, which can be a member of a blend.

    >>> import pandas as pd
    >>> rows = pd.DataFrame({"id": range(200), "target": [0, 1] * 100, "fold": [0] * 100 + [1] * 100})
    >>> stack([rows.assign(pred=rows.target)], params={"max_iter": 5}).score
    1.0
    """
    if test is not None:
        test = cases_of(check_table(test, "test"))
    if estimator is not None and params:
        raise KitError("`params` are for the built-in trees. Set them on your estimator, and leave them out.")
    if features is not None:
        argument_count("features", features)
    settings = tree_settings(params, seed)
    pool = line_up(members, table, metric, allow_missing_ids=allow_missing_ids)
    found = Candidates(pool, method, allow_other_folds=allow_other_folds)
    task = task_of(pool.table)
    score_names = [f"{name}: {column}" for name in found.names for column in task.columns]
    chosen, left_out = choose_features(cases_of(pool.images), test, score_names, columns, relative=relative)
    test_rows = _test_rows(found.tests.rows(found.names), test, chosen.group, features is not None)

    matrix = StackMatrix(pool.images, found.values, chosen, features, for_estimator=estimator is not None)
    trees = Trees(task, chosen, settings, stored=estimator is None and can_be_stored(settings))
    models = fit_folds(matrix, trees if estimator is None else learner_of(estimator, task))

    inputs = [f"the scores of {some(found.names, 10)}", *chosen.numbers, *chosen.categories]
    if features is not None:
        inputs.append("your own")
    relation = f"; scores and numbers also relative to '{chosen.group}'" if chosen.group else ""
    notes = [f"Features: {some(inputs, 20)}{relation}."]
    if left_out:
        notes.append(f"Left out: {some((f'{name} ({why})' for name, why in left_out.items()), 20)}.")
    return found.result(
        Stack,
        predictions={"stack, held out": held_out_predictions(matrix, models)},
        baselines=found.baselines(),
        used=found.names,
        test=test_rows,
        notes=[*notes, "A stack's interval leaves out the variance of fitting the trees."],
        caveats=[_LEAK],
        _matrix=matrix,
        _trees=trees,
        _by_fold=models,
    )


def open_stack(saved: Saved, opener: Opener) -> Stack:
    table, arrays = stored_parts(saved, opener)
    task = task_of(table)
    features = Features(**saved["features"])
    if not features.commonest:  # Before format 4, a stack was fitted without the rows' weights.
        table = replace(table, weight=None)
    needed = saved.get("own", ()) if opener.own is not None else ()
    own = {setting: opener.own_part(setting, saved) for setting in needed}
    matrix = StackMatrix(table, arrays["inputs"], features, own.get("features"), "estimator" in own)
    trees = Trees(task, features, saved["params"], stored=bool(saved.get("forests")))
    if own and list(matrix.training) != saved["columns"]:
        check_same(np.empty(0), arrays["held_out"], Stack.kind)

    models: dict[int, Model] = {}
    if trees.stored:
        models = {fold: stored_forests(fold, arrays, trees) for fold in np.unique(matrix.folds).tolist()}
    elif own:
        models = fit_folds(matrix, learner_of(own["estimator"], task) if "estimator" in own else trees)
    if own:
        check_same(held_out_predictions(matrix, models), arrays["held_out"], Stack.kind)
    return Stack._restored(saved, opener, table, arrays, _matrix=matrix, _trees=trees, _by_fold=models)


def _test_rows(predicted: Table | str, test: Table | None, group: str | None, has_own: bool) -> Table | str:
    """The table of the members' test predictions, or the reason why there is none."""
    if isinstance(predicted, str):
        return predicted
    if test is not None:
        wanted = id_index(predicted.ids, "the test predictions")
        held = id_index(test.ids, "the test table")
        remedy = "Pass the table that the members predicted."
        return take(test, positions(wanted, held, "the test table", remedy))
    if group is not None:
        return f"it needs the test images' '{group}': pass test=<the test table>"
    if has_own:
        return "your `features` need the test table: pass test=<the test table>"
    return predicted
