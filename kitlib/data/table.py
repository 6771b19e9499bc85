"""The table: the truth about ids, labels, groups and folds."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd

from kitlib._errors import KitError

Task = Literal["binary", "multiclass", "multilabel"]
FOLD = "fold"


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """A DataFrame with the user's column names, and the roles of its columns. Made by `read_table`.

    Ids are unique text. A binary or multi-label target holds 0 and 1, or values between them
    (soft labels). A multi-class target holds the user's integers or words.
    `classes` names a binary target's (negative, positive), the classes, or the label columns.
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
    def task(self) -> Task | None:
        if self.target is None:
            return None
        if isinstance(self.target, tuple):
            return "multilabel"
        return "multiclass" if len(self.classes) > 2 else "binary"


def target_columns(table: Table) -> list[str]:
    if table.target is None:
        raise KitError("This table has no labels. Read it with read_table(..., target=<the label column>).")
    return list(table.target) if isinstance(table.target, tuple) else [table.target]


def prediction_columns(table: Table) -> list[str]:
    return ["pred"] if table.task == "binary" else [f"pred_{name}" for name in table.classes]


def label_matrix(table: Table) -> np.ndarray:
    """Labels as float32, with a column for each of `prediction_columns`."""
    values = table.frame[target_columns(table)]
    if table.task == "multiclass":
        return (values.astype(str).to_numpy(dtype=object) == np.array(table.classes, object)).astype(
            "float32"
        )
    return values.to_numpy(dtype="float32")


def group_keys(table: Table) -> np.ndarray:
    """Each row's group as text. A row with no group gets a key that only its own id gives."""
    own = "\x1fid:" + table.ids
    if table.group is None:
        return own
    groups = table.frame[table.group]
    text = groups.astype(str).to_numpy(dtype=object)
    return np.where(groups.isna().to_numpy() | (text == "-1") | (text == "-1.0"), own, text)


def fold_numbers(table: Table) -> np.ndarray:
    if FOLD not in table.frame:
        raise KitError("This table has no 'fold' column. Call make_folds(table) first.")
    return table.frame[FOLD].to_numpy(dtype="int64")


def take(table: Table, rows: np.ndarray) -> Table:
    """The table of these positions, or of this mask."""
    return replace(table, frame=table.frame.iloc[rows].reset_index(drop=True))
