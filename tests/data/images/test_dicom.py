"""Grey DICOM against the formulas of PS3.3 C.11, written here without pydicom's functions."""

import io
from pathlib import Path

import numpy as np
import pytest

from kitlib import KitError
from kitlib.data.images.decoding import decode_image, decodes_differently
from tests.data.pictures import dicom_file

pydicom = pytest.importorskip("pydicom")
RAMP = np.linspace(0, 4095, 1024).astype("uint16").reshape(32, 32)


def grey(data):
    return np.asarray(decode_image(data))[..., 0].astype(float)


def item(**elements):
    dataset = pydicom.Dataset()
    dataset.update(elements)
    return dataset


def lut(values, first, depth, packed=False):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "SS" if first < 0 else "US", [len(values), first, depth])
    table.add_new("LUTData", "OW", values.astype("u1" if packed else "<u2").tobytes())
    return [table]


def looked_up(values, first, inputs):
    return values[np.clip(np.rint(inputs) - first, 0, len(values) - 1).astype(int)]


@pytest.mark.parametrize("seed", range(150))
def test_the_grey_scale_chain_follows_the_standard(seed):
    rng = np.random.default_rng(seed)
    bits, signed = int(rng.choice([8, 10, 12, 16])), rng.random() < 0.4
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)
    stored = rng.integers(low, high + 1, (16, 16))
    stored[0, :2] = low, high
    x, ends, tags = stored.astype(float), np.array([low, high], float), {}

    modality = rng.choice(["none", "rescale", "table"])
    if modality == "rescale":
        slope, intercept = float(rng.choice([1, 0.5, 2, -1])), int(rng.integers(-1024, 99))
        tags |= {"RescaleSlope": slope, "RescaleIntercept": intercept}
        x, ends = x * slope + intercept, np.sort(ends * slope + intercept)
    elif modality == "table":
        table = np.sort(rng.integers(0, 2**16, 200))
        tags["ModalityLUTSequence"] = lut(table, low + 20, 16)
        x, ends = looked_up(table, low + 20, x).astype(float), np.array([0, 2**16 - 1])

    voi = rng.choice(["none", "table", "LINEAR", "LINEAR_EXACT", "SIGMOID"])
    c, w = int(rng.uniform(*ends)), int(rng.uniform(2, ends[1] - ends[0]))
    if voi == "none":
        y = (x - ends[0]) / (ends[1] - ends[0])
    elif voi == "table":
        depth, first = int(rng.choice([8, 12, 16])), int(np.clip(c, -(2**15), 2**15 - 1))
        table = np.sort(rng.integers(0, 2**depth, 2 * int(rng.integers(2, 2000))))
        tags["VOILUTSequence"] = lut(table, first, depth, packed=depth == 8 and rng.random() < 0.5)
        y = looked_up(table, first, x) / (2**depth - 1)
    else:
        tags |= {"WindowCenter": [c, 5], "WindowWidth": [w, 9], "VOILUTFunction": str(voi)}
        y = {
            "LINEAR": (x - (c - 0.5)) / (w - 1) + 0.5,
            "LINEAR_EXACT": (x - c) / w + 0.5,
            "SIGMOID": 0.5 + 0.5 * np.tanh(2 * (x - c) / w),
        }[voi].clip(0, 1)

    photometric, shape = [("2", ""), ("1", ""), ("1", "INVERSE"), ("2", "INVERSE"), ("2", "table")][seed % 5]
    if shape == "table":
        table = np.sort(rng.integers(0, 4096, 4096))
        tags["PresentationLUTSequence"] = lut(table, 0, 12)
        y = looked_up(table, 0, y * 4095) / 4095
    elif shape or photometric == "1":
        tags["PresentationLUTShape"], y = shape, 1 - y
    pixels = stored.astype(f"{'i' if signed else 'u'}{1 if bits == 8 else 2}")
    found = grey(dicom_file(pixels, f"MONOCHROME{photometric}", bits, **tags))
    np.testing.assert_allclose(found, 255 * y, atol=1 if shape == "table" else 0.501)


def ramp(**tags):
    return dicom_file(RAMP, "MONOCHROME2", 12, **tags)


def without_file_meta():
    dataset, file = pydicom.Dataset(pydicom.dcmread(io.BytesIO(ramp()))), io.BytesIO()
    dataset.save_as(file, implicit_vr=True)
    return file.getvalue()


