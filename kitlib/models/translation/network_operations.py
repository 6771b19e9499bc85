"""PyTorch's convolutions, norms, pools and attention in JAX. Arguments are named and ordered as in ATen."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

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
    stride, padding, dilation = (_each(sizes, rank) for sizes in (stride, padding, dilation))
    pads, spread = tuple((one, one) for one in padding), None
    if transposed:  # It is a convolution of the spread-out input with the mirrored kernel.
        by_group = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(by_group.reshape(-1, *by_group.shape[2:]), range(2, x.ndim))
        margins = zip(weight.shape[2:], dilation, padding, _each(output_padding, rank), strict=True)
        reaches = ((gap * (side - 1) - pad, more) for side, gap, pad, more in margins)
        pads = tuple((reach, reach + more) for reach, more in reaches)
        spread, stride = stride, (1,) * rank
    x, kernel = jnp.moveaxis(x, 1, -1), weight.transpose(*range(2, x.ndim), 1, 0)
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
    scores = widened(query @ key.swapaxes(-1, -2)) * scale
    if attn_mask is not None:
        scores = jnp.where(attn_mask, scores, -jnp.inf) if attn_mask.dtype == bool else scores + attn_mask
    shares = jax.nn.softmax(scores).astype(value.dtype)
    return (dropout(draw, shares, dropout_p)[0] if dropout_p else shares) @ value


def dropout(draw: Callable[..., Array], x: Array, p: float, train: bool | None = True) -> tuple[Array, Array]:
    kept = draw(x.shape) >= p
    return jnp.where(kept, x / (1 - p), 0), kept


def batch_norm(
    x: Array, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float
) -> tuple[Any, ...]:
    """`mean` and `variance` are the running statistics, and the last two results are the new ones."""
    x = jnp.moveaxis(x, 1, -1)
    running_mean, running_var = mean, variance
    if training:
        mean, variance, count = moments(x, range(x.ndim - 1))
        if running_mean is not None:
            running_mean += momentum * (mean - running_mean)
            running_var += momentum * (variance * (count / (count - (count > 1))) - running_var)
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
        side, step, pad = (_each(sizes, 2)[axis] for sizes in (kernel_size, stride or kernel_size, padding))
        starts, margin = np.arange(sums.shape[axis]) * step - pad, pad * count_include_pad
        counts.append(np.minimum(starts + side, x.shape[axis] + margin) - np.maximum(starts, -margin))
    return sums / jnp.asarray(divisor_override or np.outer(*counts), x.dtype)


def adaptive_avg_pool(x: Array, output_size: Sizes) -> Array:
    def shares(old: int, new: int) -> np.ndarray:
        cell, part = np.arange(old), np.arange(new)[:, None]
        inside = (cell >= part * old // new) & (cell < -(-(part + 1) * old // new))
        return inside / inside.sum(axis=1, keepdims=True)

    if max(output_size) == 1:
        return x.mean((-2, -1), keepdims=True)
    return _resampled(x, *map(shares, x.shape[-2:], output_size))


def resize(
    method: str, x: Array, size: Sizes | None, align_corners: bool, factors: Sequence[float] | None = None
) -> Array:
    """As two matrix products, since a TPU is slow to gather."""

    def shares(old: int, new: int, step: float) -> np.ndarray:
        cells = np.arange(new)
        if method == "nearest":
            return np.eye(old)[np.floor(np.float32(cells) * np.float32(step)).astype(int).clip(max=old - 1)]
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


def _windows(x: Array, kernel: Sizes, stride: Sizes, padding: Sizes, ceil_mode: bool) -> tuple[Any, Any, Any]:
    """A pool's sides, steps and padding, for every axis."""
    axes = zip(x.shape[-2:], _each(kernel, 2), _each(stride or kernel, 2), _each(padding, 2), strict=True)
    untouched = [(1, 1, (0, 0))] * (x.ndim - 2)
    sides, steps, pads = zip(*untouched, *(_window(*axis, ceil_mode) for axis in axes), strict=True)
    return sides, steps, pads


def _window(size: int, side: int, step: int, pad: int, ceil_mode: bool) -> tuple[int, int, tuple[int, int]]:
    """The same for one axis, without the part of the window that never meets the map."""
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
