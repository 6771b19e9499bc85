"""The layers that the backbones share. Importing this module lets Keras load a saved backbone."""

import math
import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import jax
import keras
import numpy as np

from kitlib.config.catalog import IMAGENET_SCALING
from kitlib.hardware.devices import KERAS_POLICIES
from kitlib.models.convolutions import depthwise_conv, pointwise_conv

Tensor = Any
_PIECE = 8
serializable = keras.saving.register_keras_serializable(package="kitlib")


@serializable
class Normal(keras.initializers.Initializer):
    """Normal draws, by default with He's fan-out deviation, which follow `keras.utils.set_random_seed`.

    NumPy draws them, because JAX would compile a program for every shape.
    """

    def __init__(self, deviation: float | None = None) -> None:
        self.deviation = deviation

    def __call__(self, shape: Sequence[int], dtype: str | None = None) -> np.ndarray:
        deviation = self.deviation or math.sqrt(2 / (math.prod(shape[:-2]) * shape[-1]))
        draws = np.random.default_rng(random.getrandbits(64)).standard_normal(shape, dtype=np.float32)
        return (draws * deviation).astype(dtype or "float32", copy=False)

    def get_config(self) -> dict[str, Any]:
        return {"deviation": self.deviation}


@serializable
class InputScaling(keras.layers.Layer):
    """(pixels - mean) / deviation. Both are weights, so they travel with the weights that expect them."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})

    def build(self, input_shape: Sequence[int | None]) -> None:
        fixed = partial(self.add_weight, shape=(3,), initializer="zeros", trainable=False, autocast=False)
        self.mean = fixed(name="mean")
        self.deviation = fixed(name="deviation")
        self.set_weights([np.array(values, "float32") for values in IMAGENET_SCALING])

    def call(self, images: Tensor) -> Tensor:
        return keras.ops.cast((images - self.mean) / self.deviation, self.compute_dtype)

    def compute_output_spec(self, images: Tensor) -> Tensor:
        return keras.KerasTensor(images.shape, self.compute_dtype)


@serializable
class Depthwise(keras.layers.Layer):
    """Keras's `DepthwiseConv2D` with "same" padding, but quick on a CPU too."""

    def __init__(self, kernel_size: int, stride: int = 1, use_bias: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kernel_size = kernel_size
        self.stride = stride
        self.use_bias = use_bias

    def build(self, input_shape: Sequence[int]) -> None:
        shape = (self.kernel_size, self.kernel_size, input_shape[-1], 1)
        self.kernel = self.add_weight(name="kernel", shape=shape, initializer=Normal())
        if self.use_bias:
            self.bias = self.add_weight(name="bias", shape=shape[2:3], initializer="zeros")

    def call(self, x: Tensor) -> Tensor:
        x = depthwise_conv(x, keras.ops.cast(self.kernel, x.dtype), self.stride)
        return x + self.bias if self.use_bias else x

    def compute_output_shape(self, input_shape: Sequence[int]) -> tuple[int, ...]:
        batch, height, width, channels = input_shape
        return batch, math.ceil(height / self.stride), math.ceil(width / self.stride), channels


@serializable
class Pointwise(keras.layers.Conv2D):
    """A 1x1 `Conv2D` with stride 1, which trains faster on a CPU."""

    def convolution_op(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        return pointwise_conv(inputs, keras.ops.cast(kernel, inputs.dtype))


@serializable
class PiecewiseModel(keras.Model):
    """A functional model that, on a CPU, predicts a few images at a time.

    XLA takes fresh memory from the system for every call, and a whole batch of wide feature maps spends
    as long on that as on arithmetic.
    """

    def call(self, inputs: Tensor, training: bool | None = None, mask: Tensor = None, **kwargs: Any) -> Any:
        whole = partial(super().call, training=training, mask=mask, **kwargs)
        is_traced = isinstance(inputs, jax.core.Tracer)
        if training or not is_traced or len(inputs) % _PIECE or len(inputs) <= _PIECE:
            return whole(inputs)

        def in_pieces(images: Tensor) -> Tensor:
            # A piece takes images from all along the batch, so a sharded batch keeps every device busy.
            pieces = images.reshape(_PIECE, -1, *images.shape[1:]).swapaxes(0, 1)
            features = jax.lax.map(whole, pieces).swapaxes(0, 1)
            return features.reshape(len(images), *features.shape[2:])

        return jax.lax.platform_dependent(inputs, cpu=in_pieces, default=whole)


@serializable
class LayerScale(keras.layers.Layer):
    """A learned factor for each channel. It starts near 0, so a residual block starts as the identity."""

    def build(self, input_shape: Sequence[int]) -> None:
        start = keras.initializers.Constant(1e-6)
        self.gamma = self.add_weight(name="gamma", shape=input_shape[-1:], initializer=start)

    def call(self, x: Tensor) -> Tensor:
        return x * self.gamma

    def compute_output_shape(self, input_shape: Sequence[int]) -> Sequence[int]:
        return input_shape


@serializable
class GeneralizedMean(keras.layers.Layer):
    """GeM pooling with the usual power of 3, which lies between the mean and the maximum."""

    def call(self, x: Tensor) -> Tensor:
        cubes = keras.ops.maximum(keras.ops.cast(x, "float32"), 1e-6) ** 3
        return keras.ops.cast(keras.ops.mean(cubes, axis=(1, 2)) ** (1 / 3), x.dtype)

    def compute_output_shape(self, input_shape: Sequence[int]) -> tuple[int, int]:
        return input_shape[0], input_shape[-1]


def pooled(x: Tensor, pool: str | None, name: str = "pool") -> Tensor:
    if pool == "none":
        return x
    poolings = {"max": keras.layers.GlobalMaxPooling2D, "gem": GeneralizedMean}
    pooling = poolings.get(pool or "avg", keras.layers.GlobalAveragePooling2D)
    return pooling(name=name)(x)


def dropped(branch: Tensor, rate: float, name: str) -> Tensor:
    """Stochastic depth: leave a residual branch out for this share of the images."""
    return keras.layers.Dropout(rate, noise_shape=(None, 1, 1, 1), name=name)(branch) if rate else branch


def conv(x: Tensor, channels: int, kernel: int, stride: int = 1, *, name: str, **options: Any) -> Tensor:
    options = {"padding": "same", "use_bias": False, "kernel_initializer": Normal(), **options}
    layer = Pointwise if kernel == stride == 1 else keras.layers.Conv2D
    return layer(channels, kernel, stride, name=name, **options)(x)


@contextmanager
def building(precision: str, seed: int, *, on_host: bool = True) -> Iterator[None]:
    """Inside, layers are built with this seed and precision. Keras's globals are restored afterwards.

    The kit's steps place their own copies of the weights, so the originals stay in the host's memory.
    """
    with ExitStack() as restore:
        restore.callback(keras.config.set_dtype_policy, keras.config.dtype_policy())
        restore.callback(keras.distribution.set_distribution, keras.distribution.distribution())
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        host = None
        if on_host:
            keras.distribution.set_distribution(None)
            with suppress(RuntimeError):  # JAX_PLATFORMS can hide the CPU.
                host = jax.local_devices(backend="cpu")[0]
        keras.config.set_dtype_policy(KERAS_POLICIES[precision])
        keras.utils.set_random_seed(seed)
        with jax.default_device(host):
            yield
