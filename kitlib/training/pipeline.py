"""The tf.data pipelines: parallel reads, parallel decoding and warping, and uint8 batches."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kitlib._errors import KitError
from kitlib._optional import tensorflow
from kitlib.training.augment.draws import draw_warps, warps
from kitlib.training.augment.warp import warper
from kitlib.training.batches import PredictionBatches, TrainingBatches
from kitlib.training.config import Config
from kitlib.training.images import Images

Dataset = Any
_PARALLEL_READS = 8  # Batches. Reads wait for a network disk, so this is not tied to the cores.
_PREFETCH = 2
INPUT_REMEDY = (
    "Write the records at the size you train at, keep them on a local disk, "
    'or use augment="light", which leaves the host nothing but decoding.'
)


class Pipeline:
    """Makes datasets of (batch number, images) that hold the `own` rows of each global batch."""

    def __init__(self, config: Config, images: Images, own: slice) -> None:
        self._tf = tensorflow()
        self._config, self._images, self._own = config, images, own
        self._size = own.stop - own.start
        self._failure: KitError | None = None

    def training(self, batches: TrainingBatches, steps: Dataset) -> Dataset:
        """The batches whose numbers the dataset `steps` gives."""
        tf, config = self._tf, self._config
        augment = config._augment
        warped = warps(augment) or config.crop_from is not None

        def extras(step: int) -> list[np.ndarray]:
            keys = batches.keys(step)[self._own]
            return [
                self._warps(keys) if warped else np.zeros(len(keys), np.int32),
                keys.view(np.int32).reshape(-1, 2),
            ]

        def prepare(step: Any, encoded: Any, tables: Any, seed: Any) -> tuple[Any, Any]:
            image = self.decode(encoded)
            if warped:
                image = self._warp(image, tables)
            if augment.function is not None:
                image = self._apply_users(augment.function, image, tf.ensure_shape(seed, [2]))
            return step, image

        return self._batch(self.map(self.read(steps, batches.rows, extras), prepare)).prefetch(_PREFETCH)

    def prediction(self, batches: PredictionBatches) -> Dataset:
        """Each batch `host_views` times in a row, decoded once."""
        tf, config = self._tf, self._config
        numbers = tf.data.Dataset.range(batches.count)
        if batches.host_views == 1:
            edge = (config._source_size - config.size) // 2
            return self.decoded(numbers, batches.rows, slice(edge, edge + config.size))

        def tables(number: Any, view: Any) -> Any:
            draw = lambda batch, view: self._warps(batches.keys(int(batch), int(view))[self._own])  # noqa: E731
            return tf.ensure_shape(
                tf.numpy_function(draw, [number, view], tf.int32), [self._size, 4, config.size]
            )

        def views(number: Any, images: Any) -> Dataset:
            numbers = tf.fill([self._size], number)
            return self.map(
                tf.data.Dataset.range(batches.host_views),
                lambda view: (numbers, images, tables(number, view)),
                1,
            )

        copies = self.decoded(numbers, batches.rows).flat_map(self.as_is(views)).unbatch()
        warped = self.map(copies, lambda number, image, tables: (number, self._warp(image, tables)))
        return self._batch(warped).prefetch(_PREFETCH)

    def decoded(
        self, numbers: Dataset, rows: Callable[[int], np.ndarray], crop: slice = slice(None)
    ) -> Dataset:
        images = self.map(
            self.read(numbers, rows), lambda number, data: (number, self.decode(data)[crop, crop])
        )
        return self._batch(images).prefetch(_PREFETCH)

    def read(
        self,
        numbers: Dataset,
        rows: Callable[[int], np.ndarray],
        extras: Callable[[int], list[np.ndarray]] | None = None,
    ) -> Dataset:
        """(batch number, encoded image, two extras if asked) for each example of each batch."""
        tf = self._tf

        def fetch(number: np.ndarray) -> list[np.ndarray]:
            try:
                encoded = np.array(self._images.read(rows(int(number))[self._own]), dtype=object)
            except KitError as error:
                self._failure = error  # TensorFlow would bury it in a stack trace of its own.
                raise
            return [np.full(self._size, number), encoded, *(extras(int(number)) if extras else ())]

        def fetch_tensors(number: Any) -> tuple[Any, ...]:
            types = [tf.int64, tf.string, *([tf.int32, tf.int32] if extras else [])]
            numbers, encoded, *rest = tf.numpy_function(fetch, [number], types)
            return tf.ensure_shape(numbers, [self._size]), tf.ensure_shape(encoded, [self._size]), *rest

        return self.map(numbers, fetch_tensors, _PARALLEL_READS).unbatch()

    def decode(self, encoded: Any) -> Any:
        tf, size = self._tf, self._config._source_size
        image = tf.io.decode_jpeg(encoded, channels=3)  # It takes PNG too.

        def resized() -> Any:
            return tf.saturate_cast(tf.round(tf.image.resize(image, [size, size], antialias=True)), tf.uint8)

        fits = tf.reduce_all(tf.shape(image)[:2] == size)
        return tf.ensure_shape(tf.cond(fits, lambda: image, resized), [size, size, 3])

    def iterate(
        self, dataset: Dataset, rows: Callable[[int], np.ndarray], numbers: range
    ) -> Iterator[np.ndarray]:
        """The dataset's images. A record that cannot be read or decoded is a KitError that names it."""
        reached = numbers.start
        try:
            for number, images in dataset.as_numpy_iterator():
                reached = int(number)
                yield images
        except self._tf.errors.OpError as error:
            if self._failure is not None:
                raise self._failure from None
            for number in range(reached, min(reached + 2, numbers.stop)):
                self._name_undecodable(rows(number)[self._own])
            if self._config._augment.function is None:
                raise
            raise KitError(f"Your augmentation function failed: {error.message}") from error

    def _name_undecodable(self, rows: np.ndarray) -> None:
        for row, encoded in zip(rows, self._images.read(rows), strict=True):
            try:
                self._tf.io.decode_jpeg(encoded, channels=3)
            except self._tf.errors.OpError:
                raise KitError(
                    f"The image {self._images.describe(int(row))} is not a whole JPEG or PNG. "
                    "Write or download the records again, or leave that id out of the table."
                ) from None

    def _warps(self, keys: np.ndarray) -> np.ndarray:
        return draw_warps(self._config._augment, keys, self._config.size, self._config._source_size)

    def _warp(self, image: Any, tables: Any) -> Any:
        return warper(self._config._source_size)(image, self._tf.ensure_shape(tables, [4, self._config.size]))

    def _apply_users(self, function: Callable[..., Any], image: Any, seed: Any) -> Any:
        tf = self._tf
        changed = tf.convert_to_tensor(function(image, seed))
        if changed.dtype != tf.uint8 or not changed.shape.is_compatible_with(image.shape):
            raise KitError(
                f"Your augmentation function must return a uint8 image of shape {image.shape}, but gave "
                f"{changed.dtype.name} of shape {changed.shape}. End it with tf.saturate_cast(image, "
                "tf.uint8)."
            )
        return tf.ensure_shape(changed, image.shape)

    def map(self, dataset: Dataset, function: Callable[..., Any], parallel: int | None = None) -> Dataset:
        return dataset.map(self.as_is(function), parallel or self._tf.data.AUTOTUNE, deterministic=True)

    def as_is(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self._tf.autograph.experimental.do_not_convert(function)

    def _batch(self, examples: Dataset) -> Dataset:
        batches = examples.batch(self._size, drop_remainder=True)
        return batches.map(self.as_is(lambda numbers, images: (numbers[0], images)))
