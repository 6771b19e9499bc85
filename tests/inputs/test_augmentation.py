import numpy as np
import pytest

import kitlib as kit
from kitlib._optional import tensorflow
from kitlib.inputs.augmentation import effects, on_host
from kitlib.inputs.augmentation.draws import draw_effects, draw_mixing, draw_warps
from kitlib.inputs.batches import view_draws
from kitlib.inputs.keys import key
from tests.support import TINY, painted, rows

SIZE = 32
SHAPE = (SIZE, SIZE)
KEYS = key(np.arange(600))
IMAGE = np.random.default_rng(0).integers(60, 190, (SIZE, SIZE, 3), np.uint8)
IMAGES = np.broadcast_to(IMAGE, (len(KEYS), SIZE, SIZE, 3))


def applied(images, draws):
    return effects.augmented({"image": images}, draws)["image"]


def changed(**settings):
    draws = draw_effects(kit.Augment(**settings), KEYS, SHAPE)
    return applied(IMAGES, draws), draws


def geometry(source_size=SIZE, **settings):
    """Each draw's matrix from output to source offsets, and where the output's middle comes from."""
    warps = draw_warps(kit.Augment(**settings), KEYS, SHAPE, (source_size, source_size))
    return warps.matrices, warps.centres - SIZE / 2


def warped(augment, source=IMAGE, shape=SHAPE, count=20):
    """The images, and the position in the source that each of their pixels should come from."""
    warps, out = (
        draw_warps(augment, KEYS[:count], shape, source.shape[:2]),
        np.empty((count, *shape, 3), np.uint8),
    )
    on_host.warp([source] * count, out, warps, slice(0, count), augment.interpolation)
    down, across = warps.grids or (np.tile(np.arange(side) + 0.5 - side / 2, (count, 1)) for side in shape)
    offsets = np.stack(np.broadcast_arrays(down[:, :, None], across[:, None]), axis=-1)
    return out, np.einsum("nab,nijb->nija", warps.matrices, offsets) + warps.centres[:, None, None]


@pytest.mark.parametrize(
    ("name", "flipped"),
    [
        ("flip_horizontal", IMAGE[:, ::-1]),
        ("flip_vertical", IMAGE[::-1]),
        ("transpose", IMAGE.swapaxes(0, 1)),
    ],
)
def test_a_flip_happens_to_half_the_images(name, flipped):
    images, _ = changed(**{name: True})
    same, other = ((images == image).all(axis=(1, 2, 3)) for image in (IMAGE, flipped))
    assert (same ^ other).all() and 0.44 < other.mean() < 0.56


@pytest.mark.parametrize(("column", "name"), [(0, "saturation"), (1, "contrast"), (2, "brightness")])
def test_colour_equals_tensorflows(column, name):
    images, draws = changed(**{name: 0.3})
    amounts = draws["colour"][:, column]
    assert -0.3 <= amounts.min() < -0.29 and 0.29 < amounts.max() <= 0.3
    adjust = getattr(tensorflow().image, f"adjust_{name}")
    for image, amount in zip(images[:5], amounts, strict=False):
        expected = adjust(IMAGE / np.float32(255), float(amount) + (name != "brightness")).numpy()
        np.testing.assert_allclose(image, 255 * expected.clip(0, 1), atol=0.01)


def test_coarse_dropout_blanks_squares_in_some_images():
    blank = (changed(dropout=0.75, dropout_holes=1, dropout_size=0.25)[0] == 0).all(axis=3).sum(axis=(1, 2))
    assert 0.7 < (blank > 0).mean() < 0.8 and blank.max() == 8 * 8
    assert (changed(dropout=1, dropout_size=0.25)[0] == 0).mean() > 4 * blank.mean() / SIZE**2


def test_blur_smooths_some_images_and_keeps_their_brightness():
    images, _ = changed(blur=0.5)
    assert 0.44 < (images.std(axis=(1, 2, 3)) < 0.8 * IMAGE.std()).mean() < 0.56
    np.testing.assert_allclose(images.mean(axis=(1, 2, 3)), IMAGE.mean(), atol=1)


@pytest.mark.parametrize("name", ["mixup", "cutmix"])
def test_mixing_gives_the_label_the_share_that_the_pixels_got(name):
    images = np.zeros_like(IMAGES)
    images[::2] = 200
    draws, share = draw_mixing(kit.Augment(**{name: 1.0}), KEYS, SHAPE)
    mixed = applied(images, draws)[1::2]
    np.testing.assert_allclose(mixed.mean(axis=(1, 2, 3)) / 200, share[1::2, 0], atol=1e-5)
    assert share.mean() > 0.1 and np.isin(mixed, [0, 200]).all() == (name == "cutmix")


@pytest.mark.parametrize("shape", [SHAPE, (20, 28)])
def test_the_step_and_the_dataset_apply_the_same_effects(shape):
    import jax

    augment = kit.Augment.named("winner").replace(mixup=1.0, cutmix=1.0)
    images = np.random.default_rng(0).integers(0, 256, (64, *shape, 3), np.uint8)
    draws = draw_effects(augment, KEYS[:64], shape) | draw_mixing(augment, KEYS[:64], shape)[0]
    in_the_step = jax.jit(applied)(images, draws)
    np.testing.assert_allclose(in_the_step, applied(images, draws), atol=0.01)
    on_host.apply_effects(images, draws, slice(0, 64))
    on_host.mix(images, draws)
    assert np.abs(images - in_the_step).max() < 2.5 and np.abs(images - in_the_step).mean() < 0.5


