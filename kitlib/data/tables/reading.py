"""`read_table`: from a file, a DataFrame or a folder of images to a checked Table."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from kitlib._arguments import check_choice, local_path
from kitlib._errors import KitError, some
from kitlib._files import PathLike
from kitlib.data.ids import bare_ids
from kitlib.data.tables.cells import MISSING, SUMMARY, parse_number, plain, rows_of
from kitlib.data.tables.image_folders import list_images
from kitlib.data.tables.labels import POINT_ZERO, holds_lists, read_label_lists, read_labels
from kitlib.data.tables.parsing import read_numbered, tidy_frame
from kitlib.data.tables.table import FOLD, Table, check_cases, check_slots, find_column, row_weights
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
    slot: str | None = None,
    weight: str | None = None,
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
            that are words, their order from the lowest up. NA or None is a class if it is listed.
        task: "binary", "multiclass" (also from columns that are one-hot, shares or counts of votes),
            "multilabel", "regression" or "ordinal". By default the labels decide among the first three, and a
            doubtful column is refused.
        separator: What sets apart several labels in one cell, such as " ". Lists need none.
        case: The column by which several images are scored and submitted as one. Pass it for the test table
            too.
        encoding: The file's text encoding, such as "cp1251".
        slot: The column that says which of a case's images a row is, such as its view. It needs `case`. Pass
            it for the test table too.
        weight: The column of each row's weight in the loss. Scores count all rows alike.

    Returns:
        The Table, whose `.frame` holds every column.

    >>> frame = pd.DataFrame({"image": ["007", "008"], "dx": ["nevus", "melanoma"]})
    >>> table = read_table(frame, id="image", target="dx", positive="melanoma")
    >>> table.ids.tolist(), table.frame["dx"].tolist(), table.task
    (['007', '008'], [0, 1], 'binary')
    """
    several = isinstance(target, list | tuple | pd.Index)
    targets: list[Any] = [] if target is None else list(target) if several else [target]
    roles = [id, *targets, *(name for name in (group, case, slot, weight) if name is not None)]
    named = all(isinstance(name, str) for name in roles)
    if not named or len({id, *targets}) <= len(targets) or group in targets or case in targets:
        given = f"id={id!r}, target={target!r}, group={group!r} and case={case!r}"
        raise KitError(f"{given} must be the names of different columns.")
    _check_options(len(targets), positive, classes, task, separator)
    if slot is not None and case is None:
        raise KitError("`slot` says which of a case's images a row is. Name the case's column with case=.")
    if any(roles.count(name) > 1 for name in (slot, weight)):
        raise KitError(f"{slot=} and {weight=} must be columns of their own. Copy the column.")

    numbers = [*(targets if task == "regression" else []), *filter(None, [weight])]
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
    last = frame[id].iloc[-1]
    if SUMMARY.fullmatch(last) and (isinstance(source, pd.DataFrame) or not path.is_dir()):
        raise KitError(
            f"In {where}, the last row, {last!r}, seems to sum up the others. Remove it. If it is an image, "
            "add its file's extension."
        )
    names: tuple[str, ...] = tuple(targets)
    if len(targets) == 1 and task in (None, "multilabel") and positive is None:
        separator = separator or ("|" if holds_lists(frame[targets[0]]) else None)
        if task and not separator:
            raise KitError('task="multilabel" needs a list of 0/1 columns as `target`, or a `separator`.')
    if separator is not None:
        frame[targets[0]], names = read_label_lists(frame[targets[0]], where, separator, classes)
    elif len(targets) == 1:
        frame[targets[0]], names = read_labels(frame[targets[0]], where, positive, classes, task)
    elif targets:
        task = _read_columns(frame, targets, where, positive, task)
    if case is not None:
        _check_filled(frame[case], "case", where)
    if slot is not None:
        frame[slot] = _read_groups(frame[slot])
        _check_filled(frame[slot], "slot", where)
    if group is not None and group not in (id, case):
        frame[group] = _read_groups(frame[group])
    if FOLD in frame and FOLD not in roles:
        frame[FOLD] = _read_folds(frame[FOLD], where)
    labels = tuple(targets) if len(targets) > 1 else targets[0] if targets else None
    table = Table(frame.reset_index(drop=True), id, labels, group, names, case, separator, task, slot, weight)
    check_cases(table)
    check_slots(table)
    row_weights(table)
    return table


