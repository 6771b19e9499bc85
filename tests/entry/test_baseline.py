import runpy
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import kitlib as kit
from kitlib.__main__ import main
from kitlib.entry import choices, combining, running
from kitlib.entry.decisions import Decisions
from kitlib.hardware import clock, machine
from kitlib.hardware.memory import OutOfMemory
from kitlib.notebook import command as folder_command
from kitlib.runs.probing import linear
from kitlib.scoring import intervals
from kitlib.store.saver import Saver
from tests.checks.checks import CHECKS, Entry, Subject
from tests.checks.pictures import both_sets
from tests.checks.problems import Problem
from tests.members.fakes import FakeRun
from tests.support import LINEAR, TINY, images_of, mean_colour, painted, play, python, rows

TUNED = {"epochs": 2, "batch_size": 8, "learning_rate": 0.1, "augment": "none"}


@pytest.fixture(autouse=True)
def _quickly(simulate, monkeypatch):
    simulate(1)
    monkeypatch.setattr(intervals, "RESAMPLES", 50)


@pytest.fixture
def weak_probe(monkeypatch):
    """A probe that leaves much to learn, which calibrating does not make up for."""
    monkeypatch.setattr(linear, "_PENALTIES", [1e5])
    monkeypatch.setattr(combining, "calibrate", lambda member: member)


@pytest.fixture
def folder(noisy, tmp_path):
    """A competition whose `diagnosis` gives the label away, and whose `age` does not."""
    test = rows(12, "test")
    shutil.copytree(images_of(noisy), tmp_path / "data/train")
    shutil.copytree(images_of(painted(test, tmp_path, labelled=False)), tmp_path / "data/test")
    for name, frame in (("train", rows(98)), ("test", test.drop(columns="target"))):
        frame = frame.drop(columns="fold").assign(age=frame["serial"] // 3 % 7)
        frame.to_csv(tmp_path / f"data/{name}.csv", index=False)
    test[["image_name"]].assign(target=0).to_csv(tmp_path / "data/sample_submission.csv", index=False)
    return tmp_path / "data"


def command(folder, *more):
    known = ["--id", "image_name", "--target", "target", "--group", "patient_id", "--backbone", "tiny"]
    main(["baseline", str(folder), *known, "--out", str(folder.parent / "out"), *more])


@pytest.mark.slow
@pytest.mark.program
def test_the_command_its_script_and_its_saved_entry_give_one_submission(folder, capsys, monkeypatch):
    play(monkeypatch, {"size": 224})
    command(folder, "--metric", "f1")
    out, said = folder.parent / "out", capsys.readouterr().out
    assert "Columns beside the images: age." in said
    assert all(f"{stage}: held-out f1" in said for stage in ("probe_128px", "probe_224px"))
    submission = (out / "submission.csv").read_text()
    assert pd.read_csv(out / "submission.csv")["target"].tolist() == rows(12)["target"].tolist()

    moved, expected = shutil.move(out / "entry", folder.parent / "moved"), folder.parent / "expected.csv"
    (out / "submission.csv").unlink()
    elsewhere = folder.parent / "elsewhere"
    shutil.copytree(folder, elsewhere / "data")
    out = shutil.move(out, elsewhere / "out")
    script = (out / "recipe.py").read_text()
    assert "kit.read_table(" in script and str(folder.parent) not in script
    runpy.run_path(str(out / "recipe.py"))
    assert (out / "submission.csv").read_text() == submission
    assert kit.load_blend(out / "entry").table.layout == kit.load_blend(moved).table.layout
    shutil.rmtree(out)
    program = f"""import kitlib as kit
entry = kit.load_blend({str(moved)!r})
found = entry.predict(kit.read_table({str(folder / "test.csv")!r}, "image_name"), {str(folder / "test")!r})
assert abs(found["pred"] - entry.test["pred"]).max() < 1e-5
kit.write_submission(found, {str(folder / "sample_submission.csv")!r}, {str(expected)!r})"""
    python("-c", program)
    assert expected.read_text() == submission


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--target", "label"], "no column 'label'"),
        (["--metric", "best"], "best"),
        (["--task", "regression", "--metric", "auc"], "does not suit"),
        (["--hours", "0.0001"], "too little time"),
        (["--hours", "0.005", "--backbone", "timm:resnet18"], "too little time"),
        (["--backbone", "tinny"], "tinny"),
        (["--backbone", "tinny", "huge"], "None of the backbones"),
    ],
)
def test_bad_input_is_refused_before_records_are_written(more, message, folder):
    with pytest.raises(SystemExit, match=f"KitError: .*{message}"):
        command(folder, *more)
    assert not list(folder.parent.glob("out/**/*.tfrec"))


