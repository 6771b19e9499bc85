"""From the label cells that people write to 0 and 1, soft labels, classes, grades or numbers."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some, warn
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


class AmountsOrClasses(KitError):
    """A column of many whole numbers, which a caller who knows the metric can settle."""


def read_labels(
    cells: pd.Series, where: str, positive: object = None, classes: Classes = None, task: str | None = None
) -> Labels:
    """The labels and the class names of a column that is indexed by row number.

    The column is text. A regression's may be numbers already, read as its file's other numbers are.
    """
    where = f"{where}, column {cells.name!r}"
    chosen = (
        list(positive) if isinstance(positive, list | tuple | set) else [positive] * (positive is not None)
    )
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
    if mark := _likely_separator(spellings):
        raise KitError(
            f"{where}: some cells look like several labels. Pass separator={mark!r} to split them, or "
            'task="multiclass" to keep them whole.'
        )
    if len(numbers) > _MANY_NUMBERS and not _NAMES_CLASSES.search(str(cells.name)):
        raise AmountsOrClasses(
            f"{where}: its {len(numbers):,} different numbers may be amounts or classes. Pass "
            'task="regression" for amounts, task="ordinal" for grades, or task="multiclass" for classes.'
        )
    return _typed(labels, names), names


def _check_named(cells: pd.Series, where: str, listed: Iterable[object]) -> None:
    words = cells.isin(set(_NO_LABEL).difference(map(cell_text, listed)))
    if (missing := cells.isna() | words).any():
        as_class = (
            f" If {cells[words].iloc[0]!r} is a class, list all in classes=[...]." if words.any() else ""
        )
        raise KitError(
            f"{where}: the label is missing in {rows_of(cells, missing)}. Fill in or remove those rows."
            f"{as_class} For a table without labels, leave out `target`."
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
    if {meaning_of(item) for one in lists for item in one} <= {0, 1} and lists.map(len).nunique() == 1:
        raise KitError(f"{where} holds 0/1 vectors. Give each place a column, and list those as `target`.")
    if (odd := lists.map(lambda one: any(separator in item for item in one))).any():
        raise KitError(
            f"{where}: a label in {rows_of(cells, odd)} holds {separator!r}. Pass another separator=."
        )
    return lists.map(separator.join)


def read_label_lists(cells: pd.Series, where: str, separator: str, classes: Classes) -> Labels:
    """`read_labels` for several labels in a cell. An empty cell has none."""
    where = f"{where}, column {cells.name!r}"
    filled = cells.dropna().astype(str)
    _check_named(filled, where, () if classes is None else classes)
    if holds_lists(filled):
        filled = _without_brackets(filled, where, separator)
    words = filled.str.split(None if separator == " " else separator.strip(" "), regex=False).explode()
    words = words.dropna().astype(object).map(str.strip).loc[lambda words: words != ""]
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
    meanings = {cell: meaning_of(cell) for cell in sorted(counts, key=lambda cell: (-counts[cell], cell))}
    spellings = {meaning: POINT_ZERO.sub(r"\1", cell) for cell, meaning in reversed(meanings.items())}
    return cells.map(meanings), spellings


def _check_merging(cells: pd.Series, values: pd.Series, where: str, listed: bool) -> None:
    """'Nevus' is 'nevus', and '1.0' is '1'. But 'A' and 'a', or '1.1' and '1.10', can be two classes."""
    pairs = pd.DataFrame({"cell": cells.to_numpy(), "value": values.to_numpy()}).drop_duplicates()
    merged = [
        sorted(one)
        for _, one in pairs[pairs["value"].duplicated(keep=False)].groupby("value", sort=False)["cell"]
    ]
    for one in merged:
        differ = len({POINT_ZERO.sub(r"\1", plain(cell)).replace(",", ".") for cell in one}) > 1
        if differ and not listed and (len(one[0]) < 3 or isinstance(meaning_of(one[0]), float)):
            raise KitError(
                f"{where}: {' and '.join(map(repr, one))} may be one class or several. Spell them alike, or "
                "list the classes that you mean in classes=[...]."
            )
    if merged:
        warn(
            f"{where}: spellings were merged into one class: "
            f"{some(' and '.join(map(repr, one)) for one in merged)}. To keep them apart, list each in "
            "classes=[...]."
        )


def _numbers(cells: pd.Series, where: str) -> pd.Series:
    numbers = cells if cells.dtype.kind in "iuf" else as_values(as_text(cells), where)
    numbers = pd.to_numeric(numbers, errors="coerce")
    if (odd := ~(numbers.abs() <= np.finfo("float32").max)).any():
        raise KitError(
            f"{where}: a regression's target must be a finite number, which {rows_of(cells, odd)} is not. "
            "Correct or remove those rows."
        )
    return numbers


def _classes(cells: pd.Series, where: str, classes: Classes, task: str | None) -> Labels:
    """Each cell as the name of its class, and the names in order."""
    if classes is None:
        values, named = _meanings(cells)
        named = {key: named[key] for key in sorted(named, key=lambda key: (isinstance(key, str), key))}
        if task == "ordinal" and (words := values.map(lambda value: isinstance(value, str))).any():
            raise KitError(
                f"{where}: {rows_of(cells, words)} is no number, so the order of the grades is not known. "
                "Correct it, or list them from the lowest up in classes=[...]."
            )
        if task == "ordinal" and decimal_marks(cells) == ",.":
            raise KitError(
                f"{where}: the grades {some(named.values())} may have decimals or thousands. Write them "
                "without thousands separators, and with fewer or more than three decimals."
            )
        if task == "ordinal":
            named = {key: name.replace(",", ".") for key, name in named.items()}
        labels, names = values.map(named), tuple(named.values())
    else:
        names, least = tuple(map(cell_text, classes)), 2 if task else 3
        if isinstance(classes, str) or len(set(names)) != len(names) or len(names) < least:
            remedy = "" if task else " For 2, pass `positive`."
            raise KitError(f"classes={classes!r} must list {least} or more different classes.{remedy}")
        found = zip(spellings := cells.unique(), class_positions(spellings, names), strict=True)
        labels = cells.map({cell: names[place] if place >= 0 else None for cell, place in found})
        if (unknown := labels.isna()).any():
            raise KitError(f"{where}: {rows_of(cells, unknown)} is not in `classes`. Correct it, or add it.")
    if len(names) < 2:
        raise KitError(f"{where} holds fewer than two different labels. Check `target`, or list `classes`.")
    _check_merging(cells, labels, where, listed=classes is not None)
    return labels, names


def _typed(labels: pd.Series, names: tuple[str, ...]) -> pd.Series:
    integers = all(name.isdecimal() and len(name) < 16 and str(int(name)) == name for name in names)
    return labels.astype("int64") if integers else labels


def _one_against_the_rest(values: pd.Series, spellings: Spellings, where: str, named: list[object]) -> Labels:
    chosen, positive = list(map(meaning_of, named)), named[0] if len(named) == 1 else named
    if not chosen or any(meaning not in spellings for meaning in chosen):
        found = some(sorted(spellings.values()), limit=12)
        raise KitError(f"{where}: positive={positive!r} does not occur. Choose from: {found}.")
    others = [name for meaning, name in spellings.items() if meaning not in chosen]
    names = (others[0] if len(others) == 1 else "other", "+".join(sorted(spellings[one] for one in chosen)))
    return values.isin(chosen).astype("int64"), names


def _check_guess(cells: pd.Series, values: pd.Series, spellings: Spellings, where: str, binary: bool) -> None:
    """Refuse a column that is not plainly several classes."""
    numbers, sizes = [meaning for meaning in spellings if isinstance(meaning, float)], values.value_counts()
    if numbers and len(numbers) < len(spellings):
        words = values.map(lambda value: isinstance(value, str)).astype(bool)
        raise KitError(
            f"{where} mixes numbers and words, as in "
            f"{rows_of(cells, words if words.mean() <= 0.5 else ~words)}. Correct those rows. If each value "
            'is a class, pass task="multiclass". If a cell can hold several labels, pass '
            f"separator={_likely_separator(spellings) or ' '!r}."
        )
    if any(0 < number < 1 for number in numbers):
        outside = values.isin([number for number in numbers if not 0 <= number <= 1])
        raise KitError(
            f"{where}: shares must lie between 0 and 1, unlike {rows_of(cells, outside)}. Correct or remove "
            'those rows. For amounts, pass task="regression"; for grades or classes, "ordinal" or '
            '"multiclass".'
        )
    if len(spellings) <= 2 or binary:
        raise KitError(
            f"{where} holds {some(sorted(spellings.values()), limit=12)}, and it is not clear what is "
            f"positive. Say so, as in read_table(..., positive={spellings[sizes.index[-1]]!r})."
        )
    if odd := [number for number in numbers if number < 0 or not number.is_integer()]:
        raise KitError(
            f"{where}: {rows_of(cells, values.isin(odd))} is neither a class number from 0 up, nor are all "
            'labels between 0 and 1. Correct or remove those rows, or pass task="regression", "ordinal" or '
            '"multiclass".'
        )
    if len(sizes) == 3 and sizes.iloc[2] == 1 and sizes.iloc[0] > 2:
        raise KitError(
            f"{where} has two classes, and a third only in {rows_of(cells, values == sizes.index[2])}. If "
            "that is a typing error or a row of totals, correct or remove it. If not, list all in "
            "classes=[...]."
        )


def _likely_separator(spellings: Spellings) -> str | None:
    """A mark that splits cells into labels which also stand alone, or which recur in many combinations."""
    for mark in ";|, ":
        parts = [[meaning_of(word) for word in name.split(mark)] for name in spellings.values()]
        alone = any(len(words) > 1 and sum(word in spellings for word in words) > 1 for words in parts)
        distinct, lengths = {word for words in parts for word in words}, set(map(len, parts))
        most = sum(map(len, parts)) if mark in ";|" else len(parts)
        if alone or (len(distinct) < most and len(lengths) > 1):
            return mark
    return None
