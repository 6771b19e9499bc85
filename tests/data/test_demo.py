import pandas as pd
import pytest
from PIL import Image

import kitlib as kit
from kitlib import KitError, demo_data, make_folds, read_table

SMALL = {"rows": 40, "test_rows": 3, "size": 16}


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_it_is_laid_out_as_a_competition_and_called_synthetic(tmp_path):
    data = demo_data(tmp_path, rows=150, test_rows=7, size=16)
    train, test, sample = (
        pd.read_csv(data / f"{name}.csv") for name in ("train", "test", "sample_submission")
    )
    assert list(test) == ["image_name", "patient_id", "sex", "age_approx", "anatom_site_general_challenge"]
    assert list(train) == [*test, "diagnosis", "benign_malignant", "target"]
    assert (len(train), train["target"].sum(), len(test)) == (150, 15, 7)
    assert train["target"].eq(train["diagnosis"] == "melanoma").all()
    assert train["patient_id"].duplicated().any()
    assert not set(train["patient_id"]) & set(test["patient_id"])
    assert sample["image_name"].equals(test["image_name"])
    for part, frame in (("train", train), ("test", test)):
        assert {file.stem for file in (data / "jpeg" / part).iterdir()} == set(frame["image_name"])
    with Image.open(data / "jpeg/test" / f"{test['image_name'][0]}.jpg") as image:
        assert (image.size, image.mode) == ((16, 16), "RGB")
    assert "synthetic" in (data / "README.md").read_text()


def test_the_seed_decides_every_byte_and_new_settings_leave_nothing_old(tmp_path):
    first = contents(demo_data(tmp_path / "a", **SMALL))
    assert contents(demo_data(tmp_path / "b", **SMALL, seed=1)) != first
    assert contents(demo_data(tmp_path / "b", **SMALL)) == first


def test_a_repeated_call_writes_only_if_something_is_missing(tmp_path):
    before = contents(demo_data(tmp_path, **SMALL))
    picture = next(tmp_path.glob("jpeg/train/*"))
    written = picture.stat().st_mtime_ns
    demo_data(tmp_path, **SMALL)
    assert picture.stat().st_mtime_ns == written
    picture.unlink()
    assert contents(demo_data(tmp_path, **SMALL)) == before


def test_a_small_set_still_has_five_folds(tmp_path):
    table = read_table(demo_data(tmp_path, **SMALL) / "train.csv", "image_name", "target", "patient_id")
    assert make_folds(table).frame.groupby("fold")["target"].sum().tolist() == [2] * 5


def test_it_never_replaces_real_data(tmp_path):
    (tmp_path / "train.csv").write_text("mine")
    with pytest.raises(KitError, match=r"already holds train\.csv"):
        demo_data(tmp_path, **SMALL)
    assert (tmp_path / "train.csv").read_text() == "mine"


def test_the_audit_finds_the_planted_copy_and_nothing_else(tmp_path):
    data = kit.demo_data(tmp_path / "data", rows=400, test_rows=1, size=64)
    table = kit.read_table(data / "train.csv", "image_name", "target", "patient_id")
    report = kit.audit(
        kit.write_records(kit.make_folds(table), data / "jpeg/train", tmp_path / "records", 64)
    )
    assert len(report.duplicates) == 1 and report.ok
