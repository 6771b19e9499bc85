"""Depthwise convolution, with a CPU kernel that the TPU and GPU compilers never see.

XLA's grouped convolution is about ten times slower on a CPU than a sum of shifted slices. The gradients
are written out because differentiating through the choice of platform would make every platform keep
what either kernel needs, and because the slices' own gradient is slow.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def depthwise_conv(x: Array, kernel: Array, stride: int) -> Array:
    """Convolve each channel of x [batch, h, w, c] with its own kernel [k, k, c], with "same" padding."""
    return lax.platform_dependent(
        x, kernel, cpu=partial(_shifted, stride=stride), default=partial(_grouped, stride=stride)
    )


def _forward(x: Array, kernel: Array, stride: int) -> tuple[Array, tuple[Array, Array]]:
    return depthwise_conv(x, kernel, stride), (x, kernel)


def _backward(stride: int, inputs: tuple[Array, Array], upstream: Array) -> tuple[Array, Array]:
    return lax.platform_dependent(
        *inputs,
        upstream,
        cpu=partial(_shifted_gradients, stride=stride),
        default=partial(_grouped_gradients, stride=stride),
    )


depthwise_conv.defvjp(_forward, _backward)


def _grouped(x: Array, kernel: Array, stride: int) -> Array:
    layouts = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, kernel[:, :, None], (stride, stride), "SAME", None, None, layouts, feature_group_count=x.shape[-1]
    )


def _grouped_gradients(x: Array, kernel: Array, upstream: Array, stride: int) -> tuple[Array, Array]:
    (for_x,) = jax.linear_transpose(lambda x: _grouped(x, kernel, stride), x)(upstream)
    (for_kernel,) = jax.linear_transpose(lambda kernel: _grouped(x, kernel, stride), kernel)(upstream)
    return for_x, for_kernel


# Compiled functions are traced once for each shape, and most shapes occur in several blocks.
@partial(jax.jit, static_argnames="stride")
def _shifted(x: Array, kernel: Array, stride: int) -> Array:
    side = len(kernel)
    padding = [(before, after, 0) for before, after in _same_padding(x, side, stride)]
    return _weighted_sum(_windows(x, padding, side, stride), kernel).astype(x.dtype)


@partial(jax.jit, static_argnames="stride")
def _shifted_gradients(x: Array, kernel: Array, upstream: Array, stride: int) -> tuple[Array, Array]:
    side = len(kernel)
    same = _same_padding(x, side, stride)
    spread = [
        (side - 1 - before, size + before - (steps - 1) * stride - 1, stride - 1)
        for (before, _), size, steps in zip(same, x.shape[1:3], upstream.shape[1:3], strict=True)
    ]
    for_x = _weighted_sum(_windows(upstream, spread, side, 1), kernel[::-1, ::-1])

    windows = _windows(x, [(before, after, 0) for before, after in same], side, stride)
    products = [window * upstream.astype("float32") for window in windows]
    # One reduction with many results reads the images once.
    sums = lax.reduce(products, [0.0] * side**2, lambda a, b: list(map(lax.add, a, b)), (0, 1, 2))
    return for_x.astype(x.dtype), jnp.stack(sums).reshape(kernel.shape).astype(kernel.dtype)


def _same_padding(x: Array, side: int, stride: int) -> list[tuple[int, int]]:
    return lax.padtype_to_pads(x.shape[1:3], (side, side), (stride, stride), "SAME")


def _windows(x: Array, padding: list[tuple[int, int, int]], side: int, stride: int) -> list[Array]:
    """What each cell of the kernel sees, row by row. In float32, as a convolution accumulates."""
    x = lax.pad(x.astype("float32"), 0.0, [(0, 0, 0), *padding, (0, 0, 0)])
    batch, height, width, channels = x.shape
    return [
        lax.slice(
            x,
            (0, row, column, 0),
            (batch, height - side + 1 + row, width - side + 1 + column, channels),
            (1, stride, stride, 1),
        )
        for row in range(side)
        for column in range(side)
    ]


def _weighted_sum(windows: list[Array], kernel: Array) -> Array:
    cells = kernel.astype("float32").reshape(len(windows), -1)
    first, *rest = (window * cells[index] for index, window in enumerate(windows))
    return sum(rest, first)
