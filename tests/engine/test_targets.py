import numpy as np
import pandas as pd
import pytest

import kitlib as kit
from kitlib.inputs.metadata import Encoder, column_sizes
from tests.support import LINEAR, relabelled, rows

LONGER = LINEAR.replace(epochs=6)


@pytest.mark.parametrize(
    ("names", "metric"), [(["melanoma", "nevus", "keratosis"], "accuracy"), ([10, 2, 7], "macro_f1")]
)
def test_several_classes_reach_a_submission_of_labels(fit, train, test, tmp_path, names, metric):
    labels = np.array(names)[np.arange(98) % 3]
    run = fit(LONGER.replace(metric=metric), relabelled(train, "label", label=labels), test)
    columns = [f"pred_{name}" for name in sorted(names)]
    assert list(run.oof) == ["image_name", "label", *columns, "fold"] and run.score == 1
    np.testing.assert_allclose(run.oof[columns].sum(axis=1), 1, atol=1e-6)
    pd.DataFrame({"image_name": test.ids, "label": names[0]}).to_csv(tmp_path / "sample.csv", index=False)
    kit.write_submission(run.test, tmp_path / "sample.csv", tmp_path / "submission.csv")
    assert pd.read_csv(tmp_path / "submission.csv")["label"].tolist() == labels[:5].tolist()


def test_several_labels_are_learnt_each_by_itself(fit, train):
    serial = np.arange(98)
    labels = {"ETT - Normal": 1 * (serial % 3 == 0), "not blue": 1 * (serial % 3 != 2)}
    run = fit(LONGER, relabelled(train, list(labels), **labels))
    assert run.score == 1
    for name, values in labels.items():
        assert run.oof[f"pred_{name}"].round().tolist() == values.tolist()


def test_a_diagnosis_is_learnt_and_its_melanoma_class_is_scored(fit, train):
    run = fit(LONGER.replace(train_target="diagnosis", positive_class="melanoma"), train)
    assert list(run.oof) == ["image_name", "target", "pred", "fold"] and run.score == 1
    images, _, weights = next(iter(kit.dataset(train, LINEAR, fold=0, training=False)))
    classes = np.array(run.model(0)(images.numpy().astype("float32")))
    fold = train.table.frame.query("fold == 0").head(len(weights))
    assert (
        np.array(["keratosis", "melanoma", "nevus"])[classes.argmax(axis=1)].tolist()
        == fold["diagnosis"].tolist()
    )
    np.testing.assert_allclose(classes[:, 1], run.oof["pred"][fold.index], atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train_target": "diagnosis", "positive_class": "MEL"}, "keratosis, melanoma, nevus"),
        ({"train_target": "diagnosis", "positive_class": "nevus"}, "exactly the positive rows"),
        ({"train_target": "dx", "positive_class": "mel"}, "no column 'dx'"),
        ({"metadata": ["age"]}, "no column 'age'"),
        ({"metadata": ["target"]}, "cannot be metadata"),
    ],
)
def test_settings_that_the_table_contradicts(fit, train, settings, message):
    with pytest.raises(kit.KitError, match=message):
        fit(LINEAR.replace(**settings), train)


@pytest.mark.parametrize("values", [["left", "right"], [20.0, 70.0]])
def test_a_label_that_only_the_metadata_shows_is_learnt(fit, train, values):
    hidden = np.random.default_rng(0).integers(0, 2, 98)
    records = relabelled(train, "hidden", hidden=hidden, clue=np.array(values)[hidden])
    run = fit(LINEAR.replace(metadata=["clue"], learning_rate=0.05), records)
    assert run.score > 0.99 and fit(LINEAR, records).score < 0.7
    own = run.oof.query("fold == 1")["pred"]
    np.testing.assert_allclose(
        kit.predict(kit.load_run(run.path).model(1), records, fold=1)["pred"], own, atol=1e-5
    )


def test_metadata_is_fitted_on_the_training_fold_alone(fit, train):
    frame = train.table.frame
    records = relabelled(
        train, age=frame["serial"] + 1000 * frame["fold"], site=frame["fold"].map({0: "arm", 1: "leg"})
    )
    encoder = fit(LINEAR.replace(metadata=["age", "site"]), records, folds=[1])._results[1].encoder
    ages = frame.query("fold == 0")["serial"]
    assert encoder == Encoder({"site": ["arm"]}, {"age": pytest.approx([ages.mean(), ages.std(ddof=0)])})


def test_missing_and_unseen_metadata():
    known = pd.DataFrame({"age": [10, 30, np.nan], "sex": ["m", "f", None]})
    encoder = Encoder.fit(known, column_sizes(known, ["age", "sex"]))
    inputs = encoder.encode(pd.DataFrame({"age": [40, np.nan, np.inf], "sex": ["m", "x", None]}))
    assert inputs["categories"].tolist() == [[2], [0], [0]]
    assert inputs["numbers"].tolist() == [[2, 0], [0, 1], [0, 1]]
    with pytest.raises(kit.KitError, match="'old'"):
        encoder.encode(pd.DataFrame({"age": ["old"], "sex": ["m"]}))


def test_a_test_table_without_the_metadata_fails_before_training(fit, train, test, tmp_path):
    with pytest.raises(kit.KitError, match="no column 'age'"):
        fit(LINEAR.replace(metadata=["age"]), relabelled(train, age=rows(98)["serial"]), test)
    assert not list(tmp_path.rglob("*.npz"))
