"""The two tf.data pipelines, for training and for prediction: parallel reads, decoding and warping.

Records are read by offset, and not streamed through a shuffle buffer. That gives a true shuffle, exact
resuming, and folds that never touch each other's images. `own` is this host's rows of each global batch.
"""

from collections.abc import Callable, Generator, Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np

from kitlib._errors import KitError
from kitlib._optional import tensorflow
from kitlib.config.recipe import Config, augment_of, source_size
from kitlib.inputs.augmentation.draws import FRACTION_BITS, draw_warps, warps
from kitlib.inputs.batches import PredictionBatches, TrainingBatches
from kitlib.inputs.readers import Images

Dataset = Any
ByBatch = Callable[[int], np.ndarray]
_PARALLEL_READS = 8  # Batches. Reads wait for a network disk, so this is not tied to the cores.
_PREFETCH = 2
INPUT_REMEDY = (
    "Write the records at the size you train at, keep them on a local disk, "
    'or use augment="light", which leaves the host nothing but decoding.'
)


def training_batches(
    batches: TrainingBatches, images: Images, metadata: Mapping[str, np.ndarray], own: slice, steps: range
) -> Generator[dict[str, Any], None, None]:
    """Everything that the training step takes, for each of `steps`."""
    numbers = tensorflow().data.Dataset.range(steps.start, steps.stop)
    dataset = training_images(batches.config, images, own, numbers, batches.rows, batches.keys)
    for step, pixels in zip(steps, iterate(dataset, images, batches.rows, steps), strict=True):
        yield {"images": pixels, **own_part(batches.inputs(step, metadata), own)}


def training_images(
    config: Config,
    images: Images,
    own: slice,
    steps: Dataset,
    rows: ByBatch,
    keys: ByBatch,
    decoded: Any = None,
) -> Dataset:
    """(step, warped uint8 images) for each of `steps`. A `decoded` image stands in for all, for timing."""
    tf, augment = tensorflow(), augment_of(config)
    warped = warps(augment) or config.crop_from is not None

    def extras(step: int) -> list[np.ndarray]:
        own_keys = keys(step)[own]
        tables = _warp_tables(config, own_keys) if warped else np.zeros(len(own_keys), np.int32)
        return [tables, own_keys.view(np.int32).reshape(-1, 2)]

    def prepare(step: Any, encoded: Any, tables: Any, seed: Any) -> tuple[Any, Any]:
        image = _decode(encoded, source_size(config)) if decoded is None else decoded
        if warped:
            image = _warp(config, image, tables)
        if augment.function is not None:
            image = _apply_users(augment.function, image, tf.ensure_shape(seed, [2]))
        return step, image

    return _batch(parallel_map(_read(images, own, steps, rows, extras), prepare), own)


def prediction_images(batches: PredictionBatches, images: Images, own: slice) -> Dataset:
    """(number, uint8 images): each batch `host_views` times in a row, decoded once."""
    tf, config = tensorflow(), batches.config
    numbers, size, count = tf.data.Dataset.range(batches.count), source_size(config), own.stop - own.start
    if batches.host_views == 1:
        edge = (size - config.size) // 2
        return decoded_images(images, own, numbers, batches.rows, size, slice(edge, edge + config.size))

    def draw(number: np.ndarray, view: np.ndarray) -> np.ndarray:
        return _warp_tables(config, batches.keys(int(number), int(view))[own])

    def views(number: Any, pixels: Any) -> Dataset:
        def with_tables(view: Any) -> tuple[Any, Any, Any]:
            tables = tf.numpy_function(draw, [number, view], tf.int32)
            return tf.fill([count], number), pixels, tf.ensure_shape(tables, [count, 4, config.size])

        return parallel_map(tf.data.Dataset.range(batches.host_views), with_tables, 1)

    copies = decoded_images(images, own, numbers, batches.rows, size).flat_map(as_is(views)).unbatch()
    return _batch(parallel_map(copies, lambda number, *image: (number, _warp(config, *image))), own)


def decoded_images(
    images: Images, own: slice, numbers: Dataset, rows: ByBatch, size: int, crop: slice = slice(None)
) -> Dataset:
    encoded = _read(images, own, numbers, rows)
    return _batch(parallel_map(encoded, lambda number, data: (number, _decode(data, size)[crop, crop])), own)


def iterate(dataset: Dataset, images: Images, rows: ByBatch, numbers: range) -> Iterator[np.ndarray]:
    """The dataset's images. A record that cannot be read or decoded is a KitError that names it."""
    tf, reached = tensorflow(), numbers.start
    try:
        for number, pixels in dataset.as_numpy_iterator():
            reached = int(number)
            yield pixels
    except tf.errors.OpError as error:
        # TensorFlow buries the cause in a stack trace of its own, so the batch is read again here.
        for number in range(reached, min(reached + 2, numbers.stop)):
            _name_unreadable(images, rows(number))
        raise KitError(f"Your augmentation function failed, or reading did: {error.message}") from error