def test_each_geometric_setting_is_a_standard_deviation():
    matrices, _ = geometry(rotation=20)
    np.testing.assert_allclose(
        matrices @ matrices.swapaxes(1, 2), np.broadcast_to(np.eye(2), matrices.shape), atol=1e-3
    )
    assert np.degrees(np.arcsin(matrices[:, 0, 1])).std() == pytest.approx(20, rel=0.1)
    matrices, _ = geometry(shear=5)
    assert (
        np.degrees(np.arcsin(matrices[:, 0, 1])).std() == pytest.approx(5, rel=0.1)
        and not matrices[:, 1, 0].any()
    )
    assert (1 / geometry(zoom=0.1)[0][:, [0, 1], [0, 1]]).std(axis=0) == pytest.approx([0.1, 0.1], rel=0.1)
    assert geometry(shift=3)[1].std(axis=0) == pytest.approx([3, 3], rel=0.1)


def test_crops_reach_every_corner_and_stay_inside():
    corners = geometry(source_size=SIZE + 4)[1].round(2)
    assert {tuple(corner) for corner in corners} == {(row, column) for row in range(5) for column in range(5)}


def test_distortion_stretches_unevenly_and_keeps_the_edges():
    rows = draw_warps(kit.Augment(distortion=0.7), KEYS, SHAPE, SHAPE).grids[0] + SIZE / 2
    assert 0.64 < (np.diff(rows).std(axis=1) > 0.01).mean() < 0.76
    assert (np.diff(rows) > 0).all() and rows[:, 0].max() < 1 and rows[:, -1].min() > SIZE - 1


@pytest.mark.parametrize("name", ["reference", "winner"])
@pytest.mark.parametrize("shape", [SHAPE, (20, 28)])
def test_the_warp_takes_the_nearest_pixel_and_clamps_the_edges(name, shape):
    np.testing.assert_array_equal(warped(kit.Augment())[0][0], IMAGE)
    images, places = warped(kit.Augment.named(name), shape=shape)
    row, column = np.moveaxis(np.floor(places).astype(int).clip(0, SIZE - 1), -1, 0)
    clear = (np.abs(places - np.rint(places)) > 0.01).all(axis=-1)  # On a border, either neighbour will do.
    assert clear.mean() > 0.9 and (places < 0).any()
    np.testing.assert_array_equal(images[clear], IMAGE[row, column][clear])


@pytest.mark.parametrize("name", ["reference", "winner"])
def test_the_bilinear_warp_interpolates(name):
    from scipy.ndimage import map_coordinates

    images, places = warped(kit.Augment.named(name).replace(interpolation="bilinear"))
    expected = map_coordinates(
        IMAGE[..., 0].astype(float), np.moveaxis(places - 0.5, -1, 0), order=1, mode="nearest"
    )
    assert np.abs(images[..., 0] - expected).max() < 5 and np.abs(images[..., 0] - expected).mean() < 1


def test_the_warp_has_the_releases_draws_and_geometry():
    """The release's fixed-point tables for these keys gave these source rows and columns at two corners."""
    places = warped(kit.Augment.named("winner").replace(shear=3), shape=(28, 28), count=2)[1]
    np.testing.assert_allclose(
        places[:, [0, -1], [0, -1]].ravel(),
        [15.157, 8.146, 42.103, 38.543, -14.57, -15.152, 18.744, 5.688],
        atol=0.01,
    )


def test_eight_views_are_the_eight_symmetries_and_the_first_is_the_image():
    views = [applied(IMAGES[:1], view_draws(TINY, KEYS[:1], view, False))[0] for view in range(8)]
    symmetries = [np.rot90(image, turns) for image in (IMAGE, IMAGE[::-1]) for turns in range(4)]
    assert {view.astype(np.uint8).tobytes() for view in views} == {image.tobytes() for image in symmetries}
    assert (views[0] == IMAGE).all()


def test_keys_never_change():
    """A run that is resumed by a later kitlib depends on these."""
    assert key(0).tolist() == [0xE220A8397B1DCDAF]  # SplitMix64's published first output for seed 0.


def test_training_crops_at_random_and_prediction_takes_the_centre(tmp_path, simulate):
    simulate(1)
    records = painted(rows(4), tmp_path, size=20, noise=60)
    whole = next(iter(kit.dataset(records, TINY.replace(size=20, batch_size=4), training=False)))[0].numpy()
    config = TINY.replace(crop_from=20, batch_size=4, epoch_size=16)
    np.testing.assert_array_equal(
        next(iter(kit.dataset(records, config, training=False)))[0], whole[:, 2:18, 2:18]
    )
    crops = {
        image[y : y + 16, x : x + 16].tobytes(): (y, x) for image in whole for y in range(5) for x in range(5)
    }
    corners = {
        crops[image.tobytes()] for images, _ in kit.dataset(records, config) for image in images.numpy()
    }
    assert len(corners) > 5


def test_the_users_own_augmentation_gets_a_new_seed_for_each_example(train, simulate):
    simulate(8)
    tf = tensorflow()

    def flood(image, seed):
        return tf.cast(
            tf.fill(image.shape, tf.random.stateless_uniform([], seed, 0, 256, tf.int32)), tf.uint8
        )

    first, again = (next(iter(kit.dataset(train, TINY.replace(augment=flood))))[0].numpy() for _ in range(2))
    assert (first == again).all() and not first.std(axis=(1, 2, 3)).any() and len(np.unique(first)) > 12
    with pytest.raises(kit.KitError, match="uint8 image"):
        kit.dataset(train, TINY.replace(augment=lambda image, seed: tf.cast(image, tf.float32)))
