"""Writing predictions in the shape of a competition's sample submission."""

import io
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib._arguments import local_path, whole_number
from kitlib._errors import KitError, in_python, setting, some, warn
from kitlib._files import PathLike, write_bytes
from kitlib.data.ids import bare_ids
from kitlib.data.tables.cells import as_text, cell_text
from kitlib.data.tables.labels import class_positions, meaning_of
from kitlib.data.tables.table import column_key
from kitlib.members.base import Member
from kitlib.scoring import matching
from kitlib.scoring.matching import class_of, id_index, positions, pred_columns_in, read_columns, spelled_as
from kitlib.scoring.predictions import Output, on_scale, output_of, scale_of
from kitlib.tasks.formulas import MOST_GUESSES, are_probabilities, guesses_of, likeliest
from kitlib.tasks.kinds import Binary, Multiclass, Multilabel, Ordinal, Regression, Task, sums_to_one
from kitlib.tasks.metrics import metric_for, reads

_COMPRESSION = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zip": "zip"}
_OTHER_FORMATS = {".xlsx", ".xls", ".json", ".jsonl", ".feather", ".pkl", ".npy", ".zst", ".7z", ".tar"}
_WIDE = 50  # Beyond so many columns, a sample's first rows show enough of how its values are written.
_JOINERS = ("__", "_", "-", ".", ":", "/", " ")


def write_submission(
    predictions: Member | pd.DataFrame | PathLike,
    sample: pd.DataFrame | PathLike,
    out: PathLike,
    *,
    classes: Sequence[object] | None = None,
    separator: str | None = None,
    top: int | None = None,
    encoding: str | None = None,
) -> Path:
    """Write predictions with the sample submission's columns and row order.

    The file scores what the member reports: it holds labels where the member's metric scores labels, and
    where the sample has room for nothing else. Ids match with or without an image extension. `pred` fills
    the sample's one value column, and `pred_<name>` its column `<name>`.

    Args:
        predictions: A run, a blend, a stack or a tuned member; its `.test` or what its `.predict` gives; a
            file of either; or ready-made labels under the sample's column names.
        sample: The competition's sample submission.
        out: The file to write: CSV, unless it ends in .gz, .zip, .bz2, .xz, .tsv or .parquet.
        classes: `(negative, positive)`, where a binary competition wants labels, or a column for each class.
            For a file, also the grades to round to, or the classes of which each row has one.
        separator: Join the labels above 0.5 in one cell with this. By default, as the training table did.
        top: How many of the likeliest classes to rank in one cell. By default as many as the sample's cells
            hold, or else the k of a metric "map@<k>".
        encoding: That of the files that are read, such as "cp1251".

    Returns:
        The path of the file.

    >>> import tempfile
    >>> predictions = pd.DataFrame({"image": ["b", "a"], "pred_0": [0.9, 0.2], "pred_1": [0.1, 0.8]})
    >>> sample = pd.DataFrame({"image": ["a.jpg", "b.jpg"], "label": 0})
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_submission(predictions, sample, f"{folder}/submission.csv").read_text().split()
    ['image,label', 'a.jpg,1', 'b.jpg,0']
    """
    path = local_path("out", out)
    if path.is_dir() or str(out).endswith("/"):
        raise KitError(f"`out` is the folder '{out}'. Name the file, as in '{path / 'submission.csv'}'.")
    if separator is not None and not (isinstance(separator, str) and separator):
        raise KitError(f'separator={separator!r} is not valid. Give the text between labels, such as " ".')
    if top is not None:
        top = whole_number("top", top, 1, MOST_GUESSES)
    frame: Any = predictions.test if isinstance(predictions, Member) else predictions
    given, sample, own_id, sample_id = _read_both(frame, sample, separator, encoding)
    examples = _example_cells(sample, sample_id)
    names = dict(zip(spelled_as(given.columns, list(examples)), given.columns, strict=True))
    named_as_in_sample = [names[name] for name in examples if name in names]
    columns = pred_columns_in(given) or named_as_in_sample
    if not columns:
        raise KitError(
            f"The predictions need a column 'pred', or 'pred_<name>' columns, but have "
            f"{some(given.columns, 12)}. Pass a run's or a blend's .test, or labels under the sample's names."
        )
    ids = id_index(given[own_id], "the predictions")
    one_column = examples.shape[1] == 1
    long_ids = _id_for_each_value(given[own_id], columns, sample[sample_id]) if one_column else None
    held = ids if long_ids is None else long_ids
    rows = _rows_in_sample_order(sample[sample_id], held)

    may_be_labels = not top and len(columns) == examples.shape[1]
    if may_be_labels and _are_labels(given[columns], examples, named=columns == named_as_in_sample):
        filled = [_labels(given[column], held, separator)[rows] for column in columns]
    else:

        def source_values() -> np.ndarray:
            source = read_columns(on_scale(frame, "the predictions"), [own_id], ["pred"])
            return matching.finite_values(source, columns, ids, "the predictions")

        values = matching.finite_values(given, columns, ids, "the predictions")
        output = _output(frame, given[columns], values, classes, separator)
        filled = _from_numbers(
            output, values, source_values, examples, rows, classes=classes, top=top, long=long_ids is not None
        )

    typed = {name: _typed_as(examples[name], column) for name, column in zip(examples, filled, strict=True)}
    submission = pd.DataFrame({sample_id: sample[sample_id].to_numpy(), **typed})[list(sample.columns)]
    write_bytes(path, _file_content(submission, path))
    return path


