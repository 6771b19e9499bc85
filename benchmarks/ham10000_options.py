"""On HAM10000: what each of several options adds, and the 7-class and the regression task."""

from pathlib import Path

import pandas as pd

import kitlib as kit
from benchmarks import ham10000

BASE = kit.Config(backbone="tiny", size=64, batch_size=64, epochs=5, learning_rate=3e-3, augment="flips")
CHANGES = {
    "another seed": {"seed": 1},
    "diagnosis target": {"train_target": "dx", "positive_class": "mel"},
    "metadata": {"metadata": ["age", "sex", "localization"]},
    "dx as an auxiliary target": {"aux_targets": {"dx": 0.3}},
    "reference augmentation": {"augment": "reference"},
    "the same, bilinear": {"augment": kit.Augment.named("reference").replace(interpolation="bilinear")},
}


def seven_classes(train: kit.Records, test: kit.Records, out: Path) -> kit.Run:
    by_diagnosis = kit.open_records(train.files, ham10000.table("dx"))
    run = kit.cross_validate(BASE.replace(metric="accuracy"), by_diagnosis, test, out=out / "dx")
    sample = pd.read_csv(ham10000.DATA / "sample_submission.csv")[["image_name"]].assign(dx="nv")
    sample.to_csv(out / "sample.csv", index=False)
    kit.write_submission(run.test, out / "sample.csv", out / "submission.csv")
    return run


def age(train: kit.Records, out: Path) -> str:
    rows = train.table.frame.dropna(subset="age")
    table = kit.read_table(rows, "image_name", "age", "lesion_id", task="regression")
    run = kit.cross_validate(BASE, kit.open_records(train.files, table), out=out / "age")
    oof = run.oof
    means = {fold: oof["age"][oof["fold"] != fold].mean() for fold in oof["fold"].unique()}
    return kit.compare(run, oof.assign(pred=oof["fold"].map(means))).verdict + f" RMSE {run.score:.2f} years."


def with_views(run: kit.Run, train: kit.Records, views: int) -> pd.DataFrame:
    """The same models' out-of-fold predictions, from more views."""
    parts = [kit.predict(run.model(fold), train, fold=fold, tta=views) for fold in run.oof["fold"].unique()]
    return run.oof.drop(columns="pred").merge(pd.concat(parts), on="image_name")


def main() -> None:
    kit.setup()
    (train, test), out = ham10000.records(BASE.size), ham10000.empty_folder("ham10000_options")
    base = kit.cross_validate(BASE, train, out=out / "base")
    runs = {
        name: kit.cross_validate(BASE.replace(**new), train, out=out / name) for name, new in CHANGES.items()
    }
    runs["8 views"] = with_views(base, train, 8)
    dx, years = seven_classes(train, test, out), age(train, out)

    print(f"\nbase: AUC {base.score:.4f}")
    for name, run in runs.items():
        comparison = kit.compare(run, base)
        print(
            f"{name}: AUC {base.score + comparison.difference:.4f}, {comparison.difference:+.4f} "
            f"({comparison.low:+.4f} to {comparison.high:+.4f})"
        )
    print(kit.compare(runs["the same, bilinear"], runs["reference augmentation"]).verdict)
    print(f"Age, against the other folds' mean: {years}")
    commonest = dx.oof["dx"].value_counts(normalize=True).max()
    submitted = pd.read_csv(out / "submission.csv")["dx"].value_counts().to_dict()
    print(f"7 classes: accuracy {dx.score:.4f} (the commonest class: {commonest:.4f}); submitted {submitted}")


if __name__ == "__main__":
    main()
