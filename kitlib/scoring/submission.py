"""Writing predictions in the shape of a competition's sample submission."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib._arguments import local_path
from kitlib._errors import KitError, some, warn
from kitlib._files import PathLike, write_bytes
from kitlib.data.ids import bare_ids
from kitlib.data.tables.cells import as_text, cell_text
from kitlib.data.tables.labels import meaning_of
from kitlib.data.tables.table import Table, column_key, task_of
from kitlib.scoring.matching import (
    class_of,
    finite_values,
    id_index,
    peek,
    positions,
    pred_columns_in,
    read_columns,
    spelled_as,
)
from kitlib.tasks.kinds import TASKS, Binary, Multiclass, Multilabel, Ordinal, Task, sums_to_one

_FACTS = "target"  # The key in a frame's `attrs`.
_COMPRESSION = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zip": "zip"}
_OTHER_FORMATS = {".xlsx", ".xls", ".json", ".jsonl", ".feather", ".pkl", ".npy", ".zst", ".7z", ".tar"}
_JOINERS = ("__", "_", "-", ".", ":", "/", " ")


def predictions_frame(table: Table, id: str, ids: Any, pred: np.ndarray) -> pd.DataFrame:
    """Predictions as a DataFrame whose `attrs` tell `write_submission` about the training table's target."""
    frame = task_of(table).frame(id, ids, pred)
    frame.attrs[_FACTS] = {
        "task": table.task,
        "classes": table.classes,
        "separator": table.separator,
        "at_least_one": always_labelled(table),
    }
    return frame


def always_labelled(table: Table) -> bool:
    """Whether labels share a cell, and no such cell is empty."""
    return bool(table.separator and (table.frame[table.target].fillna("") != "").all())


def write_submission(
    predictions: pd.DataFrame | PathLike,
    sample: pd.DataFrame | PathLike,
    out: PathLike,
    *,
    classes: Sequence[object] | None = None,
    separator: str | None = None,
) -> Path:
    """Write predictions with the sample submission's columns and row order.

    Ids match with or without an image extension. `pred` fills the sample's one value column, and
    `pred_<name>` its column `<name>`. Several classes and one value column give the likeliest class, and
    grades are rounded where the sample holds integers. Columns that are named as the sample's are copied.

    Args:
        predictions: A `.test`, what `.predict` gives, a file of either, or ready-made labels.
        sample: The competition's sample submission.
        out: The file to write: CSV, unless it ends in .gz, .zip, .bz2, .xz, .tsv or .parquet.
        classes: `(negative, positive)`, where a binary competition wants labels, or a column for each class.
            Or three or more grades, to round predictions from a file to.
        separator: Join the labels above 0.5 in one cell with this. By default, as the training table did.

    Returns:
        The path of the file.

    >>> import tempfile
    >>> predictions = pd.DataFrame({"image": ["b", "a"], "pred_0": [0.9, 0.2], "pred_1": [0.1, 0.8]})
    >>> sample = pd.DataFrame({"image": ["a.jpg", "b.jpg"], "label": 0})
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_submission(predictions, sample, f"{folder}/submission.csv").read_text().split()
    ['image,label', 'a.jpg,1', 'b.jpg,0']
    """
    if (path := local_path("out", out)).is_dir() or str(out).endswith("/"):
        raise KitError(f"`out` is the folder '{out}'. Name the file, as in '{path / 'submission.csv'}'.")
    if separator is not None and not (isinstance(separator, str) and separator):
        raise KitError(f'separator={separator!r} is not valid. Give the text between labels, such as " ".')
    facts = getattr(predictions, "attrs", {}).get(_FACTS)
    given, sample, own_id, sample_id = _read_both(predictions, sample)
    examples = sample.drop(columns=sample_id).apply(as_text)
    given = _row_for_each_target(given, own_id, sample[sample_id]) if examples.shape[1] == 1 else given
    wanted, held = id_index(sample[sample_id], "the sample"), id_index(given[own_id], "the predictions")
    remedy = "Predict every row of the test table. Where a row is several images, read it with case=."
    rows = positions(wanted, held, "the predictions", remedy)
    positions(held, wanted, "the sample", "Check that it is this test set's sample, or drop those rows.")

    names = dict(zip(spelled_as(given.columns, list(examples)), given.columns, strict=True))
    own = [names[name] for name in examples if name in names]
    if not (columns := pred_columns_in(given) or own):
        raise KitError(
            f"The predictions need a column 'pred', or 'pred_<name>' columns, but have "
            f"{some(given.columns, 12)}. Pass a run's or a blend's .test, or labels under the sample's names."
        )
    if len(columns) == examples.shape[1] and _are_labels(given[columns], examples, named=columns == own):
        filled = [_labels(given[column], held, separator)[rows] for column in columns]
    else:
        values = finite_values(given, columns, held, "the predictions")[rows]
        decided = all(given[column].dtype.kind in "biu" for column in columns)
        filled = _fill(examples, list(map(str, columns)), values, facts, classes, separator, decided=decided)

    submission = sample.copy()
    for name, column in zip(examples, filled, strict=True):
        submission[name] = _typed_as(examples[name], column)
    write_bytes(path, _file_content(submission, path))
    return path


