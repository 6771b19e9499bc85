"""Reading and folding a synthetic table of ISIC 2024's shape: 401,059 rows, 55 columns, 393 positives."""

import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import WORK
from kitlib.data.folds import make_folds
from kitlib.data.tables.reading import read_table

ROWS, POSITIVES, PATIENTS = 401_059, 393, 1_042


def write_table(path: Path) -> None:
    rng = np.random.default_rng(0)
    shares = rng.lognormal(0, 1, PATIENTS)
    patients = np.char.add("IP_", rng.choice(PATIENTS, ROWS, p=shares / shares.sum()).astype(str))
    columns = {
        "isic_id": [f"ISIC_{number:07d}" for number in range(ROWS)],
        "target": (rng.permutation(ROWS) < POSITIVES).astype(int),
        "patient_id": patients,
        "age_approx": rng.choice(["45", "60", "75", "NA"], ROWS, p=[0.33, 0.33, 0.33, 0.01]),
        "attribution": rng.choice(["Department of Dermatology, Hospital Clínic", "A Cancer Center"], ROWS),
    }
    columns |= {
        f"text_{n}": rng.choice(["posterior torso", "lower extremity", "3D: XP"], ROWS) for n in range(9)
    }
    columns |= {f"iddx_{n}": rng.choice(["", "Benign"], ROWS, p=[0.99, 0.01]) for n in range(6)}
    columns |= {f"tbp_lv_{n}": rng.normal(20, 8, ROWS).round(7) for n in range(35)}
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(columns).to_csv(path.with_suffix(".partial"), index=False)
    path.with_suffix(".partial").replace(path)


def main() -> None:
    path = WORK / "big_table.csv"
    if not path.exists():
        write_table(path)
    start = time.perf_counter()
    shape = pd.read_csv(path, low_memory=False).shape
    plain = time.perf_counter() - start
    print(
        f"{shape[0]:,} rows, {shape[1]} columns, {path.stat().st_size / 1e6:.0f} MB; pandas.read_csv: "
        f"{plain:.1f} s"
    )
    for group in ("patient_id", None):
        start, cpu = time.perf_counter(), time.process_time()
        table = read_table(path, "isic_id", "target", group)
        read = time.perf_counter() - start
        table = make_folds(table)
        total = time.perf_counter() - start
        print(
            f"\ngroup={group}: read {read:.1f} s + folds {total - read:.1f} s = {total:.1f} s (target 10 s), "
            f"{time.process_time() - cpu:.1f} s of CPU time, {total / plain:.1f}x pandas.read_csv\n{table}"
        )


if __name__ == "__main__":
    main()
