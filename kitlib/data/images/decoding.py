"""From the bytes of an image file to upright RGB, and on to the JPEG or PNG that a record holds."""

import io
import math
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields

import numpy as np
from PIL import Image, JpegImagePlugin, UnidentifiedImageError

from kitlib._arguments import check_choice, real_number, whole_number
from kitlib._errors import KitError
from kitlib._functions import function_name
from kitlib.data import limits
from kitlib.data.images.formats import open_picture, to_rgb
from kitlib.data.images.levels import DECODER, Picture, Range, Reading, Span, UnknownScale, plain_range
from kitlib.identity.digests import doubt_about, function_digest, same_function

FITS = ("crop", "squash", "pad")
Preprocess = Callable[..., Image.Image]  # Of the image, or of the image and its row.
_FORM = (
    "It must take a Pillow image and return one, as lambda image: image.crop((0, 0, 800, 600)) does. "
    "It may take (image, row)."
)
# A reduced decode may fall this far short of the size wanted: 4000 px at 1/8 scale are 500, which do for 512.
_ENOUGH = 0.97
_ON_ITS_SIDE = (5, 6, 7, 8)
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class PreprocessError(KitError):
    """A mistake in the user's function. The image is sound, so it is neither skipped nor filled in."""


def image_size(name: str, value: object) -> int | tuple[int, int]:
    """A side where it is square, and otherwise (height, width).

    >>> image_size("size", [64, 32]), image_size("size", (32, 32))
    ((64, 32), 32)
    """
    sides = value if isinstance(value, list | tuple) else (value, value)
    try:
        height, width = (whole_number(name, side, 1, limits.MAX_SIZE) for side in sides)
    except (KitError, ValueError):
        raise KitError(
            f"{name}={value!r} is not valid. Give a whole number from 1 to {limits.MAX_SIZE}, or two as "
            "(height, width)."
        ) from None
    return height if height == width else (height, width)


def preprocess_id(preprocess: Preprocess | None) -> str | None:
    """What is stored in place of the function, to know it again."""
    if preprocess is None:
        return None
    if not callable(preprocess):
        raise PreprocessError(f"preprocess={preprocess!r} is not a function. {_FORM}")
    return f"{function_name(preprocess)}:{function_digest(preprocess)}"


def preprocess_difference(trained_on: str | None, given: str | None) -> str:
    """Of two `preprocess_id`s, the end of a sentence. Empty if they are of the same function."""
    name, _, digest = str(trained_on).partition(":")
    own_name, _, own_digest = str(given).partition(":")
    if name == own_name and (same_function(digest, own_digest) or same_function(own_digest, digest)):
        return ""
    before = "another version of it" if name == own_name else f"preprocess={name}"
    doubt = doubt_about(own_name, own_digest) or doubt_about(name, digest)
    return f"preprocess={own_name}, and the training records were written with {before}. {doubt}".strip()


@dataclass(frozen=True)
class Preprocessing:
    """How a picture became a record. The defaults are what files from before a field existed mean."""

    size: int | tuple[int, int]
    fit: str = "crop"
    quality: int | str = 94
    preprocess: str | None = None
    decoder: int = 1
    bits: int | None = None
    guessed: bool = False  # For other people's records, which do not say.
    value_range: Range | None = None
    # "given" by the user; "found" in the images; or "partly": found, beside files that keep their own scale.
    ranged: str = "given"
    bands: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", image_size("size", self.size))
        if isinstance(self.quality, str):
            check_choice("quality", self.quality, ["lossless"])
        else:
            object.__setattr__(self, "quality", whole_number("quality", self.quality, 1, 100))
        check_choice("fit", self.fit, FITS)
        if self.bits is not None:
            object.__setattr__(self, "bits", whole_number("bits", self.bits, 1, 32))
        if self.value_range is not None:
            object.__setattr__(self, "value_range", _checked_range(self.value_range))
            if self.bits:
                raise KitError("`bits` and `value_range` both say which value is white. Pass only one.")
        if self.bands is not None:
            bands = tuple(whole_number("bands", band, 0) for band in np.ravel(self.bands).tolist())
            if len(bands) not in (1, 3):
                raise KitError(f"bands={self.bands!r} is not valid. Give one or three, as in (3, 0, 1).")
            object.__setattr__(self, "bands", bands)

    def reading(self, strict: bool = False) -> Reading:
        overrides = self.value_range is not None and self.ranged == "given"
        return Reading(self.bits, self.value_range, self.bands, self.decoder, overrides, strict)

    def signature(self) -> dict[str, object]:
        """Equal only where stored records can be kept. Fields that formats 1 and 2 lack count once set."""
        later = {field.name for field in fields(self)[6:] if getattr(self, field.name) == field.default}
        known = {name: value for name, value in asdict(self).items() if name not in later}
        if self.preprocess:
            unseen = "/?" in self.preprocess
            known["preprocess"] = uuid.uuid4().hex if unseen else self.preprocess.split("/", 1)[1]
        return known

    @property
    def shape(self) -> tuple[int, int]:
        """(height, width)"""
        return self.size if isinstance(self.size, tuple) else (self.size, self.size)


