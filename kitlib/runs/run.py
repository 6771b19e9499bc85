"""A run, as read from its folder. Reading one loads neither TensorFlow nor JAX."""

import copy
import hashlib
import json
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from kitlib._arguments import local_path
from kitlib._errors import KitError, some, warn
from kitlib._files import PathLike
from kitlib.data.records.records import Records, check_records
from kitlib.data.tables.storing import table_bytes
from kitlib.data.tables.table import Table, fold_numbers, label_matrix, task_of
from kitlib.hardware.devices import current
from kitlib.hardware.hosts import on_leader
from kitlib.inputs.ancestry import ALL_ROWS, Ancestry
from kitlib.inputs.examples import chosen_folds, fold_name
from kitlib.inputs.new_images import opened
from kitlib.inputs.readers import Images
from kitlib.members.base import Request
from kitlib.members.fold_models import FoldModels
from kitlib.members.opening import Opener, Saved
from kitlib.members.saving import Shelf
from kitlib.runs.probing.frozen import feature_frame
from kitlib.scoring.intervals import interval_note
from kitlib.scoring.matching import id_index, positions
from kitlib.store.folder import RunFolder
from kitlib.store.recipe import PREDICTION, checksums_expected, ids_in
from kitlib.tasks.metrics import Metric, can_score, metric_for, soft_labels_note

if TYPE_CHECKING:
    import keras

    from kitlib.engine.inference import Inference