def _example_cells(sample: pd.DataFrame, sample_id: str) -> pd.DataFrame:
    """The sample's value columns as text, which show how the competition writes its values."""
    row_count = _WIDE if sample.shape[1] > _WIDE else None
    return sample.drop(columns=sample_id).iloc[:row_count].apply(as_text)


def _rows_in_sample_order(sample_ids: pd.Series, held: pd.Index) -> np.ndarray:
    """For each of the sample's rows, its place among the predictions. Both must have the same ids."""
    wanted = id_index(sample_ids, "the sample")
    remedy = f"Predict every row of the test table. Where a row is several images, pass {setting('case')}."
    rows = positions(wanted, held, "the predictions", remedy)
    positions(held, wanted, "the sample", "Check that it is this test set's sample, or drop those rows.")
    return rows


def _from_numbers(
    output: Output,
    values: np.ndarray,
    source_values: Callable[[], np.ndarray],
    examples: pd.DataFrame,
    rows: np.ndarray,
    *,
    classes: Sequence[object] | None,
    top: int | None,
    long: bool,
) -> list[np.ndarray]:
    """The submission's value columns, from predictions that are numbers.

    `source_values` gives the probabilities or amounts behind ranks or labels. A `long` sample has a row for
    each image and target.
    """
    targets = spelled_as(map(class_of, output.task.columns), list(examples))
    by_name = examples.shape[1] > 1 or (len(targets) > 1 and examples.columns[0] in targets)
    first_column = examples.iloc[:, 0].dropna()
    one_cell = not long and not by_name
    guess_count, between = _guesses(output, first_column, top, one_cell)
    as_labels = one_cell and (bool(guess_count) or _asks_for_labels(output, first_column, classes))

    needs = reads(output.metric)
    if output.scale == "rank" and (as_labels or needs in ("decisions", "probabilities", "ranking")):
        values = source_values()
    elif output.scale == "label" and guess_count > 1:
        values = 2 * values + source_values()  # A tuned label stays the first guess.
    if output.metric.name == "rmsle":
        values = values.clip(0)
    if needs == "decisions" and not guess_count:
        values = output.task.decisions(values).astype("float64")

    if by_name:
        return _by_name(list(examples), values[rows], output.task)
    if guess_count:
        names = _class_names(output.task, first_column, classes, between)
        guesses = names[likeliest(values, guess_count)[rows]]
        return [np.array(list(map(between.join, guesses)), dtype=object)]
    if as_labels:
        return [_cells(output, first_column, values, classes)[rows]]
    return [values.ravel()[rows]]


def _read_both(
    predictions: pd.DataFrame | PathLike | None,
    sample: pd.DataFrame | PathLike,
    separator: str | None,
    encoding: str | None,
) -> tuple[pd.DataFrame, pd.DataFrame, str, str]:
    """The predictions, the sample as it is spelled, and the id column of each."""
    if predictions is None:
        raise KitError("There are no test predictions. Train with test records, or call .predict first.")
    given = _first_look(predictions, "predictions", ["pred"], encoding)
    own_id = next(iter(given.columns.difference(pred_columns_in(given), sort=False)), given.columns[0])
    template = read_sample(sample, encoding)
    by_key = {column_key(name): name for name in template.columns}
    shared = [name for name in given.columns if column_key(name) in by_key]
    # Where the columns have the same names, the id is the one that the sample does not fill with one value.
    unique = [name for name in shared if template[by_key[column_key(name)]].is_unique]
    if unique and own_id not in unique and len(template) != 1:
        own_id = unique[0]
    sample_id = by_key.get(column_key(own_id), template.columns[0])
    # In a file, ready-made labels such as 01 keep their spelling.
    copied = [] if isinstance(predictions, pd.DataFrame) or pred_columns_in(given) else shared
    text = [own_id, *(name for name in copied if separator or given[name].dtype.kind != "f")]
    return read_columns(predictions, text, ["pred"], encoding), template, own_id, sample_id


