"""The table: the truth about ids, labels, groups and folds."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from kitlib._arguments import check_type
from kitlib._display import Report
from kitlib._errors import KitError, some
from kitlib.data.ids import bare_ids
from kitlib.tasks.kinds import TASKS, Task

FOLD = "fold"


@dataclass(frozen=True, eq=False, repr=False)
class Table(Report):
    """A DataFrame with the user's column names, and the roles of its columns. Made by `read_table`.

    Args:
        frame: Every column. A binary or multi-label target holds 0 and 1, or values between them (soft
            labels). A multi-class target holds the user's integers or words.
        id: The column of `ids`, which are unique text.
        target: The label column, or several; None for a test table. `task` says what kind it is.
        group: The column whose rows stay in one fold.
        classes: A binary target's (negative, positive), the classes, or the label columns.

    >>> kit.read_table(data / "train.csv", id="image_name", target="diagnosis").task
    'multiclass'
    """

    frame: pd.DataFrame
    id: str
    target: str | tuple[str, ...] | None = None
    group: str | None = None
    classes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def ids(self) -> np.ndarray:
        return self.frame[self.id].to_numpy(dtype=object)

    @property
    def task(self) -> str | None:
        if self.target is None:
            return None
        if isinstance(self.target, tuple):
            return "multilabel"
        return "multiclass" if len(self.classes) > 2 else "binary"

    def _sections(self) -> list[str | pd.DataFrame]:
        roles = [f"id '{self.id}'"]
        if self.task == "binary":
            roles.append(f"target '{self.target}' ({(self.frame[self.target] == 1).sum():,} positive)")
        elif self.task == "multiclass":
            roles.append(f"target '{self.target}' ({len(self.classes)} classes)")
        elif self.task == "multilabel":
            roles.append(f"{len(self.classes)} labels")
        if self.group is not None:
            roles.append(f"group '{self.group}' ({len(pd.unique(group_keys(self))):,} groups)")
        title = f"Table of {len(self):,} rows: {', '.join(roles)}"
        if FOLD not in self.frame:
            return [title, self.frame.iloc[:5, :10]]
        counts = pd.DataFrame({FOLD: self.frame[FOLD].to_numpy(), "group": group_keys(self)})
        columns = {"rows": ("group", "size"), "groups": ("group", "nunique")}
        if self.task == "binary":
            counts["positive"] = (self.frame[self.target] == 1).to_numpy()
            columns["positives"] = ("positive", "sum")
        return [title, counts.groupby(FOLD, dropna=False).agg(**columns).reset_index()]


def check_table(table: object, name: str = "table") -> Table:
    """Refuse what is no Table, or one whose frame was edited so that its roles no longer hold."""
    remedy = "Make one with read_table(<a path or a DataFrame>, id=..., target=..., group=...)."
    table = check_type(
        name, table, Table, "a Table", "Pass its `.table`." if "table" in dir(table) else remedy
    )
    again = "Pass the edited frame through read_table(frame, id=..., target=..., group=...)."
    roles = filter(None, [table.id, *(target_columns(table) if table.task else []), table.group])
    if lost := [column for column in roles if list(table.frame.columns).count(column) != 1]:
        raise KitError(f"The table's frame no longer has exactly one column {some(map(repr, lost))}. {again}")
    ids = table.frame[table.id]
    if len(ids) == 0:
        raise KitError("The table has no rows. Check the filter that made it.")
    if ids.isna().any() or pd.api.types.infer_dtype(table.ids) != "string":
        raise KitError(f"The ids in '{table.id}' are no longer all text. {again}")
    if not ids.is_unique:
        raise KitError(
            f"The table repeats ids: {some(ids[ids.duplicated()].unique())}. Keep one row for each."
        )
    return table


def column_key(name: object) -> str:
    """Column names match whatever their letter case and stray spaces."""
    return " ".join(str(name).replace("\ufeff", "").split()).casefold()


def find_column(columns: Iterable[str], name: str, where: str) -> str:
    columns = list(columns)
    found = [column for column in columns if column == name] or [
        column for column in columns if column_key(column) == column_key(name)
    ]
    if not found:
        raise KitError(
            f"There is no column {name!r} in {where}. Choose from: {some(map(repr, columns), limit=20)}."
        )
    if len(found) > 1:
        raise KitError(f"{len(found)} columns of {where} are named {name!r}. Rename or remove all but one.")
    return found[0]


def target_columns(table: Table) -> list[str]:
    if table.target is None:
        raise KitError("This table has no labels. Read it with read_table(..., target=<the label column>).")
    return list(table.target) if isinstance(table.target, tuple) else [table.target]


def task_of(table: Table) -> Task:
    target_columns(table)
    return TASKS[str(table.task)](table.classes)


def label_matrix(table: Table) -> np.ndarray:
    """Labels as float32, with a column for each of the task's `columns`."""
    labels = task_of(table).labels(table.frame[target_columns(table)])
    if (invalid := np.isnan(labels).any(axis=1)).any():
        raise KitError(
            f"The labels of {some(table.ids[invalid])} are missing or not among the table's classes. "
            "After editing labels, pass the frame through read_table again."
        )
    return labels


def group_keys(table: Table) -> np.ndarray:
    """Each row's group as text. A row with no group gets a key that only its own id gives."""
    own = "\x1fid:" + bare_ids(table.ids)
    if table.group is None:
        return own
    groups = table.frame[table.group]
    text = groups.astype(str).to_numpy(dtype=object)
    return np.where(groups.isna().to_numpy() | (text == "-1") | (text == "-1.0") | (text == ""), own, text)


def fold_numbers(table: Table) -> np.ndarray:
    if FOLD not in table.frame:
        raise KitError("This table has no 'fold' column. Call make_folds(table) first.")
    folds = pd.to_numeric(table.frame[FOLD], errors="coerce").to_numpy(dtype="float64", na_value=np.nan)
    valid = (folds >= -1) & (folds < 2**31) & (folds == np.floor(folds))
    if not valid.all():
        rows = (
            f"{id} ({fold})" for id, fold in zip(table.ids[~valid], table.frame[FOLD][~valid], strict=True)
        )
        raise KitError(
            f"The 'fold' column is not a fold number for {some(rows)}. "
            "Use 0, 1, 2, ..., or -1 for rows that are only trained on."
        )
    return folds.astype("int64")


def take(table: Table, rows: np.ndarray) -> Table:
    """The table of these positions, or of this mask."""
    return replace(table, frame=table.frame.iloc[rows].reset_index(drop=True))
