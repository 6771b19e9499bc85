"""A DICOM file as a viewer shows it: stored values, modality, VOI, presentation (PS3.3 C.11, PS3.4 N.2)."""

import io
import re
from itertools import chain, product
from typing import Any

import numpy as np
from PIL import Image

from kitlib._errors import KitError, MissingPackage, setting
from kitlib._optional import require
from kitlib.data import limits
from kitlib.data.images.levels import (
    Picture,
    Reading,
    UnknownScale,
    black_and_white,
    check_pixels,
    chosen_bands,
    from_array,
    to_8_bits,
)

# Without its preamble, a file starts with one of the first elements of group 2 or group 8.
_BARE_START = re.compile(rb"DICM|\x02\0[\0-\x02]\0(UL|OB|UI)|\x08\0[\0\x05\x08\x12\x16]\0")
_LUTS = ("ModalityLUTSequence", "VOILUTSequence")
_MACROS = ("PixelValueTransformationSequence", "FrameVOILUTSequence")
_WINDOW = ("WindowCenter", "WindowWidth")
_RESCALE = ("RescaleSlope", "RescaleIntercept")
_AS_RGB = ("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT")  # pydicom converts no others.
_PALETTES = [f"{colour}PaletteColorLookupTableData" for colour in ("Red", "Green", "Blue", "Alpha")]


def is_dicom(data: bytes) -> bool:
    return data[128:132] == b"DICM" or bool(_BARE_START.match(data))


def open_dicom(data: bytes, reading: Reading) -> Picture:
    pydicom = require("pydicom", "Reading DICOM")
    source = data if data[128:132] == b"DICM" else data.removeprefix(b"DICM")
    dicom = pydicom.dcmread(io.BytesIO(source), force=True)
    if "Rows" not in dicom:
        raise KitError("a DICOM file without a picture")
    check_pixels(dicom.Columns, dicom.Rows)
    frames = int(dicom.get("NumberOfFrames") or 1)
    model = dicom.PhotometricInterpretation
    grey = dicom.SamplesPerPixel == 1 and model != "PALETTE COLOR"
    if frames * dicom.Rows * dicom.Columns * dicom.BitsAllocated // 8 > limits.MAX_ARRAY_BYTES:
        raise KitError(f"unpacks to over the limit of {limits.MAX_ARRAY_BYTES:,} bytes")
    if dicom.SamplesPerPixel > 1 and model not in _AS_RGB:
        raise KitError(
            f"a DICOM file in the colour model {model}, which pydicom cannot convert: save it as RGB"
        )
    pixels = _stored_values(dicom, pydicom)
    if frames > 1:
        if not grey and len(reading.bands or ()) == 3:
            raise KitError(
                f"a DICOM file of several frames in colour: choose one, as in {setting('bands', (0,))}"
            )
        numbers = chosen_bands(np.arange(frames).reshape(1, 1, -1), reading.bands, "frames")[0, 0]
        pixels = np.moveaxis(pixels[numbers], 0, 2) if numbers.ndim else pixels[numbers]
    elif reading.bands:
        pixels = chosen_bands(np.atleast_3d(pixels), reading.bands)
    if model == "PALETTE COLOR":
        if not dicom.file_meta.TransferSyntaxUID.is_little_endian and reading.decoder >= 3:
            for name in filter(dicom.get, _PALETTES):  # pydicom reads them in this machine's byte order.
                dicom[name].value = np.frombuffer(dicom[name].value, ">u2").astype("<u2").tobytes()
        pixels = pydicom.pixels.apply_color_lut(pixels, dicom)
        most = np.iinfo(pixels.dtype).max  # Entries of 8 bits may be kept in 16, in either half.
        white = 255 if dicom.RedPaletteColorLookupTableDescriptor[2] == 8 and pixels.max() < 256 else most
        return Picture(to_8_bits(pixels, white), corrected=white != most)
    return _grey(pixels, dicom, pydicom, reading) if grey else from_array(pixels, reading, dicom.BitsStored)


