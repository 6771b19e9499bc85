import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import cohen_kappa_score, f1_score

from kitlib import KitError, Metric, read_table, tune_thresholds
from kitlib.scoring import intervals
from tests.members.fakes import FakeRun, make_test


@pytest.fixture(autouse=True)
def _no_interval_is_looked_at(monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 2)
    monkeypatch.setattr(intervals, "OWN_RESAMPLES", 2)


@pytest.mark.parametrize("metric", ["f1", "pf1"])
def test_one_threshold_is_the_best_there_is_and_folds_are_cut_by_the_others(metric):
    run = FakeRun("a", rows=120)
    tuned, oof = tune_thresholds(run, metric), run.oof
    best = max(
        2 * (oof.target & (oof.pred > cut)).sum() / (oof.target + (oof.pred > cut)).sum() for cut in oof.pred
    )
    assert tuned.in_sample_score == pytest.approx(best)
    cuts = oof.fold.map(tuned.fold_thresholds.iloc[0])
    assert tuned.score == pytest.approx(f1_score(oof.target, oof.pred > cuts))
    assert tuned.fold_thresholds[2].item() == tune_thresholds(oof[oof.fold != 2], metric).thresholds.item()
    assert tuned.test.pred.tolist() == (run.test.pred > tuned.thresholds.item()).astype(int).tolist()
    assert tuned.predict(*make_test()).pred.tolist() == tuned.test.pred.tolist()


def test_on_noise_the_held_out_score_stays_at_chance_and_the_in_sample_one_rises():
    rows = pd.DataFrame({"id": range(100), "target": np.arange(100) // 20, "fold": np.arange(100) % 4})
    noise = np.random.default_rng(0).normal(2, 1, (40, 100))
    results = [tune_thresholds(rows.assign(pred=pred), "qwk") for pred in noise]
    assert np.mean([one.score for one in results]) == pytest.approx(0, abs=0.04)
    assert np.mean([one.in_sample_score for one in results]) > 0.1


def test_huddled_grades_are_spread_again():
    run = FakeRun("a", 4, "ordinal", "rmse")
    run.oof["pred"], run.test["pred"] = 2 + run.oof.pred / 10, 2 + run.test.pred / 10
    tuned = tune_thresholds(run)
    assert tuned.metric == "qwk" and tuned.score > 0.95 and tuned.scores.score[2] < 0.2
    grades = np.digitize(run.oof.pred, tuned.thresholds, right=True)
    assert tuned.in_sample_score == pytest.approx(
        cohen_kappa_score(run.oof.grade, grades, weights="quadratic")
    )
    assert set(tuned.test.pred) == set(range(5)) and "held-out quadratic kappa" in repr(tuned)


def test_each_label_gets_its_own_threshold():
    rows = pd.DataFrame(
        {"id": range(40), "a": [0, 1] * 20, "b": [0, 0, 0, 1] * 10, "fold": np.arange(40) // 20}
    )
    table = read_table(rows, "id", ["a", "b"])
    tuned = tune_thresholds(rows.assign(pred_a=rows.a / 4, pred_b=0.75 + rows.b / 4), "macro_f1", table)
    assert (tuned.score, tuned.thresholds.to_dict()) == (1, {"a": 0.125, "b": 0.875})


def test_a_users_cost_is_minimised():
    cost = Metric(lambda y, pred: (100 * (y > pred) + (y < pred)).mean(), higher_is_better=False)
    tuned = tune_thresholds(FakeRun("a", metric=cost))
    assert tuned.thresholds.item() < 0.2 and tuned.in_sample_score < tuned.scores.score[2]


@pytest.mark.parametrize(
    ("task", "metric", "message"),
    [("regression", None, "no thresholds"), ("binary", "auc", "'?f1")],
)
def test_what_has_no_thresholds_is_refused(task, metric, message):
    with pytest.raises(KitError, match=message):
        tune_thresholds(FakeRun("a", task=task), metric)
