"""The table: the truth about ids, labels, groups and folds."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from kitlib._arguments import check_type
from kitlib._display import Report
from kitlib._errors import KitError, in_python, setting, some
from kitlib.data import limits
from kitlib.data.ids import bare_ids
from kitlib.tasks.kinds import TASKS, Ordinal, Task

FOLD = "fold"
NO_GROUP = "\x1f"  # Starts the key of a row that has no group.
_PARTS_OF_A_FOLD = 5


@dataclass(frozen=True, eq=False, repr=False)
class Table(Report):
    """A DataFrame with the user's column names, and the roles of its columns. Made by `read_table`.

    Args:
        frame: Every column. A binary or multi-label target holds 0 and 1, or values between them (soft
            labels). A multi-class target holds the user's integers or words.
        id: The column of `ids`, which are unique text.
        target: The label column, or several; None for a test table. `task` says what kind it is.
        group: The column whose rows stay in one fold.
        classes: A binary target's (negative, positive), the classes, the grades or the target columns.
        case: The column by which several images are scored and submitted as one.
        separator: What sets apart several labels in one cell of `target`.
        kind: The task, where `target` and `classes` do not show it.
        slot: The column that says which of a case's images a row is.
        weight: The column of each row's weight in the loss.
        layout: The settings with which a workspace read its folder. They travel with every member.

    >>> kit.read_table(data / "train.csv", id="image_name", target="diagnosis").task
    'multiclass'
    """

    frame: pd.DataFrame
    id: str
    target: str | tuple[str, ...] | None = None
    group: str | None = None
    classes: tuple[str, ...] = ()
    case: str | None = None
    separator: str | None = None
    kind: str | None = None
    slot: str | None = None
    weight: str | None = None
    layout: Mapping[str, object] | None = None

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def ids(self) -> np.ndarray:
        return self.frame[self.id].to_numpy(dtype=object)

    @property
    def task(self) -> str | None:
        if self.target is None:
            return None
        if self.kind is not None:
            return self.kind
        if isinstance(self.target, tuple) or self.separator:
            return "multilabel"
        return "multiclass" if len(self.classes) > 2 else "binary"

    def _sections(self) -> list[str | pd.DataFrame]:
        roles = [f"id '{self.id}'"]
        if self.task == "binary":
            roles.append(f"target '{self.target}' ({(self.frame[self.target] > 0.5).sum():,} positive)")
        elif self.task == "multilabel":
            roles.append(f"{len(self.classes)} labels")
        elif self.task is not None:
            if self.task == "regression":
                what = "regression"
            elif self.task == "ordinal":
                what = f"{len(self.classes)} grades"
            else:
                what = f"{len(self.classes)} classes"
            names = some(map(repr, target_columns(self)))
            roles.append(f"target {names} ({what})")
        if self.case is not None:
            roles.append(f"case '{self.case}' ({self.frame[self.case].nunique():,} cases)")
        if self.group is not None:
            roles.append(f"group '{self.group}' ({len(pd.unique(group_keys(self))):,} groups)")
        title = f"Table of {len(self):,} rows: {', '.join(roles)}"
        if FOLD not in self.frame:
            return [title, self.frame.iloc[:5, :10]]
        counts = pd.DataFrame({FOLD: self.frame[FOLD].to_numpy(), "group": group_keys(self)})
        columns = {"rows": ("group", "size"), "groups": ("group", "nunique")}
        if self.task == "binary":
            counts["positive"] = (self.frame[self.target] > 0.5).to_numpy()
            columns["positives"] = ("positive", "sum")
        elif self.task in ("regression", "ordinal"):
            counts["label"] = label_matrix(self).mean(axis=1)
            columns["mean"] = ("label", "mean")
        return [title, counts.groupby(FOLD, dropna=False).agg(**columns).reset_index()]


def check_table(table: object, name: str = "table") -> Table:
    """Refuse what is no Table, or one whose frame was edited so that its roles no longer hold."""
    remedy = "Make one with read_table(<a path or a DataFrame>, id=..., target=..., group=...)."
    if "table" in dir(table):
        remedy = "Pass its `.table`."
    table = check_type(name, table, Table, "a Table", remedy)
    again = "Pass the edited frame through read_table(frame, id=..., target=..., group=...)."
    optional = filter(None, [table.group, table.case, table.slot, table.weight])
    targets = target_columns(table) if table.task else []
    roles = [table.id, *targets, *optional]
    if lost := [column for column in roles if list(table.frame.columns).count(column) != 1]:
        raise KitError(f"The table's frame no longer has exactly one column {some(map(repr, lost))}. {again}")
    ids = table.frame[table.id]
    if len(ids) == 0:
        raise KitError("The table has no rows. Check the filter that made it.")
    if ids.isna().any() or pd.api.types.infer_dtype(table.ids) != "string":
        raise KitError(f"The ids in '{table.id}' are no longer all text. {again}")
    if not ids.is_unique:
        repeated = ids[ids.duplicated()].unique()
        raise KitError(f"The table repeats ids: {some(repeated)}. Keep one row for each.")
    return table


def column_key(name: object) -> str:
    """Column names match whatever their letter case and stray spaces."""
    return " ".join(str(name).replace("\ufeff", "").split()).casefold()


def find_column(columns: Iterable[str], name: str, where: str) -> str:
    columns = list(columns)
    exact = [column for column in columns if column == name]
    found = exact or [column for column in columns if column_key(column) == column_key(name)]
    if not found:
        choices = some(map(repr, columns), limit=20)
        raise KitError(f"There is no column {name!r} in {where}. Choose from: {choices}.")
    if len(found) > 1:
        raise KitError(f"{len(found)} columns of {where} are named {name!r}. Rename or remove all but one.")
    return found[0]


def target_columns(table: Table) -> list[str]:
    if table.target is None:
        raise KitError("This table has no labels. Read it with read_table(..., target=<the label column>).")
    return list(table.target) if isinstance(table.target, tuple) else [table.target]


def task_of(table: Table) -> Task:
    target_columns(table)  # Refuses a table that has no labels.
    return TASKS[str(table.task)](table.classes)


def label_matrix(table: Table) -> np.ndarray:
    """Labels as float32, with a column for each of the task's `columns`."""
    task = task_of(table)
    cells = table.frame[target_columns(table)]
    check_class_count(table)
    if len(table) * task.outputs > limits.MAX_LABEL_CELLS:
        raise KitError(
            f"{len(table):,} rows with {task.outputs:,} classes each are more than the "
            f"{limits.MAX_LABEL_CELLS:,} labels that kitlib holds. Merge or drop rare classes, or use fewer "
            "rows."
        )
    labels = _split_labels(table) if table.separator else task.labels(cells)
    _check_known(table, np.isnan(labels).any(axis=1))
    return labels


