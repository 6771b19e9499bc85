import numpy as np
import pandas as pd
import pytest

from kitlib import KitError, KitWarning, make_folds, read_table
from kitlib.data.folds import check_folds

pytestmark = pytest.mark.filterwarnings("error::kitlib.KitWarning")


def table_of(labels, groups=None, **columns):
    frame = pd.DataFrame({"id": [f"i{n}" for n in range(len(labels))], "y": labels, "g": groups, **columns})
    return read_table(frame, "id", "y", None if groups is None else "g")


def folds_by_id(table):
    return dict(zip(table.ids, table.frame["fold"], strict=True))


def siim_counts(table):
    assert table.frame.groupby("patient_id")["fold"].nunique().max() == 1
    columns = {
        "positives": ("target", "sum"),
        "rows": ("target", "size"),
        "patients": ("patient_id", "nunique"),
    }
    return table.frame.groupby("fold").agg(**columns)


@pytest.fixture(scope="module")
def siim(real_data):
    return read_table(real_data / "siim2020/train.csv", "image_name", "target", "patient_id")


@pytest.mark.parametrize("seed", [42, 0, 1, 2])
def test_siim_folds_differ_by_at_most_1_positive_10_rows_and_2_patients(siim, seed):
    counts = siim_counts(make_folds(siim, k=5, seed=seed))
    assert counts.sum().tolist() == [584, 33_126, 2_056]
    assert len(counts) == 5
    assert (counts.max() - counts.min() <= [1, 10, 2]).all()


def test_shard_numbers_give_the_reference_notebooks_folds(siim, real_data):
    frame = siim.frame.merge(pd.read_csv(real_data / "siim2020/reference_shards.csv"))
    with pytest.warns(KitWarning, match="434 rows are in no shard"):
        table = make_folds(read_table(frame, "image_name", "target", "patient_id"), shards="tfrecord")
    shards = table.frame.groupby("fold")["tfrecord"].agg(set).tolist()
    assert shards == [{0, 9, 11}, {5, 8, 13}, {1, 2, 14}, {4, 7, 10}, {3, 6, 12}]
    counts = siim_counts(table)
    assert (counts.min().tolist(), counts.max().tolist()) == ([116, 6_515, 411], [117, 6_555, 412])


@pytest.mark.parametrize("seed", range(40))
def test_any_grouped_table_gets_valid_folds_whatever_its_order(seed):
    rng = np.random.default_rng(seed)
    k = int(rng.integers(2, 8))
    count = int(rng.integers(2 * k, 12 * k))
    groups = np.repeat(np.arange(count), rng.geometric(rng.uniform(0.05, 0.9), count))
    labels = np.where(groups < 2 * k, groups % 2, rng.random(len(groups)) < rng.uniform(0, 0.5))
    table = make_folds(table_of(labels, groups), k, seed)

    frame = table.frame
    assert frame["id"].tolist() == [f"i{n}" for n in range(len(labels))]
    assert frame.groupby("g")["fold"].nunique().max() == 1
    assert frame.groupby("fold")["y"].nunique().to_dict() == dict.fromkeys(range(k), 2)
    assert np.ptp(np.bincount(frame["fold"])) <= 2 * np.bincount(groups).max()
    shuffled = read_table(frame.drop(columns="fold").sample(frac=1, random_state=seed), "id", "y", "g")
    assert folds_by_id(make_folds(shuffled, k, seed)) == folds_by_id(table)


@pytest.mark.parametrize("seed", range(20))
def test_without_groups_every_class_is_spread_as_evenly_as_it_can_be(seed):
    rng = np.random.default_rng(seed)
    k, classes = int(rng.integers(2, 8)), int(rng.integers(2, 6))
    labels = np.repeat(np.arange(classes), rng.integers(k, 80, classes))
    frame = make_folds(table_of(labels), k, seed).frame
    counts = pd.crosstab(frame["fold"], frame["y"]).to_numpy()
    assert counts.shape == (k, classes)
    assert np.ptp(counts, axis=0).max() <= 1
    assert np.ptp(counts.sum(axis=1)) <= 1


