"""Reading one model's predictions, whether from a run, a blend, a stack or somebody's files."""

import hashlib
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import pandas as pd

from kitlib._errors import KitError, KitWarning
from kitlib._files import PathLike
from kitlib.data.tables.table import FOLD, Table, case_numbers, check_table, take, task_of
from kitlib.scoring.ensemble import pool_rows
from kitlib.scoring.matching import finite_values, id_index, positions
from kitlib.scoring.prediction_files import read_oof, read_test
from kitlib.scoring.predictions import DERIVED, Scale, no_source, scale_of, source_of
from kitlib.tasks.metrics import Metric


class Model(Protocol):
    """A run, a blend, a stack or a tuned member."""

    @property
    def oof(self) -> pd.DataFrame: ...


File: TypeAlias = PathLike | pd.DataFrame
MemberLike: TypeAlias = Model | File | tuple[File, File | None]
Members: TypeAlias = Sequence[MemberLike] | Mapping[str, MemberLike]


@dataclass(frozen=True, eq=False)
class Member:
    """`table`, `ids`, `pred` and `folds` are row for row. A file may come without labels or folds."""

    name: str
    model: Any  # None for files.
    table: Table
    ids: pd.Index
    pred: pd.DataFrame
    folds: np.ndarray | None
    test: pd.DataFrame | None
    part: bool = False  # Of a run that has finished only some of its folds.
    scale: Scale = "probability"
    source: pd.DataFrame | None = None  # The probabilities or amounts, which may be `pred` itself.

    def on(self, *scales: Scale) -> "Member":
        """As it is if it is on one of `scales`, and otherwise as probabilities or amounts."""
        if self.scale in scales or self.scale not in DERIVED:
            return self
        if self.source is None:
            raise no_source(f"'{self.name}'", self.scale)
        return replace(self, pred=self.source, scale="probability")

    def changed(self, change: Callable[[pd.DataFrame], pd.DataFrame], **fields: Any) -> "Member":
        source = None if self.source is None else change(self.source)
        return replace(self, pred=change(self.pred), source=source, **fields)

    def subset(self, rows: np.ndarray) -> "Member":
        folds = None if self.folds is None else self.folds[rows]
        table = take(self.table, rows)
        return self.changed(lambda pred: pred.iloc[rows], table=table, ids=self.ids[rows], folds=folds)

    def by_case(self, images: Table) -> "Member":
        """With a row for each case of `images`, which is row for row with this member."""
        how, first = getattr(self.model, "case_pool", "mean"), case_numbers(images)[1]
        return self.changed(
            lambda pred: pd.DataFrame(pool_rows(images, pred.to_numpy(), how), columns=pred.columns),
            table=take(self.table, first),
            ids=self.ids[first],
            folds=None if self.folds is None else self.folds[first],
        )


def read_members(
    members: Members, table: Table | None, metric: Metric | None, *, allow_parts: bool
) -> list[Member]:
    if table is not None:
        check_table(table)
    if isinstance(members, str) or not isinstance(members, Sequence | Mapping) or not members:
        raise KitError("members must be a list, or a dict by name, of runs or (oof_csv, test_csv) pairs.")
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


def digest(model: Any) -> str:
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
    as_asked = model.complete or has_score(model)
    if not (as_asked or allow_parts):
        raise KitError(f"The run '{name}' is not complete. Run cross_validate again to finish it first.")
    try:
        oof, table = model.oof, model.table
    except KitError as error:
        raise KitError(f"'{name}' has no out-of-fold predictions to score. {error}") from error
    if oof.empty:
        raise KitError(f"The run '{name}' is not complete, and has finished no fold. Resume it first.")
    ids = id_index(oof[table.id], f"'{name}'")
    rows = positions(ids, id_index(table.ids, "its table"), f"the table of '{name}'", "Train it again.")
    columns, plain = task_of(table).columns, source_of(oof)
    pred = pd.DataFrame(finite_values(oof, columns, ids, f"'{name}'"), columns=columns)
    source = None if plain is None else pd.DataFrame(plain[columns].to_numpy("float64"), columns=columns)
    with warnings.catch_warnings(action="ignore", category=KitWarning):  # The caveats name the folds.
        test = model.test if as_asked else None
    folds, part = oof[FOLD].to_numpy("int64"), not model.complete
    return Member(name, model, take(table, rows), ids, pred, folds, test, part, scale_of(oof), source)


def has_score(model: Any) -> bool:
    """A run has one once the folds that it was asked for are finished, be they only some."""
    try:
        return hasattr(model, "score")
    except KitError:
        return False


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
    test = None if files[1] is None else read_test(files[1], name, test_ids, columns, (known or own).target)
    source = pred if (plain := source_of(files[0])) is files[0] else None
    if source is None and plain is not None:
        source = read_oof(plain, name, [own.id], known, metric)[1][columns]
    member = Member(name, None, own, ids, pred, folds, test, scale=scale_of(files[0]), source=source)
    return member.subset(ids.argsort())
