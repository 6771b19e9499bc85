"""What a release stored opens whole, and predicts what it predicted then."""

import shutil

import numpy as np
import pandas as pd
import pytest
import sklearn
from packaging.version import Version

import kitlib as kit
from tests.compatibility.released import CONFIGS, RELEASE, records


@pytest.fixture
def stored(tmp_path, simulate):
    simulate(2)
    return shutil.copytree(RELEASE, tmp_path / "release")


def check(found, name, tolerance=1e-5):
    expected = pd.read_csv(RELEASE / "expected" / f"{name}.csv")
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, rtol=0, atol=tolerance)


def test_records_hold_their_table_and_their_pictures(stored, tmp_path):
    train, test = records(stored)
    table = kit.read_table(stored / "data/train.csv", "image_name", "target", "patient_id")
    pd.testing.assert_frame_equal(train.table.frame.drop(columns="fold"), table.frame, check_dtype=False)
    assert (train.table.task, train.table.group, len(train.files)) == ("binary", "patient_id", 2)
    config = CONFIGS["metadata"].replace(metadata=())
    again = kit.write_records(test.table, stored / "data/jpeg/test", tmp_path / "again", config.size)
    then, now = (next(iter(kit.dataset(one, config, training=False)))[0].numpy() for one in (test, again))
    assert then.std() > 10 and np.abs(then.astype(int) - now).mean() < 1


@pytest.mark.parametrize("name", ["metadata", "classes", "own_backbone"])
def test_a_finished_run_predicts_its_stored_values_again(stored, name):
    run, (train, test) = kit.load_run(stored / "runs" / name), records(stored)
    assert run.complete and len(run.history) == 4
    check(run.oof, f"{name}_oof", 1e-12)
    check(run.test, f"{name}_test", 1e-12)
    check(run.predict(test), f"{name}_test")
    held_out = (run.oof["fold"] == 1).to_numpy()
    fold = kit.open_records(train.files, kit.read_table(train.table.frame[held_out], "image_name"))
    again = run.predict(fold, folds=[1], method="mean").filter(like="pred")
    np.testing.assert_allclose(again, run.oof[held_out].filter(like="pred"), atol=1e-5)


def test_the_call_that_made_a_finished_run_finds_it_done(stored, capsys):
    run = kit.cross_validate(CONFIGS["metadata"], *records(stored), stored / "runs/metadata")
    assert "steps_per_epoch" not in capsys.readouterr().out
    check(run.oof, "metadata_oof", 1e-12)


def test_a_run_stopped_within_a_fold_resumes_to_the_unbroken_result(stored, capsys):
    assert kit.load_run(stored / "runs/stopped").folds_left == [1]
    run = kit.cross_validate(CONFIGS["stopped"], *records(stored), stored / "runs/stopped")
    assert "Resuming after epoch 2." in capsys.readouterr().out
    check(run.oof, "stopped_oof", 1e-4)
    check(run.test, "stopped_test", 1e-4)
    then = pd.read_csv(RELEASE / "expected/stopped_history.csv")
    np.testing.assert_allclose(run.history[["loss", "val_loss"]], then[["loss", "val_loss"]], atol=1e-4)


def test_a_blend_that_holds_a_stack_predicts_again(stored):
    blend = kit.load_blend(stored / "blend")
    assert blend.weights["stack"] > 0
    check(blend.oof, "blend_oof", 1e-12)
    check(blend.test, "blend_test", 1e-12)
    if Version(sklearn.__version__).release < (1, 10):
        check(blend.predict(records(stored)[1]), "blend_test")
    else:  # Trees are fitted again from what is stored, and this version grows others.
        with pytest.raises(kit.KitError, match=r"Use its \.test.*scikit-learn"):
            blend.predict(records(stored)[1])


def test_a_config_opens():
    expected = CONFIGS["stopped"].replace(backbone="tiny")
    assert kit.Config.from_json((RELEASE / "config.json").read_text()) == expected


def test_the_notebooks_folds_are_used(stored):
    shutil.copytree(stored / "records", stored / "work/synthetic/records/16")
    train, _ = kit.workspace(stored / "data", stored / "work").records(16)
    assert train.table.frame["fold"].tolist() == records(stored)[0].table.frame["fold"].tolist()
