"""Predicting new images with a stored run, or embedding them with a frozen backbone, on any hardware."""

import io
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import jax
import keras
import numpy as np
from scipy.special import expit

from kitlib._arguments import check_choice
from kitlib.config.blueprint import Blueprint
from kitlib.config.config import Config, precision_on, source_shape, views_of
from kitlib.data.tables.table import Table
from kitlib.engine.prediction import Member, Predictor
from kitlib.engine.step import PredictionStep
from kitlib.hardware.devices import KERAS_POLICIES, current, precisions_of
from kitlib.hardware.hosts import on_leader
from kitlib.hardware.memory import explaining_memory
from kitlib.hardware.mesh import Placement
from kitlib.inputs.example_index import NO_IMAGE, index_of
from kitlib.inputs.metadata import Encoder
from kitlib.inputs.pipeline import own_part
from kitlib.inputs.readers import Images, Pixels
from kitlib.inputs.targets import Scale, predictions_of
from kitlib.models.backbones import backbone_of
from kitlib.models.layers import building
from kitlib.models.network import Network
from kitlib.store.fold import Trained
from kitlib.store.folder import RunFolder
from kitlib.store.manifest import Manifest
from kitlib.tasks.kinds import Regression


def origin_of(model: keras.Model) -> tuple[Blueprint, Encoder] | None:
    """What goes with `run.model(fold)`, so that `kit.predict` feeds and reads it as the run did."""
    origin = getattr(model, "_kitlib_origin", None)
    return origin and origin()


