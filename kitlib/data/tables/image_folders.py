"""A folder of images as a table: file names are ids, and subfolders or a pattern give classes."""

import posixpath
import re
import zipfile
from contextlib import suppress
from pathlib import Path

import pandas as pd

from kitlib._errors import KitError, in_python, setting, some, warn
from kitlib.data.ids import has_image_extension, image_stem, list_folder, walk_down

_SPLIT = re.compile(r"(^|[\W_])(train(ing)?|test(ing)?|val(id(ation)?)?)($|[\W_\d])", re.IGNORECASE)
_MASK = re.compile(r"mask|seg|label|annot|truth|thumb|(^|[\W_])gt[\W_]|\.npy$", re.IGNORECASE)


def is_image_folder(path: Path) -> bool:
    """A zip of images counts as a folder."""
    return path.is_dir() or (path.suffix.lower() == ".zip" and bool(zipped_images(path)))


def list_images(folder: Path, id: str, targets: list[str], label_pattern: str | None = None) -> pd.DataFrame:
    by_subfolder = bool(targets) and label_pattern is None
    files = _image_files(folder, by_subfolder) if folder.is_dir() else zipped_images(folder)
    found = list(map(image_stem, files))
    if not found:
        raise KitError(f"'{folder}' is a folder without image files. Pass a table, or a folder of images.")
    names = [file.rpartition("/")[2] for file in found]
    frame = pd.DataFrame({id: names if len(set(names)) == len(names) else found})
    if label_pattern is not None:
        frame[targets[0]] = labels_in_names(files, label_pattern)
    elif targets:
        if loose := [file for file in found if "/" not in file]:
            remedy = f"Move them into one, or pass {setting('label_pattern')} if their names hold the labels."
            raise KitError(f"In '{folder}', {some(loose)} lie in no class subfolder. {remedy}")
        labels = [file.partition("/")[0] for file in found]
        frame[targets[0]] = labels
        if all(file.count("/") > 1 for file in found):
            subfolders = {tuple(file.split("/")[:2]) for file in found}
            below = pd.Series([name for _, name in subfolders])
            named_as_splits = all(map(_SPLIT.search, set(labels)))
            repeated_below = below[below.duplicated()].nunique()
            if named_as_splits or repeated_below > 1:
                raise KitError(
                    f"In '{folder}', the classes may be {some(sorted(set(labels)))}, or their subfolders. "
                    f"Pass the folder that holds the classes, or {_own_table()} of paths and labels."
                )
    return frame


def labels_in_names(files: list[str], label_pattern: str) -> list[str]:
    """What the pattern's first group finds in the name of each file."""
    asked = setting("label_pattern", label_pattern)
    try:
        pattern = re.compile(label_pattern)
    except (re.error, TypeError) as error:
        raise KitError(f"{asked} is no regular expression ({error}). Correct it.") from error
    if not pattern.groups:
        raise KitError(f"{asked} has no group. Put brackets around the part that is the label.")
    matches = [pattern.search(file.rpartition("/")[2]) for file in files]
    labels = [(match and match[1]) or "" for match in matches]
    if unmatched := [file for file, label in zip(files, labels, strict=True) if not label]:
        raise KitError(f"{asked} finds no label in {some(unmatched)}. Correct it, or move those files away.")
    return labels


def _own_table() -> str:
    return in_python("a DataFrame", "a table")


def zipped_images(path: Path) -> list[str]:
    """Their paths from the folder that holds them all. A file that is no zip has none."""
    if not zipfile.is_zipfile(path):
        return []
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        visible = (name for name in archive.namelist() if not re.search(r"(^|/)(\.|__MACOSX)", name))
        files = sorted(filter(has_image_extension, visible))
        common = posixpath.commonpath([posixpath.dirname(file.lstrip("/")) for file in files] or [""])
        return [file.lstrip("/").removeprefix(f"{common}/") for file in files]
    return []


def _image_files(folder: Path, labelled: bool) -> list[str]:
    try:
        files, subfolders = list_folder(folder)
        flat = not labelled and any(map(_is_picture, files))
        below: list[str] = []
        copies: list[str] = []
        for level_files, level_copies in walk_down(folder, subfolders):
            below += level_files
            copies += level_copies
            if flat and any(map(_is_picture, level_files)):
                break  # Enough to tell what lies below.
    except OSError as error:
        raise KitError(f"'{folder}' cannot be listed ({error}). Check its permissions.") from error
    everything = set(filter(has_image_extension, [*files, *below, *copies]))
    # Beside other pictures, an array is more likely features. Beside a flat set, a subfolder holds masks.
    pictures = set(filter(_is_picture, everything)) or everything
    top = pictures.intersection(files)
    kept = top if top and not labelled else top | pictures.intersection(below)
    if left_out := sorted(everything - kept):
        stems = {Path(file).stem for file in kept}
        if others := [file for file in left_out if not _MASK.search(file) and Path(file).stem not in stems]:
            raise KitError(
                f"'{folder}' holds images, and more in its subfolders: {some(others)}. Move them together or "
                f"apart, or pass {_own_table()} of the paths that you mean."
            )
        warn(
            f"Some files in '{folder}' are left out, as masks or the like that lie beside the "
            f"images: {some(left_out)}. To use them, list their paths in {_own_table()}."
        )
    return sorted(kept)


def _is_picture(file: str) -> bool:
    return has_image_extension(file) and not file.lower().endswith(".npy")
