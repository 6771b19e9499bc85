"""Which data a notebook means: the demo's, an attached input, a folder, a download or an earlier choice."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from kitlib import kaggle
from kitlib._arguments import local_path
from kitlib._errors import KitError, some
from kitlib._files import PathLike, write_bytes
from kitlib.data.demo import demo_data
from kitlib.hardware import machine
from kitlib.notebook import earlier, layouts, places
from kitlib.notebook.earlier import Choices
from kitlib.notebook.layouts import SYNTHETIC
from kitlib.runs.loading import open_member

_DOWNLOAD = "kaggle:"


def find_data(data: PathLike, layout: dict[str, Any], root: Path, inputs: list[Path]) -> tuple[Path, Choices]:
    """The data's folder, and the choices made for it here and in earlier notebooks."""
    kept = earlier.find_choices([root, *inputs])
    if data == "auto":
        data = _kept_data([choices for choices, _ in kept if choices.name != SYNTHETIC], inputs)
    folder = _data_folder(data, inputs)
    if folder is None:
        if layout.keys() - {"metric"} and data == "auto":
            raise KitError(
                "LAYOUT describes data, but none is attached. Attach it, or set DATA to its folder. "
                'DATA = "demo" runs on the synthetic demo data.'
            )
        folder = _demo_folder(root)
        layout = {setting: value for setting, value in layout.items() if setting == "metric"}
    name = SYNTHETIC if os.path.isfile(folder / layouts.DEMO_MARK) else folder.resolve().name
    source = str(data) if str(data).startswith(_DOWNLOAD) else str(folder)
    choices = Choices(name, source, layout, {})
    for before, file in kept:
        if before.name == name:
            print(f"Using the choices in '{file}'.")
            return folder, replace(choices, layout=before.layout | layout, records=before.records)
    if not layout.keys() - {"metric"} and name != SYNTHETIC:
        return folder, replace(choices, layout=_remembered_layout([root, *inputs], folder) | layout)
    return folder, choices


def _remembered_layout(bases: list[Path], data: Path) -> dict[str, Any]:
    """That of the first member that is attached, whichever notebook or command made it."""
    bases = [base for base in bases if base != data]
    for folder in (*earlier.entry_folders(bases), *earlier.member_folders(bases)):
        with suppress(KitError):
            if layout := open_member(folder, for_scores=True).table.layout:
                print(f"Using the layout that '{folder}' was trained with.")
                return dict(layout)
    return {}


def _kept_data(kept: list[Choices], inputs: list[Path]) -> PathLike:
    """The data of an earlier notebook: where it is attached now, or else where it was."""
    for choices in kept:
        if attached := [folder for folder in inputs if folder.resolve().name == choices.name]:
            return attached[0]
    sources = [choices.data for choices in kept]
    usable = [source for source in sources if source.startswith(_DOWNLOAD) or os.path.isdir(source)]
    return usable[0] if usable and not layouts.holds_data(inputs) else "auto"


def _demo_folder(root: Path) -> Path:
    """The demo data. On Kaggle and Drive, the output gets only a mark, and not the 1,500 pictures."""
    own = root / SYNTHETIC / "data"
    if machine.platform() != "kaggle" and places.fast_disk(root) == root:
        return demo_data(own)
    folder = demo_data(places.scratch() / SYNTHETIC)
    write_bytes(own / layouts.DEMO_MARK, (folder / layouts.DEMO_MARK).read_bytes())
    return folder


def _data_folder(data: PathLike, inputs: list[Path]) -> Path | None:
    if data == "demo":
        return None
    if data == "auto":
        return layouts.choose_input(inputs)
    if isinstance(data, str) and data.startswith(_DOWNLOAD):
        source = data.removeprefix(_DOWNLOAD)
        # On this machine's disk even where the work is on Drive, which is too slow to train from.
        return kaggle.download(source, places.default_work() / "downloads" / source.rpartition("/")[2])
    of_that_name = [folder for folder in inputs if folder.name == data]
    for folder in [*of_that_name, local_path("data", data)]:
        if folder.is_dir():
            return folder.absolute()
    attached = f" Attached: {some((folder.name for folder in inputs), 12)}." if inputs else ""
    raise KitError(
        f"DATA = {str(data)!r} is no folder.{attached} "
        'Give a folder, the name of an attached input, "auto", "demo" or "kaggle:<name>".'
    )
