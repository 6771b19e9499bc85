"""What pseudo-labels gain on the clothing set, with most labels hidden.

Of its training images, 400 keep their labels, 1,000 are only scored, and the rest are pseudo-labelled.
Teacher and student take the same number of steps.
"""

import numpy as np

import kitlib as kit
from benchmarks import REAL_DATA, WORK
from benchmarks.ham10000 import empty_folder

DATA, LABELLED, SCORED = REAL_DATA / "clothing", 400, 1000
CONFIG = kit.Config(
    backbone="resnet18",
    weights="hf:timm/resnet18.a1_in1k",
    size=96,
    epochs=2,
    epoch_size=1024,
    learning_rate=1e-3,
    augment=kit.Augment(flip_horizontal=True, zoom=0.1, shift=4),
    validate_every=2,
    metric="accuracy",
)


def main() -> None:
    kit.setup()
    whole = kit.read_table(DATA / "train.csv", "id", "label")
    files = kit.write_records(whole, DATA / "train", WORK / "clothing_96", CONFIG.size).files
    frame = whole.frame.sample(frac=1, random_state=0)
    labelled, scored, hidden = (
        frame.iloc[rows] for rows in np.split(np.arange(len(frame)), [LABELLED, LABELLED + SCORED])
    )
    table = kit.read_table(labelled, "id", "label", classes=whole.classes)
    train = kit.open_records(files, kit.make_folds(table, k=2))
    test, unlabelled = (
        kit.open_records(files, kit.read_table(one[["id"]], "id")) for one in (scored, hidden)
    )

    folder = empty_folder("pseudo_labels")
    teacher = kit.cross_validate(CONFIG, train, test, folder / "teacher")
    pseudo = teacher.pseudo_labels(unlabelled, confidence=0.7)
    student = kit.cross_validate(CONFIG, train, test, folder / "student", external=[pseudo])
    print(f"Out of fold, on the {LABELLED} labelled images:", kit.compare(student, teacher).verdict)
    answers = kit.read_table(scored, "id", "label", classes=whole.classes)
    print(
        f"On {SCORED:,} others, student first:",
        kit.compare(student.test, teacher.test, answers, metric="accuracy"),
    )


if __name__ == "__main__":
    main()
