"""PyTorch's convolutions, norms, pools and attention in JAX. Arguments are named and ordered as in ATen."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kitlib.models.attention import attend
from kitlib.models.convolutions import depthwise_conv, pointwise_conv, widened
from kitlib.models.training_batch import moments

Sizes = Sequence[int]
_WIDEST_SHIFTED = 9  # A wider depthwise kernel takes too long to compile as shifted slices.


def convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Array:
    rank = x.ndim - 2
    stride = _each(stride, rank)
    padding = _each(padding, rank)
    dilation = _each(dilation, rank)
    pads = tuple((pad, pad) for pad in padding)
    spread = None
    if transposed:  # It is a convolution of the spread-out input with the mirrored kernel.
        by_group = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(by_group.reshape(-1, *by_group.shape[2:]), range(2, x.ndim))
        margins = zip(weight.shape[2:], dilation, padding, _each(output_padding, rank), strict=True)
        reaches = ((gap * (side - 1) - pad, more) for side, gap, pad, more in margins)
        pads = tuple((reach, reach + more) for reach, more in reaches)
        spread = stride
        stride = (1,) * rank
    x = jnp.moveaxis(x, 1, -1)
    kernel = weight.transpose(*range(2, x.ndim), 1, 0)
    side = len(kernel)
    plain = not transposed and dilation == (1, 1) and kernel.shape[1] == side and stride[0] == stride[1]
    if plain and groups == x.shape[-1] == len(weight) and side <= _WIDEST_SHIFTED:
        x = depthwise_conv(x, kernel.swapaxes(2, 3), stride[0], pads)
    elif plain and groups == side == stride[0] == 1 and not any(padding):
        x = pointwise_conv(x, kernel)
    else:
        axes = "DHW"[-rank:]
        layouts = (f"N{axes}C", f"{axes}IO", f"N{axes}C")
        x = lax.conv_general_dilated(x, kernel, stride, pads, spread, dilation, layouts, groups)
    return jnp.moveaxis(_affine(x, None, bias), -1, 1)


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    return _affine(x @ weight.T, None, bias)


@jax.custom_jvp
def gelu(x: Array) -> Array:
    """The exact one. JAX's own gradient would keep several arrays of a transformer's largest size."""
    return jax.nn.gelu(x, approximate=False)


@gelu.defjvp
def _gelu_tangent(inputs: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    x = widened(inputs[0])
    slope = (1 + lax.erf(x / math.sqrt(2))) / 2 + x * jnp.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    return gelu(*inputs), tangents[0] * slope.astype(tangents[0].dtype)


def attention(
    draw: Callable[..., Array],
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    if is_causal or enable_gqa:
        raise NotImplementedError("causal or grouped attention")
    scale = query.shape[-1] ** -0.5 if scale is None else scale

    def dropped(shares: Array, block: Array | None) -> Array:
        return dropout(partial(draw, part=block), shares, dropout_p)[0]

    return attend(query, key, value, attn_mask, scale, dropped if dropout_p else None)


def dropout(draw: Callable[..., Array], x: Array, p: float, train: bool | None = True) -> tuple[Array, Array]:
    kept = draw(x.shape) >= p
    return jnp.where(kept, x / (1 - p), 0), kept


def batch_norm(
    x: Array, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float
) -> tuple[Any, ...]:
    """`mean` and `variance` are the running statistics, and the last two results are the new ones."""
    x = jnp.moveaxis(x, 1, -1)
    running_mean = mean
    running_var = variance
    if training:
        mean, variance, count = moments(x, range(x.ndim - 1))
        if running_mean is not None:
            running_mean += momentum * (mean - running_mean)
            degrees_of_freedom = count - (count > 1)  # A single value would leave none to divide by.
            running_var += momentum * (variance * (count / degrees_of_freedom) - running_var)
    x = _affine((x - mean) * lax.rsqrt(variance + eps), weight, bias)
    return jnp.moveaxis(x, -1, 1), None, None, running_mean, running_var


def layer_norm(x: Array, shape: Sizes, weight: Array | None, bias: Array | None, eps: float) -> tuple[Array]:
    return (_affine(_standardised(x, tuple(range(-len(shape), 0)), eps), weight, bias),)


def group_norm(
    x: Array, weight: Array | None, bias: Array | None, n: int, c: int, cells: int, groups: int, eps: float
) -> tuple[Array]:
    grouped = x.reshape(n, groups, -1, *x.shape[2:])
    x = _standardised(grouped, tuple(range(2, grouped.ndim)), eps).reshape(x.shape)
    return (jnp.moveaxis(_affine(jnp.moveaxis(x, 1, -1), weight, bias), -1, 1),)


def vector_norm(
    x: Array, ord: float = 2, dim: Sizes | None = None, keepdim: bool = False, dtype: str | None = None
) -> Array:
    total = (jnp.abs(x) ** ord).sum(tuple(dim) if dim else None, keepdims=keepdim)
    # At zero PyTorch's gradient is zero, where the root's own is infinite.
    return jnp.where(total > 0, jnp.where(total > 0, total, 1) ** (1 / ord), 0)


def max_pool(
    x: Array,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> tuple[Array]:
    if max(dilation) > 1:
        raise NotImplementedError("a dilated pool")
    return (lax.reduce_window(x, -np.inf, lax.max, *_windows(x, kernel_size, stride, padding, ceil_mode)),)


def avg_pool(
    x: Array,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    sums = lax.reduce_window(x, 0.0, lax.add, *_windows(x, kernel_size, stride, padding, ceil_mode))
    counts = []
    for axis in (-2, -1):
        side = _each(kernel_size, 2)[axis]
        step = _each(stride or kernel_size, 2)[axis]
        pad = _each(padding, 2)[axis]
        starts = np.arange(sums.shape[axis]) * step - pad
        margin = pad if count_include_pad else 0
        counts.append(np.minimum(starts + side, x.shape[axis] + margin) - np.maximum(starts, -margin))
    return sums / jnp.asarray(divisor_override or np.outer(*counts), x.dtype)


def adaptive_avg_pool(x: Array, output_size: Sizes) -> Array:
    def shares(old: int, new: int) -> np.ndarray:
        cell = np.arange(old)
        part = np.arange(new)[:, None]
        start = part * old // new
        end = -(-(part + 1) * old // new)  # Rounded up.
        inside = (cell >= start) & (cell < end)
        return inside / inside.sum(axis=1, keepdims=True)

    if max(output_size) == 1:
        return x.mean((-2, -1), keepdims=True)
    return _resampled(x, *map(shares, x.shape[-2:], output_size))


def resize(
    method: str, x: Array, size: Sizes | None, align_corners: bool, factors: Sequence[float] | None = None
) -> Array:
    """Resize by two matrix products, since a TPU is slow to gather."""

    def shares(old: int, new: int, step: float) -> np.ndarray:
        cells = np.arange(new)
        if method == "nearest":
            nearest = np.floor(np.float32(cells) * np.float32(step)).astype(int)
            return np.eye(old)[nearest.clip(max=old - 1)]
        places = np.linspace(0, old - 1, new) if align_corners else (cells + 0.5) * step - 0.5
        taps = np.floor(places)[:, None] + np.arange(-1, 3)
        far = np.abs(taps - places[:, None])
        cubic = np.where(far <= 1, (1.25 * far - 2.25) * far**2 + 1, -0.75 * (far - 1) * (far - 2) ** 2)
        weights = cubic if method == "cubic" else (1 - far).clip(min=0)
        return np.einsum("nt,nto->no", weights, np.eye(old)[taps.astype(int).clip(0, old - 1)])

    sides = x.shape[-2:]
    size = size or [math.floor(old * factor) for old, factor in zip(sides, factors or (), strict=True)]
    steps = [1 / factor for factor in factors] if factors else np.divide(sides, size)
    return _resampled(x, *map(shares, sides, size, steps))


def smooth_resize(method: str, x: Array, size: Sizes, align_corners: bool, *factors: float | None) -> Array:
    if align_corners or any(factors):
        raise NotImplementedError("antialiasing with aligned corners or by a factor")
    return jax.image.resize(x, (*x.shape[:-2], *size), method, antialias=True)


def _resampled(x: Array, rows: np.ndarray, columns: np.ndarray) -> Array:
    return jnp.einsum("...hw,ih,jw->...ij", x, jnp.asarray(rows, x.dtype), jnp.asarray(columns, x.dtype))


def _windows(
    x: Array, kernel: Sizes, stride: Sizes, padding: Sizes, ceil_mode: bool
) -> tuple[Sizes, Sizes, Sequence[tuple[int, int]]]:
    """A pool's sides, steps and padding, for every axis."""
    axes = zip(x.shape[-2:], _each(kernel, 2), _each(stride or kernel, 2), _each(padding, 2), strict=True)
    untouched = [(1, 1, (0, 0))] * (x.ndim - 2)
    sides, steps, pads = zip(*untouched, *(_window(*axis, ceil_mode) for axis in axes), strict=True)
    return sides, steps, pads


def _window(size: int, side: int, step: int, pad: int, ceil_mode: bool) -> tuple[int, int, tuple[int, int]]:
    """A pool's side, step and padding on one axis, less the part of the window that never meets the map."""
    travel = (size + 2 * pad - side + (step - 1 if ceil_mode else 0)) // step * step
    if travel >= size + pad:  # A last window that would start in the padding is left out.
        travel -= step
    before = min(pad, travel)
    reach = min(side - pad, size)
    after = max(travel + reach - size, 0)
    return before + reach, min(step, before + size), (before, after)


def _each(sizes: Sizes, rank: int) -> tuple[int, ...]:
    return tuple(sizes) * (rank // len(sizes))


def _standardised(x: Array, axes: tuple[int, ...], eps: float) -> Array:
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + eps)


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias
