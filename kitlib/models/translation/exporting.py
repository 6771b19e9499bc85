"""From a PyTorch module to a graph and its weights, checked against PyTorch's own features."""

import copy
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kitlib._errors import KitError, some
from kitlib.models.translation.graph import IMAGES, STEADY_DRAW, Graph, Mode, Node, Weight, sources
from kitlib.models.translation.operations import OPERATIONS

Arrays = dict[str, np.ndarray]
Shapes = dict[str, tuple[Any, ...]]
_EXPORTED_BATCH = 3
_CHECKED_BATCH = 4  # Another size, so that the check notices a batch size that is fixed in the graph.
# As shares of the largest feature. In training, batch norm over a few images magnifies rounding.
_TOLERANCE = {"evaluation": 1e-3, "training": 1e-2}
_MOST_SPECIAL_TOKENS = 16
# PyTorch would split these into smaller operations, which JAX runs more slowly.
_KEPT_WHOLE = {
    *("linear", "matmul", "scaled_dot_product_attention", "adaptive_avg_pool2d", "linalg_vector_norm"),
    *("silu", "hardswish", "hardsigmoid", "mish", "softplus", "roll", "unfold", "detach"),
    *("upsample_nearest2d.vec", "upsample_bilinear2d.vec", "upsample_bicubic2d.vec"),
}
_ABOUT_MEMORY = ("device", "layout", "memory_format", "pin_memory", "non_blocking")


class Features(torch.nn.Module):
    """Gives the pooled features and the last map of a network from timm, transformers or the user."""

    def __init__(self, network: torch.nn.Module, bgr: bool = False, **options: Any) -> None:
        super().__init__()
        self.network = network
        self.options = options
        self.bgr = bgr

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        network: Any = self.network
        if self.bgr:
            images = images.flip(1)
        if hasattr(network, "forward_features") and hasattr(network, "forward_head"):
            last = network.forward_features(images)
            pooled = network.forward_head(last)
        else:
            output = network(images, **self.options)
            if hasattr(output, "last_hidden_state"):
                last = output.last_hidden_state
                pooled = getattr(output, "pooler_output", None)
                if pooled is not None:
                    pooled = pooled.flatten(1)
                elif hasattr(getattr(network, "embeddings", None), "cls_token"):
                    pooled = last[:, 0]
            else:
                last = pooled = output
        results = {}
        if getattr(pooled, "ndim", None) == 2:
            results["features"] = pooled
        if getattr(last, "ndim", None) in (3, 4):
            results["map"] = last
        return results


def translate(model: Features, shape: tuple[int, int], title: str) -> tuple[Graph, Arrays]:
    graph, arrays = export(model, shape, title)
    images = np.random.default_rng(0).standard_normal((_CHECKED_BATCH, *shape, 3), np.float32)
    run = jax.jit(graph.run, static_argnums=2)
    # Without dropout and batch norm, training computes what evaluation does, and one check serves both.
    has_one_mode = graph.training.nodes == graph.evaluation.nodes
    for mode, tolerance in _TOLERANCE.items():
        reference = copy.deepcopy(model).train(mode == "training")  # Training moves batch norm's statistics.
        with torch.no_grad(), Steady():
            results = reference(torch.from_numpy(images).permute(0, 3, 1, 2).contiguous())
        expected = results["features" if graph.channels else "map"].numpy()
        with jax.default_matmul_precision("float32"):
            found = run(arrays, images, mode == "training" and not has_one_mode)
        if graph.channels:
            error = difference(found.features, expected)
        else:
            error = difference(found.map, graph.as_map(expected))
        if not error <= tolerance:
            raise KitError(
                f"The translation of {title} does not give PyTorch's features in {mode} mode: they differ "
                f"by {error:.1e} of the largest. Choose another backbone."
            )
    return graph, arrays


def difference(found: jax.Array | np.ndarray, expected: jax.Array | np.ndarray) -> float:
    """The largest difference, as a share of the largest expected value."""
    if found.shape != expected.shape:
        return math.inf
    return float(np.abs(np.asarray(found) - expected).max() / max(np.abs(expected).max(), 1e-30))


