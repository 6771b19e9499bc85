"""Several images into one model: slots and bags."""

import re

import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import kitlib as kit
from kitlib.engine.step import TrainingStep
from kitlib.hardware.devices import current
from kitlib.hardware.mesh import Placement, to_host
from kitlib.inputs.batches import TrainingBatches
from kitlib.inputs.examples import Examples
from kitlib.inputs.pipeline import training_batches
from kitlib.inputs.readers import record_pixels
from kitlib.runs.gradcam import attention_of
from tests.support import LINEAR, ROOT, SIZE, TINY, folder_of, images_of

SLOTS = {"case": "case", "slot": "view"}


def written(frame, folder, **roles):
    (folder / "images").mkdir(parents=True)
    for number, row in enumerate(frame.itertuples()):
        pixels = np.array(row.colour) + np.random.default_rng(number).normal(0, 8, (SIZE, SIZE, 3))
        Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(folder / "images" / f"{row.id}.png")
    table = kit.read_table(frame.drop(columns="colour"), "id", "y", **roles)
    return kit.write_records(table, folder / "images", folder / "records", SIZE)


def reread(records, frame, target="y", **roles):
    return kit.open_records(folder_of(records), kit.read_table(frame, "id", target, **roles))


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """The label is whether the left picture is the brighter. Either alone says nothing."""
    random, rows = np.random.default_rng(0), []
    for case in range(192):
        level, y = random.uniform(50, 200), case // 2 % 2
        for view, sign in (("left", 1), ("right", -1)):
            colour = (level + 12 * sign * (2 * y - 1),) * 3
            rows.append((f"{view}{case}", f"c{case}", view, y, case % 2, random.normal(), colour))
    frame = pd.DataFrame(rows, columns=["id", "case", "view", "y", "fold", "noise", "colour"])
    return written(frame, tmp_path_factory.mktemp("pairs"), **SLOTS)


@pytest.fixture(scope="module")
def bags(tmp_path_factory):
    """Of 3 to 8 tiles. One red tile makes a bag positive."""
    random, rows = np.random.default_rng(0), []
    for case in range(128):
        size, y = random.integers(3, 9), case // 2 % 2
        for tile, decides in enumerate(random.permutation(size) < y):
            colour = random.uniform(60, 160) + np.array([70 * decides, 0, 0])
            rows.append((f"t{case}_{tile}", f"c{case}", y, case % 2, int(decides), tuple(colour)))
    frame = pd.DataFrame(rows, columns=["id", "case", "y", "fold", "decides", "colour"])
    return written(frame, tmp_path_factory.mktemp("bags"), case="case")


@pytest.mark.slow
def test_concat_learns_which_slot_is_brighter_and_masks_a_missing_one(fit, pairs, capsys):
    config = LINEAR.replace(epochs=12, metadata=["noise"], learning_rate=0.1)
    alone, run = fit(config, pairs), fit(config.replace(fuse="concat"), pairs)
    assert "96 // (8 × 1) = 12" in (said := capsys.readouterr().out) and "An example is a case" in said
    assert run.score > 0.9 and abs(alone.score - 0.5) < 0.12 and list(run.oof) == list(alone.oof)

    held_out = pairs.table.frame.query("fold == 0")
    hidden = kit.read_table(held_out.drop(index=0).sample(frac=1, random_state=0), "id", **SLOTS)
    pred = run.predict(hidden, images_of(pairs), folds=[0]).set_index("case")["pred"]
    oof = run.oof.assign(case=pairs.table.frame["case"]).groupby("case")["pred"].first()
    np.testing.assert_allclose(pred.drop("c0"), oof[pred.index.drop("c0")], atol=1e-5)
    right = np.asarray(Image.open(images_of(pairs) / "right0.png"))
    numbers = run._results[0].encoder.encode(held_out[:2])["numbers"][None]
    for filler in (0, 255):
        inputs = {"image": np.float32([[right * 0 + filler, right]]), "present": np.float32([[0, 1]])}
        assert run.model(0)({**inputs, "numbers": numbers})[0, 0] == pytest.approx(pred["c0"], abs=0.02)

    (broken := images_of(pairs) / "broken.png").write_bytes(b"no picture")
    damaged = kit.read_table(held_out.replace({"id": {"left0": broken.stem}}), "id", **SLOTS)
    with pytest.warns(kit.KitWarning, match="unreadable"):
        filled = run.predict(damaged, images_of(pairs), folds=[0], on_bad="fill")
    assert filled["pred"][0] == pytest.approx(pred["c0"], abs=1e-5)
    assert run.estimate_hours(hidden, images_of(pairs), 1000) > 0 and run.embed(pairs, 0).shape == (384, 4)


