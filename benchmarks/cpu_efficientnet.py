"""EfficientNet-B0 at 128 px on the CPU: the kit's backbone against Keras's own, on TensorFlow and on JAX.

python -m benchmarks.cpu_efficientnet [--skip-stock]

Each contender runs in a process of its own, because Keras fixes its backend when it is imported.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np

from benchmarks import ROOT

SIZE, BATCH = 128, 32
SECONDS_PER_TASK = 4.0
BACKENDS = {"tensorflow": "tensorflow", "stock-jax": "jax", "kitlib": "jax"}
TARGETS = {"predict": 0.9, "train": 0.6}


def time_step(step: Callable[[], object]) -> dict[str, float]:
    """The first call, which compiles, and the median of the calls after it."""

    def seconds() -> float:
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    first, later = seconds(), [seconds()]
    while sum(later) < SECONDS_PER_TASK:
        later.append(seconds())
    return {"first_call": first, "images_per_second": BATCH / statistics.median(later)}


def measure(contender: str) -> dict[str, dict[str, float]]:
    import keras

    if contender == "kitlib":
        from kitlib.training.backbones.build import build_backbone

        backbone = build_backbone("efficientnet_b0", SIZE)
    else:
        backbone = keras.applications.EfficientNetB0(
            include_top=False, weights=None, input_shape=(SIZE, SIZE, 3), pooling="avg"
        )
    model = keras.Model(backbone.input, keras.layers.Dense(1, "sigmoid")(backbone.output))
    model.compile("adam", "binary_crossentropy")
    random = np.random.default_rng(0)
    images = random.uniform(0, 255, (BATCH, SIZE, SIZE, 3)).astype("float32")
    labels = random.integers(0, 2, (BATCH, 1)).astype("float32")
    # Both calls return NumPy values, so they wait for the device.
    return {
        "predict": time_step(lambda: model.predict_on_batch(images)),
        "train": time_step(lambda: model.train_on_batch(images, labels)),
    }


def measure_in_child(contender: str) -> dict[str, dict[str, float]]:
    environment = {
        **os.environ,
        "KERAS_BACKEND": BACKENDS[contender],
        "JAX_PLATFORMS": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
        "TF_CPP_MIN_LOG_LEVEL": "3",
    }
    command = [sys.executable, "-m", "benchmarks.cpu_efficientnet", "--only", contender]
    child = subprocess.run(command, env=environment, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(child.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skip-stock", action="store_true", help="leave out stock JAX, the slowest")
    parser.add_argument("--only", choices=BACKENDS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.only:
        print(json.dumps(measure(arguments.only)))
        return
    contenders = [name for name in BACKENDS if not (arguments.skip_stock and name == "stock-jax")]
    results = {name: measure_in_child(name) for name in contenders}
    print(f"EfficientNet-B0, {SIZE} px, batch {BATCH}, float32, {os.cpu_count()} cores")
    for task, target in TARGETS.items():
        print(f"{task} (target for kitlib: {target}x tensorflow)")
        baseline = results["tensorflow"][task]["images_per_second"]
        for name, result in results.items():
            speed, first = result[task]["images_per_second"], result[task]["first_call"]
            print(f"  {name:<11}{speed:7.1f} images/s {speed / baseline:5.2f}x   first call {first:5.1f} s")


if __name__ == "__main__":
    main()
