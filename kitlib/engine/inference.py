"""Predicting new images with a stored run, on whatever hardware is here."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from kitlib._arguments import check_choice, whole_number
from kitlib._errors import KitError
from kitlib._files import PathLike
from kitlib.config.blueprint import Blueprint
from kitlib.config.recipe import views_of
from kitlib.data.images.sources import open_images
from kitlib.data.records.records import Records
from kitlib.data.tables.table import Table
from kitlib.engine.prediction import Member, Predictor
from kitlib.engine.step import PredictionStep
from kitlib.hardware.devices import KERAS_POLICIES, current
from kitlib.hardware.hosts import on_leader
from kitlib.hardware.mesh import Placement
from kitlib.inputs.metadata import Encoder
from kitlib.inputs.readers import FileImages, Images, RecordImages
from kitlib.models.network import Network
from kitlib.store.fold import FoldResult
from kitlib.store.folder import RunFolder
from kitlib.store.manifest import Manifest

_TIMED_BATCHES = 4


def origin_of(model: keras.Model) -> tuple[Blueprint, Encoder] | None:
    """What goes with `run.model(fold)`, so that `kit.predict` feeds and reads it as the run did."""
    origin = getattr(model, "_kitlib_origin", None)
    return origin and origin()


class Inference:
    def __init__(self, folder: RunFolder, manifest: Manifest, results: Mapping[int, FoldResult]) -> None:
        self._folder, self._manifest, self._results = folder, manifest, results
        self._steps: dict[object, tuple[Network, PredictionStep]] = {}

    def model(self, fold: int, precision: str | None) -> keras.Model:
        network = Network(self._manifest, _precision(precision), on_host=False)
        self._load(network, fold)
        origin = self._manifest, self._results[fold].encoder
        network.probabilities._kitlib_origin = lambda: origin  # Keras would track a tuple's contents.
        return network.probabilities

    def predict(
        self,
        rows: Table | Records,
        images: Any,
        folds: list[int],
        tta: int | None,
        on_bad: str,
        precision: str | None,
    ) -> tuple[Table, np.ndarray, np.ndarray]:
        """The table, the predictions [fold, row, column], and which rows could not be read."""
        task, views = self._manifest.task, views_of(self._manifest.config, tta)
        with self._opened(rows, images, on_bad) as (table, source):
            step, members = self._prepare(table, folds, precision)
            predictor = Predictor(step, source, np.arange(len(table)), table.ids, views)
            outputs = predictor.predict(members, lambda logits: task.scored(task.activate(logits)))
        bad = np.isin(np.arange(len(table)), list(getattr(source, "unreadable", ())))
        if bad.all():
            raise KitError(
                f"None of the {len(table):,} images in '{images}' can be read. Check the path and the ids."
            )
        return table, outputs, bad

    def estimate_seconds(
        self, table: Table | Records, images: PathLike | None, rows: int, folds: list[int], tta: int | None
    ) -> float:
        rows, views = whole_number("rows", rows, 1), views_of(self._manifest.config, tta)
        began = time.perf_counter()
        with self._opened(table, images, "fill") as (table, source):
            step, members = self._prepare(table, folds, None)
            # A stub of three images is repeated to fill whole batches, since padding costs no reading.
            sample = np.resize(np.arange(len(table)), _TIMED_BATCHES * step.batch)
            Predictor(step, source, sample[:1], table.ids, 1).predict(members[:1])
            predictor = Predictor(step, source, sample, table.ids, views)
            ready = time.perf_counter()
            predictor.predict(members)
        return ready - began + (time.perf_counter() - ready) / _TIMED_BATCHES * -(-rows // step.batch)

    def _load(self, network: Network, fold: int) -> None:
        stored = self._folder.fold(fold)
        network.set_weights(on_leader(stored.weights), stored.path)

    def _prepare(
        self, table: Table, folds: list[int], precision: str | None
    ) -> tuple[PredictionStep, list[Member]]:
        metadata = [self._results[fold].encoder.encode(table.frame) for fold in folds]
        blueprint, key = self._manifest, (current(), _precision(precision))
        if key not in self._steps:
            network = Network(blueprint, key[1])
            step = PredictionStep(
                network.logits, blueprint.config, Placement(key[0]), blueprint.metadata_sizes
            )
            self._steps[key] = network, step
        network, step = self._steps[key]
        members: list[Member] = []
        for fold, encoded in zip(folds, metadata, strict=True):
            self._load(network, fold)
            members.append((step.placement.replicate(step.weights()), encoded))
        return step, members

    @contextmanager
    def _opened(
        self, table: Table | Records, images: PathLike | None, on_bad: str
    ) -> Iterator[tuple[Table, Images]]:
        if isinstance(table, Records) and images is None:
            yield table.table, RecordImages([table], cache=False)
        elif isinstance(table, Table) and images is not None:
            with open_images(images, table) as source:
                yield (
                    table,
                    FileImages(source, table.ids, self._manifest.preprocessing, fill=on_bad == "fill"),
                )
        else:
            raise KitError("Pass Records alone, or a Table from read_table(...) and the place of its images.")


def _precision(precision: str | None) -> str:
    check_choice("precision", precision, (None, *KERAS_POLICIES))
    return precision or current().precision
