"""Predicting new images with a stored run, on whatever hardware is here."""

import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial

import jax
import keras
import numpy as np

from kitlib._arguments import check_choice
from kitlib.config.blueprint import Blueprint
from kitlib.config.recipe import source_shape, views_of
from kitlib.data.tables.table import Table
from kitlib.engine.prediction import Member, Predictor
from kitlib.engine.step import PredictionStep
from kitlib.hardware.devices import KERAS_POLICIES, current
from kitlib.hardware.hosts import on_leader
from kitlib.hardware.mesh import Placement
from kitlib.inputs.metadata import Encoder
from kitlib.inputs.pipeline import own_part
from kitlib.inputs.readers import Images, Pixels
from kitlib.inputs.targets import Scale, predictions_of
from kitlib.models.layers import building
from kitlib.models.network import Network
from kitlib.store.fold import Trained
from kitlib.store.folder import RunFolder
from kitlib.store.manifest import Manifest

_TIMED_BATCHES = 4


def origin_of(model: keras.Model) -> tuple[Blueprint, Encoder] | None:
    """What goes with `run.model(fold)`, so that `kit.predict` feeds and reads it as the run did."""
    origin = getattr(model, "_kitlib_origin", None)
    return origin and origin()


class Inference:
    def __init__(self, folder: RunFolder, manifest: Manifest, results: Mapping[int, Trained]) -> None:
        self._stored, self._manifest, self._results = folder.folds(manifest), manifest, results
        self._steps: dict[object, tuple[Network, PredictionStep]] = {}

    def model(self, fold: int, precision: str | None) -> keras.Model:
        network = self._load(Network(self._manifest, _precision(precision), on_host=False), fold)
        model, origin = (
            network.predictions(**asdict(self._results[fold].scale)),
            (self._manifest, self._results[fold].encoder),
        )
        model._kitlib_origin = lambda: origin  # Keras would track a tuple's contents.
        return model

    def predict(
        self, table: Table, source: Images, folds: list[int], tta: int | None, precision: str | None = None
    ) -> np.ndarray:
        """[fold, row, column]"""
        return self._outputs(
            *self._prepare(table, folds, precision), table, source, np.arange(len(table)), tta, folds
        )

    def estimate_seconds(
        self, table: Table, source: Images, rows: int, folds: list[int], tta: int | None
    ) -> float:
        began = time.perf_counter()
        step, members = self._prepare(table, folds, None)
        # A stub of three images is repeated to fill whole batches.
        sample = np.arange(_TIMED_BATCHES * step.batch)
        repeated = Repeated(source, len(table))
        self._outputs(step, members[:1], table, repeated, sample[:1], 1, folds[:1])
        ready = time.perf_counter()
        self._outputs(step, members, table, repeated, sample, tta, folds)
        return ready - began + (time.perf_counter() - ready) / _TIMED_BATCHES * -(-rows // step.batch)

    def embed(self, table: Table, source: Images, fold: int) -> np.ndarray:
        config, precision = self._manifest.config, _precision(None)
        model = self._load(Network(self._manifest, precision), fold).features()
        step = PredictionStep(model, config, Placement(current()), {}, precision)
        predictor = Predictor(
            step, Pixels(source, source_shape(config)), np.arange(len(table)), table.ids, views=1
        )
        return predictor.predict([(step.placement.replicate(step.weights()), {})])[0].astype(np.float32)

    def gradcam(
        self, table: Table, images: np.ndarray, fold: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each image: where its highest output gets its evidence, that output's column, and its value."""
        task, result = self._manifest.task, self._results[fold]
        metadata = result.encoder.encode(table.frame)
        with building("float32", self._manifest.config.seed):
            network = self._load(Network(self._manifest, "float32"), fold)
            maps, rest = network.around_the_last_map(images.astype(np.float32), metadata)
            logits, backward = jax.vjp(rest, maps)
            pred = predictions_of(task, result.scale, np.asarray(logits))
            columns = task.scored(np.arange(task.outputs)[None])[0][pred.argmax(axis=1)]
            (gradients,) = backward(jax.nn.one_hot(columns, task.outputs))
        evidence = (np.asarray(maps) * np.asarray(gradients).mean(axis=(1, 2), keepdims=True)).sum(axis=3)
        return evidence.clip(min=0), pred.argmax(axis=1), pred.max(axis=1)

    def _outputs(
        self,
        step: PredictionStep,
        members: list[Member],
        table: Table,
        source: Images,
        rows: np.ndarray,
        tta: int | None,
        folds: list[int],
    ) -> np.ndarray:
        config, task, own = self._manifest.config, self._manifest.task, rows % len(table)
        predictor = Predictor(
            step, Pixels(source, source_shape(config)), rows, table.ids[own], views_of(config, tta)
        )
        members = [(weights, own_part(metadata, own)) for weights, metadata in members]
        outputs = predictor.predict(members, partial(predictions_of, task, Scale()))
        return np.stack(
            [self._results[fold].scale.undo(one) for fold, one in zip(folds, outputs, strict=True)]
        )

    def _load(self, network: Network, fold: int) -> Network:
        network.set_weights(on_leader(self._stored[fold].weights), self._stored[fold].path)
        return network

    def _prepare(
        self, table: Table, folds: list[int], precision: str | None
    ) -> tuple[PredictionStep, list[Member]]:
        metadata = [self._results[fold].encoder.encode(table.frame) for fold in folds]
        blueprint, key = self._manifest, (current(), _precision(precision))
        if key not in self._steps:
            network = Network(blueprint, key[1])
            step = PredictionStep(
                network.logits, blueprint.config, Placement(key[0]), blueprint.metadata_sizes, key[1]
            )
            self._steps[key] = network, step
        network, step = self._steps[key]
        members: list[Member] = []
        for fold, encoded in zip(folds, metadata, strict=True):
            self._load(network, fold)
            members.append((step.placement.replicate(step.weights()), encoded))
        return step, members


@dataclass(frozen=True)
class Repeated:
    """A few images over and over, each read afresh."""

    images: Images
    count: int

    def read(self, rows: np.ndarray) -> list[bytes]:
        return self.images.read(rows % self.count)

    def describe(self, row: int) -> str:
        return self.images.describe(row % self.count)


def _precision(precision: str | None) -> str:
    check_choice("precision", precision, (None, *KERAS_POLICIES))
    return precision or current().precision
