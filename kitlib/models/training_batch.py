"""What layers may know of the batch that is being trained on, beyond their inputs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax.numpy as jnp
from jax import Array

_present: ContextVar[Array | None] = ContextVar("present", default=None)
labels: ContextVar[Array | None] = ContextVar("labels", default=None)


@contextmanager
def training_on(present: Array | None, true_labels: Array) -> Iterator[None]:
    """Around a forward pass. `present` is [case, image], with 0 for padding."""
    tokens = _present.set(present), labels.set(true_labels)
    try:
        yield
    finally:
        for token in tokens:
            token.var.reset(token)


def moments(x: Array, axes: Sequence[int]) -> tuple[Array, Array, Any]:
    """Batch norm's mean and variance over the images that are no padding, and the count behind them."""
    present, axes = _present.get(), tuple(axes)
    if present is None or len(x) % present.size:
        mean = x.mean(axes)
        return mean, x.var(axes), x.size // mean.size
    # A network may have cut each image into windows or tokens, which then follow each other.
    real = jnp.repeat(present.ravel() > 0, len(x) // present.size).reshape(-1, *[1] * (x.ndim - 1))
    mean = x.mean(axes, where=real)
    return mean, x.var(axes, where=real), real.mean() * (x.size // mean.size)
