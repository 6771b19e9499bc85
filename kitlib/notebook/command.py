"""`python -m kitlib baseline`: its flags, what it says of a folder, and the records within its hours."""

import argparse
import shlex
import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kitlib._arguments import as_list, local_path
from kitlib._errors import KitError, KitWarning, SeveralReadings, some, spelling_settings
from kitlib.data import limits
from kitlib.data.folds import make_folds
from kitlib.data.images.decoding import Preprocessing
from kitlib.data.images.levels import DECODER
from kitlib.data.records.records import Records
from kitlib.data.tables.table import FOLD
from kitlib.entry import choices
from kitlib.entry.baseline import Call, search
from kitlib.entry.decisions import Decisions
from kitlib.entry.journal import SUBMISSION
from kitlib.hardware import machine
from kitlib.hardware.clock import TooLittleTime, duration, ending_by, seconds_left, seconds_of
from kitlib.hardware.devices import current
from kitlib.inputs.new_images import opened
from kitlib.members.submission import write_submission
from kitlib.notebook.layouts import read_layout
from kitlib.notebook.settings import FLAGS, PATHS, SETTINGS, as_flag, values_of
from kitlib.notebook.workspace import Workspace

_FOLDS = 5
_OWN_FLAGS: dict[str, dict[str, Any]] = {
    "folds": {"type": int, "default": _FOLDS, "help": "how many folds to make (default: 5)"},
    "on_bad": {"choices": ("raise", "skip"), "help": "skip leaves out unreadable training images"},
    "bands": {"type": int, "nargs": "+", "help": "the one or three bands of each file to keep, from 0"},
    "value_range": {"type": float, "nargs": 2, "help": "the two pixel values that become black and white"},
    "backbone": {"nargs": "+", "help": "those to choose among and blend (default: DINOv2s and ConvNeXts)"},
    "hours": {"type": float, "default": 1, "help": "it ends within this time (default: 1)"},
    "out": {"default": "baseline", "metavar": "FOLDER", "help": "where to put everything"},
    "dry_run": {"action": "store_true", "help": "only print how the folder and each column are read"},
}
_CPU_SIDE = 224
_ACCELERATOR_SIDE = 448
_TIMED_IMAGES = 12
_STARTING_SECONDS = 3  # Python's start and its exit, which no clock here sees.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="the competition's, as downloaded; paths in flags start from it")
    for name, options in (FLAGS | _OWN_FLAGS).items():
        parser.add_argument(as_flag(name), **options)


def baseline_of_folder(given: argparse.Namespace, arguments: Sequence[str]) -> None:
    """`arguments` are the words that were typed, which a refusal repeats with each way to go on."""
    with spelling_settings(as_flag), warnings.catch_warnings():
        warnings.showwarning = _plainly(warnings.showwarning)
        try:
            with ending_by(choices.deadline_after(given.hours) - _STARTING_SECONDS):
                _run(given)
        except SeveralReadings as doubt:
            typed = f"python -m kitlib {shlex.join(arguments)}"
            flags = (" ".join(as_flag(*item) for item in reading.items()) for reading in doubt.readings)
            lines = "".join(f"\n  {typed} {more}" for more in flags)
            raise KitError(f"{doubt.doubt} Run the one of these that is right:{lines}") from None


def _plainly(show: Any) -> Any:
    """The kit's warnings are shown without the line of code, which is not the user's."""

    def show_plainly(message: Warning, category: type[Warning], *place: Any) -> None:
        if issubclass(category, KitWarning):
            print(f"Warning: {message}", flush=True)
        else:
            show(message, category, *place)

    return show_plainly


def _run(given: argparse.Namespace) -> None:
    _check_numbers(given)
    out = local_path("--out", given.out)
    space = _workspace(given, out)
    metric = choices.metric_of(space.metric, space.train)
    decisions = Decisions.of(space.train, space.test, metric, given.folds, space._reading)
    print(*_lines(space), *decisions.lines(), sep="\n", flush=True)
    if given.dry_run:
        print(*_column_lines(space, decisions), sep="\n")
        return
    choices.check_sample(space.sample, space.train, space.test, metric)
    has_own_folds = FOLD in space.train.frame
    folded = space.train if has_own_folds and given.folds == _FOLDS else make_folds(space.train, given.folds)
    backbones = choices.backbones_of(given.backbone)
    side = _CPU_SIDE if current().accelerator == "cpu" else _ACCELERATOR_SIDE
    options = {name: value for name in ("bands", "value_range") if (value := getattr(given, name))}
    images = len(space.train) + len(space.test)
    choices.check_time(backbones, images)
    _check_time_to_write(space, Preprocessing(side, "squash", decoder=DECODER, **options))
    # Missing weights show here, before records are written.
    backbones = [config.backbone for config in choices.first_configs(backbones, (side, side), images)]
    space.keep_folds(folded)
    if given.on_bad:
        options |= {"on_bad": given.on_bad, "on_missing": given.on_bad}
    train, test = space.records(side, fit="squash", refresh=bool(space.train_images), **options)
    if not has_own_folds:  # They are made again, with the copies of a picture in one fold.
        del train.table.frame[FOLD]
    if seconds_left() < choices.LEAST_SECONDS:
        raise KitError("There is too little time: the records took it all. They are kept, so run this again.")
    call = Call(train, test, out, decisions, given.hours, backbones, space.sample)
    if test.skipped:
        _search_and_fill(space, replace(call, sample=None), test)
    else:
        search(call)


