"""Images by row number: encoded, from records or straight from the user's files, and then decoded."""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import numpy as np
from PIL import Image

from kitlib._errors import KitError, some, warn
from kitlib._optional import tensorflow
from kitlib.config.config import Config, source_shape
from kitlib.data.images.by_row import ByRow
from kitlib.data.images.decoding import (
    PreprocessError,
    Preprocessing,
    decode_image,
    decodes_differently,
    encode_image,
    preprocess_difference,
    preprocess_id,
)
from kitlib.data.images.sources import ImageSource, open_images
from kitlib.data.records.records import Records, check_records_suit, stored_images
from kitlib.data.tables.table import Table
from kitlib.hardware.machine import available_memory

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
            if len(own := np.sort(rows[(start <= rows) & (rows < start + len(records))])):
                found.update(zip(own.tolist(), stored_images(records).read(own - start), strict=True))
        return [found[row] for row in rows.tolist()]

    def describe(self, row: int) -> str:
        index = int(np.searchsorted(self._starts, row, side="right")) - 1
        records, own = self._sets[index], int(row - self._starts[index])
        return f"{records.ids[own]} in '{stored_images(records).file_of(own)}'"


@dataclass(frozen=True)
class Chosen:
    """Some rows of other images, numbered from 0. One that comes twice is read twice."""

    images: Images
    rows: np.ndarray

    def read(self, rows: np.ndarray) -> list[bytes]:
        return self.images.read(self.rows[rows])

    def describe(self, row: int) -> str:
        return self.images.describe(self.rows[row])


class FileImages:
    """The user's images, as the very bytes that the record writer would store for them."""

    def __init__(
        self,
        source: ImageSource,
        ids: np.ndarray,
        preprocessing: Preprocessing,
        preprocess: ByRow,
        fill: bool,
    ) -> None:
        self._source, self._ids, self._fill = source, ids, fill
        self._preprocessing, self._preprocess = preprocessing, preprocess
        self.unreadable: dict[int, str] = {}
        self.decoded_anew: set[str] = set()  # Ids whose pixels the decoder of the training records got wrong.
        blank = io.BytesIO()
        Image.new("RGB", preprocessing.shape[::-1]).save(blank, "JPEG")
        self._blank = blank.getvalue()

    def read(self, rows: np.ndarray) -> list[bytes]:
        images = list(map(self._read, rows.tolist()))
        if self.unreadable and not self._fill:
            named = (f"{self._ids[row]} ({reason})" for row, reason in sorted(self.unreadable.copy().items()))
            raise KitError(f'Images cannot be read: {some(named)}. Fix them, or pass on_bad="fill".')
        return images

    def describe(self, row: int) -> str:
        return self._ids[row]

    def _read(self, row: int) -> bytes:
        try:
            data = self._source.read(self._ids[row])
            image = encode_image(data, self._preprocessing, self._preprocess.of(self._ids[row]))
        except PreprocessError as error:
            raise PreprocessError(f"On the image of {self._ids[row]}, {error}") from error.__cause__
        except KitError as error:
            self.unreadable[row] = str(error)
            return self._blank
        if self._preprocessing.decoder == 1 and decodes_differently(data):
            self.decoded_anew.add(self._ids[row])
        return image


@contextmanager
def opened(
    rows: Table | Records, images: Any, trained_on: Preprocessing, preprocess: Any, *, fill: bool
) -> Iterator[tuple[Table, Images]]:
    """New images, prepared just as a run's training records were."""
    if isinstance(rows, Records) and images is None:
        check_records_suit(rows, trained_on, "These records")
        yield rows.table, RecordImages([rows])
        return
    if not isinstance(rows, Table) or images is None:
        raise KitError("Pass Records alone, or a Table from read_table(...) and the place of its images.")
    if trained_on.preprocess is None and preprocess is not None:
        warn("This run's training records were written without `preprocess`, so it is not applied for it.")
    elif difference := preprocess_difference(trained_on.preprocess, preprocess_id(preprocess)):
        raise KitError(f"This call has {difference} Pass the same function, unedited, as preprocess=.")
    with open_images(images, rows) as source:
        by_row = ByRow(preprocess if trained_on.preprocess else None, rows)
        files = FileImages(source, rows.ids, trained_on, by_row, fill=fill)
        yield rows, files
    if files.decoded_anew:
        warn(
            f"{some(sorted(files.decoded_anew))} are decoded correctly now, but this run trained on an "
            "earlier kitlib's wrong pixels for such files. Write the records again, and train anew."
        )


class Pixels:
    """Images decoded to one shape. Of the first `keep` rows, those that fit in memory are decoded once."""

    def __init__(self, images: Images, shape: tuple[int, int], keep: int = 0) -> None:
        self._tf, self.images, self.shape = tensorflow(), images, (*shape, 3)
        self._decoder = _decoder(self.shape)
        room = int(CACHE_SHARE * available_memory()) // math.prod(self.shape) if keep else 0
        self.cached = min(keep, room)
        self._cache = np.empty((self.cached, *self.shape), np.uint8)  # It takes memory only as it fills.
        self._kept: dict[int, np.ndarray] = {}

    def get(self, rows: np.ndarray) -> list[np.ndarray]:
        """The pictures of these rows, which must not be changed. Any thread may call it."""
        found = {row: self._kept.get(row) for row in rows.tolist()}  # Padding repeats a row.
        if missing := [row for row, image in found.items() if image is None]:
            decoded = self.decode(missing, self.images.read(np.array(missing)))
            for row, image in zip(missing, decoded, strict=True):
                found[row] = image
                if row < self.cached:
                    self._cache[row] = image
                    self._kept[row] = self._cache[row]
        return [found[row] for row in rows.tolist()]  # type: ignore[misc]

    def decode(self, rows: Sequence[int], encoded: Sequence[bytes]) -> np.ndarray:
        try:
            return np.asarray(memoryview(self._decoder(self._tf.constant(list(map(_jpeg_or_png, encoded))))))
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
    return Pixels(RecordImages(sets), source_shape(config), keep=cache * sum(map(len, sets)))


@cache
def _decoder(shape: tuple[int, int, int]) -> Callable[[Any], Any]:
    """For many images in one call, during which Python's lock is free."""
    tf = tensorflow()

    def resized(image: Any) -> Any:
        return tf.saturate_cast(tf.round(tf.image.resize(image, shape[:2], antialias=True)), tf.uint8)

    def one(data: Any) -> Any:
        # It takes PNG too. Another library's decoder would give a stored run slightly other pixels.
        image = tf.io.decode_jpeg(data, channels=3)
        return tf.cond(tf.reduce_all(tf.shape(image) == shape), lambda: image, lambda: resized(image))

    def many(encoded: Any) -> Any:
        signature = tf.TensorSpec(shape, tf.uint8)
        return tf.map_fn(one, encoded, parallel_iterations=1, fn_output_signature=signature)

    return tf.function(many, autograph=False).get_concrete_function(tf.TensorSpec((None,), tf.string))
