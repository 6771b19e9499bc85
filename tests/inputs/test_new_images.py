import io
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageFile

import kitlib as kit
from kitlib.data.images.decoding import Preprocessing, encode_image, preprocess_id
from kitlib.data.images.formats import packages_for
from kitlib.inputs.new_images import opened, opened_for
from tests.support import LINEAR, relabelled


def photos(folder, count, suffix=".jpg", side=640):
    random = np.random.default_rng(0)
    for number in range(count):
        small = Image.fromarray(random.integers(256, size=(12, 16, 3), dtype="uint8"))
        small.resize((side * 4 // 3, side)).save(folder / f"{number}{suffix}")
    return kit.read_table(pd.DataFrame({"id": map(str, range(count))}), "id")


@pytest.fixture
def decoded(monkeypatch):
    """The sizes of the pictures that Pillow decodes, of those larger than any record here."""
    sizes, load = [], ImageFile.ImageFile.load

    def counted(image):
        if image.tile and min(image.size) > 48:
            sizes.append(image.size)
        return load(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load", counted)
    return sizes


def blacken(image):
    image.paste(0, (0, 0, 300, 300))
    return image


@pytest.mark.parametrize(("suffix", "decodings"), [(".jpg", 2), (".png", 1)])
def test_shared_decoding_gives_each_model_the_writers_bytes(suffix, decodings, decoded, tmp_path):
    table = photos(tmp_path, 3, suffix)
    own = Preprocessing(16, preprocess=preprocess_id(blacken), decoder=4)  # It needs a JPEG at full scale.
    wanted = [own, Preprocessing(16, decoder=4), Preprocessing(32, "squash", decoder=4)]
    with opened_for(table, tmp_path, wanted, blacken, fill=False) as new:
        found = [new.prepared[each].read(np.arange(3)) for each in wanted]
    assert len(decoded) == 3 * decodings
    files = [(tmp_path / f"{id}{suffix}").read_bytes() for id in table.ids]
    for each, images in zip(wanted, found, strict=True):
        assert images == [encode_image(file, each, blacken if each is own else None) for file in files]


def test_a_blend_of_three_decodes_each_photo_once(fit, train, decoded, tmp_path):
    larger = kit.write_records(train.table, Path(train.files[0]).parents[1] / "images", tmp_path / "32", 32)
    members = [
        fit(LINEAR, train),
        fit(LINEAR, larger),
        kit.probe(LINEAR, relabelled(train), out=tmp_path / "p"),
    ]
    table = photos(tmp_path, 6)
    found = kit.blend(members, method="mean", weights="equal").predict(table, tmp_path)
    assert len(decoded) == 6
    np.testing.assert_allclose(
        found["pred"], np.mean([m.predict(table, tmp_path)["pred"] for m in members], axis=0)
    )


def test_what_waits_for_other_models_is_not_in_memory(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(96, 96, 3), dtype="uint8")).save(
        tmp_path / "a.jpg"
    )
    table = kit.read_table(pd.DataFrame({"id": map(str, range(300)), "path": str(tmp_path / "a.jpg")}), "id")
    wanted = [Preprocessing(96, decoder=4), Preprocessing(80, decoder=4)]
    with opened_for(table, "path", wanted, None, fill=False) as new:
        images = new.prepared[wanted[0]]
        size = len(images.read(np.arange(1))[0])
        tracemalloc.start()
        for row in range(1, 300):
            images.read(np.array([row]))
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert held < 300 * size / 10


@pytest.mark.parametrize(("missing", "fills"), [(5, True), (6, False)])
def test_many_failures_of_one_kind_are_an_error(missing, fills, tmp_path):
    table = photos(tmp_path, 20, side=18)
    for number in range(missing):
        (tmp_path / f"{number}.jpg").unlink()
    (tmp_path / "19.jpg").write_bytes(b"")
    with opened(table, tmp_path, Preprocessing(16), None, fill=True) as (_, images):
        if fills:
            assert len(images.read(np.arange(20))) == 20 and len(images.unreadable) == 6
        else:
            with pytest.raises(kit.KitError, match=r"6 of 20 images .* same reason.*0 \(missing\)"):
                images.read(np.arange(20))


def test_a_missing_package_is_neither_filled_nor_skipped(monkeypatch, tmp_path):
    table = photos(tmp_path, 20, side=18)
    (tmp_path / "3.jpg").write_bytes(bytes(128) + b"DICM")
    monkeypatch.setitem(sys.modules, "pydicom", None)
    refusal = pytest.raises(kit.KitError, match=r"image of 3, .*pip install pydicom")
    with refusal, opened(table, tmp_path, Preprocessing(16), None, fill=True) as (_, images):
        images.read(np.arange(20))
    with pytest.raises(kit.KitError, match="pip install pydicom"):
        kit.write_records(table, tmp_path, tmp_path / "records", 16, on_bad="skip")


@pytest.mark.parametrize(
    ("name", "packages"),
    [
        ("SC_rgb_rle.dcm", []),
        ("SC_rgb_jpeg_dcmtk.dcm", []),
        ("SC_rgb_jpeg_gdcm.dcm", ["pylibjpeg", "pylibjpeg-libjpeg"]),
        ("MR_small_jp2klossless.dcm", ["pylibjpeg", "pylibjpeg-openjpeg"]),
    ],
)
def test_a_dicom_file_says_which_decoder_it_needs(name, packages):
    pydicom = pytest.importorskip("pydicom")
    assert packages_for((Path(pydicom.__file__).parent / "data/test_files" / name).read_bytes()) == packages


def test_a_tiff_needs_codecs_only_where_pillow_cannot_read_it():
    pytest.importorskip("tifffile")
    for mode, packages in (("RGB", []), ("RGBX", ["imagecodecs"])):
        Image.new(mode, (8, 8)).save(file := io.BytesIO(), "TIFF", compression="tiff_lzw")
        assert packages_for(file.getvalue()) == packages
