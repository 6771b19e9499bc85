"""A PyTorch network as a Keras layer. A run stores its graph, so loading needs no PyTorch."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import keras
import numpy as np

from kitlib._arguments import local_path
from kitlib._errors import KitError
from kitlib._files import atomic
from kitlib._optional import require
from kitlib.config.catalog import CENTRE_POOL, HUB, TIMM, TOKEN_POOLS, as_shape, no_class_token
from kitlib.config.config import Config, Size, shape_of
from kitlib.hardware.hosts import say
from kitlib.models.families.base import Backbone, Blocks
from kitlib.models.families.own import call_function, refuse_other_weights
from kitlib.models.layers import InputScaling, Tensor
from kitlib.models.translation import translations
from kitlib.models.translation.exchange import Request, Translation
from kitlib.models.translation.graph import Graph, Results, Weight
from kitlib.models.weights.finding import HUB_FILE, from_disk, from_hub

NO_MAP = "This backbone shows no feature map. Let its function return one that is not pooled."
_CENTRE_SPREAD = 0.15  # The standard deviation of the weights around the centre, as a share of the side.


@keras.saving.register_keras_serializable(package="kitlib")
class Translated(keras.layers.Layer):
    """Turns scaled images into the graph's own pooled features or, without `pooled`, into its last map.

    With `token`, it gives the class token and the mean of the patches, followed by that mean at each of
    `depths`. A depth is a share of the blocks, from 0 to 1. With `centre`, the same means follow once more,
    weighted to the middle of the picture, where its subject usually is.
    """

    def __init__(
        self,
        graph: str,
        pooled: bool,
        token: bool = False,
        depths: Sequence[float] = (),
        centre: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.graph = Graph.from_json(graph)
        self.pooled = pooled and bool(self.graph.channels)
        self.seeds = keras.random.SeedGenerator()
        self.token = token
        self.depths = list(depths)
        self.centre = centre
        if token and not (self.graph.layout == "tokens" and self.graph.evaluation.map):
            raise no_class_token()
        self.frozen: frozenset[str] = frozenset()
        if not (self.pooled or self.graph.evaluation.map):
            raise KitError("This backbone shows no feature map to pool. Leave `pool` as None.")

    def build(self, input_shape: Sequence[int | None]) -> None:
        def variable(number: int, weight: Weight) -> keras.Variable:
            options = {"name": f"{weight.kind}_{number}", "trainable": weight.kind != "buffer"}
            zeros = lambda shape, dtype: np.zeros(shape, dtype)  # noqa: E731
            return self.add_weight(tuple(weight.shape), zeros, weight.dtype, autocast=False, **options)

        self.arrays = [variable(number, weight) for number, weight in enumerate(self.graph.weights)]

    def by_name(self) -> dict[str, keras.Variable]:
        """Its variables, under their names in PyTorch."""
        names = [weight.name for weight in self.graph.weights]
        return dict(zip(names, self.arrays, strict=True))

    def call(self, images: Tensor, training: bool = False) -> Tensor:
        return self.output_of(self.results(images, training))

    def results(self, images: Tensor, training: bool) -> Results:
        variables = self.by_name()
        training = bool(training and self.trainable)
        values = {name: variable.value for name, variable in variables.items()}
        key = self.seeds.next() if training else None
        results = self.graph.run(values, images, training, key, frozen=self.frozen)
        for name, value in results.updates.items():
            variables[name].assign(value)
        return results

    def output_of(self, results: Results) -> Tensor:
        if not self.token:
            return results.features if self.pooled else results.map
        if results.token is None or (self.depths and not results.earlier):
            raise no_class_token()
        earlier_maps = [results.earlier[int(depth * len(results.earlier))] for depth in self.depths]
        maps = [results.map, *earlier_maps]
        means = [feature_map.mean(axis=(1, 2)) for feature_map in maps]
        return jax.numpy.hstack([results.token, *means, *map(_central_mean, maps if self.centre else ())])

    def around_the_evidence(self, images: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The map that Grad-CAM reads, and this layer's output as a function of it."""
        if not self.graph.evaluation.evidence:
            raise KitError(NO_MAP)
        values = {name: variable.value for name, variable in self.by_name().items()}
        run = jax.jit(self.graph.run)

        def rest(evidence: Tensor) -> Tensor:
            return self.output_of(run(values, images, evidence=evidence))

        return run(values, images).evidence, rest

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> tuple[int | None, ...]:
        if self.token and self.graph.map_shape:
            means = (1 + len(self.depths)) * (2 if self.centre else 1)
            return input_shape[0], (1 + means) * self.graph.map_shape[-1]
        if self.pooled:
            return input_shape[0], self.graph.channels
        return (input_shape[0], *(self.graph.map_shape or ()))

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "graph": self.graph.to_json(),
            "pooled": self.pooled,
            "token": self.token,
            "depths": self.depths,
            "centre": self.centre,
        }


def _central_mean(feature_map: Tensor) -> Tensor:
    rows, columns = ((np.arange(side) + 0.5) / side - 0.5 for side in feature_map.shape[1:3])
    weights = np.exp(-(rows[:, None] ** 2 + columns**2) / (2 * _CENTRE_SPREAD**2))
    shares = (weights / weights.sum()).astype(np.float32)[..., None]
    return (feature_map * shares).sum(axis=(1, 2)).astype(feature_map.dtype)


