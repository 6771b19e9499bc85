"""What the model learns, and how its outputs become the predictions that are scored."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Targets:
    """`task` and `classes` are the table's, or those of `train_target`, whose `positive_class` is scored."""

    task: str
    classes: tuple[str, ...]
    positive_class: str | None = None

    @property
    def softmax(self) -> bool:
        return self.task == "multiclass"

    @property
    def outputs(self) -> int:
        return 1 if self.task == "binary" else len(self.classes)

    def scored(self, outputs: np.ndarray) -> np.ndarray:
        if self.positive_class is None:
            return outputs
        return outputs[:, [self.classes.index(self.positive_class)]]
