"""Recognising a competition's data: which files are its tables and images, and what its columns mean."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from kitlib._arguments import as_list
from kitlib._errors import KitError, SeveralReadings, setting, some
from kitlib.data.limits import MAX_RECORD_BYTES
from kitlib.data.records.foreign import HEADER
from kitlib.data.records.opening import open_any
from kitlib.data.tables.cells import as_text
from kitlib.data.tables.image_folders import is_image_folder, zipped_images
from kitlib.data.tables.parsing import read_head
from kitlib.data.tables.table import column_key
from kitlib.notebook.file_names import image_places, tables_in
from kitlib.notebook.places import entries, subfolders
from kitlib.notebook.roles import Heads, Sample, with_roles, with_task_of_metric
from kitlib.notebook.settings import PATHS, Layout

SYNTHETIC = "synthetic"
SIIM = "siim-isic-2020"
ISIC_2024 = "isic-2024"
DEMO_MARK = "synthetic.json"
_SIIM_COLUMN = b"anatom_site_general_challenge"
_RECORDS_FOLDER = "tfrecords"
_PARTS = ("train", "test")
_LABEL_IN_NAME = r"^(\D+)[._-]\d+"  # As in cat.12.jpg.
_NOT_DATA = re.compile(
    r"__.*|custom\.css|licen[sc]e.*|.*\.(md|txt|py|ipynb|log|whl|json|h5|keras|safetensors|tar\.gz)",
    re.IGNORECASE,
)


def read_layout(folder: Path, settings: Mapping[str, Any]) -> Layout:
    """What the files in `folder` say, with the user's `settings` on top. Raises if that is not enough.

    It reads only the first rows of each table.
    """
    given = dict(settings)
    for name in set(PATHS).intersection(given):
        given[name] = folder / Path(given[name]).expanduser()
        # A folder inside a zip file is a place for images too.
        if not (given[name].exists() or any(parent.is_file() for parent in given[name].parents)):
            raise KitError(
                f"There is {setting(name, str(settings[name]))}, but '{given[name]}' does not exist. "
                f"The data's folder holds: {_listing(folder)}."
            )
    if known := _recognise(folder):
        return with_task_of_metric(replace(known, **given))
    layout = with_task_of_metric(Layout(name=folder.resolve().name, folder=folder, **given))
    layout = replace(layout, sample=layout.sample or _table(layout, "sample", None))
    sample = sample_of(layout)
    tables: dict[str, Any] = {part: getattr(layout, part) or _table(layout, part, sample) for part in _PARTS}
    layout = replace(layout, **tables)
    places = {part: _places(layout, part) for part in _PARTS}
    _check_found(layout, places)
    if not (layout.test or sample or records_of(folder, "test")):
        layout = replace(layout, test=places["test"][0])
    if layout.train is None and not records_of(folder, "train"):
        return _without_a_table(layout, _innermost(places["train"][0]), places, sample)
    if layout.train and is_image_folder(layout.train):
        return _without_a_table(layout, layout.train, places, sample)
    train = _head(layout, "train", sample, ())
    assert train is not None
    return with_roles(layout, Heads(train, _head(layout, "test", sample, list(train)), sample, places))


def sample_of(layout: Layout) -> Sample | None:
    return None if layout.sample is None else Sample.of(read_head(layout.sample, (), layout.encoding))


def records_of(folder: Path, part: str) -> list[Path]:
    """Other people's TFRecords of the "train" or "test" set, in the first place that has any."""
    return next(filter(None, (record_files(place, part) for place in record_places(folder))), [])


def _table(layout: Layout, part: str, sample: Sample | None) -> Path | None:
    """Of files whose names are equally likely, the training table is the one with the sample's columns."""
    files = tables_in(layout.folder, part)
    if len(files) > 1 and part == "train" and sample:
        wanted = set(map(column_key, sample.columns))
        heads = {file: read_head(file, (), layout.encoding) for file in files}
        files = [file for file in files if wanted.intersection(map(column_key, heads[file]))] or files
    if len(files) > 1:
        doubt = f"Several files in '{layout.folder}' may be the {part} table."
        raise SeveralReadings(doubt, [{part: file.name} for file in files])
    return next(iter(files), None)


