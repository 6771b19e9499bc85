"""Files that the `efficientnet` package and `keras.applications` wrote give the features that they gave."""

import importlib.util
import shutil

import h5py
import numpy as np
import pytest

from kitlib._errors import KitError
from kitlib.models.backbones import built_in
from tests.models.comparing import assert_same_features, relative_error

pytestmark = pytest.mark.slow


def loaded(backbone, name, path):
    network = backbone(name)
    built_in(name).load_weights(network.model, str(path))
    return network


@pytest.mark.skipif(not importlib.util.find_spec("efficientnet"), reason="efficientnet is not installed")
@pytest.mark.parametrize("file", ["efn.h5", "efn.weights.h5", "efn.nested.h5"])
def test_a_file_of_efficientnet_tfkeras_gives_the_same_features(backbone, keras_files, file):
    features = loaded(backbone, "efficientnet_b0", keras_files / file).features()
    assert_same_features(features, np.load(keras_files / "efn.npy"))


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("efficientnet_b0", "published.h5"),
        ("efficientnet_b0", "adapted.keras"),
        ("efficientnet_v2_b0", "v2.h5"),
        ("convnext_tiny", "convnext.h5"),
        ("convnext_tiny", "convnext.weights.h5"),
    ],
)
def test_a_file_of_keras_applications_gives_the_same_features(backbone, keras_files, name, file):
    features = loaded(backbone, name, keras_files / file).features()
    assert_same_features(features, np.load(keras_files / f"{file.partition('.')[0]}.npy"))


@pytest.mark.parametrize("file", ["published.h5", "adapted.keras"])
def test_input_scaling_survives_being_rebuilt_without_the_file(backbone, keras_files, file):
    """Keras's own EfficientNet, rebuilt with weights=None, sees its inputs 2.1 times too small."""
    expected = np.load(keras_files / f"{file.partition('.')[0]}.npy")
    checkpoint = loaded(backbone, "efficientnet_b0", keras_files / file).model.get_weights()
    rebuilt = backbone("efficientnet_b0")
    assert relative_error(rebuilt.features(), expected) > 0.5
    rebuilt.model.set_weights(checkpoint)
    assert_same_features(rebuilt.features(), expected)


def test_layers_with_other_names_are_matched_by_order(backbone, keras_files, tmp_path):
    path = shutil.copy(keras_files / "published.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        names = list(file.attrs["layer_names"])
        for number, name in enumerate(names):
            file.move(name, f"layer_{number}")
        file.attrs["layer_names"] = [f"layer_{number}" for number in range(len(names))]
    features = loaded(backbone, "efficientnet_b0", path).features()
    assert_same_features(features, np.load(keras_files / "published.npy"))


@pytest.mark.parametrize(
    ("name", "file", "source"),
    [
        ("efficientnet_b0", "v2.h5", "efficientnetb0_notop.h5"),
        ("efficientnet_v2_b0", "published.h5", "efficientnetv2-b0_notop.h5"),
        ("resnet18", "published.h5", "timm/resnet18.a1_in1k"),
    ],
)
def test_the_file_of_another_network_is_refused(backbone, keras_files, name, file, source):
    with pytest.raises(KitError, match=f"does not fit backbone='{name}'.*weights='imagenet'.*{source}"):
        loaded(backbone, name, keras_files / file)


def test_a_file_that_lacks_one_layer_is_refused(backbone, keras_files, tmp_path):
    path = shutil.copy(keras_files / "published.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        file.attrs["layer_names"] = [name for name in file.attrs["layer_names"] if name != "block5b_bn"]
    with pytest.raises(KitError, match=r"1 of the backbone's 130 layers are missing.*block5b_bn"):
        loaded(backbone, "efficientnet_b0", path)
