"""What a prediction is: of which task, on which scale, and scored by which metric."""

import base64
import hashlib
import json
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from kitlib._errors import KitError
from kitlib.data.tables.table import Table, task_of
from kitlib.tasks.kinds import TASKS, Task
from kitlib.tasks.metrics import Metric

Scale = Literal["probability", "rank", "label", "amount"]
DERIVED = ("rank", "label")  # These come with their source: the probabilities or amounts behind them.
# Keys of a frame's `attrs`. Long values are kept as text, because pandas stores `attrs` in Parquet and
# deep-copies them at every step.
_KEY = "prediction"
_SOURCE = "prediction_source"


@dataclass(frozen=True)
class Output:
    """The meaning of a member's predictions. `.oof`, `.test` and `.predict` each carry one in `attrs`."""

    task: Task
    scale: Scale
    metric: Metric
    separator: str | None = None  # What joins a row's labels in one cell.
    at_least_one: bool = False  # Whether no such cell of the training table is empty.

    @classmethod
    def of(cls, table: Table, metric: Metric, method: str = "mean") -> "Output":
        """The output of models that trained on `table`. `method` is how they were averaged, or "label"."""
        task = task_of(table)
        derived: dict[str, Scale] = {"rank": "rank", "label": "label"}
        scale = derived.get(method, "amount" if task.scaled else "probability")
        labelled = bool(table.separator and (table.frame[table.target].fillna("") != "").all())
        return cls(task, scale, metric, table.separator, labelled)

    def frame(self, id: str, ids: Any, pred: np.ndarray, source: np.ndarray | None = None) -> pd.DataFrame:
        return self.attach(self.task.frame(id, ids, pred), source)

    def attach(self, frame: pd.DataFrame, source: np.ndarray | None = None) -> pd.DataFrame:
        """The frame's first column is its id, and `source` is row for row with it."""
        task = {"task": self.task.name, "classes": json.dumps(self.task.classes)}
        frame.attrs[_KEY] = {**vars(self), **task, "metric": self.metric.to_dict()}
        frame.attrs.pop(_SOURCE, None)
        if source is not None and self.scale in DERIVED:
            order, digest = _by_id(frame, self.task)
            content = source[order].astype("<f8").tobytes()
            frame.attrs[_SOURCE] = {digest: base64.b64encode(content).decode()}
        return frame

    def labelled(self, chosen: np.ndarray, pred: np.ndarray) -> np.ndarray:
        """The `chosen` labels, with the likeliest in each row that has none and needs one."""
        if not self.at_least_one:
            return chosen
        likeliest = pred.argmax(axis=1)[:, None] == np.arange(pred.shape[1])
        return np.where(chosen.any(axis=1, keepdims=True), chosen, likeliest)


def output_of(frame: object) -> Output | None:
    """None for a file, or for a frame that has lost its `attrs`."""
    stored = dict(getattr(frame, "attrs", {}).get(_KEY, {}))
    if not stored:
        return None
    task = TASKS[stored.pop("task")](tuple(json.loads(stored.pop("classes"))))
    return Output(task, metric=Metric.from_dict(stored.pop("metric")), **stored)


def scale_of(frame: object) -> Scale:
    """The scale that the frame states. One that states none is taken to hold probabilities."""
    output = output_of(frame)
    return output.scale if output else "probability"


def source_of(frame: Any) -> Any:
    """The predictions as probabilities or amounts. None if those are lost, or the frame was edited."""
    output = output_of(frame)
    if output is None or output.scale not in DERIVED:
        return frame
    task = output.task
    if not set(task.columns) <= set(frame.columns):
        return None
    order, digest = _by_id(frame, task)
    text = frame.attrs.get(_SOURCE, {}).get(digest)
    if text is None:
        return None
    plain = frame.copy()
    by_id = np.frombuffer(base64.b64decode(text), "<f8").reshape(len(order), -1)
    plain[task.columns] = by_id[order.argsort()]
    return replace(output, scale="amount" if task.scaled else "probability").attach(plain)


def on_scale(frame: pd.DataFrame, name: str, *scales: Scale) -> pd.DataFrame:
    """The frame if it is on one of `scales`, and otherwise as probabilities or amounts."""
    found = frame if scale_of(frame) in scales else source_of(frame)
    if found is None:
        raise no_source(name, scale_of(frame))
    return found


def no_source(name: str, scale: Scale) -> KitError:
    remedy = 'Blend with method="mean"' if scale == "rank" else "Pass the member that was tuned"
    return KitError(
        f"Probabilities are needed here, but there are only {scale}s in {name}: they were edited, or came "
        f"without probabilities. {remedy}."
    )


def filled(frame: pd.DataFrame, ids: np.ndarray) -> pd.DataFrame:
    """A row for each of `ids`. Those that the frame lacks get the median of the others."""
    output = output_of(frame)
    id = frame.columns[0]
    assert output is not None
    sides = []
    for side in (frame, source_of(frame)):
        values = side[output.task.columns].to_numpy()
        default = np.median(values, axis=0)
        if output.task.exclusive:
            default /= default.sum()
        rows = pd.Index(frame[id]).get_indexer(ids)  # A missing id gets -1, which is the default's row.
        sides.append(np.vstack([values, default])[rows])
    return output.frame(id, ids, *sides)


def _by_id(frame: pd.DataFrame, task: Task) -> tuple[np.ndarray, str]:
    """The order of the ids, and a digest of the predictions in that order."""
    order = frame.iloc[:, 0].to_numpy(dtype=str).argsort(kind="stable")
    values = frame[task.columns].to_numpy()[order]
    content = values.astype("<f8").tobytes() if values.dtype != object else b""
    return order, hashlib.sha256(content).hexdigest()
