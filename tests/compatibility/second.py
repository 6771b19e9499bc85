"""The recipes of `release_2/`. Their functions are stored by digest, so they must not be edited."""

from pathlib import Path

import numpy as np

import kitlib as kit
from tests.compatibility.released import METADATA, SIZE, small_net

RELEASE = Path(__file__).parent / "release_2"


class Settings:
    power, border, unused = 2, 1, 0


def powered(labels, probabilities):
    return abs(labels - probabilities) ** Settings.power


def trim(image):
    edge = Settings.border
    return image.crop((edge, edge, image.width - edge, image.height - edge))


def hits(y, pred):
    return float(np.mean((pred > 0.3) == y))


def torch_net():
    from torch import nn

    return nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.SiLU())


BASE = kit.Config(backbone=small_net, size=SIZE, batch_size=4, epochs=2, learning_rate=0.02, augment="light")
CONFIGS = {
    "own_functions": BASE.replace(loss=powered, metric=kit.Metric(hits)),
    "ranked": BASE.replace(seed=1, metadata=METADATA, ensemble="rank", tta=2),
    "ages": BASE.replace(loss="huber"),
    "cases": BASE.replace(case_pool="max"),
    "translated": BASE.replace(backbone=torch_net),
    "tuned": BASE.replace(epochs=1, weights="runs/own_functions"),
    "stopped": BASE.replace(
        epochs=3,
        aux_targets={"diagnosis": 0.3, "age_approx": 0.2},
        class_weights={1: 3},
        ema=0.9,
        freeze_epochs=1,
        micro_batch_size=2,
        augment=kit.Augment.named("light").replace(mixup=0.4),
    ),
}


def call(name, folder, config=None, **options):
    """The call that made this run. The working directory must be `folder`."""
    train, test = (kit.open_records(folder / "records" / part) for part in ("train", "test"))
    frame = train.table.frame
    if name == "ages":
        aged = kit.read_table(frame.fillna({"age_approx": 50}), "image_name", "age_approx", task="regression")
        train = kit.open_records(train.files, aged)
    if name == "cases":
        frame = frame.assign(lesion=frame["patient_id"] + frame["target"].astype(str))
        table = kit.read_table(frame, "image_name", "target", "patient_id", case="lesion")
        train = kit.open_records(train.files, table)
        hidden = test.table.frame.assign(lesion=test.table.frame["patient_id"])
        test = kit.open_records(test.files, kit.read_table(hidden, "image_name", case="lesion"))
    if name == "stopped":
        soft = test.table.frame.assign(target=np.linspace(0, 1, len(test)))
        options["external"] = [kit.open_records(test.files, kit.read_table(soft, "image_name", "target"))]
    return kit.cross_validate(config or CONFIGS[name], train, test, folder / "runs" / name, **options)
