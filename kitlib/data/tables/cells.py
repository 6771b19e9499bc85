"""What the text in a table's cells means: missing values, and numbers as people write them."""

import re
import unicodedata

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some, warn

_SPREADSHEET_ERRORS = ("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!")
MISSING = ("", "NA", "N/A", "n/a", "na", "NaN", "nan", "NULL", "null", "<NA>", *_SPREADSHEET_ERRORS)
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
# For each decimal mark, a number that may have its thousands set apart.
_GROUPED = {
    ".": re.compile(r"[-+]?(\d+|[1-9]\d{0,2}([, ']\d{3})+)(\.\d+)?"),
    ",": re.compile(r"[-+]?(\d+|[1-9]\d{0,2}([. ']\d{3})+)(,\d+)?"),
}
_UNIT = re.compile(r"( [^\W\d]{1,5}| ?%)$")
_SAMPLE = 200
_MOST_CODES = 10  # So few different numbers in a column of text may well be codes of categories.
# What a spreadsheet's last rows are called.
SUMMARY = re.compile(
    r"((grand |sub)?tota(l|ls|le|al)|sum|summe|gesamt\w*|somme|suma|average|mean|count|итого|合计|合計)\W*",
    re.I,
)


def as_text(column: pd.Series) -> pd.Series:
    """Stripped text, in which 7.0 is '7' and an empty cell is missing."""
    try:
        codes, values = pd.factorize(column)
    except TypeError:  # Cells that hold lists.
        codes, values = pd.factorize(column.map(cell_text, na_action="ignore"))
    text = [cell_text(value).strip() or np.nan for value in values.tolist()]
    return pd.Series(np.array([*text, np.nan], dtype=object)[codes], index=column.index)


def cell_text(value: object) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    if isinstance(value, list | tuple | set | np.ndarray):
        return str([cell_text(item) for item in value])
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else str(value)


def plain(text: str) -> str:
    """One spelling for what looks alike: full-width digits, no-break spaces, macOS's separate accents."""
    return text if text.isascii() else unicodedata.normalize("NFKC", text).replace("\u2212", "-")


def parse_number(text: str) -> float | None:
    """The value of a number with a decimal point or a decimal comma."""
    text = plain(text)
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def rows_of(column: pd.Series, mask: pd.Series | np.ndarray) -> str:
    """Name rows by their number and their cell."""
    cells = column[mask].items()
    return some(f"row {row}" if pd.isna(cell) else f"row {row} ({cell})" for row, cell in cells)


def decimal_marks(column: pd.Series) -> str | None:
    """The decimal marks with which all of a column's text can be numbers. None if it holds neither."""
    cells = {cell_text(cell).strip() for cell in column.dropna().unique().tolist()}.difference(MISSING)
    if not any("." in cell or "," in cell for cell in cells):
        return None
    return "".join(mark for mark in ",." if all(_fits(plain(cell), mark) for cell in cells))


def _fits(text: str, mark: str) -> bool:
    other_mark = "." if mark == "," else ","
    simple = _NUMBER.fullmatch(text) and other_mark not in text
    return bool(simple or _GROUPED[mark].fullmatch(text))


def as_values(column: pd.Series, where: str, decimal: str | None = None) -> pd.Series:
    """Numbers, where only their spelling kept pandas from seeing them. Other columns stay text.

    `decimal` is the file's decimal mark, if it is known. It settles a column of cells such as 1,250.
    """
    codes, cells = pd.factorize(column)
    texts = [cell_text(cell).strip() for cell in cells.tolist()]
    values = [np.nan if text in MISSING else unicodedata.normalize("NFC", text) for text in texts]
    if values != cells.tolist():
        column = pd.Series(np.array([*values, np.nan], dtype=object)[codes], index=column.index)
    sample = column.dropna().iloc[:_SAMPLE]
    if len(sample) and 2 * sum(map(_looks_numeric, sample)) <= len(sample):
        return column

    spellings = {value: plain(value) for value in values if isinstance(value, str)}
    attempts = [_read_grouped(spellings, mark) for mark in ",."]
    readings = [reading for reading in attempts if reading is not None]
    if len(readings) == 2:
        example = next((value for value in spellings if "," in value), None)
        if decimal == "." or (example is None and not decimal):
            readings.reverse()
        elif not decimal:
            warn(
                f"{where}: the comma in {example!r} may mark decimals or thousands, so the column stays "
                "text. Save it without thousands separators and with decimal points."
            )
            return column
    numbers = readings[0] if readings else {value: parse_number(value) for value in spellings}
    if odd := [value for value, number in numbers.items() if number is None]:
        odd = [value for value in odd if not _looks_numeric(value)] or odd
        warn(
            f"{where} holds numbers, but stays text because of {rows_of(column, column.isin(odd))}. "
            "To use it as numbers, correct or empty those cells."
        )
        return column
    result = column.map(numbers).astype("float64")
    whole = all(text.lstrip("+-").isdigit() and len(text) < 16 for text in spellings.values())
    return result.astype("int64") if whole and result.notna().all() else result


def check_categories(column: pd.Series) -> None:
    """Refuse numbers that a unit or a stray cell has kept as text: a model would see categories."""
    if column.dtype.kind != "O" or isinstance(column.dtype, pd.CategoricalDtype):
        return
    cells = [cell_text(cell) for cell in column.dropna().unique()[:_SAMPLE]]
    odd = [cell for cell in cells if not _looks_numeric(_UNIT.sub("", cell))]
    if len(cells) - len(odd) > max(_MOST_CODES, len(odd)):
        raise KitError(
            f"The column {column.name!r} holds numbers as text, such as {some(map(repr, odd or cells), 3)}. "
            'Correct it with pandas.to_numeric, or for categories convert it with .astype("category").'
        )


def _looks_numeric(text: str) -> bool:
    return any(pattern.fullmatch(plain(text)) for pattern in (_NUMBER, *_GROUPED.values()))


def _read_grouped(spellings: dict[str, str], mark: str) -> dict[str, float | None] | None:
    """The values, if all of them can be written with this decimal mark."""
    if not all(map(_GROUPED[mark].fullmatch, spellings.values())):
        return None
    to_python = str.maketrans({" ": None, "'": None, ".": None, ",": None, mark: "."})
    return {value: float(text.translate(to_python)) for value, text in spellings.items()}