def own_part(arrays: Any, own: slice) -> Any:
    return (
        {name: own_part(one, own) for name, one in arrays.items()}
        if isinstance(arrays, dict)
        else arrays[own]
    )


def parallel_map(dataset: Dataset, function: Callable[..., Any], parallel: int | None = None) -> Dataset:
    return dataset.map(as_is(function), parallel or tensorflow().data.AUTOTUNE, deterministic=True)


def as_is(function: Callable[..., Any]) -> Callable[..., Any]:
    return tensorflow().autograph.experimental.do_not_convert(function)


def _read(
    images: Images,
    own: slice,
    numbers: Dataset,
    rows: ByBatch,
    extras: Callable[[int], list[np.ndarray]] | None = None,
) -> Dataset:
    """(batch number, encoded image, two extras if asked) for each example of each batch."""
    tf, count = tensorflow(), own.stop - own.start

    def fetch(number: np.ndarray) -> list[np.ndarray]:
        encoded = np.array(images.read(rows(int(number))[own]), dtype=object)
        return [np.full(count, number), encoded, *(extras(int(number)) if extras else ())]

    def fetch_tensors(number: Any) -> tuple[Any, ...]:
        types = [tf.int64, tf.string, *([tf.int32, tf.int32] if extras else [])]
        numbers, encoded, *rest = tf.numpy_function(fetch, [number], types)
        return tf.ensure_shape(numbers, [count]), tf.ensure_shape(encoded, [count]), *rest

    return parallel_map(numbers, fetch_tensors, _PARALLEL_READS).unbatch()


def _decode(encoded: Any, size: int) -> Any:
    tf = tensorflow()
    image = tf.io.decode_jpeg(encoded, channels=3)  # It takes PNG too.

    def resized() -> Any:
        return tf.saturate_cast(tf.round(tf.image.resize(image, [size, size], antialias=True)), tf.uint8)

    fits = tf.reduce_all(tf.shape(image)[:2] == size)
    return tf.ensure_shape(tf.cond(fits, lambda: image, resized), [size, size, 3])


def _warp_tables(config: Config, keys: np.ndarray) -> np.ndarray:
    return draw_warps(augment_of(config), keys, config.size, source_size(config))


def _warp(config: Config, image: Any, tables: Any) -> Any:
    return warper(source_size(config))(image, tensorflow().ensure_shape(tables, [4, config.size]))


def _apply_users(function: Callable[..., Any], image: Any, seed: Any) -> Any:
    tf = tensorflow()
    changed = tf.convert_to_tensor(function(image, seed))
    if changed.dtype != tf.uint8 or not changed.shape.is_compatible_with(image.shape):
        raise KitError(
            f"Your augmentation function must return a uint8 image of shape {image.shape}, but gave "
            f"{changed.dtype.name} of shape {changed.shape}. End it with tf.saturate_cast(image, tf.uint8)."
        )
    return tf.ensure_shape(changed, image.shape)


def _batch(examples: Dataset, own: slice) -> Dataset:
    batches = examples.batch(own.stop - own.start, drop_remainder=True)
    return batches.map(as_is(lambda numbers, images: (numbers[0], images))).prefetch(_PREFETCH)


def _name_unreadable(images: Images, rows: np.ndarray) -> None:
    tf = tensorflow()
    for row, encoded in zip(rows, images.read(rows), strict=True):
        try:
            tf.io.decode_jpeg(encoded, channels=3)
        except tf.errors.OpError:
            raise KitError(
                f"The image {images.describe(int(row))} is not a whole JPEG or PNG. "
                "Write or download the records again, or leave that id out of the table."
            ) from None


@cache
def warper(source_size: int) -> Callable[[Any, Any], Any]:
    """A function of a uint8 image and its `draw_warps` tables: nearest pixel, edges clamped.

    It runs on the host: a gather on a TPU would move as many bytes as the whole training step.
    """
    tf = tensorflow()

    # XLA fuses these into one loop. Its gather is left out: on some CPUs it is five times slower.
    @tf.function(jit_compile=True, autograph=False)
    def source_pixels(tables: Any) -> Any:
        row, column = (
            tf.clip_by_value(
                tf.bitwise.right_shift(down[:, None] + across, FRACTION_BITS), 0, source_size - 1
            )
            for down, across in ((tables[0], tables[1]), (tables[2], tables[3]))
        )
        return (row * source_size + column)[..., None]

    return lambda image, tables: tf.gather_nd(tf.reshape(image, [-1, 3]), source_pixels(tables))
