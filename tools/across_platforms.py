"""What `tools.platforms` runs inside a package set: `compile`, `train` or `predict`, in a folder."""

import sys
from pathlib import Path

import numpy as np

import kitlib as kit
from tests.compatibility.released import CONFIGS, RELEASE, records


def compile_for_a_tpu(folder: Path) -> None:
    config = kit.Config(backbone="resnet18", weights=None, size=64, batch_size=8, epoch_size=64)
    report = kit.preflight(config, records(RELEASE)[0], "v5e-8")
    if not report.fits:
        sys.exit(repr(report))


def train(folder: Path) -> None:
    """With a Keras backbone of the user's own, as a code competition's first half does."""
    kit.setup(simulate=2)
    kit.cross_validate(CONFIGS["own_backbone"].replace(ensemble="mean"), *records(RELEASE), folder)


def predict(folder: Path) -> None:
    for run in map(kit.load_run, (folder, RELEASE / "runs/own_backbone")):
        np.testing.assert_allclose(run.predict(records(RELEASE)[1])["pred"], run.test["pred"], atol=1e-5)


if __name__ == "__main__":
    {"compile": compile_for_a_tpu, "train": train, "predict": predict}[sys.argv[1]](Path(sys.argv[2]))
