import json
import runpy
import shutil
import time
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import kitlib as kit
from kitlib.__main__ import main
from kitlib.entry import choices, combining, stages
from kitlib.entry.decisions import Decisions
from kitlib.hardware import machine
from kitlib.notebook import command as folder_command
from kitlib.runs.probing import linear
from kitlib.scoring import intervals
from kitlib.store.saver import Saver
from tests.checks.checks import CHECKS, Entry, Subject
from tests.checks.pictures import both_sets
from tests.checks.problems import Problem
from tests.support import TINY, images_of, painted, python, relabelled, rows


@pytest.fixture(autouse=True)
def _quickly(simulate, monkeypatch):
    simulate(1)
    monkeypatch.setattr(intervals, "RESAMPLES", 50)
    monkeypatch.setattr(choices, "MOST_EPOCHS", 2)
    monkeypatch.setattr(choices, "_COMPILING_SECONDS", 1e9)  # No fine-tuning, unless a test sets it back.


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
    monkeypatch.setattr(choices, "further_probes", lambda probes, shape: [])
    command(folder, "--metric", "f1")
    out, said = folder.parent / "out", capsys.readouterr().out
    assert "Columns beside the images: age." in said
    assert all(
        f"{stage}: held-out f1" in said for stage in ("probe_128px", "probe_224px", "blend", "tuned member")
    )
    submission = (out / "submission.csv").read_text()
    assert pd.read_csv(out / "submission.csv")["target"].tolist() == rows(12)["target"].tolist()

    moved, expected = shutil.move(out / "entry", folder.parent / "moved"), folder.parent / "expected.csv"
    (out / "submission.csv").unlink()
    runpy.run_path(str(out / "recipe.py"))
    assert (out / "submission.csv").read_text() == submission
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


def test_a_killed_call_leaves_an_entry_and_the_next_goes_on(tmp_path, monkeypatch):
    train, test = both_sets(problem := Problem("ordinal", cases=True), tmp_path)
    out, calls = tmp_path / "out", []

    def dying(config, *arguments, **options):
        calls.append(config.tta)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return kit.probe(config, *arguments, **options)

    monkeypatch.setattr(stages, "probe", dying)
    options = {"backbone": "tiny", "sample": problem.samples()["integers"]}
    with pytest.raises(KeyboardInterrupt):
        kit.baseline(train, test, out, **options)
    assert len(pd.read_csv(out / "submission.csv")) == len(problem.answers)
    assert json.loads((out / "baseline.json").read_text())["begun"] == [{"size": 16, "tta": 4}]
    entry = kit.baseline(train, test, out, **options)
    assert calls == [1, 4, 4]
    made = Entry(entry, problem, tmp_path, test, tmp_path / "test", least=0.95)
    for check, applies in CHECKS.items():
        if applies(Subject("entry", problem, None)):
            check(made)


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["accuracy", "macro_f1"])
def test_on_labels_of_noise_the_score_is_at_chance(metric, test, tmp_path):
    records = painted(rows(400, folds=4), tmp_path, noise=60)
    labels = [np.random.default_rng(seed).permutation(400) % 2 for seed in range(4)]
    entries = [
        kit.baseline(relabelled(records, target=noise), test, tmp_path / str(seed), metric, backbone="tiny")
        for seed, noise in enumerate(labels)
    ]
    assert np.mean([entry.score for entry in entries]) < 0.55  # One alone deviates by about 0.027.
    assert metric != "accuracy" or entries[1].score < 0.56


