"""Attention in blocks equals PyTorch's, and keeps no whole map."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kitlib.hardware.mesh import Placement
from kitlib.models import attention
from kitlib.models.translation import graph, network_operations

TOKENS = 281  # Two blocks, the last with padding.
RANDOM = np.random.default_rng(0)
ARRAYS = list(RANDOM.normal(size=(3, 2, 2, TOKENS, 8)).astype(np.float32))
MASKS = {
    "none": None,
    "of keys": RANDOM.random((2, 1, 1, TOKENS)) < 0.7,
    "of pairs": RANDOM.random((TOKENS, TOKENS)) < 0.7,
    "learnt": RANDOM.normal(size=(2, TOKENS, TOKENS)).astype(np.float32),
}
attend = partial(network_operations.attention, None)


@pytest.fixture(autouse=True)
def in_blocks_however_small(monkeypatch):
    monkeypatch.setattr(attention, "_FEW_SCORES", 0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", MASKS)
def test_features_and_gradients_are_pytorch_s(kind):
    torch = pytest.importorskip("torch")
    learnt = [*ARRAYS, MASKS[kind]] if kind == "learnt" else ARRAYS
    fixed = [MASKS[kind]] if kind.startswith("of") else []
    tensors = [torch.tensor(array, requires_grad=True) for array in learnt]
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors, *map(torch.tensor, fixed))
    expected.backward(torch.tensor(ARRAYS[0]))
    found, backward = jax.vjp(jax.jit(lambda *arrays: attend(*arrays, *fixed)), *learnt)
    np.testing.assert_allclose(found, expected.detach(), atol=1e-5)
    for gradient, tensor in zip(backward(ARRAYS[0]), tensors, strict=True):
        np.testing.assert_allclose(gradient, tensor.grad, atol=1e-4)


def test_memory_grows_with_the_tokens_and_not_with_their_square():
    def temporaries(tokens):
        x = jax.ShapeDtypeStruct((2, 2, tokens, 8), np.float32)
        gradient = jax.jit(jax.grad(lambda x: (attend(x, x, x) ** 2).sum()))
        return gradient.lower(x).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(2048) < 4.2 * temporaries(512)


def test_each_block_drops_other_shares_and_the_gradient_sees_the_same_ones():
    def attended(value):
        zeros = jnp.zeros_like(value)
        draw = graph._drawing(jax.random.key(0))
        return network_operations.attention(draw, zeros, zeros, value, dropout_p=0.5)

    value = ARRAYS[0][:1, :1]
    found, backward = jax.vjp(jax.jit(attended), value)
    assert len(np.unique(np.asarray(found[0, 0]), axis=0)) == TOKENS
    # It is linear in the values, so the gradient is its transpose.
    assert np.vdot(backward(found)[0], value) == pytest.approx(np.vdot(found, found), rel=1e-4)


def test_float16_takes_scores_that_are_too_large_before_they_are_scaled():
    x = np.full((1, 1, 4, 64), 40, np.float16)
    assert (jax.jit(attend)(x, x, x) == 40).all()


@pytest.mark.parametrize(
    ("capability", "works", "fused"), [(8, True, True), (7, True, False), (8, False, False)]
)
def test_each_replica_calls_cudnn_where_that_works(capability, works, fused, simulate, monkeypatch):
    seen = []
    stock = jax.nn.dot_product_attention

    def cudnn(query, key, value, implementation, **options):
        if not works:
            raise NotImplementedError("This cuDNN does not take that shape.")
        seen.append((query.shape, implementation))
        return stock(query, key, value, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", cudnn)
    monkeypatch.setattr(attention, "compute_capability", lambda device: capability)
    placement = Placement(simulate(2))
    arrays = [array[:, :, :3] for array in ARRAYS]
    with attention.lowering_for(placement.by_example):
        halves = placement.split([array.astype(jnp.bfloat16) for array in arrays])
        found = jax.jit(lambda *arrays: attend(*arrays))(*halves)
    assert set(seen) == ({((1, 4, 2, 8), "cudnn")} if fused else set())
    np.testing.assert_allclose(found.astype("float32"), jax.jit(attend)(*arrays), atol=0.05)
