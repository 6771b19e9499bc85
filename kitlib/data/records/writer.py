"""`write_records`: a table's images as shuffled TFRecord shards, resumable and never half complete."""

import errno
import hashlib
import json
import os
import shutil
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from kitlib._arguments import check_choice, local_path, whole_number
from kitlib._display import progress
from kitlib._errors import KitError, MissingPackage, in_python, setting, some, warn
from kitlib._files import PathLike, explaining_write_errors, lock
from kitlib._optional import tensorflow
from kitlib.data import limits
from kitlib.data.ids import bare_ids
from kitlib.data.images.by_row import ByRow
from kitlib.data.images.decoding import (
    Preprocess,
    PreprocessError,
    Preprocessing,
    encode_image,
    preprocess_id,
    scale_of,
)
from kitlib.data.images.formats import fits_8_bits
from kitlib.data.images.levels import DECODER, Span, UnknownScale, common_range
from kitlib.data.images.sources import Images, ImageSource, open_images
from kitlib.data.records.foreign import FOOTER, HEADER
from kitlib.data.records.index import DRAFT, MANIFEST, MASKS, TABLE, UNFINISHED, RecordIndex, Shard, checksum
from kitlib.data.records.masks import Masks, open_masks, stored_as
from kitlib.data.records.records import Records, stored_images
from kitlib.data.tables.storing import save_table
from kitlib.data.tables.table import Table, check_table, class_numbers, group_keys, label_matrix, take
from kitlib.hardware.clock import keep_time

_CODED = ("sex", "anatom_site_general_challenge", "diagnosis")
_MOST_LABEL_FEATURES = 256  # More would outweigh the image.
_Result = TypeVar("_Result")


