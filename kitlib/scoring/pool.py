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
    held_out_parts,
    label_matrix,
    take,
    target_columns,
    task_of,
)
from kitlib.scoring.matching import id_index, positions, spelled_as, values_for
from kitlib.scoring.members import Member, Members, read_members
from kitlib.scoring.predictions import Scale, on_scale
from kitlib.tasks import metrics
from kitlib.tasks.kinds import Task
from kitlib.tasks.metrics import Metric, as_metric, can_score, metric_for, reads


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
        if (needs := reads(self.metric)) is None:
            own = [one for one in self.members if one.model and one.model.metric == self.metric]
            return self._with([one if one in own else one.on() for one in self.members])
        if needs == "values" or metrics.scores_labels(self.metric):
            return self.on("label")
        return self.on("rank") if needs == "order" else self.on()

    def _with(self, members: list[Member]) -> "Pool":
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
    given_metric = None if metric is None else as_metric(metric)
    read = read_members(members, table, given_metric, allow_parts=allow_parts)
    read, caveats = _same_rows(_same_images(read, table), allow_missing_ids)
    given = None
    if table is not None:
        held = id_index(table.ids, "the table")
        given = take(table, positions(read[0].ids, held, "the table", "Pass the whole training table."))
    joined = _joined_table(read, given)
    columns = task_of(joined).columns
    read = [one.changed(lambda pred: pred.set_axis(spelled_as(pred, columns), axis=1)) for one in read]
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


def line_up_tests(pool: Pool, *scales: Scale) -> dict[str, pd.DataFrame]:
    """The test predictions of the members that have any, indexed by id and all in one order."""
    holders = [(one, one.test) for one in _models_first(pool.members) if one.test is not None]
    held = [id_index(test.iloc[:, 0], f"the test predictions of '{one.name}'") for one, test in holders]
    if not holders:
        return {}
    wanted = _union(held) if holders[0][0].model else _union(held).sort_values()
    shown = holders[0][1].iloc[held[0].get_indexer(wanted), 0].astype(str).to_numpy()
    tests, columns = {}, task_of(pool.table).columns
    for member, test in holders:
        name = f"the test predictions of '{member.name}'"
        values = values_for(wanted, on_scale(test, name, *scales), columns, name)
        tests[member.name] = pd.DataFrame(values, shown, columns)
    return tests


def _union(indexes: list[pd.Index]) -> pd.Index:
    return reduce(lambda a, b: a.union(b, sort=False), indexes)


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


def _same_images(members: list[Member], table: Table | None) -> list[Member]:
    """Where members saw different images of a case, each has its prediction of the case for them all."""
    tables = [one for one in (table, *(member.table for member in members)) if one is not None and one.case]
    everything = _union([member.ids for member in _models_first(members)])
    if not tables or all(len(member.ids) == len(everything) for member in members):
        return members
    case = tables[0].case
    known = pd.concat(one.frame.set_axis(id_index(one.ids, "a table")) for one in tables if one.case == case)
    known = known[~known.index.duplicated()].reindex(everything)
    if known[case].isna().any():
        return members

    def spread(member: Member) -> Member:
        own = known.loc[member.ids]
        images = known[known[case].isin(own[case])]
        rows = pd.Index(own[case].unique()).get_indexer(images[case])
        member = member.by_case(Table(own, tables[0].id, case=case)).subset(rows)
        labels = target_columns(member.table) if member.table.target else []
        # The labels stay the member's own, so that they are still checked against the others'.
        cells = images.reset_index(drop=True).filter(member.table.frame.columns.difference([*labels, FOLD]))
        frame = member.table.frame.assign(**cells)
        frame[member.table.id] = images[tables[0].id].fillna(images.index.to_series()).to_numpy()
        return replace(member, table=replace(member.table, frame=frame), ids=images.index)

    return list(map(spread, members))


def _same_rows(members: list[Member], allow_missing_ids: bool) -> tuple[list[Member], list[str]]:
    indexes = [member.ids for member in _models_first(members)]
    everything = _union(indexes)
    folds = {fold for member in members if member.folds is not None for fold in np.unique(member.folds)}
    # A second stage does not know that its runs had only some of the folds.
    members = [
        replace(one, part=True)
        if hasattr(one.model, "_models") and one.folds is not None and set(one.folds) < folds
        else one
        for one in members
    ]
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
        raise KitError("No member has a 'target' column. Pass the labels as table=read_table(...).")
    grouped = next((table for table in tables if table.group is not None), labelled)
    case = next((table.case for table in tables if table.case is not None), None)
    columns = {name: values for table in reversed(tables) for name, values in table.frame.items()}
    for table, names in ((grouped, [grouped.group]), (labelled, [labelled.id, *target_columns(labelled)])):
        columns.update({name: table.frame[name] for name in names if name is not None})
    # Another table's id or label, under another name, must not become a stack's feature.
    roles = {name for one in tables for name in [one.id, *(target_columns(one) if one.target else [])]}
    drop = (roles | {FOLD}) - {labelled.id, *target_columns(labelled), grouped.group, case}
    frame = pd.DataFrame({name: values for name, values in columns.items() if name not in drop})
    return replace(labelled, frame=frame, group=grouped.group, case=case)


def _check_labels(members: list[Member], table: Table, given: Table | None) -> None:
    columns, y = task_of(table).columns, label_matrix(table)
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
