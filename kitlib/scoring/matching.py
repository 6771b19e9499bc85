"""Pairing rows by id, never by position."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some
from kitlib.data.ids import bare_ids


def id_index(ids: Iterable[object], name: str) -> pd.Index:
    """The ids in the form that they are matched in. Blank and repeated ones are refused."""
    given = pd.Series(list(ids), dtype=object)
    if given.empty:
        raise KitError(f"There are no rows in {name}. Check that it is the right file, and complete.")
    if given.isna().any():
        raise KitError(f"{given.isna().sum():,} rows of {name} have no id. Fill them in, or remove the rows.")
    index = pd.Index(bare_ids(map(str, given)), dtype=object)
    if not index.is_unique:
        raise KitError(
            f"Ids repeat in {name}: {some(index[index.duplicated()].unique())}. Keep one row each."
        )
    return index


def positions(wanted: pd.Index, held: pd.Index, name: str, remedy: str) -> np.ndarray:
    """Where each wanted id is among those that `name` holds."""
    found = held.get_indexer(wanted)
    if len(missing := wanted[found < 0]):
        raise KitError(
            f"{len(missing):,} of {len(wanted):,} ids are missing from {name}: {some(missing)}. {remedy}"
        )
    return found


def finite_values(frame: pd.DataFrame, columns: list[str], ids: pd.Index, name: str) -> np.ndarray:
    """These columns as a float64 matrix. Text, NaN and infinity are refused."""
    if absent := [column for column in columns if column not in frame]:
        raise KitError(f"There is no column {some(absent)} in {name}, only {some(frame.columns, 12)}.")
    if repeated := [column for column in columns if list(frame.columns).count(column) > 1]:
        raise KitError(f"Several columns of {name} are named {some(repeated)}. Keep one of each.")
    values = np.column_stack(
        [
            pd.to_numeric(frame[column], errors="coerce").to_numpy("float64", na_value=np.nan)
            for column in columns
        ]
    )
    if len(bad := ids[~np.isfinite(values).all(axis=1)]):
        raise KitError(
            f"{len(bad):,} rows of {name} hold NaN, infinity or text in {some(columns)}: {some(bad)}. "
            "Every row needs a finite number."
        )
    return values


def pred_columns_in(frame: pd.DataFrame) -> list[str]:
    if "pred" in frame:
        return ["pred"]
    return [column for column in frame.columns if str(column).startswith("pred_")]
