"""What `baseline` decides from the machine, the table and the clock. Nothing here knows a data set."""

import math
import re
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib._arguments import real_number
from kitlib._errors import setting
from kitlib._files import PathLike
from kitlib.config.augment import Augment
from kitlib.config.catalog import NoClassToken, as_shape, is_translated
from kitlib.config.config import Config, Size
from kitlib.data.tables.labels import check_grade_order
from kitlib.data.tables.table import FOLD, Table, case_table, label_matrix, task_of
from kitlib.hardware import machine
from kitlib.hardware.clock import duration, seconds_of
from kitlib.hardware.devices import current
from kitlib.members.submission import write_submission
from kitlib.runs.probing.frozen import TooLittleTime, embedder_of
from kitlib.runs.probing.probe import Probe
from kitlib.scoring.intervals import POOLED
from kitlib.scoring.predictions import Output
from kitlib.tasks.metrics import Metric, as_metric, metric_for, sign_of

LEAST_SECONDS = 5
_LEAST_CORE_SECONDS = 0.01  # For a PyTorch network to embed one image on one core.
_LEAST_LOADING_SECONDS = 20  # For a PyTorch network to load.
MOST_EPOCHS = 10  # Of fine-tuning. More would only overfit.
_TRAINING_COST = 2.5  # Of an image, in passes forward, with most blocks frozen.
_TUNED_VIEWS = 2
_LEAST_SCORED = 300  # Examples in the folds that are fine-tuned, so that their score can choose.
_COMPILING_SECONDS = 60
_FIRST_STEPS = 4  # The first probe's side, in steps of `_step`.
_GROWTH = 1.5  # A side that is less than this times the last one's gets only time that is left over.
_ENOUGH_PROBES = 4  # A size that is near another's adds little to a blend of this many.
_SAFETY = 1.15
_BFLOAT16_GAIN = 1.5  # On products alone. Converting takes some of that back.
_TRANSLATING_SECONDS = 75  # Each size of a PyTorch network is exported anew.


def deadline_after(hours: float) -> float:
    seconds = 3600 * real_number("hours", hours, "(0, inf)")
    if seconds < LEAST_SECONDS:
        raise TooLittleTime(f"{setting('hours', hours)} is too little time for even the probe. Raise it.")
    return time.monotonic() + seconds


def check_time(backbone: str | Callable, images: int, deadline: float) -> None:
    """Refuse at once what no machine with these cores could do. Later stages go by measured speeds."""
    on_cpu = current().accelerator == "cpu"
    embedding = _LEAST_CORE_SECONDS * images / machine.cores() if on_cpu else 0
    least: float = LEAST_SECONDS
    if is_translated(backbone):
        least += _LEAST_LOADING_SECONDS + embedding
    if time.monotonic() + least > deadline:
        raise TooLittleTime(
            f"There is too little time for even the probe: {images:,} images with this backbone take well "
            f"over {duration(least)}. Raise {setting('hours')}."
        )


def metric_of(metric: str | Metric | None, table: Table) -> Metric:
    """Unlike in a Config, "auc" means itself here."""
    task = task_of(table)
    chosen = metric_for(as_metric(task.default_metric if metric is None else metric), task)
    check_grade_order(table, chosen)
    return chosen


def default_backbone(hours: float) -> str:
    roomy = current().accelerator != "cpu" and hours >= 0.5
    return f"transformers:facebook/dinov2-{'base' if roomy else 'small'}"


def first_config(backbone: str | Callable, shape: tuple[int, int]) -> Config:
    """The first probe's config, at a small size. It loads the weights, and so fails if there are none."""
    config = Config(backbone=backbone, size=size_at(backbone, shape, _FIRST_STEPS))
    with suppress(NoClassToken):
        joined = config.replace(pool="token_and_layers", precision=quickest_precision())
        embedder_of(joined).trace()
        return joined
    embedder_of(config)
    return config


def quickest_precision() -> str:
    """For a transformer: bfloat16 where the CPU multiplies much faster in it. Most only emulate it."""
    if current().accelerator != "cpu" or not machine.cpu_has_bfloat16():
        return "auto"
    is_faster = _product_seconds("float32") > _BFLOAT16_GAIN * _product_seconds("bfloat16")
    return "bfloat16" if is_faster else "auto"


def _product_seconds(dtype: str) -> float:
    import jax

    product = jax.jit(lambda x: x @ x.T)
    x = jax.numpy.ones((1024, 512), dtype)
    return seconds_of(lambda: product(x).block_until_ready(), most=24)


