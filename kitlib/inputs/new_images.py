"""Images to predict, prepared just as each model's training records were. A file is decoded once for all."""

import io
import os
import re
import tempfile
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np
from PIL import Image

from kitlib._errors import KitError, MissingPackage, some, warn
from kitlib._files import explaining_write_errors
from kitlib.data.images.by_row import ByRow
from kitlib.data.images.decoding import (
    ImageFile,
    Preprocess,
    PreprocessError,
    Preprocessing,
    decodes_differently,
    encode_image,
    preprocess_difference,
    preprocess_id,
)
from kitlib.data.images.sources import ImageSource, open_images
from kitlib.data.records.records import Records, check_records_suit
from kitlib.data.tables.table import Table
from kitlib.inputs.readers import Images, RecordImages

# More unreadable files of one kind than both of these are no accident.
_MOST_FILLED = 5
_LARGEST_FILLED_SHARE = 0.02


class NewImages:
    """Records, which are prepared already."""

    def __init__(self, table: Table, prepared: dict[Preprocessing, Images]) -> None:
        self.table = table
        self.prepared = prepared

    def serve(self, wanted: Iterable[Preprocessing], *, again: bool) -> None:
        """Say which preparations are still to be read, and whether an image will be read more than once."""


class _NewFiles(NewImages):
    """What one model's reading prepares for the others waits in a temporary file, so memory does not grow."""

    def __init__(
        self, table: Table, source: ImageSource, function: ByRow, spool: IO[bytes], fill: bool
    ) -> None:
        super().__init__(table, {})
        self.decoded_anew: set[str] = set()  # Ids whose pixels the decoder of the training records got wrong.
        self._ids = table.ids
        self._source = source
        self._function = function
        self._fill = fill
        self._spool = spool
        self._spooled_bytes = 0
        self._lock = threading.Lock()
        self._views: dict[Preprocessing, FileImages] = {}
        self._wanted: list[FileImages] = []
        self._again = False

    def serve(self, wanted: Iterable[Preprocessing], *, again: bool) -> None:
        wanted = list(dict.fromkeys(wanted))
        for preprocessing in wanted:
            if preprocessing not in self._views:
                view = FileImages(self, preprocessing, np.zeros((len(self._ids), 2), np.int64))
                self._views[preprocessing] = self.prepared[preprocessing] = view
        self._wanted = [self._views[preprocessing] for preprocessing in wanted]
        self._again = again

    def image(self, view: "FileImages", row: int) -> bytes:
        offset, length = view.spooled[row]
        if length:
            return os.pread(self._spool.fileno(), length, offset)
        id = self._ids[row]
        file: ImageFile | KitError
        try:
            file = ImageFile(self._source.read(id))
        except KitError as error:
            file = error
        if not self._again:
            return self._prepared(view, file, row)
        for other in self._wanted:
            if not other.spooled[row, 1]:
                self._keep(other, row, self._prepared(other, file, row))
        return self.image(view, row)

    def _prepared(self, view: "FileImages", file: ImageFile | KitError, row: int) -> bytes:
        id = self._ids[row]
        try:
            if isinstance(file, KitError):
                raise file
            function = self._function.of(id) if view.preprocessing.preprocess else None
            image = encode_image(file, view.preprocessing, function)
        except (PreprocessError, MissingPackage) as error:  # The image itself is sound.
            raise type(error)(f"On the image of {id}, {error}") from error.__cause__
        except KitError as error:
            view.unreadable[row] = str(error)
            return _blank(view.preprocessing)
        if view.preprocessing.decoder == 1 and decodes_differently(file.data):
            self.decoded_anew.add(id)
        return image

    def _keep(self, view: "FileImages", row: int, image: bytes) -> None:
        with self._lock, explaining_write_errors(tempfile.gettempdir()):
            self._spool.write(image)
            self._spool.flush()
            view.spooled[row] = self._spooled_bytes, len(image)
            self._spooled_bytes += len(image)

    def check_failures(self, unreadable: dict[int, str]) -> None:
        def named(rows: Iterable[int]) -> str:
            return some(f"{self._ids[row]} ({unreadable[row]})" for row in sorted(rows))

        if not self._fill:
            raise KitError(f'Images cannot be read: {named(unreadable)}. Fix them, or pass on_bad="fill".')
        kinds = {row: re.sub(r"[\d,]+|:.*", "", reason) for row, reason in unreadable.items()}
        ((commonest, count),) = Counter(kinds.values()).most_common(1)
        if count > max(_MOST_FILLED, _LARGEST_FILLED_SHARE * len(self._ids)):
            alike = (row for row, kind in kinds.items() if kind == commonest)
            raise KitError(
                f"At least {count:,} of {len(self._ids):,} images cannot be read for the same reason, which "
                f"is too many to be damage: {named(alike)}. Check the images' place and their format."
            )
        if len(unreadable) == len(self._ids):
            raise KitError(
                f"None of the {len(self._ids):,} images can be read: {named(unreadable)}. Check the ids."
            )


