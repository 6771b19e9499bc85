"""A run, as read from its folder. Reading one loads neither TensorFlow nor JAX."""

import copy
import hashlib
import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from kitlib._arguments import check_choice, local_path, real_number, whole_number
from kitlib._display import Report
from kitlib._errors import KitError, some, warn
from kitlib._files import PathLike
from kitlib.config.config import Config
from kitlib.data.ids import bare_ids
from kitlib.data.images.decoding import Preprocess
from kitlib.data.records.records import Records, check_records, stored_images
from kitlib.data.tables.table import FOLD, Table, fold_numbers, label_matrix, take, target_columns, task_of
from kitlib.hardware.devices import current
from kitlib.hardware.hosts import on_leader
from kitlib.inputs.examples import ALL_ROWS, chosen_folds, fold_name
from kitlib.inputs.external import External
from kitlib.inputs.readers import opened
from kitlib.inputs.teachers import Teacher, refuse_training_images
from kitlib.runs.unreadable import unreadable_rows, with_unreadable
from kitlib.scoring.ensemble import ENSEMBLES, combine, pool_cases
from kitlib.scoring.intervals import POOLED, fold_scores, interval_note, score_table_rows
from kitlib.scoring.matching import id_index, positions
from kitlib.scoring.predictions import Output
from kitlib.store.folder import RunFolder
from kitlib.store.recipe import PREDICTION, ids_in
from kitlib.tasks.metrics import Metric, metric_for, soft_labels_note

if TYPE_CHECKING:
    from kitlib.engine.inference import Inference


