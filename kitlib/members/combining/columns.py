"""A stack's matrix: members' scores, the table's columns, and both relative to the patient."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some
from kitlib._functions import calling, mistake
from kitlib.config.blueprint import Head
from kitlib.data.tables.cells import check_categories
from kitlib.data.tables.labels import meaning_of
from kitlib.data.tables.table import (
    FOLD,
    Table,
    case_numbers,
    case_table,
    group_keys,
    held_out_parts,
    label_matrix,
    row_weights,
    target_columns,
    task_of,
)
from kitlib.inputs.metadata import category_codes, one_hot
from kitlib.inputs.targets import Target
from kitlib.leaks.columns import INPUT, NAMES_ROWS, Column, read_columns
from kitlib.members.second_stage import Lesson

_MAX_CATEGORIES = 250

OwnFeatures = Callable[[pd.DataFrame], Any]


@dataclass(frozen=True)
class Features:
    """Which columns to use, and how. It holds JSON values only, and nothing learnt from labels."""

    scores: list[str]
    numbers: list[str]
    categories: dict[str, list[str]]
    group: str | None
    commonest: bool = False  # Before format 4, a case had the categories of the image that was listed first.
    # Columns that the user's `features` are not shown. Before format 4 there was no such reading.
    hidden: list[str] | None = None

    def check(self, table: Table) -> None:
        needed = [*self.numbers, *self.categories, *([self.group] if self.group else [])]
        if absent := [column for column in needed if column not in table.frame]:
            raise KitError(
                f"The stack needs the columns {some(absent)}, which the test table lacks. "
                "Read the test metadata with all its columns."
            )

    def cases(self, images: Table) -> Table:
        return cases_of(images) if self.commonest else case_table(images)

    def build(self, table: Table, scores: Sequence[np.ndarray]) -> pd.DataFrame:
        """The scores come first and the categories last. Unseen categories count as missing."""
        own = pd.DataFrame(np.hstack(list(scores)), columns=self.scores)
        numbers = [pd.to_numeric(table.frame[name], errors="coerce").astype(float) for name in self.numbers]
        values = pd.concat([own, *numbers], axis=1).replace([np.inf, -np.inf], np.nan)
        parts: list[pd.DataFrame | pd.Series] = [values]
        if self.group is not None:
            groups = pd.factorize(group_keys(replace(table, group=self.group)))[0]
            patient = values.groupby(groups)
            spread = patient.transform("std").where(lambda spread: spread > 1e-12)
            parts += [
                pd.Series(np.bincount(groups)[groups], name="images in the group"),
                own.groupby(groups).transform("mean").add_suffix(": group mean"),
                (own - own.groupby(groups).transform("max")).add_suffix(": below group maximum"),
                ((values - patient.transform("mean")) / spread).add_suffix(": z in group"),
            ]
        for name, known in self.categories.items():
            codes = pd.Series(category_codes(table.frame[name], known), name=name)
            parts.append(codes.where(codes >= 0))
        return pd.concat(parts, axis=1).astype("float64")


@dataclass(frozen=True, eq=False)
class StackMatrix:
    """A row for each case of `images`, or for each image if there are no cases."""

    images: Table
    scores: np.ndarray  # [member, row, column], on the scale of the stack's method.
    features: Features
    own_features: OwnFeatures | None
    for_estimator: bool  # Most estimators take neither gaps nor codes.

    @cached_property
    def table(self) -> Table:
        return self.features.cases(self.images)

    @cached_property
    def training(self) -> pd.DataFrame:
        return self._built(self.table, list(self.scores))

    @cached_property
    def folds(self) -> np.ndarray:
        return held_out_parts(self.table)

    def lesson(self, fold: int) -> Lesson:
        task = task_of(self.table)
        weights = row_weights(self.table)
        rows = np.flatnonzero((self.folds != fold) & (weights > 0))
        if not len(rows):
            raise KitError(f"No row with a weight above 0 is left to fit fold {fold} on. Weigh more rows.")
        # Only the weights' ratios count, as in a run, however the model is penalised.
        weights = weights / weights[rows].mean()
        target = Target(Head(task), label_matrix(self.table), weights, rows, rows, None)
        x = self._encoded(self.training.to_numpy()[rows])
        return Lesson(task, x, target.labels[rows], target.weights[rows], group_keys(self.table)[rows])

    def held_out_inputs(self, fold: int) -> np.ndarray:
        return self._encoded(self.training.to_numpy()[self.folds == fold])

    def new_inputs(self, images: Table, scores: Sequence[np.ndarray]) -> np.ndarray:
        built = self._built(self.features.cases(images), scores)
        if list(built) != list(self.training):
            raise KitError(
                f"Your `features` gave other columns for the test rows than for the training rows: "
                f"{some(set(built) ^ set(self.training) or ['another order'])}. Make it give the same."
            )
        return self._encoded(built.to_numpy())

    def _built(self, table: Table, scores: Sequence[np.ndarray]) -> pd.DataFrame:
        built = self.features.build(table, scores)
        if self.own_features is None:
            return built
        own = _own_columns(
            self.own_features, pd.concat([self._shown(table), built[self.features.scores]], axis=1)
        )
        numbers = built.shape[1] - len(self.features.categories)
        return pd.concat([built.iloc[:, :numbers], own, built.iloc[:, numbers:]], axis=1)

    def _shown(self, table: Table) -> pd.DataFrame:
        """What the user's `features` get of a table."""
        hidden = self.features.hidden
        shown = table.frame.drop(
            columns=[FOLD, *target_columns(self.images), *(hidden or ())], errors="ignore"
        )
        if hidden is not None and table is not self.table:
            for name in shown.columns.intersection(self.table.frame.columns):
                shown[name] = _spelled_as(shown[name], self.table.frame[name])
        return shown

    def _encoded(self, x: np.ndarray) -> np.ndarray:
        """For an estimator, a gap gets the median, and a category a column for each value."""
        if not self.for_estimator:
            return x
        numbers = x.shape[1] - len(self.features.categories)
        filled = np.where(np.isnan(x[:, :numbers]), self._medians[:numbers], x[:, :numbers])
        return np.hstack([filled, *one_hot(x[:, numbers:], self.features.categories)])

    @cached_property
    def _medians(self) -> np.ndarray:
        return self.training.apply(lambda cells: cells.dropna().median()).fillna(0).to_numpy()