def dicom_packages(data: bytes) -> list[str]:
    """Those that decode this file, beside pydicom and Pillow."""
    pydicom = require("pydicom", "Reading DICOM")
    uid = pydicom.uid
    dicom = pydicom.dcmread(io.BytesIO(data.removeprefix(b"DICM")), force=True, stop_before_pixels=True)
    syntax = dicom.file_meta.get("TransferSyntaxUID")
    if syntax in uid.JPEG2000TransferSyntaxes:
        return ["pylibjpeg", "pylibjpeg-openjpeg"]
    if syntax in (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes) and not _suits_pillow(dicom, uid):
        return ["pylibjpeg", "pylibjpeg-libjpeg"]
    return []


def _suits_pillow(dicom: Any, uid: Any) -> bool:
    syntax = dicom.file_meta.TransferSyntaxUID
    return bool(syntax == uid.JPEGBaseline8Bit or (syntax == uid.JPEGExtended12Bit and dicom.BitsStored == 8))


def _stored_values(dicom: Any, pydicom: Any) -> np.ndarray:
    uid = pydicom.uid
    if not dicom.file_meta.get("TransferSyntaxUID"):
        implied = uid.ImplicitVRLittleEndian if dicom.original_encoding[0] else uid.ExplicitVRLittleEndian
        dicom.file_meta.TransferSyntaxUID = implied
    syntax = dicom.file_meta.TransferSyntaxUID
    # Pillow where it can, since it is quicker, and so that installing a decoder changes no pixel.
    pillow = _suits_pillow(dicom, uid)
    try:
        plugins = pydicom.pixels.get_decoder(syntax).available_plugins
    except NotImplementedError:
        raise KitError(f"a DICOM file in {syntax.name}, which pydicom cannot read") from None
    try:
        return np.asarray(pydicom.pixels.pixel_array(dicom, decoding_plugin="pillow" if pillow else ""))
    except RuntimeError as error:
        jpeg_2000 = syntax in uid.JPEG2000TransferSyntaxes
        if pillow or syntax == uid.RLELossless or not syntax.is_compressed or "pylibjpeg" in plugins:
            raise
        decoder = "pylibjpeg-openjpeg" if jpeg_2000 else "pylibjpeg-libjpeg (which is under the GPL)"
        raise MissingPackage(
            f"this DICOM's compression needs a decoder. Install it with: pip install pylibjpeg {decoder}"
        ) from error


