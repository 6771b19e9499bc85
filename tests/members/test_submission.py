import numpy as np
import pandas as pd
import pytest

from kitlib import KitError
from kitlib.members.submission import write_submission

BINARY = pd.DataFrame({"id": ["007", "1e3"], "pred": [0.25, 1 / 3 + 0.5]})
CLASSES = pd.DataFrame(
    {"id": ["007", "1e3"], "pred_3": [0.1, 0.5], "pred_10": [0.7, 0.2], "pred_2": [0.2, 0.3]}
)


@pytest.fixture
def submit(tmp_path):
    def submit(predictions, sample, **options):
        (tmp_path / "sample.csv").write_text(sample.replace("|", "\n"))
        out = write_submission(predictions, tmp_path / "sample.csv", tmp_path / "new/out.csv", **options)
        return "|".join(out.read_text().splitlines())

    return submit


@pytest.mark.parametrize(
    ("predictions", "sample", "expected"),
    [
        (BINARY, "name,target|1e3,0|007,0", "name,target|1e3,0.8333333333333333|007,0.25"),
        (BINARY, "id,target|007.jpg,0.3|1e3.jpg,0.3", "id,target|007.jpg,0.25|1e3.jpg,0.8333333333333333"),
        (BINARY, "target,id|0,1e3|0,007", "target,id|0.8333333333333333,1e3|0.25,007"),
        (CLASSES, "id,label|1e3,4|007,4", "id,label|1e3,3|007,10"),
        (CLASSES, "id,2,3,10|007,0,0,0|1e3,0,0,0", "id,2,3,10|007,0.2,0.1,0.7|1e3,0.3,0.5,0.2"),
        (
            pd.DataFrame({"uid": ["1.2.8"], "pred_CVC": [0.9], "pred_ETT - Abnormal": [0.8]}),
            "uid,ETT - Abnormal,CVC|1.2.8,0,0",
            "uid,ETT - Abnormal,CVC|1.2.8,0.8,0.9",
        ),
        (pd.DataFrame({"id": [5, 6], "target": [0.5, 0.6]}), "id,target|6,0|5,0", "id,target|6,0.6|5,0.5"),
    ],
)
def test_the_samples_columns_and_order(submit, predictions, sample, expected):
    assert submit(predictions, sample) == expected


def test_a_binary_target_as_labels_or_two_columns(submit):
    assert submit(BINARY, "id,y|007,cat|1e3,cat", classes=("cat", "dog")) == "id,y|007,cat|1e3,dog"
    assert submit(BINARY, "id,y|007,0|1e3,0", classes=(0, 1)) == "id,y|007,0|1e3,1"
    assert submit(BINARY[:1], "id,dog,cat|007,0,0", classes=("cat", "dog")) == "id,dog,cat|007,0.25,0.75"


def test_words_for_a_sample_of_numbers_need_the_classes(submit):
    words, sample = CLASSES.rename(columns={"pred_10": "pred_mel"}), "id,y|007,0|1e3,0"
    with pytest.raises(KitError, match=r"holds numbers.*classes="):
        submit(words, sample)
    assert submit(words, sample, classes=[3, "mel", 2]) == "id,y|007,mel|1e3,3"
    assert submit(words, sample, classes=[7, 8, 9]) == "id,y|007,8|1e3,7"


@pytest.mark.parametrize(
    ("cell", "options", "written"),
    [
        ("2 3", {}, ["10 2", "3 2"]),
        ("2 3 new", {"classes": [3, 10, 2]}, ["10 2 3", "3 2 10"]),
        ('"2,3"', {}, ['"10,2"', '"3,2"']),
        ("2", {"top": 9, "separator": "/"}, ["10/2/3", "3/2/10"]),
        ("2 3", {"top": 1}, ["10", "3"]),
        ("no label", {"top": 1}, ["10", "3"]),
        ("0 1", {}, ["10 2", "3 2"]),
    ],
)
def test_ranked_guesses_follow_the_sample_or_top(cell, options, written, submit):
    assert submit(CLASSES, f"id,y|007,{cell}|1e3,{cell}", **options) == "id,y|007,{}|1e3,{}".format(*written)


