"""Finding each row's mask, and cutting and resizing it as its image is.

Masks are stored as lossless records of their own, in a folder inside those of the images.
"""

import io
import os
import zlib
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from kitlib._errors import KitError, MissingPackage, some
from kitlib._functions import function_name
from kitlib.data.ids import bare_ids
from kitlib.data.images.by_row import ByRow
from kitlib.data.images.decoding import (
    Preprocess,
    PreprocessError,
    Preprocessing,
    decode_image,
    resize_image,
    upright_size,
)
from kitlib.data.images.levels import DECODER
from kitlib.data.images.sources import Images, ImageSource, open_images
from kitlib.data.tables.table import Table

_ID = "{id}"
_NAMES = "\x1fmask"  # A column that no table has.
_BACKGROUND = 128  # As an alpha channel, this still keeps a picture's colours through a resize.
_ALIKE = 2  # The mean difference of two pictures that differ by rounding alone.


class Masks:
    """The masks of a table's images. `ids` are the rows that have one."""

    def __init__(self, source: ImageSource, images: ImageSource, by_row: ByRow) -> None:
        self.ids: list[str] = []
        self._source = source
        self._images = images
        self._by_row = by_row

    def stamp(self, id: str) -> str:
        """Text that changes with the mask. What `preprocess` cuts out also depends on the image."""
        return f"{self._source.stamp(id)} {self._images.stamp(id)} {self._by_row.stamp(id)}"

    def encoded(self, id: str, of_images: Preprocessing) -> bytes:
        mask = _black_and_white(self._source.read(id))
        if preprocess := self._by_row.of(id):
            mask = _preprocessed_along(mask, decode_image(self._images.read(id)), preprocess)
        png = io.BytesIO()
        mask.save(png, "PNG", compress_level=0)
        fitted = resize_image(png.getvalue(), stored_as(of_images)).convert("L")
        return as_runs(np.asarray(fitted))

    def find(self, ids: list[str], pool: Executor) -> None:
        """Note which rows have a mask, and refuse masks that cannot be used."""
        faults = dict(zip(ids, pool.map(self._fault, ids), strict=True))
        self.ids = [id for id in ids if not faults[id]]
        unusable = [f"{id} ({fault})" for id, fault in faults.items() if fault not in ("", "missing")]
        if unusable:
            raise KitError(
                f"{len(unusable):,} masks in '{self._source.path}' cannot be used: {some(unusable, 20)}. "
                "Save each again over its whole image, or remove it: a row may have no mask."
            )
        if not self.ids:
            raise KitError(
                f"There is no mask in '{self._source.path}' for any row: it lacks "
                f"{some(map(self._source.label, ids[:4]), 3)}. Say how the files are named, as in "
                'masks="masks/{id}_segmentation.png".'
            )
        self.encoded(self.ids[0], Preprocessing(1))  # So that a `preprocess` that it cannot follow shows now.

    def _fault(self, id: str) -> str:
        try:
            image = self._images.read(id)
            width, height = upright_size(image)
        except MissingPackage:
            raise
        except KitError:  # Writing the images reports this one.
            return "missing"
        try:
            data = self._source.read(id)
            if data == image:  # Where both share a folder, the image itself answers to the id.
                return "missing"
            mask = decode_image(data)
        except KitError as error:
            return str(error)
        # A smaller copy's sides were rounded, and so may be off by a pixel each.
        rounding = 1 / min(*mask.size, width, height)
        if abs(mask.width * height / (mask.height * width) - 1) > max(rounding, 0.005):
            return f"{mask.width} × {mask.height} px, other proportions than its image's {width} × {height}"
        return ""


@contextmanager
def open_masks(masks: Images, table: Table, images: ImageSource, by_row: ByRow) -> Iterator[Masks]:
    """`masks` is given as images are, or as a pattern that holds "{id}"."""
    if isinstance(masks, str | os.PathLike) and _ID in str(masks):
        parts = Path(masks).parts
        first = next(place for place, part in enumerate(parts) if _ID in part)
        names = ["/".join(parts[first:]).replace(_ID, id) for id in bare_ids(table.ids)]
        table = replace(table, frame=table.frame.assign(**{_NAMES: names}))
        masks = Path(*parts[:first]), _NAMES
    with open_images(masks, table) as source:
        yield Masks(source, images, by_row)


def stored_as(of_images: Preprocessing) -> Preprocessing:
    """How the masks of such images are stored."""
    return Preprocessing(of_images.size, of_images.fit, "lossless", of_images.preprocess, DECODER)


def as_runs(mask: np.ndarray) -> bytes:
    """Its shape, and each run's grey and length. A PNG would take half as long to decode as its image."""
    pixels = mask.ravel()
    starts = np.r_[0, np.flatnonzero(np.diff(pixels)) + 1]
    runs = np.column_stack([pixels[starts], np.diff(starts, append=mask.size)])
    return zlib.compress(np.vstack([mask.shape, runs]).astype("<i4").tobytes())


def from_runs(stored: bytes) -> np.ndarray:
    pairs = np.frombuffer(zlib.decompress(stored), "<i4").reshape(-1, 2)
    greys, lengths = pairs[1:].T
    return greys.astype(np.uint8).repeat(lengths).reshape(pairs[0])


def _black_and_white(data: bytes) -> Image.Image:
    """All but a black or transparent ground is the object, be it saved as 1, as 255 or as a colour."""
    brightest = np.asarray(decode_image(data)).max(axis=2)
    if data.startswith(b"\xff\xd8"):  # A JPEG has noise around its edges.
        return Image.fromarray(brightest > 127).convert("L")
    if data.startswith(b"\x89PNG"):
        alpha = np.asarray(Image.open(io.BytesIO(data)).convert("RGBA"))[..., 3]
        if not alpha.all():
            return Image.fromarray(alpha > 0).convert("L")
    return Image.fromarray(brightest > 0).convert("L")


def _preprocessed_along(mask: Image.Image, image: Image.Image, preprocess: Preprocess) -> Image.Image:
    """The mask goes through the user's function as the image's alpha channel, so both are cut alike."""
    carrier = image.copy()
    alpha = mask.resize(image.size).point(lambda value: 255 if value > 127 else _BACKGROUND)
    carrier.putalpha(alpha)
    refusal = PreprocessError(
        f"a mask cannot follow preprocess={function_name(preprocess)}. Given an RGBA picture, it must cut it "
        "as it cuts RGB, and keep the fourth channel, as Pillow's crop, resize and rotate do."
    )
    try:
        carried = preprocess(carrier)
        colours = np.asarray(carried.convert("RGB"), np.int16)
        difference = np.abs(colours - np.asarray(preprocess(image).convert("RGB"))).mean()
        alpha = carried.getchannel("A")
    except PreprocessError:
        raise
    except Exception as error:
        raise refusal from error
    if difference > _ALIKE:
        raise refusal
    # A function that rebuilds the picture gives it a new alpha channel, which would read as all object.
    if alpha.getextrema() == (255, 255) and _is_opaque_whatever_it_gets(image, preprocess):
        raise refusal
    return alpha.point(lambda value: 255 * (value > (255 + _BACKGROUND) // 2))


def _is_opaque_whatever_it_gets(image: Image.Image, preprocess: Preprocess) -> bool:
    all_background = image.copy()
    all_background.putalpha(_BACKGROUND)
    return preprocess(all_background).getchannel("A").getextrema() == (255, 255)
