"""The size that suits each data set, and the recipes of `Workspace.recipe`."""

from collections.abc import Collection
from typing import Any

from kitlib.config.catalog import as_shape
from kitlib.config.config import Size
from kitlib.hardware import machine
from kitlib.notebook.layouts import ISIC_2024, SIIM, SYNTHETIC

_SIZES = {SYNTHETIC: 64, SIIM: 384, ISIC_2024: 128}
_SMALL, _LARGEST = 256, 512
_TINY = {"backbone": "tiny", "batch_size": 8, "learning_rate": 5e-3}
_DEMO = {"epochs": 5, "augment": "light", "tta": 4}
# The rates are literal, so that one Colab chip does not get an eighth of what eight Kaggle chips get.
_B0 = {"backbone": "efficientnet_b0", "batch_size": 32, "learning_rate": 3e-4}
_B3 = {"backbone": "efficientnet_b3", "batch_size": 16, "learning_rate": 2e-4}
_REAL = {"epochs": 12, "label_smoothing": 0.05, "augment": "reference", "tta": 8}
# With 393 positives in 401,059 rows, an epoch of all rows would be nearly all negatives.
_RARE_POSITIVES = {"positive_share": 0.1, "epoch_size": 16_384, "epochs": 8, "metric": "pauc", "tta": 2}


def default_size(name: str, available: Collection[int]) -> int:
    """The size that suits the data, or else the nearest of those that records are `available` in."""
    size = _SIZES.get(name, _SMALL)
    if machine.platform() == "colab":
        size = min(size, _SMALL)
    nearest = min(sorted(available, reverse=True), key=lambda one: abs(one - size), default=size)
    return min(nearest, _LARGEST)


def recipe(name: str, size: Size) -> dict[str, Any]:
    """The settings of a Config for the data of this name. They never depend on the accelerator.

    >>> recipe(SIIM, 256)["backbone"], recipe(SIIM, 384)["backbone"]
    ('efficientnet_b0', 'efficientnet_b3')
    """
    if name == SYNTHETIC:
        return {**_TINY, **_DEMO, "size": size}
    backbone = _B0 if max(as_shape(size)) <= _SMALL else _B3
    return {**backbone, **_REAL, **(_RARE_POSITIVES if name == ISIC_2024 else {}), "size": size}
