"""`diagnose`: the speed of each stage of training, by itself."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import repeat
from typing import Any

import numpy as np
import pandas as pd

from kitlib._arguments import whole_number
from kitlib.config.config import Config, check_config, shape_of, source_shape
from kitlib.data.records.records import Records
from kitlib.hardware.clock import seconds_of
from kitlib.hardware.devices import current
from kitlib.hardware.hosts import say
from kitlib.hardware.memory import explaining_memory
from kitlib.inputs.batches import TrainingBatches
from kitlib.inputs.examples import ALL_ROWS, Examples
from kitlib.inputs.metadata import Encoder
from kitlib.inputs.pipeline import INPUT_REMEDY, check_room, in_parallel, training_batches, training_fill
from kitlib.inputs.readers import Pixels, record_pixels

_WARM_UP_BATCHES = 2
_REMEDIES = {
    "input": INPUT_REMEDY,
    "transfer": "Only smaller images send fewer bytes.",
    "compute": "That is as it should be: only a smaller backbone or size would be faster.",
}


@explaining_memory("Training")
def diagnose(config: Config, train: Records, *, batches: int = 20) -> pd.Series:
    """Time each stage of training by itself, on this machine.

    Args:
        config: The recipe.
        train: The training records.
        batches: How many global batches to time. A slow device is timed on fewer.

    Returns:
        Images per second. `read`, `decode` and `augment` are the host's stages alone, and `input` is all of
        them together. `.attrs["bottleneck"]` names the slowest of `input`, `transfer` and `compute`, which
        run side by side.

    >>> speeds = kit.diagnose(config, train, batches=2)  # doctest: +ELLIPSIS
    Compiling ...
    The bottleneck is ...
    """
    check_config(config)
    count = whole_number("batches", batches, 1, 10_000)
    examples = Examples(config, train)
    plan = TrainingBatches(config, examples, ALL_ROWS, current().replicas)
    metadata = Encoder.fit(examples.metadata, examples.metadata_sizes).encode(examples.metadata)
    seconds, batch = _host_seconds(plan, train, metadata, count)
    seconds |= _device_seconds(config, examples, batch, count)
    speeds = (plan.size * plan.width / pd.Series(seconds)).rename("images/s")
    slowest = str(speeds[list(_REMEDIES)].idxmin())
    speeds.attrs["bottleneck"] = slowest
    say(f"The bottleneck is {slowest}, at {speeds[slowest]:,.0f} images/s. {_REMEDIES[slowest]}")
    return speeds


def _host_seconds(
    plan: TrainingBatches, train: Records, metadata: dict[str, np.ndarray], count: int
) -> tuple[dict[str, float], dict[str, Any]]:
    """Each stage's seconds for a batch, and one batch. "input" is a first epoch's, which has to decode."""
    from kitlib.hardware.mesh import Placement

    config = plan.config
    own_rows = Placement(current()).own_rows(plan.size)
    size = (own_rows.stop - own_rows.start) * plan.width
    check_room(size, source_shape(config))
    uncached = record_pixels([train], config, cache=False)
    cached = Pixels(uncached.images, source_shape(config), keep=len(train))
    cached_rows = plan.pictures(0, own_rows).rows
    cached.get(cached_rows)
    decode = training_fill(config.replace(augment="none", tta=1), uncached)
    augment = training_fill(config, cached)

    def reading(steps: range) -> Iterable[object]:
        return (uncached.images.read(plan.pictures(step, own_rows).rows) for step in steps)

    def decoding(steps: range) -> Iterable[object]:
        fills = (decode(plan.pictures(step, own_rows)) for step in steps)
        return in_parallel(fills, size, shape_of(config))

    def augmenting(steps: range) -> Iterable[object]:
        fills = (augment(plan.pictures(step, own_rows)._replace(rows=cached_rows)) for step in steps)
        return in_parallel(fills, size, shape_of(config))

    # Starting it traces the user's augmentation, which is no part of a batch's time.
    warm_up, timed = (training_batches(plan, uncached, metadata, own_rows, steps) for steps in _spans(count))
    seconds = {
        "read": _seconds_a_batch(map(reading, _spans(count)), count),
        "decode": _seconds_a_batch(map(decoding, _spans(count)), count),
        "augment": _seconds_a_batch(map(augmenting, _spans(count)), count),
        "input": _seconds_a_batch(iter([warm_up, timed]), count),
    }
    with closing(training_batches(plan, uncached, metadata, own_rows, range(1))) as batches:
        return seconds, next(batches)


def _spans(count: int) -> tuple[range, range]:
    """The steps that warm a stage up, and other steps to time, whose files the disk has not cached."""
    return range(_WARM_UP_BATCHES), range(_WARM_UP_BATCHES, _WARM_UP_BATCHES + count)


def _seconds_a_batch(streams: Iterator[Iterable[object]], count: int) -> float:
    """A stream is timed whole, since its threads work ahead of the batch that is asked for."""
    return seconds_of(lambda: deque(next(streams), maxlen=0), most=1) / count


def _device_seconds(
    config: Config, examples: Examples, batch: dict[str, Any], count: int
) -> dict[str, float]:
    import jax

    from kitlib.engine.step import TrainingStep
    from kitlib.models.backbones import backbone_of

    step = TrainingStep.on_this_machine(examples.blueprint(config, backbone_of(config).architecture))
    say("Compiling the training step. A large backbone takes minutes.")
    _ = step.compiled
    state = step.prediction.place(step.initial_state())
    transfer = seconds_of(lambda: jax.block_until_ready(step.placement.split(batch)), count)
    _, compute = step.timed(state, repeat(step.placement.split(batch)), count)
    return {"transfer": transfer, "compute": compute}
