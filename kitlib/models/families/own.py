"""A backbone that the user's function builds. It is stored as Keras's JSON, so loading needs no function."""

import inspect
import json
import sys
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from kitlib._errors import KitError
from kitlib._functions import argument_count, calling, mistake
from kitlib.config.recipe import Config, Size, shape_of
from kitlib.models.families.base import Backbone
from kitlib.models.layers import building


class OwnBackbone(Backbone):
    def __init__(self, config: Config, architecture: str | None) -> None:
        assert callable(config.backbone)
        self.architecture, self._weights = (
            (architecture, []) if architecture else _capture(config, config.backbone)
        )

    def build(self, size: Size) -> keras.Model:
        text = str(self.architecture).replace('"mixed_bfloat16"', f'"{keras.config.dtype_policy().name}"')
        try:
            return keras.models.model_from_json(json.dumps(json.loads(text, object_hook=_for_this_keras)))
        except (TypeError, ValueError, NotImplementedError) as error:
            raise _not_storable(error) from error

    def load_weights(self, model: keras.Model, weights: str | None) -> None:
        if weights not in (None, "auto"):
            raise KitError(
                f"weights='{weights}' is not an earlier run. Load other weights in your backbone function."
            )
        model.set_weights(self._weights)


def _capture(config: Config, function: Callable[..., Any]) -> tuple[str, list[np.ndarray]]:
    """The user's backbone as JSON and weights. Training rebuilds it from those, just as loading will."""
    # Mixed precision marks the layers that follow the policy, so `build` can give them another.
    with building("bfloat16", config.seed):
        with calling("backbone"):
            model = function(*[config.size][: argument_count("backbone", function)])
        if not isinstance(model, keras.Model):
            raise mistake("backbone", f"function must return a keras.Model, but gave {type(model).__name__}")
        try:
            rank = len(model(keras.Input((*shape_of(config), 3))).shape)
        except (ValueError, AttributeError) as error:
            raise KitError(
                f"Your backbone must turn {config.size} px RGB images into one tensor: {error}"
            ) from error
    if rank not in (2, 4):
        raise KitError(
            "Your backbone must give [batch, channels] or [batch, height, width, channels]. Pool it."
        )
    try:
        return model.to_json(), model.get_weights()
    except (TypeError, NotImplementedError) as error:
        raise _not_storable(error) from error


def _for_this_keras(stored: dict[str, Any]) -> dict[str, Any]:
    """Drop a newer Keras's options that are switched off: code competitions predict under an older one."""
    module, options = str(stored.get("module")), stored.get("config")
    kind = getattr(sys.modules.get(module), str(stored.get("class_name")), None)
    if not module.startswith("keras") or not isinstance(options, dict) or not inspect.isclass(kind):
        return stored
    known = {name for base in kind.__mro__[:-1] for name in inspect.signature(base.__init__).parameters}  # type: ignore[misc]
    if issubclass(kind, keras.Model):
        return stored
    off = [name for name, value in options.items() if name not in known and (value is None or value is False)]
    unused = {
        name for name in options.keys() - known for switch in off if f"{name}_".startswith(f"{switch}_")
    }
    return {**stored, "config": {name: value for name, value in options.items() if name not in unused}}


def _not_storable(error: Exception) -> KitError:
    return KitError(
        "Your backbone cannot be rebuilt from its Keras config, so its run could not be loaded. "
        "Write keras.ops in place of Lambda layers, and mark your own layers with "
        "@keras.saving.register_keras_serializable() and define them here too. Keras said: "
        f"{str(error).strip().splitlines()[-1][:300]}"
    )
