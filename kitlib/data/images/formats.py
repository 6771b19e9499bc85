"""From the bytes of a file to a picture, whatever its format: DICOM, .npy, or any that Pillow reads."""

import io
import re
import sys
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from kitlib._errors import KitError
from kitlib.data.images.dicom import is_dicom, open_dicom
from kitlib.data.images.levels import Picture, check_pixels, from_array

_TAGS = ExifTags.Base
_DEEP_COLOUR = re.compile(r"(RGB[AX]?|[RGBA]);16([BLN])")


def open_picture(data: bytes, bits: int | None) -> Picture:
    """The format is told by the content. A JPEG is not yet loaded, so that it can be decoded smaller."""
    if not data:
        raise KitError("empty file")
    if is_dicom(data):
        return open_dicom(data, bits)
    if data.startswith(b"\x93NUMPY"):
        return from_array(_read_npy(data), bits)._replace(corrected=False)
    # Left to `open`, one thread could call a sound file unknown while another loads the rarer formats.
    Image.preinit()
    Image.init()
    image = Image.open(io.BytesIO(data))
    check_pixels(*image.size)
    if image.format == "EPS":
        raise KitError("PostScript, which only another program can draw: save it as PNG")
    if image.format in ("JPEG", "MPO"):
        image.decodermaxblock = len(
            data
        )  # In one call, so that threads do not queue for the GIL every 64 kB.
        picture = Picture(image)
    else:
        picture = _tiff(image, data, bits) if image.format == "TIFF" else _loaded(image, data, bits)
    # Pillow turns a TIFF itself while loading, and then removes the tag.
    return picture._replace(orientation=image.getexif().get(_TAGS.Orientation, 1))


def to_rgb(image: Image.Image) -> Image.Image:
    if _is_deep(image):
        image = from_array(np.asarray(image), None).image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _is_deep(image: Image.Image) -> bool:
    """Pillow's own conversion of these clips at 255."""
    return image.mode.startswith(("I", "F"))


def _loaded(image: Any, data: bytes, bits: int | None, stated: int | None = None) -> Picture:
    deep_colour = any(_DEEP_COLOUR.fullmatch(_raw_mode(tile)) for tile in image.tile)
    tiles = list(image.tile)
    image.load()
    if _is_deep(image):
        pixels = np.asarray(image)
        if image.format == "PPM" and image.mode == "I":  # Pillow has stretched it to 16 bits.
            pixels = pixels.astype("uint16")
        return from_array(pixels, bits, stated)
    if deep_colour and (bits or np.asarray(image)[..., :3].max() < 64):
        # Pillow keeps each sample's high byte. Told the other byte order, it gives the low one.
        low: Any = Image.open(io.BytesIO(data))
        low.tile = [_with_raw_mode(tile, _swapped(_raw_mode(tile))) for tile in tiles]
        pixels = np.asarray(image).astype("uint16") << 8 | np.asarray(low)
        picture = from_array(pixels[..., :3], bits)
        if image.mode == "RGBA":
            picture.image.putalpha(image.getchannel("A"))
        return picture
    return Picture(image)


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _with_raw_mode(tile: Any, mode: str) -> Any:
    return tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)


def _swapped(mode: str) -> str:
    big = mode.endswith("B") or (mode.endswith("N") and sys.byteorder == "big")
    return mode[:-1] + ("L" if big else "B")


def _tiff(image: Any, data: bytes, bits: int | None) -> Picture:
    tags = dict(image.tag_v2)
    depth = tags.get(_TAGS.BitsPerSample, (1,))[0]
    if depth == 8 and tags.get(_TAGS.SampleFormat, (1,))[0] == 2:
        raise KitError("signed 8-bit pixels have no known white level: save it unsigned")
    if (channels := _channels(image, str(tags.get(_TAGS.ImageDescription)))) is not None:
        return from_array(channels, bits, depth)._replace(corrected=True)
    # Pillow would take uncompressed planes of 16 bits for planes of 8.
    planes = depth == 16 and all(_raw_mode(tile) in tuple("RGBA") for tile in image.tile)
    if planes:
        order = "B" if data.startswith(b"MM") else "L"
        image.tile = [_wide_plane(tile, order) for tile in image.tile]
    picture = _loaded(image, data, bits, depth)
    if _is_deep(image) and tags.get(_TAGS.PhotometricInterpretation) == 0:  # Zero is white.
        return picture._replace(image=picture.image.point(lambda value: 255 - value), corrected=True)
    return picture._replace(corrected=picture.corrected or planes)


def _wide_plane(tile: Any, order: str) -> Any:
    return _with_raw_mode(tile, f"{_raw_mode(tile)};16{order}")


def _channels(image: Any, description: str) -> np.ndarray | None:
    """The pages as colours, where ImageJ or OME says that they are. Smaller pages are only previews."""
    if not image.is_animated:
        return None
    size, count = image.size, image.n_frames
    image.seek(1)
    stack = image.size == size
    image.seek(0)
    if not stack:
        return None
    if (
        count > 3
        or len(image.getbands()) > 1
        or not re.search(rf'channels={count}\b|SizeC="{count}"', description)
    ):
        raise KitError(f"a TIFF of {count} pages: save the one you want as an image")
    pages = []
    for number in range(count):
        image.seek(number)
        check_pixels(*image.size)
        pages.append(np.asarray(image))
    return np.dstack([*pages, np.zeros_like(pages[0])][:3])


def _read_npy(data: bytes) -> np.ndarray:
    file, npy = io.BytesIO(data), np.lib.format
    header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = header(file)
    channels_first = len(shape) == 3 and shape[2] not in (1, 3, 4) and shape[0] in (1, 3, 4)
    plain = len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4))
    if dtype.kind not in "buif" or 0 in shape or not (plain or channels_first):
        raise KitError(f"an array of {dtype} and shape {shape}, not a picture with 1, 3 or 4 channels")
    check_pixels(*(shape[:0:-1] if channels_first else shape[1::-1]))
    if len(data) - file.tell() < (count := int(np.prod(shape))) * dtype.itemsize:
        raise KitError("truncated")
    pixels = np.frombuffer(data, dtype, count, file.tell()).reshape(shape, order="F" if fortran else "C")
    pixels = np.moveaxis(pixels, 0, 2) if channels_first else pixels
    return pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
