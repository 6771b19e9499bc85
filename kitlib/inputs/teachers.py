"""Pseudo-labels that keep a cross-validation honest: each fold learns from the same fold's model alone."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some
from kitlib.data.ids import bare_ids
from kitlib.data.records.records import Records, stored_images
from kitlib.data.tables.table import Table, task_of
from kitlib.tasks.kinds import Task

ALL_ROWS = -1  # The "fold" of a final fit: like rows in fold -1, nothing is validated on.


@dataclass(frozen=True, eq=False)
class Teacher:
    """What a run's models said of some records."""

    name: str
    table: Table  # The one that it trained on.
    folds: np.ndarray  # Of that table's rows.
    task: Task
    outputs: Mapping[int, np.ndarray]  # By fold: [row, output].
    confidence: float | None
    checksums: Mapping[str, str]  # For the student's recipe.

    def lesson(self, fold: int, task: Task) -> tuple[np.ndarray, np.ndarray]:
        """The labels for a student of this task, and which rows are sure enough."""
        if fold in self.outputs:
            outputs = self.outputs[fold]
        elif fold == ALL_ROWS:  # Nothing is held out, so nothing can leak.
            outputs = np.mean(list(self.outputs.values()), axis=0)
        else:
            raise KitError(
                f"The pseudo-labels come from '{self.name}', which has no model for fold {fold}. Finish it, "
                f"or train only folds={list(self.outputs)}."
            )
        labels = outputs if task == self.task else self.task.scored(outputs)
        sure = labels.max(axis=1) if task.exclusive else np.maximum(labels, 1 - labels).min(axis=1)
        return labels, sure >= (self.confidence or -np.inf)

    def check(self, records: Records, train: Records, folds: np.ndarray, task: Task) -> None:
        """Refuse to teach a student of these records, folds and task where that would be wrong."""
        name, ids = f"The pseudo-labels come from '{self.name}', which has", bare_ids(train.ids)
        if task not in (self.task, task_of(self.table)):
            raise KitError(
                f"{name} other classes: {some(self.task.classes)}. Train the teacher on the same target."
            )
        theirs = pd.Series(self.folds, bare_ids(self.table.ids)).reindex(ids).to_numpy()
        if len(moved := ids[(theirs != folds) & (folds != ALL_ROWS)]):
            raise KitError(
                f"{name} other folds, as for {some(moved, 3)}. Its models would pass on labels of the rows "
                "that are scored. Use its table, load_run(...).table, or train it again on these folds."
            )
        copies = np.isin(stored_images(records).checksums, stored_images(train).checksums)
        refuse_training_images(records, copies | pd.Index(bare_ids(records.ids)).isin(ids))


def refuse_training_images(records: Records, known: np.ndarray) -> None:
    if known.any():
        raise KitError(
            f"{known.sum():,} of the images to pseudo-label are in the training set, and have true labels: "
            f"{some(records.ids[known], 3)}. Leave them out, with open_records(files, <the other rows>)."
        )
