"""Predicting rows with one or more sets of weights, decoding each image once for all of them."""

from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

import jax
import numpy as np

from kitlib._errors import KitError, some, warn
from kitlib.data.tables.table import Table
from kitlib.engine.state import Weights
from kitlib.engine.step import Batch, Join, PredictionStep
from kitlib.hardware.mesh import to_host
from kitlib.inputs.batches import PredictionBatches
from kitlib.inputs.example_index import NO_IMAGE, Index
from kitlib.inputs.feeder import Feeder
from kitlib.inputs.pipeline import own_part, prediction_images
from kitlib.inputs.readers import Pixels

IN_FLIGHT = 2  # Steps sent ahead of the one waited for, so that the devices never wait for Python.
Member = tuple[Weights, Mapping[str, np.ndarray]]  # Weights on the devices, and the metadata of the rows.
_IMAGES_A_JOIN = 256


class NotFinite(KitError):
    """A model gave an output that is infinite or not a number."""


class _Call(NamedTuple):
    """One call of the step."""

    member: int
    batch: int
    view: int
    inputs: Batch
    outputs: jax.Array


class Predictor:
    def __init__(
        self,
        step: PredictionStep,
        pixels: Pixels,
        rows: np.ndarray,
        table: Table,
        views: int,
        first_view: int = 0,
    ) -> None:
        """`table` is row for row with `rows`. `first_view` leaves out so many of the flips."""
        self._step = step
        self._pixels = pixels
        self._ids = table.ids
        self._index = step.index_of(table)
        self.batches = PredictionBatches(
            step.config, rows, table.ids, step.batch, views, self._index, first_view
        )
        self._own_rows = step.placement.own_rows(step.batch)

    @property
    def calls(self) -> int:
        return self.batches.count * self.batches.views

    def predict(
        self,
        members: Sequence[Member],
        activation: Callable[[np.ndarray], np.ndarray] = lambda outputs: outputs,
        on_call: Callable[[int], object] = lambda done: None,
    ) -> np.ndarray:
        """[member, row, output]: the mean over the views of the activated outputs.

        Where a case's images are fused, each has the case's outputs, and after them its own attention.
        """
        batches = self.batches
        joiners = self._joiners(members)
        total = None
        for call in self._calls(members, on_call):
            not_padding = batches.mask(call.batch)
            rows = batches.positions(call.batch)[not_padding]
            outputs = to_host(call.outputs)[not_padding]
            if not np.isfinite(outputs).all() and (wider := self._step.in_float32):
                warn("Some images overflow float16, so their batches are computed again in float32.")
                weights, _ = members[call.member]
                outputs = to_host(wider.compiled(weights, call.inputs))[not_padding]
            self._require_finite(outputs, rows)
            if joiners:
                joined = joiners[call.member][call.view].add(outputs)
                if joined is None:
                    continue
                rows, outputs = joined
                self._require_finite(outputs, rows)
            values = activation(outputs.astype(np.float64).reshape(len(rows), -1))
            if total is None:
                total = np.zeros((len(members), batches.total, values.shape[1]))
            total[call.member, rows] += values
        assert total is not None
        return total / batches.views

    def _require_finite(self, outputs: np.ndarray, rows: np.ndarray) -> None:
        """Checked before the activation, since a sigmoid would turn infinity into a confident 1."""
        is_finite = np.isfinite(outputs).reshape(len(rows), -1).all(axis=1)
        if not is_finite.all():
            raise NotFinite(
                f"The model's outputs for {some(self._ids[rows[~is_finite]], 3)} are infinite or NaN. Check "
                'its weights and those rows\' metadata or, if it computes in float16, use "float32".'
            )

    def _joiners(self, members: Sequence[Member]) -> list[list["_Joiner"]]:
        """For each member and view, if cases are fused."""
        if (index := self._index) is None:
            return []
        slots = len(self._step.slots)
        unreadable = getattr(self._pixels.images, "unreadable", ())
        joins = [self._step.joining(weights) for weights, _ in members]
        views = range(self.batches.views)
        return [[_Joiner(index, join, slots, unreadable) for _ in views] for join in joins]

    def _calls(self, members: Sequence[Member], on_call: Callable[[int], object]) -> Iterator[_Call]:
        """Each is handed over only when a few later ones are on their way."""
        compiled = self._step.compiled
        pending: deque[_Call] = deque()
        with Feeder(self.device_batches(members)) as feeder:
            for number in range(self.calls):
                batch, view = divmod(number, self.batches.views)
                in_flight = IN_FLIGHT if number + 1 < self.calls else 0
                for member, inputs in enumerate(feeder.next()):
                    weights, _ = members[member]
                    pending.append(_Call(member, batch, view, inputs, compiled(weights, inputs)))
                    while len(pending) > in_flight:
                        yield pending.popleft()
                on_call(number + 1)

    def device_batches(self, members: Sequence[Member]) -> Generator[list[Batch], None, None]:
        """For each view of each batch, the step's input for each member."""
        batches = self.batches
        split = self._step.placement.split
        with closing(prediction_images(batches, self._pixels, self._own_rows)) as pixels:
            for number in range(batches.count):
                places = batches.positions(number)[self._own_rows]
                metadata = [split(own_part(dict(encoded), places)) for _, encoded in members]
                for view in range(batches.views):
                    if view < batches.host_views:
                        images = split(next(pixels))
                    draws = split(own_part(batches.draws(number, view), self._own_rows))
                    yield [{"images": images, "draws": draws, "metadata": own} for own in metadata]


