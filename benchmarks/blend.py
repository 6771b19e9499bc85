"""Blend and stack nine real models, and time the AUC that the search runs on against scikit-learn's."""

import time

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks import REAL_DATA
from benchmarks.timing import timed
from kitlib.data.tables.reading import read_table
from kitlib.members.combining.blend import blend
from kitlib.members.combining.stack import stack
from kitlib.tasks.metrics import score

FOLDER = REAL_DATA / "siim2020"
OTHER_FOLDS = "256_ef6_11"


def main() -> None:
    names = [path.stem.removeprefix("oof_") for path in sorted(FOLDER.glob("predictions/oof_*.csv"))]
    if not names:
        raise SystemExit(f"There are no predictions under {FOLDER}. Set KITLIB_REAL_DATA.")
    members = {
        name: (FOLDER / f"predictions/oof_{name}.csv", FOLDER / f"predictions/submission_{name}.csv")
        for name in names
        if name != OTHER_FOLDS
    }
    train = read_table(FOLDER / "train.csv", id="image_name", target="target", group="patient_id")
    test = read_table(FOLDER / "test.csv", id="image_name")

    blended = timed("blend, with reading the files and the intervals", blend)(members, train)
    print(f"{blended}\n")
    print(f"{timed('stack', stack)(members, train, test=test)}\n")

    y, pred = blended.oof["target"].to_numpy(), blended.oof["pred"].to_numpy()
    seconds = []
    for auc in (score, roc_auc_score):
        laps = []
        for _ in range(30):
            start = time.perf_counter()
            auc(y, pred)
            laps.append(time.perf_counter() - start)
        seconds.append(np.median(laps))
    kit, sklearn = 1e3 * np.array(seconds)
    print(f"One AUC: {kit:.2f} ms against scikit-learn's {sklearn:.2f} ms, {sklearn / kit:.0f}x as fast")


if __name__ == "__main__":
    main()
