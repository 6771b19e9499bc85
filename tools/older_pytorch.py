"""Tests the translation under Kaggle's and Colab's versions of PyTorch. Each is a download of about 3 GB."""

import tempfile
from pathlib import Path

from tools.environments import ROOT, Environment

VERSIONS = {"2.8": "3.12", "2.9": "3.13"}  # With the platform's Python.


def check(torch: str, python: str) -> None:
    with tempfile.TemporaryDirectory(prefix=f"kitlib-torch-{torch}-") as folder:
        environment = Environment(Path(folder), python)
        environment.install(f"torch=={torch}.*", "tensorflow-cpu", "pytest", "--editable", f"{ROOT}[timm]")
        options = ["-q", "-p", "no:cacheprovider", f"--basetemp={folder}/pytest"]
        report = environment.run("-m", "pytest", *options, "tests/models/translation", cwd=ROOT)
        print(f"torch {environment.versions()['torch']}: {report.splitlines()[-1]}", flush=True)


if __name__ == "__main__":
    for versions in VERSIONS.items():
        check(*versions)
