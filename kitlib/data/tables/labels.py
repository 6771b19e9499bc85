"""From the label cells that people write to 0 and 1, soft labels, classes, grades or numbers."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from kitlib._errors import KitError, SeveralReadings, in_python, setting, some, warn
from kitlib.data.tables.cells import (
    MISSING,
    as_text,
    as_values,
    cell_text,
    decimal_marks,
    parse_number,
    plain,
    rows_of,
)
from kitlib.data.tables.table import Table
from kitlib.tasks.metrics import Metric, formula_of

# (negative, positive) words that leave no doubt.
PAIRS = [
    ("false", "true"),
    ("no", "yes"),
    ("n", "y"),
    ("negative", "positive"),
    ("neg", "pos"),
    ("benign", "malignant"),
]
POINT_ZERO = re.compile(r"^(-?\d+)[.,]0$")  # How pandas saves whole numbers once a column has a gap.
_MANY_NUMBERS = 20
_NAMES_CLASSES = re.compile(r"(?i:class|categor|species|[\W_]id$)|[a-z]I[dD]$")
_NO_LABEL = (*MISSING, "None")
_LIST = re.compile(r"""\[.*\]|[({]['"].*[)}]""", re.DOTALL)
_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,;'"][^,;]*)""")
Meaning = float | str
Spellings = dict[Meaning, str]
Classes = Sequence[object] | None
Labels = tuple[pd.Series, tuple[str, ...]]  # Each row's label, and the classes' names.


def read_labels(
    cells: pd.Series, where: str, positive: object = None, classes: Classes = None, task: str | None = None
) -> Labels:
    """The labels and the class names of a column that is indexed by row number.

    The column is text. A regression's may be numbers already, read as its file's other numbers are.
    """
    where = f"{where}, column {cells.name!r}"
    chosen = _positive_labels(positive)
    _check_named(cells, where, chosen if classes is None else classes)
    if task == "regression":
        return _numbers(cells, where), (str(cells.name),)
    if task in ("multiclass", "ordinal") or classes is not None:
        labels, names = _classes(cells, where, classes, task)
        return _typed(labels, names), names

    values, spellings = _meanings(cells)
    if positive is not None:
        own = values.isin(list(map(meaning_of, chosen)))
        _check_merging(cells[own], values[own], where, listed=len(chosen) > 1)
        return _one_against_the_rest(values, spellings, where, chosen)
    numbers = [meaning for meaning in spellings if isinstance(meaning, float)]
    if len(numbers) == len(spellings) and all(0 <= number <= 1 for number in numbers):
        return values.astype("int64" if set(numbers) <= {0, 1} else "float64"), ("0", "1")
    for pair in PAIRS:
        if set(spellings) <= set(pair):
            names = (spellings.get(pair[0], pair[0]), spellings.get(pair[1], pair[1]))
            return (values == pair[1]).astype("int64"), names
    _check_guess(cells, values, spellings, where, binary=task == "binary")
    labels, names = _classes(cells, where, None, None)
    if mark := likely_separator(spellings):
        raise SeveralReadings(
            f"{where}: some cells look like several labels, which can be split or kept whole.",
            [{"separator": mark}, {"task": "multiclass"}],
        )
    if len(numbers) > _MANY_NUMBERS and not _NAMES_CLASSES.search(str(cells.name)):
        raise SeveralReadings(
            f"{where}: its {len(numbers):,} different numbers may be amounts, grades or classes.",
            [{"task": "regression"}, {"task": "ordinal"}, {"task": "multiclass"}],
        )
    return _typed(labels, names), names


def _positive_labels(positive: object) -> list[object]:
    if positive is None:
        return []
    return list(positive) if isinstance(positive, list | tuple | set) else [positive]


def _check_named(cells: pd.Series, where: str, listed: Iterable[object]) -> None:
    """Refuse missing labels. A word such as NA counts as missing, unless it is `listed` as a class."""
    words = cells.isin(set(_NO_LABEL).difference(map(cell_text, listed)))
    missing = cells.isna() | words
    if missing.any():
        as_class = ""
        if words.any():
            as_class = f" If {cells[words].iloc[0]!r} is a class, list all in {setting('classes')}."
        unlabelled = in_python(" For a table without labels, leave out `target`.")
        raise KitError(
            f"{where}: the label is missing in {rows_of(cells, missing)}. Fill in or remove those rows."
            f"{as_class}{unlabelled}"
        )


def check_grade_order(table: Table, metric: Metric) -> None:
    """Refuse a metric of grades where the classes are words that were only sorted by their spelling."""
    formula = formula_of(metric)
    is_graded = formula is not None and formula.tasks[0] == "ordinal"
    if not is_graded or table.task != "multiclass" or not isinstance(table.target, str):
        return
    words = [meaning for meaning in map(meaning_of, table.classes) if isinstance(meaning, str)]
    if words and words == sorted(words):
        raise KitError(
            f"{setting('metric', metric.name)} needs the order of the grades, and that of "
            f"{some(table.classes, 12)} is not known. List them from the lowest up in {setting('classes')}, "
            f"with {setting('task', 'ordinal')}."
        )


def holds_lists(cells: pd.Series) -> bool:
    """Whether the cells are lists, as Python or JSON writes them."""
    distinct = cells.dropna().unique()
    return len(distinct) > 0 and all(_LIST.fullmatch(str(cell)) for cell in distinct)


def _without_brackets(cells: pd.Series, where: str, separator: str) -> pd.Series:
    def items(cell: str) -> list[str]:
        inner = cell[1:-1] if re.search("[,;'\"]", cell) else ",".join(cell[1:-1].split())
        return ["".join(groups).strip() for groups in _ITEM.findall(inner)]

    lists = cells.map(items)
    meanings = {meaning_of(label) for labels in lists for label in labels}
    if meanings <= {0, 1} and lists.map(len).nunique() == 1:
        raise KitError(
            f"{where} holds 0/1 vectors. Give each place a column, and list those in {setting('target')}."
        )
    odd = lists.map(lambda labels: any(separator in label for label in labels))
    if odd.any():
        raise KitError(
            f"{where}: a label in {rows_of(cells, odd)} holds {separator!r}. "
            f"Pass another {setting('separator')}."
        )
    return lists.map(separator.join)


def read_label_lists(cells: pd.Series, where: str, separator: str, classes: Classes) -> Labels:
    """`read_labels` for several labels in a cell. An empty cell has none."""
    where = f"{where}, column {cells.name!r}"
    filled = cells.dropna().astype(str)
    _check_named(filled, where, () if classes is None else classes)
    if holds_lists(filled):
        filled = _without_brackets(filled, where, separator)
    mark = None if separator == " " else separator.strip(" ")  # None splits at any run of spaces.
    words = filled.str.split(mark, regex=False).explode()
    words = words.dropna().astype(object).map(str.strip)
    words = words.loc[words != ""]
    labels, names = _classes(words, where, classes, "multilabel")
    rows: dict[int, list[str]] = {row: [] for row in cells.index}
    for row, label in labels.items():
        rows[row].append(label)
    return pd.Series(map(separator.join, rows.values()), cells.index), names


def meaning_of(cell: object) -> Meaning:
    """'1', '1.0' and '1,0' are one label, and so are 'Benign' and 'benign'."""
    text = plain(cell_text(cell)).strip()
    number = parse_number(text)
    return text.casefold() if number is None or abs(number) >= 2**53 else number


def class_positions(names: Iterable[object], classes: Sequence[str]) -> np.ndarray:
    """Where each name is among the classes, or -1. A class is named by its spelling, never by its position.

    >>> class_positions([2, "1.0", 0, "mel"], ("1", "2", "MEL")).tolist()
    [1, 0, -1, 2]
    """
    exact = {name: place for place, name in enumerate(classes)}
    alike = {meaning_of(name): place for name, place in exact.items()}
    return np.array([exact.get(cell_text(name), alike.get(meaning_of(name), -1)) for name in names], int)


def _meanings(cells: pd.Series) -> tuple[pd.Series, Spellings]:
    """What each cell means, and the commonest spelling of each meaning."""
    counts = cells.value_counts().to_dict()
    commonest_first = sorted(counts, key=lambda cell: (-counts[cell], cell))
    meanings = {cell: meaning_of(cell) for cell in commonest_first}
    spellings = {meaning: POINT_ZERO.sub(r"\1", cell) for cell, meaning in reversed(meanings.items())}
    return cells.map(meanings), spellings


def _check_merging(cells: pd.Series, values: pd.Series, where: str, listed: bool) -> None:
    """Warn where several spellings became one class, and refuse where they may be different classes.

    'Nevus' is 'nevus', and '1.0' is '1'. But 'A' and 'a', or '1.1' and '1.10', can be two classes.
    """
    pairs = pd.DataFrame({"cell": cells.to_numpy(), "value": values.to_numpy()}).drop_duplicates()
    shared = pairs[pairs["value"].duplicated(keep=False)]
    merged = [sorted(spellings) for _, spellings in shared.groupby("value", sort=False)["cell"]]
    for spellings in merged:
        distinct = {POINT_ZERO.sub(r"\1", plain(cell)).replace(",", ".") for cell in spellings}
        first = spellings[0]
        if len(distinct) > 1 and not listed and (len(first) < 3 or isinstance(meaning_of(first), float)):
            raise KitError(
                f"{where}: {' and '.join(map(repr, spellings))} may be one class or several. Spell them "
                f"alike, or list the classes that you mean in {setting('classes')}."
            )
    if merged:
        examples = some(" and ".join(map(repr, spellings)) for spellings in merged)
        warn(
            f"{where}: spellings were merged into one class: {examples}. To keep them apart, list each in "
            f"{setting('classes')}."
        )


def _numbers(cells: pd.Series, where: str) -> pd.Series:
    numbers = cells if cells.dtype.kind in "iuf" else as_values(as_text(cells), where)
    numbers = pd.to_numeric(numbers, errors="coerce")
    odd = ~(numbers.abs() <= np.finfo("float32").max)
    if odd.any():
        raise KitError(
            f"{where}: a regression's target must be a finite number, which {rows_of(cells, odd)} is not. "
            "Correct or remove those rows."
        )
    return numbers


def _classes(cells: pd.Series, where: str, classes: Classes, task: str | None) -> Labels:
    """Each cell as the name of its class, and the names in order."""
    if classes is None:
        labels, names = _found_classes(cells, where, task)
    else:
        labels, names = _listed_classes(cells, where, classes, task)
    if len(names) < 2:
        raise KitError(
            f"{where} holds fewer than two different labels. Check {setting('target')}, or list all in "
            f"{setting('classes')}."
        )
    _check_merging(cells, labels, where, listed=classes is not None)
    return labels, names


def _found_classes(cells: pd.Series, where: str, task: str | None) -> Labels:
    """The classes that the cells hold: numbers first, from the lowest up, and then words."""
    values, spellings = _meanings(cells)
    in_order = sorted(spellings, key=lambda meaning: (isinstance(meaning, str), meaning))
    named = {meaning: spellings[meaning] for meaning in in_order}
    if dotted := [
        word for word in named if isinstance(word, str) and word[-1:] == "." and word[:-1] in named
    ]:
        raise KitError(
            f"{where}: {rows_of(cells, values.isin(dotted))} differs from another class only by a full stop. "
            f"Spell them alike, or list the classes that you mean in {setting('classes')}."
        )
    if task == "ordinal":
        words = values.map(lambda value: isinstance(value, str))
        if words.any():
            raise KitError(
                f"{where}: {rows_of(cells, words)} is no number, so the order of the grades is not known. "
                f"Correct it, or list them from the lowest up in {setting('classes')}."
            )
        if decimal_marks(cells) == ",.":
            raise KitError(
                f"{where}: the grades {some(named.values())} may have decimals or thousands. Write them "
                "without thousands separators, and with fewer or more than three decimals."
            )
        named = {meaning: name.replace(",", ".") for meaning, name in named.items()}
    return values.map(named), tuple(named.values())


def _listed_classes(cells: pd.Series, where: str, classes: Sequence[object], task: str | None) -> Labels:
    """The classes that the user listed, in that order. A cell that names none of them is refused."""
    names = tuple(map(cell_text, classes))
    least = 2 if task else 3
    if isinstance(classes, str) or len(set(names)) != len(names) or len(names) < least:
        remedy = "" if task else f" For 2, pass {setting('positive')}."
        raise KitError(f"{setting('classes', classes)} must list {least} or more different classes.{remedy}")
    spellings = cells.unique()
    found = zip(spellings, class_positions(spellings, names), strict=True)
    labels = cells.map({cell: names[place] if place >= 0 else None for cell, place in found})
    unknown = labels.isna()
    if unknown.any():
        raise KitError(
            f"{where}: {rows_of(cells, unknown)} is not in {setting('classes')}. Correct it, or add it."
        )
    return labels, names


def _typed(labels: pd.Series, names: tuple[str, ...]) -> pd.Series:
    """The labels as integers, if every class is named by a plain whole number."""
    integers = all(name.isdecimal() and len(name) < 16 and str(int(name)) == name for name in names)
    return labels.astype("int64") if integers else labels


def _one_against_the_rest(values: pd.Series, spellings: Spellings, where: str, named: list[object]) -> Labels:
    chosen = list(map(meaning_of, named))
    positive = named[0] if len(named) == 1 else named
    if not chosen or any(meaning not in spellings for meaning in chosen):
        found = some(sorted(spellings.values()), limit=12)
        raise KitError(f"{where}: {setting('positive', positive)} does not occur. Choose from: {found}.")
    others = [name for meaning, name in spellings.items() if meaning not in chosen]
    negative_name = others[0] if len(others) == 1 else "other"
    positive_name = "+".join(sorted(spellings[meaning] for meaning in chosen))
    return values.isin(chosen).astype("int64"), (negative_name, positive_name)


def _check_guess(cells: pd.Series, values: pd.Series, spellings: Spellings, where: str, binary: bool) -> None:
    """Refuse a column that is not plainly several classes."""
    numbers = [meaning for meaning in spellings if isinstance(meaning, float)]
    sizes = values.value_counts()
    if numbers and len(numbers) < len(spellings):
        words = values.map(lambda value: isinstance(value, str)).astype(bool)
        fewer = words if words.mean() <= 0.5 else ~words
        raise KitError(
            f"{where} mixes numbers and words, as in {rows_of(cells, fewer)}. Correct those rows. If each "
            f"value is a class, pass {setting('task', 'multiclass')}. If a cell can hold several labels, "
            f"pass {setting('separator', likely_separator(spellings) or ' ')}."
        )
    if any(0 < number < 1 for number in numbers):
        outside = values.isin([number for number in numbers if not 0 <= number <= 1])
        raise KitError(
            f"{where}: shares must lie between 0 and 1, unlike {rows_of(cells, outside)}. Correct or remove "
            f"those rows. For amounts, grades or classes, pass {_other_tasks()}."
        )
    if len(spellings) <= 2 or binary:
        raise SeveralReadings(
            f"{where} holds {some(sorted(spellings.values()), limit=12)}, and it is not clear what is "
            "positive.",
            [{"positive": spellings[meaning]} for meaning in sizes.index[::-1][:2]],
        )
    if odd := [number for number in numbers if number < 0 or not number.is_integer()]:
        raise KitError(
            f"{where}: {rows_of(cells, values.isin(odd))} is neither a class number from 0 up, nor are all "
            f"labels between 0 and 1. Correct or remove those rows, or pass {_other_tasks()}."
        )
    if len(sizes) == 3 and sizes.iloc[2] == 1 and sizes.iloc[0] > 2:
        raise KitError(
            f"{where} has two classes, and a third only in {rows_of(cells, values == sizes.index[2])}. If "
            "that is a typing error or a row of totals, correct or remove it. If not, list all in "
            f"{setting('classes')}."
        )


def _other_tasks() -> str:
    return " or ".join(setting("task", task) for task in ("regression", "ordinal", "multiclass"))


def likely_separator(spellings: Spellings) -> str | None:
    """A mark that splits cells into labels which also stand alone, or which recur in many combinations."""
    for mark in ";|, ":
        parts = [[meaning_of(word) for word in name.split(mark)] for name in spellings.values()]
        alone = any(len(words) > 1 and sum(word in spellings for word in words) > 1 for words in parts)
        distinct = {word for words in parts for word in words}
        lengths = set(map(len, parts))
        most = sum(map(len, parts)) if mark in ";|" else len(parts)
        if alone or (len(distinct) < most and len(lengths) > 1):
            return mark
    return None