def _checked_range(ends: object) -> Range:
    numbers = [real_number("value_range", end, "(-inf, inf)") for end in np.asarray(ends, object).flat]
    if len(numbers) != 2 or numbers[0] >= numbers[1]:
        raise KitError(f"value_range={ends!r} is not valid. Give a low and a higher value, as in (-80, 0).")
    return plain_range(*numbers)


class ImageFile:
    """A file's bytes, which are decoded once however many preparations are made of them.

    A JPEG is decoded at the reduced scale that a preparation asks for, and so once for each such scale.
    """

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._pictures: dict[Reading, Picture] = {}
        self._jpegs: dict[tuple[int, int], Image.Image] = {}  # By their decoded size.

    def open(self, reading: Reading) -> Picture:
        """A JPEG comes unloaded, so that its scale can still be chosen."""
        picture = self._pictures.get(reading) or open_picture(self.data, reading)
        if not isinstance(picture.image, JpegImagePlugin.JpegImageFile):
            self._pictures[reading] = picture
        return picture

    def loaded(self, image: Image.Image) -> Image.Image:
        if isinstance(image, JpegImagePlugin.JpegImageFile):
            image = self._jpegs.setdefault(image.size, image)
        image.load()
        return image


def decode_image(data: bytes) -> Image.Image:
    """The picture as upright 8-bit RGB, to look at by itself. The format is told by the content."""
    with _explaining_decode_errors():
        try:
            return _whole(open_picture(data, Reading()))
        except UnknownScale as error:
            low, high = error.span[:2]
            return _whole(open_picture(data, Reading(value_range=(low, high if high > low else low + 1))))


def upright_size(data: bytes) -> tuple[int, int]:
    """The picture's (width, height). A JPEG is not decoded for it."""
    with _explaining_decode_errors():
        try:
            picture = open_picture(data, Reading())
        except UnknownScale:
            return decode_image(data).size
    width, height = picture.image.size
    return (height, width) if picture.orientation in _ON_ITS_SIDE else (width, height)


def scale_of(data: bytes, stored: Preprocessing) -> Span | bool:
    """The values of a file that has no scale of its own. Of any other, whether it has more than 8 bits."""
    with _explaining_decode_errors():
        try:
            return open_picture(data, stored.reading(strict=True)).deep
        except UnknownScale as error:
            return error.span


def decodes_differently(data: bytes) -> bool:
    """Whether decoder 1 gave this file other pixels. False for a file that either cannot read."""
    if data.startswith(b"\x89PNG") and data[24:25] != b"\x10":  # Only 16 bits need a look at the pixels.
        return False
    try:
        with _explaining_decode_errors():
            return open_picture(data, Reading(decoder=2)).corrected
    except KitError:
        return False


