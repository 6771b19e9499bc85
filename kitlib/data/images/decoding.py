"""From the bytes of an image file to upright RGB, and on to the square JPEG that a record holds."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from kitlib._arguments import check_choice, whole_number
from kitlib._errors import KitError
from kitlib._optional import require
from kitlib.data import limits

FITS = ("crop", "squash", "pad")
_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP")
# A reduced decode may fall this far short of the size wanted: 4000 px at 1/8 scale are 500, which do for 512.
_ENOUGH = 0.97
_ORIENTATION_TAG = 0x0112
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Preprocessing:
    """How a picture becomes a record: its side in pixels, how it is made square, and the JPEG quality."""

    size: int
    fit: str = "crop"
    quality: int = 94

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", whole_number("size", self.size, 1, limits.MAX_SIZE))
        object.__setattr__(self, "quality", whole_number("quality", self.quality, 1, 100))
        check_choice("fit", self.fit, FITS)


def decode_image(data: bytes) -> Image.Image:
    """The picture as upright 8-bit RGB. The format is told by the content."""
    with _explaining_decode_errors():
        image = _open(data)
        image.load()
        return _upright(_to_rgb(image), image)


def resize_image(data: bytes, preprocessing: Preprocessing) -> Image.Image:
    """The upright square picture, before it is encoded."""
    size, fit = preprocessing.size, preprocessing.fit
    with _explaining_decode_errors():
        image = _open(data)
        if image.format not in ("JPEG", "MPO"):
            image.load()  # Loading a TIFF can turn it, and so change its size.
        width, height = image.size
        side = min(width, height)
        kept = (side, side) if fit == "crop" else (width, height)
        longer = max(kept)
        new = (size, size) if fit != "pad" else tuple(max(1, round(n * size / longer)) for n in kept)

        # A JPEG decodes several times faster at 1/2, 1/4 or 1/8 scale. Other formats ignore this.
        least = (
            math.ceil(_ENOUGH * width * new[0] / kept[0]),
            math.ceil(_ENOUGH * height * new[1] / kept[1]),
        )
        draft = image.draft(None, least)
        image.load()
        scale = draft[1][2] / width if draft else 1
        left, top = (width - kept[0]) // 2, (height - kept[1]) // 2
        box = (left * scale, top * scale, (left + kept[0]) * scale, (top + kept[1]) * scale)
        small = _to_rgb(image).resize((new[0], new[1]), Image.Resampling.BICUBIC, box)
        small = _upright(small, image)
    if small.size == (size, size):
        return small
    square = Image.new("RGB", (size, size))
    square.paste(small, ((size - small.width) // 2, (size - small.height) // 2))
    return square


def encode_image(data: bytes, preprocessing: Preprocessing) -> bytes:
    """Exactly the JPEG that `write_records` stores for this image file."""
    image = resize_image(data, preprocessing)
    image.info = {}  # Pillow would copy the original's comment into every record.
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=preprocessing.quality)
    return encoded.getvalue()


@contextmanager
def _explaining_decode_errors() -> Iterator[None]:
    try:
        yield
    except (KitError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        raise KitError("not a JPEG, PNG, TIFF, WebP, BMP or DICOM image") from error
    except Image.DecompressionBombError as error:
        raise KitError(f"over the limit of {limits.MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Decoders raise nearly every built-in type on damaged input.
        reason = " ".join(str(error).split())[:200]
        raise KitError("truncated" if "truncated" in reason.lower() else f"damaged: {reason}") from error


def _open(data: bytes) -> Image.Image:
    if not data:
        raise KitError("empty file")
    if data[128:132] == b"DICM":
        return _open_dicom(data)
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    _check_pixels(*image.size)
    if image.format in ("JPEG", "MPO"):
        image.decodermaxblock = len(
            data
        )  # In one call, so that threads do not queue for the GIL every 64 kB.
    return image


def _check_pixels(width: int, height: int) -> None:
    if width * height > limits.MAX_PIXELS:
        raise KitError(f"{width} x {height} is over the limit of {limits.MAX_PIXELS:,} pixels")


def _upright(image: Image.Image, original: Image.Image) -> Image.Image:
    """Pillow turns a TIFF itself while loading, and then removes the tag."""
    turn = _TO_UPRIGHT.get(original.getexif().get(_ORIENTATION_TAG, 1))
    return image if turn is None else image.transpose(turn)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255.
        bits = getattr(image, "tag_v2", {}).get(258, (16,))[0]  # A TIFF can hold 12.
        image = _to_8_bits(np.asarray(image), 0, 2**bits - 1)
    elif image.mode in ("I", "F"):
        pixels = np.asarray(image)
        if image.mode == "I" or not 0 <= pixels.min() <= pixels.max() <= 1:
            raise KitError("signed or 32-bit pixels have no known white level: save it with 8 or 16 bits")
        image = _to_8_bits(pixels, 0, 1)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(pixels: np.ndarray, black: float, white: float) -> Image.Image:
    if pixels.dtype == "uint8" and (black, white) == (0, 255):  # Spares a float copy of a 24-megapixel DICOM.
        return Image.fromarray(pixels)
    scaled = (pixels.astype("float32") - black) * (255 / ((white - black) or 1))
    return Image.fromarray(scaled.round().clip(0, 255).astype("uint8"))


def _open_dicom(data: bytes) -> Image.Image:
    pydicom = require("pydicom", "Reading DICOM")
    tools = require("pydicom.pixels", "Reading DICOM")
    dicom = pydicom.dcmread(io.BytesIO(data))
    if "Rows" not in dicom:
        raise KitError("a DICOM file without a picture")
    _check_pixels(dicom.Columns, dicom.Rows)
    if int(dicom.get("NumberOfFrames") or 1) > 1:
        raise KitError(f"a DICOM file of {dicom.NumberOfFrames} frames: save the one you want as an image")
    pixels = dicom.pixel_array  # pydicom has turned YBR into RGB; doing it again spoils the colours.
    if dicom.PhotometricInterpretation == "PALETTE COLOR":
        pixels = tools.apply_color_lut(pixels, dicom)
        return _to_8_bits(pixels, 0, np.iinfo(pixels.dtype).max)
    black, white = 0.0, 2.0**dicom.BitsStored - 1
    if pixels.ndim == 2:
        if "WindowCenter" in dicom and "WindowWidth" in dicom:
            pixels = tools.apply_modality_lut(pixels, dicom)
            centre, width = _first(dicom.WindowCenter), _first(dicom.WindowWidth)
            black, white = centre - width / 2, centre + width / 2 - 1
        elif dicom.PixelRepresentation == 1:
            black, white = float(pixels.min()), float(pixels.max())
        if dicom.PhotometricInterpretation == "MONOCHROME1":
            black, white = white, black
    return _to_8_bits(pixels, black, white)


def _first(value: Any) -> float:
    return float(np.ravel(value)[0])
