"""The day's loop: try it on one fold, change one thing, and bring functions of your own."""

import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest

import kitlib as kit
from kitlib._optional import tensorflow
from tests.compatibility import released
from tests.support import LINEAR, SIZE, TINY, folder_of, images_of, mean_colour, python, relabelled


def trained(capsys):
    return "epoch 1/" in capsys.readouterr().out


def power_loss(y, p, power=2):
    return abs(y - p) ** power


def test_a_run_of_some_folds_is_a_result(fit, noisy, capsys):
    part = fit(LINEAR, noisy, folds=[1], out="part")
    said = capsys.readouterr().out + repr(part)
    assert "on fold(s) 1 of 2" in said and "To go on" not in said and not part.complete
    assert part.score == kit.score(part.oof["target"], part.oof["pred"]) == kit.load_run(part.path).score
    assert fit(LINEAR, noisy, out="part").complete


def test_overwrite_replaces_another_recipe_and_resumes_the_same(fit, noisy, capsys):
    first = fit(LINEAR, noisy, out="run")
    (first.path / "notes.txt").write_text("mine")
    with pytest.raises(kit.KitError, match=r"(?s)epochs: 2 -> 1.*overwrite=True"):
        fit(LINEAR.replace(epochs=1), noisy, out="run")
    with pytest.raises(kit.KitError, match="one loss per example"):
        fit(LINEAR.replace(loss=lambda y, p: p.mean()), noisy, out="run", overwrite=True)
    assert kit.load_run(first.path).oof.equals(first.oof)  # A call that fails has replaced nothing.
    capsys.readouterr()
    assert fit(LINEAR, noisy, out="run", overwrite=True).oof.equals(first.oof) and not trained(capsys)
    earlier = shutil.copytree(first.path, first.path.with_name("attached"))
    second = fit(LINEAR.replace(epochs=1), noisy, out="run", folds=[0], overwrite=True, resume_from=earlier)
    assert (len(second.history), second.folds_left) == (1, [1])
    assert sorted(path.name for path in second.path.iterdir()) == [
        *(".lock", "fingerprint.npz", "fold_0", "history.csv", "notes.txt", "run.json", "table.json")
    ]
    with pytest.raises(kit.KitError, match="would delete"):
        fit(LINEAR.replace(weights=second), noisy, out="run", overwrite=True)


def test_other_views_and_an_added_test_set_only_predict_again(fit, noisy, test, capsys):
    config = TINY.replace(batch_size=8, augment="light", ema=0.9)
    changed = config.replace(tta=4, tta_views="augment", ensemble="logit")
    first, fresh = fit(config, noisy, out="run"), fit(changed, noisy, test)
    earlier = shutil.copytree(first.path, first.path.with_name("attached"))
    capsys.readouterr()
    for again in (fit(changed, noisy, test, out="run"), fit(changed, noisy, test, resume_from=earlier)):
        assert again.oof.equals(fresh.oof) and again.test.equals(fresh.test) and again.config == changed
        assert pd.read_csv(again.path / "test.csv")["pred"].tolist() == pytest.approx(fresh.test["pred"])
    assert not trained(capsys) and not first.oof.equals(fresh.oof)


def test_a_metric_can_change_unless_it_steered(fit, noisy, capsys):
    fit(LINEAR, noisy, out="run", folds=[0])
    run = fit(LINEAR.replace(metric="log_loss"), noisy, out="run")
    assert run.metric == "log_loss" and capsys.readouterr().out.count("Fold 0:") == 1
    assert run.history["val_score"].isna().tolist() == [True, True, False, False]  # No AUC under its name.
    fit(LINEAR.replace(best_epoch=True), noisy, out="steered", folds=[0])
    with pytest.raises(kit.KitError, match="metric: 'auc' -> 'accuracy'"):
        fit(LINEAR.replace(best_epoch=True, metric="accuracy"), noisy, out="steered")


def test_an_edited_function_is_another_recipe(fit, train, capsys):
    fit(LINEAR.replace(loss=partial(power_loss, power=1)), train, out="run", folds=[0])
    with pytest.raises(kit.KitError, match=r"loss: power_loss \(version \w+\) -> power_loss \(version"):
        fit(LINEAR.replace(loss=partial(power_loss, power=2)), train, out="run")
    capsys.readouterr()
    fit(LINEAR.replace(loss=partial(power_loss, power=1)), train, out="run", folds=[0])
    assert not trained(capsys)


def test_a_released_run_is_matched_by_name_with_a_warning(simulate, tmp_path):
    simulate(2)
    out = shutil.copytree(released.RELEASE / "runs/own_backbone", tmp_path / "run")
    config = released.CONFIGS["own_backbone"]
    assert kit.load_run(out).config == config
    with pytest.warns(kit.KitWarning, match="only the name of small_net"):
        assert kit.cross_validate(config, *released.records(released.RELEASE), out).complete


