"""The folder of a saved member. docs/formats.md describes its files."""

import hashlib
import io
import os
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from kitlib._errors import KitError
from kitlib._files import explaining_write_errors, read_json, write_bytes, write_json
from kitlib.data.tables.storing import load_table, table_bytes
from kitlib.data.tables.table import Table

MANIFEST = "blend.json"
_VERSION = 4
_LEAST_LINKED = 10**7
_DATA_FILE = re.compile(r"(table|arrays|frozen)-[0-9a-f]{16}\.(json|npz)")
_RUN_FOLDER = re.compile(r"run-[0-9a-f]{16}")

T = TypeVar("T")


class Shelf:
    """A member's folder, while it is written.

    Files are named by their content, so what several members share is there once. The manifest comes last,
    so a save that fails leaves the earlier one whole.
    """

    def __init__(self, folder: Path) -> None:
        if (folder / "run.json").exists():
            raise KitError(f"'{folder}' holds a run. Choose another folder.")
        self.folder = folder
        self._in_use: set[str] = set()

    def put(self, name: str, content: bytes) -> str:
        """Gives the name that the file got."""
        path = self.folder / name.replace(".", f"-{_hash(content)}.")
        is_there = path.is_file() and path.read_bytes() == content
        if not is_there and not self._linked(path, content):
            write_bytes(path, content)
        self._in_use.add(path.name)
        return path.name

    def _linked(self, path: Path, content: bytes) -> bool:
        """Members side by side share one copy of a backbone's weights, since Kaggle's disk is small."""
        if len(content) < _LEAST_LINKED:
            return False
        for twin in self.folder.parent.glob(f"*/{path.name}"):
            with suppress(OSError):  # Some disks have no hard links.
                if twin.read_bytes() == content:
                    self.folder.mkdir(exist_ok=True)
                    os.link(twin, path)
                    return True
        return False

    def put_table(self, table: Table) -> str:
        return self.put("table.json", table_bytes(table))

    def put_arrays(self, arrays: Mapping[str, Any]) -> str:
        buffer = io.BytesIO()
        np.savez_compressed(buffer, **arrays)
        return self.put("arrays.npz", buffer.getvalue())

    def folder_for_run(self, content: bytes) -> Path:
        """Where the run that `content` stands for is to be copied."""
        name = f"run-{_hash(content)}"
        self._in_use.add(name)
        return self.folder / name

    def close(self, description: Mapping[str, Any]) -> None:
        """Write the manifest, and then delete what only an earlier member needed."""
        write_json(self.folder / MANIFEST, "blend", _VERSION, description)
        with explaining_write_errors(self.folder):
            for path in self.folder.iterdir():
                if path.name in self._in_use:
                    continue
                if _DATA_FILE.fullmatch(path.name):
                    path.unlink()
                elif _RUN_FOLDER.fullmatch(path.name):
                    shutil.rmtree(path)


def read(folder: Path, parse: Callable[[dict[str, Any]], T]) -> T:
    """What `parse` makes of the manifest."""
    return read_json(folder / MANIFEST, "blend", _VERSION, parse, "Save the member again.")


def kind_in(folder: Path) -> str | None:
    """Of the member that is saved there, if any."""
    return read(folder, lambda saved: saved["kind"]) if (folder / MANIFEST).is_file() else None


def checked(path: Path) -> Path:
    """A data file, if its content is the one that its name stands for."""
    if not path.is_file() or _hash(path.read_bytes()) not in path.name:
        raise KitError(f"'{path}' is missing or damaged. Copy the whole folder, or save the member again.")
    return path


def table_in(folder: Path, saved: Mapping[str, Any]) -> Table:
    return load_table(checked(folder / saved["table"]))


def arrays_in(folder: Path, saved: Mapping[str, Any]) -> dict[str, np.ndarray]:
    with np.load(checked(folder / saved["arrays"]), allow_pickle=False) as stored:
        return dict(stored)


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
