"""`Blend`, `Stack` and `Thresholds`: they score, predict, save and serve as members, as a run does."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from kitlib._arguments import local_path
from kitlib._display import Report
from kitlib._errors import KitError, warn
from kitlib._files import PathLike
from kitlib.data.records.records import Records, table_of_source
from kitlib.data.tables.table import FOLD, Table, case_numbers, case_table, target_columns, task_of
from kitlib.scoring.combining import saving
from kitlib.scoring.combining.trees import Trees
from kitlib.scoring.ensemble import combine, transform
from kitlib.scoring.intervals import interval_note
from kitlib.scoring.matching import id_index, values_for
from kitlib.scoring.members import digest
from kitlib.scoring.predictions import DERIVED, Output, Scale, on_scale, scale_of, source_of
from kitlib.tasks.formulas import are_probabilities
from kitlib.tasks.kinds import Ordinal
from kitlib.tasks.metrics import Metric, as_metric

FEW_ROWS = 20
LEAST = 1e-12  # The least probability that a class counts with, so that a ratio to it is defined.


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
    _source: np.ndarray | None = None  # The probabilities or amounts behind held-out ranks or labels.
    _models: dict[str, Any]  # The members that predictions are made from; None for files.
    _checksums: dict[str, str]  # Of those that are runs, as they were when this was made.
    _takes: tuple[Scale, ...]  # The scales that it takes from members, beside probabilities and amounts.
    _notes: tuple[str, ...]

    @property
    def score(self) -> float:
        """The held-out score: each fold is predicted by what was fitted on the other folds."""
        return float(self.scores["score"].iloc[0])

    @property
    def oof(self) -> pd.DataFrame:
        """The held-out predictions behind `score`. Each image of a case has the case's prediction."""
        labels = self.table.frame[[self.table.id, *target_columns(self.table)]]
        rows = case_numbers(self.table)[0]
        pred = pd.DataFrame(self._held_out[rows], columns=task_of(self.table).columns)
        frame = pd.concat([labels, pred, self.table.frame[FOLD]], axis=1)
        return self._output().attach(frame, None if self._source is None else self._source[rows])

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
        """Store this for `load_blend`. Runs are referred to, and probes are stored whole.

        Args:
            folder: Where to store it.

        Returns:
            That folder.

        >>> kit.blend([run]).save("final").name
        'final'
        """
        return saving.save(self, local_path("folder", folder))

    def _output(self, *inputs: pd.DataFrame) -> Output:
        """Of the held-out predictions, or of those that are made from `inputs`."""
        return Output.of(self.table, as_metric(self.metric))

    def _runs(self, table: Table) -> dict[tuple[str, str], Any]:
        """The runs to predict `table` with, each once even if a stack among the members uses it too."""
        runs: dict[tuple[str, str], Any] = {}
        for name, model in self._models.items():
            if objection := self._objection(name, model):
                raise KitError(f"This {self.name} cannot predict new images: '{name}' {objection}.")
            runs |= model._runs(table) if isinstance(model, Combined) else {_key(model): model}
        return runs

    def _objection(self, name: str, model: Any) -> str | None:
        if model is None:
            return f"came as files, with no model. Use its .test, or make a {self.name} of runs alone"
        if name in self._checksums and model.checksum != self._checksums[name]:
            return f"has other weights or settings than it had. Make the {self.name} again"
        if not id_index(self.table.ids, name).isin(id_index(model.table.ids, name)).all():
            return (
                "saw only some images of each case, and which new ones it should see is not known. Predict "
                "those with it, and pass (run.oof, its predictions) as the member, with table="
            )
        return None

    def _predict(self, table: Table, by_run: dict[tuple[str, str], pd.DataFrame]) -> pd.DataFrame:
        frames = {
            name: model._predict(table, by_run) if isinstance(model, Combined) else by_run[_key(model)]
            for name, model in self._models.items()
        }
        if self.method == "rank" and len(table) < FEW_ROWS:
            warn(
                f"This {self.name} ranks the {len(table)} rows against each other, so its values are coarse. "
                "That suits a stub of a hidden test set; do not predict a larger set in pieces."
            )
        return self._apply(replace(table, frame=table.frame.reset_index(drop=True)), frames)

    def _apply(self, table: Table, frames: dict[str, Any]) -> pd.DataFrame:
        """The prediction for the rows of `table`, from those of `_models`."""
        wanted, columns = id_index(table.ids, "the table"), task_of(self.table).columns
        names = [f"the predictions of '{name}'" for name in self._models]

        def values(inputs: list[pd.DataFrame]) -> list[np.ndarray]:
            return [values_for(wanted, one, columns, name) for one, name in zip(inputs, names, strict=True)]

        inputs = [on_scale(frames[name], f"'{name}'", *self._takes) for name in self._models]
        output, source = self._output(*inputs), None
        if output.scale in DERIVED:
            sources = list(map(source_of, inputs))
            source = None if any(one is None for one in sources) else self._behind(values(sources))
        return output.frame(table.id, table.frame[table.id], self._combine(table, values(inputs)), source)

    def _behind(self, sources: list[np.ndarray]) -> np.ndarray | None:
        """The source of its ranks or labels, from the members' probabilities or amounts."""
        return sources[0]

    def _combine(self, table: Table, predictions: list[np.ndarray]) -> np.ndarray:
        raise NotImplementedError

    def _sections(self) -> list[str | pd.DataFrame]:
        title = f"{self.name.capitalize()} of {len(self.table):,} rows"
        score = f"held-out {as_metric(self.metric).title} {self.score:.4f}"
        notes = [*self._notes, interval_note(self.table), *self.caveats]
        return [f"{title}: {score}", self.scores, *self._details(), *notes]

    def _details(self) -> list[pd.DataFrame]:
        return []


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

    def _behind(self, sources: list[np.ndarray]) -> np.ndarray | None:
        weights = self.weights[list(self._models)]
        return combine(sources, "mean", weights) if are_probabilities(sources) else None

    def _output(self, *inputs: pd.DataFrame) -> Output:
        # Formats 1 and 2 let a member's ranks into a mean, which is then no probability either.
        nested = [one._output().scale for one in self._models.values() if isinstance(one, Combined)]
        ranked = "rank" in self._takes and "rank" in (map(scale_of, inputs) if inputs else nested)
        return Output.of(self.table, as_metric(self.metric), "rank" if ranked else self.method)

    def _details(self) -> list[pd.DataFrame]:
        members = pd.DataFrame({"member": self.weights.index, "score": self._member_scores})
        members["weight"] = self.weights.to_numpy()
        lower_is_better = not as_metric(self.metric).higher_is_better
        return [members.sort_values(["weight", "score"], ascending=[False, lower_is_better])]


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

    def _runs(self, table: Table) -> dict[tuple[str, str], Any]:
        self._trees.features.check(table)
        return super()._runs(table)

    def _combine(self, table: Table, predictions: list[np.ndarray]) -> np.ndarray:
        trees = self._trees
        if (drift := np.abs(trees.held_out - self._held_out).max()) > 1e-6:
            raise KitError(
                "This stack was saved without its trees, and this scikit-learn grows others: its predictions "
                f"move by up to {drift:.2g}. Use its .test, make the stack again, or load and save it once "
                "under the version of scikit-learn that made it."
            )
        x = trees.matrix(table, [transform(pred, self.method) for pred in predictions])
        return np.mean([trees.predict(fold, x) for fold in trees.models], axis=0)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Thresholds(Combined):
    """Made by `tune_thresholds`: a member whose predictions are labels.

    A prediction above a threshold gets the label that indexes it. Of several classes, a row gets the one
    whose probability is the greatest multiple of its threshold.

    `thresholds` are chosen on all rows, and give `.test`, `.predict` and `.in_sample_score`.
    `fold_thresholds` has a column per fold: those chosen without that fold, which give `.oof` and `.score`.
    """

    name = "tuned member"

    thresholds: pd.Series
    fold_thresholds: pd.DataFrame

    @property
    def in_sample_score(self) -> float:
        """The score of `thresholds` on the rows that chose them, which flatters."""
        return float(self.scores["score"].iloc[1])

    def _output(self, *inputs: pd.DataFrame) -> Output:
        return Output.of(self.table, as_metric(self.metric), "label")

    def _combine(self, table: Table, predictions: list[np.ndarray]) -> np.ndarray:
        labels = cut(self._output(), predictions[0], self.thresholds.to_numpy())
        return labels.astype("int64") if (labels % 1 == 0).all() else labels

    def _details(self) -> list[pd.DataFrame]:
        return [self.thresholds.rename_axis("label").reset_index()]


def cut(output: Output, pred: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Labels in the shape of `pred`: grades, or 0 and 1."""
    if isinstance(output.task, Ordinal):
        return output.task.grades[np.searchsorted(thresholds, pred)]
    if output.task.exclusive:
        return output.task.decisions(pred.clip(LEAST) / thresholds).astype("float64")
    return output.labelled(pred > thresholds, pred).astype("float64")


def load_ensemble(
    folder: PathLike,
    load_run: Any,
    *,
    runs: saving.Runs | None = None,
    probe: type | None = None,
    estimator: Any = None,
    features: Any = None,
) -> Any:
    """`load_run` and the class `probe` come from packages above this one."""
    kinds = {"probe": probe} | {kind.name: kind for kind in (Blend, Stack, Thresholds)}
    parts = {"estimator": estimator, "features": features}
    return saving.load(local_path("folder", folder), kinds, load_run, runs, parts)


def _key(run: Any) -> tuple[str, str]:
    return digest(run), run.checksum
