import numpy as np
import pytest

import kitlib as kit
from kitlib.data.tables.table import take
from kitlib.hardware import machine
from kitlib.members.pool import folds_text
from kitlib.runs import duration
from kitlib.scoring import intervals
from tests.checks.pictures import drawn
from tests.checks.problems import Problem
from tests.support import LINEAR, TINY, relabelled

STILL = {"epochs": 1, "learning_rate": 1e-12}


@pytest.fixture(autouse=True)
def _quickly(simulate, monkeypatch):
    simulate(1)
    monkeypatch.setattr(intervals, "RESAMPLES", 20)


@pytest.mark.parametrize(("target", "fuse"), [("multiclass", "concat"), ("regression", "mean")])
def test_a_run_starts_where_the_probe_ended(target, fuse, fit, tmp_path):
    problem = Problem(target, cases=True)
    train = drawn(
        problem, take(problem.train, np.arange(96) % 7 > 0), tmp_path / "train"
    )  # Slots are missing.
    config = LINEAR.replace(fuse=fuse, batch_size=4)
    probe = kit.probe(config, train, out=tmp_path / "probe")
    run = fit(config.replace(weights=probe, **STILL), train)
    np.testing.assert_allclose(run.oof.filter(like="pred"), probe.oof.filter(like="pred"), atol=1e-3)


def test_a_probe_of_other_folds_or_settings_is_refused(train, fit, tmp_path):
    config = TINY.replace(weights=kit.probe(TINY, train, out=tmp_path / "probe"))
    with pytest.raises(kit.KitError, match="other folds"):
        fit(config, relabelled(train, fold=1 - train.table.frame["fold"]))
    with pytest.raises(kit.KitError, match="differs in its pool"):
        fit(config.replace(pool="max"), train)


@pytest.mark.slow
def test_auto_fills_the_time_and_resuming_keeps_it(train, test, fit, monkeypatch):
    monkeypatch.setattr(machine, "seconds_used", lambda: 0)
    config = LINEAR.replace(epochs="auto")
    with pytest.raises(kit.KitError, match="Pass `hours`"):
        fit(config, train)
    real, seconds = duration._timed, []
    # Six steps to each of two folds: an epoch of both takes 1,200 s.
    monkeypatch.setattr(duration, "_timed", lambda *given: seconds.append(real(*given)) or (100, 1, 0, 0))
    run = fit(config, train, test, out="run", hours=2)
    assert (run.config.epochs, run.config.epoch_size, run.complete) == (4, None, True)
    assert min(seconds[0]) > 0
    assert fit(config, train, test, out="run", hours=9).config == run.config and len(seconds) == 1
    monkeypatch.setattr(duration, "_timed", lambda *given: (100, 1, 0, 0))
    short = fit(config, train, test, hours=0.25).config
    assert (short.epochs, short.epoch_size) == (1, 24)
    with pytest.raises(kit.KitError, match="too little time"):
        fit(config, train, test, hours=0.05)


@pytest.mark.parametrize("folds", [[0, 2], [1]])
def test_second_stages_take_a_run_of_some_folds(folds, train, test, fit, tmp_path):
    records = relabelled(train, fold=train.table.frame["serial"] // 6 % 3)
    part, whole = (
        fit(LINEAR, records, test, folds=folds),
        kit.probe(LINEAR, records, test, tmp_path / "probe"),
    )
    trees = kit.stack([part, whole], relative=False, params={"max_iter": 3, "min_samples_leaf": 2})
    for member in (kit.blend([part, whole], weights="equal"), trees, kit.tune_thresholds(part)):
        assert set(member.oof["fold"]) == set(folds) and f"Only {folds_text(folds)}" in repr(member)
        assert set(kit.blend([member, whole], metric="auc").oof["fold"]) == set(folds)
        with pytest.warns(kit.KitWarning, match="fold"):
            again = kit.load_blend(member.save(tmp_path / "saved")).predict(test)
        np.testing.assert_allclose(again["pred"], member.test["pred"], atol=1e-5)
