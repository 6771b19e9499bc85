"""Predicting new images with a stored run, or embedding them with a frozen backbone, on any hardware."""

import io
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import jax
import keras
import numpy as np

from kitlib._arguments import check_choice
from kitlib.config.blueprint import Blueprint
from kitlib.config.config import Config, precision_on, source_shape, views_of
from kitlib.data.tables.table import Table, case_numbers, take
from kitlib.engine.prediction import Member, Predictor
from kitlib.engine.step import PredictionStep
from kitlib.hardware.batch import global_batch
from kitlib.hardware.devices import KERAS_POLICIES, current
from kitlib.hardware.hosts import on_leader
from kitlib.hardware.memory import explaining_memory
from kitlib.hardware.mesh import Placement
from kitlib.inputs.example_index import NO_IMAGE, index_of
from kitlib.inputs.metadata import Encoder
from kitlib.inputs.pipeline import own_part
from kitlib.inputs.readers import Chosen, Images, Pixels
from kitlib.inputs.targets import Scale, predictions_of
from kitlib.models.backbones import backbone_of
from kitlib.models.layers import building
from kitlib.models.network import Network
from kitlib.store.fold import Trained
from kitlib.store.folder import RunFolder
from kitlib.store.manifest import Manifest
from kitlib.tasks.kinds import Regression

_TIMED_BATCHES = 4


def origin_of(model: keras.Model) -> tuple[Blueprint, Encoder] | None:
    """What goes with `run.model(fold)`, so that `kit.predict` feeds and reads it as the run did."""
    origin = getattr(model, "_kitlib_origin", None)
    return origin and origin()


class Inference:
    def __init__(self, folder: RunFolder, manifest: Manifest, results: Mapping[int, Trained]) -> None:
        self._stored, self._manifest, self._results = folder.folds(manifest), manifest, results
        self._config = manifest.config
        self._steps: dict[object, tuple[Network, PredictionStep]] = {}

    @explaining_memory("Prediction")
    def model(self, fold: int, precision: str | None) -> keras.Model:
        network = self._load(Network(self._manifest, _precision(precision), on_host=False), fold)
        model = network.predictions(**asdict(self._results[fold].scale))
        origin = self._manifest, self._results[fold].encoder
        model._kitlib_origin = lambda: origin  # Keras would track a tuple's contents.
        return model

    @explaining_memory("Prediction")
    def predict(
        self, table: Table, source: Images, folds: list[int], tta: int | None, precision: str | None = None
    ) -> np.ndarray:
        """[fold, row, output], with all the classes that were learnt."""
        step, members = self._prepare(table, folds, precision)
        task = replace(self._manifest.task, positive_class=None)
        outputs = self._predictor(step, table, source, tta).predict(
            members, partial(predictions_of, task, Scale())
        )
        return np.stack([self._results[fold].scale.undo(outputs[place]) for place, fold in enumerate(folds)])

    @explaining_memory("Prediction")
    def attention(self, table: Table, source: Images, fold: int) -> np.ndarray:
        """Each image's share of its case's."""
        step, members = self._prepare(table, [fold], None)
        return self._predictor(step, table, source, 1).predict(members)[0, :, -1]

    @explaining_memory("Prediction")
    def estimate_seconds(
        self, table: Table, source: Images, rows: int, folds: list[int], tta: int | None
    ) -> float:
        began = time.perf_counter()
        batch = global_batch(self._config.batch_size, current().replicas) * self._manifest.width
        # A stub of three images is repeated to fill whole batches, each time as other cases.
        rounds, places = np.divmod(np.arange(_TIMED_BATCHES * batch), len(table))
        sample = take(table, places)
        if table.case:
            sample.frame[table.case] = rounds * len(table) + case_numbers(table)[0][places]
        step, members = self._prepare(sample, folds, None)
        self._predictor(step, take(sample, np.arange(1)), source, 1).predict(members[:1])
        ready = time.perf_counter()
        self._predictor(step, sample, Chosen(source, places), tta).predict(members)
        return ready - began + (time.perf_counter() - ready) / _TIMED_BATCHES * -(-rows // batch)

    @explaining_memory("Prediction")
    def embed(self, table: Table, source: Images, fold: int) -> np.ndarray:
        model = self._load(Network(self._manifest, _precision(None)), fold).features()
        step = PredictionStep(model, self._config, Placement(current()), {}, _precision(None))
        member: Member = step.place(step.weights()), {}
        return self._predictor(step, table, source, 1).predict([member])[0].astype(np.float32)

    @explaining_memory("Prediction")
    def gradcam(
        self, table: Table, images: np.ndarray, fold: int
    ) -> dict[int, tuple[np.ndarray, int, float]]:
        """For each row: where its highest output gets its evidence, that output's column, and its value."""
        task, result, slots = self._manifest.task, self._results[fold], self._manifest.slots
        metadata, index = result.encoder.encode(table.frame), index_of(self._config, {"it": table}, slots)
        examples, found = index.examples(np.arange(len(table))), {}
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
        return {row: one for row, one in found.items() if row != NO_IMAGE}

    def export(self, fold: int, path: Path) -> None:
        network = self._load(Network(self._manifest, "float32"), fold)
        on_leader(lambda: network.export(path))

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
        blueprint, key = self._manifest, (current(), _precision(precision))
        if key not in self._steps:
            network = Network(blueprint, key[1])
            self._steps[key] = network, PredictionStep.of(network, Placement(current()), key[1])
        network, step = self._steps[key]
        members: list[Member] = []
        for fold, encoded in zip(folds, metadata, strict=True):
            self._load(network, fold)
            members.append((step.place(step.weights()), encoded))
        return step, members


class Embedder:
    """A backbone that is never trained."""

    def __init__(self, config: Config, architecture: str | None = None, stored: Path | None = None) -> None:
        """With the pretrained weights, or else those that `weights_file` gave."""
        self.config, self.precision = config, precision_on(config, current())
        family = backbone_of(config, architecture)
        self.architecture = family.architecture
        network = Network(Blueprint(config, Regression(("unused",)), {}, self.architecture), self.precision)
        self._backbone = network.backbone
        if stored is None:
            family.load_weights(network.backbone, config.weights)
        else:
            with np.load(stored, allow_pickle=False) as arrays:
                network.backbone.set_weights(list(arrays.values()))
        self._step = PredictionStep(network.features(), config, Placement(current()), {}, self.precision)
        self._weights = self._step.place(self._step.weights())

    def weights_file(self) -> bytes:
        buffer = io.BytesIO()
        np.savez(buffer, *self._backbone.get_weights())
        return buffer.getvalue()

    def trace(self) -> None:
        """Raises what only running the network shows, without compiling it."""
        self._step.lower()

    def compile(self) -> None:
        _ = self._step.compiled

    def features(
        self, table: Table, source: Images, views: int, done: Callable[[float], object]
    ) -> np.ndarray:
        """[row, feature], as the mean over the views. `done` is told how many rows are finished."""
        pixels = Pixels(source, source_shape(self.config))
        predictor = Predictor(self._step, pixels, np.arange(len(table)), table, views)
        share = len(table) / predictor.calls
        found = predictor.predict([(self._weights, {})], on_call=lambda calls: done(calls * share))
        return found[0].astype(np.float32)


def _precision(precision: str | None) -> str:
    check_choice("precision", precision, (None, *KERAS_POLICIES))
    return precision or current().precision
