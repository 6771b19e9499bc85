"""Reading other people's weight files into Keras's layouts, and matching their layers to a backbone's."""

import json
import re
import zipfile
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import h5py
import keras
import numpy as np

from kitlib._errors import KitError, some
from kitlib._optional import require
from kitlib.models.weights.finding import HUB_CONFIG, HUB_FILE

Layer = tuple[str, list[np.ndarray]]
_TORCH_ORDER = ("weight", "bias", "running_mean", "running_var")
_Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class WeightFile:
    layers: list[Layer]
    ordered: bool = False
    """Whether layers of one kind come in the network's order, so that they can be matched without names."""
    architecture: str | None = None
    scaling: list[np.ndarray] | None = None
    """The mean and the deviation in pixel values. Like `architecture`, from a timm config beside the file."""


def read_weight_file(path: Path) -> WeightFile:
    try:
        with path.open("rb") as file:
            start = file.read(9)
        if h5py.is_hdf5(path):
            return _read_hdf5(path)
        if start[8:] == b"{":
            return _read_safetensors(path)
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if "model.weights.h5" in archive.namelist():
                    with archive.open("model.weights.h5") as member:
                        return _read_hdf5(member)
    except KitError:
        raise
    except Exception as error:  # Damage surfaces as many types, in three libraries.
        raise KitError(f"'{path}' cannot be read ({error}). Download or copy it again.") from error
    raise KitError(
        f"'{path}' is not a Keras (.h5, .weights.h5, .keras) or .safetensors file. "
        "PyTorch's .pth and .bin files are pickles, which are never loaded: use the model's safetensors."
    )


def _read_hdf5(source: Path | IO[bytes]) -> WeightFile:
    with h5py.File(source, "r") as file:
        root = file.get("model_weights", file)
        if _names(root, "layer_names"):
            return WeightFile(list(_legacy_layers(root)), ordered=True)
        groups = list(_variable_groups(file))
        names = [group.attrs.get("name", group.parent.name) for group in groups]
        arrays = [[_array(group[str(n)]) for n in range(len(group))] for group in groups]
        # This format numbers the layers of each container apart, so order is lost between containers.
        containers = {group.parent.parent.name for group in groups if group["0"].ndim == 4}
        return WeightFile(list(zip(names, arrays, strict=True)), ordered=len(containers) == 1)


def _legacy_layers(root: h5py.Group) -> Iterator[Layer]:
    for name in _names(root, "layer_names"):
        owners: dict[str, list[np.ndarray]] = {}
        for weight in _names(root[name], "weight_names"):
            owners.setdefault(weight.rpartition("/")[0], []).append(_array(root[name][weight]))
        # Weights with several owners are those of a nested model.
        for owner, arrays in owners.items():
            yield (name if len(owners) == 1 else owner.rpartition("/")[2]), arrays


def _names(group: h5py.Group, attribute: str) -> list[str]:
    """Keras splits a long list over numbered attributes."""
    parts = sorted((key for key in group.attrs if key.startswith(attribute)), key=_natural)
    return [name.decode() if isinstance(name, bytes) else name for key in parts for name in group.attrs[key]]


def _variable_groups(group: h5py.Group) -> Iterator[h5py.Group]:
    for key in sorted(group, key=_natural):
        if key == "vars":
            if len(group[key]):
                yield group[key]
        elif key not in ("optimizer", "metrics") and isinstance(group[key], h5py.Group):
            yield from _variable_groups(group[key])


def _natural(key: str) -> tuple[str, int]:
    stem = key.rstrip("0123456789")
    return stem.rstrip("_"), int(key[len(stem) :] or 0)


def _array(dataset: h5py.Dataset) -> np.ndarray:
    array = np.asarray(dataset, "float32")
    # Keras's ConvNeXt stores its depthwise kernels as grouped ones.
    is_grouped = array.ndim == 4 and array.shape[2] == 1 and array.shape[0] > 1
    return array.swapaxes(2, 3) if is_grouped else array


def _read_safetensors(path: Path) -> WeightFile:
    tensors = require("safetensors.numpy", "Reading .safetensors weights").load_file(path)
    layers = []
    for owner in sorted({key.rpartition(".")[0] for key in tensors}):
        keys = (f"{owner}.{part}" for part in _TORCH_ORDER)
        arrays = [tensors[key].astype("float32") for key in keys if key in tensors]
        # Training on several GPUs, or inside a larger model, puts a prefix before timm's names.
        name = re.sub(r"^((module|model|backbone|encoder)\.)+", "", owner)
        layers.append((name, [array.transpose(2, 3, 1, 0) if array.ndim == 4 else array for array in arrays]))
    config = path.with_name(HUB_CONFIG)
    if path.name != HUB_FILE or not config.is_file():
        return WeightFile(layers)
    try:
        described = json.loads(config.read_bytes())
        statistics = described.get("pretrained_cfg", described)  # Older files have them at the top.
        scaling = None
        if "mean" in statistics and "std" in statistics:
            scaling = [255 * np.array(statistics[key], "float32").reshape(3) for key in ("mean", "std")]
    except (ValueError, TypeError, AttributeError) as error:
        raise KitError(f"'{config}' is not a timm config ({error}). Download or copy it again.") from error
    return WeightFile(layers, architecture=described.get("architecture"), scaling=scaling)


def fill(model: keras.Model, file: WeightFile, scaling: list[np.ndarray], *, by_order: bool) -> None:
    """Set the model's weights from the file. The caller puts the file's path before an error's message."""
    wanted = {layer.name: _shapes(layer.weights) for layer in model.layers if layer.weights}
    del wanted["scaling"]
    values = {**_match(file, wanted, model.name, by_order), "scaling": scaling}
    broken = [layer for layer, arrays in values.items() if not _are_finite(arrays)]
    if broken:
        raise KitError(f"holds NaN or infinite weights, in {some(broken)}")
    for layer, arrays in values.items():
        model.get_layer(layer).set_weights(arrays)


def _are_finite(arrays: list[np.ndarray]) -> bool:
    return all(np.isfinite(array).all() for array in arrays)


def is_scaling(arrays: list[np.ndarray]) -> bool:
    return _shapes(arrays) == ((3,), (3,))


def _match(
    file: WeightFile, wanted: dict[str, _Shapes], name: str, by_order: bool
) -> dict[str, list[np.ndarray]]:
    """The file's arrays for each wanted layer: by name, or else by order, as Keras itself loads them."""
    places: dict[str, int] = {}
    for place, (layer, arrays) in enumerate(file.layers):
        if wanted.get(layer) == _shapes(arrays):
            places.setdefault(layer, place)
    if len(places) < len(wanted) and file.ordered and by_order:
        in_order = _by_order(file, wanted)
        places = in_order if len(in_order) == len(wanted) else places
    # A classifier may be left over, but a convolution means a deeper or a different network.
    used = set(places.values())
    unused = (layer for place, layer in enumerate(file.layers) if place not in used)
    spare = [layer for layer, arrays in unused if any(array.ndim == 4 for array in arrays)]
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


def _by_order(file: WeightFile, wanted: dict[str, _Shapes]) -> dict[str, int]:
    queues: dict[_Shapes, deque[int]] = defaultdict(deque)
    for place, (_, arrays) in enumerate(file.layers):
        queues[_shapes(arrays)].append(place)
    return {layer: queues[shapes].popleft() for layer, shapes in wanted.items() if queues[shapes]}


def _shapes(arrays: list[Any]) -> _Shapes:
    return tuple(tuple(array.shape) for array in arrays)
