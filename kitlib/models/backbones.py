"""From the `backbone` setting to its family."""

import keras

from kitlib.config.blueprint import is_graph
from kitlib.config.catalog import family, is_translated
from kitlib.config.config import Config
from kitlib.models.families.base import Backbone, BuiltIn
from kitlib.models.families.convnext import ConvNeXt
from kitlib.models.families.efficientnet import EfficientNet
from kitlib.models.families.own import OwnBackbone, call_function
from kitlib.models.families.resnet import ResNet
from kitlib.models.families.tiny import Tiny
from kitlib.models.families.translated import TranslatedBackbone

_BUILT_IN: dict[str, type[BuiltIn]] = {
    "tiny": Tiny,
    "efficientnet": EfficientNet,
    "efficientnet_v2": EfficientNet,
    "convnext": ConvNeXt,
    "resnet": ResNet,
}


def backbone_of(config: Config, architecture: str | None = None, earlier: str | None = None) -> Backbone:
    """The backbone that the config names. Given a run's stored `architecture`, it calls no user's function.

    `earlier` is the architecture of the run whose weights it is to start from.
    """
    if is_translated(config.backbone) or is_graph(architecture):
        return TranslatedBackbone(config, architecture, earlier if is_graph(earlier) else None)
    if isinstance(config.backbone, str):
        return built_in(config.backbone, config.pool, config.drop_path)
    made = architecture or call_function(config)
    if isinstance(made, str | keras.Model):
        return OwnBackbone(config, made)
    return TranslatedBackbone(config, None)


def built_in(name: str, pool: str | None = None, drop_path: float | None = None) -> BuiltIn:
    """
    >>> built_in("tiny").build(32).output_shape
    (None, 128)
    """
    return _BUILT_IN[family(name)](name, pool, drop_path)
