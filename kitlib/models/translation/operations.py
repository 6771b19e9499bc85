"""Every operation that a graph may name, in JAX. A graph can do nothing but call these.

The names and arguments are those of PyTorch's ATen. A name without its overload stands for all of them.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kitlib.models.translation import network_operations as network
from kitlib.models.translation.network_operations import Sizes


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(x: Array, dim: Any = None, keepdim: bool = False, dtype: Any = None, **options: Any) -> Array:
        axis = dim if isinstance(dim, int) else tuple(dim or ()) or None
        return function(x, axis=axis, keepdims=keepdim, **options)

    return reduce


def _variance(x: Array, axis: Any, keepdims: bool, correction: float | None = None) -> Array:
    return x.var(axis, ddof=1 if correction is None else correction, keepdims=keepdims)  # type: ignore[arg-type]


def _along(x: Array, dim: int, index: Any) -> tuple[Any, ...]:
    """The subscript that applies `index` to the axis `dim` alone."""
    return (*[slice(None)] * (dim % x.ndim), index)


def _slice(x: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Array:
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    return lax.slice_in_dim(x, start, max(start, end), step, dim % x.ndim)


def _slice_scatter(
    x: Array, source: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Array:
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    return x.at[_along(x, dim, slice(start, end, step))].set(source)


def _expand(x: Array, sizes: Sizes, implicit: bool = False) -> Array:
    shape = (1,) * (len(sizes) - x.ndim) + x.shape
    return jnp.broadcast_to(x, [old if new == -1 else new for old, new in zip(shape, sizes, strict=True)])


def _pad(x: Array, pad: Sizes, value: float = 0) -> Array:
    last_first = [(before, after, 0) for before, after in zip(pad[::2], pad[1::2], strict=True)]
    untouched = [(0, 0, 0)] * (x.ndim - len(last_first))
    return lax.pad(x, jnp.asarray(value, x.dtype), untouched + last_first[::-1])


def _unfold(x: Array, dim: int, size: int, step: int) -> Array:
    cells = [_slice(x, dim, cell, x.shape[dim] - size + cell + 1, step) for cell in range(size)]
    return jnp.stack(cells, -1)


def _places(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _index_put(x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False) -> Array:
    cells = x.at[_places(indices)]
    return cells.add(values) if accumulate else cells.set(values)


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "trunc":
        return jnp.trunc(a / b).astype(jnp.result_type(a, b))
    return a // b if rounding_mode else a / b


def _clamp(x: Array, min: Any = None, max: Any = None) -> Array:
    """Unlike jnp.clip, it passes the whole gradient at a bound."""
    x = x if min is None else jnp.where(x < min, min, x)
    return x if max is None else jnp.where(x > max, max, x)


_AS_IN_NUMPY = (
    "abs ceil cos exp expm1 floor log log1p log2 logical_and logical_not logical_or bitwise_and bitwise_not "
    "bitwise_or matmul maximum minimum reciprocal remainder round sign sin sqrt tanh where"
)
_AS_IN_PYTHON = "eq floordiv ge getitem gt le lt mod mul ne neg pow truediv"
# In float16, whose largest number is 65,504, these get their arguments in float32 too.
OF_WIDE_RANGE = ("pow", "exp", "log", "sqrt", "rsqrt", "reciprocal", "sum", "mean", "adaptive_avg_pool2d")
# In half precision, these get their arguments in float32.
PRECISE: dict[str, Callable[..., Any]] = {
    "softmax": lambda x, dim, half_to_float: jax.nn.softmax(x, dim),
    "log_softmax": lambda x, dim, half_to_float: jax.nn.log_softmax(x, dim),
    "native_batch_norm_legit_functional": network.batch_norm,
    "native_batch_norm_legit_no_training": lambda x, weight, bias, mean, variance, momentum, eps: (
        network.batch_norm(x, weight, bias, mean, variance, False, momentum, eps)
    ),
    "native_batch_norm_legit.no_stats": lambda x, weight, bias, training, momentum, eps: network.batch_norm(
        x, weight, bias, None, None, True, momentum, eps
    ),
    "native_layer_norm": network.layer_norm,
    "native_group_norm": network.group_norm,
    "linalg_vector_norm": network.vector_norm,
    "avg_pool2d": network.avg_pool,
    "var": _reduction(_variance),
}
# These get a function first, which draws uniform numbers of a shape.
RANDOM: dict[str, Callable[..., Any]] = {
    "bernoulli.p": lambda draw, x, p: (draw(x.shape) >= 1 - p).astype(x.dtype),
    "rand": lambda draw, size, dtype=None: draw(tuple(size)),
    "uniform": lambda draw, x, low=0, high=1: (low + (high - low) * draw(x.shape)).astype(x.dtype),
    "native_dropout": network.dropout,
    "scaled_dot_product_attention": network.attention,
}
OPERATIONS: dict[str, Callable[..., Any]] = {
    **PRECISE,
    **RANDOM,
    **{name: getattr(jnp, name) for name in _AS_IN_NUMPY.split()},
    **{name: getattr(operator, name) for name in _AS_IN_PYTHON.split()},
    # Arithmetic
    "add": lambda a, b, alpha=1: a + (b if alpha == 1 else alpha * b),
    "sub": lambda a, b, alpha=1: a - (b if alpha == 1 else alpha * b),
    "div": _divide,
    "rsqrt": lax.rsqrt,
    "erf": lax.erf,
    "clamp": _clamp,
    "mm": jnp.matmul,
    "bmm": jnp.matmul,
    "addmm": lambda bias, a, b, beta=1, alpha=1: beta * bias + alpha * (a @ b),
    "mean": _reduction(jnp.mean),
    "sum": _reduction(jnp.sum),
    "amax": _reduction(jnp.max),
    "amin": _reduction(jnp.min),
    "any": _reduction(jnp.any),
    "cumsum": lambda x, dim, dtype=None: jnp.cumsum(x, dim, dtype),
    # Activations
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "sigmoid": jax.nn.sigmoid,
    "hardswish": jax.nn.hard_swish,
    "hardsigmoid": jax.nn.hard_sigmoid,
    "mish": jax.nn.mish,
    "leaky_relu": jax.nn.leaky_relu,
    "elu": lambda x, alpha=1, scale=1, input_scale=1: (
        scale * jnp.where(x > 0, x, jax.nn.elu(x * input_scale, alpha))
    ),
    "softplus": lambda x, beta=1, threshold=20: jax.nn.softplus(beta * x) / beta,
    "gelu": lambda x, approximate="none": jax.nn.gelu(x) if approximate == "tanh" else network.gelu(x),
    "hardtanh": lambda x, low=-1, high=1: jnp.where(x <= low, low, jnp.where(x >= high, high, x)),
    # Layers
    "convolution": network.convolution,
    "linear": network.linear,
    "embedding": lambda table, indices, *_: table[indices],
    "max_pool2d_with_indices": network.max_pool,
    "adaptive_avg_pool2d": network.adaptive_avg_pool,
    "upsample_nearest2d.vec": lambda x, size, factors: network.resize("nearest", x, size, False, factors),
    "upsample_bilinear2d.vec": partial(network.resize, "linear"),
    "upsample_bicubic2d.vec": partial(network.resize, "cubic"),
    "upsample_bilinear2d_aa": partial(network.smooth_resize, "linear"),
    "upsample_bicubic2d_aa": partial(network.smooth_resize, "cubic"),
    # Shapes
    "sym_size": lambda x, dim: x.shape[dim],
    "view": jnp.reshape,
    "permute": jnp.transpose,
    "unsqueeze": jnp.expand_dims,
    "squeeze": lambda x, dim: x.squeeze([axis for axis in jax.tree.leaves(dim) if x.shape[axis] == 1]),
    "expand": _expand,
    "repeat": jnp.tile,
    "flip": jnp.flip,
    "roll": lambda x, shifts, dims=None: jnp.roll(x, shifts, dims or None),
    "cat": lambda parts, dim=0: jnp.concatenate(parts, dim),
    "split_with_sizes": lambda x, sizes, dim=0: jnp.split(x, list(itertools.accumulate(sizes))[:-1], dim),
    "constant_pad_nd": _pad,
    "unfold": _unfold,
    # Parts
    "slice": _slice,
    "select": lambda x, dim, index: x[_along(x, dim, index)],
    "index": lambda x, indices: x[_places(indices)],
    "index_select": lambda x, dim, index: x[_along(x, dim, index)],
    "gather": lambda x, dim, index: jnp.take_along_axis(x, index, dim),
    "slice_scatter": _slice_scatter,
    "select_scatter": lambda x, source, dim, index: x.at[_along(x, dim, index)].set(source),
    "index_put": _index_put,
    # Copies and new arrays
    "alias": lambda x: x,
    "clone": lambda x: x,
    "detach": lax.stop_gradient,
    "copy": lambda x, source, non_blocking=False: jnp.broadcast_to(source, x.shape).astype(x.dtype),
    "to_copy": lambda x, dtype=None: x.astype(dtype or x.dtype),
    "arange": jnp.arange,
    "empty": lambda size, dtype=None: jnp.zeros(size, dtype),
    "empty_permuted": lambda size, order, dtype=None: jnp.zeros(size, dtype),
    "full": lambda size, value, dtype=None: jnp.full(size, value, dtype),
    "full_like": lambda x, value, dtype=None: jnp.full_like(x, value, dtype),
    "scalar_tensor": lambda value, dtype=None: jnp.asarray(value, dtype),
}
