"""Table columns as model inputs: category codes for embeddings, and scaled numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some
from kitlib.data.tables.cells import check_categories
from kitlib.data.tables.labels import class_positions


def column_sizes(frame: pd.DataFrame, columns: Sequence[str]) -> dict[str, int]:
    """Each column's embedding rows, or 0 for a number. All folds share them, so the step compiles once."""
    for name in columns:
        check_categories(frame[name])
    is_number = pd.api.types.is_numeric_dtype
    return {name: 0 if is_number(frame[name]) else _words(frame[name]).nunique() + 1 for name in columns}


def require_columns(frame: pd.DataFrame, columns: Sequence[str], where: str, remedy: str) -> None:
    if missing := [name for name in columns if name not in frame]:
        names = some(map(repr, missing))
        raise KitError(f"{where} has no column {names}. It has: {some(frame, 20)}. {remedy}")


@dataclass(frozen=True)
class Encoder:
    """Fitted on one fold's training rows, and stored with its weights."""

    categories: dict[str, list[str]]
    scales: dict[str, list[float]]

    @classmethod
    def fit(cls, frame: pd.DataFrame, sizes: Mapping[str, int]) -> "Encoder":
        categories = {name: sorted(_words(frame[name]).dropna().unique()) for name in sizes if sizes[name]}
        scales = {}
        for name in sizes:
            if sizes[name]:
                continue
            known = as_numbers(frame[name]).dropna().to_numpy()
            scales[name] = [float(known.mean()), float(known.std()) or 1.0] if len(known) else [0.0, 1.0]
        return cls(categories, scales)

    def encode(self, frame: pd.DataFrame) -> dict[str, np.ndarray]:
        """Code 0 is a missing or unseen category. A missing number is the mean, with a flag beside it."""
        require_columns(frame, [*self.categories, *self.scales], "The table", "It is the model's metadata.")
        inputs = {}
        if self.categories:
            codes = [category_codes(frame[name], known) + 1 for name, known in self.categories.items()]
            inputs["categories"] = np.stack(codes, axis=1).astype(np.int32)
        if self.scales:
            columns = [(as_numbers(frame[name]) - mean) / sd for name, (mean, sd) in self.scales.items()]
            scaled = np.stack(columns, axis=1)
            inputs["numbers"] = np.hstack([np.nan_to_num(scaled), np.isnan(scaled)]).astype(np.float32)
        return inputs


def category_codes(column: pd.Series, known: Sequence[str]) -> np.ndarray:
    """Each cell's place among the known categories, however it is spelled. -1 is missing or unseen."""
    codes, found = pd.factorize(_words(column))
    return np.append(class_positions(found, known), -1)[codes]


def one_hot(codes: np.ndarray, categories: Mapping[str, Sequence[str]]) -> list[np.ndarray]:
    """For each column of `category_codes`, a mask of [row, category]."""
    counts = map(len, categories.values())
    return [column[:, None] == np.arange(count) for column, count in zip(codes.T, counts, strict=True)]


def blank_inputs(sizes: Mapping[str, int]) -> dict[str, np.ndarray]:
    """Of one row whose every value is missing."""
    row = pd.DataFrame(np.nan, [0], list(sizes))
    return Encoder.fit(row, sizes).encode(row)


def as_numbers(column: pd.Series) -> pd.Series:
    numbers = pd.to_numeric(column, errors="coerce").astype("float64")
    if len(words := column[numbers.isna() & column.notna()]):
        raise KitError(
            f"The column {column.name!r} holds numbers in training, but here also "
            f"{some(map(repr, words.unique()))}. Replace those with numbers, or leave them empty."
        )
    return numbers.where(np.isfinite(numbers))


def _words(column: pd.Series) -> pd.Series:
    return column.astype(object).map(as_word, na_action="ignore").astype(object)


def as_word(value: Any) -> str:
    """A value as text. A column with gaps holds 3 as 3.0, which is the same word."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
