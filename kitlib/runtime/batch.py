"""The one place that computes the batch."""

from numbers import Integral

from kitlib._errors import KitError

RATE_PER_EXAMPLE = 1.25e-6


def global_batch(batch_size: int, replicas: int) -> int:
    """The number of images in one update: every replica takes `batch_size` of them."""
    return _count("batch_size", batch_size, 1) * _count("replicas", replicas, 1)


def steps_per_epoch(n: int, batch_size: int, replicas: int) -> int:
    """The updates in one pass over `n` training examples. The remainder is dropped.

    >>> steps_per_epoch(26156, 32, 8)
    102
    """
    batch = global_batch(batch_size, replicas)
    if _count("n", n, 0) < batch:
        smaller = f"batch_size={n // replicas} or less" if n >= replicas else "fewer replicas"
        raise KitError(
            f"{n:,} training examples do not fill one global batch of {batch_size} × {replicas} = {batch}, "
            f"so an epoch would have no steps. Use {smaller}, or more examples."
        )
    return int(n) // batch


def _count(name: str, value: int, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise KitError(f"{name}={value!r} is not valid. Give a whole number of at least {least}.")
    return int(value)
