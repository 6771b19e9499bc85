"""Eight competitions' tables and samples, from `read_table` to the file, with perfect predictions."""

import gzip
import zipfile

import numpy as np
import pandas as pd
import pytest

from kitlib import KitError, KitWarning, make_folds, read_table, write_submission
from kitlib.data.tables.table import case_table, label_matrix
from kitlib.scoring.intervals import score_table_rows
from kitlib.scoring.predictions import Output
from kitlib.tasks.metrics import as_metric

pytestmark = [
    pytest.mark.filterwarnings("error::kitlib.KitWarning"),
    pytest.mark.filterwarnings("ignore:Fewer than:kitlib.KitWarning"),
]
# The training table, how it is read, the metric with its perfect score, the sample and the submission.
LAYOUTS = {
    "aptos": ("id,y|a,0|b,4|c,1|d,2", {"task": "ordinal"}, ("qwk", 1), "id,y|b,0|c,0", "id,y|b,4|c,1"),
    "pawpularity": ("id,y|a,63|b,1|c,100", {"task": "regression"}, ("rmse", 0), "id,y|b,0", "id,y|b,1.125"),
    "csiro": (
        "id,Dry_g,GDM_g|test/A.jpg,1,2|test/B.jpg,3,4",
        {"target": ["Dry_g", "GDM_g"], "task": "regression"},
        ("r2", 1),
        "sample_id,target|B__GDM_g,0.0|B__Dry_g,0.0",
        "sample_id,target|B__GDM_g,4.125|B__Dry_g,3.125",
    ),
    "rsna": (
        "id,side,y|1,7_L,1|2,7_L,1|3,7_R,0|4,8_L,1|5,8_R,0",
        {"case": "side"},
        ("pf1", 1),
        "side,y|7_R,0.02|7_L,0.02",
        "side,y|7_R,0.0|7_L,1.0",
    ),
    "dogs": (
        "id,y|a,pug|b,chow|c,akita",
        {},
        ("log_loss", 0),
        "id,pug,akita,chow|b,.3,.3,.3",
        "id,pug,akita,chow|b,0.0,0.0,1.0",
    ),
    "isic2019": (
        "id,MEL,NV,UNK|a,1.0,0.0,0.0|b,0.0,1.0,0.0",
        {"target": ["MEL", "NV", "UNK"], "task": "multiclass"},
        ("balanced_accuracy", 1),
        "id,MEL,NV,UNK|b,0.0,0.0,0.0",
        "id,MEL,NV,UNK|b,0.0,1.0,0.0",
    ),
    "plants": (
        "id,y|a.jpg,rust complex|b.jpg,healthy",
        {"separator": " "},
        ("f1", 1),
        "id,y|a.jpg,healthy|b.jpg,healthy",
        "id,y|a.jpg,complex rust|b.jpg,healthy",
    ),
    "flowers": ("id,y|a,103|b,0|c,7", {"task": "multiclass"}, ("macro_f1", 1), "id,y|a,0", "id,y|a,103"),
    "padded classes": ("id,y|a,01|b,02|c,03", {}, ("accuracy", 1), "id,y|b,01", "id,y|b,02"),
    "two words": ("id,y|a,no|b,yes|c,no|d,yes", {}, ("f1", 1), "id,y|b,no", "id,y|b,yes"),
}
PRED = pd.DataFrame({"id": ["007", "=1"], "pred": [0.2, 2.6]})


@pytest.fixture
def saved(tmp_path):
    def saved(name, text):
        (tmp_path / name).write_text(text.replace("|", "\n"))
        return tmp_path / name

    return saved


@pytest.fixture
def submit(saved, tmp_path):
    def submit(predictions, sample, **options):
        out = write_submission(predictions, saved("sample.csv", sample), tmp_path / "out.csv", **options)
        return "|".join(out.read_text().splitlines())

    return submit


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_table_leads_to_its_submission(name, saved, submit):
    train, options, (metric, perfect), sample, expected = LAYOUTS[name]
    table = make_folds(read_table(saved("train.csv", train), "id", **{"target": "y", **options}), 2)
    assert score_table_rows(table, label_matrix(table), metric) == pytest.approx(perfect, abs=1e-9)
    rows = case_table(table)
    pred = label_matrix(rows) + 0.125 * (table.task in ("regression", "ordinal"))
    wanted = [f"|{id.removeprefix('test/').removesuffix('.jpg')}" in sample for id in rows.ids]
    assert (
        submit(Output.of(table, as_metric(metric)).frame(rows.id, rows.ids[wanted], pred[wanted]), sample)
        == expected
    )


def test_a_class_that_training_lacked_gets_a_column(submit):
    predictions = pd.DataFrame({"id": ["a"], "pred_mel": [0.25], "pred_NV": [0.75]})
    with pytest.warns(KitWarning, match="has UNK, which the predictions lack"):
        assert submit(predictions, "ID,MEL,UNK,NV|a,.3,.3,.3") == "ID,MEL,UNK,NV|a,0.25,0.0,0.75"


@pytest.mark.parametrize(
    ("labels", "example", "written"),
    [(["a b", "c"], "c", ["a b", "c"]), ([1.0, 3.0], "0", ["1", "3"]), (["01", "02"], "01", ["01", "02"])],
)
def test_ready_made_labels_are_copied(labels, example, written, submit, saved):
    frame = pd.DataFrame({"id": ["007", "=1"], "y": labels})
    for predictions in (frame, saved("mine.csv", frame.to_csv(index=False))):
        assert submit(predictions, f"id,y|007,{example}|=1,{example}") == "id,y|007,{}|=1,{}".format(*written)


def test_grades_and_labels_from_a_file_are_told_by_an_argument(submit):
    assert submit(PRED, "id,y|007,0|=1,0", classes=range(5)) == "id,y|007,0|=1,3"
    labels = pd.DataFrame({"id": ["a", "b"], "pred_2": [0.9, 0.1], "pred_7": [0.8, 0.3]})
    assert submit(labels, "id,y|a,0|b,0 1", separator=" ") == "id,y|a,2 7|b,"


@pytest.mark.parametrize(("metric", "cell"), [("auc", "a"), ("f1", "")])
def test_a_row_gets_its_likeliest_label_unless_the_metric_scored_it_with_none(submit, metric, cell):
    table = read_table(pd.DataFrame({"id": [1, 2], "y": ["a;b", "b"]}), "id", "y", separator=";")
    predictions = Output.of(table, as_metric(metric)).frame("id", ["x"], np.array([[0.3, 0.1]]))
    assert submit(predictions, "id,y|x,b") == f"id,y|x,{cell}"


def test_the_suffix_names_the_format(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    plain = write_submission(PRED, PRED, "~/s.csv").read_bytes()
    assert plain == (tmp_path / "s.csv").read_bytes() == b"id,pred\n007,0.2\n=1,2.6\n"
    assert gzip.decompress(write_submission(PRED, PRED, "~/s.csv.gz").read_bytes()) == plain
    with zipfile.ZipFile(write_submission(PRED, PRED, "~/s.zip")) as archive:
        assert archive.read("s.csv") == plain
    for out, message in (
        ("~", "is the folder"),
        ("gs://bucket/s.csv", "local files"),
        ("~/s.xlsx", "Use .csv"),
    ):
        with pytest.raises(KitError, match=message):
            write_submission(PRED, PRED, out)
    pytest.importorskip("pyarrow")
    assert pd.read_parquet(write_submission(PRED, PRED, "~/s.parquet")).to_dict() == PRED.to_dict()
