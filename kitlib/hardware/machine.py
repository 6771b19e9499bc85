"""Facts about this machine, read from its environment and files and never from the network."""

import math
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
            vendor = (device / "vendor").read_text().strip()
            model = (device / "device").read_text().strip()
            if vendor == _GOOGLE and model in _TPU_DEVICES:
                chips += 1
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
        after_name = (PROC / process / "stat").read_text().rpartition(")")[2]
        started = int(after_name.split()[19])  # In clock ticks since the machine booted.
    except (OSError, ValueError, IndexError):
        return time.monotonic() - _IMPORTED_AT
    return uptime - started / os.sysconf("SC_CLK_TCK")


def cores() -> int:
    """The number of cores that this process may run on, within a container's quota if there is one."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _control_groups():
        with suppress(OSError, ValueError):
            quota, period = map(int, (group / "cpu.max").read_text().split())
            count = min(count, math.ceil(quota / period))
    return count


def available_memory() -> int:
    """Bytes that this process could still take, within its own limit and its containers'."""
    page = os.sysconf("SC_PAGE_SIZE")
    available = page * os.sysconf("SC_PHYS_PAGES") // 2  # A guess, for a system without /proc.
    mapped = 0
    resident = 0
    with suppress(OSError, IndexError, ValueError):
        kilobytes = (PROC / "meminfo").read_text().split("MemAvailable:")[1].split()[0]
        available = int(kilobytes) * 1024
        page_counts = (PROC / "self/statm").read_text().split()[:2]
        mapped, resident = (int(pages) * page for pages in page_counts)
    for group in _control_groups():
        for limit in ("memory.max", "memory/memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                available = min(available, int((group / limit).read_text()) - resident)
    own_limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if own_limit != resource.RLIM_INFINITY:
        available = min(available, own_limit - mapped)
    return max(0, available)


def child_environment(**settings: str) -> dict[str, str]:
    """The environment of a child process, which imports what this one does and leaves the chips alone."""
    path = os.pathsep.join([str(PACKAGE.parent), *filter(None, sys.path)])
    return {**os.environ, "PYTHONPATH": path, "JAX_PLATFORMS": "cpu", **settings}


def how_it_ended(child: CompletedProcess[bytes]) -> str:
    if child.returncode == -9:
        cause = "It was killed, most likely for this machine's memory."
    else:
        last_lines = child.stderr.decode(errors="replace").strip().splitlines()[-3:]
        cause = " ".join(last_lines)[-600:]
    return f"ended with code {child.returncode}. {cause}"


def _control_groups() -> list[Path]:
    """The folder of this process's control group, and those of the groups around it."""
    with suppress(OSError, IndexError):
        own = Path((PROC / "self/cgroup").read_text().split("0::/")[1].strip())
        return [CGROUP / group for group in (own, *own.parents)]
    return [CGROUP]
