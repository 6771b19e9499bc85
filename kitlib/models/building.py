"""Making Keras layers without disturbing, or depending on, Keras's global settings."""

import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import jax
import keras
import numpy as np

from kitlib.hardware.devices import KERAS_POLICIES


@contextmanager
def building(precision: str, seed: int, *, on_host: bool = True) -> Iterator[None]:
    """Build seeded and in `precision`, and leave Keras's globals as they were.

    The kit's steps place their own copies of the weights, so the originals stay in the host's memory.
    """
    before = (
        keras.config.dtype_policy(),
        keras.distribution.distribution(),
        random.getstate(),
        np.random.get_state(),
    )
    host = None
    if on_host:
        keras.distribution.set_distribution(None)
        with suppress(RuntimeError):  # JAX_PLATFORMS can hide the CPU.
            host = jax.local_devices(backend="cpu")[0]
    keras.config.set_dtype_policy(KERAS_POLICIES[precision])
    keras.utils.set_random_seed(seed)
    try:
        with jax.default_device(host):
            yield
    finally:
        keras.config.set_dtype_policy(before[0])
        keras.distribution.set_distribution(before[1])
        random.setstate(before[2])
        np.random.set_state(before[3])
