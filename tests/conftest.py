import sys

import pytest

import kitlib as kit
from kitlib.hardware import devices as hardware
from tests.support import ROOT, TINY, painted, python, rows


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


@pytest.fixture(scope="session")
def train(tmp_path_factory):
    """98 rows in 2 folds, of 50 and 48."""
    return painted(rows(98), tmp_path_factory.mktemp("train"))


@pytest.fixture(scope="session")
def test(tmp_path_factory):
    """Fewer rows than there are replicas."""
    return painted(rows(5, "test"), tmp_path_factory.mktemp("test"), labelled=False)


@pytest.fixture(scope="session")
def noisy(tmp_path_factory):
    """As `train`, but with a texture for augmentation to change, and labels that cannot all be learnt."""
    return painted(rows(98), tmp_path_factory.mktemp("noisy"), noise=60)


@pytest.fixture(scope="session")
def run(train, test, tmp_path_factory):
    """`tiny` on 8 replicas."""
    kit.setup(simulate=8)
    config = TINY.replace(epochs=12, tta=2)
    return kit.cross_validate(config, train, test, out=tmp_path_factory.mktemp("runs") / "tiny")


@pytest.fixture
def fit(simulate, tmp_path):
    """Cross-validates on one device, into a new folder unless `out` names one."""
    simulate(1)
    names = iter(range(100))

    def fit(config, records, test=None, out=None, **options):
        return kit.cross_validate(
            config, records, test, out=tmp_path / (out or f"run{next(names)}"), **options
        )

    return fit


@pytest.fixture(scope="session")
def keras_files(tmp_path_factory):
    """The folder that `write_keras_files.py` fills, on Keras's TensorFlow backend."""
    folder = tmp_path_factory.mktemp("keras_files")
    python(
        ROOT / "tests/models/write_keras_files.py",
        folder,
        KERAS_BACKEND="tensorflow",
        CUDA_VISIBLE_DEVICES="",
        XLA_FLAGS="",  # TensorFlow has an XLA of its own, which stops at a flag that it does not know.
    )
    return folder
