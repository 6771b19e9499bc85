"""The devices' memory: its size, how arrays are spread over it, and what is said when it runs out."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from kitlib._errors import KitError

# JAX raises these as a RuntimeError or, once a step has run, as a ValueError.
_ON_A_DEVICE = re.compile("RESOURCE_EXHAUSTED|Out of memory allocating")
# In the words of the system, C++, TensorFlow, OpenCV and PyTorch.
_ON_THE_HOST = re.compile("(Cannot|can't) allocate memory|bad_alloc|OOM when allocating|Insufficient memory")
_REMEDIES = {
    "Training": "Lower batch_size or size, set micro_batch_size, remat=True or shard=True, or use "
    "setup(cores_per_replica=2). kit.preflight finds a size that fits, without a TPU.",
    "Prediction": "Take fewer folds or images at a time, or a smaller batch: "
    "kit.predict(run.model(fold), records, run.config.replace(batch_size=8, micro_batch_size=None)).",
}


def axis_to_split(array: Any, devices: int) -> int | None:
    """The whole rule of sharding: the longest axis that the devices divide. Counts and seeds stay whole."""
    even = [axis for axis, length in enumerate(array.shape) if length % devices == 0]
    is_real = np.issubdtype(array.dtype, np.floating)
    return max(even, key=lambda axis: array.shape[axis]) if even and is_real and devices > 1 else None


def device_memory() -> int | None:
    """The bytes that one device can hold. A CPU does not say."""
    import jax

    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


@contextmanager
def explaining_memory(work: str) -> Iterator[None]:
    """Around the whole of a call, since JAX reports it wherever a result is next read."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__ if isinstance(error, KitError) else error
        if _ON_A_DEVICE.search(str(cause)):
            raise KitError(f"{work} does not fit in a device's memory. {_REMEDIES[work]}") from cause
        if isinstance(cause, MemoryError) or _ON_THE_HOST.search(str(cause)):
            raise KitError(
                f"{work} ran out of the host's memory. Restart Python to free what earlier work holds, or "
                "use a smaller batch_size, a smaller size or fewer rows at a time."
            ) from cause
        raise
