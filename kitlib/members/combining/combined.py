"""What blends, stacks and tuned members share: they predict from other members' predictions."""

import hashlib
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some, warn
from kitlib.data.records.records import Records
from kitlib.data.tables.table import (
    FOLD,
    Table,
    case_numbers,
    case_table,
    fold_numbers,
    held_out_parts,
    target_columns,
    task_of,
)
from kitlib.inputs.ancestry import ALL_ROWS, Ancestry
from kitlib.members import saving
from kitlib.members.base import ByFold, Member, Request
from kitlib.members.opening import Opener, Saved
from kitlib.members.saving import Shelf
from kitlib.scoring.ensemble import ENSEMBLES, pool_rows
from kitlib.scoring.intervals import interval_note
from kitlib.scoring.matching import id_index, values_for
from kitlib.scoring.predictions import DERIVED, Output, Scale, on_scale, scale_of, source_of
from kitlib.tasks.formulas import formula_named
from kitlib.tasks.metrics import Metric, as_metric

FEW_ROWS = 20
SCORE_COLUMNS = ["model", "score", "low", "high"]
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Combined(Member):
    """A member that is made of others. `method` is the scale on which it takes their predictions."""

    _is_combination = True

    method: str
    _table: Table
    _metric: Metric
    _models: dict[str, Member | None]  # The members that predictions are made from; None for files.
    _takes: tuple[Scale, ...]  # The scales that it takes from members, beside probabilities and amounts.
    _held_out: np.ndarray | None  # A row for each case, where there are cases.
    _source: np.ndarray | None = None  # The probabilities or amounts behind held-out ranks or labels.
    _test: pd.DataFrame | None = None
    _scores: pd.DataFrame
    _notes: tuple[str, ...]  # The first is the verdict, or the reason why there is no score.
    _caveats: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.kind

    @property
    def caveats(self) -> tuple[str, ...]:
        return self._caveats

    @cached_property
    def checksum(self) -> str:
        parts = [part._key for part in self._parts]
        digest = hashlib.sha256(repr((self.kind, self.method, self._takes, parts)).encode())
        for array in self._fitted().values():
            digest.update(array.tobytes())
        return digest.hexdigest()[:16]

    @abstractmethod
    def _combine(self, table: Table, predictions: list[np.ndarray]) -> np.ndarray:
        """For each case of `table`, or each image if it has none, from the predictions of `_models`."""

    @abstractmethod
    def _combine_without(self, fold: int, table: Table, predictions: list[np.ndarray]) -> np.ndarray:
        """The same as probabilities or amounts, by what was fitted without this fold."""

    @abstractmethod
    def _fitted(self) -> Arrays:
        """What it has learnt, as it is stored."""

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """Its own keys in the manifest."""

    @property
    def _teaches_what_it_fitted(self) -> bool:
        return True

    def _behind(self, sources: list[np.ndarray]) -> np.ndarray | None:
        """The source of its ranks or labels, from the members' probabilities or amounts."""
        return sources[0]

    def _output(self, *inputs: pd.DataFrame) -> Output:
        """Of the held-out predictions, or of those that are made from `inputs`."""
        return Output.of(self.table, self._metric)

    def _details(self) -> list[pd.DataFrame]:
        return []

    @property
    def _parts(self) -> list[Member]:
        return [model for model in self._models.values() if model is not None]

    @property
    def _has_files(self) -> bool:
        return None in self._models.values()

    def _weight_of(self, name: str) -> float:
        return 1 / len(self._models)

    def _shares(self) -> dict[str, float]:
        shares: dict[str, float] = defaultdict(float)
        for name, model in self._models.items():
            for key, share in (model._shares() if model else {}).items():
                shares[key] += self._weight_of(name) * share
        return shares

    def _without(self, model: Member) -> Member | None:
        models = self._parts_without(model)
        return replace(self, _models=models) if len(models) == len(self._models) else None

    def _parts_without(self, model: Member) -> dict[str, Member | None]:
        left = {name: part._without(model) for name, part in self._models.items() if part}
        return {name: part for name, part in left.items() if part}

    @cached_property
    def _ancestry(self) -> Ancestry:
        parents = tuple(part._ancestry for part in self._parts)
        return replace(Ancestry.of_table(self.name, self.table), caveats=self.caveats, parents=parents)

    def _why_nothing_is_held_out(self) -> str | None:
        return self._notes[0] if self._held_out is None else None

    def _out_of_fold(self) -> pd.DataFrame:
        """Each image of a case has the case's prediction."""
        assert self._held_out is not None
        labels = self.table.frame[[self.table.id, *target_columns(self.table)]]
        rows = case_numbers(self.table)[0]
        pred = pd.DataFrame(self._held_out[rows], columns=task_of(self.table).columns)
        frame = pd.concat([labels, pred, self.table.frame[FOLD]], axis=1)
        return self._output().attach(frame, None if self._source is None else self._source[rows])

    def _held_out_score(self) -> float:
        return float(self._scores["score"].iloc[0])

    def _score_table(self) -> pd.DataFrame:
        return self._scores

    def _test_predictions(self) -> pd.DataFrame | None:
        return None if self._test is None else self._test.copy()

    def _check_can_predict(self, table: Table) -> None:
        for name, model in self._models.items():
            if objection := self._objection(name, model):
                raise KitError(f"This {self.name} cannot predict new images: '{name}' {objection}.")

    def _objection(self, name: str, model: Member | None) -> str | None:
        if model is None:
            return f"came as files, with no model. Use its .test, or make a {self.name} of runs alone"
        saw_all = id_index(self.table.ids, name).isin(id_index(model.table.ids, name)).all()
        if self.has_score and not saw_all:
            return (
                "saw only some images of each case, and which new ones it should see is not known. Predict "
                "those with it, and pass (run.oof, its predictions) as the member, with table="
            )
        return None

    def _predict(self, request: Request, done: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
        table = replace(request.table, frame=request.table.frame.reset_index(drop=True))
        examples = len(case_numbers(table)[1])
        if self.method == "rank" and examples < FEW_ROWS:
            warn(
                f"This {self.name} ranks the {examples} rows against each other, so its values are coarse. "
                "That suits a stub of a hidden test set; do not predict a larger set in pieces."
            )
        frames = {name: done[model._key] for name, model in self._models.items() if model}
        return self._apply(table, frames)

    def _apply(self, table: Table, frames: Mapping[str, Any]) -> pd.DataFrame:
        """The prediction for the cases or images of `table`, from those of `_models`."""
        cases = case_table(table)
        wanted = id_index(cases.ids, "the table")
        columns = task_of(self.table).columns

        def values(inputs: list[pd.DataFrame]) -> list[np.ndarray]:
            named = zip(self._models, inputs, strict=True)
            return [values_for(wanted, frame, columns, f"the predictions of '{n}'") for n, frame in named]

        inputs = [on_scale(frames[name], f"'{name}'", *self._takes) for name in self._models]
        output = self._output(*inputs)
        source = None
        if output.scale in DERIVED:
            sources = list(map(source_of, inputs))
            if all(frame is not None for frame in sources):
                source = self._behind(values(sources))
        return output.frame(cases.id, cases.frame[cases.id], self._combine(table, values(inputs)), source)

    def _check_can_teach(self) -> None:
        if self.has_score and self._teaches_what_it_fitted and len(set(fold_numbers(self.table))) == 1:
            raise KitError(
                f"This {self.name} was fitted on the one fold that {some(map(repr, self._models))} held out, "
                "so its pseudo-labels would carry that fold's labels. Train more folds, or teach with a "
                'blend of weights="equal".'
            )

    def _teach(self, records: Records, done: Mapping[str, ByFold]) -> ByFold:
        table = replace(records.table, frame=records.table.frame.reset_index(drop=True))
        lessons = [(part, done[part._key]) for part in self._parts]
        # A fit on all rows has one model, which serves every fold.
        own_folds = [set(lesson) for _, lesson in lessons if ALL_ROWS not in lesson]
        taught = {}
        for fold in sorted(set.intersection(*own_folds)) if own_folds else [ALL_ROWS]:
            predictions = []
            for part, lesson in lessons:
                outputs = part._learnt_task.scored(lesson[fold if fold in lesson else ALL_ROWS])
                order = pd.Index(task_of(part.table).columns).get_indexer(task_of(self.table).columns)
                outputs = outputs[:, order] if (order >= 0).all() else outputs
                predictions.append(pool_rows(table, outputs, part.case_pool))
            taught[fold] = self._combine_without(fold, table, predictions)[case_numbers(table)[0]]
        return taught

    def _describe(self, shelf: Shelf) -> Saved:
        arrays = self._fitted()
        optional = {"held_out": self._held_out, "source": self._source}
        arrays |= {name: array for name, array in optional.items() if array is not None}
        test = self._test
        if test is not None:
            arrays["test_ids"] = test.iloc[:, 0].to_numpy(dtype=str)
            arrays["test"] = test.iloc[:, 1:].to_numpy()
            source = source_of(test)
            if source is not None and source is not test:
                arrays["test_source"] = source.iloc[:, 1:].to_numpy()
        return {
            "kind": self.kind,
            "metric": self.metric if isinstance(self.metric, str) else self._metric.to_dict(),
            "method": self.method,
            "table": shelf.put_table(self.table),
            "arrays": shelf.put_arrays(arrays),
            **self._settings(),
            "scores": self._scores.to_dict("list"),
            "test_id": None if test is None else test.columns[0],
            "test_scale": scale_of(test),
            "takes": self._takes,
            "notes": self._notes,
            "caveats": self.caveats,
            "members": {
                name: {"kind": "files"} if model is None else model._describe(shelf)
                for name, model in self._models.items()
            },
        }

    @classmethod
    def _restored(cls, saved: Saved, opener: Opener, table: Table, arrays: Arrays, **own: Any) -> Self:
        """From what `_describe` stored, and the fields of its own kind."""
        metric = Metric.from_dict(saved["metric"]) if isinstance(saved["metric"], dict) else saved["metric"]
        if saved["method"] not in ENSEMBLES or not (isinstance(metric, Metric) or formula_named(metric)):
            raise ValueError(f"metric {metric!r}, method {saved['method']!r}")
        member = cls(
            method=saved["method"],
            _table=table,
            _metric=as_metric(metric),
            _models={
                name: None if part["kind"] == "files" else opener.open(part, name)
                for name, part in saved["members"].items()
            },
            _takes=tuple(saved.get("takes", ["rank"])),
            _held_out=arrays.get("held_out"),
            _source=arrays.get("source"),
            _scores=pd.DataFrame(saved["scores"])[SCORE_COLUMNS],
            _notes=tuple(saved["notes"]),
            _caveats=tuple(saved["caveats"]),
            **own,
        )
        if "test" not in arrays:
            return member
        output = member._output()
        output = replace(output, scale=saved.get("test_scale", output.scale))
        ids = arrays["test_ids"].tolist()
        return replace(
            member, _test=output.frame(saved["test_id"], ids, arrays["test"], arrays.get("test_source"))
        )

    def _sections(self) -> list[str | pd.DataFrame]:
        title = f"{self.name.capitalize()} of {len(self.table):,} rows"
        if not self.has_score:
            return [title, *self._details(), *self._notes, *self.caveats]
        title += f": held-out {self._metric.title} {self.score:.4f}"
        return [title, self._scores, *self._details(), *self._notes, interval_note(self.table), *self.caveats]


def stored_parts(saved: Saved, opener: Opener) -> tuple[Table, Arrays]:
    return saving.table_in(opener.folder, saved), saving.arrays_in(opener.folder, saved)


def choices_by_fold(values: np.ndarray, names: list[str], table: Table) -> pd.DataFrame:
    """Stored weights or thresholds, with a column for each fold that they were chosen without."""
    folds = np.unique(held_out_parts(case_table(table))) if values.size else np.empty(0)
    return pd.DataFrame(values, names, folds)
