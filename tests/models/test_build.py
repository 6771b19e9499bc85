import h5py
import keras
import numpy as np
import pytest

from kitlib._errors import KitError
from kitlib.config.catalog import check_weights
from kitlib.models.backbones import built_in
from kitlib.models.layers import Depthwise, InputScaling, LayerScale, PiecewiseModel, conv
from tests.models.comparing import assert_same_features, relative_error
from tests.models.write_keras_files import SIZE, sample_images


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [("efficientnet_b8", 64, "Choose from: 'tiny', 'efficientnet_b0'"), ("resnet18", 31, "Use 32 or more")],
)
def test_a_wrong_name_or_size_is_refused(name, size, message):
    with pytest.raises(KitError, match=message):
        built_in(name).build(size)


@pytest.mark.parametrize(
    ("name", "weights", "last_choice"),
    [
        ("tiny", "imagenet", "'auto'"),
        ("efficientnet_b0", "noisy_student", "'noisy-student'"),
        ("efficientnet_b0", "hf:timm/efficientnet_b0.ra_in1k", "'noisy-student'"),
        ("efficientnet_v2_s", "noisy-student", "'imagenet'"),
        ("convnext_tiny", "file:///weights.h5", "'imagenet'"),
        ("resnet18", "hf:resnet18", "'hf:<owner>/<repo>'"),
    ],
)
def test_weights_that_cannot_suit_are_refused_with_the_choices(name, weights, last_choice):
    with pytest.raises(KitError, match=f"Choose from: .*{last_choice}, or the path"):
        check_weights(name, weights)


@pytest.mark.parametrize(("name", "weights"), [("tiny", "auto"), ("tiny", None), ("resnet18", None)])
def test_random_weights_stay_where_they_are_asked_for(backbone, name, weights):
    model = backbone(name).model
    before = model.get_weights()
    built_in(name).load_weights(model, weights)
    assert all(map(np.array_equal, model.get_weights(), before))


def test_random_weights_follow_the_seed_and_not_the_size():
    def kernel(seed, size):
        keras.utils.set_random_seed(seed)
        return built_in("tiny").build(size).get_layer("conv2").get_weights()[0]

    assert np.array_equal(kernel(1, 16), kernel(1, 48))
    assert not np.array_equal(kernel(1, 16), kernel(2, 16))


def test_bfloat16_computes_in_bfloat16_from_float32_weights(backbone):
    exact, before = backbone("tiny"), keras.config.dtype_policy()
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        model = built_in("tiny").build(SIZE)
    finally:
        keras.config.set_dtype_policy(before)
    model.set_weights(exact.model.get_weights())
    assert {weight.dtype for weight in model.weights} == {"float32"}
    features = model.predict_on_batch(sample_images())
    assert features.dtype == "bfloat16"
    assert relative_error(features, exact.features()) < 0.03


@pytest.mark.parametrize("file", ["tiny.keras", "tiny.weights.h5"])
def test_a_saved_backbone_is_a_weights_file_that_holds_its_scaling(backbone, tmp_path, file):
    network = backbone("tiny")
    usual = network.features()
    network.model.get_layer("scaling").set_weights([np.array([0.0, 50, 100]), np.array([255.0, 20, 40])])
    expected = network.features()
    assert relative_error(usual, expected) > 0.1
    (network.model.save if file.endswith(".keras") else network.model.save_weights)(tmp_path / file)
    built_in("tiny").load_weights(network.reset().model, str(tmp_path / file))
    assert_same_features(network.features(), expected)


def test_keras_saves_and_loads_the_kits_own_layers(tmp_path):
    images = keras.Input((4, 4, 3))
    x = Depthwise(3, 2, use_bias=True)(InputScaling(name="scaling")(images))
    x = LayerScale()(conv(x, 5, 1, activation="swish", name="pointwise"))
    model = PiecewiseModel(images, keras.layers.GlobalAveragePooling2D()(x))
    random = np.random.default_rng(0)
    model.set_weights([random.uniform(0.5, 2, weight.shape) for weight in model.weights])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    batch = random.uniform(0, 255, (16, 4, 4, 3))
    assert type(loaded) is PiecewiseModel
    np.testing.assert_array_equal(loaded.predict_on_batch(batch), model.predict_on_batch(batch))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not a Keras"),
        (b"<html>Not found</html>", "is not a Keras"),
        (b"\x80\x02}q\x00.", "pickles, which are never loaded"),
        (b"\x89HDF\r\n\x1a\n" + bytes(100), "cannot be read.*Download or copy it again"),
    ],
)
def test_a_file_that_holds_no_weights_is_refused(backbone, tmp_path, content, message):
    (tmp_path / "weights.h5").write_bytes(content)
    with pytest.raises(KitError, match=message):
        built_in("tiny").load_weights(backbone("tiny").model, str(tmp_path / "weights.h5"))


def test_a_cut_off_safetensors_file_is_refused(backbone, save_safetensors, tmp_path):
    path = tmp_path / "weights.safetensors"
    save_safetensors({"conv1.weight": np.ones((16, 3, 3, 3), "float32")}, path)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(KitError, match=r"cannot be read.*Download or copy it again"):
        built_in("tiny").load_weights(backbone("tiny").model, str(path))


def test_an_hdf5_file_of_something_else_is_refused(backbone, tmp_path):
    with h5py.File(tmp_path / "images.hdf5", "w") as file:
        file["ISIC_0015670"] = np.zeros(8, "uint8")
    with pytest.raises(KitError, match="8 of the backbone's 8 layers are missing"):
        built_in("tiny").load_weights(backbone("tiny").model, str(tmp_path / "images.hdf5"))
