"""Indexing TFRecord files that other programs wrote."""

import io
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from kitlib._errors import KitError, some, warn
from kitlib._files import explaining_write_errors
from kitlib._optional import tensorflow
from kitlib.data import limits
from kitlib.data.images.decoding import Preprocessing, decode_image
from kitlib.data.images.levels import DECODER
from kitlib.data.records.index import Shard, checksum

SHARD_COLUMN = "tfrecord"
# A record is a header (its length and that length's CRC), the data, and a footer (the data's CRC).
HEADER = 12
FOOTER = 4
_EXTENSION = re.compile(r"\.tfrec(ords?)?|\.gz$", re.IGNORECASE)
_IMAGES = ("image", "image/encoded", "image_raw", "img")
IDS = ("image_name", "id", "StudyInstanceUID", "image_id", "isic_id", "image/filename", "filename")
TARGETS = ("target", "class", "label", "image/class/label", "labels")
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_BLOCK = 2**16
_WRITE_ANEW = "Write new records from the images."


class Scan(NamedTuple):
    shard: Shard
    rows: list[dict[str, Any]]  # Each record's other features.
    shapes: list[tuple[int, int]]  # Each image's height and width.


def is_compressed(file: Path) -> bool:
    with file.open("rb") as stream:
        start = stream.read(_BLOCK)
    # A plain file's first length can begin with the same bytes, but it is within the limit.
    plausible = int.from_bytes(start[:8], "little") <= limits.MAX_RECORD_BYTES
    with suppress(zlib.error):
        inflated = zlib.decompressobj(_GZIP_OR_ZLIB).decompress(start, HEADER)
        return not plausible or (start.startswith(b"\x1f\x8b") and len(inflated) > 0)
    return False


def inflate(file: Path, plain: Path) -> None:
    """Copy a compressed file's records into a plain file, since it cannot be read from the middle."""
    pending = bytearray()
    number = 0
    with explaining_write_errors(plain), plain.open("wb") as copy:
        try:
            for block in _inflated(file):
                pending += block
                while len(pending) >= HEADER:
                    end = HEADER + _length(bytes(pending[:HEADER]), file, number) + FOOTER
                    if len(pending) < end:
                        break
                    copy.write(pending[:end])
                    del pending[:end]
                    number += 1
                    check_count(number, file)
        except zlib.error as error:
            raise _damaged(file, number, str(error)) from error
        copy.write(pending)


def _inflated(file: Path) -> Iterator[bytes]:
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    with file.open("rb") as packed:
        while block := stream.unused_data or packed.read(_BLOCK):
            if stream.eof:  # Files that were joined.
                stream = zlib.decompressobj(_GZIP_OR_ZLIB)
            yield stream.decompress(block)
    if not stream.eof:
        raise zlib.error("truncated")


def check_count(records: int, file: Path) -> None:
    if records > limits.MAX_ROWS:
        raise KitError(f"With '{file}', there are more than {limits.MAX_ROWS:,} records. Open fewer files.")


def _damaged(file: Path, number: int, reason: str) -> KitError:
    remedy = "Download or copy it again."
    return KitError(f"'{file}' is damaged or is no TFRecord file: record {number + 1}: {reason}. {remedy}")


def _length(header: bytes, file: Path, number: int) -> int:
    if len(header) < HEADER:
        raise _damaged(file, number, "truncated")
    length = int.from_bytes(header[:8], "little")
    limit = limits.MAX_RECORD_BYTES
    if not 0 < length <= limit:
        raise _damaged(file, number, f"it claims {length:,} bytes, and the limit is {limit:,}")
    return length


def _examples(file: Path, plain: Path) -> Iterator[tuple[int, bytes, Mapping[str, Any]]]:
    """Each record's offset, bytes and features. TensorFlow checks the CRCs, once the lengths prove sane."""
    offsets = []
    end = 0
    size = plain.stat().st_size
    with plain.open("rb", buffering=0) as stream:
        while end < size:
            stream.seek(end)
            offsets.append(end + HEADER)
            check_count(len(offsets), file)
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


def _values_of(features: Mapping[str, Any]) -> dict[str, Any]:
    """The features that hold a single value, and the labels that hold several."""
    row = {}
    for name in sorted(features):
        kind = features[name].WhichOneof("kind")
        if not kind:
            continue
        values = getattr(features[name], kind).value
        if len(values) == 1:
            row[name] = values[0]
        elif name in TARGETS:
            row[name] = np.array(values)
    return row


