"""The size that suits each data set, and the recipes of `Workspace.recipe`."""

from collections.abc import Collection
from typing import Any

from kitlib.config.augment import Augment
from kitlib.config.catalog import as_shape
from kitlib.config.config import Config, Size
from kitlib.hardware import machine
from kitlib.notebook.layouts import ISIC_2024, SIIM, SYNTHETIC

_SIZES = {SYNTHETIC: 64, SIIM: 384, ISIC_2024: 128}
_SMALL = 256
_LARGEST = 512
_TINY = {"backbone": "tiny", "batch_size": 8, "learning_rate": 5e-3}
_DEMO = {"epochs": 5, "augment": "light", "tta": 4}
# The rates are literal, so that one Colab chip does not get an eighth of what eight Kaggle chips get.
_B0 = {"backbone": "efficientnet_b0", "batch_size": 32, "learning_rate": 3e-4}
_B3 = {"backbone": "efficientnet_b3", "batch_size": 16, "learning_rate": 2e-4}
_REAL = {"epochs": 12, "label_smoothing": 0.05, "augment": "reference", "tta": 8}
# With 393 positives in 401,059 rows, an epoch of all rows would be nearly all negatives.
_RARE_POSITIVES = {"positive_share": 0.1, "epoch_size": 16_384, "epochs": 8, "metric": "pauc", "tta": 2}
# Notebook 03 shows these. They suit pictures of skin, which have no right way up.
_PLAIN = Config(**_B0, epochs=12, augment="reference", tta=4)  # type: ignore[arg-type]
_UPRIGHT = {
    "augment": Augment(flip_horizontal=True, rotation=10, zoom=0.1, contrast=0.2, brightness=0.1),
    "tta": 2,
}
_CHANGES: dict[str, tuple[dict[str, Any], str]] = {
    SIIM: ({}, ""),
    SYNTHETIC: ({**_TINY, **_DEMO}, "The demo has to be quick on a CPU"),
    ISIC_2024: ({"positive_share": 0.1, "epoch_size": 16_384}, "A plain epoch would hardly hold a positive"),
}


def suited(config: Config, name: str) -> Config:
    """The plain recipe, changed for the data of this name. What the user has edited in it stays."""
    unknown = "kitlib does not know this data, so pictures are mirrored and tilted, but never upside down"
    changes, reason = _CHANGES.get(name, (_UPRIGHT, unknown))
    unedited = [setting for setting in changes if getattr(config, setting) == getattr(_PLAIN, setting)]
    made = {setting: changes[setting] for setting in unedited if changes[setting] != getattr(config, setting)}
    if made:
        print(f"{reason}: {', '.join(f'{setting}={value!r}' for setting, value in made.items())}.")
    return config.replace(**made)


def default_size(name: str, available: Collection[int]) -> int:
    """The size that suits the data, or else the nearest of those that records are `available` in."""
    size = _SIZES.get(name, _SMALL)
    if machine.platform() == "colab":
        size = min(size, _SMALL)
    largest_first = sorted(available, reverse=True)  # So that a tie goes to the larger.
    nearest = min(largest_first, key=lambda candidate: abs(candidate - size), default=size)
    return min(nearest, _LARGEST)


def recipe(name: str, size: Size) -> dict[str, Any]:
    """The settings of a Config for the data of this name. They never depend on the accelerator.

    >>> recipe(SIIM, 256)["backbone"], recipe(SIIM, 384)["backbone"]
    ('efficientnet_b0', 'efficientnet_b3')
    """
    if name == SYNTHETIC:
        return {**_TINY, **_DEMO, "size": size}
    backbone = _B0 if max(as_shape(size)) <= _SMALL else _B3
    sampling = _RARE_POSITIVES if name == ISIC_2024 else {}
    return {**backbone, **_REAL, **sampling, "size": size}
