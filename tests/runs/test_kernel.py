import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.kernel_ridge import KernelRidge

import kitlib as kit
from kitlib.engine.inference import Embedder
from kitlib.hardware.clock import TooLittleTime, ending_by
from kitlib.members.second_stage import Lesson
from kitlib.runs.probing import kernel
from kitlib.runs.probing.kernel import KernelModel
from kitlib.runs.probing.linear import LinearModel
from kitlib.scoring import intervals
from kitlib.tasks.kinds import Binary, Multiclass, Multilabel, Regression
from tests.support import TINY, relabelled

BINARY = Binary(("no", "yes"))


@pytest.fixture(autouse=True)
def _quickly(simulate, monkeypatch):
    simulate(1)
    monkeypatch.setattr(intervals, "RESAMPLES", 20)


def lesson_of(task, x, labels, weights=None, groups=None):
    weights = np.ones((len(x), 1)) if weights is None else weights
    groups = np.arange(len(x)) if groups is None else groups
    return Lesson(task, np.float32(x), np.float32(labels), weights, groups)


def fitted(*arguments, **options):
    lesson = lesson_of(*arguments, **options)
    return KernelModel.fit(lambda: lesson)


def test_the_kernel_model_is_scikit_learns(monkeypatch):
    monkeypatch.setattr(kernel, "_PENALTIES", [0.3])
    monkeypatch.setattr(kernel, "_ROWS_AT_ONCE", 7)
    random = np.random.default_rng(0)
    x = np.float32(random.normal(size=(120, 6)) + 1000)
    y = 100 + np.sin(x[:90, :2])
    weights = random.uniform(0, 2, 90) * (np.arange(90) > 4)
    weights /= weights.mean()
    ours = fitted(Regression(("a", "b")), x[:90], y, weights[:, None])
    mean = np.average(y, axis=0, weights=weights)
    theirs = KernelRidge(0.3, kernel="rbf", gamma=0.5 / np.float64(x[:90]).var(axis=0).sum())
    theirs.fit(np.float64(x[:90]), y - mean, weights)
    np.testing.assert_allclose(ours.predict(x), theirs.predict(np.float64(x)) + mean, atol=1e-3)


@pytest.mark.parametrize("task", [BINARY, Multiclass(("a", "b", "never")), Multilabel(("a", "b", "never"))])
def test_it_learns_what_no_line_can_and_gives_probabilities_that_come_true(task):
    random = np.random.default_rng(0)
    x = np.float32(random.normal(size=(2600, 2)))
    is_far = (x**2).sum(axis=1) + 0.3 * random.normal(size=len(x)) > 1.4
    labels = np.column_stack([is_far, ~is_far, is_far & False])[:, : task.outputs]
    lesson = lesson_of(task, x[:600], labels[:600])
    assert kit.score(is_far[600:], LinearModel.fit(lesson).predict(x[600:])[:, 0]) < 0.6
    pred = KernelModel.fit(lambda: lesson).predict(x[600:])
    assert kit.score(is_far[600:], pred[:, 0]) > 0.95
    for low, high in ((0, 0.1), (0.1, 0.5), (0.5, 0.9), (0.9, 1)):
        within = (pred[:, 0] >= low) & (pred[:, 0] <= high)
        assert is_far[600:][within].mean() == pytest.approx(pred[within, 0].mean(), abs=0.1)
    assert pred[:, 2:].sum(axis=1).mean() < 0.01


def test_copies_within_a_group_do_not_make_it_trust_noise():
    random = np.random.default_rng(0)
    x = random.normal(size=(100, 40)).repeat(4, axis=0)
    y = random.normal(size=(100, 1)).repeat(4, axis=0)
    new = np.float32(random.normal(size=(200, 40)))
    grouped = fitted(Regression(("y",)), x, y, groups=np.arange(400) // 4)
    assert grouped.predict(new).std() < fitted(Regression(("y",)), x, y).predict(new).std() / 2


@pytest.mark.parametrize("groups", [np.arange(40), np.zeros(40)])
def test_features_that_say_nothing_give_the_labels_share(groups):
    x = np.full((40, 5), 7.3, np.float32)
    pred = fitted(BINARY, x, np.arange(40)[:, None] < 10, groups=groups).predict(x)
    np.testing.assert_allclose(pred, 0.25, atol=0.05)


def test_fitting_and_predicting_watch_the_clock():
    x = np.eye(4, dtype=np.float32)
    model = fitted(BINARY, x, x[:, :1])
    for work in (lambda: fitted(BINARY, x, x[:, :1]), lambda: model.predict(x)):
        with ending_by(0), pytest.raises(TooLittleTime, match="the kernel model"):
            work()


def test_editing_the_table_afterwards_changes_no_prediction(noisy, test, tmp_path):
    train = relabelled(noisy)
    probe = kit.probe(TINY.replace(metadata=["serial"]), train, test, tmp_path, "kernel")
    train.table.frame["serial"] = 0
    pd.testing.assert_frame_equal(probe.predict(test), probe.test, check_dtype=False)


def test_a_kernel_probe_is_held_out_and_opens_anywhere_without_a_new_fit(noisy, test, tmp_path, monkeypatch):
    config, frame = TINY.replace(metadata=["serial"]), noisy.table.frame
    linear = kit.probe(config, noisy, test, tmp_path / "runs/linear")
    scored = frame["fold"] == 0
    with monkeypatch.context() as patched:
        patched.setattr(Embedder, "features", None)
        probe = kit.probe(config, noisy, test, tmp_path / "runs/kernel", "kernel")
        flipped = relabelled(noisy, target=frame["target"] ^ scored)
        other = kit.probe(config, flipped, test, tmp_path / "runs/other", "kernel")
    assert probe.score > 0.9 and not probe.oof.equals(linear.oof)
    assert probe.oof["pred"][scored].equals(other.oof["pred"][scored])
    assert (probe.oof["pred"] - other.oof["pred"])[~scored].abs().mean() > 0.5
    with pytest.raises(kit.KitError, match="only start a linear head"):
        kit.cross_validate(config.replace(weights=probe), noisy, out=tmp_path / "run")

    saved = probe.save(tmp_path / "saved")
    shutil.rmtree(tmp_path / "runs")
    monkeypatch.setattr(KernelModel, "fit", None)
    pd.testing.assert_frame_equal(kit.load_blend(saved).predict(test), probe.test, check_dtype=False)


def test_too_many_examples_are_refused_before_any_features(train, tmp_path, monkeypatch):
    monkeypatch.setattr(kernel, "MOST_EXAMPLES", len(train) - 1)
    with pytest.raises(kit.KitError, match=f"at most {len(train) - 1} examples, and there are {len(train)}"):
        kit.probe(TINY, train, out=tmp_path / "probe", estimator="kernel")
    assert not (tmp_path / "probe").exists()
