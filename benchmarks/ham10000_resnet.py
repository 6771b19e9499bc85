"""A pretrained ResNet-18 at 96 px on one fold of HAM10000. The target is AUC 0.90 in at most 3 epochs.

python -m benchmarks.ham10000_resnet [fold, by default 0]

The recipe was chosen on fold 0, so another fold gives the fairer score.
"""

import sys
import time

import kitlib as kit
from benchmarks import ham10000

CONFIG = kit.Config(
    backbone="resnet18",
    weights="hf:timm/resnet18.a1_in1k",
    size=96,
    batch_size=64,
    epochs=3,
    learning_rate=2e-3,
    warmup_epochs=0.3,
    positive_share=0.3,
    resample="up",
    epoch_size=6814,  # A fold's training rows, so that repeating positives does not lengthen an epoch.
    augment="flips",
    tta=8,
)


def main(fold: int) -> None:
    kit.setup()
    train, _ = ham10000.records(CONFIG.size)
    began = time.perf_counter()
    run = kit.cross_validate(CONFIG, train, out=ham10000.empty_folder("ham10000_resnet"), folds=[fold])
    print(run.scores.to_string(index=False), f"\n{(time.perf_counter() - began) / 60:.0f} minutes")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 0)
