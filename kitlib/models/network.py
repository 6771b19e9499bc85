"""The Keras model: a backbone, metadata beside it, and a head."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from kitlib._errors import KitError
from kitlib.config.blueprint import Blueprint
from kitlib.models.backbones import backbone_of
from kitlib.models.layers import building

_EMBEDDING_WIDTH = 8
_METADATA_WIDTH = 32


class Network:
    """Two views of the same layers. All take images in 0-255."""

    def __init__(self, blueprint: Blueprint, precision: str, *, on_host: bool = True) -> None:
        config, task = blueprint.config, blueprint.task
        with building(precision, config.seed, on_host=on_host):
            self.backbone = backbone_of(config, blueprint.architecture).build(config.size)
            image = keras.Input((config.size, config.size, 3), name="image")
            features = self.backbone(image)
            if len(features.shape) == 4:
                features = keras.layers.GlobalAveragePooling2D(name="pool")(features)
            extra, extra_features = _metadata_branch(blueprint.metadata_sizes)
            if extra:
                features = keras.layers.Concatenate(name="image_and_metadata")([features, extra_features])
            if config.dropout:
                features = keras.layers.Dropout(config.dropout, name="head_dropout")(features)
            # bfloat16 has 8 bits of precision, which would tie many predictions.
            logits = keras.layers.Dense(task.outputs, dtype="float32", name="logits")(features)
            outputs = keras.layers.Activation(task.activation, dtype="float32", name="probabilities")(logits)
            inputs = {"image": image, **extra} if extra else image
            self.logits = keras.Model(inputs, logits)
            self.probabilities = keras.Model(inputs, outputs)

    def set_weights(self, arrays: Sequence[np.ndarray], source: object) -> None:
        if [array.shape for array in arrays] != [tuple(weight.shape) for weight in self.logits.weights]:
            raise KitError(
                f"The weights in '{source}' do not fit this model. "
                "Use the same backbone, classes and metadata as the run that saved them."
            )
        for weight, array in zip(self.logits.weights, arrays, strict=True):
            weight.assign(array)


def _metadata_branch(sizes: Mapping[str, int]) -> tuple[dict[str, Any], Any]:
    inputs, parts = {}, []
    if vocabularies := [size for size in sizes.values() if size]:
        codes = inputs["categories"] = keras.Input((len(vocabularies),), dtype="int32", name="categories")
        for index, size in enumerate(vocabularies):
            # Zeros, so that a row which training never meets says nothing.
            table = keras.layers.Embedding(size, _EMBEDDING_WIDTH, "zeros", name=f"category_{index}")
            parts.append(table(codes[:, index]))
    if numbers := len(sizes) - len(vocabularies):
        inputs["numbers"] = keras.Input((2 * numbers,), name="numbers")
        parts.append(inputs["numbers"])
    if not inputs:
        return {}, None
    joined = keras.layers.Concatenate(name="metadata")(parts) if len(parts) > 1 else parts[0]
    return inputs, keras.layers.Dense(_METADATA_WIDTH, "swish", name="metadata_dense")(joined)
