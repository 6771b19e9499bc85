"""A head or a fusion that the user's function builds. It is stored as Keras's JSON, as their backbone is."""

import inspect
import json
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import keras
import numpy as np

from kitlib._functions import calling, mistake
from kitlib.config.config import Config
from kitlib.models import training_batch
from kitlib.models.families.own import rebuilt, storing
from kitlib.models.layers import Tensor, building, serializable


@serializable
class OwnHead(keras.layers.Layer):
    """Hands the user's layer the labels, if it asks for them."""

    def __init__(self, architecture: str, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.architecture = architecture
        self.layer = rebuilt(architecture, "head")

    def build(self, shape: Sequence[int | None]) -> None:
        self.result_shape = getattr(self.call(keras.KerasTensor(shape)), "shape", None)

    def call(self, features: Tensor, training: bool = False) -> Tensor:
        if "labels" not in inspect.signature(self.layer.call).parameters:
            return self.layer(features)
        return self.layer(features, labels=training_batch.labels.get() if training else None)

    def compute_output_shape(self, shape: Sequence[int | None]) -> tuple[int | None, ...] | None:
        return self.result_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "architecture": self.architecture}


@serializable
class OwnFusion(keras.layers.Layer):
    """Hands the user's layer each case's features and its mask. It takes and gives what `Fusion` does."""

    def __init__(self, architecture: str, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.architecture = architecture
        self.layer = rebuilt(architecture, "fuse")
        self.takes_a_mask = "mask" in inspect.signature(self.layer.call).parameters

    def build(self, shapes: Sequence[Any]) -> None:
        of_images, present = shapes
        features = keras.KerasTensor((*present, *of_images[1:]))
        self.result_shape = getattr(self._joined(features, keras.KerasTensor(present, "bool")), "shape", None)

    def call(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        features, present = inputs
        features = features.reshape(*present.shape, *features.shape[1:])
        is_present = present > 0
        real = is_present.reshape(*present.shape, *[1] * (features.ndim - 2))
        equal_shares = is_present / jnp.maximum(is_present.sum(axis=1, keepdims=True), 1)
        return [self._joined(jnp.where(real, features, 0), is_present), equal_shares]

    def _joined(self, features: Tensor, mask: Tensor) -> Tensor:
        return self.layer(features, mask=mask) if self.takes_a_mask else self.layer(features)

    def compute_output_shape(self, shapes: Sequence[Any]) -> list[Any]:
        return [self.result_shape, shapes[1]]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "architecture": self.architecture}


class OwnLayers:
    """The layers that the user's functions give, by their names in a blueprint: "head" and "fusion"."""

    def __init__(self, config: Config, outputs: int) -> None:
        self.architectures: dict[str, str] = {}
        self._weights: dict[str, list[np.ndarray]] = {}
        if config.head is not None:
            self.architectures["head"], self._weights["logits"] = captured(config, "head", outputs)
        if callable(config.fuse):
            self.architectures["fusion"], self._weights["fusion"] = captured(config, "fuse")

    def load_weights(self, model: keras.Model) -> None:
        """Any that the functions have given their layers."""
        for name, weights in self._weights.items():
            if weights:
                model.get_layer(name).set_weights(weights)


def captured(config: Config, setting: str, *arguments: int) -> tuple[str, list[np.ndarray]]:
    """The layer of this setting as JSON, and any weights that the function has given it."""
    with building("float32", config.seed), calling(setting):
        layer = getattr(config, setting)(*arguments)
    if not isinstance(layer, keras.Layer):
        raise mistake(setting, f"function must return a Keras layer, but gave {type(layer).__name__}")
    with storing(setting):
        return json.dumps(keras.saving.serialize_keras_object(layer)), layer.get_weights()


def own_fusion(architecture: str, features: Tensor, present: Tensor) -> list[Tensor]:
    fusion = OwnFusion(architecture, name="fusion")
    if present.shape[1] is None and not fusion.takes_a_mask:
        raise mistake("fuse", "layer's `call` needs a `mask` parameter, or padding would count as images")
    with calling("fuse"):
        fusion.build([features.shape, present.shape])
    shape = fusion.result_shape
    if shape is None or len(shape) not in (2, 4) or None in shape[1:]:
        raise mistake(
            "fuse", f"layer must turn (batch, images, features) into (batch, features), not {shape}"
        )
    return fusion([features, present])


def own_logits(architecture: str, features: Tensor, outputs: int) -> Tensor:
    head = OwnHead(architecture, name="logits")
    with calling("head"):
        head.build(features.shape)
    if head.result_shape is None or tuple(head.result_shape[1:]) != (outputs,):
        shapes = f"{features.shape} into (None, {outputs}), but gave {head.result_shape}"
        raise mistake("head", f"layer must turn features of shape {shapes}")
    return head(features)
