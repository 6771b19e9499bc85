"""`open_records`: TFRecord files, the kit's own or other people's, paired by id with a table."""

import glob
import os
import re
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib._display import Report
from kitlib._errors import KitError, some, warn
from kitlib._files import PathLike
from kitlib.data import foreign, limits
from kitlib.data.arguments import local_path
from kitlib.data.ids import bare_ids
from kitlib.data.images import Preprocessing, decode_image
from kitlib.data.manifest import MANIFEST, TABLE, UNFINISHED, Manifest, Shard, has_manifest
from kitlib.data.table import Table, check_table, take
from kitlib.data.table_store import load_table

_SHARD_NAME = re.compile(r"[^.].*\.tfrec(ords?)?(-\d+-of-\d+)?(\.gz)?", re.IGNORECASE)


class _Scratch:
    """A temporary folder that lasts as long as anything refers to it."""

    @cached_property
    def path(self) -> Path:
        path = tempfile.mkdtemp(prefix="kitlib-records-")
        weakref.finalize(self, shutil.rmtree, path, ignore_errors=True)
        return Path(path)


class Records(Report):
    """Images in TFRecord files, in the order of their table. Made by `write_records` and `open_records`."""

    def __init__(
        self,
        table: Table,
        shards: dict[Path, Shard],
        preprocessing: Preprocessing | None = None,
        skipped: dict[str, str] | None = None,
        plain: Sequence[Path] = (),
        scratch: _Scratch | None = None,
    ) -> None:
        self._files = list(shards)
        self._plain = [str(file.absolute()) for file in plain or self._files]
        self._scratch = scratch
        self._known_preprocessing = preprocessing
        self._skipped = skipped or {}
        shard_of = np.repeat(np.arange(len(shards)), [len(shard.ids) for shard in shards.values()])
        found = _positions(table, shards)
        self._table = take(table, found >= 0)
        self._unrecorded = take(table, found < 0)  # External records may hold these rows' images.
        self._ids = self._table.ids.copy()
        self._ids.flags.writeable = False
        found = found[found >= 0]
        self._shards = shard_of[found]
        places = np.concatenate([shard.places for shard in shards.values()])[found]
        self._offsets, self._sizes, self._checksums = places.T.copy()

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
        return [str(file) for file in self._files]

    @property
    def skipped(self) -> dict[str, str]:
        """The ids that `on_bad="skip"` left out, each with its reason."""
        return dict(self._skipped)

    @cached_property
    def _preprocessing(self) -> Preprocessing:
        if self._known_preprocessing:
            return self._known_preprocessing
        (image,) = self._read([0])
        try:
            return Preprocessing(min(*decode_image(image).size, limits.MAX_SIZE))
        except KitError as error:
            raise KitError(
                f"The image of {self._ids[0]} in '{self._file_of(0)}' cannot be read ({error}). "
                "Records must hold image files, not raw pixels: write new ones with write_records."
            ) from error

    def _file_of(self, row: int) -> Path:
        return self._files[self._shards[row]]

    def _read(self, rows: Sequence[int] | np.ndarray) -> list[bytes]:
        """The encoded images of these rows. No file stays open, so any thread may call it."""
        rows = np.asarray(rows, dtype="int64")
        columns = (rows, self._shards[rows], self._offsets[rows], self._sizes[rows], self._checksums[rows])
        images: list[bytes] = []
        opened: dict[int, int] = {}
        try:
            for row, shard, offset, size, checksum in zip(
                *(column.tolist() for column in columns), strict=True
            ):
                if shard not in opened:
                    if len(opened) == 64:  # Far below any limit on open files.
                        os.close(opened.popitem()[1])
                    opened[shard] = os.open(self._plain[shard], os.O_RDONLY)
                images.append(os.pread(opened[shard], size, offset))
                if zlib.crc32(images[-1]) != checksum & 0xFFFFFFFF:
                    raise KitError(
                        f"'{self._file_of(row)}' is damaged, or was rewritten after it was opened: the image "
                        f"of {self._ids[row]} fails its checksum. Copy or write the records again, and open "
                        "them anew."
                    )
        except OSError as error:
            raise KitError(
                f"'{self._file_of(rows[len(images)])}' cannot be read ({error.strerror}). "
                "If the records were moved or rewritten, open them again."
            ) from error
        finally:
            for descriptor in opened.values():
                os.close(descriptor)
        return images

    def _sections(self) -> list[str | pd.DataFrame]:
        title = (
            f"Records of {len(self):,} images at {self._preprocessing.size} px, "
            f"{self._sizes.sum() / 1e6:,.1f} MB, in {len(self._files)} "
            f"{'file' if len(self._files) == 1 else 'files'} under '{self._files[0].parent}'"
        )
        skipped = [f"Left out as unreadable: {some(self._skipped)}"] if self._skipped else []
        return [title, *skipped, *self._table._sections()]


def check_records(records: object, name: str = "records") -> Records:
    if not isinstance(records, Records):
        raise KitError(
            f"`{name}` must be Records, but it is a {type(records).__name__}. "
            "Make them with write_records(table, images, out, size), or open_records(<their folder>)."
        )
    return records


