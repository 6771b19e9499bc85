"""Training one fold: epochs, validation and checkpoints, then its predictions."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kitlib._errors import KitError, warn
from kitlib.data.records import Records
from kitlib.data.table import label_matrix
from kitlib.runtime.hosts import say
from kitlib.runtime.mesh import to_host
from kitlib.scoring.metrics import score_matrix
from kitlib.training import schedule
from kitlib.training.batches import TrainingBatches
from kitlib.training.budget import Budget, duration
from kitlib.training.epoch import diverged, train_epoch, training_feeder
from kitlib.training.examples import Examples, fold_name
from kitlib.training.feeder import Feeder
from kitlib.training.images import RecordImages
from kitlib.training.losses import mean_loss, probabilities
from kitlib.training.pipeline import INPUT_REMEDY
from kitlib.training.predictor import Member, Predictor
from kitlib.training.start import Start
from kitlib.training.steps import State, TrainingStep, Weights
from kitlib.training.store.fold import Checkpoint, FoldResult

_STARVED_SHARE, _STARVED_SECONDS = 0.25, 1.0
_CHECKED_EVERY = 16


@dataclass
class Trainer:
    """Shared by all the folds of a call, as its compiled steps and its cached images are."""

    step: TrainingStep
    examples: Examples
    test: Records | None
    start: Start
    budget: Budget
    steps_left: int  # With `calls_left`, the work of this call, for the projection.
    calls_left: int
    trace: Path | None

    def __post_init__(self) -> None:
        self.config = self.step.config
        self._images = RecordImages([*self.examples.records, *([self.test] if self.test is not None else [])])
        self._projected = self._warned = False

    def train(
        self, batches: TrainingBatches, checkpoint: Checkpoint | None, save: Callable[[Checkpoint], None]
    ) -> tuple[FoldResult, list[np.ndarray]]:
        config, fold, placement = self.config, batches.fold, self.step.placement
        encoder = self.start.load_fold(self.step.network, fold, batches.training_rows)
        metadata = encoder.encode(self.examples.metadata)
        history, host_state, best = self._restore(checkpoint, batches)
        state = placement.replicate(host_state)
        validation = self._predictor(self.examples.validation_rows(fold), self.examples.ids, views=1)
        self._compile()
        with training_feeder(batches, self._images, metadata, placement, len(history)) as feeder:
            while not schedule.is_over(config, history):
                validated = validation if schedule.validates(config, len(history)) else None
                state, row = self._epoch(batches, state, feeder, history, validated.calls if validated else 0)
                if validated:
                    row |= self._validate(validated, (_evaluated(state), metadata), fold)
                history = [*history, row]
                began, host_state = time.perf_counter(), to_host(state)
                if config.best_epoch and schedule.best_epoch(config, history) == row["epoch"]:
                    best = _evaluated(host_state)
                save(Checkpoint(history, jax.tree.leaves(host_state), jax.tree.leaves(best)))
                self.budget.save_seconds = time.perf_counter() - began
                say(_epoch_line(row, config.epochs, config.metric))
        del state
        weights = best or _evaluated(host_state)
        sets = {"oof": (self.examples.validation_rows(fold), self.examples.ids, metadata)}
        if self.test is not None:
            first = len(self.examples.ids)
            padded = {
                name: np.pad(v, [(first, 0), (0, 0)])
                for name, v in encoder.encode(self.test.table.frame).items()
            }
            sets["test"] = (first + np.arange(len(self.test)), self._all_ids(), padded)
        predictions = self._final_predictions(placement.replicate(weights), sets)
        epoch = schedule.best_epoch(config, history) if config.best_epoch else None
        return FoldResult(history, epoch or len(history), encoder, predictions), self.step.stored_weights(
            weights
        )

    def _all_ids(self) -> np.ndarray:
        return np.concatenate([self.examples.ids, self.test.ids if self.test is not None else []])

    def _restore(
        self, checkpoint: Checkpoint | None, batches: TrainingBatches
    ) -> tuple[list[dict[str, Any]], State, Weights | None]:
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

    def _compile(self) -> None:
        if "compiled" not in vars(self.step):
            say("Compiling the steps, once for all folds. A large backbone takes minutes.")
            _ = self.step.compiled, self.step.prediction.compiled

    def _epoch(
        self, batches: TrainingBatches, state: State, feeder: Feeder, history: schedule.History, calls: int
    ) -> tuple[State, dict[str, Any]]:
        def on_timing(seconds: float, steps: int) -> None:
            self.budget.step_seconds = seconds
            self._project()
            self.budget.require(steps, calls)

        self.budget.require(batches.steps, calls)
        rates = schedule.epoch_rates(self.config, batches.size, batches.steps, len(history), history)
        row: dict[str, Any] = {
            "fold": batches.fold,
            "epoch": len(history) + 1,
            "val_loss": None,
            "val_score": None,
        }
        title = f"{fold_name(batches.fold)}, epoch {row['epoch']}"
        state, measured = train_epoch(self.step, state, feeder, rates, title, on_timing, self.trace)
        self.trace = None
        self.budget.step_seconds = measured["seconds"] / batches.steps
        self._project()
        share = measured["input_wait"]
        if share > _STARVED_SHARE and share * measured["seconds"] > _STARVED_SECONDS and not self._warned:
            self._warned = True
            warn(
                f"Input is the bottleneck: the devices waited for it {share:.0%} of {title}. "
                f"{INPUT_REMEDY} See kit.diagnose."
            )
        return state, row | measured

    def _project(self) -> None:
        if not self._projected:
            self._projected = True
            say(
                f"\rProjection from the first timed steps: {self.steps_left:,} steps of "
                f"{self.budget.step_seconds:.3f} s, and prediction, take about "
                f"{duration(self.budget.seconds(self.steps_left, self.calls_left))}."
            )

    def _predictor(self, rows: np.ndarray, ids: np.ndarray, views: int) -> Predictor | None:
        return Predictor(self.step.prediction, self._images, rows, ids, views) if len(rows) else None

    def _predict(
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
            raise diverged("The model's predictions are NaN")
        return outputs

    def _validate(self, predictor: Predictor, member: Member, fold: int) -> dict[str, float]:
        examples, targets, rows = self.examples, self.step.targets, self.examples.validation_rows(fold)
        logits = self._predict(predictor, member, lambda logits: logits)
        scored = targets.scored(probabilities(logits, targets.softmax))
        arrays = [examples.labels[rows], logits.astype(np.float32), np.ones((len(rows), 1), np.float32)]
        if callable(self.config.loss):
            arrays = [jax.numpy.asarray(array) for array in arrays]
        return {
            "val_loss": float(mean_loss(self.config, targets.softmax, *arrays)),
            "val_score": score_matrix(
                label_matrix(examples.table)[rows], scored, self.config.metric, examples.table.task
            ),
        }

    def _final_predictions(
        self, weights: Weights, sets: Mapping[str, tuple[np.ndarray, np.ndarray, Mapping[str, np.ndarray]]]
    ) -> dict[str, np.ndarray]:
        targets, size = self.step.targets, self.step.prediction.batch
        self.budget.require(
            calls=sum(-(-len(rows) // size) for rows, _, _ in sets.values()) * self.config.tta
        )
        predictions: dict[str, np.ndarray] = {}
        for name, (rows, ids, metadata) in sets.items():
            if predictor := self._predictor(rows, ids, self.config.tta):
                outputs = self._predict(
                    predictor, (weights, metadata), lambda x: probabilities(x, targets.softmax)
                )
                predictions |= {name: targets.scored(outputs), f"{name}_ids": ids[rows].astype(str)}
        return predictions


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
