"""`Records`: a table whose rows are paired by id with images in TFRecord files."""

import os
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib._arguments import check_type
from kitlib._display import Report
from kitlib._errors import KitError, setting, some
from kitlib.data.ids import bare_ids
from kitlib.data.images.decoding import Preprocessing, decode_image, preprocess_difference
from kitlib.data.records.foreign import preprocessing_of
from kitlib.data.records.index import MANIFEST, MASKS, UNFINISHED, RecordIndex, Shard
from kitlib.data.tables.table import Table, check_table, take


class Scratch:
    """A temporary folder that lasts as long as anything refers to it."""

    @cached_property
    def path(self) -> Path:
        path = tempfile.mkdtemp(prefix="kitlib-records-")
        weakref.finalize(self, shutil.rmtree, path, ignore_errors=True)
        return Path(path)


class StoredImages:
    """The encoded image of each row of some records. The rest of the kit reads images through this."""

    def __init__(
        self,
        ids: np.ndarray,
        shards: dict[Path, Shard],
        found: np.ndarray,
        preprocessing: Preprocessing | None,
        plain: Sequence[Path],
    ) -> None:
        self.ids = ids
        self.files = list(shards)
        self._plain = [str(file.absolute()) for file in plain or self.files]
        counts = [len(shard.ids) for shard in shards.values()]
        self._shards = np.repeat(np.arange(len(shards)), counts)[found]
        places = np.concatenate([shard.places for shard in shards.values()])[found]
        self._offsets, self.sizes, self.checksums = places.T.copy()
        if preprocessing is None:
            width, height = decode_image(self.read([0])[0]).size
            preprocessing = preprocessing_of([(height, width)])
        self.preprocessing: Preprocessing = preprocessing

    def file_of(self, row: int) -> Path:
        return self.files[self._shards[row]]

    def read(self, rows: Sequence[int] | np.ndarray) -> list[bytes]:
        """The encoded images of these rows. No file stays open, so any thread may call it."""
        rows = np.asarray(rows, dtype="int64")
        columns = (rows, self._shards[rows], self._offsets[rows], self.sizes[rows], self.checksums[rows])
        images: list[bytes] = []
        opened: dict[int, int] = {}
        try:
            for row, shard, offset, size, checksum in np.column_stack(columns).tolist():
                if shard not in opened:
                    if len(opened) == 64:  # Far below any limit on open files.
                        os.close(opened.popitem()[1])
                    opened[shard] = os.open(self._plain[shard], os.O_RDONLY)
                images.append(os.pread(opened[shard], size, offset))
                if zlib.crc32(images[-1]) != checksum & 0xFFFFFFFF:
                    raise KitError(
                        f"'{self.file_of(row)}' is damaged, or was rewritten after it was opened: the image "
                        f"of {self.ids[row]} fails its checksum. Copy or write the records again, and open "
                        "them anew."
                    )
        except OSError as error:
            raise KitError(
                f"'{self.file_of(rows[len(images)])}' cannot be read ({error.strerror}). "
                "If the records were moved or rewritten, open them again."
            ) from error
        finally:
            for descriptor in opened.values():
                os.close(descriptor)
        return images


class StoredMasks:
    """The encoded masks beside some records. `checksums` has 0 for each row that has no mask."""

    def __init__(self, images: StoredImages) -> None:
        shards: dict[Path, Shard] = {}
        for folder in dict.fromkeys(file.parent / MASKS for file in images.files):
            if not (folder / MANIFEST).is_file():
                continue
            index = RecordIndex.load(folder / MANIFEST)
            cuts = {(stored.size, stored.fit) for stored in (index.preprocessing, images.preprocessing)}
            if len(cuts) > 1 or (folder / UNFINISHED).exists():
                raise KitError(f"The masks in '{folder}' are unfinished. Write the records again.")
            shards |= {folder / shard.name: shard for shard in index.shards if shard.ids}
        self.checksums = np.zeros(len(images.ids), np.uint64)
        if not shards:
            return
        found = record_ids(shards).get_indexer(bare_ids(images.ids))
        self._places = np.cumsum(found >= 0) - 1
        self._stored = StoredImages(
            images.ids[found >= 0], shards, found[found >= 0], index.preprocessing, ()
        )
        self.checksums[found >= 0] = self._stored.checksums

    def read(self, rows: np.ndarray) -> list[bytes]:
        """Of rows that have a mask."""
        return self._stored.read(self._places[rows])


