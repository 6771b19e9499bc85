"""EfficientNet-B0 at 128 px on the CPU: the kit's backbone against Keras's own on TensorFlow.

python -m benchmarks.cpu_efficientnet [--stock]

Each contender runs in a process of its own, because Keras fixes its backend when it is imported.
They take turns, one batch at a time, so that other load on the machine falls on all alike.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache

import numpy as np

SIZE, BATCH = 128, 32
BACKENDS = {"tensorflow": "tensorflow", "kitlib": "jax", "stock-jax": "jax"}
TARGETS = {"predict": 0.9, "train": 0.6}
TURNS = {"predict": 11, "train": 5}


@cache
def steps(contender: str) -> dict[str, Callable[[], object]]:
    os.environ.update(
        KERAS_BACKEND=BACKENDS[contender],
        JAX_PLATFORMS="cpu",
        CUDA_VISIBLE_DEVICES="",
        TF_CPP_MIN_LOG_LEVEL="3",
    )
    import keras

    if contender == "kitlib":
        from kitlib.models.backbones import built_in

        backbone = built_in("efficientnet_b0").build(SIZE)
    else:
        backbone = keras.applications.EfficientNetB0(
            include_top=False, weights=None, input_shape=(SIZE, SIZE, 3), pooling="avg"
        )
    images = keras.Input((SIZE, SIZE, 3))
    model = keras.Model(images, keras.layers.Dense(1, "sigmoid")(backbone(images)))
    model.compile("adam", "binary_crossentropy")
    random = np.random.default_rng(0)
    batch = random.uniform(0, 255, (BATCH, SIZE, SIZE, 3)).astype("float32")
    labels = random.integers(0, 2, (BATCH, 1)).astype("float32")
    # Both calls return NumPy values, so they wait for the device.
    return {
        "predict": lambda: model.predict_on_batch(batch),
        "train": lambda: model.train_on_batch(batch, labels),
    }


def time_step(contender: str, task: str) -> tuple[float, float]:
    """Seconds on the clock, and seconds of processor time."""
    step = steps(contender)[task]
    clock, processor = time.perf_counter(), time.process_time()
    step()
    return time.perf_counter() - clock, time.process_time() - processor


def race(workers: dict[str, ProcessPoolExecutor], task: str) -> None:
    compiling = {name: worker.submit(time_step, name, task) for name, worker in workers.items()}
    first = {name: future.result()[1] for name, future in compiling.items()}
    turns = [
        {name: worker.submit(time_step, name, task).result() for name, worker in workers.items()}
        for _ in range(TURNS[task])
    ]
    print(f"{task} (target for kitlib: {TARGETS[task]}x tensorflow)")
    for name in workers:
        clock, processor = np.median([turn[name] for turn in turns], axis=0)
        ratios = [turn["tensorflow"][0] / turn[name][0] for turn in turns]
        print(
            f"  {name:<11}{BATCH / clock:6.1f} images/s {statistics.median(ratios):5.2f}x "
            f"({min(ratios):.2f} to {max(ratios):.2f}), on {processor / clock:.1f} cores; "
            f"first call {first[name]:.0f} core-seconds",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--stock", action="store_true", help="add Keras's own network on JAX, which takes minutes"
    )
    stock = parser.parse_args().stock
    print(f"EfficientNet-B0, {SIZE} px, batch {BATCH}, float32, {os.cpu_count()} cores")
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            for name in BACKENDS
            if stock or name != "stock-jax"
        }
        for task in TARGETS:
            race(workers, task)


if __name__ == "__main__":
    main()
