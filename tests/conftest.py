import os
import sys

import pytest

import kitlib as kit
from kitlib.entry import choices
from kitlib.hardware import devices as hardware
from kitlib.notebook import command
from kitlib.scoring import intervals
from tests.support import LINEAR, ROOT, SIZE, TINY, painted, play, python, rows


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


@pytest.fixture
def no_shared_cache(monkeypatch):
    """As on a user's machine, the kit keeps its own compiled steps, here and in new processes."""
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    def keep_in(folder):
        jax.config.update("jax_compilation_cache_dir", folder)
        compilation_cache.reset_cache()

    shared = os.environ["JAX_COMPILATION_CACHE_DIR"]
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    keep_in(None)
    yield
    keep_in(shared)


@pytest.fixture
def shapes_only():
    """Keras's variables get no values, which are slow to draw for a large network."""
    import keras
    from keras.src.backend.common import global_state

    with keras.StatelessScope(initialize_variables=False):
        yield
    # Keras would give them their values, gigabytes in all, when a later test leaves such a scope.
    global_state.set_global_attribute("uninitialized_variables", [])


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


@pytest.fixture
def one_small_probe(simulate, monkeypatch):
    """`baseline` fits a probe of the pictures' mean colour, and ends."""
    simulate(1)
    monkeypatch.setattr(intervals, "RESAMPLES", 20)
    monkeypatch.setattr(command, "_CPU_SIDE", SIZE)
    monkeypatch.setattr(choices, "first_configs", lambda *_: [LINEAR])
    play(monkeypatch)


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
