"""The ResNets in timm's layout: its layer names, and PyTorch's even padding around strided layers."""

from typing import Any

from keras import layers

from kitlib.config.catalog import HUB
from kitlib.models.families.base import BuiltIn
from kitlib.models.layers import Tensor, conv, dropped, pooled

_REPEATS = {
    "resnet18": (2, 2, 2, 2),
    "resnet34": (3, 4, 6, 3),
    "resnet50": (3, 4, 6, 3),
    "resnet101": (3, 4, 23, 3),
    "resnet152": (3, 8, 36, 3),
}


class ResNet(BuiltIn):
    matches_by_order = False
    block_name = r"layer\d\.\d+"

    def features(self, x: Tensor) -> Tensor:
        x = _conv(x, 64, 7, 2, "conv1")
        x = layers.ReLU(name="act1")(_norm(x, "bn1"))
        # After a ReLU, padding with zeros cannot change a maximum.
        x = layers.MaxPooling2D(3, 2, name="maxpool")(layers.ZeroPadding2D(1, name="maxpool.pad")(x))
        stages = _REPEATS[self.name]
        for stage, repeats in enumerate(stages):
            for repeat in range(repeats):
                width = 64 * 2**stage
                stride = 2 if stage > 0 and repeat == 0 else 1
                if self.name in ("resnet18", "resnet34"):
                    convs = [(width, 3, stride), (width, 3, 1)]
                else:
                    convs = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
                blocks_before = sum(stages[:stage]) + repeat
                rate = (self.drop_path or 0) * blocks_before / (sum(stages) - 1)
                x = _block(x, convs, stride, f"layer{stage + 1}.{repeat}.", rate)
        return pooled(x, self.pool)

    def published(self, weights: str = "imagenet") -> str:
        return f"{HUB}timm/{self.name}.a1_in1k"


def _block(x: Tensor, convs: list[tuple[int, int, int]], stride: int, prefix: str, rate: float) -> Tensor:
    branch = x
    for number, shape in enumerate(convs, start=1):
        branch = _conv(branch, *shape, f"{prefix}conv{number}")
        if number < len(convs):
            branch = layers.ReLU(name=f"{prefix}act{number}")(_norm(branch, f"{prefix}bn{number}"))
        else:  # A block that starts as the identity trains better from random weights.
            branch = _norm(branch, f"{prefix}bn{number}", gamma_initializer="zeros")
    if x.shape[-1] != branch.shape[-1]:
        x = _conv(x, branch.shape[-1], 1, stride, f"{prefix}downsample.0")
        x = _norm(x, f"{prefix}downsample.1")
    else:  # Beside a convolution, one more layer would change the order in which Keras lists the weights.
        branch = dropped(branch, rate, f"{prefix}drop")
    return layers.ReLU(name=f"{prefix}act")(layers.Add(name=f"{prefix}add")([branch, x]))


def _conv(x: Tensor, channels: int, kernel: int, stride: int, name: str) -> Tensor:
    if stride == 1 or kernel == 1:
        return conv(x, channels, kernel, stride, name=name)
    x = layers.ZeroPadding2D(kernel // 2, name=f"{name}.pad")(x)
    return conv(x, channels, kernel, stride, padding="valid", name=name)


def _norm(x: Tensor, name: str, **options: Any) -> Tensor:
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=name, **options)(x)
