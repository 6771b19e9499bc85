"""From the label cells that people write to 0 and 1, soft labels or classes."""

from collections.abc import Sequence

import pandas as pd

from kitlib._errors import KitError, some
from kitlib.data.tables.cells import MISSING, cell_text, parse_number, plain, rows_of

# (negative, positive) words that leave no doubt.
_PAIRS = [
    ("false", "true"),
    ("no", "yes"),
    ("n", "y"),
    ("negative", "positive"),
    ("neg", "pos"),
    ("benign", "malignant"),
]


def read_labels(
    cells: pd.Series, where: str, positive: object = None, classes: Sequence[object] | None = None
) -> tuple[pd.Series, tuple[str, ...]]:
    """The labels and the class names of one column of text, which is indexed by row number."""
    where = f"{where}, column {cells.name!r}"
    missing = cells.isna() | cells.isin(MISSING)
    if missing.any():
        raise KitError(
            f"{where}: the label is missing in {rows_of(cells, missing)}. "
            "Fill in or remove those rows. For a table without labels, leave out `target`."
        )
    spellings: dict[float | str, str] = {}
    for cell in sorted((counts := cells.value_counts()).index, key=lambda cell: (-counts[cell], cell)):
        spellings.setdefault(_meaning(cell), cell)
    values = cells.map({cell: _meaning(cell) for cell in counts.index})
    found = some(sorted(spellings.values()), limit=12)

    if positive is not None:
        chosen = list(positive) if isinstance(positive, list | tuple | set) else [positive]
        if not chosen or any(_meaning(name) not in spellings for name in chosen):
            raise KitError(f"{where}: positive={positive!r} does not occur. Choose from: {found}.")
        meanings = [_meaning(name) for name in chosen]
        others = [name for meaning, name in spellings.items() if meaning not in meanings]
        names = (
            others[0] if len(others) == 1 else "other",
            "+".join(sorted(map(spellings.__getitem__, meanings))),
        )
        return values.isin(meanings).astype("int64"), names
    if classes is not None:
        named = {_meaning(name): cell_text(name) for name in classes}
        if isinstance(classes, str) or len(named) != len(classes) or len(named) < 3:
            raise KitError(
                f"classes={classes!r} must list 3 or more different classes. For 2, pass `positive`."
            )
        if (unknown := ~values.isin(named)).any():
            raise KitError(f"{where}: {rows_of(cells, unknown)} is not in `classes`. Correct it, or add it.")
        return _multiclass(values, named)

    numbers = [meaning for meaning in spellings if isinstance(meaning, float)]
    if len(numbers) == len(spellings) and all(0 <= number <= 1 for number in numbers):
        return values.astype("int64" if set(numbers) <= {0, 1} else "float64"), ("0", "1")
    for pair in _PAIRS:
        if set(spellings) <= set(pair):
            names = (spellings.get(pair[0], pair[0]), spellings.get(pair[1], pair[1]))
            return (values == pair[1]).astype("int64"), names
    if numbers and len(numbers) < len(spellings):
        words = values.map(lambda value: isinstance(value, str)).astype(bool)
        raise KitError(
            f"{where} mixes numbers and words, as in "
            f"{rows_of(cells, words if words.mean() <= 0.5 else ~words)}. Correct those rows. If each value "
            "is a class, list them all in classes=[...]."
        )
    if len(spellings) <= 2:
        raise KitError(
            f"{where} holds {found}, and it is not clear what is positive. "
            f"Say so, as in read_table(..., positive={min(spellings.values(), key=counts.get)!r})."
        )
    if odd := [number for number in numbers if number < 0 or not number.is_integer()]:
        raise KitError(
            f"{where}: {rows_of(cells, values.isin(odd))} is neither a class number from 0 up, nor are all "
            "labels between 0 and 1. Correct or remove those rows, or list the classes in classes=[...]."
        )
    sizes = values.value_counts()
    if len(sizes) == 3 and sizes.iloc[2] == 1 and sizes.iloc[0] > 2:
        raise KitError(
            f"{where} has two classes, and a third only in {rows_of(cells, values == sizes.index[2])}. If "
            "that is a typing error or a row of totals, correct or remove it. If not, list all in "
            "classes=[...]."
        )
    return _multiclass(
        values, {key: cell_text(key) if numbers else spellings[key] for key in sorted(spellings)}
    )


def _meaning(cell: object) -> float | str:
    """'1', '1.0' and '1,0' are one label, and so are 'Benign' and 'benign'."""
    text = plain(cell_text(cell)).strip()
    number = parse_number(text)
    return text.casefold() if number is None else number


def _multiclass(values: pd.Series, names: dict[float | str, str]) -> tuple[pd.Series, tuple[str, ...]]:
    labels = values.map(names)
    integers = all(name.isdecimal() and len(name) < 16 and str(int(name)) == name for name in names.values())
    return labels.astype("int64") if integers else labels, tuple(names.values())
