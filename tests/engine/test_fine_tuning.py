"""The backbone's own rates, freezing, micro-batches and remat, each seen in the update itself."""

from functools import partial

import jax
import numpy as np
import pytest

import kitlib as kit
from kitlib.engine.memory.remat import rematerialised
from kitlib.engine.step import TrainingStep
from kitlib.hardware.devices import current
from kitlib.hardware.mesh import Placement, to_host
from kitlib.inputs.examples import Examples
from tests.support import SIZE, TINY, head_of, relabelled


def two_layers(norm=False):
    import keras

    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((SIZE, SIZE, 3)),
            layers.Rescaling(1 / 64, -2),
            layers.Conv2D(4, 4, 4, activation="tanh", name="low"),
            *([layers.BatchNormalization(name="norm"), layers.Dropout(0.5)] if norm else []),
            layers.Conv2D(4, 1, activation="tanh", name="high"),
        ]
    )


PLAIN = TINY.replace(backbone=lambda: two_layers(), batch_size=8, optimizer="sgd", weight_decay=0.1)
NORMED = PLAIN.replace(backbone=lambda: two_layers(norm=True), optimizer="adam", weight_decay=None)
RATE = 0.1


@pytest.fixture
def steps(noisy, simulate):
    """Gives the step, and how each update on one batch changed each variable, by "layer/name"."""
    simulate(1)

    def steps(config, count=1):
        step = TrainingStep(Examples(config, noisy).blueprint(config), "float32", Placement(current()))
        random, model = np.random.default_rng(0), step.network.logits
        shapes = step.lower().in_avals[0][1]
        batch = jax.tree.map(lambda one: np.zeros(one.shape, one.dtype), shapes)
        batch["images"] = random.integers(0, 255, shapes["images"].shape, np.uint8)
        (target,) = batch["targets"]
        target["labels"][::3], target["weights"][:] = 1, 1
        names = [
            "/".join(one.path.split("/")[-2:])
            for one in (*model.trainable_variables, *model.non_trainable_variables)
        ]
        state, changes = step.initial_state(steps_per_epoch=2), []
        for _ in range(count):
            before = jax.tree.leaves(state.weights)
            inputs = step.placement.place(state), step.placement.split(batch)
            state = to_host(step.compiled(*inputs, step.placement.place(np.array(RATE, np.float32)))[0])
            after = jax.tree.leaves(state.weights)
            changes.append({name: b - a for name, a, b in zip(names, before, after, strict=True)})
        return step, changes

    return steps


def test_each_factor_scales_its_layers_update_and_none_compiles_a_new_step(steps):
    _, (plain,) = steps(PLAIN)
    compiled = set()
    for backbone_lr, layer_decay in [(0.25, 1), (1, 0.5), (2, 0.3)]:
        step, (changes,) = steps(PLAIN.replace(backbone_lr=backbone_lr, layer_decay=layer_decay))
        factors = {"logits": 1, "high": backbone_lr, "low": backbone_lr * layer_decay}
        for name, change in changes.items():
            assert np.abs(plain[name]).max() > 1e-4
            np.testing.assert_allclose(change, factors[name.partition("/")[0]] * plain[name], atol=2e-7)
        compiled.add(step.compiled)
    assert len(compiled) == 1


def moved(changes):
    return {name.partition("/")[0] for name, change in changes.items() if change.any()}


def test_a_frozen_backbone_is_in_evaluation_mode_and_thaws_in_the_same_program(steps):
    _, always = steps(NORMED.replace(backbone_lr=0, clip_weight_max=0.3), 1)
    _, (first, second, thawed) = steps(NORMED.replace(freeze_epochs=1, clip_weight_max=0.3), 3)
    # Neither batch norm's statistics nor dropout's random state have moved.
    assert moved(always[0]) == moved(first) == moved(second) == {"logits"}
    np.testing.assert_allclose(first["logits/kernel"], always[0]["logits/kernel"], atol=1e-6)
    assert moved(thawed) > {"logits", "low", "norm", "high"} and thawed["norm/moving_mean"].all()
    np.testing.assert_allclose(np.abs(thawed["high/bias"]), RATE, rtol=0.02)  # Adam's first step.