def open_records(source: PathLike | Sequence[PathLike], table: Table | None = None) -> Records:
    """Open TFRecord files that `write_records` or another program wrote.

    Args:
        source: A folder, a file, a pattern such as "melanoma-384x384/train*.tfrec", or a list of them.
        table: The truth about labels, groups and folds; records are matched to it by id. Rows without a
            record are reported and left out. By default, the table that the kit stored with its records,
            or one made from the features of other people's.
    """
    if table is not None:
        check_table(table)
    sources = source if isinstance(source, list | tuple) else [source]
    try:
        files = list(
            dict.fromkeys(file for part in sources for file in _find_files(local_path("source", part)))
        )
        if not files:
            raise KitError("`source` is an empty list. Check the pattern that made it.")
        folders = list(dict.fromkeys(file.parent for file in files))
        for folder in folders:
            _refuse_unfinished(folder)
        if table is None:
            _refuse_mixed_sets(files)
        if all(map(has_manifest, folders)) and (own := _open_own(files, folders, table)) is not None:
            return own
        return _open_foreign(files, table)
    except OSError as error:
        raise KitError(
            f"'{error.filename}' cannot be read ({error.strerror}). Check the path and its permissions."
        ) from error


def _find_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if path.is_dir():
        _refuse_unfinished(path)
        if has_manifest(path):
            return [path / shard.name for shard in Manifest.load(path / MANIFEST).shards if shard.ids]
        files = [entry for entry in path.iterdir() if _SHARD_NAME.fullmatch(entry.name)]
        if not files:
            raise KitError(
                f"There are no .tfrec files in '{path}', which holds "
                f"{some(sorted(os.listdir(path))) or 'nothing'}. Pass the folder that holds them, or a "
                "pattern."
            )
    else:
        matches = [Path(name) for name in glob.glob(str(path)) if os.path.isfile(name)]
        files = [file for file in matches if _SHARD_NAME.fullmatch(file.name)] or matches
        if not files:
            raise KitError(
                f"No file matches '{path}'. Check the path, or write the records with write_records."
            )
    return sorted(files)


def _refuse_unfinished(folder: Path) -> None:
    if (folder / UNFINISHED).exists():
        raise KitError(
            f"The records in '{folder}' are incomplete, because write_records did not finish. "
            "Run it again: it keeps the finished shards."
        )


def _refuse_mixed_sets(files: list[Path]) -> None:
    sets = {match[0]: file for file in files if (match := re.search("train|test|val", file.name.lower()))}
    if len(sets) > 1:
        raise KitError(
            f"These files mix different sets: {some(file.name for file in sets.values())}. Choose one with a "
            f"pattern such as '{files[0].parent}/*{max(sets)}*.tfrec', or pass the `table` of the rows that "
            "you want."
        )


def _open_own(files: list[Path], folders: list[Path], table: Table | None) -> Records | None:
    """None where a file is not in its folder's manifest."""
    manifests = {folder: Manifest.load(folder / MANIFEST) for folder in folders}
    listed = {folder / shard.name: shard for folder in folders for shard in manifests[folder].shards}
    if not all(file in listed for file in files):
        return None
    shards = {file: listed[file] for file in files}
    for file, shard in shards.items():
        if not file.is_file() or file.stat().st_size != shard.bytes:
            state = (
                f"has {file.stat().st_size:,} of its {shard.bytes:,} bytes"
                if file.is_file()
                else "is missing"
            )
            raise KitError(f"'{file}' {state}. Copy it again, or run write_records again to restore it.")
    settings = {manifest.preprocessing for manifest in manifests.values()}
    if len(folders) > 1 and (table is None or len(settings) > 1):
        raise KitError(
            f"To open {some(folders)} as one set, they need the same size and fit, and a `table` of all "
            "their rows. Otherwise open each by itself."
        )
    if table is None:
        table = load_table(folders[0] / TABLE)
        if len(files) < sum(1 for shard in listed.values() if shard.ids):
            chosen = {id for shard in shards.values() for id in shard.ids}
            table = take(table, np.array([id in chosen for id in table.ids]))
    skipped = {id: reason for shard in listed.values() for id, reason in shard.skipped.items()}
    return Records(table, shards, settings.pop(), skipped)


def _open_foreign(files: list[Path], table: Table | None) -> Records:
    scratch, shards, plain, rows = _Scratch(), {}, [], []
    for file, number in zip(files, foreign.shard_numbers(files), strict=True):
        plain.append(file)
        if foreign.is_gzip(file):
            plain[-1] = scratch.path / f"{len(plain)}.tfrec"
            foreign.inflate(file, plain[-1])
        shards[file], features = foreign.scan(file, plain[-1], None if table is None else table.id)
        rows += [{**row, foreign.SHARD_COLUMN: number} for row in features]
    where = some(f"'{file}'" for file in files)
    if not rows:
        raise KitError(f"There are no records in {where}. Download or write them again.")
    index = _id_index(shards)
    if table is None:
        table = foreign.table_of(rows, where)
    elif foreign.SHARD_COLUMN not in table.frame:
        numbers = np.array([row[foreign.SHARD_COLUMN] for row in rows])[
            index.get_indexer(bare_ids(table.ids))
        ]
        frame = table.frame.assign(**{foreign.SHARD_COLUMN: numbers})
        table = Table(frame, table.id, table.target, table.group, table.classes)
    records = Records(table, shards, plain=plain, scratch=scratch)
    records._preprocessing  # noqa: B018 - Raw pixels are refused now, and not in the middle of training.
    return records


def _id_index(shards: dict[Path, Shard]) -> pd.Index:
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
    index = _id_index(shards)
    found: np.ndarray = index.get_indexer(bare_ids(table.ids))
    folder = next(iter(shards)).parent
    if (found < 0).all():
        raise KitError(
            f"No id of the table ({some(table.ids, 2)}) has a record in '{folder}' ({some(index, 2)}). "
            "Check that the table and its `id` column belong to these records."
        )
    if (found < 0).any():
        warn(
            f"{(found < 0).sum():,} of {len(table):,} table rows have no record in '{folder}' and are left "
            f"out: {some(table.ids[found < 0])}."
        )
    return found
