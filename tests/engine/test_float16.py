"""float16 learns what float32 learns, survives an overflow, and gives no output that is not finite."""

import re
from dataclasses import replace

import jax
import numpy as np
import pytest

import kitlib as kit
from kitlib.engine import inference, loss_scale
from kitlib.engine.loss_scale import LossScale
from kitlib.engine.step import TrainingStep
from kitlib.hardware import devices
from kitlib.hardware.mesh import to_host
from kitlib.inputs.examples import Examples
from kitlib.store.fold import FoldFolder
from tests.support import LINEAR, SIZE, TINY

HALF = LINEAR.replace(precision="float16")


def stop(row):
    raise InterruptedError


def overflowing():
    """The colour, by way of numbers beyond float16. The pool stops the compiler from joining the factors."""
    import keras

    layers = keras.layers
    scalings = [layers.Rescaling(1000.0), layers.MaxPooling2D(), layers.Rescaling(1 / 64_000, -2)]
    return keras.Sequential([keras.Input((SIZE, SIZE, 3)), *scalings, layers.GlobalAveragePooling2D()])


def with_a_convolution():
    import keras

    layers = keras.layers
    trained = [layers.Conv2D(4, 1), layers.BatchNormalization(momentum=0.5)]
    return keras.Sequential([keras.Input((SIZE, SIZE, 3)), layers.Rescaling(1 / 64, -2), *trained])


def small_transformer():
    from timm.models import VisionTransformer

    return VisionTransformer(SIZE, 4, num_classes=0, embed_dim=16, depth=2, num_heads=2)


@pytest.mark.slow
@pytest.mark.program
@pytest.mark.parametrize("backbone", ["tiny", small_transformer])
def test_it_scores_as_float32_does(backbone, fit, noisy):
    if callable(backbone):
        pytest.importorskip("timm")
    config = TINY.replace(backbone=backbone, batch_size=8, epochs=6, learning_rate=2e-3)
    half, whole = (fit(config.replace(precision=name), noisy, folds=[0]) for name in ("float16", "float32"))
    assert whole.score > 0.9 and half.score == pytest.approx(whole.score, abs=0.01)
    assert 0 < np.abs(half.oof["pred"] - whole.oof["pred"]).max() < 0.05
    assert half.history["loss"].iloc[-1] == pytest.approx(whole.history["loss"].iloc[-1], rel=0.2)
    assert "skipped_steps" in half.history and "skipped_steps" not in whole.history


def test_the_scale_halves_at_an_overflow_and_doubles_after_a_good_stretch():
    def after(is_finite, *before):
        return [float(value) for value in LossScale(*map(np.array, before)).after(np.array(is_finite))]

    assert after(False, 8.0, 499, 3) == [4, 0, 4]
    assert after(True, 8.0, 498, 3) == [8, 499, 3]
    assert after(True, 8.0, 499, 3) == [16, 0, 3]
    assert after(True, 2.0**24, 499, 3) == [2**24, 0, 3]


STEPPED = HALF.replace(backbone=with_a_convolution, optimizer="sgd", ema=0.9, learning_rate=0.02)


def test_the_scale_changes_no_update_and_a_step_that_overflows_changes_no_number(train, simulate):
    simulate(1)
    step = TrainingStep.on_this_machine(Examples(STEPPED, train).blueprint(STEPPED))
    random = np.random.default_rng(0)
    shapes = step.prediction.batch_shapes(step.heads)
    batch = jax.tree.map(lambda shape: np.ones(shape.shape, shape.dtype), shapes)
    batch["images"] = random.integers(0, 255, shapes["images"].shape, np.uint8)
    first = step.initial_state()

    def after(factor):
        state = replace(first, loss_scale=first.loss_scale._replace(factor=np.array(factor, np.float32)))
        rate = step.placement.place(np.array(0.1, np.float32))
        state, loss = to_host(step.compiled(step.placement.place(state), step.placement.split(batch), rate))
        values = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves([state.weights, state.average])])
        return values, loss, state

    before = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves([first.weights, first.average])])
    low, low_loss, _ = after(16)
    high, high_loss, _ = after(1024)
    assert np.abs(low - before).max() > 0.01 and low_loss == high_loss
    np.testing.assert_allclose(low, high, atol=1e-4)
    skipped, _, state = after(2.0**30)
    assert (skipped == before).all() and all(np.isfinite(leaf).all() for leaf in state.optimizer)
    assert tuple(state.loss_scale) == (2.0**29, 0, 1) and state.optimizer[step.updater.count_index] == 1


