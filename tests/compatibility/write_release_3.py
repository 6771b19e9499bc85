"""Wrote `release_3/`, on synthetic data. It runs with the code of commit 2a996f0, and with no later one:

python -m tests.compatibility.write_release_3 <new folder>

Run it in that checkout, with this file and `third.py` copied into its `tests/compatibility/`.
"""

import json
import os
import shutil
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from PIL import Image

import kitlib as kit
from tests.compatibility import third
from tests.compatibility.released import SIZE, parameters, public_api

TREES = {"max_iter": 12, "learning_rate": 0.3, "min_samples_leaf": 3, "l2_regularization": 0.1}


def keep(member, name):
    path = Path("expected", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    member.test.to_csv(f"{path}_test.csv", index=False)
    if name != "runs/all_rows":
        member.oof.to_csv(f"{path}_oof.csv", index=False)


def stop_in(*folds):
    def stop(row):
        if row["fold"] in folds and row["epoch"] == 1:
            raise KeyboardInterrupt

    return stop


def with_more_columns(frame, random):
    """`colour`, `width` and their gaps each say something about the label, so that trees split on them."""
    count = len(frame)
    label = frame["target"] if "target" in frame else random.integers(0, 2, count)
    suspect = np.where(random.random(count) < 0.15, 1 - label, label).astype(bool)
    dark = random.choice(["black", "red", None], count)
    pale = random.choice(["brown", "pink", "tan"], count)
    width = (random.normal(5, 1, count) + 1.5 * label).round(1)
    measured = random.random(count) > 0.1 + 0.3 * label
    frame = frame.assign(colour=np.where(suspect, dark, pale), width=np.where(measured, width, np.nan))
    alike = frame["patient_id"] + "_" + (frame["target"].astype(str) if "target" in frame else "")
    place = frame.groupby(alike).cumcount()
    frame["lesion"] = alike + "_" + (place // 2).astype(str)
    frame["view"] = np.where(place % 2, "far", "close")
    if "target" in frame:
        frame["w"] = np.resize([1, 2, 0.5, 1, 0], count)
        frame["kind"] = np.where(label, "melanoma", np.where(frame["colour"] == "tan", "keratosis", "nevus"))
    else:
        frame.loc[0, "colour"] = "blue"  # Training never saw it.
    return frame


def write_bands(part):
    """Four bands of 12 bits, whose range the writer has to find."""
    Path("data/bands", part).mkdir(parents=True)
    for file in Path("data/jpeg", part).iterdir():
        pixels = 100 + 12 * np.asarray(Image.open(file), np.uint16)
        np.save(f"data/bands/{part}/{file.stem}.npy", np.dstack([pixels, pixels[..., 0] // 2]))


def write_records():
    kit.demo_data("data", rows=64, test_rows=12, size=SIZE)
    random = np.random.default_rng(0)
    for part in ("train", "test"):
        with_more_columns(pd.read_csv(f"data/{part}.csv"), random).to_csv(f"data/{part}.csv", index=False)
        write_bands(part)
    for kind, roles in {"plain": {}, "views": {"case": "lesion", "slot": "view"}, "bands": {}}.items():
        table = kit.read_table("data/train.csv", "image_name", "target", "patient_id", weight="w", **roles)
        table = kit.make_folds(table, k=2, seed=7)
        hidden = kit.read_table("data/test.csv", "image_name", **roles)
        images = "data/bands" if kind == "bands" else "data/jpeg"
        options = {"bands": (3, 1, 2)} if kind == "bands" else {}
        train = kit.write_records(table, f"{images}/train", f"records/{kind}/train", SIZE, **options)
        options |= {"value_range": train} if kind == "bands" else {}
        kit.write_records(hidden, f"{images}/test", f"records/{kind}/test", SIZE, **options)


def write_blends(runs, probes):
    test = third.records_for("plain")[1].table
    stack = partial(kit.stack, test=test, columns=third.COLUMNS)
    trees = stack([runs["weighted"], runs["student"]], params=TREES)
    mixed = kit.blend([runs["weighted"], runs["from_probe"], probes["linear"]], weights="equal")
    blends = {
        "mixed": mixed,
        "ranks": kit.blend([trees, runs["own_head"], probes["estimator"]], method="rank", weights="equal"),
        "of_cases": kit.blend([runs["slots"], runs["bags"], probes["slots"]], method="logit"),
        "trees": trees,
        "own_stack": stack([runs["weighted"]], estimator=third.ESTIMATOR, features=third.width_by_score),
        "tuned": kit.tune_thresholds(mixed, "f1"),
        "tuned_classes": kit.tune_thresholds(stack([probes["classes"]], params=TREES)),
    }
    for name, blend in blends.items():
        blend.save(f"blends/{name}")
        keep(blend, f"blends/{name}")


def write_baselines():
    """The half-done one was killed after the first epoch of fine-tuning."""
    keep(third.call_baseline("finished"), "baselines/finished")
    stopping = partial(kit.cross_validate, callbacks=[stop_in(0)])
    with mock.patch("kitlib.entry.stages.cross_validate", stopping), suppress(KeyboardInterrupt):
        third.call_baseline("half_done")
    keep(kit.load_blend("baselines/half_done/entry"), "baselines/half_done")


def copy_notebooks():
    shutil.copytree(Path(kit.__file__).parents[1] / "notebooks", "notebooks")
    Path("notebooks/kitlib_standalone.ipynb").unlink()  # It holds its own kitlib.
    for notebook in Path("notebooks").iterdir():
        content = json.loads(notebook.read_text())
        for cell in (cell for cell in content["cells"] if cell["cell_type"] == "code"):
            cell["outputs"], cell["execution_count"] = [], None
        notebook.write_text(json.dumps(content, indent=1) + "\n")


def main(out):
    out.mkdir(parents=True)
    os.chdir(out)
    kit.setup(simulate=2)
    write_records()
    probes = {name: third.call_probe(name) for name in third.PROBES}
    runs = {name: third.call_run(name) for name in third.RUNS}
    for folder, members in {"probes": probes, "runs": runs}.items():
        for name, member in members.items():
            keep(member, f"{folder}/{name}")
    for name in third.STOPPED:
        with suppress(KeyboardInterrupt):
            third.call_run(name, "stopped", callbacks=[stop_in(1, -1)])
    write_blends(runs, probes)
    write_baselines()

    Path("config.json").write_text(third.RUNS["own_head"].to_json())
    api = {name: parameters(item) for name, item in public_api().items()}
    Path("expected/api.json").write_text(json.dumps(api, indent=1) + "\n")
    copy_notebooks()
    for spare in ("data/jpeg/train", "data/bands/train", *out.rglob("compiled_steps")):
        shutil.rmtree(spare)
    for lock in out.rglob(".lock"):
        lock.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
