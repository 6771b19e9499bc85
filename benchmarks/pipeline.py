"""The host's input work: for training, beside the reference pipeline and decoding alone; and for TTA."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

import kitlib as kit
from benchmarks import REAL_DATA, WORK
from benchmarks import reference_pipeline as reference
from kitlib.engine.prediction import Predictor
from kitlib.engine.step import PredictionStep
from kitlib.hardware.mesh import Placement
from kitlib.inputs.batches import TrainingBatches
from kitlib.inputs.examples import ALL_ROWS, Examples
from kitlib.inputs.pipeline import training_batches
from kitlib.inputs.readers import RecordImages

ROWS, REPLICAS, BATCH = 4096, 8, 256
ROUNDS, SECONDS = 3, 4


def real_records(size: int) -> kit.Records:
    """The 40 full-size photos, each under many ids."""
    folder = WORK / "pipeline" / str(size)
    folder.mkdir(parents=True, exist_ok=True)
    photos = sorted((REAL_DATA / "siim2020" / "full_size").glob("*.jpg"))
    for photo in photos:
        if not (small := folder / f"{photo.stem}.tiff").exists():
            ImageOps.fit(Image.open(photo), (size, size), Image.Resampling.BOX).save(small)
    paths = [str(folder / f"{photos[row % len(photos)].stem}.tiff") for row in range(ROWS)]
    frame = pd.DataFrame({"image_name": range(ROWS), "target": np.arange(ROWS) % 2, "path": paths})
    return kit.write_records(kit.read_table(frame, "image_name", "target"), "path", folder / "records", size)


def images_per_second(stream: Iterator[object]) -> float:
    for _ in itertools.islice(stream, 3):  # Past tracing, and the filling of the buffers.
        pass
    began, count = time.perf_counter(), 0
    while time.perf_counter() - began < SECONDS:
        next(stream)
        count += BATCH
    return count / (time.perf_counter() - began)


def training(records: kit.Records, size: int) -> None:
    def kits(augment: str) -> Iterator[object]:
        config = kit.Config(backbone="tiny", size=size, augment=augment)
        plan = TrainingBatches(config, Examples(config, records), ALL_ROWS, REPLICAS)
        return training_batches(plan, RecordImages([records]), {}, slice(0, BATCH), range(10**6))

    def decoding() -> Iterator[object]:
        tuned = reference.tf.data.AUTOTUNE
        encoded = reference.records(records.files, repeat=True, shuffle=False)
        return iter(
            encoded.map(lambda record: reference.decode(record, size), tuned).batch(BATCH).prefetch(2)
        )

    options = {"augment": True, "repeat": True, "shuffle": True}
    streams: dict[str, Callable[[], Iterator[object]]] = {
        "reference": lambda: iter(reference.batches(records.files, size, BATCH, **options)),
        "kit, reference augmentation": lambda: kits("reference"),
        "kit, flips and colour": lambda: kits("light"),
        "decoding alone": decoding,
    }
    rounds = [{name: images_per_second(start()) for name, start in streams.items()} for _ in range(ROUNDS)]
    speeds = pd.DataFrame(rounds).median()
    for name, speed in speeds.items():
        print(
            f"{size} px, {name}: {speed:,.0f} images/s, {speed / speeds['reference']:.2f}× the reference, "
            f"{speed / speeds['decoding alone']:.0%} of decoding alone"
        )


def views(records: kit.Records, size: int, placement: Placement) -> None:
    """All that the host does for prediction, up to the arrays on the devices."""

    def cpu_seconds(kind: str, count: int) -> float:
        config = kit.Config(backbone="tiny", size=size, tta_views=kind)
        step = PredictionStep(None, config, placement, {})
        predictor = Predictor(step, RecordImages([records], cache=False), np.arange(ROWS), records.ids, count)
        began = time.process_time()
        for _ in predictor.device_batches([(([], []), {})]):
            pass
        return time.process_time() - began

    for kind, rounds in (("flips", ROUNDS), ("augment", 1)):
        ratios = [cpu_seconds(kind, 8) / cpu_seconds(kind, 1) for _ in range(rounds)]
        print(f"{size} px, 8 views of {kind!r}: {statistics.median(ratios):.2f}× the host's CPU time for one")


def main() -> None:
    placement = Placement(kit.setup(simulate=REPLICAS))
    for size in (256, 384):
        records = real_records(size)
        training(records, size)
    views(records, size, placement)


if __name__ == "__main__":
    main()
