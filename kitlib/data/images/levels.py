"""From an array of any depth to a picture of 8 bits: which bands are shown, and what is black and white."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from kitlib._errors import KitError, in_python, setting
from kitlib.data import limits

DECODER = 4  # Raised whenever a correction gives some file other pixels.
Range = tuple[float, float]
_SENSOR_BITS = (8, 10, 12, 14, 16)


def _name_the_range() -> str:
    where = in_python(" to write_records")
    return f"pass the values that become black and white{where}, as in {setting('value_range', (0, 4095))}"


def choose_bands() -> str:
    return f"choose one or three{in_python(' for write_records')}, as in {setting('bands', (0,))}"


class Reading(NamedTuple):
    """How to read a file. A stored run names the decoder of its records, and is given the same pixels."""

    bits: int | None = None
    value_range: Range | None = None
    bands: tuple[int, ...] | None = None
    decoder: int = DECODER
    overrides: bool = False  # The range holds even for a file that has a scale of its own.
    strict: bool = False  # No picture is scaled from its own values.


class Picture(NamedTuple):
    image: Image.Image
    corrected: bool = False  # Decoder 1 read this file too, and gave other pixels.
    orientation: int = 1  # The EXIF turn that is still to be made.
    deep: bool = False  # Its file has more than 8 bits.


class Span(NamedTuple):
    low: float
    high: float
    whole: bool
    detail: float  # The width of the middle half of its different values. NaN if there are few.


class UnknownScale(KitError):
    """A sound file that does not say what is black and white."""

    def __init__(self, values: np.ndarray, whole: bool) -> None:
        super().__init__(f"its pixels have no known white level: {_name_the_range()}")
        distinct = np.unique(values.flat[:: values.size // 4096 | 1]).astype("float64")
        detail = np.ptp(np.quantile(distinct, (0.25, 0.75))) if len(distinct) > 16 else np.nan
        self.span = Span(float(values.min()), float(values.max()), whole, float(detail))


def common_range(spans: Sequence[Span]) -> Range:
    """One range for a whole set. It is round, so that a test set most often finds the same.

    >>> common_range([Span(3, 900, True, 99), Span(0, 3000, True, 99)])
    (0, 4095)
    >>> common_range([Span(-79.6, 0.00001, False, 40)])
    (-80, 0)
    """
    low = min(span.low for span in spans)
    high = max(span.high for span in spans)
    if low >= 0 and high < 2**16 and all(span.whole for span in spans):
        black, white = 0.0, float(_sensor_white(high))
    elif low >= 0 and (1 / 16 < high <= 1 or 127 < high <= 255):
        black, white = 0, 1 if high <= 1 else 255
    else:
        digits = 1 - math.floor(math.log10((high - low) or abs(high) or 1))
        step = 10.0**-digits
        black = round(math.floor(low / step + 0.01) * step, digits)
        white = round(max(math.ceil(high / step - 0.01) * step, black + step), digits)
    details = [span.detail for span in spans if not math.isnan(span.detail)]
    shares = any(not span.whole and 0 <= span.low < span.high <= 1 for span in spans)
    if (details and np.median(details) < (white - black) / 255) or (shares and white >= 255):
        raise KitError(
            f"These images hold values from {low:g} to {high:g}, and on that scale many would be one flat "
            f"grey. Some may mark missing data, or have another unit. Save all alike, or {_name_the_range()}."
        )
    return plain_range(black, white)


def plain_range(low: float, high: float) -> Range:
    """As people write it, since messages show it."""
    black, white = (int(end) if end == int(end) and abs(end) < 2**53 else float(end) for end in (low, high))
    return black, white


def check_pixels(width: int, height: int) -> None:
    if width * height > limits.MAX_PIXELS:
        raise KitError(f"{width} x {height} is over the limit of {limits.MAX_PIXELS:,} pixels")


def chosen_bands(pixels: np.ndarray, bands: tuple[int, ...] | None, what: str = "bands") -> np.ndarray:
    """One or three of the last axis of [height, width, band]."""
    count = pixels.shape[2]
    if bands is None and (count not in (1, 3) or (what != "bands" and count > 1)):
        raise KitError(f"has {count} {what}: {choose_bands()}")
    if bands and max(bands) >= count:
        raise KitError(f"has {count} {what}, numbered from 0, which is too few for {setting('bands', bands)}")
    pixels = pixels[..., list(bands)] if bands else pixels
    return pixels[..., 0] if pixels.shape[2] == 1 else pixels


def _sensor_white(brightest: float) -> int:
    return next(2**depth - 1 for depth in _SENSOR_BITS if brightest < 2**depth)


def black_and_white(pixels: np.ndarray, reading: Reading, stated: int | None = None) -> Range:
    """A file's own depth holds, except 16, which is also what files say that hold a sensor's 10 or 12."""
    unsigned = pixels.dtype.kind == "u"
    depth = stated or 8 * pixels.itemsize
    if pixels.dtype.kind == "b":
        return 0, 1
    if unsigned and depth < 16 and not (reading.overrides and depth > 8):
        return 0, 2**depth - 1
    if not unsigned and not np.isfinite(pixels).all():
        raise KitError("holds NaN or infinite pixels")
    if reading.value_range:
        return reading.value_range
    if reading.bits:
        if reading.decoder >= 3 and pixels.min() < 0:
            raise KitError(
                f"has negative values, which {in_python('bits=')} would make black: {_name_the_range()}"
            )
        return 0, 2**reading.bits - 1
    if not reading.strict and unsigned and (depth == 16 or stated):
        return 0, _sensor_white(pixels.max()) if depth == 16 else 2**depth - 1
    if not reading.strict and pixels.dtype.kind == "f" and 0 <= pixels.min() <= pixels.max() <= 1:
        return 0, 1
    raise UnknownScale(pixels, pixels.dtype.kind != "f")


def from_array(pixels: np.ndarray, reading: Reading, stated: int | None = None) -> Picture:
    black, white = black_and_white(pixels, reading, stated)
    dark = pixels.itemsize == 2 and (stated or 16) == 16 and white < 2**16 - 1 and bool(pixels.any())
    deep = pixels.dtype not in ("uint8", "bool")
    return Picture(to_8_bits(pixels, white, black), corrected=dark, deep=deep)


def to_8_bits(pixels: np.ndarray, white: float, black: float = 0) -> Image.Image:
    if pixels.dtype != "uint8" or (black, white) != (0, 255):  # Spares a float copy of a large DICOM.
        values = pixels.astype("float64") - black if black else pixels.astype("float32")
        pixels = (values * (255 / (white - black))).round().clip(0, 255).astype("uint8")
    return Image.fromarray(pixels)
