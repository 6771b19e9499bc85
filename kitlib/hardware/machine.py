"""Facts about this machine, read from its environment and files and never from the network."""

import os
import resource
import sys
import time
from contextlib import suppress
from pathlib import Path
from subprocess import CompletedProcess

from kitlib._files import PACKAGE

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


def cpu_has_bfloat16() -> bool:
    with suppress(OSError):
        return "bf16" in (PROC / "cpuinfo").read_text()
    return False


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


def cores() -> int:
    """Those that this process may run on, within a container's quota if there is one."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _control_groups():
        with suppress(OSError, ValueError):
            quota, period = map(int, (group / "cpu.max").read_text().split())
            count = min(count, -(-quota // period))
    return count


def available_memory() -> int:
    """Bytes that this process could still take, within its own limit and its containers'."""
    page = os.sysconf("SC_PAGE_SIZE")
    available, mapped, resident = page * os.sysconf("SC_PHYS_PAGES") // 2, 0, 0
    with suppress(OSError, IndexError, ValueError):
        available = int((PROC / "meminfo").read_text().split("MemAvailable:")[1].split()[0]) * 1024
        mapped, resident = (int(pages) * page for pages in (PROC / "self/statm").read_text().split()[:2])
    for group in _control_groups():
        for limit in ("memory.max", "memory/memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                available = min(available, int((group / limit).read_text()) - resident)
    own = resource.getrlimit(resource.RLIMIT_AS)[0]
    return max(0, available if own == resource.RLIM_INFINITY else min(available, own - mapped))


def child_environment(**settings: str) -> dict[str, str]:
    """For a Python that imports what this one does, and leaves the chips to it."""
    path = os.pathsep.join([str(PACKAGE.parent), *filter(None, sys.path)])
    return {**os.environ, "PYTHONPATH": path, "JAX_PLATFORMS": "cpu", **settings}


def how_it_ended(child: CompletedProcess[bytes]) -> str:
    last_words = " ".join(child.stderr.decode(errors="replace").strip().splitlines()[-3:])[-600:]
    cause = "It was killed, most likely for this machine's memory." if child.returncode == -9 else last_words
    return f"ended with code {child.returncode}. {cause}"


def _control_groups() -> list[Path]:
    """This process's own, and those around it."""
    with suppress(OSError, IndexError):
        own = Path((PROC / "self/cgroup").read_text().split("0::/")[1].strip())
        return [CGROUP / group for group in (own, *own.parents)]
    return [CGROUP]