def write_records(
    table: Table,
    images: Images,
    out: PathLike,
    size: int | tuple[int, int],
    on_bad: str = "raise",
    *,
    fit: str = "crop",
    quality: int | str = 94,
    shard_size: int = 2000,
    workers: int | None = None,
    preprocess: Preprocess | None = None,
    bits: int | None = None,
    value_range: Sequence[float] | Records | None = None,
    bands: Sequence[int] | int | None = None,
    masks: Images | None = None,
) -> Records:
    """Store the table's images as JPEGs or PNGs in TFRecord shards, together with the table.

    Running it again keeps every shard whose settings, labels and image files are unchanged. Records
    that are already in `out` stay as they are until the new ones are complete.

    Args:
        table: The rows whose images to store.
        images: A folder, with or without class subfolders; a zip; an HDF5 file; a list of those; the name
            of a column of paths; or `(folder or zip, column)` for paths within it.
        out: A folder for this set alone.
        size: The side of the stored images in pixels, or (height, width).
        on_bad: "raise" names all missing and unreadable images in one error. "skip" leaves them out.
        fit: "crop" keeps the centre, "squash" stretches the whole picture, "pad" adds black.
        quality: The JPEG quality, or "lossless" for PNG.
        shard_size: About how many images a file holds.
        workers: Threads that decode. By default, one for each core.
        preprocess: A function from the upright RGB Pillow image, at full size, to another, such as a crop.
            It runs before resizing, in several threads at once. If it takes `(image, row)`, `row["x"]` is the
            table's column.
        bits: How many bits the pixels of 16-bit and deeper files use, such as 12. It is short for
            `value_range=(0, 2**bits - 1)`.
        value_range: The values that become 0 and 255, or the training Records, to take theirs. By default,
            one range is found for all the files of the set that do not state their own scale.
        bands: Which one or three of a file's bands, pages or frames to keep, numbered from 0.
        masks: Where each image's mask is, for `Config(mask_loss=...)`. Give it as `images`, or as a pattern
            such as "masks/{id}_segmentation.png". Whatever is not black or transparent is the object. A mask
            is cut and resized with its image, and stored without loss. A row may have none.

    Returns:
        The Records, in the table's order.

    >>> import tempfile
    >>> from kitlib import demo_data, read_table
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     data = demo_data(folder, rows=40, test_rows=5, size=32)
    ...     table = read_table(data / "test.csv", id="image_name")
    ...     records = write_records(table, data / "jpeg/test", data / "records", size=16)
    >>> len(records), Path(records.files[0]).name
    (5, 'test00-5.tfrec')
    """
    check_table(table)
    check_choice("on_bad", on_bad, ("raise", "skip"))
    preprocessing = _as_asked(size, fit, quality, preprocess, bits, value_range, bands)
    shard_size = whole_number("shard_size", shard_size, 1, limits.MAX_ROWS)
    workers = _cores() if workers is None else whole_number("workers", workers, 1, limits.MAX_WORKERS)
    path = local_path("out", out)
    ids = table.ids.tolist()
    by_row = ByRow(preprocess, table)

    with open_images(images, table) as source, ExitStack() as held:
        stamp = partial(_attempt, source.stamp)
        if all(isinstance(stamp(id), KitError) for id in ids):  # A wrong path must not touch the records.
            raise _unreadable({id: str(stamp(id)) for id in ids}, len(ids), source)
        pool = held.enter_context(ThreadPoolExecutor(workers))
        found = None if masks is None else held.enter_context(open_masks(masks, table, source, by_row))
        if found:
            found.find(ids, pool)
        held.enter_context(lock(path))
        in_order = partial(_in_order, pool, workers)

        def write(preprocessing: Preprocessing) -> tuple[_Folder, list[Shard]]:
            def encoded(id: str) -> bytes:
                return encode_image(source.read(id), preprocessing, by_row.of(id), not bits)

            folder = _Folder(path, "test" if table.task is None else "train", preprocessing)
            files = _Files("images", lambda id: str(stamp(id)) + by_row.stamp(id), encoded)
            return folder, _drafted(folder, table, shard_size, files, in_order)

        try:
            folder, shards = write(preprocessing)
        except UnknownScale:  # Only now, so that a set of photographs is read once.
            preprocessing = _with_found_range(preprocessing, source, ids, workers)
            folder, shards = write(preprocessing)
        bad = {id: reason for shard in shards for id, reason in shard.skipped.items()}
        if bad and (on_bad == "raise" or len(bad) == len(ids)):
            raise _unreadable(bad, len(ids), source)
        if bad:
            listed = in_python(", and listed in `.skipped`")
            warn(f"{_report(bad, len(ids), source)}. They are left out{listed}.")
        table = take(table, np.array([id not in bad for id in ids]))
        finish_masks = _drafted_masks(path / MASKS, table, shard_size, found, preprocessing, in_order)
        folder.finish(table, shards)
        finish_masks()
    files = {folder.path / shard.name: shard for shard in shards if shard.ids}
    return Records(table, files, preprocessing, bad)


class _Files(NamedTuple):
    """What is to be stored for each id: text that changes when it does, and its bytes."""

    kind: str
    stamp: Callable[[str], str]
    encoded: Callable[[str], bytes]


def _drafted(
    folder: "_Folder", table: Table, shard_size: int, files: _Files, in_order: Callable[..., Any]
) -> list[Shard]:
    """The table's shards, of which only the new or changed ones are written."""
    ids = table.ids.tolist()
    features = integer_features(table)
    encode = partial(_attempt, files.encoded)
    shards = []
    with progress("Writing records", len(ids), files.kind) as bar:
        for number, rows in enumerate(_plan_shards(table, shard_size)):
            keep_time("writing the records, whose finished files are kept")
            names = [ids[row] for row in rows]
            values = {name: column[rows].tolist() for name, column in features.items()}
            contents = [
                number,
                folder.preprocessing.signature(),
                names,
                values,
                list(map(files.stamp, names)),
            ]
            signature = hashlib.sha256(json.dumps(contents).encode()).hexdigest()
            shard = folder.finished(signature)
            # A reader may have been installed since, or the network disk may be back.
            if shard is None or any(isinstance(encode(id), bytes) for id in shard.skipped):
                shard = folder.write(number, signature, names, values, in_order(encode, names, bar.update))
            else:
                bar.update(len(names))
            shards.append(shard)
    return shards


