"""Indexing TFRecord files that other programs wrote, and making a table from their features."""

import gzip
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some, warn
from kitlib._files import explaining_write_errors
from kitlib._optional import tensorflow
from kitlib.data import limits
from kitlib.data.records.index import Shard, checksum
from kitlib.data.tables.reading import read_table
from kitlib.data.tables.table import Table

SHARD_COLUMN = "tfrecord"
HEADER, FOOTER = 12, 4  # A record is its length and that length's CRC, the data, and the data's CRC.
_EXTENSION = re.compile(r"\.tfrec(ords?)?|\.gz$", re.IGNORECASE)
_IMAGES = ("image", "image/encoded", "image_raw", "img")
_IDS = ("image_name", "id", "StudyInstanceUID", "image_id", "isic_id", "image/filename", "filename")
_TARGETS = ("target", "class", "label", "image/class/label")
_GROUPS = ("patient_id", "PatientID")
_METADATA = ("sex", "age_approx", "anatom_site_general_challenge", "diagnosis", "width", "height", "fold")


def is_gzip(file: Path) -> bool:
    with file.open("rb") as stream:
        start = stream.read(8)
    # A plain file's first length can begin with the same bytes, but it ends in zeros and is within the limit.
    return start.startswith(b"\x1f\x8b\x08") and (
        int.from_bytes(start, "little") > limits.MAX_RECORD_BYTES or _inflates(file)
    )


def _inflates(file: Path) -> bool:
    try:
        with gzip.open(file) as stream:
            stream.read(1)
    except (OSError, EOFError, zlib.error):
        return False
    return True


def inflate(file: Path, plain: Path) -> None:
    """Copy a gzip file's records into a plain file, since gzip cannot be read from the middle."""
    with gzip.open(file) as stream, explaining_write_errors(plain), plain.open("wb") as copy:
        number = 0
        while header := _inflated(stream, HEADER, file, number):
            copy.write(header + _inflated(stream, _length(header, file, number) + FOOTER, file, number))
            number += 1


def _inflated(stream: IO[bytes] | gzip.GzipFile, size: int, file: Path, number: int) -> bytes:
    try:
        return stream.read(size)
    except (OSError, EOFError, zlib.error) as error:
        raise _damaged(file, number, str(error)) from error


def _damaged(file: Path, number: int, reason: str) -> KitError:
    return KitError(
        f"'{file}' is damaged or is no TFRecord file: record {number + 1}: {reason}. Download or copy it "
        "again."
    )


def _length(header: bytes, file: Path, number: int) -> int:
    if len(header) < HEADER:
        raise _damaged(file, number, "truncated")
    (length,) = struct.unpack("<Q", header[:8])
    if not 0 < length <= limits.MAX_RECORD_BYTES:
        raise _damaged(
            file, number, f"it claims {length:,} bytes, and the limit is {limits.MAX_RECORD_BYTES:,}"
        )
    return int(length)


def _examples(file: Path, plain: Path) -> Iterator[tuple[int, bytes, Any]]:
    """Each record's offset, bytes and features. TensorFlow checks the CRCs, once the lengths prove sane."""
    offsets, end, size = [], 0, plain.stat().st_size
    with plain.open("rb", buffering=0) as stream:
        while end < size:
            stream.seek(end)
            offsets.append(end + HEADER)
            end += HEADER + _length(stream.read(HEADER), file, len(offsets) - 1) + FOOTER
    if end > size:
        raise _damaged(file, len(offsets) - 1, "truncated")
    tf = tensorflow()
    from google.protobuf.message import DecodeError

    records = tf.data.TFRecordDataset(str(plain.absolute())).as_numpy_iterator()
    for number, offset in enumerate(offsets):
        try:
            record = next(records)
            features = tf.train.Example.FromString(record).features.feature
        except tf.errors.OpError as error:
            raise _damaged(file, number, "its checksum is wrong") from error
        except DecodeError as error:
            raise _damaged(file, number, "it is no tf.train.Example") from error
        yield offset, record, features


def scan(file: Path, plain: Path, id_feature: str | None) -> tuple[Shard, list[dict[str, Any]]]:
    """Index a file by reading all of it. Also gives each record's other single-valued features."""
    stem = _EXTENSION.sub("", file.name)
    ids, places, rows = [], [], []
    for number, (offset, record, features) in enumerate(_examples(file, plain)):
        row = {}
        for name in sorted(features):
            kind = features[name].WhichOneof("kind")
            if kind and len(values := getattr(features[name], kind).value) == 1:
                row[name] = values[0]
        name = next((name for name in _IMAGES if isinstance(row.get(name), bytes)), "")
        if not name:
            raise KitError(
                f"'{file}', record {number + 1} has no feature 'image' with the bytes of an image file. It "
                f"has: {some(sorted(features), limit=12)}. Write new records from the images with "
                "write_records."
            )
        image = row.pop(name)
        row = {
            name: value.decode("utf-8", "replace") if isinstance(value, bytes) else value
            for name, value in row.items()
            if not isinstance(value, bytes) or len(value) <= 1024  # Longer ones are masks and the like.
        }
        name = next((name for name in (id_feature, *_IDS) if name in row), None) or "id"
        ids.append(str(row.setdefault(name, f"{stem}-{number}")).strip())
        places.append((offset + record.find(image), len(image), checksum(image)))
        rows.append(row)
    stated = re.search(r"(?<!-of)-(\d+)$", stem)
    if stated and int(stated[1]) != len(ids):
        warn(
            f"'{file}' holds {len(ids):,} records, not the {int(stated[1]):,} in its name. The records count."
        )
    return Shard(file.name, plain.stat().st_size, ids, np.array(places, "int64").reshape(-1, 3)), rows


def shard_numbers(files: list[Path]) -> list[int]:
    """The number in each name, as in train07-2182.tfrec; or the files' positions, if numbers repeat."""
    found = [re.match(r"(\D*)(\d+)", file.name) for file in files]
    names = [(match[1], int(match[2])) for match in found if match]
    return [number for _, number in names] if len(set(names)) == len(files) else list(range(len(files)))


def table_of(rows: list[dict[str, Any]], where: str) -> Table:
    frame = pd.DataFrame(rows)
    id = next(name for name in _IDS if name in frame)
    group = next((name for name in _GROUPS if name in frame), None)
    target: str | list[str] | None = next((name for name in _TARGETS if name in frame), None)
    if target is None:
        others = frame.drop(columns=[id, *_GROUPS, *_METADATA, SHARD_COLUMN], errors="ignore")
        target = [name for name, column in others.items() if column.isin((0, 1)).all()] or None
    elif (frame[target] == -1).all():  # How some writers mark a test set.
        frame, target = frame.drop(columns=target), None
    classes = None
    if isinstance(target, str) and frame[target].dtype.kind == "i" and frame[target].nunique() <= 3:
        top = int(frame[target].max())  # A small part of a many-class set.
        classes = range(top + 1) if 1 < top < 10_000 and frame[target].min() >= 0 else None
    try:
        return read_table(frame, id, target, group, classes=classes)
    except KitError as error:
        raise KitError(
            f"No table can be made from the features of {where}: {error} Or pass open_records(..., "
            "table=...)."
        ) from error
