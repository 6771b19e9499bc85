import re
from importlib import metadata

import pytest

import kitlib as kit
from kitlib.runs.preflight import compiler
from kitlib.runs.preflight.check import smaller_batch
from tests.support import LINEAR, TINY

CONFIG = TINY.replace(size=32, batch_size=8, augment="reference", epoch_size=640)
pytestmark = pytest.mark.filterwarnings("ignore:Records of 16 px are enlarged")


def with_compiler(test):
    reason = compiler.why_unavailable()
    test = pytest.mark.usefixtures("no_shared_cache")(test)  # The figures must be the compiler's own.
    return pytest.mark.slow(pytest.mark.skipif(reason is not None, reason=str(reason))(test))


@with_compiler
@pytest.mark.parametrize(("target", "replicas"), [("v5e-8", 8), ("v6e-1", 1)])
def test_the_steps_compile_for_a_tpu(train, target, replicas):
    report = kit.preflight(CONFIG, train, target)
    assert (report.fits, report.replicas, report.precision) == (True, replicas, "bfloat16")
    assert 10**6 < report.memory_per_chip < 10**8 and report.hours > 0
    assert f"for {2 * 2 * 640 // (8 * replicas)} steps" in repr(report) and "Estimate" in repr(report)
    assert 0 < report.host_images_per_second < report.images_per_second and "could not keep up" in repr(
        report
    )
    for step in ("training", "prediction"):
        text = report._figures[step]["text"]
        assert set(re.findall(r"u8\[(\d+),32,32,3\]", text)) == {"8"}  # Each chip has its own images alone.
        convolutions = re.findall(r"= (\w+)\[\S* convolution\(.*op_name=\S*/conv\d/", text)
        assert len(convolutions) >= 4 and set(convolutions) == {"bf16"}
    reduced = "".join(re.findall(r"= (.*) all-reduce\(", report._figures["training"]["text"]))
    for kernel in ("[3,3,3,16]", "[3,3,16,32]", "[3,3,32,64]", "[3,3,64,128]"):
        assert (kernel in reduced) == (replicas > 1)


@with_compiler
def test_an_oversized_batch_does_not_fit_and_gets_a_size_to_try(train):
    report = kit.preflight(CONFIG.replace(size=2048, batch_size=512, augment="none"), train, "v5e-1")
    assert report.fits is False and report.memory_per_chip > 16 * compiler.GIB and report.hours is None
    assert 8 <= report.batch_size_to_try < 512 and f"batch_size={report.batch_size_to_try}" in repr(report)


@with_compiler
def test_two_cores_per_replica_need_at_most_065_of_the_memory(train):
    config = CONFIG.replace(size=512, batch_size=64)
    whole, split = (kit.preflight(config, train, cores_per_replica=cores) for cores in (1, 2))
    assert (whole.replicas, split.replicas) == (8, 4)
    assert split.memory_per_chip <= 0.65 * whole.memory_per_chip


@with_compiler
def test_the_users_own_functions_reach_the_compiler(train):
    with pytest.raises(kit.KitError, match="one loss per example"):
        kit.preflight(LINEAR.replace(loss=lambda y, p: (y - p).mean()), train, "v5e-1")


@pytest.mark.program
def test_without_libtpu_a_small_model_is_not_said_to_fit(train, monkeypatch):
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: version("absent" if name == "libtpu" else name))
    report = kit.preflight(CONFIG, train)
    assert (report.fits, report.memory_per_chip) == (None, None)
    assert "not checked" in repr(report) and 'pip install "jax[tpu]==' in repr(report)


def hoarding():
    """Its state takes 32 GiB."""
    import keras

    class Hoarding(keras.optimizers.SGD):
        def build(self, variables):
            super().build(variables)
            self.hoard = self.add_variable((2**17, 2**16))

    return Hoarding()


@pytest.mark.program
def test_shapes_alone_show_that_a_model_is_too_large_and_what_would_help(train, monkeypatch):
    monkeypatch.setattr(compiler, "why_unavailable", lambda: "No compiler.")
    config = CONFIG.replace(optimizer=hoarding)
    report = kit.preflight(config, train)
    assert report.fits is False and report.memory_per_chip > 32 * compiler.GIB
    assert "does not fit" in repr(report) and "Use shard=True" in " ".join(repr(report).split())
    sharded = kit.preflight(config.replace(shard=True), train)
    assert sharded.fits is None and "take 5.0" in sharded.reason


def test_a_crash_of_the_compiler_is_not_checked(train, monkeypatch):
    run = compiler.run_python
    monkeypatch.setattr(compiler, "why_unavailable", lambda: None)
    monkeypatch.setattr(
        compiler, "run_python", lambda target, *_: run(target, ["-c", "exit('Check failed')"])
    )
    report = kit.preflight(CONFIG, train)
    assert report.fits is None and "Check failed" in report.reason


def test_bad_requests(train):
    with pytest.raises(kit.KitError, match="'v5e-8', 'v5e-1', 'v6e-1'"):
        kit.preflight(CONFIG, train, "v3-8")
    with pytest.raises(kit.KitError, match="cores_per_replica"):
        kit.preflight(CONFIG, train, "v6e-1", cores_per_replica=2)


def test_no_batch_is_offered_where_one_image_is_too_much():
    assert smaller_batch(1, needed=20, fixed=1, limit=16) is None
    assert smaller_batch(8, needed=40, fixed=20, limit=16) is None
    assert smaller_batch(8, needed=None, fixed=1, limit=16) == 4


@with_compiler
def test_a_batch_too_large_for_this_machine_is_still_checked(train):
    huge = CONFIG.replace(size=(4096, 2048), batch_size=8192, epoch_size=8192, augment="none")
    assert kit.preflight(huge, train, "v5e-1").fits is False
