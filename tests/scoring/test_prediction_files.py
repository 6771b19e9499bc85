"""However a prediction file is written, it reads the same."""

import numpy as np
import pandas as pd
import pytest

from kitlib import KitError, compare, read_table, write_submission
from kitlib.data.tables.table import label_matrix, task_of
from kitlib.members.pool import line_up, line_up_tests
from tests.members.fakes import FakeRun

pytestmark = pytest.mark.filterwarnings("error::kitlib.KitWarning")
WORDS = [("0", "1"), ("0.0", "1.0"), ("False", "TRUE"), ("no", "Yes"), ("benign", "Malignant")]


def write_somehow(frame, path, random):
    def pick(*choices):
        return choices[random.integers(len(choices))]

    frame = frame.sample(frac=1, random_state=random).iloc[:, random.permutation(frame.shape[1])]
    frame = frame.rename(columns=pick(str, str.upper, str.title, lambda name: f" {name} "))
    sep, decimal = pick((",", "."), (";", ","), ("\t", "."))
    text = frame.to_csv(sep=sep, decimal=decimal, index=pick(True, False), lineterminator=pick("\n", "\r\n"))
    path.write_bytes((pick("", "My predictions\n\n") + text).encode(pick("utf-8", "utf-8-sig", "utf-16")))
    return path


@pytest.mark.parametrize("seed", range(32))
def test_any_layout_header_and_spelling_reads_the_same(seed, tmp_path):
    random = np.random.default_rng(seed)
    task = ["binary", "multiclass", "multilabel", "regression"][seed % 4]
    run = FakeRun("a", task=task, rows=40)
    oof = run.oof.rename(columns={"dx": "label"})
    if task == "binary":
        oof["target"] = np.array(WORDS[seed // 4 % len(WORDS)])[oof.target]
    elif task == "multiclass":
        oof["label"] = oof.label.str.upper()
    elif task == "regression":
        oof = oof.rename(columns={"mass": "target"})
    test = run.test.rename(columns=lambda name: "target" if name == "pred" else name.removeprefix("pred_"))
    files = (
        write_somehow(oof, tmp_path / "oof.csv", random),
        write_somehow(test, tmp_path / "sub.csv", random),
    )

    pool = line_up({"run": run, "files": files}, None)
    assert np.array_equal(*pool.predictions) and not pool.other_folds
    assert pool.members[1].table.task == task  # So its labels were read, and found equal to the run's.
    assert np.array_equal(*line_up_tests(pool.members, task_of(pool.table)).values())
    alone = line_up([files[0]], None, "rmse" if task == "regression" else "auc")
    assert alone.score(alone.predictions[0]) == pytest.approx(pool.score(pool.predictions[0]))

    predictions = write_somehow(run.test, tmp_path / "test.csv", random)
    written = pd.read_csv(write_submission(predictions, test, tmp_path / "out.csv"))
    pd.testing.assert_frame_equal(written, test)


def test_another_column_is_never_taken_for_the_labels_in_silence():
    run = FakeRun("a", rows=40)
    male = run.oof.drop(columns="target").assign(is_male=[0, 1] * 20)
    assert compare(male, male, run.table).scores.score[0] == compare(male, run).scores.score[1]
    with pytest.raises(KitError, match="table="):
        compare(male, male)


def test_further_columns_are_passed_over():
    rows = pd.DataFrame({"note": "x", "name": list("abcd"), "target": [0, 1] * 2, "pred": 0.5})
    test = pd.DataFrame({"age": [30.5, 41.0], "target": [0.25, 0.75], "name": ["t", "u"]})
    for file in (test, test.drop(columns="age").rename(columns={"target": "risk"}).assign(note="x")):
        pool = line_up([(rows, file)], None)
        (found,) = line_up_tests(pool.members, task_of(pool.table)).values()
        assert found["pred"].to_dict() == {"t": 0.25, "u": 0.75}
    with pytest.raises(KitError, match="Any of age, risk may hold"):
        line_up([(rows, test.rename(columns={"target": "risk"}))], None)


def test_a_class_named_na_is_read_where_the_predictions_name_it(tmp_path):
    (file := tmp_path / "oof.csv").write_text("id,region,pred_EU,pred_NA\na,NA,0.1,0.9\nb,EU,0.8,0.2\n")
    assert label_matrix(line_up([file], None).table).tolist() == [[0, 1], [1, 0]]


def test_one_hot_labels_in_a_file_are_classes_where_the_task_matters():
    rows = pd.DataFrame({"id": range(4), "a": [0, 1] * 2, "b": [1, 0] * 2, "pred_a": 0.4, "pred_b": 0.3})
    assert compare(rows, rows, metric="accuracy").scores.score[0] == 0.5
    table = read_table(rows, "id", ["a", "b"], task="multiclass")
    assert compare(rows, rows, table, metric="accuracy").scores.score[0] == 0.5


@pytest.mark.parametrize(
    ("cells", "options", "columns"),
    [
        (["nevus", "melanoma", "lentigo"], {"positive": "melanoma"}, ["pred"]),
        ([1, 2, 1], {"positive": 2}, ["pred"]),
        (["01", "02", "03"], {}, ["pred_1", "pred_2", "pred_3"]),
        (["a", "b a", ""], {"separator": " "}, ["pred_b", "pred_a"]),
        (["low", "high", "mid"], {"task": "ordinal", "classes": ["low", "mid", "high"]}, ["pred"]),
    ],
)
def test_labels_are_read_as_the_table_reads_them(cells, options, columns):
    rows = pd.DataFrame({"id": list("xyz"), "dx": cells})
    table, oof = read_table(rows, "id", "dx", **options), rows.assign(**dict.fromkeys(columns, 0.5))
    assert np.array_equal(line_up([oof], table).y, label_matrix(table))
    with pytest.raises(KitError, match="conflicting labels"):
        line_up([oof.assign(dx=np.roll(cells, 1))], table)
