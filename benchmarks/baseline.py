"""`python -m kitlib baseline` beside a plain script and AutoGluon, and `embed` beside PyTorch.

    python -m benchmarks.baseline entry <folder with the data sets> milk10k --hours 0.5
    python -m benchmarks.baseline entry <folder with the data sets> ham10000 --hours 0.5 1 --work kept
    python -m benchmarks.baseline speed <folder with the data sets> clothing

With several `--hours`, each call goes on from the last, and is compared with the first on the same resamples.

A fifth of the training groups is held out as the test set. The plain script squashes pictures to 112 px,
and fits a logistic regression to DINOv2-small's class token and mean patch, slot by slot with the table.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from sklearn import metrics
from sklearn.linear_model import LogisticRegressionCV
from sklearn.preprocessing import StandardScaler
from transformers import AutoModel

import kitlib as kit
from benchmarks.timing import timed
from kitlib.config.catalog import IMAGENET_SCALING
from kitlib.hardware.machine import cores

MODEL, SIZE, BATCH = "facebook/dinov2-small", 112, 32
RESAMPLES = 1000
# The command's options, and the plain script's columns.
SETS: dict[str, tuple[dict[str, str], list[str]]] = {
    "ham10000": (
        {"id": "image_name", "target": "target", "group": "lesion_id", "metric": "auc"},
        ["age", "sex", "localization"],
    ),
    "milk10k": (
        {"id": "isic_id", "target": "dx", "case": "lesion_id", "slot": "image_type", "metric": "macro_f1"},
        ["age_approx", "sex", "site"],
    ),
    "clothing": ({"id": "id", "target": "label", "metric": "accuracy"}, []),
}


def torch_features(network: Any, files: list[Path]) -> np.ndarray:
    found = []
    for start in range(0, len(files), BATCH):
        pictures = [
            Image.open(one).convert("RGB").resize((SIZE, SIZE)) for one in files[start : start + BATCH]
        ]
        scaled = (np.stack(pictures) - IMAGENET_SCALING[0]) / IMAGENET_SCALING[1]
        with torch.inference_mode():
            tokens = network(torch.tensor(scaled).float().permute(0, 3, 1, 2)).last_hidden_state
        found.append(torch.hstack([tokens[:, 0], tokens[:, 1:].mean(1)]).numpy())
    return np.vstack(found)


def plain_script(rows: pd.DataFrame, held_out: pd.Series, images: Path, name: str) -> pd.Series:
    options, columns = SETS[name]
    key = options.get("case", options["id"])
    files = [images / f"{id}.jpg" for id in rows[options["id"]]]
    features = pd.DataFrame(torch_features(AutoModel.from_pretrained(MODEL), files), rows[key])
    if "slot" in options:
        features = features.assign(slot=rows[options["slot"]].to_numpy()).pivot(columns="slot")
    cases = rows.assign(held_out=held_out).drop_duplicates(key).set_index(key).loc[features.index]
    x = StandardScaler().fit_transform(features.to_numpy())
    if columns:
        table = StandardScaler().fit_transform(pd.get_dummies(cases[columns]).astype(float))
        x = np.hstack([x, 5 * np.nan_to_num(table)])
    balanced, out = "balanced" if options["metric"] == "macro_f1" else None, cases["held_out"].to_numpy()
    scoring = {"auc": "roc_auc", "macro_f1": "f1_macro", "accuracy": "accuracy"}[options["metric"]]
    model = LogisticRegressionCV(
        Cs=[0.001, 0.003, 0.01, 0.03], cv=3, class_weight=balanced, scoring=scoring, max_iter=500
    )
    model.fit(x[~out], cases[options["target"]][~out])
    pred = model.predict_proba(x[out])[:, 1] if options["metric"] == "auc" else model.predict(x[out])
    return pd.Series(pred, cases.index[out])


def lay_out(data: Path, name: str, share: float, work: Path) -> tuple[pd.DataFrame, pd.Series, pd.Series]:
    """A competition in `work`. Gives its rows, which of them are the test set, and that set's labels."""
    options, rows = SETS[name][0], pd.read_csv(data / name / "train.csv")
    key, target = options.get("case", options["id"]), options["target"]
    groups = pd.factorize(rows[options.get("group", key)])[0]
    draws = pd.Series(np.random.default_rng(0).random(groups.max() + 1)[groups] / share)
    rows, held_out = rows[draws < 1], draws[draws < 1] < 0.2
    truth = rows[held_out].groupby(key)[target].first()
    rows[~held_out].to_csv(work / "train.csv", index=False)
    rows[held_out][list(pd.read_csv(data / name / "test.csv"))].to_csv(work / "test.csv", index=False)
    sample = pd.DataFrame({key: truth.index, target: 0.5 if options["metric"] == "auc" else truth.iloc[0]})
    sample.to_csv(work / "sample_submission.csv", index=False)
    for part in ("train", "test"):
        (work / part).unlink(missing_ok=True)
        (work / part).symlink_to((data / name / "train").absolute())
    return rows, held_out, truth


