"""Weighted averages of models, scored on rows that had no say in the weights."""

import numpy as np
import pandas as pd

from kitlib._arguments import whole_number
from kitlib._errors import KitError
from kitlib.data.tables.table import Table, fold_numbers, task_of
from kitlib.scoring.combining.candidates import Candidates
from kitlib.scoring.combining.combined import Blend
from kitlib.scoring.members import Members
from kitlib.scoring.pool import line_up
from kitlib.tasks.metrics import as_metric, score_each

_SCALES = {"rank": "ranks within each fold", "mean": "probabilities", "logit": "logits"}


def blend(
    members: Members,
    table: Table | None = None,
    *,
    metric: str | None = None,
    method: str | None = None,
    rounds: int = 20,
    allow_other_folds: bool = False,
    allow_missing_ids: bool = False,
) -> Blend:
    """Find weights for `members` by greedy search, and score each fold with weights from the others.

    Args:
        members: A list, or a dict by name, of runs, stacks, blends and `(oof_csv, submission_csv)` pairs.
        table: Labels and groups, for files that lack them. A run brings its own.
        metric: By default the runs' own, or else AUC.
        method: Combine as "rank", "mean" or "logit". By default, ranks for the AUC or pAUC of binary and
            multi-label targets, and otherwise the mean.
        rounds: Each adds one more share of the member that helps most.
        allow_other_folds: Accept members whose folds differ, which can flatter the score.
        allow_missing_ids: Use only the ids that all members have.

    Returns:
        The Blend. Its `.score` is held out, and its `.test` is what to submit.

    >>> rows = pd.DataFrame({"id": range(40), "target": [0, 1] * 20, "fold": [0] * 20 + [1] * 20})
    >>> result = blend({"right": rows.assign(pred=rows.target), "wrong": rows.assign(pred=1 - rows.target)})
    >>> result.score, result.weights.idxmax()
    (1.0, 'right')
    """
    rounds = whole_number("rounds", rounds, 1)
    pool = line_up(members, table, metric, allow_missing_ids=allow_missing_ids)
    found = Candidates(pool, method, allow_other_folds=allow_other_folds)
    folds = fold_numbers(pool.table)

    weights = _greedy(found, np.ones(len(folds), bool), rounds)
    held_out, fold_weights = np.empty(pool.y.shape), {}
    for fold in np.unique(folds):
        try:
            fold_weights[fold] = _greedy(found, folds != fold, rounds)
        except KitError as error:
            raise KitError(f"Weights cannot be chosen without fold {fold}. {error}") from error
        held_out[folds == fold] = found.average(fold_weights[fold])[folds == fold]

    used = [name for name, weight in zip(found.names, weights, strict=True) if weight]
    note = (
        f"Every score here is of {_SCALES[found.method]}. Held out, each fold is scored with weights chosen "
        "on the others. The in-sample weights and the best member were chosen on the rows that score them."
    )
    return found.result(
        Blend,
        {"blend, held out": held_out, "blend, in sample": found.average(weights)},
        used,
        found.untested(used) or found.test_ids(),
        [note],
        ["A blend's interval leaves out the variance of choosing weights."],
        weights=pd.Series(weights, found.names, name="weight"),
        fold_weights=pd.DataFrame(fold_weights, found.names),
        _member_scores=found.member_scores,
    )


def _greedy(found: Candidates, rows: np.ndarray, rounds: int) -> np.ndarray:
    """Forward selection with replacement (Caruana et al., 2004), keeping the best round's weights."""
    values, y, pool = found.values.compress(rows, axis=1), found.pool.y[rows], found.pool
    shares, total = np.zeros(len(values)), np.zeros(y.shape)
    best, weights = -np.inf, shares
    for size in range(1, rounds + 1):
        scores = score_each(
            y, found.restored((total + values) / size), as_metric(pool.metric), task_of(pool.table)
        )
        # Where the metric cannot tell, lean to the plain mean: the least used member, the later round.
        choice = np.lexsort((shares, -scores))[0]
        shares[choice] += 1
        total += values[choice]
        if scores[choice] >= best:
            best, weights = scores[choice], shares / size
    return weights
