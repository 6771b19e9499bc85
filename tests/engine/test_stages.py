"""A head of one's own, weights for rows, and pseudo-labels."""

import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import kitlib as kit
from kitlib.config.blueprint import Blueprint
from kitlib.inputs.batches import TrainingBatches
from kitlib.inputs.examples import Examples
from kitlib.models.network import Network
from kitlib.tasks.kinds import Binary
from tests.support import LINEAR, SIZE, TINY, folder_of, painted, relabelled, rows


@keras.saving.register_keras_serializable(package="tests")
class Told(keras.layers.Layer):
    """In training it gives the labels away, and otherwise it says nothing."""

    def build(self, shape):
        self.unused = self.add_weight(shape=(), initializer="zeros")

    def call(self, features, labels=None):
        nothing = 0 * features[:, :1] * self.unused
        return nothing if labels is None else nothing + 20 * labels - 10


@pytest.mark.parametrize("settings", [{"remat": True, "micro_batch_size": 4}, {"backbone_lr": 0}])
def test_a_head_gets_the_labels_in_training_and_never_in_prediction(fit, train, test, settings):
    run = fit(LINEAR.replace(head=lambda outputs: Told(), **settings), train, folds=[0])
    assert run.history["loss"].max() < 1e-3 and (run.oof["pred"] == 0.5).all()
    assert (kit.load_run(run.path).predict(test, folds=[0])["pred"] == 0.5).all()


def test_a_head_keeps_the_weights_that_its_function_gave_it_and_is_saved(fit, train, tmp_path):
    def head(outputs):
        layer = keras.layers.Dense(outputs, trainable=False)
        layer.build((None, 3))
        layer.set_weights([np.float32([[5], [0], [0]]), np.zeros(1)])
        return layer

    with_aux = LINEAR.replace(head=head, aux_targets={"diagnosis": 1}, epochs=1)
    run = fit(with_aux, train, folds=[0])
    assert run.score == 1
    (model := run.model(0)).save(tmp_path / "model.keras")
    images = np.random.default_rng(0).uniform(0, 255, (2, SIZE, SIZE, 3))
    np.testing.assert_allclose(keras.saving.load_model(tmp_path / "model.keras")(images), model(images))


def over_the_map(outputs):
    return keras.Sequential([keras.layers.Conv2D(outputs, 1), keras.layers.GlobalMaxPooling2D()])


@pytest.mark.parametrize(
    ("backbone", "shape"),
    [
        ("tiny", (4, 4, 128)),
        *(
            pytest.param(*one, marks=pytest.mark.slow)
            for one in {
                "resnet18": (2, 2, 512),
                "efficientnet_b0": (2, 2, 1280),
                "convnext_tiny": (2, 2, 768),
                "timm:test_vit": (4, 4, 64),
            }.items()
        ),
    ],
)
@pytest.mark.slow
def test_without_pooling_a_head_gets_the_last_map(backbone, shape, simulate):
    if ":" in backbone:
        pytest.importorskip("timm")
    simulate(1)
    config = kit.Config(backbone=backbone, weights=None, size=64, pool="none", head=over_the_map)
    network = Network(Blueprint(config, Binary(("0", "1")), {}), "float32")
    assert network.logits.get_layer("logits").input.shape[1:] == shape
    assert network.features().output_shape == (None, shape[-1])


def test_a_head_on_the_map_trains_with_metadata_and_shows_where_it_looks(fit, train):
    config = TINY.replace(pool="none", head=over_the_map, metadata=["serial"], batch_size=8, epochs=8)
    run = fit(config, train, folds=[0])
    assert run.score > 0.95 and len(kit.plots.gradcam(run, train, count=2, fold=0).axes) == 4


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (lambda outputs: keras.layers.Dense(outputs + 1), r"into \(None, 1\), but gave \(None, 2\)"),
        (lambda outputs: keras.layers.GlobalMaxPooling2D(), "function failed"),
        (lambda outputs: "dense", "must return a Keras layer"),
        (lambda: None, "takes"),
        (3, "not a function"),
    ],
)
def test_a_mistake_in_a_head_shows_the_expected_form(fit, train, head, message):
    with pytest.raises(kit.KitError, match=rf"(?s)Your `head`.*{message}.*def head\(outputs\)"):
        fit(LINEAR.replace(head=head), train)


def weighed(records, **columns):
    frame = records.table.frame.assign(**columns)
    return kit.open_records(folder_of(records), kit.read_table(frame, "image_name", "target", weight="w"))


def test_rows_of_weight_0_with_wrong_labels_do_no_harm_and_are_still_scored(fit, noisy):
    frame, config = (
        noisy.table.frame,
        LINEAR.replace(augment=kit.Augment(mixup=1), class_weights="balanced", epochs=10),
    )
    spared = (frame["serial"] % 5 < 3) & (frame["fold"] == 1)
    wrong = frame["target"].mask(spared, 1 - frame["target"])
    right, harmless = (fit(config, weighed(noisy, target=y, w=1 - spared)) for y in (frame["target"], wrong))
    harmed = fit(config, weighed(noisy, target=wrong, w=1), folds=[0])
    assert harmless.oof.query("fold == 0").equals(right.oof.query("fold == 0")) and harmed.score < 0.5
    assert harmless.scores["score"][0] > 0.95 and harmless.scores["score"][1] < 0.7


