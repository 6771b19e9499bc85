"""The two pipelines, for training and for prediction. Threads fill parts of uint8 batches, a few ahead.

Records are read by offset, and not streamed through a shuffle buffer. That gives a true shuffle, exact
resuming, and folds that never touch each other's images. `own` is this host's rows of each global batch.
"""

import math
import os
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from functools import cache
from typing import Any

import numpy as np

from kitlib._errors import KitError
from kitlib.config.config import Config, augment_of, shape_of, source_shape
from kitlib.hardware import machine
from kitlib.inputs.augmentation import on_host, own_function
from kitlib.inputs.augmentation.draws import draw_warps, warps
from kitlib.inputs.batches import Pictures, PredictionBatches, TrainingBatches
from kitlib.inputs.readers import Pixels

Fill = Callable[[np.ndarray, slice], None]  # Writes these rows of a batch into the array that it is given.
INPUT_REMEDY = (
    "Write the records at the size you train at, keep them on a local disk, "
    'or use augment="light", which leaves the host nothing but decoding.'
)
_PIXELS_A_TASK = 1_200_000
_IMAGES_A_TASK = 32
_BYTES_AHEAD = 2**28
_ALIGNMENT = 64  # JAX and TensorFlow copy an array that is not aligned so.
# The most time that an image spends under Python's lock. More cores do not shorten that part.
SECONDS_IN_SERIES = 25e-6


def training_batches(
    batches: TrainingBatches, pixels: Pixels, metadata: Mapping[str, np.ndarray], own: slice, steps: range
) -> Generator[dict[str, Any], None, None]:
    """Everything that the training step takes, for each of `steps`."""
    fill = training_fill(batches.config, pixels)
    fills = (fill(batches.pictures(step, own)) for step in steps)
    count = (own.stop - own.start) * batches.width
    images = in_parallel(fills, count, shape_of(batches.config), channels=pixels.shape[2])

    def joined() -> Generator[dict[str, Any], None, None]:
        with closing(images):
            for step, batch in zip(steps, images, strict=True):
                yield {"images": batch, **own_part(batches.inputs(step, metadata), own, batches.size)}

    return joined()  # Not a generator itself, so that a mistake in the user's function shows at once.


def training_fill(config: Config, pixels: Pixels) -> Callable[[Pictures], Fill]:
    """From a batch's pictures to the work on them: the crop and the warp, then the user's function."""
    augment = augment_of(config)
    shape = shape_of(config)
    function = None if augment.function is None else own_function.in_place(augment.function, shape)

    def of_batch(pictures: Pictures) -> Fill:
        rows = pictures.rows
        keys = pictures.geometry
        place = _warping(config, keys) if warps(augment) or config.crop_from else _centring

        def fill(out: np.ndarray, part: slice) -> None:
            place(pixels.get(rows[part]), out, part)
            if function:
                function(out, keys[part])

        return fill

    return of_batch


def prediction_images(
    batches: PredictionBatches, pixels: Pixels, own: slice
) -> Generator[np.ndarray, None, None]:
    """Each batch `host_views` times in a row, decoded once."""
    config = batches.config
    count = own.stop - own.start

    def decoding(rows: np.ndarray) -> Fill:
        return lambda out, part: _centring(pixels.get(rows[part]), out, part)

    def viewing(sources: np.ndarray, keys: np.ndarray) -> Fill:
        place = _warping(config, keys)
        return lambda out, part: place(sources[part], out, part)

    fills = (decoding(batches.rows(number)[own]) for number in range(batches.count))
    if batches.host_views == 1:
        yield from in_parallel(fills, count, shape_of(config))
        return
    with closing(in_parallel(fills, count, source_shape(config))) as decoded:
        views = (
            viewing(sources, batches.geometry(number, view)[own])
            for number, sources in enumerate(decoded)
            for view in range(batches.host_views)
        )
        yield from in_parallel(views, count, shape_of(config))


def decode_ahead(pixels: Pixels, until: Callable[[], bool]) -> None:
    """Fill the cache while there is nothing else to do, as when the steps compile."""
    rows = np.arange(pixels.cached)
    threads = threads_for(machine.cores())
    stride = _IMAGES_A_TASK * threads
    for start in range(0, len(rows), stride):
        if until():
            return
        parts = np.array_split(rows[start : start + stride], threads)
        list(_pool().map(pixels.get, parts))


