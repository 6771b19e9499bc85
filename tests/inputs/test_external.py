import numpy as np
import pandas as pd
import pytest

import kitlib as kit
from kitlib.inputs.batches import TrainingBatches
from kitlib.inputs.examples import Examples
from tests.support import LINEAR, folder_of, painted, relabelled, rows, table_of


@pytest.fixture(scope="module")
def extra(tmp_path_factory):
    return painted(rows(24, "extra"), tmp_path_factory.mktemp("extra"))


def test_external_rows_are_mixed_within_batches_and_never_scored(fit, train, extra, capsys):
    run = fit(LINEAR.replace(epochs=1), train, external=[extra])
    assert run.history["step"].tolist() == [(48 + 24) // 8, (50 + 24) // 8] and len(run.oof) == 98
    assert capsys.readouterr().out.count("external[0]: 24 rows used, 0 left out") == 2
    examples = Examples(LINEAR, train, [extra])
    batches = TrainingBatches(LINEAR, examples, 0, replicas=3)
    assert all(0 < examples.source[batches.examples(step)].mean() < 1 for step in range(batches.steps))


def test_rows_that_share_an_id_or_a_group_with_the_validation_fold_are_left_out(train, tmp_path):
    frame = rows(6, "extra")
    # Train's row 0 is in fold 0 and its row 2 in fold 1. The copy goes by another patient's code here.
    frame.loc[0, "image_name"] = train.ids[0] + ".jpg"
    frame.loc[2:3, "patient_id"] = "img_patient_1"
    frame.loc[4:5, "patient_id"] = "-1"
    examples = Examples(LINEAR, train, [painted(frame, tmp_path)])
    used = [sorted(row - 98 for row in examples.training_rows(fold) if row >= 98) for fold in (0, 1)]
    assert used == [[2, 3, 4, 5], [0, 1, 4, 5]]
    assert "4 rows used, 2 left out" in examples.describe_external(examples.training_rows(0))[0]


def test_labels_and_columns_are_mapped(train, extra):
    words = np.array(["MEL", "NV", "BKL"])[np.arange(24) % 3]
    theirs = relabelled(extra, "dx", dx=words, years=np.arange(24) + 100)
    config, ours = LINEAR.replace(metadata=["age"]), relabelled(train, age=50)
    mapped = kit.External(theirs, labels={"MEL": 1, "NV": 0, "BKL": 0}, columns={"years": "age"})
    examples = Examples(config, ours, [mapped])
    assert examples.labels[98:, 0].tolist() == (words == "MEL").tolist()
    assert examples.metadata["age"][98:].tolist() == list(range(100, 124))
    with pytest.raises(kit.KitError, match="BKL"):
        Examples(LINEAR, train, [kit.External(theirs, labels={"MEL": 1, "NV": 0})])
    with pytest.raises(kit.KitError, match="no column 'age'"):
        Examples(config, ours, [kit.External(theirs, labels=mapped.labels)])

    by_diagnosis = LINEAR.replace(train_target="diagnosis", positive_class="melanoma")
    names = {"MEL": "melanoma", "NV": "nevus", "BKL": "lentigo"}
    examples = Examples(
        by_diagnosis, train, [kit.External(theirs, labels=names, columns={"dx": "diagnosis"})]
    )
    assert [examples.task.classes[index] for index in examples.labels[98:101].argmax(axis=1)] == list(
        names.values()
    )


def test_a_runs_test_predictions_serve_as_soft_labels(run, train, test):
    pseudo = kit.open_records(folder_of(test), kit.read_table(run.test, "image_name", "pred"))
    np.testing.assert_allclose(Examples(LINEAR, train, [pseudo]).labels[98:, 0], run.test["pred"], rtol=1e-6)


def test_groups_resolve_through_table_rows_that_have_no_record(train, extra):
    frame = pd.concat([train.table.frame, extra.table.frame[:1].assign(patient_id="img_patient_0", fold=0)])
    with pytest.warns(kit.KitWarning, match=extra.ids[0]):
        ours = kit.open_records(folder_of(train), table_of(frame), on_missing="skip")
    examples = Examples(LINEAR, ours, [extra])
    left_out = [set(range(98, 122)) - set(examples.training_rows(fold)) for fold in (0, 1)]
    assert left_out == [{98, 99}, set()]


def labelled(records, cells, **roles):
    """The same pixels, with these cells over and over as the target."""
    cells = pd.DataFrame(cells if isinstance(cells, dict) else {"y": cells})
    frame = cells.iloc[np.arange(len(records)) % len(cells)].assign(id=records.ids)
    target = list(cells) if cells.shape[1] > 1 else cells.columns[0]
    return kit.open_records(folder_of(records), kit.read_table(frame, "id", target, **roles))


HOT = {"a": [1, 0, 0], "b": [0, 1, 0], "c": [0, 0, 1]}
ONE_TWO, WORDS, LISTS = ([1, 2], {"positive": 2}), (list("abc"), {}), (["a b", "b", "c"], {"separator": " "})
GRADES = (["low", "mid", "high"], {"task": "ordinal", "classes": ["low", "mid", "high"]})
AMOUNTS = ({"p": [1.5, 2], "q": [3, 40]}, {"task": "regression"})
# Our cells and roles, theirs, what External is told, and the labels of their first rows.
ROADS = {
    "1 and 2, mapped": (
        ONE_TWO,
        (["nv", "mel"], {"positive": "mel"}),
        {"labels": {"nv": 1, "mel": 2}},
        [[0], [1]],
    ),
    "1 and 2, the other positive": (ONE_TWO, ([1, 2], {"positive": 1}), {}, [[0], [1]]),
    "1 and 2 are not 0 and 1": (ONE_TWO, ([0, 1], {}), {}, "'0', which is not among"),
    "words from 0 and 1": ((["no", "yes"], {}), ([0.25, 1], {}), {}, [[0.25], [1]]),
    "soft and swapped": (([0, 1], {}), ([0.25, 1], {}), {"labels": {0: 1, 1: 0}}, [[0.75], [0]]),
    "another spelling": (WORDS, (list("CBA"), {}), {}, np.eye(3)[::-1]),
    "one-hot into words": (WORDS, (dict(reversed(HOT.items())), {"task": "multiclass"}), {}, np.eye(3)),
    "words into one-hot": ((HOT, {"task": "multiclass"}), (list("cba"), {}), {}, np.eye(3)[::-1]),
    "merged classes": (WORDS, (list("xyc"), {}), {"labels": {"x": "a", "y": "a"}}, np.eye(3)[[0, 0, 2]]),
    "lists": (LISTS, (["c a", "a"], {"separator": " "}), {}, [[1, 0, 1], [1, 0, 0]]),
    "columns into lists": (LISTS, ({"c": [1], "b": [0], "x": [1]}, {}), {"columns": {"x": "a"}}, [[1, 0, 1]]),
    "a label column lacks": (LISTS, ({"c": [1], "b": [1]}, {}), {}, "no column 'a'"),
    "an unknown label": (LISTS, (["a z", "a"], {"separator": " "}), {}, "'z', which is not among"),
    "grades by name": (GRADES, (["high", "low", "mid"], {}), {}, [[2], [0], [1]]),
    "grades as amounts": (GRADES, ([0.5, 1.75], {"task": "regression"}), {}, [[0.5], [1.75]]),
    "an amount": (
        ([1.5, 3], {"task": "regression"}),
        ({"z": [7.5, 2]}, {"task": "regression"}),
        {},
        [[7.5], [2]],
    ),
    "amounts by name": (AMOUNTS, ({"q": [5], "pred_p": [6]}, {"task": "regression"}), {}, [[6, 5]]),
    "words are no amounts": (([1.5, 3], {"task": "regression"}), WORDS, {}, "are not numbers"),
}


@pytest.mark.parametrize(("ours", "theirs", "told", "expected"), ROADS.values(), ids=ROADS)
def test_external_labels_mean_what_they_are_spelled_as(train, extra, ours, theirs, told, expected):
    own, other = labelled(train, ours[0], **ours[1]), labelled(extra, theirs[0], **theirs[1])
    if isinstance(expected, str):
        with pytest.raises(kit.KitError, match=expected):
            Examples(LINEAR, own, [kit.External(other, **told)])
    else:
        labels = Examples(LINEAR, own, [kit.External(other, **told)]).labels
        np.testing.assert_array_equal(labels[98 : 98 + len(expected)], expected)


@pytest.mark.parametrize(
    ("cells", "roles", "name"),
    [
        ([1, 2], {"positive": 2}, 1),
        ([1, 2], {"positive": 1}, 1),
        ([0, 1], {"positive": 0}, 0),
        ([3, 1, 2], {}, 3.0),
    ],
)
def test_a_class_weight_goes_to_the_class_of_that_spelling(train, cells, roles, name):
    config, records = LINEAR.replace(class_weights={name: 5}), labelled(train, cells, **roles)
    batches = TrainingBatches(config, Examples(config, records), -1, 2)
    expected = np.where(batches.examples(0) % len(cells) == 0, 5, 1)
    np.testing.assert_array_equal(batches.inputs(0, {})["targets"][0]["weights"][:, 0], expected)


def test_an_auxiliary_column_keeps_the_training_tables_kind_and_classes(train, extra):
    config = LINEAR.replace(aux_targets={"diagnosis": 1, "serial": 1})
    shouted = relabelled(extra, diagnosis=extra.table.frame["diagnosis"].str.upper())
    _, diagnoses, serials = Examples(config, train, [shouted]).labels_for(0)
    assert (diagnoses[98:] == diagnoses[:24]).all() and serials.shape[1] == 1
    with pytest.raises(kit.KitError, match="holds numbers in training"):
        Examples(config, train, [relabelled(extra, serial="unknown")])
