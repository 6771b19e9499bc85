"""`python -m kitlib baseline`: finding a competition's files, and writing their records within its hours."""

import re
import time
from typing import Any

import numpy as np

from kitlib._arguments import local_path
from kitlib._errors import KitError
from kitlib._files import PathLike
from kitlib.data.images.decoding import Preprocessing
from kitlib.data.images.levels import DECODER
from kitlib.data.tables.table import FOLD
from kitlib.entry import choices
from kitlib.entry.frozen import TooLittleTime
from kitlib.entry.planning import baseline
from kitlib.hardware import machine
from kitlib.hardware.clock import duration
from kitlib.hardware.devices import current
from kitlib.inputs.readers import opened
from kitlib.notebook.layouts import read_layout
from kitlib.notebook.workspace import Workspace

OPTIONS = {
    "id": "the column that names the image",
    "target": "the label column, or several",
    "group": "the column whose rows stay in one fold, such as the patient",
    "case": "the column by which several images are scored as one",
    "slot": "the column that says which of a case's images a row is",
    "task": "binary, multiclass, multilabel, ordinal or regression, where the labels leave a doubt",
    "metric": "the competition's; by default, the task's own",
}
_TIMED_IMAGES = 16
_STARTING_SECONDS = 3  # Python's start and its exit, which no clock here sees.


def baseline_of_folder(
    folder: PathLike, layout: dict[str, Any], out: PathLike, hours: float, backbone: str | None
) -> None:
    deadline, out = choices.deadline_after(hours) - _STARTING_SECONDS, local_path("out", out)
    space = _workspace(folder, layout, out)
    metric = choices.metric_of(space.metric, space.train)
    choices.check_sample(space.sample, space.train, space.test, metric)
    backbone = backbone or choices.default_backbone(hours)
    side = 224 if current().accelerator == "cpu" else 448
    choices.check_time(backbone, len(space.train) + len(space.test), deadline)
    _check_time_to_write(space, side, deadline)
    choices.first_config(backbone, (side, side))  # So that missing weights show before records are written.
    own_folds = FOLD in space.train.frame
    train, test = space.records(side, fit="squash", refresh=bool(space.train_images))
    if not own_folds:  # `baseline` makes them again, with copies of a picture in one fold.
        del train.table.frame[FOLD]
    if (left := deadline - time.monotonic()) < choices.LEAST_SECONDS:
        raise KitError("There is too little time: the records took it all. They are kept, so run this again.")
    baseline(train, test, out, space.metric, left / 3600, backbone, space.sample)


def _check_time_to_write(space: Workspace, side: int, deadline: float) -> None:
    """From a few images, since `write_records` has no clock."""
    rows = len(space.train) + len(space.test)
    if not space.train_images or rows < 10 * _TIMED_IMAGES or space.records_folder(side).exists():
        return
    few = np.linspace(0, len(space.train) - 1, _TIMED_IMAGES).astype(int)
    prepared = Preprocessing(side, "squash", decoder=DECODER)
    with opened(space.train, space.train_images, prepared, None, fill=True) as (_, images):
        images.read(few[:1])  # It may import a decoder.
        began = time.monotonic()
        images.read(few)
    needed = (time.monotonic() - began) / _TIMED_IMAGES * rows / machine.cores()
    if time.monotonic() + needed > deadline:
        raise TooLittleTime(f"There is too little time: the records take {duration(needed)}. Raise --hours.")


def _workspace(folder: PathLike, layout: dict[str, Any], out: PathLike) -> Workspace:
    if not (folder := local_path("folder", folder)).is_dir():
        raise KitError(f"'{folder}' is no folder. Give the one that holds train.csv and the images.")
    if len(layout.get("target", ())) == 1:
        layout = {**layout, "target": layout["target"][0]}
    try:
        found = read_layout(folder.absolute(), layout)
    except KitError as error:  # Its remedy is for a notebook's settings.
        what, _, settings = str(error).partition("\n")
        lacking = [name for name in re.findall(r'"(\w+)": ', settings) if name != "group"]
        remedies = [f"Pass --{name}." for name in lacking if name in OPTIONS]
        files = {"train": "train.csv", "test": "test.csv", "train_images": "train/", "test_images": "test/"}
        remedies += [f"It needs {files[name]}." for name in lacking if name in files]
        raise KitError(" ".join([what, *remedies])) from None
    return Workspace(found, local_path("out", out) / "data", [])