class Records(Report):
    """Images in TFRecord files, in the order of their table. Made by `write_records` and `open_records`.

    >>> records = kit.open_records("records/train")
    >>> records.ids.tolist() == records.table.ids.tolist()
    True
    """

    def __init__(
        self,
        table: Table,
        shards: dict[Path, Shard],
        preprocessing: Preprocessing | None = None,
        skipped: dict[str, str] | None = None,
        plain: Sequence[Path] = (),
        scratch: Scratch | None = None,
    ) -> None:
        found = _positions(table, shards)
        self._table = take(table, found >= 0)
        self._unrecorded = take(table, found < 0)
        self._ids = self._table.ids.copy()
        self._ids.flags.writeable = False
        self._images = StoredImages(self._ids, shards, found[found >= 0], preprocessing, plain)
        self._skipped = skipped or {}
        self._scratch = scratch  # Keeps the uncompressed copies on disk for as long as these records live.

    def __len__(self) -> int:
        return len(self._ids)

    @property
    def ids(self) -> np.ndarray:
        """The id of each row of `table`."""
        return self._ids

    @property
    def table(self) -> Table:
        """The rows that have a record. Its columns may be edited, but not its rows or ids."""
        if not np.array_equal(check_table(self._table).ids, self._ids):
            raise KitError(
                "The rows of `records.table.frame` were sorted, dropped or renamed in place, so they no "
                "longer match the images. Edit a copy, and pass it to open_records(source, "
                "table=read_table(copy, ...))."
            )
        return self._table

    @property
    def files(self) -> list[str]:
        """The TFRecord files, as `tf.data.TFRecordDataset` takes them."""
        return [str(file) for file in self._images.files]

    @property
    def skipped(self) -> dict[str, str]:
        """The ids that `on_bad="skip"` left out, each with its reason."""
        return dict(self._skipped)

    @cached_property
    def _masks(self) -> StoredMasks:
        return StoredMasks(self._images)

    def _sections(self) -> list[str | pd.DataFrame]:
        size = " × ".join(map(str, np.ravel(self._images.preprocessing.size)))
        files = self._images.files
        title = (
            f"Records of {len(self):,} images at {size} px, {self._images.sizes.sum() / 1e6:,.1f} MB, "
            f"in {len(files)} {'file' if len(files) == 1 else 'files'} under '{files[0].parent}'"
        )
        if masks := np.count_nonzero(self._masks.checksums):
            title += f", with {masks:,} masks"
        skipped = [f"Left out as unreadable: {some(self._skipped)}"] if self._skipped else []
        return [title, *skipped, *self._table._sections()]


def table_of_source(source: object) -> Table:
    return source.table if isinstance(source, Records) else check_table(source)


def stored_images(records: Records) -> StoredImages:
    return records._images


def stored_masks(records: Records) -> StoredMasks:
    return records._masks


def unrecorded_rows(records: Records) -> Table:
    """The rows of the table that have no record here. External records may hold their images."""
    return records._unrecorded


def check_records(records: object, name: str = "records") -> Records:
    remedy = "Make them with write_records(table, images, out, size), or open_records(<their folder>)."
    return check_type(name, records, Records, "Records", remedy)


def check_records_suit(
    records: Records, trained_on: Preprocessing, which: str, *, scored: bool = True
) -> None:
    """Refuse pictures that were prepared unlike the training records.

    Pictures that are not `scored` only need to have had the same `preprocess` function.
    """
    own = stored_images(records).preprocessing
    if difference := preprocess_difference(trained_on.preprocess, own.preprocess):
        raise KitError(f"{which} have {difference} Write both with the same function.")
    if not scored or own.guessed or trained_on.guessed:
        return
    may_differ = {"size", "quality", "preprocess", "decoder", "value_range", "ranged"}
    if own.fit != "squash" and not np.isclose(np.divide(*own.shape), np.divide(*trained_on.shape), rtol=0.02):
        may_differ.remove("size")  # Another shape shows another part of each picture.
    for name, value in vars(own).items():
        wanted = getattr(trained_on, name)
        if name not in may_differ and value != wanted:
            raise KitError(
                f"{which} were written with {name}={value!r}, and the training records with {wanted!r}, so "
                f"the models would be shown another kind of picture. Write them with {name}={wanted!r}."
            )
    if not _same_scale(own, trained_on):
        wanted = "<the training Records>" if trained_on.ranged == "partly" else trained_on.value_range
        raise KitError(
            f"{which} are on another scale than the training records (value_range={own.value_range} against "
            f"{trained_on.value_range}), so the same value would be another grey. Write them with "
            f"value_range={wanted}."
        )


def _same_scale(own: Preprocessing, trained_on: Preprocessing) -> bool:
    if own.value_range == trained_on.value_range:
        return {own.ranged, trained_on.ranged} != {"given", "partly"}
    # A set in which every file has a scale of its own finds no range, and needs none.
    if own.value_range is None:
        return own.decoder >= 3 and trained_on.ranged != "given"
    return trained_on.value_range is None and own.ranged != "given"


def record_ids(shards: dict[Path, Shard]) -> pd.Index:
    index = pd.Index(bare_ids(id for shard in shards.values() for id in shard.ids), dtype=object)
    if not index.is_unique:
        repeated = index[index.duplicated()].unique()
        holders = (f"'{file}'" for file, shard in shards.items() if repeated[0] in bare_ids(shard.ids))
        raise KitError(
            f"{len(repeated):,} ids have more than one record: {some(repeated)}. The first is in "
            f"{some(holders)}. Leave out the files that repeat others."
        )
    return index


def _positions(table: Table, shards: dict[Path, Shard]) -> np.ndarray:
    """Where each row's record is among all the shards' records, or -1."""
    index = record_ids(shards)
    found: np.ndarray = index.get_indexer(bare_ids(table.ids))
    folder = next(iter(shards)).parent
    if (found < 0).all():
        raise KitError(
            f"No id of the table ({some(table.ids, 2)}) has a record in '{folder}' ({some(index, 2)}). "
            f"Check that the table and its {setting('id')} column belong to these records."
        )
    return found
