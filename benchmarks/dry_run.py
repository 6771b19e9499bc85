"""How long `python -m kitlib baseline --dry-run` takes on a long table, beside `read_table` on that table.

python -m benchmarks.dry_run
"""

import contextlib
import io
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

import kitlib as kit
from kitlib.__main__ import main

ROWS = 400_000
TEST_ROWS = 40_000


def write_folder(folder: Path, numbers: int) -> None:
    """Patients, two columns of categories, and so many columns of numbers."""
    random = np.random.default_rng(0)
    rows = np.arange(ROWS + TEST_ROWS)
    columns = {
        "image": [f"image_{row:07}" for row in rows],
        "target": (random.random(len(rows)) < 0.02).astype(int),
        "patient": [f"patient_{row // 40:05}" for row in rows],
        "sex": random.choice(["female", "male"], len(rows)),
        "site": random.choice(["arm", "leg", "head", "back"], len(rows)),
    }
    columns |= {f"x{number}": random.normal(size=len(rows)).round(6) for number in range(numbers)}
    frame = pd.DataFrame(columns)
    frame[:ROWS].to_csv(folder / "train.csv", index=False)
    frame[ROWS:].drop(columns="target").to_csv(folder / "test.csv", index=False)
    frame[ROWS:][["image", "target"]].to_csv(folder / "sample_submission.csv", index=False)
    for part in ("train", "test"):
        (folder / part).mkdir()


def seconds_of(work: Callable[[], object]) -> float:
    began = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        work()
    return time.process_time() - began


def compare(numbers: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_folder(Path(folder), numbers)
        reading = seconds_of(lambda: kit.read_table(f"{folder}/train.csv", "image", "target", "patient"))
        dry_run = seconds_of(lambda: main(["baseline", folder, "--dry-run"]))
    times = f"read_table {reading:.1f} s, --dry-run {dry_run:.1f} s"
    print(f"{5 + numbers} columns: {times}, which is {dry_run / reading:.2f} times as long")


if __name__ == "__main__":
    for count in (0, 35):
        compare(count)
