"""Good work is not lost, and bad work is not trusted."""

import json
import os
import shutil
import threading

import pandas as pd
import pytest

import kitlib as kit
from kitlib.engine import compile_cache
from kitlib.hardware import machine
from kitlib.store.fold import FoldFolder, remove
from tests.compatibility.released import RELEASE
from tests.support import LINEAR, relabelled


@pytest.fixture
def done(fit, noisy):
    return fit(LINEAR, noisy, out="run")


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 100)])
def test_a_fold_that_lost_its_weights_is_trained_again(done, fit, noisy, damage):
    damage(done.path / "fold_1/weights.npz")
    assert kit.load_run(done.path).folds_left == [1]
    with pytest.warns(kit.KitWarning, match="trained again"):
        assert fit(LINEAR, noisy, out="run").oof.equals(done.oof)


@pytest.mark.parametrize(
    "files", [["fold.json", "weights.npz", "predictions.npz"], ["weights.npz"], ["predictions.npz"]]
)
@pytest.mark.parametrize("whose", ["another fold", "another run"])
def test_anothers_files_are_refused_and_the_remedy_works(done, fit, noisy, files, whose):
    other = (
        done.path / "fold_0"
        if whose == "another fold"
        else fit(LINEAR.replace(seed=1), noisy).path / "fold_1"
    )
    for name in files:
        shutil.copy(other / name, done.path / "fold_1")
    with pytest.raises(kit.KitError, match="of another fold or run") as refusal:
        kit.load_run(done.path)
    if "Delete that file" in str(refusal.value):
        (done.path / "fold_1/predictions.npz").unlink()
    else:
        shutil.rmtree(done.path / "fold_1")
    assert fit(LINEAR, noisy, out="run").oof.equals(done.oof)


def test_another_folds_files_are_refused_in_a_released_run_too(tmp_path):
    run = shutil.copytree(RELEASE / "runs/classes", tmp_path / "run")
    shutil.copytree(run / "fold_0", run / "fold_1", dirs_exist_ok=True)
    with pytest.raises(kit.KitError, match="of another fold"):
        kit.load_run(run)


def test_another_folds_checkpoint_is_not_resumed(done, fit, noisy, tmp_path):
    def stop(row):
        raise InterruptedError

    with pytest.raises(InterruptedError):
        fit(LINEAR, noisy, out="stopped", callbacks=[stop])
    shutil.copytree(tmp_path / "stopped/fold_0", tmp_path / "stopped/fold_1")
    with pytest.warns(kit.KitWarning, match="of another fold"):
        assert fit(LINEAR, noisy, out="stopped").oof.equals(done.oof)


@pytest.mark.parametrize("name", ["run.json", "table.json", "fold_0/fold.json"])
def test_damaged_json_is_a_kit_error_whatever_key_is_lost(tmp_path, name):
    path = shutil.copytree(RELEASE / "runs/classes", tmp_path / "run") / name
    whole = json.loads(path.read_text())
    lacking = [json.dumps({key: whole[key] for key in whole.keys() - {lost}}) for lost in whole]
    for text in [*lacking, "[" * 100_000 + "]" * 100_000, "", "null"]:
        path.write_text(text)
        with pytest.raises(kit.KitError, match=path.name):
            kit.load_run(tmp_path / "run")


def test_a_deleted_file_is_emptied_first_for_drives_trash(tmp_path):
    (tmp_path / "checkpoint").write_bytes(b"large")
    with (tmp_path / "checkpoint").open("rb") as trash:
        remove(tmp_path / "checkpoint")
        assert trash.read() == b"" and not list(tmp_path.iterdir())


def test_training_goes_on_while_a_checkpoint_is_written(done, fit, noisy, monkeypatch):
    last_epoch, save, overlapped = threading.Event(), FoldFolder.save_checkpoint, []

    def slow_disk(*arguments):
        overlapped.append(last_epoch.wait(60))
        save(*arguments)

    monkeypatch.setattr(FoldFolder, "save_checkpoint", slow_disk)
    run = fit(
        LINEAR, noisy, callbacks=[lambda row: (row["fold"], row["epoch"]) == (1, 2) and last_epoch.set()]
    )
    assert overlapped and all(overlapped) and run.oof.equals(done.oof)


def test_an_old_machine_says_so_and_its_advice_works(fit, noisy, monkeypatch, capsys):
    monkeypatch.setattr(machine, "seconds_used", lambda: 3600 * 10)
    assert fit(LINEAR, noisy, out="run", hours=8.5).history.empty
    said = capsys.readouterr().out
    assert "10.0 hours ago" in said and "raise `hours`" in said and "same call again" not in said
    assert fit(LINEAR, noisy, out="run", hours=11).complete


def test_output_paths_are_checked_as_input_paths_are(noisy, simulate, tmp_path, monkeypatch):
    simulate(1)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert kit.cross_validate(LINEAR, noisy, out="~/runs/a").path == tmp_path / "runs/a"
    assert (
        kit.merge_runs(["~/runs/a"], "~/runs/b").path == kit.load_run("~/runs/b").path == tmp_path / "runs/b"
    )
    for call in (
        lambda out: kit.cross_validate(LINEAR, noisy, out=out),
        lambda out: kit.merge_runs(["~/runs/a"], out),
    ):
        with pytest.raises(kit.KitError, match="local files only"):
            call("gs://bucket/run")


def test_the_history_file_holds_no_text_that_could_run_as_a_formula(fit, noisy):
    hostile = relabelled(noisy, "=1+1", **{"=1+1": noisy.table.frame["diagnosis"].radd("=")})
    history = pd.read_csv(fit(LINEAR, hostile, out="=cmd", folds=[0]).path / "history.csv")
    assert all(name.isidentifier() for name in history) and {kind.kind for kind in history.dtypes} == {
        "i",
        "f",
    }


@pytest.mark.usefixtures("no_shared_cache")
def test_runs_of_a_folder_share_compiled_steps_and_a_cut_one_is_replaced(fit, noisy, tmp_path, monkeypatch):
    import jax

    def trial(rate):
        compile_cache._compiled.clear()  # As in a new process.
        jax.clear_caches()
        hits.clear()
        fit(LINEAR.replace(learning_rate=rate, epochs=1), noisy, folds=[0])
        return hits.count("/jax/compilation_cache/cache_hits")

    hits = []
    jax.monitoring.register_event_listener(lambda event, **_: hits.append(event))
    assert (trial(0.1), trial(0.2)) == (0, 2)
    (entry,) = (tmp_path / "compiled_steps").glob("jit_training_step*-cache")
    os.truncate(entry, 100)
    assert (trial(0.3), trial(0.4)) == (1, 2)