class Run(Report):
    """A run's scores, predictions and models. `cross_validate`, `fit_all` and `load_run` give one.

    Beside its properties, it has `path`, `name`, `config`, the training `table`, and `history`, with a row
    for each epoch of each fold.

    Args:
        path: The run's folder.

    >>> list(kit.Run("runs/tiny").oof)
    ['image_name', 'target', 'pred', 'fold']
    """

    def __init__(self, path: PathLike) -> None:
        self._folder = RunFolder(path)
        recipe = self._folder.recipe()  # All is read now, since the folder can be overwritten later.
        self._manifest, self._rows, self._saved_scores = recipe.manifest, recipe.rows, self._folder.scores()
        self.path: Path = self._folder.path
        self.name: str = self._folder.home.name
        self.config: Config = self._manifest.config
        self.table: Table = self._folder.table()
        finished = {fold: one for fold, one in self._folder.folds(self._manifest).items() if one.finished}
        self._results = {fold: stored.result() for fold, stored in finished.items()}
        ids = self.table.ids
        self._predictions = {
            fold: stored.predictions(ids[fold_numbers(self.table) == fold] if self._has_folds else ids[:0])
            for fold, stored in finished.items()
        }
        self._metric = metric_for(self.config.metric, task_of(self.table))
        self.history: pd.DataFrame = self._folder.history(self._manifest)

    @property
    def metric(self) -> str | Metric:
        """The name of the metric in use, or your own Metric."""
        return self._metric if isinstance(self.config.metric, Metric) else self._metric.name

    @property
    def case_pool(self) -> str:
        return self.config.case_pool

    @property
    def folder(self) -> Path:
        """Its `path`, if that still holds this run."""
        stored = self._folder.folds(self._manifest)
        if not on_leader(lambda: all(stored[fold].holds(one) for fold, one in self._results.items())):
            raise KitError(
                f"'{self.path}' no longer holds the models of this Run: it was overwritten, moved or "
                "damaged. Open what is there now with kit.load_run."
            )
        return self.path

    @property
    def checksum(self) -> str:
        """Of the folds' weights and the settings that predict with them, wherever the run is moved."""
        settings = [getattr(self.config, name) for name in PREDICTION if name != "metric"]
        weights = [one.checksum for one in self._results.values()]
        return hashlib.sha256(repr((settings, weights)).encode()).hexdigest()[:16]

    @property
    def folds_left(self) -> list[int]:
        return [fold for fold in self._manifest.folds if fold not in self._results]

    @property
    def complete(self) -> bool:
        return not self.folds_left

    @property
    def caveats(self) -> tuple[str, ...]:
        """Why the score may be too high."""
        config = self.config
        chosen = {
            "best_epoch kept each fold's best epoch": config.best_epoch,
            "early_stopping ended each fold": config.early_stopping,
            'schedule="plateau" set the learning rate': config.schedule == "plateau",
        }
        flattered = "by the rows that are scored, so the score is optimistic."
        found = [f"{what} {flattered}" for what, on in chosen.items() if on]
        taught, test = " ".join(self._manifest.start or ()), ids_in(self._rows, "test")
        sets = (entry.removesuffix("/ids") for entry in self._rows if re.fullmatch("external.*/ids", entry))
        if self._has_folds and any(
            ids_in(self._rows, one).isin(test).any() for one in sets if one not in taught
        ):
            found.append(
                "It trained on pseudo-labels of its own test set. If models of all folds made them, they "
                "carry something of each validation fold, so the score is optimistic. Use run.pseudo_labels."
            )
        return tuple(found)

    @property
    def oof(self) -> pd.DataFrame:
        """Each row's prediction by the model that did not train on it; for the folds finished so far."""
        self._require_folds()
        return Output.of(self.table, self._metric).attach(self._oof[0].copy())

    @property
    def score(self) -> float:
        """The metric over the out-of-fold predictions of all the folds that were asked for."""
        self._require_folds()
        if not self._as_asked:
            raise KitError(f"A part of a cross-validation has no score. {self._what_is_left()}")
        return self._score_of()

    @property
    def scores(self) -> pd.DataFrame:
        """The score of each finished fold and then of all together, with 95% intervals."""
        self._require_folds()
        return self._all_scores.head(None if self._as_asked else len(self._results)).copy()

    @property
    def test(self) -> pd.DataFrame | None:
        """The folds' test predictions, combined as `config.ensemble` says. None if there are none."""
        return self.ensemble() if self._manifest.test_id and self._results else None

    def ensemble(self, method: str | None = None, weights: str = "equal") -> pd.DataFrame:
        """Combine the folds' stored test predictions.

        Args:
            method: "mean", "rank" or "logit". By default, the config's `ensemble`.
            weights: "equal", or "score" to weigh each fold by its score.

        Returns:
            The id and the predictions.

        >>> list(kit.load_run("runs/tiny").ensemble("rank", weights="score"))
        ['image_name', 'pred']
        """
        if self._manifest.test_id is None:
            raise KitError(f"'{self.name}' was given no test records. Use run.predict(table, images).")
        folds = self._usable(None)
        stored = [self._predictions[fold] for fold in folds]
        ids = stored[0]["test_ids"].astype(object)
        aligned = [part["test"][_positions(ids, part["test_ids"])] for part in stored]
        column, keys = self._manifest.test_case or self._manifest.test_id, stored[0].get("test_cases", ids)
        return self._combined(column, keys.astype(object), aligned, folds, method, weights)

    def model(self, fold: int | None = None, *, precision: str | None = None) -> Any:
        """A fold's trained model.

        Args:
            fold: Which one. A fit on all rows needs none.
            precision: "float32" or "bfloat16". By default, this machine's.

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

    def predict(
        self,
        table: Table | Records,
        images: PathLike | None = None,
        *,
        folds: list[int] | None = None,
        tta: int | None = None,
        on_bad: str = "raise",
        method: str | None = None,
        weights: str = "equal",
        precision: str | None = None,
        preprocess: Preprocess | None = None,
    ) -> pd.DataFrame:
        """Predict new images, prepared just as the training records were.

        Args:
            table: Records, or a Table.
            images: For a Table, where its images are, as for `write_records`.
            folds: Use only these folds' models, which is quicker.
            tta: The number of views. By default, the config's.
            on_bad: "raise" names unreadable images. "fill" gives them the others' median, and warns.
            method: "mean", "rank" or "logit". By default, the config's `ensemble`.
            weights: "equal", or "score" to weigh each fold by its score.
            precision: "float32" or "bfloat16". By default, this machine's.
            preprocess: The function that the training records were written with, if there was one.

        Returns:
            The id and the predictions, in the table's order; or a row for each case, if the table has cases.
            `.attrs["filled"]` lists the filled images.

        >>> hidden = kit.read_table(data / "test.csv", id="image_name")
        >>> list(run.predict(hidden, data / "jpeg/test", folds=[0]))
        ['image_name', 'pred']
        """
        check_choice("on_bad", on_bad, ("raise", "fill"))
        check_choice("method", method, (None, *ENSEMBLES))
        chosen = self._usable(folds)
        self._fold_weights(chosen, weights)
        trained_on = self._manifest.preprocessing
        with opened(table, images, trained_on, preprocess, fill=on_bad == "fill") as (table, source):
            self._warn_of_training_rows(table, chosen)
            learnt = self._inference.predict(table, source, chosen, tta, precision)
        outputs = np.stack(list(map(self._manifest.task.scored, learnt)))
        column = table.case or table.id
        keys, bad = table.frame[column].to_numpy(object), unreadable_rows(table, source, images)
        frame = self._combined(column, keys[~bad], list(outputs[:, ~bad]), chosen, method, weights)
        return with_unreadable(frame, table, bad)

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
        return pd.concat([table.frame[table.id], pd.DataFrame(features).add_prefix("feature_")], axis=1)

    def pseudo_labels(self, records: Records, confidence: float | None = None) -> External:
        """Label other images, so that each fold of a new run learns from the same fold's model and no other.

        The mean of all folds' predictions would carry every validation label into training.

        Args:
            records: The images, which need no labels.
            confidence: Keep only the rows whose likeliest class reaches this. With several labels, each must.

        Returns:
            What `external=` takes. For a lower weight, pass it through `kit.External(..., weight=0.3)`.

        >>> pseudo = kit.load_run("runs/tiny").pseudo_labels(test, confidence=0.6)
        >>> len(pseudo.records)
        24
        """
        task, folds = self._manifest.task, self._usable(list(self._results))
        if confidence is not None:
            confidence = real_number("confidence", confidence, "(0, 1]")
            if task.scaled:
                raise KitError(f"A target that is {task.name} has no confidence. Leave it as None.")
        ids, images = pd.Index(bare_ids(check_records(records).ids)), stored_images(records).checksums
        known = ids.isin(bare_ids(self.table.ids)) | np.isin(np.uint64(images), self._rows["train/images"])
        refuse_training_images(records, known)
        with opened(records, None, self._manifest.preprocessing, None, fill=False) as (table, source):
            outputs = dict(zip(folds, self._inference.predict(table, source, folds, None), strict=True))
        checksums = {fold_name(fold): str(self._results[fold].checksum) for fold in folds}
        checksums["its recipe"] = self._manifest.stamps[0]
        checksums["its views and confidence"] = str([self.config.tta, self.config.tta_views, confidence])
        held_out = fold_numbers(self.table) if self._has_folds else np.full(len(self.table), ALL_ROWS)
        teacher = Teacher(self.name, self.table, held_out, task, outputs, confidence, checksums)
        return External(records, teacher=teacher)

    def estimate_hours(
        self,
        table: Table | Records,
        images: PathLike | None,
        rows: int,
        *,
        folds: list[int] | None = None,
        tta: int | None = None,
        preprocess: Preprocess | None = None,
    ) -> float:
        """How long `predict` would take here.

        Args:
            table, images: As for `predict`. A few batches of them are timed.
            rows: The number of images to estimate for.
            folds, tta, preprocess: As for `predict`.

        Returns:
            The hours.

        >>> kit.load_run("runs/tiny").estimate_hours(test, None, rows=500_000) > 0
        True
        """
        rows, chosen = whole_number("rows", rows, 1, 10**9), self._usable(folds)
        with opened(table, images, self._manifest.preprocessing, preprocess, fill=True) as (table, source):
            return self._inference.estimate_seconds(table, source, rows, chosen, tta) / 3600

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
    def _oof(self) -> tuple[pd.DataFrame, Table]:
        columns = task_of(self.table).columns
        pred, folds = np.zeros((len(self.table), len(columns))), np.full(len(self.table), ALL_ROWS)
        for fold, stored in self._predictions.items():
            rows = _positions(stored["oof_ids"], self.table.ids)
            pred[rows], folds[rows] = stored["oof"], fold
        kept = folds != ALL_ROWS
        table = take(self.table, kept)
        frame = table.frame[[table.id, *target_columns(table)]]
        values = pd.DataFrame(pred[kept], frame.index, columns)
        frame = pd.concat([frame.drop(columns=columns, errors="ignore"), values], axis=1)
        return frame.assign(**{FOLD: folds[kept]}), table

    @cached_property
    def _all_scores(self) -> pd.DataFrame:
        if not self._results:
            return pd.DataFrame(columns=["fold", "rows", "score", "low", "high"])
        if (stored := self._stored_scores) is not None:
            return stored
        return fold_scores(self.table, self._oof[0], self._metric, self.case_pool)

    @property
    def _stored_scores(self) -> pd.DataFrame | None:
        """They stand in for the user's metric, where its function is not at hand."""
        if isinstance(self.config.metric, str) or self._metric.function or self._saved_scores is None:
            return None
        folds = [int(fold) for fold in self._saved_scores["fold"] if fold.isdigit()]
        return self._saved_scores if folds == list(self._results) else None

    def _score_of(self, fold: int | None = None) -> float:
        if (stored := self._stored_scores) is not None:
            return float(stored.set_index("fold")["score"][POOLED if fold is None else str(fold)])
        oof, table = self._oof
        rows = (oof[FOLD].to_numpy() == fold) | (fold is None)
        pred = oof[task_of(table).columns].to_numpy()[rows]
        return score_table_rows(take(table, rows), pred, self._metric, self.case_pool)

    def _fold_weights(self, folds: list[int], weights: str) -> list[float] | None:
        check_choice("weights", weights, ("equal", "score"))
        if weights == "equal":
            return None
        self._require_folds()
        scores = list(map(self._score_of, folds))
        return scores if self._metric.higher_is_better else [1 / max(score, 1e-12) for score in scores]

    def _combined(
        self,
        column: str,
        keys: np.ndarray,
        parts: list[np.ndarray],
        folds: list[int],
        method: str | None,
        weights: str,
    ) -> pd.DataFrame:
        """The fold ensemble. Rows of the same key are the images of one case."""
        if len(set(keys)) < len(keys):
            pooled = [pool_cases(keys, part, self.case_pool) for part in parts]
            keys, parts = pooled[0][0], [part for _, part in pooled]
        if task_of(self.table).scaled and (method := method or self.config.ensemble) != "mean":
            raise KitError(f'{method!r} would lose the units of a {self.table.task} target. Use "mean".')
        method, shares = method or self.config.ensemble, self._fold_weights(folds, weights)
        output = Output.of(self.table, self._metric, method)
        return output.frame(column, keys, combine(parts, method, shares), combine(parts, "mean", shares))

    def _one_fold(self, fold: int | None) -> int:
        if fold is None and len(self._manifest.folds) > 1:
            raise KitError(f"Say which fold's model: one of {list(self._results)}.")
        return self._usable(None if fold is None else [fold])[0]

    def _warn_of_training_rows(self, table: Table, folds: list[int]) -> None:
        ids, own = pd.Index(bare_ids(table.ids)), pd.Index(bare_ids(self.table.ids))
        if self._has_folds and len(folds) == 1:
            own = own[fold_numbers(self.table) != folds[0]]
        if len(seen := ids[ids.isin(own) & ~ids.isin(ids_in(self._rows, "test"))]):
            warn(
                f"{len(seen):,} of these ids are rows that the models trained on ({some(seen, 3)}), so their "
                "predictions look better than they are. For training rows, use run.oof."
            )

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

    def _require_folds(self) -> None:
        if not self._has_folds:
            raise KitError(f"'{self.name}' is a fit on all rows, with no out-of-fold score. Cross-validate.")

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
        each = ", ".join(f"{self._score_of(fold):.4f}" for fold in self._results)
        part = f"on fold(s) {some(self._results, 15)} of {len(self._manifest.folds)}"
        which = f"{'folds' if self.complete else part}: {each}"
        return " ".join([f"Out-of-fold {self._metric.name} {self.score:.4f} ({which}).", *self.caveats])

    def _sections(self) -> list[str | pd.DataFrame]:
        title = f"Run '{self.name}': {self.config!r}"
        task, loss = self._manifest.task, self.config.loss
        named = f", {task.loss_named(loss)} loss" if isinstance(loss, str) else ""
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
    return run


def why_unscored(run: Run) -> str | None:
    if not run.complete:
        return run._what_is_left()
    if not run._has_folds:
        return f"'{run.name}' is a fit on all rows, with no out-of-fold predictions to blend."
    return None


def without_test(run: Run) -> Run:
    """The run as if it had been given no test set."""
    bare = copy.copy(run)
    bare._manifest = replace(run._manifest, test_id=None)
    return bare


def _positions(wanted: np.ndarray, held: np.ndarray) -> np.ndarray:
    return positions(id_index(wanted, "a fold"), id_index(held, "the run"), "the run", "Restore its files.")
