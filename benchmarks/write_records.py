"""Writing records from full-size photos: the kit, the reference notebook's writer, and the decoding limit."""

import io
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from benchmarks import REAL_DATA, WORK
from kitlib._optional import tensorflow
from kitlib.data.images.decoding import Preprocessing, resize_image
from kitlib.data.records.writer import write_records
from kitlib.data.tables.reading import read_table
from kitlib.data.tables.table import Table

PHOTOS = REAL_DATA / "siim2020" / "full_size"
OUT = WORK / "write_records"
ROUNDS = 3
TARGETS = {256: 9, 512: 6}


def reference_pixels(file: Path, size: int) -> np.ndarray:
    """Full decode, centre square, area resize. In OpenCV's BGR order."""
    image = cv2.imread(str(file))
    height, width = image.shape[:2]
    side = min(height, width)
    top, left = (height - side) // 2, (width - side) // 2
    return cv2.resize(image[top : top + side, left : left + side], (size, size), interpolation=cv2.INTER_AREA)


def reference_writer(table: Table, size: int, threads: int) -> None:
    tf = tensorflow()

    def record(id: str, target: int) -> bytes:
        pixels = reference_pixels(PHOTOS / f"{id}.jpg", size)
        example = tf.train.Example()
        feature = example.features.feature
        feature["image"].bytes_list.value.append(
            cv2.imencode(".jpg", pixels, (cv2.IMWRITE_JPEG_QUALITY, 94))[1].tobytes()
        )
        feature["image_name"].bytes_list.value.append(id.encode())
        feature["target"].int64_list.value.append(target)
        return example.SerializeToString()

    with tf.io.TFRecordWriter(str(OUT / "reference.tfrec")) as writer, ThreadPoolExecutor(threads) as pool:
        for serialized in pool.map(record, table.ids, table.frame["target"]):
            writer.write(serialized)


def decode_only(files: list[Path]) -> None:
    def decode(file: Path) -> None:
        image = Image.open(io.BytesIO(file.read_bytes()))
        image.draft(None, (1, 1))
        image.load()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(decode, files))


def seconds(work: Callable[[], object]) -> tuple[float, float]:
    """On the clock, and of CPU time. Their ratio shows whether other programs took a share of the cores."""
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir(parents=True)
    start, cpu = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - start, time.process_time() - cpu


def main() -> None:
    cv2.setNumThreads(1)
    tensorflow()  # Both writers need it, so its import is timed for neither.
    table = read_table(PHOTOS.with_suffix(".csv"), "image_name", "target", "patient_id")
    files = [PHOTOS / f"{id}.jpg" for id in table.ids]
    print(f"{len(files)} photos; the best of {ROUNDS} interleaved rounds")
    for size, target in TARGETS.items():
        methods = {
            "reference, 1 thread": partial(reference_writer, table, size, 1),
            "reference, 2 threads": partial(reference_writer, table, size, 2),
            "kit, 2 threads": partial(write_records, table, PHOTOS, OUT / "kit", size, workers=2),
            "1/8-scale decode only": partial(decode_only, files),
        }
        rounds = [[seconds(work) for work in methods.values()] for _ in range(ROUNDS)]
        clock, cpu = np.min(rounds, axis=0).T
        speeds = len(files) / clock
        psnr = [
            cv2.PSNR(
                np.asarray(resize_image(file.read_bytes(), Preprocessing(size))),
                cv2.cvtColor(reference_pixels(file, size), cv2.COLOR_BGR2RGB),
            )
            for file in files
        ]
        print(f"\n{size} px")
        for name, speed, cores in zip(methods, speeds, cpu / clock, strict=True):
            print(f"  {name:24}{speed:7.1f} images/s on {cores:.1f} cores")
        one, two, kit, limit = speeds
        print(
            f"  kit: {kit / one:.1f}x one thread (target {target}x), {kit / two:.1f}x two, {kit / limit:.0%} "
            "of the limit"
        )
        print(
            f"  PSNR before JPEG encoding: median {np.median(psnr):.1f} dB (target 45), least "
            f"{min(psnr):.1f} dB"
        )
    shutil.rmtree(OUT)


if __name__ == "__main__":
    main()
