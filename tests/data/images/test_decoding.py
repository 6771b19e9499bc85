import io
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from kitlib import KitError, open_records
from kitlib.data import limits
from kitlib.data.images.decoding import (
    Preprocessing,
    decode_image,
    decodes_differently,
    encode_image,
    resize_image,
)
from kitlib.data.records.records import stored_images
from tests.data.pictures import dicom_file, encoded

COLOURS = np.array([[(200, 40, 40), (40, 200, 40)], [(40, 40, 200), (220, 180, 150)]], "uint8")
SCENE = COLOURS.repeat(32, axis=0).repeat(48, axis=1)
# What a camera stores for an upright scene, by the EXIF standard's table of where row 0 and column 0 lie.
STORED = {
    0: SCENE,
    1: SCENE,
    2: SCENE[:, ::-1],
    3: SCENE[::-1, ::-1],
    4: SCENE[::-1],
    5: SCENE.swapaxes(0, 1),
    6: SCENE[:, ::-1].swapaxes(0, 1),
    7: SCENE[::-1, ::-1].swapaxes(0, 1),
    8: SCENE[::-1].swapaxes(0, 1),
}


def assert_shows(data, colours, tolerance=4):
    """The middle of each quarter has its colour, in the full picture and in a record."""
    for image in (decode_image(data), Image.open(io.BytesIO(encode_image(data, Preprocessing(64))))):
        assert image.mode == "RGB"
        pixels = np.asarray(image).astype(int)
        quarters = pixels[image.height // 4 :: image.height // 2, image.width // 4 :: image.width // 2]
        np.testing.assert_allclose(quarters, np.broadcast_to(colours, (2, 2, 3)), atol=tolerance)


def difference(a, b):
    return np.abs(np.asarray(a, "float32") - np.asarray(b, "float32"))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_format_comes_out_upright(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(STORED[orientation], format, exif=exif, **({"lossless": True} if format == "WEBP" else {}))
    assert decode_image(data).size == (96, 64)
    assert_shows(data, COLOURS)
    padded = np.asarray(resize_image(data, Preprocessing(24, "pad")))
    assert padded.any(axis=(1, 2)).tolist() == [False] * 4 + [True] * 16 + [False] * 4


def flat(value, dtype="uint8"):
    return np.full((16, 16, *np.shape(value)), value, dtype)


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def tiff(array, **options):
    file = io.BytesIO()
    pytest.importorskip("tifffile").imwrite(file, array, **options)
    return file.getvalue()


MODES = {
    "BMP": (lambda: encoded(SCENE, "BMP"), COLOURS),
    "GIF": (lambda: encoded(SCENE, "GIF"), COLOURS),
    "TGA": (lambda: encoded(SCENE, "TGA"), COLOURS),
    "16-bit PGM": (lambda: b"P5 16 16 4095 " + flat(1445, ">u2").tobytes(), 90),
    "npy": (lambda: npy(SCENE), COLOURS),
    "npy of floats, channels first": (lambda: npy(SCENE.transpose(2, 0, 1) / 255), COLOURS),
    "npy in Fortran order, 16 bits": (lambda: npy(np.asfortranarray(SCENE.astype(">u2") * 257)), COLOURS),
    "grey": (lambda: encoded(flat(90), "JPEG"), 90),
    "CMYK JPEG": (lambda: encoded(Image.fromarray(SCENE).convert("CMYK"), "JPEG"), COLOURS),
    "CMYK TIFF": (lambda: encoded(Image.fromarray(SCENE).convert("CMYK"), "TIFF"), COLOURS),
    "palette": (lambda: encoded(Image.fromarray(SCENE).quantize(4)), COLOURS),
    "transparent palette": (
        lambda: encoded(Image.fromarray(flat((9, 99, 9))).quantize(1), transparency=0),
        0,
    ),
    "opaque alpha": (lambda: encoded(flat((200, 100, 50, 255))), (200, 100, 50)),
    "half alpha": (lambda: encoded(flat((200, 100, 50, 128))), (100, 50, 25)),
    "grey with alpha": (lambda: encoded(flat((200, 128))), 100),
    "1-bit": (lambda: encoded(flat(True, bool)), 255),
    "16-bit PNG": (lambda: encoded(flat(90 * 257, "uint16")), 90),
    "16-bit TIFF": (lambda: encoded(flat(90 * 257, "uint16"), "TIFF"), 90),
    "big-endian 16-bit TIFF": (lambda: encoded(flat(90 * 256, ">u2"), "TIFF"), 90),
    "float TIFF": (lambda: encoded(flat(0.4, "float32"), "TIFF"), 102),
}


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_becomes_rgb_of_the_right_brightness(mode):
    make, colours = MODES[mode]
    assert_shows(make(), colours)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_crop_squash_and_pad(format):
    thirds = np.array([[50, 150, 250]], "uint8").repeat(192, axis=0).repeat(192, axis=1)
    crop, squash, pad = (
        np.asarray(resize_image(encoded(thirds, format), Preprocessing(24, fit)))[..., 0]
        for fit in ("crop", "squash", "pad")
    )
    assert crop.shape == squash.shape == pad.shape == (24, 24)
    assert (crop[:, 2:-2] == 150).all()
    assert (squash[:, 4::8] == [50, 150, 250]).all()
    assert (pad[8:16, 4::8] == [50, 150, 250]).all()
    assert not pad[:8].any() and not pad[16:].any()


@pytest.mark.parametrize(
    ("photometric", "jpeg"), [("YBR_FULL_422", True), ("YBR_FULL_422", False), ("RGB", False)]
)
def test_a_colour_dicom_keeps_its_colours(photometric, jpeg):
    assert_shows(dicom_file(SCENE, photometric, jpeg=jpeg), COLOURS)


@pytest.mark.parametrize(
    ("photometric", "elements", "grey"),
    [
        ("MONOCHROME2", {}, 64),
        ("MONOCHROME1", {}, 191),
        (
            "MONOCHROME2",
            {"WindowCenter": 0, "WindowWidth": 400, "RescaleIntercept": -924, "RescaleSlope": 1},
            191,
        ),
    ],
)
def test_a_12_bit_dicom_has_the_right_brightness(photometric, elements, grey):
    assert_shows(dicom_file(flat(1024, "uint16"), photometric, 12, **elements), grey, tolerance=1)


def test_dicom_without_pydicom_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(KitError, match="pip install pydicom"):
        decode_image(bytes(128) + b"DICM")


def png_claiming(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    data = encoded(SCENE)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty file"),
        (b"<html>Not found</html>", "not a JPEG, PNG"),
        (encoded(SCENE, "JPEG")[:-60], "truncated"),
        (encoded(SCENE)[:-60], "truncated"),
        (npy(SCENE)[:-9], "truncated"),
        (npy(np.zeros(9)), "not a picture"),
        (npy(np.full((4, 4), None)), "not a picture"),
        (npy(flat(np.nan, "float32")), "NaN"),
        (encoded(SCENE, "EPS"), "PostScript"),
        (encoded(flat(9), "TIFF", save_all=True, append_images=[Image.fromarray(flat(7))]), "2 pages"),
        (png_claiming(13_000), f"over the limit of {limits.MAX_PIXELS:,} pixels"),
        (png_claiming(100_000), f"over the limit of {limits.MAX_PIXELS:,} pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_gets_its_reason(data, reason):
    with pytest.raises(KitError, match=reason):
        decode_image(data)
    with pytest.raises(KitError, match=reason):
        encode_image(data, Preprocessing(8))


@pytest.mark.parametrize("orientation", range(9))
def test_the_real_exif_photos_are_upright(orientation, real_data):
    upright = Image.open(real_data / "formats/exif/Landscape_1.jpg").resize((64, 64))
    data = (real_data / f"formats/exif/Landscape_{orientation}.jpg").read_bytes()
    # The photos differ in a printed digit. A mirrored or turned one is off by 40 or more.
    assert difference(resize_image(data, Preprocessing(64, "squash")), upright).mean() < 3


def test_every_real_jpeg_and_png_agrees_with_opencv(real_data):
    cv2 = pytest.importorskip("cv2")
    files = [*real_data.glob("formats/jpeg/*.jpg"), *real_data.glob("formats/png/*.png")]
    assert len(files) == 22
    for file in files:
        stored = np.atleast_3d(cv2.imread(str(file), cv2.IMREAD_UNCHANGED))
        stored = stored / np.iinfo(stored.dtype).max
        expected = 255 * stored[..., 2::-1] * (stored[..., 3:] if stored.shape[2] == 4 else 1)
        data = file.read_bytes()
        assert difference(decode_image(data), expected).max() <= 2, file.name
        record = np.asarray(resize_image(data, Preprocessing(32, "squash")))
        assert record.shape == (32, 32, 3)
        assert difference(record.mean(axis=(0, 1)), expected.mean(axis=(0, 1))).max() < 3, file.name


@pytest.mark.parametrize("size", [256, 512])
def test_the_reduced_decode_is_faithful_to_a_full_decode_and_area_resize(size, real_data):
    cv2 = pytest.importorskip("cv2")
    psnr = []
    for file in sorted(real_data.glob("siim2020/full_size/*.jpg"))[::8]:
        full = cv2.imread(str(file))
        side = min(full.shape[:2])
        top, left = ((length - side) // 2 for length in full.shape[:2])
        area = cv2.resize(
            full[top : top + side, left : left + side], (size, size), interpolation=cv2.INTER_AREA
        )
        ours = np.asarray(resize_image(file.read_bytes(), Preprocessing(size)))
        psnr.append(cv2.PSNR(ours, cv2.cvtColor(area, cv2.COLOR_BGR2RGB)))
    assert np.median(psnr) >= 45


DEEP = SCENE.astype("uint16") * 257
PLANES = {"photometric": "rgb", "planarconfig": "separate"}
CORRECTED = {
    "10-bit PNG": (lambda: encoded(flat(800, "uint16")), 199),
    "12-bit TIFF": (lambda: encoded(flat(3200, "uint16"), "TIFF"), 199),
    "10-bit DICOM": (lambda: dicom_file(flat(800, "uint16"), "MONOCHROME2", 16), 199),
    "10-bit colour PNG": (
        lambda: pytest.importorskip("cv2").imencode(".png", DEEP[..., ::-1] >> 6)[1].tobytes(),
        COLOURS,
    ),
    "10-bit colour TIFF": (lambda: tiff(DEEP >> 6, photometric="rgb", compression="zlib"), COLOURS),
    "10-bit planes": (lambda: tiff(DEEP.transpose(2, 0, 1) >> 6, **PLANES), COLOURS),
    "planes": (lambda: tiff(DEEP.transpose(2, 0, 1) & 0xFF00, **PLANES), COLOURS),
    "big-endian planes": (lambda: tiff(DEEP.transpose(2, 0, 1) & 0xFF00, byteorder=">", **PLANES), COLOURS),
    "zero is white": (lambda: tiff(flat(90 * 257, "uint16"), photometric="miniswhite"), 165),
    "ImageJ": (lambda: tiff(DEEP.transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"}), COLOURS),
}


@pytest.mark.parametrize("kind", CORRECTED)
def test_scientific_images_are_right_and_known_to_have_changed(kind):
    make, colours = CORRECTED[kind]
    assert_shows(make(), colours)
    assert decodes_differently(make())


def test_compressed_planes_were_always_right():
    data = tiff(DEEP.transpose(2, 0, 1), compression="zlib", **PLANES)
    assert_shows(data, COLOURS)
    assert not decodes_differently(data)


def test_ordinary_files_have_not_changed():
    assert [mode for mode, (make, _) in MODES.items() if decodes_differently(make())] == []
    assert Preprocessing(**{"size": 8, "fit": "crop", "quality": 94}).decoder == 1


def test_the_releases_records_hold_the_bytes_that_are_written_today():
    release = Path(__file__).parents[2] / "compatibility/release_1"
    images = stored_images(open_records(release / "records/test"))
    files = [(release / f"data/jpeg/test/{id}.jpg").read_bytes() for id in images.ids]
    assert [encode_image(data, images.preprocessing) for data in files] == images.read(range(len(files)))


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("preprocess", [None, ImageOps.exif_transpose])
def test_each_fit_into_a_shape_that_is_not_square(orientation, preprocess):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(STORED[orientation], "JPEG", exif=exif, quality=100, subsampling=0)
    scene = Image.fromarray(SCENE)
    expected = {
        "crop": scene.resize((16, 32), box=(32, 0, 64, 64)),
        "squash": scene.resize((16, 32)),
        "pad": ImageOps.expand(scene.resize((16, 11)), (0, 10, 0, 11)),
    }
    for fit, picture in expected.items():
        assert difference(resize_image(data, Preprocessing([32, 16], fit), preprocess), picture).mean() < 2


@pytest.mark.parametrize("size", [0, (8,), (8, 8, 3), (8, 4097), "88", 8.0, None])
def test_a_bad_size_shows_both_forms(size):
    with pytest.raises(KitError, match=r"from 1 to 4096, or two as \(height, width\)"):
        Preprocessing(size)
