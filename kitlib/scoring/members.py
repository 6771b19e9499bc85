"""Reading one model's predictions, whether from a run, a blend, a stack or somebody's files."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import pandas as pd

from kitlib._arguments import local_path
from kitlib._errors import KitError, some
from kitlib._files import PathLike
from kitlib.data.records.records import Records
from kitlib.data.tables.parsing import read_frame
from kitlib.data.tables.table import FOLD, Table, check_table, take, task_of
from kitlib.scoring.matching import finite_values, id_index, positions, pred_columns_in


class Model(Protocol):
    """What scoring needs of a Run, a Blend or a Stack."""

    @property
    def name(self) -> str: ...
    @property
    def metric(self) -> str: ...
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

    def subset(self, rows: np.ndarray) -> "Member":
        folds = None if self.folds is None else self.folds[rows]
        table = take(self.table, rows)
        return replace(self, table=table, ids=self.ids[rows], pred=self.pred.iloc[rows], folds=folds)


def read_members(members: Members, table: Table | None) -> list[Member]:
    if table is not None:
        check_table(table)
    if isinstance(members, str) or not isinstance(members, Sequence | Mapping) or not members:
        raise KitError(
            "members must be a list, or a dict by name, of runs or (oof_csv, submission_csv) pairs."
        )
    given = members.items() if isinstance(members, Mapping) else [(_name_of(one), one) for one in members]
    read: dict[str, Member] = {}
    for wish, source in given:
        name, copy = str(wish), 1
        while name in read:
            copy += 1
            name = f"{wish} ({copy})"
        read[name] = _from_model(name, source) if is_model(source) else _from_files(name, source, table)
    return list(read.values())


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


def _from_model(name: str, model: Any) -> Member:
    if not model.complete:
        raise KitError(f"The run '{name}' is not complete. Run cross_validate again to finish it first.")
    try:
        oof, table = model.oof, model.table
    except KitError as error:
        raise KitError(f"'{name}' has no out-of-fold predictions to score. {error}") from error
    ids = id_index(oof[table.id], f"'{name}'")
    rows = positions(ids, id_index(table.ids, "its table"), f"the table of '{name}'", "Train it again.")
    columns = task_of(table).columns
    pred = pd.DataFrame(finite_values(oof, columns, ids, f"'{name}'"), columns=columns)
    return Member(name, model, take(table, rows), ids, pred, oof[FOLD].to_numpy("int64"), model.test)


def _from_files(name: str, source: Any, table: Table | None) -> Member:
    files = tuple(source) if isinstance(source, tuple | list) else (source, None)
    if len(files) != 2 or not isinstance(files[0], str | os.PathLike | pd.DataFrame):
        raise KitError(
            f"A {type(source).__name__} cannot be a member. "
            "Pass a run, a blend, a stack or an (oof_csv, submission_csv) pair."
        )
    oof = _read(files[0], table)
    if not (columns := pred_columns_in(oof)):
        raise KitError(
            f"'{name}' needs a column 'pred', or 'pred_<class>' columns, but has {some(oof.columns, 12)}. "
            "Rename them; a pair is (out-of-fold predictions, submission), as paths or DataFrames."
        )
    if FOLD in oof:
        oof = oof[~oof[FOLD].isin([-1])]  # Never validated on.
    ids = id_index(oof.iloc[:, 0], f"'{name}'")
    folds = finite_values(oof, [FOLD], ids, f"'{name}'")[:, 0].astype("int64") if FOLD in oof else None
    test = None if files[1] is None else _submission(_read(files[1], table), columns, name)
    own = _own_table(oof, columns, table, name)
    pred = pd.DataFrame(finite_values(oof, columns, ids, f"'{name}'"), columns=columns)
    return Member(name, None, own, ids, pred, folds, test).subset(ids.argsort())


def _read(file: Any, table: Table | None) -> pd.DataFrame:
    """The file with its id column first, and without a saved pandas index."""
    if not isinstance(file, str | os.PathLike | pd.DataFrame):
        raise KitError(f"Predictions must be a path or a DataFrame, not a {type(file).__name__}.")
    if not isinstance(file, pd.DataFrame) and local_path("members", file).is_dir():
        raise KitError(f"'{file}' is a folder. Open it with load_run or load_blend, and pass the result.")
    frame = file if isinstance(file, pd.DataFrame) else read_frame(file)
    columns = [column for column in frame.columns if column and not str(column).startswith("Unnamed: ")]
    if table is not None and table.id in columns[1:]:
        frame = frame if frame is file else read_frame(file, text_columns=(table.id,))
        columns.sort(key=lambda column: column != table.id)
    return frame[columns]


def _submission(frame: pd.DataFrame, columns: list[str], name: str) -> pd.DataFrame:
    """A submission under the column names of its out-of-fold file."""
    if columns == ["pred"] and frame.shape[1] == 2:
        return frame.set_axis([frame.columns[0], "pred"], axis=1)
    frame = frame.rename(columns={one.removeprefix("pred_"): one for one in columns if one not in frame})
    if absent := [column for column in columns if column not in frame]:
        raise KitError(
            f"The submission of '{name}' has no probabilities for {some(absent)}, and labels cannot be "
            "blended. Pass a file with a column for each, or None in its place."
        )
    return frame


def _own_table(oof: pd.DataFrame, columns: list[str], table: Table | None, name: str) -> Table:
    """The ids of an out-of-fold file, and its labels if it has any."""
    id, *others = (column for column in oof.columns if column not in [*columns, FOLD])
    classes = ("0", "1") if columns == ["pred"] else tuple(one.removeprefix("pred_") for one in columns)
    frame = oof.assign(**{id: oof[id].astype(str)}).reset_index(drop=True)
    ids = pd.Index(frame[id])
    likely = [one for one in (table and table.target, "target", "label") if one in others]
    if columns != ["pred"] and set(classes) <= set(others):
        target: str | tuple[str, ...] = classes
        labels = list(classes)
    elif likely or len(others) == 1:
        target = str((likely or others)[0])
        labels = [target]
    else:
        return Table(frame[[id]], id)
    if columns == ["pred"] or target == classes:
        valid = np.isin(finite_values(frame, labels, ids, f"'{name}'"), (0, 1)).all(axis=1)
    elif len(classes) > 2:
        valid = frame[target].astype(str).isin(classes).to_numpy()
    else:
        raise KitError(f"'{name}' has {some(columns)}. For two classes, keep the positive one as 'pred'.")
    if not valid.all():
        raise KitError(
            f"{(~valid).sum():,} labels in {some(labels)} of '{name}' are not one of "
            f"{some(('0', '1') if target == classes else classes)}: {some(ids[~valid])}. "
            "Correct them, or drop the column and pass table=."
        )
    return Table(frame[[id, *labels]], id, target, None, classes)
