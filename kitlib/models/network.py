"""The Keras model: a backbone, metadata beside it, the fusion of a case's images, and a head."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import keras
import numpy as np

from kitlib._errors import KitError
from kitlib.config.blueprint import Blueprint
from kitlib.config.catalog import TOKEN_POOLS, no_class_token
from kitlib.config.config import shape_of
from kitlib.models.backbones import backbone_of
from kitlib.models.families.translated import NO_MAP, Translated
from kitlib.models.fusion import fused, keep_padding_out_of_batch_norm
from kitlib.models.layers import Tensor, building, pooled
from kitlib.models.own_head import capture_head, own_logits

_EMBEDDING_WIDTH = 8
_METADATA_WIDTH = 32


class Network:
    """Views of the same layers, which all take images in 0-255.

    `logits` is what trains and is stored, with any auxiliary heads' outputs last.
    """

    def __init__(self, blueprint: Blueprint, precision: str, *, on_host: bool = True) -> None:
        self.blueprint, self._task, config = blueprint, blueprint.task, blueprint.config
        with building(precision, config.seed, on_host=on_host):
            self._family = backbone_of(config, blueprint.architecture)
            self.backbone = self._family.build(config.size)
            share = config.freeze_blocks
            self.frozen = self._family.freeze(self.backbone, share) if share else set()
            self._image = keras.Input((*shape_of(config), 3), name="image")
            features = self._of_image = self._features_of_images()
            self._image_inputs = {"image": self._image, **self._extra} if self._extra else self._image
            self._inputs = self._image_inputs
            if config.fuse:
                keep_padding_out_of_batch_norm(self.backbone)
                self._extra["present"] = keras.Input((len(blueprint.slots) or None,), name="present")
                self._inputs = {"image": self._image, **self._extra}
                features, self._attention = fused(features, self._extra["present"], config.fuse)
            self.logits = keras.Model(self._inputs, self._logits_of(features))

    def _features_of_images(self) -> Tensor:
        config = self.blueprint.config
        features = self._backbone_output = self.backbone(self._image)
        if config.pool in TOKEN_POOLS:
            if not isinstance(self.backbone.layers[-1], Translated):
                raise no_class_token()
        elif len(features.shape) == 4:
            features = pooled(features, config.pool)
        elif config.pool and callable(config.backbone):
            raise KitError("Your backbone pools its own features. Let it give a map, or drop `pool`.")
        self._pooled = _flat(features, "features")
        self._extra, metadata = _metadata_branch(self.blueprint.metadata_sizes)
        if not self._extra:
            return features
        if len(features.shape) == 4:  # Every place of the map gets them, as further channels.
            metadata = keras.ops.tile(metadata[:, None, None], (1, *features.shape[1:3], 1))
        return keras.layers.Concatenate(name="image_and_metadata")([features, metadata])

    def _logits_of(self, features: Tensor) -> Tensor:
        blueprint, outputs = self.blueprint, self._task.outputs
        if blueprint.config.dropout:
            features = keras.layers.Dropout(blueprint.config.dropout, name="head_dropout")(features)
        if own := blueprint.head or capture_head(blueprint.config, outputs)[0]:
            self._main = own_logits(own, features, outputs)
        else:  # bfloat16 has 8 bits of precision, which would tie many predictions.
            self._main = keras.layers.Dense(outputs, dtype="float32", name="logits")(features)
        if not (width := sum(head.task.outputs for head in blueprint.heads[1:])):
            return self._main
        auxiliary = keras.layers.Dense(width, dtype="float32", name="auxiliary")(_flat(features, "auxiliary"))
        return keras.layers.Concatenate(dtype="float32", name="all_heads")([self._main, auxiliary])

    def predictions(self, mean: Sequence[float], deviation: Sequence[float]) -> keras.Model:
        """To probabilities, or to numbers in the target's own units. Fused inputs are [case, image, ...]."""
        if self._task.scaled:
            last = keras.layers.Rescaling(list(deviation), list(mean), dtype="float32", name="own_units")
        else:
            last = keras.layers.Activation(self._task.activation, dtype="float32", name="probabilities")
        model = keras.Model(self._inputs, last(self._main), name="model")
        if not self.blueprint.config.fuse:
            return model
        by_case = {"present": keras.Input(self._extra["present"].shape[1:], name="present")}
        flat = dict(by_case)
        for name, one in ((name, one) for name, one in self._inputs.items() if name != "present"):
            by_case[name] = keras.Input(
                (flat["present"].shape[1], *one.shape[1:]), dtype=one.dtype, name=name
            )
            flat[name] = keras.ops.reshape(by_case[name], (-1, *one.shape[1:]))
        return keras.Model(by_case, model(flat))

    def features(self) -> keras.Model:
        return keras.Model(self._image, self._pooled)

    def around_fusion(self) -> tuple[keras.Model, keras.Model]:
        """To each image's features; and from those and `present` to the main logits and the attention."""
        joining = keras.Model([self._of_image, self._extra["present"]], [self._main, self._attention])
        return keras.Model(self._image_inputs, self._of_image), joining

    def head(self) -> keras.Model:
        """To all of `logits`' outputs, from the leaves of [the backbone's output, the other inputs]."""
        return keras.Model(jax.tree.leaves([self._backbone_output, self._extra]), self.logits.outputs[0])

    def export(self, path: Path) -> None:
        self._family.export(self.backbone, path)

    def depths(self) -> list[int | None]:
        """For each trainable variable, how many of the backbone's blocks lie above it. None in the head."""
        depths = self._family.depths(self.backbone)
        return [depths.get(id(variable)) for variable in self.logits.trainable_variables]

    def around_the_last_map(self, images: Any, metadata: Mapping[str, Any]) -> tuple[Any, Callable]:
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
            raise KitError(NO_MAP)
        return jax.jit(keras.Model(whole.input, maps[-1]))(images), keras.Model(maps[-1], whole.output)

    def check_fit(self, arrays: Sequence[np.ndarray], source: object) -> None:
        if [array.shape for array in arrays] != [tuple(weight.shape) for weight in self.logits.weights]:
            raise KitError(
                f"The weights in '{source}' do not fit this model. "
                "Use the same backbone, head, fusion, classes and metadata as the run that saved them and, "
                "for a backbone with position embeddings, the same size."
            )

    def set_weights(self, arrays: Sequence[np.ndarray], source: object) -> None:
        self.check_fit(arrays, source)
        for weight, array in zip(self.logits.weights, arrays, strict=True):
            weight.assign(array)


def _flat(features: Tensor, name: str) -> Tensor:
    return pooled(features, "avg", f"{name}_pool") if len(features.shape) == 4 else features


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