def hard_labels(table: Table) -> np.ndarray:
    """A mask of [row, class or label]. Of soft labels, the largest share or those above 0.5."""
    return task_of(table).decisions(label_matrix(table))


def check_class_count(table: Table) -> None:
    if len(table.classes) > limits.MAX_CLASSES:
        raise KitError(
            f"The target has {len(table.classes):,} classes, and kitlib takes up to {limits.MAX_CLASSES:,}. "
            f"Merge or drop rare classes. For amounts, read the table with {setting('task', 'regression')}."
        )


def class_numbers(table: Table) -> np.ndarray:
    """The position in `classes` of each row's one class or grade. It needs no matrix for a single column."""
    task = task_of(table)
    if isinstance(task, Ordinal):
        return task.nearest(label_matrix(table)[:, 0])
    if isinstance(table.target, tuple):
        return label_matrix(table).argmax(axis=1)
    numbers = pd.Index(table.classes).get_indexer(table.frame[table.target].astype(str))
    _check_known(table, numbers < 0)
    return numbers


def _split_labels(table: Table) -> np.ndarray:
    cells = table.frame[table.target].reset_index(drop=True).fillna("").astype(str)
    words = cells[cells != ""].str.split(table.separator, regex=False).explode()
    labels = np.zeros((len(table), len(table.classes)), "float32")
    numbers = pd.Index(table.classes).get_indexer(words)
    labels[words.index, numbers] = 1
    labels[words.index[numbers < 0]] = np.nan
    return labels


def _check_known(table: Table, invalid: np.ndarray) -> None:
    if invalid.any():
        raise KitError(
            f"The labels of {some(table.ids[invalid])} are missing, not finite or not among the table's "
            "classes. After editing labels, pass the frame through read_table again."
        )


def group_keys(table: Table) -> np.ndarray:
    """Text that is equal for rows which stay in one fold: those of a group, and those of a case.

    It is the group's name. A row with no group gets a key that only its own case or id gives.
    """
    if table.case is None:
        own = f"{NO_GROUP}id:" + bare_ids(table.ids)
    else:
        own = f"{NO_GROUP}case:" + table.frame[table.case].astype(str).to_numpy(dtype=object)
    if table.group is None:
        return own
    groups = table.frame[table.group]
    text = groups.astype(str).to_numpy(dtype=object)
    has_no_group = groups.isna().to_numpy() | (text == "-1") | (text == "-1.0") | (text == "")
    keys = np.where(has_no_group, own, text)
    if table.case is None:
        return keys
    # Groups that share a case become one, under the last of their names.
    codes, names = pd.factorize(np.concatenate([keys, own]), sort=True)
    group_codes = codes[: len(keys)]
    case_codes = codes[len(keys) :]
    parts = linked(group_codes, case_codes, len(names))
    last_name = np.zeros(parts.max() + 1, "int64")
    np.maximum.at(last_name, parts, np.arange(len(names)))
    return names[last_name[parts[group_codes]]]


