"""Depthwise and pointwise convolutions, with CPU kernels that the TPU and GPU compilers never see.

On a CPU, XLA's grouped convolution is many times slower than a sum of shifted slices, and the gradient
of a 1x1 convolution is slower than that of the matrix product which it equals.
"""

from collections.abc import Callable
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
from jax import Array, lax

_Convolution = Callable[[Array, Array], Array]
_Padding = str | tuple[tuple[int, int], ...]
_Gradients = Callable[[Array, Array, Array], tuple[Array, Array]]


# With jit, a shape is traced once, though most occur in several blocks.
@partial(jax.jit, static_argnames=("stride", "padding"))
def depthwise_conv(x: Array, kernel: Array, stride: int, padding: _Padding = "SAME") -> Array:
    """Convolve each channel of x [batch, h, w, c] with its own kernel [k, k, c, 1]."""
    return _by_platform(
        usual=partial(_convolve, stride=stride, groups=x.shape[-1], padding=padding),
        cpu=partial(_shifted, stride=stride, padding=padding),
        cpu_gradients=partial(_shifted_gradients, stride=stride, padding=padding),
    )(x, kernel.swapaxes(2, 3))


@jax.jit
def pointwise_conv(x: Array, kernel: Array) -> Array:
    """Convolve x [batch, h, w, c] with a kernel [1, 1, c, channels]."""
    return _by_platform(_convolve, _product, partial(_transposes, _product))(x, kernel)


def widened(x: Array) -> Array:
    """The array in float32, or in its own precision if that is wider."""
    return x.astype(jnp.promote_types(x.dtype, "float32"))


def _by_platform(usual: _Convolution, cpu: _Convolution, cpu_gradients: _Gradients) -> _Convolution:
    """A convolution that uses `cpu` on a CPU and `usual` elsewhere, as chosen when it is compiled.

    It has gradients of its own, because JAX's would keep in memory what both kernels need.
    """

    @jax.custom_vjp
    def convolution(x: Array, kernel: Array) -> Array:
        return lax.platform_dependent(x, kernel, cpu=cpu, default=usual)

    def forward(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
        return convolution(x, kernel), (x, kernel)

    def backward(inputs: tuple[Array, Array], upstream: Array) -> tuple[Array, Array]:
        usual_gradients = partial(_transposes, usual)
        return lax.platform_dependent(*inputs, upstream, cpu=cpu_gradients, default=usual_gradients)

    convolution.defvjp(forward, backward)
    return convolution


def _transposes(convolution: _Convolution, x: Array, kernel: Array, upstream: Array) -> tuple[Array, Array]:
    """A convolution is linear in each argument, so these are the gradients that JAX would derive."""
    (for_x,) = jax.linear_transpose(lambda x: convolution(x, kernel), x)(upstream)
    (for_kernel,) = jax.linear_transpose(lambda kernel: convolution(x, kernel), kernel)(upstream)
    return for_x, for_kernel


def _convolve(x: Array, kernel: Array, stride: int = 1, groups: int = 1, padding: _Padding = "SAME") -> Array:
    layouts = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, None, None, layouts, groups)


def _product(x: Array, kernel: Array) -> Array:
    pixels = x.reshape(-1, x.shape[-1])
    matrix = kernel.reshape(kernel.shape[2:])
    return (pixels @ matrix).reshape(*x.shape[:-1], -1)


def _shifted(x: Array, kernel: Array, stride: int, padding: _Padding) -> Array:
    side = len(kernel)
    pads = [(before, after, 0) for before, after in _pads(x, side, stride, padding)]
    return _weighted_sum(_windows(x, pads, side, stride), kernel).astype(x.dtype)


def _shifted_gradients(
    x: Array, kernel: Array, upstream: Array, stride: int, padding: _Padding
) -> tuple[Array, Array]:
    side = len(kernel)
    pads = _pads(x, side, stride, padding)
    spread = [
        (side - 1 - before, size + before - (steps - 1) * stride - 1, stride - 1)
        for (before, _), size, steps in zip(pads, x.shape[1:3], upstream.shape[1:3], strict=True)
    ]
    for_x = _weighted_sum(_windows(upstream, spread, side, 1), kernel[::-1, ::-1])

    windows = _windows(x, [(before, after, 0) for before, after in pads], side, stride)
    products = [window * widened(upstream) for window in windows]
    # One reduction with many results reads the images once.
    sums = lax.reduce(products, [0.0] * side**2, lambda a, b: list(map(lax.add, a, b)), (0, 1, 2))
    return for_x.astype(x.dtype), jnp.stack(sums).reshape(kernel.shape).astype(kernel.dtype)


def _pads(x: Array, side: int, stride: int, padding: _Padding) -> list[tuple[int, int]]:
    if isinstance(padding, str):
        return lax.padtype_to_pads(x.shape[1:3], (side, side), (stride, stride), padding)
    return list(padding)


def _windows(x: Array, padding: list[tuple[int, int, int]], side: int, stride: int) -> list[Array]:
    """What each cell of the kernel sees, row by row. In float32, as a convolution accumulates."""
    x = lax.pad(widened(x), 0.0, [(0, 0, 0), *padding, (0, 0, 0)])
    batch, height, width, channels = x.shape

    def window(row: int, column: int) -> Array:
        end = (batch, height - side + 1 + row, width - side + 1 + column, channels)
        return lax.slice(x, (0, row, column, 0), end, (1, stride, stride, 1))

    return [window(row, column) for row, column in product(range(side), repeat=2)]


def _weighted_sum(windows: list[Array], kernel: Array) -> Array:
    cells = widened(kernel).reshape(len(windows), -1)
    first, *rest = (window * cells[index] for index, window in enumerate(windows))
    return sum(rest, first)