def size_at(backbone: str | Callable, shape: tuple[int, int], steps: int) -> Size:
    """The records' shape, with a shorter side of so many steps, or all of it if it is smaller."""
    step = _step(backbone)
    if steps * step > min(shape):
        return shape[0] if shape[0] == shape[1] else shape
    height, width = (side * steps // min(shape) * step for side in shape)
    return height if height == width else (height, width)


def larger_sizes(last: Probe, shape: tuple[int, int], growth: float = _GROWTH) -> list[Config]:
    """The last probe's config at each size that is at least `growth` times its own, the largest first."""
    config = last.config
    step = _step(config.backbone)
    sizes = [size_at(config.backbone, shape, steps) for steps in range(min(shape) // step, 0, -1)]
    least = growth * min(as_shape(config.size))
    return [config.replace(size=size, tta=1) for size in sizes if min(as_shape(size)) >= least]


def further_probes(probes: list[Probe], shape: tuple[int, int]) -> list[Config]:
    """Much larger sizes, then more views, and last any size above the first that is not yet probed."""
    top = max(probes, key=lambda probe: (as_shape(probe.config.size), probe.config.tta))
    more_views = [top.config.replace(tta=views) for views in (4, 2) if views > top.config.tta]
    probed = [probe.config.size for probe in probes]
    others = [config for config in larger_sizes(probes[0], shape, growth=1) if config.size not in probed]
    if len(probes) >= _ENOUGH_PROBES:
        others = []
    return [*larger_sizes(top, shape), *more_views, *others]


def what_to_tune(probes: list[Probe], test_rows: int, seconds: float) -> tuple[Probe, list[int]] | None:
    """The probe to fine-tune and the folds to do it on, or None if nothing fits into `seconds`.

    Any probe will do whose score is within the best one's interval. The first choice is as many folds as
    there is time to pass over three times. The second is the fewest folds, with one pass.
    """
    sign = sign_of(as_metric(probes[0].metric))
    rows = len(probes[0].table)
    ranked = sorted(probes, key=lambda probe: -sign * probe.score)
    best = ranked[0]
    interval = best.scores.set_index("fold").loc[POOLED, ["low", "high"]].fillna(best.score)
    starts = [probe for probe in ranked if sign * probe.score >= min(sign * interval)]
    folds = sorted(best.oof[FOLD].unique().tolist())
    fewest = min(math.ceil(_LEAST_SCORED * len(folds) / len(case_table(best.table))), len(folds))

    def seconds_needed(probe: Probe, passes: int, fold_count: int) -> float:
        an_image = probe.seconds["features"] / (rows + test_rows) / probe.config.tta
        scored = rows / len(folds)
        images = _TRAINING_COST * passes * (rows - scored) + _TUNED_VIEWS * (scored + test_rows)
        return _SAFETY * an_image * images * fold_count + _COMPILING_SECONDS

    plans = [(probe, 3, fold_count) for probe in starts for fold_count in range(len(folds), fewest - 1, -1)]
    plans += [(probe, 1, fewest) for probe in starts]
    for probe, passes, fold_count in plans:
        if seconds_needed(probe, passes, fold_count) <= seconds:
            return probe, folds[:fold_count]
    return None


def tuning_config(start: Probe, **length: Any) -> Config:
    """A config that gently trains the top blocks, starting from the probe's head.

    `length` holds the settings for how long to train. Without any, it trains for the most epochs.
    """
    hardware = current()
    table = start.table
    examples = table.frame[table.case].nunique() if start.config.fuse else len(table)
    width = round(len(table) / examples)
    on_cpu = hardware.accelerator == "cpu"
    batch = min((16 if on_cpu else 32) // width, examples // (4 * hardware.replicas))
    return start.config.replace(
        weights=start.path,
        freeze_blocks=0.6 if on_cpu else 0.25,
        tta=_TUNED_VIEWS,
        batch_size=max(batch, 1),
        optimizer="adamw",
        weight_decay=0.05,
        clip_norm=1.0,
        learning_rate=2e-4,
        backbone_lr=0.4,
        layer_decay=0.85,
        augment=Augment(flip_horizontal=True, contrast=0.1, brightness=0.05),
        validate_every=MOST_EPOCHS,
        **{"epochs": MOST_EPOCHS, **length},
    )


def projected(last: Probe, config: Config) -> float:
    """The seconds that a probe with this config should take. Attention grows faster than the pixels do."""
    pixels = np.prod(as_shape(config.size)) / np.prod(as_shape(last.config.size))
    features = last.seconds["features"] * pixels**1.05 * config.tta / last.config.tta
    seconds = _SAFETY * features
    if is_translated(config.backbone) and config.size != last.config.size:
        seconds += _TRANSLATING_SECONDS
    return seconds


def check_sample(sample: pd.DataFrame | PathLike, train: Table, test: Table, metric: Metric) -> None:
    """Fill the sample with made-up predictions, so that an unsuitable one is refused before any work."""
    column = test.case or test.id
    ids = pd.unique(test.frame[column].to_numpy(object))
    made_up = np.resize(label_matrix(train).astype("float64"), (len(ids), task_of(train).outputs))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        predictions = Output.of(train, metric).frame(column, ids, made_up)
        write_submission(predictions, sample, Path(folder) / "a.csv")


def _step(backbone: str | Callable) -> int:
    """Sides are multiples of this, so that patches and strides divide them."""
    return 28 if re.search("dinov2|patch14", str(backbone)) else 32
