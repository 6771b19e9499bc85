"""The training loop. For each fold: restore, run the epochs, validate, save, predict."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kitlib._display import progress
from kitlib._errors import KitError, warn
from kitlib.config import schedule
from kitlib.data.records.records import Records
from kitlib.data.tables.table import label_matrix, task_of
from kitlib.engine.compile_cache import compilation_cache_in
from kitlib.engine.prediction import IN_FLIGHT, Member, Predictor
from kitlib.engine.start import StartingWeights
from kitlib.engine.step import State, TrainingStep, Weights, explaining_memory, mean_loss
from kitlib.hardware.clock import Budget
from kitlib.hardware.devices import current
from kitlib.hardware.hosts import is_leader, on_leader, say
from kitlib.hardware.mesh import Placement, to_host
from kitlib.inputs.batches import TrainingBatches
from kitlib.inputs.examples import Examples, fold_name
from kitlib.inputs.feeder import Feeder
from kitlib.inputs.metadata import Encoder
from kitlib.inputs.pipeline import INPUT_REMEDY, training_batches
from kitlib.inputs.readers import RecordImages
from kitlib.store.fold import Checkpoint, FoldFolder, FoldResult
from kitlib.store.folder import RunFolder, write_history
from kitlib.store.manifest import Manifest, fingerprint
from kitlib.tasks.metrics import score_matrix

_STARVED_SHARE, _STARVED_SECONDS = 0.25, 1.0
_CHECKED_EVERY = 16  # Steps or prediction calls between looks at the clock.


@dataclass
class Loop:
    """The folds of one call, which share its compiled steps and its cached images."""

    manifest: Manifest
    examples: Examples
    test: Records | None
    start: StartingWeights
    folder: RunFolder
    budget: Budget
    tensorboard: bool
    trace: Path | None

    def train(self, folds: list[int]) -> None:
        self.config, hardware = self.manifest.config, current()
        plans = [TrainingBatches(self.config, self.examples, fold, hardware.replicas) for fold in folds]
        self.budget.require()
        done = on_leader(lambda: [len(self.folder.fold(fold).history()) for fold in folds])
        work = (plan.work(epochs, len(self.test or ())) for plan, epochs in zip(plans, done, strict=True))
        self.budget.to_project = tuple(np.sum(list(work), axis=0).tolist())
        self.step = TrainingStep(self.manifest, self.manifest.precision, Placement(hardware))
        self.start.load_shared(self.step.network)
        self.images = RecordImages(self.examples.records)
        self.test_images = RecordImages([self.test] if self.test else [])
        self._warned = False
        with compilation_cache_in(self.folder.compiled):
            for batches in plans:
                say(_fold_line(batches, self.examples, hardware.replicas))
                self.budget.require()
                self.train_fold(batches)

    def train_fold(self, batches: TrainingBatches) -> None:
        config, step, stored = self.config, self.step, self.folder.fold(batches.fold)
        encoder = self.start.load_fold(step.network, batches.fold, batches.training_rows)
        metadata = encoder.encode(self.examples.metadata)
        history, host_state, best = self._restore(on_leader(stored.load_checkpoint), batches)
        state = step.placement.replicate(host_state)
        rows = batches.validation_rows
        validation = (
            Predictor(step.prediction, self.images, rows, self.examples.ids, 1) if len(rows) else None
        )
        step.compile()

        # To the fold's end, so that the next epoch's batches are ready when a validation ends.
        steps = range(len(history) * batches.steps, config.epochs * batches.steps)
        on_host = training_batches(
            batches, self.images, metadata, step.placement.own_rows(batches.size), steps
        )
        with Feeder(step.placement.split(batch) for batch in on_host) as feeder:
            while not schedule.is_over(config, history):
                due = validation if schedule.validates(config, len(history)) else None
                state, row = self._run_epoch(batches, state, feeder, history, due.calls if due else 0)
                if due:
                    row |= self._validate(due, (_evaluated(state), metadata), rows)
                history = [*history, row]
                began, host_state = time.perf_counter(), to_host(state)
                if config.best_epoch and schedule.best_epoch(config, history) == row["epoch"]:
                    best = _evaluated(host_state)
                checkpoint = Checkpoint(history, jax.tree.leaves(host_state), jax.tree.leaves(best))
                on_leader(partial(self._save, stored, checkpoint))
                self.budget.save_seconds = time.perf_counter() - began
                say(_epoch_line(row, config.epochs, config.metric))
        del state

        weights = best or _evaluated(host_state)
        predictions = self._predict(step.placement.replicate(weights), encoder, rows)
        epoch = schedule.best_epoch(config, history) if config.best_epoch else None
        result = FoldResult(history, epoch or len(history), encoder, predictions)
        on_leader(partial(stored.finish, result, step.stored_weights(weights)))

    def _restore(
        self, checkpoint: Checkpoint | None, batches: TrainingBatches
    ) -> tuple[list[dict[str, Any]], State, Weights | None]:
        """The history, the state and the best weights so far."""
        state = self.step.initial_state()
        if checkpoint is None:
            return [], state, None
        if [leaf.shape for leaf in checkpoint.state] != [leaf.shape for leaf in jax.tree.leaves(state)]:
            raise KitError(
                "The checkpoint does not fit this model. Pass the backbone function that the run began with."
            )
        say(f"Resuming after epoch {len(checkpoint.history)}.")
        self.budget.step_seconds = (
            self.budget.step_seconds or checkpoint.history[-1]["seconds"] / batches.steps
        )
        best = _shaped_like(state["weights"], checkpoint.best) if checkpoint.best else None
        return checkpoint.history, _shaped_like(state, checkpoint.state), best

    def _run_epoch(
        self, batches: TrainingBatches, state: State, feeder: Feeder, history: schedule.History, calls: int
    ) -> tuple[State, dict[str, Any]]:
        """The new state and the epoch's row of the history. `calls` is the validation that must follow."""

        def on_timing(seconds: float, steps: int) -> None:
            self.budget.timed_step(seconds)
            self.budget.require(steps, calls)

        self.budget.require(batches.steps, calls)
        rates = schedule.epoch_rates(self.config, batches.size, batches.steps, len(history), history)
        row = {"fold": batches.fold, "epoch": len(history) + 1, "val_loss": None, "val_score": None}
        title = f"{fold_name(batches.fold)}, epoch {row['epoch']}"
        state, measured = train_epoch(self.step, state, feeder, rates, title, on_timing, self.trace)
        self.trace = None
        self.budget.timed_step(measured["seconds"] / batches.steps)
        share = measured["input_wait"]
        if share > _STARVED_SHARE and share * measured["seconds"] > _STARVED_SECONDS and not self._warned:
            self._warned = True
            warn(
                f"Input is the bottleneck: the devices waited for it {share:.0%} of {title}. "
                f"{INPUT_REMEDY} See kit.diagnose."
            )
        return state, {**row, **measured}

    def _validate(self, predictor: Predictor, member: Member, rows: np.ndarray) -> dict[str, float]:
        task, table = self.step.task, self.examples.table
        logits = self._outputs(predictor, member, lambda logits: logits)
        arrays = [self.examples.labels[rows], logits.astype(np.float32), np.ones((len(rows), 1), np.float32)]
        if callable(self.config.loss):
            arrays = [jax.numpy.asarray(array) for array in arrays]
        scored = task.scored(task.activate(logits))
        return {
            "val_loss": float(mean_loss(self.config, task, *arrays)),
            "val_score": score_matrix(label_matrix(table)[rows], scored, self.config.metric, task_of(table)),
        }

    def _save(self, stored: FoldFolder, checkpoint: Checkpoint) -> None:
        # Only now that there is work to keep, so that a call which fails at the start binds `out` to nothing.
        if not self.folder.exists:
            self.folder.create(self.manifest, self.examples.table, fingerprint(self.examples, self.test))
        stored.save_checkpoint(checkpoint)
        write_history(self.folder, self.tensorboard)

    def _predict(self, weights: Weights, encoder: Encoder, held_out: np.ndarray) -> dict[str, np.ndarray]:
        """The fold's own rows and the test set, in all views."""
        step, task, views = self.step.prediction, self.step.task, self.config.tta
        sets = (
            {"oof": (self.images, held_out, self.examples.ids, self.examples.metadata)}
            if len(held_out)
            else {}
        )
        if test := self.test:
            sets["test"] = (self.test_images, np.arange(len(test)), test.ids, test.table.frame)
        self.budget.require(calls=views * sum(-(-len(rows) // step.batch) for _, rows, _, _ in sets.values()))
        predictions: dict[str, np.ndarray] = {}
        for name, (images, rows, ids, metadata) in sets.items():
            predictor = Predictor(step, images, rows, ids, views)
            outputs = self._outputs(predictor, (weights, encoder.encode(metadata)), task.activate)
            predictions |= {name: task.scored(outputs), f"{name}_ids": ids[rows].astype(str)}
        return predictions

    def _outputs(
        self, predictor: Predictor, member: Member, activation: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        began = time.perf_counter()

        def on_call(done: int) -> None:
            if done % _CHECKED_EVERY == 0:
                self.budget.call_seconds = (time.perf_counter() - began) / done
                self.budget.require(calls=predictor.calls - done)

        outputs = predictor.predict([member], activation, on_call)[0]
        self.budget.call_seconds = (time.perf_counter() - began) / predictor.calls
        if not np.isfinite(outputs).all():
            raise _diverged("The model's predictions are NaN")
        return outputs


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
                raise _diverged(f"The loss became {losses[-1]} at step {len(losses)} of {title}")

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
                if number % _CHECKED_EVERY == 0:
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


def _diverged(what: str) -> KitError:
    return KitError(
        f"{what}, so the run has stopped. Earlier epochs are saved. "
        "Lower learning_rate or set clip_norm, check any loss function of your own, and start in a new `out`."
    )


def _evaluated(state: State) -> Weights:
    return state["average" if "average" in state else "weights"]


def _shaped_like(tree: Any, leaves: list[np.ndarray]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def _epoch_line(row: Mapping[str, Any], epochs: int, metric: str) -> str:
    scores = (
        ""
        if row["val_score"] is None
        else f"  val_loss {row['val_loss']:.4f}  {metric} {row['val_score']:.4f}"
    )
    return (
        f"  epoch {row['epoch']}/{epochs}  loss {row['loss']:.4f}{scores}  "
        f"{row['images_per_second']:,.0f} images/s, {row['input_wait']:.0%} waiting for input"
    )


def _fold_line(batches: TrainingBatches, examples: Examples, replicas: int) -> str:
    config = batches.config
    rule = "" if config.learning_rate else f" (1.25e-6 × {batches.size})"
    line = (
        f"{fold_name(batches.fold).capitalize()}: steps_per_epoch = {batches.epoch_size} // "
        f"({config.batch_size} × {replicas}) = {batches.steps}, "
        f"peak learning rate {schedule.peak_rate(config, batches.size):.3g}{rule}"
    )
    return "\n  ".join([line, *examples.describe_external(batches.training_rows)])
