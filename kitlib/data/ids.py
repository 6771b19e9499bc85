"""How ids are matched between tables, image files, records and predictions."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from kitlib._errors import KitError
from kitlib.data import limits

# Folds and stored runs are keyed by ids without these, so the list cannot grow.
_EXTENSION = re.compile(r"\.(jpe?g|png|tiff?|webp|bmp|dcm|dicom)$", re.IGNORECASE)


@cache
def _image_extensions() -> frozenset[str]:
    not_drawn = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF", "IPTC")  # Pillow knows them, but draws none.
    registered = Image.registered_extensions().items()
    known = {
        extension for extension, format in registered if format in Image.OPEN and format not in not_drawn
    }
    return frozenset({*known, ".mpo", ".dcm", ".dicom", ".npy"})


def has_image_extension(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _image_extensions()


def image_stem(name: str) -> str:
    """A file's name or path without the extension of any image format."""
    stem = os.path.splitext(name)[0] if has_image_extension(name) else name
    return unicodedata.normalize("NFC", stem)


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
                name = f"{within}/{entry.name}" if within else entry.name
                if entry.is_dir():
                    folders.append(name)
                else:
                    files.append(name)
    return files, folders


def walk_down(folder: Path, subfolders: list[str]) -> Iterator[tuple[list[str], list[str]]]:
    """Yield two lists for each level under these subfolders: its files, and the copies that must not count.

    A folder that repeats an image's name from a level above holds copies, such as masks or thumbnails.
    """
    above: set[str] = set()
    count = 0
    for _ in range(limits.MAX_FOLDER_DEPTH):
        files: list[str] = []
        copies: list[str] = []
        deeper: list[str] = []
        stems: set[str] = set()
        for subfolder in sorted(subfolders):
            real = (folder / subfolder).resolve()
            if folder.resolve().is_relative_to(real) or not os.access(real, os.R_OK):
                continue
            listed, within = list_folder(folder, subfolder)
            count += len(listed) + len(within)
            if count > limits.MAX_ROWS:
                raise KitError(f"'{folder}' holds more than {limits.MAX_ROWS:,} files. Pass a subfolder.")
            own = {image_stem(file.rpartition("/")[2]) for file in listed if has_image_extension(file)}
            if above.isdisjoint(own):
                files += listed
                stems |= own
            else:
                copies += listed
            # A link to a folder above would lead round and round.
            deeper += [child for child in within if not real.is_relative_to((folder / child).resolve())]
        yield files, copies
        if not deeper:
            return
        subfolders = deeper
        above |= stems
    raise KitError(
        f"'{folder}' has folders more than {limits.MAX_FOLDER_DEPTH} deep, such as '{subfolders[0]}'. Pass a "
        "folder further down."
    )
