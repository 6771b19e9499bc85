"""From the bytes of a file to a picture, whatever its format: DICOM, .npy, or any that Pillow reads."""

import io
import math
import re
import sys
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from kitlib._errors import KitError
from kitlib._optional import require
from kitlib.data import limits
from kitlib.data.images.dicom import dicom_packages, is_dicom, open_dicom
from kitlib.data.images.levels import (
    Picture,
    Reading,
    check_pixels,
    choose_bands,
    chosen_bands,
    from_array,
    to_8_bits,
)

_TAGS = ExifTags.Base
_DEEP_COLOUR = re.compile(r"(RGB[AX]?|[RGBA]);16([BLN])")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_NOTES = (b"iCCP", b"zTXt", b"iTXt", b"tEXt", b"eXIf")
_ALPHA = ((1,), (2,))  # What a TIFF's ExtraSamples holds where its last band is transparency.
_IN_PLANES = 2  # A TIFF's PlanarConfiguration.
_UNCOMPRESSED = 1  # A TIFF's Compression.
_WITHOUT_CODECS = (_UNCOMPRESSED, 8, 32946, 32773, 34925)  # Also Deflate, PackBits and LZMA.
_GROUNDS = (0, 255, 128)
_LIKE_THE_GROUND = 48  # Levels of grey.
_MOST_HIDDEN = 0.2  # Of what is drawn.


def open_picture(data: bytes, reading: Reading) -> Picture:
    """The format is told by the content. A JPEG is not yet loaded, so that it can be decoded smaller."""
    if not data:
        raise KitError("empty file")
    if is_dicom(data):
        picture = open_dicom(data, reading)
    elif data.startswith(b"\x93NUMPY"):
        picture = _npy(data, reading)
    else:
        try:
            picture = _by_pillow(data, reading)
        except (UnidentifiedImageError, ValueError):
            if data.startswith(_TIFF_STARTS):
                picture = _by_tifffile(data, reading)
            elif data.startswith(b"\x89PNG"):
                picture = _by_pillow(_without_notes(data), reading)
            else:
                raise
    if reading.overrides and not picture.deep and fits_8_bits(reading.value_range):
        black, white = reading.value_range or (0, 255)
        return picture._replace(image=to_8_bits(np.asarray(to_rgb(picture.image)), white, black))
    return picture


def packages_for(data: bytes) -> list[str]:
    """The decoders that this file needs, beside Pillow, pydicom and tifffile."""
    if is_dicom(data):
        return dicom_packages(data)
    if not data.startswith(_TIFF_STARTS):
        return []
    with suppress(UnidentifiedImageError, ValueError):
        image = Image.open(io.BytesIO(data))
        if not (_beyond_pillow(image) or _planes_beyond_pillow(image)):
            return []
    with require("tifffile", "Reading this TIFF").TiffFile(io.BytesIO(data)) as file:
        page = file.pages.first
        return [] if page.compression in _WITHOUT_CODECS and page.predictor in (1, 2) else ["imagecodecs"]


def fits_8_bits(value_range: tuple[float, float] | None) -> bool:
    """Any other range is meant for the deeper files of a set."""
    return value_range is not None and value_range[0] >= 0 and 1 < value_range[1] <= 255


def _by_pillow(data: bytes, reading: Reading) -> Picture:
    # Left to `open`, one thread could call a sound file unknown while another loads the rarer formats.
    Image.preinit()
    Image.init()
    image = Image.open(io.BytesIO(data))
    check_pixels(*image.size)
    if image.format == "EPS":
        raise KitError("PostScript, which only another program can draw: save it as PNG")
    if image.format == "TIFF" and reading.decoder >= 3 and (reading.bands or _beyond_pillow(image)):
        return _by_tifffile(data, reading)
    if image.format == "TIFF" and reading.decoder >= 4 and _planes_beyond_pillow(image):
        return _by_tifffile(data, reading)
    if image.format in ("JPEG", "MPO") and not reading.bands:
        image.decodermaxblock = len(data)  # In one call, or threads queue for the GIL every 64 kB.
        picture = Picture(image)
    else:
        picture = _tiff(image, data, reading) if image.format == "TIFF" else _loaded(image, data, reading)
    with suppress(Exception):  # A malformed tag raises any of many types, and the pixels are sound.
        # Pillow turns a TIFF itself while loading, and then removes the tag.
        picture = picture._replace(orientation=int(image.getexif().get(_TAGS.Orientation, 1)))
    return picture


def _without_notes(png: bytes) -> bytes:
    """Pillow refuses a whole PNG for a profile or a text that is large or damaged."""
    chunks = [png[:8]]
    start = 8
    while start < len(png):
        end = start + 12 + int.from_bytes(png[start : start + 4])
        if png[start + 4 : start + 8] not in _PNG_NOTES:
            chunks.append(png[start:end])
        start = end
    return b"".join(chunks)


