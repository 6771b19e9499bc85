"""Running out of memory names its remedy, wherever it happens."""

import errno
import itertools
import os
from functools import partial

import jax
import pytest

import kitlib as kit
from kitlib.hardware.memory import explaining_memory
from kitlib.hardware.mesh import Placement
from tests.support import LINEAR

EXHAUSTED = "RESOURCE_EXHAUSTED: Error allocating device buffer: Attempting to allocate 1.2G."


def failing(monkeypatch, owner, name, error, after=0):
    original, calls = getattr(owner, name), itertools.count()

    def call(*arguments, **options):
        if next(calls) >= after:
            raise error
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, call)


@pytest.mark.parametrize(
    ("owner", "name", "error", "after", "message"),
    [
        (jax.stages.Compiled, "__call__", ValueError(EXHAUSTED), 7, "device's memory.*remat=True"),
        (Placement, "place", jax.errors.JaxRuntimeError(EXHAUSTED), 0, "device's memory.*remat=True"),
        (
            Placement,
            "split",
            MemoryError(),
            2,
            "host's memory.*smaller batch_size",
        ),  # In a thread.
    ],
)
def test_in_training(fit, train, monkeypatch, owner, name, error, after, message):
    failing(monkeypatch, owner, name, error, after)
    with pytest.raises(kit.KitError, match=message) as caught:
        fit(LINEAR, train, folds=[0])
    assert caught.value.__cause__ is error


def test_in_prediction(fit, train, test, monkeypatch):
    run = fit(LINEAR, train, folds=[0])
    model = run.model(0)
    failing(monkeypatch, Placement, "place", ValueError(EXHAUSTED))
    for call in (run.predict, partial(run.embed, fold=0), partial(kit.predict, model)):
        with pytest.raises(kit.KitError, match=r"Prediction does not fit.*fewer folds"):
            call(test)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(Placement, "place"), (jax.stages.Lowered, "as_text"), (jax.stages.Compiled, "__call__")],
)
def test_in_embedding(owner, name, simulate, train, monkeypatch, tmp_path):
    simulate(1)
    failing(monkeypatch, owner, name, ValueError(EXHAUSTED))
    for call in (kit.embed, partial(kit.probe, out=tmp_path / "probe")):
        with pytest.raises(kit.KitError, match=r"Embedding does not fit.*Lower batch_size"):
            call(LINEAR, train)


def test_other_errors_pass_unchanged():
    with pytest.raises(kit.KitError, match="host's memory"), explaining_memory("Training"):
        raise kit.KitError("It could not be read.") from OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
    for error in (ValueError("Shapes differ."), OSError(errno.ENOSPC, "No space"), kit.KitError(EXHAUSTED)):
        with pytest.raises(type(error)) as caught, explaining_memory("Training"):
            raise error
        assert caught.value is error
