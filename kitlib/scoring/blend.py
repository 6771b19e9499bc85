"""Weighted averages of models, scored on rows that had no say in the weights."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some
from kitlib.data.arguments import whole_number
from kitlib.data.table import Table, fold_numbers
from kitlib.scoring.combined import Combined, choose_method, scale_caveats, transformed
from kitlib.scoring.compare import paired, score_table
from kitlib.scoring.ensemble import combine, restore, sums_to_one
from kitlib.scoring.members import Members
from kitlib.scoring.metrics import score_each
from kitlib.scoring.pool import Pool, line_up, line_up_tests, with_one_split

_SCALES = {"rank": "ranks within each fold", "mean": "probabilities", "logit": "logits"}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Blend(Combined):
    """Made by `blend`. `weights` are chosen on all rows, and give `.test` and `.predict`.

    `fold_weights` has a column per fold: the weights chosen without that fold, which give `.oof`
    and `.score`. `scores` sets that beside the in-sample score, the plain mean and the best member.
    """

    name = "blend"

    weights: pd.Series
    fold_weights: pd.DataFrame
    _member_scores: list[float]

    @property
    def in_sample_score(self) -> float:
        """The score of `weights` on the rows that chose them, which flatters the blend."""
        return float(self.scores["score"].iloc[1])

    def _combine(self, table: Table, predictions: list[np.ndarray]) -> np.ndarray:
        return combine(predictions, self.method, self.weights[list(self._models)])

    def _state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        values = {"names": list(self.weights.index), "member_scores": self._member_scores}
        return values, {"weights": self.weights.to_numpy(), "fold_weights": self.fold_weights.to_numpy()}

    @classmethod
    def _restore(cls, values: dict[str, Any], arrays: dict[str, np.ndarray], **shared: Any) -> "Blend":
        names, folds = values["names"], np.unique(fold_numbers(shared["table"]))
        return cls(
            weights=pd.Series(arrays["weights"], names, name="weight"),
            fold_weights=pd.DataFrame(arrays["fold_weights"], names, folds),
            _member_scores=values["member_scores"],
            **shared,
        )

    def _sections(self) -> list[str | pd.DataFrame]:
        members = {
            "member": self.weights.index,
            "score": self._member_scores,
            "weight": self.weights.to_numpy(),
        }
        return self._summary(pd.DataFrame(members).sort_values(["weight", "score"], ascending=False))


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

    `members` is a list, or a dict by name, of runs, stacks, blends and `(oof_csv, submission_csv)` pairs.
    Groups come from `table` or from a run. `metric` defaults to the runs' own, or else to AUC.
    `method` is "rank", "mean" or "logit": by default ranks for the AUC or pAUC of binary and multi-label
    targets, and the mean otherwise. Each of the `rounds` adds one more share of the member that helps most.

    >>> rows = pd.DataFrame({"id": range(40), "target": [0, 1] * 20, "fold": [0] * 20 + [1] * 20})
    >>> result = blend({"right": rows.assign(pred=rows.target), "wrong": rows.assign(pred=1 - rows.target)})
    >>> result.score, result.weights.idxmax()
    (1.0, 'right')
    """
    rounds = whole_number("rounds", rounds, 1)
    pool = line_up(members, table, metric, allow_missing_ids=allow_missing_ids)
    pool = with_one_split(pool, allow_other_folds=allow_other_folds)
    method, tests = choose_method(pool, method), line_up_tests(pool)
    search = _Search(pool, transformed(pool, method), method, all(map(sums_to_one, pool.predictions)))
    names, folds = [member.name for member in pool.members], fold_numbers(pool.table)

    weights = search.greedy(np.ones(len(folds), bool), rounds)
    held_out, fold_weights = np.empty(pool.y.shape), {}
    for fold in np.unique(folds):
        try:
            fold_weights[fold] = search.greedy(folds != fold, rounds)
        except KitError as error:
            raise KitError(f"Weights cannot be chosen without fold {fold}. {error}") from error
        held_out[folds == fold] = search.average(fold_weights[fold])[folds == fold]

    singles = [search.average(alone) for alone in np.eye(len(names))]
    member_scores = [pool.score(single) for single in singles]
    best = int(np.argmax(member_scores))
    scores, samples = score_table(
        pool,
        ["blend, held out", "blend, in sample", "plain mean", f"best member: {names[best]}"],
        [held_out, search.average(weights), search.average(np.ones(len(names))), singles[best]],
    )
    used = {member.name: member.model for member, weight in zip(pool.members, weights, strict=True) if weight}
    notes = [
        paired(pool.metric, scores, samples, (0, 2)).verdict,
        f"Every score here is of {_SCALES[method]}. Held out, each fold is scored with weights chosen on the "
        "others. The in-sample weights and the best member were chosen on the rows that score them.",
    ]
    if untested := [f"'{name}'" for name in used if name not in tests]:
        notes.append(f"The blend has no .test, as there are no test predictions from {some(untested)}.")
    result = Blend(
        table=pool.table,
        metric=pool.metric,
        method=method,
        scores=scores,
        test=None,
        caveats=(
            "A blend's interval leaves out the variance of choosing weights.",
            *pool.caveats,
            *scale_caveats(pool, tests, method),
        ),
        weights=pd.Series(weights, names, name="weight"),
        fold_weights=pd.DataFrame(fold_weights, names),
        _held_out=held_out,
        _models=used,
        _notes=tuple(notes),
        _member_scores=member_scores,
    )
    if untested:
        return result
    rows = Table(pd.DataFrame({pool.table.id: tests[next(iter(used))].index}), pool.table.id)
    return replace(result, test=result._apply(rows, [tests[name].to_numpy() for name in used]))


@dataclass(frozen=True)
class _Search:
    pool: Pool
    values: np.ndarray  # [member, row, column], transformed
    method: str
    one_class: bool

    def average(self, weights: np.ndarray) -> np.ndarray:
        return self._restored(np.average(self.values, axis=0, weights=weights))

    def greedy(self, rows: np.ndarray, rounds: int) -> np.ndarray:
        """Forward selection with replacement (Caruana et al., 2004), keeping the best round's weights."""
        values, y, pool = self.values.compress(rows, axis=1), self.pool.y[rows], self.pool
        shares, total = np.zeros(len(values)), np.zeros(y.shape)
        best, weights = -np.inf, shares
        for size in range(1, rounds + 1):
            scores = score_each(y, self._restored((total + values) / size), pool.metric, pool.table.task)
            # Where the metric cannot tell, lean to the plain mean: the least used member, the later round.
            choice = np.lexsort((shares, -scores))[0]
            shares[choice] += 1
            total += values[choice]
            if scores[choice] >= best:
                best, weights = scores[choice], shares / size
        return weights

    def _restored(self, average: np.ndarray) -> np.ndarray:
        return restore(average, self.method, one_class=self.one_class)
