"""The reference notebook's input pipeline, written from its description."""

import math
from typing import Any

from kitlib._optional import tensorflow

tf = tensorflow()
FEATURES = {"image": tf.io.FixedLenFeature([], tf.string), "target": tf.io.FixedLenFeature([], tf.int64, 0)}


def records(files: list[str], *, repeat: bool, shuffle: bool) -> Any:
    dataset = tf.data.TFRecordDataset(files, num_parallel_reads=tf.data.AUTOTUNE).cache()
    dataset = dataset.repeat() if repeat else dataset
    if shuffle:
        options = tf.data.Options()
        options.deterministic = False
        dataset = dataset.shuffle(8192).with_options(options)
    return dataset


def decode(record: Any, size: int) -> tuple[Any, Any]:
    example = tf.io.parse_single_example(record, FEATURES)
    return tf.reshape(tf.io.decode_jpeg(example["image"], channels=3), [size, size, 3]), example["target"]


def batches(files: list[str], size: int, batch: int, *, augment: bool, repeat: bool, shuffle: bool) -> Any:
    """Float32 images in 0-1, and their labels."""

    def prepare(record: Any) -> tuple[Any, Any]:
        image, label = decode(record, size)
        image = tf.cast(image, tf.float32) / 255
        if augment:
            image = tf.image.random_flip_left_right(warp(image, size))
            image = tf.image.random_saturation(image, 0.7, 1.3)
            image = tf.image.random_contrast(image, 0.8, 1.2)
            image = tf.image.random_brightness(image, 0.1)
        return image, label

    dataset = records(files, repeat=repeat, shuffle=shuffle).map(prepare, tf.data.AUTOTUNE)
    return dataset.batch(batch).prefetch(tf.data.AUTOTUNE)


def warp(image: Any, size: int) -> Any:
    """A random 3×3 matrix times all pixel coordinates, then `gather_nd`."""
    angle, shear, zoom_y, zoom_x, down, right = tf.unstack(tf.random.normal([6]))
    angle, shear = angle * math.pi, shear * math.radians(2)
    factors = [
        [[tf.cos(angle), tf.sin(angle), 0], [-tf.sin(angle), tf.cos(angle), 0], [0, 0, 1]],
        [[1, tf.sin(shear), 0], [0, tf.cos(shear), 0], [0, 0, 1]],
        [[1 / (1 + zoom_y / 8), 0, 0], [0, 1 / (1 + zoom_x / 8), 0], [0, 0, 1]],
        [[1, 0, 8 * down], [0, 1, 8 * right], [0, 0, 1]],
    ]
    rotation, shearing, zoom, shift = (tf.convert_to_tensor(factor, tf.float32) for factor in factors)
    axis = tf.range(size, dtype=tf.float32) - size // 2
    pixels = tf.stack([tf.repeat(axis, size), tf.tile(axis, [size]), tf.ones([size * size])])
    moved = tf.cast((rotation @ shearing @ zoom @ shift) @ pixels, tf.int32)[:2]
    source = tf.clip_by_value(moved + size // 2, 0, size - 1)
    return tf.reshape(tf.gather_nd(image, tf.transpose(source)), [size, size, 3])