def _drafted_masks(
    path: Path,
    table: Table,
    shard_size: int,
    masks: Masks | None,
    of_images: Preprocessing,
    in_order: Callable[..., Any],
) -> Callable[[], object]:
    """Gives the function that puts them in place. Without `masks`, it removes those of earlier records."""
    if masks is None:
        return partial(shutil.rmtree, path, ignore_errors=True)
    ids = table.frame.loc[table.frame[table.id].isin(masks.ids), [table.id]]
    own_table = Table(ids.reset_index(drop=True), table.id)
    folder = _Folder(path, "masks", stored_as(of_images))
    files = _Files("masks", masks.stamp, partial(masks.encoded, of_images=of_images))
    shards = _drafted(folder, own_table, shard_size, files, in_order)
    if bad := [f"{id} ({reason})" for shard in shards for id, reason in shard.skipped.items()]:
        raise KitError(f"The masks of {some(bad)} cannot be read. Fix them, or remove them.")
    return partial(folder.finish, own_table, shards)


def preprocessing_for(table: Table, images: Images, size: int | tuple[int, int]) -> Preprocessing:
    """What `write_records(table, images, out, size)` would store, with the range that it would find."""
    with open_images(images, table) as source:
        return _with_found_range(_as_asked(size), source, table.ids.tolist(), _cores())


def _as_asked(
    size: int | tuple[int, int],
    fit: str = Preprocessing.fit,
    quality: int | str = Preprocessing.quality,
    preprocess: Preprocess | None = None,
    bits: int | None = None,
    value_range: Sequence[float] | Records | None = None,
    bands: Sequence[int] | int | None = None,
) -> Preprocessing:
    scale: dict[str, Any] = {"bits": bits, "value_range": value_range, "bands": bands}
    if isinstance(value_range, Records):
        like = stored_images(value_range).preprocessing
        scale |= {"bits": bits or like.bits, "value_range": like.value_range, "ranged": like.ranged}
    return Preprocessing(size, fit, quality, preprocess_id(preprocess), DECODER, **scale)


def _with_found_range(
    preprocessing: Preprocessing, source: ImageSource, ids: list[str], workers: int
) -> Preprocessing:
    """With one range for all the files that have no scale of their own, if there are any."""
    measure = partial(_attempt, lambda id: scale_of(source.read(id), preprocessing))
    bar = progress("Finding the range of values", len(ids), "images")
    with bar, ThreadPoolExecutor(workers) as pool:
        scales = list(_in_order(pool, workers, measure, ids, done=bar.update))
    spans = [scale for scale in scales if isinstance(scale, Span)]
    if not spans:
        return preprocessing
    found = common_range(spans)
    are_deep = [scale for scale in scales if isinstance(scale, bool)]  # Of the files with their own scale.
    partly = any(are_deep) or (are_deep and fits_8_bits(found) and found != (0, 255))
    return replace(preprocessing, value_range=found, ranged="partly" if partly else "found")


