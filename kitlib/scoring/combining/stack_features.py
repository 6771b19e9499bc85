"""A stack's inputs: members' scores, table columns, and both relative to the same patient's other images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some
from kitlib.data.tables.table import FOLD, Table, group_keys, target_columns

_MAX_CATEGORIES = 250  # scikit-learn's trees take 255.
_STUB_ROWS = 20


@dataclass(frozen=True)
class Features:
    """Which columns to use, and how. It holds JSON values only, and nothing learnt from labels."""

    scores: list[str]
    numbers: list[str]
    categories: dict[str, list[str]]
    group: str | None

    def check(self, table: Table) -> None:
        needed = [*self.numbers, *self.categories, *([self.group] if self.group else [])]
        if absent := [column for column in needed if column not in table.frame]:
            raise KitError(
                f"The stack needs the columns {some(absent)}, which the test table lacks. "
                "Read the test metadata with all its columns."
            )

    def build(self, table: Table, scores: Sequence[np.ndarray]) -> pd.DataFrame:
        """The scores come first and the categories last. Unseen categories count as missing."""
        own = pd.DataFrame(np.hstack(list(scores)), columns=self.scores)
        numbers = [
            pd.to_numeric(table.frame[name], errors="coerce").astype("float64") for name in self.numbers
        ]
        values = pd.concat([own, *numbers], axis=1).replace([np.inf, -np.inf], np.nan)
        parts: list[pd.DataFrame | pd.Series] = [values]
        if self.group is not None:
            groups = pd.factorize(group_keys(replace(table, group=self.group)))[0]
            patient = values.groupby(groups)
            spread = patient.transform("std")
            parts += [
                pd.Series(np.bincount(groups)[groups], name="images in the group"),
                own.groupby(groups).transform("mean").add_suffix(": group mean"),
                (own - own.groupby(groups).transform("max")).add_suffix(": below group maximum"),
                ((values - patient.transform("mean")) / spread.where(spread > 1e-12)).add_suffix(
                    ": z in group"
                ),
            ]
        for name, known in self.categories.items():
            codes = {value: code for code, value in enumerate(known)}
            parts.append(table.frame[name].dropna().astype(str).map(codes).reindex(own.index))
        return pd.concat(parts, axis=1).astype("float64")


def choose_features(
    train: Table, test: Table | None, scores: list[str], columns: Sequence[str] | None, *, relative: bool
) -> tuple[Features, dict[str, str]]:
    """The features, and why each other column is left out. A column that was asked for is never dropped."""
    if columns is None:
        roles = [train.id, train.group, FOLD, *target_columns(train)]
        wanted = [column for column in train.frame.columns if column not in roles and test is not None]
    else:
        wanted = [columns] if isinstance(columns, str) else list(dict.fromkeys(columns))
    left_out = {column: reason for column in wanted if (reason := _objection(column, train, test))}
    if columns is not None and left_out:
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
    return Features(scores, numbers, categories, group), left_out


def _objection(column: str, train: Table, test: Table | None) -> str | None:
    if column in target_columns(train):
        return "is the label"
    if column in (train.id, train.group, FOLD):
        return "identifies rows, groups or folds"
    if column not in train.frame:
        return "is not in the training table"
    if test is None:
        return "is not known to exist at test time (pass test=<the test table>)"
    if column not in test.frame or (len(test) >= _STUB_ROWS and test.frame[column].isna().all()):
        return "exists in training only"
    values = train.frame[column]
    distinct = values.nunique(dropna=False)
    if not pd.api.types.is_numeric_dtype(values) and distinct > max(len(values) / 2, _STUB_ROWS):
        return "is text that differs from row to row"
    if 1 < distinct <= len(values) / 10:
        labels = train.frame[target_columns(train)].groupby(pd.factorize(values)[0]).nunique()
        if ((labels == 1).all() & (train.frame[target_columns(train)].nunique() > 1)).any():
            return "gives the label away"
    return None


def _commonest(values: pd.Series) -> list[str]:
    counts = values.dropna().astype(str).value_counts().sort_index()
    return sorted(counts.sort_values(ascending=False, kind="stable").index[:_MAX_CATEGORIES])
