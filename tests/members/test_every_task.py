"""Errors that are better when lower, a user's metric, cases, and runs of some folds."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from kitlib import KitError, Metric, blend, compare, load_blend, stack
from kitlib.data.tables.table import Table
from kitlib.members.entrants import by_name
from kitlib.runs.leaderboard import leaderboard
from kitlib.scoring.intervals import POOLED, fold_scores, score_table_rows
from tests.members.fakes import FakeRun, make_test

QUICK = {"max_iter": 10, "learning_rate": 0.5}
OWN_MAE = Metric(lambda y, pred: np.abs(y - pred).mean(), higher_is_better=False)


@pytest.mark.parametrize(
    ("task", "metric"),
    [
        ("regression", "auc"),
        ("regression", "r2"),
        ("regression", OWN_MAE),
        ("ordinal", "auc"),
        ("multiclass", "log_loss"),
    ],
)
def test_the_better_model_wins_whichever_way_the_metric_points(task, metric):
    weak, good = (FakeRun(name, skill, task, metric, 160) for name, skill in (("weak", 0.3), ("good", 3)))
    assert "exceeds the noise: 'good' is better" in compare(weak, good).verdict
    result = blend([weak, good])
    assert result.weights["good"] > 0.8 and result.scores.model.iloc[-1] == "best member: good"
    assert leaderboard(by_name([weak, good]), None).run.tolist() == ["good", "weak"]


def test_a_users_metric_has_the_intervals_of_the_built_in_one():
    run = FakeRun("a", task="regression")
    own, built_in = (fold_scores(run.table, run.oof, metric) for metric in (OWN_MAE, "mae"))
    pd.testing.assert_frame_equal(own, built_in, atol=0.04)


def test_a_stack_of_numbers_learns_from_the_table():
    run, (test, images) = FakeRun("a", 0.2, "regression"), make_test(task="regression")
    result = stack([run], test=test, params=QUICK)
    assert result.metric == "rmse" and result.score < result.scores.score.iloc[-1] / 2
    pd.testing.assert_frame_equal(result.predict(test, images), result.test)
    with pytest.raises(KitError, match="lose the units"):
        blend([run], method="rank")


def test_a_blend_with_a_users_metric_loads_without_the_function(tmp_path):
    run = FakeRun("a", task="regression", rows=80)
    original = blend([run], metric=OWN_MAE)
    loaded = load_blend(original.save(tmp_path / "final"))
    assert (loaded.metric, loaded.metric.function, repr(loaded)) == (OWN_MAE, None, repr(original))
    assert loaded.test.attrs == original.test.attrs
    with pytest.raises(KitError, match="pass metric="):
        compare(loaded, loaded)
    assert compare(loaded, original).difference == 0


@pytest.mark.parametrize(
    "edit", [{"metric": "x"}, {"method": None}, {"scores": {}}, {"members": []}, {"kind": 1}]
)
def test_a_damaged_blend_is_named(tmp_path, edit):
    file = blend([FakeRun("a", rows=80).oof]).save(tmp_path) / "blend.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | edit))
    with pytest.raises(KitError, match=r"blend\.json' is damaged"):
        load_blend(tmp_path)


def test_a_class_left_out_of_a_mean_is_named():
    run = FakeRun("a", task="multiclass")
    oof = run.oof[run.oof.dx != "bcc"]
    assert set(fold_scores(run.table, oof, "auc").left_out) == {"bcc"}
    assert "mean AUC leaves out bcc" in repr(compare(oof, oof))


@pytest.mark.parametrize("how", ["mean", "max"])
def test_cases_are_pooled_for_scores_blends_and_stacks(how, tmp_path):
    runs = [FakeRun(name, case_pool=how) for name in "ab"]
    table, (test, images) = runs[0].table, make_test(case=True)
    cases = [run.oof.groupby(table.frame.side).agg({"target": "first", "pred": how}) for run in runs]
    right = roc_auc_score(cases[0].target, cases[0].pred)
    pooled = fold_scores(table, runs[0].oof, "auc", how).set_index("fold").loc[POOLED]
    found = [
        score_table_rows(table, runs[0].oof[["pred"]].to_numpy(), "auc", how),
        compare(*runs).scores.score[0],
    ]
    assert [*found, pooled.score, pooled.rows] == pytest.approx([right, right, right, 200])

    mean = blend(runs, method="mean", weights="equal")
    assert mean.score == pytest.approx(roc_auc_score(cases[0].target, cases[0].pred + cases[1].pred))
    for result in (mean, blend([stack(runs, test=test, params=QUICK), *runs])):
        result = load_blend(result.save(tmp_path / "final"))
        assert (len(result.oof), list(result.test), len(result.test)) == (400, ["side", "pred"], 30)
        assert compare(result, result).scores.score[0] == pytest.approx(result.score)
        pd.testing.assert_frame_equal(result.predict(test, images), result.test)


def test_a_case_that_crosses_folds_is_refused():
    run = FakeRun("a", case_pool="mean")
    with pytest.raises(KitError, match="Cases of 'side' are in more than one fold"):
        blend([run.oof.assign(fold=np.arange(400) % 2)], run.table)


def test_given_weights_replace_the_search():
    a, b = FakeRun("a", 2), FakeRun("b", -1)
    result = blend([a, b], method="mean", weights={"b": 3, "a": 1})
    assert result.weights.to_dict() == {"a": 0.25, "b": 0.75}
    assert result.test.pred.tolist() == pytest.approx((a.test.pred / 4 + b.test.pred * 0.75).tolist())
    assert result.score == result.in_sample_score and "weights were given" in repr(result)
    for weights in ("best", {"a": 1}, {"a": 1, "b": -1}, {"a": 0, "b": 0}, [1, 1]):
        with pytest.raises(KitError, match="weights"):
            blend([a, b], weights=weights)


def test_runs_are_compared_on_the_folds_that_they_share():
    whole, part = FakeRun("whole"), FakeRun("part", 2).part(0, 2)
    result = compare(part, whole)
    assert result.difference == compare(part.oof, whole.oof.loc[part.oof.index]).difference
    assert "Only folds 0, 2 could be scored" in repr(result)
    with pytest.raises(KitError, match="no finished fold in common"):
        compare(part, FakeRun("other").part(1))
    with pytest.raises(KitError, match="finished no fold"):
        compare(whole, FakeRun("none").part())


def test_the_leaderboard_sets_each_run_against_the_best():
    runs = [FakeRun("part", 4).part(0), FakeRun("weak", 0.5), FakeRun("none").part(), FakeRun("good", 2)]
    runs += [FakeRun("other", 1, "multiclass"), FakeRun("error", 1, "regression")]
    board = leaderboard(by_name(runs), None).set_index("run")
    assert board.index.tolist() == ["good", "other", "weak", "part", "none", "error"]
    for place in (0, 1):
        paired = compare(runs[place], runs[3])
        row = board.loc[runs[place].name]
        assert (row.difference, row.difference_low, row.difference_high) == (
            paired.difference,
            paired.low,
            paired.high,
        )
    assert (board.folds["part"], board.note["part"]) == ("0", "compared on fold 0")
    assert board.difference[["good", "error"]].tolist() == [0, 0] and "not compared" in board.note["other"]


def test_runs_whose_metric_has_lost_its_function_are_still_ranked():
    runs = [
        FakeRun(name, skill, "regression", Metric.from_dict(OWN_MAE.to_dict()), 80)
        for name, skill in {"a": 1, "b": 2}.items()
    ]
    for run in runs:
        run.scores = fold_scores(run.table, run.oof, "mae")
    stored, again = leaderboard(by_name(runs), None), leaderboard(by_name(runs), OWN_MAE)
    assert stored.run.tolist() == ["b", "a"] and "pass metric=" in stored.note[1]
    assert (
        stored.difference.tolist() == pytest.approx(again.difference.tolist()) and again.difference_low[1] > 0
    )


def test_a_table_that_only_names_the_case_pools_files():
    run = FakeRun("a", case_pool="mean")
    table = Table(run.table.frame[["image", "side"]], "image", case="side")
    assert compare(run.oof, run.oof, table).scores.score[0] == compare(run, run).scores.score[0]