def test_callbacks_get_each_row_and_can_stop_a_run_without_losing_it(fit, train, tmp_path):
    class Pruned(Exception):
        pass

    def prune(row):
        if (row["fold"], row["epoch"]) == (1, 1):
            raise Pruned

    rows = []
    with pytest.raises(Pruned):
        fit(LINEAR, train, out="run", callbacks=[rows.append, prune])
    assert len(kit.load_run(tmp_path / "run").history) == 3
    run = fit(LINEAR, train, out="run", callbacks=rows.append)
    pd.testing.assert_frame_equal(pd.DataFrame(rows)[run.history.columns], run.history)


def test_the_users_schedule_and_optimizer_make_the_update(fit, train):
    import keras

    seen = []
    own = LINEAR.replace(optimizer=lambda: keras.optimizers.SGD(momentum=0.5), schedule=lambda epoch: 0.2)
    built_in = LINEAR.replace(optimizer="sgd", momentum=0.5, schedule="constant")
    assert fit(own, train, folds=[0]).oof.equals(fit(built_in, train, folds=[0]).oof)
    run = fit(LINEAR.replace(schedule=lambda epoch: seen.append(epoch) or epoch / 10), train, folds=[0])
    assert seen == pytest.approx(np.arange(12) / 6)
    assert run.history["learning_rate"].tolist() == pytest.approx([5 / 60, 11 / 60])


def first_batch(records, augment):
    return next(kit.dataset(records, TINY.replace(augment=augment, batch_size=16)).as_numpy_iterator())[0]


def test_a_function_of_the_image_alone_augments(noisy, simulate):
    simulate(1)
    tf, plain = tensorflow(), first_batch(noisy, "none")

    def sometimes(image):
        if tf.random.uniform([]) < 0.5:  # As people write it, for AutoGraph.
            image = 255 - image
        return image

    np.testing.assert_array_equal(first_batch(noisy, tf.image.flip_up_down), plain[:, ::-1])
    changed = first_batch(noisy, sometimes)
    assert ((changed == plain) | (changed == 255 - plain)).all()


def test_albumentations_is_keyed_and_known_by_its_settings(noisy, simulate):
    simulate(1)
    a = pytest.importorskip("albumentations")
    first, again = (first_batch(noisy, a.Compose([a.InvertImg(p=0.5)])) for _ in range(2))
    inverted = (first == 255 - first_batch(noisy, "none")).all(axis=(1, 2, 3))
    assert (first == again).all() and 2 < inverted.sum() < 14
    configs = [TINY.replace(augment=a.Compose([a.InvertImg(p=p)])) for p in (0.5, 0.5, 0.6)]
    assert configs[0] == configs[1] != configs[2]
    with pytest.raises(kit.KitError, match="uint8 image"):
        first_batch(noisy, a.Compose([a.Normalize()]))


def keras_object(path):
    import keras

    objects = {
        "optimizer": keras.optimizers.Adam,
        "decay": lambda: keras.optimizers.schedules.CosineDecay(1, 9),
    }
    return objects[path]()


