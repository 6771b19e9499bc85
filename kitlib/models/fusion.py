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
    """From features [case × image, ..., channel], `present` [case, image] and any scores of the images, to
    each case's features and each image's share of the attention."""

    def __init__(self, how: str, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.how = how

    def call(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        features, present, *scores = inputs
        features = features.reshape(*present.shape, *features.shape[1:])
        spread = (*present.shape, *[1] * (features.ndim - 2))
        real, lowest = present.reshape(spread) > 0, jnp.finfo(features.dtype).min
        shares = jax.nn.softmax(
            jnp.where(present > 0, scores[0].reshape(present.shape) if scores else 0, lowest)
        )
        if self.how == "max":
            return [jnp.where(real.any(axis=1), features.max(axis=1, where=real, initial=lowest), 0), shares]
        features = jnp.where(real, features, 0)
        if self.how != "concat":
            return [(features * shares.reshape(spread)).sum(axis=1), shares]
        missing = jnp.broadcast_to(~real, (*features.shape[:-1], 1))
        by_slot = jnp.moveaxis(jnp.concatenate([features, missing], axis=-1), 1, -2)
        return [by_slot.reshape(*by_slot.shape[:-2], -1), shares]

    def compute_output_shape(self, shapes: Sequence[Any]) -> list[tuple[Any, ...]]:
        (_, *sides, channels), (cases, images) = shapes[:2]
        return [(cases, *sides, images * (channels + 1) if self.how == "concat" else channels), shapes[1]]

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
    """Keras's own masks would have to pass through every layer, and most drop them."""

    def replace_moments(layer: keras.layers.BatchNormalization) -> None:
        def of_real_images(x: Tensor, mask: Tensor) -> tuple[Any, ...]:
            return moments(x, [axis for axis in range(x.ndim) if axis != layer.axis % x.ndim])[:2]

        layer._moments = of_real_images

    for layer in backbone._flatten_layers():
        if isinstance(layer, keras.layers.BatchNormalization):
            replace_moments(layer)
