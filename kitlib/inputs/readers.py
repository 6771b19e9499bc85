"""Encoded images by row number, from records or straight from the user's files."""

import io
from collections.abc import Sequence
from itertools import groupby
from typing import Protocol

import numpy as np
from PIL import Image

from kitlib._errors import KitError, some
from kitlib.data.images.decoding import Preprocessing, encode_image
from kitlib.data.images.sources import ImageSource
from kitlib.data.records.records import Records, stored_images
from kitlib.hardware.machine import available_memory

_CACHE_SHARE = 0.4


class Images(Protocol):
    def read(self, rows: np.ndarray) -> list[bytes]: ...

    def describe(self, row: int) -> str: ...


class RecordImages:
    """Several sets of records, numbered one after another, and kept in memory once read if they fit."""

    def __init__(self, sets: Sequence[Records], *, cache: bool = True) -> None:
        self._sets = sets
        self._starts = np.cumsum([0, *map(len, sets)])
        self.cached = (
            cache
            and sum(int(stored_images(records).sizes.sum()) for records in sets)
            < _CACHE_SHARE * available_memory()
        )
        self._cache: dict[int, bytes] = {}

    def read(self, rows: np.ndarray) -> list[bytes]:
        found = self._cache if self.cached else {}
        wanted = np.array(sorted({row for row in rows.tolist() if row not in found}), int)
        for records, start in zip(self._sets, self._starts, strict=False):
            if len(own := wanted[(start <= wanted) & (wanted < start + len(records))]):
                found.update(
                    zip(own.tolist(), stored_images(records).read((own - start).tolist()), strict=True)
                )
        return [found[row] for row in rows.tolist()]

    def describe(self, row: int) -> str:
        index = int(np.searchsorted(self._starts, row, side="right")) - 1
        records, own = self._sets[index], int(row - self._starts[index])
        return f"{records.ids[own]} in '{stored_images(records).file_of(own)}'"


class FileImages:
    """The user's images, as the very JPEG bytes that the record writer would store for them."""

    def __init__(
        self, source: ImageSource, ids: np.ndarray, preprocessing: Preprocessing, *, fill: bool
    ) -> None:
        self._source, self._ids, self._preprocessing, self._fill = source, ids, preprocessing, fill
        self.unreadable: dict[int, str] = {}
        blank = io.BytesIO()
        Image.new("RGB", (preprocessing.size, preprocessing.size)).save(blank, "JPEG")
        self._blank = blank.getvalue()

    def read(self, rows: np.ndarray) -> list[bytes]:
        # Padding repeats a row, which is then read once.
        images = [
            image for row, copies in groupby(rows.tolist()) for image in [self._read(row)] * len(list(copies))
        ]
        if self.unreadable and not self._fill:
            named = (f"{self._ids[row]} ({reason})" for row, reason in sorted(self.unreadable.copy().items()))
            raise KitError(
                f'Images cannot be read: {some(named)}. Fix them, or pass on_bad="fill" to give them a '
                "default."
            )
        return images

    def describe(self, row: int) -> str:
        return self._ids[row]

    def _read(self, row: int) -> bytes:
        try:
            return encode_image(self._source.read(self._ids[row]), self._preprocessing)
        except KitError as error:
            self.unreadable[row] = str(error)
            return self._blank
