import unicodedata
import zipfile

import h5py
import numpy as np
import pandas as pd
import pytest

from kitlib import KitError, KitWarning, read_table
from kitlib.data import limits
from kitlib.data.images.decoding import decode_image
from kitlib.data.images.sources import open_images


def table_of(ids, **columns):
    return read_table(pd.DataFrame({"id": ids, **columns}), "id")


def folder(path, files):
    for name, data in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(data)
    return path


def archive(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as packed:
        for name, data in files.items():
            packed.writestr(name, data)
    return path


def hdf5(path, files):
    with h5py.File(path, "w") as file:
        for name, data in files.items():
            file[name] = np.frombuffer(data, "uint8")
    return path


def read(images, ids, **columns):
    """Each id's bytes, or the reason why there are none."""
    found = []
    with open_images(images, table_of(ids, **columns)) as source:
        for id in ids:
            try:
                found.append(source.read(id))
            except KitError as error:
                found.append(str(error))
    return found


@pytest.mark.parametrize("make", [folder, archive, hdf5])
def test_ids_match_with_or_without_an_extension(make, tmp_path):
    files = {
        "00123.jpg": b"a",
        "b.PNG": b"b",
        "c": b"c",
        "d.jfif": b"d",
        "1.2.826.dcm": b"e",
        "1.2.3.4": b"f",
    }
    files[unicodedata.normalize("NFD", "é.jpg")] = b"g"
    ids = ["00123", "b.png", "c.jpg", "d", "1.2.826", "1.2.3.4", "é", "123", "1.2.3"]
    found = read(make(tmp_path / "images", files), ids)
    assert found == [b"a", b"b", b"c", b"d", b"e", b"f", b"g", "missing", "missing"]


@pytest.mark.parametrize("make", [folder, archive])
def test_class_subfolders(make, tmp_path):
    files = {"benign/a.jpg": b"a", "malignant/b.jpg": b"b", "benign/c.jpg": b"c0", "malignant/c.jpg": b"c1"}
    found = read(make(tmp_path / "images", files), ["a", "b", "malignant/c", "c"])
    assert found == [b"a", b"b", b"c1", "ambiguous: benign/c.jpg or malignant/c.jpg"]


def test_a_mask_does_not_stand_in_for_a_missing_image(tmp_path):
    files = {"a.jpg": b"a", "a.json": b"notes", "masks/a.png": b"mask", "masks/b.png": b"mask"}
    assert read(folder(tmp_path, files), ["a", "b"]) == [b"a", "missing"]


def test_a_folder_within_a_zip(tmp_path):
    archive(tmp_path / "all.zip", {"jpeg/train/a.jpg": b"jpeg", "train/a.dcm": b"dicom"})
    assert read(tmp_path / "all.zip/jpeg/train", ["a"]) == [b"jpeg"]
    assert read(tmp_path / "all.zip/train", ["a"]) == [b"dicom"]


def test_a_path_column(tmp_path, monkeypatch):
    files = {"x/1.jpg": b"a", "y/deep/1.jpg": b"b"}
    images, expected = folder(tmp_path / "images", files), [b"a", b"b", "missing"]
    absolute = [*(str(images / name) for name in files), None]
    assert read("path", list("abc"), path=absolute) == expected
    assert read((images, "path"), list("abc"), path=absolute) == expected
    for source in (images, archive(tmp_path / "images.zip", files)):
        assert read((source, "path"), list("abc"), path=["./x/1.jpg", r"y\deep\1.jpg", None]) == expected
    monkeypatch.chdir(images)
    assert read("path", list("abc"), path=[*files, "z.jpg"]) == expected


@pytest.mark.parametrize("make", [folder, archive, hdf5])
def test_an_id_never_reaches_outside_the_source(make, tmp_path):
    (tmp_path / "outside.jpg").write_bytes(b"outside")
    ids = ["../outside", r"..\outside.jpg", "x/../../outside", str(tmp_path / "outside.jpg")]
    assert read(make(tmp_path / "images", {"a.jpg": b"a"}), ids) == ["points outside the image source"] * 4


def test_an_hdf5_link_is_not_followed(tmp_path):
    with h5py.File(tmp_path / "images.h5", "w") as file:
        file["a"] = h5py.ExternalLink(str(hdf5(tmp_path / "other.h5", {"a": b"outside"})), "a")
    assert read(tmp_path / "images.h5", ["a"]) == ["a link, which can point outside the image source"]


def test_hdf5_strings_keep_their_last_zeros(tmp_path):
    with h5py.File(tmp_path / "images.h5", "w") as file:
        file["fixed"], file["opaque"] = np.array(b"a\0b\0", "S4"), np.void(b"a\0b\0")
    assert read(tmp_path / "images.h5", ["fixed", "opaque"]) == [b"a\0b\0"] * 2


@pytest.mark.parametrize("make", [folder, archive, hdf5])
def test_an_image_over_the_byte_limit_is_refused(make, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_IMAGE_BYTES", 100)
    found = read(make(tmp_path / "images", {"a.jpg": bytes(100), "b.jpg": bytes(101)}), ["a", "b"])
    assert found == [bytes(100), "101 bytes is over the limit of 100 an image"]


def test_a_source_that_cannot_be_opened_is_named(tmp_path):
    with pytest.raises(KitError, match=r"nowhere' do not exist"):
        read(tmp_path / "nowhere", ["a"])
    cut = archive(tmp_path / "cut.zip", {"a.jpg": b"a"})
    cut.write_bytes(cut.read_bytes()[:-30])
    with pytest.raises(KitError, match=r"cut\.zip' cannot be opened.*download it again"):
        read(cut, ["a"])


def test_isic_2024s_hdf5(real_data):
    table = read_table(real_data / "isic2024/test-metadata.csv", "isic_id")
    path = real_data / "isic2024/test-image.hdf5"
    with open_images(path, table) as source, h5py.File(path, locking=False) as file:
        assert [source.read(id) for id in table.ids] == [bytes(file[id][()]) for id in table.ids]
        assert decode_image(source.read("ISIC_0015657")).size == (141, 141)


def test_images_further_down_and_in_a_list_of_parts(tmp_path):
    files = {
        "1/images/a.jpg": b"a",
        "2/images/b.jpg": b"b",
        "2/images/masks/b.png": b"",
        "2/images/masks/c.png": b"",
    }
    folder(tmp_path, files)
    (tmp_path / "1/images/up").symlink_to(tmp_path / "1")
    assert read(tmp_path, list("abc")) == [b"a", b"b", "missing"]
    parts = [tmp_path / "1/images", tmp_path / "2/images", archive(tmp_path / "3.zip", {"d.jpg": b"d"})]
    assert read(parts, list("abcd")) == [b"a", b"b", "missing", b"d"]
    assert read((parts, "file"), ["x"], file=["b.jpg"]) == [b"b"]
    assert read([*parts, folder(tmp_path / "4", {"a.jpg": b"other"})], ["a"])[0].startswith("ambiguous")


@pytest.mark.filterwarnings("error::kitlib.KitWarning")
def test_a_folders_table_has_every_image_and_each_is_found(tmp_path):
    files = {"no/a.jfif": b"a", "no/patient/b.gif": b"b", "yes/c.jpe": b"c", "yes/p/visit/d.jpg": b"d"}
    table = read_table(folder(tmp_path, files), "id", "y")
    assert table.frame.to_dict("list") == {"id": list("abcd"), "y": [0, 0, 1, 1]}
    assert read(tmp_path, table.ids) == list(files.values())
    folder(tmp_path, {"no/masks/a.png": b"", "yes/features.npy": b""})
    with pytest.warns(KitWarning, match=r"files .* left out.*no/masks/a\.png, yes/features\.npy"):
        assert read_table(tmp_path, "id", "y").ids.tolist() == list("abcd")


def test_folders_above_the_classes_are_named(tmp_path):
    folder(tmp_path, {f"{part}/cat/{part}.npy": b"" for part in ("test", "train", "val")})
    with pytest.raises(KitError, match="may be test, train, val"):
        read_table(tmp_path, "id", "y")


def test_images_below_a_flat_set_are_not_lost(tmp_path):
    with pytest.raises(KitError, match=r"more in its subfolders: day2/b\.png"):
        read_table(folder(tmp_path, {"a.png": b"", "day2/b.png": b""}), "id")