def test_each_of_several_labels_is_spread_evenly():
    frame = pd.DataFrame(np.random.default_rng(0).random((300, 3)) < [0.05, 0.2, 0.5], columns=list("abc"))
    table = make_folds(read_table(frame.reset_index(), "index", list("abc")))
    assert np.ptp(table.frame.groupby("fold")[list("abc")].sum().to_numpy(), axis=0).max() <= 1


def test_the_seed_changes_the_folds_and_image_extensions_do_not():
    table = table_of([0, 1] * 20)
    assert folds_by_id(make_folds(table, seed=1)) != folds_by_id(make_folds(table, seed=2))
    with_extensions = read_table(table.frame.assign(id=table.frame["id"] + ".jpg"), "id", "y")
    assert make_folds(with_extensions).frame["fold"].equals(make_folds(table).frame["fold"])


def test_rows_of_an_unknown_group_are_spread_over_the_folds():
    assert (
        np.bincount(make_folds(table_of([0, 1] * 10, [-1] * 10 + [None] * 10)).frame["fold"]).tolist()
        == [4] * 5
    )


@pytest.mark.parametrize("seed", range(5))
def test_duplicates_stay_in_one_fold_with_their_groups(seed):
    table = table_of([0, 1] * 20, np.arange(40) // 2)
    pairs = pd.DataFrame([("i0", "i10.jpg"), ("i11", "i20"), ("i30", "in_test"), ("in_test", "i38")])
    folds = folds_by_id(make_folds(table, seed=seed, duplicates=pairs))
    assert len({folds[id] for id in ("i0", "i1", "i10", "i11", "i20", "i21")}) == 1
    assert folds["i31"] == folds["i39"]


def test_the_users_fold_column_is_used_as_it_is():
    table = table_of([0, 1, 0, 1, 0, 1], fold=[1, 1, 0.0, 0, -1, -1])
    assert make_folds(table, k=2).frame["fold"].tolist() == [1, 1, 0, 0, -1, -1]
    with pytest.warns(KitWarning, match="own 'fold' column, with 2 folds, is used as it is"):
        assert make_folds(table).frame["fold"].tolist() == [1, 1, 0, 0, -1, -1]
    for options in ({"k": 3}, {"seed": 1}, {"duplicates": pd.DataFrame({"a": ["i0"], "b": ["i2"]})}):
        with pytest.raises(KitError, match="replace=True"):
            make_folds(table, **options)
    with pytest.raises(KitError, match="No id in `duplicates`"):
        make_folds(table, 2, duplicates=pd.DataFrame({"a": [0], "b": [2]}), replace=True)
    with pytest.raises(KitError, match="from 2 to 100"):
        make_folds(table, 101, replace=True)
    assert set(make_folds(table, k=3, replace=True).frame["fold"]) == {0, 1, 2}


@pytest.mark.parametrize(
    ("table", "k", "message"),
    [
        (table_of([0] * 6), 2, "a single class"),
        (table_of([1, 1, 0, 0, 0, 0]), 3, "Only 2 groups have positives.*a fold with no positives"),
        (table_of([0, 1, 0, 0], fold=[0, 0, 1, 1]), 2, "Fold 1 has no positives"),
        (table_of([0, 1, 0, 1], [7, 7, 8, 8]), 3, "needs 3 groups, and the table has 2"),
        (table_of([0, 1, 0, 1]), 1, "k=1 is not valid"),
        (read_table(pd.DataFrame({"id": [1, 2]}), "id"), 2, "no labels"),
    ],
)
def test_folds_that_cannot_be_scored_are_refused(table, k, message):
    with pytest.raises(KitError, match=message):
        make_folds(table, k)


def test_a_class_too_rare_for_every_fold_is_named():
    with pytest.warns(KitWarning, match="Fewer than 3 groups have rare"):
        make_folds(table_of(["a", "b"] * 3 + ["rare"] * 2), k=3)


def test_folds_that_share_a_group_are_refused():
    check_folds(table_of([0, 1, 0, 1], ["p", -1, "q", -1], fold=[0, 0, 1, 1]))
    with pytest.raises(KitError, match=r"more than one fold.*q \(folds 0, 1\)"):
        check_folds(table_of([0, 1, 0, 1], list("pqqr"), fold=[0, 0, 1, 1]))
