"""Small data whose right answers are known, and a model that compiles in a moment."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import kitlib as kit
from kitlib.entry import proposing
from kitlib.entry.trials import Trial

ROOT = Path(__file__).parents[1]
SIZE = 16
TINY = kit.Config(backbone="tiny", size=SIZE, batch_size=2, epochs=2, learning_rate=0.01, augment="none")


def mean_colour():
    """A backbone with no weights, which makes the whole model a logistic regression."""
    import keras

    return keras.Sequential(
        [
            keras.Input((SIZE, SIZE, 3)),
            keras.layers.Rescaling(1 / 64, -2),
            keras.layers.GlobalAveragePooling2D(),
        ]
    )


LINEAR = TINY.replace(backbone=mean_colour, batch_size=8, learning_rate=0.2)


def rows(count, prefix="img", folds=2):
    """Every third row is positive, each patient has two rows, and `serial` is each row's own number."""
    serial = np.arange(count)
    return pd.DataFrame(
        {
            "image_name": [f"{prefix}_{number * 37 % 1009:04}" for number in serial],
            "target": (serial % 3 == 0).astype(int),
            "patient_id": [f"{prefix}_patient_{number // 2}" for number in serial],
            "fold": serial // 2 % folds,
            "serial": serial,
            "diagnosis": np.array(["melanoma", "nevus", "keratosis"])[serial % 3],
        }
    )


def painted(frame, folder, *, labelled=True, size=SIZE, noise=0):
    """Records in which red marks positives, blue marks keratoses, and green is near 2 × `serial`."""
    images = Path(folder) / "images"
    images.mkdir(parents=True)
    for row in frame.itertuples():
        colour = np.array([60 + 140 * row.target, 2 * row.serial, 60 + 140 * (row.diagnosis == "keratosis")])
        pixels = colour + np.random.default_rng(row.serial).normal(0, noise, (size, size, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
            images / Path(row.image_name).with_suffix(".png")
        )
    table = (
        table_of(frame) if labelled else kit.read_table(frame.drop(columns=["target", "fold"]), "image_name")
    )
    return kit.write_records(table, images, Path(folder) / "records", size=size, shard_size=25)


def table_of(frame, target="target"):
    return kit.read_table(frame, "image_name", target, "patient_id")


def relabelled(records, label="target", /, **columns):
    """The same pixels under a table with these columns changed."""
    return kit.open_records(folder_of(records), table_of(records.table.frame.assign(**columns), label))


def in_cases(records, **columns):
    """The same pixels, with each patient's rows of one label as a case."""
    frame = records.table.frame.assign(**columns)
    frame["case"] = frame["patient_id"] + frame["target"].astype(str)
    table = kit.read_table(frame, "image_name", "target", "patient_id", case="case")
    return kit.open_records(folder_of(records), table)


def folder_of(records):
    return Path(records.files[0]).parent


def images_of(records):
    return folder_of(records).parent / "images"


def head_of(run, fold=0):
    return run.model(fold).get_layer("logits").get_weights()


def python(*arguments, offline=False, timeout=None, **environment):
    """A new interpreter's output. `offline` takes its network away, where the system allows that."""
    from kitlib.runs.preflight.compiler import _without_network

    command = [*(_without_network() if offline else ()), sys.executable, *map(str, arguments)]
    child = subprocess.run(
        command, env={**os.environ, **environment}, cwd=ROOT, capture_output=True, text=True, timeout=timeout
    )
    assert child.returncode == 0, child.stdout[-2000:] + child.stderr[-4000:]
    return child.stdout


def play(monkeypatch, *changes):
    """Have `baseline` run its first probe and then only these trials, each of which changes that probe.

    One with `folds` fine-tunes it, and one with `estimator` fits that to its features.
    """

    def propose(problem, results, machine, seconds):
        if not results:
            return proposing.propose(problem, results, machine, seconds)
        first = results[0]
        for change in map(dict, changes):
            folds = change.pop("folds", None)
            estimator = change.pop("estimator", None)
            config = first.config.replace(**change)
            trial = Trial(config, folds or problem.folds, "as played", folds and first.name, 1, estimator)
            alike = [result for result in results if result.trial.recipe == trial.recipe]
            if not any(result.failure or set(result.folds) >= set(trial.folds) for result in alike):
                return trial
        return None

    monkeypatch.setattr("kitlib.entry.baseline.propose", propose)
