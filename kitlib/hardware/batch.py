"""The one place that computes the batch."""

from kitlib._arguments import whole_number
from kitlib._errors import KitError

RATE_PER_EXAMPLE = 1.25e-6


def global_batch(batch_size: int, replicas: int) -> int:
    """The images in one update: every replica takes `batch_size` of them.

    Args:
        batch_size: Images per replica.
        replicas: REPLICAS, as in `setup().replicas`.

    Returns:
        Their product.

    >>> global_batch(32, 8)
    256
    """
    return whole_number("batch_size", batch_size, 1) * whole_number("replicas", replicas, 1, 65_536)


def steps_per_epoch(n: int, batch_size: int, replicas: int) -> int:
    """The updates in one epoch: `n // (batch_size × replicas)`.

    Args:
        n: The number of training examples.
        batch_size: Images per replica.
        replicas: REPLICAS, as in `setup().replicas`.

    Returns:
        The number of steps. The remainder is dropped, since a TPU needs batches of one shape.

    >>> steps_per_epoch(26156, 32, 8)
    102
    """
    batch = global_batch(batch_size, replicas)
    if whole_number("n", n, 0) < batch:
        smaller = f"batch_size={n // replicas} or less" if n >= replicas else "fewer replicas"
        raise KitError(
            f"{n:,} training examples do not fill one global batch of {batch_size} × {replicas} = {batch}, "
            f"so an epoch would have no steps. Use {smaller}, or more examples."
        )
    return int(n) // batch
