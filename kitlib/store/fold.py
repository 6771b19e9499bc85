"""One fold's folder: checkpoints while it trains, then its weights and predictions."""

import json
import os
import shutil
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kitlib._errors import KitError, warn
from kitlib._files import (
    PARTIAL,
    atomic,
    check_version,
    explaining_write_errors,
    json_bytes,
    read_json,
    write_json,
)
from kitlib.data.ids import bare_ids
from kitlib.inputs.examples import ALL_ROWS
from kitlib.inputs.metadata import Encoder
from kitlib.inputs.targets import Scale

VERSION = 2
_RESULT, _WEIGHTS, _PREDICTIONS = "fold.json", "weights.npz", "predictions.npz"
_KEPT = 2  # So that a damaged checkpoint costs one epoch.
_GOING_ON = "Going on from the checkpoint before it, or from the fold's start."
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Checkpoint:
    history: list[dict[str, Any]]
    state: list[np.ndarray]
    best: list[np.ndarray]


@dataclass(frozen=True)
class Trained:
    """What goes with a fold's weights."""

    history: list[dict[str, Any]]
    epoch: int  # The one whose weights were kept.
    encoder: Encoder
    scale: Scale


class FoldFolder:
    """Its files carry the run's `stamp` and the fold's number, so that no other's are taken for them."""

    def __init__(self, run: Path, fold: int, stamp: str) -> None:
        self.path = run / ("all_rows" if fold == ALL_ROWS else f"fold_{fold}")
        self.fold, self._stamp = fold, stamp
        self._remedy = (
            f"Restore it from a copy, or delete '{self.path}' and resume the run to train it again."
        )

    @property
    def trained(self) -> bool:
        """Drive can lose or cut a large file, and keep a small one that was written after it."""
        return (self.path / _RESULT).exists() and zipfile.is_zipfile(self.path / _WEIGHTS)

    @property
    def finished(self) -> bool:
        return self.trained and (self.path / _PREDICTIONS).exists()

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        epochs = len(checkpoint.history)
        notes = json_bytes("checkpoint", VERSION, {"stamp": self._stamp, "history": checkpoint.history})
        arrays = {**_numbered("state_", checkpoint.state), **_numbered("best_", checkpoint.best)}
        write_arrays(
            self.path / f"checkpoint_{epochs:06}.npz", {"notes": np.frombuffer(notes, np.uint8), **arrays}
        )
        earlier = [path for path in self._checkpoints() if int(path.stem.partition("_")[2]) <= epochs]
        for path in {*self._checkpoints()} - {*earlier[:_KEPT]}:
            remove(path)

    def load_checkpoint(self) -> Checkpoint | None:
        for path in self._checkpoints():
            try:
                history, arrays = self._history_in(path), read_arrays(path, _GOING_ON)
                return Checkpoint(history, _in_order("state_", arrays), _in_order("best_", arrays))
            except KitError as error:
                warn(str(error))
        return None

    def history(self) -> list[dict[str, Any]]:
        if self.trained:
            return self.result().history
        for path in self._checkpoints():
            with suppress(KitError):  # Resuming warns about it.
                return self._history_in(path)
        return []

    def save_trained(self, result: Trained, weights: list[np.ndarray]) -> None:
        write_arrays(self.path / _WEIGHTS, _numbered("weight_", weights))
        content = {"stamp": self._stamp, "weights": _checksum(self.path / _WEIGHTS), "epoch": result.epoch}
        content |= {
            "metadata": asdict(result.encoder),
            "scale": asdict(result.scale),
            "history": result.history,
        }
        write_json(self.path / _RESULT, "fold", VERSION, content)  # Last: it is what makes the fold trained.
        self.tidy()

    def result(self) -> Trained:
        def parse(stored: dict[str, Any]) -> Trained:
            self._check_own(stored, self.path / _RESULT, self._remedy)
            if "weights" in stored and stored["weights"] != _checksum(self.path / _WEIGHTS):
                raise KitError(f"'{self.path / _WEIGHTS}' is of another fold or run. {self._remedy}")
            scale = Scale(**stored.get("scale", {}))
            return Trained(stored["history"], stored["epoch"], Encoder(**stored["metadata"]), scale)

        return read_json(self.path / _RESULT, "fold", VERSION, parse, self._remedy)

    def weights(self) -> list[np.ndarray]:
        return _in_order("weight_", read_arrays(self.path / _WEIGHTS, self._remedy))

    def save_predictions(self, predictions: Arrays) -> None:
        write_arrays(self.path / _PREDICTIONS, {**predictions, "stamp": np.array(self._stamp)})

    def predictions(self, held_out: np.ndarray) -> Arrays:
        """The arrays "oof", which must be of the ids `held_out`, and "test", each with its "<name>_ids"."""
        remedy = "Delete that file and resume the run, which predicts again from the fold's weights."
        stored = read_arrays(path := self.path / _PREDICTIONS, remedy)
        other_ids = set(bare_ids(stored.get("oof_ids", ()))) != set(bare_ids(held_out))
        if other_ids or stored.get("stamp", self._stamp) != self._stamp:
            raise KitError(f"'{path}' is of another fold or run. {remedy}")
        return stored

    def forget_predictions(self) -> None:
        remove(self.path / _PREDICTIONS)

    def tidy(self) -> None:
        """Drop what a killed writer left, a trained fold's optimizer state, and what has lost its weights."""
        if self.trained:
            spare = self._checkpoints()
        else:
            spare = [self.path / _PREDICTIONS, self.path / _RESULT]
            if spare[1].exists():
                warn(f"'{self.path / _WEIGHTS}' is missing or cut short, so that fold will be trained again.")
        for path in (*self.path.glob(f".*{PARTIAL}"), *spare):
            remove(path)

    def adopt(self, other: "FoldFolder", *, predictions: bool) -> None:
        """Copy the other's work if it got further."""
        if not self.trained and (other.trained or len(other.history()) > len(self.history())):
            self.tidy()
            trained = other.trained and other.result() and [other.path / _WEIGHTS, other.path / _RESULT]
            for source in trained or other._checkpoints():
                copy(source, self.path / source.name)
            self.tidy()
        same_weights = (
            self.trained
            and other.finished
            and _checksum(self.path / _WEIGHTS) == _checksum(other.path / _WEIGHTS)
        )
        if predictions and same_weights and not self.finished:
            copy(other.path / _PREDICTIONS, self.path / _PREDICTIONS)

    def _checkpoints(self) -> list[Path]:
        return sorted(self.path.glob("checkpoint_" + "[0-9]" * 6 + ".npz"), reverse=True)

    def _history_in(self, checkpoint: Path) -> list[dict[str, Any]]:
        try:
            notes = json.loads(read_arrays(checkpoint, _GOING_ON, only=["notes"])["notes"].tobytes())
            check_version(notes["version"], VERSION, f"'{checkpoint}' has")
            self._check_own(notes, checkpoint, _GOING_ON)
        except (LookupError, TypeError, ValueError, RecursionError) as error:
            raise KitError(f"'{checkpoint}' is damaged ({error!r}). {_GOING_ON}") from error
        return notes["history"]

    def _check_own(self, stored: dict[str, Any], path: Path, remedy: str) -> None:
        if stored.get("stamp", self._stamp) != self._stamp or {row["fold"] for row in stored["history"]} != {
            self.fold
        }:
            raise KitError(f"'{path}' is of another fold or run. {remedy}")


def remove(path: Path) -> None:
    """Emptied first, because Drive keeps a deleted file in its Trash, where it counts against the quota."""
    with explaining_write_errors(path), suppress(FileNotFoundError):
        if not path.is_symlink() and path.stat().st_nlink == 1:
            os.truncate(path, 0)
        path.unlink()


def _checksum(archive: Path) -> int:
    """From the zip's own list, so the arrays are not read."""
    with zipfile.ZipFile(archive) as file:
        return zlib.crc32(repr([member.CRC for member in file.infolist()]).encode())


def copy(source: Path, target: Path) -> None:
    """Without the source's permissions, since an attached output is read-only."""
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


def _numbered(prefix: str, arrays: Sequence[np.ndarray]) -> Arrays:
    return {f"{prefix}{index}": array for index, array in enumerate(arrays)}


def _in_order(prefix: str, arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    return [arrays[f"{prefix}{index}"] for index in range(sum(name.startswith(prefix) for name in arrays))]