def _places(layout: Layout, part: str) -> list[Path]:
    if given := getattr(layout, f"{part}_images"):
        return [given]
    table = getattr(layout, part)
    if table and is_image_folder(table):
        return [table]
    places = image_places(layout.folder, part)
    if records_of(layout.folder, part):
        return [place for place in places if not any(entry.suffix == ".tfrec" for entry in entries(place))]
    return places


def _check_found(layout: Layout, places: Mapping[str, list[Path]]) -> None:
    missing = [part for part in _PARTS if not places[part] and not records_of(layout.folder, part)]
    if missing:
        remedy = " and ".join(setting(f"{part}_images") for part in missing)
        raise KitError(
            f"The data in '{layout.folder}' is not recognised: no folder, zip or HDF5 file of "
            f"{' or '.join(missing)} images was found among {_listing(layout.folder)}. Name theirs with "
            f"{remedy}. The images must be files, so unpack any that are in another archive or in a table."
        )


def _innermost(place: Path) -> Path:
    """Unpacking train.zip often leaves train/train."""
    inside = entries(place)
    return _innermost(inside[0]) if len(inside) == 1 and inside[0].is_dir() else place


def _without_a_table(
    layout: Layout, images: Path, places: Mapping[str, list[Path]], sample: Sample | None
) -> Layout:
    """The labels are the names of the images' folders, or a part of their own names."""
    names = [f"{entry.name}/" if entry.is_dir() else entry.name for entry in entries(images)]
    names = names or zipped_images(images)
    pattern = layout.label_pattern
    if pattern is None and not any("/" in name for name in names):
        labels = pd.Series(names, dtype=object).str.extract(_LABEL_IN_NAME)[0].dropna()
        in_test_too = sample is not None and sample.ids.str.match(_LABEL_IN_NAME).any()
        if in_test_too or not 1 < labels.nunique() <= len(labels) / 2:
            raise KitError(
                f"'{layout.folder}' holds {_listing(layout.folder)}, and no training table. Name it with "
                f"{setting('train')}. If the files' names hold the labels, pass {setting('label_pattern')}."
            )
        pattern = _LABEL_IN_NAME
    asked = [] if sample is None else sample.columns
    reasons = {
        "id": "is the name of each file",
        "target": "comes from the names of the files or their folders",
    }
    return replace(
        layout,
        id=layout.id or (sample.key if sample else "id"),
        target=layout.target or (asked[0] if len(asked) == 1 else "label"),
        label_pattern=pattern,
        train=images,
        train_images=images,
        test_images=places["test"][0],
        reasons={name: reason for name, reason in reasons.items() if getattr(layout, name) is None},
    )


def _head(layout: Layout, part: str, sample: Sample | None, spellings: Sequence[str]) -> pd.DataFrame | None:
    """The first rows of the "train" or "test" table, if there is one."""
    file = getattr(layout, part)
    if file is None and part == "train":
        frame = open_any(records_of(layout.folder, part)[0], None, guess=True).table.frame
        return frame.apply(as_text)
    if file is None or is_image_folder(file):
        return None
    # These help to find the header. The names of many classes would be found among the rows too.
    expected = [sample.key, *(sample.columns if len(sample.columns) == 1 else ())] if sample else []
    expected += [name for name in (layout.id, *as_list(layout.target or ())) if isinstance(name, str)]
    return read_head(file, spellings or expected, layout.encoding)


def choose_input(inputs: Sequence[Path]) -> Path | None:
    """The attached input that holds the competition's data. None if nothing attached looks like data."""
    known = [layout for layout in map(_recognise, inputs) if layout]
    known = [layout for layout in known if layout.name != SYNTHETIC]
    if len({layout.name for layout in known}) == 1:
        return max(known, key=_completeness).folder
    candidates = [layout.folder for layout in known] or list(filter(_may_be_data, inputs))
    earlier_work = list(filter(_is_earlier_work, candidates))
    candidates = [folder for folder in candidates if folder not in earlier_work]
    candidates = [folder for folder in candidates if _by_file_names(folder, "").sample] or candidates
    if len(candidates) > 1:
        raise KitError(
            f"Several attached inputs could be the data: {some(folder.name for folder in candidates)}. "
            f'Name one in the settings, as in DATA = "{candidates[0].name}". '
            'DATA = "demo" ignores them all.'
        )
    if earlier_work and not candidates:
        raise KitError(
            f"'{earlier_work[0]}' holds records or runs, but the data behind them is not attached. "
            'Attach the competition too. DATA = "demo" ignores what is attached.'
        )
    return candidates[0] if candidates else None


