"""The ResNets, filled from timm's safetensors, against the same network in NumPy."""

import json

import ml_dtypes
import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_image

from kitlib._errors import KitError
from kitlib.models.backbones import built_in
from tests.models import timm_reference
from tests.models.comparing import assert_same_features
from tests.models.write_keras_files import sample_images


@pytest.fixture
def load(backbone, save_safetensors, tmp_path):
    def load(state, config=None, name="resnet18"):
        save_safetensors(state, tmp_path / "model.safetensors")
        if config is not None:
            (tmp_path / "config.json").write_text(json.dumps(config))
        network = backbone(name)
        built_in(name).load_weights(network.model, str(tmp_path))
        return network

    return load


@pytest.mark.parametrize(("prefix", "dtype"), [("", "float32"), ("module.backbone.", ml_dtypes.bfloat16)])
def test_resnet18_gives_timms_features(load, resnet18_state, prefix, dtype):
    stored = {key: array.astype(dtype) for key, array in resnet18_state.items()}
    features = load({prefix + key: array for key, array in stored.items()}).features()
    exact = {key: array.astype("float32") for key, array in stored.items()}
    assert_same_features(features, timm_reference.features(exact, sample_images()))


@pytest.mark.slow
def test_resnet50_gives_timms_features(load):
    state = timm_reference.random_state((3, 4, 6, 3), bottleneck=True)
    assert_same_features(
        load(state, name="resnet50").features(), timm_reference.features(state, sample_images())
    )


def test_the_scaling_in_timms_config_is_used_and_stays_with_the_weights(load, backbone, resnet18_state):
    config = {"architecture": "resnet18", "pretrained_cfg": {"mean": [0.5, 0.4, 0.1], "std": [0.5, 0.6, 0.7]}}
    checkpoint = load(resnet18_state, config).model.get_weights()
    rebuilt = backbone("resnet18")
    rebuilt.model.set_weights(checkpoint)
    expected = timm_reference.features(resnet18_state, sample_images(), *config["pretrained_cfg"].values())
    assert_same_features(rebuilt.features(), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer4.1.bn2.running_var": None}, r"1 of the backbone's 40 layers .*\(layer4.1.bn2\)"),
        ({"conv1.weight": np.ones((64, 1, 7, 7), "float32")}, r"other shapes \(conv1\)"),
        ({"layer1.2.conv1.weight": np.ones((64, 64, 3, 3), "float32")}, r"backbone lacks \(layer1.2.conv1\)"),
        ({"layer4.1.bn2.bias": np.full(512, np.nan, "float32")}, "NaN or infinite weights, in layer4.1.bn2"),
    ],
)
def test_a_partial_match_is_refused_and_changes_nothing(load, backbone, resnet18_state, changes, message):
    model = backbone("resnet18").model
    before = model.get_weights()
    state = {key: array for key, array in {**resnet18_state, **changes}.items() if array is not None}
    with pytest.raises(KitError, match=f"{message}.*weights='imagenet'.*timm/resnet18.a1_in1k"):
        load(state)
    assert all(map(np.array_equal, model.get_weights(), before))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": "resnetblur18"}, "describes a resnetblur18"),
        (["resnet18"], "config.json' is not a timm config"),
        ({"pretrained_cfg": {"mean": [0.5], "std": [0.5]}}, "config.json' is not a timm config"),
    ],
)
def test_a_config_that_does_not_suit_is_refused(load, resnet18_state, config, message):
    with pytest.raises(KitError, match=message):
        load(resnet18_state, config)


@pytest.mark.slow
def test_timms_real_resnet18_recognizes_a_flower():
    weights = "hf:timm/resnet18.a1_in1k"
    load_file = pytest.importorskip("safetensors.numpy").load_file
    try:
        state = load_file(built_in("resnet18").find_weights(weights))
    except KitError as error:
        pytest.skip(f"{weights} cannot be had: {error}")
    model = built_in("resnet18").build(224)
    built_in("resnet18").load_weights(model, weights)
    photos = [
        Image.fromarray(load_sample_image(name)).resize((224, 224)) for name in ("flower.jpg", "china.jpg")
    ]
    images = np.stack(photos).astype("float32")
    features = model.predict_on_batch(images)
    assert_same_features(features, timm_reference.features(state, images))
    flower = features[0] @ state["fc.weight"].T + state["fc.bias"]
    daisy = 985  # The nearest that ImageNet has to a dahlia.
    assert daisy in np.argsort(-flower)[:5]
