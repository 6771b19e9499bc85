"""Frozen blocks, a sharded state, and room for checkpoints."""

import gc
import shutil
import tempfile
import weakref
from types import SimpleNamespace

import jax
import keras
import numpy as np
import pytest

import kitlib as kit
from kitlib.config.blueprint import Blueprint
from kitlib.config.footprint import Footprint
from kitlib.engine import loop
from kitlib.engine.step import TrainingStep
from kitlib.hardware.devices import current
from kitlib.hardware.memory import GIB
from kitlib.hardware.mesh import Placement
from kitlib.store.fold import read_arrays
from kitlib.tasks.kinds import Binary
from tests.support import LINEAR, SIZE, TINY, in_cases


def nested():
    """Four blocks inside one layer."""
    blocks = [(keras.layers.Conv2D(8, 2, 2), keras.layers.BatchNormalization()) for _ in range(4)]
    inner = keras.Sequential([keras.Input((SIZE, SIZE, 3)), *sum(blocks, ())])
    return keras.Sequential([keras.Input((SIZE, SIZE, 3)), keras.layers.Rescaling(1 / 255), inner])


def torch_net():
    from torch import nn

    return nn.Sequential(*(nn.Sequential(nn.Conv2d(n, 8, 2, 2), nn.BatchNorm2d(8)) for n in (3, 8, 8, 8)))


def stop(row):
    raise InterruptedError


def step_of(config, build=TrainingStep):
    return build(Blueprint(config, Binary(("0", "1")), {}), "float32", Placement(current()))


def weights_of(run):
    return list(read_arrays(run.path / "fold_0/weights.npz", "").values())


@pytest.mark.parametrize("backbone", [nested, pytest.param(torch_net, marks=pytest.mark.slow)])
def test_frozen_blocks_stay_as_they_began_and_are_stored_once(backbone, fit, noisy, tmp_path):
    if backbone is torch_net:
        pytest.importorskip("torch")
    first = fit(config := TINY.replace(backbone=backbone, epochs=1, batch_size=16), noisy, folds=[0])
    config = config.replace(weights=first, freeze_blocks=0.5, ema=0.9, best_epoch=True, epochs=2)
    whole = fit(config, noisy, folds=[0])
    pairs = zip(weights_of(first), weights_of(whole), strict=True)
    moved = [not np.array_equal(a, b) for a, b in pairs if a.shape != (3,)]  # Without the input's scaling.
    assert not any(moved[:8]) and (moved.count(False), moved.count(True)) == (12, 14)

    with pytest.raises(InterruptedError):
        fit(config, noisy, folds=[0], out="killed", callbacks=[stop])
    checkpoint, frozen = (next(tmp_path.glob(f"killed/fold_0/{name}*")) for name in ("checkpoint", "frozen"))
    sizes = [[one.size for one in read_arrays(file, "").values()] for file in (checkpoint, frozen)]
    assert [one.count(2 * 2 * 3 * 8) for one in sizes] == [0, 1]  # The first kernel.
    resumed = fit(config, noisy, folds=[0], out="elsewhere", resume_from=tmp_path / "killed")
    assert resumed.oof.equals(whole.oof) and not list(tmp_path.glob("elsewhere/*/frozen*"))


@pytest.mark.slow
def test_the_backward_pass_stops_above_the_frozen_blocks(simulate):
    simulate(1)
    config = TINY.replace(backbone="resnet18", weights=None, size=32)
    steps = (step_of(config.replace(freeze_blocks=one), TrainingStep.of_shapes) for one in (0, 0.75))
    free, frozen = (step.lower().cost_analysis()["flops"] for step in steps)
    assert frozen < 0.7 * free


def test_a_device_holds_under_a_fifth_of_a_sharded_state(simulate):
    simulate(8)
    step = step_of(TINY.replace(shard=True, ema=0.9))
    leaves = jax.tree.leaves(step.prediction.place(step.initial_state()))
    held = sum(one.addressable_data(7).nbytes for one in leaves)
    assert held < sum(one.nbytes for one in leaves) / 5
    footprint = step.footprint(8)
    assert footprint.on_a_device(footprint.state) == held