class Inference:
    def __init__(self, folder: RunFolder, manifest: Manifest, results: Mapping[int, Trained]) -> None:
        self._stored = folder.folds(manifest)
        self._manifest = manifest
        self._results = results
        self._config = manifest.config
        self._steps: dict[object, tuple[Network, PredictionStep]] = {}

    @explaining_memory("Prediction")
    def model(self, fold: int, precision: str | None) -> keras.Model:
        network = self._load(Network(self._manifest, self._precision(precision), on_host=False), fold)
        model = network.predictions(**asdict(self._results[fold].scale))
        origin = self._manifest, self._results[fold].encoder
        model._kitlib_origin = lambda: origin  # Keras would track a tuple's contents.
        return model

    @explaining_memory("Prediction")
    def predictor(
        self, table: Table, folds: list[int], tta: int | None, precision: str | None
    ) -> Callable[[Images], np.ndarray]:
        """A function from the table's images to [fold, row, output], for every class that was learnt."""
        step, members = self._prepare(table, folds, precision)
        activate = partial(predictions_of, replace(self._manifest.task, positive_class=None), Scale())
        scales = [self._results[fold].scale for fold in folds]

        @explaining_memory("Prediction")
        def predict(source: Images) -> np.ndarray:
            by_fold = self._predictor(step, table, source, tta).predict(members, activate)
            return np.stack([scale.undo(outputs) for scale, outputs in zip(scales, by_fold, strict=True)])

        return predict

    @explaining_memory("Prediction")
    def attention(self, table: Table, source: Images, fold: int) -> np.ndarray:
        """Each image's share of its case's."""
        step, members = self._prepare(table, [fold], None)
        return self._predictor(step, table, source, 1).predict(members)[0, :, -1]

    @explaining_memory("Prediction")
    def embed(self, table: Table, source: Images, fold: int) -> np.ndarray:
        network = self._load(Network(self._manifest, self._precision(None)), fold)
        step = PredictionStep.of(network, Placement(current()), features=True)
        member: Member = step.place(step.weights()), {}
        return self._predictor(step, table, source, 1).predict([member])[0].astype(np.float32)

    @explaining_memory("Prediction")
    def gradcam(
        self, table: Table, images: np.ndarray, fold: int
    ) -> dict[int, tuple[np.ndarray, int, float]]:
        """For each row: where its highest output gets its evidence, that output's column, and its value."""
        task = self._manifest.task
        slots = self._manifest.slots
        result = self._results[fold]
        metadata = result.encoder.encode(table.frame)
        index = index_of(self._config, {"it": table}, slots)
        examples = index.examples(np.arange(len(table)))
        found = {}
        with building("float32", self._config.seed):
            network = self._load(Network(self._manifest, "float32"), fold)
            for some in examples[:, None] if self._config.fuse else [examples]:  # A bag can be large.
                rows = index.images(some, len(slots) or 1)
                beside = own_part(metadata, rows.ravel())
                beside |= {"present": np.float32(rows != NO_IMAGE)} if self._config.fuse else {}
                maps, rest = network.around_the_last_map(images[rows.ravel()].astype(np.float32), beside)
                logits, backward = jax.vjp(rest, maps)
                pred = predictions_of(task, result.scale, np.asarray(logits))
                columns = task.scored(np.arange(task.outputs)[None])[0][pred.argmax(axis=1)]
                (gradients,) = backward(jax.nn.one_hot(columns, task.outputs))
                evidence = np.asarray(maps * gradients.mean(axis=(1, 2), keepdims=True)).sum(axis=3)
                for place, row in enumerate(rows.ravel().tolist()):
                    own = pred[place // rows.shape[1]]
                    found[row] = evidence[place].clip(min=0), int(own.argmax()), float(own.max())
        return {row: explained for row, explained in found.items() if row != NO_IMAGE}

    @explaining_memory("Prediction")
    def masks(self, table: Table, source: Images, fold: int) -> np.ndarray:
        """[row, height, width]: how much of each place of the last feature map the object seems to cover."""
        network = self._load(Network(self._manifest, self._precision(None)), fold)
        model = network.masks()
        step = PredictionStep(model, self._config, Placement(current()), {}, network.precision)
        member: Member = step.place(step.weights()), {}
        logits = self._predictor(step, table, source, 1).predict([member])[0]
        return expit(logits).reshape(len(table), *model.output.shape[1:3]).astype(np.float32)

    def export(self, fold: int, path: Path) -> None:
        network = self._load(Network(self._manifest, "float32"), fold)
        on_leader(lambda: network.export(path))

    def _precision(self, asked: str | None) -> str:
        check_choice("precision", asked, (None, *KERAS_POLICIES))
        trained_in = self._manifest.precision
        return asked or (trained_in if trained_in in precisions_of(current()) else "float32")

    def _predictor(self, step: PredictionStep, table: Table, source: Images, tta: int | None) -> Predictor:
        pixels = Pixels(source, source_shape(self._config))
        return Predictor(step, pixels, np.arange(len(table)), table, views_of(self._config, tta))

    def _load(self, network: Network, fold: int) -> Network:
        network.set_weights(on_leader(self._stored[fold].weights), self._stored[fold].path)
        return network

    def _prepare(
        self, table: Table, folds: list[int], precision: str | None
    ) -> tuple[PredictionStep, list[Member]]:
        metadata = [self._results[fold].encoder.encode(table.frame) for fold in folds]
        precision = self._precision(precision)
        key = (current(), precision)
        if key not in self._steps:
            network = Network(self._manifest, precision)
            self._steps[key] = network, PredictionStep.of(network, Placement(current()))
        network, step = self._steps[key]
        members: list[Member] = []
        for fold, encoded in zip(folds, metadata, strict=True):
            self._load(network, fold)
            members.append((step.place(step.weights()), encoded))
        return step, members


class Embedder:
    """A backbone that is never trained."""

    @explaining_memory("Embedding")
    def __init__(self, config: Config, architecture: str | None = None, stored: Path | None = None) -> None:
        """With the pretrained weights, or else those that `weights_file` gave."""
        self.config = config
        self.precision = precision_on(config, current())
        family = backbone_of(config, architecture)
        self.architecture = family.architecture
        network = Network(Blueprint(config, Regression(("unused",)), {}, self.architecture), self.precision)
        self._backbone = network.backbone
        if stored is None:
            family.load_weights(network.backbone, config.weights)
        else:
            with np.load(stored, allow_pickle=False) as arrays:
                network.backbone.set_weights(list(arrays.values()))
        self._step = PredictionStep.of(network, Placement(current()), features=True)
        self._weights = self._step.place(self._step.weights())

    def weights_file(self) -> bytes:
        buffer = io.BytesIO()
        np.savez(buffer, *self._backbone.get_weights())
        return buffer.getvalue()

    @explaining_memory("Embedding")
    def compile(self) -> None:
        _ = self._step.compiled

    @explaining_memory("Embedding")
    def features(
        self, table: Table, source: Images, views: range, done: Callable[[float], object]
    ) -> np.ndarray:
        """[row, feature], as the mean over the views. `done` is told how many rows are finished."""
        pixels = Pixels(source, source_shape(self.config))
        predictor = Predictor(self._step, pixels, np.arange(len(table)), table, len(views), views.start)
        share = len(table) / predictor.calls
        found = predictor.predict([(self._weights, {})], on_call=lambda calls: done(calls * share))
        return found[0].astype(np.float32)
