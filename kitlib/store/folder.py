"""A run's folder. docs/formats.md lists its files."""

import hashlib
import shutil
from pathlib import Path
from typing import Any

import pandas as pd

from kitlib._arguments import local_path
from kitlib._errors import KitError, some
from kitlib._files import atomic, explaining_write_errors, read_json, write_bytes, write_csv, write_json
from kitlib._optional import tensorflow
from kitlib.config.blueprint import is_graph
from kitlib.data.tables.storing import load_table, save_table
from kitlib.data.tables.table import Table
from kitlib.members import saving
from kitlib.store.fold import FoldFolder, copy, read_arrays, remove, write_arrays
from kitlib.store.manifest import Manifest
from kitlib.store.recipe import Recipe
from kitlib.store.released import migrated

MANIFEST = "run.json"
_VERSION = 4
_GRAPH = "graph.json"
_TABLE = "table.json"
_FINGERPRINT = "fingerprint.npz"
_SCORES = "scores.json"
_DRAFT = "kitlib-draft"
_SET_ASIDE = ".replaced"  # Format 2 moved the old run there.
_RESULTS = ("oof.csv", "test.csv", _SCORES)
_OUTPUTS = (*_RESULTS, "history.csv", "fold_[0-9]*", "all_rows")
_ALL = (MANIFEST, _GRAPH, _TABLE, _FINGERPRINT, *_OUTPUTS, "tensorboard", "profile", "compiled_steps")
_COUNTS = ["fold", "epoch", "step"]
_SPEEDS = ["seconds", "images_per_second", "input_wait"]
_MEASURES = ["learning_rate", "loss", "val_loss", "val_score", *_SPEEDS]


class RunFolder:
    """`home` is the user's `out`. `path` is where the run's files are: there, or in its draft."""

    def __init__(self, path: object) -> None:
        self.path = local_path("run folder", path).absolute()
        self.home = self.path.parent if self.path.name in (_DRAFT, _SET_ASIDE) else self.path
        self.compiled = self.home.parent / "compiled_steps"  # Shared with the runs beside it.
        places = (self.path, self.path / _DRAFT, self.path / _SET_ASIDE)
        self.path = next((place for place in places if (place / MANIFEST).is_file()), self.path)

    @property
    def draft(self) -> "RunFolder":
        """Where the run that is to replace this one trains."""
        return RunFolder(self.home / _DRAFT)

    @property
    def exists(self) -> bool:
        return (self.path / MANIFEST).is_file()

    def folds(self, manifest: Manifest) -> dict[int, FoldFolder]:
        return {fold: FoldFolder(self.path, fold, manifest.stamps) for fold in manifest.folds}

    def manifest(self) -> Manifest:
        if not self.exists:
            inside = sorted(path.parent for path in self.path.glob(f"*/{MANIFEST}"))
            remedy = f"Runs inside it: {some(inside)}." if inside else "Give the `out` of cross_validate."
            if (self.path / saving.MANIFEST).is_file():
                remedy = "It is a saved member: open it with load_blend."
            raise KitError(f"'{self.path}' is not a run: it has no {MANIFEST}. {remedy}")
        return read_json(self.path / MANIFEST, "run", _VERSION, self._parse, "Restore it from a copy.")

    def _parse(self, stored: dict[str, Any]) -> Manifest:
        if "graph" in stored:
            path = self.path / _GRAPH
            graph = path.read_bytes() if path.is_file() else b""
            if hashlib.sha256(graph).hexdigest() != stored["graph"]:
                raise KitError(f"'{path}' is missing, damaged or of another run. Restore it from a copy.")
            stored = {**stored, "architecture": graph.decode()}
        if stored["version"] < 3:
            stored = migrated(stored)
        # An older run does not say how it got its length, and epochs="auto" must go on resuming it.
        return Manifest.parse({"auto_length": True, "inherited_caveats": []} | stored)

    def table(self) -> Table:
        return load_table(self.path / _TABLE)

    def recipe(self) -> Recipe:
        return Recipe(self.manifest(), read_arrays(self.path / _FINGERPRINT, "Restore it from a copy."))

    def create(self, recipe: Recipe, table: Table) -> None:
        if not self.exists:
            save_table(table, self.path / _TABLE)
            self.describe(recipe)

    def describe(self, recipe: Recipe) -> None:
        write_arrays(self.path / _FINGERPRINT, recipe.rows)
        content = recipe.manifest.to_dict()
        if is_graph(recipe.manifest.architecture):
            write_bytes(self.path / _GRAPH, graph := content["architecture"].encode())
            content |= {"architecture": None, "graph": hashlib.sha256(graph).hexdigest()}
        write_json(self.path / MANIFEST, "run", _VERSION, content)

    def settled(self) -> "RunFolder":
        """This run in its home, in place of any other. Whenever it is killed, one of the two opens whole."""
        if self.path == self.home:
            return self
        if self.path.name == _DRAFT:
            self.clear(self.home)
        files = (file for file in self.path.rglob("*") if file.is_file())
        for file in sorted(files, key=lambda file: file.name == MANIFEST):
            copy(file, self.home / file.relative_to(self.path))
        self.clear()
        shutil.rmtree(self.path, ignore_errors=True)
        return RunFolder(self.home)

    def clear(self, place: Path | None = None) -> None:
        """Delete the kit's own files, the manifest first."""
        with explaining_write_errors(place := place or self.path):
            for path in [path for name in _ALL for path in place.glob(name)]:
                for file in filter(Path.is_file, [path, *path.rglob("*")]):
                    remove(file)
                shutil.rmtree(path, ignore_errors=True)

    def forget_results(self) -> None:
        for name in _RESULTS:
            remove(self.path / name)

    def refuse_strangers_files(self) -> None:
        found = [
            path.name
            for name in (*_OUTPUTS, "manifest.json", saving.MANIFEST)
            for path in self.path.glob(name)
        ]
        if found and not self.exists:
            raise KitError(f"'{self.path}' is no run, and already holds {some(found)}. Choose another `out`.")

    def history(self, manifest: Manifest) -> pd.DataFrame:
        rows = [
            {**row, "val_score": None} if row["epoch"] <= manifest.other_metric.get(str(fold), 0) else row
            for fold, stored in self.folds(manifest).items()
            for row in stored.history()
        ]
        types = dict.fromkeys(_COUNTS, int) | dict.fromkeys(_MEASURES, float)
        if manifest.precision == "float16":
            types["skipped_steps"] = int
        return pd.DataFrame(rows, columns=list(types)).astype(types)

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
        if not path.exists():
            return None
        return read_json(path, "scores", 1, lambda stored: pd.DataFrame(stored["scores"]))


def _write_events(history: pd.DataFrame, folder: Path) -> None:
    """TensorBoard's files, made from the history so that a resumed run logs no epoch twice.

    Written directly, because tf.summary needs the tensorboard package.
    """
    tf = tensorflow()
    protos = tf.compat.v1
    for fold, epochs in history.groupby("fold"):
        events = [protos.Event(file_version="brain.Event:2")]
        for (_, row), seconds in zip(epochs.iterrows(), epochs["seconds"].cumsum(), strict=True):
            scalars = row[_MEASURES].dropna().items()
            summary = protos.Summary(value=[{"tag": tag, "simple_value": value} for tag, value in scalars])
            events.append(protos.Event(step=int(row["step"]), wall_time=seconds, summary=summary))
        path = folder / f"fold_{fold}" / "events.out.tfevents.kitlib"
        with atomic(path) as partial, tf.io.TFRecordWriter(str(partial)) as writer:
            for event in events:
                writer.write(event.SerializeToString())
