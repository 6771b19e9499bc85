"""`read_table`: from a file, a DataFrame or a folder of images to a checked Table."""

import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from kitlib._arguments import local_path
from kitlib._errors import KitError, some
from kitlib._files import PathLike
from kitlib.data.ids import bare_ids
from kitlib.data.tables.cells import MISSING, parse_number, plain, rows_of
from kitlib.data.tables.image_folders import list_images
from kitlib.data.tables.labels import read_labels
from kitlib.data.tables.parsing import read_numbered, tidy_frame
from kitlib.data.tables.table import FOLD, Table, find_column

_POINT_ZERO = re.compile(r"^(-?\d+)[.,]0$")


def read_table(
    source: PathLike | pd.DataFrame,
    id: str,
    target: str | Sequence[str] | None = None,
    group: str | None = None,
    *,
    positive: object = None,
    classes: Sequence[object] | None = None,
) -> Table:
    """Read a competition's table, and say what its columns are for.

    Args:
        source: A CSV, .xlsx or Parquet file, a DataFrame, or a folder of images. In a folder, the file
            names become the column `id` and the names of the subfolders the column `target`.
        id: The column that names each image. It stays text.
        target: The label column, or a list of 0/1 columns for several labels. None for a test table.
        group: The column whose rows must stay in one fold, such as the patient.
        positive: The label, or list of labels, that counts as 1. All others count as 0.
        classes: Every class, in the order of the predictions, for a table that may lack some.

    Returns:
        The Table, whose `.frame` holds every column.

    >>> frame = pd.DataFrame({"image": ["007", "008"], "dx": ["nevus", "melanoma"]})
    >>> table = read_table(frame, id="image", target="dx", positive="melanoma")
    >>> table.ids.tolist(), table.frame["dx"].tolist(), table.task
    (['007', '008'], [0, 1], 'binary')
    """
    targets: list[Any] = (
        [] if target is None else list(target) if isinstance(target, list | tuple | pd.Index) else [target]
    )
    roles = [id, *targets, *([] if group is None else [group])]
    if (
        not all(isinstance(name, str) for name in roles)
        or len({id, *targets}) <= len(targets)
        or group in targets
    ):
        raise KitError(
            f"id={id!r}, target={target!r} and group={group!r} must be the names of different columns."
        )
    if (positive is not None) + (classes is not None) > bool(targets):
        raise KitError(
            "`positive` and `classes` describe the labels: pass `target`, and only one of the two."
        )

    text = [*roles, FOLD]
    if isinstance(source, Table):
        source = source.frame
    if isinstance(source, pd.DataFrame):
        where, frame = "the DataFrame", tidy_frame(source, text, ())
    elif (path := local_path("source", source)).is_dir():
        where, frame = f"'{path}'", list_images(path, id, targets)
    else:
        where, frame = f"'{path}'", read_numbered(path, text_columns=text, expect=())
    for name in roles:
        find_column(frame.columns, name, where)
    if frame.empty:
        raise KitError(f"There are no rows in {where}. Check the filter that made it.")

    _check_ids(frame[id], where)
    names: tuple[str, ...] = ()
    for column in targets:
        frame[column], names = read_labels(frame[column], where, positive, classes)
        if len(targets) > 1 and len(names) > 2:
            raise KitError(
                f"In {where}, column {column!r} holds {some(names)}. Each of several labels must be 0 or 1."
            )
    if group is not None and group != id:
        frame[group] = _read_groups(frame[group])
    if FOLD in frame and FOLD not in roles:
        frame[FOLD] = _read_folds(frame[FOLD], where)
    frame = frame.reset_index(drop=True)
    if len(targets) > 1:
        return Table(frame, id, tuple(targets), group, tuple(targets))
    return Table(frame, id, targets[0] if targets else None, group, names)


def _check_ids(ids: pd.Series, where: str) -> None:
    if ids.isna().any():
        raise KitError(
            f"In {where}, the id {ids.name!r} is missing in {rows_of(ids, ids.isna())}. Fill in or remove "
            "those rows."
        )
    bare = pd.Series(bare_ids(ids.tolist()), index=ids.index, dtype=object)
    if not bare.is_unique:
        repeated = ids[bare[bare.duplicated(keep=False)].sort_values(kind="stable").index]
        raise KitError(
            f"In {where}, column {ids.name!r} has duplicate ids: {rows_of(repeated, repeated.notna())}. "
            "Keep one row for each image."
        )


def _read_groups(cells: pd.Series) -> pd.Series:
    """pandas saves whole numbers as 7.0 once a column has a gap, and that is still patient 7."""
    known = (cell for cell in cells.dropna().unique().tolist() if cell not in MISSING)
    return cells.map({cell: _POINT_ZERO.sub(r"\1", plain(cell)) for cell in known})


def _read_folds(cells: pd.Series, where: str) -> pd.Series:
    folds = cells.map({cell: parse_number(cell) for cell in cells.dropna().unique()}).astype("float64")
    valid = folds.between(-1, 2**31 - 1) & (folds % 1 == 0)
    if not valid.all():
        raise KitError(
            f"In {where}, column 'fold' has no fold number in {rows_of(cells, ~valid)}. "
            "Use 0, 1, 2, ..., or -1 for rows that are only trained on; or rename the column."
        )
    return folds.astype("int64")