def to_rgb(image: Image.Image, decoder: int = 3) -> Image.Image:
    if _is_deep(image):
        image = from_array(np.asarray(image), Reading()).image
    if image.has_transparency_data:
        image = image.convert("RGBA")
        ground = _ground(image) if decoder >= 3 else 0
        image = Image.alpha_composite(Image.new("RGBA", image.size, (ground, ground, ground)), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _ground(image: Image.Image) -> int:
    """Black, unless that would hide much of what is drawn. Then white, or else grey."""
    drawn = np.array(image.convert("L").histogram(image.getchannel("A")))
    hidden = [drawn[abs(np.arange(256) - ground) < _LIKE_THE_GROUND].sum() for ground in _GROUNDS]
    return _GROUNDS[np.maximum(hidden, _MOST_HIDDEN * drawn.sum()).argmin()]


def _is_deep(image: Image.Image) -> bool:
    """Pillow's own conversion of these clips at 255."""
    return image.mode.startswith(("I", "F"))


def _loaded(image: Any, data: bytes, reading: Reading, stated: int | None = None) -> Picture:
    deep_colour = any(_DEEP_COLOUR.fullmatch(_raw_mode(tile)) for tile in image.tile)
    tiles = list(image.tile)
    image.load()
    scaled = reading.bits or reading.value_range or reading.strict or reading.bands
    if deep_colour and (scaled or np.asarray(image)[..., :3].max() < 64):
        # Pillow keeps each sample's high byte. Told the other byte order, it gives the low one.
        low: Any = Image.open(io.BytesIO(data))
        low.tile = [_with_raw_mode(tile, _swapped(_raw_mode(tile))) for tile in tiles]
        pixels = np.asarray(image).astype("uint16") << 8 | np.asarray(low)
        picture = from_array(chosen_bands(pixels, reading.bands or (0, 1, 2)), reading)
        if image.mode == "RGBA" and not reading.bands:
            picture.image.putalpha(image.getchannel("A"))
        return picture
    if not (_is_deep(image) or reading.bands):
        return Picture(image)
    pixels = np.atleast_3d(image.convert("RGBA") if image.mode == "P" else image)
    if image.format == "PPM" and image.mode == "I":  # Pillow has stretched it to 16 bits.
        pixels = pixels.astype("uint16")
    return from_array(chosen_bands(pixels, reading.bands), reading, stated)


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _with_raw_mode(tile: Any, mode: str) -> Any:
    return tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)


def _swapped(mode: str) -> str:
    big = mode.endswith("B") or (mode.endswith("N") and sys.byteorder == "big")
    return mode[:-1] + ("L" if big else "B")


def _beyond_pillow(tiff: Any) -> bool:
    """Whether Pillow would drop bands or pages, take a band for transparency, or misread the numbers."""
    tags = tiff.tag_v2
    bands = tiff.getbands()
    depth = tags.get(_TAGS.BitsPerSample, (1,))[0]
    signed = tags.get(_TAGS.SampleFormat, (1,))[0] > 1
    in_one_page = re.search(r"images=([2-9]|\d\d)", str(tags.get(_TAGS.ImageDescription)))
    return bool(
        tags.get(_TAGS.SamplesPerPixel, 1) != len(bands)
        or (bands[-1] in "AX" and tags.get(_TAGS.ExtraSamples) not in _ALPHA)
        or (in_one_page and not tiff.is_animated)
        or (depth, signed) in ((8, True), (32, False))
        or (signed and tags.prefix == b"MM")
    )


def _planes_beyond_pillow(tiff: Any) -> bool:
    """Of a plane for each band. Pillow's decompressor keeps only the high byte, and mislays grey's alpha."""
    tags = tiff.tag_v2
    if tags.get(_TAGS.PlanarConfiguration) != _IN_PLANES:
        return False
    deep = tags.get(_TAGS.BitsPerSample, (1,))[0] > 8
    compressed = tags.get(_TAGS.Compression, _UNCOMPRESSED) != _UNCOMPRESSED
    samples = tags.get(_TAGS.SamplesPerPixel, 1)
    return samples == 2 or (samples > 2 and deep and compressed)


