"""The devices' memory: its size, how arrays are spread over it, and what is said when it runs out."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from kitlib._errors import KitError

if TYPE_CHECKING:
    import jax

GIB = 2**30
HEADROOM = 0.9  # The share of a device that a step may plan on. Waiting batches and gaps take the rest.
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": GIB, "T": 2**40}
# JAX raises these as a RuntimeError or, once a step has run, as a ValueError.
_ON_A_DEVICE = re.compile("RESOURCE_EXHAUSTED|Out of memory allocating")
# In the words of the system, C++, TensorFlow, OpenCV and PyTorch.
_ON_THE_HOST = re.compile("(Cannot|can't) allocate memory|bad_alloc|OOM when allocating|Insufficient memory")
_REMEDIES = {
    "Training": "Lower batch_size or size, set micro_batch_size, remat=True or shard=True, or use "
    "setup(cores_per_replica=2). kit.preflight finds a size that fits, without a TPU.",
    "Prediction": "Take fewer folds or images at a time, or a smaller batch: "
    "kit.predict(run.model(fold), records, run.config.replace(batch_size=8, micro_batch_size=None)).",
    "Embedding": "Lower batch_size or size, or restart Python to free what earlier work holds.",
}


class OutOfMemory(KitError):
    """The work does not fit in a device's memory, or in the host's."""


def axis_to_split(array: Any, devices: int) -> int | None:
    """The axis along which an array is sharded: the longest that the devices divide evenly.

    None means that it stays whole on every device, as counts and seeds do.
    """
    even = [axis for axis, length in enumerate(array.shape) if length % devices == 0]
    is_real = np.issubdtype(array.dtype, np.floating)
    if even and is_real and devices > 1:
        return max(even, key=lambda axis: array.shape[axis])
    return None


def device_memory() -> int | None:
    """The bytes that one device can hold. A CPU does not say."""
    return _statistics().get("bytes_limit")


def in_use() -> int:
    """The bytes that one device holds now."""
    return _statistics().get("bytes_in_use", 0)


def _statistics() -> dict[str, int]:
    import jax

    return jax.local_devices()[0].memory_stats() or {}


def bytes_taken(compiled: "jax.stages.Compiled") -> int:
    """What a step takes on each device with its arguments and results, by the compiler's count."""
    sizes: Any = compiled.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return held + sizes.temp_size_in_bytes + sizes.generated_code_size_in_bytes


def bytes_needed(message: str) -> int | None:
    """The size in the TPU compiler's refusal.

    >>> bytes_needed("Ran out of memory in memory space hbm. Used 20.50G of 15.75G hbm.") / GIB
    20.5
    """
    found = re.search(r"(?:Used |size=|temporaries \()([\d.]+)([KMGT]?)", message)
    return int(float(found[1]) * _UNITS[found[2]]) if found else None


def in_words(memory: float) -> str:
    return f"{memory / GIB:.2f} GiB" if memory >= GIB else f"{memory / 2**20:.0f} MiB"


def is_exhausted(error: BaseException | None) -> bool:
    return bool(_ON_A_DEVICE.search(str(error)))


@contextmanager
def explaining_memory(work: str) -> Iterator[None]:
    """Turn running out of memory into a KitError with remedies.

    Put it around the whole of a call, since JAX reports the failure wherever a result is next read.
    """
    try:
        yield
    except Exception as error:
        cause = error.__cause__ if isinstance(error, KitError) else error
        if is_exhausted(cause):
            raise OutOfMemory(f"{work} does not fit in a device's memory. {_REMEDIES[work]}") from cause
        if isinstance(cause, MemoryError) or _ON_THE_HOST.search(str(cause)):
            raise OutOfMemory(
                f"{work} ran out of the host's memory. Restart Python to free what earlier work holds, or "
                "use a smaller batch_size, a smaller size or fewer rows at a time."
            ) from cause
        raise
