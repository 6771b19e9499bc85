"""Predicting rows with one or more sets of weights, decoding each image once for all of them."""

from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from kitlib.engine.step import PredictionStep, Weights, explaining_memory
from kitlib.hardware.mesh import to_host
from kitlib.inputs.batches import PredictionBatches
from kitlib.inputs.feeder import Feeder
from kitlib.inputs.pipeline import own_part, prediction_images
from kitlib.inputs.readers import Pixels

IN_FLIGHT = 2  # Steps sent ahead of the one waited for, so that the devices never wait for Python.
Member = tuple[Weights, Mapping[str, np.ndarray]]  # Weights on the devices, and the metadata of the rows.


class Predictor:
    def __init__(
        self, step: PredictionStep, pixels: Pixels, rows: np.ndarray, ids: np.ndarray, views: int
    ) -> None:
        self._step, self._pixels = step, pixels
        self.batches = PredictionBatches(step.config, rows, ids, step.batch, views)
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
        """[member, row, output]: the mean over the views of the activated outputs."""
        batches, compiled = self.batches, self._step.compiled
        sums: dict[tuple[int, int], Any] = {}
        pending: deque[tuple[tuple[int, int], Any]] = deque()

        def collect(keep: int) -> None:
            while len(pending) > keep:
                place, outputs = pending.popleft()
                outputs = to_host(outputs).astype(np.float64).reshape(batches.size, -1)
                sums[place] = sums.get(place, 0) + activation(outputs[batches.mask(place[1])])

        with Feeder(self.device_batches(members)) as feeder, explaining_memory(self._step.config):
            for call in range(self.calls):
                for index, batch in enumerate(feeder.next()):
                    pending.append(((index, call // batches.views), compiled(members[index][0], batch)))
                    collect(keep=IN_FLIGHT)
                on_call(call + 1)
            collect(keep=0)
        rows = [[sums[index, number] for number in range(batches.count)] for index in range(len(members))]
        return np.stack([np.concatenate(parts) for parts in rows]) / batches.views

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
