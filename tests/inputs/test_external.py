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
    assert all(0 < examples.source[batches.rows(step)].mean() < 1 for step in range(batches.steps))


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
        ours = kit.open_records(folder_of(train), table_of(frame))
    examples = Examples(LINEAR, ours, [extra])
    left_out = [set(range(98, 122)) - set(examples.training_rows(fold)) for fold in (0, 1)]
    assert left_out == [{98, 99}, set()]