def read_sample(sample: pd.DataFrame | PathLike, encoding: str | None) -> pd.DataFrame:
    """The sample with its own spelling, unless it is a file too wide to be read as text."""
    seen = _first_look(sample, "sample", [], encoding)
    if isinstance(sample, pd.DataFrame):
        id_is_in_index = sample.shape[1] < seen.shape[1]
        return sample.reset_index() if id_is_in_index else sample
    if seen.shape[1] <= _WIDE or not seen.iloc[:, 0].is_unique:
        return read_columns(sample, list(seen.columns), (), encoding)
    return seen


def _first_look(
    source: pd.DataFrame | PathLike, name: str, expect: list[str], encoding: str | None
) -> pd.DataFrame:
    if not isinstance(source, str | os.PathLike | pd.DataFrame):
        raise KitError(f"{name} must be a DataFrame or a path, not a {type(source).__name__}.")
    frame = matching.peek(source, expect, encoding)
    if frame.shape[1] < 2:
        raise KitError(f"The {name} must have an id column and values, not only {list(frame.columns)}.")
    return frame


def _id_for_each_value(ids: pd.Series, columns: list[str], wanted: pd.Series) -> pd.Index | None:
    """An id for each value, row by row, if the sample's ids join image and target, as 'ID12__Dry_Total_g'."""
    if len(columns) > 1 and len(wanted) > len(ids):
        images = [id.rpartition("/")[2] for id in bare_ids(ids.astype(str))]
        known = set(wanted.astype(str))
        for joiner in _JOINERS:
            joined = [image + joiner + class_of(column) for image in images for column in columns]
            if known.intersection(joined):
                return id_index(joined, "the predictions")
    return None


def _are_labels(cells: pd.DataFrame, examples: pd.DataFrame, *, named: bool) -> bool:
    """Whether the cells are ready-made labels, to be copied as they are.

    They must be text. Unless the sample holds words too, any numbers among them must be whole.
    """
    if not (named or cells.shape[1] == 1) or any(column.dtype.kind in "biuf" for _, column in cells.items()):
        return False
    numbers = pd.to_numeric(cells.iloc[:, 0], errors="coerce").dropna()
    return _holds_words(examples.iloc[:, 0].dropna()) or bool((numbers % 1 == 0).all())


def _labels(cells: pd.Series, ids: pd.Index, separator: str | None) -> np.ndarray:
    missing = cells.isna().to_numpy()
    if separator is None and missing.any():
        raise KitError(
            f"The label is missing for {some(ids[missing])}. Fill it in, or pass separator= if a cell holds "
            "any number of labels."
        )
    return cells.astype(object).fillna("").map(cell_text).to_numpy(dtype=object)


def _output(
    frame: object,
    cells: pd.DataFrame,
    values: np.ndarray,
    classes: Sequence[object] | None,
    separator: str | None,
) -> Output:
    """What the frame says of itself, if it still has those columns; or else what the arguments say."""
    names = tuple(class_of(str(column)) for column in cells)
    known = output_of(frame)
    integers = all(dtype.kind in "biu" for dtype in cells.dtypes)
    zeros_and_ones = integers and np.isin(values, (0, 1)).all()
    if known:  # Since then, it may have been given other columns, or the classes' own numbers.
        holds_class_numbers = integers and not zeros_and_ones and not known.task.scaled
        if known.task.columns != list(cells) or holds_class_numbers:
            known = None
    task = None
    if classes is not None and len(names) == 1:
        if isinstance(classes, str) or len(classes) < 2:
            raise KitError(f"classes={classes!r} is not valid. Pass (negative, positive), or all the grades.")
        kind = Binary if len(classes) == 2 else Ordinal
        task = kind(tuple(map(cell_text, classes)))
        if len(classes) == 2 and not known and not are_probabilities(values):
            raise KitError("classes=(negative, positive) needs probabilities. Apply a sigmoid first.")
    scale = "label" if zeros_and_ones and (known or names == ("pred",)) else scale_of(frame)
    if known:
        return replace(known, task=task or known.task, scale=scale, separator=separator or known.separator)
    one_class = separator is None and (classes is not None or sums_to_one(values))
    guess: Task
    if task:
        guess = task
    elif len(names) == 1:
        guess = Regression(names)
    else:
        guess = Multiclass(names) if one_class else Multilabel(names)
    return Output(guess, scale, metric_for("auc", guess), separator)


