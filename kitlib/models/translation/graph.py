"""A translated network as data, and running it. docs/formats.md describes the JSON."""

import itertools
import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from kitlib._errors import KitError, some
from kitlib._files import check_version
from kitlib.config.blueprint import GRAPH_FORMAT
from kitlib.models.translation.operations import OF_WIDE_RANGE, OPERATIONS, PRECISE, RANDOM

VERSION = 2
IMAGES = "images"
STEADY_DRAW = 0.999  # In place of every random number, where results are compared: it drops nothing.
_SLIPS = (ArithmeticError, AttributeError, LookupError, NotImplementedError, TypeError, ValueError)


class Weight(NamedTuple):
    name: str
    shape: list[int]
    dtype: str
    kind: str  # "kernel" trains and decays, "parameter" only trains, and "buffer" does neither.
    block: str | None


class Node(NamedTuple):
    """An argument is plain JSON, {"of": an earlier name}, or {"number": "inf"}."""

    name: str
    operation: str
    arguments: list[Any]
    options: dict[str, Any]
    in_a_norm: bool


class Results(NamedTuple):
    """Maps are [batch, height, width, channels]. What a network does not have is None."""

    features: Any
    map: Any
    evidence: Any  # The map that Grad-CAM reads.
    updates: dict[str, Array]
    token: Any = None  # A transformer's class token.
    earlier: Any = None  # With a class token, the maps that enter each of the blocks.
    hidden_map: Any = None  # The last map of a network that gives none.


@dataclass(frozen=True)
class Mode:
    """The operations of training or of evaluation, and the names of their results."""

    nodes: list[Node]
    features: str | None
    map: str | None
    evidence: str | None
    updates: dict[str, str]


@dataclass(frozen=True, eq=False)
class Graph:
    weights: list[Weight]  # In the order of their first use.
    training: Mode
    evaluation: Mode
    channels: int | None  # Of the features.
    map_shape: list[int] | None
    layout: str  # Of the maps in PyTorch: "channels_first", "channels_last" or "tokens".
    built_with: dict[str, Any] = field(default_factory=dict)  # What the first weights' files said of it.

    def to_json(self) -> str:
        return json.dumps({"format": GRAPH_FORMAT, "version": VERSION, **asdict(self)}, allow_nan=False)

    @classmethod
    def from_json(cls, text: str) -> "Graph":
        try:
            stored = json.loads(text)
            check_version(stored.pop("version"), VERSION, "The backbone's graph has")
            del stored["format"]
            for name in ("training", "evaluation"):
                nodes = [Node(*fields) for fields in stored[name]["nodes"]]
                stored[name] = Mode(**{**stored[name], "nodes": nodes})
            weights = [Weight(*fields) for fields in stored["weights"]]
            graph = cls(**{**stored, "weights": weights})
            named = {node.operation for mode in (graph.training, graph.evaluation) for node in mode.nodes}
        except (*_SLIPS, RecursionError) as error:
            raise KitError(f"The backbone's graph is damaged ({error!r}). Restore it from a copy.") from error
        if unknown := named - OPERATIONS.keys():
            raise KitError(
                f"The backbone's graph names operations that this kitlib lacks: {some(unknown)}. "
                "Use a newer kitlib, or restore the graph from a copy."
            )
        return graph

    def run(
        self,
        weights: Mapping[str, Array],
        images: Array,
        training: bool = False,
        key: Array | None = None,
        evidence: Array | None = None,
        frozen: frozenset[str] = frozenset(),
    ) -> Results:
        """Run on scaled images [batch, height, width, 3], in their precision.

        If `evidence` is given, it takes the place of the map that Grad-CAM reads.

        A batch norm whose statistics are among the `frozen` weights uses those, in training too.
        """
        mode = self.training if training else self.evaluation
        draw = _drawing(key)
        values = {**weights, IMAGES: jnp.moveaxis(images, -1, 1)}
        wide = jnp.promote_types(images.dtype, "float32")
        precise = {*PRECISE, *(OF_WIDE_RANGE if images.dtype == jnp.float16 else ())}
        of_images = {IMAGES}  # What comes of the weights alone stays in float32.
        for stored_node in mode.nodes:
            node = _with_frozen_statistics(stored_node, frozen)
            try:
                dtype = None
                if of_images.intersection(sources(node)) and node.operation != "sym_size":
                    of_images.add(node.name)
                if node.name in of_images and node.operation != "getitem":
                    dtype = wide if node.in_a_norm or node.operation in precise else images.dtype
                values[node.name] = _apply(node, values, dtype, draw)
            except _SLIPS as error:
                problem = f"'{node.operation}' cannot be run in JAX: {error!r}"
                raise KitError(f"The backbone's operation {problem}.") from error
            if node.name == mode.evidence and evidence is not None:
                values[node.name] = self._with_map(values[node.name], evidence)
        return self._results(mode, values, images.dtype)

    def _results(self, mode: Mode, values: Mapping[str, Any], dtype: DTypeLike) -> Results:
        features = values[mode.features].astype(dtype) if mode.features else None
        last_map = self.as_map(values[mode.map].astype(dtype)) if mode.map else None
        evidence = self.as_map(values[mode.evidence].astype(dtype)) if mode.evidence else None
        updates = {name: values[new] for name, new in mode.updates.items()}
        token = None
        earlier = None
        if mode.map and last_map is not None and self.layout == "tokens":
            tokens = values[mode.map].astype(dtype)
            patches = last_map.shape[1] * last_map.shape[2]
            if tokens.shape[1] > patches:
                token = tokens[:, 0]
                earlier = [self.as_map(entering) for entering in self._entering(mode, values)]
        return Results(features, last_map, evidence, updates, token, earlier, self._hidden_map(mode, values))

    def _hidden_map(self, mode: Mode, values: Mapping[str, Any]) -> Array | None:
        """Found by its shape, since only the evaluation's graph names it."""
        if mode.map or not self.map_shape or self.layout == "tokens":
            return None
        computed = (values[node.name] for node in reversed(mode.nodes))
        maps = (self.as_map(value) for value in computed if getattr(value, "ndim", 0) == 4)
        return next((found for found in maps if list(found.shape[1:]) == list(self.map_shape)), None)

    def _entering(self, mode: Mode, values: Mapping[str, Any]) -> list[Array]:
        """For each block, the first tokens that meet one of its weights."""
        block_of = {weight.name: weight.block for weight in self.weights}
        shape = values[str(mode.map)].shape
        found: dict[str, Array] = {}
        for node in mode.nodes:
            names = sources(node)
            activations = [values[name] for name in names if name not in block_of]
            tokens = [value for value in activations if getattr(value, "shape", ()) == shape]
            blocks = [block for block in map(block_of.get, names) if block]
            if tokens and blocks:
                found.setdefault(blocks[0], tokens[0])
        return list(found.values())

    def as_map(self, x: Array) -> Array:
        if self.layout == "tokens" and self.map_shape:  # The class token and its like come first.
            height, width, _ = self.map_shape
            return x[:, -height * width :].reshape(len(x), height, width, -1)
        return jnp.moveaxis(x, 1, -1) if self.layout == "channels_first" else x

    def _with_map(self, x: Array, map: Array) -> Array:
        if self.layout == "tokens":
            tokens = map.reshape(len(x), -1, x.shape[-1])
            return x.at[:, -tokens.shape[1] :].set(tokens)
        return jnp.moveaxis(map, -1, 1) if self.layout == "channels_first" else map


