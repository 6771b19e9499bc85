"""One scale for a set, its bands, and its transparency, as `write_records` stores them."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import kitlib as kit
from kitlib.data.images.decoding import Preprocessing, decode_image, encode_image
from kitlib.data.records.records import check_records_suit, stored_images
from kitlib.data.records.writer import preprocessing_for
from kitlib.inputs.new_images import opened
from kitlib.inputs.readers import Pixels, RecordImages
from tests.data.images.test_decoding import flat, npy, tiff
from tests.data.pictures import dicom_file, encoded

pytestmark = pytest.mark.filterwarnings("error::kitlib.KitWarning")
RAMP = np.linspace(0, 1, 256).reshape(16, 16)


@pytest.fixture
def write(tmp_path):
    def write(files, name="train", **options):
        (tmp_path / name).mkdir(exist_ok=True)
        for number, data in enumerate(files):
            (tmp_path / name / f"{number}.png").write_bytes(data)
        table = kit.read_table(pd.DataFrame({"id": range(len(files))}), "id")
        return kit.write_records(
            table, tmp_path / name, tmp_path / f"{name}-out", 16, quality="lossless", **options
        )

    return write


def pixels(records):
    return np.array(Pixels(RecordImages([records]), (16, 16)).get(np.arange(len(records))))


def settings(records):
    return stored_images(records).preprocessing


SAVED = {
    "npy": npy,
    "int16 npy": lambda values: npy(values.astype("int16")),
    "float64 TIFF": tiff,
    "big-endian TIFF": lambda values: tiff(values.astype("float32"), byteorder=">", compression="zlib"),
    "int8 TIFF": lambda values: tiff(values.astype("int8")),
    "colour TIFF": lambda values: tiff(np.dstack([values] * 3).astype("float32"), photometric="rgb"),
    "DICOM": lambda values: dicom_file(
        (values + 80).astype("uint16"), "MONOCHROME2", 16, RescaleSlope=1, RescaleIntercept=-80
    ),
}


@pytest.mark.parametrize("kind", SAVED)
def test_negative_values_get_one_scale_which_new_files_get_too(kind, write, tmp_path):
    values = [(-80 + 20 * RAMP).round(), (-60 * RAMP).round()]
    files = [SAVED[kind](one) for one in values]
    train = write(files)
    np.testing.assert_allclose(pixels(train)[..., 1], (np.array(values) + 80) * 255 / 80, atol=0.51)
    trained_on = settings(kit.open_records(tmp_path / "train-out"))
    with opened(train.table, tmp_path / "train", trained_on, None, fill=False) as (_, source):
        assert source.read(np.arange(2)) == stored_images(train).read(range(2))
    with pytest.raises(kit.KitError, match=r"Write them with value_range=\(-80, 0\)"):
        check_records_suit(write(files[:1], "test"), trained_on, "These")
    for value_range in ((-80, 0), train):
        check_records_suit(test := write(files[:1], "test", value_range=value_range), trained_on, "These")
        assert (pixels(test) == pixels(train)[0]).all()
    with pytest.raises(kit.KitError, match="value_range="):
        write([SAVED[kind](values[0])] if kind != "DICOM" else [npy(values[0])], bits=12)


def test_files_with_a_scale_of_their_own_keep_it(write):
    windowed = dicom_file(flat(100, "uint16"), "MONOCHROME2", 16, WindowCenter=100, WindowWidth=200)
    files = [encoded(flat(4095, "uint16")), encoded(flat(200, "uint16")), encoded(flat(90)), windowed]
    train = write(files)
    assert pixels(train)[:, 0, 0, 0].tolist() == [255, 12, 90, 128]
    check_records_suit(write(files[2:], "test"), settings(train), "These")
    with pytest.raises(kit.KitError, match="value_range=<the training Records>"):
        check_records_suit(write(files, "test", value_range=(0, 4095)), settings(train), "These")
    assert (pixels(write(files, "test", value_range=train)) == pixels(train)).all()
    assert pixels(write(files[2:], "test", value_range=(50, 250)))[:, 0, 0, 0].tolist() == [51, 64]


@pytest.mark.parametrize(
    ("levels", "value_range"), [([(250, "uint16"), (4015, "uint16")], (0, 4095)), ([(90, "uint8")], None)]
)
def test_the_preprocessing_is_known_without_writing(levels, value_range, write, tmp_path):
    train = write([encoded(flat(*level)) for level in levels])
    found = preprocessing_for(train.table, tmp_path / "train", 16)
    written = kit.write_records(train.table, tmp_path / "train", tmp_path / "by-default", 16)
    assert found == settings(written) and found.value_range == value_range


def test_a_mark_for_missing_data_does_not_flatten_the_set(write):
    with pytest.raises(kit.KitError, match=r"from -9999 to 1.*value_range="):
        write([npy(RAMP), npy(np.where(RAMP < 0.1, -9999, RAMP))])


LEVELS = np.array([10, 60, 110, 160, 210], "uint8")
BANDS = {
    "npy": lambda: npy(flat(LEVELS)),
    "npy, bands first": lambda: npy(flat(LEVELS).transpose(2, 0, 1)),
    "npy of four": lambda: npy(np.dstack([flat(LEVELS[:3]), np.where(RAMP > 0, 160, 0).astype("uint8")])),
    "TIFF": lambda: tiff(flat(LEVELS), photometric="minisblack", planarconfig="contig"),
    "RGB and infrared": lambda: tiff(flat(LEVELS[:4]), photometric="rgb", extrasamples=[0]),
    "pages": lambda: tiff(flat(LEVELS).transpose(2, 0, 1), photometric="minisblack"),
    "frames": lambda: dicom_file(
        flat(0), "MONOCHROME2", NumberOfFrames=5, PixelData=flat(LEVELS).transpose(2, 0, 1).tobytes()
    ),
}


@pytest.mark.parametrize("kind", BANDS)
def test_further_bands_are_chosen_and_never_dropped(kind, write):
    files = [BANDS[kind]()]
    with pytest.raises(kit.KitError, match="bands="):
        write(files)
    assert pixels(write(files, bands=(3, 0, 1)))[0, 8, 8].tolist() == [160, 10, 60]
    assert pixels(write(files, bands=2))[0, 8, 8].tolist() == [110] * 3
    with pytest.raises(kit.KitError, match="too few"):
        write(files, bands=(5,))


@pytest.mark.parametrize(("left", "right", "ground"), [(255, 255, 0), (0, 20, 255), (0, 255, 128)])
def test_a_drawing_stands_out_from_its_ground(left, right, ground):
    drawing = flat((0, 0))
    drawing[8:, :8], drawing[8:, 8:] = (left, 255), (right, 255)
    assert np.asarray(decode_image(encoded(drawing)))[[0, 9, 9], [0, 0, 9], 0].tolist() == [
        ground,
        left,
        right,
    ]
    released = encode_image(encoded(drawing), Preprocessing(16, quality="lossless", decoder=2))
    assert Image.open(io.BytesIO(released)).getpixel((0, 0)) == (0, 0, 0)


@pytest.mark.parametrize(
    ("format", "options"),
    [("PNG", {"icc_profile": bytes(3_000_000)}), ("WEBP", {"exif": b"II*\0\xff", "lossless": True})],
)
def test_odd_metadata_does_not_spoil_a_picture(format, options):
    assert decode_image(encoded(flat((9, 99, 200)), format, **options)).getpixel((0, 0)) == (9, 99, 200)


def test_a_dicoms_byte_order_and_colour_model():
    folder = Path(pytest.importorskip("pydicom").__file__).parent / "data/test_files"
    for name in ("MR_small{}.dcm", "SC_rgb_small_odd{}.dcm"):
        end = "_bigendian" if "MR" in name else "_big_endian"
        assert decode_image((folder / name.format(end)).read_bytes()) == decode_image(
            (folder / name.format("")).read_bytes()
        )
    with pytest.raises(kit.KitError, match="colour model HSV"):
        decode_image(dicom_file(flat((1, 2, 3)), "HSV"))


@pytest.mark.parametrize(
    "options",
    [
        {"value_range": (1, 1)},
        {"value_range": "0-9"},
        {"value_range": (0, 9), "bits": 8},
        {"bands": (0, 1)},
        {"bands": -1},
        {"quality": "best"},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(kit.KitError, match=next(iter(options))):
        Preprocessing(8, **options)