def linked(a: np.ndarray, b: np.ndarray, nodes: int) -> np.ndarray:
    """A number for each node, which is equal for those that links from `a` to `b` connect."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(a)), (a, b)), shape=(nodes, nodes))
    return csgraph.connected_components(graph, directed=False)[1]


def case_numbers(table: Table) -> tuple[np.ndarray, np.ndarray]:
    """The number of each row's case, in the order that cases appear, and each case's first row."""
    numbers = pd.factorize(table.frame[table.case or table.id])[0]
    if (numbers < 0).any():
        raise KitError(f"The case '{table.case}' is missing for {some(table.ids[numbers < 0])}. Fill it in.")
    return numbers, np.unique(numbers, return_index=True)[1]


def check_cases(table: Table) -> None:
    if table.case is None or table.target is None:
        return
    numbers, first = case_numbers(table)
    cells = table.frame[target_columns(table)]
    labels = label_matrix(table) if table.separator else cells.to_numpy()
    differs = (labels != labels[first[numbers]]).any(axis=1)
    if differs.any():
        cases = table.frame[table.case][differs].unique()
        raise KitError(
            f"The images of {len(cases):,} cases of '{table.case}' have different labels: {some(cases)}. "
            "A case is scored as one, so correct them. To only keep images in one fold, use "
            f"{setting('group')} in place of {setting('case')}."
        )


def check_slots(table: Table) -> None:
    if table.slot is None:
        return
    twice = table.frame.duplicated([table.case, table.slot])
    if twice.any():
        cases = table.frame[table.case][twice].unique()
        pooling = in_python(' and pool them with fuse="mean"')
        raise KitError(
            f"{len(cases):,} cases of '{table.case}' have two images in one slot of '{table.slot}': "
            f"{some(cases)}. Keep one of each, or leave out {setting('slot')}{pooling}."
        )


def row_weights(table: Table) -> np.ndarray:
    if table.weight is None:
        return np.ones(len(table))
    cells = table.frame[table.weight]
    weights = pd.to_numeric(cells, errors="coerce").to_numpy("float64", na_value=np.nan)
    invalid = ~np.isfinite(weights) | (weights < 0)
    if invalid.any():
        raise KitError(
            f"The weight '{table.weight}' is negative, missing or no number for {some(table.ids[invalid])}. "
            "Give each row a number of 0 or more."
        )
    if not weights.any():
        raise KitError(f"All weights in '{table.weight}' are zero. Give some row a weight above 0.")
    return weights


def case_table(table: Table) -> Table:
    """A row for each case, with the mean of its numbers and its first image's other cells."""
    if table.case is None:
        return table
    check_cases(table)
    numbers, first = case_numbers(table)
    frame = table.frame.iloc[first].reset_index(drop=True)
    targets = target_columns(table) if table.task else []
    roles = [table.case, table.group, FOLD, *targets]
    for name in table.frame.select_dtypes("number").columns.difference(roles, sort=False):
        frame[name] = table.frame[name].groupby(numbers).mean()
    if table.group not in (None, table.case):
        keys = pd.Series(group_keys(table)[first])
        frame[table.group] = keys.mask(keys.str.startswith(NO_GROUP))
    frame = frame.drop(columns=[] if table.id in roles else table.id)
    return replace(table, frame=frame, id=table.case, case=None, slot=None)


def held_out_parts(table: Table) -> np.ndarray:
    """The part of each row, for a second stage that holds out the parts in turn.

    The parts are the folds. Where there is a single fold, its groups are dealt into parts by their labels.
    """
    folds = fold_numbers(table)
    if len(np.unique(folds)) > 1:
        return folds
    groups = pd.factorize(group_keys(table), sort=True)[0]
    labels = pd.DataFrame(label_matrix(table)).groupby(groups).mean().to_numpy()
    rank_of_group = np.lexsort(labels.T).argsort()
    return rank_of_group[groups] % _PARTS_OF_A_FOLD


def fold_numbers(table: Table) -> np.ndarray:
    if FOLD not in table.frame:
        raise KitError("This table has no 'fold' column. Call make_folds(table) first.")
    folds = pd.to_numeric(table.frame[FOLD], errors="coerce").to_numpy(dtype="float64", na_value=np.nan)
    valid = (folds >= -1) & (folds < 2**31) & (folds == np.floor(folds))
    if not valid.all():
        rows = map("{} ({})".format, table.ids[~valid], table.frame[FOLD][~valid])
        raise KitError(
            f"The 'fold' column is not a fold number for {some(rows)}. "
            "Use 0, 1, 2, ..., or -1 for rows that are only trained on."
        )
    return folds.astype("int64")


def take(table: Table, rows: np.ndarray) -> Table:
    """The table of these positions, or of this mask."""
    return replace(table, frame=table.frame.iloc[rows].reset_index(drop=True))
