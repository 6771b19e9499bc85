"""The host's input work, beside the reference pipeline: over several epochs, with the first included."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from functools import partial
from itertools import chain, islice
from unittest import mock

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

import kitlib as kit
from benchmarks import REAL_DATA, WORK, reference_pipeline as reference
from kitlib.engine.prediction import Predictor
from kitlib.engine.step import PredictionStep
from kitlib.hardware.mesh import Placement
from kitlib.inputs.batches import TrainingBatches
from kitlib.inputs.examples import ALL_ROWS, Examples
from kitlib.inputs.pipeline import training_batches
from kitlib.inputs.readers import record_pixels

ROWS, REPLICAS, BATCH = 2048, 8, 256
EPOCHS, ROUNDS = 5, 3
Stream = Callable[[], Iterable[object]]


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


def main_path(records: kit.Records, config: kit.Config, epochs: int, cache: bool = True) -> Iterable[object]:
    plan = TrainingBatches(config, Examples(config, records), ALL_ROWS, REPLICAS)
    pixels = record_pixels([records], config, cache=cache)
    return training_batches(plan, pixels, {}, slice(0, plan.size), range(epochs * plan.steps))


def seconds_an_image(stream: Stream, clock: Callable[[], float] = time.perf_counter) -> float:
    began = clock()
    batches = sum(1 for _ in stream())
    return (clock() - began) / (batches * BATCH)


def training(records: kit.Records, size: int) -> None:
    config = kit.Config(backbone="tiny", size=size)
    bilinear = config.replace(augment=kit.Augment.named("reference").replace(interpolation="bilinear"))
    # The reference is timed once its shuffle buffer is full, which favours it.
    theirs = iter(reference.batches(records.files, size, BATCH, augment=True, repeat=True, shuffle=True))

    def own_dataset() -> Iterable[object]:
        return chain(*[kit.dataset(records, config)] * EPOCHS)

    streams: dict[str, Stream] = {
        "the kit": lambda: main_path(records, config, EPOCHS),
        "the kit, where the images do not fit in memory": lambda: main_path(records, config, 2, cache=False),
        "the kit, bilinear": lambda: main_path(records, bilinear, EPOCHS),
        "kit.dataset": own_dataset,
    }
    deque(islice(theirs, 3), 0)
    reference_seconds = [seconds_an_image(lambda: islice(theirs, 6)) for _ in range(ROUNDS)]
    theirs = iter(())  # So that it stops working ahead.
    rounds = [{name: seconds_an_image(stream) for name, stream in streams.items()} for _ in range(ROUNDS)]
    speeds, base = 1 / pd.DataFrame(rounds).median(), 1 / statistics.median(reference_seconds)
    print(f"{size} px, the reference: {base:,.0f} images/s")
    for name, speed in speeds.items():
        print(
            f"{size} px, {name}: {speed:,.0f} images/s, {speed / base:.1f}× the reference, "
            f"{speed / speeds['the kit']:.2f} of the main path"
        )


def fusion(records: kit.Records, size: int) -> None:
    """The same images in pairs, and as many of them in a batch. The two take turns."""
    number = records.table.frame.index
    frame = records.table.frame.assign(target=number // 2 % 2, case=number // 2, view=number % 2)
    table = kit.read_table(frame, "image_name", "target", case="case", slot="view")
    pairs, alone = kit.open_records(records.files, table), kit.Config(backbone="tiny", size=size)
    configs = alone, alone.replace(fuse="concat", batch_size=alone.batch_size // 2)
    rounds = [
        [seconds_an_image(partial(main_path, pairs, one, EPOCHS)) for one in configs] for _ in range(ROUNDS)
    ]
    ratio = statistics.median(unfused / fused for unfused, fused in rounds)
    print(f"{size} px, fused in pairs: {ratio:.2f} of the images a second of the main path")


def masks(records: kit.Records, size: int) -> None:
    """The same images, each with a real mask. The two take turns."""
    folder = WORK / "pipeline" / f"{size}_masks"
    folder.mkdir(exist_ok=True)
    real = sorted((REAL_DATA / "ham10000_masks").glob("*.png"))
    for id, mask in zip(records.ids, real, strict=False):
        if not (folder / f"{id}.png").exists():
            ImageOps.fit(Image.open(mask), (size, size), Image.Resampling.NEAREST).save(folder / f"{id}.png")
    masked = kit.write_records(records.table, "path", folder / "records", size, masks=folder)
    plain = kit.Config(backbone="tiny", size=size)
    configs = plain, plain.replace(mask_loss=1)
    for cache, epochs, where in ((True, EPOCHS, ""), (False, 2, ", where they do not fit in memory")):
        streams = [partial(main_path, masked, config, epochs, cache) for config in configs]
        rounds = [list(map(seconds_an_image, streams)) for _ in range(ROUNDS)]
        ratio = statistics.median(without / with_masks for without, with_masks in rounds)
        print(f"{size} px, with masks{where}: {ratio:.2f} of the images a second without them")


class InSeries(Executor):
    def submit(self, task: Callable[..., object], /, *arguments: object) -> Future:
        (done := Future()).set_result(task(*arguments))
        return done


def fixed_cost(records: kit.Records, placement: Placement) -> None:
    """With all tasks done by one thread, its time is at least the part in series or under Python's lock."""
    config = kit.Config(backbone="tiny", size=16)

    def microseconds(clock: Callable[[], float], cache: bool = True) -> str:
        def stream() -> Iterable[object]:
            return map(placement.split, main_path(records, config, EPOCHS, cache))

        return f"{1e6 * statistics.median(seconds_an_image(stream, clock) for _ in range(ROUNDS)):.1f} µs"

    print(f"16 px, up to the devices: {microseconds(time.process_time)} of CPU time an image, in all threads")
    with mock.patch("kitlib.inputs.pipeline._pool", InSeries):
        cached, fresh = (microseconds(time.thread_time, cache) for cache in (True, False))
    print(f"16 px, in series: at most {cached}, or {fresh} where the images do not fit in memory")


def views(records: kit.Records, size: int, placement: Placement) -> None:
    """All that the host does for prediction, up to the arrays on the devices."""

    def cpu_seconds(kind: str, count: int) -> float:
        config = kit.Config(backbone="tiny", size=size, tta_views=kind)
        step = PredictionStep(None, config, placement, {}, "float32")
        pixels = record_pixels([records], config, cache=False)
        began = time.process_time()
        deque(
            Predictor(step, pixels, np.arange(ROWS), records.table, count).device_batches([(([], []), {})]), 0
        )
        return time.process_time() - began

    for kind in ("flips", "augment"):
        ratios = [cpu_seconds(kind, 8) / cpu_seconds(kind, 1) for _ in range(ROUNDS)]
        print(f"{size} px, 8 views of {kind!r}: {statistics.median(ratios):.2f}× the host's CPU time for one")


def main() -> None:
    placement, records = Placement(kit.setup(simulate=REPLICAS)), real_records(384)
    training(records, 384)
    fusion(records, 384)
    masks(records, 384)
    views(records, 384, placement)
    fixed_cost(real_records(16), placement)


if __name__ == "__main__":
    main()
