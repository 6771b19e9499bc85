"""Predicting full-size photos: a blend of three beside the three alone, and a set too large for its hours."""

import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import kitlib as kit
from benchmarks import REAL_DATA

PHOTOS = REAL_DATA / "siim2020" / "full_size"
COPIES = 3
SMALL_ROWS = 6000


def three_members(folder: Path) -> list[kit.Run]:
    data = kit.demo_data(folder / "demo", rows=100, test_rows=4, size=128)
    table = kit.make_folds(kit.read_table(data / "train.csv", "image_name", "target", "patient_id"), k=4)
    runs = []
    for size in (64, 96, 128):
        train = kit.write_records(table, data / "jpeg/train", folder / f"records{size}", size)
        config = kit.Config(backbone="tiny", size=size, batch_size=16, epochs=1, augment="none", tta=8)
        runs.append(kit.cross_validate(config, train, out=folder / f"tiny{size}"))
    return runs


def shared_decoding(runs: list[kit.Run]) -> None:
    files = sorted(map(str, PHOTOS.glob("*.jpg"))) * COPIES
    table = kit.read_table(
        pd.DataFrame({"id": [f"photo{n}" for n in range(len(files))], "path": files}), "id"
    )
    blend = kit.blend(runs, method="mean", weights="equal")

    def seconds(member: kit.Member) -> float:
        began = time.perf_counter()
        member.predict(table, "path", tta=1)
        return time.perf_counter() - began

    seconds(blend)  # Compiles.
    alone, together = np.median([[sum(map(seconds, runs)), seconds(blend)] for _ in range(3)], axis=0)
    print(
        f"{len(files)} photos: alone {alone:.2f} s, blended {together:.2f} s, {alone / together:.2f}x as fast"
    )


def ten_times_too_large(runs: list[kit.Run], folder: Path) -> None:
    data = folder / "competition"
    shutil.copytree(folder / "demo", data, ignore=shutil.ignore_patterns("synthetic.json"))
    picture = next((data / "jpeg/test").iterdir())
    rows = pd.concat([pd.read_csv(data / "test.csv").head(1)] * SMALL_ROWS)
    rows["image_name"] = [f"hidden{n}" for n in range(SMALL_ROWS)]
    for id in rows["image_name"]:
        (data / "jpeg/test" / f"{id}.jpg").hardlink_to(picture)
    rows.to_csv(data / "test.csv", index=False)
    rows[["image_name"]].assign(target=0).to_csv(data / "sample_submission.csv", index=False)
    space = kit.workspace(data, folder / "work")
    blend = kit.blend(runs, method="mean", weights="equal")
    hours = blend.estimate_hours(space.test, space.test_images, SMALL_ROWS) / 10
    began = time.perf_counter()
    written = len(pd.read_csv(space.write_submission(space.predict(blend, hours=hours))))
    took = time.perf_counter() - began
    print(f"{written:,} of {SMALL_ROWS:,} rows in {took:.0f} s, of {3600 * hours:.0f} s allowed")


def main() -> None:
    kit.setup()
    with tempfile.TemporaryDirectory() as folder:
        runs = three_members(Path(folder))
        shared_decoding(runs)
        ten_times_too_large(runs, Path(folder))


if __name__ == "__main__":
    main()
