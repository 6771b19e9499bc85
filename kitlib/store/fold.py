"""One fold's folder: checkpoints while it trains, then its weights and predictions."""

import json
import shutil
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kitlib._errors import KitError, warn
from kitlib._files import PARTIAL, atomic, read_json, write_json
from kitlib.inputs.examples import ALL_ROWS
from kitlib.inputs.metadata import Encoder

VERSION = 1
_RESULT = "fold.json"
_KEPT = 2  # So that a damaged checkpoint costs one epoch.
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Checkpoint:
    history: list[dict[str, Any]]
    state: list[np.ndarray]
    best: list[np.ndarray]


@dataclass(frozen=True)
class FoldResult:
    history: list[dict[str, Any]]
    epoch: int  # The one whose weights were kept.
    encoder: Encoder
    predictions: Arrays  # "oof" and "test", each with its "<name>_ids".


class FoldFolder:
    def __init__(self, run: Path, fold: int) -> None:
        self.path = run / ("all_rows" if fold == ALL_ROWS else f"fold_{fold}")
        self._remedy = (
            f"Restore it from a copy, or delete '{self.path}' and resume the run to train it again."
        )

    @property
    def finished(self) -> bool:
        return (self.path / _RESULT).exists()

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        epochs = len(checkpoint.history)
        notes = np.frombuffer(
            json.dumps({"version": VERSION, "history": checkpoint.history}).encode(), np.uint8
        )
        arrays = {
            "notes": notes,
            **numbered("state_", checkpoint.state),
            **numbered("best_", checkpoint.best),
        }
        write_arrays(self.path / f"checkpoint_{epochs:06}.npz", arrays)
        for path in self._checkpoints():
            if not epochs - _KEPT < int(path.stem.partition("_")[2]) <= epochs:
                path.unlink()

    def load_checkpoint(self) -> Checkpoint | None:
        for path in self._checkpoints():
            try:
                arrays = read_arrays(
                    path, "Going on from the checkpoint before it, or from the fold's start."
                )
            except KitError as error:
                warn(str(error))
                continue
            history = json.loads(arrays["notes"].tobytes())["history"]
            return Checkpoint(history, in_order("state_", arrays), in_order("best_", arrays))
        return None

    def history(self) -> list[dict[str, Any]]:
        if self.finished:
            return read_json(
                self.path / _RESULT, "fold", VERSION, lambda stored: stored["history"], self._remedy
            )
        for path in self._checkpoints():
            try:
                return json.loads(read_arrays(path, "", only=["notes"])["notes"].tobytes())["history"]
            except KitError:
                continue  # Resuming warns about it.
        return []

    def finish(self, result: FoldResult, weights: list[np.ndarray]) -> None:
        write_arrays(self.path / "weights.npz", numbered("weight_", weights))
        write_arrays(self.path / "predictions.npz", result.predictions)
        # Written last: this file is what makes the fold finished.
        content = {"epoch": result.epoch, "metadata": asdict(result.encoder), "history": result.history}
        write_json(self.path / _RESULT, "fold", VERSION, content)
        self.tidy()

    def tidy(self) -> None:
        """Drop what a killed writer left, and a finished fold's optimizer state."""
        for path in (*self.path.glob(f".*{PARTIAL}"), *(self._checkpoints() if self.finished else ())):
            path.unlink()

    def result(self) -> FoldResult:
        def parse(stored: dict[str, Any]) -> FoldResult:
            predictions = read_arrays(self.path / "predictions.npz", self._remedy)
            return FoldResult(stored["history"], stored["epoch"], Encoder(**stored["metadata"]), predictions)

        return read_json(self.path / _RESULT, "fold", VERSION, parse, self._remedy)

    def weights(self) -> list[np.ndarray]:
        return in_order("weight_", read_arrays(self.path / "weights.npz", self._remedy))

    def adopt(self, other: "FoldFolder") -> None:
        """Copy the other's work if it got further."""
        if self.finished or (not other.finished and len(other.history()) <= len(self.history())):
            return
        finished = [other.path / name for name in ("weights.npz", "predictions.npz", _RESULT)]
        for source in finished if other.finished else other._checkpoints():
            copy(source, self.path / source.name)
        self.tidy()

    def _checkpoints(self) -> list[Path]:
        return sorted(self.path.glob("checkpoint_" + "[0-9]" * 6 + ".npz"), reverse=True)


def copy(source: Path, target: Path) -> None:
    """Without the source's permissions, since an attached output is read-only."""
    if not source.is_file():
        raise KitError(f"'{source}' is missing. Attach or copy the whole run folder.")
    with atomic(target) as partial:
        shutil.copyfile(source, partial)


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    with atomic(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)


def read_arrays(path: Path, remedy: str, only: Sequence[str] = ()) -> Arrays:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            return {name: archive[name] for name in only or archive.files}
    except MemoryError:
        raise
    except Exception as error:  # Damage surfaces as almost any error of zipfile, zlib or NumPy.
        raise KitError(f"'{path}' is missing or damaged ({error}). {remedy}") from error


def numbered(prefix: str, arrays: Sequence[np.ndarray]) -> Arrays:
    return {f"{prefix}{index}": array for index, array in enumerate(arrays)}


def in_order(prefix: str, arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    return [arrays[f"{prefix}{index}"] for index in range(sum(name.startswith(prefix) for name in arrays))]