def compressed(syntax):
    dataset, file = pydicom.dcmread(io.BytesIO(ramp())), io.BytesIO()
    if not pydicom.pixels.get_encoder(syntax).is_available:
        pytest.skip("No encoder")
    dataset.compress(syntax)
    dataset.save_as(file)
    return file.getvalue()


def lossless_jpeg():
    """Process 14 with the left neighbour as predictor, and a 5-bit code for each size of difference."""
    before = np.hstack([np.append(2048, RAMP[:-1, 0])[:, None], RAMP[:, :-1]])
    bits = ""
    for step in (RAMP.astype(int) - before).ravel().tolist():
        size = abs(step).bit_length()
        bits += f"{size:05b}" + f"{(step - (step < 0)) % 2**16:016b}"[16 - size :]
    scan = np.packbits(list(map(int, bits + "1" * (-len(bits) % 8)))).tobytes().replace(b"\xff", b"\xff\0")
    frame = bytes.fromhex("ffd8 ffc3000b0c00200020010111 00 ffc4002400 0000000011") + bytes(11)
    frame += bytes(range(17)) + bytes.fromhex("ffda0008010100010000") + scan + b"\xff\xd9"
    dataset, file = pydicom.dcmread(io.BytesIO(ramp())), io.BytesIO()
    dataset.PixelData = pydicom.encaps.encapsulate([frame])
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.JPEGLosslessSV1
    dataset.save_as(file)
    return file.getvalue()


SOUND = {
    "empty window": lambda: ramp(WindowCenter=None, WindowWidth=None),
    "window of no width": lambda: ramp(WindowCenter=0, WindowWidth=0),
    "empty rescale": lambda: ramp(
        WindowCenter=2048, WindowWidth=4096, RescaleSlope=None, RescaleIntercept=None
    ),
    "no preamble": lambda: ramp()[132:],
    "no file meta": without_file_meta,
    "RLE": lambda: compressed(pydicom.uid.RLELossless),
    "JPEG 2000": lambda: compressed(pydicom.uid.JPEG2000Lossless),
    "JPEG Lossless": lambda: pytest.importorskip("libjpeg") and lossless_jpeg(),
}


@pytest.mark.parametrize("kind", SOUND)
def test_sound_files_are_read(kind):
    np.testing.assert_allclose(grey(SOUND[kind]()), RAMP / 4095 * 255, atol=0.501)


def test_jpeg_ls_gives_the_pixels_of_the_uncompressed_file():
    pytest.importorskip("libjpeg")
    folder = Path(pydicom.__file__).parent / "data/test_files"  # These two come with the package.
    packed, plain = (grey((folder / f"MR_small{end}.dcm").read_bytes()) for end in ("_jpeg_ls_lossless", ""))
    assert plain.std() > 10 and (packed == plain).all()


def test_a_missing_decoder_gets_its_install_command(monkeypatch):
    monkeypatch.setattr(pydicom.pixels.get_decoder(pydicom.uid.JPEGLosslessSV1), "_available", {})
    with pytest.raises(
        KitError, match=r"^this DICOM's compression.*pip install pylibjpeg pylibjpeg-libjpeg.*GPL"
    ):
        decode_image(lossless_jpeg())


def test_an_enhanced_files_window_is_found_in_its_functional_groups():
    window = {"WindowCenter": 1000, "WindowWidth": 500}
    enhanced = ramp(SharedFunctionalGroupsSequence=[item(FrameVOILUTSequence=[item(**window)])])
    np.testing.assert_array_equal(grey(enhanced), grey(ramp(**window)))
    files = [enhanced, ramp(**window, VOILUTFunction="SIGMOID"), ramp(**window), ramp()]
    assert list(map(decodes_differently, files)) == [True, True, False, False]


@pytest.mark.parametrize(("depth", "scale"), [(16, 257), (8, 1)])
def test_a_palette(depth, scale):
    colours, tags = np.array([[200, 40, 0], [10, 255, 90]]), {}
    for name, channel in zip(("Red", "Green", "Blue"), colours.T, strict=True):
        tags[f"{name}PaletteColorLookupTableDescriptor"] = [2, 0, depth]
        tags[f"{name}PaletteColorLookupTableData"] = (channel * scale).astype("<u2").tobytes()
    tags["PhotometricInterpretation"] = "PALETTE COLOR"
    data = dicom_file(np.array([[0, 1]], "uint8"), "MONOCHROME2", **tags)
    assert np.asarray(decode_image(data))[0].tolist() == colours.tolist()