def test_a_missing_file_or_row_of_the_sample_is_named(folder):
    (folder / "sample_submission.csv").write_text("image_name,target\nunknown,0\n")
    with pytest.raises(SystemExit, match="unknown"):
        command(folder)
    (folder / "train.csv").unlink()
    with pytest.raises(SystemExit, match=r"no training table\. Name it with --train"):
        command(folder)


def test_a_kernel_trial_is_taken_up_and_made_again_by_the_script(tmp_path, monkeypatch):
    train, test = both_sets(problem := Problem("multiclass", cases=True), tmp_path)
    out = tmp_path / "out"
    play(monkeypatch, {"estimator": "kernel"})
    monkeypatch.setattr(linear, "_PENALTIES", [1e9])
    options = {"backbone": "tiny", "metric": "accuracy"}
    entry = kit.baseline(train, test, out, **options)
    trials = pd.read_csv(out / "trials.csv").set_index("trial")
    assert list(trials.index) == ["probe_16px", "kernel_16px"] and trials["weight"]["kernel_16px"] > 0
    assert len(entry.test) == len(problem.answers)

    monkeypatch.setattr(running, "probe", None)
    assert kit.baseline(train, test, out, hours=2, **options).test.equals(entry.test)
    assert pd.read_csv(out / "trials.csv")["trial"].tolist() == list(trials.index)
    again = runpy.run_path(str(out / "recipe.py"))["members"]["kernel_16px"]
    pd.testing.assert_frame_equal(again.oof, kit.load_blend(out / "kernel_16px").oof)


def test_a_killed_call_leaves_an_entry_and_the_next_goes_on(tmp_path, monkeypatch):
    train, test = both_sets(problem := Problem("ordinal", cases=True), tmp_path)
    out, calls = tmp_path / "out", []

    def dying(config, *arguments, **options):
        calls.append(config.tta)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return kit.probe(config, *arguments, **options)

    play(monkeypatch, {"tta": 4})
    monkeypatch.setattr(running, "probe", dying)
    options = {"backbone": "tiny", "sample": problem.samples()["integers"]}
    with pytest.raises(KeyboardInterrupt):
        kit.baseline(train, test, out, **options)
    assert len(pd.read_csv(out / "submission.csv")) == len(problem.answers)
    entry = kit.baseline(train, test, out, **options)
    assert calls == [1, 4, 4]
    assert pd.read_csv(out / "trials.csv")["trial"].tolist() == ["probe_16px", "probe_16px_4views"]
    made = Entry(entry, problem, tmp_path, test, tmp_path / "test", least=0.95)
    for check, applies in CHECKS.items():
        if applies(Subject("entry", problem, None)):
            check(made)


@pytest.mark.slow
def test_the_real_planner_goes_from_probes_to_recipes_and_all_folds(tmp_path):
    train = painted(rows(120, folds=2), tmp_path, noise=60)
    entry = kit.baseline(train, None, tmp_path / "out", "log_loss", backbone=[mean_colour, "tinny"])
    trials = pd.read_csv(tmp_path / "out/trials.csv")
    assert list(trials)[:7] == ["trial", "backbone", "folds", "score", "seconds", "weight", "why"]
    assert trials["weight"].sum() == pytest.approx(1) and trials["score"].notna().all()
    for change in ("a lower rate", "twice the length", "stronger augmentation", "another seed", "more views"):
        assert trials["why"].str.contains(change).any(), change
    assert entry.score < trials["score"].median()


def test_among_many_trials_of_noise_the_entrys_score_stays_at_chance(monkeypatch):
    monkeypatch.setattr(FakeRun, "config", SimpleNamespace(metadata=()), raising=False)
    monkeypatch.setattr(combining, "_stacked", lambda entry, *_: entry)
    monkeypatch.setattr(intervals, "RESAMPLES", 2)
    reported, luckiest = [], []
    for seed in range(10):
        members = sorted((FakeRun(f"{seed} {n}", 0) for n in range(12)), key=lambda member: -member.score)
        reported.append(combining.best_of(members, None, 1).member.score)
        luckiest.append(members[0].score)
    flattery = np.mean(luckiest) - 0.5
    assert abs(np.mean(reported) - 0.5) < flattery / 2


