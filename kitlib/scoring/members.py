"""Reading one model's predictions, whether from a run, a blend, a stack or somebody's files."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import pandas as pd

from kitlib._errors import KitError
from kitlib._files import PathLike
from kitlib.data.records.records import Records
from kitlib.data.tables.table import FOLD, Table, case_numbers, case_table, check_table, take, task_of
from kitlib.scoring.ensemble import pool_rows
from kitlib.scoring.matching import finite_values, id_index, positions, spelled_as
from kitlib.scoring.prediction_files import read_oof, read_test
from kitlib.tasks.metrics import Metric


class Model(Protocol):
    """What scoring needs of a Run, a Blend or a Stack."""

    @property
    def name(self) -> str: ...
    @property
    def metric(self) -> str | Metric: ...
    @property
    def caveats(self) -> tuple[str, ...]: ...
    @property
    def table(self) -> Table: ...
    @property
    def oof(self) -> pd.DataFrame: ...
    def predict(self, table: Table | Records, images: Any) -> pd.DataFrame: ...
    def estimate_hours(self, table: Table | Records, images: Any, rows: int) -> float: ...


File: TypeAlias = PathLike | pd.DataFrame
MemberLike: TypeAlias = Model | File | tuple[File, File | None]
Members: TypeAlias = Sequence[MemberLike] | Mapping[str, MemberLike]


@dataclass(frozen=True, eq=False)
class Member:
    """`table`, `ids`, `pred` and `folds` are row for row. A file may come without labels or folds."""

    name: str
    model: Model | None
    table: Table
    ids: pd.Index
    pred: pd.DataFrame
    folds: np.ndarray | None
    test: pd.DataFrame | None
    part: bool = False  # Of a run that has finished only some of its folds.

    def subset(self, rows: np.ndarray) -> "Member":
        folds = None if self.folds is None else self.folds[rows]
        table = take(self.table, rows)
        return replace(self, table=table, ids=self.ids[rows], pred=self.pred.iloc[rows], folds=folds)

    def named_as(self, columns: list[str]) -> "Member":
        """With its columns in this spelling, where they have another."""
        test = self.test
        test = test if test is None else test.set_axis(spelled_as(test.columns, columns), axis=1)
        return replace(self, pred=self.pred.set_axis(spelled_as(self.pred, columns), axis=1), test=test)

    def by_case(self, images: Table) -> "Member":
        """With a row for each case of `images`, which is row for row with this member."""
        pooled = pool_rows(images, self.pred.to_numpy(), getattr(self.model, "case_pool", "mean"))
        cases = self.subset(case_numbers(images)[1])
        return replace(cases, table=case_table(images), pred=pd.DataFrame(pooled, columns=self.pred.columns))


def read_members(
    members: Members, table: Table | None, metric: Metric | None, *, allow_parts: bool
) -> list[Member]:
    if table is not None:
        check_table(table)
    if isinstance(members, str) or not isinstance(members, Sequence | Mapping) or not members:
        raise KitError(
            "members must be a list, or a dict by name, of runs or (oof_csv, submission_csv) pairs."
        )
    given = members.items() if isinstance(members, Mapping) else [(_name_of(one), one) for one in members]
    sources: dict[str, Any] = {}
    for wish, source in given:
        name, copy = str(wish), 1
        while name in sources:
            copy += 1
            name = f"{wish} ({copy})"
        sources[name] = source
    models = {name: _from_model(name, one, allow_parts) for name, one in sources.items() if is_model(one)}
    tables = [one for one in (table, *(model.table for model in models.values())) if one is not None]
    return [models.get(name) or _from_files(name, one, tables, metric) for name, one in sources.items()]


def is_model(source: object) -> bool:
    # Not hasattr(source, "oof"): that would evaluate it, and an unfinished run raises.
    return not isinstance(source, pd.DataFrame) and "oof" in dir(source)


def digest(model: Model) -> str:
    """A fingerprint of the out-of-fold predictions, by which a model is known wherever it is moved."""
    oof = model.oof.sort_values(model.table.id)
    ids = "\n".join(oof[model.table.id].astype(str)).encode()
    return hashlib.sha256(ids + oof[task_of(model.table).columns].to_numpy("<f4").tobytes()).hexdigest()


def _name_of(source: Any) -> str:
    if is_model(source):
        return str(source.name)
    oof = source[0] if isinstance(source, tuple | list) and source else source
    if not isinstance(oof, str | os.PathLike):
        return "predictions"
    path = Path(oof).absolute()
    return path.parent.name if path.stem == "oof" else path.stem


def _from_model(name: str, model: Any, allow_parts: bool) -> Member:
    if not (model.complete or allow_parts):
        raise KitError(f"The run '{name}' is not complete. Run cross_validate again to finish it first.")
    try:
        oof, table = model.oof, model.table
    except KitError as error:
        raise KitError(f"'{name}' has no out-of-fold predictions to score. {error}") from error
    if oof.empty:
        raise KitError(
            f"The run '{name}' is not complete, and has finished no fold. Run cross_validate again."
        )
    ids = id_index(oof[table.id], f"'{name}'")
    rows = positions(ids, id_index(table.ids, "its table"), f"the table of '{name}'", "Train it again.")
    columns = task_of(table).columns
    pred = pd.DataFrame(finite_values(oof, columns, ids, f"'{name}'"), columns=columns)
    test = model.test if model.complete else None
    return Member(
        name, model, take(table, rows), ids, pred, oof[FOLD].to_numpy("int64"), test, not model.complete
    )


def _from_files(name: str, source: Any, tables: list[Table], metric: Metric | None) -> Member:
    files = tuple(source) if isinstance(source, tuple | list) else (source, None)
    if len(files) != 2 or not isinstance(files[0], str | os.PathLike | pd.DataFrame):
        raise KitError(
            f"A {type(source).__name__} cannot be a member. "
            "Pass a run, a blend, a stack or an (oof_csv, submission_csv) pair."
        )
    known = next((table for table in tables if table.target is not None), None)
    own, oof = read_oof(files[0], name, [table.id for table in tables], known, metric)
    ids, columns = id_index(own.ids, f"'{name}'"), [column for column in oof if column != FOLD]
    folds = finite_values(oof, [FOLD], ids, f"'{name}'")[:, 0].astype("int64") if FOLD in oof else None
    pred = pd.DataFrame(finite_values(oof, columns, ids, f"'{name}'"), columns=columns)
    test_ids = [own.id, *(table.case or table.id for table in tables)]
    test = None if files[1] is None else read_test(files[1], name, test_ids, columns)
    return Member(name, None, own, ids, pred, folds, test).subset(ids.argsort())
