import errno
import json
import shutil
from concurrent.futures import wait

import numpy as np
import pytest

import kitlib as kit
from kitlib._files import lock
from kitlib.hardware import machine
from kitlib.store.saver import Saver
from tests.support import LINEAR, folder_of, painted, python, relabelled, rows

# Every kind of state that a checkpoint must carry.
CONFIG = LINEAR.replace(
    epochs=3,
    augment="light",
    dropout=0.3,
    ema=0.9,
    schedule="plateau",
    plateau_patience=1,
    best_epoch=True,
    early_stopping=3,
)


@pytest.fixture(scope="module")
def unbroken(noisy, test, tmp_path_factory):
    kit.setup(simulate=8)
    return kit.cross_validate(
        CONFIG.replace(batch_size=1), noisy, test, out=tmp_path_factory.mktemp("unbroken")
    )


@pytest.fixture
def clock(monkeypatch):
    """The machine's age in hours, which goes up by one with each checkpoint. Each is on disk by then."""
    hours, save = [0], Saver.save

    def slow_save(saver, fold, write, checkpoint=False):
        save(saver, fold, write, checkpoint=checkpoint)
        wait(saver._writes)
        hours[0] += checkpoint

    monkeypatch.setattr(Saver, "save", slow_save)
    monkeypatch.setattr(machine, "seconds_used", lambda: 3600 * hours[0])
    return hours


