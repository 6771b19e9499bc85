"""What runs and probes share: a model for each fold, which looks at images."""

import hashlib
import time
from abc import abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib._arguments import check_choice
from kitlib._errors import KitError, some, warn
from kitlib.config.blueprint import Blueprint
from kitlib.config.config import Config, views_of
from kitlib.data.ids import bare_ids
from kitlib.data.images.decoding import Preprocessing
from kitlib.data.records.index import checksum
from kitlib.data.records.records import Records
from kitlib.data.tables.table import FOLD, Table, case_numbers, fold_numbers, take, target_columns, task_of
from kitlib.hardware import machine
from kitlib.hardware.batch import global_batch
from kitlib.hardware.clock import seconds_of
from kitlib.hardware.devices import current
from kitlib.inputs.ancestry import ALL_ROWS
from kitlib.inputs.examples import chosen_folds
from kitlib.inputs.new_images import opened
from kitlib.inputs.readers import Chosen, Images
from kitlib.members.base import ByFold, Effort, Member, Request, Speed
from kitlib.scoring.ensemble import combine, pool_cases
from kitlib.scoring.intervals import POOLED, fold_scores, score_table_rows
from kitlib.scoring.matching import id_index
from kitlib.scoring.predictions import Output, filled
from kitlib.tasks.kinds import Task
from kitlib.tasks.metrics import can_score

_TIMED_BATCHES = 4
_REHEARSED = 256  # A test set of up to so many images is always predicted again.
_SAME = 0.02  # Another machine's precision moves a prediction by less than this.


