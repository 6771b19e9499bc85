"""The auxiliary loss on masks: each place of the last feature map says how much of it the object covers."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras

from kitlib.models import training_batch
from kitlib.models.layers import Tensor, serializable


@serializable
class MaskLoss(keras.layers.Layer):
    """Takes the model's logits and the masks', and hands the first on. In training it adds the loss."""

    def __init__(self, share: float, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.share = share

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        logits, of_masks = inputs
        if (masks := training_batch.masks.get()) is not None:
            shrunk = jax.image.resize(masks, (*of_masks.shape[:3], 2), "linear")
            covered = shrunk[..., :1]  # Times the weight, as is the whole loss.
            weights = shrunk[..., 1:]
            self.add_loss(self.share * (weights * jnp.logaddexp(0, of_masks) - covered * of_masks).mean())
        return logits

    def compute_output_shape(self, shapes: Sequence[Any]) -> Any:
        return shapes[0]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "share": self.share}