def in_parallel(
    fills: Iterable[Fill], count: int, shape: tuple[int, int], channels: int = 3
) -> Generator[np.ndarray, None, None]:
    """A batch of `count` images from each of `fills`, in their order."""
    check_room(count, shape)
    parts, ahead = share_out(machine.cores(), count, shape)
    pending: deque[tuple[np.ndarray, list[Future[None]]]] = deque()
    spare: list[np.ndarray] = []

    def finished() -> np.ndarray:
        batch, tasks = pending[0]
        for task in tasks:
            task.result()
        pending.popleft()  # Only now, so that after an error the batch's other tasks are waited for.
        return batch

    try:
        for fill in fills:
            out = _recycled(spare, (count, *shape, channels))
            pending.append((out, [_pool().submit(fill, out[part], part) for part in parts]))
            if len(pending) > ahead:
                yield finished()
        while pending:
            yield finished()
    finally:
        wait([task for _, tasks in pending for task in tasks if not task.cancel()])


def _recycled(spare: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """An aligned array, whose memory goes back to `spare` when its last view is gone.

    Memory is reused because touching new pages costs more than the warp.
    """
    size = math.prod(shape)
    memory = spare.pop() if spare else np.empty(size + _ALIGNMENT, np.uint8)
    offset = -memory.ctypes.data % _ALIGNMENT
    lent = np.frombuffer(memory.data, np.uint8, size, offset)
    weakref.finalize(lent, spare.append, memory)
    return lent.reshape(shape)


def check_room(count: int, shape: tuple[int, int]) -> None:
    size = count * 3 * math.prod(shape)
    if size > _BYTES_AHEAD and 4 * size > machine.available_memory():
        raise KitError(
            f"A batch of {count:,} images of {shape[0]} × {shape[1]} px takes {size / 2**30:.1f} GiB, and "
            "this machine has no room for four. Lower batch_size or size, or for large bags images_per_case."
        )


def share_out(cores: int, count: int, shape: tuple[int, int]) -> tuple[list[slice], int]:
    """The parts of a batch that are one task each, and how many batches ahead keep all threads busy.

    >>> [share_out(cores, 256, (128, 128))[1] for cores in (4, 24, 224)]
    [2, 7, 16]
    """
    step = min(max(_PIXELS_A_TASK // math.prod(shape), 1), _IMAGES_A_TASK)
    parts = [slice(start, min(start + step, count)) for start in range(0, count, step)]
    wanted = -(-2 * threads_for(cores) // len(parts))
    affordable = _BYTES_AHEAD // (count * 3 * math.prod(shape))
    return parts, max(1, min(wanted, affordable))


def own_part(arrays: Any, own: slice | np.ndarray, examples: int | None = None) -> Any:
    """These rows of each array; or these of its `examples`, each of which may have several rows."""
    if isinstance(arrays, list):
        return [own_part(values, own, examples) for values in arrays]
    if isinstance(arrays, dict):
        return {name: own_part(values, own, examples) for name, values in arrays.items()}
    by_example = arrays.reshape(examples or len(arrays), -1, *arrays.shape[1:])
    return by_example[own].reshape(-1, *arrays.shape[1:])


def _warping(config: Config, keys: np.ndarray) -> Callable[[Any, np.ndarray, slice], None]:
    augment = augment_of(config)
    drawn = draw_warps(augment, keys, shape_of(config), source_shape(config))
    return lambda sources, out, part: on_host.warp(sources, out, drawn, part, augment.interpolation)


def _centring(sources: list[np.ndarray], out: np.ndarray, part: slice) -> None:
    height, width = out.shape[1:3]
    top = (sources[0].shape[0] - height) // 2
    left = (sources[0].shape[1] - width) // 2
    for image, source in zip(out, sources, strict=True):
        on_host.copy(source[top : top + height, left : left + width], image)


def threads_for(cores: int) -> int:
    """One more than the cores, to cover a wait for the disk. Beyond 64, they would only queue for Python."""
    return min(cores + 1, 64)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads_for(machine.cores()), "kitlib-input")


os.register_at_fork(after_in_child=_pool.cache_clear)  # A child inherits the pool, but not its threads.
