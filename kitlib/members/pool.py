"""Several members' predictions lined up by id, with the checks that make scoring them together fair."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import TypeVar

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some
from kitlib.data.tables.table import (
    FOLD,
    Table,
    case_numbers,
    case_table,
    fold_numbers,
    group_keys,
    held_out_parts,
    label_matrix,
    take,
    target_columns,
    task_of,
)
from kitlib.inputs.ancestry import conflicting_ids, handed_down
from kitlib.members.entrants import Entrant, HeldOut, Members, read_held_out
from kitlib.scoring.matching import id_index, positions, spelled_as, values_for
from kitlib.scoring.predictions import Scale, on_scale
from kitlib.tasks import metrics
from kitlib.tasks.kinds import Task
from kitlib.tasks.metrics import Metric, as_metric, can_score, metric_for, reads

AnyEntrant = TypeVar("AnyEntrant", bound=Entrant)


@dataclass(frozen=True, eq=False)
class Pool:
    """Members on the rows of `table`, whose folds are those that most members share.

    With cases, `table` and the members have a row for each case, and `images` one for each image.
    """

    table: Table
    images: Table
    members: list[HeldOut]
    metric: Metric
    notes: tuple[str, ...]
    other_folds: dict[str, str]  # Why a member's folds are not the table's, by name.

    @property
    def part(self) -> str:
        """The folds that are scored, such as "fold 0", if some run has not finished all of its own."""
        return folds_text(np.unique(fold_numbers(self.table))) if any(m.part for m in self.members) else ""

    @property
    def caveats(self) -> tuple[str, ...]:
        part = self.part and f"Only {self.part} could be scored, as no others are finished in every run."
        task = task_of(self.table)
        lacking = metrics.left_out(self.y, self.predictions[0], self.metric, task)
        left_out = metrics.left_out_note(lacking, self.metric) if lacking else ""
        soft = metrics.soft_labels_note(self.y, self.metric, task)
        return tuple(filter(None, [part, *self.notes, left_out, soft]))

    def on(self, *scales: Scale) -> "Pool":
        """With each member that is on none of `scales` as the probabilities or amounts behind it."""
        return self._with([member.on(*scales) for member in self.members])

    def as_scored(self) -> "Pool":
        """With each member on a scale that the metric can score. A user's own knows its member's."""
        needs = reads(self.metric)
        if needs is None:
            own = [member for member in self.members if member.model and member.model.metric == self.metric]
            return self._with([member if member in own else member.on() for member in self.members])
        if needs == "values" or metrics.scores_labels(self.metric):
            return self.on("label")
        return self.on("rank") if needs == "order" else self.on()

    def _with(self, members: list[HeldOut]) -> "Pool":
        notes = [
            f"'{old.name}' counts here by the predictions behind its {old.scale}s."
            for old, new in zip(self.members, members, strict=True)
            if old is not new
        ]
        return replace(self, members=members, notes=(*self.notes, *notes))

    @cached_property
    def y(self) -> np.ndarray:
        return label_matrix(self.table)

    @cached_property
    def predictions(self) -> list[np.ndarray]:
        return [member.pred[task_of(self.table).columns].to_numpy() for member in self.members]

    def score(self, pred: np.ndarray) -> float:
        return metrics.score_matrix(self.y, pred, self.metric, task_of(self.table))


def folds_text(folds: Iterable[object]) -> str:
    names = list(folds)
    return f"{'folds' if len(names) > 1 else 'fold'} {some(names, 10)}"


def line_up(
    members: Members,
    table: Table | None,
    metric: str | Metric | None = None,
    *,
    allow_missing_ids: bool = False,
    allow_parts: bool = False,
    by_case: bool = True,
) -> Pool:
    """With `allow_parts`, runs may have finished only some folds, and the rows of those are scored."""
    given_metric = None if metric is None else as_metric(metric)
    read = read_held_out(members, table, given_metric, allow_parts=allow_parts)
    read, caveats = _same_rows(_same_images(read, table), allow_missing_ids)
    given = None
    if table is not None:
        held = id_index(table.ids, "the table")
        given = take(table, positions(read[0].ids, held, "the table", "Pass the whole training table."))
    joined = _joined_table(read, given)
    columns = task_of(joined).columns
    read = [member.changed(lambda pred: pred.set_axis(spelled_as(pred, columns), axis=1)) for member in read]
    labelled = next((member.name for member in _models_first(read) if member.table.target), None)
    check_same_target(read, joined, "the table" if given is not None and given.target else f"'{labelled}'")
    chosen = shared_metric(read, metric, task_of(joined))
    folds, other_folds = _common_folds(read, given)
    if folds is not None:
        joined = replace(joined, frame=joined.frame.assign(**{FOLD: folds}))
        _check_cases_are_whole(joined, folds)
        split_groups = (pd.Series(folds).groupby(group_keys(joined)).nunique() > 1).sum()
        if split_groups:
            caveats.append(
                f"{split_groups:,} groups of '{joined.group}' are in more than one fold, so every score here "
                "is likely too high."
            )
    caveats += caveats_of(read)
    scored = joined
    if by_case and joined.case is not None:
        scored = case_table(joined)
        read = [member.by_case(joined) for member in read]
    return Pool(scored, joined, read, chosen, tuple(caveats), other_folds)


def caveats_of(entrants: Sequence[Entrant]) -> list[str]:
    members = {entrant.name: entrant.model for entrant in entrants if entrant.model}
    return [caveat for name, member in members.items() for caveat in handed_down(name, member.caveats)]


def check_same_target(entrants: Sequence[Entrant], table: Table, origin: str) -> None:
    """`origin` says where the labels of `table` come from."""
    columns = task_of(table).columns
    for entrant in entrants:
        own = list(entrant.pred) if isinstance(entrant, HeldOut) else task_of(entrant.table).columns
        if set(spelled_as(own, columns)) != set(columns):
            raise KitError(
                f"'{entrant.name}' has {some(own)}, but the labels of {origin} need {some(columns)}. "
                "All members must predict the same target."
            )
        if entrant.table.target is not None and len(differing := conflicting_ids(table, entrant.table)):
            raise KitError(
                f"'{entrant.name}' and {origin} have conflicting labels for {len(differing):,} ids: "
                f"{some(differing)}. Correct the one that is wrong, or leave the member out."
            )


def shared_metric(entrants: Sequence[Entrant], metric: str | Metric | None, task: Task) -> Metric:
    if metric is not None:
        return metric_for(metric, task)
    own = {entrant.name: metric_for(entrant.model.metric, task) for entrant in entrants if entrant.model}
    if len(set(own.values())) > 1:
        listed = some(f"'{name}' uses {used}" for name, used in own.items())
        raise KitError(f"The members have different metrics: {listed}. Choose one with metric=.")
    return max(own.values(), key=can_score, default=metric_for(task.default_metric, task))


def with_one_split(pool: Pool, *, allow_other_folds: bool) -> Pool:
    """The pool, if something can be fitted on some of its folds and scored on another."""
    if FOLD not in pool.table.frame:
        raise KitError(
            "No member has a 'fold' column, and a held-out score needs folds. Add the column to the files, "
            "or pass table=make_folds(...) with allow_other_folds=True."
        )
    if len(np.unique(held_out_parts(pool.table))) < 2:
        raise KitError("The members were scored on one group, and a held-out score needs two. Train more.")
    if not pool.other_folds:
        return pool
    reasons = "; ".join(f"'{name}' {reason}" for name, reason in pool.other_folds.items())
    if not allow_other_folds:
        raise KitError(
            f"The members do not share their folds: {reasons}. Held-out rows would leak into the choice "
            "of weights through its models. Leave it out, or accept that with allow_other_folds=True."
        )
    caveat = f"The held-out score may be too high, as the members do not share their folds: {reasons}."
    return replace(pool, notes=(*pool.notes, caveat))


def line_up_tests(entrants: Sequence[Entrant], task: Task, *scales: Scale) -> dict[str, pd.DataFrame]:
    """The test predictions of the entrants that have any, indexed by id and all in one order."""
    holders = [entrant for entrant in _models_first(entrants) if entrant.test is not None]
    tests = {entrant.name: entrant.test for entrant in holders if entrant.test is not None}
    if not tests:
        return {}
    ids = {
        name: id_index(test.iloc[:, 0], f"the test predictions of '{name}'") for name, test in tests.items()
    }
    wanted = _union(ids.values()) if holders[0].model else _union(ids.values()).sort_values()
    for name in tests:
        remedy = f"{_holder_of(wanted, name, ids)} All members must predict every row of the same test set."
        positions(wanted, ids[name], f"the test predictions of '{name}'", remedy)
    first = holders[0].name
    shown = tests[first].iloc[ids[first].get_indexer(wanted), 0].astype(str).to_numpy()
    lined_up = {}
    for name, test in tests.items():
        whose = f"the test predictions of '{name}'"
        values = values_for(wanted, on_scale(test, whose, *scales), task.columns, whose)
        lined_up[name] = pd.DataFrame(values, shown, task.columns)
    return lined_up


def _union(indexes: Iterable[pd.Index]) -> pd.Index:
    return reduce(lambda a, b: a.union(b, sort=False), indexes)


def _holder_of(wanted: pd.Index, name: str, ids: dict[str, pd.Index]) -> str:
    """A sentence that names another member, which has wanted ids that this one lacks."""
    lacking = wanted[~wanted.isin(ids[name])]
    return next((f"'{other}' has them." for other, held in ids.items() if lacking.isin(held).any()), "")


def _models_first(entrants: Sequence[AnyEntrant]) -> list[AnyEntrant]:
    """A run's order of rows and names of columns are the user's own, so they go before a file's."""
    return sorted(entrants, key=lambda entrant: entrant.model is None)