def _search_and_fill(space: Workspace, call: Call, test: Records) -> None:
    """A submission needs the unreadable test images too, so the entry predicts the files once more."""
    for_searching = seconds_left() * (1 - len(test) / (len(call.train) + 2 * len(test)))
    with ending_by(time.monotonic() + for_searching):
        entry = search(call)
    predictions = entry.predict(space.test, space.test_images, on_bad="fill")
    path = write_submission(predictions, space.sample, call.out / SUBMISSION)
    print(f"Wrote '{path}', with the rows of {len(test.skipped):,} unreadable test images filled in.")


def _check_numbers(given: argparse.Namespace) -> None:
    bands = given.bands or [0]
    low, high = given.value_range or (0, 1)
    faults = {
        "folds": not 2 <= given.folds <= limits.MAX_FOLDS and f"a number from 2 to {limits.MAX_FOLDS}",
        "bands": (len(bands) not in (1, 3) or min(bands) < 0) and "one or three numbers from 0 up",
        "value_range": not -np.inf < low < high < np.inf and "a low and a higher value",
    }
    for name, expected in faults.items():
        if expected:
            raise KitError(f"{as_flag(name, getattr(given, name))} is not valid. Give {expected}.")


def _workspace(given: argparse.Namespace, out: Path) -> Workspace:
    if not (folder := local_path("folder", given.folder)).is_dir():
        raise KitError(f"'{folder}' is no folder. Give the one that holds the tables and the images.")
    settings = {name: value for name in SETTINGS if (value := getattr(given, name)) is not None}
    for name in ("target", "positive"):
        if len(settings.get(name, ())) == 1:
            settings[name] = settings[name][0]
    space = Workspace(read_layout(folder.absolute(), settings), out / "data", [])
    space._choices = replace(space._choices, layout=settings)
    space._folds = given.folds
    return space


def _lines(space: Workspace) -> list[str]:
    """How the folder was read."""
    layout = space._layout
    paths = values_of(layout, PATHS)
    names = {name: repr(str(path).removeprefix(f"{layout.folder}/")) for name, path in paths.items()}
    lines = []
    for title, part, table in (("Training", "train", space.train), ("Test", "test", space.test)):
        listed = names.get(part) or ("the sample" if part == "test" and layout.sample else "the records")
        stored = names.get(f"{part}_images", "TFRecord files")
        lines.append(f"{title}: {len(table):,} images in {stored}, listed by {listed}.")
    lines.append(f"Sample submission: {names.get('sample', 'none, so it gets the id and the target')}.")
    roles = values_of(layout, ("id", "target", "case", "slot", "target_name"))
    lines.append(
        f"Columns: {'; '.join(f'{role} {some(map(repr, as_list(roles[role])))}' for role in roles)}."
    )
    if layout.metric is None:
        lines.append(f"No --metric was given, so it is {space.metric}: {space._suited_metric[1]}.")
    return lines


def _column_lines(space: Workspace, decisions: Decisions) -> list[str]:
    """Each column's use, the reason, and the flags that would change it."""
    layout = space._layout
    rows = []
    for role, names in values_of(
        layout, ("id", "target", "case", "slot", "target_name", "weight", "group")
    ).items():
        reason = layout.reasons.get(
            role, "was named" if role in space._choices.layout else "is known for this data"
        )
        rows.append((some(as_list(names), 3), role, f"{reason}; {as_flag(role)} names another"))
    for name, column in decisions.reading.columns.items():
        if name != layout.slot:
            rows.append((name, column.use, f"({column.kind}) {column.reason}"))
    width = max(len(name) for name, _, _ in rows)
    return [
        "",
        *(f"{name:{width}}  {use:11}  {reason}" for name, use, reason in rows),
        "",
        f"--group makes any column the group, and {as_flag('group', layout.id)} turns grouping off.",
        "--task, --positive, --classes and --separator change how the labels are read.",
    ]


def _check_time_to_write(space: Workspace, prepared: Preprocessing) -> None:
    """From a few images, since `write_records` has no clock."""
    rows = len(space.train) + len(space.test)
    if not space.train_images or rows < 10 * _TIMED_IMAGES or space.records_folder(prepared.size).exists():
        return
    few = np.linspace(0, len(space.train) - 1, _TIMED_IMAGES).astype(int)
    with opened(space.train, space.train_images, prepared, None, fill=True) as (_, images):
        seconds = seconds_of(lambda: images.read(few), most=1)
    needed = seconds / _TIMED_IMAGES * rows / machine.cores()
    if needed > seconds_left():
        raise TooLittleTime(f"There is too little time: the records take {duration(needed)}. Raise --hours.")
