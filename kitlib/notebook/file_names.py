"""Which files of a competition's folder are its tables, its sample submission and its images."""

import os
import re
from pathlib import Path

from kitlib.notebook.places import entries

_TABLE = r"\.(csv|tsv|parquet|xlsx|json)(\.zip|\.gz)?"
_PACKED = r"(\.zip|\.hdf5|\.h5)?"
_SAMPLE = ".*(sample|submission)"
_NOT_IMAGES = r"(?!.*(mask|seg|label|annot|truth|meta|tfrec))"
# Each is a list of patterns, the likeliest first. {0} is "train" or "test".
_TABLES = (
    *(rf"{{0}}{rest}" for rest in (r"\.csv", r"-metadata\.csv", r"_metadata\.csv", r"_labels\.csv")),
    r"{0}\.(parquet|xlsx|tsv|csv\.zip|csv\.gz)",
    rf"(?!{_SAMPLE})(.*[\W_])?{{0}}.*{_TABLE}",
)
_LABELS = rf"(?!{_SAMPLE}|.*test).*(labels|truth|annotations).*{_TABLE}"
_SAMPLES = (r"sample_?submission\.csv", rf".*sample.*sub.*{_TABLE}", rf".*submission.*{_TABLE}")
_IMAGES = (
    "jpeg/{0}",  # First, because SIIM's own train/ and test/ hold DICOM files.
    r"{0}-image\.hdf5",
    "{0}_images",
    "{0}",
    "images/{0}",
    r"{0}\.zip",
    rf"{_NOT_IMAGES}([^.]*[ _-])?{{0}}[^.]*{_PACKED}",
    rf"(images?|imgs|photos|pictures){_PACKED}",
)


def tables_in(folder: Path, part: str) -> list[Path]:
    """The files that are equally likely to be the "train" or "test" table, or the "sample"."""
    patterns = list(_SAMPLES) if part == "sample" else [pattern.format(part) for pattern in _TABLES]
    if part == "train":
        patterns.append(_LABELS)
    names = entries(folder)
    for pattern in patterns:
        if found := _matching(names, pattern):
            return found
    return []


def image_places(folder: Path, part: str) -> list[Path]:
    """Where the "train" or "test" images may be, the likeliest first. No folder of images is listed."""
    names = entries(folder)
    found: list[Path] = []
    for pattern in _IMAGES:
        if "/" in pattern:
            found += filter(os.path.isdir, [folder / pattern.format(part)])
        else:
            matches = _matching(names, pattern.format(part))
            found += (place for place in matches if place.suffix or os.path.isdir(place))
    return list(dict.fromkeys(found))


def _matching(paths: list[Path], pattern: str) -> list[Path]:
    return [path for path in paths if re.fullmatch(pattern, path.name, re.IGNORECASE)]
