"""A pretrained ResNet-18 at 96 px on one fold of HAM10000. The target is AUC 0.90 in at most 3 epochs."""

import time

import kitlib as kit
from benchmarks import ham10000

CONFIG = kit.Config(
    backbone="resnet18",
    weights="hf:timm/resnet18.a1_in1k",
    size=96,
    batch_size=64,
    epochs=2,
    learning_rate=1e-3,
    warmup_epochs=0.3,
    augment="flips",
    tta=8,
)


def main() -> None:
    kit.setup()
    train, _ = ham10000.records(CONFIG.size)
    began = time.perf_counter()
    run = kit.cross_validate(CONFIG, train, out=ham10000.empty_folder("ham10000_resnet"), folds=[0])
    print(run.scores.to_string(index=False), f"\n{(time.perf_counter() - began) / 60:.0f} minutes")


if __name__ == "__main__":
    main()
