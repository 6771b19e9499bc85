"""Reading the predictions that are to be compared or combined, from members or from somebody's files."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from kitlib._errors import KitError, KitWarning
from kitlib._files import PathLike
from kitlib.data.tables.table import FOLD, Table, case_numbers, check_table, take, task_of
from kitlib.members.base import Member, holds_rows_out
from kitlib.scoring.ensemble import pool_rows
from kitlib.scoring.matching import finite_values, id_index, positions
from kitlib.scoring.prediction_files import read_oof, read_test
from kitlib.scoring.predictions import DERIVED, Scale, no_source, scale_of, source_of
from kitlib.tasks.metrics import Metric

File: TypeAlias = PathLike | pd.DataFrame
MemberLike: TypeAlias = Member | File | tuple[File, File | None]
Members: TypeAlias = Sequence[MemberLike] | Mapping[str, MemberLike]


@dataclass(frozen=True, eq=False)
class Entrant:
    """A member or a pair of files, under the name that it has among the others."""

    name: str
    model: Member | None  # None for files.
    table: Table
    test: pd.DataFrame | None


@dataclass(frozen=True, eq=False)
class HeldOut(Entrant):
    """An entrant with its out-of-fold predictions.

    `table`, `ids`, `pred` and `folds` are row for row. A file may come without labels or folds.
    """

    ids: pd.Index
    pred: pd.DataFrame
    folds: np.ndarray | None
    part: bool = False  # Of a run that has finished only some of its folds.
    scale: Scale = "probability"
    source: pd.DataFrame | None = None  # The probabilities or amounts, which may be `pred` itself.

    def on(self, *scales: Scale) -> "HeldOut":
        """As it is if it is on one of `scales`, and otherwise as probabilities or amounts."""
        if self.scale in scales or self.scale not in DERIVED:
            return self
        if self.source is None:
            raise no_source(f"'{self.name}'", self.scale)
        return replace(self, pred=self.source, scale="probability")

    def changed(self, change: Callable[[pd.DataFrame], pd.DataFrame], **fields: Any) -> "HeldOut":
        source = None if self.source is None else change(self.source)
        return replace(self, pred=change(self.pred), source=source, **fields)

    def subset(self, rows: np.ndarray) -> "HeldOut":
        folds = None if self.folds is None else self.folds[rows]
        table = take(self.table, rows)
        return self.changed(lambda pred: pred.iloc[rows], table=table, ids=self.ids[rows], folds=folds)

    def by_case(self, images: Table) -> "HeldOut":
        """With a row for each case of `images`, which is row for row with this entrant."""
        how = self.model.case_pool if self.model else "mean"
        first_rows = case_numbers(images)[1]
        return self.changed(
            lambda pred: pd.DataFrame(pool_rows(images, pred.to_numpy(), how), columns=pred.columns),
            table=take(self.table, first_rows),
            ids=self.ids[first_rows],
            folds=None if self.folds is None else self.folds[first_rows],
        )


def by_name(members: Members) -> dict[str, MemberLike]:
    """Where two have the same name, the second gets a number."""
    if isinstance(members, str) or not isinstance(members, Sequence | Mapping) or not members:
        raise KitError("members must be a list, or a dict by name, of runs or (oof_csv, test_csv) pairs.")
    wishes = members.items() if isinstance(members, Mapping) else [(_name_of(m), m) for m in members]
    named: dict[str, MemberLike] = {}
    for wish, member in wishes:
        name = str(wish)
        copies = 1
        while name in named:
            copies += 1
            name = f"{wish} ({copies})"
        named[name] = member
    return named


def read_held_out(
    members: Members, table: Table | None, metric: Metric | None, *, allow_parts: bool
) -> list[HeldOut]:
    named = by_name(members)
    tables = _known_tables(named, table)
    return [
        _from_member(name, member, allow_parts)
        if isinstance(member, Member)
        else _from_files(name, member, tables, metric)
        for name, member in named.items()
    ]


def read_entrants(members: Members, table: Table | None, metric: Metric | None) -> list[Entrant]:
    """For a purpose that needs no held-out predictions."""
    named = by_name(members)
    tables = _known_tables(named, table)
    entrants = []
    for name, member in named.items():
        if isinstance(member, Member):
            _require_finished(name, member)
            entrants.append(Entrant(name, member, member.table, _stored_test(member)))
        else:
            entrants.append(_from_files(name, member, tables, metric))
    return entrants


def _known_tables(named: Mapping[str, MemberLike], table: Table | None) -> list[Table]:
    given = [] if table is None else [check_table(table)]
    return given + [member.table for member in named.values() if isinstance(member, Member)]


def _name_of(member: MemberLike) -> str:
    if isinstance(member, Member):
        return member.name
    oof = member[0] if isinstance(member, tuple | list) and member else member
    if not isinstance(oof, str | os.PathLike):
        return "predictions"
    path = Path(oof).absolute()
    return path.parent.name if path.stem == "oof" else path.stem


def _require_finished(name: str, member: Member) -> None:
    if not (member.complete or member.has_score):
        raise KitError(f"The run '{name}' is not complete. Run cross_validate again to finish it first.")


def _stored_test(member: Member) -> pd.DataFrame | None:
    with warnings.catch_warnings(action="ignore", category=KitWarning):  # The caveats name the folds.
        return member.test


def _from_member(name: str, member: Member, allow_parts: bool) -> HeldOut:
    if not allow_parts:
        _require_finished(name, member)
    if not holds_rows_out(member):
        raise KitError(
            f"'{name}' has no out-of-fold predictions to score, since it is or holds a fit on all rows. "
            'Cross-validate it, or average it with others by blend(members, weights="equal").'
        )
    oof = member.oof
    table = member.table
    if oof.empty:
        raise KitError(f"The run '{name}' is not complete, and has finished no fold. Resume it first.")
    ids = id_index(oof[table.id], f"'{name}'")
    rows = positions(ids, id_index(table.ids, "its table"), f"the table of '{name}'", "Train it again.")
    columns = task_of(table).columns
    plain = source_of(oof)
    return HeldOut(
        name=name,
        model=member,
        table=take(table, rows),
        test=_stored_test(member) if member.has_score else None,
        ids=ids,
        pred=pd.DataFrame(finite_values(oof, columns, ids, f"'{name}'"), columns=columns),
        folds=oof[FOLD].to_numpy("int64"),
        part=not member.complete,
        scale=scale_of(oof),
        source=None if plain is None else pd.DataFrame(plain[columns].to_numpy("float64"), columns=columns),
    )


def _from_files(name: str, given: Any, tables: list[Table], metric: Metric | None) -> HeldOut:
    files = tuple(given) if isinstance(given, tuple | list) else (given, None)
    if len(files) != 2 or not isinstance(files[0], str | os.PathLike | pd.DataFrame):
        raise KitError(
            f"A {type(given).__name__} cannot be a member. "
            "Pass a run, a probe, a blend, a stack or an (oof_csv, submission_csv) pair."
        )
    oof_file, test_file = files
    labelled = next((table for table in tables if table.target is not None), None)
    own, oof = read_oof(oof_file, name, [table.id for table in tables], labelled, metric)
    ids = id_index(own.ids, f"'{name}'")
    columns = [column for column in oof if column != FOLD]
    folds = finite_values(oof, [FOLD], ids, f"'{name}'")[:, 0].astype("int64") if FOLD in oof else None
    pred = pd.DataFrame(finite_values(oof, columns, ids, f"'{name}'"), columns=columns)

    test = None
    if test_file is not None:
        test_ids = [own.id, *(table.case or table.id for table in tables)]
        test = read_test(test_file, name, test_ids, columns, (labelled or own).target)
    plain = source_of(oof_file)
    source = pred if plain is oof_file else None
    if source is None and plain is not None:
        source = read_oof(plain, name, [own.id], labelled, metric)[1][columns]
    entrant = HeldOut(name, None, own, test, ids, pred, folds, scale=scale_of(oof_file), source=source)
    return entrant.subset(ids.argsort())