def _read_both(predictions: Any, sample: Any) -> tuple[pd.DataFrame, pd.DataFrame, str, str]:
    """The predictions, the sample as it is spelled, and the id column of each."""
    if predictions is None:
        raise KitError("There are no test predictions. Train with test records, or call .predict first.")
    given = _first_look(predictions, "predictions", ["pred"])
    own_id = next(iter(given.columns.difference(pred_columns_in(given), sort=False)), given.columns[0])
    model = _first_look(sample, "sample", [])
    if isinstance(sample, pd.DataFrame):
        model = sample.reset_index() if sample.shape[1] < model.shape[1] else sample
    else:
        model = read_columns(sample, list(model.columns), ())
    by_key = {column_key(name): name for name in model.columns}
    shared = [name for name in given.columns if column_key(name) in by_key]
    # Where the columns have the same names, the id is the one that the sample does not fill with one value.
    unique = [name for name in shared if model[by_key[column_key(name)]].is_unique]
    own_id = own_id if own_id in unique or not unique or len(model) == 1 else unique[0]
    sample_id = by_key.get(column_key(own_id), model.columns[0])
    # In a file, ready-made labels such as 01 keep their spelling.
    copied = [] if isinstance(predictions, pd.DataFrame) or pred_columns_in(given) else shared
    text = [own_id, *(name for name in copied if given[name].dtype.kind != "f")]
    return read_columns(predictions, text, ["pred"]), model, own_id, sample_id


def _first_look(source: Any, name: str, expect: list[str]) -> pd.DataFrame:
    if not isinstance(source, str | os.PathLike | pd.DataFrame):
        hint = " Pass its .test." if hasattr(source, "test") else ""
        raise KitError(f"{name} must be a DataFrame or a path, not a {type(source).__name__}.{hint}")
    if (frame := peek(source, expect)).shape[1] < 2:
        raise KitError(f"The {name} must have an id column and values, not only {list(frame.columns)}.")
    return frame


def _row_for_each_target(given: pd.DataFrame, id: str, wanted: pd.Series) -> pd.DataFrame:
    """Several columns as one, if the sample's ids join an image and a target, as in 'ID12__Dry_Total_g'."""
    columns = pred_columns_in(given)
    if len(columns) > 1 and len(wanted) > len(given):
        long, known = given.melt(id, columns, "_column", "_value"), set(wanted.astype(str))
        images = pd.Series(bare_ids(long[id].astype(str))).str.rpartition("/")[2]
        for joiner in _JOINERS:
            if known.intersection(ids := images + joiner + long["_column"].map(class_of)):
                return pd.DataFrame({id: ids, "pred": long["_value"]})
    return given


def _are_labels(cells: pd.DataFrame, examples: pd.DataFrame, *, named: bool) -> bool:
    """Text where the sample has text; or, under the sample's own names, text that is no broken number."""
    if not (named or cells.shape[1] == 1) or any(column.dtype.kind in "biuf" for _, column in cells.items()):
        return False
    numbers = pd.to_numeric(cells.iloc[:, 0], errors="coerce").dropna()
    return _holds_words(examples.iloc[:, 0].dropna()) or bool((numbers % 1 == 0).all())


def _labels(cells: pd.Series, ids: pd.Index, separator: str | None) -> np.ndarray:
    if separator is None and (missing := cells.isna().to_numpy()).any():
        raise KitError(
            f"The label is missing for {some(ids[missing])}. Fill it in, or pass separator= if a cell holds "
            "any number of labels."
        )
    return cells.astype(object).fillna("").map(cell_text).to_numpy(dtype=object)


def _fill(
    examples: pd.DataFrame,
    columns: list[str],
    values: np.ndarray,
    facts: Any,
    classes: Sequence[object] | None,
    separator: str | None,
    *,
    decided: bool,
) -> list[np.ndarray]:
    """The values of each of the sample's columns. `decided` predictions are integers, and so labels."""
    task, first = _task(columns, values, facts, classes), examples.iloc[:, 0].dropna()
    facts = facts if facts and (facts["task"], tuple(facts["classes"])) == (task.name, task.classes) else {}
    if isinstance(task, Binary) and (classes is not None or (facts and _asks_for(task, examples, decided))):
        task, values = Multiclass(task.classes), np.hstack([1 - values, values])
    names = spelled_as(map(class_of, task.columns), list(examples))
    if examples.shape[1] > 1 or (len(names) > 1 and examples.columns[0] in names):
        return _by_name(list(examples), names, values, task)
    if len(names) == 1:
        return [_one_value(first, values, task)]
    if task.scaled:
        raise KitError(
            f"The sample has the one column '{first.name}', but the predictions are for {some(names, 12)}. "
            "Name the one that it wants 'pred'."
        )
    labels = np.array(task.classes, dtype=object)
    if separator := separator or facts.get("separator"):
        chosen = values > 0.5
        if facts.get("at_least_one") or facts.get("task") == "multiclass":
            chosen[np.arange(len(values)), values.argmax(axis=1)] |= values.max(axis=1) > 0
        return [np.array([separator.join(labels[row]) for row in chosen], dtype=object)]
    if not task.exclusive:
        warn(
            "The predictions of a row do not sum to 1, so they may be ranks or separate labels. The largest "
            "was written as the row's one class. For class labels, average probabilities and not ranks. For "
            "several labels in a cell, pass separator=."
        )
    if len(first) and not _holds_words(first) and _holds_words(pd.Series(labels)):
        warn(
            f"The sample's '{first.name}' holds numbers, but the classes written are {some(labels)}. If it "
            "wants one class's probability, rename that column of the predictions to 'pred'."
        )
    return [labels[values.argmax(axis=1)]]