def submitted(program: list[Any], work: Path, out: str, **options: Any) -> pd.Series:
    words = [f"--{option}={value}" for option, value in options.items()]
    # An empty KERAS_HOME, so that translating the backbone counts as it would for a new user.
    environment = {**os.environ, "KERAS_HOME": str(work / "keras")}
    subprocess.run([*program, work, *words, f"--out={work / out}"], check=True, env=environment)
    return pd.read_csv(work / out / "submission.csv", index_col=0)[options["target"]]


def entry(given: argparse.Namespace, work: Path) -> None:
    rows, held_out, truth = lay_out(given.data, given.name, given.share, work)
    options = SETS[given.name][0]
    judge = {
        "auc": metrics.roc_auc_score,
        "accuracy": metrics.accuracy_score,
        "macro_f1": lambda y, pred: metrics.f1_score(y, pred, average="macro"),
    }[options["metric"]]

    def scored(title: str, system: Callable[[], pd.Series]) -> pd.Series:
        began = time.monotonic()
        pred = system()[truth.index]
        score = f"{options['metric']} {judge(truth, pred):.4f} on {len(truth):,} held-out rows"
        print(f"{title}: {score}, in {time.monotonic() - began:.0f} s on {cores()} core(s)", flush=True)
        return pred

    systems = given.only or ["kit", "plain", *["autogluon"] * bool(given.autogluon)]
    earlier = work / "kit/submission.csv"
    first = pd.read_csv(earlier, index_col=0)[options["target"]][truth.index] if earlier.exists() else None
    for hours in given.hours if "kit" in systems else ():
        ours = [sys.executable, "-m", "kitlib", "baseline"]
        pred = scored("kit", partial(submitted, ours, work, "kit", **options, hours=hours))
        if first is None:
            first = pred
        else:
            key = options.get("case", options["id"])
            groups = rows.groupby(key)[options.get("group", key)].first()[truth.index]
            print(f"That minus the first entry: {paired(judge, truth, pred, first, groups)}", flush=True)
    if "plain" in systems:
        scored("plain", partial(plain_script, rows, held_out, work / "train", given.name))
    if "autogluon" in systems:
        theirs = [given.autogluon, Path(__file__).with_name("autogluon_entry.py")]
        scored("autogluon", partial(submitted, theirs, work, "autogluon", **options, hours=given.hours[0]))


def paired(judge: Callable, truth: pd.Series, new: pd.Series, old: pd.Series, groups: pd.Series) -> str:
    """The difference of the scores, with a 95% interval from resampling whole groups."""
    numbers = pd.factorize(groups)[0]
    count = numbers.max() + 1
    random = np.random.default_rng(0)
    differences = []
    for _ in range(RESAMPLES):
        copies = np.bincount(random.integers(count, size=count), minlength=count)
        rows = np.arange(len(truth)).repeat(copies[numbers])
        differences.append(judge(truth.iloc[rows], new.iloc[rows]) - judge(truth.iloc[rows], old.iloc[rows]))
    low, high = np.quantile(differences, [0.025, 0.975])
    return f"{judge(truth, new) - judge(truth, old):+.4f} ({low:+.4f} to {high:+.4f})"


def speed(data: Path, name: str, count: int) -> None:
    """From files to features, with loading and compiling, once the translation is cached."""
    id, images = SETS[name][0]["id"], data / name / "train"
    rows = pd.read_csv(data / name / "train.csv").head(count)
    config = kit.Config(backbone=f"transformers:{MODEL}", size=SIZE, pool="token_and_mean", batch_size=BATCH)
    kit.embed(config, kit.read_table(rows.head(1), id), images)
    files = [images / f"{one}.jpg" for one in rows[id]]
    timed("kit.embed", kit.embed)(config, kit.read_table(rows, id), images)
    timed("PyTorch", lambda: torch_features(AutoModel.from_pretrained(MODEL), files))()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["entry", "speed"])
    parser.add_argument("data", type=Path)
    parser.add_argument("name", choices=SETS)
    parser.add_argument("--hours", type=float, nargs="+", default=[0.5])
    parser.add_argument("--work", type=Path, help="a folder to keep the entry in, and to go on from")
    parser.add_argument("--share", type=float, default=1, help="of the groups to use")
    parser.add_argument("--autogluon", metavar="PYTHON", help="of an environment with autogluon.multimodal")
    parser.add_argument(
        "--only", nargs="+", choices=["kit", "plain", "autogluon"], help="the rows stay the same"
    )
    parser.add_argument("--images", type=int, default=2048, help="to time")
    given = parser.parse_args()
    if given.what == "speed":
        speed(given.data, given.name, given.images)
    else:
        with tempfile.TemporaryDirectory() as folder:
            (given.work or Path(folder)).mkdir(parents=True, exist_ok=True)
            entry(given, given.work or Path(folder))
