"""Updates worked out by hand. With one batch an epoch and a linear model, epoch n is step n."""

import numpy as np
import pytest

import kitlib as kit
from tests.support import LINEAR, TINY, head_of

RATE = 0.3
FULL_BATCH = LINEAR.replace(batch_size=48, epochs=1, schedule="constant", learning_rate=RATE, optimizer="sgd")


@pytest.fixture(scope="module")
def start(train, tmp_path_factory):
    """The head's first weights, as one vector with the bias last, and the loss's gradient for fold 0."""
    kit.setup(simulate=8)
    config = FULL_BATCH.replace(batch_size=6, learning_rate=1e-30)
    unmoved = kit.cross_validate(config, train, out=tmp_path_factory.mktemp("unmoved"), folds=[0])
    images, labels, _ = next(kit.dataset(train, config, fold=1, training=False).as_numpy_iterator())
    x = np.column_stack([images.mean(axis=(1, 2)) / 64 - 2, np.ones(48)])
    return vector(unmoved), lambda w: x.T @ (1 / (1 + np.exp(-x @ w)) - labels[:, 0]) / 48


def vector(run):
    return np.concatenate([np.ravel(part) for part in head_of(run)]).astype(float)


@pytest.fixture
def trained(fit, train):
    return lambda **settings: vector(fit(FULL_BATCH.replace(**settings), train, folds=[0]))


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-5)


def test_one_sgd_step_on_8_replicas(start, trained, simulate):
    weights, gradient = start
    simulate(8)
    assert np.abs(gradient(weights)).min() > 1e-3
    close(trained(batch_size=6), weights - RATE * gradient(weights))


def test_momentum_and_the_moving_average(start, trained):
    first, gradient = start
    second = first - RATE * gradient(first)
    third = second - RATE * (0.5 * gradient(first) + gradient(second))
    close(trained(epochs=2, momentum=0.5), third)
    after_one = (
        2 / 11 * first + 9 / 11 * second
    )  # The decay is (1 + step) / (10 + step) until it reaches `ema`.
    close(trained(epochs=2, momentum=0.5, ema=0.2), 0.2 * after_one + 0.8 * third)


def test_the_gradients_norm_is_clipped(start, trained):
    weights, gradient = start
    close(
        trained(clip_norm=0.01), weights - RATE * 0.01 * gradient(weights) / np.linalg.norm(gradient(weights))
    )


def test_adam_takes_a_unit_step_and_adamw_also_shrinks_the_kernel(start, trained):
    weights, gradient = start
    adam = weights - RATE * gradient(weights) / (np.abs(gradient(weights)) + 1e-7 / 0.001**0.5)
    close(trained(optimizer="adam"), adam)
    close(trained(optimizer="adamw", weight_decay=0.5), adam - RATE * 0.5 * weights * [1, 1, 1, 0])


def test_one_bound_leaves_the_other_side_free(start, trained):
    weights, gradient = start
    free = weights - RATE * gradient(weights)
    bound = float(np.median(free[:3]))
    close(trained(clip_weight_max=bound), [*np.minimum(free[:3], bound), free[3]])
    close(trained(clip_weight_min=bound), [*np.maximum(free[:3], bound), free[3]])


def test_bounds_hold_kernels_and_embeddings_but_not_batch_norm(fit, train):
    config = TINY.replace(batch_size=8, clip_weight_min=-0.01, clip_weight_max=0.02, metadata=["diagnosis"])
    weights = fit(config, train, folds=[0]).model(0).weights
    bounded = [np.array(weight) for weight in weights if weight.name in ("kernel", "embeddings")]
    assert len(bounded) == 7
    assert all(np.float32(-0.01) <= array.min() and array.max() <= np.float32(0.02) for array in bounded)
    assert all(np.array(weight).mean() > 0.5 for weight in weights if weight.name == "gamma")
