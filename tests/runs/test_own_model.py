import numpy as np
import pytest

import kitlib as kit
from kitlib._optional import tensorflow
from kitlib.scoring.predictions import output_of
from tests.support import SIZE, TINY, folder_of, mean_colour, python


@pytest.fixture(scope="module")
def pictures(train):
    """Each row's image, read from the files with plain TensorFlow, by `serial`."""
    tf, serial = tensorflow(), train.table.frame.set_index("image_name")["serial"]
    features = {name: tf.io.FixedLenFeature([], tf.string) for name in ("image", "image_name")}
    examples = (
        tf.io.parse_single_example(record, features) for record in tf.data.TFRecordDataset(train.files)
    )
    return {serial[e["image_name"].numpy().decode()]: tf.io.decode_jpeg(e["image"]).numpy() for e in examples}


@pytest.fixture(scope="module")
def serials(pictures):
    known = {image.tobytes(): serial for serial, image in pictures.items()}
    return lambda images: np.array([known[image.tobytes()] for image in images])


def test_training_batches_are_the_other_folds_with_their_labels_in_a_new_order_each_pass(
    train, simulate, serials
):
    simulate(8)
    dataset = kit.dataset(train, TINY.replace(augment="flips"), fold=0)
    assert len(dataset) == 3
    passes = [
        [np.concatenate(part) for part in zip(*dataset.as_numpy_iterator(), strict=True)] for _ in range(2)
    ]
    for images, labels in passes:
        assert (images.shape, images.dtype) == ((48, SIZE, SIZE, 3), np.uint8)
        assert sorted(serials(images)) == train.table.frame.query("fold == 1")["serial"].tolist()
        assert labels[:, 0].tolist() == (serials(images) % 3 == 0).tolist()
    assert serials(passes[0][0]).tolist() != serials(passes[1][0]).tolist()


def test_mixed_labels_follow_their_pixels(train, simulate):
    simulate(8)
    images, labels = next(
        kit.dataset(train, TINY.replace(augment=kit.Augment(mixup=1.0, cutmix=1.0))).as_numpy_iterator()
    )
    np.testing.assert_allclose((images[..., 0].mean(axis=(1, 2)) - 60) / 140, labels[:, 0], atol=0.02)
    assert len(np.unique(labels)) > 4


def test_validation_batches_weigh_the_padding_zero(train, simulate, serials):
    simulate(8)
    batches = kit.dataset(train, TINY, fold=0, training=False).as_numpy_iterator()
    images, _, weights = (np.concatenate(part) for part in zip(*batches, strict=True))
    assert weights.tolist() == [1] * 50 + [0] * 14
    assert serials(images)[:50].tolist() == train.table.frame.query("fold == 0")["serial"].tolist()


def test_a_users_fit_runs_on_all_replicas_and_its_predictions_keep_their_ids(train, simulate):
    simulate(8)
    import keras

    keras.backend.clear_session()
    training, validation = (kit.dataset(train, TINY, fold=0, training=flag) for flag in (True, False))
    model = keras.Sequential([mean_colour(), keras.layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.Adam(0.3), "binary_crossentropy")
    model.fit(training, validation_data=validation, epochs=8, verbose=0, shuffle=False)
    assert int(model.optimizer.iterations.numpy()) == 24 and len(model.weights[-1].value.devices()) == 8
    both = kit.predict(model, train, fold=0, tta=4).merge(train.table.frame, on="image_name")
    assert len(both) == 50 and (both["pred"].round() == both["target"]).all()


def test_predictions_carry_their_task_where_it_is_known(train, simulate, fit):
    import keras

    run = fit(TINY.replace(epochs=1, metric="pauc"), train, folds=[0])
    unlabelled = kit.open_records(
        folder_of(train), kit.read_table(train.table.frame[["image_name"]], "image_name")
    )
    for records in (train, unlabelled):
        assert output_of(kit.predict(run.model(0), records)) == output_of(run.oof)

    def constant(value):
        bias = keras.initializers.Constant(value)
        return keras.Sequential([mean_colour(), keras.layers.Dense(1, None, True, "zeros", bias)])

    assert output_of(kit.predict(constant(0.5), train, TINY.replace(metric="pauc"))) == output_of(run.oof)
    assert output_of(kit.predict(constant(0.5), unlabelled, TINY)) is None
    assert output_of(kit.predict(constant(-3.0), train, TINY)) is None  # Logits.
    assert output_of(kit.predict(mean_colour(), train, TINY)) is None  # Features.


@pytest.mark.parametrize("count", [1, 7, 16, 17, 98])
def test_every_id_gets_its_own_prediction_whatever_the_count(train, simulate, pictures, count):
    simulate(8)
    frame = train.table.frame.sample(count, random_state=count)
    records = kit.open_records(folder_of(train), kit.read_table(frame.drop(columns="fold"), "image_name"))
    green = kit.predict(mean_colour(), records, TINY, tta=3).set_index("image_name")["pred_1"]
    expected = {row.image_name: pictures[row.serial][..., 1].mean() for row in frame.itertuples()}
    assert len(green) == count and ((green + 2) * 64).to_dict() == pytest.approx(expected, abs=0.01)


def test_a_look_at_one_batch_does_not_move_the_epoch_on(train, simulate, serials):
    simulate(8)
    looked_at, fresh = (kit.dataset(train, TINY, fold=0) for _ in range(2))
    next(iter(looked_at))
    list(looked_at.take(1))
    for _ in range(2):
        ours, theirs = ([serials(images.numpy()).tolist() for images, _ in one] for one in (looked_at, fresh))
        assert ours == theirs


@pytest.mark.slow
@pytest.mark.program
def test_a_script_that_ends_with_a_live_iterator_ends(train):
    code = "import sys, kitlib as kit; records = kit.open_records(sys.argv[1])\n"
    code += "batches = kit.dataset(records, kit.Config(size=256, batch_size=2, epoch_size=9999))\n"
    code += "streams = [iter(batches), iter(batches.prefetch(2))]; print([len(next(one)) for one in streams])"
    assert python("-c", code, folder_of(train), timeout=120).endswith("[2, 2]\n")
