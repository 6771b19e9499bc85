"""Several members' predictions lined up by id, with the checks that make scoring them together fair."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, reduce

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
    label_matrix,
    take,
    target_columns,
    task_of,
)
from kitlib.scoring.intervals import resampled_scores
from kitlib.scoring.matching import finite_values, id_index, positions
from kitlib.scoring.members import Member, Members, read_members
from kitlib.tasks.kinds import Task
from kitlib.tasks.metrics import (
    Metric,
    as_metric,
    can_score,
    left_out,
    left_out_note,
    metric_for,
    score_matrix,
)


@dataclass(frozen=True, eq=False)
class Pool:
    """Members on the rows of `table`, whose folds are those that most members share.

    With cases, `table` and the members have a row for each case, and `images` one for each image.
    """

    table: Table
    images: Table
    members: list[Member]
    metric: Metric
    notes: tuple[str, ...]
    other_folds: dict[str, str]  # Why a member's folds are not the table's, by name.

    @property
    def part(self) -> str:
        """The folds that are scored, such as "fold 0", if some run has not finished all of its own."""
        return folds_text(np.unique(fold_numbers(self.table))) if any(m.part for m in self.members) else ""

    @property
    def caveats(self) -> tuple[str, ...]:
        part = (
            [f"Only {self.part} could be scored, as no others are finished in every run."]
            if self.part
            else []
        )
        lacking = left_out(self.y, self.predictions[0], self.metric, task_of(self.table))
        return (*part, *self.notes, *([left_out_note(lacking, self.metric)] if lacking else []))

    def with_metric(self, metric: Metric) -> "Pool":
        return replace(self, metric=metric)

    @cached_property
    def y(self) -> np.ndarray:
        return label_matrix(self.table)

    @cached_property
    def groups(self) -> np.ndarray:
        return pd.factorize(group_keys(self.table), sort=True)[0]

    @cached_property
    def predictions(self) -> list[np.ndarray]:
        return [member.pred[task_of(self.table).columns].to_numpy() for member in self.members]

    def score(self, pred: np.ndarray) -> float:
        return score_matrix(self.y, pred, self.metric, task_of(self.table))

    def resampled(self, preds: list[np.ndarray]) -> np.ndarray:
        return resampled_scores(self.y, preds, self.groups, self.metric, task_of(self.table))


def folds_text(folds: Iterable[object]) -> str:
    names = list(folds)
    return f"fold{'s' * (len(names) > 1)} {some(names, 10)}"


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
    read = read_members(
        members, table, None if metric is None else as_metric(metric), allow_parts=allow_parts
    )
    read, caveats = _same_rows(read, allow_missing_ids)
    given = None
    if table is not None:
        held = id_index(table.ids, "the table")
        given = take(table, positions(read[0].ids, held, "the table", "Pass the whole training table."))
    joined = _joined_table(read, given)
    read = [member.named_as(task_of(joined).columns) for member in read]
    _check_labels(read, joined, given)
    chosen = _metric(read, metric, task_of(joined))
    folds, other_folds = _common_folds(read, given)
    if folds is not None:
        joined = replace(joined, frame=joined.frame.assign(**{FOLD: folds}))
        cases, first = case_numbers(joined)
        if (apart := folds != folds[first[cases]]).any():
            raise KitError(
                f"Cases of '{joined.case}' are in more than one fold, so they cannot be scored as one: "
                f"{some(joined.frame[joined.case][apart].unique())}. Train on folds from make_folds."
            )
        if split := int((pd.Series(folds).groupby(group_keys(joined)).nunique() > 1).sum()):
            caveats.append(
                f"{split:,} groups of '{joined.group}' are in more than one fold, so every score here is "
                "likely too high."
            )
    caveats += [f"{one.name}: {caveat}" for one in read if one.model for caveat in one.model.caveats]
    scored = joined
    if by_case and joined.case is not None:
        scored, read = case_table(joined), [member.by_case(joined) for member in read]
    return Pool(scored, joined, read, chosen, tuple(caveats), other_folds)


def with_one_split(pool: Pool, *, allow_other_folds: bool) -> Pool:
    """The pool, if something can be fitted on some of its folds and scored on another."""
    if FOLD not in pool.table.frame:
        raise KitError(
            "No member has a 'fold' column, and a held-out score needs folds. Add the column to the files, "
            "or pass table=make_folds(...) with allow_other_folds=True."
        )
    if len(np.unique(fold_numbers(pool.table))) < 2:
        raise KitError(
            "The members were scored on one fold, and a held-out score needs two. Train more folds."
        )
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


def line_up_tests(pool: Pool) -> dict[str, pd.DataFrame]:
    """The test predictions of the members that have any, indexed by id and all in one order."""
    tests, columns = {}, task_of(pool.table).columns
    holders = [(one, one.test) for one in _models_first(pool.members) if one.test is not None]
    held = [id_index(test.iloc[:, 0], f"the test predictions of '{one.name}'") for one, test in holders]
    if not holders:
        return {}
    everything = reduce(lambda a, b: a.union(b, sort=False), held)
    wanted = everything if holders[0][0].model else everything.sort_values()
    shown = None
    for (member, test), ids in zip(holders, held, strict=True):
        name = f"the test predictions of '{member.name}'"
        rows = positions(wanted, ids, name, "All members must predict the same test set.")
        shown = test.iloc[rows, 0].astype(str).to_numpy() if shown is None else shown
        tests[member.name] = pd.DataFrame(finite_values(test, columns, ids, name)[rows], shown, columns)
    return tests


def _models_first(members: list[Member]) -> list[Member]:
    """A run's order of rows and names of columns are the user's own, so they go before a file's."""
    return sorted(members, key=lambda member: member.model is None)


