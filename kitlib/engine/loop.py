"""The training loop. For each fold: restore, run the epochs, validate, save, predict."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kitlib._display import progress
from kitlib._errors import KitError, warn
from kitlib._functions import calling
from kitlib.config import schedule
from kitlib.data.records.records import Records
from kitlib.data.tables.table import take, task_of
from kitlib.engine.compile_cache import compilation_cache_in
from kitlib.engine.losses import mean_loss
from kitlib.engine.prediction import IN_FLIGHT, Member, Predictor
from kitlib.engine.start import StartingWeights
from kitlib.engine.step import State, TrainingStep, Weights, explaining_memory
from kitlib.hardware.clock import Budget
from kitlib.hardware.devices import current
from kitlib.hardware.hosts import is_leader, on_leader, say
from kitlib.hardware.mesh import Placement, to_host
from kitlib.inputs.batches import TrainingBatches
from kitlib.inputs.examples import Examples, fold_name
from kitlib.inputs.feeder import Feeder
from kitlib.inputs.pipeline import INPUT_REMEDY, decode_ahead, own_part, training_batches
from kitlib.inputs.readers import record_pixels
from kitlib.inputs.targets import predictions_of
from kitlib.scoring.intervals import score_table_rows
from kitlib.store.fold import Arrays, Checkpoint, FoldFolder, Trained
from kitlib.store.folder import RunFolder
from kitlib.store.manifest import Manifest, fingerprint
from kitlib.store.saver import Saver
from kitlib.tasks.metrics import metric_for

_STARVED_SHARE, _STARVED_SECONDS = 0.25, 1.0
_CHECKED_EVERY = 16  # Steps or prediction calls between looks at the clock.


@dataclass
class Loop:
    """The folds of one call, which share its compiled steps and its decoded images."""

    manifest: Manifest
    examples: Examples
    test: Records | None
    start: StartingWeights
    folder: RunFolder
    budget: Budget
    callbacks: Sequence[Callable[[dict[str, Any]], object]]
    tensorboard: bool
    trace: Path | None

    def run(self, folds: list[int]) -> None:
        self.metric = metric_for(self.manifest.config.metric, task_of(self.examples.table))
        self.config, self.stored = self.manifest.config, self.folder.folds(self.manifest)
        untrained = on_leader(lambda: [fold for fold in folds if not self.stored[fold].trained])
        plans = {
            fold: TrainingBatches(self.config, self.examples, fold, current().replicas) for fold in folds
        }
        self._prepare(plans, untrained)
        with Saver() as self.saver:
            for fold, batches in plans.items():
                if fold in untrained:
                    result, weights = self.train_fold(batches)
                else:
                    result, arrays = on_leader(self.stored[fold].result), on_leader(self.stored[fold].weights)
                    weights = self.step.weights_from(arrays, self.stored[fold].path)
                predictions = self._predict(weights, result, batches.validation_rows)
                self.saver.save(partial(self.stored[fold].save_predictions, predictions))

    def train_fold(self, batches: TrainingBatches) -> tuple[Trained, Weights]:
        config, step, stored, higher = (
            self.config,
            self.step,
            self.stored[batches.fold],
            self.metric.higher_is_better,
        )
        say(_fold_line(batches, self.examples, current().replicas))
        self.budget.require()
        first_weights, encoder = self.start.of_fold(step, batches.fold, batches.training_rows)
        metadata = encoder.encode(self.examples.metadata)
        history, host_state, best = self._restore(
            stored, step.initial_state(batches.fold, first_weights, batches.steps), batches
        )

        # To the fold's end, so that the next epoch's batches are ready when a validation ends.
        steps = range(len(history) * batches.steps, config.epochs * batches.steps)
        on_host = training_batches(
            batches, self.pixels, metadata, step.placement.own_rows(batches.size), steps
        )
        with (
            Feeder(step.placement.split(batch) for batch in on_host) as feeder,
            ThreadPoolExecutor(1) as copier,
        ):
            self._compile()
            state = step.placement.replicate(host_state)
            while not schedule.is_over(config, history, higher):
                state, row = self._run_epoch(batches, state, feeder, history)
                copying = copier.submit(to_host, state)  # While the devices validate.
                if len(batches.validation_rows) and schedule.validates(config, len(history)):
                    row |= self._validate(_evaluated(state), metadata, batches)
                history, host_state = [*history, row], copying.result()
                if config.best_epoch and schedule.best_epoch(config, history, higher) == row["epoch"]:
                    best = _evaluated(host_state)
                checkpoint = Checkpoint(history, jax.tree.leaves(host_state), jax.tree.leaves(best))
                self._save(partial(stored.save_checkpoint, checkpoint), checkpoint=True)
                self._report(row)

        epoch = schedule.best_epoch(config, history, higher) if config.best_epoch else None
        result, weights = (
            Trained(history, epoch or len(history), encoder, batches.scale),
            best or _evaluated(host_state),
        )
        self._save(partial(stored.save_trained, result, step.stored_weights(weights)))
        return result, weights

    def _restore(
        self, stored: FoldFolder, state: State, batches: TrainingBatches
    ) -> tuple[list[dict[str, Any]], State, Weights | None]:
        """The history, the state and the best weights so far."""
        if (checkpoint := on_leader(stored.load_checkpoint)) is None:
            return [], state, None
        if [leaf.shape for leaf in checkpoint.state] != [leaf.shape for leaf in jax.tree.leaves(state)]:
            raise KitError(
                "The checkpoint does not fit this model. Pass the functions that the run began with."
            )
        say(f"Resuming after epoch {len(checkpoint.history)}.")
        self.budget.step_seconds = (
            self.budget.step_seconds or checkpoint.history[-1]["seconds"] / batches.steps
        )
        best = _shaped_like(state["weights"], checkpoint.best) if checkpoint.best else None
        return checkpoint.history, _shaped_like(state, checkpoint.state), best

    def _run_epoch(
        self, batches: TrainingBatches, state: State, feeder: Feeder, history: schedule.History
    ) -> tuple[State, dict[str, Any]]:
        """The new state and the epoch's row of the history."""
        calls = schedule.validates(self.config, len(history)) * -(
            -len(batches.validation_rows) // batches.size
        )

        def on_timing(seconds: float, steps: int) -> None:
            self.budget.timed_step(seconds)
            self.budget.require(steps, calls)

        self.budget.require(batches.steps, calls)
        rates = schedule.epoch_rates(
            self.config, batches.size, batches.steps, len(history), history, self.metric.higher_is_better
        )
        row = {"fold": batches.fold, "epoch": len(history) + 1, "val_loss": None, "val_score": None}
        title = f"{fold_name(batches.fold)}, epoch {row['epoch']}"
        state, measured = train_epoch(self.step, state, feeder, rates, title, on_timing, self.trace)
        self.trace = None
        self.budget.timed_step(measured["seconds"] / batches.steps)
        return state, {**row, **measured}

    def _validate(
        self, weights: Weights, metadata: Mapping[str, np.ndarray], batches: TrainingBatches
    ) -> dict[str, float]:
        examples, task, rows = self.examples, self.step.task, batches.validation_rows
        predictor = Predictor(self.step.prediction, self.pixels, rows, examples.ids[rows], views=1)
        logits = self._outputs(
            predictor, (weights, own_part(metadata, rows)), lambda logits: logits[:, : task.outputs]
        )
        arrays: list[Any] = [
            batches.scale.apply(examples.labels[rows]),
            logits.astype(np.float32),
            np.ones((len(rows), 1), np.float32),
        ]
        if callable(self.config.loss):
            arrays = [jax.numpy.asarray(array) for array in arrays]
        pred = predictions_of(task, batches.scale, logits)
        return {
            "val_loss": float(mean_loss(self.config, task, *arrays)),
            "val_score": score_table_rows(
                take(examples.table, rows), pred, self.metric, self.config.case_pool
            ),
        }

    def _save(self, write: Callable[[], None], *, checkpoint: bool = False) -> None:
        def with_the_rest() -> None:
            # Only now that there is work to keep, so that a call which fails at the start binds `out` to
            # nothing.
            if not self.folder.exists:
                self.folder.create(self.manifest, self.examples.table, fingerprint(self.examples, self.test))
            write()
            self.folder.write_history(self.manifest, self.tensorboard)

        self.saver.save(with_the_rest, checkpoint=checkpoint)
        self.budget.save_seconds = (
            2 * self.saver.seconds
        )  # One write may be under way when the last is asked for.

    def _predict(self, weights: Weights, result: Trained, held_out: np.ndarray) -> Arrays:
        """The fold's own rows and the test set, in all views."""
        step, examples, views = self.step.prediction, self.examples, self.config.tta
        sets = (
            {"oof": (held_out, examples.ids[held_out], examples.metadata.iloc[held_out])}
            if len(held_out)
            else {}
        )
        predictions: Arrays = {}
        if test := self.test:
            sets["test"] = (len(examples.ids) + np.arange(len(test)), test.ids, test.table.frame)
            if test.table.case:
                predictions["test_cases"] = test.table.frame[test.table.case].to_numpy(str)
        self.budget.require(calls=views * sum(-(-len(rows) // step.batch) for rows, _, _ in sets.values()))
        on_devices, activation = (
            step.placement.replicate(weights),
            partial(predictions_of, self.step.task, result.scale),
        )
        for name, (rows, ids, metadata) in sets.items():
            predictor = Predictor(step, self.pixels, rows, ids, views)
            outputs = self._outputs(predictor, (on_devices, result.encoder.encode(metadata)), activation)
            predictions |= {name: outputs, f"{name}_ids": ids.astype(str)}
        return predictions

    def _outputs(
        self, predictor: Predictor, member: Member, activation: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        _ = self.step.prediction.compiled  # Before the clock starts.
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

    def _prepare(self, plans: Mapping[int, TrainingBatches], untrained: list[int]) -> None:
        self.budget.require()
        done = on_leader(lambda: {fold: len(self.stored[fold].history()) for fold in plans})
        work = [plan.work(done[fold], len(self.test or ())) for fold, plan in plans.items()]
        self.budget.to_project = tuple(np.sum(work, axis=0).tolist())
        self.step = TrainingStep(self.manifest, self.manifest.precision, Placement(current()))
        if untrained:
            self.start.load_shared(self.step.network)
        self.pixels = record_pixels([*self.examples.records, *filter(None, [self.test])], self.config)
        self._compiled = self._warned = False

    def _compile(self) -> None:
        if not self._compiled:
            say("Compiling the steps, once for all folds. A large backbone takes minutes.")
            with compilation_cache_in(self.folder.compiled):
                self.step.compile(
                    meanwhile=partial(decode_ahead, self.pixels) if current().hosts == 1 else bool
                )
            self._compiled = True

    def _report(self, row: dict[str, Any]) -> None:
        say(_epoch_line(row, self.config.epochs, self.metric.name))
        share = row["input_wait"]
        if share > _STARVED_SHARE and share * row["seconds"] > _STARVED_SECONDS and not self._warned:
            self._warned = True
            warn(
                f"Input is the bottleneck: the devices waited for it {share:.0%} of "
                f"{fold_name(row['fold'])}, epoch {row['epoch']}. {INPUT_REMEDY} See kit.diagnose."
            )
        for callback in self.callbacks:
            on_leader(partial(_call_back, callback, dict(row)))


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


def _call_back(callback: Callable[[dict[str, Any]], object], row: dict[str, Any]) -> None:
    """Only slips become KitErrors. Any other exception, such as Optuna's TrialPruned, is a way to stop."""
    with calling("callbacks", (TypeError, LookupError, NameError, AttributeError)):
        callback(row)


def _diverged(what: str) -> KitError:
    return KitError(
        f"{what}, so the run has stopped. Earlier epochs are saved. Lower learning_rate or set clip_norm, "
        "check any loss function of your own, and pass overwrite=True or a new `out`."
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
    rate = f"peak learning rate {schedule.peak_rate(config, batches.size):.3g}{rule}"
    line = (
        f"{fold_name(batches.fold).capitalize()}: steps_per_epoch = {batches.epoch_size} // "
        f"({config.batch_size} × {replicas}) = {batches.steps}, "
        f"{'your own schedule' if callable(config.schedule) else rate}"
    )
    return "\n  ".join([line, *examples.describe_external(batches.training_rows)])
