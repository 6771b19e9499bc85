"""Getting a member to a code competition's hidden run, with all that it needs there."""

import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kitlib._arguments import local_path
from kitlib._bootstrap import WHEELS
from kitlib._errors import KitError, some
from kitlib._files import PathLike, write_bytes
from kitlib._optional import prefer_jax_backend
from kitlib.data.images.formats import packages_for
from kitlib.data.images.sources import open_images
from kitlib.data.tables.table import Table
from kitlib.entry.journal import ENTRY
from kitlib.kaggle.embed import package_files
from kitlib.members.base import Member, preprocess_names
from kitlib.members.opening import NeedsOwnPart
from kitlib.notebook.earlier import PACKED
from kitlib.runs.loading import holds_member, load_blend
from kitlib.runs.run import Run
from kitlib.store.folder import RunFolder

_FILES_LOOKED_AT = 200
# Kaggle's GPU image, on which every submission runs.
_THERE = [
    "--python-version",
    "3.12",
    "--platform",
    "manylinux2014_x86_64",
    "--platform",
    "manylinux_2_28_x86_64",
]


def missing_offline(sets: list[tuple[Table, Path | None]]) -> list[str]:
    """The packages that files like these need, and that Kaggle's GPU image lacks."""
    needed = set()
    for table, images in sets:
        if images is None:
            continue
        with open_images(images, table) as source:
            for row in np.unique(np.linspace(0, len(table) - 1, _FILES_LOOKED_AT).astype(int)):
                try:
                    needed.update(packages_for(source.read(table.ids[row])))
                except KitError:
                    continue  # A missing or damaged file needs no package.
    return sorted(needed)


def gather(member: Member, packages: list[str], out: Path) -> None:
    """kitlib unpacks the wheels that lie beside it when it is imported."""
    if packages:
        options = ["--no-deps", "--only-binary=:all:", *_THERE, "--dest", str(out / WHEELS)]
        command = [sys.executable, "-m", "pip", "download", *options, *packages]
        pip = subprocess.run(command, capture_output=True, text=True, check=False)
        if pip.returncode:
            raise KitError(
                f"pip could not download {some(packages)}. Is the internet on?\n{pip.stderr[-1500:]}"
            )
    member.save(out / PACKED)
    for name, text in package_files().items():
        write_bytes(out / "kitlib" / name, text.encode())


def open_saved(saved: PathLike, code: PathLike | None) -> tuple[Member, Any]:
    """The member of a run's, a baseline's or a saved folder; and its `preprocess` from the user's file."""
    folder = local_path("saved", saved)
    place = next(filter(holds_member, (folder, folder / ENTRY, folder / PACKED)), None)
    if place is None:
        raise KitError(f"'{folder}' holds no member. Give a run, a saved member, or the --out of baseline.")
    if code is not None and not local_path("--code", code).is_file():
        raise KitError(f"'{code}' is no file. Give --code the Python file that has your own functions.")
    prefer_jax_backend()  # The user's file may import Keras.
    own = {} if code is None else runpy.run_path(str(code))
    remedy = "Define it, unedited, in a Python file, and pass that file as --code."
    try:
        member = (
            Run(place)
            if RunFolder(place).exists
            else load_blend(place, own.get("estimator"), own.get("features"))
        )
    except NeedsOwnPart as error:
        raise KitError(f"This member needs your own `{error.setting}`, under that name. {remedy}") from error
    names = preprocess_names(member)
    if missing := [name for name in names if name not in own]:
        raise KitError(f"This member's pictures were prepared by your function {some(missing)}. {remedy}")
    return member, own[names[0]] if names else None


def layout_of(member: Member) -> dict[str, Any]:
    """The settings with which its training data was read."""
    table = member.table
    if table.layout is not None:
        return dict(table.layout)
    target = list(table.target) if isinstance(table.target, tuple) else table.target
    roles = {"id": table.id, "target": target, "case": table.case, "slot": table.slot}
    roles |= {"task": table.kind, "separator": table.separator}
    return {name: value for name, value in roles.items() if value is not None}


def with_layout(table: Table, settings: dict[str, Any], folder: Path) -> Table:
    """The table, which now carries these settings to every member that trains on it."""

    def plain(value: Any) -> Any:
        if isinstance(value, str | Path) and Path(value).is_absolute() and Path(value).is_relative_to(folder):
            return str(Path(value).relative_to(folder))  # The data will lie elsewhere.
        return str(value) if isinstance(value, Path) else np.asarray(value, object).tolist()

    # A member has its own metric, which may be a function.
    return replace(table, layout={name: plain(value) for name, value in settings.items() if name != "metric"})
