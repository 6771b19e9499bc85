"""ConvNeXt, with its layers in the order of Keras's weight files."""

import re

from keras import layers

from kitlib.models.families.base import BuiltIn
from kitlib.models.layers import Depthwise, LayerScale, Normal, Tensor, conv, dropped, pooled
from kitlib.models.weights import finding

_WIDTH_AND_REPEATS = {
    "convnext_tiny": (96, (3, 3, 9, 3)),
    "convnext_small": (96, (3, 3, 27, 3)),
    "convnext_base": (128, (3, 3, 27, 3)),
    "convnext_large": (192, (3, 3, 27, 3)),
}
_DEVIATION = 0.02


class ConvNeXt(BuiltIn):
    block_name = r"stage_\d_block_\d+"

    def features(self, x: Tensor) -> Tensor:
        width, stages = _WIDTH_AND_REPEATS[self.name]
        for stage, repeats in enumerate(stages):
            if stage == 0:
                x = _norm(_patches(x, width, 4, "stem_conv"), "stem_layernorm")
            else:
                x = _norm(x, f"downsampling_layernorm_{stage - 1}")
                x = _patches(x, width * 2**stage, 2, f"downsampling_conv_{stage - 1}")
            for repeat in range(repeats):
                blocks_before = sum(stages[:stage]) + repeat
                rate = (self.drop_path or 0) * blocks_before / (sum(stages) - 1)
                x = _block(x, f"stage_{stage}_block_{repeat}_", rate)
        return _norm(pooled(x, self.pool), "head_layernorm")

    def published(self, weights: str = "imagenet") -> str:
        return f"{finding.RELEASES['convnext']}{self.name}_notop.h5"

    def layer_name(self, in_file: str) -> str:
        # Keras prefixes its names, and leaves the last layer unnamed when it has no classifier.
        name = re.sub(r"^convnext_[a-z]+_", "", in_file)
        return re.sub(r"^layer_normalization(_\d+)?$", "head_layernorm", name)


def _block(x: Tensor, prefix: str, drop_rate: float) -> Tensor:
    channels = x.shape[-1]
    branch = Depthwise(7, use_bias=True, name=f"{prefix}depthwise_conv")(x)
    branch = _norm(branch, f"{prefix}layernorm")
    branch = _dense(branch, 4 * channels, "gelu", f"{prefix}pointwise_conv_1")
    branch = _dense(branch, channels, None, f"{prefix}pointwise_conv_2")
    branch = LayerScale(name=f"{prefix}layer_scale")(branch)
    branch = dropped(branch, drop_rate, f"{prefix}drop")
    return layers.Add(name=f"{prefix}add")([x, branch])


def _dense(x: Tensor, units: int, activation: str | None, name: str) -> Tensor:
    return layers.Dense(units, activation, kernel_initializer=Normal(_DEVIATION), name=name)(x)


def _patches(x: Tensor, channels: int, side: int, name: str) -> Tensor:
    start = Normal(_DEVIATION)
    return conv(x, channels, side, side, padding="valid", use_bias=True, kernel_initializer=start, name=name)


def _norm(x: Tensor, name: str) -> Tensor:
    return layers.LayerNormalization(epsilon=1e-6, name=name)(x)