class FoldModels(Member):
    """A member with a `config` and a `path`, whose folds' predictions are averaged."""

    path: Path
    _blueprint: Blueprint
    _preprocessing: Preprocessing
    _saved_scores: pd.DataFrame | None = None  # They stand in for a metric whose function is not at hand.

    @property
    def config(self) -> Config:
        """The settings that it was made with."""
        return self._blueprint.config

    @property
    def case_pool(self) -> str:
        return self.config.case_pool

    def ensemble(self, method: str | None = None, weights: str = "equal") -> pd.DataFrame:
        """Combine the folds' stored test predictions.

        Args:
            method: "mean", "rank" or "logit". By default, the config's `ensemble`.
            weights: "equal", or "score" to weigh each fold by its score.

        Returns:
            The id and the predictions.

        >>> list(run.ensemble("rank", weights="score"))
        ['image_name', 'pred']
        """
        check_choice("weights", weights, ("equal", "score"))
        if not self._has_test:
            raise KitError(f"'{self.name}' was given no test records. Use its .predict(table, images).")
        folds = self._usable(None)
        column, keys, by_fold = self._stored_test()
        return self._combined(column, keys, by_fold, method, self._fold_weights(folds, weights))

    @property
    @abstractmethod
    def _finished(self) -> list[int]:
        """The folds that have a model."""

    @property
    @abstractmethod
    def _has_test(self) -> bool: ...

    @abstractmethod
    def _stored_test(self) -> tuple[str, np.ndarray, np.ndarray]:
        """The column that names a test example, its value in each row, and [fold, row, output]."""

    @abstractmethod
    def _stored_held_out(self) -> np.ndarray:
        """[row, output] for the table. Only the rows of finished folds mean anything."""

    @abstractmethod
    def _predictor(self, table: Table, folds: list[int], request: Request) -> Callable[[Images], np.ndarray]:
        """Load the models. Gives a function from the table's images to [fold, row, learnt output]."""

    @abstractmethod
    def _test_checksums(self, table: Table) -> np.ndarray | None:
        """Of the images that it predicted in training, if the table is of that test set."""

    @cached_property
    def _key(self) -> str:
        """The same weights can be given other pixels, or other columns."""
        facts = (self.checksum, self._preprocessing, self._blueprint.to_dict())
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]

    @property
    def _learnt_task(self) -> Task:
        return self._blueprint.task

    def _usable(self, folds: list[int] | None) -> list[int]:
        return chosen_folds(folds, self._finished)

    def _test_predictions(self) -> pd.DataFrame | None:
        return self.ensemble() if self._has_test and self._finished else None

    @cached_property
    def _scored_rows(self) -> tuple[Table, np.ndarray]:
        """The table of the finished folds' rows, and their held-out predictions."""
        finished = np.isin(fold_numbers(self.table), self._finished)
        return take(self.table, finished), self._stored_held_out()[finished]

    def _out_of_fold(self) -> pd.DataFrame:
        table, held_out = self._scored_rows
        columns = task_of(table).columns
        labels = table.frame[[table.id, *target_columns(table)]].drop(columns=columns, errors="ignore")
        frame = pd.concat([labels, pd.DataFrame(held_out, columns=columns)], axis=1)
        frame[FOLD] = fold_numbers(table)
        return Output.of(self.table, self._metric).attach(frame)

    def _held_out_score(self, fold: int | None = None) -> float:
        if not can_score(self._metric) and self._saved_scores is not None:
            return float(self._saved_scores.set_index("fold")["score"][POOLED if fold is None else str(fold)])
        table, held_out = self._scored_rows
        rows = (fold_numbers(table) == fold) | (fold is None)
        return score_table_rows(take(table, rows), held_out[rows], self._metric, self.case_pool)

    @cached_property
    def _all_scores(self) -> pd.DataFrame:
        if not self._finished:
            return pd.DataFrame(columns=["fold", "rows", "score", "low", "high"])
        if self._saved_scores is not None:
            return self._saved_scores
        return fold_scores(self.table, self._out_of_fold(), self._metric, self.case_pool)

    def _score_table(self) -> pd.DataFrame:
        return self._all_scores if self.has_score else self._all_scores.head(len(self._finished))

    def _chosen(self, request: Request) -> tuple[list[int], Request]:
        """The folds to use, and the request with its number of views."""
        views = views_of(self.config, request.tta)
        folds = self._usable(request.folds)[: request.most_folds]
        return folds, replace(request, tta=min(views, request.most_views or views))

    def _effort(self, request: Request) -> Effort:
        folds, request = self._chosen(replace(request, folds=request.folds or self._finished))
        return Effort(request.tta or 1, len(folds))

    def _images(self, request: Request) -> Images:
        assert request.opened is not None
        return request.opened.prepared[self._preprocessing]

    def _predict(self, request: Request, done: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
        return self._predict_rows(request.table, self._images(request), request)

    def _predict_rows(self, table: Table, source: Images, request: Request) -> pd.DataFrame:
        folds, request = self._chosen(request)
        fold_weights = self._fold_weights(folds, request.weights)
        self._warn_of_training_rows(table, folds)
        learnt = self._predictor(table, folds, request)(source)
        bad = unreadable_rows(table, source)
        column = table.case or table.id
        keys = table.frame[column].to_numpy(object)
        by_fold = np.stack([self._learnt_task.scored(outputs[~bad]) for outputs in learnt])
        frame = self._combined(column, keys[~bad], by_fold, request.method, fold_weights)
        if bad.any():
            frame = filled(frame, pd.unique(keys))
            warn(f"{bad.sum():,} unreadable image(s) got the others' median: {some(table.ids[bad])}.")
        frame.attrs["filled"] = table.ids[bad].tolist()
        return frame

    def _teach(self, records: Records, done: Mapping[str, ByFold]) -> ByFold:
        folds = self._usable(self._finished)
        with opened(records, None, self._preprocessing, None, fill=False) as (table, source):
            outputs = self._predictor(table, folds, Request(records))(source)
        return dict(zip(folds, outputs, strict=True))

    def _speed(self, request: Request, rows: np.ndarray) -> Speed:
        batch = global_batch(self.config.batch_size, current().replicas) * self._blueprint.width
        sample, places = _repeated(take(request.table, rows), _TIMED_BATCHES * batch)
        source = Chosen(self._images(request), rows[places])
        first_fold = self._usable(request.folds or self._finished)[:1]

        def timed(views: int) -> tuple[float, float]:
            began = time.perf_counter()
            predict = self._predictor(sample, first_fold, replace(request, tta=views))
            return time.perf_counter() - began, seconds_of(lambda: predict(source), most=2) / len(sample)

        loading, one_view = timed(1)
        if self._effort(request) == (1, 1):
            return Speed(loading, one_view, one_view)
        # A further pass reads and sends no image, and the network is built by now.
        loading, two_views = timed(2)
        return Speed(loading, one_view, float(np.clip(two_views - one_view, one_view / 4, one_view)))

    def _stored_predictions(self, request: Request) -> pd.DataFrame | None:
        table = request.table
        if len(table) <= _REHEARSED or request.folds or request.tta or self.test is None:
            return None
        source = self._images(request)
        expected = self._test_checksums(table)
        if expected is None or not _has_checksums(source, expected):
            return None
        column = table.case or table.id
        keys = pd.unique(table.frame[column].to_numpy(object))
        _, stored_keys, by_fold = self._stored_test()
        stored_keys, by_fold = self._by_case(stored_keys, by_fold)
        by_fold = by_fold[:, id_index(stored_keys, "its test set").get_indexer(id_index(keys, "the table"))]

        # Its models are loaded and run all the same, so that a fault of theirs shows now.
        rows = np.flatnonzero(case_numbers(table)[0] < _REHEARSED // 8)
        again = self._predict_rows(take(table, rows), Chosen(source, rows), replace(request, method="mean"))
        stored = by_fold.mean(axis=0)
        unit = stored.std(axis=0) if self._learnt_task.scaled else 1
        if (np.abs(again.iloc[:, 1:].to_numpy() - stored[: len(again)]) > _SAME * unit).any():
            return None
        return self._combined(column, keys, by_fold, None, None)

    def _by_case(self, keys: np.ndarray, by_fold: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows of the same key are the images of one case."""
        if len(set(keys)) == len(keys):
            return keys, by_fold
        return pd.unique(keys), np.stack([pool_cases(keys, pred, self.case_pool)[1] for pred in by_fold])

    def _fold_weights(self, folds: list[int], weights: str) -> list[float] | None:
        if weights == "equal":
            return None
        self._require_held_out_rows()
        scores = [self._held_out_score(fold) for fold in folds]
        return scores if self._metric.higher_is_better else [1 / max(score, 1e-12) for score in scores]

    def _combined(
        self,
        column: str,
        keys: np.ndarray,
        by_fold: np.ndarray,
        method: str | None,
        weights: list[float] | None,
    ) -> pd.DataFrame:
        """The average of the folds."""
        method = method or self.config.ensemble
        if task_of(self.table).scaled and method != "mean":
            raise KitError(f'{method!r} would lose the units of a {self.table.task} target. Use "mean".')
        keys, by_fold = self._by_case(keys, by_fold)
        parts = list(by_fold)
        output = Output.of(self.table, self._metric, method)
        return output.frame(column, keys, combine(parts, method, weights), combine(parts, "mean", weights))

    def _test_ids(self) -> pd.Index:
        """Of the test set that it was made with."""
        return pd.Index(bare_ids(self._stored_test()[1]) if self._has_test else [])

    def _warn_of_training_rows(self, table: Table, folds: list[int]) -> None:
        ids = pd.Index(bare_ids(table.ids))
        trained_on = pd.Index(bare_ids(self.table.ids))
        if len(folds) == 1 and folds != [ALL_ROWS]:
            trained_on = trained_on[fold_numbers(self.table) != folds[0]]
        seen = ids[ids.isin(trained_on) & ~ids.isin(self._test_ids())]
        if len(seen):
            warn(
                f"{len(seen):,} of these ids are rows that the models trained on ({some(seen, 3)}), so their "
                "predictions look better than they are. For training rows, use .oof."
            )


def unreadable_rows(table: Table, source: Images) -> np.ndarray:
    """A mask, once the source has been read."""
    return np.isin(np.arange(len(table)), list(getattr(source, "unreadable", ())))


def _has_checksums(source: Images, expected: np.ndarray) -> bool:
    """It stops at the first few images that differ."""

    def is_same(row: int) -> bool:
        return checksum(source.read(np.array([row]))[0]) == int(expected[row])

    with ThreadPoolExecutor(machine.cores()) as pool:
        starts = range(0, len(expected), _REHEARSED)
        return all(all(pool.map(is_same, range(start, len(expected))[:_REHEARSED])) for start in starts)


def _repeated(table: Table, count: int) -> tuple[Table, np.ndarray]:
    """So many of its rows, and their places. A short table is repeated, each time as other cases."""
    rounds, places = np.divmod(np.arange(count), len(table))
    sample = take(table, places)
    if table.case:
        sample.frame[table.case] = rounds * len(table) + case_numbers(table)[0][places]
    return sample, places