def _grey(pixels: np.ndarray, dicom: Any, pydicom: Any, reading: Reading) -> Picture:
    tools = pydicom.pixels
    moved = _tidy(dicom)
    low, high = pixels.min().item(), pixels.max().item()
    # The chain runs once for each stored value, and not for each of a mammogram's 20 million pixels.
    by_table = pixels.dtype.kind in "iu" and pixels.itemsize <= 2
    levels = np.arange(low, high + 1) if by_table else pixels
    whites = {name: _widen(dicom[name][0]) for name in _LUTS if dicom.get(name)}
    values = tools.apply_modality_lut(levels, dicom)
    own_depth = pixels.dtype.kind == "u" and dicom.BitsStored < 16
    own_scale = own_depth or whites or all(name in dicom for name in _WINDOW)
    deep = pixels.dtype != "uint8" or (reading.overrides and values is not levels)

    if reading.value_range and ((reading.overrides and deep) or not own_scale):
        black, white = reading.value_range
        shown = (values.astype("float64") - black) / (white - black)
        corrected = True
    elif reading.strict and not own_scale:
        values = tools.apply_modality_lut(pixels, dicom)
        raise UnknownScale(values, whole=by_table and np.array_equal(values, pixels))
    elif all(name in dicom for name in _WINDOW):
        bare = pydicom.Dataset()  # pydicom's output has the range of the stored values: here 0 to 255.
        bare.update({name: dicom.get(name) for name in (*_WINDOW, "PhotometricInterpretation")})
        bare.update({"BitsStored": 8, "PixelRepresentation": 0})
        bare.VOILUTFunction = dicom.get("VOILUTFunction", "LINEAR")
        if bare.VOILUTFunction == "LINEAR" and np.ravel(bare.WindowWidth)[0] < 1:
            bare.VOILUTFunction = "LINEAR_EXACT"  # The only linear one that may be so narrow.
        with np.errstate(over="ignore"):
            shown = tools.apply_windowing(values, bare) / 255
        corrected = bare.VOILUTFunction != "LINEAR"
    elif "VOILUTSequence" in whites:
        first = dicom.VOILUTSequence[0].LUTDescriptor[1]
        inputs = np.rint(values).astype("int64").clip(first, first + 2**16 - 1)
        shown = tools.apply_voi(inputs, dicom) / whites["VOILUTSequence"]
        corrected = True
    elif "ModalityLUTSequence" in whites:
        shown = values / whites["ModalityLUTSequence"]
        corrected = True
    else:
        if pixels.dtype.kind == "u" or (reading.bits and reading.decoder >= 3):
            black, white = black_and_white(pixels, reading._replace(overrides=False), dicom.BitsStored)
        else:  # A signed type's whole range would show a scan as one flat grey.
            black, white = low, high
        shown = (levels.astype("float64") - black) / ((white - black) or 1)
        falls = dicom.get("RescaleSlope", 1) < 0
        dark = pixels.dtype.kind == "u" and dicom.BitsStored == 16 and high > 0 and white < 2**16 - 1
        shown = 1 - shown if falls else shown
        corrected = falls or dark

    inverse = dicom.PhotometricInterpretation == "MONOCHROME1"
    if dicom.get("PresentationLUTSequence"):
        entries, _, depth = dicom.PresentationLUTSequence[0].LUTDescriptor
        # On a ramp, since pydicom would stretch the picture to the table's ends.
        curve = tools.apply_presentation_lut(np.arange(entries or 2**16), dicom) / (2**depth - 1)
        shown = curve[np.rint(shown.clip(0, 1) * (len(curve) - 1)).astype("int64")]
        corrected = True
    elif inverse or dicom.get("PresentationLUTShape") == "INVERSE":  # Both together name one inversion.
        shown = 1 - shown
        corrected = corrected or not inverse
    grey = np.rint(255 * shown.clip(0, 1)).astype("uint8")
    if by_table:
        grey = grey[np.subtract(pixels, low, dtype="int32")]
    return Picture(Image.fromarray(grey), bool(corrected or moved), deep=deep)


def _tidy(dicom: Any) -> bool:
    """Put the chain's elements where pydicom looks, without empty ones. True if some lay elsewhere."""
    names = (*_WINDOW, *_RESCALE, "VOILUTFunction")
    for name in names:
        if name in dicom and dicom[name].is_empty:
            del dicom[name]
    before = len(dicom)
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        for group, macro in product((dicom.get(groups) or [])[:1], _MACROS):
            for element in chain(*(group.get(macro) or [])[:1]):
                if element.tag not in dicom and not element.is_empty:
                    dicom.add(element)
    moved = len(dicom) > before
    if "WindowWidth" in dicom and np.ravel(dicom.WindowWidth)[0] <= 0:  # How some scanners say "none".
        del dicom.WindowWidth
        moved = True
    if any(name in dicom for name in _RESCALE):
        moved |= "WindowWidth" in dicom and not all(name in dicom for name in _RESCALE)
        dicom.RescaleSlope = dicom.get("RescaleSlope", 1)
        dicom.RescaleIntercept = dicom.get("RescaleIntercept", 0)
    return moved


def _widen(lut: Any) -> int:
    """Restate a table with 16-bit entries, the one kind that pydicom indexes rightly. Gives its white."""
    entries, first, depth = lut.LUTDescriptor
    if isinstance(lut.LUTData, bytes) and len(lut.LUTData) < 2 * (entries or 2**16):
        lut.add_new("LUTData", "US", list(lut.LUTData))
    lut.add_new("LUTDescriptor", "SS" if first < 0 else "US", [entries, first, 16])
    return int(2**depth - 1)
