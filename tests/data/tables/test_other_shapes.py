"""Labels in file names, long tables, COCO's JSON, and a file's first rows."""

import json
import shutil

import pandas as pd
import pytest

from kitlib import KitError, read_table
from kitlib.data.tables import parsing

NAMES = ["cat.0.jpg", "dog.0.jpg", "eel.1.jpg"]
LONG = pd.DataFrame(
    {"key": list("wxyz"), "image": list("aabb"), "name": ["mass", "age", "age", "mass"], "y": [1.5, 2, 3, 4]}
)


@pytest.mark.parametrize("kind", ["folder", "zip", "table"])
def test_a_pattern_finds_the_labels_in_names(kind, tmp_path):
    (folder := tmp_path / "train").mkdir()
    for name in NAMES:
        (folder / name).touch()
    sources = {"folder": folder, "zip": shutil.make_archive(folder, "zip", tmp_path, "train")}
    source = sources.get(kind, pd.DataFrame({"id": NAMES}))
    assert read_table(source, "id", "y", label_pattern=r"^(\w+)\.").frame["y"].tolist() == [
        "cat",
        "dog",
        "eel",
    ]
    for pattern, message in {
        "(cat|dog)": "no label in eel.1.jpg",
        "cat": "no group",
        "(": "no regular",
    }.items():
        with pytest.raises(KitError, match=message):
            read_table(source, "id", "y", label_pattern=pattern)


def test_a_long_table_gets_a_column_for_each_target():
    table = read_table(
        LONG.assign(farm=list("ppqq")), "image", "y", "farm", task="regression", target_name="name"
    )
    expected = {"image": ["a", "b"], "farm": ["p", "q"], "age": [2, 3], "mass": [1.5, 4]}
    assert (table.frame.to_dict("list"), table.target) == (expected, ("age", "mass"))
    assert read_table(LONG.drop(columns="y"), "image", target_name="name").frame.to_dict("list") == {
        "image": ["a", "b"]
    }


@pytest.mark.parametrize(
    ("frame", "message"),
    [(LONG[:3], "b has no value for mass"), (LONG.assign(name="age"), "same 'name' again")],
)
def test_a_long_table_needs_each_target_once(frame, message):
    with pytest.raises(KitError, match=message):
        read_table(frame, "image", "y", task="regression", target_name="name")


def test_cocos_images_get_all_their_categories(tmp_path):
    labels = [{"image_id": image, "category_id": label} for image, label in ((8, 1), (7, 1), (7, 2), (7, 2))]
    (path := tmp_path / "a.json").write_text(
        json.dumps({"images": [{"id": 7}, {"id": 8}], "annotations": labels})
    )
    table = read_table(path, "id", "category_id")
    assert (table.task, table.frame["category_id"].tolist()) == ("multilabel", ["1|2", "1"])
    path.write_text('{"rows": []}')
    with pytest.raises(KitError, match="neither a list of rows nor COCO"):
        read_table(path, "id")


def test_the_head_of_a_long_file_is_whole_rows_of_text(tmp_path, monkeypatch):
    monkeypatch.setattr(parsing, "_HEAD_CHARACTERS", 203)
    (tmp_path / "a.csv").write_text("id,y\n" + "".join(f"a{row},007\n" for row in range(99)))
    head = parsing.read_head(tmp_path / "a.csv")
    assert 5 < len(head) < 99 and set(head["y"]) == {"007"}


def test_a_stray_full_stop_makes_no_new_class():
    frame = pd.DataFrame({"id": range(8), "y": ["ash", "elm", "oak", "ash."] * 2})
    with pytest.raises(KitError, match=r"row 3 \(ash\.\).*only by a full stop"):
        read_table(frame, "id", "y")
    assert len(read_table(frame, "id", "y", classes=frame["y"][:4]).classes) == 4