@pytest.mark.parametrize(
    ("setting", "make"),
    [
        ("backbone", mean_colour),
        ("backbone", lambda: lambda a, b: None),
        ("backbone", lambda: lambda size: size.layers),
        ("backbone", lambda: lambda size: "resnet"),
        ("optimizer", lambda: keras_object("optimizer")),
        ("optimizer", lambda: lambda: "adam"),
        ("optimizer", lambda: lambda: type(keras_object("optimizer"))(keras_object("decay"))),
        ("schedule", lambda: keras_object("decay")),
        ("schedule", lambda: lambda epoch, rate: rate),
        ("schedule", lambda: lambda epoch: None),
        ("schedule", lambda: lambda epoch: 1 - epoch),
        ("loss", lambda: lambda y: y),
        ("loss", lambda: lambda y, p: np.log(p)),
        ("augment", lambda: lambda image: image.rotate(3)),
        ("augment", lambda: lambda image, seed: None),
        ("augment", lambda: lambda image: image[: SIZE // 2]),
    ],
)
def test_a_mistake_in_a_function_shows_the_expected_form(fit, train, setting, make):
    with pytest.raises(kit.KitError, match=rf"(?s)Your `{setting}`.*expected form is: def {setting}\("):
        fit(LINEAR.replace(**{setting: make()}), train, folds=[0])


@pytest.mark.parametrize("callback", ["print", lambda: None, lambda row: row["auc"]])
def test_a_mistake_in_a_callback_shows_the_expected_form(fit, train, callback):
    with pytest.raises(kit.KitError, match=r"expected form is: def callback\(row\)"):
        fit(LINEAR, train, callbacks=[callback])


@pytest.mark.parametrize(
    ("guess", "name"), [("lr", "learning_rate"), ("image_size", "size"), ("EPOCHS", "epochs")]
)
def test_the_usual_guesses_lead_to_the_setting(guess, name):
    with pytest.raises(kit.KitError, match=f"Did you mean '{name}'"):
        kit.Config(**{guess: 1})


def test_embeddings_are_what_the_head_sees(run, train, simulate):
    simulate(8)
    features, (kernel, bias) = run.embed(train, 0), run.model(0).get_layer("logits").get_weights()
    assert features["image_name"].tolist() == train.ids.tolist() and features.shape == (98, 129)
    expected = kit.predict(run.model(0), train, tta=1)["pred"]
    np.testing.assert_allclose(
        1 / (1 + np.exp(-features.iloc[:, 1:] @ kernel - bias))[0], expected, atol=1e-5
    )


def test_gradcam_finds_the_spot_that_makes_the_label(fit, train, tmp_path):
    import keras
    from PIL import Image

    from kitlib.runs.gradcam import gradcam_of

    def spots():
        layers = keras.layers
        pooling = [layers.AveragePooling2D(4), layers.GlobalAveragePooling2D()]
        return keras.Sequential([keras.Input((SIZE, SIZE, 3)), layers.Rescaling(1 / 32), *pooling])

    frame = train.table.frame
    for row in frame.itertuples():
        picture = Image.new("RGB", (SIZE, SIZE))
        picture.paste((255 * row.target,) * 3, (12, 0, 16, 4))
        picture.save(tmp_path / f"{row.image_name}.png")
    records = kit.write_records(train.table, tmp_path, tmp_path / "records", SIZE)
    spotted = fit(LINEAR.replace(backbone=spots), records)
    for _, evidence, _, _ in gradcam_of(spotted, records, np.flatnonzero(frame["target"])[:4], None):
        assert evidence[0, 3] > 0.8 * evidence.sum() > 0
    assert sum(len(axis.images) for axis in kit.plots.gradcam(spotted, records, count=3).axes) == 6


def test_gradcam_of_a_built_in_backbone(run, train, simulate):
    simulate(8)
    titles = [axis.get_title() for axis in kit.plots.gradcam(run, train, count=2).axes]
    held_out = run.oof.set_index("image_name")["pred"]
    assert [float(title.split()[1]) for title in titles[2:]] == pytest.approx(held_out[titles[:2]], abs=0.02)


def test_history_sets_runs_side_by_side_on_the_folds_they_share(fit, noisy):
    whole, part = fit(LINEAR, noisy, out="whole"), fit(LINEAR.replace(epochs=3), noisy, out="part", folds=[1])
    figure = kit.plots.history([whole, part])
    assert "Fold 1" in figure.get_suptitle() and [text.get_text() for text in figure.legends[0].texts] == [
        "whole",
        "part",
    ]
    assert figure.axes[0].lines[0].get_ydata().tolist() == whole.history.query("fold == 1")["loss"].tolist()


def test_predicting_training_rows_warns_and_other_rows_do_not(run, train, test, simulate, recwarn):
    simulate(8)
    run.predict(test)
    held_out = kit.read_table(train.table.frame.query("fold == 0"), "image_name")
    run.predict(held_out, images_of(train), folds=[0])
    assert not [warning for warning in recwarn if warning.category is kit.KitWarning]
    with pytest.warns(kit.KitWarning, match=r"50 of these ids .* use \.oof"):
        run.predict(held_out, images_of(train))


def test_pseudo_labels_of_the_test_set_are_a_caveat(fit, run, train, test):
    pseudo = kit.open_records(folder_of(test), kit.read_table(run.test.round(), "image_name", "pred"))
    assert "pseudo-labels of its own test set" in repr(fit(LINEAR, train, test, external=[pseudo], folds=[0]))
    assert run.caveats == ()


@pytest.mark.slow
@pytest.mark.program
def test_a_saved_model_loads_in_a_new_process(run, simulate, tmp_path):
    simulate(1)
    (model := run.model(0)).save(tmp_path / "fold.keras")
    code = "import sys, kitlib; kitlib.setup(simulate=1); import keras\n"
    code += (
        f"print(float(keras.saving.load_model(sys.argv[1])(keras.ops.ones((1, {SIZE}, {SIZE}, 3)))[0, 0]))"
    )
    expected = float(model(np.ones((1, SIZE, SIZE, 3)))[0, 0])
    assert float(python("-c", code, tmp_path / "fold.keras").split()[-1]) == pytest.approx(expected)


def test_a_later_trial_compiles_nothing(fit, noisy, monkeypatch):
    import jax

    config = TINY.replace(batch_size=8, dropout=0.1)
    first = fit(config, noisy, folds=[0])
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda *_: pytest.fail("compiled again"))
    other_folds = relabelled(noisy, fold=noisy.table.frame["serial"] // 6 % 3)
    later = fit(
        config.replace(learning_rate=0.003, seed=7, epochs=1, schedule="constant"), other_folds, folds=[2]
    )
    assert later.history["learning_rate"].tolist() == pytest.approx([0.003])
    assert fit(config, noisy, folds=[0]).oof.equals(first.oof)
