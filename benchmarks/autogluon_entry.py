"""AutoGluon's entry, for `benchmarks.baseline`. Its pins differ from the kit's, so it is installed apart.

It gets the columns that both tables have, a column for each slot's picture, and its own defaults, but for a
backbone that a CPU can train.
"""

import argparse
from pathlib import Path

import pandas as pd
from autogluon.multimodal import MultiModalPredictor

BACKBONE = "resnet18.a1_in1k"
METRICS = {"auc": "roc_auc", "macro_f1": "f1_macro", "accuracy": "accuracy"}


def examples(given: argparse.Namespace, part: str, columns: list[str]) -> pd.DataFrame:
    rows = pd.read_csv(given.folder / f"{part}.csv")
    rows["image"] = [str(given.folder / part / f"{id}.jpg") for id in rows[given.id]]
    if not given.slot:
        return rows.set_index(given.id)[[*columns, "image"]]
    slots = rows.pivot(index=given.case, columns=given.slot, values="image")
    slots.columns = [f"image_{number}" for number in range(slots.shape[1])]
    return rows.groupby(given.case)[columns].first().join(slots)


def main(given: argparse.Namespace) -> None:
    roles = (given.id, given.group, given.case, given.slot)
    columns = [name for name in pd.read_csv(given.folder / "test.csv") if name not in roles]
    predictor = MultiModalPredictor(given.target, eval_metric=METRICS[given.metric], path=str(given.out))
    predictor.fit(
        examples(given, "train", [*columns, given.target]),
        time_limit=int(3600 * given.hours),
        hyperparameters={"model.timm_image.checkpoint_name": BACKBONE},
    )
    test = examples(given, "test", columns)
    pred = predictor.predict_proba(test)[1] if given.metric == "auc" else predictor.predict(test)
    pd.Series(pred.to_numpy(), test.index, name=given.target).to_csv(given.out / "submission.csv")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--hours", type=float)
    for option in ("id", "target", "group", "case", "slot", "metric"):
        parser.add_argument(f"--{option}")
    main(parser.parse_args())
