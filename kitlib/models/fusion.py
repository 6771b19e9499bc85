"""Joining the features of a case's images into one."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras

from kitlib.models.layers import Tensor, pooled, serializable
from kitlib.models.training_batch import moments

_ATTENTION_WIDTH = 64


@serializable
class Fusion(keras.layers.Layer):
    """Joins the features of each case's images in the way that `how` names.

    It takes the features [case × image, ..., channel], `present` [case, image] and, for attention, a score
    for each image. It gives each case's features, and each image's share of the attention.
    """

    def __init__(self, how: str, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.how = how

    def call(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        features, present, *scores = inputs
        features = features.reshape(*present.shape, *features.shape[1:])
        spread = (*present.shape, *[1] * (features.ndim - 2))
        real = present.reshape(spread) > 0
        lowest = jnp.finfo(features.dtype).min
        is_present = present > 0
        image_scores = scores[0].reshape(present.shape) if scores else 0
        shares = jax.nn.softmax(jnp.where(is_present, image_scores, lowest))
        if self.how == "max":
            has_images = real.any(axis=1)
            largest = features.max(axis=1, where=real, initial=lowest)
            return [jnp.where(has_images, largest, 0), shares]
        features = jnp.where(real, features, 0)
        if self.how != "concat":
            return [(features * shares.reshape(spread)).sum(axis=1), shares]
        missing = jnp.broadcast_to(~real, (*features.shape[:-1], 1))
        by_slot = jnp.moveaxis(jnp.concatenate([features, missing], axis=-1), 1, -2)
        return [by_slot.reshape(*by_slot.shape[:-2], -1), shares]

    def compute_output_shape(self, shapes: Sequence[Any]) -> list[tuple[Any, ...]]:
        _, *sides, channels = shapes[0]
        cases, images = shapes[1]
        if self.how == "concat":  # Each slot has one more channel, which says whether its image is missing.
            channels = images * (channels + 1)
        return [(cases, *sides, channels), shapes[1]]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "how": self.how}


def fused(features: Tensor, present: Tensor, how: str) -> list[Tensor]:
    scores = []
    if how == "attention":  # Gated, as by Ilse, Tomczak and Welling (2018).
        flat = pooled(features, "avg", "attention_pool") if len(features.shape) == 4 else features
        content = keras.layers.Dense(_ATTENTION_WIDTH, "tanh", name="attention_content")(flat)
        gate = keras.layers.Dense(_ATTENTION_WIDTH, "sigmoid", name="attention_gate")(flat)
        scores = [keras.layers.Dense(1, use_bias=False, dtype="float32", name="attention")(content * gate)]
    return Fusion(how, name="fusion")([features, present, *scores])


def keep_padding_out_of_batch_norm(backbone: keras.Model) -> None:
    """Make every batch norm take its statistics from the real images alone.

    Keras's own masks would have to pass through every layer, and most drop them.
    """

    def replace_moments(layer: keras.layers.BatchNormalization) -> None:
        def of_real_images(x: Tensor, mask: Tensor) -> tuple[jax.Array, jax.Array]:
            other_axes = [axis for axis in range(x.ndim) if axis != layer.axis % x.ndim]
            mean, variance, _ = moments(x, other_axes)
            return mean, variance

        layer._moments = of_real_images

    for layer in backbone._flatten_layers():
        if isinstance(layer, keras.layers.BatchNormalization):
            replace_moments(layer)
