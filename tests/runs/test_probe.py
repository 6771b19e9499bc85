import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.stats import norm
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge

import kitlib as kit
from kitlib.config.catalog import IMAGENET_SCALING
from kitlib.engine.inference import Embedder
from kitlib.inputs.readers import Pixels, RecordImages
from kitlib.runs.probing import frozen, linear
from kitlib.scoring import intervals
from kitlib.tasks.kinds import Multiclass, Regression
from tests.support import LINEAR, SIZE, TINY, images_of, relabelled


@pytest.fixture(autouse=True)
def _quickly(simulate, monkeypatch):
    simulate(1)
    monkeypatch.setattr(intervals, "RESAMPLES", 20)


def test_a_cpu_embeds_large_pictures_a_few_at_a_time_with_the_same_result(train, monkeypatch):
    whole = kit.embed(LINEAR, train)
    for pixels, batch in ((10**6, 8), (3 * SIZE**2, 3), (1, 1)):
        monkeypatch.setattr(frozen, "_CPU_PIXELS", pixels)
        assert frozen.embedder_of(LINEAR).config.batch_size == batch
    pd.testing.assert_frame_equal(kit.embed(LINEAR, train), whole, atol=1e-6)


def test_features_are_the_backbones_own_from_records_or_files(train):
    found = kit.embed(LINEAR, train)
    assert list(found) == ["image_name", "feature_0", "feature_1", "feature_2"]
    assert found["image_name"].tolist() == train.ids.tolist()
    red = 60 + 140 * train.table.frame["target"]
    np.testing.assert_allclose(found["feature_0"], red / 64 - 2, atol=0.05)
    pd.testing.assert_frame_equal(kit.embed(LINEAR, train.table, images_of(train)), found)


def tiny_transformer():
    from timm.models.vision_transformer import VisionTransformer

    return VisionTransformer(SIZE, 8, num_classes=0, global_pool="avg", embed_dim=8, depth=4, num_heads=1)


@pytest.mark.slow
def test_the_joined_pools_are_the_class_token_and_means_of_the_patches(train, test, fit, tmp_path):
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("timm")
    config = TINY.replace(backbone=tiny_transformer, pool="token_and_mean")
    torch.manual_seed(config.seed)
    network, after = tiny_transformer().eval(), []
    for block in network.blocks:
        block.register_forward_hook(lambda _, __, tokens: after.append(tokens.detach().numpy()))
    pixels = Pixels(RecordImages([test]), (SIZE, SIZE)).get(np.arange(len(test)))
    scaled = (np.float32(pixels) - IMAGENET_SCALING[0]) / IMAGENET_SCALING[1]
    tokens = network.forward_features(torch.tensor(scaled).float().permute(0, 3, 1, 2)).detach().numpy()
    expected = np.hstack([tokens[:, 0], tokens[:, 1:].mean(axis=1)])
    np.testing.assert_allclose(kit.embed(config, test).iloc[:, 1:], expected, atol=1e-4)
    config = config.replace(pool="token_and_layers")
    expected = np.hstack([expected, *(one[:, 1:].mean(axis=1) for one in after[:3])])
    np.testing.assert_allclose(kit.embed(config, test).iloc[:, 1:], expected, atol=1e-4)
    config = config.replace(pool="token_and_centre")
    side = SIZE // 8
    along = norm.pdf((np.arange(side) + 0.5) / side, 0.5, 0.15)
    shares = np.outer(along, along).ravel() / along.sum() ** 2
    expected = np.hstack([expected, *(shares @ one[:, 1:] for one in (tokens, *after[:3]))])
    np.testing.assert_allclose(kit.embed(config, test).iloc[:, 1:], expected, atol=1e-4)
    probe = kit.probe(config, train, out=tmp_path / "probe")
    run = fit(config.replace(weights=probe, epochs=1, learning_rate=1e-12), train)
    np.testing.assert_allclose(run.oof["pred"], probe.oof["pred"], atol=1e-3)


def test_what_a_probe_cannot_do_is_refused(train, test, tmp_path):
    with pytest.raises(kit.KitError, match="class token"):
        TINY.replace(pool="token_and_mean")
    with pytest.raises(kit.KitError, match="class token"):
        kit.embed(LINEAR.replace(pool="token_and_mean"), test)
    with pytest.raises(kit.KitError, match="trains no layers"):
        kit.probe(LINEAR.replace(fuse="attention"), train, out=tmp_path)
    with pytest.raises(kit.KitError, match="predict_proba"):
        kit.probe(LINEAR, train, out=tmp_path, estimator=Ridge())
    with pytest.raises(kit.KitError, match="too little time"):
        kit.probe(LINEAR, train, out=tmp_path, hours=1e-9)


