"""Pairing rows by id and columns by name, never by position."""

import re
import warnings
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some
from kitlib._files import PathLike
from kitlib.data.ids import bare_ids
from kitlib.data.tables.labels import meaning_of
from kitlib.data.tables.parsing import read_frame, tidy_frame
from kitlib.data.tables.table import column_key

_PRED = re.compile(r"^pred(?=_|$)", re.IGNORECASE)


def id_index(ids: Iterable[object], name: str) -> pd.Index:
    """The ids in the form that they are matched in. Blank and repeated ones are refused."""
    given = pd.Series(list(ids), dtype=object)
    if given.empty:
        raise KitError(f"There are no rows in {name}. Check that it is the right file, and complete.")
    if given.isna().any():
        raise KitError(f"{given.isna().sum():,} rows of {name} have no id. Fill them in, or remove the rows.")
    index = pd.Index(bare_ids(map(str, given)), dtype=object)
    if not index.is_unique:
        raise KitError(f"Ids repeat in {name}: {some(index[index.duplicated()].unique())}. Keep one of each.")
    return index


def positions(wanted: pd.Index, held: pd.Index, name: str, remedy: str) -> np.ndarray:
    """Where each wanted id is among those that `name` holds."""
    found = held.get_indexer(wanted)
    missing = wanted[found < 0]
    if len(missing):
        count = f"{len(missing):,} of {len(wanted):,}"
        raise KitError(f"{count} ids are missing from {name}: {some(missing)}. {remedy}")
    return found


def finite_values(frame: pd.DataFrame, columns: list[str], ids: pd.Index, name: str) -> np.ndarray:
    """These columns as a float64 matrix. Text, NaN and infinity are refused."""
    if absent := [column for column in columns if column not in frame]:
        raise KitError(f"There is no column {some(absent)} in {name}, only {some(frame.columns, 12)}.")
    if repeated := sorted(set(frame.columns[frame.columns.duplicated()]).intersection(columns)):
        raise KitError(f"Several columns of {name} are named {some(repeated)}. Keep one of each.")
    cells = frame[columns]
    if any(dtype.kind not in "biuf" for dtype in cells.dtypes):
        cells = cells.apply(pd.to_numeric, errors="coerce")
    values = cells.astype("float64").to_numpy().copy()
    bad = ids[~np.isfinite(values).all(axis=1)]
    if len(bad):
        raise KitError(
            f"{len(bad):,} rows of {name} hold NaN, infinity or text in {some(columns)}: {some(bad)}. "
            "Every row needs a finite number."
        )
    return values


def values_for(wanted: pd.Index, frame: pd.DataFrame, columns: list[str], name: str) -> np.ndarray:
    """The predictions for the wanted ids, from a frame whose first column is its id."""
    ids = id_index(frame.iloc[:, 0], name)
    rows = positions(wanted, ids, name, "All members must predict every row of the same test set.")
    respelled = frame.set_axis(spelled_as(frame.columns, columns), axis=1)
    return finite_values(respelled, columns, ids, name)[rows]


def pred_columns_in(frame: pd.DataFrame) -> list[str]:
    columns = [column for column in frame.columns if _PRED.match(str(column))]
    return [column for column in columns if len(column) == len("pred")] or columns


def class_of(column: str) -> str:
    """The name in a column `pred_<name>`."""
    return column[len("pred_") :] if column[: len("pred_")].lower() == "pred_" else column


def spelled_as(names: Iterable[str], wanted: Sequence[str]) -> list[str]:
    """The names, with each that is another spelling of a wanted one, as a header or a class, replaced."""
    names = list(names)
    exact = set(wanted)
    free = {_name_key(name): name for name in exact.difference(names)}
    return [name if name in exact else free.pop(_name_key(name), name) for name in names]


def _name_key(name: object) -> tuple[bool, object]:
    key = column_key(name)
    return key.startswith("pred_"), meaning_of(class_of(key))


def peek(source: PathLike | pd.DataFrame, expect: Sequence[str], encoding: str | None = None) -> pd.DataFrame:
    """A first reading, to learn the columns from. It is silent, since `read_columns` gives the warnings."""
    with warnings.catch_warnings(action="ignore"):
        return read_columns(source, (), expect, encoding)


def read_columns(
    source: PathLike | pd.DataFrame, text: Sequence[str], expect: Sequence[str], encoding: str | None = None
) -> pd.DataFrame:
    """A file or a DataFrame, by the rules of `read_table`."""
    if not isinstance(source, pd.DataFrame):
        return read_frame(source, text_columns=text, expect=expect, encoding=encoding)
    if source.columns.has_duplicates:
        repeated = some(source.columns[source.columns.duplicated()].unique())
        raise KitError(f"Several columns are named {repeated}. Keep one of each.")
    return tidy_frame(source, text, expect)