@dataclass(eq=False)
class FileImages:
    """The user's images, as the very bytes that the record writer would store for them."""

    files: _NewFiles
    preprocessing: Preprocessing
    spooled: np.ndarray  # [row, offset or length]
    unreadable: dict[int, str] = field(default_factory=dict)

    def read(self, rows: np.ndarray) -> list[bytes]:
        images = [self.files.image(self, row) for row in rows.tolist()]
        if not self.unreadable.keys().isdisjoint(rows.tolist()):
            self.files.check_failures(self.unreadable.copy())
        return images

    def describe(self, row: int) -> str:
        return self.files.table.ids[row]


@contextmanager
def opened_for(
    rows: Table | Records,
    images: Any,
    wanted: list[Preprocessing],
    preprocess: Preprocess | None,
    *,
    fill: bool,
) -> Iterator[NewImages]:
    """`wanted` has each model's preparation. All of them are checked before an image is read."""
    if isinstance(rows, Records) and images is None:
        for trained_on in wanted:
            check_records_suit(rows, trained_on, "These records")
        yield NewImages(rows.table, dict.fromkeys(wanted, RecordImages([rows])))
        return
    if not isinstance(rows, Table) or images is None:
        raise KitError("Pass Records alone, or a Table from read_table(...) and the place of its images.")
    needed = {trained_on.preprocess for trained_on in wanted if trained_on.preprocess}
    if preprocess is not None and not needed:
        warn("This run's training records were written without `preprocess`, so it is not applied for it.")
    for function in needed:
        if difference := preprocess_difference(function, preprocess_id(preprocess)):
            raise KitError(f"This call has {difference} Pass the same function, unedited, as preprocess=.")
    with open_images(images, rows) as source, tempfile.TemporaryFile() as spool:
        files = _NewFiles(rows, source, ByRow(preprocess if needed else None, rows), spool, fill)
        files.serve(wanted, again=len(wanted) > 1)
        yield files
    if files.decoded_anew:
        warn(
            f"{some(sorted(files.decoded_anew))} are decoded correctly now, but this run trained on an "
            "earlier kitlib's wrong pixels for such files. Write the records again, and train anew."
        )


@contextmanager
def opened(
    rows: Table | Records,
    images: Any,
    trained_on: Preprocessing,
    preprocess: Preprocess | None,
    *,
    fill: bool,
) -> Iterator[tuple[Table, Images]]:
    """The same, for a single model."""
    with opened_for(rows, images, [trained_on], preprocess, fill=fill) as new:
        yield new.table, new.prepared[trained_on]


def _blank(preprocessing: Preprocessing) -> bytes:
    blank = io.BytesIO()
    Image.new("RGB", preprocessing.shape[::-1]).save(blank, "JPEG")
    return blank.getvalue()
