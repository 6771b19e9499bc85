"""`open_records`: TFRecord files, the kit's own or other people's, paired by id with a table."""

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kitlib._arguments import check_choice, local_path
from kitlib._errors import KitError, in_python, setting, some, warn
from kitlib._files import PathLike
from kitlib.data.ids import bare_ids
from kitlib.data.images.decoding import preprocess_difference
from kitlib.data.records import foreign
from kitlib.data.records.features import table_of
from kitlib.data.records.index import DRAFT, MANIFEST, TABLE, UNFINISHED, RecordIndex, Shard, has_manifest
from kitlib.data.records.records import Records, Scratch, record_ids, unrecorded_rows
from kitlib.data.tables.storing import load_table
from kitlib.data.tables.table import Table, check_table, take

_PACKED = r"(\.(gz|gzip|z|zz|zlib))?"
# The second, without an extension, is also how checkpoints are named. So it counts only if the first fails.
_SHARD_NAMES = (
    re.compile(rf"[^.].*\.(tfrec|tfr|(tf_?)?records?)([-_.]\d+(-of-\d+)?)?{_PACKED}", re.IGNORECASE),
    re.compile(rf"[^.].*[-_]\d+[-_]of[-_]\d+{_PACKED}", re.IGNORECASE),
)


def open_records(
    source: PathLike | Sequence[PathLike], table: Table | PathLike | None = None, on_missing: str = "raise"
) -> Records:
    """Open TFRecord files that `write_records` or another program wrote.

    Args:
        source: A folder, a file, a pattern such as "melanoma-384x384/train*.tfrec", or a list of them.
        table: The truth about labels, groups and folds; records are matched to it by id. By default, the
            table that the kit stored with its records, or one made from the features of other people's.
            It may be the path of a table that the kit stored as JSON.
        on_missing: "raise" refuses rows of `table` that have no record, unless `write_records` skipped them
            or their `tfrecord` is -1. "skip" leaves them out.

    Returns:
        The Records.

    >>> len(kit.open_records("records/train")) == len(table)
    True
    """
    check_choice("on_missing", on_missing, ("raise", "skip"))
    if isinstance(table, str | os.PathLike) and Path(table).suffix == ".json":
        table = load_table(local_path("table", table))
    records = open_any(source, None if table is None else check_table(table))
    absent = unrecorded_rows(records)
    if len(absent):
        report = (
            f"{len(absent):,} of {len(absent) + len(records):,} table rows have no record in "
            f"'{Path(records.files[0]).parent}': {some(absent.ids)}."
        )
        known = np.isin(bare_ids(absent.ids), bare_ids(records.skipped))
        if isinstance(table, Table) and foreign.SHARD_COLUMN in table.frame:
            known |= (absent.frame[foreign.SHARD_COLUMN] == -1).to_numpy()
        if on_missing == "raise" and not known.all():
            remedy = "pass " + setting(in_python("on_missing", "on_bad"), "skip")
            raise KitError(f"{report} Add their records, or {remedy} to leave them out.")
        warn(f"{report} They are left out.")
    return records


def open_any(source: PathLike | Sequence[PathLike], table: Table | None, guess: bool = False) -> Records:
    """With `guess`, a doubtful label is no error: that is for a caller who wants only ids and features."""
    sources = source if isinstance(source, list | tuple) else [source]
    try:
        found = (file for part in sources for file in _find_files(local_path("source", part)))
        files = list(dict.fromkeys(found))
        if not files:
            raise KitError("`source` is an empty list. Check the pattern that made it.")
        folders = list(dict.fromkeys(file.parent for file in files))
        for folder in folders:
            _refuse_unfinished(folder)
        if table is None:
            _refuse_mixed_sets(files)
        if all(map(has_manifest, folders)):
            own = _open_own(files, folders, table)
            if own is not None:
                return own
        return _open_foreign(files, table, guess)
    except OSError as error:
        remedy = "Check the path and its permissions."
        raise KitError(f"'{error.filename}' cannot be read ({error.strerror}). {remedy}") from error


def _find_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if path.is_dir():
        _refuse_unfinished(path)
        if has_manifest(path):
            return [path / shard.name for shard in RecordIndex.load(path / MANIFEST).shards if shard.ids]
        files = _named_as_shards(list(path.iterdir()))
        if not files:
            holds = some(sorted(os.listdir(path))) or "nothing"
            remedy = "Pass the folder that holds them, or a pattern."
            raise KitError(f"There are no .tfrec files in '{path}', which holds {holds}. {remedy}")
    else:
        matches = [Path(name) for name in glob.glob(str(path)) if os.path.isfile(name)]
        files = _named_as_shards(matches) or matches
        if not files:
            raise KitError(f"No file matches '{path}'. Check the path, or write records with write_records.")
    return sorted(files)


def _named_as_shards(files: list[Path]) -> list[Path]:
    for pattern in _SHARD_NAMES:
        if named := [file for file in files if pattern.fullmatch(file.name)]:
            return named
    return []


