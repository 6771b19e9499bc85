"""What a member builds on: its caveats come along, and a saved member needs nothing else."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import kitlib as kit
from tests.compatibility.released import RELEASE
from tests.support import LINEAR, painted, relabelled, rows

NO_TIME = {"hours": 1e-9}  # A call then only checks its ancestors, and binds its folder to its recipe.


@pytest.fixture(scope="module")
def unlabelled(tmp_path_factory):
    return painted(rows(9, "other"), tmp_path_factory.mktemp("other"), labelled=False, noise=9)


def test_a_caveat_reaches_every_heir_and_their_heirs(fit, train, unlabelled, tmp_path):
    leaky = fit(LINEAR.replace(best_epoch=True), train, out="leaky")
    (caveat,) = leaky.caveats
    tuned = fit(LINEAR.replace(weights=leaky), train, out="tuned")
    assert tuned.caveats == kit.load_run(tuned.path).caveats == (f"leaky: {caveat}",)
    teachers = [tuned, kit.blend([tuned]), kit.stack([tuned], relative=False), kit.tune_thresholds(tuned)]
    teachers.append(kit.load_blend(tuned.save(tmp_path / "saved")))
    for teacher in teachers:
        student = fit(LINEAR, train, external=[teacher.pseudo_labels(unlabelled)], **NO_TIME)
        assert any(line.endswith(f"tuned: leaky: {caveat}") for line in student.caveats)
    assert fit(LINEAR.replace(weights=tmp_path / "saved"), train, **NO_TIME).caveats[0].endswith(caveat)


def test_a_blend_teaches_each_fold_from_that_folds_models_alone(fit, noisy, unlabelled, tmp_path):
    run, probe = fit(LINEAR, noisy), kit.probe(LINEAR, noisy, out=tmp_path / "probe")
    blend = kit.blend({"run": run, "probe": probe}, weights={"run": 3, "probe": 1})
    for fold, taught in blend.pseudo_labels(unlabelled).teacher.outputs.items():
        alone = [member.predict(unlabelled, folds=[fold])["pred"] for member in (run, probe)]
        np.testing.assert_allclose(taught[:, 0], np.average(alone, axis=0, weights=[3, 1]), atol=1e-6)


def test_a_stack_that_was_fitted_on_the_only_scored_fold_does_not_teach(fit, train, unlabelled):
    run = fit(LINEAR, train, folds=[0])
    with pytest.raises(kit.KitError, match="would carry that fold's labels"):
        kit.stack([run], relative=False).pseudo_labels(unlabelled)
    assert list(kit.blend([run], weights="equal").pseudo_labels(unlabelled).teacher.outputs) == [0]


def test_rows_that_only_a_teacher_saw_are_known_to_its_students_heirs(fit, train, unlabelled, tmp_path):
    extra = painted(rows(40, "extra"), tmp_path / "extra", noise=5)
    teacher = fit(LINEAR, train, external=[extra])
    student = fit(LINEAR, train, external=[teacher.pseudo_labels(unlabelled)], out="student")
    with pytest.raises(kit.KitError, match="'student', which has other folds"):
        fit(LINEAR.replace(weights=student), extra, **NO_TIME)


def test_a_probe_of_another_target_starts_no_run(fit, train, tmp_path):
    opposite = relabelled(train, target=1 - train.table.frame["target"])
    with pytest.raises(kit.KitError, match="conflicting labels"):
        fit(LINEAR.replace(weights=kit.probe(LINEAR, opposite, out=tmp_path / "probe")), train, **NO_TIME)


def test_a_saved_member_outlives_its_runs_and_drops_those_it_no_longer_needs(fit, train, test, tmp_path):
    first, second = (fit(LINEAR.replace(seed=seed), train, test, out=f"seed{seed}") for seed in (1, 2))
    saved = kit.blend([first, second], method="mean", weights="equal").save(tmp_path / "final")
    expected = (first.test["pred"] + second.test["pred"]) / 2
    for run in (first, second):
        shutil.rmtree(run.path)
    loaded = kit.load_blend(saved)
    np.testing.assert_allclose(loaded.predict(test)["pred"], expected, atol=1e-6)
    assert not list(saved.rglob("checkpoint*"))
    kept = kit.load_blend(loaded._models["seed1"].save(saved))
    assert len(list(saved.glob("run-*"))) == 1
    np.testing.assert_allclose(kept.predict(test)["pred"], first.test["pred"], atol=1e-6)
    next(saved.rglob("weights.npz")).unlink()
    with pytest.raises(kit.KitError, match="missing or damaged"):
        kit.load_blend(saved)


def test_a_member_is_not_saved_into_a_run_nor_a_run_trained_into_it(fit, train, tmp_path):
    run = fit(LINEAR, train)
    with pytest.raises(kit.KitError, match="holds a run"):
        run.save(run.path)
    with pytest.raises(kit.KitError, match="already holds"):
        fit(LINEAR, train, out=run.save(tmp_path / "saved"))


def test_fits_on_all_rows_are_averaged_and_other_targets_refused(simulate, train, test, tmp_path):
    simulate(1)
    fits = [kit.fit_all(LINEAR.replace(seed=seed), train, test, tmp_path / f"final{seed}") for seed in (0, 1)]
    both = kit.blend(fits, method="mean", weights={"final0": 1, "final1": 3})
    np.testing.assert_allclose(both.test["pred"], (fits[0].test["pred"] + 3 * fits[1].test["pred"]) / 4)
    pd.testing.assert_frame_equal(both.predict(test, folds=[0]), both.test, atol=1e-6, check_dtype=False)
    assert kit.plots.weights(both).get_suptitle() == "Blend weights"
    opposite = relabelled(train, target=1 - train.table.frame["target"])
    with pytest.raises(kit.KitError, match="'other' and 'final0' have conflicting labels"):
        kit.blend([fits[0], kit.fit_all(LINEAR, opposite, test, tmp_path / "other")], weights="equal")


def test_a_released_blend_finds_its_runs_elsewhere_and_refuses_changed_ones(tmp_path):
    folder = shutil.copytree(RELEASE / "blend", tmp_path / "work/blend")
    manifest = folder / "blend.json"
    manifest.write_text(manifest.read_text().replace(str(RELEASE), "/nowhere"))
    with pytest.raises(kit.KitError, match=r"run '\w+' .* not found.*runs=\["):
        kit.load_blend(folder)
    runs = shutil.copytree(RELEASE / "runs", tmp_path / "attached")
    renamed = (runs / "metadata").rename(runs / "x")
    other = runs / "own_backbone"
    expected = kit.load_blend(RELEASE / "blend").test
    for hint in (runs, str(runs), [other, renamed], {"a": kit.load_run(other), "b": renamed}):
        assert kit.load_blend(folder, runs=hint).test.equals(expected)
    with pytest.raises(kit.KitError, match="is a different run"):
        kit.load_blend(folder, runs=[other, runs / "classes"])
    # That format has no checksums, so only the test predictions can show another `ensemble`.
    stored = json.loads((renamed / "run.json").read_text())
    stored["config"]["ensemble"] = "logit"
    (renamed / "run.json").write_text(json.dumps(stored))
    with pytest.raises(kit.KitError, match="has changed"):
        kit.load_blend(folder, runs=runs)
