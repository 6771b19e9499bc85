"""A run's folder. docs/formats.md lists its files."""

import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd

from kitlib._arguments import local_path
from kitlib._errors import KitError, some
from kitlib._files import PathLike, atomic, read_json, write_csv, write_json
from kitlib._optional import tensorflow
from kitlib.data.tables.storing import load_table, save_table
from kitlib.data.tables.table import Table
from kitlib.store.fold import VERSION, Arrays, FoldFolder, copy, read_arrays, write_arrays
from kitlib.store.manifest import Manifest, data_differences

MANIFEST = "run.json"
_TABLE, _FINGERPRINT = "table.json", "fingerprint.npz"
_OUTPUTS = ("oof.csv", "test.csv", "history.csv", "fold_[0-9]*", "all_rows", "manifest.json")
HISTORY_COLUMNS = [
    *("fold", "epoch", "step", "learning_rate", "loss", "val_loss", "val_score"),
    *("seconds", "images_per_second", "input_wait"),
]


class RunFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = local_path("run folder", path).absolute()
        self.compiled = self.path / "compiled_steps"

    @property
    def exists(self) -> bool:
        return (self.path / MANIFEST).is_file()

    def fold(self, fold: int) -> FoldFolder:
        return FoldFolder(self.path, fold)

    def manifest(self) -> Manifest:
        if not self.exists:
            inside = sorted(path.parent for path in self.path.glob(f"*/{MANIFEST}"))
            remedy = (
                f"Runs inside it: {some(inside)}." if inside else "Give the `out` folder of cross_validate."
            )
            raise KitError(f"'{self.path}' is not a run: it has no {MANIFEST}. {remedy}")
        return read_json(self.path / MANIFEST, "run", VERSION, Manifest.parse, "Restore it from a copy.")

    def table(self) -> Table:
        return load_table(self.path / _TABLE)

    def fingerprint(self) -> Arrays:
        return read_arrays(self.path / _FINGERPRINT, "Restore it from a copy.")

    def create(self, manifest: Manifest, table: Table, fingerprint: Arrays) -> None:
        if not self.exists:
            save_table(table, self.path / _TABLE)
            write_arrays(self.path / _FINGERPRINT, fingerprint)
            write_json(self.path / MANIFEST, "run", VERSION, manifest.to_dict())

    def open(
        self, manifest: Manifest, fingerprint: Arrays, earlier: Sequence["RunFolder"], replicas: int
    ) -> Manifest:
        """Check a call against all earlier work, and only then copy that work in. Gives the run to train."""
        if known := [self] * self.exists + list(earlier):
            manifest = manifest.continuing(known[0].manifest(), replicas)
        for folder in (self, *earlier):
            folder.check_accepts(manifest, fingerprint, "this call")
        self.adopt([folder for folder in earlier if folder.path != self.path])
        for fold in manifest.folds:
            self.fold(fold).tidy()
        return manifest

    def check_accepts(self, manifest: Manifest, fingerprint: Arrays, other: str) -> None:
        """Refuse to mix this folder's work with that of another config, folds or data."""
        if not self.exists:
            if found := [path.name for name in _OUTPUTS for path in self.path.glob(name)]:
                raise KitError(
                    f"'{self.path}' is not a run, and already holds {some(found)}. Choose another `out`."
                )
            return
        lines = self.manifest().differences(manifest) + data_differences(self.fingerprint(), fingerprint)
        if lines:
            raise KitError(
                f"The run in '{self.path}' differs from {other}:\n  " + "\n  ".join(lines) + "\n"
                "Nothing was changed. Use the run's own settings and data, or start a new run in another "
                "`out`."
            )

    def adopt(self, parts: Sequence["RunFolder"]) -> None:
        """Copy in the furthest work on each fold, once every part is known to be the same run."""
        if not parts:
            return
        first, manifest, fingerprint = parts[0], parts[0].manifest(), parts[0].fingerprint()
        for folder in (self, *parts[1:]):
            if folder is not self:
                folder.manifest()
            folder.check_accepts(manifest, fingerprint, f"the one in '{first.path}'")
        self.create(manifest, first.table(), fingerprint)
        for part in parts:
            for fold in manifest.folds:
                self.fold(fold).adopt(part.fold(fold))
            for step in part.compiled.glob("*-cache"):
                if not (self.compiled / step.name).exists():
                    copy(step, self.compiled / step.name)

    def drop_compiled(self) -> None:
        shutil.rmtree(self.compiled, ignore_errors=True)


def history_frame(folds: Iterable[FoldFolder]) -> pd.DataFrame:
    frame = pd.DataFrame([row for fold in folds for row in fold.history()], columns=HISTORY_COLUMNS)
    return frame.astype({name: int if index < 3 else float for index, name in enumerate(HISTORY_COLUMNS)})


def write_history(folder: RunFolder, tensorboard: bool) -> None:
    """For people and other tools, as all CSV files here are. The kit never reads them back."""
    history = history_frame(map(folder.fold, folder.manifest().folds))
    write_csv(history, folder.path / "history.csv")
    if tensorboard:
        _write_events(history, folder.path / "tensorboard")


def _write_events(history: pd.DataFrame, folder: Path) -> None:
    """TensorBoard's files, made from the history so that a resumed run logs no epoch twice.

    Written directly, because tf.summary needs the tensorboard package.
    """
    tf = tensorflow()
    protos = tf.compat.v1
    for fold, epochs in history.groupby("fold"):
        events = [protos.Event(file_version="brain.Event:2")]
        for (_, row), seconds in zip(epochs.iterrows(), epochs["seconds"].cumsum(), strict=True):
            scalars = row[HISTORY_COLUMNS[3:]].dropna().items()
            summary = protos.Summary(
                value=[protos.Summary.Value(tag=tag, simple_value=v) for tag, v in scalars]
            )
            events.append(protos.Event(step=int(row["step"]), wall_time=seconds, summary=summary))
        path = folder / f"fold_{fold}" / "events.out.tfevents.kitlib"
        with atomic(path) as partial, tf.io.TFRecordWriter(str(partial)) as writer:
            for event in events:
                writer.write(event.SerializeToString())
