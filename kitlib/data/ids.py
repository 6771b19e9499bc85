"""How ids are matched between tables, image files, records and predictions."""

import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

import numpy as np

_EXTENSION = re.compile(r"\.(jpe?g|png|tiff?|webp|bmp|dcm|dicom)$", re.IGNORECASE)


def has_image_extension(name: str) -> bool:
    return bool(_EXTENSION.search(name))


def bare_id(name: str) -> str:
    name = unicodedata.normalize("NFC", name)  # macOS stores the accents of file names separately.
    return _EXTENSION.sub("", name) if "." in name else name


def bare_ids(ids: Iterable[str]) -> np.ndarray:
    """The ids without an image extension, which is the form to match them in.

    >>> bare_ids(["a.JPG", "00123", "1.2.826"]).tolist()
    ['a', '00123', '1.2.826']
    """
    return np.array([bare_id(name) for name in ids], dtype=object)


def list_folder(folder: Path, within: str = "") -> tuple[list[str], list[str]]:
    """The files and the subfolders of one folder, as paths from `folder`. Hidden ones are left out."""
    files: list[str] = []
    folders: list[str] = []
    with os.scandir(folder / within) as entries:
        for entry in entries:
            if not entry.name.startswith((".", "__MACOSX")):
                (folders if entry.is_dir() else files).append(
                    f"{within}/{entry.name}" if within else entry.name
                )
    return files, folders
