"""Other records to train on, translated into the terms of the competition's table."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from kitlib._arguments import real_number
from kitlib._errors import KitError, some
from kitlib.data.records.records import Records, check_records, stored_images
from kitlib.data.tables.labels import class_positions
from kitlib.data.tables.table import label_matrix, target_columns, task_of
from kitlib.inputs.ancestry import ALL_ROWS, Ancestry
from kitlib.inputs.metadata import as_word, require_columns
from kitlib.inputs.targets import positions_in
from kitlib.tasks.kinds import Ordinal, Task

_ROLE = "The pseudo-labels come from"


@dataclass(frozen=True, eq=False)
class Teacher:
    """What a member's models said of some records. Each fold learns from the same fold's alone."""

    ancestry: Ancestry
    task: Task
    outputs: Mapping[int, np.ndarray]  # By fold: [row, output].
    confidence: float | None
    checksums: Mapping[str, str]  # For the student's recipe.

    def lesson(self, fold: int, task: Task) -> tuple[np.ndarray, np.ndarray]:
        """The labels for a student of this task, and which rows are sure enough."""
        if fold in self.outputs:
            outputs = self.outputs[fold]
        elif fold == ALL_ROWS or ALL_ROWS in self.outputs:  # One of the two holds nothing out.
            outputs = np.mean(list(self.outputs.values()), axis=0)
        else:
            raise KitError(
                f"{_ROLE} '{self.ancestry.name}', which has no model for fold {fold}. Finish it, "
                f"or train only folds={list(self.outputs)}."
            )
        labels = outputs if task == self.task else self.task.scored(outputs)
        sureness = labels.max(axis=1) if task.exclusive else np.maximum(labels, 1 - labels).min(axis=1)
        return labels, sureness >= (self.confidence or -np.inf)

    def check(self, records: Records, student: Ancestry, task: Task) -> None:
        """Refuse to label these records for this student where that would be wrong."""
        scored_task = task_of(self.ancestry.table)
        if task not in (self.task, scored_task) or scored_task.outputs != task_of(student.table).outputs:
            raise KitError(
                f"{_ROLE} '{self.ancestry.name}', which has other classes than {student.name}: "
                f"{some(self.task.classes)}. Train the teacher on the same target."
            )
        self.ancestry.check_target(student, _ROLE)
        self.ancestry.check_folds(student, student.held_out_by.tolist(), _ROLE)
        refuse_training_images(records, student)


def refuse_training_images(records: Records, ancestry: Ancestry) -> None:
    known = ancestry.knows(records.ids, stored_images(records).checksums)
    if known.any():
        raise KitError(
            f"{known.sum():,} of the images to pseudo-label are in the training set, and have true labels: "
            f"{some(records.ids[known], 3)}. Leave them out, with open_records(files, <the other rows>)."
        )


@dataclass(frozen=True, eq=False)
class External:
    """Records for training only, with their names translated into the competition's.

    Args:
        records: The other set, with labels; or what `run.pseudo_labels` gave.
        labels: Its labels to the competition's, as in `{"MEL": 1, "NV": 0}`.
        columns: Its column names to the competition's, as in `{"age": "age_approx"}`.
        weight: How much each of its rows counts in the loss, beside a training row's 1.
        teacher: What `run.pseudo_labels` sets.

    >>> kit.External(train, labels={1: "melanoma", 0: "nevus"}).labels[1]
    'melanoma'
    """

    records: Records
    labels: Mapping[Any, Any] = field(default_factory=dict, kw_only=True)
    columns: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    weight: float = field(default=1.0, kw_only=True)
    teacher: Teacher | None = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "weight", real_number("weight", self.weight, "(0, inf)"))
        inner = self.records
        if isinstance(inner, External) and inner.teacher:
            vars(self).update(records=inner.records, teacher=inner.teacher)
        if self.teacher and self.labels:
            raise KitError("Pseudo-labels have the run's own classes, and need no map. Leave out `labels`.")
        check_records(self.records, "external")
        frame = self.records.table.frame
        require_columns(frame, list(self.columns), "The external table", "Correct `columns`.")


def renamed_frame(external: External) -> pd.DataFrame:
    frame = external.records.table.frame
    replaced = [new for new in external.columns.values() if new in frame and new not in external.columns]
    return frame.drop(columns=replaced).rename(columns=dict(external.columns))


def external_classes(external: External, train_target: str | None) -> tuple[list[str], np.ndarray]:
    """The classes that its rows have, under our names, and each row's share of them as [row, class]."""
    table = external.records.table
    frame = renamed_frame(external)
    columns = [external.columns.get(name, name) for name in target_columns(table)]
    several_columns = len(columns) > 1
    if train_target in frame or not (several_columns or table.separator or table.task == "binary"):
        cells = frame[train_target if train_target in frame else columns[0]].astype(object)
        codes, found = pd.factorize(cells.map(as_word, na_action="ignore").fillna("(empty)"))
        names = list(found)
        shares = codes[:, None] == np.arange(len(found))
    else:
        names = [name.removeprefix("pred_") for name in columns] if several_columns else list(table.classes)
        shares = label_matrix(table)
        if table.task == "binary":
            shares = np.hstack([1 - shares, shares])
    used = shares.any(axis=0) | several_columns
    return _mapped(external, list(compress(names, used))), shares[:, used]


