"""Writes weight files with other people's networks, each beside the features that they give.

The tests run it as a process of its own, because `efficientnet.tfkeras` needs the TensorFlow backend.
"""

import importlib.util
import sys
from pathlib import Path
from unittest import mock

import numpy as np

SIZE = 68  # The strided layers meet both even and odd sides: 68, 34, 17, 9, 5.
MEAN, DEVIATION = np.array([0.485, 0.456, 0.406], "float32"), np.array([0.229, 0.224, 0.225], "float32")
OPTIONS = {"include_top": False, "input_shape": (SIZE, SIZE, 3), "pooling": "avg"}


def sample_images():
    """Noise over a different colour for each image, so that pooled features differ too."""
    random = np.random.default_rng(0)
    return (random.uniform(0, 130, (2, 1, 1, 3)) + random.uniform(0, 125, (2, SIZE, SIZE, 3))).astype(
        "float32"
    )


def randomize(model, preprocess=np.asarray):
    """Every weight matters and the signal reaches the end, neither of which holds in a new network."""
    random = np.random.default_rng(1)
    for weight in model.weights:
        shape = tuple(weight.shape)
        if len(shape) > 1:
            inputs = np.prod(shape[:2] if shape[-1] == 1 else shape[:-1])
            weight.assign((random.random(shape, "float32") - 0.5) * float(np.sqrt(12 / inputs)))
        elif weight.name in ("bias", "beta"):
            weight.assign(random.normal(0, 0.1, shape))
        elif weight.name not in ("mean", "variance", "count"):
            weight.assign(random.uniform(0.7, 1.3, shape) * (0.3 if "layer_scale" in weight.path else 1))
    norms = [layer for layer in model.layers if hasattr(layer, "momentum")]
    for layer in norms:
        layer.momentum = 0.0
    if norms:
        model(preprocess(sample_images()), training=True)
    return model


def save_legacy_weights(model, path):
    """What Keras 2's `save_weights` wrote, which is the format of every published file."""
    import h5py
    from keras.src.legacy.saving.legacy_h5_format import save_weights_to_hdf5_group

    with h5py.File(path, "w") as file:
        save_weights_to_hdf5_group(file, model)


def write_efficientnet_package(folder):
    import efficientnet.tfkeras as efn
    import keras

    model = randomize(efn.EfficientNetB0(weights=None, **OPTIONS), efn.preprocess_input)
    np.save(folder / "efn.npy", model(efn.preprocess_input(sample_images())))
    save_legacy_weights(model, folder / "efn.h5")
    model.save_weights(folder / "efn.weights.h5")
    classifier = keras.Sequential([keras.Input((SIZE, SIZE, 3)), model, keras.layers.Dense(1)])
    save_legacy_weights(classifier, folder / "efn.nested.h5")


def write_keras_efficientnet(folder):
    import keras

    model = keras.applications.EfficientNetB0(weights=None, **OPTIONS)
    normalization = model.layers[2]
    normalization.set_weights([np.array([0.5, 0.44, 0.42]), np.array([0.04, 0.05, 0.045]), np.array(0)])
    normalization.finalize_state()
    np.save(folder / "adapted.npy", randomize(model)(sample_images()))
    model.save(folder / "adapted.keras")

    # As in the published files, the deviation stands where the variance belongs.
    normalization.set_weights([MEAN, DEVIATION, np.array(0)])
    save_legacy_weights(model, folder / "published.h5")
    with mock.patch("keras.src.utils.file_utils.get_file", return_value=str(folder / "published.h5")):
        model = keras.applications.EfficientNetB0(weights="imagenet", **OPTIONS)
    np.save(folder / "published.npy", model(sample_images()))


def write_other_families(folder):
    import keras

    for name, network in [
        ("v2", keras.applications.EfficientNetV2B0),
        ("convnext", keras.applications.ConvNeXtTiny),
    ]:
        model = randomize(network(weights=None, **OPTIONS))
        np.save(folder / f"{name}.npy", model(sample_images()))
        save_legacy_weights(model, folder / f"{name}.h5")
    model.save_weights(folder / "convnext.weights.h5")


def main(folder):
    import keras

    keras.utils.set_random_seed(0)
    # `randomize` replaces the kernels, and truncated draws are slow.
    for initializer in (keras.initializers.VarianceScaling, keras.initializers.GlorotUniform):
        initializer.__call__ = lambda self, shape, dtype=None, **_: np.zeros(shape, "float32")
    if importlib.util.find_spec("efficientnet"):
        write_efficientnet_package(folder)
    write_keras_efficientnet(folder)
    write_other_families(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
