"""Predicting cases of any size: the step gives each image's features, and the head joins them here."""

from collections.abc import Callable, Collection

import numpy as np

from kitlib.inputs.example_index import NO_IMAGE, Index

_IMAGES_A_CALL = 256
Join = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


class Joiner:
    """For one model and one view. It is given features in the order of `index.members`."""

    def __init__(self, index: Index, join: Join, slots: int, unreadable: Collection[int]) -> None:
        """`join` goes from features and `present` to logits and attention. `unreadable` rows are masked."""
        self._index, self._join, self._slots, self._unreadable = index, join, slots, unreadable
        self._ends, self._places = np.cumsum(index.sizes), np.argsort(index.members)
        self._waiting: list[np.ndarray] = []
        self._joined = self._received = 0

    def add(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """The rows of the cases that are now whole, each with its case's logits and last its attention."""
        self._waiting.append(features)
        self._received += len(features)
        whole = np.searchsorted(self._ends, self._received, side="right")
        start, stop = self._joined, int(self._ends[whole - 1]) if whole else 0
        if stop == start:
            return None
        features = np.concatenate(self._waiting)
        self._waiting, self._joined = [features[stop - start :]], stop
        cases = self._index.examples(self._index.members[start:stop])
        # Powers of two, because each shape is a compilation.
        widths = self._slots or 2 ** np.ceil(np.log2(self._index.sizes[self._index.cases[cases]])).astype(int)
        parts = []
        for width in np.unique(widths).tolist():
            alike, count = (
                cases[np.broadcast_to(widths == width, len(cases))],
                max(_IMAGES_A_CALL // width, 1),
            )
            for first in range(0, len(alike), count):
                rows = self._index.images(alike[first : first + count], width)
                rows = np.pad(rows, [(0, count - len(rows)), (0, 0)], constant_values=NO_IMAGE)
                parts.append(self._outputs(rows, features[(self._places[rows] - start) % len(features)]))
        rows, outputs = map(np.concatenate, zip(*parts, strict=True))
        return rows, outputs

    def _outputs(self, rows: np.ndarray, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        real = rows != NO_IMAGE
        present = real & ~np.isin(rows, list(self._unreadable))
        logits, attention = self._join(features.reshape(-1, *features.shape[2:]), present.astype(np.float32))
        return rows[real], np.column_stack([logits[np.nonzero(real)[0]], attention[real]])