def _mapped(external: External, names: list[str]) -> list[str]:
    ours = [as_word(int(label) if isinstance(label, bool) else label) for label in external.labels.values()]
    places = class_positions(names, list(map(as_word, external.labels)))
    # Another set's 1 need not be ours, so a map of numbers has to name them all.
    unmapped = [name for name in compress(names, places < 0) if name.isdigit()] if ours else []
    if unmapped:
        raise KitError(f"The external labels {some(unmapped)} are not in `labels`. Map every one.")
    return [name if place < 0 else ours[place] for name, place in zip(names, places, strict=True)]


def external_labels(external: External, task: Task, train_target: str | None) -> np.ndarray:
    """Labels with a column for each of the model's outputs."""
    table = external.records.table
    if external.teacher:  # They differ from fold to fold.
        return np.zeros((len(table), task.outputs), np.float32)
    if task.name == "regression" or (task.scaled and table.task == "regression"):
        return _amounts(external, task)
    names, shares = external_classes(external, train_target)
    if task.name == "multilabel" and isinstance(table.target, tuple):
        places = _columns_for(task, names)  # It may have further labels, but must have ours.
        return shares[:, places]
    remedy = "Map it with kit.External(records, labels={...})."
    labels = np.zeros((len(table), len(task.classes)), np.float32)
    np.add.at(labels.T, positions_in(task, names, "An external label is", remedy), shares.T)
    if task.name == "multilabel":
        return labels.clip(max=1)
    if not np.allclose(labels.sum(axis=1), 1, atol=0.02):
        raise KitError("The external soft labels of a row must add up to 1. Use probabilities, not ranks.")
    if isinstance(task, Ordinal):
        return (labels @ task.grades[:, None]).astype(np.float32)
    return labels[:, 1:] if task.name == "binary" else labels


def _amounts(external: External, task: Task) -> np.ndarray:
    table = external.records.table
    cells = table.frame[target_columns(table)]
    if cells.shape[1] > 1 or task.outputs > 1:
        names = [external.columns.get(name, name).removeprefix("pred_") for name in cells]
        cells = cells.iloc[:, _columns_for(task, names)]
    if external.labels:
        cells = cells.apply(lambda column: _mapped(external, list(map(as_word, column))))
    labels = task.labels(cells)
    unknown = np.isnan(labels).any(axis=1)
    if unknown.any():
        raise KitError(
            f"The external labels of {some(table.ids[unknown])} are not numbers. Map them with "
            "kit.External(records, labels={...})."
        )
    return labels


def _columns_for(task: Task, names: list[str]) -> np.ndarray:
    places = class_positions(task.classes, names)
    if missing := list(compress(task.classes, places < 0)):
        raise KitError(
            f"The external table has no column {some(map(repr, missing))} among its targets, {some(names)}. "
            "Read it with them as `target`, or map its own with kit.External(records, columns={...})."
        )
    return places
