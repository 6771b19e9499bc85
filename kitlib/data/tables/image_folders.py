"""A folder of images as a table: file names are ids, and subfolders are classes."""

import re
from pathlib import Path

import pandas as pd

from kitlib._errors import KitError, some, warn
from kitlib.data.ids import has_image_extension, image_stem, list_folder, walk_down

_SPLIT = re.compile(r"(^|[\W_])(train(ing)?|test(ing)?|val(id(ation)?)?)($|[\W_\d])", re.IGNORECASE)
_MASK = re.compile(r"mask|seg|label|annot|truth|thumb|(^|[\W_])gt[\W_]|\.npy$", re.IGNORECASE)


def list_images(folder: Path, id: str, targets: list[str]) -> pd.DataFrame:
    found = [image_stem(file) for file in _image_files(folder, bool(targets))]
    if not found:
        raise KitError(f"'{folder}' is a folder without image files. Pass a table, or a folder of images.")
    names = [file.rpartition("/")[2] for file in found]
    frame = pd.DataFrame({id: names if len(set(names)) == len(names) else found})
    if targets:
        if loose := [file for file in found if "/" not in file]:
            remedy = "Move them into one, or leave out `target`."
            raise KitError(f"In '{folder}', {some(loose)} lie in no class subfolder. {remedy}")
        frame[targets[0]] = labels = [file.partition("/")[0] for file in found]
        if all(file.count("/") > 1 for file in found):
            below = pd.Series([name for _, name in {tuple(file.split("/")[:2]) for file in found}])
            if all(map(_SPLIT.search, set(labels))) or below[below.duplicated()].nunique() > 1:
                raise KitError(
                    f"In '{folder}', the classes may be {some(sorted(set(labels)))}, or their subfolders. "
                    "Pass the folder that holds the classes, or a DataFrame of paths and labels."
                )
    return frame


def _image_files(folder: Path, labelled: bool) -> list[str]:
    try:
        files, subfolders = list_folder(folder)
        flat, levels = not labelled and any(map(_is_picture, files)), []
        for level in walk_down(folder, subfolders):
            levels.append(level)
            if flat and any(map(_is_picture, level[0])):
                break  # Enough to tell what lies below.
    except OSError as error:
        raise KitError(f"'{folder}' cannot be listed ({error}). Check its permissions.") from error
    below = [file for level, _ in levels for file in level]
    everything = {*files, *below, *(file for _, copies in levels for file in copies)}
    everything = set(filter(has_image_extension, everything))
    # Beside other pictures, an array is more likely features. Beside a flat set, a subfolder holds masks.
    pictures = set(filter(_is_picture, everything)) or everything
    top = pictures.intersection(files)
    kept = top if top and not labelled else top | pictures.intersection(below)
    if left_out := sorted(everything - kept):
        stems = {Path(file).stem for file in kept}
        if others := [file for file in left_out if not _MASK.search(file) and Path(file).stem not in stems]:
            raise KitError(
                f"'{folder}' holds images, and more in its subfolders: {some(others)}. Move them together or "
                "apart, or pass a DataFrame of the paths that you mean."
            )
        warn(
            f"Some files in '{folder}' are left out, as masks or the like that lie beside the "
            f"images: {some(left_out)}. To use them, list their paths in a DataFrame."
        )
    return sorted(kept)


def _is_picture(file: str) -> bool:
    return has_image_extension(file) and not file.lower().endswith(".npy")
