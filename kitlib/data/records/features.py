"""A table from the features of other people's records, for when the user brings none."""

from typing import Any

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some, warn
from kitlib.data import limits
from kitlib.data.records.foreign import IDS, SHARD_COLUMN, TARGETS
from kitlib.data.tables.reading import read_table
from kitlib.data.tables.table import Table

_GROUPS = ("patient_id", "PatientID")
_METADATA = ("sex", "age_approx", "anatom_site_general_challenge", "diagnosis", "width", "height", "fold")
_SETTLE = "pass the labels as open_records(..., table=read_table(...))."


def table_of(rows: list[dict[str, Any]], where: str, guess: bool) -> Table:
    frame = pd.DataFrame(rows)
    id = next(name for name in IDS if name in frame)
    group = next((name for name in _GROUPS if name in frame), None)
    try:
        frame, labels, doubt = _labels(frame, id, guess)
        table = read_table(frame, id, group=group, **labels)
    except KitError as error:
        raise KitError(f"No table can be made from the features of {where}: {error} Or {_SETTLE}") from error
    if doubt and not guess:
        warn(f"In {where}, {doubt}. If that is wrong, {_SETTLE}")
    return table


def _labels(frame: pd.DataFrame, id: str, guess: bool) -> tuple[pd.DataFrame, dict[str, Any], str]:
    """The frame, what to tell `read_table` about its labels, and how they were taken."""
    named = [name for name in TARGETS if name in frame]
    if not named:
        others = frame.drop(columns=[id, *_GROUPS, *_METADATA, SHARD_COLUMN], errors="ignore")
        flags = [name for name, column in others.items() if column.isin((0, 1)).all()]
        if flags and id != "StudyInstanceUID" and not guess:  # That id is RANZCR's, whose labels they are.
            raise KitError(f"No feature is named as a label, and {some(flags)} may be labels or not.")
        return frame, {"target": flags or None, "task": "multilabel" if len(flags) > 1 else None}, ""
    target, cells = named[0], frame[named[0]]
    doubt = ""
    if not guess and (rivals := [name for name in named[1:] if not frame[name].equals(cells)]):
        raise KitError(f"The label may be {target!r} or {some(map(repr, rivals))}. Rename all but one.")
    frame = frame.drop(columns=[name for name in named[1:] if frame[name].map(np.ndim).any()])
    if cells.map(np.ndim).any():
        return *_from_vectors(frame, target), doubt
    if (cells == -1).all():  # How some writers mark a test set.
        return frame.drop(columns=target), {}, doubt
    labels: dict[str, Any] = {"target": target}
    if cells.dtype.kind == "i" and cells.min() >= 0 and 1 < (top := int(cells.max())) < limits.MAX_CLASSES:
        found = sorted(cells.unique().tolist())
        if found == [1, 2]:
            labels["positive"] = 2
            doubt = f"{target!r} holds 1 and 2, which are taken as two classes, with 2 as the positive one"
        elif len(found) <= 3:
            labels["classes"] = range(top + 1)
            if len(found) <= top:
                taken = f"which are taken as part of the classes 0 to {top}"
                doubt = f"{target!r} holds only {some(found)}, {taken}"
        else:
            labels["task"] = "multiclass"
    return frame, labels, doubt


def _from_vectors(frame: pd.DataFrame, target: str) -> tuple[pd.DataFrame, dict[str, Any]]:
    """One 1 in each vector is a class. Otherwise each place is a label."""
    vectors, width = frame[target], np.size(frame[target].iloc[0])
    binary = all(np.shape(one) == (width,) and ((one == 0) | (one == 1)).all() for one in vectors)
    if not (binary and 1 < width <= limits.MAX_CLASSES):
        raise KitError(f"{target!r} holds lists that are not 0/1 vectors of one length. Write classes.")
    if all(one.sum() == 1 for one in vectors):
        classes = range(width) if width > 2 else None
        return frame.assign(**{target: vectors.map(np.argmax)}), {"target": target, "classes": classes}
    names = [f"{target}_{number}" for number in range(width)]
    columns = pd.DataFrame(np.stack(vectors.tolist()).astype("int8"), columns=names)
    return frame.drop(columns=target).join(columns), {"target": names, "task": "multilabel"}