@pytest.fixture
def go(fit, noisy, test, simulate):
    simulate(8)
    return lambda out="run", **options: fit(CONFIG.replace(batch_size=1), noisy, test, out=out, **options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def same(run, other):
    return all(
        (run.path / name).read_bytes() == (other.path / name).read_bytes() for name in ("oof.csv", "test.csv")
    )


def test_hours_stop_a_run_that_then_resumes_without_training_anything_twice(go, clock, unbroken):
    stopped = go(hours=4.5)
    assert (stopped.complete, stopped.folds_left, len(stopped.history)) == (False, [1], 5)
    assert "fold 1 (2 of 3 epochs done)" in repr(stopped) and "resume_from" in repr(stopped)
    assert not (stopped.path / "oof.csv").exists()
    for refused in (
        lambda: stopped.score,
        lambda: kit.blend([stopped, unbroken]),
    ):
        with pytest.raises(kit.KitError, match="not complete"):
            refused()
    assert go("another", hours=4.5).history.empty  # The clock is the machine's, not the call's.
    resumed = go()
    assert clock == [6] and same(resumed, unbroken)
    assert go().complete and clock == [6]


def test_an_epoch_that_would_end_past_the_limit_is_not_begun(go, clock, monkeypatch):
    from kitlib.engine import loop

    def slow_epoch(*arguments, original=loop.train_epoch):
        state, row = original(*arguments)
        return state, {**row, "seconds": 3600.0}

    monkeypatch.setattr(loop, "train_epoch", slow_epoch)
    assert len(go(hours=2.9).history) == 2 and clock == [2]


def test_resume_from_a_read_only_output_on_other_hardware(go, clock, unbroken, simulate, capsys):
    earlier = go("earlier", hours=1.5)
    before = contents(earlier.path)
    for path in before:
        path.chmod(0o444)
    simulate(3)
    with pytest.raises(kit.KitError, match="global batch of 8"):
        go("refused", resume_from=earlier.path)
    simulate(1)
    resumed = go("later", resume_from=earlier.path)
    assert "global batch of 8: 8 for each of 1" in capsys.readouterr().out
    assert clock == [6] and contents(earlier.path) == before
    np.testing.assert_allclose(resumed.oof["pred"], unbroken.oof["pred"], atol=1e-4)


def test_parts_merge_into_the_whole(go, unbroken, fit, noisy, test, tmp_path):
    parts = [go(f"part{fold}", folds=[fold]) for fold in (0, 1)]
    assert not parts[0].complete and set(parts[0].oof["fold"]) == {0}
    with pytest.warns(kit.KitWarning, match=r"fold\(s\) 0 alone"):
        _ = parts[0].test
    assert same(kit.merge_runs([parts[0], parts[1].path], tmp_path / "merged"), unbroken)
    larger = fit(CONFIG.replace(batch_size=2), noisy, test, out="larger", folds=[1])
    with pytest.raises(kit.KitError, match="the global batch: 16 -> 8"):
        kit.merge_runs([parts[0], larger], tmp_path / "mixed")
    with pytest.raises(kit.KitError, match=r"some of these: \[0, 1\]"):
        go(folds=[2])
    listed = kit.list_runs(tmp_path).set_index("run")
    assert listed.index[0] == "merged" and listed["score"].notna().all()
    assert listed["score"]["merged"] == unbroken.score
    assert listed["batch_size"].to_dict() == {"merged": 1, "part0": 1, "part1": 1, "larger": 2}
    assert "epochs" not in listed and "1 fold(s) left" in listed["note"]["part0"]


def test_a_changed_run_is_refused_with_the_difference(unbroken, noisy, train, test, simulate):
    simulate(8)
    frame, config, before = noisy.table.frame, CONFIG.replace(batch_size=1), contents(unbroken.path)
    changes = {
        "epochs: 3 -> 4": (config.replace(epochs=4), noisy, test),
        "98 rows have other folds": (config, relabelled(noisy, fold=1 - frame["fold"]), test),
        f"1 rows have other labels .{noisy.ids[1]}": (
            config,
            relabelled(noisy, target=frame["target"] | (frame.index == 1)),
            test,
        ),
        "98 rows have other images": (config, train, test),
        "test: left out": (config, noisy, None),
    }
    for message, arguments in changes.items():
        with pytest.raises(kit.KitError, match=message):
            kit.cross_validate(*arguments, out=unbroken.path)
    assert contents(unbroken.path) == before


def test_someone_elses_results_are_not_overwritten(go, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/oof.csv").write_text("mine")
    with pytest.raises(kit.KitError, match=r"already holds oof\.csv"):
        go()


def test_a_live_writer_blocks_and_a_copy_of_its_lock_does_not(go, unbroken, tmp_path):
    shutil.copytree(unbroken.path, tmp_path / "run")
    with lock(tmp_path / "run"):
        shutil.copytree(tmp_path / "run", tmp_path / "copy")
        with pytest.raises(kit.KitError, match="Another running process"):
            go()
        assert go("copy").complete
    assert go().complete


def test_a_damaged_checkpoint_falls_back_to_the_one_before(go, clock, unbroken):
    newest = go(hours=1.5).path / "fold_0/checkpoint_000002.npz"
    damaged = bytearray(newest.read_bytes())
    damaged[damaged.index(b"state_0.npy") + 165] ^= 1
    newest.write_bytes(damaged)
    with pytest.warns(kit.KitWarning, match="checkpoint_000002.*damaged"):
        assert same(go(), unbroken)
    assert clock == [7]


def test_a_full_disk_is_explained_and_the_earlier_state_survives(go, clock, unbroken, monkeypatch):
    before = contents(go(hours=0.5).path / "fold_0")

    def no_space(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(np.lib.format, "write_array", no_space)
        with pytest.raises(kit.KitError, match="disk is full"):
            go()
    assert contents(next(iter(before)).parent) == before
    assert same(go(), unbroken)


@pytest.mark.slow
@pytest.mark.usefixtures("no_shared_cache")
@pytest.mark.program
def test_ten_kills_change_no_byte_and_a_resumed_run_does_not_compile_again(tmp_path):
    records = painted(rows(64), tmp_path, noise=60)
    lines = python("-m", "tests.store.killed_run", folder_of(records), tmp_path).splitlines()
    attempts = json.loads(lines[-1])
    assert [attempt["exit"] for attempt in attempts] == [-9] * 10 + [0]
    assert sum(attempt["half_written"] for attempt in attempts) >= 3
    assert len({attempt["epochs"] for attempt in attempts}) >= 6
    assert (tmp_path / "killed/oof.csv").read_bytes() == (tmp_path / "unbroken/oof.csv").read_bytes()
    assert lines.count("compiled training_step") == 1  # By the unbroken run, which lies beside the other.
