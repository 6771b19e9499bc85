"""Filling a backbone with pretrained weights."""

from typing import Any

from kitlib._errors import KitError
from kitlib.training.backbones.catalog import check_weights


def load_pretrained(model: Any, name: str, weights: str | None) -> None:
    """Fill `model`, which `build_backbone(name, ...)` made, in place."""
    check_weights(name, weights)
    if weights is None or (name, weights) == ("tiny", "auto"):
        return
    raise KitError(f"weights={weights!r} cannot be loaded by this version. Use weights=None.")
