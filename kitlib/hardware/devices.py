"""Finding the accelerator, and arranging its devices into replicas."""

import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kitlib._arguments import check_choice, whole_number
from kitlib._errors import KitError, warn
from kitlib._optional import prefer_jax_backend, tensorflow
from kitlib.hardware import hosts as several_hosts, machine

_WHERE_TO_CHOOSE = {
    "kaggle": "Choose it under Settings > Accelerator, then restart the session: one can start without it.",
    "colab": "Choose it under Runtime > Change runtime type.",
    "local": "Run on a machine that has one, or leave out `require`.",
}
KERAS_POLICIES = {"float32": "float32", "bfloat16": "mixed_bfloat16", "float16": "mixed_float16"}


@dataclass(frozen=True)
class Hardware:
    """What `setup` found.

    Attributes:
        platform: "kaggle", "colab" or "local".
        accelerator: "tpu", "gpu" or "cpu". `use_tpu` follows from it, and `precision` is its quickest.
        replicas: REPLICAS, the number of copies of the model that share a batch.
        cores_per_replica: The devices that each image is split over.
        topology: The shape of the chips' grid.
        device_assignment: The device ids of each replica.
        hosts: The number of machines.

    >>> print(kit.setup(simulate=8).precision)
    local: 8 simulated CPU devices, float32, REPLICAS = 8
    float32
    """

    platform: str
    accelerator: str
    replicas: int
    cores_per_replica: int
    topology: tuple[int, ...]
    device_assignment: tuple[tuple[int, ...], ...]
    hosts: int
    _devices: tuple[Any, ...] = field(repr=False, compare=False)

    @property
    def use_tpu(self) -> bool:
        return self.accelerator == "tpu"

    @property
    def precision(self) -> str:
        return precisions_of(self)[0]

    def __str__(self) -> str:
        count = len(self._devices)
        devices = f"{count} × {device_kind(self)}"
        if self.accelerator == "cpu":
            devices = f"{count} simulated CPU devices" if count > 1 else "CPU"
        hosts = f" on {self.hosts} hosts" if self.hosts > 1 else ""
        split = f" of {self.cores_per_replica} devices each" if self.cores_per_replica > 1 else ""
        return f"{self.platform}: {devices}{hosts}, {self.precision}, REPLICAS = {self.replicas}{split}"


_current: Hardware | None = None
once_keras_is_loaded: list[Callable[[], object]] = []  # What higher packages want `setup` to do.


def setup(
    require: str | None = None,
    simulate: int | None = None,
    cores_per_replica: int = 1,
    *,
    hosts: int | str | None = None,
    host: int | None = None,
    coordinator: str | None = None,
) -> Hardware:
    """Find the TPU, GPU or CPU, and point Keras at all its devices.

    Args:
        require: "tpu", "gpu" or "cpu" raises on any other, and "accelerator" on a CPU.
        simulate: Make this many devices on the CPU.
        cores_per_replica: Split each image over this many devices.
        hosts: To join several hosts: "auto" on a TPU pod slice, or else their number.
        host: This one's index among them.
        coordinator: The first one's "address:port".

    Returns:
        The Hardware, whose `replicas` is REPLICAS.

    >>> setup(simulate=8).replicas
    local: 8 simulated CPU devices, float32, REPLICAS = 8
    8
    """
    global _current
    check_choice("require", require, (None, "tpu", "gpu", "cpu", "accelerator"))
    simulate = None if simulate is None else whole_number("simulate", simulate, 1, 256)
    cores_per_replica = whole_number("cores_per_replica", cores_per_replica, 1, 256)
    if simulate and require in ("tpu", "gpu", "accelerator"):
        raise KitError(f"{simulate=} runs on the CPU, and {require=} forbids that. Drop one.")
    _check_keras_backend()
    _keep_libtpu_offline(hosts)
    if simulate:
        _ask_for_cpu_devices(simulate)
    several_hosts.join(hosts, host, coordinator)
    hardware = arrange(_simulated_devices(simulate) if simulate else _real_devices(), cores_per_replica)
    if require == "accelerator" and hardware.accelerator == "cpu":
        choose = "" if hardware.platform == "local" else f"{_WHERE_TO_CHOOSE[hardware.platform]} "
        raise KitError(
            "There is no TPU or GPU here, and a real recipe would take days on a CPU. "
            f'{choose}To use the CPU on purpose, set REQUIRE = "cpu".'
        )
    if require not in (None, "accelerator", hardware.accelerator):
        raise KitError(
            f"A {str(require).upper()} is required, but JAX runs on a {hardware.accelerator.upper()} here. "
            + _WHERE_TO_CHOOSE[hardware.platform]
        )
    configure_keras(hardware)
    for action in once_keras_is_loaded:
        action()
    _current = hardware
    several_hosts.say(str(hardware))
    return hardware


def device_kind(hardware: Hardware) -> str:
    return str(hardware._devices[0].device_kind)