def sources(node: Node) -> list[str]:
    """The names that a node reads."""
    nested = [node.arguments, list(node.options.values())]
    arguments = jax.tree.leaves(nested, is_leaf=lambda value: type(value) is dict)
    return [argument["of"] for argument in arguments if isinstance(argument, dict) and "of" in argument]


def _with_frozen_statistics(node: Node, frozen: frozenset[str]) -> Node:
    """Turn off `training`, a batch norm's sixth argument, if its running mean, the fourth, is frozen."""
    if node.operation != "native_batch_norm_legit_functional" or node.arguments[3]["of"] not in frozen:
        return node
    return node._replace(arguments=[*node.arguments[:5], False, *node.arguments[6:]])


def _apply(node: Node, values: Mapping[str, Any], dtype: DTypeLike | None, draw: Callable[..., Array]) -> Any:
    def read(argument: Any) -> Any:
        if isinstance(argument, list):
            return [read(item) for item in argument]
        if not isinstance(argument, dict):
            return argument
        if "number" in argument:
            return float(argument["number"])
        value = values[argument["of"]]
        is_real = hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.floating)
        return value.astype(dtype) if is_real and dtype is not None else value

    first = [draw] if node.operation in RANDOM else []
    options = {name: read(option) for name, option in node.options.items()}
    return OPERATIONS[node.operation](*first, *read(node.arguments), **options)


def _drawing(key: Array | None) -> Callable[..., Array]:
    counter = itertools.count()

    def draw(shape: tuple[int, ...], part: Array | None = None) -> Array:
        """Inside a loop, which is traced once, `part` gives each round numbers of its own."""
        if key is None:
            return jnp.full(shape, STEADY_DRAW)
        own_key = jax.random.fold_in(key, next(counter))
        return jax.random.uniform(own_key if part is None else jax.random.fold_in(own_key, part), shape)

    return draw