def scan(file: Path, plain: Path, id_feature: str | None) -> Scan:
    """Index a file by reading all of it. `plain` is the file itself, or its uncompressed copy."""
    ids = []
    places = []
    rows = []
    shapes = []
    for number, (offset, record, features) in enumerate(_examples(file, plain)):
        row = _values_of(features)
        image_name = next((name for name in _IMAGES if isinstance(row.get(name), bytes)), "")
        if not image_name:
            raise KitError(
                f"'{file}', record {number + 1} has no feature 'image' with the bytes of an image file. It "
                f"has: {some(sorted(features), limit=12)}. {_WRITE_ANEW}"
            )
        image = row.pop(image_name)
        shapes.append(_shape(image, file, number))
        row = {
            name: value.decode("utf-8", "replace") if isinstance(value, bytes) else value
            for name, value in row.items()
            if not isinstance(value, bytes) or len(value) <= 1024  # Longer ones are masks and the like.
        }
        id_name = next((name for name in (id_feature, *IDS) if name in row), None) or "id"
        row.setdefault(id_name, id_by_position(file, number))
        ids.append(str(row[id_name]).strip())
        places.append((offset + record.find(image), len(image), checksum(image)))
        rows.append(row)
    # A name such as train07-2182.tfrec states its count of records. A lone number, or one that is padded
    # with zeros, is the number of the shard.
    stated = re.search(r"\d.*(?<!-of)-([1-9]\d*)\.tfrec", file.name)
    if stated and int(stated[1]) != len(ids):
        warn(f"'{file}' holds {len(ids):,} records, not the {int(stated[1]):,} in its name. All are used.")
    shard = Shard(file.name, plain.stat().st_size, ids, np.array(places, "int64").reshape(-1, 3))
    return Scan(shard, rows, shapes)


def id_by_position(file: Path, number: int) -> str:
    return f"{_EXTENSION.sub('', file.name)}-{number}"


def _shape(data: bytes, file: Path, number: int) -> tuple[int, int]:
    """The image's height and width. An image that would stop the training later is refused now."""

    def refusal(problem: str) -> KitError:
        return KitError(f"'{file}', record {number + 1} {problem}. {_WRITE_ANEW}")

    try:
        image = Image.open(io.BytesIO(data))
    except Image.DecompressionBombError:
        image = None
    except Exception as error:  # Pillow's readers raise many types.
        raise refusal("must hold an image file, not raw pixels or a damaged file") from error
    if image is None or image.width * image.height > limits.MAX_PIXELS:
        raise refusal(f"holds an image over the limit of {limits.MAX_PIXELS:,} pixels")
    tf = tensorflow()
    try:
        if image.format == "JPEG":  # At an eighth of the size, which meets all its bytes in little time.
            tf.io.decode_jpeg(data, channels=3, ratio=8)
            return image.height, image.width
        true = np.asarray(decode_image(data))
        seen = tf.io.decode_jpeg(data, channels=3).numpy() if image.format == "PNG" else true
    except (tf.errors.OpError, KitError) as error:
        raise refusal(f"holds a damaged {image.format}") from error
    # TensorFlow drops a PNG's transparency, and the low byte of 16 bits.
    if np.ptp(seen) < 16 and np.ptp(true) > 64:
        raise refusal("holds a PNG that would be nearly blank without its transparency or its low 8 bits")
    if image.format != "PNG" and image.mode.startswith(("I", "F")):
        raise refusal(f"holds a {image.format} of more than 8 bits, which needs one scale for the whole set")
    return image.height, image.width


def preprocessing_of(shapes: list[tuple[int, int]]) -> Preprocessing:
    """What makes a file look as these records do in training, which stretches them to the model's size."""
    height, width = np.median(shapes, axis=0).clip(max=limits.MAX_SIZE).astype(int).tolist()
    square = all(rows == columns for rows, columns in shapes)
    return Preprocessing((height, width), "crop" if square else "squash", decoder=DECODER, guessed=True)


def shard_numbers(files: list[Path]) -> list[int]:
    """The number in each name, as in train07-2182.tfrec; or the files' positions, if numbers repeat."""
    found = [re.match(r"(\D*)(\d+)", file.name) for file in files]
    names = [(match[1], int(match[2])) for match in found if match]
    if len(set(names)) == len(files):
        return [number for _, number in names]
    return list(range(len(files)))
