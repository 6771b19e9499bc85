"""The user's own augmentation, as a function that changes a few uint8 images in place."""

import copy
import gc
import os
import random
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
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
    function = getattr(function, "python_function", function)  # A tf.function would reuse its first trace.

    def trace() -> Any:
        wrapped = tf.function(lambda *both: tf.convert_to_tensor(function(*both[:count])))
        return wrapped.get_concrete_function(*specs)

    with calling("augment"):
        one = _traced_without_draws(trace)
    changed = one.structured_outputs
    _check(changed.dtype.name, changed.shape, changed.shape.is_compatible_with((*shape, 3)), shape)

    @tf.function(
        autograph=False, input_signature=[tf.TensorSpec((None, *spec.shape), spec.dtype) for spec in specs]
    )
    def several(images: Any, seeds: Any) -> Any:
        each = lambda pair: tf.ensure_shape(one(*pair), specs[0].shape)  # noqa: E731
        return tf.map_fn(each, (images, seeds), fn_output_signature=tf.uint8, parallel_iterations=1)

    def apply(images: np.ndarray, keys: np.ndarray) -> None:
        images[:] = several(images, keys.view(np.int32).reshape(-1, 2))

    return apply


def _traced_without_draws(trace: Callable[[], Any]) -> Any:
    """Only the graph runs for each image, so what Python draws while it is traced would never change."""
    generators = [one for one in gc.get_objects() if issubclass(type(one), np.random.BitGenerator)]
    before, draws = [str(one.state) for one in generators], []

    def watch(frame: Any, event: str, called: Any) -> None:
        if event == "c_call" and (called is os.urandom or isinstance(called.__self__, random.Random)):
            draws.append(called)

    trace()  # Imports and AutoGraph draw too, but only the first time.
    with ThreadPoolExecutor(1, initializer=sys.setprofile, initargs=(watch,)) as watched:
        one = watched.submit(trace).result()
    if draws or before != [str(one.state) for one in generators] or _constants(one) != _constants(trace()):
        raise mistake(
            "augment",
            "function draws outside TensorFlow, as from NumPy or `random`. That happens only once, so every "
            "image would get the same change. Draw from `seed`, as in tf.random.stateless_uniform([], seed), "
            "or wrap the code in tf.numpy_function",
        )
    return one


def _constants(traced: Any) -> list[Any]:
    return [one.get_attr("value") for one in traced.graph.get_operations() if one.type == "Const"]


def _albumentations(transform: Any, shape: Shape) -> InPlace:
    local = threading.local()  # A transform holds its random state, so each thread has its own copy.

    def apply(images: np.ndarray, keys: np.ndarray) -> None:
        own = local.transform = getattr(local, "transform", None) or copy.deepcopy(transform)
        for image, key in zip(images, keys.tolist(), strict=True):
            own.set_random_seed(key)
            changed = np.asarray(own(image=image)["image"])
            _check(changed.dtype.name, changed.shape, changed.shape == image.shape, shape)
            image[:] = changed

    return apply


def _check(dtype: str, found: object, fits: bool, shape: Shape) -> None:
    if dtype != "uint8" or not fits:
        raise mistake(
            "augment",
            f"must return a uint8 image of shape {(*shape, 3)}, but gave {dtype} of shape {found}. Leave out "
            "resizing and normalising, and in TensorFlow end with tf.saturate_cast(image, tf.uint8)",
        )
