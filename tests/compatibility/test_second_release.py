"""What the second release stored opens whole, predicts what it predicted then, and resumes."""

import json
import shutil

import pandas as pd
import pytest
import sklearn
from packaging.version import Version

import kitlib as kit
from tests.compatibility import second
from tests.compatibility.second import CONFIGS, RELEASE, call


@pytest.fixture
def stored(tmp_path, simulate, monkeypatch):
    simulate(2)
    monkeypatch.chdir(folder := shutil.copytree(RELEASE, tmp_path / "release"))
    return folder


def check(found, name, tolerance=1e-5):
    expected = pd.read_csv(RELEASE / "expected" / f"{name}.csv")
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, rtol=0, atol=tolerance)


def hidden(name):
    frame = pd.read_csv("data/test.csv")
    case = "lesion" if "cases" in name else None
    return kit.read_table(frame.assign(lesion=frame["patient_id"]), "image_name", case=case)


@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "stopped"])
def test_a_finished_run_predicts_its_stored_values_again_and_is_found_done(stored, name, capsys):
    run = kit.load_run(f"runs/{name}")
    check(run.oof, f"{name}_oof", 1e-12)
    check(run.test, f"{name}_test", 1e-12)
    assert run.score == run.scores.set_index("fold")["score"]["pooled"]
    records = kit.open_records("records/test", hidden(name))
    check(run.predict(records), f"{name}_test")
    if name != "translated":  # That call needs PyTorch.
        for _ in range(2):  # The first makes it a run of today's format.
            check(call(name, stored).oof, f"{name}_oof", 1e-12)
        assert "steps_per_epoch" not in capsys.readouterr().out


def test_its_functions_are_known_by_what_it_stored(stored, monkeypatch):
    run = kit.load_run("runs/own_functions")
    assert kit.Config.from_json((RELEASE / "config.json").read_text()) == run.config == CONFIGS[run.name]
    assert len(run.predict(hidden(""), "data/jpeg/test", preprocess=second.trim)) == 24
    monkeypatch.setattr(second.Settings, "power", 3)
    monkeypatch.setattr(second.Settings, "border", 2)
    with pytest.raises(kit.KitError, match="loss: powered"):
        call("own_functions", stored)
    with pytest.raises(kit.KitError, match="another version"):
        run.predict(hidden(""), "data/jpeg/test", preprocess=second.trim)
    with pytest.raises(kit.KitError, match="starting weights"):
        call("tuned", stored, CONFIGS["tuned"].replace(weights="runs/cases"))


def test_a_half_done_fold_resumes_to_the_unbroken_result(stored, capsys):
    run = call("stopped", stored)
    assert "Resuming after epoch 2." in capsys.readouterr().out
    check(run.oof, "stopped_oof", 1e-4)
    check(run.test, "stopped_test", 1e-4)


def test_its_class_weights_keep_the_meaning_that_they_had(stored):
    manifest = json.loads((path := stored / "runs/stopped/run.json").read_text())
    manifest["targets"]["classes"] = ["1", "2"]
    path.write_text(json.dumps(manifest))
    assert kit.load_run("runs/stopped").config.class_weights == {"2": 3}


def test_a_run_that_it_set_aside_when_it_was_killed_comes_back(stored):
    shutil.move("runs/ages", "aside")
    shutil.copytree("aside", "runs/ages/.replaced")
    check(kit.load_run("runs/ages").oof, "ages_oof", 1e-12)
    assert call("ages", stored).path == stored / "runs/ages"


@pytest.mark.parametrize("name", ["blend", "blend_own_metric", "blend_cases"])
def test_a_blend_predicts_again(stored, name):
    blend = kit.load_blend(name)
    check(blend.oof, f"{name}_oof", 1e-12)
    check(blend.test, f"{name}_test", 1e-12)
    if name != "blend" or Version(sklearn.__version__).release < (1, 10):  # Later ones grow other trees.
        check(blend.predict(kit.open_records("records/test", hidden(name))), f"{name}_test")


def test_the_notebooks_choices_are_used(stored):
    assert kit.workspace(stored / "data", stored / "work").size == 16
