"""Where inputs are attached and where work is kept, on Kaggle, on Colab and elsewhere.

Kaggle's inputs are on a network disk and may hold a million files, so nothing here walks a tree.
"""

import os
import tempfile
import zipfile
import zlib
from contextlib import suppress
from itertools import islice
from pathlib import Path

from kitlib._arguments import local_path
from kitlib._errors import KitError
from kitlib._files import PACKAGE, PARTIAL, PathLike, explaining_write_errors
from kitlib._optional import require
from kitlib.hardware import machine

DRIVE = Path("/content/drive")
_MOST_ENTRIES = 2000
# Under these names, how many levels lie between /kaggle/input/<name> and an input.
_SHELVES = {"competitions": 1, "datasets": 2, "notebooks": 2, "models": None}


def kaggle_root() -> Path:
    return Path(os.environ.get("KITLIB_KAGGLE_ROOT", "/kaggle"))


def entries(folder: Path, *, only_folders: bool = False) -> list[Path]:
    """The visible entries of one folder: only some if it is huge, and none if it cannot be listed."""
    with suppress(OSError), os.scandir(folder) as scan:
        visible = (entry for entry in islice(scan, _MOST_ENTRIES) if not entry.name.startswith("."))
        return sorted(Path(entry) for entry in visible if not only_folders or entry.is_dir())
    return []


def subfolders(folder: Path) -> list[Path]:
    return entries(folder, only_folders=True)


def attached_inputs() -> list[Path]:
    """The folder of each attached competition, dataset and notebook output."""
    inputs = []
    for top in subfolders(kaggle_root() / "input"):
        levels = _SHELVES.get(top.name, 0)
        if levels is not None:
            inputs += [_unpacked(folder) for folder in _below(top, levels)]
    return inputs


def scratch() -> Path:
    """A folder for what can be made again, and should not be in a notebook's output."""
    return Path(tempfile.gettempdir(), f"kitlib-{os.getuid()}")


def _unpacked(folder: Path) -> Path:
    """Kaggle can hand back an output of many files as one zip."""
    archive = folder / "_output_.zip"
    if not os.path.isfile(archive):
        return folder
    status = archive.stat()
    stamp = zlib.crc32(f"{archive} {status.st_size} {status.st_mtime_ns}".encode())
    place = scratch() / f"output-{stamp:x}"
    if not (place / folder.name).is_dir():
        try:
            with zipfile.ZipFile(archive) as packed, explaining_write_errors(place):
                draft = place / f"{PARTIAL}-{os.getpid()}"
                packed.extractall(draft)
                draft.rename(place / folder.name)
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            remedy = "Attach that output again, or detach it."
            raise KitError(f"'{archive}' is damaged ({error}). {remedy}") from error
    return place / folder.name


def fast_disk(root: Path) -> Path:
    """Where records go for work in `root`. Drive is too slow to train from."""
    return default_work() if root.is_relative_to(DRIVE) else root


def _below(folder: Path, levels: int) -> list[Path]:
    if levels == 0:
        return [folder]
    found = []
    for child in subfolders(folder):
        # An organisation's dataset is one level deeper than a person's.
        levels_left = levels if child.name == "organizations" else levels - 1
        found += _below(child, levels_left)
    return found


def default_work() -> Path:
    if machine.platform() == "kaggle":
        return kaggle_root() / "working"
    checkout = PACKAGE.parent
    if (checkout / "notebooks").is_dir() and Path.cwd().is_relative_to(checkout):
        return checkout / "data"
    return Path.cwd() / "kitlib-work"


def work_folder(work: PathLike) -> Path:
    if work == "auto":
        return default_work()
    if work != "drive":
        return local_path("work", work).absolute()
    if machine.platform() != "colab":
        raise KitError('WORK = "drive" is for Colab. Here, use "auto" or the path of a folder.')
    if not (DRIVE / "MyDrive").is_dir():
        require("google.colab.drive", "Mounting Drive").mount(str(DRIVE))
    return DRIVE / "MyDrive" / "kitlib"
