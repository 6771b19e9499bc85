"""`read_table`: from a file, a DataFrame or a folder of images to a checked Table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from kitlib._arguments import check_choice, local_path
from kitlib._errors import KitError, setting, some
from kitlib._files import PathLike
from kitlib.data.ids import bare_ids
from kitlib.data.tables.cells import MISSING, SUMMARY, as_text, parse_number, plain, rows_of
from kitlib.data.tables.image_folders import is_image_folder, labels_in_names, list_images
from kitlib.data.tables.labels import POINT_ZERO, holds_lists, read_label_lists, read_labels
from kitlib.data.tables.long_tables import widened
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
    label_pattern: str | None = None,
    target_name: str | None = None,
) -> Table:
    """Read a competition's table, and say what its columns are for.

    Args:
        source: A CSV, .xlsx, Parquet or COCO JSON file, a DataFrame, or a folder or zip of images. In a
            folder, the file names become the column `id` and the names of the subfolders the column `target`.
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
        label_pattern: A regular expression whose first group finds the label in each file's name or id.
        target_name: For a long table, with a row for each image and target, the column that names the row's
            target. The Table gets a column for each. Pass it for the test table too.

    Returns:
        The Table, whose `.frame` holds every column.

    >>> frame = pd.DataFrame({"image": ["007", "008"], "dx": ["nevus", "melanoma"]})
    >>> table = read_table(frame, id="image", target="dx", positive="melanoma")
    >>> table.ids.tolist(), table.frame["dx"].tolist(), table.task
    (['007', '008'], [0, 1], 'binary')
    """
    roles = Roles(
        id=id,
        target=target,
        group=group,
        positive=positive,
        classes=classes,
        task=task,
        separator=separator,
        case=case,
        encoding=encoding,
        slot=slot,
        weight=weight,
        label_pattern=label_pattern,
        target_name=target_name,
    )
    return roles.table(*roles.cells(source))


@dataclass(frozen=True, kw_only=True)
class Roles:
    """`read_table` in two steps, so that a caller can look at the labels before it says what they mean."""

    id: str
    target: str | Sequence[str] | None = None
    group: str | None = None
    positive: object = None
    classes: Sequence[object] | None = None
    task: str | None = None
    separator: str | None = None
    case: str | None = None
    encoding: str | None = None
    slot: str | None = None
    weight: str | None = None
    label_pattern: str | None = None
    target_name: str | None = None

    def __post_init__(self) -> None:
        targets = self.targets
        all_text = all(isinstance(name, str) for name in self._names)
        is_shared = all_text and any(name in targets for name in (self.id, self.group, self.case))
        if not all_text or is_shared or len(set(targets)) < len(targets):
            given = (setting(role, getattr(self, role)) for role in ("id", "target", "group", "case"))
            raise KitError(f"{', '.join(given)} must be the names of different columns.")
        _check_options(self)
        if self.slot is not None and self.case is None:
            raise KitError(
                f"{setting('slot')} says which of a case's images a row is. Name the case's column with "
                f"{setting('case')}."
            )
        for role in ("slot", "weight", "target_name"):
            if self._names.count(name := getattr(self, role)) > 1:
                raise KitError(f"{setting(role, name)} must be a column of its own. Copy the column.")

    @property
    def targets(self) -> list[Any]:
        """`target` as a list. Its items are not yet known to be text."""
        if self.target is None:
            return []
        return list(self.target) if isinstance(self.target, list | tuple | pd.Index) else [self.target]

    @property
    def _names(self) -> list[Any]:
        optional = (self.group, self.case, self.slot, self.weight, self.target_name)
        return [self.id, *self.targets, *(name for name in optional if name is not None)]

    def cells(self, source: PathLike | pd.DataFrame) -> tuple[pd.DataFrame, str]:
        """The rows as the source holds them, and what messages call that source."""
        numbers = list(self.targets) if self.task == "regression" else []
        if self.weight:
            numbers.append(self.weight)
        text = [name for name in (*self._names, FOLD) if name not in numbers]
        if isinstance(source, Table):
            source = source.frame
        is_folder = False
        if isinstance(source, pd.DataFrame):
            where = "the table"
            frame = tidy_frame(source, text, numbers)
        else:
            path = local_path("source", source)
            where = f"'{path}'"
            is_folder = is_image_folder(path)
            if is_folder:
                frame = list_images(path, self.id, self.targets, self.label_pattern)
            else:
                frame = read_numbered(path, text_columns=text, expect=numbers, encoding=self.encoding)
        ids = frame[find_column(frame.columns, self.id, where)]
        if self.label_pattern is not None and not is_folder:
            frame[self.targets[0]] = labels_in_names(ids.fillna("").tolist(), self.label_pattern)
        for name in self._names:
            find_column(frame.columns, name, where)
        if frame.empty:
            raise KitError(f"There are no rows in {where}. Check the filter that made it.")
        _check_filled(ids, "id", where)
        if SUMMARY.fullmatch(last := ids.iloc[-1]) and not is_folder:
            raise KitError(
                f"In {where}, the last row, {last!r}, seems to sum up the others. Remove it. If it is an "
                "image, add its file's extension."
            )
        return frame, where

    def table(self, frame: pd.DataFrame, where: str) -> Table:
        """The Table of what `cells` gave."""
        if self.target_name is not None:
            _check_filled(frame[self.target_name], "target's name", where)
            frame, targets = widened(frame, self.id, self.target_name, self.targets, where)
            return replace(self, target=targets or None, target_name=None).table(frame, where)
        frame = frame.copy(deep=False)
        _check_ids(frame[self.id], where)
        targets = self.targets
        task = self.task
        separator = self.separator
        names: tuple[str, ...] = tuple(targets)
        if len(targets) == 1 and task in (None, "multilabel") and self.positive is None:
            separator = separator or ("|" if holds_lists(frame[targets[0]]) else None)
            if task and not separator:
                raise _no_labels_to_list()
        if separator is not None:
            frame[targets[0]], names = read_label_lists(frame[targets[0]], where, separator, self.classes)
        elif len(targets) == 1:
            frame[targets[0]], names = read_labels(
                frame[targets[0]], where, self.positive, self.classes, task
            )
        elif targets:
            task = _read_columns(frame, targets, where, self.positive, task)
        if self.case is not None:
            _check_filled(frame[self.case], "case", where)
        if self.slot is not None:
            frame[self.slot] = _read_groups(frame[self.slot])
            _check_filled(frame[self.slot], "slot", where)
        if self.group is not None and self.group not in (self.id, self.case):
            frame[self.group] = _read_groups(frame[self.group])
        if FOLD in frame and FOLD not in self._names:
            frame[FOLD] = _read_folds(frame[FOLD], where)
        labels: str | tuple[str, ...] | None = None
        if len(targets) == 1:
            labels = targets[0]
        elif targets:
            labels = tuple(targets)
        frame = frame.reset_index(drop=True)
        table = Table(
            frame, self.id, labels, self.group, names, self.case, separator, task, self.slot, self.weight
        )
        check_cases(table)
        check_slots(table)
        row_weights(table)
        return table


def with_group(table: Table, group: str) -> Table:
    """The table as `read_table` gives it with this column as its group."""
    cells = _read_groups(as_text(table.frame[group]))
    return replace(table, frame=table.frame.assign(**{group: cells}), group=group)


def _check_options(roles: Roles) -> None:
    task = roles.task
    targets = len(roles.targets)
    target, positive, classes, separator = map(setting, ("target", "positive", "classes", "separator"))
    check_choice("task", task, (None, *TASKS))
    has_positive = roles.positive is not None
    has_classes = roles.classes is not None
    if (has_positive and has_classes) or ((has_positive or has_classes) and not targets):
        raise KitError(f"{positive} and {classes} describe the labels: pass {target}, and only one of them.")
    if not targets and (task is not None or roles.separator is not None):
        raise KitError(
            f"{setting('task')} and {separator} describe the labels: pass {target}, or leave them out."
        )
    if roles.label_pattern is not None and targets != 1:
        raise KitError(f"{setting('label_pattern')} finds one label. Name its column with {target}.")
    if roles.target_name is not None and targets > 1:
        raise KitError(f"With {setting('target_name')}, {target} names the one column of the values.")
    if roles.separator is not None:
        if not (isinstance(roles.separator, str) and roles.separator):
            raise KitError(
                f"{setting('separator', roles.separator)} is not valid. Give the text between labels, as in "
                f"{setting('separator', ' ')}."
            )
        if targets > 1 or has_positive or task not in (None, "multilabel"):
            raise KitError(
                f"{separator} splits one target column into several labels. Pass a single column, and no "
                f"{positive} or other {setting('task')}."
            )
    elif task == "multilabel" and targets == 1 and has_positive:
        raise _no_labels_to_list()
    elif targets > 1 and (task in ("binary", "ordinal") or has_classes):
        raise KitError(
            f"{classes if has_classes else setting('task', task)} takes a single target column. "
            f"Several are one-hot classes ({setting('task', 'multiclass')}), labels or a regression."
        )
    elif has_positive and task not in (None, "binary", "multilabel"):
        raise KitError(
            f"{positive} makes labels of 0 and 1, which {setting('task', task)} has not. Pass one of the two."
        )
    elif has_classes and task in ("binary", "regression"):
        raise KitError(
            f"{setting('task', task)} takes no {classes}. Leave them out; for two classes, pass {positive}."
        )


def _no_labels_to_list() -> KitError:
    return KitError(
        f"{setting('task', 'multilabel')} needs a list of 0/1 columns in {setting('target')}, or a "
        f"{setting('separator')}."
    )


def _read_columns(
    frame: pd.DataFrame, targets: list[str], where: str, positive: object, task: str | None
) -> str | None:
    """Read several target columns in place, and return the task.

    Where every row adds up to 1, the columns are the classes of one target.
    """
    if task == "multiclass" and _holds_votes(frame[targets], where):
        votes = frame[targets].map(parse_number)
        frame[targets] = votes.div(votes.sum(axis=1), axis=0)
        return task
    for column in targets:
        column_task = task if task == "regression" else None
        frame[column], names = read_labels(frame[column], where, positive, None, column_task)
        if len(names) > 2:
            raise KitError(
                f"In {where}, column {column!r} holds {some(names)}. Each of several labels must be 0 or 1. "
                f"For counts of votes, pass {setting('task', 'multiclass')}, and for amounts "
                f"{setting('task', 'regression')}."
            )
    totals = frame[targets].sum(axis=1)
    odd = (totals - 1).abs() > 0.02
    if task == "multiclass" and odd.any():
        raise KitError(
            f"In {where}, one-hot columns must add up to 1, unlike {rows_of(totals, odd)}. Correct those "
            f"rows, remove any with no votes, add the missing class to {setting('target')}, or pass "
            f"{setting('task', 'multilabel')}."
        )
    return "multiclass" if task is None and not odd.any() else task


def _holds_votes(cells: pd.DataFrame, where: str) -> bool:
    numbers = cells.map(parse_number, na_action="ignore").astype("float64")
    counts_above_one = (numbers > 1) & (numbers % 1 == 0)
    if numbers.isna().any(axis=None) or not counts_above_one.any(axis=None):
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
    bare = pd.Series(bare_ids(ids.tolist()), index=ids.index, dtype=object)
    if not bare.is_unique:
        side_by_side = bare[bare.duplicated(keep=False)].sort_values(kind="stable")
        repeated = ids[side_by_side.index]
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
