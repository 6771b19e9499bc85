"""The training loop. For each fold: restore, run the epochs, validate, save, predict."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from kitlib._display import progress
from kitlib._errors import KitError
from kitlib.config import schedule
from kitlib.config.config import shape_of
from kitlib.config.footprint import size_of
from kitlib.data.records.records import Records
from kitlib.engine.evaluation import Evaluator
from kitlib.engine.prediction import IN_FLIGHT
from kitlib.engine.reporting import Reporter, diverged, overflowed
from kitlib.engine.start import StartingWeights
from kitlib.engine.state import TrainState, Weights
from kitlib.engine.step import TrainingStep
from kitlib.hardware.clock import CHECKED_EVERY, Budget
from kitlib.hardware.hosts import is_leader, say
from kitlib.hardware.memory import GIB, device_memory
from kitlib.hardware.mesh import to_host
from kitlib.inputs.batches import TrainingBatches
from kitlib.inputs.examples import Examples, fold_name
from kitlib.inputs.feeder import Feeder
from kitlib.inputs.metadata import Encoder
from kitlib.inputs.pipeline import check_room, decode_ahead, training_batches
from kitlib.inputs.readers import record_pixels
from kitlib.store.fold import Checkpoint, FoldFolder, Trained
from kitlib.store.saver import Saver

_Tree = TypeVar("_Tree")
_MOST_OVERFLOWS = 16  # Losses in a row that are not finite, in float16.


@dataclass
class Progress:
    """All that a fold needs to go on, on the host."""

    history: list[dict[str, Any]]
    state: TrainState
    best: Weights | None = None

    def checkpoint(self) -> Checkpoint:
        changing = jax.tree.leaves(self.state.without_frozen())
        return Checkpoint(self.history, changing, jax.tree.leaves(self.best), self.state.frozen)

    def restore(self, saved: Checkpoint) -> None:
        changing = _shaped_like(self.state.without_frozen(), saved.state)
        frozen = _shaped_like(self.state.frozen, saved.frozen)
        self.history = saved.history
        self.state = replace(changing, frozen=frozen)
        self.best = _shaped_like(changing.weights, saved.best) if saved.best else None


def _shaped_like(tree: _Tree, leaves: Sequence[np.ndarray]) -> _Tree:
    if [leaf.shape for leaf in leaves] != [leaf.shape for leaf in jax.tree.leaves(tree)]:
        raise KitError("The checkpoint does not fit this model. Pass the functions that it began with.")
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


@dataclass
class Loop:
    """The folds of one call, which share its compiled steps and its decoded images."""

    step: TrainingStep
    examples: Examples
    test: Records | None
    start: StartingWeights
    saver: Saver
    budget: Budget
    reporter: Reporter
    trace: Path | None

    def __post_init__(self) -> None:
        self.config = self.step.config
        self.higher = self.examples.metric.higher_is_better
        sets = [*self.examples.records, self.test] if self.test else self.examples.records
        self.pixels = record_pixels(sets, self.config)
        self.evaluator = Evaluator(self.step, self.examples, self.test, self.pixels, self.budget)

    def run(self, folds: list[int]) -> None:
        hardware = self.step.placement.hardware
        read = self.saver.read
        plans = {fold: TrainingBatches(self.config, self.examples, fold, hardware.replicas) for fold in folds}
        check_room(self.step.prediction.batch // hardware.hosts, shape_of(self.config))
        self._check_size(sum(not read(fold, lambda stored: stored.trained) for fold in folds))
        done = {fold: len(read(fold, FoldFolder.history)) for fold in folds}
        self.budget.expect(plan.work(done[fold], len(self.test or ())) for fold, plan in plans.items())
        for fold, batches in plans.items():
            if read(fold, lambda stored: stored.trained):
                result = read(fold, FoldFolder.result)
                weights = self.step.weights_from(read(fold, FoldFolder.weights), self.saver.folds[fold].path)
            else:
                result, weights = self.train_fold(batches)
            predictions = self.evaluator.predict(weights, result, batches.validation_rows)
            self.saver.save(fold, partial(FoldFolder.save_predictions, predictions=predictions))

    def train_fold(self, batches: TrainingBatches) -> tuple[Trained, Weights]:
        config = self.config
        step = self.step
        self.reporter.fold(batches)
        self.budget.require()
        so_far, encoder = self._restored(batches)

        # To the fold's end, so that the next epoch's batches are ready when a validation ends.
        steps = range(len(so_far.history) * batches.steps, config.epochs * batches.steps)
        metadata = encoder.encode(self.examples.metadata)
        own_rows = step.placement.own_rows(batches.size)
        on_host = training_batches(batches, self.pixels, metadata, own_rows, steps)
        feeder = Feeder(step.placement.split(batch) for batch in on_host)
        with feeder, ThreadPoolExecutor(1) as copier:
            step.compile(self.saver.folder.compiled, meanwhile=partial(decode_ahead, self.pixels))
            state = step.prediction.place(so_far.state)
            while not schedule.is_over(config, so_far.history, self.higher):
                state, row = self._run_epoch(batches, state, feeder, so_far.history)
                so_far.state = so_far.state.only_frozen()  # The last copy goes before the next is made.
                copying = self._copy_to_host(state.without_frozen(), copier)  # While the devices validate.
                if batches.validation_calls(len(so_far.history)):
                    row |= self.evaluator.validate(state.evaluated(), encoder, batches)
                so_far.state = replace(copying.result(), frozen=so_far.state.frozen)
                del copying  # Or it would hold this copy while the next is made.
                self._finish_epoch(batches.fold, so_far, row)

        best_epoch = config.best_epoch and schedule.best_epoch(config, so_far.history, self.higher)
        result = Trained(so_far.history, best_epoch or len(so_far.history), encoder, batches.scale)
        weights = so_far.state.whole(so_far.best or so_far.state.kept)
        arrays = step.stored_weights(weights)
        self.saver.save(batches.fold, partial(FoldFolder.save_trained, result=result, weights=arrays))
        return result, weights

    def _finish_epoch(self, fold: int, so_far: Progress, row: dict[str, Any]) -> None:
        config = self.config
        so_far.history = [*so_far.history, row]  # A new list, since the saver may still be writing the last.
        if config.best_epoch and schedule.best_epoch(config, so_far.history, self.higher) == row["epoch"]:
            so_far.best = so_far.state.kept
        checkpoint = so_far.checkpoint()
        self.saver.save(fold, lambda stored: stored.save_checkpoint(checkpoint), checkpoint=True)
        self.reporter.epoch(row, config.epochs, self.examples.metric.name)

    def _check_size(self, folds_left: int) -> None:
        """Refuse a state that the devices or the disks cannot hold."""
        hardware = self.step.placement.hardware
        footprint = self.step.footprint(hardware.replicas * hardware.cores_per_replica)
        if folds_left and (limit := device_memory()) and (objection := footprint.objection(limit)):
            raise KitError(f"The model does not fit. {objection}")
        state = self.step.state_shapes()
        best = state.kept if self.config.best_epoch else None
        checkpoint = size_of(jax.tree.leaves([state.without_frozen(), best]))
        lasting = folds_left * size_of(footprint.weights) + size_of(state.frozen)
        self.is_large = self.config.shard or checkpoint > GIB
        if folds_left:
            self.saver.find_room(checkpoint, lasting)

    def _restored(self, batches: TrainingBatches) -> tuple[Progress, Encoder]:
        first_weights, encoder = self.start.of_fold(self.step, batches.fold, batches.training_rows)
        so_far = Progress([], self.step.initial_state(batches.fold, first_weights, batches.steps))
        if checkpoint := self.saver.read(batches.fold, FoldFolder.load_checkpoint):
            so_far.restore(checkpoint)
            say(f"Resuming after epoch {len(so_far.history)}.")
            self.budget.recall_step(so_far.history[-1]["seconds"] / batches.steps)
        return so_far, encoder

    def _copy_to_host(self, state: TrainState, copier: ThreadPoolExecutor) -> Future[TrainState]:
        """A large state waits until the one before it is written and gone. Keras holds another copy."""
        if self.is_large:
            self.saver.wait()
        copying = copier.submit(to_host, state)
        if self.is_large:  # Hosts must gather and validate in one order.
            copying.result()
        return copying

    def _run_epoch(
        self, batches: TrainingBatches, state: TrainState, feeder: Feeder, history: schedule.History
    ) -> tuple[TrainState, dict[str, Any]]:
        """The new state and the epoch's row of the history."""
        epoch = len(history)
        calls = batches.validation_calls(epoch)
        self.budget.require(batches.steps, calls)
        rates = schedule.epoch_rates(self.config, batches.size, batches.steps, epoch, history, self.higher)
        title = f"{fold_name(batches.fold)}, epoch {epoch + 1}"
        on_timing = partial(self.budget.timed_step, calls=calls)
        state, measured = train_epoch(self.step, state, feeder, rates, title, on_timing, self.trace)
        self.trace = None
        self.budget.timed_step(measured["seconds"] / batches.steps)
        row = {"fold": batches.fold, "epoch": epoch + 1, "val_loss": None, "val_score": None}
        return state, {**row, **measured}


