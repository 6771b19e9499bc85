"""Images by row number: encoded, and then decoded."""

import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Protocol

import numpy as np

from kitlib._errors import KitError
from kitlib._optional import tensorflow
from kitlib.config.config import Config, source_shape
from kitlib.data.images.decoding import decode_image
from kitlib.data.records.masks import from_runs
from kitlib.data.records.records import Records, stored_images, stored_masks
from kitlib.hardware.machine import available_memory
from kitlib.inputs.augmentation import on_host

if TYPE_CHECKING:
    from tensorflow import Tensor

CACHE_SHARE = 0.4


class Images(Protocol):
    def read(self, rows: np.ndarray) -> list[bytes]: ...

    def describe(self, row: int) -> str: ...


class RecordImages:
    """Several sets of records, numbered one after another."""

    def __init__(self, sets: Sequence[Records]) -> None:
        self._sets = sets
        self._starts = np.cumsum([0, *map(len, sets)])

    def read(self, rows: np.ndarray) -> list[bytes]:
        found: dict[int, bytes] = {}
        for records, start in zip(self._sets, self._starts, strict=False):
            in_set = np.sort(rows[(start <= rows) & (rows < start + len(records))])
            if len(in_set):
                encoded = self._read(records, in_set - start)
                found.update(zip(in_set.tolist(), encoded, strict=True))
        return [found[row] for row in rows.tolist()]

    def _read(self, records: Records, rows: np.ndarray) -> list[bytes]:
        return stored_images(records).read(rows)

    def describe(self, row: int) -> str:
        index = int(np.searchsorted(self._starts, row, side="right")) - 1
        records = self._sets[index]
        row_in_set = int(row - self._starts[index])
        return f"{records.ids[row_in_set]} in '{stored_images(records).file_of(row_in_set)}'"


class RecordMasks(RecordImages):
    """Their masks. Only rows that have one can be read."""

    def __init__(self, sets: Sequence[Records]) -> None:
        super().__init__(sets)
        self._have = np.concatenate([stored_masks(records).checksums for records in sets]) > 0

    def _read(self, records: Records, rows: np.ndarray) -> list[bytes]:
        return stored_masks(records).read(rows)

    def decoded(self, rows: np.ndarray) -> dict[int, np.ndarray]:
        """By row, for those that have one."""
        rows = rows[self._have[rows]]
        return dict(zip(rows.tolist(), map(from_runs, self.read(rows)), strict=True))


@dataclass(frozen=True)
class Chosen:
    """Some rows of other images, numbered from 0. One that comes twice is read twice."""

    images: Images
    rows: np.ndarray

    def read(self, rows: np.ndarray) -> list[bytes]:
        return self.images.read(self.rows[rows])

    def describe(self, row: int) -> str:
        return self.images.describe(self.rows[row])


class Pixels:
    """Images decoded to one shape. Of the first `keep` rows, those that fit in memory are decoded once.

    With `masks`, each has its mask as a fourth channel, so that one crop and one warp serve both.
    """

    def __init__(
        self, images: Images, shape: tuple[int, int], keep: int = 0, masks: RecordMasks | None = None
    ) -> None:
        self._tf = tensorflow()
        self.images = images
        self._masks = masks
        self.shape = (*shape, 4 if masks else 3)
        self._decoder = _decoder((*shape, 3))
        room = int(CACHE_SHARE * available_memory()) // math.prod(self.shape) if keep else 0
        self.cached = min(keep, room)
        self._cache = np.empty((self.cached, *self.shape), np.uint8)  # It takes memory only as it fills.
        self._kept: dict[int, np.ndarray] = {}

    def get(self, rows: np.ndarray) -> list[np.ndarray]:
        """The pictures of these rows, which must not be changed. Any thread may call it."""
        found = {row: self._kept.get(row) for row in rows.tolist()}  # Padding repeats a row.
        if missing := [row for row, image in found.items() if image is None]:
            decoded = self.decode(missing, self.images.read(np.array(missing)))
            masks = self._masks.decoded(np.array(missing)) if self._masks else {}
            for row, image in zip(missing, decoded, strict=True):
                found[row] = self._placed(row, image, masks.get(row))
        return [found[row] for row in rows.tolist()]  # type: ignore[misc]

    def _placed(self, row: int, image: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        """The picture with its mask, in the cache if that has a place for it."""
        is_kept = row < self.cached
        if not (is_kept or self._masks):
            return image
        out = self._cache[row] if is_kept else np.empty(self.shape, np.uint8)
        if self._masks:
            on_host.join_mask(image, mask, out)
        else:
            out[:] = image
        if is_kept:
            self._kept[row] = out
        return out

    def decode(self, rows: Sequence[int], encoded: Sequence[bytes]) -> np.ndarray:
        try:
            decodable = self._tf.constant(list(map(_jpeg_or_png, encoded)))
            return np.asarray(memoryview(self._decoder(decodable)))
        except (self._tf.errors.OpError, KitError):
            if len(rows) > 1:  # One by one, to name the culprit.
                return np.concatenate([self.decode([row], [encoded[n]]) for n, row in enumerate(rows)])
            raise KitError(
                f"The image {self.images.describe(rows[0])} is not a whole JPEG or PNG. "
                "Write or download the records again, or leave that id out of the table."
            ) from None


def _jpeg_or_png(data: bytes) -> bytes:
    """Other people's records may hold formats that TensorFlow's decoder lacks."""
    if data.startswith((b"\xff\xd8", b"\x89PNG")):
        return data
    png = io.BytesIO()
    decode_image(data).save(png, "PNG", compress_level=0, icc_profile=None)
    return png.getvalue()


def record_pixels(sets: Sequence[Records], config: Config, *, cache: bool = True) -> Pixels:
    keep = sum(map(len, sets)) if cache else 0
    masks = RecordMasks(sets) if config.mask_loss else None
    return Pixels(RecordImages(sets), source_shape(config), keep, masks)


@cache
def _decoder(shape: tuple[int, int, int]) -> Callable[["Tensor"], "Tensor"]:
    """A function that decodes many images in one call, during which Python's lock is free."""
    tf = tensorflow()

    def resized(image: "Tensor") -> "Tensor":
        return tf.saturate_cast(tf.round(tf.image.resize(image, shape[:2], antialias=True)), tf.uint8)

    def decode_image_bytes(data: "Tensor") -> "Tensor":
        # It takes PNG too. Another library's decoder would give a stored run slightly other pixels.
        image = tf.io.decode_jpeg(data, channels=3)
        return tf.cond(tf.reduce_all(tf.shape(image) == shape), lambda: image, lambda: resized(image))

    def decode_all(encoded: "Tensor") -> "Tensor":
        signature = tf.TensorSpec(shape, tf.uint8)
        return tf.map_fn(decode_image_bytes, encoded, parallel_iterations=1, fn_output_signature=signature)

    return tf.function(decode_all, autograph=False).get_concrete_function(tf.TensorSpec((None,), tf.string))
