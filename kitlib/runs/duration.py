"""`epochs="auto"`: as much training as ends in time, from a few timed steps."""

import math
import time
from contextlib import closing

import numpy as np

from kitlib._errors import KitError
from kitlib.config.config import MOST_EPOCHS, Config
from kitlib.data.records.records import Records
from kitlib.data.tables.table import take
from kitlib.hardware.clock import MOST_TIMED_CALLS, duration, seconds_of
from kitlib.hardware.devices import current
from kitlib.hardware.hosts import on_leader, say
from kitlib.hardware.memory import explaining_memory
from kitlib.inputs.batches import TrainingBatches
from kitlib.inputs.examples import Examples
from kitlib.inputs.metadata import Encoder
from kitlib.inputs.pipeline import training_batches
from kitlib.inputs.readers import record_pixels

_SAFETY = 1.2
_TIMED_PREDICTIONS = 4
_BYTES_A_SECOND = 200e6  # Of a checkpoint, to a slow disk.
# For scores and small files.
_EPOCH_SECONDS = 0.1
_FOLD_SECONDS = 1
_CLOSING_SECONDS = 4
_FEW_EPOCHS = 4  # Below this, rounding down to whole passes would waste much of the time.


@explaining_memory("Training")
def length_within(
    config: Config,
    examples: Examples,
    test: Records | None,
    folds: list[int],
    seconds: float,
    most: int = MOST_EPOCHS,
) -> Config:
    """With the epochs that end within `seconds` from now, with every fold's predictions."""
    deadline = time.monotonic() + seconds
    least = max(config.freeze_epochs, math.floor(config.warmup_epochs or 0)) + 1
    shortest = config.replace(epochs=least)
    plans = [TrainingBatches(shortest, examples, fold, current().replicas) for fold in folds]
    step, call, saving, starting = _timed(shortest, examples, plans[0]) if seconds > 0 else (1, 1, 1, 1)

    # What is spent once, however many epochs there are.
    last_calls = sum(
        plan.work(least, len(test or ()))[1] + plan.validation_calls(least - 1) for plan in plans
    )
    left = (deadline - time.monotonic() - starting - _CLOSING_SECONDS) / _SAFETY
    left -= last_calls * call + len(folds) * (_FOLD_SECONDS + saving)

    # What each epoch takes, over all folds.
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
    of_size = f" of {found.epoch_size:,} examples" if found.epoch_size else ""
    say(f"A step takes {step:.3f} s, so there is time for {found.epochs:,} epoch(s){of_size}.")
    return found


def _timed(config: Config, examples: Examples, batches: TrainingBatches) -> tuple[float, float, float, float]:
    """The seconds of a step, of a prediction call, of a checkpoint, and of building the model again."""
    import jax

    from kitlib.engine.prediction import Predictor
    from kitlib.engine.start import StartingWeights
    from kitlib.engine.step import TrainingStep

    began = time.monotonic()
    start = StartingWeights(config, examples)
    thawed = config.replace(freeze_epochs=0)  # Steps after a thaw are the slower ones.
    step = TrainingStep.on_this_machine(start.blueprint(thawed))
    encoder = Encoder.fit(examples.metadata, examples.metadata_sizes)
    _ = step.compiled, step.prediction.compiled
    state = step.prediction.place(step.initial_state())
    pixels = record_pixels(examples.records, config, cache=False)
    starting = time.monotonic() - began
    saving = sum(leaf.nbytes for leaf in jax.tree.leaves(state.without_frozen())) / _BYTES_A_SECOND

    metadata = encoder.encode(examples.metadata)
    own_rows = step.placement.own_rows(batches.size)
    feed = training_batches(batches, pixels, metadata, own_rows, range(MOST_TIMED_CALLS + 1))
    with closing(feed):
        state, step_seconds = step.timed(state, map(step.placement.split, feed))

    cases = examples.index.cases[: len(examples.table)]
    rows = np.flatnonzero(np.isin(cases, np.arange(batches.size)))
    predictor = Predictor(step.prediction, pixels, rows, take(examples.table, rows), views=1)
    member = (state.evaluated(), encoder.encode(examples.metadata.iloc[rows]))
    call_seconds = seconds_of(lambda: predictor.predict([member]), _TIMED_PREDICTIONS) / predictor.calls
    return step_seconds, call_seconds, saving, starting