def _metric(members: list[Member], metric: str | Metric | None, task: Task) -> Metric:
    if metric is not None:
        return metric_for(metric, task)
    own = {member.name: metric_for(member.model.metric, task) for member in members if member.model}
    if len(set(own.values())) > 1:
        listed = some(f"'{name}' uses {used}" for name, used in own.items())
        raise KitError(f"The members have different metrics: {listed}. Choose one with metric=.")
    return max(own.values(), key=can_score, default=metric_for(task.default_metric, task))


def _same_rows(members: list[Member], allow_missing_ids: bool) -> tuple[list[Member], list[str]]:
    indexes = [member.ids for member in _models_first(members)]
    everything = reduce(lambda a, b: a.union(b, sort=False), indexes)
    for member in (member for member in members if member.part):
        everything = everything[everything.isin(member.ids)]
    if everything.empty:
        raise KitError("The runs have no finished fold in common. Train the same fold of each.")
    ids = reduce(lambda a, b: a[a.isin(b)], indexes) if allow_missing_ids else everything
    if ids.empty:
        raise KitError("No id is in every member. Check that they all predict the same training set.")
    remedy = "Other members have them. To score only the ids that all share, pass allow_missing_ids=True."
    members = [one.subset(positions(ids, one.ids, f"'{one.name}'", remedy)) for one in members]
    lacking = len(everything) - len(ids)
    return members, [f"{lacking:,} ids that some members lack are left out."] if lacking else []


def _joined_table(members: list[Member], given: Table | None) -> Table:
    """The first table with labels, with the columns of the others and the user's choice of groups."""
    own = [member.table for member in _models_first(members)]
    tables = own if given is None else [given, *own]
    labelled = next((table for table in tables if table.target is not None), None)
    if labelled is None:
        raise KitError(
            "No member has a 'target' column. Pass the labels as table=read_table(..., target=...)."
        )
    grouped = next((table for table in tables if table.group is not None), labelled)
    case = next((table.case for table in tables if table.case is not None), None)
    columns = {name: values for table in reversed(tables) for name, values in table.frame.items()}
    for table, names in ((grouped, [grouped.group]), (labelled, [labelled.id, *target_columns(labelled)])):
        columns.update({name: table.frame[name] for name in names if name is not None})
    # Another table's id or label, under another name, must not become a stack's feature.
    roles = {
        name for table in tables for name in [table.id, *(target_columns(table) if table.target else [])]
    }
    drop = (roles | {FOLD}) - {labelled.id, *target_columns(labelled), grouped.group, case}
    frame = pd.DataFrame({name: values for name, values in columns.items() if name not in drop})
    return replace(labelled, frame=frame, group=grouped.group, case=case)


def _check_labels(members: list[Member], table: Table, given: Table | None) -> None:
    columns, y = task_of(table).columns, label_matrix(table)
    if not task_of(table).scaled and not np.isin(y, (0, 1)).all():
        raise KitError("The table holds soft labels, which cannot be scored. Pass labels of 0 and 1.")
    first = next((one.name for one in _models_first(members) if one.table.target), None)
    origin = "the table" if given is not None and given.target else f"'{first}'"
    for member in members:
        if set(member.pred.columns) != set(columns):
            raise KitError(
                f"'{member.name}' has {some(member.pred.columns)}, but the labels of {origin} need "
                f"{some(columns)}. All members must predict the same target."
            )
        if member.table.target is not None:
            own = pd.DataFrame(label_matrix(member.table), columns=member.pred.columns)[columns].to_numpy()
            if len(differing := table.ids[~np.isclose(own, y, atol=0).all(axis=1)]):
                raise KitError(
                    f"'{member.name}' and {origin} have conflicting labels for {len(differing):,} ids: "
                    f"{some(differing)}. Correct the one that is wrong, or leave the member out."
                )


def _common_folds(members: list[Member], given: Table | None) -> tuple[np.ndarray | None, dict[str, str]]:
    """The split that most members use, whatever they number its folds, and how the others differ."""
    known = [member.folds for member in _models_first(members) if member.folds is not None]
    if not known and given is not None and FOLD in given.frame:
        known = [fold_numbers(given)]
    if not known:
        return None, {}
    splits = [pd.factorize(folds)[0].tobytes() for folds in known]
    split = Counter(splits).most_common(1)[0][0]
    common = known[splits.index(split)]
    reasons = {}
    for member in members:
        if member.folds is None:
            reasons[member.name] = "has no 'fold' column"
        elif (count := len(np.unique(member.folds))) != (usual := len(np.unique(common))):
            reasons[member.name] = f"has {count} folds where the others have {usual}"
        elif pd.factorize(member.folds)[0].tobytes() != split:
            reasons[member.name] = f"divides the rows among its {count} folds in another way"
    return common, reasons
