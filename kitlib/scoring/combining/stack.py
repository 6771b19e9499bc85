"""Gradient-boosted trees on out-of-fold scores and the table, fitted on the members' own folds."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd

from kitlib._errors import KitError, some
from kitlib._functions import argument_count
from kitlib.data.tables.table import Table, case_table, check_table, take, task_of
from kitlib.scoring.combining.candidates import Candidates
from kitlib.scoring.combining.combined import Stack
from kitlib.scoring.combining.estimators import check_estimator
from kitlib.scoring.combining.trees import Trees, choose_features
from kitlib.scoring.matching import id_index, positions
from kitlib.scoring.members import Members
from kitlib.scoring.pool import line_up
from kitlib.tasks.metrics import Metric

# Small, slow and damped, since there are few positives. Early stopping would split patients.
_TREES = {
    "max_iter": 150,
    "learning_rate": 0.05,
    "max_depth": 3,
    "l2_regularization": 5.0,
    "max_features": 0.5,
    "early_stopping": False,
}
_LEAK = (
    "A stack's score can be a little too high: the trees that predict a fold learnt from the other folds' "
    "scores, and those came from models that had trained on this fold. Trying many stacks adds to that."
)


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
    estimator: Any = None,
    features: Callable[[pd.DataFrame], Any] | None = None,
) -> Stack:
    """Fit scikit-learn's gradient boosting on the members' out-of-fold scores, fold by fold.

    Args:
        members: A list, or a dict by name, of runs, stacks, blends and `(oof_csv, submission_csv)` pairs.
        table: Labels and groups, for files that lack them. A run brings its own.
        metric: By default the runs' own, or else the task's: AUC, RMSE or quadratic kappa.
        method: The scale of the members' scores, as for `blend`.
        test: The test table, or its public stub. Only columns that it has can be features.
        columns: The table's columns to use. By default, all that `test` has.
        relative: Add each score and number relative to the image's group.
        params: For `HistGradientBoostingClassifier`, or for numbers and grades the `Regressor`.
        seed: For the trees.
        allow_other_folds: Accept members whose folds differ, which can flatter the score.
        allow_missing_ids: Use only the ids that all members have.
        estimator: A scikit-learn estimator, in place of the trees. It gets gaps filled with the median, and
            categories as columns of 0 and 1.
        features: Your function from a DataFrame to further columns of numbers. It gets the table without
            labels and folds, and with each member's scores as "<member>: pred".

    Returns:
        The Stack, which can be a member of a blend.

    >>> import pandas as pd
    >>> rows = pd.DataFrame({"id": range(200), "target": [0, 1] * 100, "fold": [0] * 100 + [1] * 100})
    >>> stack([rows.assign(pred=rows.target)], params={"max_iter": 5}).score
    1.0
    """
    if test is not None:
        test = case_table(check_table(test, "test"))
    if estimator is not None and params:
        raise KitError("`params` are for the built-in trees. Set them on your estimator, and leave them out.")
    if features is not None:
        argument_count("features", features)
    settings = _settings(params, seed)
    pool = line_up(members, table, metric, allow_missing_ids=allow_missing_ids)
    found = Candidates(pool, method, allow_other_folds=allow_other_folds)
    score_names = [f"{name}: {column}" for name in found.names for column in task_of(pool.table).columns]
    chosen, left_out = choose_features(pool.table, test, score_names, columns, relative=relative)
    if estimator is not None:
        check_estimator(estimator, task_of(pool.table))
    trees = Trees(pool.table, found.values, chosen, settings, None, estimator, features)

    used = [f"the scores of {some(found.names, 10)}", *chosen.numbers, *chosen.categories]
    used += ["your own"] * (features is not None)
    relation = f"; scores and numbers also relative to '{chosen.group}'" if chosen.group else ""
    notes = [f"Features: {some(used, 20)}{relation}."]
    if left_out:
        notes.append(f"Left out: {some((f'{name} ({why})' for name, why in left_out.items()), 20)}.")
    return found.result(
        Stack,
        {"stack, held out": trees.held_out},
        found.baselines(),
        found.names,
        found.untested(found.names) or _test_rows(found.test_ids(), test, trees),
        notes,
        [_LEAK, "A stack's interval leaves out the variance of fitting the trees."],
        _trees=trees,
    )


def _settings(params: Mapping[str, Any] | None, seed: int) -> dict[str, Any]:
    """As they will be after saving and loading."""
    try:
        settings = {**_TREES, "random_state": int(seed), **(params or {})}
        if isinstance(weights := settings.get("class_weight"), Mapping):
            settings["class_weight"] = {str(name): weight for name, weight in weights.items()}
        return dict(json.loads(json.dumps(settings, default=lambda value: value.item())))
    except (AttributeError, TypeError, ValueError) as error:
        raise KitError(
            f"params={params!r} with seed={seed!r} cannot be stored. "
            "Pass a dict of numbers, text and lists, and a whole number."
        ) from error


def _test_rows(predicted: Table, test: Table | None, trees: Trees) -> Table | str:
    """The table of the members' test predictions, or the reason why there is none."""
    if test is not None:
        wanted, held = id_index(predicted.ids, "the test predictions"), id_index(test.ids, "the test table")
        remedy = "Pass the table that the members predicted."
        return take(test, positions(wanted, held, "the test table", remedy))
    if trees.features.group is not None:
        return f"it needs the test images' '{trees.features.group}': pass test=<the test table>"
    if trees.function is not None:
        return "your `features` need the test table: pass test=<the test table>"
    return predicted
