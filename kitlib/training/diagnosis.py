"""`diagnose`: the speed of each stage of training, by itself."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import numpy as np
import pandas as pd

from kitlib._optional import tensorflow
from kitlib.data.records import Records
from kitlib.runtime.hardware import current
from kitlib.runtime.hosts import say
from kitlib.training.batches import TrainingBatches
from kitlib.training.config import Config, check_config
from kitlib.training.examples import ALL_ROWS, Examples
from kitlib.training.images import RecordImages
from kitlib.training.metadata import Encoder
from kitlib.training.pipeline import INPUT_REMEDY, Pipeline
from kitlib.training.settings import checked_number

_WARM_UP = 2
_REMEDIES = {
    "input": INPUT_REMEDY,
    "transfer": "Only smaller images send fewer bytes.",
    "compute": "That is as it should be: only a smaller backbone or size would be faster.",
}


def diagnose(config: Config, train: Records, *, batches: int = 20) -> pd.Series:
    """Images per second of each stage on this machine, timed over `batches` global batches.

    `read`, `decode` and `augment` are the host's stages alone, and `input` is all of them together.
    `.attrs["bottleneck"]` names the slowest of `input`, `transfer` and `compute`, which run side by side.
    """
    check_config(config)
    count, hardware = checked_number("batches", batches, "[1, inf)", whole=True), current()
    examples = Examples(config, train)
    plan = TrainingBatches(config, examples, ALL_ROWS, hardware.replicas)
    metadata = Encoder.fit(examples.metadata, examples.metadata_sizes).encode(examples.metadata)
    seconds, batch = _host_seconds(plan, train, metadata, count)
    seconds |= _device_seconds(config, examples, batch, count)
    speeds = (count * plan.size / pd.Series(seconds)).rename("images/s")
    slowest = speeds.attrs["bottleneck"] = str(speeds[list(_REMEDIES)].idxmin())
    say(f"The bottleneck is {slowest}, at {speeds[slowest]:,.0f} images/s. {_REMEDIES[slowest]}")
    return speeds


class _Decoded(Pipeline):
    """A pipeline whose decoding is free."""

    image: Any

    def decode(self, encoded: Any) -> Any:
        return self.image


def _host_seconds(
    plan: TrainingBatches, train: Records, metadata: dict[str, np.ndarray], count: int
) -> tuple[dict[str, float], dict[str, Any]]:
    """The stages' times, and one batch."""
    from kitlib.runtime.mesh import Placement
    from kitlib.training.epoch import host_batches

    steps, own = range(_WARM_UP + count), Placement(current()).own_rows(plan.size)
    numbers, images = tensorflow().data.Dataset.range(len(steps)), RecordImages([train])
    unread = iter(steps)
    seconds = {"read": _time(lambda: images.read(plan.rows(next(unread))[own]), count)}
    pipeline, decoded = Pipeline(plan.config, images, own), _Decoded(plan.config, images, own)
    stages = {"decode": pipeline.decoded(numbers, plan.rows)}
    decoded.image = tensorflow().constant(next(pipeline.iterate(stages["decode"], plan.rows, steps))[0])
    stages["augment"] = decoded.training(plan, numbers)
    for name, dataset in stages.items():
        seconds[name] = _time_stream(pipeline.iterate(dataset, plan.rows, steps), count)
    seconds["input"] = _time_stream(host_batches(plan, images, metadata, own, steps), count)
    with closing(host_batches(plan, images, metadata, own, range(1))) as first:
        return seconds, next(first)


def _device_seconds(
    config: Config, examples: Examples, batch: dict[str, Any], count: int
) -> dict[str, float]:
    import jax

    from kitlib.runtime.mesh import Placement
    from kitlib.training.model import draft_blueprint
    from kitlib.training.steps import TrainingStep, explaining_memory

    placement = Placement(current())
    step = TrainingStep(draft_blueprint(config, examples)[0], config._precision_on(current()), placement)
    say("Compiling the training step. A large backbone takes minutes.")
    compiled, state = step.compiled, placement.replicate(step.initial_state())
    on_devices, rate = placement.split(batch), placement.replicate(np.array(0, np.float32))

    def compute() -> None:
        nonlocal state
        state, loss = compiled(state, on_devices, rate)
        loss.block_until_ready()

    with explaining_memory(config):
        transfer = _time(lambda: jax.block_until_ready(placement.split(batch)), count)
        return {"transfer": transfer, "compute": _time(compute, count)}


def _time_stream(stream: Iterator[Any], count: int) -> float:
    return _time(lambda: next(stream), count)


def _time(action: Callable[[], object], count: int) -> float:
    for _ in range(_WARM_UP):
        action()
    began = time.perf_counter()
    for _ in range(count):
        action()
    return time.perf_counter() - began
