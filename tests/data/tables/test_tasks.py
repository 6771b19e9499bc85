"""Numbers, grades, one-hot classes, labels in one cell and cases: reading, storing and folds."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

from kitlib import KitError, KitWarning, audit, make_folds, read_table
from kitlib.data import limits
from kitlib.data.folds import check_folds
from kitlib.data.tables.storing import load_table, save_table
from kitlib.data.tables.table import group_keys, label_matrix

pytestmark = pytest.mark.filterwarnings("error::kitlib.KitWarning")


def table_of(y, columns=None, **options):
    frame = pd.DataFrame(y if isinstance(y, dict) else {"y": y})
    target = list(frame) if frame.shape[1] > 1 else "y"
    return read_table(frame.assign(id=range(len(frame)), **columns or {}), "id", target, **options)


@pytest.mark.parametrize(
    ("y", "options", "classes", "labels"),
    [
        ([63, 1.5, -2], {"task": "regression"}, ("y",), [[63], [1.5], [-2]]),
        ({"a": [1, 2], "b": [0.5, 0]}, {"task": "regression"}, ("a", "b"), [[1, 0.5], [2, 0]]),
        ([10, 2.0, -1], {"task": "ordinal"}, ("-1", "2", "10"), [[10], [2], [-1]]),
        (["Bad", "ok"], {"task": "ordinal", "classes": ["ok", "bad"]}, ("ok", "bad"), [[1], [0]]),
        (
            {"a": [0, 1.0], "b": [1, 0], "UNK": [0, 0]},
            {"task": "multiclass"},
            ("a", "b", "UNK"),
            [[0, 1, 0], [1, 0, 0]],
        ),
        (["cat", "dog"], {"task": "multiclass"}, ("cat", "dog"), [[1, 0], [0, 1]]),
        (["16  0", None, "2"], {"separator": " "}, ("0", "2", "16"), [[1, 0, 1], [0, 0, 0], [0, 1, 0]]),
        (["a b, c", "c"], {"separator": ", "}, ("a b", "c"), [[1, 1], [0, 1]]),
        (["01", "02", "10"], {}, ("01", "02", "10"), np.eye(3).tolist()),
        (["1.0", "2.0", "3.0"], {}, ("1", "2", "3"), np.eye(3).tolist()),
        (["1.1", "1.10", "2"], {"classes": ["1.1", "1.10", "2"]}, ("1.1", "1.10", "2"), np.eye(3).tolist()),
    ],
)
def test_each_kind_of_target_is_read_and_stored(y, options, classes, labels, tmp_path):
    save_table(read := table_of(y, **options), tmp_path / "table.json")
    task = options.get("task", "multilabel" if "separator" in options else "multiclass")
    for table in (read, load_table(tmp_path / "table.json")):
        assert (table.task, table.classes, label_matrix(table).tolist()) == (task, classes, labels)


@pytest.mark.parametrize(
    ("y", "message", "task"),
    [
        (range(1, 101), 'task="regression"', "multiclass"),
        (
            ["haze primary", "clear primary", "clear primary road", "haze road", "haze primary road"],
            'separator=" "',
            "multiclass",
        ),
        (["Mass|Edema", "Edema|Hernia", "Normal"], r'separator="\|"', "multiclass"),
        (["rust", "scab", "rust scab"], 'separator=" "', "multiclass"),
    ],
)
def test_a_doubtful_guess_is_refused_until_it_is_confirmed(y, message, task):
    with pytest.raises(KitError, match=message):
        table_of(y)
    assert table_of(y, task=task).task == task


def test_a_regressions_target_is_read_as_its_files_other_numbers(tmp_path):
    (tmp_path / "train.csv").write_text("id;Mass;height\na;1,250;0,5\nb;2,500;1,75\n")
    table = read_table(tmp_path / "train.csv", "id", "mass", task="regression")
    assert table.frame["mass"].tolist() == [1.25, 2.5]


def test_two_spellings_merge_only_where_they_cannot_be_two_classes():
    with pytest.warns(KitWarning, match="'Cat' and 'cat'"):
        assert table_of(["cat", "cat", "Cat", "dog", "dog", "hen", "hen"]).classes == ("cat", "dog", "hen")
    for y in (["01", "1", "2", "3"], ["a", "A", "b", "c"]):
        with pytest.raises(KitError, match="may be one class or several"):
            table_of(y * 2)
        assert table_of(y, classes=y).classes == tuple(y)


def test_what_the_table_makes_clear_is_no_question():
    assert table_of({"a": [0, 1], "b": [1, 0]}).task == "multiclass"
    assert table_of({"a": [0, 1], "b": [1, 0]}, task="multilabel").task == "multilabel"
    assert len(table_of(["great tit", "blue tit", "robin", "barn owl"]).classes) == 4
    frame = pd.DataFrame({"id": range(50), "category_id": range(50)})
    assert read_table(frame, "id", "category_id").task == "multiclass"


@pytest.mark.parametrize(
    "y",
    [
        [["a b", "c"], [], ["c"]],
        [np.array(["a b", "c"]), np.array([]), np.array(["c"])],
        [("a b", "c"), (), ("c",)],
        ['["a b","c"]', "[]", '["c"]'],
        ["['a b' 'c']", None, "['c']"],
    ],
)
def test_lists_are_several_labels(y):
    table = table_of(pd.Series(y, dtype=object))
    assert (table.classes, label_matrix(table).tolist()) == (("a b", "c"), [[1, 1], [0, 0], [0, 1]])


@pytest.mark.parametrize("word", ["NA", "None", "null"])
def test_a_word_for_nothing_is_a_class_only_where_it_is_listed(word, tmp_path):
    y = ["EU", word, "SA"]
    for options in ({}, {"separator": " "}):
        with pytest.raises(KitError, match=rf"missing in row 1.*If '{word}' is a class.*classes="):
            table_of(y, **options)
        save_table(table_of(y, classes=y, **options), tmp_path / "table.json")
        assert label_matrix(load_table(tmp_path / "table.json")).tolist() == np.eye(3).tolist()


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([1, np.inf], {"task": "regression"}, r"finite number, which row 1 \(inf\)"),
        ([1, 1e39], {"task": "regression"}, "finite number"),
        ([1, np.nan], {"task": "regression"}, "missing in row 1"),
        ([[0, 1, 0], [1, 0, 0]], {}, "0/1 vectors"),
        ([1.5, 2.5, 7], {}, 'task="regression"'),
        (["1 2", "1", "2"], {}, 'separator=" "'),
        (["mild", "bad"], {"task": "ordinal"}, "from the lowest up"),
        ({"a": [1, 1], "b": [0, 1]}, {"task": "multiclass"}, r"add up to 1, unlike row 1 \(2\)"),
        ({"a": [1, 1], "b": [0, 1]}, {"task": "ordinal"}, "single target column"),
        ([0, 1], {"task": "multilabel"}, "or a separator="),
        ([0, 1, 2], {"task": "binary"}, "positive="),
        ([0, 1], {"task": "regression", "positive": 1}, "one of the two"),
        ([0, 1], {"task": "grades"}, "'ordinal'"),
        ([0, 1], {"separator": ""}, "not valid"),
        ([0, 1, 1], {"columns": {"c": list("ppq")}, "case": "c"}, r"different labels: p\..*group="),
        ([0, 1], {"columns": {"c": ["p", None]}, "case": "c"}, "case 'c' is missing in row 1"),
    ],
)
def test_what_does_not_suit_the_task_is_refused(y, options, message):
    with pytest.raises(KitError, match=message):
        table_of(y, **options)


def test_a_stored_table_that_lost_a_column_is_called_damaged(tmp_path):
    save_table(table_of([0, 1]), file := tmp_path / "table.json")
    file.write_text(file.read_text().replace('"case": null', '"case": "gone"'))
    with pytest.raises(KitError, match=r"table\.json' is damaged.*gone"):
        load_table(file)


@pytest.mark.parametrize("seed", range(5))
def test_folds_are_stratified_for_each_task(seed):
    random = np.random.default_rng(seed)
    amount, grade = random.lognormal(size=200), random.choice(4, 200, p=[0.6, 0.2, 0.1, 0.1])
    words = np.array(["a", "b", "a b", "c"])[grade]
    for table, strata in (
        (table_of(amount, task="regression"), pd.qcut(amount, 10, labels=False)),
        (table_of(grade, task="ordinal"), grade),
        (table_of({str(one): grade == one for one in range(4)}, task="multiclass"), grade),
        (table_of(words, separator=" "), words == "c"),
    ):
        check_folds(table := make_folds(table, seed=seed))
        assert np.ptp(pd.crosstab(table.frame["fold"], strata).to_numpy(), axis=0).max() <= 1
        assert "fold" in repr(table)


@pytest.mark.parametrize("seed", range(5))
def test_neither_a_case_nor_a_group_crosses_folds(seed):
    case = np.arange(120) // 3
    patient = pd.Series((np.arange(120) + 1) // 6).mask(np.arange(120) > 30)  # Some cases span two patients.
    patient[90:] = np.arange(90, 120) // 6
    table = table_of(case % 2, {"c": case, "p": patient}, group="p", case="c")
    frame = make_folds(table, 3, seed).frame
    assert [frame.groupby(name)["fold"].nunique().max() for name in "cp"] == [1, 1]
    assert len(set(group_keys(table))) == 1 + 19 + 5  # One chain of patients, lone cases, and whole patients.


def test_a_case_in_two_folds_is_refused_and_audited():
    table = table_of([0, 0, 1, 1], {"c": list("ppqq"), "fold": [0, 1, 0, 1]}, case="c")
    with pytest.raises(KitError, match="Cases of 'c' are in more than one fold: p, q"):
        make_folds(table, 2)
    assert audit(table).shared_groups["group"].tolist() == ["case:p", "case:q"]


@pytest.mark.parametrize("task", ["regression", "ordinal"])
def test_the_audit_finds_a_column_that_gives_a_number_away(task):
    y, noise = np.random.default_rng(0).integers(5, size=(2, 200))
    assert list(audit(table_of(y, {"noise": noise, "twice": 2.0 * y}, task=task)).predictive_columns) == [
        "twice"
    ]


def test_5000_classes_get_even_folds_in_little_memory():
    table = table_of(np.arange(10_000) % 5000, task="multiclass")
    make_folds(table_of([0, 1] * 2), 2)  # So that imports are not counted.
    tracemalloc.start()
    frame = make_folds(table, 2).frame
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6  # A dense matrix takes 200e6.
    assert (frame.groupby("y")["fold"].nunique() == 2).all()


def test_labels_beyond_the_limits_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_LABEL_CELLS", 8)
    with pytest.raises(KitError, match="more than the 8 labels"):
        label_matrix(table_of([0, 1, 2]))
    with pytest.raises(KitError, match=f"to {limits.MAX_CLASSES:,}"):
        make_folds(table_of(range(limits.MAX_CLASSES + 1), task="multiclass"))
