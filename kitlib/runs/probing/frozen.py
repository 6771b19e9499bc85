"""`embed`, and keeping features on disk so that each is computed once."""

import math
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from kitlib._arguments import local_path
from kitlib._display import progress
from kitlib._errors import KitError, setting
from kitlib._files import PathLike, atomic
from kitlib.config.catalog import HUB
from kitlib.config.config import Config, augment_of, check_config, shape_of
from kitlib.data.records.records import Records, stored_images
from kitlib.data.records.writer import preprocessing_for
from kitlib.data.tables.table import Table, check_table, take
from kitlib.hardware.clock import TooLittleTime, duration, seconds_left
from kitlib.hardware.devices import current
from kitlib.inputs.new_images import opened
from kitlib.inputs.readers import Chosen, Images, RecordImages
from kitlib.members.saving import kind_in
from kitlib.store.folder import RunFolder
from kitlib.store.recipe import FeatureRecipe

if TYPE_CHECKING:
    from kitlib.engine.inference import Embedder

_SETTINGS = ("backbone", "weights", "size", "crop_from", "pool", "seed", "batch_size", "precision", "tta")
_PART = 2048  # Images in one file of features, and so the most that a kill loses.
_CPU_PIXELS = 4 * 224**2  # In one batch. More would outgrow the caches, and fault in new pages at each call.
_TIMED_SECONDS = 10  # Less says too little about the speed.


class Kept(NamedTuple):
    features: list[np.ndarray]  # For each set.
    seconds: float  # What they took, whenever they were computed.
    new_seconds: float  # What those took that were not kept yet.


class _Part(NamedTuple):
    """What one file holds: the mean over some views, for some rows."""

    records: Records
    rows: np.ndarray
    views: range
    file: Path


def embed(config: Config, table: Table | Records, images: PathLike | None = None) -> pd.DataFrame:
    """What a pretrained backbone sees in each image. It needs no run and no labels.

    Args:
        config: Its `backbone`, `weights`, `size` and `pool` make the features, which are averaged over its
            `tta` views.
        table: Records, or a Table.
        images: For a Table, where its images are. Each is prepared as `write_records` would by default.

    Returns:
        The id, then the features as `feature_0`, `feature_1` and so on, with a row for each image.

    >>> kit.embed(config, test).shape
    (24, 129)
    """
    check_config(config, auto=True)
    if isinstance(table, Records):
        prepared = stored_images(table).preprocessing
    elif images is None:
        raise KitError("Pass Records alone, or a Table from read_table(...) and the place of its images.")
    else:
        prepared = preprocessing_for(check_table(table), images, config.crop_from or config.size)
    with opened(table, images, prepared, None, fill=False) as (table, source):
        features = features_of(embedder_of(config), table, source, range(config.tta))
    return feature_frame(table, features)


def feature_frame(table: Table, features: np.ndarray) -> pd.DataFrame:
    return pd.concat(
        [pd.DataFrame({table.id: table.ids}), pd.DataFrame(features).add_prefix("feature_")], axis=1
    )


def embedder_of(config: Config, architecture: str | None = None, stored: Path | None = None) -> "Embedder":
    weights = config.weights
    if stored is None and weights and not weights.startswith(HUB):
        if RunFolder(weights).exists:
            raise KitError("`weights` is a run, whose folds each have their own features. Use run.embed.")
        if kind_in(local_path("weights", weights)):
            raise KitError("`weights` is a saved member. Give the backbone's pretrained weights.")
    if config.pool == "none":
        raise KitError('pool="none" leaves a feature map, where features are needed. Choose another `pool`.')
    settings: dict[str, Any] = {name: getattr(config, name) for name in _SETTINGS}
    if config.tta_views == "augment":
        settings |= {"tta_views": "augment", "augment": augment_of(config).replace(same_in_case=False)}
    if current().accelerator == "cpu":
        most = max(_CPU_PIXELS // math.prod(shape_of(config)), 1)
        settings["batch_size"] = min(config.batch_size, most)
    from kitlib.engine.inference import Embedder  # It imports Keras, which has to come after the hardware.

    return Embedder(Config(**settings), architecture, stored)


def features_of(embedder: "Embedder", table: Table, source: Images, views: range) -> np.ndarray:
    with progress("Embedding", len(table), "images") as bar:
        return embedder.features(table, source, views, lambda done: bar.update(int(done) - bar.n))


def kept_features(embedder: "Embedder", weights: str, sets: list[Records], folder: Path) -> Kept:
    """The sets' features, from the files in a probe's `folder` or in those beside it, or else computed.

    A file is named after all that it depends on. `weights` is their checksum. Each flip has files of its own,
    so that a probe with more views reuses those of one with fewer.
    """
    config = embedder.config
    blocks = [range(config.tta)]
    if config.tta_views == "flips":
        blocks = [range(view, view + 1) for view in range(config.tta)]
        config = config.replace(tta=1)
    recipe = FeatureRecipe(config, embedder.architecture, embedder.precision, weights)
    own = folder / "features"
    places = [own] if recipe.is_doubtful else [own, *sorted(folder.parent.glob("*/features"))]

    def part_of(records: Records, rows: np.ndarray, views: range) -> _Part:
        name = recipe.name_for(records.ids[rows], stored_images(records).checksums[rows], views.start)
        files = [place / f"{name}.npz" for place in places]
        return _Part(records, rows, views, next(filter(os.path.isfile, files), files[0]))

    by_set = []
    for records in sets:
        order = np.argsort(records.ids.astype(str))
        pieces = np.split(order, range(_PART, len(order), _PART))
        by_set.append([[part_of(records, rows, views) for views in blocks] for rows in pieces])
    parts = [part for pieces_of_set in by_set for by_view in pieces_of_set for part in by_view]
    missing = [part for part in parts if recipe.is_doubtful or not part.file.is_file()]
    new_seconds = _compute(embedder, missing) if missing else 0
    seconds = 0.0

    def read(part: _Part) -> np.ndarray:
        nonlocal seconds
        with np.load(part.file, allow_pickle=False) as arrays:
            seconds += float(arrays["seconds"])
            return arrays["features"]

    found = []
    for records, pieces_of_set in zip(sets, by_set, strict=True):
        means = [np.mean(list(map(read, by_view)), axis=0) for by_view in pieces_of_set]
        found.append(np.vstack(means)[np.argsort(records.ids.astype(str)).argsort()])
    return Kept(found, seconds, new_seconds)


def _compute(embedder: "Embedder", parts: list[_Part]) -> float:
    """Gives the seconds that it took, without compiling."""
    embedder.compile()
    total = sum(len(part.rows) for part in parts)
    before = 0
    began = time.monotonic()
    allowed = seconds_left()

    def done(rows: float) -> None:
        bar.update(int(before + rows) - bar.n)
        spent = time.monotonic() - began
        needed = spent * total / (before + rows)
        if needed > allowed and spent > min(_TIMED_SECONDS, allowed):
            raise TooLittleTime(
                f"There is too little time: the features of {total:,} images at {embedder.config.size} px "
                f"take about {duration(needed)}, and {duration(max(allowed, 0))} was left. Raise "
                f"{setting('hours')}, or choose a smaller backbone."
            )

    with progress("Embedding", total, "images") as bar:
        for records, rows, views, file in parts:
            start = time.monotonic()
            source = Chosen(RecordImages([records]), rows)
            features = embedder.features(take(records.table, rows), source, views, done)
            with atomic(file) as partial, partial.open("wb") as stream:
                np.savez(stream, features=features, seconds=time.monotonic() - start)
            before += len(rows)
    return time.monotonic() - began
