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
from kitlib.models.families.translated import NO_MAP, Translated, WithItsMap
from kitlib.models.fusion import fused, keep_padding_out_of_batch_norm
from kitlib.models.layers import Tensor, building, pooled
from kitlib.models.mask_head import MaskLoss
from kitlib.models.own_layers import captured, own_fusion, own_logits

_EMBEDDING_WIDTH = 8
_METADATA_WIDTH = 32


class Network:
    """Views of the same layers, which all take images in 0-255.

    `logits` is what trains and is stored, with any auxiliary heads' outputs last. `trunk` is the backbone as
    `logits` holds it: where masks need the last feature map and the backbone hides it, it gives that too.
    """

    def __init__(self, blueprint: Blueprint, precision: str, *, on_host: bool = True) -> None:
        self.blueprint = blueprint
        self.precision = precision
        self._task = blueprint.task
        config = blueprint.config
        with building(precision, config.seed, on_host=on_host):
            self._family = backbone_of(config, blueprint.architecture)
            self.backbone = self._family.build(config.size)
            share = config.freeze_blocks
            self.frozen = self._family.freeze(self.backbone, share) if share else set()
            self._image = keras.Input((*shape_of(config), 3), name="image")
            self.trunk = self._with_its_last_map() if config.mask_loss else self.backbone
            features = self._of_image = self._features_of_images()
            self._image_inputs = {"image": self._image, **self._extra} if self._extra else self._image
            self._inputs = self._image_inputs
            if config.fuse:
                keep_padding_out_of_batch_norm(self.backbone)
                self._extra["present"] = keras.Input((len(blueprint.slots) or None,), name="present")
                self._inputs = {"image": self._image, **self._extra}
                features, self._attention = self._fused(features, self._extra["present"])
            logits = self._logits_of(features)
            if config.mask_loss:
                self._of_masks = keras.layers.Dense(1, dtype="float32", name="masks")(self._of_trunk[-1])
                logits = MaskLoss(config.mask_loss, name="mask_loss")([logits, self._of_masks])
            self.logits = keras.Model(self._inputs, logits)

    def _fused(self, features: Tensor, present: Tensor) -> list[Tensor]:
        config = self.blueprint.config
        if isinstance(config.fuse, str):
            return fused(features, present, config.fuse)
        return own_fusion(self.blueprint.fusion or captured(config, "fuse")[0], features, present)

    def _features_of_images(self) -> Tensor:
        config = self.blueprint.config
        self._of_trunk = jax.tree.leaves(self.trunk(self._image))
        features = self._backbone_output = self._of_trunk[0]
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
        blueprint = self.blueprint
        outputs = self._task.outputs
        if blueprint.config.dropout:
            features = keras.layers.Dropout(blueprint.config.dropout, name="head_dropout")(features)
        if blueprint.config.head:
            own_head = blueprint.head or captured(blueprint.config, "head", outputs)[0]
            self._main = own_logits(own_head, features, outputs)
        else:  # Half precision would tie many predictions.
            self._main = keras.layers.Dense(outputs, dtype="float32", name="logits")(features)
        width = sum(head.task.outputs for head in blueprint.heads[1:])
        if not width:
            return self._main
        auxiliary = keras.layers.Dense(width, dtype="float32", name="auxiliary")(_flat(features, "auxiliary"))
        return keras.layers.Concatenate(dtype="float32", name="all_heads")([self._main, auxiliary])

    def predictions(self, mean: Sequence[float], deviation: Sequence[float]) -> keras.Model:
        """The model that gives probabilities, or numbers in the target's own units.

        Where images are fused, its inputs are [case, image, ...].
        """
        if self._task.scaled:
            last = keras.layers.Rescaling(list(deviation), list(mean), dtype="float32", name="own_units")
        else:
            last = keras.layers.Activation(self._task.activation, dtype="float32", name="probabilities")
        model = keras.Model(self._inputs, last(self._main), name="model")
        if not self.blueprint.config.fuse:
            return model
        by_case = {"present": keras.Input(self._extra["present"].shape[1:], name="present")}
        flat = dict(by_case)
        width = by_case["present"].shape[1]
        for name, of_image in self._inputs.items():
            if name == "present":
                continue
            shape = of_image.shape[1:]
            by_case[name] = keras.Input((width, *shape), dtype=of_image.dtype, name=name)
            flat[name] = keras.ops.reshape(by_case[name], (-1, *shape))
        return keras.Model(by_case, model(flat))

    def features(self) -> keras.Model:
        return keras.Model(self._image, self._pooled)

    def masks(self) -> keras.Model:
        """From images to the logits of their masks, one for each place of the last feature map."""
        return keras.Model(self._image, self._of_masks)

    def around_fusion(self) -> tuple[keras.Model, keras.Model]:
        """The network cut in two at the fusion.

        The first model gives each image's features. The second takes those and `present`, and gives the main
        logits and the attention.
        """
        joining = keras.Model([self._of_image, self._extra["present"]], [self._main, self._attention])
        return keras.Model(self._image_inputs, self._of_image), joining

    def head(self) -> keras.Model:
        """All that follows the backbone. It takes the trunk's outputs and the other inputs as one list."""
        return keras.Model(jax.tree.leaves([self._of_trunk, self._extra]), self.logits.outputs[0])

    def export(self, path: Path) -> None:
        self._family.export(self.backbone, path)

    def depths(self) -> list[int | None]:
        """For each trainable variable, how many of the backbone's blocks lie above it. None in the head."""
        depths = self._family.depths(self.backbone)
        return [depths.get(id(variable)) for variable in self.logits.trainable_variables]

    def around_the_last_map(
        self, images: Tensor, metadata: Mapping[str, Any]
    ) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """These images' last feature maps, and the main logits as a function of them."""
        maps, rest = self._around_the_last_map(images)
        head = keras.Model(jax.tree.leaves([self._backbone_output, self._extra]), self._main)
        extra = [jax.numpy.asarray(values) for values in jax.tree.leaves(metadata)]
        return maps, lambda maps: head([rest(maps), *extra])

    def _around_the_last_map(self, images: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        last = self.backbone.layers[-1]
        if isinstance(last, Translated):
            return last.around_the_evidence(self.backbone.get_layer("scaling")(images))
        if len(self._backbone_output.shape) == 4:
            return jax.jit(self.backbone)(images), lambda maps: maps
        whole, last_map = self._traced_to_its_last_map()
        return jax.jit(keras.Model(whole.input, last_map))(images), keras.Model(last_map, whole.output)

    def _with_its_last_map(self) -> keras.Model:
        """The backbone, with that map as its last output."""
        image = keras.Input(self._image.shape[1:])
        last = self.backbone.layers[-1]
        if len(self.backbone(image).shape) == 4:
            return self.backbone
        if isinstance(last, Translated):
            return keras.Model(image, WithItsMap(last)(self.backbone.get_layer("scaling")(image)))
        whole, last_map = self._traced_to_its_last_map()
        if last_map.shape[-1] <= 3:  # It is still the picture: the real maps lie within a nested model.
            raise KitError(NO_MAP)
        return keras.Model(whole.input, [whole.output, last_map])

    def _traced_to_its_last_map(self) -> tuple[keras.Model, Tensor]:
        outputs = []

        def noting(layer: keras.Layer, *arguments: Any, **options: Any) -> Any:
            outputs.append(layer(*arguments, **options))
            return outputs[-1]

        # Traced anew, because a layer's own `.output` can belong to an earlier build of the model.
        whole = keras.Model(self.backbone.inputs[0], self.backbone.outputs[0])
        whole = keras.models.clone_model(whole, clone_function=lambda layer: layer, call_function=noting)
        maps = [output for output in outputs if len(getattr(output, "shape", ())) == 4]
        if not maps:
            raise KitError(NO_MAP)
        return whole, maps[-1]

    def check_fit(self, arrays: Sequence[np.ndarray], source: object) -> None:
        if [array.shape for array in arrays] != [tuple(weight.shape) for weight in self.logits.weights]:
            raise KitError(
                f"The weights in '{source}' do not fit this model. "
                "Use the same backbone, head, fusion, classes and metadata as the run that saved them, "
                "mask_loss in both or neither and, for a backbone with position embeddings, the same size."
            )

    def set_weights(self, arrays: Sequence[np.ndarray], source: object) -> None:
        self.check_fit(arrays, source)
        for weight, array in zip(self.logits.weights, arrays, strict=True):
            weight.assign(array)


def _flat(features: Tensor, name: str) -> Tensor:
    return pooled(features, "avg", f"{name}_pool") if len(features.shape) == 4 else features


def _metadata_branch(sizes: Mapping[str, int]) -> tuple[dict[str, Tensor], Tensor]:
    """The metadata's inputs, and the features made of them. A column of size 0 holds numbers."""
    inputs = {}
    parts = []
    vocabularies = [size for size in sizes.values() if size]
    if vocabularies:
        codes = inputs["categories"] = keras.Input((len(vocabularies),), dtype="int32", name="categories")
        for index, size in enumerate(vocabularies):
            # Zeros, so that a row which training never meets says nothing.
            table = keras.layers.Embedding(size, _EMBEDDING_WIDTH, "zeros", name=f"category_{index}")
            parts.append(table(codes[:, index]))
    numbers = len(sizes) - len(vocabularies)
    if numbers:
        inputs["numbers"] = keras.Input((2 * numbers,), name="numbers")
        parts.append(inputs["numbers"])
    if not inputs:
        return {}, None
    joined = keras.layers.Concatenate(name="metadata")(parts) if len(parts) > 1 else parts[0]
    return inputs, keras.layers.Dense(_METADATA_WIDTH, "swish", name="metadata_dense")(joined)
