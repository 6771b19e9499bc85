"""How long the chips wait, and what a later trial of a sweep costs: today's code beside the release's.

A stand-in takes the chips' place. It is busy for a fixed time for each call, and uses no CPU.
"""

import io
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import kitlib as kit
from benchmarks import ROOT, WORK

RELEASE = "ae2f6aa"
STEP, PREDICTION = 0.025, 0.025 / 3  # A pass forward is a third of a step.
BYTES_A_SECOND = 4e9  # Between the host and a chip. A CPU device shares the host's memory, and would be free.
BATCH, STEPS, EPOCHS = 64, 100, 6


class Chips:
    def __init__(self) -> None:
        self.calls: list[tuple[bool, float, float]] = []  # Whether it trains, its start and its end.

    def call(self, state: Any, batch: dict[str, Any], rate: Any = None) -> Any:
        training = rate is not None
        start = max(time.perf_counter(), self.calls[-1][2] if self.calls else 0)
        self.calls.append((training, start, end := start + (STEP if training else PREDICTION)))
        return (state, Pending(0.5, end)) if training else Pending(np.random.rand(BATCH, 1), end)


class Pending:
    """A result on the stand-in, with what the loop uses of a JAX array."""

    is_fully_replicated = True

    def __init__(self, value: Any, ready: float) -> None:
        self.value, self.ready = value, ready

    def is_ready(self) -> bool:
        return time.perf_counter() >= self.ready

    def addressable_data(self, device: int) -> Any:
        time.sleep(max(0, self.ready - time.perf_counter()))
        return self.value


def transferring(function: Callable[..., Any]) -> Callable[..., Any]:
    import jax

    def slowed(*arguments: Any, **options: Any) -> Any:
        result = function(*arguments, **options)
        if (size := sum(np.size(leaf) * leaf.dtype.itemsize for leaf in jax.tree.leaves(result))) > 2**20:
            time.sleep(size / BYTES_A_SECOND)
        return result

    return slowed


def as_large_as_b6(size: int) -> Any:
    import keras

    dense = [keras.layers.Dense(6400, kernel_initializer="ones") for _ in range(2)]
    return keras.Sequential([keras.Input((size, size, 3)), keras.layers.GlobalAveragePooling2D(), *dense])


def records(folder: Path, rows: int) -> kit.Records:
    pictures = sorted(kit.demo_data(folder / "data", rows=50, test_rows=1, size=64).glob("jpeg/train/*"))
    number = np.arange(rows)
    frame = pd.DataFrame(
        {"id": number, "y": number % 2, "fold": number % 5, "path": np.resize(list(map(str, pictures)), rows)}
    )
    return kit.write_records(kit.read_table(frame, "id", "y"), "path", folder / "records", 64)


def busy(folder: Path) -> str:
    import jax

    train, chips = records(folder, BATCH * STEPS * 5 // 4), Chips()
    jax.stages.Compiled.__call__ = lambda _, *arguments: chips.call(*arguments)
    jax.device_get, jax.make_array_from_callback = map(
        transferring, (jax.device_get, jax.make_array_from_callback)
    )
    config = kit.Config(backbone=as_large_as_b6, size=64, batch_size=BATCH, epochs=EPOCHS)
    kit.cross_validate(config, train, out=folder / "run")
    whole = time.perf_counter() - chips.calls[0][1]
    share = sum(end - start for _, start, end in chips.calls) / whole
    steps = [call for call in chips.calls if call[0]]
    waits = [
        after[1]
        - before[2]
        - sum(end - start for _, start, end in chips.calls if before[2] <= start < after[1])
        for before, after in zip(steps[STEPS - 1 :: STEPS], steps[STEPS::STEPS], strict=False)
    ]
    return (
        f"busy {share:.1%} of {whole:.0f} s; between epochs they wait {statistics.median(waits):.2f} s, and "
        f"a copy of the state takes {3 * 6400**2 * 4 / BYTES_A_SECOND:.2f} s"
    )


def sweep(folder: Path) -> str:
    import jax

    train, events, lines = records(folder, 800), [], []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, fun_name="", **__: events.append((event, fun_name))
    )
    jax.monitoring.register_event_listener(lambda event, **_: events.append((event, "")))
    for trial in range(3):
        config = kit.Config(
            backbone="tiny",
            size=64,
            batch_size=BATCH,
            epochs=2 + trial % 2,
            learning_rate=1e-3 * (trial + 1),
            seed=trial,
        )
        events.clear()
        began = time.perf_counter()
        run = kit.cross_validate(config, train, out=folder / f"runs/{os.getpid()}-{trial}", folds=[trial])
        asked = sum(event.endswith("backend_compile_duration") and "_step" in name for event, name in events)
        compiled = asked - sum(event.endswith("cache_hits") for event, _ in events)
        lines.append(
            f"{time.perf_counter() - began:.1f} s for {run.history['seconds'].sum():.1f} s of training, "
            f"{compiled} steps compiled"
        )
    return "; ".join(lines)


def measure(name: str, folder: Path) -> None:
    with redirect_stdout(io.StringIO()):
        kit.setup(simulate=1)
        result = {"busy": busy, "sweep": sweep}[name](folder)
    print(result)


def main() -> None:
    shutil.rmtree(release := WORK / "release", ignore_errors=True)
    release.mkdir(parents=True)
    archive = subprocess.run(["git", "archive", RELEASE, "kitlib"], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=release, check=True)
    for title, tree in (("today", ROOT), ("the release", release)):
        with tempfile.TemporaryDirectory(dir=WORK) as folder:
            for name, note in (("busy", ""), ("sweep", ""), ("sweep", " in a new process")):
                command = [sys.executable, "-m", "benchmarks.waiting", name, f"{folder}/{name}"]
                environment = {**os.environ, "PYTHONPATH": str(ROOT)}
                done = subprocess.run(
                    command, cwd=tree, env=environment, stdout=subprocess.PIPE, text=True, check=True
                )
                print(f"{title}, {name}{note}: {done.stdout.strip()}", flush=True)


if __name__ == "__main__":
    measure(sys.argv[1], Path(sys.argv[2])) if sys.argv[1:] else main()
