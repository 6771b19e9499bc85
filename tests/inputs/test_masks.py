"""Masks: how they are stored, that they stay on their images, and what a model learns from them."""

import io
import zipfile
from dataclasses import replace

import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps

import kitlib as kit
from kitlib.data.records.masks import as_runs, from_runs
from kitlib.data.records.records import stored_masks
from kitlib.inputs.augmentation import effects
from kitlib.inputs.batches import TrainingBatches
from kitlib.inputs.examples import Examples
from kitlib.inputs.pipeline import training_batches
from kitlib.inputs.readers import record_pixels
from kitlib.runs.gradcam import masks_of
from tests.support import TINY

ROWS = 48
SIDE = 32
CONFIG = TINY.replace(size=SIDE, batch_size=8, mask_loss=1.0)
PATTERN = "masks/{id}_seg.png"


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch, simulate):
    """Each picture is a white box on black, and its mask is that box. Every fourth row has no mask."""
    simulate(1)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images").mkdir()
    (tmp_path / "masks").mkdir()
    random = np.random.default_rng(0)
    for row in range(ROWS):
        left, top = random.integers((8, 0), (36, 24))
        box = Image.new("L", (64, 48))
        box.paste(255, (left, top, left + 16 + 8 * (row % 2), top + 24))
        box.convert("RGB").save(f"images/p{row}.png")
        if row % 4 != 3:
            box.save(f"masks/p{row}_seg.png")
    numbers = np.arange(ROWS)
    frame = pd.DataFrame({"id": [f"p{row}" for row in numbers], "y": numbers % 2, "fold": numbers // 4 % 2})
    return kit.read_table(frame.assign(case=numbers // 4 * 2 + numbers % 2), "id", "y")


def written(table, size=SIDE, masks=PATTERN, out="records", **options):
    return kit.write_records(table, "images", out, size, quality="lossless", masks=masks, **options)


def stored(records, size=SIDE):
    """The pictures' grey and their masks, of the rows that have one."""
    pixels = np.stack(record_pixels([records], CONFIG.replace(size=size)).get(np.arange(len(records))))
    has_mask = stored_masks(records).checksums > 0
    assert not pixels[~has_mask, ..., 3].any()
    return pixels[has_mask, ..., 0].astype(int), pixels[has_mask, ..., 3].astype(int)


@pytest.mark.parametrize("greys", [1, 2, 256])
def test_a_mask_is_stored_without_loss(greys):
    mask = 255 - np.random.default_rng(0).integers(greys, size=(300, 257), dtype=np.uint8)
    np.testing.assert_array_equal(from_runs(as_runs(mask)), mask, strict=True)


def first_batch(config, records):
    batches = TrainingBatches(config, Examples(config, records), 0, 1)
    (batch,) = training_batches(
        batches, record_pixels([records], config), {}, slice(0, batches.size), range(1)
    )
    return effects.augmented(effects.unpacked(batch), batch["draws"], batches.width)


@pytest.mark.parametrize(
    ("fit", "size"), [("crop", SIDE), ("squash", SIDE), ("pad", SIDE), ("crop", (32, 64))]
)
def test_a_mask_is_cut_as_its_image_and_stored_without_loss(table, fit, size):
    written(table, size, fit=fit)
    records = kit.open_records("records", replace(table, frame=table.frame.iloc[::-1]))
    grey, masks = stored(records, size)
    assert len(masks) == 36
    np.testing.assert_array_equal(masks, grey)
    assert "with 36 masks" in repr(records)


def as_ones(mask):
    return mask.point(lambda value: value // 255)


def black_on_nothing(mask):
    return Image.merge("LA", [Image.new("L", mask.size), mask])


@pytest.mark.parametrize(
    "saved_as",
    [
        as_ones,
        black_on_nothing,
        lambda mask: mask.convert("1"),
        lambda mask: as_ones(mask).convert("I;16"),
        lambda mask: ImageOps.colorize(mask, "black", "navy").convert("P"),
        lambda mask: mask.resize((128, 96), Image.Resampling.NEAREST),
    ],
)
def test_masks_as_people_save_them(table, saved_as):
    with zipfile.ZipFile("masks.zip", "w") as archive:
        for id in table.ids[:3]:
            png = io.BytesIO()
            saved_as(Image.open(f"masks/{id}_seg.png")).save(png, "PNG")
            archive.writestr(f"inside/{id}.png", png.getvalue())
    grey, masks = stored(written(table, masks="masks.zip"))
    assert len(masks) == 3
    assert np.abs(masks - grey).mean() < 1


def around_the_box(image):
    left, top, *_ = image.convert("L").getbbox()
    return image.crop((left - 8, top - 8, left + 24, top + 24)).rotate(90)


def test_a_mask_follows_preprocess(table):
    grey, masks = stored(written(table, preprocess=around_the_box))
    np.testing.assert_array_equal(masks, grey)


@pytest.mark.parametrize(
    "preprocess",
    [
        lambda image: ImageOps.mirror(image.convert("RGB")),
        lambda image: ImageOps.mirror(image.convert("RGB")).convert("RGBA"),
    ],
)
def test_a_preprocess_that_loses_the_mask_is_refused(table, tmp_path, preprocess):
    with pytest.raises(kit.KitError, match="mask cannot follow preprocess"):
        written(table, preprocess=preprocess)
    assert not (tmp_path / "records").exists()


def test_bad_masks_are_named_before_any_work(table, tmp_path):
    with pytest.raises(kit.KitError, match=r"no mask in 'masks'.*p0_mask\.png"):
        written(table, masks="masks/{id}_mask.png")
    with pytest.raises(kit.KitError, match="no mask in 'images'"):
        written(table, masks="images")
    Image.new("L", (48, 48)).save("masks/p5_seg.png")
    (tmp_path / "masks/p6_seg.png").write_text("not a picture")
    with pytest.raises(kit.KitError, match=r"p5 \(48 × 48 px, other proportions.*p6 \(not a JPEG"):
        written(table)
    assert not (tmp_path / "records").exists()


def test_writing_again_keeps_up_with_the_masks(table):
    config = CONFIG.replace(epochs=1)
    kit.cross_validate(config, written(table), out="run", folds=[0])
    Image.new("L", (64, 48), 255).save("masks/p0_seg.png")
    changed = written(table)
    assert stored(changed)[1][0].min() == 255
    with pytest.raises(kit.KitError, match=r"1 rows have other masks \(p0\)"):
        kit.cross_validate(config, changed, out="run")
    with pytest.raises(kit.KitError, match="these records have none"):
        kit.cross_validate(config, written(table, 16, masks=None), out="other")


@pytest.mark.parametrize("seed", range(24))
def test_a_mask_stays_on_its_image_under_every_augmentation(table, seed):
    random = np.random.default_rng(seed)
    moves = {"rotation": 90, "shear": 10, "zoom": 0.3, "shift": 4, "distortion": 1, "mixup": 1, "cutmix": 1}
    moves |= dict.fromkeys(("flip_horizontal", "flip_vertical", "transpose"), True)
    chosen = {name: value for name, value in moves.items() if random.random() < 0.6}
    augment = kit.Augment(**chosen, interpolation=("nearest", "bilinear")[seed % 2])
    fused = seed % 3 == 0
    config = CONFIG.replace(seed=seed, augment=augment, batch_size=4, fuse="mean" if fused else None)
    config = config.replace(size=24, crop_from=SIDE) if seed % 4 == 0 else config
    with_masks = table.frame[table.frame.index % 4 != 3]
    records = written(kit.read_table(with_masks, "id", "y", case="case"))

    example = first_batch(config, records)
    covered, weights = np.moveaxis(example["mask"], -1, 0)
    real = weights.min(axis=(1, 2)) > 0
    assert real.sum() >= 4
    grey = example["image"][real, ..., 0]
    np.testing.assert_allclose(255 * covered[real] / weights[real], grey, atol=0.01)

    retouched = augment.replace(brightness=0.3, contrast=0.3, saturation=0.3, blur=1, dropout=1)
    other = first_batch(config.replace(augment=retouched), records)
    assert np.abs(other["image"] - example["image"]).mean() > 5
    np.testing.assert_array_equal(other["mask"], example["mask"])


def test_a_mask_follows_albumentations_and_no_function_that_hides_its_moves(table):
    albumentations = pytest.importorskip("albumentations")
    records = written(table)
    moves = albumentations.Compose([albumentations.RandomRotate90(p=1), albumentations.VerticalFlip(p=1)])
    example = first_batch(CONFIG.replace(augment=moves), records)
    covered, weights = np.moveaxis(example["mask"], -1, 0)
    np.testing.assert_allclose(covered, weights * example["image"][..., 0] / 255, atol=1e-4)
    assert (example["image"] != first_batch(CONFIG, records)["image"]).any()
    with pytest.raises(kit.KitError, match="cannot follow your `augment`"):
        kit.cross_validate(CONFIG.replace(augment=lambda image: image[::-1]), records, out="run")


def test_a_row_without_a_mask_adds_nothing(table):
    records = written(table)
    batches = TrainingBatches(CONFIG, Examples(CONFIG, records), 0, 1)
    for step in range(batches.steps):
        weights = batches.inputs(step, {})["mask_weights"]
        np.testing.assert_array_equal(weights == 0, batches.examples(step) % 4 == 3)
        assert weights.mean() == pytest.approx(1)


def pooling_for_itself():
    layers = [keras.Input((SIDE, SIDE, 3)), keras.layers.Rescaling(1 / 128, -1), keras.layers.Conv2D(8, 4, 4)]
    return keras.Sequential([*layers, keras.layers.GlobalAveragePooling2D()])


def giving_a_map():
    return keras.Sequential(
        [keras.Input((SIDE, SIDE, 3)), keras.layers.Rescaling(1 / 128, -1), keras.layers.Conv2D(8, 4, 4)]
    )


def of_pytorch():
    import torch

    return torch.nn.Sequential(torch.nn.Conv2d(3, 8, 4, 4), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())


@pytest.mark.parametrize(
    "changes",
    [
        {"backbone": giving_a_map, "micro_batch_size": 4, "remat": True},
        {"backbone": pooling_for_itself, "freeze_epochs": 1},
        {"backbone": of_pytorch},
        {"backbone": giving_a_map, "fuse": "mean", "batch_size": 4},
    ],
    ids=["a map, in passes", "pooled, frozen at first", "translated", "fused"],
)
def test_any_backbone_learns_the_masks_and_predicts_without_them(table, changes):
    if changes["backbone"] is of_pytorch:
        pytest.importorskip("torch")
    table = replace(table, case="case")
    records = written(table)
    config = CONFIG.replace(epochs=8, learning_rate=0.03, augment="flips", **changes)
    kit.cross_validate(config, records, out="run", folds=[0])
    run = kit.load_run("run")

    held_out = np.flatnonzero(table.frame["fold"] == 0)
    drawn = np.stack(masks_of(run, records, held_out, None)) > 0.5
    true = np.stack(record_pixels([records], config).get(held_out))[..., 0] > 127
    assert (drawn & true).sum() / (drawn | true).sum() > 0.8

    plain = written(table, masks=None, out="plain")
    pd.testing.assert_frame_equal(run.predict(plain, folds=[0]), run.predict(records, folds=[0]))
    assert "masks" not in [layer.name for layer in run.model(0).layers]
    titles = [axis.get_title() for axis in kit.plots.masks(run, records, fold=0, count=6).axes]
    assert titles.count("learnt") == 6
    assert kit.plots.gradcam(run, records, fold=0, count=1).axes


def test_a_column_of_file_names_is_no_auxiliary_target(table):
    named = replace(table, frame=table.frame.assign(mask=table.frame["id"] + ".png"))
    with pytest.raises(kit.KitError, match=r"No value repeats in 'mask' \(p0.png.*mask_loss"):
        kit.cross_validate(TINY.replace(aux_targets={"mask": 1}), written(named, masks=None), out="run")
