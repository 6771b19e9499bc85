"""A step is fitted to the device before it runs, by the compiler's own count."""

import math
import re

import jax
import numpy as np
import pytest

import kitlib as kit
from kitlib.engine.compile_cache import compile_once
from kitlib.engine.memory.fitting import Attempt, attempt, fitted_prediction, fitted_training
from kitlib.engine.step import TrainingStep
from kitlib.hardware import memory
from kitlib.hardware.memory import GIB, bytes_taken
from kitlib.inputs.examples import Examples
from tests.support import SIZE, TINY


def wide():
    """Its activations are far larger than its weights."""
    import keras

    layers = [keras.layers.Conv2D(32, 1, activation="tanh") for _ in range(3)]
    return keras.Sequential([keras.Input((SIZE, SIZE, 3)), keras.layers.Rescaling(1 / 64, -2), *layers])


WIDE = TINY.replace(backbone=wide, batch_size=24, epochs=1, optimizer="sgd")


@pytest.fixture
def limit(monkeypatch):
    return lambda size: monkeypatch.setattr(memory, "device_memory", lambda: size)


def planned(config):
    """With a state of 2 GiB, and 1 GiB an image or a quarter of that with remat."""

    def attempt_with(remat, micro_batch):
        return Attempt((remat, micro_batch), (2 + micro_batch / (4 if remat else 1)) * GIB)

    first = attempt_with(config.remat is True, config.micro_batch_size or config.batch_size)
    return fitted_training(first, attempt_with, config, 2 * GIB)


@pytest.mark.parametrize(
    ("gibibytes", "remat", "used"),
    [(None, "auto", False), (40, "auto", False), (35, "auto", True), (10, "auto", True), (35, False, False)],
)
def test_remat_is_turned_on_only_where_room_is_short(gibibytes, remat, used, limit):
    limit(gibibytes and gibibytes * GIB)
    assert planned(kit.Config(remat=remat)) == (used, 32)


@pytest.mark.parametrize(
    ("gibibytes", "remat", "message"),
    [
        (11, False, "34.00 GiB of each device's 11.00 GiB. Set remat=True: the step then takes 10.00 GiB"),
        (5, "auto", "10.00 GiB of each device's 5.00 GiB. Set micro_batch_size=8: .* 4.00 GiB"),
        (5, False, "Set remat=True and micro_batch_size=8"),
        (2, True, "micro_batch_size=1, it takes 2.25 GiB .* smaller size"),
    ],
)
def test_a_refusal_has_the_sizes_and_a_setting_that_fits(gibibytes, remat, message, limit):
    limit(gibibytes * GIB)
    with pytest.raises(kit.KitError, match=message):
        planned(kit.Config(remat=remat))


def test_prediction_leaves_room_for_what_else_the_device_holds(limit, monkeypatch):
    def at_a_time(beside):
        def attempt_with(images):
            return Attempt(images, (1 + images) * GIB)

        return fitted_prediction(attempt_with(24), attempt_with, 24, GIB, beside * GIB)

    limit(30 * GIB)
    assert [at_a_time(beside) for beside in (0, 10, 20, 28)] == [24, 12, 6, 1]
    monkeypatch.setattr(memory, "in_use", lambda: 20 * GIB)
    assert at_a_time(0) == 6
    with pytest.raises(kit.KitError, match=r"one image at a time takes 2\.00 GiB"):
        at_a_time(29)


@pytest.mark.parametrize(("said", "needed"), [("Used 20.50G of 15.75G hbm.", 20.5 * GIB), ("", math.inf)])
def test_a_compiler_s_refusal_is_a_step_that_does_not_fit(said, needed, limit, simulate, monkeypatch):
    def refuse(lowered):
        raise jax.errors.JaxRuntimeError(f"RESOURCE_EXHAUSTED: {said}")

    limit(16 * GIB)
    monkeypatch.setattr(jax.stages.Lowered, "compile", refuse)
    assert attempt(jax.jit(lambda x: x * 29).lower(1.0), simulate(1)) == (None, needed)


def test_a_run_that_does_not_fit_is_refused_untrained_and_its_remedy_works(fit, noisy, limit, tmp_path):
    step = TrainingStep.on_this_machine(Examples(WIDE, noisy).blueprint(WIDE))
    limit(bytes_taken(step.compiled) // 5)
    with pytest.raises(kit.KitError, match="batch_size=24 at 16 px does not fit") as caught:
        fit(WIDE, noisy, folds=[0], out="run")
    assert not list(tmp_path.glob("run/fold_*"))
    micro_batch = int(re.search(r"Set micro_batch_size=(\d+)", str(caught.value))[1])
    fitted = fit(WIDE.replace(micro_batch_size=micro_batch), noisy, folds=[0], out="run")
    limit(None)
    np.testing.assert_allclose(fitted.oof["pred"], fit(WIDE, noisy, folds=[0]).oof["pred"], atol=1e-5)


def test_embedding_takes_fewer_images_at_a_time_and_keeps_their_order(noisy, simulate, limit):
    from kitlib.runs.probing.frozen import embedder_of

    simulate(2)
    config = TINY.replace(size=64, batch_size=24, tta=2)
    expected = kit.embed(config, noisy)
    whole = bytes_taken(embedder_of(config)._step.compiled)
    limit(0.6 * whole)
    assert bytes_taken(embedder_of(config)._step.compiled) <= 0.6 * whole
    np.testing.assert_allclose(kit.embed(config, noisy).iloc[:, 1:], expected.iloc[:, 1:], atol=1e-6)


@pytest.mark.parametrize("name", ["python_cpu_", "python_gpu_"])
def test_steps_that_call_python_are_never_shared(name, simulate, monkeypatch):
    hardware = simulate(1)
    text = jax.stages.Lowered.as_text
    monkeypatch.setattr(jax.stages.Lowered, "as_text", lambda self: text(self).replace("python_cpu_", name))
    ones = np.ones(3, np.float32)
    for factor in (2, 3):
        step = jax.jit(lambda x, factor=factor: jax.pure_callback(lambda x: x * factor, x, x))
        assert compile_once(step.lower(ones), hardware)(ones)[0] == factor
