"""A PyTorch network as a Keras layer. A run stores its graph, so loading needs no PyTorch."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras
import numpy as np

from kitlib._arguments import local_path
from kitlib._errors import KitError
from kitlib.config.catalog import HUB, TIMM, as_shape
from kitlib.config.recipe import Config, Size, shape_of
from kitlib.hardware.hosts import say
from kitlib.models.families.base import Backbone
from kitlib.models.families.own import call_function, refuse_other_weights
from kitlib.models.layers import InputScaling, Tensor
from kitlib.models.translation import translations
from kitlib.models.translation.exchange import Request, Translation
from kitlib.models.translation.graph import Graph
from kitlib.models.weights.finding import from_disk, from_hub


@keras.saving.register_keras_serializable(package="kitlib")
class Translated(keras.layers.Layer):
    """From scaled images to a graph's own pooled features, or else to its last map."""

    def __init__(self, graph: str, pooled: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.graph = Graph.from_json(graph)
        self.pooled, self.seeds = pooled and bool(self.graph.channels), keras.random.SeedGenerator()
        if not (self.pooled or self.graph.evaluation.map):
            raise KitError("This backbone shows no feature map to pool. Leave `pool` as None.")

    def build(self, input_shape: Sequence[int | None]) -> None:
        self.arrays = [
            self.add_weight(
                name=f"{weight.kind}_{number}",
                shape=tuple(weight.shape),
                dtype=weight.dtype,
                initializer=lambda shape, dtype: np.zeros(shape, dtype),
                trainable=weight.kind != "buffer",
                autocast=False,
            )
            for number, weight in enumerate(self.graph.weights)
        ]

    def by_name(self) -> dict[str, keras.Variable]:
        """Its variables, under their names in PyTorch."""
        return {weight.name: one for weight, one in zip(self.graph.weights, self.arrays, strict=True)}

    def call(self, images: Tensor, training: bool = False) -> Tensor:
        variables, training = self.by_name(), bool(training and self.trainable)
        values = {name: variable.value for name, variable in variables.items()}
        results = self.graph.run(values, images, training, self.seeds.next() if training else None)
        for name, value in results.updates.items():
            variables[name].assign(value)
        return results.features if self.pooled else results.map

    def around_the_evidence(self, images: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The map that Grad-CAM reads, and this layer's output as a function of it."""
        if not self.graph.evaluation.evidence:
            raise KitError(
                "This backbone shows no feature map. Let its function return one that is not pooled."
            )
        values, run = {name: one.value for name, one in self.by_name().items()}, jax.jit(self.graph.run)

        def rest(evidence: Tensor) -> Tensor:
            results = run(values, images, evidence=evidence)
            return results.features if self.pooled else results.map

        return run(values, images).evidence, rest

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> tuple[int | None, ...]:
        return (input_shape[0], *([self.graph.channels] if self.pooled else self.graph.map_shape or ()))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "graph": self.graph.to_json(), "pooled": self.pooled}


class TranslatedBackbone(Backbone):
    def __init__(self, config: Config, architecture: str | None) -> None:
        self._config = config
        self._translation = None if architecture else _translate(config)
        self.architecture = self._translation.graph if self._translation else architecture

    def build(self, size: Size) -> keras.Model:
        images = keras.Input((*as_shape(size), 3), name="images")
        layer = Translated(str(self.architecture), self._config.pool is None, name="translated")
        return keras.Model(images, layer(InputScaling(name="scaling")(images)), name="backbone")

    def load_weights(self, model: keras.Model, weights: str | None) -> None:
        if callable(self._config.backbone):
            refuse_other_weights(weights)
        translation = self._translation or _translate(self._config)
        arrays, variables = translation.arrays, model.get_layer("translated").by_name()
        if any(name not in arrays or arrays[name].shape != one.shape for name, one in variables.items()):
            raise KitError(
                "The backbone that PyTorch gives here is not the one that this run began with. Install the "
                "versions of torch, timm or transformers that it began with, or choose another `out`."
            )
        for name, variable in variables.items():
            variable.assign(arrays[name])
        model.get_layer("scaling").set_weights(list(np.array(translation.scaling, np.float32)))
        if translation.licence and weights is not None:
            say(f"The licence of the backbone's weights: {translation.licence}.")

    def blocks(self, model: keras.Model) -> list[tuple[str | None, list[keras.Variable]]]:
        layer = model.get_layer("translated")
        return [(weight.block, [one]) for weight, one in zip(layer.graph.weights, layer.arrays, strict=True)]


def _translate(config: Config) -> Translation:
    if callable(config.backbone):
        return translations.of_function(
            config.backbone, lambda: call_function(config), shape_of(config), config.seed
        )
    weights, file = config.weights, None
    if weights not in (None, "auto") and os.path.isfile(local_path("weights", weights) / "run.json"):
        weights = None  # An earlier run brings its own.
    if weights not in (None, "auto"):
        file = _timm_file(config.backbone, weights)
    seed = config.seed if weights is None else 0
    return translations.of_name(
        Request(config.backbone, shape_of(config), weights is not None, file, config.drop_path, seed)
    )


def _timm_file(backbone: str, weights: str) -> str:
    if not backbone.startswith(TIMM):
        raise KitError(
            f"weights='{weights}' is not an earlier run. Give a folder as backbone='transformers:<folder>'."
        )
    remedy = "Attach the model's model.safetensors and config.json from the Hugging Face hub."
    name = backbone.removeprefix(TIMM).partition(".")[0]
    path = (
        from_hub(weights, with_config=True) if weights.startswith(HUB) else from_disk(weights, name, remedy)
    )
    if path.suffix != ".safetensors":
        raise KitError(f"'{path}' is not a .safetensors file, and pickles are never loaded. {remedy}")
    return str(path.absolute())
