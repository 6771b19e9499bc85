"""The user's own augmentation, as a function that changes a few uint8 images in place."""

import copy
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from kitlib._functions import argument_count, calling, comes_from, mistake
from kitlib._optional import tensorflow
from kitlib.inputs.augmentation.draws import Shape

InPlace = Callable[[np.ndarray, np.ndarray], None]  # Of the images and their keys.


def in_place(function: Any, shape: Shape) -> InPlace:
    """It is tried once here, so that a mistake shows before anything is compiled."""
    apply = (_albumentations if comes_from(function, "albumentations") else _tensorflow)(function, shape)

    def checked(images: np.ndarray, keys: np.ndarray) -> None:
        with calling("augment"):
            apply(images, keys)

    checked(np.zeros((1, *shape, 3), np.uint8), np.zeros(1, np.uint64))
    return checked


def _tensorflow(function: Any, shape: Shape) -> InPlace:
    tf, count = tensorflow(), argument_count("augment", function)
    specs = [tf.TensorSpec((*shape, 3), tf.uint8), tf.TensorSpec((2,), tf.int32)]
    with calling("augment"):
        one = tf.function(lambda *both: tf.convert_to_tensor(function(*both[:count]))).get_concrete_function(
            *specs
        )
    changed = one.structured_outputs
    _check(
        changed.dtype == tf.uint8 and changed.shape.is_compatible_with((*shape, 3)),
        changed.dtype.name,
        changed.shape,
        shape,
    )

    @tf.function(
        autograph=False, input_signature=[tf.TensorSpec((None, *spec.shape), spec.dtype) for spec in specs]
    )
    def several(images: Any, seeds: Any) -> Any:
        each = lambda pair: tf.ensure_shape(one(*pair), specs[0].shape)  # noqa: E731
        return tf.map_fn(each, (images, seeds), fn_output_signature=tf.uint8, parallel_iterations=1)

    def apply(images: np.ndarray, keys: np.ndarray) -> None:
        images[:] = several(images, keys.view(np.int32).reshape(-1, 2))

    return apply


def _albumentations(transform: Any, shape: Shape) -> InPlace:
    local = threading.local()  # A transform holds its random state, so each thread has its own copy.

    def apply(images: np.ndarray, keys: np.ndarray) -> None:
        own = local.transform = getattr(local, "transform", None) or copy.deepcopy(transform)
        for image, key in zip(images, keys.tolist(), strict=True):
            own.set_random_seed(key)
            changed = np.asarray(own(image=image)["image"])
            _check(
                changed.dtype == np.uint8 and changed.shape == image.shape,
                changed.dtype,
                changed.shape,
                shape,
            )
            image[:] = changed

    return apply


def _check(right: bool, dtype: object, found: object, shape: Shape) -> None:
    if not right:
        raise mistake(
            "augment",
            f"must return a uint8 image of shape {(*shape, 3)}, but gave {dtype} of shape {found}. Leave out "
            "resizing and normalising, and in TensorFlow end with tf.saturate_cast(image, tf.uint8)",
        )