def _guesses(output: Output, examples: pd.Series, top: int | None, one_cell: bool) -> tuple[int, str]:
    """How many classes to rank in a cell, or 0; and what sets them apart."""
    task = output.task
    if not one_cell or task.scaled or task.outputs == 1:
        if top:
            asked = in_python(f"{top=}")
            raise KitError(
                f"{asked} needs predictions for several classes, and a sample with one value column."
            )
        return 0, ""
    lists, between = listed_words(examples, task.classes, output.separator)
    longest = max(lists, key=len, default=[])
    shown = len(longest) if task.exclusive else 1
    example = between.join(longest)
    decimals = {word for words in lists for word in words[1:] if re.fullmatch(r"\d*\.\d+", word)}
    if shown > 1 and not top and decimals.difference(task.classes):
        raise KitError(
            f"The sample's cells, such as {example!r}, seem to hold confidences. Write those cells yourself"
            + in_python(" and pass them under the sample's names, or pass top= for ranked classes.", ".")
        )
    of_metric = guesses_of(output.metric.name) or 0
    if shown > 1 and not (top or of_metric or any(are_guesses(words, task.classes) for words in lists)):
        remedy = in_python(
            f"Pass top=1 for one class, or top={shown} for ranked ones.",
            f"Put one class in those cells or, for ranked ones, pass {setting('metric', f'map@{shown}')}.",
        )
        raise KitError(f"The sample's cells, such as {example!r}, hold several words, but no class. {remedy}")
    if top:
        count = top
    elif shown > 1:
        count = shown
    else:
        count = of_metric
    split = [name for name in task.classes if between in name]
    if count > 1 and split:
        raise KitError(
            f"Ranked guesses are set apart by {between!r}, which {some(map(repr, split))} hold. Rename the "
            "classes as the competition spells them"
            + in_python(", pass another separator=, or pass top=1.", ".")
        )
    return count, between


def listed_words(
    examples: Iterable[str], classes: Sequence[str], separator: str | None = None
) -> tuple[list[list[str]], str]:
    """The words in those of a sample's cells that are not one class, and what sets them apart."""
    cells = np.array(list(dict.fromkeys(examples))[:100], dtype=object)
    cells = cells[class_positions(cells, classes) < 0]
    marks = [mark for mark in ",;| " if any(mark in cell for cell in cells)]
    between = separator or next(iter(marks), " ")
    return [[word for word in cell.split(between) if word.strip()] for cell in cells], between


def are_guesses(words: list[str], classes: Sequence[str]) -> bool:
    """Whether the words of a sample's cell are ranked classes, and not a filler such as "no label"."""
    return all(map(str.isdigit, words)) or bool((class_positions(words, classes) >= 0).any())


def _class_names(
    task: Task, examples: pd.Series, classes: Sequence[object] | None, between: str | None = None
) -> np.ndarray:
    """The classes' names as the training table had them, or as `classes` renames them all."""
    given = [] if classes is None else list(map(cell_text, classes))
    if len(given) == len(task.classes) and (class_positions(given, task.classes) < 0).all():
        return np.array(given, dtype=object)
    shown = pd.Series([word for cell in examples.unique() for word in cell.split(between)], dtype=object)
    if classes is None and len(shown) and not _holds_words(shown) and _holds_words(pd.Series(task.classes)):
        remedy = in_python(
            "Pass classes= with what to write for each, in that order: their own names, or numbers. If it "
            "wants one class's probability, rename that column of the predictions to 'pred'.",
            f"Write the labels as the sample does. For one class's probability, pass {setting('positive')}.",
        )
        raise KitError(
            f"The sample's '{examples.name}' holds numbers, but the classes are {some(task.classes)}. "
            f"{remedy}"
        )
    return np.array(task.classes, dtype=object)


def _asks_for_labels(output: Output, examples: pd.Series, classes: Sequence[object] | None) -> bool:
    """Whether the sample's one column is to hold classes by name, and not the predictions' numbers."""
    task = output.task
    words = _holds_words(examples)
    needs = reads(output.metric)
    if task.outputs > 1 and (task.scaled or not (task.exclusive or output.separator)):
        raise KitError(
            f"The sample has the one column '{examples.name}', but the predictions are for "
            f"{some(task.classes, 12)}, and are not known to be classes whose probabilities sum to 1. "
            + in_python(
                "Pass separator= for several labels in a cell or classes= for one, or name the wanted column "
                "'pred'.",
                f"Check {setting('target')} and {setting('task')}.",
            )
        )
    if task.outputs > 1 or classes is not None:
        return True
    if task.name == "regression":
        is_outside_0_to_1 = output.scale == "label" and not words and not _are_within_0_and_1(examples)
        unknown_labels = words or is_outside_0_to_1
    else:
        unknown_labels = words and not task.scaled and -1 in class_positions(examples.unique(), task.classes)
    if unknown_labels:
        raise KitError(
            f"The sample's '{examples.name}' holds labels such as {some(examples.unique(), 3)}, but the "
            "predictions are numbers. "
            + in_python(
                "Name the labels with classes=(negative, positive), or all the grades.",
                f"Check {setting('target')}, or write the labels as the sample does.",
            )
        )
    if task.name == "regression":
        return False
    grades = task.scaled and needs is None and _holds_integers(examples)
    return words or grades or needs == "decisions" or output.scale == "label"


