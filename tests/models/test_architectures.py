"""The sizes that are too large to run here have the layers of the networks whose weights they load."""

import math

import keras
import numpy as np
import pytest

from kitlib.models.backbones import built_in
from kitlib.models.weights.weight_files import WeightFile
from tests.models.write_keras_files import OPTIONS, SIZE

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shapes_only")]

KERAS_NAMES = {
    **{f"efficientnet_b{number}": f"EfficientNetB{number}" for number in range(1, 8)},
    **{f"efficientnet_v2_{s}": f"EfficientNetV2{s.upper()}" for s in ("b1", "b2", "b3", "s", "m", "l")},
    **{f"convnext_{size}": f"ConvNeXt{size.title()}" for size in ("small", "base", "large")},
}


def outline(model):
    """For each layer with weights: their shapes, and that of its output, which shows the strides."""
    layers = [inner for layer in model.layers for inner in getattr(layer, "layers", [layer])]
    described = {}
    for layer in layers:
        name = layer.name.removeprefix(f"{model.name}_")
        name = "head_layernorm" if name.startswith("layer_normalization") else name
        if layer.trainable_weights:
            shapes = [[side for side in weight.shape if side > 1] for weight in layer.weights]
            described[name] = shapes, layer.output.shape
    return described


@pytest.mark.parametrize("name", KERAS_NAMES)
def test_layers_have_the_names_and_shapes_of_keras_applications(name):
    theirs = getattr(keras.applications, KERAS_NAMES[name])(weights=None, **OPTIONS)
    assert outline(built_in(name).build(SIZE)) == outline(theirs)
    if name.endswith(("v2_s", "v2_m", "v2_l")):  # Their files hold no scaling, and it is not ImageNet's.
        rescaling, (mean, deviation) = theirs.layers[1], built_in(name).input_scaling(WeightFile([]))
        np.testing.assert_allclose(
            [1 / deviation, -mean / deviation], [[rescaling.scale] * 3, [rescaling.offset] * 3]
        )


@pytest.mark.parametrize(
    ("name", "published"), [("resnet34", 21_797_672), ("resnet101", 44_549_160), ("resnet152", 60_192_808)]
)
def test_resnets_have_the_published_number_of_parameters(name, published):
    model = built_in(name).build(SIZE)
    classifier = (model.output_shape[-1] + 1) * 1000
    assert sum(math.prod(weight.shape) for weight in model.trainable_weights) + classifier == published
