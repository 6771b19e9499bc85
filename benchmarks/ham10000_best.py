"""The project's best entry for HAM10000 within an hour on 2 cores. The target is AUC 0.93.

    python -m benchmarks.ham10000_best

DINOv2-small is fine-tuned on four folds. A logistic regression then joins its score with that of the lesion's
other images and with the table. A second call finds the trained network, and only repeats that last stage.
"""

import time

import pandas as pd
from scipy.special import logit
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict

import kitlib as kit
from benchmarks import ROOT, ham10000

OUT, FOLD = ROOT / "data" / "ham10000_best", 2  # No recipe was chosen on this fold.
DINOV2 = kit.Config(
    backbone="transformers:facebook/dinov2-small",
    size=112,
    train_target="dx",
    positive_class="mel",
    batch_size=32,
    epochs=2,
    epoch_size=8000,
    validate_every=2,
    positive_share=0.25,
    resample="up",
    optimizer="adamw",
    weight_decay=0.05,
    clip_norm=1.0,
    learning_rate=1e-3,
    backbone_lr=0.06,
    layer_decay=0.85,
    warmup_epochs=0.2,
    augment=kit.Augment.named("flips").replace(contrast=0.1, brightness=0.05),
    tta=4,
)


def image_model() -> tuple[kit.Run, kit.Records, kit.Records]:
    kit.setup()
    train, test = ham10000.records(DINOV2.size)
    return kit.cross_validate(DINOV2, train, out=OUT / "dinov2", folds=[FOLD]), train, test


def features(predictions: pd.DataFrame, table: kit.Table) -> pd.DataFrame:
    """Only from columns that the test table has too."""
    rows = predictions[["image_name", "pred"]].merge(table.frame, on="image_name")
    score = logit(rows["pred"].clip(1e-6, 1 - 1e-6))
    lesions = score.groupby(rows["lesion_id"])
    columns = {
        "image": score,
        "lesion": lesions.transform("mean"),
        "several images": lesions.transform("size") > 1,
        "age": (rows["age"].fillna(50) - 50) / 20,
        "male": rows["sex"] == "male",
    }
    return pd.DataFrame(columns).astype(float).set_axis(rows["image_name"])


def main() -> None:
    began = time.perf_counter()
    run, train, test = image_model()
    known, hidden = features(run.oof, train.table), features(run.predict(test, folds=[FOLD]), test.table)
    truth = train.table.frame.set_index("image_name").loc[known.index]
    # The second stage learns from the held-out fold, so each lesion there is scored by a fit without it.
    stage, target = LogisticRegression(), truth["target"]
    held_out = cross_val_predict(
        stage, known, target, groups=truth["lesion_id"], cv=GroupKFold(10), method="predict_proba"
    )
    entry = run.oof.assign(pred=held_out[:, 1])
    final = pd.DataFrame(
        {"image_name": hidden.index, "pred": stage.fit(known, target).predict_proba(hidden)[:, 1]}
    )
    path = kit.write_submission(final, ham10000.DATA / "sample_submission.csv", OUT / "submission.csv")
    print(run.scores.to_string(index=False), kit.compare(entry, run).verdict, sep="\n")
    print(f"The entry: AUC {kit.score(target, held_out[:, 1]):.4f} on fold {FOLD}")
    print(f"{path}, after {(time.perf_counter() - began) / 60:.0f} minutes")


if __name__ == "__main__":
    main()
