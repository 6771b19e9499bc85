"""`preflight`: will a run fit on a TPU, and how long will it take at the least?"""

import json
import math
import pickle
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib._arguments import check_choice
from kitlib._display import Report
from kitlib._errors import KitError
from kitlib._optional import require
from kitlib.config.catalog import is_translated
from kitlib.config.config import Config, check_config, shape_of, source_shape
from kitlib.data.folds import check_folds
from kitlib.data.records.records import Records, check_records
from kitlib.data.tables.table import FOLD
from kitlib.hardware.clock import duration
from kitlib.hardware.devices import check_cores, current
from kitlib.hardware.machine import how_it_ended
from kitlib.hardware.memory import HEADROOM, in_words
from kitlib.inputs.batches import Pictures, TrainingBatches
from kitlib.inputs.examples import Examples
from kitlib.inputs.external import External
from kitlib.inputs.keys import key
from kitlib.inputs.pipeline import INPUT_REMEDY, SECONDS_IN_SERIES, threads_for, training_fill
from kitlib.inputs.readers import CACHE_SHARE, Pixels, RecordImages
from kitlib.runs.preflight import compiler
from kitlib.runs.preflight.compiler import TARGETS, Target

_TIMED_IMAGES = 32
_METHOD = (
    "Method: each step's operations and bytes, as the compiler counts them, at the chip's peak rates. "
    "Nothing was run. Compiling, input and saving come on top, and real chips stay below their peak."
)


@dataclass(frozen=True, repr=False, kw_only=True)
class Preflight(Report):
    """What the compiler said. `fits` is None where nothing was checked, and `reason` then says why.

    `memory_per_chip` is in bytes. `hours` is an estimate, and a lower bound. `images_per_second` is the
    most that the chips could train on, and `host_images_per_second` what the target's host could feed them.

    >>> kit.preflight(config, train).batch_size_to_try is None  # doctest: +SKIP
    True
    """

    target: str
    replicas: int
    precision: str
    fits: bool | None = None
    reason: str | None = None
    memory_per_chip: int | None = None
    batch_size_to_try: int | None = None
    hours: float | None = None
    images_per_second: float | None = None
    host_images_per_second: float | None = None
    _config: Config
    _steps: int
    _figures: dict[str, Any] = field(default_factory=dict)

    def _sections(self) -> list[str | pd.DataFrame]:
        title = f"Preflight for {self.target}: "
        if self.fits is None:
            return [title + "not checked", str(self.reason)]
        if self.reason:
            return [title + "does not fit", self.reason]
        limit = in_words(TARGETS[self.target].memory)
        used = "more than its" if self.memory_per_chip is None else f"{in_words(self.memory_per_chip)} of"
        recomputing = ", with remat" if self._figures.get("remat") else ""
        facts = (
            f"batch_size={self._config.batch_size} × {self.replicas} replica(s) at {self._config.size} px in "
            f"{self.precision}{recomputing}: each chip needs {used} {limit}."
        )
        if not self.fits:
            smaller = f"batch_size={self.batch_size_to_try}" if self.batch_size_to_try else "a smaller size"
            split = ", or a larger cores_per_replica" if self.replicas > 1 else ""
            remat = "" if self._config.remat else ", remat=True"
            same_batch = f"micro_batch_size{remat} and shard=True save memory and keep the batch."
            return [title + "does not fit", facts, f"Try {smaller}{split}, and check again. {same_batch}"]
        time = duration(3600 * (self.hours or 0))
        estimate = f"Estimate: at least {time} for {self._steps:,} steps and the predictions."
        return [title + "fits", facts, estimate, self._feeding(), _METHOD]

    def _feeding(self) -> str:
        chips = self.images_per_second or 0
        host = self.host_images_per_second or 0
        behind = f"could not keep up with chips at their peak. {INPUT_REMEDY[:-1]}"
        verdict = "keeps up" if host >= chips else behind
        return (
            f"The chips could take at most {chips:,.0f} images/s. With cores like this machine's, the host's "
            f"{TARGETS[self.target].host_cores} would supply about {host:,.0f}, so it {verdict}."
        )