@pytest.mark.slow
def test_fine_tuning_is_kept_where_it_helps_and_is_not_repeated(
    noisy, test, weak_probe, tmp_path, monkeypatch, capsys
):
    play(monkeypatch, TUNED | {"folds": (1,)})
    out, sample = tmp_path / "out", pd.DataFrame({"image_name": test.ids, "target": 0.5})
    options = {"metric": "log_loss", "backbone": mean_colour, "sample": sample}
    entry = kit.baseline(noisy, test, out, **options)
    run, probe = kit.load_run(out / "fine_tuned"), kit.load_blend(out / "probe_16px")
    assert run.config.weights == str(probe.path)
    assert set(entry.oof["fold"]) == {1} and kit.compare(entry, probe).difference < 0
    submission = pd.read_csv(out / "submission.csv")
    np.testing.assert_allclose(
        kit.load_blend(out / "entry").predict(test)["pred"], entry.test["pred"], atol=1e-5
    )
    said = capsys.readouterr().out
    assert (
        "epoch 1" in said and f"about {probe.score + kit.compare(entry, probe).difference:.4f} on all" in said
    )
    assert kit.baseline(noisy, test, out, hours=2, **options).score == entry.score
    assert "epoch 1" not in capsys.readouterr().out.lower()
    (out / "submission.csv").unlink()
    runpy.run_path(str(out / "recipe.py"), {"mean_colour": mean_colour})
    pd.testing.assert_frame_equal(pd.read_csv(out / "submission.csv"), submission, atol=1e-5)


def test_the_script_has_the_best_fine_tuning_even_where_it_lost(noisy, tmp_path, monkeypatch):
    play(monkeypatch, TUNED | {"folds": (0, 1), "learning_rate": 1e-9})
    monkeypatch.setattr("kitlib.entry.baseline.best_of", lambda members, *_: combining.Entry.of(members[0]))
    kit.baseline(noisy, None, tmp_path, backbone=mean_colour)
    script = (tmp_path / "recipe.py").read_text()
    assert "did not improve the entry" in script and "learning_rate=1e-09" in script
    assert pd.read_csv(tmp_path / "trials.csv")["weight"].tolist() == [1, 0]


def test_a_fine_tuning_that_spoilt_a_perfect_probe_gets_no_weight(train, tmp_path, monkeypatch):
    def spoilt(trial, *arguments, real=running.result_of):
        result = real(trial, *arguments)
        return result if trial.is_probe else replace(result, ranking_score=0.5, error=0.01)

    play(monkeypatch, TUNED | {"folds": (0, 1)})
    monkeypatch.setattr(running, "result_of", spoilt)
    assert kit.baseline(train, None, tmp_path, backbone=mean_colour).score == 1
    assert pd.read_csv(tmp_path / "trials.csv")["weight"].tolist() == [1, 0]


def test_a_trial_that_runs_out_of_memory_is_listed_and_the_entry_stands(noisy, tmp_path, monkeypatch):
    def full(*arguments, **options):
        raise OutOfMemory("It does not fit.")

    play(monkeypatch, TUNED | {"folds": (0,)})
    monkeypatch.setattr(running, "cross_validate", full)
    assert kit.baseline(noisy, None, tmp_path, backbone=mean_colour).name == "probe_16px"
    assert pd.read_csv(tmp_path / "trials.csv")["stopped"].fillna("").tolist() == ["", "It does not fit."]


def test_the_first_submission_is_on_disk_before_anything_is_combined(noisy, test, tmp_path, monkeypatch):
    def late(*arguments):
        assert len(pd.read_csv(tmp_path / "submission.csv")) == len(test)
        raise clock.TooLittleTime("Too late.")

    play(monkeypatch)
    monkeypatch.setattr(combining, "tune_thresholds", late)
    sample = pd.DataFrame({"image_name": test.ids, "target": 0})
    assert kit.baseline(noisy, test, tmp_path, "f1", backbone=mean_colour, sample=sample).kind == "probe"


@pytest.mark.parametrize("stage", [kit.blend, kit.stack, kit.tune_thresholds, kit.calibrate])
def test_each_way_to_combine_gives_up_at_the_deadline(stage, monkeypatch):
    run = FakeRun("a")
    monkeypatch.setattr(intervals, "keep_time", lambda work: None)  # They all end with intervals.
    with clock.ending_by(0), pytest.raises(kit.KitError, match="too little time"):
        stage([run] if stage in (kit.blend, kit.stack) else run)


def test_the_linear_fit_the_audit_and_the_records_give_up_at_the_deadline(noisy, tmp_path):
    kit.probe(TINY, noisy, out=tmp_path / "probe")
    stages = {
        "linear fit": lambda: kit.probe(TINY, noisy, out=tmp_path / "probe"),
        "audit": lambda: kit.audit(noisy),
        "records": lambda: painted(rows(8), tmp_path),
    }
    for name, stage in stages.items():
        with clock.ending_by(0), pytest.raises(clock.TooLittleTime, match=name):
            stage()


def test_classes_that_kappa_scores_are_learnt_as_grades(noisy, one_small_probe, tmp_path):
    frame = noisy.table.frame
    table = kit.read_table(
        frame.assign(y=10 * frame["target"] + frame["serial"] % 2 + 1), "image_name", "y", task="multiclass"
    )
    entry = kit.baseline(kit.open_records(noisy.files, table), None, tmp_path, "qwk", backbone="tiny")
    assert (entry.table.task, entry.table.classes) == ("ordinal", ("1", "2", "11", "12"))
    assert entry.score > 0.5


