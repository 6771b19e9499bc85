"""Predicting rows with one or more sets of weights, decoding each image once for all of them."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from kitlib.data.tables.table import Table
from kitlib.engine.cases import Joiner
from kitlib.engine.step import PredictionStep, Weights
from kitlib.hardware.mesh import to_host
from kitlib.inputs.batches import PredictionBatches
from kitlib.inputs.feeder import Feeder
from kitlib.inputs.pipeline import own_part, prediction_images
from kitlib.inputs.readers import Pixels

IN_FLIGHT = 2  # Steps sent ahead of the one waited for, so that the devices never wait for Python.
Member = tuple[Weights, Mapping[str, np.ndarray]]  # Weights on the devices, and the metadata of the rows.


class Predictor:
    def __init__(
        self, step: PredictionStep, pixels: Pixels, rows: np.ndarray, table: Table, views: int
    ) -> None:
        """`table` is row for row with `rows`."""
        self._step, self._pixels, self._index = step, pixels, step.index_of(table)
        self.batches = PredictionBatches(step.config, rows, table.ids, step.batch, views, self._index)
        self._own = step.placement.own_rows(step.batch)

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
        batches, total, joiners = self.batches, None, self._joiners(members)
        for member, number, view, outputs in self._outputs(members, on_call):
            rows, outputs = (one[batches.mask(number)] for one in (batches.positions(number), outputs))
            if joiners:
                if not (joined := joiners[member][view].add(outputs)):
                    continue
                rows, outputs = joined
            values = activation(outputs.astype(np.float64).reshape(len(rows), -1))
            total = np.zeros((len(members), batches.total, values.shape[1])) if total is None else total
            total[member, rows] += values
        assert total is not None
        return total / batches.views

    def _joiners(self, members: Sequence[Member]) -> list[list[Joiner]]:
        if (index := self._index) is None:
            return []
        slots, unreadable = len(self._step.slots), getattr(self._pixels.images, "unreadable", ())
        joins = [self._step.joining(weights) for weights, _ in members]
        return [[Joiner(index, join, slots, unreadable) for _ in range(self.batches.views)] for join in joins]

    def _outputs(
        self, members: Sequence[Member], on_call: Callable[[int], object]
    ) -> Iterator[tuple[int, int, int, np.ndarray]]:
        """The member, the batch and the view, with the step's outputs."""
        compiled = self._step.compiled
        pending: deque[tuple[int, int, Any]] = deque()
        with Feeder(self.device_batches(members)) as feeder:
            for call in range(self.calls):
                for member, batch in enumerate(feeder.next()):
                    pending.append((member, call, compiled(members[member][0], batch)))
                    while len(pending) > (IN_FLIGHT if call + 1 < self.calls else 0):
                        whose, done, outputs = pending.popleft()
                        yield whose, *divmod(done, self.batches.views), to_host(outputs)
                on_call(call + 1)

    def device_batches(self, members: Sequence[Member]) -> Generator[list[dict[str, Any]], None, None]:
        """For each view of each batch, the step's input for each member."""
        batches, split = self.batches, self._step.placement.split
        with closing(prediction_images(batches, self._pixels, self._own)) as pixels:
            for number in range(batches.count):
                places = batches.positions(number)[self._own]
                metadata = [split(own_part(dict(encoded), places)) for _, encoded in members]
                for view in range(batches.views):
                    if view < batches.host_views:
                        images = split(next(pixels))
                    draws = split(own_part(batches.draws(number, view), self._own))
                    yield [{"images": images, "draws": draws, "metadata": own} for own in metadata]