def _check_options(targets: int, positive: object, classes: object, task: Any, separator: object) -> None:
    check_choice("task", task, (None, *TASKS))
    if (positive is not None) + (classes is not None) > bool(targets):
        raise KitError("`positive` and `classes` describe the labels: pass `target`, and only one of them.")
    if not targets and (task is not None or separator is not None):
        raise KitError("`task` and `separator` describe the labels: pass `target`, or leave them out.")
    if separator is not None:
        if not (isinstance(separator, str) and separator):
            raise KitError(f'separator={separator!r} is not valid. Give the text between labels, as in " ".')
        if targets > 1 or positive is not None or task not in (None, "multilabel"):
            raise KitError(
                "`separator` splits one `target` column into several labels. Pass a single column, and no "
                "`positive` or other `task`."
            )
    elif task == "multilabel" and targets == 1 and positive is not None:
        raise KitError('task="multilabel" needs a list of 0/1 columns as `target`, or a `separator`.')
    elif targets > 1 and (task in ("binary", "ordinal") or classes is not None):
        raise KitError(
            f"{'`classes`' if classes is not None else f'task={task!r}'} takes a single `target` column. "
            'Several are one-hot classes (task="multiclass"), labels or a regression.'
        )
    elif positive is not None and task not in (None, "binary", "multilabel"):
        raise KitError(f"`positive` makes labels of 0 and 1, which {task=} has not. Pass one of the two.")
    elif classes is not None and task in ("binary", "regression"):
        raise KitError(f"task={task!r} takes no `classes`. Leave them out; for two classes, pass `positive`.")


def _read_columns(
    frame: pd.DataFrame, targets: list[str], where: str, positive: object, task: str | None
) -> str | None:
    """Gives the task: where every row adds up to 1, the columns are the classes of one target."""
    if task == "multiclass" and _holds_votes(frame[targets], where):
        votes = frame[targets].map(parse_number)
        frame[targets] = votes.div(votes.sum(axis=1), axis=0)
        return task
    for column in targets:
        own = task if task == "regression" else None
        frame[column], names = read_labels(frame[column], where, positive, None, own)
        if len(names) > 2:
            raise KitError(
                f"In {where}, column {column!r} holds {some(names)}. Each of several labels must be 0 or 1. "
                'For counts of votes, pass task="multiclass", and for amounts task="regression".'
            )
    totals = frame[targets].sum(axis=1)
    odd = (totals - 1).abs() > 0.02
    if task == "multiclass" and odd.any():
        raise KitError(
            f"In {where}, one-hot columns must add up to 1, unlike {rows_of(totals, odd)}. Correct those "
            'rows, remove any with no votes, add the missing class to `target`, or pass task="multilabel".'
        )
    return "multiclass" if task is None and not odd.any() else task


def _holds_votes(cells: pd.DataFrame, where: str) -> bool:
    numbers = cells.map(parse_number, na_action="ignore").astype("float64")
    if numbers.isna().any(axis=None) or not ((numbers > 1) & (numbers % 1 == 0)).any(axis=None):
        return False
    for name, column in numbers.items():
        if rows := rows_of(cells[name], (column < 0) | (column % 1 != 0)):
            raise KitError(
                f"In {where}, column {name!r} has no count of votes in {rows}. Give whole numbers from 0 up, "
                "or shares that add up to 1."
            )
    totals = numbers.sum(axis=1)
    if rows := rows_of(totals, totals == 0):
        raise KitError(f"In {where}, there are no votes in {rows}. Remove those rows.")
    return True


def _check_filled(cells: pd.Series, role: str, where: str) -> None:
    if rows := rows_of(cells, cells.isna()):
        remedy = "Fill in or remove those rows."
        raise KitError(f"In {where}, the {role} {cells.name!r} is missing in {rows}. {remedy}")


def _check_ids(ids: pd.Series, where: str) -> None:
    _check_filled(ids, "id", where)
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
