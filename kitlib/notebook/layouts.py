"""Recognising a competition's data: which files are its tables and images, and what its columns mean."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kitlib._errors import KitError, some
from kitlib.data.limits import MAX_RECORD_BYTES
from kitlib.data.records.foreign import HEADER
from kitlib.data.records.opening import open_any
from kitlib.data.tables.parsing import read_frame
from kitlib.notebook.places import entries, subfolders
from kitlib.tasks.metrics import Metric

SYNTHETIC, SIIM, ISIC_2024 = "synthetic", "siim-isic-2020", "isic-2024"
DEMO_MARK = "synthetic.json"
_SIIM_COLUMN = b"anatom_site_general_challenge"
_TABLES = ("{0}.csv", "{0}-metadata.csv", "{0}_metadata.csv", "{0}_labels.csv", "{0}.parquet", "{0}.xlsx")
_IMAGES = (
    "jpeg/{0}",  # First, because SIIM's own train/ and test/ hold DICOM files.
    *("{0}-image.hdf5", "{0}_images", "{0}", "images/{0}", "{0}.zip", "images"),
)
_RECORDS_FOLDER = "tfrecords"
_FILES = {
    "train": [name.format("train") for name in _TABLES],
    "test": [name.format("test") for name in _TABLES],
    "sample": ["sample_submission.csv", "sampleSubmission.csv", "SampleSubmission.csv"],
    "train_images": [name.format("train") for name in _IMAGES],
    "test_images": [name.format("test") for name in _IMAGES],
}
TEST_COLUMNS = ("id", "case", "slot", "encoding")
COLUMNS = (*TEST_COLUMNS, "target", "group", "positive", "classes", "task", "separator", "weight")
SETTINGS = (*COLUMNS, "metric", *_FILES)
_NOT_DATA = re.compile(
    r"__.*|custom\.css|licen[sc]e.*|.*\.(md|txt|py|ipynb|log|whl|json|h5|keras|safetensors|tar\.gz)",
    re.IGNORECASE,
)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """`name` keeps the work on one data set apart from that on another."""

    name: str
    folder: Path
    id: str = ""
    target: str | Sequence[str] | None = None
    group: str | None = None
    positive: object = None
    classes: Sequence[object] | None = None
    task: str | None = None
    separator: str | None = None
    case: str | None = None
    encoding: str | None = None
    slot: str | None = None
    weight: str | None = None
    metric: str | Metric | None = None
    train: Path | None = None
    test: Path | None = None
    sample: Path | None = None
    train_images: Path | None = None
    test_images: Path | None = None
    hidden_rows: int | None = None  # Of a code competition, whose visible test set is a stub.


def read_layout(folder: Path, settings: Mapping[str, Any]) -> Layout:
    """What is recognised in `folder`, with the user's `settings` on top. Raises if that is not enough."""
    given = dict(settings)
    for name in _FILES.keys() & given.keys():
        given[name] = folder / Path(given[name]).expanduser()
        # A folder inside a zip file is a place for images too.
        if not (given[name].exists() or any(parent.is_file() for parent in given[name].parents)):
            raise KitError(
                f"LAYOUT gives {name}={str(settings[name])!r}, but '{given[name]}' does not exist. "
                f"The data's folder holds: {_listing(folder)}."
            )
    known = _recognise(folder)
    layout = replace(known or _by_file_names(folder, folder.resolve().name), **given)
    if known:
        return layout
    layout = replace(layout, test=layout.test or layout.sample)
    needed = ["id", "target"]
    for part in ("train", "test"):
        if not any(record_files(place, part) for place in record_places(folder)):
            needed += [part, f"{part}_images"]
        elif any(one.suffix == ".tfrec" for one in entries(getattr(layout, f"{part}_images") or folder)):
            layout = replace(layout, **{f"{part}_images": None})  # type: ignore[arg-type]
    if missing := [name for name in needed if not getattr(layout, name)]:
        raise _not_recognised(layout, missing)
    return layout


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
    names: tuple[str, ...] = ("train", "val") if part == "train" else (part,)
    if not folder.name.startswith(_RECORDS_FOLDER):  # Elsewhere those hold images, too many to list.
        names = ()
    named = [one for one in entries(folder) if re.fullmatch(rf"(\w+_)?{part}\d*(-\d+)?\.tfrec", one.name)]
    inside = (entries(folder / name) for name in names)
    return named or [one for listed in inside for one in listed if one.suffix == ".tfrec"]


def record_places(folder: Path) -> list[Path]:
    """The folder, and those in it such as Flowers' tfrecords-jpeg-192x192, the smallest first."""
    return [folder, *(one for one in subfolders(folder) if one.name.startswith(_RECORDS_FOLDER))]


def holds_data(inputs: Sequence[Path]) -> bool:
    return any(_may_be_data(folder) and not _is_earlier_work(folder) for folder in inputs)


def is_demo_work(folder: Path) -> bool:
    return os.path.isfile(folder / "data" / DEMO_MARK)


def _by_file_names(folder: Path, name: str) -> Layout:
    found: dict[str, Any] = {
        setting: next((folder / one for one in names if os.path.exists(folder / one)), None)
        for setting, names in _FILES.items()
    }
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
        return stream.read(min(int.from_bytes(stream.read(HEADER)[:8], "little"), MAX_RECORD_BYTES))
    return b""


def _may_be_data(folder: Path) -> bool:
    """False for kitlib itself, for weights and wheels, and for the output of a notebook that ran the demo."""
    marks = ("kitlib/__init__.py", "py.typed", DEMO_MARK)
    if any(map(is_demo_work, (folder, folder / SYNTHETIC))) or any(os.path.isfile(folder / m) for m in marks):
        return False
    return not all(_NOT_DATA.fullmatch(entry.name) for entry in entries(folder))


def _is_earlier_work(folder: Path) -> bool:
    marks = ("run.json", "folds.json", "train/table.json")
    return any(os.path.isfile(place / mark) for place in (folder, *subfolders(folder)[:20]) for mark in marks)


def _listing(folder: Path) -> str:
    return some((entry.name for entry in entries(folder)), 12) or "nothing"


def _not_recognised(layout: Layout, missing: list[str]) -> KitError:
    hints = {
        "id": "column that names the image",
        "target": "label column",
        "group": "patient column, if there is one",
        "train": "training table",
        "test": "test table",
        "train_images": "folder, zip or HDF5 file",
        "test_images": "folder, zip or HDF5 file",
    }
    columns = ""
    with suppress(KitError):
        if layout.train:
            columns = f" {layout.train.name} has the columns {some(read_frame(layout.train).columns, 20)}."
        elif files := [one for place in record_places(layout.folder) for one in record_files(place, "train")]:
            features = open_any(files[0], None, guess=True).table.frame.columns
            columns = f" Its records have the features {some(features, 20)}."
    wanted = [name for name in hints if name in missing or (name == "group" and not layout.group)]
    return KitError(
        f"The data in '{layout.folder}' is not recognised. It holds {_listing(layout.folder)}.{columns}\n"
        "Add these to LAYOUT in the settings cell:\n"
        + "".join(f'    "{name}": "<{hints[name]}>",\n' for name in wanted)
        + 'Or set DATA = "demo" to run on the synthetic demo data.'
    )
