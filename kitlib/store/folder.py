"""A run's folder. docs/formats.md lists its files."""

import hashlib
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from kitlib._arguments import local_path
from kitlib._errors import KitError, some, warn
from kitlib._files import (
    PathLike,
    atomic,
    explaining_write_errors,
    lock,
    read_json,
    write_bytes,
    write_csv,
    write_json,
)
from kitlib._optional import tensorflow
from kitlib.config.blueprint import is_graph
from kitlib.config.settings import same
from kitlib.data.tables.storing import load_table, save_table
from kitlib.data.tables.table import Table
from kitlib.hardware.hosts import say
from kitlib.store.fold import VERSION, Arrays, FoldFolder, copy, read_arrays, remove, write_arrays
from kitlib.store.manifest import Manifest, data_differences

MANIFEST, _GRAPH = "run.json", "graph.json"
_TABLE, _FINGERPRINT, _SCORES, _SET_ASIDE = "table.json", "fingerprint.npz", "scores.json", ".replaced"
_RESULTS = ("oof.csv", "test.csv", _SCORES)
_OUTPUTS = (*_RESULTS, "history.csv", "fold_[0-9]*", "all_rows")
_ALL = (MANIFEST, _GRAPH, _TABLE, _FINGERPRINT, *_OUTPUTS, "tensorboard", "profile", "compiled_steps")
HISTORY_COLUMNS = [
    *("fold", "epoch", "step", "learning_rate", "loss", "val_loss", "val_score"),
    *("seconds", "images_per_second", "input_wait"),
]


class RunFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = local_path("run folder", path).absolute()
        self.compiled = self.path.parent / "compiled_steps"  # Shared with the runs beside it.

    @property
    def exists(self) -> bool:
        return (self.path / MANIFEST).is_file()

    def folds(self, manifest: Manifest) -> dict[int, FoldFolder]:
        stamp = manifest.stamp
        return {fold: FoldFolder(self.path, fold, stamp) for fold in manifest.folds}

    def manifest(self) -> Manifest:
        if not self.exists:
            inside = sorted(path.parent for path in self.path.glob(f"*/{MANIFEST}"))
            remedy = (
                f"Runs inside it: {some(inside)}." if inside else "Give the `out` folder of cross_validate."
            )
            raise KitError(f"'{self.path}' is not a run: it has no {MANIFEST}. {remedy}")
        return read_json(self.path / MANIFEST, "run", VERSION, self._parse, "Restore it from a copy.")

    def _parse(self, stored: dict[str, Any]) -> Manifest:
        if "graph" in stored:
            path = self.path / _GRAPH
            graph = path.read_bytes() if path.is_file() else b""
            if hashlib.sha256(graph).hexdigest() != stored["graph"]:
                raise KitError(f"'{path}' is missing, damaged or of another run. Restore it from a copy.")
            stored = {**stored, "architecture": graph.decode()}
        return Manifest.parse(stored)

    def table(self) -> Table:
        return load_table(self.path / _TABLE)

    def fingerprint(self) -> Arrays:
        return read_arrays(self.path / _FINGERPRINT, "Restore it from a copy.")

    def create(self, manifest: Manifest, table: Table, fingerprint: Arrays) -> None:
        if not self.exists:
            save_table(table, self.path / _TABLE)
            self._describe(manifest, fingerprint)

    @contextmanager
    def opened(
        self,
        manifest: Manifest,
        fingerprint: Arrays,
        earlier: Sequence["RunFolder"],
        replicas: int,
        overwrite: bool,
    ) -> Iterator[Manifest]:
        """Hold the folder for a call, once that is checked against all earlier work. Gives the run to train.

        A run that is overwritten is only set aside, and comes back if the call ends with nothing to keep.
        """
        with lock(self.path):
            self._settle()
            try:
                kept = []
                for folder in dict.fromkeys(
                    [self] * self.exists + [one for one in earlier if one.path != self.path]
                ):
                    if not overwrite or folder._accepts(manifest, fingerprint, replicas):
                        kept.append(folder)
                    elif folder is self:
                        say(f"Replacing the run in '{self.path}', which has another recipe or other data.")
                        self._set_aside()
                    else:
                        say(f"Not going on from '{folder.path}', which has another recipe or other data.")
                yield self._continue(manifest, fingerprint, kept, replicas)
            finally:
                self._settle()

    def merge(self, parts: Sequence["RunFolder"]) -> None:
        """Copy in the furthest work on each fold, once every part is known to be the same run."""
        first, manifest, fingerprint = (
            parts[0],
            replace(parts[0].manifest(), asked=None),
            parts[0].fingerprint(),
        )
        self._refuse_strangers_files()
        for folder in [self] * self.exists + list(parts[1:]):
            lines = folder.manifest().differences(manifest) + data_differences(
                folder.fingerprint(), fingerprint
            )
            folder._refuse(lines, f"the one in '{first.path}'", "Merge only parts of one recipe.")
        self.create(manifest, first.table(), fingerprint)
        self._adopt(parts, manifest)

    def history(self, manifest: Manifest) -> pd.DataFrame:
        rows = [
            {**row, "val_score": None} if row["epoch"] <= manifest.other_metric.get(str(fold), 0) else row
            for fold, stored in self.folds(manifest).items()
            for row in stored.history()
        ]
        frame = pd.DataFrame(rows, columns=HISTORY_COLUMNS)
        return frame.astype({name: int if index < 3 else float for index, name in enumerate(HISTORY_COLUMNS)})

    def write_history(self, manifest: Manifest, tensorboard: bool) -> None:
        """For people and other tools, as all CSV files here are. The kit never reads them back."""
        write_csv(history := self.history(manifest), self.path / "history.csv")
        if tensorboard:
            _write_events(history, self.path / "tensorboard")

    def save_scores(self, scores: pd.DataFrame) -> None:
        """So that a run with a metric of the user's own opens without the function."""
        write_json(self.path / _SCORES, "scores", 1, {"scores": scores.to_dict("list")})

    def scores(self) -> pd.DataFrame | None:
        path = self.path / _SCORES
        return (
            read_json(path, "scores", 1, lambda stored: pd.DataFrame(stored["scores"]))
            if path.exists()
            else None
        )

    def _continue(
        self, manifest: Manifest, fingerprint: Arrays, known: list["RunFolder"], replicas: int
    ) -> Manifest:
        self._refuse_strangers_files()
        if not known:
            return manifest
        stored = known[0].manifest()
        manifest = manifest.continuing(stored, replicas, say)
        remedy = (
            "Use the run's own settings and data, choose another `out`, or pass overwrite=True to replace it."
        )
        for folder in known:
            folder._refuse(folder._differences(manifest, fingerprint), "this call", remedy)
        if names := stored.functions_known_by_name():
            warn(
                f"An earlier kitlib stored only the name of {some(names)} in '{known[0].path}', so an edit "
                "since then would go unnoticed. If there was one, choose another `out`."
            )
        self.create(stored, known[0].table(), known[0].fingerprint())
        if stored.differences(manifest) or not stored.predicts_as(manifest):
            for name in _RESULTS:
                remove(self.path / name)
        if not stored.predicts_as(manifest):
            say("The stored weights serve this call too, so the finished folds are only predicted again.")
            for fold in self.folds(stored).values():
                fold.forget_predictions()
        self._adopt([folder for folder in known if folder is not self], manifest)
        if not all(same(stored.settings[name], manifest.settings[name]) for name in ("metric", "case_pool")):
            done = {str(number): len(fold.history()) for number, fold in self.folds(stored).items()}
            manifest = replace(manifest, other_metric=done)
        if (
            names
            or stored.differences(manifest)
            or (stored.test_id, stored.asked) != (manifest.test_id, manifest.asked)
        ):
            self._describe(manifest, fingerprint)
        for fold in self.folds(manifest).values():
            fold.tidy()
        return manifest

    def _describe(self, manifest: Manifest, fingerprint: Arrays) -> None:
        write_arrays(self.path / _FINGERPRINT, fingerprint)
        content = manifest.to_dict()
        if is_graph(manifest.architecture):
            write_bytes(self.path / _GRAPH, graph := content["architecture"].encode())
            content |= {"architecture": None, "graph": hashlib.sha256(graph).hexdigest()}
        write_json(self.path / MANIFEST, "run", VERSION, content)

    def _differences(self, manifest: Manifest, fingerprint: Arrays) -> list[str]:
        """What would make the stored weights, or the stored test set, wrong for this call."""
        data = [line for line in data_differences(self.fingerprint(), fingerprint) if line != "test: added"]
        return self.manifest().differences(manifest, in_training=True) + data

    def _accepts(self, manifest: Manifest, fingerprint: Arrays, replicas: int) -> bool:
        try:
            return not self._differences(manifest.continuing(self.manifest(), replicas), fingerprint)
        except KitError:
            return False

    def _refuse(self, differences: list[str], other: str, remedy: str) -> None:
        if differences:
            lines = "".join(f"  {line}\n" for line in differences)
            raise KitError(
                f"The run in '{self.path}' differs from {other}:\n{lines}Nothing was changed. {remedy}"
            )

    def _refuse_strangers_files(self) -> None:
        if not self.exists and (
            found := [path.name for name in (*_OUTPUTS, "manifest.json") for path in self.path.glob(name)]
        ):
            raise KitError(
                f"'{self.path}' is not a run, and already holds {some(found)}. Choose another `out`."
            )

    def _adopt(self, parts: Sequence["RunFolder"], manifest: Manifest) -> None:
        for part in parts:
            theirs = part.folds(stored := part.manifest())
            for number, fold in self.folds(manifest).items():
                fold.adopt(theirs[number], predictions=stored.predicts_as(manifest))
            for step in part.compiled.glob("jit_*") if part.compiled != self.compiled else ():
                with suppress(KitError):  # It only saves time.
                    copy(step, self.compiled / step.name)

    def _set_aside(self) -> None:
        with explaining_write_errors(self.path):
            (self.path / _SET_ASIDE).mkdir()
            for path in [path for name in _ALL for path in self.path.glob(name)]:  # The manifest goes first.
                path.rename(self.path / _SET_ASIDE / path.name)

    def _settle(self) -> None:
        """Delete what was set aside once another run has its place, and else bring it back."""
        if not (aside := self.path / _SET_ASIDE).is_dir():
            return
        with explaining_write_errors(self.path):
            if self.exists:
                for path in aside.rglob("*.npz"):
                    remove(path)
            else:
                for path in sorted(aside.iterdir(), key=lambda path: path.name == MANIFEST):
                    shutil.rmtree(self.path / path.name, ignore_errors=True)
                    path.replace(self.path / path.name)
            shutil.rmtree(aside)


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
