"""The user's own augmentation, as a function that changes a few uint8 images in place."""

import copy
import os
import pickle
import random
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any

import numpy as np

from kitlib._functions import argument_count, calling, comes_from, mistake
from kitlib._optional import tensorflow
from kitlib.identity.reach import Reach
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
    tf = tensorflow()
    count = argument_count("augment", function)
    specs = [tf.TensorSpec((*shape, 3), tf.uint8), tf.TensorSpec((2,), tf.int32)]
    function = getattr(function, "python_function", function)  # A tf.function would reuse its first trace.

    def trace() -> Any:
        wrapped = tf.function(lambda *arguments: tf.convert_to_tensor(function(*arguments[:count])))
        return wrapped.get_concrete_function(*specs)

    with calling("augment"):
        traced = _traced_without_draws(function, trace)
    changed = traced.structured_outputs
    _check(changed.dtype.name, changed.shape, changed.shape.is_compatible_with((*shape, 3)), shape)

    def each(image_and_seed: tuple[Any, Any]) -> Any:
        return tf.ensure_shape(traced(*image_and_seed), (*shape, 3))

    batched_specs = [tf.TensorSpec((None, *spec.shape), spec.dtype) for spec in specs]

    @tf.function(autograph=False, input_signature=batched_specs)
    def several(images: Any, seeds: Any) -> Any:
        return tf.map_fn(each, (images, seeds), fn_output_signature=tf.uint8, parallel_iterations=1)

    def apply(images: np.ndarray, keys: np.ndarray) -> None:
        images[:] = several(images, keys.view(np.int32).reshape(-1, 2))

    return apply


def _traced_without_draws(function: Callable[..., Any], trace: Callable[[], Any]) -> Any:
    """Only the graph runs for each image, so what Python draws while it is traced would never change."""
    generators = _NumpyGenerators(function)
    states_before = generators.states()
    draws = []

    def watch(frame: FrameType, event: str, called: Any) -> None:
        if event == "c_call" and (called is os.urandom or isinstance(called.__self__, random.Random)):
            draws.append(called)

    trace()  # Imports and AutoGraph draw too, but only the first time.
    with ThreadPoolExecutor(1, initializer=sys.setprofile, initargs=(watch,)) as watched:
        traced = watched.submit(trace).result()
    if draws or generators.states() != states_before or _constants(traced) != _constants(trace()):
        raise mistake(
            "augment",
            "function draws outside TensorFlow, as from NumPy or `random`. That happens only once, so every "
            "image would get the same change. Draw from `seed`, as in tf.random.stateless_uniform([], seed), "
            "or wrap the code in tf.numpy_function",
        )
    return traced


def _constants(traced: Any) -> list[Any]:
    operations = traced.graph.get_operations()
    return [operation.get_attr("value") for operation in operations if operation.type == "Const"]


class _NumpyGenerators(Reach):
    """Those that a function can reach. Their draws are calls that Python's profiler does not hear of."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._found: list[object] = []
        super().__init__(function)

    def of(self, value: Any) -> Any:
        if isinstance(value, np.random.Generator | np.random.RandomState | np.random.BitGenerator):
            self._found.append(value)
        return super().of(value)

    def states(self) -> bytes:
        """With that of NumPy's global generator."""
        return pickle.dumps([np.random.get_state(legacy=False), self._found])


def _albumentations(transform: Any, shape: Shape) -> InPlace:
    local = threading.local()  # A transform holds its random state, so each thread has its own copy.

    def apply(images: np.ndarray, keys: np.ndarray) -> None:
        if not hasattr(local, "transform"):
            local.transform = copy.deepcopy(transform)
        for image, key in zip(images, keys.tolist(), strict=True):
            local.transform.set_random_seed(key)
            example = {"image": np.ascontiguousarray(image[..., :3])}
            if image.shape[2] == 4:
                example["mask"] = np.ascontiguousarray(image[..., 3])
            example = local.transform(**example)
            changed = np.asarray(example["image"])
            _check(changed.dtype.name, changed.shape, changed.shape == (*shape, 3), shape)
            image[..., :3] = changed
            if image.shape[2] == 4:
                image[..., 3] = example["mask"]

    return apply


def _check(dtype: str, found: object, fits: bool, shape: Shape) -> None:
    if dtype != "uint8" or not fits:
        raise mistake(
            "augment",
            f"must return a uint8 image of shape {(*shape, 3)}, but gave {dtype} of shape {found}. Leave out "
            "resizing and normalising, and in TensorFlow end with tf.saturate_cast(image, tf.uint8)",
        )
