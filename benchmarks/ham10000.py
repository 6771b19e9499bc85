"""HAM10000 as records, for the benchmarks that train on real images."""

import shutil
from pathlib import Path

import kitlib as kit
from benchmarks import REAL_DATA, WORK

DATA = REAL_DATA / "ham10000"


def table(target: str = "target") -> kit.Table:
    return kit.make_folds(kit.read_table(DATA / "train.csv", "image_name", target, "lesion_id"), k=5)


def records(size: int) -> tuple[kit.Records, kit.Records]:
    """The training and the test set."""
    tables = {"train": table(), "test": kit.read_table(DATA / "test.csv", "image_name")}
    train, test = (
        kit.write_records(rows, DATA / name, WORK / f"ham10000_{size}" / name, size)
        for name, rows in tables.items()
    )
    return train, test


def empty_folder(name: str) -> Path:
    shutil.rmtree(WORK / name, ignore_errors=True)
    return WORK / name