class WithItsMap(keras.layers.Layer):
    """Gives what a `Translated` gives, and its last feature map."""

    def __init__(self, translated: Translated) -> None:
        super().__init__()
        graph = translated.graph
        if not graph.map_shape or (graph.layout == "tokens" and not graph.evaluation.map):
            raise KitError(NO_MAP)
        self.translated = translated
        self.built = True

    def call(self, images: Tensor, training: bool = False) -> list[Tensor]:
        results = self.translated.results(images, training)
        return [
            self.translated.output_of(results),
            results.hidden_map if results.map is None else results.map,
        ]

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> list[tuple[int | None, ...]]:
        of_map = (input_shape[0], *(self.translated.graph.map_shape or ()))
        return [self.translated.compute_output_shape(input_shape), of_map]


class TranslatedBackbone(Backbone):
    def __init__(self, config: Config, architecture: str | None, earlier: str | None = None) -> None:
        self._config = config
        self._translation = None if architecture else _translate(config, earlier)
        self.architecture = self._translation.graph if self._translation else architecture

    def build(self, size: Size) -> keras.Model:
        images = keras.Input((*as_shape(size), 3), name="images")
        pool = self._config.pool
        depths = TOKEN_POOLS.get(str(pool), ())
        layer = Translated(
            str(self.architecture),
            pool is None,
            pool in TOKEN_POOLS,
            depths,
            pool == CENTRE_POOL,
            name="translated",
        )
        return keras.Model(images, layer(InputScaling(name="scaling")(images)), name="backbone")

    def load_weights(self, model: keras.Model, weights: str | None) -> None:
        if callable(self._config.backbone):
            refuse_other_weights(weights)
        translation = self._translation or _translate(self._config)
        arrays = translation.arrays
        variables = model.get_layer("translated").by_name()
        if any(name not in arrays or arrays[name].shape != variables[name].shape for name in variables):
            raise KitError(
                "The backbone that PyTorch gives here is not the one that this run began with. Install the "
                "versions of torch, timm or transformers that it began with, or choose another `out`."
            )
        for name, variable in variables.items():
            variable.assign(arrays[name])
        model.get_layer("scaling").set_weights(list(np.array(translation.scaling, np.float32)))
        if translation.licence and weights is not None:
            say(f"The licence of the backbone's weights: {translation.licence}.")

    def blocks(self, model: keras.Model) -> Blocks:
        layer = model.get_layer("translated")
        pairs = zip(layer.graph.weights, layer.arrays, strict=True)
        return [(weight.block, [variable]) for weight, variable in pairs]

    def export(self, model: keras.Model, path: Path) -> None:
        layer = model.get_layer("translated")
        config = self._config
        trained = {
            name.removeprefix("network."): np.asarray(variable.value)
            for name, variable in layer.by_name().items()
            if name.startswith("network.")
        }
        if callable(config.backbone):
            with atomic(path) as partial:
                require("safetensors.numpy", "Exporting").save_file(trained, partial)
        else:
            request = Request(config.backbone, shape_of(config), False, built_with=_built_with(layer.graph))
            translations.save_for_pytorch(request, trained, path)

    def freeze(self, model: keras.Model, share: float) -> set[int]:
        frozen = super().freeze(model, share)
        layer = model.get_layer("translated")
        layer.frozen = frozenset(name for name, variable in layer.by_name().items() if id(variable) in frozen)
        return frozen


def _translate(config: Config, earlier: str | None = None) -> Translation:
    shape = shape_of(config)
    if callable(config.backbone):
        return translations.of_function(config.backbone, lambda: call_function(config), shape, config.seed)
    weights = config.weights
    if weights not in (None, "auto") and _is_a_run_or_probe(weights):
        weights = None  # An earlier run or a probe brings its own.
    file = None
    if weights not in (None, "auto"):
        file = _timm_file(config.backbone, weights)
    elif weights and config.backbone.startswith(TIMM):
        folder = translations.local_folder(config.backbone)
        file = _only_file(folder) if folder else None
    seed = config.seed if weights is None else 0
    request = Request(config.backbone, shape, weights is not None, file, config.drop_path, seed)
    if earlier:
        request = request._replace(built_with=_built_with(Graph.from_json(earlier)))
    return translations.of_name(request)


def _is_a_run_or_probe(weights: str) -> bool:
    folder = local_path("weights", weights)
    return any(os.path.isfile(folder / mark) for mark in ("run.json", "blend.json"))


def _built_with(graph: Graph) -> dict[str, Any]:
    pooler = any(weight.name.startswith("network.pooler.") for weight in graph.weights)
    return {**graph.built_with, "pooler": pooler}


def _only_file(folder: Path) -> str:
    """The folder's one weight file. Several are refused, because timm would silently take the first."""
    files = list(folder.glob(HUB_FILE)) or list(folder.glob("*.safetensors"))
    if len(files) != 1:
        raise KitError(
            f"'{folder}' holds {len(files)} .safetensors files, and pickles are never loaded. "
            f"Save the weights there as {HUB_FILE}, or pass one file as `weights`."
        )
    return str(files[0].absolute())


def _timm_file(backbone: str, weights: str) -> str:
    if not backbone.startswith(TIMM):
        raise KitError(f"{weights=} is no earlier run. A folder goes in backbone='transformers:<folder>'.")
    remedy = "Attach the model's model.safetensors and config.json from the Hugging Face hub."
    name = backbone.removeprefix(TIMM).partition(".")[0]
    on_hub = weights.startswith(HUB)
    path = from_hub(weights, with_config=True) if on_hub else from_disk(weights, name, remedy)
    if path.suffix != ".safetensors":
        raise KitError(f"'{path}' is not a .safetensors file, and pickles are never loaded. {remedy}")
    return str(path.absolute())
