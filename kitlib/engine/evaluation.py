"""A fold's model on the rows that it did not train on: each epoch's validation, and its predictions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
import numpy as np

from kitlib.data.records.records import Records
from kitlib.data.tables.table import take
from kitlib.engine.losses import mean_loss
from kitlib.engine.prediction import Member, NotFinite, Predictor
from kitlib.engine.reporting import diverged
from kitlib.engine.state import Weights
from kitlib.engine.step import TrainingStep
from kitlib.hardware.clock import Budget
from kitlib.inputs.batches import TrainingBatches
from kitlib.inputs.examples import Examples
from kitlib.inputs.metadata import Encoder
from kitlib.inputs.readers import Pixels
from kitlib.inputs.targets import predictions_of
from kitlib.scoring.intervals import score_table_rows
from kitlib.store.fold import Arrays, Trained


@dataclass(frozen=True)
class Evaluator:
    step: TrainingStep
    examples: Examples
    test: Records | None
    pixels: Pixels  # Of the examples, and then of the test set.
    budget: Budget

    def validate(self, weights: Weights, encoder: Encoder, batches: TrainingBatches) -> dict[str, float]:
        config = self.step.config
        task = self.step.task
        rows = batches.validation_rows
        member = (weights, encoder.encode(self.examples.metadata.iloc[rows]))
        table = take(self.examples.table, rows)
        predictor = Predictor(self.step.prediction, self.pixels, rows, table, views=1)
        logits = self._outputs(predictor, member, lambda logits: logits[:, : task.outputs])
        xp = jnp if callable(config.loss) else np
        labels = xp.asarray(batches.scale.apply(self.examples.held_out_labels[rows]))
        first = self.examples.index.first[rows] == rows  # A fused case counts once.
        loss = mean_loss(self.step.heads[0], labels[first], xp.asarray(logits[first], "float32"), 1)
        pred = predictions_of(task, batches.scale, logits)
        score = score_table_rows(table, pred, config.metric, config.case_pool)
        return {"val_loss": float(loss), "val_score": score}

    def predict(self, weights: Weights, result: Trained, held_out: np.ndarray) -> Arrays:
        """The fold's own rows and the test set, in all views."""
        step = self.step.prediction
        examples = self.examples
        views = self.step.config.tta
        sets = {}
        predictions = {}
        if len(held_out):
            sets["oof"] = held_out, take(examples.table, held_out)
        if test := self.test:
            sets["test"] = len(examples.ids) + np.arange(len(test)), test.table
            if test.table.case:
                predictions["test_cases"] = test.table.frame[test.table.case].to_numpy(str)
        batches = sum(math.ceil(len(rows) / step.batch) for rows, _ in sets.values())
        self.budget.require(calls=views * batches)
        on_devices = step.place(weights)
        activation = partial(predictions_of, self.step.task, result.scale)
        for name, (rows, table) in sets.items():
            predictor = Predictor(step, self.pixels, rows, table, views)
            outputs = self._outputs(predictor, (on_devices, result.encoder.encode(table.frame)), activation)
            predictions |= {name: outputs, f"{name}_ids": table.ids.astype(str)}
        return predictions

    def _outputs(
        self, predictor: Predictor, member: Member, activation: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        _ = self.step.prediction.compiled  # Before the clock starts.
        try:
            return predictor.predict([member], activation, self.budget.timing_calls(predictor.calls))[0]
        except NotFinite:
            raise diverged("The model's predictions are NaN") from None
