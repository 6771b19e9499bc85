"""What the loopback Kaggle holds, what the tests send to it, and how they look at files."""

import random
import shutil
from pathlib import Path
from types import SimpleNamespace

from kitlib import kaggle
from tests.kaggle.server import BASIC, KEY, TOKEN, zipped

SIIM = "siim-isic-melanoma-classification"
FILES = {
    "train.csv": b"image_name,target\n" + b"a,0\n" * 1000,
    "sample_submission.csv": b"image_name,target\nb,0\n",
    "jpeg/train/a b.jpg": random.Random(0).randbytes(3000),
    "jpeg/test/b.jpg": b"small",
    "extra.zip": zipped({"kept.txt": b"zipped"}),
}
NOTEBOOK = {
    "cells": [{"cell_type": "code", "metadata": {}, "outputs": [{"text": "old"}], "source": ["x = '×'"]}],
    "metadata": {"kaggle": {"dockerImageVersionId": 31090, "accelerator": "none"}},
    "nbformat": 4,
    "nbformat_minor": 4,
}
CALLS = {
    "DownloadDataFiles": lambda: kaggle.download(SIIM, "out"),
    "CreateDataset": lambda: kaggle.publish("run", "my-run-1"),
    "SaveKernel": lambda: kaggle.push("train.ipynb", "my-train", accelerator="tpu"),
    "GetKernelSessionStatus": lambda: kaggle.status("my-train"),
    "CreateSubmission": lambda: kaggle.submit("submission.csv", SIIM, "first"),
}
RUN = {"run.json": b"{}", "fold_0/model.keras": b"weights", "fold_0/deep/dataset-metadata.json": b"mine"}


def write(folder, files):
    for name, content in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(content)


def read(folder, hidden=False):
    files = {path.relative_to(folder).as_posix(): path for path in Path(folder).rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in files.items() if hidden or not name.startswith(".")}


def assert_no_credentials(text):
    assert not [secret for secret in (KEY, TOKEN, BASIC) if secret in text]


def free_disk(monkeypatch, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
