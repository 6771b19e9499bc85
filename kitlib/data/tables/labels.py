"""From the label cells that people write to 0 and 1, soft labels, classes, grades or numbers."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some, warn
from kitlib.data.tables.cells import MISSING, as_text, as_values, cell_text, parse_number, plain, rows_of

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
Meaning = float | str


def read_labels(
    cells: pd.Series,
    where: str,
    positive: object = None,
    classes: Sequence[object] | None = None,
    task: str | None = None,
) -> tuple[pd.Series, tuple[str, ...]]:
    """The labels and the class names of a column that is indexed by row number.

    The column is text. A regression's may be numbers already, read as its file's other numbers are.
    """
    where = f"{where}, column {cells.name!r}"
    missing = cells.isna() | cells.isin(MISSING)
    if missing.any():
        raise KitError(
            f"{where}: the label is missing in {rows_of(cells, missing)}. "
            "Fill in or remove those rows. For a table without labels, leave out `target`."
        )
    if task == "regression":
        return _numbers(cells, where), (str(cells.name),)
    if task in ("multiclass", "ordinal") or classes is not None:
        labels, names = _classes(cells, where, classes, task)
        return _typed(labels, names), names

    values, spellings = _meanings(cells)
    if positive is not None:
        _warn_of_merging(cells, values, where)
        return _one_against_the_rest(values, spellings, where, positive)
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
        warn(
            f"{where}: each cell was read as one class, but some look like several labels. Pass "
            f'separator={mark!r} to split them, or task="multiclass" to keep them whole.'
        )
    elif len(numbers) > _MANY_NUMBERS:
        warn(
            f"{where}: its {len(numbers):,} different numbers were read as that many classes. Pass "
            'task="regression" for amounts, task="ordinal" for grades, or task="multiclass" to confirm.'
        )
    return _typed(labels, names), names


def read_label_lists(
    cells: pd.Series, where: str, separator: str, classes: Sequence[object] | None
) -> tuple[pd.Series, tuple[str, ...]]:
    """`read_labels` for several labels in a cell. An empty cell has none."""
    where = f"{where}, column {cells.name!r}"
    filled = cells[cells.notna() & ~cells.isin(MISSING)].astype(str)
    words = filled.str.split(None if separator == " " else separator.strip(" "), regex=False).explode()
    words = words.astype(object).map(str.strip).loc[lambda words: words != ""]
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


def _meanings(cells: pd.Series) -> tuple[pd.Series, dict[Meaning, str]]:
    """What each cell means, and the commonest spelling of each meaning."""
    counts = cells.value_counts().to_dict()
    meanings = {cell: meaning_of(cell) for cell in sorted(counts, key=lambda cell: (-counts[cell], cell))}
    spellings = {meaning: POINT_ZERO.sub(r"\1", cell) for cell, meaning in reversed(meanings.items())}
    return cells.map(meanings), spellings


def _warn_of_merging(cells: pd.Series, values: pd.Series, where: str) -> None:
    pairs = pd.DataFrame({"cell": cells.to_numpy(), "value": values.to_numpy()}).drop_duplicates()
    merged = pairs[pairs["value"].duplicated(keep=False)].groupby("value", sort=False)["cell"]
    if merged.ngroups:
        listed = some(" and ".join(map(repr, sorted(spellings))) for _, spellings in merged)
        warn(
            f"{where}: spellings were merged into one class: {listed}. Spell them alike, or to keep them "
            "apart, list each in classes=[...]."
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


def _classes(
    cells: pd.Series, where: str, classes: Sequence[object] | None, task: str | None
) -> tuple[pd.Series, tuple[str, ...]]:
    """Each cell as the name of its class, and the names in order."""
    if classes is None:
        values, named = _meanings(cells)
        named = {key: named[key] for key in sorted(named, key=lambda key: (isinstance(key, str), key))}
        if task == "ordinal" and (words := values.map(lambda value: isinstance(value, str))).any():
            raise KitError(
                f"{where}: {rows_of(cells, words)} is no number, so the order of the grades is not known. "
                "Correct it, or list them from the lowest up in classes=[...]."
            )
        if task == "ordinal":
            named = {key: name.replace(",", ".") for key, name in named.items()}
        labels, names = values.map(named), tuple(named.values())
    else:
        names, least = tuple(map(cell_text, classes)), 2 if task else 3
        if isinstance(classes, str) or len(set(names)) != len(names) or len(names) < least:
            remedy = "" if task else " For 2, pass `positive`."
            raise KitError(f"classes={classes!r} must list {least} or more different classes.{remedy}")
        exact, named = set(names), {meaning_of(name): name for name in names}
        labels = cells.map({one: one if one in exact else named.get(meaning_of(one)) for one in set(cells)})
        if (unknown := labels.isna()).any():
            raise KitError(f"{where}: {rows_of(cells, unknown)} is not in `classes`. Correct it, or add it.")
    if len(names) < 2:
        raise KitError(
            f"{where} holds fewer than two different labels. Check `target`, or list all in classes=[...]."
        )
    _warn_of_merging(cells, labels, where)
    return labels, names


def _typed(labels: pd.Series, names: tuple[str, ...]) -> pd.Series:
    integers = all(name.isdecimal() and len(name) < 16 and str(int(name)) == name for name in names)
    return labels.astype("int64") if integers else labels


def _one_against_the_rest(
    values: pd.Series, spellings: dict[Meaning, str], where: str, positive: object
) -> tuple[pd.Series, tuple[str, ...]]:
    chosen = list(map(meaning_of, positive if isinstance(positive, list | tuple | set) else [positive]))
    if not chosen or any(meaning not in spellings for meaning in chosen):
        found = some(sorted(spellings.values()), limit=12)
        raise KitError(f"{where}: positive={positive!r} does not occur. Choose from: {found}.")
    others = [name for meaning, name in spellings.items() if meaning not in chosen]
    names = (others[0] if len(others) == 1 else "other", "+".join(sorted(spellings[one] for one in chosen)))
    return values.isin(chosen).astype("int64"), names


def _check_guess(
    cells: pd.Series, values: pd.Series, spellings: dict[Meaning, str], where: str, *, binary: bool
) -> None:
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


def _likely_separator(spellings: dict[Meaning, str]) -> str | None:
    """A mark that splits some cell into several labels which also stand alone."""
    for mark in " ,;|":
        parts = (name.split(mark) for name in spellings.values() if mark in name)
        if any(sum(meaning_of(word) in spellings for word in words) > 1 for words in parts):
            return mark
    return None
