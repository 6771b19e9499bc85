"""MILK10k's two pictures of a lesion, joined by fuse="concat" or averaged image by image, on one fold."""

import kitlib as kit
from benchmarks import REAL_DATA, WORK
from benchmarks.ham10000 import empty_folder

DATA = REAL_DATA / "milk10k"
# Both see 64 images a step, and each image twice.
ALONE = kit.Config(
    backbone="resnet18",
    weights="hf:timm/resnet18.a1_in1k",
    size=96,
    batch_size=64,
    epochs=2,
    learning_rate=2e-3,
    warmup_epochs=0.3,
    augment="flips",
    validate_every=2,
    metric="macro_f1",
)
CONFIGS = {"concat": ALONE.replace(fuse="concat", batch_size=32), "image by image": ALONE}


def main() -> None:
    kit.setup()
    table = kit.read_table(DATA / "train.csv", "isic_id", "dx", case="lesion_id", slot="image_type")
    train = kit.write_records(kit.make_folds(table), DATA / "train", WORK / "milk10k_96", ALONE.size)
    folder = empty_folder("milk10k")
    runs = [kit.cross_validate(one, train, out=folder / name, folds=[0]) for name, one in CONFIGS.items()]
    for metric in ("macro_f1", "accuracy", "log_loss"):
        print(kit.compare(*runs, metric=metric))


if __name__ == "__main__":
    main()