def record_files(folder: Path, part: str) -> list[Path]:
    """Other people's TFRecords of the "train" or "test" set: named after it, or in a folder that is.

    A validation set joins the training set, since the kit makes folds of its own.
    """
    named = [file for file in entries(folder) if re.fullmatch(rf"(\w+_)?{part}\d*(-\d+)?\.tfrec", file.name)]
    # Outside a folder of records, the subfolders hold images, too many to list.
    if named or not folder.name.startswith(_RECORDS_FOLDER):
        return named
    names = ["train", "val"] if part == "train" else [part]
    return [file for name in names for file in entries(folder / name) if file.suffix == ".tfrec"]


def record_places(folder: Path) -> list[Path]:
    """The folder, and those in it such as Flowers' tfrecords-jpeg-192x192, the smallest first."""
    inside = [child for child in subfolders(folder) if child.name.startswith(_RECORDS_FOLDER)]
    return [folder, *inside]


def holds_data(inputs: Sequence[Path]) -> bool:
    return any(_may_be_data(folder) and not _is_earlier_work(folder) for folder in inputs)


def is_demo_work(folder: Path) -> bool:
    return os.path.isfile(folder / "data" / DEMO_MARK)


def _by_file_names(folder: Path, name: str) -> Layout:
    found: dict[str, Any] = {part: next(iter(tables_in(folder, part)), None) for part in (*_PARTS, "sample")}
    found |= {f"{part}_images": next(iter(image_places(folder, part)), None) for part in _PARTS}
    return Layout(name=name, folder=folder, **found)


def _recognise(folder: Path) -> Layout | None:
    layout = replace(_by_file_names(folder, SIIM), id="image_name", target="target", group="patient_id")
    if os.path.isfile(folder / DEMO_MARK):
        return replace(layout, name=SYNTHETIC)
    if layout.test and b"tbp_lv_" in _first_line(layout.test):
        return replace(layout, name=ISIC_2024, id="isic_id", hidden_rows=500_000)
    # By the test set, because the external sets of earlier years have the same columns but no test set.
    if layout.test:
        return layout if _SIIM_COLUMN in _first_line(layout.test) else None
    if not layout.train and (records := record_files(folder, "test")):
        return layout if _SIIM_COLUMN in _first_record(records[0]) else None
    return None


def _completeness(layout: Layout) -> tuple[bool, ...]:
    """The competition itself comes before people's resized copies of it."""
    return os.path.isdir(layout.folder / "jpeg"), bool(layout.train_images), bool(layout.train)


def _first_line(file: Path) -> bytes:
    with suppress(OSError), file.open("rb") as stream:
        return stream.readline(10_000)
    return b""


def _first_record(file: Path) -> bytes:
    with suppress(OSError), file.open("rb") as stream:
        length = int.from_bytes(stream.read(HEADER)[:8], "little")
        return stream.read(min(length, MAX_RECORD_BYTES))
    return b""


def _may_be_data(folder: Path) -> bool:
    """False for kitlib itself, for weights and wheels, and for the output of a notebook that ran the demo."""
    if is_demo_work(folder) or is_demo_work(folder / SYNTHETIC):
        return False
    marks = ("kitlib/__init__.py", "py.typed", DEMO_MARK)
    if any(os.path.isfile(folder / mark) for mark in marks):
        return False
    return not all(_NOT_DATA.fullmatch(entry.name) for entry in entries(folder))


def _is_earlier_work(folder: Path) -> bool:
    marks = ("run.json", "blend.json", "folds.json", "train/table.json")
    places = [folder, *subfolders(folder)[:20]]
    return any(os.path.isfile(place / mark) for place in places for mark in marks)


def _listing(folder: Path) -> str:
    return some((entry.name for entry in entries(folder)), 12) or "nothing"
