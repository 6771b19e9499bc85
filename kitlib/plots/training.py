"""Plots of a recipe before it is trained, and of how the training went."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from PIL import Image

from kitlib._arguments import check_type, whole_number
from kitlib._errors import KitError, some
from kitlib._functions import function_name
from kitlib.config.config import Config, augment_of, check_config, shape_of
from kitlib.config.schedule import epoch_rates
from kitlib.data.images.decoding import decode_image
from kitlib.data.records.records import Records, check_records, stored_images, stored_masks
from kitlib.data.tables.table import task_of
from kitlib.hardware.devices import current
from kitlib.inputs.augmentation import on_host
from kitlib.inputs.augmentation.draws import draw_effects, draw_mixing
from kitlib.inputs.batches import Pictures, TrainingBatches
from kitlib.inputs.examples import Examples, fold_name
from kitlib.inputs.keys import key
from kitlib.inputs.pipeline import in_parallel, training_fill
from kitlib.inputs.readers import record_pixels
from kitlib.plots._style import (
    BLUE,
    GREY,
    MOST_ROWS,
    ORANGE,
    lines_of_pictures,
    new_figure,
    picture_grid,
    plain,
)
from kitlib.plots.data import pictures_of, sample_rows
from kitlib.runs.gradcam import as_the_model_sees, gradcam_of, masks_of, shown_cases
from kitlib.runs.run import Run
from kitlib.tasks.metrics import metric_for

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DRAWS = 5
_STAGES = {name: f"{name} alone" for name in ("read", "decode", "augment")} | {"input": "input: all three"}
_MOST_STEPS = 2_000_000


def augmentations(config: Config, records: Records, *, count: int = 3, seed: int = 0) -> "Figure":
    """Pictures as they are stored, and as the model could see each in five epochs.

    Args:
        config: The recipe.
        records: Where the pictures come from.
        count: How many pictures.
        seed: Another seed shows other pictures and draws.

    Returns:
        The figure.

    >>> figure = kit.plots.augmentations(config, train, count=1)
    """
    check_config(config)
    table = check_records(records).table
    rows = sample_rows(table, whole_number("count", count, 1, MOST_ROWS), whole_number("seed", seed, 0))
    tiled = np.tile(rows, _DRAWS)  # So that mixup meets another picture.
    keys = key(seed, np.arange(len(tiled)))
    whole = slice(0, len(tiled))
    fill = training_fill(config, record_pixels([records], config, cache=False))(Pictures(tiled, keys, keys))
    (seen,) = in_parallel([fill], len(tiled), shape_of(config))
    augment = augment_of(config)
    shape = shape_of(config)
    draws = draw_effects(augment, keys, shape) | draw_mixing(augment, keys, shape)[0]
    on_host.apply_effects(seen, draws, whole)
    on_host.mix(seen, draws)
    pictures = []
    captions = []
    for place, data in enumerate(stored_images(records).read(rows)):
        pictures += [decode_image(data), *seen[place :: len(rows)]]
        captions += [table.ids[rows[place]], *(f"draw {number + 1}" for number in range(_DRAWS))]
    title = f"Stored {pictures_of(table)}, and five augmented draws of each"
    return picture_grid(pictures, captions, title, columns=_DRAWS + 1)


def backbone(config: Config) -> "Figure":
    """A recipe's backbone at a glance: each size of feature map, and the weights that lead to it.

    Args:
        config: The recipe. Its backbone is built, but no weights are loaded.

    Returns:
        The figure.

    >>> figure = kit.plots.backbone(config)
    """
    check_config(config)
    current()
    from kitlib.models.backbones import backbone_of
    from kitlib.models.layers import building

    with building("float32", config.seed):
        model = backbone_of(config).build(config.size)
    stages: dict[tuple[int, ...], tuple[tuple[int, ...], int]] = {}
    side: tuple[int, ...] = shape_of(config)
    for layer in model.layers:
        shape = getattr(getattr(layer, "output", None), "shape", (None, 0))[1:]
        if len(shape) != 3 or shape[:2] != (1, 1):  # A squeeze-and-excitation gate belongs to its stage.
            side = shape[:-1]
        last, count = stages.get(side, (shape, 0))
        stages[side] = shape if shape[:-1] == side else last, count + layer.count_params()
    labels, counts = zip(*stages.values(), strict=True)
    figure, (axis,) = new_figure(8, 1.2 + 0.34 * len(stages))
    bars = axis.barh([" × ".join(map(str, shape)) for shape in labels], counts, color=BLUE)
    axis.bar_label(bars, fmt="{:,.0f}", padding=3)
    axis.set(xlabel="Weights", xticks=[], xlim=(0, 1.15 * max(*counts, 1)))
    axis.set(ylabel="Feature map", ylim=(len(stages) - 0.5, -0.5))
    name = config.backbone if isinstance(config.backbone, str) else function_name(config.backbone)
    axis.set_title(f"{plain(name)}: {model.count_params():,} weights")
    return figure


def schedule(config: Config, train: Records, *, replicas: int | None = None) -> "Figure":
    """The learning rate of each step of the first fold.

    The cuts of schedule="plateau" depend on the validation, so only `history` can show them.

    Args:
        config: The recipe.
        train: The training records, which set the number of steps.
        replicas: By default, this machine's.

    Returns:
        The figure.

    >>> figure = kit.plots.schedule(config, train, replicas=8)
    """
    check_config(config)
    examples = Examples(config, train)
    replicas = current().replicas if replicas is None else replicas
    batches = TrainingBatches(config, examples, examples.fold_numbers()[0], replicas)
    steps = batches.steps
    if (total := steps * config.epochs) > _MOST_STEPS:
        raise KitError(f"{total:,} steps are too many to draw, above {_MOST_STEPS:,}. Plot fewer epochs.")
    by_epoch = [epoch_rates(config, batches.size, steps, epoch) for epoch in range(config.epochs)]
    rates = np.concatenate(by_epoch)
    figure, (axis,) = new_figure(8, 3.4)
    axis.stairs(rates, baseline=None, color=BLUE, linewidth=1.5)
    axis.set(xlabel="Step", ylabel="Learning rate", xlim=(0, len(rates)), ylim=(0, 1.08 * rates.max()))
    axis.ticklabel_format(axis="y", style="plain")
    epochs = axis.secondary_xaxis("top", functions=(lambda step: step / steps, lambda epoch: epoch * steps))
    epochs.set_xlabel("Epoch")
    epochs.xaxis.get_major_locator().set_params(integer=True)
    division = f"{batches.epoch_size:,} // ({config.batch_size} × {replicas}) = {steps:,} steps an epoch"
    figure.suptitle(f"{fold_name(batches.fold).capitalize()}: {division}, peak rate {rates.max():.3g}")
    return figure


def history(run: Run | Sequence[Run]) -> "Figure":
    """The losses, the validation score and the learning rate by epoch.

    Args:
        run: A run, complete or not, which gets a line for each fold. Or a list of runs, which get a line
            each: the mean over the folds that they share.

    Returns:
        The figure.

    >>> figure = kit.plots.history(run)
    """
    runs: list[Any] = list(run) if isinstance(run, list | tuple) else [run]
    if wrong := [type(given).__name__ for given in runs or [run] if not isinstance(given, Run)]:
        raise KitError(f"history plots a Run, not a {wrong[0]}. Pass cross_validate's result, or a list.")
    lines, heading = _lines_by_run(runs) if len(runs) > 1 else _lines_by_fold(runs[0])
    metrics = dict.fromkeys(plain(metric_for(run.metric, task_of(run.table)).title) for run in runs)
    panels = {
        "loss": "Training loss",
        "val_loss": "Validation loss",
        "val_score": f"Validation {', '.join(metrics)}",
        "learning_rate": "Learning rate, last step",
    }
    shown = [name for name in panels if not lines or any(rows[name].notna().any() for _, rows in lines)]
    figure, axes = new_figure(2.7 * len(shown), 3.3, 1, len(shown))
    for axis, column in zip(axes, shown, strict=True):
        for _, rows in lines:
            axis.plot(*rows[["epoch", column]].dropna().to_numpy().T, "o-", markersize=3, linewidth=1.2)
        axis.set(title=panels[column], xlabel="Epoch")
        axis.set_xlim(0.5, max(run.config.epochs for run in runs) + 0.5)
        axis.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    if lines:
        labels = [label for label, _ in lines]
        columns = 8 if len(runs) == 1 else 4
        figure.legend(axes[0].lines, labels, loc="outside lower center", ncols=columns, frameon=False)
    figure.suptitle(heading)
    return figure


def gradcam(
    run: Run, records: Records, *, fold: int | None = None, count: int = 6, seed: int = 0
) -> "Figure":
    """Where the model looks: the parts of each picture that raise its highest output (Grad-CAM).

    Args:
        run: The run.
        records: Where the pictures come from. The classes take turns.
        fold: Whose model to use. By default, a training picture goes to the model that did not train on it.
        count: How many pictures, or with `fuse` cases.
        seed: Another seed shows others.

    Returns:
        The figure, with each picture above its map. A case's pictures stand side by side.

    >>> figure = kit.plots.gradcam(run, train, count=2)
    """
    check_type("run", run, Run, "a Run", "Pass what cross_validate returns.")
    table = check_records(records).table
    columns = task_of(run.table).columns
    rows = sample_rows(table, whole_number("count", count, 1, MOST_ROWS), whole_number("seed", seed, 0))
    if run.config.fuse:
        lines = shown_cases(run, records, rows, fold)
    else:
        lines = [dict.fromkeys(rows[start : start + 6].tolist(), "") for start in range(0, len(rows), 6)]
    shown = [row for line in lines for row in line]
    found = dict(zip(shown, gradcam_of(run, records, np.array(shown), fold), strict=True))
    tiles: list[list[tuple[Any, str]]] = []
    for line in lines:
        # Within a case, the maps share one scale, so that a picture which does not count stays dark.
        brightest = max(found[row][1].max() for row in line) if run.config.fuse else 0
        above = []
        below = []
        for row, note in line.items():
            picture, evidence, column, value = found[row]
            above.append((picture, f"{table.ids[row]}\n{note}".strip()))
            glowing = _glowing(picture, evidence / (brightest or evidence.max() or 1))
            below.append((glowing, f"{columns[column]} {value:.3f}"))
        tiles += [above, below]
    return lines_of_pictures(tiles, f"Where '{run.name}' looks, in orange")


def masks(run: Run, records: Records, *, fold: int | None = None, count: int = 6, seed: int = 0) -> "Figure":
    """What a run with `mask_loss` has learnt of where the object is.

    Args:
        run: The run.
        records: Where the pictures come from. They need no masks.
        fold: Whose model to use. By default, a training picture goes to the model that did not train on it.
        count: How many pictures.
        seed: Another seed shows others.

    Returns:
        The figure, with each picture above its true mask, if it has one, and the model's.

    >>> from PIL import Image
    >>> Image.new("L", (16, 16), 255).save(f"{table.ids[0]}_mask.png")
    >>> masked = kit.write_records(table, data / "jpeg/train", "masked", 16, masks="{id}_mask.png")
    >>> guided = config.replace(mask_loss=0.5)
    >>> run = kit.cross_validate(guided, masked, out="runs/masked", folds=[0])  # doctest: +ELLIPSIS
    Fold 0: ...
    >>> figure = kit.plots.masks(run, masked, count=2)
    """
    check_type("run", run, Run, "a Run", "Pass what cross_validate returns.")
    table = check_records(records).table
    rows = sample_rows(table, whole_number("count", count, 1, MOST_ROWS), whole_number("seed", seed, 0))
    learnt = masks_of(run, records, rows, fold)
    has_mask = stored_masks(records).checksums > 0
    columns = []
    for row, pixels, drawn in zip(rows, as_the_model_sees(run, records, rows), learnt, strict=True):
        picture = pixels[..., :3]
        mask = pixels[..., 3].astype(np.float32) / 255
        true = _glowing(picture, mask), "true" if has_mask[row] else "no mask"
        columns.append([(picture, table.ids[row]), true, (_glowing(picture, drawn), "learnt")])
    sixes = [columns[start : start + 6] for start in range(0, len(columns), 6)]
    lines = [list(line) for six in sixes for line in zip(*six, strict=True)]
    return lines_of_pictures(lines, f"The masks that '{run.name}' has learnt, in orange")


def _glowing(picture: np.ndarray, evidence: np.ndarray) -> np.ndarray:
    heat = Image.fromarray(evidence).resize(picture.shape[1::-1], Image.Resampling.BILINEAR)
    share = 0.7 * np.asarray(heat)[..., None]
    glowing = picture.mean(axis=2, keepdims=True) * (1 - share) + share * np.array([255, 120, 0])
    return glowing.astype(np.uint8)


def _lines_by_fold(run: Run) -> tuple[list[tuple[str, pd.DataFrame]], str]:
    lines = [(fold_name(fold), rows) for fold, rows in run.history.groupby("fold")]
    unfinished = set(run.history["fold"]) & set(run.folds_left)
    state = ": no epoch has ended yet" if not lines else ": not complete" if unfinished else ""
    return lines, f"{plain(run.name)}{state}"


def _lines_by_run(runs: list[Run]) -> tuple[list[tuple[str, pd.DataFrame]], str]:
    shared = sorted(set.intersection(*(set(run.history["fold"]) for run in runs)))
    if not shared:
        names = some(run.name for run in runs)
        raise KitError(f"The runs {names} share no fold. Train one fold in all of them.")
    lines = []
    for run in runs:
        rows = run.history[run.history["fold"].isin(shared)]
        lines.append((plain(run.name), rows.groupby("epoch", as_index=False).mean()))
    which = fold_name(shared[0]).capitalize() if len(shared) == 1 else f"The mean of folds {some(shared, 10)}"
    return lines, f"{which}, which the runs share"


def diagnosis(speeds: pd.Series) -> "Figure":
    """The speed of each stage, with the bottleneck marked.

    Args:
        speeds: What `diagnose` returned.

    Returns:
        The figure.

    >>> figure = kit.plots.diagnosis(pd.Series({"input": 900, "transfer": 8000, "compute": 2000}))
    """
    if not isinstance(speeds, pd.Series) or not {"input", "transfer", "compute"} <= set(speeds.index):
        raise KitError("diagnosis plots the Series that diagnose(config, train) returns. Pass that.")
    rivals = speeds[["input", "transfer", "compute"]]
    slowest = rivals.idxmin()
    colours = [ORANGE if name == slowest else BLUE if name in rivals else GREY for name in speeds.index]
    figure, (axis,) = new_figure(8, 1.2 + 0.36 * len(speeds))
    stages = [_STAGES.get(name, plain(name)) for name in speeds.index]
    bars = axis.barh(stages, speeds, color=colours, log=True)
    axis.bar_label(bars, fmt="{:,.0f}", padding=3)
    axis.set(xlabel="Images per second, on a log scale", xlim=(speeds.min() / 3, speeds.max() * 3))
    axis.set(title=f"The bottleneck is {slowest}", ylim=(len(speeds) - 0.5, -0.5))
    return figure