def compute_capability(device: Any) -> int:
    """The generation of an NVIDIA GPU, such as 7 for a T4. It is 0 for any other device."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return int(major) if major.isdigit() else 0


def precisions_of(hardware: Hardware) -> tuple[str, ...]:
    """Those that the devices have circuits for, with the quickest first."""
    if hardware.use_tpu:
        return "bfloat16", "float32"
    capability = min(map(compute_capability, hardware._devices))
    if capability >= 8:
        return "bfloat16", "float16", "float32"
    return ("float16", "float32") if capability == 7 else ("float32",)


def current() -> Hardware:
    return _current or setup()


def arrange(devices: Sequence[Any], cores_per_replica: int) -> Hardware:
    """Group neighbouring devices of one host into replicas."""
    devices = sorted(devices, key=lambda device: (device.process_index, device.id))
    hosts = len({device.process_index for device in devices})
    check_cores(cores_per_replica, len(devices) // hosts)
    ids = np.reshape([device.id for device in devices], (-1, cores_per_replica))
    coordinates = [getattr(device, "coords", (index,)) for index, device in enumerate(devices)]
    grid = zip(*coordinates, strict=True)
    return Hardware(
        platform=machine.platform(),
        accelerator=devices[0].platform,
        replicas=len(ids),
        cores_per_replica=cores_per_replica,
        topology=tuple(len(set(axis)) for axis in grid),
        device_assignment=tuple(map(tuple, ids.tolist())),
        hosts=hosts,
        _devices=tuple(devices),
    )


def check_cores(cores_per_replica: int, per_host: int) -> None:
    divisors = [cores for cores in range(1, per_host + 1) if per_host % cores == 0]
    check_choice("cores_per_replica", cores_per_replica, divisors)


def configure_keras(hardware: Hardware) -> None:
    """Set Keras up for the user's own models.

    The kit's steps rely on none of this, since clear_session() drops it.
    """
    import keras

    keras.config.set_dtype_policy(KERAS_POLICIES[hardware.precision])
    distribute_keras(hardware)
    if hardware.accelerator == "gpu" and importlib.util.find_spec("tensorflow"):
        tensorflow()


def distribute_keras(hardware: Hardware) -> None:
    import keras

    # A model of the user's own is not split, so it runs on one device of each replica.
    devices = list(hardware._devices[:: hardware.cores_per_replica])
    parallel = keras.distribution.DataParallel(devices=devices) if len(devices) > 1 else None
    keras.distribution.set_distribution(parallel)


def _check_keras_backend() -> None:
    prefer_jax_backend()
    if "keras" not in sys.modules:
        return
    backend = sys.modules["keras"].backend.backend()
    if backend != "jax":
        raise KitError(
            f"Keras was already imported on the {backend} backend, and kitlib needs JAX to reach a TPU. "
            "Restart the kernel and call kit.setup() before importing keras or tensorflow, "
            'or first set os.environ["KERAS_BACKEND"] = "jax".'
        )


def _keep_libtpu_offline(hosts: int | str | None) -> None:
    # libtpu asks the cloud metadata server what it runs on, which can hang. Only chips
    # that the environment does not describe (a plain Cloud TPU VM) need the answer.
    if hosts != "auto" and (not machine.tpu_chips() or "TPU_ACCELERATOR_TYPE" in os.environ):
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")


def _ask_for_cpu_devices(count: int) -> None:
    import jax

    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError:
        return  # JAX has started, and may still have enough.
    jax.config.update("jax_platforms", "cpu")


def _simulated_devices(count: int) -> list[Any]:
    import jax

    devices = jax.devices("cpu")
    if len(devices) < count * jax.process_count():
        raise KitError(
            f"simulate={count} came too late: JAX has started with {len(devices)} CPU device(s). "
            "Restart the kernel and call kit.setup(simulate=...) first."
        )
    return devices[: count * jax.process_count()]


def _real_devices() -> list[Any]:
    import jax

    chips = machine.tpu_chips()
    try:
        devices = jax.devices()
        cause = f"it sees only a {devices[0].platform.upper()}"
    except RuntimeError as error:
        if not chips:
            raise KitError(f"JAX cannot start: {error} Unset JAX_PLATFORMS, or reinstall JAX.") from error
        devices = []
        cause = str(error)
    if chips and not any(device.platform == "tpu" for device in devices):
        raise KitError(
            f"This machine has {chips} TPU chip(s), but JAX cannot use them: {cause}. Stop any other process "
            "or notebook that holds the TPU, unset JAX_PLATFORMS, and restart the kernel. If libtpu is "
            'missing: pip install "jax[tpu]". To use the CPU on purpose: kit.setup(simulate=1).'
        )
    if devices[0].platform == "cpu" and machine.has_nvidia_gpu():
        warn('This machine has a GPU, but JAX sees only the CPU. To use it: pip install "jax[cuda12]".')
    return devices