def resize_image(
    data: bytes | ImageFile, stored: Preprocessing, preprocess: Preprocess | None = None, strict: bool = False
) -> Image.Image:
    """The upright picture in its stored shape. If `strict`, it is never scaled from its own values."""
    file = data if isinstance(data, ImageFile) else ImageFile(data)
    with _explaining_decode_errors():
        picture = file.open(stored.reading(strict))
        if preprocess is not None:
            whole = _whole(picture._replace(image=file.loaded(picture.image)), stored.decoder)
            # The user's function may change the image in place, and other preparations share it.
            picture = Picture(_preprocessed(whole.copy(), preprocess))
        height, width = stored.shape
        on_its_side = picture.orientation in _ON_ITS_SIDE
        small = _fitted(file, picture.image, (height, width) if on_its_side else (width, height), stored)
        small = _upright(small, picture.orientation)
    if small.size == (width, height):
        return small
    padded = Image.new("RGB", (width, height))
    padded.paste(small, ((width - small.width) // 2, (height - small.height) // 2))
    return padded


def encode_image(
    data: bytes | ImageFile, stored: Preprocessing, preprocess: Preprocess | None = None, strict: bool = False
) -> bytes:
    """Exactly the JPEG or PNG that `write_records` stores for this image file."""
    image = resize_image(data, stored, preprocess, strict)
    image.info = {}  # Pillow would copy the original's comment into every record.
    encoded = io.BytesIO()
    if stored.quality == "lossless":
        image.save(encoded, "PNG", compress_level=3)
    else:
        image.save(encoded, "JPEG", quality=stored.quality)
    return encoded.getvalue()


def _fitted(file: ImageFile, image: Image.Image, new: tuple[int, int], stored: Preprocessing) -> Image.Image:
    fit = stored.fit
    width, height = image.size
    kept = image.size
    wider = width * new[1] >= height * new[0]
    if fit == "crop" and wider:
        kept = (max(1, round(height * new[0] / new[1])), height)
    elif fit == "crop":
        kept = (width, max(1, round(width * new[1] / new[0])))
    elif fit == "pad":
        wanted, found = (new[0], width) if wider else (new[1], height)
        new = (max(1, round(width * wanted / found)), max(1, round(height * wanted / found)))

    # A JPEG decodes several times faster at 1/2, 1/4 or 1/8 scale. Other formats ignore this.
    least = (math.ceil(_ENOUGH * width * new[0] / kept[0]), math.ceil(_ENOUGH * height * new[1] / kept[1]))
    draft = image.draft(None, least)
    image = file.loaded(image)
    scale = draft[1][2] / width if draft else 1
    left = (width - kept[0]) // 2
    top = (height - kept[1]) // 2
    box = (left * scale, top * scale, (left + kept[0]) * scale, (top + kept[1]) * scale)
    return to_rgb(image, stored.decoder).resize(new, Image.Resampling.BICUBIC, box)


def _whole(picture: Picture, decoder: int = DECODER) -> Image.Image:
    picture.image.load()
    image = _upright(to_rgb(picture.image, decoder), picture.orientation)
    for name in ("exif", "xmp"):  # Or a user's `exif_transpose` would turn it a second time.
        image.info.pop(name, None)
    return image


def _upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_TO_UPRIGHT[orientation]) if orientation in _TO_UPRIGHT else image


def _preprocessed(image: Image.Image, preprocess: Preprocess) -> Image.Image:
    name = f"preprocess={function_name(preprocess)}"
    try:
        result = preprocess(image)
    except PreprocessError:
        raise
    except Exception as error:
        raise PreprocessError(f"{name} raised {error!r}. {_FORM}") from error
    if not isinstance(result, Image.Image):
        raise PreprocessError(f"{name} returned a {type(result).__name__}. {_FORM}")
    if 0 in result.size:
        raise PreprocessError(f"{name} returned an empty image, {result.width} x {result.height}. {_FORM}")
    if result.mode in ("I", "F"):
        try:
            return to_rgb(result)
        except UnknownScale:
            raise PreprocessError(f"{name} returned an image of mode {result.mode}. Return 8 bits.") from None
    return result


@contextmanager
def _explaining_decode_errors() -> Iterator[None]:
    try:
        yield
    except (KitError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        raise KitError("not a JPEG, PNG, DICOM, .npy or other image that Pillow reads") from error
    except Image.DecompressionBombError as error:
        raise KitError(f"over the limit of {limits.MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Decoders raise nearly every built-in type on damaged input.
        reason = " ".join(str(error).split())[:200]
        raise KitError("truncated" if "truncated" in reason.lower() else f"damaged: {reason}") from error