def _same_images(members: list[HeldOut], table: Table | None) -> list[HeldOut]:
    """Where members saw different images of a case, each has its prediction of the case for them all."""
    tables = [table, *(member.table for member in members)]
    with_cases = [table for table in tables if table is not None and table.case]
    everything = _union(member.ids for member in _models_first(members))
    if not with_cases or all(len(member.ids) == len(everything) for member in members):
        return members
    id = with_cases[0].id
    case = with_cases[0].case
    frames = [
        table.frame.set_axis(id_index(table.ids, "a table")) for table in with_cases if table.case == case
    ]
    known = pd.concat(frames)
    known = known[~known.index.duplicated()].reindex(everything)
    if known[case].isna().any():
        return members

    def spread(member: HeldOut) -> HeldOut:
        own = known.loc[member.ids]
        images = known[known[case].isin(own[case])]
        rows = pd.Index(own[case].unique()).get_indexer(images[case])
        member = member.by_case(Table(own, id, case=case)).subset(rows)
        labels = target_columns(member.table) if member.table.target else []
        # The labels stay the member's own, so that they are still checked against the others'.
        cells = images.reset_index(drop=True).filter(member.table.frame.columns.difference([*labels, FOLD]))
        frame = member.table.frame.assign(**cells)
        frame[member.table.id] = images[id].fillna(images.index.to_series()).to_numpy()
        return replace(member, table=replace(member.table, frame=frame), ids=images.index)

    return list(map(spread, members))


