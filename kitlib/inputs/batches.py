"""What each batch holds, as pure functions of its number. The pixels come from pipeline.py."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from kitlib._errors import KitError
from kitlib.config.blueprint import Head
from kitlib.config.config import Config, augment_of, shape_of
from kitlib.config.schedule import validates
from kitlib.data.ids import bare_ids
from kitlib.hardware.batch import global_batch, steps_per_epoch
from kitlib.inputs.augmentation.draws import Draws, draw_effects, draw_mixing, warps
from kitlib.inputs.example_index import NO_IMAGE, Index
from kitlib.inputs.examples import Examples
from kitlib.inputs.keys import id_keys, key, shuffled
from kitlib.inputs.metadata import blank_inputs
from kitlib.inputs.targets import Target, class_weights_of


class Pictures(NamedTuple):
    """The images of a batch, example by example. Padding repeats an example's first image."""

    rows: np.ndarray
    keys: np.ndarray
    geometry: np.ndarray  # The keys for the flips and the warp, which a case may share.


def pictures_of(
    config: Config, index: Index, examples: np.ndarray, images: np.ndarray, keys: np.ndarray
) -> Pictures:
    if config.fuse is None:
        return Pictures(examples, keys, keys)
    rows = np.where(images == NO_IMAGE, examples[:, None], images).ravel()
    case_keys = keys.repeat(images.shape[1])
    image_keys = key(case_keys, index.keys[rows])
    return Pictures(rows, image_keys, case_keys if augment_of(config).same_in_case else image_keys)


def training_inputs(
    config: Config,
    images: np.ndarray,
    pictures: Pictures,
    keys: np.ndarray,
    metadata: Mapping[str, Any],
    targets: Sequence[Target],
    mask_weights: np.ndarray,
) -> dict[str, Any]:
    """All that the training step takes, except the pixels. `images` is [example, image].

    `mask_weights` are each row's weight in the mask loss, which is 0 where it has no mask.
    """
    augment = augment_of(config)
    shape = shape_of(config)
    present = images != NO_IMAGE
    mixing, other_share = draw_mixing(augment, keys, shape)
    draws = draw_effects(augment, pictures.keys, shape, pictures.geometry)
    for name, values in mixing.items():  # An image is mixed only with one that is there.
        draws[name] = values.repeat(images.shape[1], axis=0)
        draws[name][~np.roll(present, 1, axis=0).ravel()] = 0
        if config.mask_loss:  # Or padding would take on a share of the other's mask.
            draws[name][~present.ravel()] = 0

    def mixed(values: np.ndarray) -> np.ndarray:
        return values * (1 - other_share) + np.roll(values, 1, axis=0) * other_share

    beside = {name: values[pictures.rows] for name, values in metadata.items()}
    if config.fuse:
        beside["present"] = present.astype(np.float32)
    rows = pictures.rows[:: images.shape[1]]  # Every row of an example has its labels.
    inputs: dict[str, Any] = {
        "draws": draws,
        "metadata": beside,
        "targets": [target.of_batch(rows, mixed) for target in targets],
    }
    if config.mask_loss:  # Scaled so that the loss is a mean over the images that have a mask.
        weights = mask_weights[pictures.rows] * present.ravel()
        inputs["mask_weights"] = (weights * len(weights) / max(weights.sum(), 1)).astype(np.float32)
    return inputs


def blank_batch(
    config: Config, sizes: Mapping[str, int], width: int, heads: Sequence[Head]
) -> dict[str, Any]:
    """One example, made as the real ones are, for a step's shapes. Without `heads`, it is for prediction."""
    rows = np.zeros(width, int)
    keys = np.zeros(width, np.uint64)
    metadata = blank_inputs(sizes)
    targets = [Target(head, np.zeros((1, head.task.outputs)), np.ones(1), rows, rows, None) for head in heads]
    if heads:
        pictures = Pictures(rows, keys, keys)
        inputs = training_inputs(config, rows[None], pictures, keys[:1], metadata, targets, np.ones(1))
    else:
        metadata = {name: values[rows] for name, values in metadata.items()}
        inputs = {"draws": view_draws(config, keys, 0, random=False), "metadata": metadata}
    channels = 4 if "mask_weights" in inputs else 3
    return {"images": np.zeros((width, *shape_of(config), channels), np.uint8), **inputs}