def _refuse_unfinished(folder: Path) -> None:
    drafted = folder.name == DRAFT or ((folder / DRAFT).exists() and not has_manifest(folder))
    if drafted or (folder / UNFINISHED).exists():
        raise KitError(
            f"The records in '{folder}' are incomplete, because writing them did not finish. "
            "Run it again: it keeps the finished shards."
        )


def _refuse_mixed_sets(files: list[Path]) -> None:
    sets = {}  # A file of each set, by the word in its name.
    for file in files:
        if match := re.search("train|test|val", file.name.lower()):
            sets[match[0]] = file
    if len(sets) > 1:
        word = max(sets)
        example = sets[word]
        start = example.name.lower().index(word)
        spelling = example.name[start : start + len(word)]
        pattern = f"{glob.escape(str(example.parent))}/*{spelling}*"
        raise KitError(
            f"These files mix different sets: {some(file.name for file in sets.values())}. Choose one with a "
            f"pattern such as '{pattern}', or pass the `table` of the rows that you want."
        )


def _open_own(files: list[Path], folders: list[Path], table: Table | None) -> Records | None:
    """Open the kit's own records. Gives None if any file is not listed in its folder's manifest."""
    manifests = {folder: RecordIndex.load(folder / MANIFEST) for folder in folders}
    listed = {folder / shard.name: shard for folder in folders for shard in manifests[folder].shards}
    if not all(file in listed for file in files):
        return None
    shards = {file: listed[file] for file in files}
    for file, shard in shards.items():
        size = file.stat().st_size if file.is_file() else None
        if size != shard.bytes:
            state = "is missing" if size is None else f"has {size:,} of its {shard.bytes:,} bytes"
            raise KitError(
                f"'{file}' {state}. Copy it again, or {in_python('run write_records', 'write it')} again."
            )
    oldest = min(manifest.preprocessing.decoder for manifest in manifests.values())
    first, *others = (replace(manifest.preprocessing, decoder=oldest) for manifest in manifests.values())
    settings = {replace(preprocessing, preprocess=None) for preprocessing in (first, *others)}
    edited = any(preprocess_difference(first.preprocess, other.preprocess) for other in others)
    if len(folders) > 1 and (table is None or len(settings) > 1 or edited):
        raise KitError(
            f"To open {some(folders)} as one set, they need the same settings, and a `table` of all "
            "their rows. Otherwise open each by itself."
        )
    if table is None:
        table = load_table(folders[0] / TABLE)
        if len(files) < sum(1 for shard in listed.values() if shard.ids):
            chosen = {id for shard in shards.values() for id in shard.ids}
            table = take(table, np.array([id in chosen for id in table.ids]))
    skipped = {id: reason for shard in listed.values() for id, reason in shard.skipped.items()}
    return Records(table, shards, first, skipped)


def _open_foreign(files: list[Path], table: Table | None, guess: bool) -> Records:
    scratch = Scratch()
    shards = {}
    plain_files: list[Path] = []
    rows = []
    shapes = []
    id_feature = None if table is None else table.id
    for file, number in zip(files, foreign.shard_numbers(files), strict=True):
        plain = file
        if foreign.is_compressed(file):
            plain = scratch.path / f"{len(plain_files) + 1}.tfrec"
            foreign.inflate(file, plain)
        plain_files.append(plain)
        scanned = foreign.scan(file, plain, id_feature)
        shards[file] = scanned.shard
        rows += [{**row, foreign.SHARD_COLUMN: number} for row in scanned.rows]
        shapes += scanned.shapes
        foreign.check_count(len(rows), file)
    where = some(f"'{file}'" for file in files)
    if not rows:
        raise KitError(f"There are no records in {where}. Download or write them again.")
    if table is None:
        _number_reused_file_names(shards, rows)
    index = record_ids(shards)
    if table is None:
        table = table_of(rows, where, guess)
    elif foreign.SHARD_COLUMN not in table.frame:
        places = index.get_indexer(bare_ids(table.ids))
        numbers = np.array([row[foreign.SHARD_COLUMN] for row in rows])[places]
        table = replace(table, frame=table.frame.assign(**{foreign.SHARD_COLUMN: numbers}))
    return Records(table, shards, foreign.preprocessing_of(shapes), plain=plain_files, scratch=scratch)


def _number_reused_file_names(shards: dict[Path, Shard], rows: list[dict[str, Any]]) -> None:
    """Give the records ids by position, where different images share a file name.

    That happens where each class numbers its files from 0.jpg. A repeat of the same image stays an error.
    """
    ids = [id for shard in shards.values() for id in shard.ids]
    checksums = np.concatenate([shard.places[:, 2] for shard in shards.values()]).tolist()
    by_name = not any(name in rows[0] for name in foreign.IDS if "filename" not in name)
    distinct_ids = len(set(ids))
    if by_name and distinct_ids < len(ids) and distinct_ids < len(set(zip(ids, checksums, strict=True))):
        for file, shard in shards.items():
            shard.ids = [foreign.id_by_position(file, number) for number in range(len(shard.ids))]
        new_ids = [id for shard in shards.values() for id in shard.ids]
        for row, id in zip(rows, new_ids, strict=True):
            row["id"] = id
