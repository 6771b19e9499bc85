"""The one list of settings. It gives the keys of LAYOUT, the command's flags, and their help."""

# ruff: noqa: RUF009 (`_setting` gives a dataclass field)

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from kitlib._errors import as_code
from kitlib.tasks.kinds import TASKS
from kitlib.tasks.metrics import Metric

# Who reads a setting: `read_table` for both tables, or for the training table alone; or it is a path.
_BOTH = "both"
_TRAINING = "training"
_PATH = "path"


def _setting(meaning: str, reader: str | None, **flag: Any) -> Any:
    """`flag` holds further options for argparse."""
    return field(default=None, metadata={"reader": reader, "flag": {"help": meaning, **flag}})


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A data set's files and the roles of its columns. `name` keeps its work apart from that on others."""

    name: str
    folder: Path
    id: str = _setting("the column that names the image", _BOTH)
    target: str | Sequence[str] | None = _setting("the label column, or several", _TRAINING, nargs="+")
    group: str | None = _setting(
        "the column whose rows stay in one fold, such as the patient; the id column turns grouping off",
        _TRAINING,
    )
    case: str | None = _setting("the column by which several images are scored as one", _BOTH)
    slot: str | None = _setting("the column that says which of a case's images a row is", _BOTH)
    task: str | None = _setting("the kind of target", _TRAINING, choices=list(TASKS))
    metric: str | Metric | None = _setting("the competition's; by default, one that suits the sample", None)
    positive: object = _setting("the label that counts as 1, or several", _TRAINING, nargs="+")
    classes: Sequence[object] | None = _setting(
        "every class; grades from the lowest up", _TRAINING, nargs="+"
    )
    separator: str | None = _setting("what sets apart several labels in one cell", _TRAINING)
    label_pattern: str | None = _setting(
        "a regular expression whose first group finds the label in a file's name", _TRAINING
    )
    target_name: str | None = _setting("in a long table, the column that names each row's target", _BOTH)
    weight: str | None = _setting("the column of each row's weight in the loss", _TRAINING)
    encoding: str | None = _setting("the tables' text encoding, such as cp1252", _BOTH)
    train: Path | None = _setting("the training table, or a folder of classes", _PATH)
    test: Path | None = _setting("the test table; without one, the sample lists the test images", _PATH)
    sample: Path | None = _setting("the sample submission", _PATH)
    train_images: Path | None = _setting("the folder, zip or HDF5 file of the training images", _PATH)
    test_images: Path | None = _setting("the folder, zip or HDF5 file of the test images", _PATH)

    hidden_rows: int | None = None  # Of a code competition, whose visible test set is a stub.
    case_parts: tuple[str, ...] = ()  # Where training lacks `case`: the text between its columns, and those.
    spellings: tuple[str, ...] = ()  # The training table's columns, which the test table may spell otherwise.
    reasons: dict[str, str] = field(default_factory=dict)  # For each setting that the files decided.


_FIELDS = {setting.name: setting.metadata for setting in fields(Layout) if setting.metadata}
SETTINGS = tuple(_FIELDS)
FLAGS = {name: metadata["flag"] for name, metadata in _FIELDS.items()}
PATHS = tuple(name for name in SETTINGS if _FIELDS[name]["reader"] == _PATH)
TEST_COLUMNS = tuple(name for name in SETTINGS if _FIELDS[name]["reader"] == _BOTH)
COLUMNS = tuple(name for name in SETTINGS if _FIELDS[name]["reader"] in (_BOTH, _TRAINING))


def values_of(layout: Layout, names: Sequence[str]) -> dict[str, Any]:
    """Those of these settings that are set."""
    return {name: value for name in names if (value := getattr(layout, name)) is not None}


def as_flag(name: str, value: object = ...) -> str:
    """A setting as the command takes it.

    >>> as_flag("on_bad", "skip"), as_flag("classes", ["no", "a bit"]), as_flag("separator", "-x")
    ('--on-bad skip', "--classes no 'a bit'", '--separator=-x')
    """
    flag = "--" + name.replace("_", "-")
    if value is ... or value is None:
        return flag
    words = [str(word) for word in (value if isinstance(value, list | tuple) else [value])]
    is_like_a_flag = len(words) == 1 and words[0].startswith("-")
    return flag + ("=" if is_like_a_flag else " ") + shlex.join(words)


def as_key(name: str, value: object = ...) -> str:
    """A setting as a notebook takes it.

    >>> as_key("task", "ordinal"), as_key("on_bad", "skip")
    ('"task": "ordinal" in LAYOUT', 'ON_BAD = "skip"')
    """
    if name not in SETTINGS:
        return name.upper() if value is ... else f"{name.upper()} = {as_code(value)}"
    return f'"{name}" in LAYOUT' if value is ... else f'"{name}": {as_code(value)} in LAYOUT'
