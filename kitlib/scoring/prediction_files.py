"""Somebody's out-of-fold and submission files, read by the rules of `read_table`."""

import os
from dataclasses import replace

import pandas as pd

from kitlib._arguments import local_path
from kitlib._errors import KitError, some
from kitlib._files import PathLike
from kitlib.data.tables.labels import PAIRS, class_positions, meaning_of, read_label_lists, read_labels
from kitlib.data.tables.table import FOLD, Table, column_key, label_matrix, target_columns, task_of
from kitlib.scoring.matching import class_of, peek, pred_columns_in, read_columns, spelled_as
from kitlib.tasks.metrics import Metric, formula_of

_USUAL_LABELS = ("target", "label")


def read_oof(
    file: PathLike | pd.DataFrame, name: str, ids: list[str], known: Table | None, metric: Metric | None
) -> tuple[Table, pd.DataFrame]:
    """The file's ids with its labels, if it has any; and its predictions and folds.

    `ids` are the likely names of the id column. `known` is a table whose labels are the ones predicted.
    """
    own_labels = target_columns(known) if known else []
    expect = ["pred", FOLD, *_USUAL_LABELS, *own_labels, *ids]
    header = _header(file, name, expect)
    found = pred_columns_in(header)
    if not found:
        raise KitError(
            f"'{name}' needs a column 'pred', or 'pred_<class>' columns, but has {some(header.columns, 12)}. "
            "Rename them; a pair is (out-of-fold predictions, submission), as paths or DataFrames."
        )
    columns = found if found == ["pred"] else [f"pred_{class_of(column)}" for column in found]
    columns = spelled_as(columns, task_of(known).columns) if known else columns
    classes = [] if columns == ["pred"] else list(map(class_of, columns))
    others = [column for column in header.columns if column not in [*found, FOLD]]
    labels = _label_columns(others, classes, own_labels)
    id = _id_column(header[[column for column in others if column not in labels]], ids, name)
    rest = [column for column in others if column != id and not column.startswith("Unnamed: ")]
    if classes and not labels and known is None:  # The names in a column's cells leave no doubt.
        labels = [column for column in rest if _names_classes(header[column], classes)]
        labels = labels if len(labels) == 1 else []

    task = _task(classes, len(labels) > 1, known, metric)
    frame = read_columns(file, [id, *([] if task == "regression" else labels)], expect)
    if FOLD in frame:
        frame = frame[pd.to_numeric(frame[FOLD], errors="coerce") != -1]  # Never validated on.
    pred = pd.concat([frame[found].set_axis(columns, axis=1), frame.filter([FOLD])], axis=1)
    # Predictions of another target are refused later, where all members are at hand.
    if not labels or frame.empty or (known and set(columns) != set(task_of(known).columns)):
        return Table(frame[[id]].reset_index(drop=True), id), pred
    try:
        table = _labelled(frame[[id, *labels]], classes, task, known, f"'{name}'")
    except KitError as error:
        raise KitError(f"{error} Or drop the column from '{name}', and pass table=.") from error
    if metric and not known and task == "multilabel" and _reads_one_class(metric):
        has_one_label = label_matrix(table).sum(axis=1) == 1
        if has_one_label.all():
            table = replace(table, kind="multiclass")
    return table, pred


def _label_columns(columns: list[str], classes: list[str], own_labels: list[str]) -> list[str]:
    """Those that hold the labels: a column for each class, the known table's own, or one of a usual name."""
    spelling = dict(zip(spelled_as(columns, classes), columns, strict=True))
    if classes and all(name in spelling for name in classes):
        return [spelling[name] for name in classes]
    if own_labels and set(own_labels) <= set(columns):
        return own_labels
    return next(([name] for name in _USUAL_LABELS if name in columns), [])


def _reads_one_class(metric: Metric) -> bool:
    """Whether, for this metric, rows that each have exactly one label are taken as multiclass."""
    formula = formula_of(metric)
    return not formula or (formula.reads != "order" and "multiclass" in formula.tasks)


