"""Other records to train on, translated into the terms of the competition's table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some
from kitlib.data.records.records import Records, check_records
from kitlib.data.tables.table import label_matrix, target_columns
from kitlib.inputs.metadata import as_word, require_columns
from kitlib.tasks.kinds import Task


@dataclass(frozen=True, eq=False)
class External:
    """Records for training only, with their names translated into the competition's.

    Args:
        records: The other set, with labels.
        labels: Its labels to the competition's, as in `{"MEL": 1, "NV": 0}`.
        columns: Its column names to the competition's, as in `{"age": "age_approx"}`.

    >>> kit.External(train, labels={1: "melanoma", 0: "nevus"}).labels[1]
    'melanoma'
    """

    records: Records
    labels: Mapping[Any, Any] = field(default_factory=dict, kw_only=True)
    columns: Mapping[str, str] = field(default_factory=dict, kw_only=True)

    def __post_init__(self) -> None:
        check_records(self.records, "external")
        require_columns(
            self.records.table.frame, list(self.columns), "The external table", "Correct `columns`."
        )


def renamed_frame(external: External) -> pd.DataFrame:
    frame = external.records.table.frame
    replaced = [new for new in external.columns.values() if new in frame and new not in external.columns]
    return frame.drop(columns=replaced).rename(columns=dict(external.columns))


def label_words(external: External, train_target: str | None) -> pd.Series:
    """Each row's label as text, after the map."""
    table, frame = external.records.table, renamed_frame(external)
    if train_target is not None and train_target in frame:
        values = frame[train_target]
    elif table.task == "binary":
        values = table.frame[table.target].map(lambda label: dict(enumerate(table.classes)).get(label, label))
    else:
        values = table.frame[target_columns(table)[0]]
    words = values.astype(object).map(as_word, na_action="ignore").fillna("(empty)")
    mapping = {
        as_word(theirs): as_word(int(ours) if isinstance(ours, bool) else ours)
        for theirs, ours in external.labels.items()
    }
    # Another set's 1 need not be ours, so a map of numbers has to name them all.
    if unmapped := [word for word in words.unique() if mapping and word not in mapping and word.isdigit()]:
        raise KitError(f"The external labels {some(unmapped)} are not in `labels`. Map every one.")
    return words.map(lambda word: mapping.get(word, word))


def external_labels(external: External, task: Task, train_target: str | None) -> np.ndarray:
    """Labels with a column for each of the model's outputs."""
    table = external.records.table
    if task.name == "multilabel" or table.task == "multilabel":
        return _label_columns(external, task)
    if (
        task.name == table.task == "binary"
        and not external.labels
        and table.classes in (("0", "1"), task.classes)
    ):
        return label_matrix(table)  # This lets soft labels through.
    words = label_words(external, train_target)
    valid: Sequence[str] = (*task.classes, "0", "1") if task.name == "binary" else task.classes
    if unmapped := sorted(set(words) - set(valid)):
        raise KitError(
            f"The external labels {some(map(repr, unmapped))} are not among the classes "
            f"({some(task.classes, 12)}). Map them with kit.External(records, labels={{...}})."
        )
    if task.name == "binary":
        return words.isin([task.classes[1], "1"]).to_numpy(np.float32)[:, None]
    return task.labels(words.to_frame())


def _label_columns(external: External, task: Task) -> np.ndarray:
    """A column per class: multi-label targets, or soft labels such as a run's `pred_<name>`."""
    frame = renamed_frame(external)
    columns = [f"pred_{name}" if f"pred_{name}" in frame else name for name in task.classes]
    remedy = "Map its label columns with kit.External(records, columns={...})."
    require_columns(frame, columns, "The external table", remedy)
    labels = frame[columns].to_numpy(np.float32)
    if task.name != "multilabel" and not np.allclose(labels.sum(axis=1), 1, atol=1e-2):
        raise KitError("The external soft labels of a row must add up to 1. Use probabilities, not ranks.")
    return labels[:, 1:] if task.name == "binary" else labels
