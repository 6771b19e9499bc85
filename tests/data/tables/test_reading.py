import json

import numpy as np
import pandas as pd
import pytest

from kitlib import KitError, make_folds, read_table
from kitlib.data.tables.storing import load_table, save_table
from kitlib.data.tables.table import group_keys, label_matrix, task_of
from kitlib.inputs.metadata import column_sizes

pytestmark = pytest.mark.filterwarnings("error::kitlib.KitWarning")


def table_of(labels, **options):
    return read_table(pd.DataFrame({"id": range(len(labels)), "y": labels}), "id", "y", **options)


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        ([0, 1, 0], {}),
        ([0.0, 1.0, 0.0], {}),
        (["0", "1.0", "0,0"], {}),
        ([False, True, False], {}),
        (["No", "yes ", "NO"], {}),
        (["benign", "malignant", "Benign"], {}),
        (["nevus", "melanoma", "nevus"], {"positive": "Melanoma"}),
        (["nevus", "melanoma", "lentigo"], {"positive": "melanoma"}),
        ([-1, 1, -1], {"positive": 1}),
        ([1, 0, 1], {"positive": 0}),
    ],
)
def test_binary_labels(labels, options):
    table = table_of(labels, **options)
    assert (table.task, table.frame["y"].tolist()) == ("binary", [0, 1, 0])


def test_several_words_can_be_positive():
    assert table_of(["MEL", "melanoma", "nevus"], positive=["MEL", "melanoma"]).frame["y"].tolist() == [
        1,
        1,
        0,
    ]


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (["nevus", "melanoma", "nevus"], {}, "not clear what is positive.*positive=.melanoma"),
        ([1, 2, 1], {}, "not clear what is positive"),
        (["nevus", "melanoma"], {"positive": "mel"}, "does not occur. Choose from: melanoma, nevus"),
        ([0, None, 1], {}, "missing in row 1"),
        (["0", "1", "?"], {}, r"mixes numbers and words, as in row 2 \(\?\)"),
        ([0, 1, -1], {}, r"row 2 \(-1\)"),
        (["benign"] * 3 + ["malignant"] * 2 + ["malignant."], {}, r"a third only in row 5 \(malignant\.\)"),
        (["a", "d"], {"classes": ["a", "b", "c"]}, r"row 1 \(d\) is not in classes="),
    ],
)
def test_unclear_labels_are_refused(labels, options, message):
    with pytest.raises(KitError, match=message):
        table_of(labels, **options)


def test_classes_are_sorted_by_number_or_as_listed():
    table = table_of([10, 2, 0, 2])
    assert task_of(table).columns == ["pred_0", "pred_2", "pred_10"]
    assert label_matrix(table).argmax(axis=1).tolist() == [2, 1, 0, 1]
    assert label_matrix(table_of(["a", "c"], classes=["c", "b", "a"])).tolist() == [[0, 0, 1], [1, 0, 0]]


def test_soft_and_several_labels():
    assert label_matrix(table_of([0.25, 1]))[:, 0].tolist() == [0.25, 1]
    table = read_table(pd.DataFrame({"id": [1, 2], "a": [0, 1], "b - c": [True, True]}), "id", ["a", "b - c"])
    assert (table.task, label_matrix(table).tolist()) == ("multilabel", [[0, 1], [1, 1]])


@pytest.mark.parametrize("unknown", [None, -1, -1.0, "-1", "", " ", "NA"])
def test_a_row_without_a_group_is_its_own_group(unknown):
    frame = pd.DataFrame({"id": list("abcd"), "patient": [7, "7.0", unknown, unknown]})
    assert pd.factorize(group_keys(read_table(frame, "id", group="patient")))[0].tolist() == [0, 0, 1, 2]


def test_a_group_column_may_be_empty():
    table = read_table(pd.DataFrame({"id": list("ab"), "patient": None}), "id", group="patient")
    assert len(set(group_keys(table))) == 2


def test_the_users_frame_is_left_alone():
    frame = pd.DataFrame({"ID ": [7, 8], "y": ["no", "yes"]}, index=[5, 5])
    before = frame.copy()
    assert read_table(frame, "id", "y").frame.to_dict("list") == {"id": ["7", "8"], "y": [0, 1]}
    pd.testing.assert_frame_equal(frame, before)


def test_class_subfolders_make_a_table(tmp_path):
    for file in ("benign/a.jpg", "benign/.b.jpg", "benign/notes.txt", "malignant/c.PNG"):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).touch()
    assert read_table(tmp_path, "id", "y").frame.to_dict("list") == {"id": ["a", "c"], "y": [0, 1]}
    (tmp_path / "malignant/a.jpg").touch()
    assert read_table(tmp_path, "id", "y").ids.tolist() == ["benign/a", "malignant/a", "malignant/c"]


def test_what_is_no_table_or_was_edited_is_refused():
    table = table_of([0, 1, 0, 1])
    with pytest.raises(KitError, match="must be a Table, but it is a DataFrame"):
        make_folds(table.frame)
    table.frame.loc[0, "id"] = "1"
    with pytest.raises(KitError, match="repeats ids: 1"):
        make_folds(table)


def test_a_stored_table_keeps_roles_types_and_values(tmp_path):
    frame = pd.DataFrame(
        {
            "id": ["00123", "NA", "é"],
            "y": ["b", "c", "a"],
            "patient": ["1", None, "1"],
            "size": np.array([0.1, np.nan, np.inf], "float32"),
            "count": pd.array([1, None, 2**60], "Int64"),
            "site": pd.Categorical(["x", None, "w"], ["x", "w"], ordered=True),
            "seen": pd.to_datetime(["2020-01-02", None, "2021-03-04"]),
            "flag": [True, False, True],
        }
    )
    table = read_table(frame, "id", "y", "patient")
    save_table(table, tmp_path / "table.json")
    loaded = load_table(tmp_path / "table.json")
    pd.testing.assert_frame_equal(loaded.frame, table.frame)
    assert (loaded.id, loaded.target, loaded.group, loaded.classes) == ("id", "y", "patient", ("a", "b", "c"))


@pytest.mark.parametrize(
    ("edit", "message"), [({"rows": 3}, "is damaged"), ({"version": 99}, "newer kitlib")]
)
def test_a_damaged_or_newer_stored_table_is_refused(edit, message, tmp_path):
    file = tmp_path / "table.json"
    save_table(table_of([0, 1]), file)
    file.write_text(json.dumps(json.loads(file.read_text()) | edit))
    with pytest.raises(KitError, match=message):
        load_table(file)


def test_numbers_that_a_stray_cell_keeps_as_text_are_no_categories():
    ages = pd.Series([*map(str, range(20, 60)), "about 40"], name="age")
    with pytest.raises(KitError, match=r"'age' holds numbers as text, such as 'about 40'.*category"):
        column_sizes(ages.to_frame(), ["age"])
    with pytest.raises(KitError, match="such as '20 years'"):
        column_sizes((ages[:-1] + " years").to_frame(), ["age"])
    assert column_sizes(ages.astype("category").to_frame(), ["age"]) == {"age": 42}
