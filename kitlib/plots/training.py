"""Plots of a recipe before it is trained, and of how the training went."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from kitlib._arguments import whole_number
from kitlib._errors import KitError
from kitlib._optional import tensorflow
from kitlib.config.recipe import Config, check_config
from kitlib.config.schedule import epoch_rates
from kitlib.data.images.decoding import decode_image
from kitlib.data.records.records import Records, check_records, stored_images
from kitlib.hardware.devices import current
from kitlib.inputs.augmentation import effects
from kitlib.inputs.batches import TrainingBatches, training_draws
from kitlib.inputs.examples import Examples, fold_name
from kitlib.inputs.keys import key
from kitlib.inputs.pipeline import iterate, training_images
from kitlib.inputs.readers import RecordImages
from kitlib.plots._style import BLUE, GREY, ORANGE, new_figure, picture_grid, plain
from kitlib.plots.data import pictures_of, sample_rows
from kitlib.runs.run import Run
from kitlib.tasks.metrics import TITLES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DRAWS = 5
_STAGES = {
    "read": "read alone",
    "decode": "decode alone",
    "augment": "augment alone",
    "input": "input: all three",
    "transfer": "transfer",
    "compute": "compute",
}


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
    rows = sample_rows(table, whole_number("count", count, 1), whole_number("seed", seed, 0))
    tiled = np.tile(rows, _DRAWS)  # So that mixup meets another picture.
    keys, images = key(seed, np.arange(len(tiled))), RecordImages([records], cache=False)
    once = tensorflow().data.Dataset.range(1)
    dataset = training_images(config, images, slice(0, len(tiled)), once, lambda _: tiled, lambda _: keys)
    (warped,) = iterate(dataset, images, lambda _: tiled, range(1))
    seen = np.rint(effects.apply(warped, training_draws(config, keys)[0])).astype(np.uint8)
    pictures, captions = [], []
    for place, data in enumerate(stored_images(records).read(rows)):
        pictures += [decode_image(data), *seen[place :: len(rows)]]
        captions += [table.ids[rows[place]], *(f"draw {number + 1}" for number in range(_DRAWS))]
    title = f"Stored {pictures_of(table)}, and five augmented draws of each"
    return picture_grid(pictures, captions, title, columns=_DRAWS + 1)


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
    rates = np.concatenate(
        [epoch_rates(config, batches.size, steps, epoch) for epoch in range(config.epochs)]
    )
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


def history(run: Run) -> "Figure":
    """Each fold's losses, validation score and learning rate by epoch.

    Args:
        run: A run, complete or not.

    Returns:
        The figure.

    >>> figure = kit.plots.history(run)
    """
    if not isinstance(run, Run):
        raise KitError(f"history plots a Run, not a {type(run).__name__}. Pass what cross_validate returns.")
    panels = {
        "loss": "Training loss",
        "val_loss": "Validation loss",
        "val_score": f"Validation {TITLES[run.metric]}",
        "learning_rate": "Learning rate, last step",
    }
    frame = run.history
    panels = {name: title for name, title in panels.items() if frame.empty or frame[name].notna().any()}
    figure, axes = new_figure(2.7 * len(panels), 3.3, 1, len(panels))
    for axis, (column, title) in zip(axes, panels.items(), strict=True):
        for fold, rows in frame.dropna(subset=column).groupby("fold"):
            axis.plot(rows["epoch"], rows[column], "o-", markersize=3, linewidth=1.2, label=fold_name(fold))
        axis.set(title=title, xlabel="Epoch", xlim=(0.5, run.config.epochs + 0.5))
        axis.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    if not frame.empty:
        figure.legend(
            *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=8, frameon=False
        )
    state = "" if run.complete else ": no epoch has ended yet" if frame.empty else ": not complete"
    figure.suptitle(f"{plain(run.name)}{state}")
    return figure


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
    bars = axis.barh(
        [_STAGES.get(name, plain(name)) for name in speeds.index], speeds, color=colours, log=True
    )
    axis.bar_label(bars, fmt="{:,.0f}", padding=3)
    axis.set(xlabel="Images per second, on a log scale", xlim=(speeds.min() / 3, speeds.max() * 3))
    axis.set(title=f"The bottleneck is {slowest}", ylim=(len(speeds) - 0.5, -0.5))
    return figure
