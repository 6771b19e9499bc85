"""From a member to a code competition's submission."""

import shutil
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import kitlib as kit
from kitlib import _bootstrap
from kitlib.__main__ import main
from kitlib.engine.inference import Inference
from kitlib.members import fold_models
from kitlib.notebook import shipping
from tests.support import LINEAR

LAYOUT = {"id": "id", "target": "y", "test_images": "to_score", "test": "rows.csv"}
CODE = "def crop(image):\n    return image.crop((2, 2, 14, 14))\n"


def paint(folder, ids, levels):
    folder.mkdir(parents=True, exist_ok=True)
    for id, level in zip(ids, levels, strict=True):
        Image.new("RGB", (16, 16), (level,) * 3).save(folder / f"{id}.png")


def show(data, ids, levels):
    paint(data / "to_score", ids, levels)
    pd.DataFrame({"id": ids}).to_csv(data / "rows.csv", index=False)
    pd.DataFrame({"id": ids, "y": 0.5}).to_csv(data / "sample_submission.csv", index=False)


@pytest.fixture
def data(tmp_path, simulate):
    simulate(1)
    ids = [f"a{number}" for number in range(48)]
    paint(tmp_path / "data/train", ids, [60, 200] * 24)
    pd.DataFrame({"id": ids, "y": [0, 1] * 24, "fold": [0, 0, 1, 1] * 12}).to_csv(
        tmp_path / "data/train.csv", index=False
    )
    show(tmp_path / "data", [f"t{number}" for number in range(24)], [61, 199] * 12)
    return tmp_path / "data"


def space_of(data):
    return kit.workspace(data, data.parent / "work", **LAYOUT)


def trained(data, kind="run"):
    space = space_of(data)
    fit = {"run": kit.cross_validate, "probe": kit.probe, "final": kit.fit_all}[kind]
    return fit(LINEAR.replace(epochs=6), *space.records(16), space.folder / "runs" / kind)


@pytest.mark.parametrize("kind", ["run", "probe"])
def test_stored_predictions_serve_only_for_the_same_pixels(kind, data, monkeypatch, capsys):
    monkeypatch.setattr(fold_models, "_REHEARSED", 16)
    member = trained(data, kind)
    pd.testing.assert_frame_equal(space_of(data).predict(member), member.test, check_exact=True)
    assert "predicted these very pixels" in capsys.readouterr().out
    paint(data / "to_score", ["t22"], [199])  # It is not among the rows that are rehearsed.
    assert space_of(data).predict(member)["pred"].round().tolist() == [0, 1] * 11 + [1, 1]


def test_the_models_run_even_where_the_stored_predictions_serve(data, monkeypatch):
    monkeypatch.setattr(fold_models, "_REHEARSED", 16)
    run = trained(data)
    monkeypatch.setattr(
        Inference, "predictor", lambda _, table, *more: lambda images: np.ones((2, len(table), 1))
    )
    assert set(space_of(data).predict(run)["pred"]) == {1}


@pytest.mark.parametrize("kind", ["run", "probe", "final"])
def test_the_command_needs_only_the_member_and_the_folder(kind, data, tmp_path):
    saved = kit.blend([trained(data, kind)], method="mean", weights="equal").save(tmp_path / "out/entry")
    shutil.rmtree(tmp_path / "work")
    moved = data.rename(tmp_path / "renamed")
    show(moved, ["h1", "h0", "h2"], [199, 61, 199])
    main(["predict", str(saved.parent), str(moved), "--out", str(tmp_path / "s.csv"), "--hours", "1"])
    assert pd.read_csv(tmp_path / "s.csv").round().to_numpy().tolist() == [["h1", 1], ["h0", 0], ["h2", 1]]
    with pytest.raises(SystemExit, match="too little time"):
        main(["predict", str(saved), str(moved), "--out", str(tmp_path / "late.csv"), "--hours", "1e-5"])
    assert not (tmp_path / "late.csv").exists()


def test_a_function_of_the_users_is_asked_for_on_the_stub_too(data, tmp_path):
    (code := tmp_path / "mine.py").write_text(CODE)
    exec(compile(CODE, code, "exec"), names := {})
    space = space_of(data)
    run = kit.cross_validate(LINEAR, *space.records(16, preprocess=names["crop"]), tmp_path / "run")
    with pytest.raises(kit.KitError, match="preprocess=crop"):
        space.predict(run)
    command = ["predict", str(run.path), str(data), "--out", str(tmp_path / "s.csv")]
    with pytest.raises(SystemExit, match=r"your function crop.*--code"):
        main(command)
    main([*command, "--code", str(code)])
    np.testing.assert_allclose(pd.read_csv(tmp_path / "s.csv")["y"], run.test["pred"], atol=1e-6)


def test_notebook_04_finds_the_commands_entry_a_probe_and_a_fit_with_their_layout(
    data, tmp_path, monkeypatch
):
    inputs = tmp_path / "kaggle/input"
    probe, final = trained(data, "probe"), trained(data, "final")
    shutil.copytree(data, inputs / "competition")
    monkeypatch.setenv("KITLIB_KAGGLE_ROOT", str(inputs.parent))

    def found(place, member):
        shutil.rmtree(inputs / "output", ignore_errors=True)
        member.save(inputs / "output" / place)
        space = kit.workspace("auto", tmp_path / "new")
        assert space.test_images == inputs / "competition/to_score"
        runs = space.runs()
        return space.with_entry(runs[0] if runs else None).checksum

    assert found("baseline/entry", probe) == found("entry", probe) == found("runs/a", probe) == probe.checksum
    assert found("member", final) == final.checksum


def test_a_shipment_holds_kitlib_the_member_and_wheels_that_import_without_pip(
    data, tmp_path, monkeypatch, capsys
):
    (index := tmp_path / "index").mkdir()
    with zipfile.ZipFile(index / "decoder_of_tests-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("decoder_of_tests.py", "ANSWER = 42")
        about = "decoder_of_tests-1.dist-info"
        wheel.writestr(f"{about}/METADATA", "Metadata-Version: 2.1\nName: decoder-of-tests\nVersion: 1\n")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    pytest.importorskip("pip")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))
    monkeypatch.setattr(shipping, "packages_for", lambda data: ["decoder-of-tests"])
    probe = trained(data, "probe")
    out = space_of(data).pack(probe, tmp_path / "shipment")
    assert "needs decoder-of-tests, which Kaggle's GPU image lacks" in capsys.readouterr().out
    assert (out / "kitlib/__main__.py").is_file() and kit.load_blend(
        out / "member"
    ).checksum == probe.checksum
    monkeypatch.setattr(sys, "path", list(sys.path))
    _bootstrap.use_wheels(out / _bootstrap.WHEELS)
    assert __import__("decoder_of_tests").ANSWER == 42


def test_the_plain_recipe_is_suited_to_the_data_but_edits_stay(data):
    plain = kit.Config(backbone="efficientnet_b0", learning_rate=3e-4, augment="reference", tta=4)
    space = space_of(data)
    assert (space.suit(plain).tta, space.suit(plain).augment.flip_vertical) == (2, False)
    assert space.suit(plain.replace(tta=8)).tta == 8
    assert space.hours == 11.5
