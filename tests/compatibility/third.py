"""The calls behind `release_3/`. Their functions are stored by digest, so they must not be edited.

Every path is relative, so the working directory must be the release's folder.
"""

from pathlib import Path

from sklearn.naive_bayes import GaussianNB

import kitlib as kit
from tests.compatibility.released import SIZE, small_net
from tests.compatibility.second import torch_net

RELEASE = Path(__file__).parent / "release_3"
COLUMNS = ("colour", "width")  # Categories and numbers, both with gaps.
ESTIMATOR = GaussianNB(var_smoothing=0.1)  # It has a closed form, which no version of scikit-learn changes.


def two_layers(outputs):
    import keras

    return keras.Sequential([keras.layers.Dense(4, activation="tanh"), keras.layers.Dense(outputs)])


def width_by_score(frame):
    return frame[["width"]].mul(frame["weighted: pred"], axis=0).add_prefix("scored_")


BASE = kit.Config(backbone=small_net, size=SIZE, batch_size=4, epochs=2, learning_rate=0.02, augment="light")
PROBES = {
    "linear": BASE.replace(metadata=COLUMNS, class_weights="balanced", tta=2),
    "slots": BASE.replace(fuse="concat", metadata=["width"]),
    "classes": BASE.replace(metadata=["colour"], metric="macro_f1"),
    "estimator": BASE.replace(metadata=COLUMNS),
}
RUNS = {
    "weighted": BASE,
    "own_head": BASE.replace(head=two_layers, metadata=COLUMNS, ema=0.9),
    "all_rows": BASE,
    "slots": BASE.replace(fuse="concat", metadata=["width"]),
    "bags": BASE.replace(fuse="attention", images_per_case=2),
    "student": BASE.replace(seed=1),
    "from_run": BASE.replace(weights="runs/weighted"),
    "from_probe": BASE.replace(weights="probes/linear", freeze_blocks=1),
    "bands": BASE,
    "translated": BASE.replace(backbone=torch_net),
}
STOPPED = ("own_head", "all_rows", "slots", "student", "from_run", "from_probe")


def records_for(name):
    """The training and the test records of the run, the probe or the blend of this name."""
    kind = "views" if name in ("slots", "bags", "of_cases") else "bands" if name == "bands" else "plain"
    train = kit.open_records(f"records/{kind}/train")
    if "classes" in name:
        table = kit.read_table(train.table.frame, "image_name", "kind", "patient_id", weight="w")
        train = kit.open_records(train.files, table)
    return train, kit.open_records(f"records/{kind}/test")


def call_run(name, folder="runs", **options):
    train, test = records_for(name)
    if name == "student":
        pseudo = kit.load_run("runs/weighted").pseudo_labels(test, confidence=0.55)
        options["external"] = [kit.External(pseudo, weight=0.5)]
    fit = kit.fit_all if name == "all_rows" else kit.cross_validate
    return fit(RUNS[name], train, test, f"{folder}/{name}", **options)


def call_probe(name):
    estimator = ESTIMATOR if name == "estimator" else None
    return kit.probe(PROBES[name], *records_for(name), f"probes/{name}", estimator)


def call_baseline(name):
    train, test = records_for("plain")
    sample = "data/sample_submission.csv"
    return kit.baseline(train, test, f"baselines/{name}", "log_loss", backbone="tiny", sample=sample)
