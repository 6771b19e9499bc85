"""How the writer's time and memory grow with ten times the images."""

import os
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from PIL import Image

from benchmarks import WORK
from kitlib.data.records.writer import write_records
from kitlib.data.tables.reading import read_table

OUT = WORK / "writer_scaling"
FEW, SIZE, PICTURES = 1_000, 256, 50


def make_images(count: int) -> None:
    """Noise, which compresses badly and so makes large records. Hard links keep the folder small."""
    (OUT / "images").mkdir(parents=True)
    rng = np.random.default_rng(0)
    for number in range(count):
        file = OUT / "images" / f"{number}.jpg"
        if number < PICTURES:
            Image.fromarray(rng.integers(0, 256, (SIZE, SIZE, 3), dtype="uint8")).save(file, quality=94)
        else:
            os.link(file.with_stem(str(number % PICTURES)), file)


def measure(count: int) -> tuple[float, float, float, float]:
    """Seconds on the clock and of CPU time, and the megabytes written and held in memory at the peak."""
    frame = pd.DataFrame({"id": np.arange(count), "target": np.arange(count) % 2})
    table, process, finished = read_table(frame, "id", "target"), psutil.Process(), threading.Event()
    memory = [process.memory_info().rss]

    def watch() -> None:
        while not finished.wait(0.02):
            memory.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    start, cpu = time.perf_counter(), time.process_time()
    records = write_records(table, OUT / "images", OUT / "records", SIZE)
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    finished.set()
    written = sum(Path(file).stat().st_size for file in records.files)
    shutil.rmtree(OUT / "records")
    return seconds, cpu, written / 1e6, max(memory) / 1e6


def main() -> None:
    shutil.rmtree(OUT, ignore_errors=True)
    make_images(10 * FEW)
    measure(PICTURES)  # Imports TensorFlow.
    few, many = measure(FEW), measure(10 * FEW)
    for count, (seconds, _, written, memory) in ((FEW, few), (10 * FEW, many)):
        print(f"{count:6,} images: {seconds:5.1f} s, {written:4.0f} MB written, peak memory {memory:.0f} MB")
    print(f"time: {many[0] / few[0]:.1f}x (target at most 12x); CPU time: {many[1] / few[1]:.1f}x")
    print(f"memory: {many[3] - few[3]:+.0f} MB for {many[2] - few[2]:.0f} MB more of images")
    shutil.rmtree(OUT)


if __name__ == "__main__":
    main()
