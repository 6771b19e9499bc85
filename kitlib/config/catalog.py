"""Which backbones exist, and which weights suit each. Imports nothing heavy."""

import re
from pathlib import PurePath

from kitlib._arguments import check_choice
from kitlib._errors import KitError

_FAMILIES = {
    "tiny": ("tiny",),
    "efficientnet": tuple(f"efficientnet_b{number}" for number in range(8)),
    "efficientnet_v2": tuple(f"efficientnet_v2_{size}" for size in ("b0", "b1", "b2", "b3", "s", "m", "l")),
    "convnext": tuple(f"convnext_{size}" for size in ("tiny", "small", "base", "large")),
    "resnet": tuple(f"resnet{depth}" for depth in (18, 34, 50, 101, 152)),
}
BACKBONES = tuple(name for names in _FAMILIES.values() for name in names)
HUB = "hf:"
TIMM = "timm:"
TRANSFORMERS = "transformers:"
NAMED_WEIGHTS = ("auto", "imagenet", "noisy-student")
# The mean and the standard deviation of each colour, in pixel values of 0 to 255.
IMAGENET_SCALING = ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375))
# The pools that need a class token, and the depths at which each also takes the mean of the patches.
_QUARTERS = (0.25, 0.5, 0.75)
CENTRE_POOL = "token_and_centre"
TOKEN_POOLS = {"token_and_mean": (), "token_and_layers": _QUARTERS, CENTRE_POOL: _QUARTERS}


class NoClassToken(KitError):
    """The backbone suits none of TOKEN_POOLS."""


def no_class_token() -> NoClassToken:
    return NoClassToken("This `pool` needs a transformer with a class token. Leave it as None.")


def is_translated(backbone: object) -> bool:
    """Whether it names a network of timm or transformers."""
    return isinstance(backbone, str) and bool(re.match(rf"({TIMM}|{TRANSFORMERS})\S", backbone))


def family(backbone: str) -> str:
    if is_translated(backbone):
        return backbone.partition(":")[0]
    check_choice("backbone", backbone, (*BACKBONES, f"{TIMM}<name>", f"{TRANSFORMERS}<repo or folder>"))
    return next(family for family, names in _FAMILIES.items() if backbone in names)


def as_shape(size: int | tuple[int, int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def check_size(backbone: str, size: int | tuple[int, int]) -> None:
    """Refuse images that the backbone would shrink to less than a pixel."""
    smallest = 16 if family(backbone) == "tiny" or is_translated(backbone) else 32
    if min(as_shape(size)) < smallest:
        raise KitError(f"size={size} is too small for backbone={backbone!r}. Use {smallest} or more.")


def check_weights(backbone: str, weights: str | None) -> None:
    """Refuse weights that cannot suit the backbone, without touching the disk or the network.

    >>> check_weights("efficientnet_b4", "noisy-student")
    >>> check_weights("resnet18", "hf:timm/resnet18.a1_in1k")
    """
    kind = family(backbone)
    on_hub = kind in ("resnet", "timm")
    named: list[str | None] = [None, "auto"]
    if kind != "tiny" and not is_translated(backbone):
        named.append("imagenet")
    if kind == "efficientnet":
        named.append("noisy-student")
    if weights in named:
        return
    if isinstance(weights, str):
        if weights.startswith(HUB):
            if on_hub and re.fullmatch(r"[\w.-]+/[\w.-]+", weights.removeprefix(HUB)):
                return
        elif _looks_like_a_path(weights):
            return
    choices = [repr(choice) for choice in named]
    if on_hub:
        choices.append("'hf:<owner>/<repo>'")
    raise KitError(
        f"weights={weights!r} is not valid for backbone={backbone!r}. Choose from: {', '.join(choices)}, "
        "or the path of a file or folder (write a folder in the working directory as './name')."
    )


def _looks_like_a_path(text: str) -> bool:
    """A bare word is far more often a misspelt choice than a folder."""
    has_parts = text in (".", "..") or re.search(r"[/\\]", text) or PurePath(text).suffix
    return "://" not in text and bool(has_parts)
