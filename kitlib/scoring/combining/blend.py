"""Weighted averages of models, scored on rows that had no say in the weights."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from kitlib._arguments import real_number, whole_number
from kitlib._errors import KitError, some
from kitlib.data.tables.table import Table, task_of
from kitlib.scoring.combining.candidates import Candidates
from kitlib.scoring.combining.combined import Blend
from kitlib.scoring.members import Members
from kitlib.scoring.pool import line_up
from kitlib.tasks.formulas import are_probabilities
from kitlib.tasks.metrics import Metric, score_each, sign_of

_SCALES = {"rank": "ranks within each fold", "mean": "the predictions as they are", "logit": "logits"}


def blend(
    members: Members,
    table: Table | None = None,
    *,
    metric: str | Metric | None = None,
    method: str | None = None,
    rounds: int = 20,
    allow_other_folds: bool = False,
    allow_missing_ids: bool = False,
    weights: str | Mapping[str, float] | None = None,
) -> Blend:
    """Find weights for `members` by greedy search, and score each fold with weights from the others.

    Args:
        members: A list, or a dict by name, of runs, stacks, blends and `(oof_csv, submission_csv)` pairs.
        table: Labels and groups, for files that lack them. A run brings its own.
        metric: By default the runs' own, or else the task's: AUC, RMSE or quadratic kappa.
        method: Combine as "rank", "mean" or "logit". By default, ranks for the AUC, pAUC or average
            precision of binary and multi-label targets, and otherwise the mean.
        rounds: Each adds one more share of the member that helps most.
        allow_other_folds: Accept members whose folds differ, which can flatter the score.
        allow_missing_ids: Use only the ids that all members have.
        weights: "equal", or a dict of each member's weight by its name, in place of the search.

    Returns:
        The Blend. Its `.score` is held out, and `write_submission` takes it.

    >>> rows = pd.DataFrame({"id": range(40), "target": [0, 1] * 20, "fold": [0] * 20 + [1] * 20})
    >>> result = blend({"right": rows.assign(pred=rows.target), "wrong": rows.assign(pred=1 - rows.target)})
    >>> result.score, result.weights.idxmax()
    (1.0, 'right')
    """
    rounds = whole_number("rounds", rounds, 1, 10_000)
    pool = line_up(members, table, metric, allow_missing_ids=allow_missing_ids)
    # With no weights to choose, nothing can leak through other folds.
    pool = pool if weights is None else replace(pool, other_folds={})
    found = Candidates(pool, method, allow_other_folds=allow_other_folds)
    notes = [f"Every score here is of {_SCALES[found.method]}."]

    if weights is None:
        shares = _greedy(found, np.ones(len(pool.y), bool), rounds)
        fold_weights = found.by_fold("Weights", lambda rows: _greedy(found, rows, rounds))
        held_out = found.held_out(fold_weights, found.average)
        predictions = {"blend, held out": held_out, "blend, in sample": found.average(shares)}
        notes.append(
            "Held out, each fold is scored with weights chosen on the others. The in-sample weights and the "
            "best member were chosen on the rows that score them."
        )
        caveat = "A blend's interval leaves out the variance of choosing weights."
    else:
        shares = _given(weights, found.names)
        fold_weights = dict.fromkeys(np.unique(found.folds), shares)
        predictions = {"blend, given weights": found.average(shares)}
        caveat = "The weights were given. If they were chosen by looking at these scores, the score flatters."

    used = [name for name, share in zip(found.names, shares, strict=True) if share]
    return found.result(
        Blend,
        predictions,
        found.baselines(),
        used,
        found.untested(used) or found.test_ids(),
        [" ".join(notes)],
        [caveat],
        weights=pd.Series(shares, found.names, name="weight"),
        fold_weights=pd.DataFrame(fold_weights, found.names),
        _member_scores=found.member_scores,
        _source=_held_out_probabilities(found, fold_weights),
    )


def _held_out_probabilities(found: Candidates, fold_weights: dict[int, np.ndarray]) -> np.ndarray | None:
    """What stands behind a blend of ranks: its members' probabilities, with the same weights."""
    given = [one.source for one in found.pool.members]
    known = all(one is not None and are_probabilities(one.to_numpy()) for one in given)
    if found.method != "rank" or not known:
        return None
    sources = found.pool.on().predictions
    return found.held_out(fold_weights, lambda weights: np.average(sources, axis=0, weights=weights))


def _given(weights: object, names: list[str]) -> np.ndarray:
    if isinstance(weights, str) and weights == "equal":
        weights = dict.fromkeys(names, 1)
    given = weights.items() if isinstance(weights, Mapping | pd.Series) else ()
    named = {str(name): one for name, one in given}
    if set(named) != set(names):
        raise KitError(
            f'weights={weights!r} is not valid. Pass "equal", or a dict with a weight for each of: '
            f"{some(map(repr, names), 20)}."
        )
    shares = np.array([real_number(f"weights[{name!r}]", named[name], "[0, inf)") for name in names])
    if not shares.any():
        raise KitError("All weights are 0. Give at least one member a weight above 0.")
    return shares / shares.sum()


def _greedy(found: Candidates, rows: np.ndarray, rounds: int) -> np.ndarray:
    """Forward selection with replacement (Caruana et al., 2004), keeping the best round's weights."""
    values, y, pool = found.values.compress(rows, axis=1), found.pool.y[rows], found.pool
    shares, total = np.zeros(len(values)), np.zeros(y.shape)
    best, weights = -np.inf, shares
    for size in range(1, rounds + 1):
        trials = found.restored((total + values) / size)
        scores = sign_of(pool.metric) * score_each(y, trials, pool.metric, task_of(pool.table))
        # Where the metric cannot tell, lean to the plain mean: the least used member, the later round.
        choice = np.lexsort((shares, -scores))[0]
        shares[choice] += 1
        total += values[choice]
        if scores[choice] >= best:
            best, weights = scores[choice], shares / size
    return weights
