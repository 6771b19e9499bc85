"""Augmenting uint8 images with OpenCV, whose calls leave Python's lock to other threads.

The warp is always done here: a gather on a TPU would move as many bytes as the whole training step.
The other effects repeat effects.py for images that stay on the host, where its float32 arrays are several
times slower. A test holds the two to the same results.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from kitlib._optional import require
from kitlib.inputs.augmentation.draws import BLUR_RADIUS, Draws, Warps


@cache
def _opencv() -> Any:
    cv2 = require("cv2", "Augmenting images")
    cv2.setNumThreads(1)  # The pipeline has a thread for each core already.
    return cv2


def join_mask(image: np.ndarray, mask: np.ndarray | None, out: np.ndarray) -> None:
    """Fill `out` with the image and, as a fourth channel, its mask or else zeros."""
    cv2 = _opencv()
    height, width = image.shape[:2]
    if mask is None:
        mask = np.zeros((height, width), np.uint8)
    elif mask.shape != (height, width):
        shrinks = mask.shape[0] > height
        mask = cv2.resize(
            mask, (width, height), interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR
        )
    cv2.cvtColor(image, cv2.COLOR_RGB2RGBA, out)
    cv2.insertChannel(mask, out, 3)


def copy(source: np.ndarray, out: np.ndarray) -> None:
    """Between RGB and four channels too, where NumPy would go pixel by pixel."""
    if source.shape == out.shape:
        out[:] = source
    else:
        cv2 = _opencv()
        cv2.cvtColor(source, cv2.COLOR_RGB2RGBA if out.shape[2] == 4 else cv2.COLOR_RGBA2RGB, out)


def warp(
    sources: Sequence[np.ndarray], out: np.ndarray, warps: Warps, part: slice, interpolation: str
) -> None:
    """Fill `out` with each source under its warp, from this `part` of `warps`. Edges are clamped."""
    cv2 = _opencv()
    height, width = out.shape[1:3]
    mode = cv2.INTER_LINEAR if interpolation == "bilinear" else cv2.INTER_NEAREST
    # OpenCV counts (across, down), and from the middle of the first pixel.
    matrices = warps.matrices[part, ::-1, ::-1]
    centres = warps.centres[part, ::-1] - 0.5
    first_pixel = centres - matrices @ [(width - 1) / 2, (height - 1) / 2]
    affine = np.concatenate([matrices, first_pixel[..., None]], axis=2)
    # With a fourth channel a pixel is one word, and the copy brings the source into the processor's cache.
    wide = np.empty((*sources[0].shape[:2], 4), np.uint8)
    spare = np.empty((height, width, 4), np.uint8)
    has_masks = out.shape[3] == 4
    for index, source in enumerate(sources):
        copy(source, wide)
        warped = out[index] if has_masks else spare
        if warps.grids is None:
            flags = mode | cv2.WARP_INVERSE_MAP
            cv2.warpAffine(wide, affine[index], (width, height), warped, flags, cv2.BORDER_REPLICATE)
        else:
            down, across = (grid[part][index] for grid in warps.grids)
            x, y = (
                np.add.outer(np.float32(by_row * down + centre), np.float32(by_column * across))
                for (by_column, by_row), centre in zip(matrices[index], centres[index], strict=True)
            )
            cv2.remap(wide, x, y, mode, warped, cv2.BORDER_REPLICATE)
        if not has_masks:
            copy(warped, out[index])


def apply_effects(images: np.ndarray, draws: Draws, part: slice) -> None:
    """In place, what `effects.augmented` does before mixing, to within the rounding of uint8."""
    cv2 = _opencv()
    for image, row in zip(images, range(part.start, part.stop), strict=True):
        if "flips" in draws:
            horizontal, vertical, transpose = draws["flips"][row]
            if horizontal or vertical:
                cv2.flip(image, -1 if horizontal and vertical else int(horizontal), image)
            if transpose:
                image[:] = cv2.transpose(image)
        if "colour" in draws:
            _colour(image, *draws["colour"][row].tolist())
        if "blur" in draws and (taps := draws["blur"][row].copy()).any():
            taps[BLUR_RADIUS] += 1
            image[:] = cv2.sepFilter2D(image, -1, taps, taps, borderType=cv2.BORDER_REPLICATE)
        for top, left, bottom, right in draws["holes"][row] if "holes" in draws else ():
            image[top:bottom, left:right] = 0


def mix(images: np.ndarray, draws: Draws) -> None:
    """In place, MixUp and CutMix of a whole batch."""
    if "blend" not in draws:
        return
    last = images[-1].copy()
    for row in reversed(range(len(images))):  # Backwards, so that the image before is not yet mixed.
        image = images[row]
        previous = images[row - 1] if row else last
        share = float(draws["blend"][row, 0])
        top, left, bottom, right = draws["paste"][row, 0]
        _opencv().addWeighted(image, 1 - share, previous, share, 0, image)
        image[top:bottom, left:right] = previous[top:bottom, left:right]


def _colour(image: np.ndarray, saturation: float, contrast: float, brightness: float) -> None:
    cv2 = _opencv()
    channels = cv2.split(image)
    red, green, blue = channels
    largest = cv2.max(cv2.max(red, green), blue)
    vivid: Any = ()
    if saturation > 0:  # The few pixels that cannot take all of it go only until their smallest channel is 0.
        smallest = cv2.min(cv2.min(red, green), blue)
        vivid = np.flatnonzero(cv2.convertScaleAbs(largest, alpha=saturation / (1 + saturation)) > smallest)
    for channel in channels:
        if len(vivid):
            low, high, own = (np.float32(plane.ravel()[vivid]) for plane in (smallest, largest, channel))
        cv2.addWeighted(channel, 1 + saturation, largest, -saturation, 0, channel)
        if len(vivid):
            factor = np.minimum(saturation, low / np.maximum(high - low, 1))
            channel.ravel()[vivid] = np.rint(own + (own - high) * factor)
        offset = 255 * brightness - contrast * cv2.sumElems(channel)[0] / channel.size
        cv2.addWeighted(channel, 1 + contrast, channel, 0, offset, channel)
    cv2.merge(channels, image)
