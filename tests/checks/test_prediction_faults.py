"""What lies between members, and so is no check of a single one."""

import numpy as np
import pandas as pd
import pytest

import kitlib as kit
from kitlib.scoring.predictions import filled, source_of
from tests.checks.members import StandIn
from tests.checks.problems import Problem

WORDS = Problem("binary words")


def test_runs_with_equal_out_of_fold_predictions_stay_two_members(tmp_path):
    runs = [StandIn("a", WORDS, "auc", how) for how in ("mean", "rank")]
    runs[1]._predict = lambda request, done: runs[0].test.assign(pred=0.0)
    loaded = kit.load_blend(kit.blend(runs, method="mean", weights="equal").save(tmp_path))
    np.testing.assert_allclose(loaded.predict(WORDS.test).pred, runs[0].test.pred / 2)


def test_ranks_with_no_probabilities_behind_them_are_never_cut(tmp_path):
    run, sample = StandIn("a", WORDS, "auc"), WORDS.samples()["labels"]
    of_logits = kit.blend([tuple(one.assign(pred=9 * one.pred - 4) for one in run.files())], WORDS.train)
    edited = kit.blend([run]).test
    edited["pred"] **= 2
    for use in (
        lambda: kit.write_submission(of_logits, sample, tmp_path / "out.csv"),
        lambda: kit.write_submission(edited, sample, tmp_path / "out.csv"),
        lambda: kit.compare(of_logits, run, metric="log_loss"),
        lambda: kit.compare(of_logits.oof, run, metric="f1"),
        lambda: kit.blend([of_logits, run], method="mean"),
        lambda: kit.tune_thresholds(of_logits),
        lambda: kit.plots.confusion(of_logits),
    ):
        with pytest.raises(kit.KitError, match='method="mean"'):
            use()


def test_filled_rows_of_ranks_keep_their_probabilities():
    plain, ranked = (StandIn("a", WORDS, "auc", how).test for how in ("mean", "rank"))
    found = source_of(filled(ranked, np.array(["unreadable", *ranked.id], object)))
    assert found.pred.tolist() == [plain.pred.median(), *plain.pred]


def test_labels_that_lost_their_classes_need_them_named(tmp_path):
    problem = Problem("binary 1/2")
    bare, sample = kit.tune_thresholds(StandIn("a", problem, "f1")).test, problem.samples()["integers"]
    bare.attrs = {}
    with pytest.raises(kit.KitError, match="classes="):
        kit.write_submission(bare, sample.assign(y=2), tmp_path / "out.csv")
    written = pd.read_csv(kit.write_submission(bare, sample, tmp_path / "out.csv", classes=(1, 2)))
    assert written.y.tolist() == (bare.pred + 1).tolist()[::-1]


def test_classes_that_the_user_put_in_place_of_probabilities_are_copied(tmp_path):
    run = StandIn("a", Problem("binary 1/2"), "accuracy")
    run.test["pred"] = np.where(run.test.pred > 0.3, 2, 1)
    path = kit.write_submission(run.test, run.problem.samples()["integers"], tmp_path / "out.csv")
    assert pd.read_csv(path).y.tolist() == run.test.pred.tolist()[::-1]


def test_members_that_saw_other_images_are_pooled_by_case_and_do_not_guess_at_new_ones():
    problem = Problem("binary 0/1", cases=True)
    runs = [StandIn(name, problem, "auc") for name in "ab"]
    for view, run in enumerate(runs):
        run.oof = run.oof.iloc[view::2]
        run.table = kit.read_table(run.table.frame.iloc[view::2], "id", "y", case="case")
    both = kit.blend(runs, method="mean", weights="equal")
    mean = (runs[0].oof.pred.to_numpy() + runs[1].oof.pred.to_numpy()) / 2
    np.testing.assert_allclose(both.oof.set_index("id").pred[problem.train.ids], mean.repeat(2))
    with pytest.raises(kit.KitError, match="saw only some images"):
        both.predict(problem.test)


def test_a_stacks_categories_are_matched_by_meaning():
    run, truth = StandIn("a", WORDS, "auc"), WORDS.truth(WORDS.test.ids)[:, 0]
    site = ["3a", *np.where(WORDS.train.frame.y, "2", "1")[1:]]
    train = kit.read_table(WORDS.train.frame.assign(site=site).drop(columns="case"), "id", "y")
    train.frame.loc[1, "site"] = "2"  # So that it does not give the label away.
    test = kit.read_table(WORDS.test.frame.assign(site=[np.nan, *(truth[1:] + 1)]), "id")
    blind = tuple(one.assign(pred=0.5) for one in run.files())
    stack = kit.stack([blind], train, test=test, params={"max_iter": 9, "min_samples_leaf": 2})
    assert kit.score(WORDS.truth(stack.test.id), stack.test.pred.to_numpy()) > 0.95


@pytest.mark.parametrize("metric", ["macro_f1", "balanced_accuracy"])
def test_thresholds_find_rare_classes_that_are_never_the_likeliest(metric):
    run = StandIn("a", Problem("multiclass"), metric)
    for frame in (run.oof, run.test):
        frame["pred_nv"] += 4
        frame[["pred_bcc", "pred_mel", "pred_nv"]] /= 5
    tuned = kit.tune_thresholds(run)
    assert tuned.scores.score[2] < 0.4 and tuned.score > 0.85
    assert (tuned.test.iloc[:, 1:].to_numpy() == run.problem.truth(tuned.test.id)).mean() > 0.9
