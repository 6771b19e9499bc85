import json

import keras
import pytest

import kitlib as kit
from kitlib.models.backbones import backbone_of


def normalising():
    return keras.Sequential([keras.Input((8, 8, 3)), keras.layers.BatchNormalization()])


def test_options_of_a_newer_keras_are_dropped_only_where_they_are_off():
    def stored_with(**options):
        stored = json.loads(backbone_of(config := kit.Config(backbone=normalising, size=8)).architecture)
        stored["config"]["layers"][1]["config"] |= options
        return backbone_of(config, json.dumps(stored))

    assert len(stored_with(future=False, future_momentum=0.9, later_axes=None).build(8).weights) == 4
    with pytest.raises(kit.KitError, match="cannot be rebuilt"):
        stored_with(future=True).build(8)