def test_a_run_recovers_from_overflows_and_resumes_with_its_scale(fit, train, monkeypatch, capsys):
    monkeypatch.setattr(loss_scale, "_FIRST", 2.0**26)  # More halvings than the first epoch has steps.
    config = STEPPED.replace(epochs=5)
    whole = fit(config, train, folds=[0])
    skipped = whole.history["skipped_steps"].tolist()
    assert skipped[0] == 6 and 0 < skipped[1] < 6 and skipped[-1] == 0 and whole.score > 0.9
    assert whole.history["step"].tolist() == [6, 12, 18, 24, 30]
    assert "6 step(s) skipped for overflow" in capsys.readouterr().out
    with pytest.raises(InterruptedError):
        fit(config, train, folds=[0], out="run", callbacks=[stop])
    resumed = fit(config, train, folds=[0], out="run")
    assert "Resuming after epoch 1" in capsys.readouterr().out
    assert resumed.history["skipped_steps"].tolist() == skipped and resumed.oof.equals(whole.oof)


@pytest.mark.parametrize("epoch_size", [16, 800])
def test_a_model_that_always_overflows_is_stopped_with_the_remedy(epoch_size, fit, train):
    with pytest.raises(kit.KitError, match=r'keep overflowing float16.*precision="float32"'):
        fit(HALF.replace(backbone=overflowing, epoch_size=epoch_size), train, folds=[0])


def test_images_that_overflow_are_predicted_and_embedded_in_float32(fit, train, test):
    config = LINEAR.replace(backbone=overflowing)
    run = fit(config, train, test, folds=[0])
    with pytest.warns(kit.KitWarning, match="again in float32"):
        predicted = run.predict(test, folds=[0], precision="float16")
    np.testing.assert_allclose(predicted["pred"], run.test["pred"], atol=1e-6)
    with pytest.warns(kit.KitWarning, match="again in float32"):
        assert kit.embed(config.replace(precision="float16"), test).equals(kit.embed(config, test))


def test_an_infinite_logit_is_refused_though_its_probability_would_be_finite(fit, train, test, monkeypatch):
    run = fit(LINEAR, train, folds=[0])
    stored = FoldFolder.weights
    monkeypatch.setattr(FoldFolder, "weights", lambda fold: [stored(fold)[0], np.full(1, np.inf, "float32")])
    with pytest.raises(kit.KitError, match=r"outputs for test_0000.* infinite or NaN"):
        run.predict(test, folds=[0])


def test_a_run_predicts_in_its_own_precision_where_the_device_has_that(fit, train, monkeypatch):
    run = fit(LINEAR.replace(precision="bfloat16"), train, folds=[0])
    for has, used in ((("float16", "float32"), "float32"), (("bfloat16", "float32"), "bfloat16")):
        monkeypatch.setattr(inference, "precisions_of", lambda hardware, has=has: has)
        assert run.model(0).layers[1].layers[-1].compute_dtype == used


@pytest.mark.parametrize(("capability", "half"), [(7, "f16"), (8, "bf16")])
def test_by_default_a_gpu_s_convolutions_are_in_half_precision(
    capability, half, train, simulate, monkeypatch
):
    simulate(2)
    monkeypatch.setattr(devices, "compute_capability", lambda device: capability)
    step = TrainingStep.on_this_machine(Examples(TINY, train).blueprint(TINY))
    for lowered in (step.lower(platform="cuda"), step.prediction.lower(platform="cuda")):
        types = re.findall(r"stablehlo\.convolution.*x(\w+)>, tensor<[\dx]+(\w+)>\)", lowered.as_text())
        assert len(types) >= 4 and set(types) == {(half, half)}