def preflight(
    config: Config,
    train: Records,
    target: str = "v5e-8",
    *,
    test: Records | None = None,
    external: Sequence[Records | External] = (),
    cores_per_replica: int = 1,
) -> Preflight:
    """Compile the steps that `cross_validate` would run on a TPU, without one.

    It needs the extra `preflight`. A large backbone takes many minutes. Without the compiler, it can still
    tell from shapes that a model is too large.

    Args:
        config: The recipe.
        train: The training records.
        target: "v5e-8", "v5e-1" or "v6e-1".
        test, external: As for `cross_validate`. They count in the estimate of the time.
        cores_per_replica: As for `setup`.

    Returns:
        The Preflight, which says whether the run fits, and how long it takes at the least.

    >>> kit.preflight(config, train, "v5e-8").fits  # doctest: +SKIP
    True
    """
    check_config(config)
    check_choice("target", target, TARGETS)
    chip = TARGETS[target]
    check_cores(cores_per_replica, chip.chips)
    if FOLD in check_records(train, "train").table.frame:
        check_folds(train.table)
    examples = Examples(config, train, external)
    replicas = chip.chips // cores_per_replica
    test_rows = 0 if test is None else len(check_records(test, "test"))
    plans = [TrainingBatches(config, examples, fold, replicas) for fold in examples.fold_numbers()]
    steps, calls = np.sum([plan.work(test_rows=test_rows) for plan in plans], axis=0).tolist()
    precision = "bfloat16" if config.precision == "auto" else config.precision
    report = Preflight(target=target, replicas=replicas, precision=precision, _config=config, _steps=steps)
    unavailable = compiler.why_unavailable()
    if not unavailable:
        print(f"Compiling for {target}. A large backbone takes many minutes.", flush=True)
    figures = _compile(_job(config, examples, target, cores_per_replica, not unavailable), chip)
    if "crash" in figures:
        return replace(report, reason=figures["crash"])
    if "training" not in figures:
        if figures["objection"]:
            return replace(
                report, fits=False, memory_per_chip=figures["by_shapes"], reason=figures["objection"]
            )
        needed = in_words(figures["by_shapes"])
        room = f"\nBy shapes alone, the state and a reserve for activations take {needed} a chip."
        return replace(report, reason=f"{unavailable}{room}")
    training = figures["training"]
    prediction = figures.get("prediction")
    memory = training["memory"]
    if prediction and prediction["memory"]:  # Validation runs while the chip holds the training state.
        memory = max(memory, prediction["memory"] + figures["state"] - figures["weights"])
    report = replace(report, memory_per_chip=memory, _figures=figures)
    if not (prediction and prediction["fits"] and memory <= chip.memory):
        smaller = smaller_batch(config.batch_size, memory, figures["state"], chip.memory)
        return replace(report, fits=False, batch_size_to_try=smaller)
    step_seconds = chip.least_seconds(training["flops"], training["bytes_accessed"])
    call_seconds = chip.least_seconds(prediction["flops"], prediction["bytes_accessed"])
    hours = (steps * step_seconds + calls * call_seconds) / 3600
    speed = plans[0].size * examples.width / step_seconds
    supply = _host_speed(config, examples, chip)
    return replace(report, fits=True, hours=hours, images_per_second=speed, host_images_per_second=supply)


def _host_speed(config: Config, examples: Examples, chip: Target) -> float:
    """The images a second that the chip's host could supply, going by this machine's CPU time for a few.

    Images that fit in the host's memory are decoded only once.
    """
    rows = np.resize(examples.by_id[:_TIMED_IMAGES], _TIMED_IMAGES)
    pixels = Pixels(RecordImages(examples.records), source_shape(config))
    fill = training_fill(config, pixels)(Pictures(rows, key(rows), key(rows)))
    out = np.empty((1, *shape_of(config), 3), np.uint8)
    pixels.get(rows[:1])  # The first call is slow.
    times = [time.process_time()]
    for place in range(_TIMED_IMAGES):
        pixels.get(rows[place : place + 1])
    times.append(time.process_time())
    for place in range(_TIMED_IMAGES):
        fill(out, slice(place, place + 1))
    times.append(time.process_time())
    decoding, whole = np.diff(times) / _TIMED_IMAGES
    kept = min(1, CACHE_SHARE * chip.host_memory / (len(examples.ids) * math.prod(pixels.shape)))
    seconds = whole - min(decoding, whole) * kept * (1 - 1 / config.epochs)
    return 1 / max(seconds / threads_for(chip.host_cores), SECONDS_IN_SERIES)


def smaller_batch(batch_size: int, needed: int | None, fixed: int, limit: int) -> int | None:
    """What would fit if all but the `fixed` bytes shrank with the batch. TPUs like multiples of 8.

    >>> smaller_batch(64, needed=33, fixed=1, limit=16)
    24
    """
    share = 0.5 if needed is None else (HEADROOM * limit - fixed) / max(needed - fixed, 1)
    size = min(int(batch_size * share), batch_size - 1)
    if size < 1:
        return None
    return size if size < 8 else size // 8 * 8


def _job(config: Config, examples: Examples, target: str, cores_per_replica: int, compile: bool) -> bytes:
    blueprint = examples.blueprint(config)
    layers = {}
    if callable(config.backbone) or is_translated(config.backbone) or config.head or callable(config.fuse):
        current()
        import keras

        from kitlib.models.backbones import backbone_of
        from kitlib.models.own_layers import OwnLayers

        architecture = backbone_of(config).architecture
        own = OwnLayers(config, examples.task.outputs).architectures
        blueprint = examples.blueprint(config, architecture, **own)
        registered = keras.saving.get_custom_objects().items()
        layers = {name: layer for name, layer in registered if f'"{name}"' in f"{architecture}{own}"}
    job = {
        "blueprint": blueprint.to_dict(),
        "functions": {"loss": config.loss, "optimizer": config.optimizer},
        "layers": layers,
        "target": target,
        "compile": compile,
        "cores_per_replica": cores_per_replica,
    }
    # What a notebook defines cannot be imported by the child, so it travels by value. It is never stored.
    by_value = layers or callable(config.loss) or callable(config.optimizer)
    pickler = require("cloudpickle", "Checking your own functions") if by_value else pickle
    return pickler.dumps(job)


def _compile(job: bytes, chip: Target) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder) / "figures.json"
        child = compiler.run_python(chip, ["-m", f"{__package__}.child", str(answer)], job)
        if not answer.exists():
            return {"crash": f"The compiler's process {how_it_ended(child)}"}
        figures = json.loads(answer.read_text(encoding="utf-8"))
    if "error" in figures:
        raise KitError(figures["error"])
    return figures
