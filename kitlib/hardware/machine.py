"""Facts about this machine, read from its environment and files and never from the network."""

import os
import time
from contextlib import suppress
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")
PROC = Path("/proc")
CGROUP = Path("/sys/fs/cgroup")

# Google's vendor id also covers its network cards and disks, so the device id is needed too.
_GOOGLE = "0x1ae0"
_TPU_DEVICES = {"0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}
_IMPORTED_AT = time.monotonic()


def platform() -> str:
    # Kaggle comes first: its CPU and GPU image is built on Colab's, and sets both.
    if os.environ.get("KAGGLE_KERNEL_RUN_TYPE"):
        return "kaggle"
    return "colab" if os.environ.get("COLAB_RELEASE_TAG") else "local"


def tpu_chips() -> int:
    chips = 0
    for device in PCI_DEVICES.glob("*"):
        with suppress(OSError):
            vendor, model = ((device / name).read_text().strip() for name in ("vendor", "device"))
            chips += vendor == _GOOGLE and model in _TPU_DEVICES
    return chips


def has_nvidia_gpu() -> bool:
    return any((PROC / "driver/nvidia/gpus").glob("*"))


def seconds_used() -> float:
    """Time since the Kaggle or Colab machine started; elsewhere, since this process did."""
    # The platforms run a container, whose first process can be much younger than the kernel.
    process = "self" if platform() == "local" else "1"
    try:
        uptime = float((PROC / "uptime").read_text().split()[0])
        started = int((PROC / process / "stat").read_text().rpartition(")")[2].split()[19])
    except (OSError, ValueError, IndexError):
        return time.monotonic() - _IMPORTED_AT
    return uptime - started / os.sysconf("SC_CLK_TCK")


def available_memory() -> int:
    """Bytes that this process could still take, within a container's limit if there is one."""
    available = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
    with suppress(OSError, IndexError):
        available = int((PROC / "meminfo").read_text().split("MemAvailable:")[1].split()[0]) * 1024
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            resident = int((PROC / "self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            available = min(available, int((CGROUP / limit).read_text()) - resident)
    return available
