"""The CPU's kernels give the stock convolution's results, and no other compiler sees them."""

from functools import partial

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest

from kitlib.models.convolutions import depthwise_conv, pointwise_conv
from kitlib.models.layers import Depthwise, PiecewiseModel, conv
from tests.models.comparing import relative_error


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")


def value_and_gradients(convolution, x, kernel):
    def both(x, kernel):
        value, backward = jax.vjp(convolution, x, kernel)
        return value, *backward(jnp.asarray(normal(*value.shape), value.dtype))

    return jax.jit(both)(x, kernel)


def assert_same_as_stock(ours, stock, x, kernel, dtype):
    x, kernel = x.astype(dtype), kernel.astype(dtype)
    exact = value_and_gradients(stock, x.astype("float32"), kernel.astype("float32"))
    for actual, expected in zip(value_and_gradients(ours, x, kernel), exact, strict=True):
        assert actual.dtype == dtype
        assert relative_error(actual, expected) < (1e-5 if dtype == "float32" else 1e-2)


@pytest.mark.parametrize(
    ("side", "stride", "height", "width", "dtype"),
    [
        (3, 1, 6, 7, "float32"),
        (3, 2, 6, 7, "float32"),
        (5, 2, 9, 8, "float32"),
        (5, 2, 2, 1, "float32"),
        (7, 1, 3, 8, "float32"),
        (3, 2, 7, 6, "bfloat16"),
    ],
)
def test_depthwise_equals_the_stock_convolution_in_value_and_gradients(side, stride, height, width, dtype):
    stock = partial(keras.ops.depthwise_conv, strides=stride, padding="same")
    x, kernel = normal(2, height, width, 4), normal(side, side, 4, 1)
    assert_same_as_stock(partial(depthwise_conv, stride=stride), stock, x, kernel, dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pointwise_equals_the_stock_convolution_in_value_and_gradients(dtype):
    assert_same_as_stock(pointwise_conv, keras.ops.conv, normal(2, 5, 3, 4), normal(1, 1, 4, 6), dtype)


@pytest.fixture(scope="module")
def network():
    images = keras.Input((6, 6, 4))
    x = conv(Depthwise(3, 2)(images), 5, 1, name="pointwise")
    return PiecewiseModel(images, keras.layers.GlobalAveragePooling2D()(x))


def lowered(function, platform, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def test_only_the_cpu_trains_without_the_stock_convolutions(network):
    def loss(weights, images):
        return (network.stateless_call(weights, [], images, training=True)[0] ** 2).sum()

    arguments = network.get_weights(), normal(16, 6, 6, 4)
    for platform in ("tpu", "cuda"):
        text = lowered(jax.grad(loss, (0, 1)), platform, *arguments)
        assert text.count("stablehlo.convolution") == 6  # For each layer, the value and two gradients.
        assert "feature_group_count = 4" in text
        assert not [name for name in ("slice", "pad", "dot_general", "while") if f"stablehlo.{name}" in text]
    assert "stablehlo.convolution" not in lowered(jax.grad(loss, (0, 1)), "cpu", *arguments)


def test_only_the_cpu_predicts_in_pieces(network):
    images = normal(24, 6, 6, 4)
    assert "stablehlo.while" in lowered(network, "cpu", images)
    text = lowered(network, "tpu", images)
    assert "stablehlo.while" not in text
    assert text.count("stablehlo.convolution") == 2


@pytest.mark.parametrize("count", [8, 12, 24])
def test_prediction_in_pieces_keeps_each_images_features_in_place(network, count):
    images = normal(count, 6, 6, 4)
    depthwise, pointwise = network.get_weights()
    expected = keras.ops.conv(keras.ops.depthwise_conv(images, depthwise, 2, "same"), pointwise).mean((1, 2))
    assert relative_error(jax.jit(network)(images), expected) < 1e-5


def test_prediction_in_pieces_moves_no_images_between_devices(network):
    mesh = jax.sharding.Mesh(jax.devices(), "batch")
    images = jax.device_put(normal(32, 6, 6, 4), jax.NamedSharding(mesh, jax.sharding.PartitionSpec("batch")))
    compiled = jax.jit(network).lower(images).compile()
    assert not [
        name for name in ("all-gather", "all-to-all", "collective-permute") if name in compiled.as_text()
    ]
    assert relative_error(compiled(images), network(np.asarray(images))) < 1e-5