def _cells(
    output: Output, examples: pd.Series, values: np.ndarray, classes: Sequence[object] | None
) -> np.ndarray:
    """Each row's class or labels, spelled as the training table had them."""
    task = output.task
    labels = np.array(task.classes, dtype=object)
    numbered = len(examples) and not _holds_words(examples) and _holds_words(pd.Series(labels))
    if isinstance(task, Ordinal):
        return (task.grades if numbered else labels)[task.nearest(values[:, 0])]
    if isinstance(task, Binary):
        chosen = task.decisions(values[:, 0]).astype("int64")
        return chosen if numbered and classes is None else labels[chosen]
    if not task.exclusive:
        # An empty row gets its likeliest label, unless the labels were scored or tuned just as they are.
        as_scored = reads(output.metric) == "decisions" or output.scale == "label"
        chosen = task.decisions(values) if as_scored else output.labelled(task.decisions(values), values)
        return np.array([str(output.separator).join(labels[row]) for row in chosen], dtype=object)
    return _class_names(task, examples, classes)[values.argmax(axis=1)]


def _by_name(wanted: list[str], values: np.ndarray, task: Task) -> list[np.ndarray]:
    names = list(map(class_of, task.columns))
    if isinstance(task, Binary):
        names = list(task.classes)
        values = np.hstack([1 - values, values])
    found = dict(zip(spelled_as(names, wanted), values.T, strict=True))
    if absent := [name for name in wanted if name not in found]:
        if task.scaled or not set(found) <= set(wanted):
            raise KitError(
                f"The sample has the columns {some(wanted, 12)}, but the predictions are for "
                f"{some(found, 12)}. "
                + in_python(
                    "Name them pred_<column>, or for a binary target pass classes=(negative, positive).",
                    f"Check {setting('target')} and {setting('task')}.",
                )
            )
        warn(f"The sample has {some(absent, 12)}, which the predictions lack. They were written as 0.")
    return [found.get(name, np.zeros(len(values))) for name in wanted]


def _typed_as(examples: pd.Series, column: np.ndarray) -> np.ndarray:
    """Integers where the sample has them, as long as that changes no value and no class's spelling."""
    if column.dtype == object:
        whole = pd.Series(column).str.fullmatch(r"0|-?[1-9][0-9]{0,14}").all()
    else:
        whole = ((np.floor(column) == column) & (np.abs(column) < 2**53)).all()
    return column.astype("int64") if whole and _holds_integers(examples.dropna()) else column


def _holds_integers(cells: pd.Series) -> bool:
    return all(re.fullmatch(r"[-+]?\d+", str(cell)) for cell in cells.unique())


def _are_within_0_and_1(cells: pd.Series) -> bool:
    return bool(cells.map(meaning_of).between(0, 1).all())


def _holds_words(cells: pd.Series) -> bool:
    return any(isinstance(meaning_of(cell), str) for cell in cells.unique())


def _file_content(submission: pd.DataFrame, path: Path) -> bytes:
    method = _COMPRESSION.get(path.suffix.lower())
    inner = Path(path.stem) if method else path
    suffix = inner.suffix.lower()
    if suffix in _OTHER_FORMATS or (method and suffix == ".parquet"):
        raise KitError(f"A submission cannot be written as '{path.name}'. Use .csv, .gz, .zip or .parquet.")
    if suffix == ".parquet":
        try:
            return submission.to_parquet(index=False)
        except ImportError as error:
            raise KitError("Parquet needs pyarrow. Run `pip install pyarrow`, or write .csv.") from error
    compression: dict[str, str] | str | None = method
    if method == "zip":
        compression = {"method": method, "archive_name": str(inner) if suffix else f"{inner}.csv"}
    delimiter = "\t" if suffix == ".tsv" else ","
    buffer = io.BytesIO()
    submission.to_csv(buffer, sep=delimiter, index=False, lineterminator="\n", compression=compression)
    return buffer.getvalue()
