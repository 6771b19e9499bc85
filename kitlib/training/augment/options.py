"""What to augment, and how much."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kitlib._errors import KitError, check_choice
from kitlib.training.settings import Settings, restore_function


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Augment(Settings):
    """Augmentation settings, all off by default. docs/settings.md describes each.

    >>> Augment.named("reference").replace(dropout=0.75).rotation
    180.0
    """

    flip_horizontal: bool = False
    flip_vertical: bool = False
    transpose: bool = False
    rotation: float = 0.0
    shear: float = 0.0
    zoom: float = 0.0
    shift: float = 0.0
    distortion: float = 0.0
    saturation: float = 0.0
    contrast: float = 0.0
    brightness: float = 0.0
    blur: float = 0.0
    dropout: float = 0.0
    dropout_holes: int = 8
    dropout_size: float = 0.2
    mixup: float = 0.0
    cutmix: float = 0.0
    function: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        self._check_switches("flip_horizontal flip_vertical transpose")
        self._check_numbers("rotation shear shift mixup cutmix", "[0, inf)")
        self._check_numbers("zoom distortion saturation contrast brightness blur dropout", "[0, 1]")
        self._check_numbers("dropout_holes", "[1, inf)", whole=True)
        self._check_numbers("dropout_size", "(0, 1)")
        self._set("function", restore_function(self.function))
        if self.function is not None and not callable(self.function):
            raise KitError(f"function={self.function!r} is not valid. Give a function of (image, seed).")

    @staticmethod
    def named(name: str) -> "Augment":
        """One of "none", "flips", "light", "reference" and "winner"."""
        check_choice("augment", name, _NAMED)
        return _NAMED[name]


_FLIPS = Augment(flip_horizontal=True, flip_vertical=True, transpose=True)
_COLOUR: dict[str, Any] = {"saturation": 0.3, "contrast": 0.2, "brightness": 0.1}
# Stored configs refer to these by name, so their values must not change.
_NAMED = {
    "none": Augment(),
    "flips": _FLIPS,
    "light": _FLIPS.replace(**_COLOUR),
    "reference": Augment(flip_horizontal=True, rotation=180, shear=2, zoom=0.125, shift=8, **_COLOUR),
    "winner": _FLIPS.replace(
        rotation=10, zoom=0.06, shift=16, distortion=0.7, blur=0.5,
        dropout=0.7, dropout_holes=1, dropout_size=0.375, **_COLOUR,
    ),
}  # fmt: skip
