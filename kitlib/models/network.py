"""The Keras model: a backbone, metadata beside it, and a head."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import keras
import numpy as np

from kitlib._errors import KitError
from kitlib.config.blueprint import Blueprint
from kitlib.config.recipe import shape_of
from kitlib.models.backbones import backbone_of
from kitlib.models.families.translated import Translated
from kitlib.models.layers import building, pooled

_EMBEDDING_WIDTH = 8
_METADATA_WIDTH = 32


class Network:
    """Views of the same layers, which all take images in 0-255.

    `logits` is what trains and is stored, with any auxiliary heads' outputs last.
    """

    def __init__(self, blueprint: Blueprint, precision: str, *, on_host: bool = True) -> None:
        config, task = blueprint.config, blueprint.task
        with building(precision, config.seed, on_host=on_host):
            self._family = backbone_of(config, blueprint.architecture)
            self.backbone = self._family.build(config.size)
            image = keras.Input((*shape_of(config), 3), name="image")
            features = backbone_output = self.backbone(image)
            if len(features.shape) == 4:
                features = pooled(features, config.pool)
            elif config.pool and callable(config.backbone):
                raise KitError(
                    "Your backbone pools its own features. Let it give a feature map, or drop `pool`."
                )
            self._image, self._pooled, self._backbone_output = image, features, backbone_output
            extra, extra_features = _metadata_branch(blueprint.metadata_sizes)
            if extra:
                features = keras.layers.Concatenate(name="image_and_metadata")([features, extra_features])
            if config.dropout:
                features = keras.layers.Dropout(config.dropout, name="head_dropout")(features)
            # bfloat16 has 8 bits of precision, which would tie many predictions.
            logits = keras.layers.Dense(task.outputs, dtype="float32", name="logits")(features)
            self._extra, self._main, self._task = extra, logits, task
            if widths := [classes or 1 for classes in blueprint.auxiliary_sizes.values()]:
                auxiliary = keras.layers.Dense(sum(widths), dtype="float32", name="auxiliary")(features)
                logits = keras.layers.Concatenate(dtype="float32", name="all_heads")([logits, auxiliary])
            self._inputs = {"image": image, **extra} if extra else image
            self.logits = keras.Model(self._inputs, logits)

    def predictions(self, mean: Sequence[float], deviation: Sequence[float]) -> keras.Model:
        """To probabilities, or to numbers in the target's own units."""
        if self._task.scaled:
            last = keras.layers.Rescaling(list(deviation), list(mean), dtype="float32", name="own_units")
        else:
            last = keras.layers.Activation(self._task.activation, dtype="float32", name="probabilities")
        return keras.Model(self._inputs, last(self._main))

    def features(self) -> keras.Model:
        return keras.Model(self._image, self._pooled)

    def head(self) -> keras.Model:
        """To all of `logits`' outputs, from the leaves of [the backbone's output, the metadata]."""
        return keras.Model(jax.tree.leaves([self._backbone_output, self._extra]), self.logits.outputs[0])

    def depths(self) -> list[int | None]:
        """For each trainable variable, how many of the backbone's blocks lie above it. None in the head."""
        depths = self._family.depths(self.backbone)
        return [depths.get(id(variable)) for variable in self.logits.trainable_variables]

    def around_the_last_map(
        self, images: Any, metadata: Mapping[str, Any]
    ) -> tuple[Any, Callable[[Any], Any]]:
        """These images' last feature maps, and the main logits as a function of them."""
        (maps, rest), head = self._around_the_last_map(images), self.head()
        extra = [jax.numpy.asarray(one) for one in jax.tree.leaves(metadata)]
        return maps, lambda maps: head([rest(maps), *extra])[:, : self._task.outputs]

    def _around_the_last_map(self, images: Any) -> tuple[Any, Callable[[Any], Any]]:
        if isinstance(last := self.backbone.layers[-1], Translated):
            return last.around_the_evidence(self.backbone.get_layer("scaling")(images))
        if len(self._backbone_output.shape) == 4:
            return jax.jit(self.backbone)(images), lambda maps: maps
        outputs = []

        def noting(layer: keras.Layer, *arguments: Any, **options: Any) -> Any:
            outputs.append(layer(*arguments, **options))
            return outputs[-1]

        # Traced anew, because a layer's own `.output` can belong to an earlier build of the model.
        whole = keras.Model(self.backbone.inputs[0], self.backbone.outputs[0])
        whole = keras.models.clone_model(whole, clone_function=lambda layer: layer, call_function=noting)
        if not (maps := [one for one in outputs if len(getattr(one, "shape", ())) == 4]):
            raise KitError(
                "This backbone shows no feature map. Let its function return one that is not pooled."
            )
        return jax.jit(keras.Model(whole.input, maps[-1]))(images), keras.Model(maps[-1], whole.output)

    def check_fit(self, arrays: Sequence[np.ndarray], source: object) -> None:
        if [array.shape for array in arrays] != [tuple(weight.shape) for weight in self.logits.weights]:
            raise KitError(
                f"The weights in '{source}' do not fit this model. "
                "Use the same backbone, classes and metadata as the run that saved them and, for a backbone "
                "with position embeddings, the same size."
            )

    def set_weights(self, arrays: Sequence[np.ndarray], source: object) -> None:
        self.check_fit(arrays, source)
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
