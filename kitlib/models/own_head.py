"""A head that the user's function builds. It is stored as Keras's JSON, as a backbone of their own is."""

import inspect
import json
from collections.abc import Sequence
from typing import Any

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
        self.architecture, self.layer = architecture, rebuilt(architecture, "head")

    def build(self, shape: Sequence[int | None]) -> None:
        self.result_shape = getattr(self.call(keras.KerasTensor(shape)), "shape", None)

    def call(self, features: Tensor, training: bool = False) -> Tensor:
        asks = "labels" in inspect.signature(self.layer.call).parameters
        labels = {"labels": training_batch.labels.get() if training else None} if asks else {}
        return self.layer(features, **labels)

    def compute_output_shape(self, shape: Sequence[int | None]) -> Any:
        return self.result_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "architecture": self.architecture}


def capture_head(config: Config, outputs: int) -> tuple[str | None, list[np.ndarray]]:
    """The user's layer as JSON, and any weights that their function has given it."""
    if config.head is None:
        return None, []
    with building("float32", config.seed), calling("head"):
        layer = config.head(outputs)
    if not isinstance(layer, keras.Layer):
        raise mistake("head", f"function must return a Keras layer, but gave {type(layer).__name__}")
    with storing("head"):
        return json.dumps(keras.saving.serialize_keras_object(layer)), layer.get_weights()


def own_logits(architecture: str, features: Tensor, outputs: int) -> Tensor:
    head = OwnHead(architecture, name="logits")
    with calling("head"):
        head.build(features.shape)
    if head.result_shape is None or tuple(head.result_shape[1:]) != (outputs,):
        shapes = f"{features.shape} into (None, {outputs}), but gave {head.result_shape}"
        raise mistake("head", f"layer must turn features of shape {shapes}")
    return head(features)