class Steady(TorchDispatchMode):
    """Replaces PyTorch's random draws with the fixed ones that `Graph.run` uses when it has no key."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        name = str(function).split(".")[1]
        if name in ("bernoulli", "bernoulli_", "rand", "rand_like"):
            result.fill_(STEADY_DRAW if name.startswith("rand") else 1)
        elif name in ("uniform", "uniform_"):
            low = args[1] if len(args) > 1 else 0  # Those left at their defaults are not passed.
            high = args[2] if len(args) > 2 else 1
            result.fill_(low + (high - low) * STEADY_DRAW)
        return result


def export(model: Features, shape: tuple[int, int], title: str) -> tuple[Graph, Arrays]:
    tensors: dict[str, torch.Tensor] = {}
    training, _ = _export_mode(model.float().cpu().train(), shape, title, tensors)
    evaluation, shapes = _export_mode(model.eval(), shape, title, tensors)
    if not (evaluation.features or evaluation.map):
        raise KitError(f"{title} must give one tensor: [batch, channels], a feature map, or tokens.")
    last = evaluation.map or _last_map(evaluation, shapes)
    layout = "channels_first"
    map_shape = None
    if last:
        layout, map_shape = _layout(model.network, shapes[last][1:], shape)
    if not (map_shape or evaluation.features):
        raise KitError(f"The tokens of {title} form no grid, so they cannot be pooled. Let it pool them.")
    evidence = _before_the_last_attention(evaluation, shapes) if layout == "tokens" else last
    if map_shape:
        evaluation = replace(evaluation, evidence=evidence)
    else:
        training = replace(training, map=None)
        evaluation = replace(evaluation, map=None)
    read = (name for node in (*evaluation.nodes, *training.nodes) for name in sources(node))
    arrays = {name: _array(tensors[name]) for name in (*read, *training.updates) if name in tensors}
    channels = int(shapes[evaluation.features][1]) if evaluation.features else None
    return Graph(_weights(model, arrays), training, evaluation, channels, map_shape, layout), arrays


def _export_mode(
    model: Features, shape: tuple[int, int], title: str, tensors: dict[str, torch.Tensor]
) -> tuple[Mode, Shapes]:
    """Export the model in its present mode, and add the weights that it reads to `tensors`."""
    program, outputs = _exported_program(model, shape, title)
    signature = program.graph_signature
    stored = {**program.state_dict, **program.constants}
    names = {}
    for spec in signature.input_specs:
        name = IMAGES if spec.target is None else spec.target
        if spec.kind.name == "CONSTANT_TENSOR":  # The two modes number these apart.
            name = f"{'training' if model.training else 'evaluation'}.{name}"
        names[spec.arg.name] = name
        if spec.target is not None:
            tensors[name] = stored[spec.target]
    given = [spec.arg.name for spec in signature.output_specs if spec.kind.name == "USER_OUTPUT"]
    results = dict(zip(outputs, given, strict=True))
    updates = {  # Batch norm also counts its batches, which nothing reads.
        spec.target: spec.arg.name
        for spec in signature.output_specs
        if spec.kind.name == "BUFFER_MUTATION" and model.training and stored[spec.target].is_floating_point()
    }
    nodes = _nodes_behind(program, {*results.values(), *updates.values()})
    missing = sorted({str(node.target) for node in nodes if _operation(node) not in OPERATIONS})
    if missing:
        raise KitError(f"{title} uses what the kit cannot translate: {some(missing)}. Use another backbone.")
    shapes = {node.name: tuple(getattr(node.meta.get("val"), "shape", ())) for node in nodes}
    translated = [_node(node, names) for node in reversed(nodes)]
    return Mode(translated, results.get("features"), results.get("map"), None, updates), shapes


def _exported_program(
    model: Features, shape: tuple[int, int], title: str
) -> tuple[torch.export.ExportedProgram, list[str]]:
    """PyTorch's own export for any batch size, and the names of its outputs."""
    images = torch.zeros(_EXPORTED_BATCH, 3, *shape)
    with _explaining(title, shape):
        with torch.no_grad():
            outputs = list(copy.deepcopy(model)(images))
        any_batch = ({0: torch.export.Dim.AUTO},)
        program = torch.export.export(model, (images,), dynamic_shapes=any_batch, strict=False)
        table = torch.export.default_decompositions()
        for operation in list(table.keys()):
            if str(operation).removeprefix("aten.").removesuffix(".default") in _KEPT_WHOLE:
                del table[operation]
        return program.run_decompositions(table), outputs


def _nodes_behind(program: torch.export.ExportedProgram, results: set[str]) -> list[torch.fx.Node]:
    """The operations that these results depend on, from the last to the first."""
    needed = set(results)
    nodes = []
    for node in reversed(program.graph.nodes):
        if node.op == "call_function" and node.name in needed:
            needed.update(source.name for source in node.all_input_nodes)
            nodes.append(node)
    return nodes


@contextmanager
def _explaining(title: str, shape: tuple[int, int]) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # They are about PyTorch's own insides.
            yield
    except Exception as error:  # The network's own code runs here.
        reason = str(error).strip().partition("\n")[0][:400]
        raise KitError(
            f"PyTorch cannot export {title} at {shape[0]} × {shape[1]} px "
            f"({type(error).__name__}: {reason}). Use a size that the network takes, or another backbone."
        ) from error


def _operation(node: torch.fx.Node) -> str:
    """The node's name in OPERATIONS: with its overload ("max.dim") where that matters, else bare ("add")."""
    name = str(node.target)
    if name.startswith("aten."):
        name = name.removeprefix("aten.").lstrip("_")
    else:
        name = getattr(node.target, "__name__", name)
    return name if name in OPERATIONS else name.partition(".")[0]


