"""Each test slows one stage far beyond all others, so that the verdict does not depend on the machine."""

import time

import pytest

import kitlib as kit
from kitlib._optional import tensorflow
from tests.support import LINEAR


def slow_augmentation(image, seed):
    tf = tensorflow()
    return tf.numpy_function(lambda pixels: time.sleep(0.06) or pixels, [image], tf.uint8)


@pytest.fixture
def slow_step(monkeypatch):
    import jax

    call = jax.stages.Compiled.__call__
    monkeypatch.setattr(
        jax.stages.Compiled, "__call__", lambda *arguments: time.sleep(0.2) or call(*arguments)
    )


def test_a_slow_pipeline_is_blamed(train, simulate, capsys):
    simulate(1)
    speeds = kit.diagnose(LINEAR.replace(augment=slow_augmentation), train, batches=6)
    assert list(speeds.index) == ["read", "decode", "augment", "input", "transfer", "compute"]
    assert (
        speeds.attrs["bottleneck"] == "input" and speeds[["read", "decode", "augment"]].idxmin() == "augment"
    )
    assert "The bottleneck is input" in capsys.readouterr().out


def test_a_slow_step_is_blamed(train, simulate, slow_step):
    simulate(1)
    assert kit.diagnose(LINEAR, train, batches=3).attrs["bottleneck"] == "compute"


def test_training_warns_when_it_waits_for_input(fit, train, monkeypatch):
    from kitlib.inputs.batches import TrainingBatches

    inputs = TrainingBatches.inputs
    monkeypatch.setattr(TrainingBatches, "inputs", lambda *arguments: time.sleep(0.4) or inputs(*arguments))
    with pytest.warns(kit.KitWarning, match="Input is the bottleneck.*Write the records at the size"):
        run = fit(LINEAR.replace(epochs=1), train, folds=[0])
    assert run.history["input_wait"][0] > 0.5


@pytest.mark.filterwarnings("error::kitlib.KitWarning")
def test_training_does_not_blame_input_for_a_slow_step(fit, train, slow_step):
    epoch = fit(LINEAR.replace(epochs=1), train, folds=[0]).history.iloc[0]
    assert epoch["input_wait"] < 0.25 and epoch["images_per_second"] == pytest.approx(48 / epoch["seconds"])
