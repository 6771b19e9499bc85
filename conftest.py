"""Every test, docstring examples included, runs on 8 simulated replicas and asks no metadata server."""

import atexit
import gc
import os
import shutil
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

os.environ["KERAS_BACKEND"] = "jax"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
# The tests compile for longer than they compute, but at level 0 training would lose more than that gains.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true"
# The older emitters compile in half the time. JAX 0.11 stops at this flag, and so may libtpu.
if tuple(map(int, version("jax").split(".")[:2])) < (0, 11) and not find_spec("libtpu"):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"  # Lowering would note each operation's callers.
# The workers fill the cores, so these libraries' further threads would only wait for one.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"
gc.set_threshold(50_000)  # Tracing makes many objects, and each full collection walks three frameworks.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each new process would compile the library again.
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["NO_GCE_CHECK"] = "true"
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
os.environ["MPLBACKEND"] = "Agg"

# One compile cache, empty at the start, serves all tests, workers and the processes that they start.
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="kitlib-compiled-")
    atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES"] = "none"

# These import PyTorch, which is an extra.
_NEED_TORCH = [f"*/translation/{name}.py" for name in ("exporting", "libraries", "timm_weights")]
collect_ignore_glob = [] if find_spec("torch") else _NEED_TORCH


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter):
    """Say last what a green run has not checked."""
    yield
    skipped = terminalreporter.stats.get("skipped", [])
    for lacking in ("real data", "libtpu"):
        reports = [report for report in skipped if lacking in str(report.longrepr[2])]
        tests = sorted({report.nodeid.partition("[")[0] for report in reports})
        if tests:
            terminalreporter.section(f"NOT CHECKED, for want of {lacking}", yellow=True)
            terminalreporter.line("\n".join(tests))


@pytest.fixture(scope="session")
def real_data():
    """The folder of real competition data, which is read in place and never committed."""
    folder = Path(os.environ.get("KITLIB_REAL_DATA", Path(__file__).parent.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"the real data is not at {folder}; set KITLIB_REAL_DATA")
    return folder


@pytest.fixture(scope="session")
def example_names(tmp_path_factory):
    """What docstrings' examples take for granted: the names that the README's example leaves."""
    import kitlib as kit

    folder = tmp_path_factory.mktemp("examples")
    kit.setup(simulate=8)
    data = kit.demo_data(folder / "demo", rows=80, test_rows=24, size=16)
    table = kit.make_folds(kit.read_table(data / "train.csv", "image_name", "target", "patient_id"), k=2)
    test_table = kit.read_table(data / "test.csv", "image_name")
    train = kit.write_records(table, data / "jpeg/train", folder / "records/train", size=16)
    test = kit.write_records(test_table, data / "jpeg/test", folder / "records/test", size=16)
    config = kit.Config(backbone="tiny", size=16, batch_size=2, epochs=1, augment="flips")
    run = kit.cross_validate(config, train, test, out=folder / "runs/tiny")
    return {name: value for name, value in locals().items() if name != "tmp_path_factory"}


@pytest.fixture(autouse=True)
def _examples_build_on_the_readme(request, monkeypatch):
    if isinstance(request.node, pytest.DoctestItem) and "kit." in request.node.dtest.docstring:
        names = request.getfixturevalue("example_names")
        request.getfixturevalue("doctest_namespace").update(names)
        monkeypatch.chdir(shutil.copytree(names["folder"], request.getfixturevalue("tmp_path") / "work"))
        names["kit"].setup(simulate=8)
