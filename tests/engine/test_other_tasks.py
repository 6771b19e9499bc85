"""Numbers, grades, cases, auxiliary heads, the user's metric and other shapes, through real training."""

import numpy as np
import pytest
from PIL import Image

import kitlib as kit
from kitlib.engine.losses import whole_loss
from kitlib.inputs.batches import TrainingBatches
from kitlib.inputs.examples import Examples
from tests.support import LINEAR, TINY, folder_of, images_of, painted, relabelled, rows


def retasked(records, target, columns, **options):
    table = kit.read_table(
        records.table.frame.assign(**columns), "image_name", target, "patient_id", **options
    )
    return kit.open_records(folder_of(records), table)


@pytest.fixture(scope="module")
def prices(train):
    return retasked(train, "price", {"price": 5000.5 + 30 * train.table.frame["serial"]}, task="regression")


@pytest.mark.parametrize("loss", ["cross_entropy", "mae", "huber"])
def test_a_regression_is_reported_in_its_own_units(fit, prices, test, loss):
    run = fit(LINEAR.replace(epochs=12, loss=loss), prices, test, folds=[0])
    error = np.sqrt(((run.oof["pred"] - run.oof["price"]) ** 2).mean())
    assert run.metric == "rmse" and run.score == pytest.approx(error, rel=1e-4) and error < 100
    assert run.history["loss"].max() < 10 and run.history["val_score"].iloc[-1] == pytest.approx(
        error, rel=1e-4
    )
    assert f"{loss.replace('cross_entropy', 'mse')} loss" in repr(run)
    stored = run.ensemble() if run.complete else run.predict(test, folds=[0])
    np.testing.assert_allclose(stored["pred"], kit.predict(run.model(0), test)["pred"], rtol=1e-5)
    assert stored["pred"].between(4800, 5400).all()


def test_the_scale_comes_from_the_training_rows_alone(prices):
    scale = TrainingBatches(LINEAR, Examples(LINEAR, prices), 0, 1).scale
    assert scale.mean == pytest.approx([prices.table.frame.query("fold == 1")["price"].mean()])
    assert next(kit.dataset(prices, LINEAR.replace(batch_size=1)).as_numpy_iterator())[1].min() > 5000


def test_a_lower_is_better_metric_steers_the_right_way(fit, prices):
    config = LINEAR.replace(epochs=6, best_epoch=True, early_stopping=3)
    run = fit(config, prices, folds=[0])
    assert len(run.history) > 4 and run.score == pytest.approx(run.history["val_score"].min())


@pytest.mark.parametrize(
    "change", [{"metric": "pf1"}, {"loss": "focal"}, {"label_smoothing": 0.1}, {"ensemble": "rank"}]
)
def test_what_suits_only_classes_is_refused_before_training(fit, prices, change, capsys):
    with pytest.raises(kit.KitError, match="regression"):
        fit(LINEAR.replace(**change), prices)
    assert "Compiling" not in capsys.readouterr().out


def worst(y, pred):
    return np.abs(y - pred).max()


def test_a_run_with_the_users_metric_opens_without_it(fit, noisy, test, tmp_path):
    config = LINEAR.replace(metric=kit.Metric(worst, higher_is_better=False), best_epoch=True)
    run = fit(config, noisy, test)
    assert run.score == pytest.approx(worst(run.oof["target"], run.oof["pred"]))
    loaded = kit.load_run(run.path)
    assert loaded.metric.function is None and loaded.config == config and "worst" in repr(loaded)
    assert loaded.score == run.score and loaded.scores.equals(run.scores)
    assert loaded.ensemble(weights="score").equals(run.ensemble(weights="score"))
    assert kit.list_runs(tmp_path)["score"].tolist() == [run.score]


@pytest.mark.parametrize("pool", ["mean", "max"])
def test_images_train_one_by_one_and_are_scored_by_case(fit, noisy, test, pool):
    frame = noisy.table.frame
    cases = retasked(
        noisy,
        "target",
        {"case": frame["fold"].astype(str) + (frame["serial"] % 24).astype(str), "patient_id": np.nan},
        case="case",
    )
    table = kit.read_table(test.table.frame.assign(case=list("aabbc")), "image_name", case="case")
    run = fit(LINEAR.replace(case_pool=pool, metric="log_loss"), cases, kit.open_records(test.files, table))
    pooled = run.oof.groupby(cases.table.frame["case"]).agg({"target": "first", "pred": pool})
    assert len(run.oof) == 98 and run.score == pytest.approx(
        kit.score(pooled["target"], pooled["pred"], "log_loss")
    )
    assert run.history["val_score"].iloc[-1] == pytest.approx(run.scores["score"][1])
    by_image = [
        run.predict(test, folds=[fold])["pred"].groupby(table.frame["case"]).agg(pool) for fold in (0, 1)
    ]
    for frame in (run.test, run.predict(table, images_of(test))):
        assert frame["case"].tolist() == list("abc")
        np.testing.assert_allclose(frame["pred"], np.mean(by_image, axis=0), atol=1e-6)


