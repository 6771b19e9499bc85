"""A backbone that the user's function builds. It is stored as Keras's JSON, so loading needs no function."""

import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from kitlib._errors import KitError
from kitlib.config.recipe import Config
from kitlib.models.families.base import Backbone
from kitlib.models.layers import building


class OwnBackbone(Backbone):
    def __init__(self, config: Config, architecture: str | None) -> None:
        assert callable(config.backbone)
        self.architecture, self._weights = (
            (architecture, []) if architecture else _capture(config, config.backbone)
        )

    def build(self, size: int) -> keras.Model:
        policy = keras.config.dtype_policy().name
        try:
            return keras.models.model_from_json(
                str(self.architecture).replace('"mixed_bfloat16"', f'"{policy}"')
            )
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
        model = function(config.size) if inspect.signature(function).parameters else function()
        if not isinstance(model, keras.Model):
            raise KitError(
                f"Your backbone function must return a keras.Model, but gave {type(model).__name__}."
            )
        try:
            rank = len(model(keras.Input((config.size, config.size, 3))).shape)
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


def _not_storable(error: Exception) -> KitError:
    return KitError(
        "Your backbone cannot be rebuilt from its Keras config, so its run could not be loaded. "
        "Write keras.ops in place of Lambda layers, and mark your own layers with "
        "@keras.saving.register_keras_serializable() and define them here too. Keras said: "
        f"{str(error).strip().splitlines()[-1][:300]}"
    )
