import functools

import jax
import numpy as np
import pytest

from kitlib.models.backbones import built_in
from tests.models.timm_reference import random_state
from tests.models.write_keras_files import SIZE, sample_images


class Backbone:
    """A backbone that is built and compiled once, whatever weights the tests put into it."""

    def __init__(self, name):
        self.model = model = built_in(name).build(SIZE)
        self._start = model.get_weights()
        call = jax.jit(lambda *arguments: model.stateless_call(*arguments, training=False)[0])
        self._compiled = functools.cache(
            lambda: call.lower(*self._arguments(sample_images())).compile(
                {"xla_backend_optimization_level": 0}
            )
        )

    def _arguments(self, images):
        variables = self.model.trainable_variables, self.model.non_trainable_variables
        return *([variable.value for variable in group] for group in variables), images

    def reset(self):
        self.model.set_weights(self._start)
        return self

    def features(self, images=None):
        return np.asarray(self._compiled()(*self._arguments(sample_images() if images is None else images)))


@pytest.fixture(scope="session")
def backbone():
    """Gives the named backbone, with the random weights that it was built with."""
    build = functools.cache(Backbone)
    return lambda name: build(name).reset()


@pytest.fixture(scope="session")
def resnet18_state():
    return random_state()


@pytest.fixture(scope="session")
def save_safetensors():
    return pytest.importorskip("safetensors.numpy").save_file
