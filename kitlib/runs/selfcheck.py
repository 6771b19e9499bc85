"""`python -m kitlib check`: does the kit work on the accelerator that is here, and how fast is it?"""

import io
import os
import platform
import re
import tempfile
import warnings
from contextlib import redirect_stdout, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from kitlib._version import __version__
from kitlib.config.config import Config
from kitlib.data.demo import demo_data
from kitlib.data.folds import make_folds
from kitlib.data.records.writer import write_records
from kitlib.data.tables.reading import read_table
from kitlib.data.tables.table import FOLD
from kitlib.hardware import machine
from kitlib.hardware.batch import global_batch, steps_per_epoch
from kitlib.hardware.devices import Hardware, current, device_kind, setup
from kitlib.inputs.examples import Examples
from kitlib.runs.cross_validation import cross_validate
from kitlib.runs.diagnosis import diagnose
from kitlib.runs.preflight.compiler import TARGETS
from kitlib.runs.run import Run

_LIBRARIES = ("jax", "jaxlib", "libtpu", "keras", "tensorflow", "tensorflow-cpu", "numpy")
_CHIPS = {"TPU v5 lite": TARGETS["v5e-1"], "TPU v6 lite": TARGETS["v6e-1"]}
_PER_REPLICA = 8
_STEPS = 8  # In an epoch.
_AGREEMENT = 2e-3


class _Stopped(Exception):
    """Raised from a callback, as a lost session would stop a run."""


def check(backbone: str | None = None) -> tuple[bool, str]:
    """Whether every check passed, and the report. It holds no path, and nothing from the environment."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        hardware = current()
        installed = {
            package.name.lower().replace("_", "-"): package.version for package in metadata.distributions()
        }
        lines = [
            f"kitlib {__version__} on Python {platform.python_version()}",
            ", ".join(f"{name} {installed[name]}" for name in _LIBRARIES if name in installed),
            f"{hardware}; {machine.cores()} cores, {machine.available_memory() / 1e9:.0f} GB free",
        ]
        checks = _Checks(hardware, Path(folder), backbone)
        by_name = {
            "step arithmetic": checks.step_arithmetic,
            "resuming": checks.resuming,
            "speed": checks.speed,
            "agreement with the CPU": checks.agreement,
        }
        passed = True
        for name, run_check in by_name.items():
            print(f"Checking the {name} ...", flush=True)
            try:
                with redirect_stdout(io.StringIO()):
                    holds, detail = run_check()
            except Exception as error:
                holds = False
                detail = f"{type(error).__name__}: {_impersonal(str(error))}"
            passed &= holds
            lines.append(f"{'ok' if holds else 'FAILED'}: {name}: {detail}")
    return passed, "\n".join(lines)


class _Checks:
    def __init__(self, hardware: Hardware, folder: Path, backbone: str | None) -> None:
        self._hardware = hardware
        self._folder = folder
        self._backbone = backbone
        self._batch = global_batch(_PER_REPLICA, hardware.replicas)
        tiny = Config(backbone="tiny", size=32, batch_size=_PER_REPLICA, epochs=3)
        self._config = tiny.replace(learning_rate=1e-3, precision="float32")
        data = demo_data(folder / "data", rows=2 * _STEPS * self._batch + 6, test_rows=1, size=32)
        self._table = make_folds(read_table(data / "train.csv", "image_name", "target"), k=2)
        self._images = data / "jpeg/train"
        self._records = write_records(self._table, self._images, folder / "records", size=32)

    def step_arithmetic(self) -> tuple[bool, str]:
        rows = int((self._table.frame[FOLD] != 0).sum())
        counted = self._train("whole").history["step"].tolist()
        steps = steps_per_epoch(rows, _PER_REPLICA, self._hardware.replicas)
        detail = f"{rows} // {self._batch} = {steps} steps an epoch; the optimizer counted {counted}"
        return counted == [steps, 2 * steps, 3 * steps], detail

    def resuming(self) -> tuple[bool, str]:
        def stop(row: dict[str, Any]) -> None:
            raise _Stopped

        with suppress(_Stopped):
            self._train("resumed", callbacks=[stop])
        gap = self._gap(self._train("resumed"))
        return gap <= _AGREEMENT, f"predictions differ from an unbroken run's by at most {gap:.1e}"

    def speed(self) -> tuple[bool, str]:
        from kitlib.engine.step import TrainingStep

        if self._hardware.accelerator == "cpu":
            config = Config(backbone=self._backbone or "resnet18", weights=None, size=96, batch_size=8)
        else:
            backbone = self._backbone or "efficientnet_b0"
            config = Config(backbone=backbone, weights=None, size=256, batch_size=32)
        batch = global_batch(config.batch_size, self._hardware.replicas)
        config = config.replace(epoch_size=batch)
        records = write_records(self._table, self._images, self._folder / "large", size=config.size)
        speeds = diagnose(config, records)
        stages = ", ".join(f"{stage} {speed:,.0f}" for stage, speed in speeds.items())
        detail = f"{config.backbone} at {config.size} px, in images/s: {stages}"
        if (chip := _CHIPS.get(device_kind(self._hardware))) is None:
            return True, f"{detail}. The kit has no estimate for this device"
        step = TrainingStep.on_this_machine(Examples(config, records).blueprint(config))
        cost: Any = step.compiled.cost_analysis()
        estimate = batch / chip.least_seconds(cost["flops"], cost["bytes accessed"])
        share = speeds["compute"] / estimate
        return True, f"{detail}. Compute is {share:.0%} of the estimate, {estimate:,.0f}"

    def agreement(self) -> tuple[bool, str]:
        self._train("whole")
        setup(simulate=1)
        gap = self._gap(self._train("cpu", self._config.replace(batch_size=self._batch)))
        detail = f"after {3 * _STEPS} steps, predictions differ from one CPU's by at most {gap:.1e}"
        return gap <= _AGREEMENT, detail

    def _train(self, name: str, config: Config | None = None, **options: Any) -> Run:
        out = self._folder / name
        return cross_validate(config or self._config, self._records, out=out, folds=[0], **options)

    def _gap(self, run: Run) -> float:
        return float((run.oof["pred"] - Run(self._folder / "whole").oof["pred"]).abs().max())


def _impersonal(message: str) -> str:
    """An error can quote a path, or a value from the environment."""
    message = re.sub(r"(?<![\w.])[~.]*/[^\s'\"]+", "<path>", message)
    for value in sorted(os.environ.values(), key=len, reverse=True):
        message = message.replace(value, "<hidden>") if len(value) >= 8 else message
    return " ".join(message.split())[:400]
