"""What may be a member, and which members are refused."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from kitlib import KitError, read_table
from kitlib.data.tables.table import Table, held_out_parts
from kitlib.members.combining.blend import blend
from tests.members.fakes import FakeRun


@pytest.fixture(scope="module")
def runs():
    return [FakeRun(name) for name in "abc"]


SPOILT = {
    "has 2 folds where 'b' has 4": lambda oof: oof.assign(fold=oof.fold % 2),
    "in another way": lambda oof: oof.assign(fold=np.roll(oof.fold, 1)),
    "no 'fold' column": lambda oof: oof.drop(columns="fold"),
    "3 of 400 ids are missing": lambda oof: oof.iloc[3:],
    "conflicting labels for 1 ids": lambda oof: oof.assign(target=oof.target ^ (oof.index == 5)),
    "1 rows of .* hold NaN": lambda oof: oof.assign(pred=oof.pred.where(oof.index != 5)),
    "Ids repeat": lambda oof: pd.concat([oof, oof.iloc[:1]]),
    "needs a column 'pred'": lambda oof: oof.rename(columns={"pred": "p"}),
    "not one of 0, 1": lambda oof: oof.assign(target=oof.target * 2),
    "are named pred": lambda oof: pd.concat([oof, oof.pred], axis=1),
    "no rows": lambda oof: oof.iloc[:0],
    "same target": lambda oof: FakeRun("x", task="multiclass").oof,
}


OF_ONE_MEMBER = list(SPOILT)[5:-1]  # The others lie between two members, and so name both.


@pytest.mark.parametrize("reason", SPOILT)
def test_a_bad_member_is_refused_by_name_even_in_first_place(runs, reason):
    with pytest.raises(KitError, match=reason) as error:
        blend({"odd": (SPOILT[reason](runs[0].oof), None), "b": runs[1], "c": runs[2]})
    assert "'odd'" in str(error.value)
    assert "'b'" in str(error.value) or reason in OF_ONE_MEMBER


def test_other_folds_and_missing_ids_can_be_allowed_and_are_then_reported(runs):
    odd = runs[0].oof.assign(fold=lambda oof: oof.fold % 2).iloc[3:]
    result = blend([odd, *runs[1:]], allow_other_folds=True, allow_missing_ids=True)
    assert result.oof.fold.tolist() == runs[1].oof.fold.tolist()[3:]
    assert "may be too high" in repr(result) and "3 ids that some members lack" in repr(result)


def test_fold_numbers_extensions_and_extra_columns_do_not_matter(runs, tmp_path):
    other = runs[0].oof.assign(fold=lambda oof: 7 - oof.fold, image=lambda oof: oof.image + ".jpg", note="x")
    other.rename(columns={"image": "file"}).to_csv(tmp_path / "oof.csv")
    result = blend([(tmp_path / "oof.csv", runs[0].test), *runs[1:]])
    assert result.weights.index[0] == tmp_path.name
    pd.testing.assert_frame_equal(result.oof, blend(runs).oof)
    pd.testing.assert_frame_equal(result.test, blend(runs).test)


def test_labels_and_folds_can_come_from_the_table(runs):
    bare = [run.oof[["image", "pred"]] for run in runs]
    assert blend(bare, runs[0].table, allow_other_folds=True).score == blend(runs).score
    with pytest.raises(KitError, match="Pass the labels as table="):
        blend(bare)
    with pytest.raises(KitError, match="needs folds"):
        blend([run.oof.drop(columns="fold") for run in runs])


def test_a_table_without_labels_gives_the_groups_and_split_groups_are_reported(runs):
    table = Table(runs[0].table.frame[["image", "site"]], "image", group="site")
    assert "3 groups of 'site' are in more than one fold" in repr(blend([run.oof for run in runs], table))


def test_the_table_is_checked_against_the_members(runs):
    table = runs[0].table
    with pytest.raises(KitError, match="'a' and the table have conflicting labels"):
        blend(runs, replace(table, frame=table.frame.assign(target=1 - table.frame.target)))
    with pytest.raises(KitError, match="missing from the table"):
        blend(runs, replace(table, frame=table.frame.iloc[1:]))
    with pytest.raises(KitError, match="read_table"):
        blend(runs, table.frame)


def test_an_unfinished_run_is_refused_by_name(runs):
    unfinished = FakeRun("late")
    unfinished.complete = False
    with pytest.raises(KitError, match="'late' is not complete"):
        blend([*runs, unfinished])


def test_test_predictions_are_checked_too(runs):
    with pytest.raises(KitError, match=r"missing from the test predictions of 'odd'.*'b' has them"):
        blend({"odd": (runs[0].oof, runs[0].test.iloc[1:]), "b": runs[1]})
    with pytest.raises(KitError, match="test predictions of 'odd' hold NaN"):
        blend({"odd": (runs[0].oof, runs[0].test.assign(pred=np.inf)), "b": runs[1]})


def test_members_must_agree_on_a_metric_or_be_given_one(runs):
    members = [runs[0], FakeRun("p", metric="pauc")]
    with pytest.raises(KitError, match="'p' uses pauc"):
        blend(members)
    assert blend(members, metric="pauc").score < 0.2


@pytest.mark.parametrize("members", [[], "oof.csv", [3], [("a", "b", "c")], [("absent.csv", None)], ["."]])
def test_what_is_not_a_member(members):
    with pytest.raises(KitError):
        blend(members)


def test_a_single_fold_is_held_out_in_parts_that_keep_groups_whole():
    rows = pd.DataFrame({"id": range(200), "target": np.arange(200) // 2 % 2, "fold": 3})
    table = read_table(rows.assign(patient=np.arange(200) // 2), "id", "target", "patient")
    noise = {seed: rows.assign(pred=np.random.default_rng(seed).random(200)) for seed in range(40)}
    found = blend(noise, table)
    assert found.score < 0.6 < found.in_sample_score and set(found.oof["fold"]) == {3}
    parts = table.frame.assign(part=held_out_parts(table))
    assert parts.groupby("patient")["part"].nunique().max() == 1
    assert parts.groupby("part")["target"].sum().tolist() == [20] * 5
    with pytest.raises(KitError, match="one group"):
        blend(noise, read_table(rows.assign(patient="p"), "id", "target", "patient"))
