"""`read_table`: from a file, a DataFrame or a folder of images to a checked Table."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from kitlib._arguments import check_choice, local_path
from kitlib._errors import KitError, some, warn
from kitlib._files import PathLike
from kitlib.data.ids import bare_ids
from kitlib.data.tables.cells import MISSING, parse_number, plain, rows_of
from kitlib.data.tables.image_folders import list_images
from kitlib.data.tables.labels import POINT_ZERO, read_label_lists, read_labels
from kitlib.data.tables.parsing import read_numbered, tidy_frame
from kitlib.data.tables.table import FOLD, Table, check_cases, find_column
from kitlib.tasks.kinds import TASKS


def read_table(
    source: PathLike | pd.DataFrame,
    id: str,
    target: str | Sequence[str] | None = None,
    group: str | None = None,
    *,
    positive: object = None,
    classes: Sequence[object] | None = None,
    task: str | None = None,
    separator: str | None = None,
    case: str | None = None,
    encoding: str | None = None,
) -> Table:
    """Read a competition's table, and say what its columns are for.

    Args:
        source: A CSV, .xlsx or Parquet file, a DataFrame, or a folder of images. In a folder, the file
            names become the column `id` and the names of the subfolders the column `target`.
        id: The column that names each image. It stays text.
        target: The label column, or a list of 0/1 columns or of numeric targets. None for a test table.
        group: The column whose rows must stay in one fold, such as the patient.
        positive: The label, or list of labels, that counts as 1. All others count as 0.
        classes: Every class, in the order of the predictions, for a table that may lack some. For grades
            that are words, their order from the lowest up.
        task: "binary", "multiclass" (also from one-hot columns), "multilabel", "regression" or "ordinal". By
            default the labels decide among the first three, with a warning where that is doubtful.
        separator: What sets apart several labels in one cell, such as " ".
        case: The column by which several images are scored and submitted as one. Pass it for the test table
            too.
        encoding: The file's text encoding, such as "cp1251".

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
    roles = [id, *targets, *(name for name in (group, case) if name is not None)]
    if (
        not all(isinstance(name, str) for name in roles)
        or len({id, *targets}) <= len(targets)
        or group in targets
        or case in targets
    ):
        raise KitError(
            f"id={id!r}, target={target!r}, group={group!r} and case={case!r} must be the names of different "
            "columns."
        )
    _check_options(len(targets), positive, classes, task, separator)

    numbers = targets if task == "regression" else []
    text = [name for name in (*roles, FOLD) if name not in numbers]
    if isinstance(source, Table):
        source = source.frame
    if isinstance(source, pd.DataFrame):
        where, frame = "the DataFrame", tidy_frame(source, text, numbers)
    elif (path := local_path("source", source)).is_dir():
        where, frame = f"'{path}'", list_images(path, id, targets)
    else:
        where, frame = f"'{path}'", read_numbered(path, text_columns=text, expect=numbers, encoding=encoding)
    for name in roles:
        find_column(frame.columns, name, where)
    if frame.empty:
        raise KitError(f"There are no rows in {where}. Check the filter that made it.")

    _check_ids(frame[id], where)
    names: tuple[str, ...] = tuple(targets)
    if separator is not None:
        frame[targets[0]], names = read_label_lists(frame[targets[0]], where, separator, classes)
    elif len(targets) == 1:
        frame[targets[0]], names = read_labels(frame[targets[0]], where, positive, classes, task)
    elif targets:
        _read_columns(frame, targets, where, positive, task)
    if case is not None and frame[case].isna().any():
        raise KitError(
            f"In {where}, the case {case!r} is missing in {rows_of(frame[case], frame[case].isna())}. Fill "
            "in or remove those rows."
        )
    if group is not None and group not in (id, case):
        frame[group] = _read_groups(frame[group])
    if FOLD in frame and FOLD not in roles:
        frame[FOLD] = _read_folds(frame[FOLD], where)
    labels = tuple(targets) if len(targets) > 1 else targets[0] if targets else None
    table = Table(frame.reset_index(drop=True), id, labels, group, names, case, separator, task)
    check_cases(table)
    return table


def _check_options(targets: int, positive: object, classes: object, task: Any, separator: object) -> None:
    check_choice("task", task, (None, *TASKS))
    if (positive is not None) + (classes is not None) > bool(targets):
        raise KitError(
            "`positive` and `classes` describe the labels: pass `target`, and only one of the two."
        )
    if not targets and (task is not None or separator is not None):
        raise KitError("`task` and `separator` describe the labels: pass `target`, or leave them out.")
    if separator is not None:
        if not (isinstance(separator, str) and separator):
            raise KitError(
                f'separator={separator!r} is not valid. Give the text between labels, such as " ".'
            )
        if targets > 1 or positive is not None or task not in (None, "multilabel"):
            raise KitError(
                "`separator` splits one `target` column into several labels. Pass a single column, and no "
                "`positive` or other `task`."
            )
    elif task == "multilabel" and targets == 1:
        raise KitError('task="multilabel" needs a list of 0/1 columns as `target`, or a `separator`.')
    elif targets > 1 and (task in ("binary", "ordinal") or classes is not None):
        raise KitError(
            f"{'`classes`' if classes is not None else f'task={task!r}'} takes a single `target` column. "
            'Several are one-hot classes (task="multiclass"), labels or a regression.'
        )
    elif positive is not None and task not in (None, "binary", "multilabel"):
        raise KitError(
            f"`positive` makes labels of 0 and 1, which task={task!r} has not. Pass one of the two."
        )
    elif classes is not None and task in ("binary", "regression"):
        raise KitError(f"task={task!r} takes no `classes`. Leave them out; for two classes, pass `positive`.")


def _read_columns(
    frame: pd.DataFrame, targets: list[str], where: str, positive: object, task: str | None
) -> None:
    for column in targets:
        own = task if task == "regression" else None
        frame[column], names = read_labels(frame[column], where, positive, None, own)
        if len(names) > 2:
            raise KitError(
                f"In {where}, column {column!r} holds {some(names)}. Each of several labels must be 0 or 1. "
                'For numbers, pass task="regression".'
            )
    totals = frame[targets].sum(axis=1)
    if task == "multiclass" and (odd := (totals - 1).abs() > 0.02).any():
        raise KitError(
            f"In {where}, one-hot columns must add up to 1, unlike {rows_of(totals, odd)}. Correct those "
            'rows, add the missing class to `target`, or pass task="multilabel".'
        )
    if task is None and (totals == 1).all():
        warn(
            f"In {where}, each row has exactly one of {some(targets)}, but they were read as separate "
            'labels. Pass task="multiclass" if they are one-hot classes, or task="multilabel" to confirm.'
        )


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
    return cells.map({cell: POINT_ZERO.sub(r"\1", plain(cell)) for cell in known})


def _read_folds(cells: pd.Series, where: str) -> pd.Series:
    folds = cells.map({cell: parse_number(cell) for cell in cells.dropna().unique()}).astype("float64")
    valid = folds.between(-1, 2**31 - 1) & (folds % 1 == 0)
    if not valid.all():
        raise KitError(
            f"In {where}, column 'fold' has no fold number in {rows_of(cells, ~valid)}. "
            "Use 0, 1, 2, ..., or -1 for rows that are only trained on; or rename the column."
        )
    return folds.astype("int64")
