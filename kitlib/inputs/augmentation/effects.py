"""The augmentations that cost little on the chip: flips, colour, blur, dropout and mixing.

They run inside the step. on_host.py does the same to uint8 images, for `kit.dataset` and the plots.
"""

from collections.abc import Mapping
from typing import Any

from kitlib.inputs.augmentation.draws import BLUR_RADIUS

Array = Any


def apply(images: Array, draws: Mapping[str, Array], width: int = 1) -> Array:
    """From uint8 images [batch, height, width, 3] to float32 in 0-255. Draws of zero change nothing.

    `width` images in a row are one example, which is mixed with the one before it.
    """
    xp = images.__array_namespace__()
    if "flips" in draws:
        horizontal, vertical, transpose = _per_image(draws["flips"])
        images = xp.where(horizontal, images[:, :, ::-1], images)
        images = xp.where(vertical, images[:, ::-1], images)
        if images.shape[1] == images.shape[2]:
            images = xp.where(transpose, images.swapaxes(1, 2), images)
    images = images.astype("float32")
    if "colour" in draws:
        images = _colour(xp, images, *_per_image(draws["colour"]))
    if "blur" in draws:
        taps = _per_image(draws["blur"])
        images = _blur(xp, _blur(xp, images, taps, axis=1), taps, axis=2)
    if "holes" in draws:
        images = xp.where(_inside(xp, draws["holes"], images.shape[1:3]), 0, images)
    if "blend" in draws:
        previous = xp.roll(images, width, axis=0)
        (blend,) = _per_image(draws["blend"])
        pasted = _inside(xp, draws["paste"], images.shape[1:3])
        images = xp.where(pasted, previous, images + blend * (previous - images))
    return images


def _per_image(columns: Array) -> list[Array]:
    return [columns[:, index, None, None, None] for index in range(columns.shape[1])]


def _colour(xp: Any, images: Array, saturation: Array, contrast: Array, brightness: Array) -> Array:
    # Scaling HSV's saturation moves each channel away from the largest, until the smallest reaches 0.
    red, green, blue = images[..., :1], images[..., 1:2], images[..., 2:]
    largest = xp.maximum(xp.maximum(red, green), blue)
    smallest = xp.minimum(xp.minimum(red, green), blue)
    room = smallest / xp.maximum(largest - smallest, 1)
    images = images + (images - largest) * xp.minimum(saturation, room)
    images = images + (images - images.mean(axis=(1, 2), keepdims=True)) * contrast
    return xp.clip(images + 255 * brightness, 0, 255)


def _blur(xp: Any, images: Array, taps: list[Array], axis: int) -> Array:
    margins = [(BLUR_RADIUS, BLUR_RADIUS) if index == axis else (0, 0) for index in range(4)]
    padded = xp.pad(images, margins, mode="edge")
    before, size = (slice(None),) * axis, images.shape[axis]
    return images + sum(tap * padded[(*before, slice(start, start + size))] for start, tap in enumerate(taps))


def _inside(xp: Any, boxes: Array, shape: tuple[int, int]) -> Array:
    """Which pixels lie in any of each image's boxes [batch, box, (top, left, bottom, right)]."""
    rows, columns = (
        ((boxes[..., axis, None] <= pixels) & (pixels < boxes[..., axis + 2, None])).astype("float32")
        for axis, pixels in enumerate(map(xp.arange, shape))
    )
    return (rows.swapaxes(1, 2) @ columns)[..., None] > 0
