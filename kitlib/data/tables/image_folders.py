"""A folder of images as a table: file names are ids, and subfolders are classes."""

from pathlib import Path

import pandas as pd

from kitlib._errors import KitError, some
from kitlib.data.ids import bare_id, has_image_extension, list_folder


def list_images(folder: Path, id: str, targets: list[str]) -> pd.DataFrame:
    try:
        files, subfolders = list_folder(folder)
        if targets or not any(map(has_image_extension, files)):
            files += [file for subfolder in subfolders for file in list_folder(folder, subfolder)[0]]
    except OSError as error:
        raise KitError(f"'{folder}' cannot be listed ({error}). Check its permissions.") from error
    found = [bare_id(file) for file in sorted(files) if has_image_extension(file)]
    if not found:
        raise KitError(
            f"'{folder}' is a folder without image files. Pass the table file, or the folder of images."
        )
    labels, _, names = zip(*(file.rpartition("/") for file in found), strict=True)
    frame = pd.DataFrame({id: names if len(set(names)) == len(names) else found})
    if targets:
        if loose := [name for label, name in zip(labels, names, strict=True) if not label]:
            raise KitError(
                f"In '{folder}', {some(loose)} lie in no class subfolder. Move them into one, or leave out "
                "`target`."
            )
        frame[targets[0]] = labels
    return frame