def test_weights_of_rows_and_of_a_set_multiply_in_the_loss(train, tmp_path):
    extra = weighed(painted(rows(24, "extra"), tmp_path), w=2)
    examples = Examples(
        LINEAR, weighed(train, w=train.table.frame["serial"] + 1), [kit.External(extra, weight=0.25)]
    )
    batches = TrainingBatches(LINEAR, examples, 0, 8)
    own = np.where((drawn := batches.examples(0)) < 98, drawn + 1, 0.5)
    ratios = batches.inputs(0, {})["targets"][0]["weights"][:, 0] / own
    np.testing.assert_allclose(ratios, ratios[0], rtol=1e-5)
    for weights, message in ((-1, "negative"), (np.nan, "missing"), ("heavy", "no number"), (0, "are zero")):
        with pytest.raises(kit.KitError, match=message):
            weighed(train, w=weights)
    with pytest.raises(kit.KitError, match="weight=0 is not valid"):
        kit.External(extra, weight=0)


def every_pixel():
    return keras.Sequential(
        [keras.Input((SIZE, SIZE, 3)), keras.layers.Rescaling(1 / 64, -2), keras.layers.Flatten()]
    )


@pytest.mark.slow
def test_the_mean_of_the_folds_leaks_the_labels_and_pseudo_labels_do_not(fit, tmp_path):
    random, count = np.random.default_rng(0), 240
    for number in range(count):
        pixels = random.uniform(0, 255, (SIZE, SIZE, 3))
        for name, picture in (("i", pixels), ("copy", pixels + random.normal(0, 4, pixels.shape))):
            Image.fromarray(picture.clip(0, 255).astype("uint8")).save(tmp_path / f"{name}{number}.png")
    frame = pd.DataFrame({"id": [f"i{n}" for n in range(count)], "y": random.integers(0, 2, count)})
    table = kit.read_table(frame.assign(fold=frame.index % 3), "id", "y")
    train = kit.write_records(table, tmp_path, tmp_path / "train", SIZE)
    unlabelled = kit.read_table(frame.assign(id=frame["id"].str.replace("i", "copy")), "id")
    copies = kit.write_records(unlabelled, tmp_path, tmp_path / "copies", SIZE)

    config = LINEAR.replace(backbone=every_pixel, epochs=8, learning_rate=0.01)
    teacher = fit(config, train, copies)
    by_hand = kit.open_records(copies.files, kit.read_table(teacher.test, "id", "pred"))
    leaky, honest = (
        fit(config, train, copies, external=[one]) for one in (by_hand, teacher.pseudo_labels(copies))
    )
    assert leaky.score > 0.85 and abs(honest.score - 0.5) < 0.1 and abs(teacher.score - 0.5) < 0.1
    assert leaky.caveats and not honest.caveats


def test_each_fold_gets_its_own_models_sure_labels_and_the_teacher_counts(fit, train, tmp_path):
    extra = painted(rows(24, "extra"), tmp_path, labelled=False, noise=5)
    by_class = LINEAR.replace(train_target="diagnosis", positive_class="melanoma", learning_rate=0.05)
    teacher = fit(by_class, train)
    pred = [teacher.predict(extra, folds=[fold])["pred"].to_numpy() for fold in (0, 1)]
    sure = np.maximum(pred[1], 1 - pred[1])
    pseudo = teacher.pseudo_labels(extra, confidence=(least := float(np.median(sure))))
    examples = Examples(LINEAR, train, [kit.External(pseudo, weight=0.5)])
    for fold, expected in {0: pred[0], 1: pred[1], -1: np.mean(pred, axis=0)}.items():
        np.testing.assert_allclose(examples.labels_for(fold)[0][98:, 0], expected, atol=1e-6)
    assert examples.weights_for(1)[98:].tolist() == (0.5 * (sure >= least)).tolist()
    assert Examples(by_class, train, [pseudo]).labels_for(0)[0].shape == (122, 3)

    out = fit(LINEAR, train, external=[pseudo], hours=1e-9).path
    fit(LINEAR, train, out=out, external=[kit.load_run(teacher.path).pseudo_labels(extra, least)], hours=1e-9)
    part = fit(LINEAR, train, folds=[0])
    for other in (teacher.pseudo_labels(extra), part.pseudo_labels(extra, least)):
        with pytest.raises(kit.KitError, match=r"the teacher of external\[0\]"):
            fit(LINEAR, train, out=out, external=[other], folds=[0])

    amounts = kit.read_table(train.table.frame, "image_name", "serial", task="regression")
    of_amounts = fit(LINEAR, kit.open_records(train.files, amounts), folds=[0])
    renamed = painted(rows(4, "renamed"), tmp_path / "renamed", labelled=False)
    mistakes = {
        "other folds": lambda: fit(
            LINEAR, relabelled(train, fold=1 - train.table.frame["fold"]), external=[pseudo]
        ),
        "other classes": lambda: fit(LINEAR, relabelled(train, "diagnosis"), external=[pseudo]),
        "no model for fold 1": lambda: fit(LINEAR, train, external=[part.pseudo_labels(extra)]),
        "98 of the images": lambda: teacher.pseudo_labels(train),
        "4 of the images": lambda: teacher.pseudo_labels(renamed),
        "has no confidence": lambda: of_amounts.pseudo_labels(extra, 0.9),
        "confidence=2": lambda: teacher.pseudo_labels(extra, 2),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(kit.KitError, match=message):
            mistake()
