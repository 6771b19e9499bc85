"""What a blend and a stack share: they score, predict, save and serve as members, as a run does."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from kitlib._display import Report
from kitlib._errors import KitError, check_choice, some, warn
from kitlib._files import PathLike
from kitlib.data.records import Records
from kitlib.data.table import FOLD, Table, check_table, fold_numbers, prediction_columns, target_columns
from kitlib.scoring.ensemble import ENSEMBLES, transform
from kitlib.scoring.matching import finite_values, id_index, positions
from kitlib.scoring.members import Model, digest
from kitlib.scoring.metrics import MIN_TPR, TITLES
from kitlib.scoring.pool import Pool
from kitlib.scoring.report import interval_note

_FEW_ROWS = 20


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Combined(Report):
    name: ClassVar[str]
    complete: ClassVar[bool] = True

    table: Table
    metric: str
    method: str
    scores: pd.DataFrame
    test: pd.DataFrame | None
    caveats: tuple[str, ...]
    _held_out: np.ndarray
    _models: dict[str, Model | None]  # The members that predictions are made from; None for files.
    _notes: tuple[str, ...]

    @property
    def score(self) -> float:
        """The held-out score: each fold is predicted by what was fitted on the other folds."""
        return float(self.scores["score"].iloc[0])

    @property
    def oof(self) -> pd.DataFrame:
        """The held-out predictions behind `score`."""
        labels = self.table.frame[[self.table.id, *target_columns(self.table)]]
        pred = pd.DataFrame(self._held_out, columns=prediction_columns(self.table))
        return pd.concat([labels, pred, self.table.frame[FOLD]], axis=1)

    def predict(self, table: Table | Records, images: Any = None, **options: Any) -> pd.DataFrame:
        """Predict Records, or a table's `images`, in the table's order. `options` go to each run's `predict`.

        Pass the whole test set in one call: ranks and patient features are worked out among its rows.
        With on_bad="fill", the result's `.attrs["filled"]` lists the images that a run could not read.
        """
        rows = _table_of(table)
        by_run = {key: run.predict(table, images, **options) for key, run in self._runs(rows).items()}
        frame = self._predict(rows, by_run)
        filled = {id for one in by_run.values() for id in one.attrs.get("filled", ())}
        frame.attrs["filled"] = [id for id in rows.ids if id in filled]
        return frame

    def estimate_hours(self, table: Table | Records, images: Any, rows: int, **options: Any) -> float:
        """How long `predict` would take for `rows` images like these, summed over the runs that it uses."""
        runs = self._runs(_table_of(table)).values()
        return sum(run.estimate_hours(table, images, rows, **options) for run in runs)

    def save(self, folder: PathLike) -> Path:
        """Store this for `load_blend`. The runs are referred to, and not copied."""
        from kitlib.scoring.store import save_ensemble

        return save_ensemble(self, Path(folder))

    def _check_table(self, table: Table) -> None:
        check_table(table)

    def _runs(self, table: Table) -> dict[str, Model]:
        """The runs to predict `table` with, each once even if a stack among the members uses it too."""
        self._check_table(table)
        if files := [f"'{name}'" for name, model in self._models.items() if model is None]:
            raise KitError(
                f"This {self.name} cannot predict new images: {some(files)} came as files, with no model. "
                f"Use its .test, or make a {self.name} of runs alone."
            )
        runs: dict[str, Model] = {}
        for model in filter(None, self._models.values()):
            runs |= model._runs(table) if isinstance(model, Combined) else {digest(model): model}
        return runs

    def _predict(self, table: Table, by_run: dict[str, pd.DataFrame]) -> pd.DataFrame:
        wanted, columns, found = id_index(table.ids, "the table"), prediction_columns(self.table), []
        for name, model in self._models.items():
            assert model is not None
            frame = model._predict(table, by_run) if isinstance(model, Combined) else by_run[digest(model)]
            ids = id_index(frame.iloc[:, 0], f"the predictions of '{name}'")
            rows = positions(wanted, ids, f"the predictions of '{name}'", "Predict every row of the table.")
            found.append(finite_values(frame, columns, ids, f"'{name}'")[rows])
        if self.method == "rank" and len(table) < _FEW_ROWS:
            warn(
                f"This {self.name} ranks the {len(table)} rows against each other, so its values are coarse. "
                "That suits a stub of a hidden test set; do not predict a larger set in pieces."
            )
        return self._apply(replace(table, frame=table.frame.reset_index(drop=True)), found)

    def _apply(self, table: Table, predictions: list[np.ndarray]) -> pd.DataFrame:
        pred = pd.DataFrame(self._combine(table, predictions), columns=prediction_columns(self.table))
        return pd.concat([table.frame[table.id], pred], axis=1)

    def _combine(self, table: Table, predictions: list[np.ndarray]) -> np.ndarray:
        """The prediction for the rows of `table`, from those of `_models`."""
        raise NotImplementedError

    def _state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """What this kind adds to the saved folder: JSON values and arrays."""
        raise NotImplementedError

    def _summary(self, *middle: str | pd.DataFrame) -> list[str | pd.DataFrame]:
        title = f"{self.name.capitalize()} of {len(self.table):,} rows: held-out {TITLES[self.metric]}"
        return [
            f"{title} {self.score:.4f}",
            self.scores,
            *middle,
            *self._notes,
            interval_note(self.table),
            *self.caveats,
        ]


def _table_of(source: Table | Records) -> Table:
    return source.table if isinstance(source, Records) else source


def choose_method(pool: Pool, method: str | None) -> str:
    """Ranks where only the order counts, and probabilities where a class is to be chosen."""
    if method is None:
        return "rank" if pool.metric in MIN_TPR and pool.table.task != "multiclass" else "mean"
    check_choice("method", method, ENSEMBLES)
    if method == "rank" and pool.metric not in MIN_TPR:
        raise KitError(f'{TITLES[pool.metric]} needs probabilities, which ranks are not. Use method="mean".')
    return method


def transformed(pool: Pool, method: str) -> np.ndarray:
    """[member, row, column]. Ranks are taken within a member's own folds: each is another model's output."""
    found = []
    for member, pred in zip(pool.members, pool.predictions, strict=True):
        try:
            found.append(
                transform(pred, method, fold_numbers(pool.table) if member.folds is None else member.folds)
            )
        except KitError as error:
            raise KitError(f"'{member.name}': {error}") from error
    return np.array(found)


def scale_caveats(pool: Pool, tests: dict[str, pd.DataFrame], method: str) -> list[str]:
    """Without ranks, what is fitted out of fold only carries over to test predictions on the same scale."""
    return [
        f"The test predictions of '{member.name}' are on another scale than its out-of-fold ones, as if "
        'only one of the two were ranked. method="rank" is not affected by that.'
        for member, pred in zip(pool.members, pool.predictions, strict=True)
        if method != "rank"
        and len(tests.get(member.name, ())) >= _FEW_ROWS
        and np.abs(tests[member.name].to_numpy().mean(axis=0) - pred.mean(axis=0)).max() > 0.25
    ]
