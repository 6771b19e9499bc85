"""The augmentations that cost little on the chip: flips, colour, blur, dropout and mixing.

They run inside the step. on_host.py does the same to uint8 images, for `kit.dataset` and the plots.
"""

from collections.abc import Mapping
from types import ModuleType

from kitlib.inputs.augmentation.draws import BLUR_RADIUS
from kitlib.tasks.kinds import Array


def augmented(example: Mapping[str, Array], draws: Mapping[str, Array], width: int = 1) -> dict[str, Array]:
    """From uint8 [batch, height, width, channel] to float32 in 0-255. Draws of zero change nothing.

    Every named array is flipped and mixed alike. The "image" alone gets colour, blur and holes. `width`
    images in a row are one example, which is mixed with the one before it.
    """
    xp = example["image"].__array_namespace__()
    example = {name: _flipped(xp, pixels, draws).astype("float32") for name, pixels in example.items()}
    example["image"] = _retouched(xp, example["image"], draws)
    return {name: _mixed(xp, pixels, draws, width) for name, pixels in example.items()}


def unpacked(batch: Mapping[str, Array]) -> dict[str, Array]:
    """A batch's pixels by name. Masks travel from the host as a fourth channel.

    A "mask" has two channels: the object's share times the row's weight, and that weight. A row without a
    mask weighs nothing, and so adds nothing wherever it is mixed in.
    """
    pixels = batch["images"]
    if "mask_weights" not in batch:
        return {"image": pixels}
    xp = pixels.__array_namespace__()
    covered = pixels[..., 3:].astype("float32") / 255
    weights = batch["mask_weights"][:, None, None, None]
    return {"image": pixels[..., :3], "mask": xp.concat([covered, xp.ones_like(covered)], axis=3) * weights}


def _flipped(xp: ModuleType, pixels: Array, draws: Mapping[str, Array]) -> Array:
    if "flips" not in draws:
        return pixels
    horizontal, vertical, transpose = _per_image(draws["flips"])
    pixels = xp.where(horizontal, pixels[:, :, ::-1], pixels)
    pixels = xp.where(vertical, pixels[:, ::-1], pixels)
    if pixels.shape[1] == pixels.shape[2]:
        pixels = xp.where(transpose, pixels.swapaxes(1, 2), pixels)
    return pixels


def _retouched(xp: ModuleType, images: Array, draws: Mapping[str, Array]) -> Array:
    if "colour" in draws:
        images = _colour(xp, images, *_per_image(draws["colour"]))
    if "blur" in draws:
        taps = _per_image(draws["blur"])
        images = _blur(xp, _blur(xp, images, taps, axis=1), taps, axis=2)
    if "holes" in draws:
        images = xp.where(_inside(xp, draws["holes"], images.shape[1:3]), 0, images)
    return images


def _mixed(xp: ModuleType, pixels: Array, draws: Mapping[str, Array], width: int) -> Array:
    if "blend" not in draws:
        return pixels
    previous = xp.roll(pixels, width, axis=0)
    (blend,) = _per_image(draws["blend"])
    pasted = _inside(xp, draws["paste"], pixels.shape[1:3])
    return xp.where(pasted, previous, pixels + blend * (previous - pixels))


def _per_image(columns: Array) -> list[Array]:
    return [columns[:, index, None, None, None] for index in range(columns.shape[1])]


def _colour(xp: ModuleType, images: Array, saturation: Array, contrast: Array, brightness: Array) -> Array:
    # Scaling HSV's saturation moves each channel away from the largest, until the smallest reaches 0.
    red, green, blue = images[..., :1], images[..., 1:2], images[..., 2:]
    largest = xp.maximum(xp.maximum(red, green), blue)
    smallest = xp.minimum(xp.minimum(red, green), blue)
    room = smallest / xp.maximum(largest - smallest, 1)
    images = images + (images - largest) * xp.minimum(saturation, room)
    images = images + (images - images.mean(axis=(1, 2), keepdims=True)) * contrast
    return xp.clip(images + 255 * brightness, 0, 255)


def _blur(xp: ModuleType, images: Array, taps: list[Array], axis: int) -> Array:
    margins = [(BLUR_RADIUS, BLUR_RADIUS) if index == axis else (0, 0) for index in range(4)]
    padded = xp.pad(images, margins, mode="edge")

    def shifted(start: int) -> Array:
        earlier_axes = (slice(None),) * axis
        return padded[(*earlier_axes, slice(start, start + images.shape[axis]))]

    return images + sum(tap * shifted(start) for start, tap in enumerate(taps))


def _inside(xp: ModuleType, boxes: Array, shape: tuple[int, int]) -> Array:
    """Which pixels lie in any of each image's boxes [batch, box, (top, left, bottom, right)]."""
    rows, columns = (
        ((boxes[..., axis, None] <= pixels) & (pixels < boxes[..., axis + 2, None])).astype("float32")
        for axis, pixels in enumerate(map(xp.arange, shape))
    )
    return (rows.swapaxes(1, 2) @ columns)[..., None] > 0
