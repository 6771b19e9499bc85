"""Weighted averages of models, scored on rows that had no say in the weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from kitlib._arguments import real_number, whole_number
from kitlib._errors import KitError, some
from kitlib.data.tables.table import Table, task_of
from kitlib.hardware.clock import keep_time
from kitlib.members.base import Member, holds_rows_out
from kitlib.members.combining.candidates import Candidates, Tests, choose_method, scales_taken
from kitlib.members.combining.combined import SCORE_COLUMNS, Arrays, Combined, choices_by_fold, stored_parts
from kitlib.members.entrants import Members, by_name, read_entrants
from kitlib.members.opening import Opener, Saved
from kitlib.members.pool import caveats_of, check_same_target, line_up, shared_metric
from kitlib.scoring.ensemble import combine
from kitlib.scoring.matching import id_index
from kitlib.scoring.predictions import Output, scale_of
from kitlib.tasks.formulas import are_probabilities
from kitlib.tasks.metrics import Metric, as_metric, score_each, sign_of

_SCALES = {"rank": "ranks within each fold", "mean": "the predictions as they are", "logit": "logits"}

Weights = str | Mapping[str, float]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Blend(Combined):
    """Made by `blend`. `weights` are chosen on all rows, and give `.test` and `.predict`.

    `fold_weights` has a column per fold: the weights chosen without that fold, which give `.oof`
    and `.score`. `scores` sets that beside the in-sample score, the plain mean and the best member.

    >>> kit.blend([run]).weights.to_dict()
    {'tiny': 1.0}
    """

    kind = "blend"

    weights: pd.Series
    fold_weights: pd.DataFrame
    _member_scores: list[float]

    @property
    def in_sample_score(self) -> float:
        """The score of `weights` on the rows that chose them, which flatters the blend."""
        return float(self.scores["score"].iloc[-3])  # The plain mean and the best member come last.

    def _combine(self, table: Table, predictions: list[np.ndarray]) -> np.ndarray:
        return combine(predictions, self.method, self.weights[list(self._models)])

    def _weight_of(self, name: str) -> float:
        return float(self.weights[name])

    def _without(self, model: Member) -> Member | None:
        models = self._parts_without(model)
        return replace(self, _models=models) if models else None

    def _behind(self, sources: list[np.ndarray]) -> np.ndarray | None:
        weights = self.weights[list(self._models)]
        return combine(sources, "mean", weights) if are_probabilities(sources) else None

    @property
    def _teaches_what_it_fitted(self) -> bool:
        return bool(self.fold_weights.ne(self.weights, axis=0).any(axis=None))

    def _combine_without(self, fold: int, table: Table, predictions: list[np.ndarray]) -> np.ndarray:
        weights = self.fold_weights.get(fold, self.weights)[list(self._models)]
        # The fold's own weights may all lie on members that the blend has dropped.
        weights = weights if weights.any() else None
        return combine(predictions, "logit" if self.method == "logit" else "mean", weights)

    def _output(self, *inputs: pd.DataFrame) -> Output:
        # Formats 1 and 2 let a member's ranks into a mean, which is then no probability either.
        nested = [part._output().scale for part in self._parts if isinstance(part, Combined)]
        ranked = "rank" in self._takes and "rank" in (map(scale_of, inputs) if inputs else nested)
        return Output.of(self.table, self._metric, "rank" if ranked else self.method)

    def _fitted(self) -> Arrays:
        return {"weights": self.weights.to_numpy(), "fold_weights": self.fold_weights.to_numpy("float64")}

    def _settings(self) -> dict[str, Any]:
        return {"names": list(self.weights.index), "member_scores": self._member_scores}

    def _details(self) -> list[pd.DataFrame]:
        members = pd.DataFrame({"member": self.weights.index, "weight": self.weights.to_numpy()})
        if not self.has_score:
            return [members]
        members.insert(1, "score", self._member_scores)
        lower_is_better = not self._metric.higher_is_better
        return [members.sort_values(["weight", "score"], ascending=[False, lower_is_better])]


def blend(
    members: Members,
    table: Table | None = None,
    *,
    metric: str | Metric | None = None,
    method: str | None = None,
    rounds: int = 20,
    allow_other_folds: bool = False,
    allow_missing_ids: bool = False,
    weights: Weights | None = None,
) -> Blend:
    """Find weights for `members` by greedy search, and score each fold with weights from the others.

    Args:
        members: A list, or a dict by name, of members and `(oof_csv, submission_csv)` pairs.
        table: Labels and groups, for files that lack them. A run brings its own.
        metric: By default the runs' own, or else the task's: AUC, RMSE or quadratic kappa.
        method: Combine as "rank", "mean" or "logit". By default, ranks for the AUC, pAUC or average
            precision of binary and multi-label targets, and otherwise the mean.
        rounds: Each adds one more share of the member that helps most.
        allow_other_folds: Accept members whose folds differ, which can flatter the score.
        allow_missing_ids: Use only the ids that all members have.
        weights: "equal", or a dict of each member's weight by its name, in place of the search. With
            these, a member may be a fit on all rows. The blend then has no score.

    Returns:
        The Blend. Its `.score` is held out, and `write_submission` takes it.

    >>> rows = pd.DataFrame({"id": range(40), "target": [0, 1] * 20, "fold": [0] * 20 + [1] * 20})
    >>> result = blend({"right": rows.assign(pred=rows.target), "wrong": rows.assign(pred=1 - rows.target)})
    >>> result.score, result.weights.idxmax()
    (1.0, 'right')
    """
    rounds = whole_number("rounds", rounds, 1, 10_000)
    named = by_name(members)
    final_fits = [name for name, m in named.items() if isinstance(m, Member) and not holds_rows_out(m)]
    if final_fits and weights is not None:
        return _without_score(named, table, metric, method, weights, final_fits)
    pool = line_up(named, table, metric, allow_missing_ids=allow_missing_ids)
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
        notes.append("A blend's interval leaves out the variance of choosing weights.")
        caveats = []
    else:
        shares = _given(weights, found.names)
        fold_weights = dict.fromkeys(np.unique(found.folds), shares)
        predictions = {"blend, given weights": found.average(shares)}
        caveats = [
            "The weights were given. If they were chosen by looking at these scores, the score flatters."
        ]

    used = [name for name, share in zip(found.names, shares, strict=True) if share]
    return found.result(
        Blend,
        predictions=predictions,
        baselines=found.baselines(),
        used=used,
        test=found.tests.rows(used),
        notes=[" ".join(notes)],
        caveats=caveats,
        weights=pd.Series(shares, found.names, name="weight"),
        fold_weights=pd.DataFrame(fold_weights, found.names),
        _member_scores=found.member_scores,
        _source=_held_out_probabilities(found, fold_weights),
    )


def open_blend(saved: Saved, opener: Opener) -> Blend:
    table, arrays = stored_parts(saved, opener)
    opened = Blend._restored(
        saved,
        opener,
        table,
        arrays,
        weights=pd.Series(arrays["weights"], saved["names"], name="weight"),
        fold_weights=choices_by_fold(arrays["fold_weights"], saved["names"], table),
        _member_scores=saved["member_scores"],
    )
    return opened if "takes" in saved else _tested_again(opened, opener)


def _tested_again(opened: Blend, opener: Opener) -> Blend:
    """Formats 1 and 2 hold no checksums, so only their test predictions can show that a run has changed."""
    test = opened.test
    if test is None:
        return opened
    frames = {name: None if model is None else model.test for name, model in opened._models.items()}
    ids = set(id_index(test.iloc[:, 0], "the blend"))
    if any(frame is None or set(id_index(frame.iloc[:, 0], "a member")) != ids for frame in frames.values()):
        return opened
    again = opened._apply(Table(test, test.columns[0]), frames)
    if not np.allclose(again.iloc[:, 1:], test.iloc[:, 1:], atol=1e-6):
        raise KitError(
            f"The members of '{opener.folder}' no longer give its test predictions, so one of {some(frames)} "
            "has changed. Pass the runs as they were with runs=, or make the blend again."
        )
    return replace(opened, _test=again)


def _without_score(
    members: Members,
    table: Table | None,
    metric: str | Metric | None,
    method: str | None,
    weights: Weights,
    final_fits: list[str],
) -> Blend:
    """The average of members of which some held nothing out."""
    entrants = read_entrants(members, table, None if metric is None else as_metric(metric))
    first = next(entrant for entrant in entrants if entrant.name == final_fits[0])
    check_same_target(entrants, first.table, f"'{first.name}'")
    task = task_of(first.table)
    chosen_metric = shared_metric(entrants, metric, task)
    method = choose_method(task, chosen_metric, method)
    names = [entrant.name for entrant in entrants]
    shares = pd.Series(_given(weights, names), names, name="weight")
    used = {entrant.name: entrant.model for entrant in entrants if shares[entrant.name]}
    tests = Tests(entrants, first.table, scales_taken(method))
    reason = (
        f"This blend has no score, since {some(map(repr, final_fits))} held no rows out. Judge its recipe by "
        "a cross-validation."
    )
    average = Blend(
        method=method,
        weights=shares,
        fold_weights=pd.DataFrame(index=names),
        _table=first.table,
        _metric=chosen_metric,
        _models=used,
        _takes=scales_taken(method),
        _held_out=None,
        _scores=pd.DataFrame(columns=SCORE_COLUMNS),
        _member_scores=[],
        _notes=(reason,),
        _caveats=tuple(caveats_of(entrants)),
    )
    return tests.given_to(average, tests.rows(used))


def _held_out_probabilities(found: Candidates, fold_weights: dict[int, np.ndarray]) -> np.ndarray | None:
    """What stands behind a blend of ranks: its members' probabilities, with the same weights."""
    given = [member.source for member in found.pool.members]
    known = all(source is not None and are_probabilities(source.to_numpy()) for source in given)
    if found.method != "rank" or not known:
        return None
    sources = found.pool.on().predictions
    return found.held_out(fold_weights, lambda weights: np.average(sources, axis=0, weights=weights))


def _given(weights: object, names: list[str]) -> np.ndarray:
    if isinstance(weights, str) and weights == "equal":
        weights = dict.fromkeys(names, 1)
    given = weights.items() if isinstance(weights, Mapping | pd.Series) else ()
    named = {str(name): weight for name, weight in given}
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
    pool = found.pool
    values = found.values.compress(rows, axis=1)
    y = pool.y[rows]
    shares = np.zeros(len(values))
    total = np.zeros(y.shape)
    best = -np.inf
    weights = shares
    for size in range(1, rounds + 1):
        keep_time("the blend")
        trials = found.restored((total + values) / size)
        scores = sign_of(pool.metric) * score_each(y, trials, pool.metric, task_of(pool.table))
        # Where the metric cannot tell, lean to the plain mean: the least used member, the later round.
        choice = np.lexsort((shares, -scores))[0]
        shares[choice] += 1
        total += values[choice]
        if scores[choice] >= best:
            best = scores[choice]
            weights = shares / size
    return weights