def _by_tifffile(data: bytes, reading: Reading) -> Picture:
    tifffile = require("tifffile", "Reading this TIFF")
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page = file.pages.first
        alike = [part for part in file.series if part.keyframe.shape == page.shape]  # Others are previews.
        check_pixels(page.imagewidth, page.imagelength)
        if sum(part.nbytes for part in alike) > limits.MAX_ARRAY_BYTES:
            raise KitError(f"unpacks to over the limit of {limits.MAX_ARRAY_BYTES:,} bytes")
        if page.compression not in tifffile.TIFF.DECOMPRESSORS or page.predictor not in (1, 2):
            require("imagecodecs", "This TIFF's compression")
        planes = [
            np.moveaxis(part.asarray(), [part.axes.index(axis) for axis in "YX"], (0, 1)) for part in alike
        ]
        pixels = np.dstack([plane.reshape(*plane.shape[:2], -1) for plane in planes])
        pages = pixels.shape[2] // page.samplesperpixel
        bands = reading.bands
        alpha = None
        if pages > 1 and page.samplesperpixel == 3 and bands and len(bands) == 1:  # One page, in colour.
            chosen_bands(pixels[..., :pages], bands, "pages")
            bands = tuple(range(3 * bands[0], 3 * bands[0] + 3))
        elif pages > 1 and "C" not in alike[0].axes and not bands:
            chosen_bands(pixels[..., :pages], None, "pages")
        elif page.extrasamples in _ALPHA and pages == 1 and not bands:
            pixels, alpha = pixels[..., :-1], pixels[..., -1]
        picture = from_array(chosen_bands(pixels, bands), reading, page.bitspersample)
        image = picture.image.point(lambda value: 255 - value) if page.photometric == 0 else picture.image
        if alpha is not None:
            image.putalpha(to_8_bits(alpha, alpha.max().item() or 1))
        return picture._replace(image=image, orientation=int(page.tags.valueof(_TAGS.Orientation, 1)))


def _tiff(image: Any, data: bytes, reading: Reading) -> Picture:
    tags = dict(image.tag_v2)
    depth = tags.get(_TAGS.BitsPerSample, (1,))[0]
    if (channels := _channels(image, str(tags.get(_TAGS.ImageDescription)))) is not None:
        return from_array(channels, reading, depth)._replace(corrected=True)
    # Pillow would take uncompressed planes of 16 bits for planes of 8.
    planes = depth == 16 and all(_raw_mode(tile) in tuple("RGBA") for tile in image.tile)
    if planes:
        order = "B" if data.startswith(b"MM") else "L"
        image.tile = [_with_raw_mode(tile, f"{_raw_mode(tile)};16{order}") for tile in image.tile]
    picture = _loaded(image, data, reading, depth)
    if _is_deep(image) and tags.get(_TAGS.PhotometricInterpretation) == 0:  # Zero is white.
        return picture._replace(image=picture.image.point(lambda value: 255 - value), corrected=True)
    return picture._replace(corrected=picture.corrected or planes)


def _channels(image: Any, description: str) -> np.ndarray | None:
    """The pages as colours, where ImageJ or OME says that they are. Smaller pages are only previews."""
    if not image.is_animated:
        return None
    size = image.size
    count = image.n_frames
    image.seek(1)
    stack = image.size == size
    image.seek(0)
    if not stack:
        return None
    are_channels = re.search(rf'channels={count}\b|SizeC="{count}"', description)
    if count > 3 or len(image.getbands()) > 1 or not are_channels:
        raise KitError(f"has {count} pages: {choose_bands()}")
    pages = []
    for number in range(count):
        image.seek(number)
        check_pixels(*image.size)
        pages.append(np.asarray(image))
    return np.dstack([*pages, np.zeros_like(pages[0])][:3])


def _npy(data: bytes, reading: Reading) -> Picture:
    pixels = _read_npy(data)
    if pixels.shape[2] == 4 and not reading.bands:
        if reading.decoder < 3:
            return from_array(pixels, reading)._replace(corrected=False)
        if (pixels[..., 3] == pixels[0, 0, 3]).all():  # It holds nothing, whatever it is.
            pixels = pixels[..., :3]
    return from_array(chosen_bands(pixels, reading.bands), reading)._replace(corrected=False)


def _read_npy(data: bytes) -> np.ndarray:
    """As [height, width, band]."""
    file = io.BytesIO(data)
    npy = np.lib.format
    header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = header(file)
    if dtype.kind not in "buif" or 0 in shape or len(shape) not in (2, 3):
        raise KitError(f"an array of {dtype} and shape {shape}, not a picture")
    bands_first = len(shape) == 3 and _bands_come_first(*shape)
    check_pixels(*(shape[:0:-1] if bands_first else shape[1::-1]))
    if len(data) - file.tell() < (count := math.prod(shape)) * dtype.itemsize:
        raise KitError("truncated")
    pixels = np.frombuffer(data, dtype, count, file.tell()).reshape(shape, order="F" if fortran else "C")
    return np.moveaxis(pixels, 0, 2) if bands_first else np.atleast_3d(pixels)


def _bands_come_first(first: int, middle: int, last: int) -> bool:
    if last in (1, 3, 4) or first in (1, 3, 4):
        return last not in (1, 3, 4)
    if first == last:
        raise KitError(f"an array of shape {(first, middle, last)}, whose bands may be first or last")
    return middle == last or (first < last and first != middle)
