"""`train_target` as corrected or softened labels: columns of the target's own kind."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some
from kitlib.data.tables.labels import class_positions
from kitlib.data.tables.table import Table, find_column, label_matrix, task_of
from kitlib.tasks.kinds import Ordinal, Task

_OF_A_MODEL = re.compile(r"(?<![a-z])(oof|pred|predicted|predictions?|pseudo)(?![a-z])", re.IGNORECASE)


def corrected_labels(table: Table, columns: list[str]) -> np.ndarray:
    """[row, output]. An empty cell keeps the row's own label, except in a list of labels."""
    columns = [find_column(table.frame, name, "the training table, for `train_target`") for name in columns]
    task = task_of(table)
    own = label_matrix(table)
    cells = table.frame[columns]
    if len(columns) == task.outputs > 1:
        cells = cells.iloc[:, _in_the_order_of(task, columns)]
        cells = cells.astype(object).where(cells.notna().to_numpy(), own)
        readings = [task.labels(cells)]
    elif len(columns) == 1 and table.separator:
        return _listed(table, cells.iloc[:, 0])
    elif len(columns) == 1 and (task.outputs == 1 or task.exclusive):
        is_empty = cells.isna().to_numpy()
        readings = [np.where(is_empty, own, labels) for labels in _readings(task, cells)]
    else:
        raise KitError(
            f"train_target names {len(columns)} column(s), but the model has {task.outputs} outputs. "
            f"Give a list with a column for each of: {some(task.classes[-task.outputs :], 12)}."
        )

    # Where 0 and 1 can be read in two ways, the right reading is the one that changes fewer labels.
    labels = min(readings, key=lambda labels: (np.isnan(labels).sum(), np.nansum(np.abs(labels - own))))
    if (unread := np.isnan(labels).any(axis=1)).any():
        raise KitError(
            f"train_target={some(map(repr, columns))} holds no {task.name} label like the target's for "
            f"{some(table.ids[unread])}, but {cells[unread].iloc[0].tolist()}. Use the target's classes, or "
            "shares of them. To learn finer classes of a binary target, name the `positive_class`."
        )
    return labels.astype(np.float32)


def label_caveats(table: Table, columns: list[str]) -> list[str]:
    """Says so if `train_target` shows signs of having been made from out-of-fold predictions."""
    if not columns:
        return []
    labels = corrected_labels(table, columns)
    changed = labels[(labels != label_matrix(table)).any(axis=1)]
    # People and rules soften labels to a few values, where a model gives nearly each row its own.
    is_graded = len(np.unique(changed, axis=0)) > max(20, len(changed) // 2) and not table.separator
    signs = {
        "is named as predictions are": any(map(_OF_A_MODEL.search, columns)),
        "stands beside the `doubt` of kit.suspects": "doubt" in table.frame,
        "holds another share in nearly each row": is_graded
        and table.task not in ("regression", "multilabel"),
    }
    sign = next((sign for sign, shows in signs.items() if shows), None)
    if sign is None or not len(changed):
        return []
    return [
        f"train_target={some(map(repr, columns), 3)} {sign}. If it was made from out-of-fold predictions, "
        "it carries something of each validation fold's labels, so the score is optimistic."
    ]


def _readings(task: Task, cells: pd.DataFrame) -> list[np.ndarray]:
    """One column as the names of classes, and as numbers. What is no label is NaN."""
    if task.name == "regression":
        return [task.labels(cells)]
    codes, names = pd.factorize(cells.iloc[:, 0], use_na_sentinel=False)
    places = class_positions(names, task.classes)[codes, None]
    if task.exclusive:
        return [np.where(places < 0, np.nan, places == np.arange(task.outputs))]
    if isinstance(task, Ordinal):
        return [np.where(places < 0, task.labels(cells), task.grades[places])]
    return [np.where(places < 0, np.nan, places), task.labels(cells)]


def _in_the_order_of(task: Task, columns: list[str]) -> np.ndarray:
    """By the classes' names, where the columns start or end with those. Otherwise as they are given."""
    for start in range(min(map(len, columns))):
        for names in ([name[start:] for name in columns], [name[: -start or None] for name in columns]):
            places = class_positions(task.classes, names)
            if sorted(places) == list(range(len(columns))):
                return places
    return np.arange(len(columns))


def _listed(table: Table, cells: pd.Series) -> np.ndarray:
    def spelled_as_the_target(cell: str) -> str:
        names = [name for name in cell.split(table.separator) if name.strip()]
        places = class_positions(names, table.classes)
        if (places < 0).any():
            raise KitError(
                f"train_target={cells.name!r} holds {cell!r}, with a label that the target lacks. Choose "
                f"from: {some(table.classes, 12)}."
            )
        return str(table.separator).join(table.classes[place] for place in places)

    lists = cells.astype(object).fillna("").astype(str).map(spelled_as_the_target)
    return label_matrix(replace(table, frame=table.frame.assign(**{str(table.target): lists})))