class _Joiner:
    """Predicts cases of any size from their images' features, for one model and one view.

    It is given the features in the order of `index.members`. `unreadable` rows are masked.
    """

    def __init__(self, index: Index, join: Join, slots: int, unreadable: Collection[int]) -> None:
        self._index = index
        self._join = join
        self._slots = slots
        self._unreadable = unreadable
        self._case_ends = np.cumsum(index.sizes)
        self._arrival = np.argsort(index.members)  # Each row's place in that order.
        self._waiting: list[np.ndarray] = []
        self._received = 0
        self._joined = 0

    def add(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """The rows of the cases that are now whole, each with its case's logits and last its attention."""
        self._waiting.append(features)
        self._received += len(features)
        whole_cases = np.searchsorted(self._case_ends, self._received, side="right")
        start = self._joined
        stop = int(self._case_ends[whole_cases - 1]) if whole_cases else 0
        if stop == start:
            return None
        features = np.concatenate(self._waiting)
        self._waiting = [features[stop - start :]]
        self._joined = stop
        parts = []
        for rows in self._in_batches(self._index.examples(self._index.members[start:stop])):
            places = (self._arrival[rows] - start) % len(features)  # Any place will do for the padding.
            parts.append(self._outputs(rows, features[places]))
        rows, outputs = map(np.concatenate, zip(*parts, strict=True))
        return rows, outputs

    def _in_batches(self, cases: np.ndarray) -> Iterator[np.ndarray]:
        """Rows as [case, image]. Widths are powers of two, because each shape is a compilation."""
        if self._slots:
            widths = np.full(len(cases), self._slots)
        else:
            sizes = self._index.sizes[self._index.cases[cases]]
            widths = 2 ** np.ceil(np.log2(sizes)).astype(int)
        for width in np.unique(widths).tolist():
            alike = cases[widths == width]
            count = max(_IMAGES_A_JOIN // width, 1)
            for first in range(0, len(alike), count):
                rows = self._index.images(alike[first : first + count], width)
                yield np.pad(rows, [(0, count - len(rows)), (0, 0)], constant_values=NO_IMAGE)

    def _outputs(self, rows: np.ndarray, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        real = rows != NO_IMAGE
        present = real & ~np.isin(rows, list(self._unreadable))
        logits, attention = self._join(features.reshape(-1, *features.shape[2:]), present.astype(np.float32))
        case_of_row, _ = np.nonzero(real)
        return rows[real], np.column_stack([logits[case_of_row], attention[real]])
