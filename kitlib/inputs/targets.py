"""What a model learns: for each of its heads, every row's labels and its weight in the loss."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some
from kitlib.config.blueprint import Head
from kitlib.data.limits import MAX_CLASSES
from kitlib.data.tables.labels import class_positions, meaning_of
from kitlib.inputs.metadata import as_numbers, as_word
from kitlib.tasks.kinds import Binary, Task

_LEAST = 1e-12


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


class Target:
    """One head's labels [row, output], with NaN where they are unknown, as one fold trains on them."""

    def __init__(
        self,
        head: Head,
        labels: np.ndarray,
        weights: np.ndarray,
        training: np.ndarray,
        epoch: np.ndarray,
        by_class: str | np.ndarray | None,
    ) -> None:
        """`weights` are the rows' own, and `by_class` is what `class_weights_of` gives.

        The rows in `training` set the scale of numbers. Those in `epoch` are what "balanced" evens out.
        """
        self.head = head
        self.labels = labels
        self.scale = Scale.fit(labels[training]) if head.task.scaled else Scale()
        self._known = (weights * ~np.isnan(labels).any(axis=1))[:, None].astype(np.float32)
        self.weights = self._known * head.task.loss_weights(np.nan_to_num(labels), epoch, by_class)

    def of_batch(self, rows: np.ndarray, mixed: Callable[[np.ndarray], np.ndarray]) -> dict[str, np.ndarray]:
        known = self._known[rows]
        weights = mixed(self.weights[rows])
        labels = mixed(known * np.nan_to_num(self.scale.apply(self.labels[rows])))
        if self.head.share is not None:  # So that its loss is a mean over the rows whose value is known.
            weights = weights * (self.head.share * len(rows) / max(float(weights.sum()), 1))
        return {"labels": labels / mixed(known).clip(min=_LEAST), "weights": weights}


def predictions_of(task: Task, scale: Scale, logits: np.ndarray) -> np.ndarray:
    """From the model's outputs, of which auxiliary heads are the last, to what is scored."""
    return task.scored(scale.undo(task.activate(logits[:, : task.outputs])))


def positions_in(task: Task, names: Iterable[object], whose: str, remedy: str) -> np.ndarray:
    """The positions of these names among the task's classes.

    Where a binary target's classes are words, 0 and 1 can only mean negative and positive.

    >>> positions_in(Binary(("1", "2")), [2, 1], "", ""), positions_in(Binary(("no", "yes")), [1], "", "")
    (array([1, 0]), array([1]))
    """
    names = list(names)
    found = class_positions(names, task.classes)
    if isinstance(task, Binary) and all(isinstance(meaning_of(name), str) for name in task.classes):
        found = np.where(found < 0, class_positions(names, ("0", "1")), found)
    if unknown := [repr(name) for name, place in zip(names, found, strict=True) if place < 0]:
        classes = some(task.classes, 12)
        raise KitError(f"{whose} {some(unknown)}, which is not among the classes ({classes}). {remedy}")
    return found


def class_weights_of(task: Task, setting: str | Mapping[str, float] | None) -> str | np.ndarray | None:
    """The `class_weights` setting. A dict becomes an array, with a weight for each class in turn."""
    if not isinstance(setting, Mapping):
        return setting
    places = positions_in(task, setting, "class_weights names", "Spell it as the table does.")
    if len(set(places)) < len(places):
        raise KitError(f"class_weights names a class twice: {some(setting)}. Keep one weight for each.")
    weights = np.ones(len(task.classes))
    weights[places] = list(setting.values())
    return weights


def auxiliary_labels(own: pd.Series, external: Sequence[pd.Series]) -> tuple[int, np.ndarray]:
    """The number of classes, or 0 for numbers, and the labels. The training table says which it is."""
    cells = pd.concat([own, *external], ignore_index=True)
    count = cells.nunique()
    if count < 2:
        raise KitError(f"{own.name!r} has {count} value(s), and so nothing to learn. Correct `aux_targets`.")
    deciding = own if own.notna().any() else cells.infer_objects()
    if pd.api.types.is_numeric_dtype(deciding) and count > 2:
        return 0, as_numbers(cells).to_numpy()[:, None]
    if count == cells.count():
        raise KitError(
            f"No value repeats in {own.name!r} ({some(cells.dropna(), 3)}), so each row would be a class of "
            "its own. If they name masks, write the records with `masks` and set `mask_loss`. Otherwise take "
            "it out of `aux_targets`."
        )
    if count > MAX_CLASSES:
        raise KitError(f"{own.name!r} has {count:,} classes, over the limit of {MAX_CLASSES:,}. Merge some.")
    words = cells.astype(object).map(as_word, na_action="ignore")
    own_words = words[: len(own)].dropna().unique().tolist()
    all_words = words.dropna().unique()
    only_external = all_words[class_positions(all_words, own_words) < 0]
    classes = sorted([*own_words, *only_external])
    codes = words.map(dict(zip(all_words, class_positions(all_words, classes), strict=True)))
    codes = codes.to_numpy("float64", na_value=np.nan)[:, None]
    return len(classes), np.where(np.isnan(codes), np.float32("nan"), codes == np.arange(len(classes)))
