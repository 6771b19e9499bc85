"""Four convolutions, for tests and the demo."""

import keras

from kitlib.models.families.base import BuiltIn
from kitlib.models.layers import Normal, Tensor, conv, pooled


class Tiny(BuiltIn):
    block_name = r"conv\d"

    def features(self, x: Tensor) -> Tensor:
        for number, channels in enumerate((16, 32, 64, 128), start=1):
            # Batch norm cancels a kernel's scale, and small kernels learn faster in a short run.
            x = conv(x, channels, 3, 2, kernel_initializer=Normal(0.03), name=f"conv{number}")
            x = keras.layers.BatchNormalization(momentum=0.9, name=f"bn{number}")(x)
            x = keras.layers.ReLU(name=f"act{number}")(x)
        return pooled(x, self.pool)

    def how_to_get(self) -> str:
        return "No weights are published for 'tiny': use weights=None."

    def load_weights(self, model: keras.Model, weights: str | None) -> None:
        super().load_weights(model, None if weights == "auto" else weights)
