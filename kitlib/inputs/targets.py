"""What is learnt beside or in place of classes: standardised numbers, and the columns of auxiliary heads."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from kitlib._errors import KitError
from kitlib.data.limits import MAX_CLASSES
from kitlib.inputs.metadata import as_numbers, as_word
from kitlib.tasks.kinds import Task


@dataclass(frozen=True)
class Scale:
    """Fitted on one fold's training rows, and stored with its weights. By default it changes nothing."""

    mean: Sequence[float] = (0.0,)
    deviation: Sequence[float] = (1.0,)

    @classmethod
    def fit(cls, values: np.ndarray) -> "Scale":
        known = np.ma.masked_invalid(values.astype(np.float64))
        deviation = known.std(axis=0).filled(0)
        return cls(known.mean(axis=0).filled(0).tolist(), np.where(deviation > 0, deviation, 1).tolist())

    def apply(self, values: np.ndarray) -> np.ndarray:
        return ((values - np.array(self.mean)) / self.deviation).astype(np.float32)

    def undo(self, values: np.ndarray) -> np.ndarray:
        return values * self.deviation + self.mean


def predictions_of(task: Task, scale: Scale, logits: np.ndarray) -> np.ndarray:
    """From the model's outputs, of which auxiliary heads are the last, to what is scored."""
    return task.scored(scale.undo(task.activate(logits[:, : task.outputs])))


def auxiliary_column(cells: pd.Series) -> tuple[int, np.ndarray]:
    """The number of classes, or 0 for numbers; and each row's class number or value, NaN where missing."""
    count = cells.nunique()
    if count < 2:
        raise KitError(
            f"{cells.name!r} has {count} value(s), so there is nothing to learn. Correct `aux_targets`."
        )
    if pd.api.types.is_numeric_dtype(cells) and count > 2:
        return 0, as_numbers(cells).to_numpy()
    if count > MAX_CLASSES:
        raise KitError(
            f"{cells.name!r} has {count:,} classes, over the limit of {MAX_CLASSES:,}. Correct `aux_targets`."
        )
    codes, classes = pd.factorize(cells.astype(object).map(as_word, na_action="ignore"), sort=True)
    return len(classes), np.where(codes < 0, np.nan, codes)


def auxiliary_labels(classes: int, values: np.ndarray, scale: Scale) -> np.ndarray:
    """[row, output + 1]. The last column is 1 where the value is known, and all others are 0 where it is
    not."""
    labels = values[:, None] == np.arange(classes) if classes else np.nan_to_num(scale.apply(values[:, None]))
    return np.column_stack([labels, ~np.isnan(values)]).astype(np.float32)
