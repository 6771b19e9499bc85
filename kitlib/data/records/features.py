"""A table from the features of other people's records, for when the user brings none."""

from typing import Any

import numpy as np
import pandas as pd

from kitlib._errors import KitError, in_python, setting, some, warn
from kitlib.data import limits
from kitlib.data.records.foreign import IDS, SHARD_COLUMN, TARGETS
from kitlib.data.tables.reading import read_table
from kitlib.data.tables.table import Table

_GROUPS = ("patient_id", "PatientID")
_METADATA = ("sex", "age_approx", "anatom_site_general_challenge", "diagnosis", "width", "height", "fold")


def table_of(rows: list[dict[str, Any]], where: str, guess: bool) -> Table:
    """The Table of these records' features. With `guess`, a doubtful label gives no error or warning."""
    frame = pd.DataFrame(rows)
    id = next(name for name in IDS if name in frame)
    group = next((name for name in _GROUPS if name in frame), None)
    try:
        frame, labels, doubt = _labels(frame, id, guess)
        table = read_table(frame, id, group=group, **labels)
    except KitError as error:
        raise KitError(
            f"No table can be made from the features of {where}: {error} Or {_settle()}"
        ) from error
    if doubt and not guess:
        warn(f"In {where}, {doubt}. If that is wrong, {_settle()}")
    return table


def _settle() -> str:
    in_a_file = f"name a table of the labels with {setting('train')}."
    return in_python("pass the labels as open_records(..., table=read_table(...)).", in_a_file)


def _labels(frame: pd.DataFrame, id: str, guess: bool) -> tuple[pd.DataFrame, dict[str, Any], str]:
    """The frame, the arguments that describe its labels to `read_table`, and any doubt to warn of."""
    named = [name for name in TARGETS if name in frame]
    if not named:
        others = frame.drop(columns=[id, *_GROUPS, *_METADATA, SHARD_COLUMN], errors="ignore")
        flags = [name for name, column in others.items() if column.isin((0, 1)).all()]
        if flags and id != "StudyInstanceUID" and not guess:  # That id is RANZCR's, whose labels they are.
            raise KitError(f"No feature is named as a label, and {some(flags)} may be labels or not.")
        task = "multilabel" if len(flags) > 1 else None
        return frame, {"target": flags or None, "task": task}, ""
    target = named[0]
    cells = frame[target]
    doubt = ""
    if not guess:
        rivals = [name for name in named[1:] if not frame[name].equals(cells)]
        if rivals:
            raise KitError(f"The label may be {target!r} or {some(map(repr, rivals))}. Rename all but one.")
    other_vectors = [name for name in named[1:] if frame[name].map(np.ndim).any()]
    frame = frame.drop(columns=other_vectors)
    if cells.map(np.ndim).any():
        return *_from_vectors(frame, target), doubt
    if (cells == -1).all():  # How some writers mark a test set.
        return frame.drop(columns=target), {}, doubt
    labels: dict[str, Any] = {"target": target}
    is_numbered = cells.dtype.kind == "i" and cells.min() >= 0
    if is_numbered and 1 < cells.max() < limits.MAX_CLASSES:
        top = int(cells.max())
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
    """Vectors that each hold a single 1 are one-hot classes. Otherwise each place is a label of its own."""
    vectors = frame[target]
    width = np.size(vectors.iloc[0])
    binary = all(np.shape(vector) == (width,) and ((vector == 0) | (vector == 1)).all() for vector in vectors)
    if not (binary and 1 < width <= limits.MAX_CLASSES):
        raise KitError(f"{target!r} holds lists that are not 0/1 vectors of one length. Write classes.")
    if all(vector.sum() == 1 for vector in vectors):
        classes = range(width) if width > 2 else None
        return frame.assign(**{target: vectors.map(np.argmax)}), {"target": target, "classes": classes}
    names = [f"{target}_{number}" for number in range(width)]
    columns = pd.DataFrame(np.stack(vectors.tolist()).astype("int8"), columns=names)
    return frame.drop(columns=target).join(columns), {"target": names, "task": "multilabel"}