@pytest.mark.slow
def test_attention_finds_the_tile_that_decides(fit, bags):
    run = fit(TINY.replace(fuse="attention", batch_size=8, epochs=12, learning_rate=2e-3), bags)
    frame = bags.table.frame
    shares = pd.Series(attention_of(run, bags, np.arange(len(bags)), None)).sort_index()
    np.testing.assert_allclose(shares.groupby(frame["case"]).sum(), 1, atol=1e-5)
    most = shares[frame["y"] == 1].groupby(frame["case"]).idxmax()
    assert run.score > 0.95 and frame["decides"][most].mean() >= 0.9
    for figure in (kit.plots.gradcam(run, bags, count=2), kit.plots.mistakes(run, bags, count=2)):
        titles = [axis.get_title() for axis in figure.axes if "attention" in axis.get_title()]
        assert len(titles) >= 6 and len({title.partition("_")[0] for title in titles}) == 2


@pytest.mark.slow
def test_prediction_uses_every_image_of_a_bag_that_training_samples(fit, bags):
    config = LINEAR.replace(fuse="max", images_per_case=2, batch_size=4)
    batches = TrainingBatches(config, Examples(config, bags), 0, 16)
    drawn = [set(batches.pictures(epoch).rows) for epoch in range(30)]
    assert len(drawn[0]) == 128 and set.union(*drawn) == set(batches.training_rows)
    run, frame = fit(config, bags, folds=[0]), bags.table.frame.query("fold == 0")
    features = run.embed(bags, 0).iloc[frame.index, 1:].groupby(frame["case"]).transform("max")
    kernel, bias = run.model(0).get_layer("model").get_layer("logits").get_weights()
    np.testing.assert_allclose(run.oof["pred"], 1 / (1 + np.exp(-features @ kernel - bias))[0], atol=1e-5)


def torch_net():
    from torch import nn

    return nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.SiLU())


@pytest.mark.parametrize("backbone", ["tiny", pytest.param(torch_net, marks=pytest.mark.slow)])
def test_padding_changes_neither_the_loss_nor_any_weight_nor_batch_norms_statistics(backbone, bags, simulate):
    if callable(backbone):
        pytest.importorskip("torch")
    from kitlib.engine.start import StartingWeights

    simulate(1)
    config = TINY.replace(backbone=backbone, fuse="mean", batch_size=4, optimizer="sgd")
    start = StartingWeights(config, examples := Examples(config, bags))
    step = TrainingStep(
        examples.blueprint(config, start.backbone.architecture), "float32", Placement(current())
    )
    start.of_fold(step, 0, examples.training_rows(0))
    plan = TrainingBatches(config, examples, 0, 1)
    (batch,) = training_batches(plan, record_pixels([bags], config), {}, slice(0, 4), range(1))
    padding, results = batch["metadata"]["present"].ravel() == 0, []
    for filler in (0, 255):
        batch["images"] = np.where(padding[:, None, None, None], filler, batch["images"]).astype("uint8")
        inputs = step.placement.place(step.initial_state()), step.placement.split(batch)
        state, loss = to_host(step.compiled(*inputs, step.placement.place(np.array(0.1, np.float32))))
        results.append(np.hstack([loss, *(np.ravel(one) for part in state.weights for one in part)]))
    assert padding.any() and np.isfinite(results[0]).all()
    np.testing.assert_allclose(*results, atol=1e-6)


def test_replicas_a_kill_and_the_tables_order_change_nothing(fit, bags, simulate):
    def with_batch_norm():
        layers = [keras.layers.Conv2D(4, 4, 4), keras.layers.BatchNormalization(), keras.layers.ReLU()]
        return keras.Sequential([keras.Input((SIZE, SIZE, 3)), keras.layers.Rescaling(1 / 255), *layers])

    def stop(row):
        raise InterruptedError

    augment = kit.Augment.named("light").replace(rotation=9, mixup=0.4, cutmix=1, same_in_case=True)
    config = TINY.replace(backbone=with_batch_norm, fuse="attention", images_per_case=4, optimizer="sgd")
    config = config.replace(augment=augment, aux_targets={"decides": 1}, class_weights="balanced", tta=2)
    config = config.replace(
        tta_views="augment", batch_size=16, micro_batch_size=8, freeze_epochs=1, remat=True
    )
    shuffled = reread(bags, bags.table.frame.sample(frac=1, random_state=0), case="case")
    one = fit(config, shuffled, folds=[0]).oof.set_index("id")["pred"]
    simulate(8)
    config = config.replace(batch_size=2, micro_batch_size=1)
    eight = fit(config, bags, folds=[0]).oof
    np.testing.assert_allclose(eight["pred"], one[eight["id"]], atol=2e-5)
    with pytest.raises(InterruptedError):
        fit(config, bags, folds=[0], out="killed", callbacks=[stop])
    assert fit(config, bags, folds=[0], out="killed").oof.equals(eight)


