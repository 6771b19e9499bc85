"""From an array of any depth to a picture of 8 bits: which value is white."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from kitlib._errors import KitError
from kitlib.data import limits

_SENSOR_BITS = (8, 10, 12, 14, 16)


class Picture(NamedTuple):
    image: Image.Image
    guessed_bits: int | None = None  # The depth that it was scaled from, where its file claims more.
    corrected: bool = False  # Decoder 1 read this file too, and gave other pixels.
    orientation: int = 1  # The EXIF turn that is still to be made.


def check_pixels(width: int, height: int) -> None:
    if width * height > limits.MAX_PIXELS:
        raise KitError(f"{width} x {height} is over the limit of {limits.MAX_PIXELS:,} pixels")


def white_level(pixels: np.ndarray, stated: int, bits: int | None) -> tuple[int, int | None]:
    """The white of unsigned pixels, and the depth if it is a guess.

    A file's own depth holds, except 16, which is also what files say that hold a sensor's 10 or 12 bits.
    """
    if stated < 16:
        return 2**stated - 1, None
    if bits or stated > 16:
        return 2 ** (bits or stated) - 1, None
    brightest = int(pixels.max())
    depth = next(depth for depth in _SENSOR_BITS if brightest < 2**depth)
    return 2**depth - 1, depth if depth < 16 and brightest else None


def from_array(pixels: np.ndarray, bits: int | None, stated: int | None = None) -> Picture:
    guessed = None
    if pixels.dtype.kind == "b":
        white = 1
    elif pixels.dtype.kind == "u" and pixels.itemsize <= 2:
        white, guessed = white_level(pixels, stated or 8 * pixels.itemsize, bits)
    elif not np.isfinite(pixels).all():
        raise KitError("holds NaN or infinite pixels")
    elif bits:
        white = 2**bits - 1
    elif pixels.dtype.kind == "f" and 0 <= pixels.min() <= pixels.max() <= 1:
        white = 1
    else:
        raise KitError(
            "signed or 32-bit pixels have no known white level: pass bits= to write_records, or save it with "
            "8 or 16 bits"
        )
    return Picture(to_8_bits(pixels, white), guessed, corrected=guessed is not None)


def to_8_bits(pixels: np.ndarray, white: float) -> Image.Image:
    if pixels.dtype != "uint8" or white != 255:  # Spares a float copy of a 24-megapixel DICOM.
        pixels = (pixels.astype("float32") * (255 / white)).round().clip(0, 255).astype("uint8")
    return Image.fromarray(pixels)
