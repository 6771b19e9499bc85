"""Matching the layers of a weight file to those of a built-in backbone."""

from collections import defaultdict, deque
from typing import Any

import numpy as np

from kitlib._errors import KitError, some
from kitlib.models.weights.weight_files import WeightFile

_Shapes = tuple[tuple[int, ...], ...]


def fill(model: Any, file: WeightFile, scaling: list[np.ndarray], *, by_order: bool) -> None:
    """A KitError from here says what is wrong with the file, to follow its path."""
    wanted = {layer.name: _shapes(layer.weights) for layer in model.layers if layer.weights}
    del wanted["scaling"]
    values = {**_match(file, wanted, model.name, by_order), "scaling": scaling}
    if broken := [layer for layer, arrays in values.items() if not all(np.isfinite(a).all() for a in arrays)]:
        raise KitError(f"holds NaN or infinite weights, in {some(broken)}")
    for layer, arrays in values.items():
        model.get_layer(layer).set_weights(arrays)


def is_scaling(arrays: list[np.ndarray]) -> bool:
    return _shapes(arrays) == ((3,), (3,))


def _match(
    file: WeightFile, wanted: dict[str, _Shapes], name: str, by_order: bool
) -> dict[str, list[np.ndarray]]:
    """The file's arrays for each wanted layer: by name, or else by order, as Keras itself loads them."""
    places = _by_name(file, wanted)
    if len(places) < len(wanted) and file.ordered and by_order:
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
    raise KitError(f"does not fit backbone={name!r}: {problem}")


def _by_name(file: WeightFile, wanted: dict[str, _Shapes]) -> dict[str, int]:
    places: dict[str, int] = {}
    for place, (layer, arrays) in enumerate(file.layers):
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
