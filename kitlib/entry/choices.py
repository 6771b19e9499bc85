"""What `baseline` settles and checks before its first trial. Nothing here knows a data set."""

import re
import tempfile
import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib._arguments import real_number
from kitlib._errors import KitError, setting
from kitlib._files import PathLike
from kitlib._functions import function_name
from kitlib.config.catalog import CENTRE_POOL, is_translated
from kitlib.config.config import Config, Size
from kitlib.data.tables.labels import check_grade_order
from kitlib.data.tables.table import Table, label_matrix, task_of
from kitlib.entry.trials import Backbone
from kitlib.hardware import machine
from kitlib.hardware.clock import TooLittleTime, duration, seconds_left, seconds_of
from kitlib.hardware.devices import current
from kitlib.hardware.hosts import say
from kitlib.members.submission import write_submission
from kitlib.runs.probing.frozen import embedder_of
from kitlib.scoring.predictions import Output
from kitlib.tasks.metrics import Metric, as_metric, formula_of, metric_for

# The default ones, with their millions of weights. All are published under Apache 2.0.
BACKBONES = {
    "transformers:facebook/dinov2-small": 22,
    "transformers:facebook/dinov2-base": 87,
    "timm:convnext_tiny.fb_in22k": 28,
    "timm:convnext_base.fb_in22k": 88,
    "transformers:facebook/dinov2-large": 304,
}
LEAST_SECONDS = 5
_LEAST_CORE_SECONDS = 0.01  # For a PyTorch network to embed one image on one core.
_LEAST_LOADING_SECONDS = 20  # For a PyTorch network to load.
_STEPS = (4, 6, 7, 8, 12, 16, 24, 32)  # The sides to try, in steps of `_step`.
_NEAR = 0.9  # A side above this share of the largest is left out for that one.
_MANY_IMAGES = 100_000  # The features of all those layers would not fit in memory.
_BFLOAT16_GAIN = 1.5  # On products alone. Converting takes some of that back.


def deadline_after(hours: float) -> float:
    seconds = 3600 * real_number("hours", hours, "(0, inf)")
    if seconds < LEAST_SECONDS:
        raise TooLittleTime(f"{setting('hours', hours)} is too little time for even the probe. Raise it.")
    return time.monotonic() + seconds


def check_time(backbones: list[Backbone], images: int) -> None:
    """Refuse at once what no machine with these cores could do. Later trials go by measured speeds."""
    on_cpu = current().accelerator == "cpu"
    embedding = _LEAST_CORE_SECONDS * images / machine.cores() if on_cpu else 0
    least: float = LEAST_SECONDS
    if all(map(is_translated, backbones)):
        least += _LEAST_LOADING_SECONDS + embedding
    if least > seconds_left():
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


def as_grades(table: Table, metric: Metric) -> Table:
    """Kappa counts how far a guess is off, so classes that it scores are learnt as the grades they are."""
    formula = formula_of(metric)
    is_graded = formula is not None and formula.tasks[0] == "ordinal"
    if is_graded and table.task == "multiclass" and isinstance(table.target, str):
        return replace(table, kind="ordinal")
    return table


def backbones_of(given: Backbone | Sequence[Backbone] | None) -> list[Backbone]:
    listed = list(BACKBONES) if given is None else list(given) if isinstance(given, list | tuple) else [given]
    if not listed:
        raise KitError(f"{setting('backbone')} lists none. Name at least one, or leave it out.")
    return listed  # type: ignore[return-value]


def name_of(backbone: Backbone) -> str:
    return function_name(backbone) if callable(backbone) else str(backbone)


def first_configs(backbones: list[Backbone], shape: tuple[int, int], images: int) -> list[Config]:
    """The first probe's config for each backbone. Of these, the first one's weights are known to load."""
    configs: list[Config] = []
    errors = []
    for backbone in backbones:
        try:
            config = _first_config(backbone, shape, images)
            if not configs:
                fetch(config)
            if config not in configs:
                configs.append(config)
        except TooLittleTime:
            raise
        except KitError as error:
            if len(backbones) == 1:
                raise
            errors.append(f"{name_of(backbone)} is left out. {error}")
    if not configs:
        raise KitError("\n".join(["None of the backbones can be used.", *errors]))
    for line in errors:
        say(line)
    return configs


def fetch(config: Config) -> None:
    """Get the backbone's weights, and translate it if it comes from PyTorch. Both are kept for later."""
    if is_translated(config.backbone):
        current()
        from kitlib.models.backbones import backbone_of  # Keras has to come after the hardware.

        backbone_of(config)
    else:
        embedder_of(without_token(config))


def without_token(config: Config) -> Config:
    """For a backbone that turns out to have no class token."""
    return config.replace(pool=None, precision="auto")


def _first_config(backbone: Backbone, shape: tuple[int, int], images: int) -> Config:
    Config(backbone=backbone)  # So that a wrong name is refused by that, and not by its size.
    config = Config(backbone=backbone, size=sizes_for(backbone, shape)[0])
    if not (is_translated(backbone) or callable(backbone)):
        return config
    pool = "token_and_mean" if images > _MANY_IMAGES else CENTRE_POOL
    return config.replace(pool=pool, precision=quickest_precision())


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


def sizes_for(backbone: Backbone, shape: tuple[int, int]) -> list[Size]:
    """The sizes to try, from the smallest up to that of the records."""
    most = min(shape) // _step(backbone)
    steps = [count for count in _STEPS if count <= _NEAR * most]
    return [_size_at(backbone, shape, count) for count in (*steps, max(most, _STEPS[0]))]


def half_size(backbone: Backbone, shape: tuple[int, int]) -> Size:
    return _size_at(backbone, shape, _STEPS[0] // 2)


def _size_at(backbone: Backbone, shape: tuple[int, int], steps: int) -> Size:
    """The records' shape, with a shorter side of so many steps, or all of it if it is smaller."""
    step = _step(backbone)
    if steps * step > min(shape):
        return shape[0] if shape[0] == shape[1] else shape
    height, width = (side * steps // min(shape) * step for side in shape)
    return height if height == width else (height, width)


def check_sample(sample: pd.DataFrame | PathLike, train: Table, test: Table, metric: Metric) -> None:
    """Fill the sample with made-up predictions, so that an unsuitable one is refused before any work."""
    column = test.case or test.id
    ids = pd.unique(test.frame[column].to_numpy(object))
    made_up = np.resize(label_matrix(train).astype("float64"), (len(ids), task_of(train).outputs))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        predictions = Output.of(train, metric).frame(column, ids, made_up)
        write_submission(predictions, sample, Path(folder) / "a.csv")


def _step(backbone: Backbone) -> int:
    """Sides are multiples of this, so that patches and strides divide them."""
    return 28 if re.search("dinov2|patch14", str(backbone)) else 32
