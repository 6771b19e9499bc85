"""From the `backbone` setting to its family."""

from kitlib.config.catalog import family
from kitlib.config.recipe import Config
from kitlib.models.families.base import Backbone, BuiltIn
from kitlib.models.families.convnext import ConvNeXt
from kitlib.models.families.efficientnet import EfficientNet
from kitlib.models.families.own import OwnBackbone
from kitlib.models.families.resnet import ResNet
from kitlib.models.families.tiny import Tiny

_BUILT_IN: dict[str, type[BuiltIn]] = {
    "tiny": Tiny,
    "efficientnet": EfficientNet,
    "efficientnet_v2": EfficientNet,
    "convnext": ConvNeXt,
    "resnet": ResNet,
}


def backbone_of(config: Config, architecture: str | None = None) -> Backbone:
    """With the `architecture` that a run stored, no function of the user's is called."""
    return (
        built_in(config.backbone) if isinstance(config.backbone, str) else OwnBackbone(config, architecture)
    )


def built_in(name: str) -> BuiltIn:
    """
    >>> built_in("tiny").build(32).output_shape
    (None, 128)
    """
    return _BUILT_IN[family(name)](name)
