"""A run, as read from its folder. Reading one loads neither TensorFlow nor JAX."""

import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from kitlib._arguments import check_choice
from kitlib._display import Report
from kitlib._errors import KitError, some, warn
from kitlib._files import PathLike
from kitlib.config.recipe import Config
from kitlib.data.records.records import Records
from kitlib.data.tables.table import FOLD, Table, label_matrix, take, target_columns, task_of
from kitlib.hardware.devices import current
from kitlib.inputs.examples import ALL_ROWS, chosen_folds, fold_name
from kitlib.scoring.ensemble import ENSEMBLES, combine
from kitlib.scoring.intervals import fold_scores, interval_note
from kitlib.scoring.matching import id_index, positions
from kitlib.store.folder import RunFolder, history_frame
from kitlib.tasks.metrics import score_matrix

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
        self._manifest = self._folder.manifest()
        folds = {fold: self._folder.fold(fold) for fold in self._manifest.folds}
        self._results = {fold: stored.result() for fold, stored in folds.items() if stored.finished}
        self.path: Path = self._folder.path
        self.name: str = self.path.name
        self.config: Config = self._manifest.config
        self.table: Table = self._folder.table()
        self.history: pd.DataFrame = history_frame(folds.values())

    @property
    def metric(self) -> str:
        return self.config.metric

    @property
    def folds_left(self) -> list[int]:
        return [fold for fold in self._manifest.folds if fold not in self._results]

    @property
    def complete(self) -> bool:
        return not self.folds_left

    @property
    def caveats(self) -> tuple[str, ...]:
        """What was chosen on the rows that are scored."""
        config = self.config
        chosen = {
            "best_epoch kept each fold's best epoch": config.best_epoch,
            "early_stopping ended each fold": config.early_stopping,
            'schedule="plateau" set the learning rate': config.schedule == "plateau",
        }
        return tuple(
            f"{what} by the rows that are scored, so the score is optimistic."
            for what, on in chosen.items()
            if on
        )

    @property
    def oof(self) -> pd.DataFrame:
        """Each row's prediction by the model that did not train on it; for the folds finished so far."""
        self._require_folds()
        return self._oof[0].copy()

    @property
    def score(self) -> float:
        """The metric over all out-of-fold predictions together."""
        self._require_folds()
        if not self.complete:
            raise KitError(f"A part of a cross-validation has no score. {self._what_is_left()}")
        return self._score_of()

    @property
    def scores(self) -> pd.DataFrame:
        """The score of each finished fold and, once complete, of all together, with 95% intervals."""
        self._require_folds()
        return self._scores.copy()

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
            raise KitError(
                f"The run '{self.name}' was given no test records. Use run.predict(table, images)."
            )
        folds = self._usable(None)
        stored = [self._results[fold].predictions for fold in folds]
        ids = stored[0]["test_ids"].astype(object)
        aligned = [part["test"][_positions(ids, part["test_ids"])] for part in stored]
        return task_of(self.table).frame(
            self._manifest.test_id, ids, self._combined(aligned, folds, method, weights)
        )

    def model(self, fold: int | None = None, *, precision: str | None = None) -> Any:
        """A fold's trained model.

        Args:
            fold: Which one. A fit on all rows needs none.
            precision: "float32" or "bfloat16". By default, this machine's.

        Returns:
            A Keras model from images in 0-255 to probabilities.

        >>> kit.load_run("runs/tiny").model(0).output_shape
        (None, 1)
        """
        folds = self._usable(None if fold is None else [fold])
        if fold is None and len(self._manifest.folds) > 1:
            raise KitError(f"Say which fold's model: one of {folds}.")
        return self._inference.model(folds[0], precision)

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

        Returns:
            The id and the predictions, in the table's order. `.attrs["filled"]` lists the filled images.

        >>> hidden = kit.read_table(data / "test.csv", id="image_name")
        >>> list(run.predict(hidden, data / "jpeg/test", folds=[0]))
        ['image_name', 'pred']
        """
        check_choice("on_bad", on_bad, ("raise", "fill"))
        check_choice("method", method, (None, *ENSEMBLES))
        chosen = self._usable(folds)
        self._fold_weights(chosen, weights)
        table, outputs, bad = self._inference.predict(table, images, chosen, tta, on_bad, precision)
        pred = self._combined(list(outputs[:, ~bad]), chosen, method, weights)
        frame = task_of(self.table).frame(table.id, table.ids[~bad], pred)
        if bad.any():
            default = frame.drop(columns=table.id).median()
            default /= default.sum() if task_of(self.table).exclusive else 1
            frame = frame.set_index(table.id).reindex(table.ids).fillna(default).reset_index()
            warn(
                f"{bad.sum():,} unreadable image(s) got the default {default.round(6).to_dict()}: "
                f"{some(table.ids[bad])}."
            )
        frame.attrs["filled"] = table.ids[bad].tolist()
        return frame

    def estimate_hours(
        self,
        table: Table | Records,
        images: PathLike | None,
        rows: int,
        *,
        folds: list[int] | None = None,
        tta: int | None = None,
    ) -> float:
        """How long `predict` would take here.

        Args:
            table, images: As for `predict`. A few batches of them are timed.
            rows: The number of images to estimate for.
            folds, tta: As for `predict`.

        Returns:
            The hours.

        >>> kit.load_run("runs/tiny").estimate_hours(test, None, rows=500_000) > 0
        True
        """
        return self._inference.estimate_seconds(table, images, rows, self._usable(folds), tta) / 3600

    @cached_property
    def _inference(self) -> "Inference":
        current()
        from kitlib.engine.inference import Inference

        return Inference(self._folder, self._manifest, self._results)

    @cached_property
    def _oof(self) -> tuple[pd.DataFrame, Table]:
        columns = task_of(self.table).columns
        pred, folds = np.zeros((len(self.table), len(columns))), np.full(len(self.table), ALL_ROWS)
        for fold, result in self._results.items():
            rows = _positions(result.predictions["oof_ids"], self.table.ids)
            pred[rows], folds[rows] = result.predictions["oof"], fold
        kept = folds != ALL_ROWS
        table = take(self.table, kept)
        frame = table.frame[[table.id, *target_columns(table)]]
        return frame.assign(**dict(zip(columns, pred[kept].T, strict=True)), **{FOLD: folds[kept]}), table

    @cached_property
    def _scores(self) -> pd.DataFrame:
        if not self._results:
            return pd.DataFrame(columns=["fold", "rows", "score", "low", "high"])
        scores = fold_scores(self.table, self._oof[0], self.metric)
        return scores if self.complete else scores.head(len(self._results))

    def _score_of(self, fold: int | None = None) -> float:
        oof, table = self._oof
        rows, task = (oof[FOLD].to_numpy() == fold) | (fold is None), task_of(table)
        return score_matrix(label_matrix(table)[rows], oof[task.columns].to_numpy()[rows], self.metric, task)

    def _fold_weights(self, folds: list[int], weights: str) -> list[float] | None:
        check_choice("weights", weights, ("equal", "score"))
        if weights == "score":
            self._require_folds()
        return None if weights == "equal" else list(map(self._score_of, folds))

    def _combined(
        self, parts: list[np.ndarray], folds: list[int], method: str | None, weights: str
    ) -> np.ndarray:
        return combine(parts, method or self.config.ensemble, self._fold_weights(folds, weights))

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

    def _require_folds(self) -> None:
        if not self._has_folds:
            raise KitError(
                f"'{self.name}' is a fit on all rows, so it has no out-of-fold score. Use cross_validate."
            )

    def _what_is_left(self) -> str:
        done = self.history.groupby("fold").size()
        left = (
            f"{fold_name(fold)} ({done.get(fold, 0)} of {self.config.epochs} epochs done)"
            for fold in self.folds_left
        )
        return (
            f"The run '{self.name}' is not complete. Left: {some(left, 15)}. "
            "To go on, make the same call again; in a new notebook, attach this output and pass its folder "
            "as resume_from=."
        )

    def _summary(self) -> str:
        if not self.complete:
            return self._what_is_left()
        if not self._has_folds:
            return f"The run '{self.name}' is a fit on all rows, and has no cross-validation score."
        each = ", ".join(f"{self._score_of(fold):.4f}" for fold in self._results)
        return " ".join([f"Out-of-fold {self.metric} {self.score:.4f} (folds: {each}).", *self.caveats])

    def _sections(self) -> list[str | pd.DataFrame]:
        title = f"Run '{self.name}': {self.config!r}"
        facts = f"Global batch {self._manifest.global_batch}, {self._manifest.precision}. {self._summary()}"
        if not (self._has_folds and self._results):
            return [title, facts]
        return [title, facts, self._scores.rename(columns={"score": self.metric}), interval_note(self.table)]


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
    return positions(
        id_index(wanted, "a fold"), id_index(held, "the run"), "the run", "Restore it from a copy."
    )
