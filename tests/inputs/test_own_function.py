import itertools
import random

import numpy as np
import pytest

import kitlib as kit
from kitlib._optional import tensorflow
from kitlib.inputs.augmentation.own_function import in_place
from kitlib.inputs.keys import key

IMAGE = np.random.default_rng(0).integers(60, 190, (8, 8, 3), np.uint8)
GENERATOR, LEGACY, OWN = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)


class Jitter:
    def __init__(self):
        self._generators = {"light": np.random.default_rng(0)}

    def __call__(self):
        return self._generators["light"].random()


DRAWS = {
    "a Generator inside an object": Jitter(),
    "a Generator's method": GENERATOR.random,
    "NumPy's global state": lambda: np.random.rand(),
    "a Generator": lambda: GENERATOR.random(),
    "a new Generator": lambda: np.random.default_rng().random(),
    "a RandomState": lambda: LEGACY.rand(),
    "random": lambda: random.uniform(0, 1),
    "a Random": lambda: OWN.random(),
}


def different_results(function):
    images = np.repeat(IMAGE[None], 32, axis=0)
    in_place(function, (8, 8))(images, key(np.arange(32)))
    return len({image.tobytes() for image in images})


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_in_python_is_refused_even_where_it_rarely_changes_the_graph(name):
    draw = DRAWS[name]

    def rarely(image):
        return 255 - image if draw() < 1e-9 else image

    for function in (rarely, tensorflow().function(rarely)) * 2:
        with pytest.raises(kit.KitError, match=r"same change\. Draw from `seed`"):
            different_results(function)


def test_any_other_value_that_changes_between_calls_is_refused():
    counter = itertools.count()
    with pytest.raises(kit.KitError, match="same change"):
        different_results(lambda image: image + next(counter))


def test_the_remedies_draw_for_each_image():
    tf = tensorflow()

    def in_numpy(image):
        return image + np.random.randint(60, dtype=np.uint8)

    assert different_results(lambda image: tf.numpy_function(in_numpy, [image], tf.uint8)) > 10
    assert different_results(lambda image, seed: tf.image.stateless_random_hue(image, 0.4, seed)) > 10
    assert different_results(lambda image: tf.image.random_brightness(image, 0.2)) > 10
    assert different_results(tf.function(lambda image: tf.image.random_brightness(image, 0.2))) > 10


@pytest.mark.parametrize("seed", [None, 1])
def test_a_keras_layer_draws_for_each_image(seed):
    import keras

    tf, layer = tensorflow(), keras.layers.RandomBrightness(0.2, seed=seed)
    assert different_results(lambda image: tf.saturate_cast(layer(image), tf.uint8)) > 10