@pytest.mark.slow
def test_fine_tuning_is_kept_where_it_helps_and_is_not_repeated(noisy, test, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(choices, "what_to_tune", lambda probes, *_: (probes[0], [1]))
    monkeypatch.setattr(choices, "further_probes", lambda probes, shape: [])
    monkeypatch.setattr("kitlib.hardware.clock._TIMED_SECONDS", 0)
    monkeypatch.setattr(linear, "_PENALTIES", [1e5])  # A probe that leaves much to learn.
    out, sample = tmp_path / "out", pd.DataFrame({"image_name": test.ids, "target": 0.5})
    entry = kit.baseline(noisy, test, out, "log_loss", backbone="tiny", sample=sample)
    run, probe = kit.load_run(out / "fine_tuned"), kit.load_blend(out / "probe_16px")
    assert (run.config.epochs, run.config.weights) == (2, str(probe.path))
    assert set(entry.oof["fold"]) == {1} and entry.score <= run.score + 1e-6
    assert kit.compare(entry, probe).difference < 0
    submission = (out / "submission.csv").read_text()
    np.testing.assert_allclose(
        kit.load_blend(out / "entry").predict(test)["pred"], entry.test["pred"], atol=1e-5
    )
    assert "epoch 1" in capsys.readouterr().out.lower()
    assert kit.baseline(noisy, test, out, "log_loss", backbone="tiny", sample=sample).score == entry.score
    (out / "submission.csv").unlink()
    runpy.run_path(str(out / "recipe.py"))
    assert (out / "submission.csv").read_text() == submission
    assert "epoch 1" not in capsys.readouterr().out.lower()


def test_the_next_stage_is_the_largest_that_the_measured_time_allows(monkeypatch):
    last = SimpleNamespace(config=TINY.replace(size=128), seconds={"features": 100})
    tried = []
    monkeypatch.setattr(stages.Stages, "_probe", lambda self, config, seconds: tried.append(config))

    def chosen(seconds, options):
        planner = stages.Stages(None, None, SimpleNamespace(begun=[]), time.monotonic() + seconds, [last])
        return planner.next_probe(options) and (tried[-1].size, tried[-1].tta)

    sizes, views = choices.larger_sizes(last, (256, 256)), choices.further_probes([last], (128, 128))
    assert [chosen(seconds, sizes) for seconds in (1000, 300, 150)] == [(256, 1), (192, 1), False]
    assert [chosen(seconds, views) for seconds in (1000, 300)] == [(128, 4), (128, 2)]
    assert choices.size_at("dinov2", (224, 448), 4) == (112, 224)


def test_time_that_is_left_over_goes_to_a_size_that_was_not_probed():
    def options(*done):
        probes = [SimpleNamespace(config=TINY.replace(size=size, tta=views)) for size, views in done]
        return [(one.size, one.tta) for one in choices.further_probes(probes, (256, 256))]

    assert options((128, 1), (224, 1)) == [(224, 4), (224, 2), (256, 1), (192, 1), (160, 1)]
    assert options((128, 1), (256, 1), (160, 1)) == [(256, 4), (256, 2), (224, 1), (192, 1)]
    assert options((128, 1), (256, 1), (256, 4), (224, 1)) == []


@pytest.mark.parametrize(("metric", "kept"), [("f1", True), ("accuracy", False)])
def test_a_small_gain_keeps_thresholds_unless_the_usual_cut_suits_the_metric(metric, kept, monkeypatch):
    table = kit.read_table(rows(20), "image_name", "target")
    plain, tuned = (SimpleNamespace(name=name, metric=metric, table=table) for name in ("plain", "tuned"))
    gain = SimpleNamespace(metric=metric, difference=0.01, low=-0.03, high=0.05)
    monkeypatch.setattr(combining, "tune_thresholds", lambda member: tuned)
    monkeypatch.setattr(combining, "compare", lambda new, old: gain)
    monkeypatch.setattr(combining, "scored", repr)
    assert combining.finished(combining.Entry.of(plain)).member is (tuned if kept else plain)


def test_fine_tuning_takes_the_most_folds_that_get_three_passes_from_a_probe_that_is_not_beaten():
    table = kit.read_table(rows(1000, folds=5), "image_name", "target")

    def probe(score, seconds):
        scores = pd.DataFrame({"fold": [intervals.POOLED], "low": score - 0.02, "high": score + 0.02})
        facts = {"table": table, "oof": table.frame, "config": TINY, "metric": "auc", "scores": scores}
        return SimpleNamespace(**facts, score=score, seconds={"features": seconds})

    def chosen(probes, seconds):
        plan = choices.what_to_tune(probes, 0, seconds + choices._COMPILING_SECONDS)
        return plan and (plan[0].score, plan[1])

    small, large = probe(0.80, 10), probe(0.81, 40)  # Three passes of a fold take 74 s and 294 s.
    assert chosen([small, large], 1500) == (0.81, [0, 1, 2, 3, 4])
    assert chosen([small, large], 600) == (0.81, [0, 1])
    assert chosen([small, large], 250) == (0.80, [0, 1, 2])
    assert chosen([small, large], 60) == (0.80, [0, 1])  # One fold would have too few rows to judge by.
    assert chosen([small, probe(0.9, 40)], 150) is None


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
def test_the_folds_that_ended_in_time_are_used(noisy, test, tmp_path, monkeypatch):
    monkeypatch.setattr(choices, "what_to_tune", lambda probes, *_: (probes[0], [0, 1]))
    monkeypatch.setattr(choices, "further_probes", lambda probes, shape: [])
    monkeypatch.setattr("kitlib.hardware.clock._TIMED_SECONDS", 0)
    monkeypatch.setattr(linear, "_PENALTIES", [1e5])

    def late_after_a_fold():
        return 1e6 if list(tmp_path.glob("out/fine_tuned/fold_0/predictions.npz")) else 0

    monkeypatch.setattr(
        Saver, "save", lambda *given, real=Saver.save, **options: (real(*given, **options), given[0].wait())
    )
    monkeypatch.setattr(machine, "seconds_used", late_after_a_fold)
    entry = kit.baseline(noisy, test, tmp_path / "out", "log_loss", backbone="tiny")
    assert kit.load_run(tmp_path / "out/fine_tuned").folds_left == [1] and set(entry.oof["fold"]) == {0}
