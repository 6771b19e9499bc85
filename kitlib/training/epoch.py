"""One epoch of steps, sent ahead of the devices and never waited for one by one."""

import math
import time
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kitlib._display import progress
from kitlib._errors import KitError
from kitlib._optional import tensorflow
from kitlib.runtime.hosts import is_leader
from kitlib.runtime.mesh import Placement, to_host
from kitlib.training.batches import TrainingBatches
from kitlib.training.feeder import Feeder
from kitlib.training.images import Images
from kitlib.training.pipeline import Pipeline
from kitlib.training.predictor import IN_FLIGHT
from kitlib.training.steps import State, TrainingStep, explaining_memory

_TIMED_EVERY = 16


def host_batches(
    batches: TrainingBatches, images: Images, metadata: Mapping[str, np.ndarray], own: slice, steps: range
) -> Generator[dict[str, Any], None, None]:
    """This host's rows of everything that the training step takes."""
    pipeline = Pipeline(batches.config, images, own)
    dataset = pipeline.training(batches, tensorflow().data.Dataset.range(steps.start, steps.stop))
    for step, pixels in zip(steps, pipeline.iterate(dataset, batches.rows, steps), strict=True):
        yield {"images": pixels, **jax.tree.map(lambda values: values[own], batches.inputs(step, metadata))}


def training_feeder(
    batches: TrainingBatches,
    images: Images,
    metadata: Mapping[str, np.ndarray],
    placement: Placement,
    epoch: int,
) -> Feeder:
    """Batches from `epoch` to the fold's end, so that the next epoch's are ready when validation ends."""
    steps = range(epoch * batches.steps, batches.config.epochs * batches.steps)
    on_host = host_batches(batches, images, metadata, placement.own_rows(batches.size), steps)
    return Feeder(placement.split(batch) for batch in on_host)


def train_epoch(
    step: TrainingStep,
    state: State,
    feeder: Feeder,
    rates: Sequence[float],
    title: str,
    on_timing: Callable[[float, int], None],
    trace: Path | None = None,
) -> tuple[State, dict[str, float]]:
    """Take a step for each rate. `on_timing` hears the seconds per step and the steps left, now and then.

    The first steps are profiled into `trace`, if it is given.
    """
    compiled = step.compiled
    pending: deque[jax.Array] = deque()
    losses: list[float] = []

    def collect(keep: int) -> None:
        while len(pending) > keep:
            losses.append(float(pending.popleft().addressable_data(0)))
            if not math.isfinite(losses[-1]):
                raise diverged(f"The loss became {losses[-1]} at step {len(losses)} of {title}")

    bar = progress(title, len(rates), "steps", shown=is_leader())
    with bar, explaining_memory(step.config), ExitStack() as tracing:
        batch = feeder.next()  # Before the clock starts: a new pipeline needs a moment to fill.
        if trace is not None:
            tracing.enter_context(jax.profiler.trace(trace))
        began, starved = time.perf_counter(), feeder.starved_seconds
        for number, rate in enumerate(rates, 1):
            state, loss = compiled(state, batch, step.placement.replicate(np.array(rate, np.float32)))
            pending.append(loss)
            collect(keep=IN_FLIGHT)
            bar.update()
            if number < len(rates):
                if number % _TIMED_EVERY == 0:
                    on_timing((time.perf_counter() - began) / len(losses), len(rates) - number)
                    tracing.close()
                batch = feeder.next(devices_idle=loss.is_ready)
        collect(keep=0)
    seconds = time.perf_counter() - began
    count, rate = to_host(
        [state["optimizer"][index] for index in (step.updater.count_index, step.updater.rate_index)]
    )
    return state, {
        "step": int(count),
        "learning_rate": float(rate),
        "loss": float(np.mean(losses)),
        "seconds": seconds,
        "images_per_second": len(rates) * step.prediction.batch / seconds,
        "input_wait": (feeder.starved_seconds - starved) / seconds,
    }


def diverged(what: str) -> KitError:
    return KitError(
        f"{what}, so the run has stopped. Earlier epochs are saved. "
        "Lower learning_rate or set clip_norm, check any loss function of your own, and start in a new `out`."
    )
