"""Turning each example's key into the numbers that say how it is augmented."""

import numpy as np
from scipy.special import betaincinv, ndtri

from kitlib.config.augment import Augment
from kitlib.inputs.keys import uniform

Draws = dict[str, np.ndarray]
FRACTION_BITS = 10
BLUR_RADIUS = 2
_DISTORTION_CELLS = 5
_DISTORTION_STRETCH = 0.3


def warps(augment: Augment) -> bool:
    return any((augment.rotation, augment.shear, augment.zoom, augment.shift, augment.distortion))


def draw_warps(augment: Augment, keys: np.ndarray, size: int, source_size: int) -> np.ndarray:
    """Lookup tables [example, 4, size] for the crop and the warp, in fixed point.

    Output pixel (i, j) comes from row `t[0, i] + t[1, j]` and column `t[2, i] + t[3, j]` of the source.
    A sum of two tables is all the per-pixel work, which is what makes the warp fast.
    """
    normal = ndtri(uniform(keys, "geometry", 6)).T[..., None]
    angle, shear = np.radians(augment.rotation * normal[0]), np.radians(augment.shear * normal[1])
    rows, columns = (
        (_grid(augment, keys, size, axis) + augment.shift * normal[2 + axis])
        / np.maximum(1 + augment.zoom * normal[4 + axis], 0.25)
        for axis in (0, 1)
    )
    corner = np.floor(uniform(keys, "crop", 2) * (source_size - size + 1)).T[..., None]
    centre = corner + size / 2
    tables = [
        np.cos(angle) * rows + centre[0],
        np.sin(angle + shear) * columns,
        -np.sin(angle) * rows + centre[1],
        np.cos(angle + shear) * columns,
    ]
    return np.rint(np.stack(tables, axis=1) * 2**FRACTION_BITS).astype(np.int32)


def _grid(augment: Augment, keys: np.ndarray, size: int, axis: int) -> np.ndarray:
    """Pixel centres along one axis, from the middle. Distortion stretches some cells and squeezes others."""
    centres = np.arange(size) + 0.5
    if not augment.distortion:
        return centres - size / 2
    stretch = 1 + _DISTORTION_STRETCH * (2 * uniform(keys, f"stretch {axis}", _DISTORTION_CELLS) - 1)
    stretch = np.where(uniform(keys, "distortion", 1) < augment.distortion, stretch, 1.0)
    widths = stretch[:, (centres * _DISTORTION_CELLS / size).astype(int)]
    widths *= size / widths.sum(axis=1, keepdims=True)
    return np.cumsum(widths, axis=1) - widths / 2 - size / 2


def draw_effects(augment: Augment, keys: np.ndarray, size: int) -> Draws:
    """What `effects.apply` does to each example. An effect that is off has no entry, and costs nothing."""
    draws: Draws = {}
    allowed = np.array([augment.flip_horizontal, augment.flip_vertical, augment.transpose])
    if allowed.any():
        draws["flips"] = (uniform(keys, "flips", 3) < 0.5) & allowed
    spread = np.array([augment.saturation, augment.contrast, augment.brightness])
    if spread.any():
        draws["colour"] = (spread * (2 * uniform(keys, "colour", 3) - 1)).astype(np.float32)
    if augment.blur:
        chance, width = uniform(keys, "blur", 2).T[..., None]
        offsets = np.arange(-BLUR_RADIUS, BLUR_RADIUS + 1)
        taps = np.where(chance < augment.blur, np.exp(-0.5 * (offsets / (0.5 + width)) ** 2), offsets == 0)
        draws["blur"] = (taps / taps.sum(axis=1, keepdims=True) - (offsets == 0)).astype(np.float32)
    if augment.dropout:
        centres = uniform(keys, "holes", 2 * augment.dropout_holes).reshape(len(keys), -1, 2)
        sides = augment.dropout_size * (uniform(keys, "dropout", 1) < augment.dropout)
        draws["holes"] = _squares(centres, sides[..., None], size)
    return draws


def draw_mixing(augment: Augment, keys: np.ndarray, size: int) -> tuple[Draws, np.ndarray]:
    """MixUp and CutMix with the previous example of the batch, and the share of the label that it gets."""
    if not (augment.mixup or augment.cutmix):
        return {}, np.zeros((len(keys), 1), np.float32)
    choice, amount = uniform(keys, "mixing", 2).T[..., None]
    cut = choice < (0.5 if augment.mixup and augment.cutmix else float(not augment.mixup))
    alpha = np.where(cut, augment.cutmix, augment.mixup)
    share = betaincinv(alpha, alpha, amount)
    share = np.minimum(share, 1 - share)  # An example stays mostly itself, as its metadata does.
    box = _squares(uniform(keys, "cut", 2), np.sqrt(share) * cut, size)
    area = (box[:, 2:] - box[:, :2]).prod(axis=1, keepdims=True) / size**2
    draws = {"blend": (share * ~cut).astype(np.float32), "paste": box[:, None]}
    return draws, np.where(cut, area, share).astype(np.float32)


def _squares(centres: np.ndarray, sides: np.ndarray, size: int) -> np.ndarray:
    """(top, left, bottom, right) in pixels, from fractions of the image, cut off at its edges."""
    corners = np.rint((centres - sides / 2) * size)
    return np.concatenate([corners, corners + np.rint(sides * size)], axis=-1).clip(0, size).astype(np.int32)