def _node(node: torch.fx.Node, names: Mapping[str, str]) -> Node:
    def plain(value: Any) -> Any:
        if isinstance(value, torch.fx.Node):
            return {"of": names.get(value.name, value.name)}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if isinstance(value, torch.dtype):
            return _dtype(value)
        if isinstance(value, float) and not math.isfinite(value):
            return {"number": str(value)}
        return value

    options = {name: plain(value) for name, value in node.kwargs.items() if name not in _ABOUT_MEMORY}
    # A norm that is written out in means and roots is known by its module's class.
    modules = list(node.meta.get("nn_module_stack", {}).values())
    owner = modules[-1][1] if modules else ""
    in_a_norm = str(owner).endswith(("Norm", "Norm2d"))
    return Node(node.name, _operation(node), plain(node.args), options, in_a_norm)


def _dtype(dtype: torch.dtype) -> str:
    if dtype.is_floating_point:
        return "float32"
    return "bool" if dtype == torch.bool else "int32"


def _array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().numpy().astype(_dtype(tensor.dtype))


def _last_map(mode: Mode, shapes: Shapes) -> str | None:
    """The name of the last feature map inside a network that gives only its pooled features."""
    of_images = {IMAGES}
    last = None
    for node in mode.nodes:
        if of_images.intersection(sources(node)) and node.operation != "sym_size":
            of_images.add(node.name)
            if len(shapes[node.name]) == 4 and math.prod(shapes[node.name][2:]) > 1:
                last = node.name
    return None if _attentions(mode) else last


def _attentions(mode: Mode) -> list[int]:
    kinds = ("scaled_dot_product_attention", "softmax")
    return [place for place, node in enumerate(mode.nodes) if node.operation in kinds]


def _before_the_last_attention(mode: Mode, shapes: Shapes) -> str | None:
    """The name of the normed tokens that enter the last attention.

    After it, the patches no longer reach the class token, and Grad-CAM would find nothing in them.
    """
    last_attention = max(_attentions(mode), default=0)
    for node in reversed(mode.nodes[:last_attention]):
        is_normed = node.operation == "getitem" or node.in_a_norm
        if is_normed and mode.map and shapes[node.name][1:] == shapes[mode.map][1:]:
            return node.name
    return mode.map


def _layout(
    network: torch.nn.Module, sizes: tuple[int, ...], image: tuple[int, int]
) -> tuple[str, list[int] | None]:
    """How the last map is laid out, and its height, width and channels if it has those."""
    sizes = tuple(map(int, sizes))
    if len(sizes) == 3:
        says_so = getattr(network, "output_fmt", None) == "NHWC"
        ends_in_channels = sizes[0] != sizes[2] and sizes[2] == getattr(network, "num_features", None)
        if says_so or ends_in_channels:
            return "channels_last", list(sizes)
        return "channels_first", [*sizes[1:], sizes[0]]
    patches = sizes[0] - getattr(network, "num_prefix_tokens", 0)
    patches -= getattr(getattr(network, "config", None), "num_register_tokens", 0)
    for patch in range(1, min(image) + 1):
        grid = [side // patch for side in image]
        if 0 <= patches - math.prod(grid) <= _MOST_SPECIAL_TOKENS:
            return "tokens", [*grid, sizes[1]]
    return "tokens", None


def _weights(model: Features, arrays: Arrays) -> list[Weight]:
    modules = dict(model.named_modules(remove_duplicate=False))
    parameters = model.named_parameters(remove_duplicate=False)
    trained = {name for name, parameter in parameters if parameter.requires_grad}
    layers = (
        *(torch.nn.Linear, torch.nn.MultiheadAttention, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d),
        *(torch.nn.ConvTranspose1d, torch.nn.ConvTranspose2d, torch.nn.ConvTranspose3d),
    )
    in_layers = (name for name in trained if isinstance(modules.get(name.rpartition(".")[0]), layers))
    kernels = {name for name in in_layers if name in arrays and name.endswith("weight")}
    blocks = _blocks(modules, kernels)

    def weight(name: str, array: np.ndarray) -> Weight:
        if name in kernels:
            kind = "kernel"
        elif name in trained:
            kind = "parameter"
        else:
            kind = "buffer"
        block = next((block for block in blocks if f"{name}.".startswith(f"{block}.")), None)
        return Weight(name, list(array.shape), array.dtype.name, kind, block)

    return [weight(name, array) for name, array in arrays.items()]


def _blocks(modules: Mapping[str, torch.nn.Module], kernels: set[str]) -> list[str]:
    """The innermost members of lists that hold several kernels. Without any, each kernel is a block."""
    lists = (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict)
    listed = (name for name in modules if isinstance(modules[name.rpartition(".")[0]], lists))
    single = (name for name in listed if not isinstance(modules[name], lists))
    members = [name for name in single if sum(kernel.startswith(f"{name}.") for kernel in kernels) > 1]
    innermost = [name for name in members if not any(other.startswith(f"{name}.") for other in members)]
    return innermost or sorted(kernels)
