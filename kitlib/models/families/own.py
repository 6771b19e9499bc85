"""A backbone that the user's function builds. It is stored as Keras's JSON, so loading needs no function."""

import inspect
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from kitlib._errors import KitError
from kitlib._functions import argument_count, calling, comes_from, mistake
from kitlib._optional import keep_triton_from_tensorflow
from kitlib.config.config import Config, Size, shape_of
from kitlib.models.families.base import Backbone, Blocks, freeze_lowest
from kitlib.models.layers import building


class OwnBackbone(Backbone):
    def __init__(self, config: Config, made: str | keras.Model) -> None:
        """From what the function gave, or from the architecture that a run stored."""
        self._weights: list[np.ndarray] = []
        if isinstance(made, str):
            self.architecture = made
        else:
            self.architecture, self._weights = _capture(config, made)

    def build(self, size: Size) -> keras.Model:
        policy = keras.config.dtype_policy().name
        return rebuilt(str(self.architecture).replace('"mixed_bfloat16"', f'"{policy}"'), "backbone")

    def load_weights(self, model: keras.Model, weights: str | None) -> None:
        refuse_other_weights(weights)
        model.set_weights(self._weights)

    def blocks(self, model: keras.Model) -> Blocks:
        return _as_blocks(model.layers)

    def freeze(self, model: keras.Model, share: float) -> set[int]:
        return freeze_lowest(model, _as_blocks(_unnested(model)), share)


def _as_blocks(layers: list[keras.Layer]) -> Blocks:
    """Each layer that has a kernel starts a block."""
    blocks: Blocks = []
    for layer in layers:
        has_kernel = any("kernel" in weight.name for weight in layer.weights)
        blocks.append((str(id(layer)) if has_kernel else None, layer.weights))
    return blocks


def _unnested(layer: keras.Layer) -> list[keras.Layer]:
    if not isinstance(layer, keras.Function | keras.Sequential):
        return [layer]
    return [inner for child in layer.layers for inner in _unnested(child)]


def refuse_other_weights(weights: str | None) -> None:
    if weights not in (None, "auto"):
        raise KitError(f"{weights=} is not an earlier run. Load other weights in your backbone function.")


def call_function(config: Config) -> Any:
    """The Keras model or the PyTorch module that the user's function gives."""
    assert callable(config.backbone)
    keep_triton_from_tensorflow()
    # Mixed precision marks the layers that follow the policy, so `build` can give them another.
    with building("bfloat16", config.seed), calling("backbone"):
        arguments = [config.size][: argument_count("backbone", config.backbone)]  # The size is optional.
        model = config.backbone(*arguments)
    is_keras = isinstance(model, keras.Model)
    if not (is_keras or (comes_from(model, "torch") and hasattr(model, "forward"))):
        kind = type(model).__name__
        raise mistake("backbone", f"function must return a keras.Model or a torch.nn.Module, but gave {kind}")
    return model


def _capture(config: Config, model: keras.Model) -> tuple[str, list[np.ndarray]]:
    """The user's backbone as JSON and weights. Training rebuilds it from those, just as loading will."""
    with building("bfloat16", config.seed):
        try:
            images = keras.Input((*shape_of(config), 3))
            rank = len(model(images).shape)
        except (ValueError, AttributeError) as error:
            wanted = f"turn {config.size} px RGB images into one tensor"
            raise KitError(f"Your backbone must {wanted}: {error}") from error
    if rank not in (2, 4):
        raise KitError("Your backbone must give [batch, channels] or [batch, height, width, channels].")
    with storing("backbone"):
        return model.to_json(), model.get_weights()


def rebuilt(architecture: str, setting: str) -> keras.Layer:
    with storing(setting):
        return keras.saving.deserialize_keras_object(json.loads(architecture, object_hook=_for_this_keras))


def _for_this_keras(stored: dict[str, Any]) -> dict[str, Any]:
    """Drop a newer Keras's options that are switched off: code competitions predict under an older one."""
    module = str(stored.get("module"))
    options = stored.get("config")
    kind = getattr(sys.modules.get(module), str(stored.get("class_name")), None)
    if not module.startswith("keras") or not isinstance(options, dict) or not inspect.isclass(kind):
        return stored
    known = {name for base in kind.__mro__[:-1] for name in inspect.signature(base.__init__).parameters}  # type: ignore[misc]
    if issubclass(kind, keras.Model):
        return stored
    unknown = options.keys() - known
    switched_off = [name for name in unknown if options[name] is None or options[name] is False]
    # An option such as "renorm_momentum" is dropped together with its switch, "renorm".
    unused = {name for name in unknown for switch in switched_off if f"{name}_".startswith(f"{switch}_")}
    return {**stored, "config": {name: value for name, value in options.items() if name not in unused}}


@contextmanager
def storing(setting: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, NotImplementedError) as error:
        raise KitError(
            f"Your {setting} cannot be rebuilt from its Keras config, so its run could not be loaded. "
            "Write keras.ops in place of Lambda layers, and mark your own layers with "
            "@keras.saving.register_keras_serializable() and define them here too. Keras said: "
            f"{str(error).strip().splitlines()[-1][:300]}"
        ) from error