def test_auxiliary_heads_shape_the_features_and_are_not_needed_to_predict(fit, noisy, test):
    serial = noisy.table.frame["serial"]
    records = relabelled(
        noisy, dx=noisy.table.frame["diagnosis"].mask(serial % 5 == 0), age=serial.mask(serial % 4 == 0)
    )
    config = TINY.replace(batch_size=8, aux_targets={"dx": 0.5, "age": 0.2})
    run, plain = fit(config, records, test), fit(config.replace(aux_targets=None), records, test)
    assert list(run.test) == ["image_name", "pred"] and run.model(0).output_shape == (None, 1)
    assert not np.allclose(run.oof["pred"], plain.oof["pred"], atol=1e-3)
    np.testing.assert_allclose(kit.load_run(run.path).predict(test)["pred"], run.test["pred"], atol=1e-6)
    with pytest.raises(kit.KitError, match="other auxiliary targets"):
        kit.cross_validate(config, relabelled(records, age=serial), test, run.path)
    with pytest.raises(kit.KitError, match=r"no column 'site'.*aux_targets"):
        fit(config.replace(aux_targets={"site": 1}), records)


def test_the_auxiliary_loss_leaves_out_missing_values(train):
    serial, config = train.table.frame["serial"], LINEAR.replace(aux_targets={"diagnosis": 0.5, "age": 2})
    records = relabelled(
        train,
        diagnosis=train.table.frame["diagnosis"].mask(serial % 2 == 0),
        age=serial.mask(serial % 3 == 0),
    )
    examples = Examples(config, records)
    batches, logits = TrainingBatches(config, examples, 0, 1), np.random.default_rng(0).normal(size=(8, 4))
    batch = records.table.frame.iloc[batches.examples(0)]
    ages, codes = (
        records.table.frame.query("fold == 1")["age"],
        batch["diagnosis"].map({"keratosis": 0, "melanoma": 1, "nevus": 2}),
    )
    log_p = logits[:, :3] - np.log(np.exp(logits[:, :3]).sum(axis=1, keepdims=True))
    surprise = [-log_p[row, int(code)] for row, code in enumerate(codes) if code == code]
    squares = (logits[:, 3] - (batch["age"] - ages.mean()) / ages.std(ddof=0)) ** 2
    assert 0 < len(surprise) < 8 and squares.isna().any()
    found = whole_loss(examples.blueprint(config).heads[1:], batches.inputs(0, {})["targets"][1:], logits)
    assert found == pytest.approx(0.5 * np.mean(surprise) + 2 * squares.mean(), rel=1e-5)


def left_half(image):
    return image.crop((0, 0, image.width // 2, image.height))


def test_tall_images_and_a_crop_of_the_users_own_reach_the_hidden_test_set(fit, tmp_path):
    source = painted(rows(40), tmp_path, size=48, noise=60)
    tall = kit.write_records(
        source.table, images_of(source), tmp_path / "tall", (36, 20), preprocess=left_half
    )
    augment = kit.Augment.named("winner").replace(shift=1, cutmix=1.0)
    config = TINY.replace(size=(32, 16), crop_from=(36, 20), batch_size=8, augment=augment, tta=4)
    run = fit(config, tall, folds=[0])
    held_out = kit.read_table(source.table.frame.query("fold == 0"), "image_name")
    again = kit.load_run(run.path).predict(held_out, images_of(source), folds=[0], preprocess=left_half)
    np.testing.assert_allclose(again["pred"], run.oof["pred"], atol=1e-6)
    for options in ({}, {"preprocess": lambda image: image}):
        with pytest.raises(kit.KitError, match="preprocess=left_half"):
            run.predict(held_out, images_of(source), folds=[0], on_bad="fill", **options)
    for refused in (lambda: run.predict(source, folds=[0]), lambda: fit(config, tall, source)):
        with pytest.raises(kit.KitError, match="same function"):
            refused()
    with pytest.raises(kit.KitError, match="only 4 flips"):
        config.replace(tta=8)
    assert kit.Config.from_json(config.to_json()) == config
    assert kit.plots.augmentations(config, tall, count=1).axes[1].images[0].get_array().shape == (32, 16, 3)


def test_a_released_run_warns_where_the_decoder_was_corrected(simulate, tmp_path):
    from tests.compatibility.released import RELEASE

    simulate(1)
    ten_bits = np.random.default_rng(0).integers(0, 1024, (16, 16)).astype(np.uint16)
    Image.fromarray(ten_bits).save(tmp_path / "scan.png")
    Image.new("RGB", (16, 16)).save(tmp_path / "photo.png")
    with pytest.warns(kit.KitWarning, match="^scan are decoded correctly now"):
        kit.load_run(RELEASE / "runs/own_backbone").predict(kit.read_table(tmp_path, "id"), tmp_path)


def test_a_class_that_a_short_epoch_lacks_gets_its_weight_from_all_rows(train):
    rare = relabelled(
        train,
        "kind",
        kind=np.where(train.table.frame["serial"].isin([2, 4]), "rare", train.table.frame["diagnosis"]),
    )
    config = LINEAR.replace(class_weights="balanced", epoch_size=8)
    batches = TrainingBatches(config, Examples(config, rare), 0, 1)
    assert max(
        batches.inputs(step, {})["targets"][0]["weights"].max() for step in range(60)
    ) == pytest.approx(48 / 4)
