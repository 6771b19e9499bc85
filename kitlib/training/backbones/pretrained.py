"""Filling a backbone with pretrained weights, and with the input scaling that they expect."""

import re
from collections import defaultdict, deque
from pathlib import Path
from typing import Any

import numpy as np

from kitlib._errors import KitError, some
from kitlib.training.backbones.catalog import IMAGENET_SCALING, check_weights, family
from kitlib.training.backbones.sources import find_weights, how_to_get
from kitlib.training.backbones.weight_files import WeightFile, read_weight_file

_Shapes = tuple[tuple[int, ...], ...]


def load_pretrained(model: Any, name: str, weights: str | None) -> None:
    """Fill `model`, which `build_backbone(name, ...)` made, in place: all of it or, on an error, none."""
    check_weights(name, weights)
    if weights is None or (name, weights) == ("tiny", "auto"):
        return
    path = find_weights(name, weights)
    file = read_weight_file(path)
    wanted = {layer.name: _shapes(layer.weights) for layer in model.layers if layer.weights}
    del wanted["scaling"]
    values = {**_match(file, wanted, name, path), "scaling": _scaling(file, name)}
    if broken := [layer for layer, arrays in values.items() if not all(np.isfinite(a).all() for a in arrays)]:
        raise KitError(f"'{path}' holds NaN or infinite weights, in {some(broken)}. {how_to_get(name)}")
    for layer, arrays in values.items():
        model.get_layer(layer).set_weights(arrays)


def _match(
    file: WeightFile, wanted: dict[str, _Shapes], name: str, path: Path
) -> dict[str, list[np.ndarray]]:
    """The file's arrays for each wanted layer: by name, or else by order, as Keras itself loads them."""
    places = _by_name(file, wanted)
    if len(places) < len(wanted) and file.ordered and family(name) != "resnet":
        in_order = _by_order(file, wanted)
        places = in_order if len(in_order) == len(wanted) else places
    # A classifier may be left over, but a convolution means a deeper or a different network.
    used = set(places.values())
    spare = [
        layer
        for place, (layer, arrays) in enumerate(file.layers)
        if place not in used and any(array.ndim == 4 for array in arrays)
    ]
    if missing := [layer for layer in wanted if layer not in places]:
        count = f"{len(missing)} of the backbone's {len(wanted)} layers"
        problem = f"{count} are missing or have other shapes ({some(missing, 3)})"
    elif spare:
        problem = f"it has convolutions that the backbone lacks ({some(spare, 3)})"
    elif file.architecture not in (None, name):
        problem = f"the config.json beside it describes a {file.architecture}"
    else:
        return {layer: file.layers[place][1] for layer, place in places.items()}
    raise KitError(f"'{path}' does not fit backbone={name!r}: {problem}. {how_to_get(name)}")


def _by_name(file: WeightFile, wanted: dict[str, _Shapes]) -> dict[str, int]:
    places: dict[str, int] = {}
    for place, (layer, arrays) in enumerate(file.layers):
        # Keras's ConvNeXt prefixes its names, and leaves the last layer unnamed when it has no classifier.
        layer = re.sub(r"^convnext_[a-z]+_", "", layer)
        layer = re.sub(r"^layer_normalization(_\d+)?$", "head_layernorm", layer)
        if wanted.get(layer) == _shapes(arrays):
            places.setdefault(layer, place)
    return places


def _by_order(file: WeightFile, wanted: dict[str, _Shapes]) -> dict[str, int]:
    queues: dict[_Shapes, deque[int]] = defaultdict(deque)
    for place, (_, arrays) in enumerate(file.layers):
        queues[_shapes(arrays)].append(place)
    return {layer: queues[shapes].popleft() for layer, shapes in wanted.items() if queues[shapes]}


def _shapes(arrays: list[Any]) -> _Shapes:
    return tuple(tuple(array.shape) for array in arrays)


def _scaling(file: WeightFile, name: str) -> list[np.ndarray]:
    """The mean and the deviation, in pixel values, that the file's weights were trained with."""
    mean, deviation = np.array(IMAGENET_SCALING)
    for layer, arrays in file.layers:
        if layer == "scaling" and _shapes(arrays) == ((3,), (3,)):
            return arrays
        if family(name) == "efficientnet" and _shapes(arrays)[:2] == ((3,), (3,)):
            mean, variance = arrays[:2]
            # Keras's published files hold the deviation where the variance belongs. Keras makes up for
            # that with a layer that has no weights, and adds it only with weights="imagenet".
            published = np.allclose(255 * variance, deviation, rtol=1e-3)
            return [255 * mean, 255 * (variance if published else np.sqrt(variance))]
    if name in ("efficientnet_v2_s", "efficientnet_v2_m", "efficientnet_v2_l"):
        return [np.full(3, 128.0), np.full(3, 128.0)]
    return file.scaling or [mean, deviation]