@pytest.mark.parametrize("wide", [False, True])
def test_the_linear_model_is_scikit_learns(wide, monkeypatch):
    monkeypatch.setattr(linear, "_PENALTIES", [3.0])
    random = np.random.default_rng(0)
    x = (random.normal(size=(90, 120 if wide else 6)) + 1).astype("float32")
    classes, weights = (x[:, :3] + random.normal(size=(90, 3))).argmax(axis=1), random.uniform(0.5, 1.5, 90)
    weights /= weights.mean()
    task = Multiclass(("a", "b", "c"))
    ours = linear.fit_linear(task, x, np.eye(3)[classes], weights[:, None], np.arange(90))
    theirs = LogisticRegression(C=1 / 3, tol=1e-8, max_iter=999).fit(np.float64(x), classes, weights)
    np.testing.assert_allclose(linear.LinearModel(task, ours).predict(x), theirs.predict_proba(x), atol=5e-3)
    task, y = Regression(("y",)), 100 + 10 * x[:, :1] + random.normal(size=(90, 1))
    ours = linear.fit_linear(task, x, y, weights[:, None], np.arange(90))
    expected = Ridge(3).fit(x, y, weights).predict(x).ravel()
    np.testing.assert_allclose(linear.LinearModel(task, ours).predict(x).ravel(), expected, atol=0.02)


def test_files_of_many_bits_share_one_scale_as_their_records_do(tmp_path):
    pattern = np.random.default_rng(0).uniform(0.8, 1, (SIZE, SIZE))
    for id, level in {"dark": 250, "bright": 4015}.items():
        Image.fromarray((pattern * level).astype("uint16")).save(tmp_path / f"{id}.png")
    table = kit.read_table(pd.DataFrame({"id": ["dark", "bright"]}), "id")
    from_files = kit.embed(LINEAR, table, tmp_path)
    assert from_files["feature_0"][0] < -1.7 < 1 < from_files["feature_0"][1]
    assert from_files.equals(
        kit.embed(LINEAR, kit.write_records(table, tmp_path, tmp_path / "records", SIZE))
    )


def test_a_fold_is_predicted_without_its_labels_and_features_are_computed_once(noisy, tmp_path, monkeypatch):
    config, frame = TINY.replace(metadata=["serial"]), noisy.table.frame
    first = kit.probe(config, noisy, out=tmp_path)
    monkeypatch.setattr(Embedder, "features", None)
    scored = frame["fold"] == 0
    other = kit.probe(config, relabelled(noisy, target=frame["target"] ^ scored), out=tmp_path)
    assert first.oof["pred"][scored].equals(other.oof["pred"][scored])
    assert (first.oof["pred"] - other.oof["pred"])[~scored].abs().mean() > 0.5
    with pytest.raises(TypeError):  # Other weights have other features.
        kit.probe(config.replace(seed=1), noisy, out=tmp_path)


def test_more_views_reuse_the_features_and_the_weights_of_the_probe_beside(noisy, tmp_path, monkeypatch):
    config = TINY.replace(batch_size=16, tta=4)
    alone = kit.probe(config, noisy, out=tmp_path / "alone/four")
    monkeypatch.setattr("kitlib.members.saving._LEAST_LINKED", 0)
    kit.probe(config.replace(tta=2), noisy, out=tmp_path / "runs/two")
    asked, features = [], Embedder.features
    monkeypatch.setattr(Embedder, "features", lambda *given: asked.append(given[3]) or features(*given))
    beside = kit.probe(config, noisy, out=tmp_path / "runs/four")
    assert asked == [range(2, 3), range(3, 4)] and beside.oof.equals(alone.oof)
    assert next(beside.path.glob("frozen*")).stat().st_nlink == 2

    kept = frozen.kept_features(frozen.embedder_of(config), "any", [noisy], tmp_path / "anew")
    np.testing.assert_allclose(kept.features[0], kit.embed(config, noisy).iloc[:, 1:], rtol=1e-5, atol=1e-9)


def test_metadata_and_row_weights_reach_the_model(train, tmp_path):
    frame = train.table.frame
    coin = np.random.default_rng(0).integers(2, size=len(frame))
    misled = frame["serial"] % 5 < 3  # Most rows have the wrong label, and no weight.
    records = relabelled(train, target=coin ^ misled, side=np.where(coin, "a", "b"), w=1.0 * ~misled)
    records = kit.open_records(records.files, replace(records.table, weight="w"))
    probe = kit.probe(LINEAR.replace(metadata=["side"]), records, out=tmp_path)
    assert kit.score(coin, probe.oof["pred"]) == 1


def test_an_estimator_is_fitted_again_on_loading(noisy, test, tmp_path):
    forest = RandomForestClassifier(5)
    probe = kit.probe(TINY, noisy, test, tmp_path / "probe", forest)
    saved = probe.save(tmp_path / "saved")
    shutil.rmtree(tmp_path / "probe")
    pd.testing.assert_frame_equal(kit.load_blend(saved, forest).predict(test), probe.test, check_dtype=False)
    with pytest.raises(kit.KitError, match="estimator="):
        kit.load_blend(saved)
    with pytest.raises(kit.KitError, match="predicts differently"):
        kit.load_blend(saved, LogisticRegression())