def _same_rows(members: list[HeldOut], allow_missing_ids: bool) -> tuple[list[HeldOut], list[str]]:
    held = {member.name: member.ids for member in _models_first(members)}
    folds = {fold for member in members if member.folds is not None for fold in np.unique(member.folds)}

    def is_part(member: HeldOut) -> bool:
        # A combination does not know that its runs had only some of the folds.
        if member.model is not None and member.model._is_combination and member.folds is not None:
            return set(np.unique(member.folds)) < folds
        return member.part

    members = [replace(member, part=is_part(member)) for member in members]
    everything = _union(held.values())
    for member in members:
        if member.part:
            everything = everything[everything.isin(member.ids)]
    names = some(map(repr, held))
    if everything.empty:
        raise KitError(f"The runs {names} have no finished fold in common. Train the same fold of each.")
    ids = reduce(lambda a, b: a[a.isin(b)], held.values()) if allow_missing_ids else everything
    if ids.empty:
        raise KitError(f"No id is in every member of {names}. Check that they predict the same training set.")
    lined_up = []
    for member in members:
        remedy = "To score only the ids that all share, pass allow_missing_ids=True."
        rows = positions(
            ids, member.ids, f"'{member.name}'", f"{_holder_of(ids, member.name, held)} {remedy}"
        )
        lined_up.append(member.subset(rows))
    lacking = len(everything) - len(ids)
    return lined_up, [f"{lacking:,} ids that some members lack are left out."] if lacking else []


