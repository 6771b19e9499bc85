"""`Blend` and `Stack`: they score, predict, save and serve as members, as a run does."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from kitlib._arguments import local_path
from kitlib._display import Report
from kitlib._errors import KitError, some, warn
from kitlib._files import PathLike
from kitlib.data.records.records import Records, table_of_source
from kitlib.data.tables.table import FOLD, Table, case_numbers, case_table, target_columns, task_of
from kitlib.scoring.combining import saving
from kitlib.scoring.combining.trees import Trees
from kitlib.scoring.ensemble import combine, transform
from kitlib.scoring.intervals import interval_note
from kitlib.scoring.matching import finite_values, id_index, positions, spelled_as
from kitlib.scoring.members import Model, digest
from kitlib.scoring.submission import predictions_frame
from kitlib.tasks.metrics import Metric, as_metric

FEW_ROWS = 20


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Combined(Report):
    name: ClassVar[str]
    complete: ClassVar[bool] = True

    table: Table
    metric: str | Metric
    method: str
    scores: pd.DataFrame
    test: pd.DataFrame | None
    caveats: tuple[str, ...]
    _held_out: np.ndarray  # A row for each case, where there are cases.
    _models: dict[str, Model | None]  # The members that predictions are made from; None for files.
    _notes: tuple[str, ...]

    @property
    def score(self) -> float:
        """The held-out score: each fold is predicted by what was fitted on the other folds."""
        return float(self.scores["score"].iloc[0])

    @property
    def oof(self) -> pd.DataFrame:
        """The held-out predictions behind `score`. Each image of a case has the case's prediction."""
        labels = self.table.frame[[self.table.id, *target_columns(self.table)]]
        pred = pd.DataFrame(self._held_out[case_numbers(self.table)[0]], columns=task_of(self.table).columns)
        return pd.concat([labels, pred, self.table.frame[FOLD]], axis=1)

    def predict(self, table: Table | Records, images: Any = None, **options: Any) -> pd.DataFrame:
        """Predict new images with the members' models.

        Pass the whole test set in one call: ranks and patient features are worked out among its rows.

        Args:
            table: Records, or a Table.
            images: For a Table, where its images are.
            options: For each run's `predict`, such as `folds`, `tta` and `on_bad`.

        Returns:
            The id and the predictions, in the table's order. With on_bad="fill", `.attrs["filled"]` lists the
            images that a run could not read. A table with `case` gets a row for each case.

        >>> list(kit.blend([run]).predict(test))
        ['image_name', 'pred']
        """
        rows = table_of_source(table)
        by_run = {key: run.predict(table, images, **options) for key, run in self._runs(rows).items()}
        frame = self._predict(case_table(rows), by_run)
        filled = {id for one in by_run.values() for id in one.attrs.get("filled", ())}
        frame.attrs["filled"] = [id for id in rows.ids if id in filled]
        return frame

    def estimate_hours(self, table: Table | Records, images: Any, rows: int, **options: Any) -> float:
        """How long `predict` would take here.

        Args:
            table, images: As for `predict`. A few of them are timed.
            rows: The number of images to estimate for.
            options: For each run's `estimate_hours`.

        Returns:
            The hours, summed over the runs that it uses.

        >>> kit.blend([run]).estimate_hours(test, None, rows=500_000) > 0
        True
        """
        runs = self._runs(table_of_source(table)).values()
        return sum(run.estimate_hours(table, images, rows, **options) for run in runs)

    def save(self, folder: PathLike) -> Path:
        """Store this for `load_blend`. The runs are referred to, and not copied.

        Args:
            folder: Where to store it.

        Returns:
            That folder.

        >>> kit.blend([run]).save("final").name
        'final'
        """
        return saving.save(self, local_path("folder", folder))

    def _runs(self, table: Table) -> dict[str, Model]:
        """The runs to predict `table` with, each once even if a stack among the members uses it too."""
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
        wanted, columns, found = id_index(table.ids, "the table"), task_of(self.table).columns, []
        for name, model in self._models.items():
            assert model is not None
            frame = model._predict(table, by_run) if isinstance(model, Combined) else by_run[digest(model)]
            frame = frame.set_axis(spelled_as(frame.columns, columns), axis=1)
            ids = id_index(frame.iloc[:, 0], f"the predictions of '{name}'")
            rows = positions(wanted, ids, f"the predictions of '{name}'", "Predict every row of the table.")
            found.append(finite_values(frame, columns, ids, f"'{name}'")[rows])
        if self.method == "rank" and len(table) < FEW_ROWS:
            warn(
                f"This {self.name} ranks the {len(table)} rows against each other, so its values are coarse. "
                "That suits a stub of a hidden test set; do not predict a larger set in pieces."
            )
        return self._apply(replace(table, frame=table.frame.reset_index(drop=True)), found)

    def _apply(self, table: Table, predictions: list[np.ndarray]) -> pd.DataFrame:
        return predictions_frame(
            self.table, table.id, table.frame[table.id], self._combine(table, predictions)
        )

    def _combine(self, table: Table, predictions: list[np.ndarray]) -> np.ndarray:
        """The prediction for the rows of `table`, from those of `_models`."""
        raise NotImplementedError

    def _sections(self) -> list[str | pd.DataFrame]:
        title = (
            f"{self.name.capitalize()} of {len(self.table):,} rows: held-out {as_metric(self.metric).title}"
        )
        return [
            f"{title} {self.score:.4f}",
            self.scores,
            *self._notes,
            interval_note(self.table),
            *self.caveats,
        ]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Blend(Combined):
    """Made by `blend`. `weights` are chosen on all rows, and give `.test` and `.predict`.

    `fold_weights` has a column per fold: the weights chosen without that fold, which give `.oof`
    and `.score`. `scores` sets that beside the in-sample score, the plain mean and the best member.

    >>> kit.blend([run]).weights.to_dict()
    {'tiny': 1.0}
    """

    name = "blend"

    weights: pd.Series
    fold_weights: pd.DataFrame
    _member_scores: list[float]

    @property
    def in_sample_score(self) -> float:
        """The score of `weights` on the rows that chose them, which flatters the blend."""
        return float(self.scores["score"].iloc[-3])  # The plain mean and the best member come last.

    def _combine(self, table: Table, predictions: list[np.ndarray]) -> np.ndarray:
        return combine(predictions, self.method, self.weights[list(self._models)])

    def _sections(self) -> list[str | pd.DataFrame]:
        members = pd.DataFrame({"member": self.weights.index, "score": self._member_scores})
        members = members.assign(weight=self.weights.to_numpy()).sort_values(
            ["weight", "score"], ascending=[False, not as_metric(self.metric).higher_is_better]
        )
        title, scores, *rest = super()._sections()
        return [title, scores, members, *rest]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Stack(Combined):
    """Made by `stack`. `scores` sets its held-out score beside the plain mean and the best member.

    >>> kit.stack([run], relative=False).features
    ('tiny: pred',)
    """

    name = "stack"

    _trees: Trees

    @property
    def features(self) -> tuple[str, ...]:
        """The names of the trees' inputs."""
        return tuple(self._trees.training.columns)

    def _runs(self, table: Table) -> dict[str, Model]:
        self._trees.features.check(table)
        return super()._runs(table)

    def _combine(self, table: Table, predictions: list[np.ndarray]) -> np.ndarray:
        trees = self._trees
        if (drift := np.abs(trees.held_out - self._held_out).max()) > 1e-6:
            warn(
                f"Fitted again here, the stack's out-of-fold predictions move by up to {drift:.2g}. "
                "For the very same trees, use the version of scikit-learn that made the stack."
            )
        x = trees.features.build(table, [transform(pred, self.method) for pred in predictions]).to_numpy()
        return np.mean([trees.predict(fold, x) for fold in trees.models], axis=0)


def load_ensemble(
    folder: PathLike, load_run: Callable[[Path], Model], *, runs: saving.Runs | None = None
) -> Blend | Stack:
    return saving.load(local_path("folder", folder), {"blend": Blend, "stack": Stack}, load_run, runs)