class TrainingBatches:
    """A fold's global batches, numbered across all its epochs."""

    def __init__(self, config: Config, examples: Examples, fold: int, replicas: int) -> None:
        self.config = config
        self.fold = fold
        self._index = examples.index
        self.width = examples.width
        self.training_rows = examples.training_rows(fold)
        self.validation_rows = examples.validation_rows(fold)
        labels = examples.labels_for(fold)
        trained = self._index.examples(self.training_rows)
        positive = examples.task.scored(labels[0])[:, 0] >= 0.5
        sampler = Sampler(config, fold, trained, positive)
        self.epoch_size = sampler.size
        self.size = global_batch(config.batch_size, replicas)
        self.steps = steps_per_epoch(self.epoch_size, config.batch_size, replicas)
        self._order = lru_cache(4)(sampler.order)
        epoch = sampler.one_pass(0, 0)  # A whole pass, since a short epoch can lack a rare class.
        by_class = class_weights_of(examples.task, config.class_weights)
        weights = examples.weights_for(fold)
        weights = weights / weights[trained].mean()
        self.targets = [
            Target(head, head_labels, weights, trained, epoch, None if head.share else by_class)
            for head, head_labels in zip(examples.blueprint(config).heads, labels, strict=True)
        ]
        self.scale = self.targets[0].scale
        self._mask_weights = weights * (examples.masks is not None and examples.masks > 0)

    def examples(self, step: int) -> np.ndarray:
        epoch, positions = self._place(step)
        return self._order(epoch)[positions]

    def pictures(self, step: int, own: slice = slice(None)) -> Pictures:
        """The pictures of those of the step's examples that are in `own`."""
        _, pictures, _ = self._drawn(step)
        return Pictures(*(values.reshape(self.size, -1)[own].ravel() for values in pictures))

    def inputs(self, step: int, metadata: Mapping[str, np.ndarray]) -> dict[str, Any]:
        return training_inputs(self.config, *self._drawn(step), metadata, self.targets, self._mask_weights)

    def _drawn(self, step: int) -> tuple[np.ndarray, Pictures, np.ndarray]:
        examples = self.examples(step)
        keys = key(self.config.seed, self.fold, *self._place(step))
        images = self._index.images(examples, self.width, keys) if self.config.fuse else examples[:, None]
        return images, pictures_of(self.config, self._index, examples, images, keys), keys

    def validation_calls(self, epoch: int) -> int:
        return self._calls(len(self.validation_rows)) if validates(self.config, epoch) else 0

    def work(self, epochs_done: int = 0, test_rows: int = 0) -> tuple[int, int]:
        """The training steps and the prediction calls that the fold still needs."""
        epochs = range(epochs_done, self.config.epochs)
        at_the_end = self._calls(len(self.validation_rows)) + self._calls(test_rows)
        calls = sum(map(self.validation_calls, epochs)) + self.config.tta * at_the_end
        return len(epochs) * self.steps, calls

    def _calls(self, rows: int) -> int:
        return -(-rows // (self.size * self.width))

    def _place(self, step: int) -> tuple[int, np.ndarray]:
        epoch, index = divmod(int(step), self.steps)
        return epoch, np.arange(index * self.size, (index + 1) * self.size)


class PredictionBatches:
    """Batches of one size that go through `rows` in order. The last is filled up with the last row."""

    def __init__(
        self,
        config: Config,
        rows: np.ndarray,
        ids: np.ndarray,
        size: int,
        views: int,
        index: Index | None = None,
        first_view: int = 0,
    ) -> None:
        """`ids` are those of `rows`. With an `index` of these rows, they come case by case."""
        self._first_view = first_view
        self.config = config
        self.size = size
        self.views = views
        self.total = len(rows)
        self.count = -(-len(rows) // size)
        self._rows = rows
        self._order = index.members if index else np.arange(len(rows))
        self._id_keys = id_keys(bare_ids(ids))
        self._geometry = self._id_keys
        if index and augment_of(config).same_in_case:
            self._geometry = self._id_keys[index.first]
        self.random = config.tta_views == "augment" and views > 1
        # Only a random warp or crop needs new pixels from the host. Other views are made on the chip.
        self.host_views = views if self.random and (warps(augment_of(config)) or config.crop_from) else 1

    def mask(self, batch: int) -> np.ndarray:
        return np.arange(batch * self.size, (batch + 1) * self.size) < self.total

    def rows(self, batch: int) -> np.ndarray:
        return self._rows[self.positions(batch)]

    def geometry(self, batch: int, view: int) -> np.ndarray:
        return key(self.config.seed, self._geometry[self.positions(batch)], view)

    def draws(self, batch: int, view: int) -> Draws:
        keys = key(self.config.seed, self._id_keys[self.positions(batch)], view)
        return view_draws(self.config, keys, self._first_view + view, self.random, self.geometry(batch, view))

    def positions(self, batch: int) -> np.ndarray:
        return self._order.take(np.arange(batch * self.size, (batch + 1) * self.size), mode="clip")


def view_draws(
    config: Config, keys: np.ndarray, view: int, random: bool, geometry: np.ndarray | None = None
) -> Draws:
    """The same entries for every view, so that validation and all views share one compiled step."""
    if config.tta_views == "flips":
        flips = np.array([view & 1, view & 2, view & 4], bool)
        return {"flips": np.tile(flips, (len(keys), 1))}
    draws = draw_effects(augment_of(config), keys, shape_of(config), geometry)
    return draws if random else {name: np.zeros_like(values) for name, values in draws.items()}


class Sampler:
    """An epoch's order depends on (seed, fold, epoch) and on `rows`, and on nothing else."""

    def __init__(self, config: Config, fold: int, rows: np.ndarray, positive: np.ndarray) -> None:
        self._key = (config.seed, fold)
        self._draws = _draws_per_pass(config, rows, positive[rows])
        self._per_pass = sum(count for _, count in self._draws)
        self.size = config.epoch_size or self._per_pass

    def order(self, epoch: int) -> np.ndarray:
        passes = -(-self.size // self._per_pass)
        return np.concatenate([self.one_pass(epoch, number) for number in range(passes)])[: self.size]

    def one_pass(self, epoch: int, number: int) -> np.ndarray:
        pass_key = (*self._key, epoch, number)
        # np.resize repeats whole copies first, so up-sampling treats all rows alike.
        drawn = [
            np.resize(shuffled(rows, *pass_key, place), count)
            for place, (rows, count) in enumerate(self._draws)
        ]
        return shuffled(np.concatenate(drawn), *pass_key, "order")


def _draws_per_pass(config: Config, rows: np.ndarray, positive: np.ndarray) -> list[tuple[np.ndarray, int]]:
    """The groups of rows that a pass draws from, each with the number to draw."""
    share = config.positive_share
    if share is None:
        return [(rows, len(rows))]
    if share < positive.mean():
        raise KitError(
            f"positive_share={share} is below the {positive.mean():.3f} that the training rows already have. "
            "Choose a larger share, or None."
        )
    positives = rows[positive]
    negatives = rows[~positive]
    if config.resample == "down":
        return [(positives, len(positives)), (negatives, round(len(positives) * (1 - share) / share))]
    return [(positives, round(len(negatives) * share / (1 - share))), (negatives, len(negatives))]
