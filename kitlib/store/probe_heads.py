"""A saved linear probe, as what a run starts from: its frozen backbone, and a head for each fold."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some
from kitlib.config.blueprint import Blueprint
from kitlib.config.config import Config
from kitlib.data.tables.storing import load_table
from kitlib.data.tables.table import Table, fold_numbers
from kitlib.inputs.examples import ALL_ROWS, Examples
from kitlib.inputs.targets import Scale
from kitlib.scoring.combining import saving


@dataclass(frozen=True)
class ProbeHeads:
    folder: Path
    blueprint: Blueprint
    table: Table
    frozen: Path
    checksum: str
    arrays: dict[str, np.ndarray]

    @classmethod
    def of(cls, folder: Path) -> "ProbeHeads | None":
        """None where the folder holds no probe."""

        def parse(saved: dict[str, Any]) -> ProbeHeads:
            table, frozen, file = (
                saving.checked(folder / saved[one]) for one in ("table", "frozen", "arrays")
            )
            with np.load(file, allow_pickle=False) as stored:
                arrays = {name: stored[name] for name in stored if name.startswith(("kernel", "offsets"))}
            checksum = f"{frozen.stem}+{file.stem}"
            return cls(folder, Blueprint.from_dict(saved), load_table(table), frozen, checksum, arrays)

        return saving.read(folder, parse) if saving.kind_in(folder) == "probe" else None

    def check(self, config: Config, examples: Examples) -> None:
        name, theirs = f"The probe in '{self.folder}'", self.blueprint
        if not self.arrays or config.head:
            raise KitError(f"{name} can only start a linear head. Leave out `estimator` and `head`.")
        ours, stored = config.to_dict(), theirs.config.to_dict()
        differing = [one for one in ("backbone", "pool", "fuse") if ours[one] != stored[one]]
        differing += [one for one in ("task", "slots") if getattr(theirs, one) != getattr(examples, one)]
        if differing:
            raise KitError(f"{name} differs in its {some(differing)}. Use the same, or other weights.")
        folds = pd.Series(fold_numbers(self.table), self.table.ids).reindex(examples.table.ids)
        same_rows = len(self.table) == len(folds) and folds.notna().all()
        if not same_rows or ((folds != examples.folds) & (examples.folds != ALL_ROWS)).any():
            raise KitError(
                f"{name} has other rows or folds, so its heads may have seen rows that would now be scored. "
                "Use its .table, or probe again."
            )

    def head(self, fold: int, shape: tuple[int, int], scale: Scale) -> tuple[np.ndarray, np.ndarray]:
        """The kernel of this shape and the bias, for labels on `scale`. Metadata starts with no say.

        A fit on all rows gets the mean of the folds' heads.
        """
        folds = np.unique(fold_numbers(self.table)) if fold == ALL_ROWS else np.array([fold])
        slopes, offsets = (
            np.mean([self.arrays[f"{part}_{one}"] for one in folds[folds != ALL_ROWS]], axis=0)
            for part in ("kernel", "offsets")
        )
        kernel = np.zeros(shape).reshape(len(slopes), -1, shape[1])
        kernel[:, : slopes.shape[1]] = slopes
        if self.blueprint.slots:  # Each slot's last input says that it is missing.
            kernel[:, -1] = -offsets[:-1]
        return kernel.reshape(shape) / scale.deviation, scale.apply(offsets.sum(axis=0))
