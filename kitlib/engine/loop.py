"""The training loop. For each fold: restore, run the epochs, validate, save, predict."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kitlib._display import progress
from kitlib._errors import KitError
from kitlib.config import schedule
from kitlib.config.config import shape_of
from kitlib.config.footprint import GIB, size_of
from kitlib.data.records.records import Records
from kitlib.engine.evaluation import Evaluator
from kitlib.engine.prediction import IN_FLIGHT
from kitlib.engine.reporting import Reporter, diverged
from kitlib.engine.start import StartingWeights
from kitlib.engine.step import State, TrainingStep, Weights, changing, evaluated, kept, with_frozen
from kitlib.hardware.clock import CHECKED_EVERY, Budget
from kitlib.hardware.hosts import is_leader, say
from kitlib.hardware.memory import device_memory
from kitlib.hardware.mesh import to_host
from kitlib.inputs.batches import TrainingBatches
from kitlib.inputs.examples import Examples, fold_name
from kitlib.inputs.feeder import Feeder
from kitlib.inputs.metadata import Encoder
from kitlib.inputs.pipeline import check_room, decode_ahead, training_batches
from kitlib.inputs.readers import record_pixels
from kitlib.store.fold import Checkpoint, FoldFolder, Trained
from kitlib.store.saver import Saver


@dataclass(frozen=True)
class Progress:
    """All that a fold needs to go on, on the host."""

    history: list[dict[str, Any]]
    state: State
    best: Weights | None = None

    def save(self, stored: FoldFolder) -> None:
        parts = changing(self.state), self.best, self.state.get("frozen")
        stored.save_checkpoint(Checkpoint(self.history, *map(jax.tree.leaves, parts)))

    def restored(self, saved: Checkpoint) -> "Progress":
        def like(tree: Any, leaves: Sequence[np.ndarray]) -> Any:
            if [leaf.shape for leaf in leaves] != [leaf.shape for leaf in jax.tree.leaves(tree)]:
                raise KitError(
                    "The checkpoint does not fit this model. Pass the functions that it began with."
                )
            return jax.tree.unflatten(jax.tree.structure(tree), leaves)

        state = like(changing(self.state), saved.state)
        if "frozen" in self.state:
            state["frozen"] = like(self.state["frozen"], saved.frozen)
        return Progress(saved.history, state, like(state["weights"], saved.best) if saved.best else None)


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
        self.config, self.higher = self.step.config, self.examples.metric.higher_is_better
        self.pixels = record_pixels([*self.examples.records, *filter(None, [self.test])], self.config)
        self.evaluator = Evaluator(self.step, self.examples, self.test, self.pixels, self.budget)

    def run(self, folds: list[int]) -> None:
        hardware, read = self.step.placement.hardware, self.saver.read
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
        config, step, fold = self.config, self.step, batches.fold
        self.reporter.fold(batches)
        self.budget.require()
        so_far, encoder = self._restored(batches)

        # To the fold's end, so that the next epoch's batches are ready when a validation ends.
        steps = range(len(so_far.history) * batches.steps, config.epochs * batches.steps)
        metadata, own = encoder.encode(self.examples.metadata), step.placement.own_rows(batches.size)
        on_host = training_batches(batches, self.pixels, metadata, own, steps)
        feeder = Feeder(step.placement.split(batch) for batch in on_host)
        with feeder, ThreadPoolExecutor(1) as copier:
            step.compile(self.saver.folder.compiled, meanwhile=partial(decode_ahead, self.pixels))
            state = step.prediction.place(so_far.state)
            while not schedule.is_over(config, so_far.history, self.higher):
                state, row = self._run_epoch(batches, state, feeder, so_far.history)
                so_far = replace(so_far, state={**so_far.state, **dict.fromkeys(changing(state))})
                copying = self._copy_to_host(changing(state), copier)  # While the devices validate.
                if batches.validation_calls(len(so_far.history)):
                    row |= self.evaluator.validate(evaluated(state), encoder, batches)
                so_far = Progress([*so_far.history, row], so_far.state | copying.result(), so_far.best)
                del copying  # Or it would hold this copy while the next is made.
                is_best = schedule.best_epoch(config, so_far.history, self.higher) == row["epoch"]
                if config.best_epoch and is_best:
                    so_far = replace(so_far, best=kept(so_far.state))
                self.saver.save(fold, so_far.save, checkpoint=True)
                self.reporter.epoch(row, config.epochs, self.examples.metric.name)

        epoch = config.best_epoch and schedule.best_epoch(config, so_far.history, self.higher)
        result = Trained(so_far.history, epoch or len(so_far.history), encoder, batches.scale)
        weights = with_frozen(so_far.best or kept(so_far.state), so_far.state)
        arrays = step.stored_weights(weights)
        self.saver.save(fold, partial(FoldFolder.save_trained, result=result, weights=arrays))
        return result, weights

    def _check_size(self, folds_left: int) -> None:
        """Refuse a state that the devices or the disks cannot hold."""
        hardware, state = self.step.placement.hardware, self.step.state_shapes()
        footprint = self.step.footprint(hardware.replicas * hardware.cores_per_replica)
        if folds_left and (limit := device_memory()) and (objection := footprint.objection(limit)):
            raise KitError(f"The model does not fit. {objection}")
        checkpoint = size_of(jax.tree.leaves([changing(state), self.config.best_epoch * [kept(state)]]))
        lasting = folds_left * size_of(footprint.weights) + size_of(jax.tree.leaves(state.get("frozen")))
        self.is_large = self.config.shard or checkpoint > GIB
        if folds_left:
            self.saver.find_room(checkpoint, lasting)

    def _restored(self, batches: TrainingBatches) -> tuple[Progress, Encoder]:
        first_weights, encoder = self.start.of_fold(self.step, batches.fold, batches.training_rows)
        so_far = Progress([], self.step.initial_state(batches.fold, first_weights, batches.steps))
        if checkpoint := self.saver.read(batches.fold, FoldFolder.load_checkpoint):
            so_far = so_far.restored(checkpoint)
            say(f"Resuming after epoch {len(so_far.history)}.")
            self.budget.recall_step(so_far.history[-1]["seconds"] / batches.steps)
        return so_far, encoder

    def _copy_to_host(self, state: State, copier: ThreadPoolExecutor) -> Future[State]:
        """A large state waits until the one before it is written and gone. Keras holds another copy."""
        if self.is_large:
            self.saver.wait()
        copying = copier.submit(to_host, state)
        if self.is_large:  # Hosts must gather and validate in one order.
            copying.result()
        return copying

    def _run_epoch(
        self, batches: TrainingBatches, state: State, feeder: Feeder, history: schedule.History
    ) -> tuple[State, dict[str, Any]]:
        """The new state and the epoch's row of the history."""
        epoch, calls = len(history), batches.validation_calls(len(history))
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
    with bar, ExitStack() as tracing:
        batch = feeder.next()  # Before the clock starts: a new pipeline needs a moment to fill.
        if trace is not None:
            tracing.enter_context(jax.profiler.trace(trace))
        began, starved = time.perf_counter(), feeder.starved_seconds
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
    count, rate = to_host(itemgetter(step.updater.count_index, step.updater.rate_index)(state["optimizer"]))
    return state, {
        "step": int(count),
        "learning_rate": float(rate),
        "loss": float(np.mean(losses)),
        "seconds": seconds,
        "images_per_second": len(rates) * step.prediction.batch / seconds,
        "input_wait": (feeder.starved_seconds - starved) / seconds,
    }
