"""A saved linear probe, as what a run starts from: its frozen backbone, and a head for each fold."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kitlib._errors import KitError, some
from kitlib.config.blueprint import Blueprint
from kitlib.config.config import Config
from kitlib.inputs.ancestry import ALL_ROWS, Ancestry
from kitlib.inputs.examples import Examples
from kitlib.inputs.targets import Scale
from kitlib.members import saving


@dataclass(frozen=True)
class ProbeHeads:
    folder: Path
    blueprint: Blueprint
    ancestry: Ancestry
    folds: list[int]
    frozen: Path
    checksum: str
    arrays: dict[str, np.ndarray]

    @classmethod
    def of(cls, folder: Path) -> "ProbeHeads | None":
        """None where the folder holds no probe."""

        def parse(saved: dict[str, Any]) -> ProbeHeads:
            arrays = saving.arrays_in(folder, saved)
            frozen = saving.checked(folder / saved["frozen"])
            return cls(
                folder=folder,
                blueprint=Blueprint.from_dict(saved),
                ancestry=Ancestry.of_table(
                    saved["name"], saving.table_in(folder, saved), arrays.get("images")
                ),
                folds=list(map(int, saved["encoders"])),
                frozen=frozen,
                checksum=f"{frozen.stem}+{Path(saved['arrays']).stem}",
                arrays={name: arrays[name] for name in arrays if name.startswith(("kernel", "offsets"))},
            )

        return saving.read(folder, parse) if saving.kind_in(folder) == "probe" else None

    def check(self, config: Config, examples: Examples) -> None:
        name = f"The probe in '{self.folder}'"
        if not self.arrays or config.head:
            raise KitError(f"{name} can only start a linear head. Leave out `estimator` and `head`.")
        ours = config.to_dict() | {"task": examples.task, "slots": examples.slots}
        theirs = self.blueprint.config.to_dict() | {
            "task": self.blueprint.task,
            "slots": self.blueprint.slots,
        }
        shared = ("backbone", "pool", "fuse", "task", "slots")
        if differing := [setting for setting in shared if ours[setting] != theirs[setting]]:
            raise KitError(f"{name} differs in its {some(differing)}. Use the same, or other weights.")

    def head(self, fold: int, shape: tuple[int, int], scale: Scale) -> tuple[np.ndarray, np.ndarray]:
        """The kernel of this shape and the bias, for labels on `scale`. Metadata starts with no say.

        A fit on all rows gets the mean of the folds' heads.
        """
        folds = self.folds if fold == ALL_ROWS else [fold]
        slopes = np.mean([self.arrays[f"kernel_{number}"] for number in folds], axis=0)
        offsets = np.mean([self.arrays[f"offsets_{number}"] for number in folds], axis=0)
        kernel = np.zeros(shape).reshape(len(slopes), -1, shape[1])
        kernel[:, : slopes.shape[1]] = slopes
        if self.blueprint.slots:  # Each slot's last input says that it is missing.
            kernel[:, -1] = -offsets[:-1]
        return kernel.reshape(shape) / scale.deviation, scale.apply(offsets.sum(axis=0))