def _cores() -> int:
    """At most 32, since each thread holds a decoded picture and TPU hosts have hundreds of cores."""
    return min(32, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


def _plan_shards(table: Table, shard_size: int) -> list[np.ndarray]:
    """Each shard's rows, shuffled by a hash so that neither the table's order nor its folds matter.

    A group stays in one shard, because the reference notebook makes its folds from whole files.
    """

    def hashed(keys: Iterable[str]) -> np.ndarray:
        return np.array([zlib.crc32(hashlib.sha1(key.encode()).digest()) for key in keys])

    groups = hashed(group_keys(table))
    ids = hashed(bare_ids(table.ids))
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    count = -(-len(table) // shard_size)
    shard_of = ((sizes.cumsum() - sizes) * count // len(table))[group_of]
    order = np.lexsort((ids, shard_of))
    return np.split(order, np.flatnonzero(np.diff(shard_of[order])) + 1)


def _attempt(work: Callable[[str], _Result], id: str) -> _Result | KitError:
    """The result, or why this image cannot be read."""
    try:
        return work(id)
    except (PreprocessError, MissingPackage) as error:  # The image itself is sound.
        raise type(error)(f"On the image of {id}, {error}") from error.__cause__
    except UnknownScale:
        raise
    except KitError as error:
        return KitError(str(error))  # Without the traceback, which holds the picture.


def _in_order(
    pool: ThreadPoolExecutor,
    workers: int,
    work: Callable[[str], _Result],
    ids: list[str],
    done: Callable[[], object],
) -> Iterator[_Result]:
    """Like `pool.map`, but only a few results wait in memory."""
    ahead = 4 * workers
    pending = deque(pool.submit(work, id) for id in ids[:ahead])
    for position in range(len(ids)):
        if position + ahead < len(ids):
            pending.append(pool.submit(work, ids[position + ahead]))
        result = pending.popleft().result()
        done()
        yield result


def _report(bad: dict[str, str], total: int, source: ImageSource) -> str:
    files = (f"{source.label(id)} ({bad[id]})" for id in sorted(bad))
    shown = 5 if len(bad) == total and total > 50 else 1000
    return f"{len(bad):,} of {total:,} images in '{source.path}' cannot be read: {some(files, shown)}"


def _unreadable(bad: dict[str, str], total: int, source: ImageSource) -> KitError:
    if len(bad) == total:
        place = in_python("`images`", f"{setting('train_images')} or {setting('test_images')}")
        remedy = f"Check that {place} is where these ids' files are, or their class subfolders."
    else:
        remedy = f"Fix them, or pass {setting('on_bad', 'skip')} to leave them out. Finished shards are kept."
    return KitError(f"{_report(bad, total, source)}.\n{remedy}")


class _Folder:
    """The output folder. It changes only files that its manifest or its journal lists.

    New shards wait in the draft folder, each with a journal entry, and only renames put them in place.
    """

    def __init__(self, path: Path, prefix: str, preprocessing: Preprocessing) -> None:
        self.path = path
        self._prefix = prefix
        self.preprocessing = preprocessing
        self._draft = path / DRAFT
        with explaining_write_errors(path):
            present = os.listdir(path) if path.exists() else []
        # Version 1 kept its journal in UNFINISHED.
        journal = [file for name in (DRAFT, UNFINISHED) for file in sorted(path.glob(f"{name}/*.tfrec.json"))]
        lists = [path / MANIFEST, *journal] if MANIFEST in present else journal
        self._drafted: set[str] = set()
        self._known = [shard for file in lists for shard in RecordIndex.load(file).shards]
        own = {shard.name for shard in self._known} | ({TABLE} if lists else set())
        visible = [name for name in present if not name.startswith(".")]
        records = [name for name in visible if name == TABLE or ".tfrec" in name]
        if others := [name for name in records if name not in own or not name.startswith((prefix, TABLE))]:
            raise KitError(
                f"'{path}' already holds other records: {some(sorted(others))}. "
                "Give each set a folder of its own, such as records/train and records/test."
            )

    def finished(self, signature: str) -> Shard | None:
        for shard in self._known:
            if shard.signature != signature:
                continue
            if not shard.ids or _holds(self.path, shard):
                return shard
            if _holds(self._draft, shard):
                self._drafted.add(shard.name)
                return shard
        return None

    def write(
        self,
        number: int,
        signature: str,
        ids: list[str],
        values: dict[str, list[int]],
        images: Iterable[bytes | KitError],
    ) -> Shard:
        tf = tensorflow()
        shard = Shard("", 0, [], np.empty((0, 3), "int64"), signature=signature)
        places = []
        draft = self._draft / "shard.partial"
        with explaining_write_errors(self.path):
            self._draft.mkdir(parents=True, exist_ok=True)
            try:
                with tf.io.TFRecordWriter(str(draft.absolute())) as writer:
                    for row, (id, image) in enumerate(zip(ids, images, strict=True)):
                        if not isinstance(image, bytes):
                            shard.skipped[id] = str(image)
                            continue
                        example = tf.train.Example()
                        feature = example.features.feature
                        for name, column in values.items():
                            feature[name].int64_list.value.append(column[row])
                        feature["image"].bytes_list.value.append(image)
                        feature["image_name"].bytes_list.value.append(id.encode())
                        record = example.SerializeToString(deterministic=True)
                        writer.write(record)
                        shard.ids.append(id)
                        offset = shard.bytes + HEADER + record.find(image)
                        places.append((offset, len(image), checksum(image)))
                        shard.bytes += HEADER + len(record) + FOOTER
            except tf.errors.OpError as error:
                draft.unlink(missing_ok=True)
                full = isinstance(error, tf.errors.ResourceExhaustedError | tf.errors.OutOfRangeError)
                raise OSError(errno.ENOSPC if full else errno.EIO, error.message) from error
            shard.name = f"{self._prefix}{number:02d}-{len(shard.ids)}.tfrec"
            shard.places = np.array(places, "int64").reshape(-1, 3)
            shard.crc32 = _crc32(draft)
            # The journal comes first, so that there is never a shard that the next run cannot call its own.
            RecordIndex(self.preprocessing, [shard]).save(self._draft / f"{shard.name}.json")
            self._known.append(shard)
            if shard.ids:
                with draft.open("rb+") as written:
                    os.fsync(written.fileno())
                draft.replace(self._draft / shard.name)
                self._drafted.add(shard.name)
        return shard

    def finish(self, table: Table, shards: list[Shard]) -> None:
        save_table(table, self._draft / TABLE)
        RecordIndex(self.preprocessing, shards).save(self._draft / MANIFEST)
        with explaining_write_errors(self.path):
            (self.path / UNFINISHED).mkdir(exist_ok=True)
            for name in {shard.name for shard in self._known} - {shard.name for shard in shards}:
                (self.path / name).unlink(missing_ok=True)
            for name in (*sorted(self._drafted), TABLE, MANIFEST):
                (self._draft / name).replace(self.path / name)
            for name in (UNFINISHED, DRAFT):
                shutil.rmtree(self.path / name)


def _holds(folder: Path, shard: Shard) -> bool:
    return (folder / shard.name).is_file() and _crc32(folder / shard.name) == shard.crc32


def _crc32(file: Path) -> int:
    crc = 0
    with explaining_write_errors(file), file.open("rb") as stream:
        while block := stream.read(2**20):
            crc = zlib.crc32(block, crc)
    return crc


def integer_features(table: Table) -> dict[str, np.ndarray]:
    """For the reference notebook's parser, which wants every one: what the table lacks is -1."""
    frame = table.frame
    unknown = np.full(len(table), -1)
    features = {name: _codes(frame[name]) if name in frame else unknown for name in (*_CODED, "patient_id")}
    if table.group is not None:
        keys = pd.Series(group_keys(table))
        features["patient_id"] = _codes(keys.mask(keys.str.startswith("\x1f")))
    features["age_approx"] = unknown
    if "age_approx" in frame:
        ages = pd.to_numeric(frame["age_approx"], errors="coerce").to_numpy(dtype="float64", na_value=np.nan)
        features["age_approx"] = np.where(np.abs(ages) < 2**31, ages, -1)
    if table.task == "binary":
        features["target"] = label_matrix(table)[:, 0] >= 0.5
    elif table.task in ("multiclass", "ordinal"):
        features["target"] = class_numbers(table)
    elif table.task == "multilabel" and len(table.classes) <= _MOST_LABEL_FEATURES:
        features |= dict(zip(table.classes, label_matrix(table).T >= 0.5, strict=True))
    return {name: values.astype("int64") for name, values in features.items()}


def _codes(column: pd.Series) -> np.ndarray:
    return np.asarray(pd.factorize(column.astype(object).map(str, na_action="ignore"), sort=True)[0])
