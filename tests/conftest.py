import sys

import pytest

import kitlib as kit
from kitlib.runtime import hardware


@pytest.fixture
def simulate():
    """Gives `kit.setup` on some of the 8 simulated devices."""
    import jax

    jax.devices()  # Or the first call would decide how many there are.
    return lambda devices, **options: kit.setup(simulate=devices, **options)


@pytest.fixture(autouse=True)
def _forget_the_hardware():
    yield
    hardware._current = None
    if "keras" in sys.modules:
        sys.modules["keras"].distribution.set_distribution(None)
        sys.modules["keras"].config.set_dtype_policy("float32")
