"""How ids are matched between tables, images, records and predictions."""

import re
from collections.abc import Iterable

import numpy as np

_EXTENSION = re.compile(r"\.(jpe?g|png|tiff?|webp|bmp|dcm|dicom)$", re.IGNORECASE)


def bare_id(name: str) -> str:
    return _EXTENSION.sub("", name) if "." in name else name


def bare_ids(ids: Iterable[str]) -> np.ndarray:
    """The ids without an image extension, which is the form to match them in.

    >>> bare_ids(["a.JPG", "00123", "1.2.826"]).tolist()
    ['a', '00123', '1.2.826']
    """
    return np.array([bare_id(name) for name in ids], dtype=object)
