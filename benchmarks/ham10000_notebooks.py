"""The four notebooks on HAM10000, with only their settings changed. It takes several minutes."""

import shutil
import sys
import time

import pandas as pd

import kitlib as kit
from benchmarks import REAL_DATA, WORK
from tools.run_notebooks import run_notebooks

DATA, OUT = REAL_DATA / "ham10000", WORK / "ham10000_notebooks"
TARGET_AUC = 0.86
SETTINGS = {
    "DATA": DATA,
    "LAYOUT": {"id": "image_name", "target": "target", "group": "lesion_id"},
    "WORK": OUT,
    "SIMULATE": 8,
    "SIZE": 64,
    "K": 5,
    "BASELINE": None,
    "CONFIG": {
        "backbone": "tiny",
        "size": 64,
        "batch_size": 8,
        "epochs": 6,
        "learning_rate": 3e-3,
        "augment": "flips",
        "tta": 8,
    },
}


def main() -> None:
    if not DATA.is_dir():
        sys.exit(f"HAM10000 is not at {DATA}. Set KITLIB_REAL_DATA.")
    shutil.rmtree(OUT, ignore_errors=True)
    began = time.perf_counter()
    run_notebooks(OUT, SETTINGS)
    minutes = (time.perf_counter() - began) / 60

    run = kit.load_run(OUT / "ham10000" / "runs" / "baseline")
    submission, sample = (
        pd.read_csv(file) for file in (OUT / "submission.csv", DATA / "sample_submission.csv")
    )
    checks = {
        "the submission has the sample's columns": list(submission) == list(sample),
        "it has the sample's ids in order": submission["image_name"].equals(sample["image_name"]),
        "its values are between 0 and 1": submission["target"].between(0, 1).all(),
        "no lesion is in two folds": (run.table.frame.groupby("lesion_id")["fold"].nunique() == 1).all(),
        f"the out-of-fold AUC is at least {TARGET_AUC}": run.score >= TARGET_AUC,
    }
    print(run)
    print(f"Out-of-fold AUC {run.score:.4f} on {len(run.oof):,} images, in {minutes:.1f} minutes. See {OUT}")
    if failed := [name for name, holds in checks.items() if not holds]:
        sys.exit(f"Not met: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
