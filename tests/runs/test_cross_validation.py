import json
import re

import numpy as np
import pandas as pd
import pytest

import kitlib as kit
from kitlib._optional import tensorflow
from kitlib.data.records.records import stored_images
from kitlib.inputs.examples import Examples
from kitlib.inputs.readers import record_pixels
from tests.support import LINEAR, TINY, folder_of, painted, python, relabelled, rows


def test_the_optimizer_counts_n_over_the_global_batch_for_n_that_divides_and_n_that_does_not(run):
    assert run.table.frame["fold"].value_counts().to_dict() == {0: 50, 1: 48}
    for _, epochs in run.history.groupby("fold"):
        assert epochs["step"].tolist() == [3 * epoch for epoch in range(1, 13)]


def test_the_sum_and_the_rate_are_printed_before_training(fit, train, simulate, capsys):
    simulate(8)
    run = fit(LINEAR.replace(batch_size=3, learning_rate=None, schedule="constant"), train, folds=[1])
    output = capsys.readouterr().out
    assert "steps_per_epoch = 50 // (3 × 8) = 2, peak learning rate 3e-05" in output.partition("epoch 1/2")[0]
    assert "Projection from the first timed steps: 4 steps" in output
    assert run.history["step"].tolist() == [2, 4]
    assert run.history["learning_rate"].tolist() == pytest.approx([3e-5] * 2)


def test_painted_labels_stay_with_their_ids(run, train):
    assert list(run.oof) == ["image_name", "target", "pred", "fold"]
    assert run.oof.drop(columns="pred").equals(train.table.frame[["image_name", "target", "fold"]])
    assert (run.oof["pred"].round() == run.oof["target"]).all() and run.score == 1
    assert list(run.test) == ["image_name", "pred"]
    expected = rows(5, "test").set_index("image_name")["target"]
    assert run.test.set_index("image_name")["pred"].round().to_dict() == expected.to_dict()


def test_the_files_hold_what_the_run_does(run):
    for name in ("oof", "test", "history"):
        pd.testing.assert_frame_equal(
            pd.read_csv(run.path / f"{name}.csv"), getattr(run, name), check_dtype=False
        )
    assert sorted(path.name for path in run.path.glob("fold_0/*")) == [
        "fold.json",
        "predictions.npz",
        "weights.npz",
    ]
    assert not (run.path / "compiled_steps").exists()


def test_the_validation_score_is_the_exact_auc(fit, train):
    hard = relabelled(train, "hard", hard=np.random.default_rng(0).integers(0, 2, 98))
    run = fit(LINEAR, hard)
    exact = [kit.score(fold["hard"], fold["pred"]) for _, fold in run.oof.groupby("fold")]
    assert run.history.query("epoch == 2")["val_score"].tolist() == exact and 0 < exact[0] < 1


@pytest.mark.slow
def test_replicas_and_cores_per_replica_change_no_prediction(fit, noisy, simulate):
    augment = kit.Augment.named("winner").replace(shift=2, mixup=0.4, cutmix=1.0)
    config = TINY.replace(
        epochs=4, epoch_size=192, augment=augment, dropout=0.2, learning_rate=1e-3, tta=2, tta_views="augment"
    )
    predictions = {}
    for devices, cores, batch_size in [(1, 1, 32), (8, 1, 4), (8, 2, 8)]:
        simulate(devices, cores_per_replica=cores)
        run = fit(config.replace(batch_size=batch_size), noisy, folds=[0])
        assert run.history["step"].max() == 24
        predictions[devices, cores] = run.oof["pred"]
    assert predictions[1, 1].std() > 0.02
    np.testing.assert_allclose(predictions[8, 1], predictions[1, 1], atol=1e-3)
    np.testing.assert_allclose(predictions[8, 2], predictions[8, 1], atol=1e-3)


def test_the_seed_and_the_augmentation_change_the_result_and_the_cache_does_not(fit, noisy, monkeypatch):
    config = LINEAR.replace(augment="reference")
    first = fit(config, noisy, folds=[0]).oof
    for change in ({"seed": 1}, {"augment": "none"}, {"dropout": 0.5}):
        assert not fit(config.replace(**change), noisy, folds=[0]).oof.equals(first)
    assert record_pixels([noisy], config).cached == 98
    monkeypatch.setattr("kitlib.inputs.readers.available_memory", lambda: 50_000)
    assert 0 < record_pixels([noisy], config).cached < 50
    monkeypatch.setattr("kitlib.inputs.pipeline._IMAGES_A_TASK", 3)  # So that threads share each batch.
    assert fit(config, noisy, folds=[0]).oof.equals(first)


