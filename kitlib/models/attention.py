"""Attention whose memory grows with the tokens, and not with their square.

cuDNN's kernel serves where JAX has it. Elsewhere the queries go block by block, and the backward pass
computes each block's map again. Arrays are [..., head, token, channel], as in PyTorch.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding

from kitlib.hardware.devices import compute_capability
from kitlib.models.convolutions import widened

# From the shares of a block of queries and that block's number, to the shares after dropout.
Dropout = Callable[[Array, Array | None], Array]
_BLOCK = 272  # Queries. Up to 16 × 16 patches and a few more, the maps are no larger than the rest.
_FEW_SCORES = 2**23  # In all the maps of a batch. Blocks would save little memory, and cost some time.
_ALIGNMENT = 8
_batches: ContextVar[NamedSharding | None] = ContextVar("batches", default=None)


@contextmanager
def lowering_for(batches: NamedSharding) -> Iterator[None]:
    """Tell attention which devices a step is lowered for, and how its batch is spread over them."""
    token = _batches.set(batches)
    try:
        yield
    finally:
        _batches.reset(token)


def attend(
    query: Array, key: Array, value: Array, mask: Array | None, scale: float, dropout: Dropout | None
) -> Array:
    """A boolean `mask` says which keys a query may see, and any other is added to the scores."""
    if mask is None and dropout is None and (kernel := _fused_kernel(query, key, value, scale)):
        return kernel(query, key, value)
    if query.dtype == jnp.float16:  # The products could overflow before they were scaled.
        query = query * scale
        scale = 1.0

    def of_queries(queries: Array, mask: Array | None, block: Array | None = None) -> Array:
        scores = widened(queries @ key.swapaxes(-1, -2)) * scale
        if mask is not None:
            scores = jnp.where(mask, scores, -jnp.inf) if mask.dtype == bool else scores + mask
        shares = jax.nn.softmax(scores).astype(value.dtype)
        return (dropout(shares, block) if dropout else shares) @ value

    tokens = query.shape[-2]
    if tokens <= _BLOCK or math.prod(query.shape[:-1]) * key.shape[-2] <= _FEW_SCORES:
        return of_queries(query, mask)
    count = math.ceil(tokens / _BLOCK)
    has_rows = mask is not None and mask.ndim > 1 and mask.shape[-2] > 1
    masks = _in_blocks(mask, count) if mask is not None and has_rows else None

    @partial(jax.checkpoint, prevent_cse=False)
    def of_block(block: tuple[Array, Array | None, Array]) -> Array:
        queries, own_mask, number = block
        return of_queries(queries, own_mask if has_rows else mask, number)

    blocks = jnp.moveaxis(lax.map(of_block, (_in_blocks(query, count), masks, jnp.arange(count))), 0, -3)
    return blocks.reshape(*blocks.shape[:-3], -1, blocks.shape[-1])[..., :tokens, :]


def _in_blocks(rows: Array, count: int) -> Array:
    """[..., row, column] as [block, ..., row, column]. The padding repeats a row, so none is all masked."""
    *outer, length, columns = rows.shape
    size = _ALIGNMENT * math.ceil(length / count / _ALIGNMENT)
    margins = [*[(0, 0)] * len(outer), (0, count * size - length), (0, 0)]
    return jnp.moveaxis(jnp.pad(rows, margins, mode="edge").reshape(*outer, count, size, columns), -3, 0)


def _fused_kernel(query: Array, key: Array, value: Array, scale: float) -> Callable[..., Array] | None:
    """cuDNN's, if the step's devices have it for these arrays."""
    batches = _batches.get()
    if batches is None or min(map(compute_capability, batches.device_set)) < 8:
        return None
    is_plain = query.ndim == 4 and query.shape == key.shape == value.shape and query.shape[2] > 1
    if not is_plain or query.dtype == jnp.float32:
        return None

    def of_own_examples(*arrays: Array) -> Array:
        # JAX refuses to train on an odd number of tokens, which a class token usually makes.
        examples, _, tokens, _ = arrays[0].shape
        margins = ((0, 0), (0, tokens % 2), (0, 0), (0, 0))
        by_token = [jnp.pad(array.swapaxes(1, 2), margins) for array in arrays]
        lengths = jnp.full(examples, tokens, jnp.int32) if tokens % 2 else None
        attended = jax.nn.dot_product_attention(
            *by_token,
            scale=scale,
            query_seq_lengths=lengths,
            key_value_seq_lengths=lengths,
            implementation="cudnn",
        )
        return attended[:, :tokens].swapaxes(1, 2)

    # The compiler cannot split a library's kernel, so each replica calls it for itself.
    split = batches.spec
    kernel = jax.shard_map(
        of_own_examples, mesh=batches.mesh, in_specs=split, out_specs=split, check_vma=False
    )
    try:  # JAX knows which shapes this cuDNN takes, and says so only by raising.
        jax.eval_shape(lambda *arrays: jax.vjp(kernel, *arrays)[0], query, key, value)
    except (NotImplementedError, RuntimeError, ValueError):
        return None
    return kernel
