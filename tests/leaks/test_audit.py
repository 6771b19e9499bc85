"""The audit's checks of tables. Those of pictures are in test_duplicates.py."""

import numpy as np
import pandas as pd
import pytest

from kitlib import KitError, audit, make_folds, read_table


def train_frame(rows=600):
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "image": [f"train{row}" for row in range(rows)],
            "patient": [f"p{row // 3}" for row in range(rows)],
            "target": (np.arange(rows) < rows // 6).astype(
                int
            ),  # Sorted by label, and patients share theirs.
            "age": random.integers(20, 80, rows),
        }
    )


def train_table(**columns):
    return read_table(train_frame().assign(**columns), id="image", target="target", group="patient")


def other_table(ids=("x", "y"), **columns):
    """Read as a test table usually is: with no `group`."""
    return read_table(pd.DataFrame({"image": ids, "patient": "new", "age": 50} | columns), id="image")


def test_clean_tables_are_ok_and_the_report_says_what_it_could_not_check():
    report = audit(make_folds(train_table()), other_table())
    assert report.ok and report.training_only_columns == () and report.predictive_columns == {}
    assert list(report.duplicates)[:2] == ["id_a", "id_b"] and report.duplicates.empty
    assert "Not checked: pictures in train, test, which needs Records." in repr(report)
    bare = repr(audit(read_table(train_frame(), id="image")))
    assert all(what in bare for what in ("folds, since", "no test set", "groups in train", "labels, since"))


def test_groups_across_folds_are_a_leak_that_the_remedy_mends():
    folds = np.arange(600) // 3 % 2
    folds[[0, 599]] = 1, -1
    table = train_table(fold=folds)
    report = audit(table)
    assert not report.ok
    assert report.shared_groups.values.tolist() == [["p0", "fold 0, fold 1"], ["p199", "fold -1, fold 1"]]
    assert "make_folds(table, replace=True)" in repr(report)
    assert audit(make_folds(table, replace=True)).ok


def test_groups_shared_with_the_test_set_are_found_though_it_was_read_without_a_group():
    report = audit(train_table(), other_table(patient=["p7", "new"]))
    assert not report.ok and report.shared_groups.values.tolist() == [["p7", "test, train"]]


def test_groups_match_when_one_table_read_them_as_numbers(tmp_path):
    (tmp_path / "test.csv").write_text("image,patient\nx,007\ny,\nz,900\n")
    train = train_table(patient=[f"{row // 3:03}" for row in range(600)])
    assert audit(train, read_table(tmp_path / "test.csv", id="image")).shared_groups.group.tolist() == ["007"]


@pytest.mark.parametrize("unknown", [-1, None])
def test_unknown_groups_are_not_one_patient(unknown):
    train = train_table(patient=[unknown] * 300 + list(range(300)), fold=np.arange(600) % 2)
    assert audit(train, other_table(patient=[unknown, 1000])).ok


def test_ids_shared_with_other_sets_match_with_or_without_an_extension():
    external = [other_table(["e", "f"], patient="q"), other_table(["train9", "g"], patient="r")]
    report = audit(train_table(), other_table(["train5.jpg", "y"]), external)
    assert not report.ok
    assert report.shared_ids.values.tolist() == [["train5", "test, train"], ["train9", "external 1, train"]]


def test_columns_that_the_test_set_lacks_or_leaves_empty_only_warn():
    train = make_folds(train_table(biopsy="no", Site="arm", size=1.5))
    report = audit(train, other_table(size=np.nan, site="leg"))
    assert report.ok and report.training_only_columns == ("biopsy", "size")
    assert "training only: biopsy, size" in repr(report)


def test_columns_that_give_the_label_away_in_any_form_and_no_others():
    sick, random = train_frame().target.to_numpy() == 1, np.random.default_rng(1)
    leaks = {
        "words": np.where(sick, "mel", random.choice(["nv", "bcc"], 600)),
        "number": random.normal(-6 * sick),
        "middle_code": np.where(sick, 1, random.choice([0, 2], 600)),
        "filled_in": np.where(sick, [f"lesion{row}" for row in range(600)], None),
        "measured": np.where(sick, random.random(600), np.nan),
    }
    harmless = {
        "useful": random.normal(1.0 * sick),
        "file": [f"{row}.jpg" for row in range(600)],
        "row": np.arange(600),
        "constant": 1,
        "empty": np.nan,
    }
    report = audit(train_table(**leaks, **harmless))
    assert report.ok and set(report.predictive_columns) == set(leaks)
    assert report.predictive_columns["words"] == 1


def test_several_classes_or_labels():
    classes = np.arange(600) % 3
    frame = train_frame().assign(dx=classes, name=np.array(["nv", "mel", "bcc"])[classes], a=classes == 0)
    multiclass = read_table(frame.drop(columns="a"), id="image", target="dx")
    multilabel = read_table(frame.drop(columns=["dx", "patient"]), id="image", target=["target", "a"])
    assert audit(multiclass).predictive_columns == audit(multilabel).predictive_columns == {"name": 1}


def test_ham10000s_diagnosis_columns(real_data):
    train = read_table(real_data / "ham10000/train.csv", id="image_name", target="target", group="lesion_id")
    report = audit(make_folds(train), read_table(real_data / "ham10000/test.csv", id="image_name"))
    assert report.ok and report.training_only_columns == ("dx", "dx_type")
    assert report.predictive_columns == {"dx": 1}


def test_the_report_escapes_users_text():
    html = audit(train_table(**{"<b>dx": "x"}), other_table(["train0", "<i>"], patient="p0"))._repr_html_()
    assert "leaks found" in html and "&lt;b&gt;dx" in html and "<b>dx" not in html


@pytest.mark.parametrize("name", ["train", "test", "external"])
def test_what_is_no_set_is_refused_by_name(name):
    with pytest.raises(KitError, match=f"`{name}.*must be Records or a Table, but it is a DataFrame"):
        audit(**{"train": train_table(), name: train_frame()})
