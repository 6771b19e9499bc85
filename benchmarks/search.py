"""Whether `baseline` stays honest and on time, with its real planner and the backbone "tiny".

python -m benchmarks.search noise      its reported score on labels of pure noise, over ten seeds
python -m benchmarks.search deadline   the share of its hours that it takes, with many classes or rows
"""

import argparse
import io
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import kitlib as kit


def records_of(levels: np.ndarray, folder: Path) -> kit.Records:
    """Pictures of noise, each about its level of grey."""
    (folder / "images").mkdir(parents=True)
    random = np.random.default_rng(0)
    for row, level in enumerate(levels):
        pixels = random.normal(level, 20, (16, 16, 3)).clip(0, 255).astype("uint8")
        Image.fromarray(pixels).save(folder / f"images/a{row}.png")
    table = kit.read_table(pd.DataFrame({"id": [f"a{row}" for row in range(len(levels))]}), "id")
    return kit.write_records(table, folder / "images", folder / "records", 16)


def entry_for(
    pictures: kit.Records, labels: np.ndarray, out: Path, metric: str, seconds: float
) -> kit.Member:
    frame = pictures.table.frame.assign(y=labels)
    task = "binary" if labels.max() == 1 else "multiclass"
    train = kit.open_records(pictures.files, kit.read_table(frame, "id", "y", task=task))
    with redirect_stdout(io.StringIO()):
        return kit.baseline(train, None, out, metric, seconds / 3600, "tiny")


def noise(folder: Path, seconds: float) -> None:
    pictures = records_of(np.full(600, 128), folder)
    reported = []
    luckiest = []
    for seed in range(10):
        out = folder / str(seed)
        labels = np.random.default_rng(seed).permutation(len(pictures)) % 2
        reported.append(entry_for(pictures, labels, out, "auc", seconds).score)
        scores = pd.read_csv(out / "trials.csv")["score"].dropna()
        luckiest.append(scores.max())
        print(f"seed {seed}: AUC {reported[-1]:.3f}; the best of {len(scores)} trials {luckiest[-1]:.3f}")
    for name, values in (("reported", reported), ("the best trial", luckiest)):
        print(f"{name}: {np.mean(values):.3f}, with a standard error of {pd.Series(values).sem():.3f}")


def deadline(folder: Path, seconds: float) -> None:
    for rows, classes in ((3000, 15), (3000, 150), (30_000, 15)):
        work = folder / f"{rows}_{classes}"
        labels = np.arange(rows) % classes
        pictures = records_of(30 + 200 * labels / classes, work)
        began = time.monotonic()
        try:
            entry_for(pictures, labels, work / "out", "macro_f1", seconds)
            outcome = f"an entry from {len(pd.read_csv(work / 'out/trials.csv'))} trial(s)"
        except kit.KitError as error:
            outcome = f"a refusal ({error})"
        share = (time.monotonic() - began) / seconds
        print(f"{rows:,} rows, {classes} classes: {outcome}, in {share:.0%} of the time", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["noise", "deadline"])
    parser.add_argument("--seconds", type=float, help="for each call (default: 30 for noise, 90 otherwise)")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if given.what == "noise":
            noise(Path(scratch), given.seconds or 30)
        else:
            deadline(Path(scratch), given.seconds or 90)
