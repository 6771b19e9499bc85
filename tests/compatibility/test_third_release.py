"""What the third release stored opens whole, predicts what it predicted then, and resumes."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kitlib as kit
from kitlib.entry import proposing
from tests.compatibility import third
from tests.compatibility.third import PROBES, RELEASE, RUNS, STOPPED, call_baseline, call_run, records_for

BLENDS = sorted(folder.name for folder in (RELEASE / "blends").iterdir())
# No code is stored, so these are loaded with the parts that they were made with.
OWN_PARTS = {
    "probes/estimator": {"estimator": third.ESTIMATOR},
    "blends/ranks": {"estimator": third.ESTIMATOR},
    "blends/own_stack": {"estimator": third.ESTIMATOR, "features": third.width_by_score},
}


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, simulate, monkeypatch):
    simulate(2)
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "release"))


def check(found, name, tolerance=1e-5):
    expected = pd.read_csv(RELEASE / "expected" / f"{name}.csv")
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, rtol=0, atol=tolerance)


def check_member(member, name, tolerance=1e-12):
    check(member.test, f"{name}_test", tolerance)
    if name != "runs/all_rows":
        check(member.oof, f"{name}_oof", tolerance)


def test_records_keep_their_slots_and_weights():
    train, test = records_for("slots")
    assert (train.table.case, train.table.slot, train.table.weight) == ("lesion", "view", "w")
    assert (test.table.case, test.table.slot, test.table.weight) == ("lesion", "view", None)
    table = kit.read_table("data/train.csv", "image_name", "target", "patient_id", weight="w")
    pd.testing.assert_frame_equal(train.table.frame.drop(columns="fold"), table.frame, check_dtype=False)


def test_records_keep_their_bands_and_their_range_for_new_files():
    train, test = records_for("bands")
    run = kit.load_run("runs/bands")
    check(run.predict(test.table, "data/bands/test"), "runs/bands_test", 1e-3)
    again = kit.write_records(test.table, "data/bands/test", "again", 16, bands=(3, 1, 2), value_range=train)
    check(run.predict(again), "runs/bands_test", 1e-3)


def test_a_config_opens():
    assert kit.Config.from_json(Path("config.json").read_text()) == RUNS["own_head"]


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_predicts_its_stored_values_again_and_is_found_done(name, capsys):
    run = kit.load_run(f"runs/{name}")
    assert run.complete
    check_member(run, f"runs/{name}")
    check(run.predict(records_for(name)[1]), f"runs/{name}_test")
    if name != "translated":  # That call needs PyTorch.
        for _ in range(2):  # The first may bring it to today's format.
            check_member(call_run(name), f"runs/{name}")
        assert "steps_per_epoch" not in capsys.readouterr().out


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_resumes_to_the_unbroken_result(name, capsys):
    assert not kit.load_run(f"stopped/{name}").complete
    run = call_run(name, "stopped")
    said = capsys.readouterr().out
    assert "Resuming after epoch 1." in said and "epoch 1/" not in said
    check_member(run, f"runs/{name}", 1e-4)


@pytest.mark.parametrize(
    "folder", [*(f"probes/{name}" for name in PROBES), *(f"blends/{name}" for name in BLENDS)]
)
@pytest.mark.filterwarnings("ignore:This .* ranks the 12 rows against each other")
def test_a_saved_member_predicts_again_and_can_be_saved_anew(folder):
    parts = OWN_PARTS.get(folder, {})
    test = records_for(Path(folder).name)[1]
    member = kit.load_blend(folder, **parts)
    for opened in (member, kit.load_blend(member.save("saved_anew"), **parts)):
        check_member(opened, folder, 1e-5 if parts else 1e-12)  # An estimator is fitted again, in float32.
        check(opened.predict(test), f"{folder}_test", 1e-4)


def test_a_stored_probe_still_starts_the_run_that_it_started():
    config = RUNS["from_probe"].replace(weights=kit.load_blend("probes/linear"))
    check_member(kit.cross_validate(config, *records_for("plain"), "anew"), "runs/from_probe", 1e-4)


@pytest.mark.parametrize("name", ["finished", "half_done"])
def test_a_baselines_entry_predicts_again(name):
    entry = kit.load_blend(f"baselines/{name}/entry")
    check_member(entry, f"baselines/{name}")
    check(entry.predict(records_for("plain")[1]), f"baselines/{name}_test", 1e-4)


def take_up(name):
    """The same call again. Its probes lose their kept features, so that one which is made again shows."""
    out = Path("baselines", name)
    kept = list(out.glob("probe_*/features"))
    assert kept
    for folder in kept:
        shutil.rmtree(folder)
    entry = call_baseline(name)
    assert [folder for folder in kept if folder.exists()] == []
    check_member(kit.load_blend(out / "earlier_1/entry"), f"baselines/{name}")
    np.testing.assert_allclose(pd.read_csv(out / "submission.csv").iloc[:, 1], entry.test["pred"], atol=1e-6)
    return pd.read_csv(out / "trials.csv").set_index("trial")


@pytest.fixture
def nothing_new(monkeypatch):
    """The search stops at the first trial that the release had not begun."""

    def propose(problem, results, *arguments):
        trial = proposing.propose(problem, results, *arguments)
        return trial if any(result.trial == trial for result in results) else None

    monkeypatch.setattr("kitlib.entry.baseline.propose", propose)


def test_a_finished_baseline_is_found_done(nothing_new, capsys):
    trials = take_up("finished")
    assert list(trials.index) == ["probe_16px", "probe_16px_4views", "fine_tuned"]
    assert "steps_per_epoch" not in capsys.readouterr().out


def test_a_half_done_baseline_goes_on_from_where_it_was_killed(nothing_new, capsys):
    assert take_up("half_done")["folds"].to_dict() == {"probe_16px": "0 1", "fine_tuned": "0 1"}
    assert "Resuming after epoch 1." in capsys.readouterr().out
    resumed = kit.load_run("baselines/half_done/fine_tuned")
    unbroken = kit.load_run("baselines/finished/fine_tuned")
    losses = [run.history.query("fold == 0")["loss"] for run in (resumed, unbroken)]
    np.testing.assert_allclose(*losses, rtol=1e-3)