def halves():
    """A backbone that sees how bright each quarter of the picture is."""
    import keras

    images = keras.Input((16, 16, 3))
    return keras.Model(images, keras.layers.Flatten()(keras.layers.AveragePooling2D(8)(images)))


@pytest.mark.parametrize(("marked", "views"), [(np.s_[:, :8], 1), (np.s_[:8], 2), (np.s_[:], 8)])
def test_flips_that_would_change_the_label_are_found(marked, views, tmp_path):
    frame = rows(120)
    pixels = np.random.default_rng(0).normal(100, 20, (120, 16, 16, 3))
    (tmp_path / "images").mkdir()
    for id, label, picture in zip(frame["image_name"], frame["target"], pixels, strict=True):
        picture[marked] += 20 * label
        Image.fromarray(picture.astype("uint8")).save(tmp_path / f"images/{id}.png")
    table = kit.read_table(frame, "image_name", "target")
    train = kit.write_records(table, tmp_path / "images", tmp_path / "records", 16)
    made = kit.probe(LINEAR.replace(backbone=halves), train, out=tmp_path / "probe")
    assert running.harmless_views(made, train) == views


@pytest.mark.parametrize(("metric", "kept"), [("f1", True), ("accuracy", False)])
def test_a_small_gain_keeps_thresholds_unless_the_usual_cut_suits_the_metric(metric, kept, monkeypatch):
    table = kit.read_table(rows(20), "image_name", "target")
    plain, tuned = (
        SimpleNamespace(name=name, kind="probe", metric=metric, table=table) for name in ("plain", "tuned")
    )
    gain = SimpleNamespace(metric=metric, difference=0.01, low=-0.03, high=0.05)
    monkeypatch.setattr(combining, "tune_thresholds", lambda member: tuned)
    monkeypatch.setattr(combining, "compare", lambda new, old: gain)
    assert combining.finished(combining.Entry.of(plain)).member is (tuned if kept else plain)


def test_a_group_and_a_finer_label_are_found_among_the_columns():
    train, test = rows(400), rows(100, "test").drop(columns=["target", "diagnosis"])
    table, test = kit.read_table(train, "image_name", "target"), kit.read_table(test, "image_name")

    def decided(test):
        return Decisions.of(table, test, choices.metric_of(None, table), 5)

    table.frame.pop("fold")
    found = decided(test)
    assert found.groups == ["patient_id"] and "diagnosis" not in found.settings["metadata"]
    assert (found.settings["train_target"], found.settings["positive_class"]) == ("diagnosis", "melanoma")
    shared = kit.read_table(test.frame.assign(patient_id=train["patient_id"][:100]), "image_name")
    assert decided(shared).groups == []
    table.frame.loc[train["target"].idxmin(), "diagnosis"] = "melanoma"
    assert "train_target" not in decided(test).settings


@pytest.mark.parametrize(
    ("flags", "seconds", "precision"),
    [("avx2", 0.1, "auto"), ("amx_bf16", 0.9, "auto"), ("avx512_bf16", 0.5, "bfloat16")],
)
def test_bfloat16_is_taken_where_it_is_faster(flags, seconds, precision, tmp_path, monkeypatch):
    assert choices._product_seconds("bfloat16") > 0
    (tmp_path / "cpuinfo").write_text(f"flags : fpu {flags}")
    monkeypatch.setattr(machine, "PROC", tmp_path)
    monkeypatch.setattr(choices, "_product_seconds", {"float32": 1, "bfloat16": seconds}.get)
    assert choices.quickest_precision() == precision


def test_records_that_would_take_too_long_are_not_begun(folder, monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 2)
    monkeypatch.setattr(folder_command, "_TIMED_IMAGES", 4)
    monkeypatch.setattr(folder_command, "seconds_of", lambda work, most: 120 * len(work()))
    with pytest.raises(SystemExit, match=r"the records take 1\.8 hours"):
        command(folder)
    assert not list(folder.parent.glob("out/**/*.tfrec"))


@pytest.mark.slow
def test_the_folds_that_ended_in_time_are_used(noisy, test, weak_probe, tmp_path, monkeypatch):
    play(monkeypatch, TUNED | {"folds": (0, 1)})

    def late_after_a_fold():
        return 1e6 if list(tmp_path.glob("out/fine_tuned/fold_0/predictions.npz")) else 0

    monkeypatch.setattr(
        Saver, "save", lambda *given, real=Saver.save, **options: (real(*given, **options), given[0].wait())
    )
    monkeypatch.setattr(machine, "seconds_used", late_after_a_fold)
    entry = kit.baseline(noisy, test, tmp_path / "out", "log_loss", backbone=mean_colour)
    assert kit.load_run(tmp_path / "out/fine_tuned").folds_left == [1] and set(entry.oof["fold"]) == {0}
