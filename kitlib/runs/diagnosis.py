"""`diagnose`: the speed of each stage of training, by itself."""

import time
from collections import deque
from collections.abc import Callable, Generator
from timeit import timeit
from typing import Any

import numpy as np
import pandas as pd

from kitlib._arguments import whole_number
from kitlib.config.config import Config, check_config, precision_on, shape_of, source_shape
from kitlib.data.records.records import Records
from kitlib.hardware.devices import current
from kitlib.hardware.hosts import say
from kitlib.hardware.memory import explaining_memory
from kitlib.inputs.batches import TrainingBatches
from kitlib.inputs.examples import ALL_ROWS, Examples
from kitlib.inputs.metadata import Encoder
from kitlib.inputs.pipeline import INPUT_REMEDY, check_room, in_parallel, training_batches, training_fill
from kitlib.inputs.readers import Pixels, record_pixels

_WARM_UP = 2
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
        batches: How many global batches to time.

    Returns:
        Images per second. `read`, `decode` and `augment` are the host's stages alone, and `input` is all of
        them together. `.attrs["bottleneck"]` names the slowest of `input`, `transfer` and `compute`, which
        run side by side.

    >>> speeds = kit.diagnose(config, train, batches=2)  # doctest: +ELLIPSIS
    Compiling ...
    The bottleneck is ...
    """
    check_config(config)
    count, hardware = whole_number("batches", batches, 1, 10_000), current()
    examples = Examples(config, train)
    plan = TrainingBatches(config, examples, ALL_ROWS, hardware.replicas)
    metadata = Encoder.fit(examples.metadata, examples.metadata_sizes).encode(examples.metadata)
    seconds, batch = _host_seconds(plan, train, metadata, count)
    seconds |= _device_seconds(config, examples, batch, count)
    speeds = (count * plan.size * plan.width / pd.Series(seconds)).rename("images/s")
    slowest = speeds.attrs["bottleneck"] = str(speeds[list(_REMEDIES)].idxmin())
    say(f"The bottleneck is {slowest}, at {speeds[slowest]:,.0f} images/s. {_REMEDIES[slowest]}")
    return speeds


def _host_seconds(
    plan: TrainingBatches, train: Records, metadata: dict[str, np.ndarray], count: int
) -> tuple[dict[str, float], dict[str, Any]]:
    """The stages' times, and one batch. "input" is that of a first epoch, which has to decode."""
    from kitlib.hardware.mesh import Placement

    config, steps, own = plan.config, range(_WARM_UP + count), Placement(current()).own_rows(plan.size)
    size, fresh = (own.stop - own.start) * plan.width, record_pixels([train], config, cache=False)
    check_room(size, source_shape(config))
    first = plan.pictures(0, own).rows
    held = Pixels(fresh.images, source_shape(config), keep=len(train))
    held.get(first)
    decode, augment = training_fill(config.replace(augment="none", tta=1), fresh), training_fill(config, held)
    decoded = (decode(plan.pictures(step, own)) for step in steps)
    augmented = (augment(plan.pictures(step, own)._replace(rows=first)) for step in steps)
    streams: dict[str, Generator[Any, None, None]] = {
        "read": (fresh.images.read(plan.pictures(step, own).rows) for step in steps),
        "decode": in_parallel(decoded, size, shape_of(config)),
        "augment": in_parallel(augmented, size, shape_of(config)),
        "input": training_batches(plan, fresh, metadata, own, steps),
    }
    seconds = {}
    for name, stream in streams.items():  # Whole, since its threads work ahead of any warming up.
        began = time.perf_counter()
        (last,) = deque(stream, maxlen=1)
        seconds[name] = (time.perf_counter() - began) * count / len(steps)
    return seconds, last


def _device_seconds(config: Config, examples: Examples, batch: Any, count: int) -> dict[str, float]:
    import jax

    from kitlib.engine.step import TrainingStep
    from kitlib.hardware.mesh import Placement
    from kitlib.models.backbones import backbone_of

    placement = Placement(current())
    blueprint = examples.blueprint(config, backbone_of(config).architecture)
    step = TrainingStep(blueprint, precision_on(config, current()), placement)
    say("Compiling the training step. A large backbone takes minutes.")
    compiled, state = step.compiled, step.prediction.place(step.initial_state())
    on_devices, rate = placement.split(batch), placement.place(np.array(0, np.float32))

    def compute() -> None:
        nonlocal state
        state, loss = compiled(state, on_devices, rate)
        loss.block_until_ready()

    transfer = _time(lambda: jax.block_until_ready(placement.split(batch)), count)
    return {"transfer": transfer, "compute": _time(compute, count)}


def _time(action: Callable[[], object], count: int) -> float:
    timeit(action, number=_WARM_UP)
    return timeit(action, number=count)