def read_test(
    file: PathLike | pd.DataFrame, name: str, ids: list[str], columns: list[str], labels: object
) -> pd.DataFrame:
    """A submission, with its id first and under the column names of its out-of-fold file."""
    frame = _header(file, name, ids)
    header = list(frame.columns)
    if len(header) > 2:
        header = [column for column in header if not column.startswith("Unnamed: ")]
    bare = spelled_as((class_of(column) for column in header), list(map(class_of, columns)))
    found = dict(zip(bare, header, strict=True))
    values = [found.get(class_of(column)) for column in columns]
    id = _id_column(frame[[column for column in header if column not in values]], ids, name)
    if values == [None] and columns == ["pred"]:
        rest = [column for column in header if column != id]
        named = [column for column in rest if column_key(column) in (*_USUAL_LABELS, column_key(labels))]
        if len(rest) == 1:
            candidates = rest
        else:
            candidates = named or [column for column in rest if frame[column].dtype.kind == "f"]
        if len(candidates) != 1:
            raise KitError(
                f"Any of {some(rest)} may hold the submission of '{name}'. Name that column 'pred'."
            )
        values = [candidates[0]]
    if absent := [column for column, source in zip(columns, values, strict=True) if source is None]:
        raise KitError(
            f"The submission of '{name}' has no probabilities for {some(absent)}, and labels cannot be "
            "blended. Pass a file with a column for each, or None in its place."
        )
    test = read_columns(file, [id], ids)[[id, *values]].set_axis([id, *columns], axis=1)
    test.attrs = getattr(file, "attrs", {})
    return test


def _header(file: PathLike | pd.DataFrame, name: str, expect: list[str]) -> pd.DataFrame:
    if not isinstance(file, str | os.PathLike | pd.DataFrame):
        raise KitError(f"Predictions must be a path or a DataFrame, not a {type(file).__name__}.")
    if not isinstance(file, pd.DataFrame) and local_path("members", file).is_dir():
        raise KitError(f"'{file}' is a folder. Open it with load_run or load_blend, and pass the result.")
    try:
        return peek(file, expect)
    except KitError as error:
        raise KitError(f"'{name}': {error}") from error


def _names_classes(cells: pd.Series, classes: list[str]) -> bool:
    return bool(cells.notna().any() and (class_positions(cells.dropna().unique(), classes) >= 0).all())


def _id_column(frame: pd.DataFrame, likely: list[str], name: str) -> str:
    def doubts(column: str) -> tuple[bool, ...]:
        cells = frame[column]
        return (
            column not in likely,
            column.startswith("Unnamed: "),
            not cells.is_unique,
            cells.dtype.kind == "f",
        )

    if frame.columns.empty:
        raise KitError(f"'{name}' has no column of ids. Add one: rows are never paired by position.")
    return str(min(frame.columns, key=doubts))


def _labelled(frame: pd.DataFrame, classes: list[str], task: str, known: Table | None, where: str) -> Table:
    """From the id and the label columns. `classes` are those of the predictions' columns."""
    id, first, *more = frame.columns
    separator = known.separator if known else None
    names = classes
    if more:
        column_task = task if task == "regression" else "binary"
        cells = [read_labels(frame[column], where, task=column_task)[0] for column in (first, *more)]
    elif task == "binary":
        cells = [_zero_or_one(frame[first], known, where)]
        names = ["0", "1"]
    elif separator:
        cells = [read_label_lists(frame[first], where, separator, classes)[0]]
    elif classes and task in ("multilabel", "regression"):  # One column cannot be the labels of these.
        return Table(frame[[id]].reset_index(drop=True), id)
    else:
        listed = known.classes if known and task == "ordinal" else classes or None
        column, found = read_labels(frame[first], where, None, listed, task)
        cells = [column]
        names = list(found)
    target = tuple(names) if more else first
    label_columns = names if more else [first]
    frame = pd.concat([frame[id], *cells], axis=1, keys=[id, *label_columns])
    return Table(frame.reset_index(drop=True), id, target, None, tuple(names), None, separator, task)


def _task(classes: list[str], several: bool, known: Table | None, metric: Metric | None) -> str:
    if known is not None:
        return str(known.task)
    formula = metric and formula_of(metric)
    if formula and (formula.reads == "values" or (formula.tasks[0] == "ordinal" and not classes)):
        return formula.tasks[0]
    if several:
        return "multilabel"
    return "multiclass" if classes else "binary"


def _zero_or_one(cells: pd.Series, known: Table | None, where: str) -> pd.Series:
    """The labels as 0 and 1. They may be numbers, the known table's two classes, or a usual pair of words."""
    meanings = cells.map({cell: meaning_of(cell) for cell in cells.dropna().unique()})
    known_pairs = [known.classes] if known else []
    for negative, positive in [("0", "1"), *known_pairs, *PAIRS]:
        is_positive = meanings.isin([meaning_of(name) for name in (positive, *positive.split("+"))])
        is_negative = meanings.notna() if negative == "other" else meanings == meaning_of(negative)
        if (is_positive | is_negative).all():
            return is_positive.astype("int64")
    odd = cells[~meanings.isin((0, 1))]
    raise KitError(
        f"{len(odd):,} labels in {cells.name!r} of {where} are not one of 0, 1: {some(odd.unique())}. "
        'Correct them. For amounts or grades, pass metric="rmse" or "qwk".'
    )
