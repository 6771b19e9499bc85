"""The Keras model: a backbone, metadata beside it, and a head."""

import inspect
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import jax
import keras
import numpy as np

from kitlib._errors import KitError
from kitlib.runtime.hardware import KERAS_POLICIES
from kitlib.training.backbones.build import build_backbone
from kitlib.training.blueprint import Blueprint
from kitlib.training.config import Config
from kitlib.training.examples import Examples

_EMBEDDING_WIDTH = 8
_METADATA_WIDTH = 32


@contextmanager
def building(precision: str, seed: int, *, on_host: bool = True) -> Iterator[None]:
    """Build seeded and in `precision`, and leave Keras's globals as they were.

    The kit's steps place their own copies of the weights, so the originals stay in the host's memory.
    """
    before = (
        keras.config.dtype_policy(),
        keras.distribution.distribution(),
        random.getstate(),
        np.random.get_state(),
    )
    host = None
    if on_host:
        keras.distribution.set_distribution(None)
        with suppress(RuntimeError):  # JAX_PLATFORMS can hide the CPU.
            host = jax.local_devices(backend="cpu")[0]
    keras.config.set_dtype_policy(KERAS_POLICIES[precision])
    keras.utils.set_random_seed(seed)
    try:
        with jax.default_device(host):
            yield
    finally:
        keras.config.set_dtype_policy(before[0])
        keras.distribution.set_distribution(before[1])
        random.setstate(before[2])
        np.random.set_state(before[3])


class Network:
    """Two views of the same layers. All take images in 0-255."""

    def __init__(self, blueprint: Blueprint, precision: str, *, on_host: bool = True) -> None:
        config, targets = blueprint.config, blueprint.targets
        with building(precision, config.seed, on_host=on_host):
            if isinstance(config.backbone, str):
                self.backbone = build_backbone(config.backbone, config.size)
            else:
                self.backbone = _from_json(str(blueprint.architecture), precision)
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
            logits = keras.layers.Dense(targets.outputs, dtype="float32", name="logits")(features)
            activation = "softmax" if targets.softmax else "sigmoid"
            outputs = keras.layers.Activation(activation, dtype="float32", name="probabilities")(logits)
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


def draft_blueprint(config: Config, examples: Examples) -> tuple[Blueprint, list[np.ndarray]]:
    """The blueprint, and the weights that a backbone of the user's own came with."""
    architecture, weights = _capture(config, config.backbone) if callable(config.backbone) else (None, [])
    return Blueprint(config, examples.targets, examples.metadata_sizes, architecture), weights


def _capture(config: Config, function: Callable[..., Any]) -> tuple[str, list[np.ndarray]]:
    """The user's backbone as JSON and weights. Training rebuilds it from those, just as loading will."""
    # Mixed precision marks the layers that follow the policy, so `_from_json` can give them another.
    with building("bfloat16", config.seed):
        model = function(config.size) if inspect.signature(function).parameters else function()
        if not isinstance(model, keras.Model):
            raise KitError(
                f"Your backbone function must return a keras.Model, but gave {type(model).__name__}."
            )
        try:
            rank = len(model(keras.Input((config.size, config.size, 3))).shape)
        except (ValueError, AttributeError) as error:
            raise KitError(
                f"Your backbone must turn {config.size} px RGB images into one tensor: {error}"
            ) from error
    if rank not in (2, 4):
        raise KitError(
            "Your backbone must give [batch, channels] or [batch, height, width, channels]. Pool it."
        )
    try:
        return model.to_json(), model.get_weights()
    except (TypeError, NotImplementedError) as error:
        raise _not_storable(error) from error


def _from_json(architecture: str, precision: str) -> keras.Model:
    try:
        return keras.models.model_from_json(
            architecture.replace('"mixed_bfloat16"', f'"{KERAS_POLICIES[precision]}"')
        )
    except (TypeError, ValueError, NotImplementedError) as error:
        raise _not_storable(error) from error


def _not_storable(error: Exception) -> KitError:
    return KitError(
        "Your backbone cannot be rebuilt from its Keras config, so its run could not be loaded. "
        "Write keras.ops in place of Lambda layers, and mark your own layers with "
        "@keras.saving.register_keras_serializable() and define them here too. Keras said: "
        f"{str(error).strip().splitlines()[-1][:300]}"
    )
