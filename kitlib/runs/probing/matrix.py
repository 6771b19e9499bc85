"""A probe's matrix: the backbone's features and the table's columns, with a row for each example."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from kitlib.config.blueprint import Blueprint
from kitlib.data.tables.table import Table, fold_numbers, group_keys, take
from kitlib.inputs.example_index import index_of
from kitlib.inputs.examples import Examples
from kitlib.inputs.metadata import Encoder, one_hot
from kitlib.inputs.targets import Target, class_weights_of
from kitlib.members.second_stage import Lesson

_METADATA_SCALE = 5  # A few columns stand beside hundreds of features, so they are penalised less.


@dataclass(frozen=True, eq=False)
class FoldColumns:
    """How one fold scales the features and encodes the table, as fitted on its training rows."""

    blueprint: Blueprint
    scale: np.ndarray  # [mean or deviation, feature]
    encoder: Encoder

    def build(self, table: Table, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[example, column], and each row's example. A missing slot has zeros, which are the mean."""
        mean, deviation = self.scale
        encoded = self.encoder.encode(table.frame)
        columns = [encoded["numbers"]] if self.encoder.scales else []
        if self.encoder.categories:
            columns += one_hot(encoded["categories"] - 1, self.encoder.categories)
        scaled = [(features - mean) / deviation, *(_METADATA_SCALE * column for column in columns)]
        x = np.hstack(scaled, dtype="f4")
        config = self.blueprint.config
        index = index_of(config, {"the table": table}, self.blueprint.slots)
        if index.slots is not None:
            by_slot = np.zeros((len(index.sizes), len(self.blueprint.slots), x.shape[1] + 1), np.float32)
            by_slot[index.cases, index.slots] = np.pad(x, [(0, 0), (0, 1)], constant_values=1)
            x = by_slot.reshape(len(by_slot), -1)
        elif config.fuse:
            x = pd.DataFrame(x).groupby(index.cases).agg(config.fuse).to_numpy(np.float32)
        return x, index.cases

    def on_raw_features(self, coefficients: np.ndarray, centre: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A linear model as a run's head can start from it, with the metadata at `centre`, which is its mean.

        Gives each slot's slopes; and each slot's offset, followed by the intercept.
        """
        mean, deviation = self.scale
        slots = len(self.blueprint.slots) or 1
        features = len(mean)
        by_slot = coefficients[:-1].reshape(slots, -1, coefficients.shape[1])
        centre = centre.reshape(slots, -1)
        if self.blueprint.slots:
            centre = centre / centre[:, -1:].clip(min=1e-9)  # Of the cases that have the slot.
        slopes = by_slot[:, :features] / deviation[:, None]
        offsets = np.einsum("sc,sco->so", centre[:, features:], by_slot[:, features:]) - mean @ slopes
        return slopes, np.vstack([offsets, coefficients[-1]])


@dataclass(frozen=True, eq=False)
class ProbeMatrix:
    """`arrays` holds the `labels`, and each fold's training `rows`, their `weights` and their `scale`."""

    blueprint: Blueprint
    table: Table
    features: np.ndarray
    encoders: dict[int, Encoder]
    arrays: dict[str, np.ndarray]

    @classmethod
    def of(cls, blueprint: Blueprint, examples: Examples, features: np.ndarray) -> Self:
        labels = examples.labels_for(0)[0]
        by_class = class_weights_of(examples.task, blueprint.config.class_weights)
        encoders = {}
        arrays = {"labels": labels}
        for fold in examples.fold_numbers():
            rows = examples.training_rows(fold)
            encoders[fold] = Encoder.fit(examples.metadata.iloc[rows], examples.metadata_sizes)
            deviation = features[rows].std(axis=0)
            deviation += 1e-3 * deviation.mean() or 1  # A feature that hardly moves is not blown up.
            arrays[f"scale_{fold}"] = np.stack([features[rows].mean(axis=0), deviation])
            rows = examples.index.examples(rows)
            target = Target(blueprint.heads[0], labels, examples.weights_for(fold), rows, rows, by_class)
            arrays[f"rows_{fold}"] = rows
            arrays[f"weights_{fold}"] = target.weights[rows].astype(np.float64)
        # A kernel model reads it at each prediction, when the user may have edited theirs.
        table = replace(examples.table, frame=examples.table.frame.copy())
        return cls(blueprint, table, features, encoders, arrays)

    @cached_property
    def folds(self) -> np.ndarray:
        return fold_numbers(self.table)

    def columns(self, fold: int) -> FoldColumns:
        return FoldColumns(self.blueprint, self.arrays[f"scale_{fold}"], self.encoders[fold])

    def lesson(self, fold: int) -> Lesson:
        rows = self.arrays[f"rows_{fold}"]
        x, examples = self.columns(fold).build(self.table, self.features)
        labels = self.arrays["labels"][rows]
        groups = group_keys(self.table)[rows]
        return Lesson(self.blueprint.task, x[examples[rows]], labels, self.arrays[f"weights_{fold}"], groups)

    def held_out_inputs(self, fold: int) -> np.ndarray:
        scored = self.folds == fold
        x, examples = self.columns(fold).build(take(self.table, scored), self.features[scored])
        return x[examples]
