"""EfficientNet and EfficientNetV2, with the layer names of the published weight files."""

import math
from typing import NamedTuple

import numpy as np
from keras import layers

from kitlib.config.catalog import IMAGENET_SCALING, family
from kitlib.models.families.base import BuiltIn
from kitlib.models.layers import Depthwise, PiecewiseModel, Tensor, conv, dropped, pooled
from kitlib.models.weights import finding
from kitlib.models.weights.weight_files import WeightFile, is_scaling

_DEEPEST_DROP_RATE = 0.2


class _Stage(NamedTuple):
    repeats: int
    kernel: int
    stride: int
    expansion: int
    channels: int
    fused: bool = False


class _Design(NamedTuple):
    stem: int
    stages: tuple[_Stage, ...]
    width: float = 1.0
    depth: float = 1.0


def _v2_stages(repeats: tuple[int, ...], channels: tuple[int, ...]) -> tuple[_Stage, ...]:
    strides = (1, 2, 2, 2, 1, 2, 1)
    expansions = (1, 4, 4, 4, 6, 6, 6)
    return tuple(
        _Stage(count, 3, strides[index], expansions[index], channels[index], fused=index < 3)
        for index, count in enumerate(repeats)
    )


_V1 = (
    _Stage(1, 3, 1, 1, 16),
    _Stage(2, 3, 2, 6, 24),
    _Stage(2, 5, 2, 6, 40),
    _Stage(3, 3, 2, 6, 80),
    _Stage(3, 5, 1, 6, 112),
    _Stage(4, 5, 2, 6, 192),
    _Stage(1, 3, 1, 6, 320),
)
_V2 = _v2_stages((1, 2, 2, 3, 5, 8), (16, 32, 48, 96, 112, 192))
_SCALES = ((1.0, 1.0), (1.0, 1.1), (1.1, 1.2), (1.2, 1.4), (1.4, 1.8), (1.6, 2.2), (1.8, 2.6), (2.0, 3.1))
_DESIGNS = {
    **{f"b{number}": _Design(32, _V1, *scale) for number, scale in enumerate(_SCALES)},
    **{f"v2_b{number}": _Design(32, _V2, *scale) for number, scale in enumerate(_SCALES[:4])},
    "v2_s": _Design(24, _v2_stages((2, 4, 4, 6, 9, 15), (24, 48, 64, 128, 160, 256))),
    "v2_m": _Design(24, _v2_stages((3, 5, 5, 7, 14, 18, 5), (24, 48, 80, 160, 176, 304, 512))),
    "v2_l": _Design(32, _v2_stages((4, 7, 7, 10, 19, 25, 7), (32, 64, 96, 192, 224, 384, 640))),
}


class EfficientNet(BuiltIn):
    model = PiecewiseModel
    block_name = r"block\d[a-z]"

    def features(self, x: Tensor) -> Tensor:
        design = _DESIGNS[self.name.removeprefix("efficientnet_")]
        v2 = "_v2_" in self.name

        def widen(channels: int) -> int:
            exact = channels * design.width
            rounded = int(exact + 4) // 8 * 8
            return rounded + 8 if rounded < 0.9 * exact and not v2 else rounded

        blocks = []
        for number, stage in enumerate(design.stages, start=1):
            for repeat in range(math.ceil(design.depth * stage.repeats)):
                block = stage._replace(channels=widen(stage.channels), stride=1 if repeat else stage.stride)
                blocks.append((f"block{number}{chr(ord('a') + repeat)}_", block))
        x = conv(x, widen(design.stem), 3, 2, name="stem_conv")
        x = _swish(_norm(x, "stem_", v2), "stem_")
        deepest = _DEEPEST_DROP_RATE if self.drop_path is None else self.drop_path
        for index, (prefix, stage) in enumerate(blocks):
            build_branch = _fused_branch if stage.fused else _inverted_branch
            branch = build_branch(x, stage, prefix, v2)
            if stage.stride == 1 and x.shape[-1] == stage.channels:
                branch = dropped(branch, deepest * index / len(blocks), f"{prefix}drop")
                branch = layers.Add(name=f"{prefix}add")([branch, x])
            x = branch
        x = conv(x, widen(1280), 1, name="top_conv")
        x = _swish(_norm(x, "top_", v2), "top_")
        return pooled(x, self.pool)

    def published(self, weights: str = "imagenet") -> str:
        if weights == "noisy-student":
            return f"{finding.RELEASES[weights]}{self.name.replace('_', '-')}_noisy-student_notop.h5"
        stem = self.name.replace("_v2_", "v2-").replace("efficientnet_", "efficientnet")
        return f"{finding.RELEASES[family(self.name)]}{stem}_notop.h5"

    def input_scaling(self, file: WeightFile) -> list[np.ndarray]:
        if self.name.endswith(("v2_s", "v2_m", "v2_l")):
            return [np.full(3, 128.0), np.full(3, 128.0)]
        if family(self.name) != "efficientnet":
            return super().input_scaling(file)
        for _, arrays in file.layers:
            if is_scaling(arrays[:2]):
                mean, variance = arrays[:2]
                # Keras's published files hold the deviation where the variance belongs. Keras makes up for
                # that with a layer that has no weights, and adds it only with weights="imagenet".
                published = np.allclose(255 * variance, IMAGENET_SCALING[1], rtol=1e-3)
                return [255 * mean, 255 * (variance if published else np.sqrt(variance))]
        return super().input_scaling(file)


def _inverted_branch(x: Tensor, stage: _Stage, prefix: str, v2: bool) -> Tensor:
    narrow = x.shape[-1]
    wide = narrow * stage.expansion
    if stage.expansion > 1:
        x = conv(x, wide, 1, name=f"{prefix}expand_conv")
        x = _swish(_norm(x, f"{prefix}expand_", v2), f"{prefix}expand_")
    x = Depthwise(stage.kernel, stage.stride, name=f"{prefix}dwconv2" if v2 else f"{prefix}dwconv")(x)
    x = _swish(_norm(x, prefix, v2), prefix)
    gate = layers.GlobalAveragePooling2D(keepdims=True, name=f"{prefix}se_squeeze")(x)
    gate = conv(gate, narrow // 4, 1, use_bias=True, activation="swish", name=f"{prefix}se_reduce")
    gate = conv(gate, wide, 1, use_bias=True, activation="sigmoid", name=f"{prefix}se_expand")
    x = layers.Multiply(name=f"{prefix}se_excite")([x, gate])
    return _norm(conv(x, stage.channels, 1, name=f"{prefix}project_conv"), f"{prefix}project_", v2)


def _fused_branch(x: Tensor, stage: _Stage, prefix: str, v2: bool) -> Tensor:
    if stage.expansion == 1:
        x = conv(x, stage.channels, stage.kernel, stage.stride, name=f"{prefix}project_conv")
        return _swish(_norm(x, f"{prefix}project_", v2), f"{prefix}project_")
    x = conv(x, x.shape[-1] * stage.expansion, stage.kernel, stage.stride, name=f"{prefix}expand_conv")
    x = _swish(_norm(x, f"{prefix}expand_", v2), f"{prefix}expand_")
    return _norm(conv(x, stage.channels, 1, name=f"{prefix}project_conv"), f"{prefix}project_", v2)


def _norm(x: Tensor, prefix: str, v2: bool) -> Tensor:
    return layers.BatchNormalization(momentum=0.9 if v2 else 0.99, epsilon=1e-3, name=f"{prefix}bn")(x)


def _swish(x: Tensor, prefix: str) -> Tensor:
    return layers.Activation("swish", name=f"{prefix}activation")(x)
