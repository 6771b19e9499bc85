"""What layers may know of the batch that is being trained on, beyond their inputs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import jax.numpy as jnp
from jax import Array

_present: ContextVar[Array | None] = ContextVar("present", default=None)
labels: ContextVar[Array | None] = ContextVar("labels", default=None)
masks: ContextVar[Array | None] = ContextVar("masks", default=None)


@contextmanager
def training_on(present: Array | None, true_labels: Array, true_masks: Array | None = None) -> Iterator[None]:
    """Show the batch to the layers during a forward pass. `present` is [case, image], with 0 for padding."""
    present_token = _present.set(present)
    labels_token = labels.set(true_labels)
    masks_token = masks.set(true_masks)
    try:
        yield
    finally:
        _present.reset(present_token)
        labels.reset(labels_token)
        masks.reset(masks_token)


def moments(x: Array, axes: Sequence[int]) -> tuple[Array, Array, Array | int]:
    """Batch norm's mean and variance over the images that are no padding, and the count behind them."""
    present = _present.get()
    axes = tuple(axes)
    if present is None or len(x) % present.size:
        mean = x.mean(axes)
        return mean, x.var(axes), x.size // mean.size
    # A network may have cut each image into windows or tokens, which then follow each other.
    real = jnp.repeat(present.ravel() > 0, len(x) // present.size).reshape(-1, *[1] * (x.ndim - 1))
    mean = x.mean(axes, where=real)
    return mean, x.var(axes, where=real), real.mean() * (x.size // mean.size)