def _joined_table(members: list[HeldOut], given: Table | None) -> Table:
    """The first table with labels, with the columns of the others and the user's groups and weights."""
    own = [member.table for member in _models_first(members)]
    tables = own if given is None else [given, *own]
    labelled = next((table for table in tables if table.target is not None), None)
    if labelled is None:
        raise KitError("No member has a 'target' column. Pass the labels as table=read_table(...).")
    grouped = next((table for table in tables if table.group is not None), labelled)
    case = next((table.case for table in tables if table.case is not None), None)
    weighed = next((table for table in tables if table.weight is not None), labelled)
    columns = {name: values for table in reversed(tables) for name, values in table.frame.items()}
    kept = dict.fromkeys([labelled.id, *target_columns(labelled)], labelled)
    for name, table in ({grouped.group: grouped, weighed.weight: weighed} | kept).items():
        if name is not None:
            columns[name] = table.frame[name]
    # Another table's id or label, under another name, must not become a stack's feature.
    roles = {
        name for table in tables for name in [table.id, *(target_columns(table) if table.target else [])]
    }
    dropped = (roles | {FOLD}) - {*kept, grouped.group, weighed.weight, case}
    frame = pd.DataFrame({name: values for name, values in columns.items() if name not in dropped})
    return replace(labelled, frame=frame, group=grouped.group, case=case, weight=weighed.weight)


def _check_cases_are_whole(table: Table, folds: np.ndarray) -> None:
    cases, first_rows = case_numbers(table)
    apart = folds != folds[first_rows[cases]]
    if apart.any():
        raise KitError(
            f"Cases of '{table.case}' are in more than one fold, so they cannot be scored as one: "
            f"{some(table.frame[table.case][apart].unique())}. Train on folds from make_folds."
        )


def _common_folds(members: list[HeldOut], given: Table | None) -> tuple[np.ndarray | None, dict[str, str]]:
    """The split that most members use, whatever they number its folds, and how the others differ."""
    known = {f"'{m.name}'": m.folds for m in _models_first(members) if m.folds is not None}
    if not known and given is not None and FOLD in given.frame:
        known = {"the table": fold_numbers(given)}
    if not known:
        return None, {}
    splits = {name: pd.factorize(folds)[0].tobytes() for name, folds in known.items()}
    usual_split = Counter(splits.values()).most_common(1)[0][0]
    holder = next(name for name, split in splits.items() if split == usual_split)
    usual_count = len(np.unique(known[holder]))
    reasons = {}
    for member in members:
        if member.folds is None:
            reasons[member.name] = f"has no 'fold' column, unlike {holder}"
            continue
        count = len(np.unique(member.folds))
        if count != usual_count:
            reasons[member.name] = f"has {count} folds where {holder} has {usual_count}"
        elif splits[f"'{member.name}'"] != usual_split:
            reasons[member.name] = f"divides the rows among its {count} folds in another way than {holder}"
    return known[holder], reasons