def train_epoch(
    step: TrainingStep,
    state: TrainState,
    feeder: Feeder,
    rates: Sequence[float],
    title: str,
    on_timing: Callable[[float, int], None],
    trace: Path | None = None,
) -> tuple[TrainState, dict[str, float]]:
    """Take a step for each rate. `on_timing` hears the seconds per step and the steps left, now and then.

    The first steps are profiled into `trace`, if it is given.
    """
    compiled = step.compiled
    pending: deque[jax.Array] = deque()
    losses: list[float] = []
    scale_before = to_host(state.loss_scale)

    def collect(keep: int) -> None:
        while len(pending) > keep:
            losses.append(float(pending.popleft().addressable_data(0)))
            if scale_before is None and not math.isfinite(losses[-1]):
                raise diverged(f"The loss became {losses[-1]} at step {len(losses)} of {title}")
            if len(losses) >= _MOST_OVERFLOWS and not any(map(math.isfinite, losses[-_MOST_OVERFLOWS:])):
                raise overflowed(title)

    bar = progress(title, len(rates), "steps", shown=is_leader())
    with bar, ExitStack() as tracing:
        batch = feeder.next()  # Before the clock starts: a new pipeline needs a moment to fill.
        if trace is not None:
            tracing.enter_context(jax.profiler.trace(trace))
        began = time.perf_counter()
        starved = feeder.starved_seconds
        for number, rate in enumerate(rates, 1):
            state, loss = compiled(state, batch, step.placement.place(np.array(rate, np.float32)))
            pending.append(loss)
            collect(keep=IN_FLIGHT)
            bar.update()
            if number < len(rates):
                if number % CHECKED_EVERY == 0:
                    on_timing((time.perf_counter() - began) / len(losses), len(rates) - number)
                    tracing.close()
                batch = feeder.next(devices_idle=loss.is_ready)
        collect(keep=0)
    seconds = time.perf_counter() - began
    count = to_host(state.optimizer[step.updater.count_index])
    last_rate = to_host(state.optimizer[step.updater.rate_index])
    finite_losses = list(filter(math.isfinite, losses))
    skipped = {}
    if scale := to_host(state.loss_scale):
        if scale.factor < 1 or not finite_losses:  # Below 1, the scale would lose what it is there to keep.
            raise overflowed(title)
        skipped["skipped_steps"] = int(scale.skipped_steps - scale_before.skipped_steps)
    return state, {
        "step": int(count),
        "learning_rate": float(last_rate),
        "loss": float(np.mean(finite_losses)),
        "seconds": seconds,
        "images_per_second": len(rates) * step.prediction.batch / seconds,
        "input_wait": (feeder.starved_seconds - starved) / seconds,
        **skipped,
    }
