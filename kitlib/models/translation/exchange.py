"""What is asked of the exporter, and what it hands back."""

import json
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kitlib._files import atomic


class Request(NamedTuple):
    backbone: str
    shape: tuple[int, int]
    pretrained: bool
    file: str | None = None  # In place of timm's published weights.
    drop_path: float | None = None
    seed: int = 0
    built_with: dict[str, Any] | None = None  # Of the earlier run whose weights it is to take.


@dataclass(frozen=True)
class Translation:
    graph: str
    arrays: dict[str, np.ndarray]
    scaling: list[list[float]]  # The mean and the deviation, in pixel values.
    licence: str | None

    def save(self, path: Path) -> None:
        notes = json.dumps([self.graph, list(self.arrays), self.scaling, self.licence]).encode()
        with atomic(path) as partial, partial.open("wb") as file:
            np.savez(file, *self.arrays.values(), notes=np.frombuffer(notes, np.uint8))

    @classmethod
    def load(cls, path: Path) -> "Translation":
        with np.load(path) as file:
            graph, names, scaling, licence = json.loads(file["notes"].tobytes())
            arrays = {name: file[f"arr_{number}"] for number, name in enumerate(names)}
            return cls(graph, arrays, scaling, licence)

    @classmethod
    def cached(cls, path: Path) -> "Translation | None":
        """The translation in that file, or None if the file is missing or damaged."""
        with suppress(OSError, ValueError, LookupError, EOFError, zipfile.BadZipFile):
            return cls.load(path)
        return None
