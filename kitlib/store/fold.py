"""One fold's folder: checkpoints while it trains, then its weights and predictions."""

import json
import os
import shutil
import tempfile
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

_VERSION = 2
_RESULT = "fold.json"
_WEIGHTS = "weights.npz"
_PREDICTIONS = "predictions.npz"
_FROZEN = "frozen.npz"
_POINTER = "scratch.txt"  # It names the fold's folder on the scratch disk.
_GOING_ON = "Going on from the checkpoint before it, or from the fold's start."
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Checkpoint:
    history: list[dict[str, Any]]
    state: list[np.ndarray]
    best: list[np.ndarray]
    frozen: Sequence[np.ndarray] = ()  # Stored once, beside the checkpoints.


@dataclass(frozen=True)
class Trained:
    """What goes with a fold's weights."""

    history: list[dict[str, Any]]
    epoch: int  # The one whose weights were kept.
    encoder: Encoder
    scale: Scale
    checksum: int = 0  # Of the weights, once they are stored.


class FoldFolder:
    """Its files carry the run's stamp and the fold's number, so that files from elsewhere are noticed."""

    def __init__(self, run: Path, fold: int, stamps: Sequence[str]) -> None:
        self.path = run / ("all_rows" if fold == ALL_ROWS else f"fold_{fold}")
        self.fold = fold
        self._stamp = stamps[0]
        self._stamps = stamps
        self._remedy = f"Restore it from a copy, or delete '{self.path}' and resume to train it again."
        self.kept = 2  # Two checkpoints, so that a damaged one costs one epoch.
        self.on_scratch = False

    @property
    def trained(self) -> bool:
        """The weights are checked too: Drive can lose or cut a large file, and keep a later small one."""
        return (self.path / _RESULT).exists() and zipfile.is_zipfile(self.path / _WEIGHTS)

    @property
    def finished(self) -> bool:
        return self.trained and (self.path / _PREDICTIONS).exists()

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        epochs = len(checkpoint.history)
        notes = json_bytes("checkpoint", _VERSION, {"stamp": self._stamp, "history": checkpoint.history})
        arrays = {**_numbered("state_", checkpoint.state), **_numbered("best_", checkpoint.best)}
        arrays["notes"] = np.frombuffer(notes, np.uint8)
        if checkpoint.frozen and not zipfile.is_zipfile(self.path / _FROZEN):
            write_arrays(self.path / _FROZEN, _numbered("frozen_", checkpoint.frozen))
        if self.on_scratch and not self._scratch():
            with atomic(self.path / _POINTER) as partial:
                scratch = Path(tempfile.mkdtemp(prefix="kitlib-checkpoints-"))
                partial.write_text(scratch.name, encoding="utf-8")
        folder = self._scratch()[0] if self.on_scratch else self.path
        arrays["has_frozen"] = np.array(bool(checkpoint.frozen))
        write_arrays(folder / f"checkpoint_{epochs:06}.npz", arrays)
        earlier = [path for path in self._checkpoints() if int(path.stem.partition("_")[2]) <= epochs]
        for path in {*self._checkpoints()} - {*earlier[: self.kept]}:
            remove(path)

    def load_checkpoint(self) -> Checkpoint | None:
        for path in self._checkpoints():
            try:
                history = self._history_in(path)
                arrays = read_arrays(path, _GOING_ON)
                if arrays.get("has_frozen"):
                    arrays |= read_arrays(self.path / _FROZEN, _GOING_ON)
                return Checkpoint(
                    history,
                    state=_in_order("state_", arrays),
                    best=_in_order("best_", arrays),
                    frozen=_in_order("frozen_", arrays),
                )
            except KitError as error:
                warn(str(error))
        remove(self.path / _FROZEN)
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
        content = {
            "stamp": self._stamp,
            "weights": _checksum(self.path / _WEIGHTS),
            "epoch": result.epoch,
            "metadata": asdict(result.encoder),
            "scale": asdict(result.scale),
            "history": result.history,
        }
        write_json(self.path / _RESULT, "fold", _VERSION, content)  # Last: it is what makes the fold trained.
        self.tidy()

    def result(self) -> Trained:
        def parse(stored: dict[str, Any]) -> Trained:
            self._check_own(stored, self.path / _RESULT, self._remedy)
            checksum = _checksum(self.path / _WEIGHTS)
            if stored.get("weights", checksum) != checksum:
                raise KitError(f"'{self.path / _WEIGHTS}' is of another fold or run. {self._remedy}")
            scale = Scale(**stored.get("scale", {}))
            return Trained(stored["history"], stored["epoch"], Encoder(**stored["metadata"]), scale, checksum)

        return read_json(self.path / _RESULT, "fold", _VERSION, parse, self._remedy)

    def holds(self, result: Trained) -> bool:
        """Whether its weights are still those that this result came with."""
        return self.trained and _checksum(self.path / _WEIGHTS) == result.checksum

    def weights(self) -> list[np.ndarray]:
        return _in_order("weight_", read_arrays(self.path / _WEIGHTS, self._remedy))

    def save_predictions(self, predictions: Arrays) -> None:
        write_arrays(self.path / _PREDICTIONS, {**predictions, "stamp": np.array(self._stamp)})

    def predictions(self, held_out: np.ndarray) -> Arrays:
        """The arrays "oof", which must be of the ids `held_out`, and "test", each with its "<name>_ids"."""
        remedy = "Delete that file and resume the run, which predicts again from the fold's weights."
        path = self.path / _PREDICTIONS
        stored = read_arrays(path, remedy)
        other_ids = set(bare_ids(stored.get("oof_ids", ()))) != set(bare_ids(held_out))
        if other_ids or str(stored.get("stamp", self._stamp)) not in self._stamps:
            raise KitError(f"'{path}' is of another fold or run. {remedy}")
        return stored

    def forget_predictions(self) -> None:
        remove(self.path / _PREDICTIONS)

    def tidy(self) -> None:
        """Drop what a killed writer left, a trained fold's optimizer state, and what has lost its weights."""
        if self.trained:
            spare = [*self._checkpoints(), self.path / _FROZEN, self.path / _POINTER]
        else:
            spare = [self.path / _PREDICTIONS, self.path / _RESULT]
            if (self.path / _RESULT).exists():
                warn(f"'{self.path / _WEIGHTS}' is missing or cut short, so that fold will be trained again.")
        folders = [self.path, *self._scratch()]
        half_written = [path for folder in folders for path in folder.glob(f".*{PARTIAL}")]
        for path in half_written + spare:
            remove(path)

    def adopt(self, other: "FoldFolder", *, predictions: bool) -> None:
        """Copy the other's work if it got further."""
        if not self.trained and (other.trained or len(other.history()) > len(self.history())):
            self.tidy()
            if other.trained:
                other.result()  # It raises if the files are damaged, or of another fold or run.
                sources = [other.path / _WEIGHTS, other.path / _RESULT]
            else:
                sources = [*other.path.glob(_FROZEN), *other._checkpoints()]
            for source in sources:
                copy(source, self.path / source.name)
            self.tidy()
        if predictions and other.finished and not self.finished and self.holds(other.result()):
            copy(other.path / _PREDICTIONS, self.path / _PREDICTIONS)

    def checkpoint_bytes(self, *, on_scratch: bool = False) -> int:
        return sum(
            path.stat().st_size for path in self._checkpoints() if (path.parent != self.path) == on_scratch
        )

    def _scratch(self) -> list[Path]:
        """Its folder on the scratch disk, if it has one on this machine."""
        names = [path.read_text(encoding="utf-8", errors="replace") for path in self.path.glob(_POINTER)]
        found = Path(tempfile.gettempdir()).glob("kitlib-checkpoints-*") if names else ()
        return [path for path in found if path.name in names]

    def _checkpoints(self) -> list[Path]:
        """The newest first."""
        folders = [self.path, *self._scratch()]
        pattern = "checkpoint_" + "[0-9]" * 6 + ".npz"
        found = (path for folder in folders for path in folder.glob(pattern))
        return sorted(found, key=lambda path: path.name, reverse=True)

    def _history_in(self, checkpoint: Path) -> list[dict[str, Any]]:
        try:
            arrays = read_arrays(checkpoint, _GOING_ON, only=["notes"])
            notes = json.loads(arrays["notes"].tobytes())
            check_version(notes["version"], _VERSION, f"'{checkpoint}' has")
            self._check_own(notes, checkpoint, _GOING_ON)
        except (LookupError, TypeError, ValueError, RecursionError) as error:
            raise KitError(f"'{checkpoint}' is damaged ({error!r}). {_GOING_ON}") from error
        return notes["history"]

    def _check_own(self, stored: dict[str, Any], path: Path, remedy: str) -> None:
        folds = {row["fold"] for row in stored["history"]}
        if stored.get("stamp", self._stamp) not in self._stamps or folds != {self.fold}:
            raise KitError(f"'{path}' is of another fold or run. {remedy}")


def remove(path: Path) -> None:
    """Empty the file and delete it. Drive keeps deleted files in its Trash, where they use up the quota."""
    with explaining_write_errors(path), suppress(FileNotFoundError):
        if not path.is_symlink() and path.stat().st_nlink == 1:
            os.truncate(path, 0)
        path.unlink()


def _checksum(archive: Path) -> int:
    """A checksum of the checksums that the zip lists, so that the arrays need not be read."""
    with zipfile.ZipFile(archive) as file:
        return zlib.crc32(repr([member.CRC for member in file.infolist()]).encode())


def copy(source: Path, target: Path) -> None:
    """Copy a file without its permissions, since an attached output is read-only."""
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
    count = sum(name.startswith(prefix) for name in arrays)
    return [arrays[f"{prefix}{index}"] for index in range(count)]
