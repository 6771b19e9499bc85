"""The TPU compiler in libtpu: what it can compile for, how to start it, and what it reports."""

import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from typing import TYPE_CHECKING, Any

from kitlib.hardware import machine
from kitlib.hardware.memory import GIB, bytes_needed, bytes_taken, is_exhausted

if TYPE_CHECKING:
    import jax


@dataclass(frozen=True)
class Target:
    topology: str
    accelerator_type: str
    chips: int
    memory: int  # What the compiler lets a program use.
    flops_per_second: float  # In bfloat16.
    bytes_per_second: float
    host_cores: int = 24  # Colab's, with one v5e.
    host_memory: int = 48 * 10**9

    def least_seconds(self, flops: float, bytes_accessed: float) -> float:
        return max(flops / self.flops_per_second, bytes_accessed / self.bytes_per_second)


TARGETS = {
    "v5e-8": Target("v5e:2x4", "v5litepod-8", 8, int(15.75 * GIB), 197e12, 819e9, 224, 384 * 10**9),
    "v5e-1": Target("v5e:1x1", "v5litepod-1", 1, int(15.75 * GIB), 197e12, 819e9),
    "v6e-1": Target("v6e:1x1", "v6e-1", 1, int(31.25 * GIB), 918e12, 1600e9),
}


def why_unavailable() -> str | None:
    """Why the compiler cannot run here."""
    try:
        metadata.version("libtpu")
    except metadata.PackageNotFoundError:
        remedy = f'In a CPU notebook, run: pip install "jax[tpu]=={metadata.version("jax")}"'
        return f"libtpu, which holds the TPU compiler, is not installed. {remedy}"
    return None


def _is_the_libtpu_that_jax_asks_for() -> bool:
    from packaging.requirements import Requirement

    requirements = map(Requirement, metadata.requires("jax") or ())
    specifiers = (requirement.specifier for requirement in requirements if requirement.name == "libtpu")
    return all(specifier.contains(metadata.version("libtpu"), prereleases=True) for specifier in specifiers)


def run_python(
    target: Target, arguments: Sequence[str], stdin: bytes = b""
) -> subprocess.CompletedProcess[bytes]:
    """Run a child that can call `devices`. libtpu can abort its process, and never leaves it once loaded."""
    environment = machine.child_environment(
        KERAS_BACKEND="jax",
        TPU_SKIP_MDS_QUERY="1",
        TPU_ACCELERATOR_TYPE=target.accelerator_type,
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_LOG_DIR="disabled",
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",  # It drives no chip, so it need not wait for libtpu's lock.
    )
    command = [*_without_network(), sys.executable, *arguments]
    return subprocess.run(command, input=stdin, env=environment, capture_output=True, check=False)


@cache
def _without_network() -> tuple[str, ...]:
    """TPU_SKIP_MDS_QUERY keeps libtpu offline. Where the system allows it, the child gets no network."""
    if not shutil.which("unshare"):
        return ()
    for prefix in (("unshare", "-n"), ("unshare", "-rn")):
        if subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode == 0:
            return prefix
    return ()


def devices(target: Target) -> list["jax.Device"]:
    """Chips that can be compiled for, but not run on."""
    from jax.experimental import topologies

    if not _is_the_libtpu_that_jax_asks_for():
        # Kaggle and Colab ship such pairs. They compile, and then crash in this question about the result.
        sys.modules["jax._src.interpreters.pxla"].is_default_layout = lambda *_: True  # type: ignore[attr-defined]
    bounds = {"chips_per_host_bounds": (1, 1, 1)} if target.chips == 1 else {}
    return list(topologies.get_topology_desc(target.topology, "tpu", **bounds).devices)


def measure(lowered: "jax.stages.Lowered") -> dict[str, Any]:
    """Compile a step. The figures are per chip; one that does not fit has only its "memory", if that."""
    import jax

    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if not is_exhausted(error):
            raise
        return {"fits": False, "memory": bytes_needed(str(error))}
    memory: Any = compiled.memory_analysis()
    cost: Any = compiled.cost_analysis()
    return {
        "fits": True,
        "memory": bytes_taken(compiled),
        "temporaries": memory.temp_size_in_bytes,
        "flops": cost["flops"],
        "bytes_accessed": cost["bytes accessed"],
        "text": compiled.as_text(),
    }