def test_rows_of_fold_minus_one_train_and_are_never_scored(fit, train):
    folds = train.table.frame["fold"].mask(train.table.frame["serial"] < 16, -1)
    run = fit(LINEAR.replace(epochs=1), relabelled(train, fold=folds))
    assert len(run.oof) == 82 and run.history["step"].tolist() == [56 // 8, 58 // 8]


def test_folds_that_share_a_patient_are_refused(fit, train):
    with pytest.raises(kit.KitError, match="img_patient_0"):
        fit(LINEAR, relabelled(train, fold=np.arange(98) % 2))


def test_a_fit_on_all_rows_predicts_and_has_no_score(simulate, train, test, tmp_path):
    simulate(1)
    run = kit.fit_all(LINEAR, train, test, out=tmp_path / "all")
    assert run.history["step"].tolist() == [12, 24] and run.history["val_score"].isna().all()
    assert run.test["pred"].round().tolist() == rows(5)["target"].tolist()
    assert not (run.path / "oof.csv").exists() and "no cross-validation score" in repr(run)
    with pytest.raises(kit.KitError, match="no out-of-fold score"):
        _ = run.score
    with pytest.raises(kit.KitError, match="no validation"):
        kit.fit_all(LINEAR.replace(early_stopping=1), train, out=tmp_path / "other")


def test_tensorboard_logs_and_a_trace_on_request(fit, train):
    run, tf = fit(LINEAR, train, folds=[0], tensorboard=True, profile=True), tensorflow()
    (log,) = run.path.glob("tensorboard/fold_0/*tfevents*")
    events = [tf.compat.v1.Event.FromString(record.numpy()) for record in tf.data.TFRecordDataset(str(log))]
    losses = {
        event.step: value.simple_value
        for event in events
        for value in event.summary.value
        if value.tag == "loss"
    }
    assert losses == pytest.approx(run.history.set_index("step")["loss"].to_dict())
    assert b"training_step" in next(run.path.glob("profile/**/*.xplane.pb")).read_bytes()


def test_reference_records_with_a_wrong_count_in_a_name_give_paired_predictions(fit, train, tmp_path):
    tf, frame = tensorflow(), train.table.frame
    for name, shard in {"train00-49.tfrec": np.arange(97, 47, -1), "train01-48.tfrec": np.arange(48)}.items():
        with tf.io.TFRecordWriter(str(tmp_path / name)) as writer:
            for row, image in zip(
                frame.iloc[shard].itertuples(), stored_images(train).read(shard), strict=True
            ):
                example = tf.train.Example()
                example.features.feature["image"].bytes_list.value.append(image)
                example.features.feature["image_name"].bytes_list.value.append(row.image_name.encode())
                example.features.feature["target"].int64_list.value.append(row.target)
                writer.write(example.SerializeToString())
    with pytest.warns(kit.KitWarning, match="train00-49"):
        theirs = kit.open_records(tmp_path, train.table)
    run = fit(LINEAR.replace(epochs=6), theirs)
    assert run.score == 1 and run.oof.equals(fit(LINEAR.replace(epochs=6), train).oof)


def test_a_record_damaged_after_opening_is_named(fit, tmp_path):
    records = painted(rows(24), tmp_path / "data")
    (shard,) = folder_of(records).glob("*.tfrec")
    shard.write_bytes(shard.read_bytes().replace(b"JFIF", b"JFIX"))
    with pytest.raises(kit.KitError, match=shard.name):
        fit(LINEAR, records)


@pytest.mark.slow
@pytest.mark.usefixtures("no_shared_cache")
@pytest.mark.program
def test_five_folds_compile_once_use_every_replica_and_leak_no_memory(tmp_path):
    pytest.importorskip("psutil")
    records = painted(rows(100, folds=5), tmp_path)
    seen = json.loads(
        python("-m", "tests.runs.watched_run", folder_of(records), tmp_path / "run").splitlines()[-1]
    )
    assert sorted(name for name in seen["compiled"] if "_step" in name) == [
        "jit(prediction_step)",
        "jit(training_step)",
    ]
    assert seen["devices"] == [8] * 5 and seen["bfloat16"] == [True] * 5
    assert seen["memory"][4] < 1.15 * seen["memory"][1]


def test_each_fold_has_its_own_dropout_and_float32_is_multiplied_as_float32(train, simulate):
    from kitlib.engine.step import TrainingStep
    from kitlib.hardware.mesh import Placement

    config, placement = TINY.replace(dropout=0.5), Placement(simulate(1))
    full, mixed = (
        TrainingStep(Examples(config, train).blueprint(config), p, placement) for p in ("float32", "bfloat16")
    )
    assert len({full.initial_state(fold).weights.non_trainable[-1].tobytes() for fold in (0, 1, 2, 1)}) == 3
    for step, other in ((full, mixed), (full.prediction, mixed.prediction)):
        products = re.findall(r"stablehlo\.(?:convolution|dot_general).*", step.lower().as_text())
        assert (
            products
            and all("HIGHEST" in line for line in products)
            and "HIGHEST" not in other.lower().as_text()
        )


@pytest.mark.parametrize("setting", ["size", "crop_from", "batch_size", "epochs", "epoch_size", "tta"])
def test_a_size_beyond_its_limit_is_refused_at_once(setting):
    with pytest.raises(kit.KitError, match=f"{setting}=100000000 is not valid.*from 1 to"):
        kit.Config(**{setting: 10**8}, tta_views="augment")


def test_a_batch_that_the_host_cannot_hold_is_refused(train, simulate):
    simulate(1)
    with pytest.warns(kit.KitWarning, match="enlarged"), pytest.raises(kit.KitError, match="no room"):
        kit.diagnose(TINY.replace(size=4096, batch_size=60_000, epoch_size=60_000), train)
