"""Turning each example's key into the numbers that say how it is augmented."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, ndtri

from kitlib.config.augment import Augment
from kitlib.inputs.keys import uniform

Draws = dict[str, np.ndarray]
Shape = tuple[int, int]
BLUR_RADIUS = 2
_DISTORTION_CELLS = 5
_DISTORTION_STRETCH = 0.3


def warps(augment: Augment) -> bool:
    return any((augment.rotation, augment.shear, augment.zoom, augment.shift, augment.distortion))


class Warps(NamedTuple):
    """An output pixel that is (down, across) from the middle comes from `matrix @ (down, across) + centre`.

    Pixel k covers the positions from k to k + 1. With distortion, `grids` gives each output row's `down`
    and each column's `across`.
    """

    matrices: np.ndarray
    centres: np.ndarray
    grids: tuple[np.ndarray, np.ndarray] | None


def draw_warps(augment: Augment, keys: np.ndarray, shape: Shape, source_shape: Shape) -> Warps:
    """The crop and the warp of each example."""
    normal = ndtri(uniform(keys, "geometry", 6))
    angle = np.radians(augment.rotation * normal[:, 0])
    shear = np.radians(augment.shear * normal[:, 1])
    turns = [np.cos(angle), np.sin(angle + shear), -np.sin(angle), np.cos(angle + shear)]
    zooms = np.maximum(1 + augment.zoom * normal[:, None, 4:], 0.25)
    matrices = np.stack(turns, axis=1).reshape(-1, 2, 2) / zooms
    corners = np.floor(uniform(keys, "crop", 2) * (np.subtract(source_shape, shape) + 1))
    centres = corners + np.divide(shape, 2) + (matrices * augment.shift * normal[:, None, 2:4]).sum(axis=2)
    if not augment.distortion:
        return Warps(matrices, centres, None)
    return Warps(matrices, centres, (_grid(augment, keys, shape[0], 0), _grid(augment, keys, shape[1], 1)))


def _grid(augment: Augment, keys: np.ndarray, size: int, axis: int) -> np.ndarray:
    """Pixel centres along one axis, from the middle. Distortion stretches some cells and squeezes others."""
    centres = np.arange(size) + 0.5
    stretch = 1 + _DISTORTION_STRETCH * (2 * uniform(keys, f"stretch {axis}", _DISTORTION_CELLS) - 1)
    stretch = np.where(uniform(keys, "distortion", 1) < augment.distortion, stretch, 1.0)
    widths = stretch[:, (centres * _DISTORTION_CELLS / size).astype(int)]
    widths *= size / widths.sum(axis=1, keepdims=True)
    return np.cumsum(widths, axis=1) - widths / 2 - size / 2


def draw_effects(
    augment: Augment, keys: np.ndarray, shape: Shape, geometry: np.ndarray | None = None
) -> Draws:
    """What `effects.augmented` does to each example. An effect that is off has no entry, and no cost.

    `geometry` are the keys for the flips, where a case shares them.
    """
    draws: Draws = {}
    transposes = augment.transpose and shape[0] == shape[1]
    allowed = np.array([augment.flip_horizontal, augment.flip_vertical, transposes])
    if allowed.any():
        draws["flips"] = (uniform(keys if geometry is None else geometry, "flips", 3) < 0.5) & allowed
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
        draws["holes"] = _squares(centres, sides[..., None], shape)
    return draws


def draw_mixing(augment: Augment, keys: np.ndarray, shape: Shape) -> tuple[Draws, np.ndarray]:
    """MixUp and CutMix with the previous example of the batch, and the share of the label that it gets."""
    if not (augment.mixup or augment.cutmix):
        return {}, np.zeros((len(keys), 1), np.float32)
    choice, amount = uniform(keys, "mixing", 2).T[..., None]
    cut = choice < (0.5 if augment.mixup and augment.cutmix else float(not augment.mixup))
    alpha = np.where(cut, augment.cutmix, augment.mixup)
    share = betaincinv(alpha, alpha, amount)
    share = np.minimum(share, 1 - share)  # An example stays mostly itself, as its metadata does.
    box = _squares(uniform(keys, "cut", 2), np.sqrt(share) * cut, shape)
    area = (box[:, 2:] - box[:, :2]).prod(axis=1, keepdims=True) / math.prod(shape)
    draws = {"blend": (share * ~cut).astype(np.float32), "paste": box[:, None]}
    return draws, np.where(cut, area, share).astype(np.float32)


def _squares(centres: np.ndarray, sides: np.ndarray, shape: Shape) -> np.ndarray:
    """(top, left, bottom, right) in pixels, from fractions of the image, cut off at its edges."""
    corners = np.rint((centres - sides / 2) * shape)
    boxes = np.concatenate([corners, corners + np.rint(sides * shape)], axis=-1)
    return boxes.clip(0, [*shape, *shape]).astype(np.int32)