@pytest.mark.slow
def test_sharding_changes_only_rounding_and_checkpoints_know_no_layout(fit, noisy, simulate, capsys):
    def run(devices, shard, out=None, **options):
        simulate(devices)
        sizes = {"batch_size": 16 // devices, "micro_batch_size": 8 // devices}
        return fit(config.replace(shard=shard, **sizes), cases, folds=[0], out=out, **options)

    cases = in_cases(noisy)
    config = TINY.replace(optimizer="sgd", ema=0.9, remat=True, freeze_blocks=0.25, fuse="attention")
    plain, sharded = run(1, False), run(8, True)
    np.testing.assert_allclose(sharded.oof["pred"], plain.oof["pred"], atol=1e-5)
    with pytest.warns(kit.KitWarning, match="trained on"):
        predicted = sharded.predict(cases, folds=[0]).set_index("case")["pred"]
    own = cases.table.frame.set_index("image_name")["case"][sharded.oof["image_name"]]
    np.testing.assert_allclose(predicted[own], sharded.oof["pred"], atol=1e-5)
    for begun, ended in [((8, True), (8, True)), ((8, True), (1, False)), ((1, False), (8, True))]:
        with pytest.raises(InterruptedError):
            run(*begun, out=(out := f"{begun}{ended}"), callbacks=[stop])
        resumed = run(*ended, out=out)
        assert "Resuming after epoch 1" in capsys.readouterr().out
        np.testing.assert_allclose(resumed.oof["pred"], sharded.oof["pred"], atol=1e-5 * (begun != ended))


def test_sharding_goes_with_several_cores_to_a_replica(fit, noisy, simulate):
    config = TINY.replace(optimizer="sgd", epochs=1, batch_size=16)
    plain = fit(config, noisy, folds=[0])
    simulate(8, cores_per_replica=2)
    sharded = fit(config.replace(shard=True, batch_size=4), noisy, folds=[0])
    np.testing.assert_allclose(sharded.oof["pred"], plain.oof["pred"], atol=1e-5)


def test_the_host_lets_go_of_one_copy_before_it_takes_the_next(fit, train, monkeypatch):
    copies, alive = [], []

    def to_host(arrays):
        host = jax.tree.map(np.array, arrays)
        if isinstance(host, loop.TrainState):
            gc.collect()
            alive.append(sum(one() is not None for one in copies))
            copies.append(weakref.ref(host.weights[0][0]))
        return host

    monkeypatch.setattr(loop, "to_host", to_host)
    fit(LINEAR.replace(shard=True, epochs=4), train, folds=[0])
    assert alive == [0] * 4


def test_checkpoints_go_where_they_fit(fit, train, tmp_path, monkeypatch, capsys):
    def free(in_out, on_scratch):
        usage = lambda path: SimpleNamespace(free=on_scratch if path == scratch else in_out)  # noqa: E731
        monkeypatch.setattr(shutil, "disk_usage", usage)

    def late(row):
        if row["epoch"] == 2:
            raise InterruptedError

    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    config = LINEAR.replace(epochs=3)  # Its weights take 16 bytes, and a checkpoint 56.
    whole = fit(config, train, folds=[0])
    free(100, 100)
    with pytest.raises(kit.KitError, match=r"two checkpoints .* Free some room"):
        fit(config, train, folds=[0], out="run")
    assert not (tmp_path / "run/fold_0").exists()
    free(150, 0)
    with pytest.raises(InterruptedError):
        fit(config, train, folds=[0], out="one", callbacks=[late])
    assert len(list(tmp_path.glob("one/fold_0/checkpoint*"))) == 1
    free(100, 1000)
    with pytest.raises(InterruptedError):
        fit(config, train, folds=[0], out="run", callbacks=[late])
    assert len(list(scratch.rglob("checkpoint_*"))) == 1 and not list(tmp_path.glob("run/*/checkpoint*"))
    assert "the fold in progress starts again" in capsys.readouterr().out
    assert fit(config, train, folds=[0], out="run").oof.equals(whole.oof)
    assert "Resuming after epoch 2" in capsys.readouterr().out and not list(scratch.rglob("checkpoint_*"))


def test_a_model_that_a_device_cannot_hold_is_refused_before_training(fit, train, simulate, monkeypatch):
    simulate(8)
    monkeypatch.setattr(loop, "device_memory", lambda: 500_000)
    with pytest.raises(kit.KitError, match=r"does not fit.*Use shard=True"):
        fit(TINY, train, callbacks=[stop])


@pytest.mark.parametrize(
    ("billions", "devices", "named", "unnamed"),
    [(1, 8, "shard=True", "remat"), (1, 1, "freeze_blocks", "shard"), (0.8, 1, "remat=True", "shard")],
)
def test_the_remedies_are_those_that_would_help(billions, devices, named, unnamed):
    weights = [jax.ShapeDtypeStruct((int(billions * 1000), 10**6), np.float32)]
    objection = Footprint(TINY.replace(remat=False), devices, weights * 4, weights, weights).objection(
        16 * GIB, 2 * GIB
    )
    assert named in objection and unnamed not in objection
