"""Whether `kit.suspects` finds labels that were changed at random, and what masks add on HAM10000.

python -m benchmarks.labels suspects
python -m benchmarks.labels masks
"""

import argparse
from importlib.util import find_spec

import numpy as np
import pandas as pd

import kitlib as kit
from benchmarks import REAL_DATA, WORK, ham10000
from kitlib.runs.gradcam import as_the_model_sees, masks_of

CHANGED_SHARE = 0.05
FOLDS = [0, 1]
PROBE = kit.Config(backbone="transformers:facebook/dinov2-small", size=168, pool="token_and_layers")
RUN = kit.Config(backbone="tiny", size=64, batch_size=64, epochs=5, learning_rate=3e-3, augment="flips")


def suspects() -> None:
    data = REAL_DATA / "clothing"
    rows = pd.read_csv(data / "train.csv")
    classes = np.array(sorted(rows["label"].unique()))
    random = np.random.default_rng(0)
    changed = random.choice(len(rows), round(CHANGED_SHARE * len(rows)), replace=False)
    places = np.searchsorted(classes, rows["label"][changed]) + random.integers(1, len(classes), len(changed))
    rows.loc[changed, "label"] = classes[places % len(classes)]
    table = kit.make_folds(kit.read_table(rows, "id", "label"), k=5)
    records = kit.write_records(table, data / "train", WORK / "suspects/records", PROBE.size, fit="squash")
    probe = kit.probe(PROBE, records, out=WORK / "suspects/probe")

    rankings = {"kit.suspects": kit.suspects(probe)["id"]}
    if find_spec("cleanlab"):
        from cleanlab.rank import get_label_quality_scores

        oof = probe.oof
        shares = oof[[f"pred_{name}" for name in classes]].to_numpy()
        for method in ("self_confidence", "normalized_margin"):
            quality = get_label_quality_scores(np.searchsorted(classes, oof["label"]), shares, method=method)
            rankings[f"cleanlab, {method}"] = oof["id"].iloc[np.argsort(quality)]
    for name, ids in rankings.items():
        found = ids.head(len(changed)).isin(rows["id"][changed].astype(str))
        print(
            f"{name}: {found.sum()} of {len(changed)} changed rows ({found.mean():.1%}) among as many first"
        )


def masks() -> None:
    pattern = REAL_DATA / "ham10000_masks/{id}_segmentation.png"
    images = ham10000.DATA / "train"
    records = kit.write_records(ham10000.table(), images, WORK / "ham10000_masked", RUN.size, masks=pattern)
    out = ham10000.empty_folder("masks")
    plain = kit.cross_validate(RUN, records, out=out / "without", folds=FOLDS)
    masked = kit.cross_validate(RUN.replace(mask_loss=0.5), records, out=out / "with", folds=FOLDS)
    print(f"AUC {masked.score:.4f} against {plain.score:.4f}. {kit.compare(masked, plain).verdict}")

    rows = np.flatnonzero(records.table.frame["fold"].isin(FOLDS))
    true = as_the_model_sees(masked, records, rows)[..., 3] > 127
    drawn = {"learnt": np.stack(masks_of(masked, records, rows, None)), "the mean mask": true.mean(axis=0)}
    for name, shares in drawn.items():
        chosen = shares > 0.5
        overlap = (chosen & true).sum(axis=(1, 2)) / (chosen | true).sum(axis=(1, 2)).clip(min=1)
        print(f"Held-out overlap (intersection over union), {name}: {overlap.mean():.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=["suspects", "masks"])
    kit.setup()
    {"suspects": suspects, "masks": masks}[parser.parse_args().which]()