def _task(columns: list[str], values: np.ndarray, facts: Any, classes: Sequence[object] | None) -> Task:
    if classes is not None and len(columns) == 1:
        if isinstance(classes, str) or len(classes) < 2:
            raise KitError(f"classes={classes!r} is not valid. Pass (negative, positive), or all the grades.")
        return (Binary if len(classes) == 2 else Ordinal)(tuple(map(cell_text, classes)))
    # The frame may have been edited since it was given its facts.
    if facts and (task := TASKS[facts["task"]](tuple(facts["classes"]))).columns == columns:
        return task
    if len(columns) == 1:
        return Multilabel((class_of(columns[0]),))  # Nothing is known, so its values are written as they are.
    return (Multiclass if sums_to_one(values) else Multilabel)(tuple(map(class_of, columns)))


def _asks_for(task: Binary, examples: pd.DataFrame, decided: bool) -> bool:
    """Whether the sample wants the two classes by name, and not the probability of the second."""
    known, first = set(map(meaning_of, task.classes)), examples.iloc[:, 0].dropna()
    if examples.shape[1] > 1:
        return set(map(meaning_of, examples.columns)) == known
    return (decided or _holds_words(first)) and set(map(meaning_of, first.unique())) <= known


def _by_name(wanted: list[str], names: list[str], values: np.ndarray, task: Task) -> list[np.ndarray]:
    found = dict(zip(names, values.T, strict=True))
    if absent := [name for name in wanted if name not in found]:
        if task.scaled or len(names) == 1 or not set(names) <= set(wanted):
            raise KitError(
                f"The sample has the columns {some(wanted, 12)}, but the predictions are for "
                f"{some(names, 12)}. Name them pred_<column>, or for a binary target pass "
                "classes=(negative, positive)."
            )
        warn(f"The sample has {some(absent, 12)}, which the predictions lack. They were written as 0.")
    return [found.get(name, np.zeros(len(values))) for name in wanted]


def _one_value(examples: pd.Series, values: np.ndarray, task: Task) -> np.ndarray:
    if isinstance(task, Ordinal) and (_holds_words(examples) or _holds_integers(examples)):
        words = _holds_words(examples) or not _holds_words(pd.Series(task.classes))
        return (np.array(task.classes, dtype=object) if words else task.grades)[task.nearest(values[:, 0])]
    if _holds_words(examples):
        raise KitError(
            f"The sample's '{examples.name}' holds labels such as {examples.iloc[0]!r}, but the "
            "predictions are numbers. Name the labels with classes=(negative, positive)."
        )
    return values[:, 0]


def _typed_as(examples: pd.Series, column: np.ndarray) -> np.ndarray:
    """Integers where the sample has them, as long as that changes no value and no class's spelling."""
    if not _holds_integers(examples.dropna()):
        return column
    if column.dtype == object:
        whole = pd.Series(column).str.fullmatch(r"0|-?[1-9][0-9]{0,14}").all()
    else:
        whole = ((column % 1 == 0) & (np.abs(column) < 2**53)).all()
    return column.astype("int64") if whole else column


def _holds_integers(cells: pd.Series) -> bool:
    return bool(cells.astype(str).str.fullmatch(r"[-+]?\d+").all())


def _holds_words(cells: pd.Series) -> bool:
    return any(isinstance(meaning_of(cell), str) for cell in cells.unique())


def _file_content(submission: pd.DataFrame, path: Path) -> bytes:
    buffer, method = io.BytesIO(), _COMPRESSION.get(path.suffix.lower())
    inner = Path(path.stem) if method else path
    suffix = inner.suffix.lower()
    if suffix in _OTHER_FORMATS or (method and suffix == ".parquet"):
        raise KitError(
            f"A submission cannot be written as '{path.name}'. Use .csv, .csv.gz, .zip or .parquet."
        )
    submission.attrs = {}
    if suffix == ".parquet":
        try:
            return submission.to_parquet(index=False)
        except ImportError as error:
            raise KitError(
                "Writing Parquet needs pyarrow. Run `pip install pyarrow`, or write .csv."
            ) from error
    compression = {"method": method, "archive_name": f"{inner}{'' if suffix else '.csv'}"}
    options = {"sep": "\t" if suffix == ".tsv" else ",", "index": False, "lineterminator": "\n"}
    submission.to_csv(buffer, compression=compression if method == "zip" else method, **options)
    return buffer.getvalue()