def test_a_run_thaws_after_freeze_epochs_and_resumes_exactly(fit, noisy):
    def stop(row):
        raise InterruptedError

    config = NORMED.replace(freeze_epochs=1, metadata=["diagnosis", "serial"])
    unbroken, frozen = (
        fit(one, noisy, folds=[0]) for one in (config, config.replace(freeze_epochs=0, backbone_lr=0))
    )
    ours, theirs = (run.history["loss"].tolist() for run in (unbroken, frozen))
    assert ours[0] == pytest.approx(theirs[0], abs=1e-6) and ours[1] != pytest.approx(theirs[1], abs=1e-4)
    with pytest.raises(InterruptedError):
        fit(config, noisy, out="run", folds=[0], callbacks=[stop])
    assert (head_of(fit(config, noisy, out="run", folds=[0]))[0] == head_of(unbroken)[0]).all()


def test_micro_batches_give_the_updates_of_one_batch_even_when_resumed_elsewhere(fit, noisy, simulate):
    def stop(row):
        raise InterruptedError

    known = noisy.table.frame["diagnosis"].where(noisy.table.frame["serial"] % 5 < 2)
    records = relabelled(noisy, diagnosis=known)
    config = PLAIN.replace(
        batch_size=32,
        learning_rate=0.3,
        epoch_size=160,
        augment=kit.Augment(mixup=0.4),
        aux_targets={"diagnosis": 1},
    )
    whole = fit(config, records, folds=[0])
    simulate(8)
    config = config.replace(batch_size=4, micro_batch_size=1)
    with pytest.raises(InterruptedError):
        fit(config, records, out="run", folds=[0], callbacks=[stop])
    with pytest.raises(kit.KitError, match=r"passes in a step.*4 -> 2"):
        fit(config.replace(micro_batch_size=2), records, out="run", folds=[0])
    simulate(2)
    parts = fit(config.replace(remat=True), records, out="run", folds=[0])
    np.testing.assert_allclose(parts.history["loss"], whole.history["loss"], atol=1e-5)
    for found, expected in zip(parts.model(0).get_weights(), whole.model(0).get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_remat_changes_no_update(steps):
    config = NORMED.replace(optimizer="sgd")
    (plain, (expected,)), (step, (found,)) = steps(config), steps(config.replace(remat=True))
    assert "optimization_barrier" in step.lower("tpu").as_text()
    assert "optimization_barrier" not in plain.lower("tpu").as_text()
    assert step.lower().as_text().count("convolution") > plain.lower().as_text().count("convolution")
    for ours, theirs in zip(found.values(), expected.values(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


def deep(x, kernel, blocks=24):
    for _ in range(blocks):
        x += jax.nn.gelu(x @ kernel) @ kernel.T
    return x


def test_remat_for_an_accelerator_changes_no_gradient():
    def gradient(function):
        return jax.jit(jax.grad(lambda kernel: function(x, kernel).sum()))(x.T / 9)

    x = np.random.default_rng(0).normal(size=(9, 4))
    shallow = partial(deep, blocks=3)
    np.testing.assert_allclose(gradient(partial(rematerialised, shallow)), gradient(shallow), rtol=1e-4)


def test_remat_saves_memory_by_the_count_of_a_cpu_s_compiler():
    def temporaries(function):
        gradient = jax.jit(jax.grad(lambda x, kernel: function(x, kernel).sum(), argnums=1))
        return (
            gradient.lower(np.ones((999, 4)), np.ones((4, 64))).compile().memory_analysis().temp_size_in_bytes
        )

    blocks = partial(deep, blocks=8)
    assert temporaries(partial(rematerialised, blocks, on_a_cpu=True)) < 0.4 * temporaries(blocks)


def test_remat_keeps_little_for_the_backward_pass():
    def kept(function):
        backward = jax.eval_shape(
            lambda *both: jax.vjp(function, *both)[1], np.ones((999, 4)), np.ones((4, 16))
        )
        return sum(one.size for one in jax.tree.leaves(backward))

    assert kept(partial(rematerialised, deep)) < 0.05 * kept(deep)
