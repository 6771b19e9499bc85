"""Finding a form of a step that fits in a device's memory, by the compiler's count, before it runs."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax

from kitlib.config.config import Config
from kitlib.engine.compile_cache import compile_once
from kitlib.hardware import memory
from kitlib.hardware.devices import Hardware
from kitlib.hardware.hosts import on_leader, say
from kitlib.hardware.memory import HEADROOM, OutOfMemory, in_words


class Attempt(NamedTuple):
    """A step, and the bytes that it takes on a device. A TPU's compiler refuses one that is too large."""

    compiled: jax.stages.Compiled | None
    needed: float

    def within(self, limit: float) -> jax.stages.Compiled | None:
        return self.compiled if self.needed <= limit else None

    def against(self, limit: int) -> str:
        size = in_words(self.needed) if math.isfinite(self.needed) else "more than all"
        return f"{size} of each device's {in_words(limit)}"


def attempt(lowered: jax.stages.Lowered, hardware: Hardware) -> Attempt:
    try:
        compiled = compile_once(lowered, hardware)
    except jax.errors.JaxRuntimeError as error:
        if not (memory.is_exhausted(error) and memory.device_memory()):
            raise
        return Attempt(None, memory.bytes_needed(str(error)) or math.inf)
    return Attempt(compiled, memory.bytes_taken(compiled))


def fitted_training(
    first: Attempt, attempt_with: Callable[[bool, int], Attempt], config: Config, state: int
) -> jax.stages.Compiled:
    """The first attempt or, with remat="auto" and too little room, one that recomputes its activations.

    `attempt_with` takes `remat` and the micro-batch. `state` is the bytes that no smaller batch would save.
    """
    limit = memory.device_memory()
    if compiled := first.within(_room(limit)):
        return compiled
    assert limit
    micro_batch = config.micro_batch_size or config.batch_size
    best = first
    if config.remat == "auto":
        best = min(first, attempt_with(True, micro_batch), key=lambda tried: tried.needed)
    if compiled := best.within(limit):
        if best is not first:
            needs = f"{first.against(limit)}. With remat, it takes {in_words(best.needed)}"
            say(f"A training step would take {needs}, so that is turned on.")
        return compiled

    say("The step does not fit. Looking for a setting that does.")
    smallest = best if config.remat else attempt_with(True, micro_batch)
    settings = [] if config.remat else ["remat=True"]
    while not smallest.within(limit) and micro_batch > 1:
        share = (HEADROOM * limit - state) / max(smallest.needed - state, 1)
        micro_batch = _smaller_divisor(config.batch_size, micro_batch, share)
        smallest = attempt_with(True, micro_batch)
    if micro_batch != (config.micro_batch_size or config.batch_size):
        settings.append(f"micro_batch_size={micro_batch}")
    if smallest.within(limit):
        remedy = f"Set {' and '.join(settings)}: the step then takes {in_words(smallest.needed)}."
    else:
        remedy = (
            f"Even with remat and micro_batch_size=1, it takes {smallest.against(limit)}. Use a smaller size "
            "or backbone, a larger freeze_blocks or, on several devices, shard=True."
        )
    raise OutOfMemory(
        f"A training step with batch_size={config.batch_size} at {config.size} px does not fit: it takes "
        f"{best.against(limit)}. {remedy}"
    )


def fitted_prediction(
    first: Attempt, attempt_with: Callable[[int], Attempt], images: int, weights: int, beside: int
) -> jax.stages.Compiled:
    """The first attempt, or one that takes each replica's `images` a few at a time.

    `attempt_with` takes how many. `weights` is their bytes, and `beside` those that will join them.
    """
    limit = memory.device_memory()
    room = _room(limit) - beside
    at_a_time = images
    tried = first
    while not tried.within(room) and at_a_time > 1:
        share = (room - weights) / max(tried.needed - weights, 1)
        at_a_time = _smaller_divisor(images, at_a_time, share)
        tried = attempt_with(at_a_time)
    if compiled := tried.within((limit or math.inf) - beside):
        return compiled
    assert limit
    raise OutOfMemory(
        f"Prediction does not fit: even one image at a time takes {tried.against(limit - beside)}. Use a "
        "smaller size or backbone or, on several devices, shard=True."
    )


def _room(limit: int | None) -> float:
    """What a step can safely take. Every host gets the same answer, since all must compile the same step."""
    return HEADROOM * limit - on_leader(memory.in_use) if limit else math.inf


def _smaller_divisor(whole: int, last: int, share: float) -> int:
    """The largest divisor of `whole` below `last` that is at most that share of it. 0 is for no estimate."""
    most = min(int(last * (share or 0.5)), last - 1)
    return max((size for size in range(1, most + 1) if whole % size == 0), default=1)
