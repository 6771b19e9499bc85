"""What to augment, and how much."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kitlib._arguments import check_choice, real_number, whole_number
from kitlib._functions import mistake
from kitlib.config.settings import Settings, restore_function


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Augment(Settings):
    """How training images are changed at random. Everything is off unless it is set.

    Augmentation settings:
        flip_horizontal, flip_vertical, transpose: Each of these is done to half of the images, chosen at
            random. Images that are not square are never transposed.
        rotation, shear: Each image is turned, or sheared, by a random angle. This is the angle's standard
            deviation, in degrees.
        zoom: Each axis of the image is scaled by a random factor around 1. This is the factor's standard
            deviation.
        shift: Each image is moved by a random distance. This is the distance's standard deviation, in pixels.
        distortion: The probability that an image gets a grid distortion.
        saturation, contrast: The saturation, or the contrast, is multiplied by a random factor within 1 ±
            this.
        brightness: A random offset is added to the pixels. It lies within ± this share of their range.
        blur: The probability that an image gets a Gaussian blur.
        dropout: The probability that black squares are drawn on an image.
        dropout_holes, dropout_size: The number of those squares, and the side of each as a share of the
            image's side.
        mixup, cutmix: Mixup blends two images, and CutMix pastes a part of one into another. This is the α of
            the Beta distribution that their shares are drawn from. If both are set, each image gets one of
            the two.
        function: Your own augmentation, which is applied after the warp (the rotation, shear, zoom, shift and
            distortion). Give a TensorFlow function of (image, seed) or of the image alone, or an
            albumentations `Compose`.
        interpolation: How the warp reads values between pixels: "nearest" or "bilinear".
        same_in_case: Whether all images of a case get the same flips, crop and warp, and the same seed for
            your function. It needs `fuse`.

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
    interpolation: str = "nearest"
    same_in_case: bool = False

    def __post_init__(self) -> None:
        self._check_switches("flip_horizontal flip_vertical transpose same_in_case")
        self._check_numbers("rotation shear shift mixup cutmix", real_number, "[0, inf)")
        self._check_numbers("zoom saturation contrast brightness", real_number, "[0, 1]")
        self._check_numbers("distortion blur dropout", real_number, "[0, 1]")
        self._check_numbers("dropout_holes", whole_number, 1, 1000)
        self._check_numbers("dropout_size", real_number, "(0, 1)")
        self._set("function", restore_function("augment", self.function))
        check_choice("interpolation", self.interpolation, ("nearest", "bilinear"))
        if self.function is not None and not callable(self.function):
            raise mistake("augment", f"has function={self.function!r}")

    @staticmethod
    def named(name: str) -> "Augment":
        """The settings that a name stands for, to look at or to change.

        Args:
            name: "none", "flips", "light", "reference" or "winner".

        Returns:
            The Augment.

        >>> Augment.named("flips")
        Augment(flip_horizontal=True, flip_vertical=True, transpose=True)
        """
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
        rotation=10,
        zoom=0.06,
        shift=16,
        distortion=0.7,
        blur=0.5,
        dropout=0.7,
        dropout_holes=1,
        dropout_size=0.375,
        **_COLOUR,
    ),
}
