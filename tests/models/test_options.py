"""`pool`, `drop_path` and the blocks that `layer_decay` counts, in the built-in backbones."""

import jax
import keras
import numpy as np
import pytest

import kitlib as kit
from kitlib.config.blueprint import Blueprint
from kitlib.models.backbones import built_in
from kitlib.models.network import Network
from kitlib.tasks.kinds import Multiclass
from tests.support import LINEAR, TINY


@pytest.mark.parametrize(
    ("pool", "expected"), [(None, 1), ("avg", 1), ("max", 3), ("gem", (35 / 4) ** (1 / 3))]
)
def test_pools(pool, expected):
    layer = built_in("tiny", pool).build(32).get_layer("pool")
    maps = np.float32([-1, 0, 2, 3]).reshape(1, 2, 2, 1).repeat(128, axis=3)
    np.testing.assert_allclose(layer(maps), np.full((1, 128), expected), rtol=1e-5)


def test_a_function_that_pools_takes_no_pool():
    with pytest.raises(kit.KitError, match="pools its own features"):
        Network(Blueprint(LINEAR.replace(pool="max"), Multiclass(("a", "b")), {}), "float32")


def test_gradcams_head_takes_metadata():
    network = Network(Blueprint(TINY, Multiclass(("a", "b")), {"site": 3, "age": 0}), "float32")
    images = np.full((2, 16, 16, 3), 99, np.float32)
    metadata = {"numbers": np.float32([[1, 0], [-2, 0]]), "categories": np.int32([[1], [2]])}
    maps, rest = network.around_the_last_map(images, metadata)
    expected = jax.jit(network.logits)({"image": images, **metadata})
    np.testing.assert_allclose(jax.jit(rest)(maps), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "blocks", "deepest"),
    [("resnet18", 8, 0.4), ("efficientnet_b0", 16, 0.35), ("convnext_tiny", 18, 0.4)],
)
def test_stochastic_depth_grows_with_depth_and_leaves_the_weights_order(backbone, name, blocks, deepest):
    family = built_in(name, drop_path=0.4)
    model = family.build(32)
    rates = [layer.rate for layer in model.layers if isinstance(layer, keras.layers.Dropout)]
    assert rates == sorted(set(rates)) and rates[-1] == pytest.approx(deepest)
    assert [one.path for one in model.weights] == [one.path for one in backbone(name).model.weights]
    depths = family.depths(model)
    in_order = [depths[id(one)] for one in model.trainable_variables]
    assert in_order == sorted(in_order, reverse=True) and set(in_order) == set(range(blocks + 1))