@pytest.mark.parametrize(
    ("predictions", "cell", "top", "message"),
    [
        (BINARY, "0", 2, "needs predictions for several classes"),
        (CLASSES, "3 0.25", None, "confidences"),
        (CLASSES, "no label", None, "'no label', hold several words, but no class.*top=1"),
        (CLASSES.rename(columns={"pred_3": "pred_blue tit"}), "robin", 2, "'blue tit' hold"),
        (CLASSES, "3", 0, "from 1 to 1000"),
    ],
)
def test_guesses_that_cannot_be_ranked_are_refused(predictions, cell, top, message, submit):
    with pytest.raises(KitError, match=message):
        submit(predictions, f"id,y|007,{cell}|1e3,{cell}", top=top)


def test_label_lists_and_names_are_copied_from_a_file_in_any_encoding(tmp_path):
    for cells, options in ((["1,0", "2,10"], {"separator": ","}), (["NA", "берёза"], {"encoding": "cp1251"})):
        labels, file = pd.DataFrame({"id": ["a", "b"], "y": cells}), tmp_path / "labels.csv"
        labels.to_csv(file, index=False, encoding=options.get("encoding"))
        out = write_submission(file, file, tmp_path / "out.csv", **options)
        assert pd.read_csv(out, dtype=str, keep_default_na=False)["y"].tolist() == cells


@pytest.mark.parametrize(
    ("predictions", "sample", "message"),
    [
        (BINARY[:1], "id,y|007,0|1e3,0", "missing from the predictions: 1e3"),
        (BINARY, "id,y|007,0", "missing from the sample: 1e3"),
        (pd.concat([BINARY, BINARY]), "id,y|007,0|1e3,0", "repeat in the predictions"),
        (BINARY, "id,y|007,0|007.png,0|1e3,0", "repeat in the sample"),
        (BINARY.assign(pred=[np.nan, 1]), "id,y|007,0|1e3,0", "NaN.*007"),
        (BINARY.assign(pred=[0, np.inf]), "id,y|007,0|1e3,0", "infinity.*1e3"),
        (BINARY, "id,y|007,cat|1e3,cat", "classes="),
        (CLASSES.assign(pred_2=0.9), "id,y|007,0|1e3,0", "separator=.*classes="),
        (BINARY.assign(pred=[0, 1]), "id,y|007,2|1e3,1", "classes="),
        (CLASSES, "id,a,b|007,0,0|1e3,0,0", "columns a, b"),
        (BINARY.rename(columns={"pred": "p"}), "id,y|007,0|1e3,0", "need a column 'pred'"),
        (None, "id,y|007,0", "no test predictions"),
        (np.zeros(2), "id,y|007,0", "DataFrame or a path"),
    ],
)
def test_bad_input_leaves_the_earlier_file(submit, tmp_path, predictions, sample, message):
    submit(BINARY[:1], "id,y|007,0")
    with pytest.raises(KitError, match=message):
        submit(predictions, sample)
    assert [path.read_text() for path in (tmp_path / "new").iterdir()] == ["id,y\n007,0.25\n"]


@pytest.mark.parametrize("competition", ["siim2020", "ham10000", "isic2024"])
def test_real_samples_get_probabilities(real_data, tmp_path, competition):
    path = real_data / competition / "sample_submission.csv"
    expected = pd.read_csv(path).assign(target=lambda sample: np.linspace(0.1, 0.9, len(sample)))
    predictions = expected.rename(columns={"target": "pred"}).iloc[::-1]
    pd.testing.assert_frame_equal(
        pd.read_csv(write_submission(predictions, path, tmp_path / "s.csv")), expected
    )
