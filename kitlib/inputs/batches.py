"""What each batch holds, as pure functions of its number. The pixels come from pipeline.py."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from kitlib._errors import KitError
from kitlib.config.recipe import Config, augment_of, shape_of
from kitlib.config.schedule import validates
from kitlib.data.ids import bare_ids
from kitlib.hardware.batch import global_batch, steps_per_epoch
from kitlib.inputs.augmentation.draws import Draws, draw_effects, draw_mixing, warps
from kitlib.inputs.examples import Examples
from kitlib.inputs.keys import id_keys, key, shuffled
from kitlib.inputs.targets import Scale, auxiliary_labels


class TrainingBatches:
    """A fold's global batches, numbered across all its epochs."""

    def __init__(self, config: Config, examples: Examples, fold: int, replicas: int) -> None:
        self.config, self.fold = config, fold
        self.training_rows = examples.training_rows(fold)
        self.validation_rows = examples.validation_rows(fold)
        sampler = Sampler(config, fold, self.training_rows, examples.positive)
        self.epoch_size = sampler.size
        self.size = global_batch(config.batch_size, replicas)
        self.steps = steps_per_epoch(self.epoch_size, config.batch_size, replicas)
        self._order = lru_cache(4)(sampler.order)
        self._labels, self.outputs = examples.labels, examples.task.outputs
        # From a whole pass, since a short epoch can lack a rare class.
        self._weights = examples.task.loss_weights(
            examples.labels, sampler.one_pass(0, 0), config.class_weights
        )
        self.scale = Scale.fit(examples.labels[self.training_rows]) if examples.task.scaled else Scale()
        self._auxiliary = {
            name: (classes, values, Scale.fit(values[self.training_rows, None]))
            for name, (classes, values) in examples.auxiliary.items()
        }

    def rows(self, step: int) -> np.ndarray:
        epoch, positions = self._place(step)
        return self._order(epoch)[positions]

    def keys(self, step: int) -> np.ndarray:
        return key(self.config.seed, self.fold, *self._place(step))

    def inputs(self, step: int, metadata: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """All that the step takes, but the images."""
        rows = self.rows(step)
        draws, other = training_draws(self.config, self.keys(step))

        def mixed(values: np.ndarray) -> np.ndarray:
            return values * (1 - other) + np.roll(values, 1, axis=0) * other

        return {
            "draws": draws,
            "metadata": {name: values[rows] for name, values in metadata.items()},
            "labels": mixed(self.scale.apply(self._labels[rows])),
            "weights": mixed(self._weights[rows]),
            "auxiliary": {
                name: mixed(auxiliary_labels(classes, values[rows], scale))
                for name, (classes, values, scale) in self._auxiliary.items()
            },
        }

    def work(self, epochs_done: int = 0, test_rows: int = 0) -> tuple[int, int]:
        """The training steps and the prediction calls that the fold still needs."""
        epochs = range(epochs_done, self.config.epochs)
        held_out, test = (-(-rows // self.size) for rows in (len(self.validation_rows), test_rows))
        validations = sum(validates(self.config, epoch) for epoch in epochs)
        return len(epochs) * self.steps, validations * held_out + self.config.tta * (held_out + test)

    def _place(self, step: int) -> tuple[int, np.ndarray]:
        epoch, index = divmod(int(step), self.steps)
        return epoch, np.arange(index * self.size, (index + 1) * self.size)


def training_draws(config: Config, keys: np.ndarray) -> tuple[Draws, np.ndarray]:
    mixing, other = draw_mixing(augment_of(config), keys, shape_of(config))
    return {**draw_effects(augment_of(config), keys, shape_of(config)), **mixing}, other


class PredictionBatches:
    """`rows`, whose `ids` these are, in order and in batches of one size: the last repeats its last row."""

    def __init__(self, config: Config, rows: np.ndarray, ids: np.ndarray, size: int, views: int) -> None:
        self.config, self.size, self.views, self.total = config, size, views, len(rows)
        self.count = -(-len(rows) // size)
        self._rows = rows
        self._id_keys = id_keys(bare_ids(ids))
        self.random = config.tta_views == "augment" and views > 1
        # Only a random warp or crop needs new pixels from the host. Other views are made on the chip.
        self.host_views = views if self.random and (warps(augment_of(config)) or config.crop_from) else 1

    def mask(self, batch: int) -> np.ndarray:
        return np.arange(batch * self.size, (batch + 1) * self.size) < self.total

    def rows(self, batch: int) -> np.ndarray:
        return self._rows[self.positions(batch)]

    def keys(self, batch: int, view: int) -> np.ndarray:
        return key(self.config.seed, self._id_keys[self.positions(batch)], view)

    def draws(self, batch: int, view: int) -> Draws:
        return view_draws(self.config, self.keys(batch, view), view, self.random)

    def positions(self, batch: int) -> np.ndarray:
        return np.arange(batch * self.size, (batch + 1) * self.size).clip(max=self.total - 1)


def view_draws(config: Config, keys: np.ndarray, view: int, random: bool) -> Draws:
    """The same entries for every view, so that validation and all views share one compiled step."""
    if config.tta_views == "flips":
        return {"flips": np.tile(np.array([view & 1, view & 2, view & 4], bool), (len(keys), 1))}
    draws = draw_effects(augment_of(config), keys, shape_of(config))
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
        key = (*self._key, epoch, number)
        # np.resize repeats whole copies first, so up-sampling treats all rows alike.
        drawn = [
            np.resize(shuffled(rows, *key, part), count) for part, (rows, count) in enumerate(self._draws)
        ]
        return shuffled(np.concatenate(drawn), *key, "order")


def _draws_per_pass(config: Config, rows: np.ndarray, positive: np.ndarray) -> list[tuple[np.ndarray, int]]:
    share = config.positive_share
    if share is None:
        return [(rows, len(rows))]
    if share < positive.mean():
        raise KitError(
            f"positive_share={share} is below the {positive.mean():.3f} that the training rows already have. "
            "Choose a larger share, or None."
        )
    positives, negatives = rows[positive], rows[~positive]
    if config.resample == "down":
        return [(positives, len(positives)), (negatives, round(len(positives) * (1 - share) / share))]
    return [(positives, round(len(negatives) * share / (1 - share))), (negatives, len(negatives))]