class Run(FoldModels):
    """A run's scores, predictions and models. `cross_validate`, `fit_all` and `load_run` give one.

    Beside what every `Member` has, it has `path`, `config`, and `history`, with a row for each epoch of each
    fold.

    Args:
        path: The run's folder.

    >>> list(kit.Run("runs/tiny").oof)
    ['image_name', 'target', 'pred', 'fold']
    """

    kind = "run"

    def __init__(self, path: PathLike) -> None:
        # All but the weights is read now, since the folder can be overwritten later.
        self._folder = RunFolder(path)
        self._recipe = self._folder.recipe()
        self._manifest = self._blueprint = self._recipe.manifest
        self._preprocessing = self._manifest.preprocessing
        self._name = self._folder.home.name
        self._table = self._folder.table()
        self._metric = metric_for(self.config.metric, task_of(self.table))
        self.path = self._folder.path
        self.history: pd.DataFrame = self._folder.history(self._manifest)
        folds = self._folder.folds(self._manifest)
        self._results = {fold: stored.result() for fold, stored in folds.items() if stored.finished}
        self._predictions = {
            fold: folds[fold].predictions(self._held_out_ids(fold)) for fold in self._results
        }
        scores = None if can_score(self._metric) else self._folder.scores()
        if scores is not None and [int(fold) for fold in scores["fold"] if fold.isdigit()] == self._finished:
            self._saved_scores = scores

    @property
    def folder(self) -> Path:
        """Its `path`, if that still holds this run."""
        stored = self._folder.folds(self._manifest)
        if not on_leader(lambda: all(stored[fold].holds(result) for fold, result in self._results.items())):
            raise KitError(
                f"'{self.path}' no longer holds the models of this Run: it was overwritten, moved or "
                "damaged. Open what is there now with kit.load_run."
            )
        return self.path

    @property
    def checksum(self) -> str:
        """Of the folds' weights and the settings that predict with them, wherever the run is moved."""
        settings = [getattr(self.config, name) for name in PREDICTION if name != "metric"]
        weights = [result.checksum for result in self._results.values()]
        return hashlib.sha256(repr((settings, weights)).encode()).hexdigest()[:16]

    @property
    def folds_left(self) -> list[int]:
        return [fold for fold in self._manifest.folds if fold not in self._results]

    @property
    def complete(self) -> bool:
        return not self.folds_left

    @property
    def caveats(self) -> tuple[str, ...]:
        return self._recipe.caveats

    def model(self, fold: int | None = None, *, precision: str | None = None) -> "keras.Model":
        """A fold's trained model.

        Args:
            fold: Which one. A fit on all rows needs none.
            precision: "float32", "bfloat16" or "float16". By default it is the one that the run trained in,
                or "float32" on a device that lacks that one.

        Returns:
            A Keras model from images in 0-255 to probabilities, or to numbers in the target's units. With
            `fuse`, it takes "image" [case, image, ...], and "present" [case, image] with 0 for padding.

        >>> kit.load_run("runs/tiny").model(0).output_shape
        (None, 1)
        """
        return self._inference.model(self._one_fold(fold), precision)

    def export(self, fold: int | None, path: PathLike) -> Path:
        """Write a fold's backbone under PyTorch's names, for timm or transformers to load. It has no head.

        Args:
            fold: Which one. A fit on all rows takes None.
            path: A .safetensors file.

        Returns:
            The file's path.

        >>> run.export(0, "backbone.safetensors")  # doctest: +SKIP
        PosixPath('backbone.safetensors')
        """
        if (file := local_path("path", path)).suffix != ".safetensors":
            raise KitError(f"'{file}' must end in .safetensors, which is the format that is written.")
        self._inference.export(self._one_fold(fold), file)
        return file

    def embed(self, records: Records, fold: int | None = None) -> pd.DataFrame:
        """What a fold's backbone sees in each image, for a model of your own or a search for neighbours.

        Each fold's features are in a space of their own, so do not mix those of several folds.

        Args:
            records: The images.
            fold: Whose model to use. A fit on all rows needs none.

        Returns:
            The id, then the pooled features as `feature_0`, `feature_1` and so on.

        >>> kit.load_run("runs/tiny").embed(test, fold=0).shape
        (24, 129)
        """
        check_records(records)
        with opened(records, None, self._manifest.preprocessing, None, fill=False) as (table, source):
            features = self._inference.embed(table, source, self._one_fold(fold))
        return feature_frame(table, features)

    @property
    def _inference(self) -> "Inference":
        _ = self.folder  # Which refuses a folder that was overwritten.
        return self._engine

    @cached_property
    def _engine(self) -> "Inference":
        current()
        from kitlib.engine.inference import Inference

        return Inference(self._folder, self._manifest, self._results)

    @cached_property
    def _ancestry(self) -> Ancestry:
        return self._recipe.ancestry(self.name, self.table)

    @property
    def _finished(self) -> list[int]:
        return list(self._results)

    @property
    def _has_test(self) -> bool:
        return self._manifest.test_id is not None

    def _held_out_ids(self, fold: int) -> np.ndarray:
        return self.table.ids[fold_numbers(self.table) == fold if self._has_folds else []]

    def _stored_held_out(self) -> np.ndarray:
        held_out = np.zeros((len(self.table), task_of(self.table).outputs))
        for stored in self._predictions.values():
            held_out[_positions(stored["oof_ids"], self.table.ids)] = stored["oof"]
        return held_out

    def _stored_test(self) -> tuple[str, np.ndarray, np.ndarray]:
        stored = list(self._predictions.values())
        ids = stored[0]["test_ids"].astype(object)
        by_fold = np.stack([fold["test"][_positions(ids, fold["test_ids"])] for fold in stored])
        column = self._manifest.test_case or self._manifest.test_id
        return str(column), stored[0].get("test_cases", ids).astype(object), by_fold

    def _test_checksums(self, table: Table) -> np.ndarray | None:
        return checksums_expected(self._recipe.rows, table, self._blueprint)

    def _test_ids(self) -> pd.Index:
        return ids_in(self._recipe.rows, "test")

    def _predictor(self, table: Table, folds: list[int], request: Request) -> Callable[[Images], np.ndarray]:
        return self._inference.predictor(table, folds, request.tta, request.precision)

    def _teaching_checksums(self, confidence: float | None) -> dict[str, str]:
        """Fold by fold, so that a student can go on once its teacher has finished more folds."""
        checksums = {fold_name(fold): str(result.checksum) for fold, result in self._results.items()}
        checksums["its recipe"] = self._manifest.stamps[0]
        checksums["its views and confidence"] = str([self.config.tta, self.config.tta_views, confidence])
        return checksums

    def _describe(self, shelf: Shelf) -> Saved:
        """It is stored as a run's folder, with the finished folds alone."""
        self._usable(self._finished)
        facts = json.dumps([self.checksum, self._manifest.to_dict(), repr(self._metric.to_dict())])
        stored = [array.tobytes() for arrays in self._predictions.values() for array in arrays.values()]
        copied = RunFolder(shelf.folder_for_run(b"".join([facts.encode(), table_bytes(self.table), *stored])))
        if copied.path != self.folder:
            copied.create(self._recipe, self.table)
            own_folds = self._folder.folds(self._manifest)
            for fold, target in copied.folds(self._manifest).items():
                if fold in self._results:
                    target.adopt(own_folds[fold], predictions=False)
                    target.save_predictions(self._predictions[fold])
            if isinstance(self.metric, Metric) and self._has_folds:
                self._keep_scores(copied)
        return {"kind": self.kind, "name": self.name, "folder": copied.path.name, "checksum": self.checksum}

    def _keep_scores(self, folder: RunFolder) -> None:
        folder.save_scores(self._all_scores)

    def _one_fold(self, fold: int | None) -> int:
        if fold is None and len(self._manifest.folds) > 1:
            raise KitError(f"Say which fold's model: one of {list(self._results)}.")
        return self._usable(None if fold is None else [fold])[0]

    def _usable(self, folds: list[int] | None) -> list[int]:
        finished = list(self._results)
        if not finished:
            raise KitError(f"No fold has a model yet. {self._what_is_left()}")
        if folds is None and not self.complete:
            warn(f"These predictions come from fold(s) {some(finished)} alone. {self._what_is_left()}")
        return chosen_folds(folds, finished)

    @property
    def _has_folds(self) -> bool:
        return self._manifest.folds != [ALL_ROWS]

    @property
    def _as_asked(self) -> bool:
        return self._results.keys() >= set(self._manifest.asked or self._manifest.folds)

    def _why_nothing_is_held_out(self) -> str | None:
        if self._has_folds:
            return None
        return f"'{self.name}' is a fit on all rows, with no out-of-fold score. Cross-validate."

    def _why_unfinished(self) -> str | None:
        return None if self._as_asked else self._what_is_left()

    def _what_is_left(self) -> str:
        if self._as_asked:
            left_out = some(self.folds_left, 15)
            return f"The run '{self.name}' is not complete: it was not asked for fold(s) {left_out}."
        done = self.history.groupby("fold").size()
        epochs = self.config.epochs
        left = (f"{fold_name(n)} ({done.get(n, 0)} of {epochs} epochs done)" for n in self.folds_left)
        return (
            f"The run '{self.name}' is not complete. Left: {some(left, 15)}. To go on, repeat the call with "
            "time left in `hours`; in a new notebook, attach this output and pass its folder as resume_from=."
        )

    def _summary(self) -> str:
        if not self._as_asked:
            return self._what_is_left()
        if not self._has_folds:
            return f"The run '{self.name}' is a fit on all rows, and has no cross-validation score."
        each = ", ".join(f"{self._held_out_score(fold):.4f}" for fold in self._results)
        part = f"on fold(s) {some(self._results, 15)} of {len(self._manifest.folds)}"
        which = f"{'folds' if self.complete else part}: {each}"
        return " ".join([f"Out-of-fold {self._metric.name} {self.score:.4f} ({which}).", *self.caveats])

    def _sections(self) -> list[str | pd.DataFrame]:
        title = f"Run '{self.name}': {self.config!r}"
        loss = self.config.loss
        named = f", {self._learnt_task.loss_named(loss)} loss" if isinstance(loss, str) else ""
        facts = f"Global batch {self._manifest.global_batch}, {self._manifest.precision}{named}. "
        facts += self._summary()
        if not (self._has_folds and self._results):
            return [title, facts]
        scores = self.scores.rename(columns={"score": self._metric.name})
        soft = soft_labels_note(label_matrix(self.table), self._metric, task_of(self.table))
        return [title, facts, scores, f"{interval_note(self.table)} {soft}".strip()]


def load_run(path: PathLike) -> Run:
    """Open a run, complete or not.

    Args:
        path: The `out` folder of `cross_validate` or `fit_all`.

    Returns:
        The Run.

    >>> kit.load_run("runs/tiny").config == config
    True
    """
    return Run(path)


def with_metric(run: Run, metric: str | Metric) -> Run:
    """The run with the user's own Metric, whose function its folder cannot hold."""
    if isinstance(metric, Metric):
        run = copy.copy(run)
        run._metric = metric
        run._saved_scores = None
    return run


def why_incomplete(run: Run) -> str:
    return run._what_is_left()


def open_saved_run(saved: Saved, opener: Opener) -> Run:
    place = opener.folder / Path(saved["folder"]).name
    run = Run(place) if RunFolder(place).exists else None
    if run is None or run.checksum != saved["checksum"]:
        raise KitError(f"'{place}' is missing or damaged. Copy the whole folder, or save the member again.")
    run._name = saved["name"]
    return run


def _positions(wanted: np.ndarray, held: np.ndarray) -> np.ndarray:
    return positions(id_index(wanted, "a fold"), id_index(held, "the run"), "the run", "Restore its files.")