@pytest.mark.parametrize("shared", [False, True])
def test_each_image_gets_its_own_draws_unless_the_case_shares_its_geometry(pairs, shared):
    config = LINEAR.replace(fuse="concat", augment=kit.Augment.named("light").replace(same_in_case=shared))
    batches = TrainingBatches(config, Examples(config, pairs), 0, 8)
    draws, pictures = batches.inputs(0, {})["draws"], batches.pictures(0)
    assert pairs.table.frame["view"][pictures.rows].tolist() == ["left", "right"] * 64
    for values, alike in ((draws["flips"], shared), (pictures.geometry, shared), (draws["colour"], False)):
        assert (values[::2] == values[1::2]).all() == alike


def test_bad_input_is_refused_with_the_remedy(fit, pairs, bags, monkeypatch):
    from kitlib.hardware import machine

    frame, concat = pairs.table.frame, LINEAR.replace(fuse="concat")
    above = reread(pairs, frame.replace({"view": {"left": "above"}}), None, **SLOTS)
    mistakes = {
        "with case=": lambda: fit(LINEAR.replace(fuse="mean"), reread(pairs, frame)),
        "test table with case=": lambda: fit(concat, pairs, reread(pairs, frame, None)),
        "with slot=": lambda: fit(concat, bags),
        "two images in one slot": lambda: reread(pairs, frame.assign(view="left"), **SLOTS),
        "with case=.$": lambda: reread(pairs, frame, slot="view"),
        "training never saw: above": lambda: fit(concat, pairs, above),
        "images_per_case needs": lambda: concat.replace(images_per_case=2),
        "same_in_case needs": lambda: LINEAR.replace(augment=kit.Augment(same_in_case=True)),
        "images alone": lambda: kit.dataset(pairs, concat),
        "no room.*images_per_case": lambda: fit(TINY.replace(fuse="mean", size=2048, batch_size=16), bags),
    }
    monkeypatch.setattr(machine, "available_memory", lambda: 2**29)
    for message, mistake in mistakes.items():
        with pytest.raises(kit.KitError, match=message):
            mistake()


def test_the_audit_and_the_recipe_know_the_slots(fit, pairs):
    frame, config = pairs.table.frame, LINEAR.replace(fuse="concat")
    report = kit.audit(kit.read_table(frame.drop(index=[0, 3]), "id", "y", **SLOTS))
    assert report.missing_slots.values.tolist() == [["c0", "train", "left"], ["c1", "train", "right"]]
    assert "missing slots: 2" in repr(report)
    out = fit(config, pairs, hours=1e-9).path
    swapped = reread(pairs, frame.assign(view=frame["view"][::-1].to_numpy()), **SLOTS)
    with pytest.raises(kit.KitError, match="other fellow images or slots"):
        fit(config, swapped, out=out)
    assert kit.diagnose(config, pairs, batches=1).gt(0).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["milk10k", "slices"])
def test_the_manuals_recipes_lead_to_the_right_submission(name, pairs, bags, simulate, tmp_path, monkeypatch):
    simulate(1)
    monkeypatch.chdir(tmp_path)
    records, names = {
        "milk10k": (pairs, {"id": "isic_id", "case": "lesion_id", "view": "image_type", "y": "dx"}),
        "slices": (bags, {"id": "slice_id", "case": "scan_id", "y": "bleed"}),
    }[name]
    frame = records.table.frame
    hidden, answers = frame["fold"] == 1, frame.query("fold == 1").groupby("case")["y"].first()
    frame = frame[list(names)].rename(columns=names)
    frame[~hidden].to_csv("train.csv", index=False)
    frame[hidden].drop(columns=names["y"]).to_csv("test.csv", index=False)
    pd.DataFrame({names["case"]: answers.index, "y": 0}).to_csv("sample_submission.csv", index=False)
    for part in ("train", "test"):
        (tmp_path / part).symlink_to(images_of(records))
    blocks = dict(
        re.findall(r"^```python (\w+)\n(.*?)^```", (ROOT / "docs/cases.md").read_text(), re.M | re.S)
    )
    exec(blocks[name], {"kit": kit, "data": tmp_path, "config": LINEAR.replace(epochs=12)})
    assert kit.score(answers, pd.read_csv("submission.csv")["y"].to_numpy()) > 0.9
