import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import kitlib as kit
from kitlib.hardware import devices as hardware, machine
from kitlib.hardware.mesh import Placement, to_host


@pytest.fixture(autouse=True)
def plain_machine(monkeypatch, tmp_path, simulate):
    for name in ("KAGGLE_KERNEL_RUN_TYPE", "COLAB_RELEASE_TAG"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(machine, "PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(machine, "PROC", tmp_path / "proc")


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def plug_in(slot, vendor, device):
    write(machine.PCI_DEVICES / slot / "vendor", f"{vendor}\n")
    write(machine.PCI_DEVICES / slot / "device", f"{device}\n")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ([], "local"),
        (["COLAB_RELEASE_TAG"], "colab"),
        (["KAGGLE_KERNEL_RUN_TYPE"], "kaggle"),
        (["KAGGLE_KERNEL_RUN_TYPE", "COLAB_RELEASE_TAG"], "kaggle"),
    ],
)
def test_the_platform(monkeypatch, variables, expected):
    for name in variables:
        monkeypatch.setenv(name, "x")
    assert kit.setup().platform == expected


def test_setup_prints_one_line_and_can_be_repeated(capsys):
    first = kit.setup(simulate=8)
    assert capsys.readouterr().out == "local: 8 simulated CPU devices, float32, REPLICAS = 8\n"
    assert (first.accelerator, first.use_tpu, first.replicas, first.topology) == ("cpu", False, 8, (8,))
    assert kit.setup(simulate=8) == first


def test_cores_per_replica_groups_neighbours():
    split = kit.setup(simulate=8, cores_per_replica=2)
    assert (split.replicas, split.device_assignment) == (4, ((0, 1), (2, 3), (4, 5), (6, 7)))
    with pytest.raises(kit.KitError, match="Choose from: 1, 2, 4, 8"):
        kit.setup(simulate=8, cores_per_replica=3)


def test_a_tpu_gets_bfloat16():
    chips = [
        SimpleNamespace(
            id=n, process_index=0, platform="tpu", device_kind="TPU v5 lite", coords=(n % 2, n // 2, 0)
        )
        for n in range(8)
    ]
    found = hardware.arrange(chips, 1)
    assert (found.use_tpu, found.topology) == (True, (2, 4, 1))
    assert str(found) == "local: 8 × TPU v5 lite, bfloat16, REPLICAS = 8"


def test_a_required_tpu_that_is_missing_says_where_to_choose_it(monkeypatch):
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    with pytest.raises(kit.KitError, match=r"A TPU is required.*Settings > Accelerator"):
        kit.setup(require="tpu")


def test_a_tpu_that_jax_cannot_use_is_an_error_and_googles_network_card_is_not():
    plug_in("0000:00:04.0", "0x1ae0", "0x0042")
    assert kit.setup().accelerator == "cpu"
    plug_in("0000:00:05.0", "0x1ae0", "0x0063")
    with pytest.raises(kit.KitError, match=r"1 TPU chip.*jax\[tpu\]"):
        kit.setup()


def test_a_gpu_that_jax_cannot_use_is_a_warning():
    write(machine.PROC / "driver/nvidia/gpus/0000:00:04.0/information", "")
    with pytest.warns(kit.KitWarning, match="cuda"):
        kit.setup()


def test_keras_on_another_backend_is_refused(monkeypatch):
    keras = SimpleNamespace(backend=SimpleNamespace(backend=lambda: "tensorflow"))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "keras", keras)
        with pytest.raises(kit.KitError, match=r"tensorflow backend.*Restart the kernel"):
            kit.setup()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"simulate": 16}, "came too late"),
        ({"simulate": 0}, "whole number"),
        ({"simulate": 8, "require": "tpu"}, "Drop one"),
        ({"require": "TPU!"}, "Choose from"),
        ({"hosts": 2}, "do not describe a cluster"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(kit.KitError, match=message):
        kit.setup(**options)


@pytest.mark.parametrize(
    ("variable", "seconds"), [("KAGGLE_KERNEL_RUN_TYPE", 900), ("COLAB_RELEASE_TAG", 900), ("X", 200)]
)
def test_hours_count_from_the_machines_start_on_a_platform_and_else_from_the_processs(
    monkeypatch, variable, seconds
):
    monkeypatch.setenv(variable, "x")
    write(machine.PROC / "uptime", "1000.0 5.0")
    for process, started in (("1", 100), ("self", 800)):
        write(
            machine.PROC / process / "stat", f"1 (a) b) S {'0 ' * 18}{started * os.sysconf('SC_CLK_TCK')} 0"
        )
    assert machine.seconds_used() == seconds


def test_memory_and_cores_keep_within_every_container_around_the_process(tmp_path, monkeypatch):
    files = {
        "proc/meminfo": "MemAvailable: 400000000 kB",
        "proc/self/statm": "0 0",
        "proc/self/cgroup": "0::/pod/kernel",
        "cgroup/pod/kernel/memory.max": "max",
        "cgroup/pod/memory.max": "5000000",
        "cgroup/pod/cpu.max": "50000 100000",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "PROC", tmp_path / "proc")
    monkeypatch.setattr(machine, "CGROUP", tmp_path / "cgroup")
    assert (machine.available_memory(), machine.cores()) == (5_000_000, 1)


def test_numpy_integers_are_whole_numbers(simulate):
    assert simulate(np.int64(8), cores_per_replica=np.int32(2)).replicas == 4


def test_a_step_that_overwrites_its_state_leaves_the_hosts_arrays_alone(simulate):
    """A CPU device shares aligned memory with the host, and the checkpoint is written from it."""
    import jax

    placement, memory = Placement(simulate(2)), np.zeros(4064, np.uint8)
    first = np.ndarray(1000, np.float32, memory, -memory.ctypes.data % 64)
    step = jax.jit(lambda state: state + 1, donate_argnums=0)
    saved = to_host(state := step(placement.place(first)))
    assert to_host(step(step(state)))[0] == 3 and (saved == 1).all() and not first.any()