def cases_of(images: Table) -> Table:
    """A row for each case, with the mean of its images' numbers and the commonest of their other cells.

    Of equally common cells it has that of the first slot, or else the first id: the rows' order has no say.
    """
    cases = case_table(images)
    if images.case is None:
        return cases
    rows = images.frame.reset_index(drop=True).sort_values([images.slot or images.id])
    numbers = pd.Series(case_numbers(images)[0])[rows.index]
    roles = {images.case, images.group, FOLD, *(target_columns(images) if images.task else [])}
    frame = cases.frame.copy()
    for name in frame.select_dtypes(exclude="number").columns.difference(list(roles - {None})):
        codes = pd.Series(pd.factorize(rows[name])[0], rows.index)
        counts = codes.groupby([numbers, codes]).transform("size").where(codes >= 0, 0)
        frame[name] = rows[name][counts.groupby(numbers).idxmax()].set_axis(frame.index)
    return replace(cases, frame=frame)


def choose_features(
    train: Table, test: Table | None, scores: list[str], columns: Sequence[str] | None, *, relative: bool
) -> tuple[Features, dict[str, str]]:
    """The features, and why each other column is left out. A column that was asked for is never dropped."""
    others = [
        name for name in train.frame if name not in (train.id, train.group, FOLD, *target_columns(train))
    ]
    found = {} if test is None else read_columns(train, test, others).columns
    if columns is None:
        wanted = [name for name in found if name != train.weight]
        left_out = {name: found[name].reason for name in wanted if found[name].use != INPUT}
    else:
        wanted = [columns] if isinstance(columns, str) else list(dict.fromkeys(columns))
        left_out = {name: reason for name in wanted if (reason := _objection(name, train, found))}
        if left_out:
            reasons = "; ".join(f"'{column}' {reason}" for column, reason in left_out.items())
            raise KitError(f"A stack cannot use these columns: {reasons}. Take them out of columns=.")
    frame = train.frame[[column for column in wanted if column not in left_out]]
    numbers = [column for column in frame.columns if pd.api.types.is_numeric_dtype(frame[column])]
    categories = {column: _commonest(frame[column]) for column in frame.columns if column not in numbers}
    group = train.group if relative else None
    if group is not None and test is not None and group not in test.frame:
        raise KitError(
            f"The test table has no '{group}' column, so features relative to the group cannot be worked out "
            "for it. Add the column, or pass relative=False."
        )
    # Text such as a file's name is no input, but the user's function may well make one of it.
    hidden = [name for name, column in found.items() if column.misleads and column.reason != NAMES_ROWS]
    return Features(scores, numbers, categories, group, commonest=True, hidden=hidden), left_out


def _objection(name: str, train: Table, found: Mapping[str, Column]) -> str | None:
    """To a column that was asked for. `found` is empty if there is no test table."""
    if name in target_columns(train):
        return "is the label"
    if name in (train.id, train.group, FOLD):
        return "identifies rows, groups or folds"
    if name not in train.frame:
        return "is not in the training table"
    if name not in found:
        return "is not known to exist at test time (pass test=<the test table>)"
    return found[name].reason if found[name].misleads else None


def _spelled_as(cells: pd.Series, training: pd.Series) -> pd.Series:
    """Each cell that names one of the training column's few categories, as that spells it."""
    if pd.api.types.infer_dtype(training) != "string" or training.nunique() > _MAX_CATEGORIES:
        return cells
    known = training.dropna().unique().tolist()
    codes = category_codes(cells, known)
    return cells.astype(object).mask(codes >= 0, np.array(known, object)[codes]).astype(training.dtype)


def _commonest(values: pd.Series) -> list[str]:
    check_categories(values)
    counts = values.dropna().astype(str).value_counts().sort_index()
    spellings = {meaning_of(name): name for name in counts.index}
    counts = counts.groupby(lambda name: spellings[meaning_of(name)]).sum()
    return sorted(counts.sort_values(ascending=False, kind="stable").index[:_MAX_CATEGORIES])


def _own_columns(features: OwnFeatures, frame: pd.DataFrame) -> pd.DataFrame:
    """What the user's function makes of the frame, as numbers. It may add them to the frame itself."""
    with calling("features"):
        found = pd.DataFrame(features(frame.copy()))
        if set(frame) <= set(found):
            found = found.drop(columns=list(frame))
        if len(found) != len(frame) or found.columns.empty:
            raise mistake("features", f"function gave the shape {found.shape} for {len(frame):,} rows")
        if set(found.index) == set(frame.index):  # It may have sorted the rows.
            found = found.loc[frame.index]
        found = found.reset_index(drop=True).rename(columns=str).astype("float64")
    return found.replace([np.inf, -np.inf], np.nan)
