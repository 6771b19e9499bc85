"""`epochs="auto"`: as much training as ends in time, from a few timed steps."""

import math
import time
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kitlib._errors import KitError
from kitlib.config.config import MOST_EPOCHS, Config, precision_on
from kitlib.data.records.records import Records
from kitlib.data.tables.table import take
from kitlib.hardware.clock import duration
from kitlib.hardware.devices import current
from kitlib.hardware.hosts import on_leader, say
from kitlib.inputs.batches import TrainingBatches
from kitlib.inputs.examples import Examples
from kitlib.inputs.metadata import Encoder
from kitlib.inputs.pipeline import training_batches
from kitlib.inputs.readers import record_pixels
from kitlib.store.folder import RunFolder

_SAFETY = 1.2
_TIMED_SECONDS, _TIMED_STEPS = 3, 200  # Whichever comes first.
_LEAST_STEPS = 7
_BYTES_A_SECOND = 200e6  # Of a checkpoint, to a slow disk.
_EPOCH_SECONDS, _FOLD_SECONDS, _CLOSING_SECONDS = 0.1, 1, 4  # Scores and small files.
_FEW_EPOCHS = 4  # Below this, rounding down to whole passes would waste much of the time.


def stored_length(config: Config, folders: Sequence[RunFolder], overwrite: bool) -> dict[str, Any] | None:
    """The settings of length that an earlier call worked out, if there was one."""
    for folder in (one for whole in folders for one in (whole.draft, whole) if one.exists):
        stored = folder.manifest().config
        found = {"epochs": stored.epochs, "epoch_size": config.epoch_size or stored.epoch_size}
        if not overwrite or config.to_dict() | found == stored.to_dict():
            return found
    return None


def length_within(
    config: Config,
    examples: Examples,
    test: Records | None,
    folds: list[int],
    seconds: float,
    most: int = MOST_EPOCHS,
) -> Config:
    """With the epochs that end within `seconds` from now, with every fold's predictions."""
    deadline, replicas = time.monotonic() + seconds, current().replicas
    least = max(config.freeze_epochs, math.floor(config.warmup_epochs or 0)) + 1
    shortest = config.replace(epochs=least)
    plans = [TrainingBatches(shortest, examples, fold, replicas) for fold in folds]
    step, call, saving, starting = _timed(shortest, examples, plans[0]) if seconds > 0 else (1, 1, 1, 1)
    last_calls = sum(
        plan.work(least, len(test or ()))[1] + plan.validation_calls(least - 1) for plan in plans
    )
    left = (deadline - time.monotonic() - starting - _CLOSING_SECONDS) / _SAFETY
    left -= last_calls * call + len(folds) * (_FOLD_SECONDS + saving)
    validating = sum(plan.validation_calls(least - 1) for plan in plans) * call / config.validate_every
    between = validating + len(folds) * (_EPOCH_SECONDS + saving)
    training = sum(plan.steps for plan in plans) * step
    passes = on_leader(lambda: left / (training + between))
    found = config.replace(epochs=min(max(int(passes), least), most))
    if passes < max(least, min(most, _FEW_EPOCHS)) and config.epoch_size is None:
        epochs = max(math.ceil(passes), least)
        steps = on_leader(lambda: int((left / epochs - between) / step / len(folds)))
        if steps >= 1:
            found = config.replace(epochs=epochs, epoch_size=steps * plans[0].size)
    if passes < least and found.epoch_size == config.epoch_size:
        raise KitError(
            f'There is too little time for epochs="auto": {duration(max(seconds, 0))} is left for '
            f"{len(folds)} fold(s) and their predictions. Raise `hours`, train fewer `folds`, or lower "
            "`size` or `epoch_size`."
        )
    of = f" of {found.epoch_size:,} examples" if found.epoch_size else ""
    say(f"A step takes {step:.3f} s, so there is time for {found.epochs:,} epoch(s){of}.")
    return found


def _timed(config: Config, examples: Examples, batches: TrainingBatches) -> tuple[float, float, float, float]:
    """The seconds of a step, of a prediction call, of a checkpoint, and of building the model again."""
    import jax

    from kitlib.engine.prediction import Predictor
    from kitlib.engine.start import StartingWeights
    from kitlib.engine.step import TrainingStep, changing, evaluated
    from kitlib.hardware.mesh import Placement

    began, placement = time.monotonic(), Placement(current())
    start = StartingWeights(config, examples)
    # Steps after a thaw are the slower ones.
    blueprint = examples.blueprint(config.replace(freeze_epochs=0), start.backbone.architecture, start.head)
    step = TrainingStep(blueprint, precision_on(config, current()), placement)
    encoder = Encoder.fit(examples.metadata, examples.metadata_sizes)
    state, rate = step.initial_state(), placement.place(np.array(0, np.float32))
    saving = sum(leaf.nbytes for leaf in jax.tree.leaves(changing(state))) / _BYTES_A_SECOND
    state = step.prediction.place(state)
    pixels = record_pixels(examples.records, config, cache=False)
    compiled, _ = step.compiled, step.prediction.compiled
    starting = time.monotonic() - began
    own, metadata = placement.own_rows(batches.size), encoder.encode(examples.metadata)
    feed = training_batches(batches, pixels, metadata, own, range(_TIMED_STEPS + 1))

    def one_step() -> None:
        nonlocal state
        state, loss = compiled(state, placement.split(next(feed)), rate)
        loss.block_until_ready()

    step_seconds = _seconds_of(one_step)
    feed.close()
    rows = np.flatnonzero(np.isin(examples.index.cases[: len(examples.table)], np.arange(batches.size)))
    predictor = Predictor(step.prediction, pixels, rows, take(examples.table, rows), views=1)
    member = evaluated(state), encoder.encode(examples.metadata.iloc[rows])
    return (
        step_seconds,
        _seconds_of(lambda: predictor.predict([member]), 4) / predictor.calls,
        saving,
        starting,
    )


def _seconds_of(work: Callable[[], Any], most: int = _TIMED_STEPS) -> float:
    """The median, since the first steps share the cores with a pipeline that is filling."""
    work()
    seconds: list[float] = []
    while len(seconds) < min(most, _LEAST_STEPS) or (
        len(seconds) < most and on_leader(lambda: sum(seconds) < _TIMED_SECONDS)
    ):
        seconds.append(timeit.timeit(work, number=1))
    return float(np.median(seconds))
