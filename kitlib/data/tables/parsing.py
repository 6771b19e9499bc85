"""The one reader of tables as people save them: CSV in its many dialects, .xlsx, Parquet and JSON."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from kitlib._arguments import local_path
from kitlib._errors import KitError, in_python, some
from kitlib._files import PathLike
from kitlib.data import limits
from kitlib.data.ids import has_image_extension
from kitlib.data.tables.cells import MISSING, SUMMARY, as_text, as_values, decimal_marks
from kitlib.data.tables.table import column_key
from kitlib.data.tables.unpacking import (
    HEADER_WITHIN,
    check_shape,
    decode_text,
    read_json_rows,
    read_parquet,
    sheets_as_csv,
    unpacked_bytes,
)

Names = Sequence[str]
_Rows = dict[int, str]  # The text of each, by its number.
HEAD_ROWS = 500
_HEAD_CHARACTERS = 2**21
_DELIMITERS = ",;\t|"
_UNNAMED = re.compile(r"(Unnamed: \d+(\.\d+)?)?")
_DIGITS = re.compile(r"\d+")
_HASH = re.compile(r"[\da-fA-F-]{8,}(\.\w+)?")
_ID_NAME = re.compile(r"(?i:(^|[\W_])(u?id|key|no|index)($|[\W_])|name|image|img|file|path)|I[dD]$|^$")
# From 3.1, pandas reads every float exactly, and warns about this option.
_OLD_PANDAS = tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1)
_EXACT_FLOATS = {"float_precision": "round_trip"} if _OLD_PANDAS else {}


class _Header(NamedTuple):
    hits: int  # How many of the expected names it has.
    delimiter: str
    names: list[str]
    lines: slice


def read_frame(
    path: PathLike, *, text_columns: Names = (), expect: Names = (), encoding: str | None = None
) -> pd.DataFrame:
    """Read a table file. The format is told by the content.

    `text_columns` stay text. They and `expect` help to find the header, and are spelled in the result as
    they are here. With neither, the first named column stays text. `encoding` is that of a text file.
    """
    return read_numbered(path, text_columns, expect, encoding).reset_index(drop=True)


def read_head(path: PathLike, expect: Names = (), encoding: str | None = None) -> pd.DataFrame:
    """The first rows of a table file, all as text. It is quick, however long the file is."""
    return read_numbered(path, (), expect, encoding, head=True).reset_index(drop=True)


def read_numbered(
    path: PathLike, text_columns: Names, expect: Names, encoding: str | None, head: bool = False
) -> pd.DataFrame:
    """`read_frame`, indexed by the row numbers that an editor or a spreadsheet shows."""
    path = local_path("source", path)
    data = unpacked_bytes(path)
    is_parquet = data.startswith(b"PAR1")
    if is_parquet or ".json" in path.suffixes[-2:]:
        frame = read_parquet(data, path) if is_parquet else read_json_rows(data, path)
        if head:
            return tidy_frame(frame.iloc[:HEAD_ROWS], (), expect).apply(as_text)
        return tidy_frame(frame, text_columns, expect).set_axis(np.arange(1, len(frame) + 1))
    known = {column_key(name) for name in (*text_columns, *expect)}
    workbook = data.startswith(b"PK\x03\x04")
    texts = sheets_as_csv(data, path) if workbook else [decode_text(data, path, encoding)]
    del data
    sheets = [_lines(text[:_HEAD_CHARACTERS] if head else text, path) for text in texts]
    del texts
    headers = [(header, lines) for lines in sheets if (header := _find_header(lines, known))]
    if not headers:
        raise KitError(f"'{path}' is empty, or has no header near its top. Check the path, or save it again.")
    header, lines = max(headers, key=lambda found: found[0].hits)
    if (header.hits or not known) and sum(other.hits == header.hits for other, _ in headers) > 1:
        by_pandas = in_python(", or pass pandas.read_excel(path, sheet_name=..., dtype=str)")
        raise KitError(f"'{path}' has several sheets with these columns. Keep one{by_pandas}.")

    check_shape(path, columns=len(header.names))
    names = spelled([" ".join(name.split("\n")) for name in header.names], (*text_columns, *expect))
    if head or not known:
        text_columns = [name for name in names if not _UNNAMED.fullmatch(name)][: None if head else 1]
    rows = _body(path, lines, header, names, head)
    _refuse_data_as_header(path, names, rows, header.delimiter, known)
    text = np.flatnonzero(pd.Index(names).isin(text_columns)).tolist()
    _drop_summary(rows, header.delimiter)
    frame = _parse(path, rows, header.delimiter, len(names), text)
    for position in text:
        frame[position] = as_text(frame[position])
    others = {
        position: f"'{path}', column {names[position]!r}" for position in frame.columns.difference(text)
    }
    _read_numbers(frame, others, path, rows, None if workbook else header.delimiter)
    return _named(frame, names, f"'{path}'")


def tidy_frame(frame: pd.DataFrame, text_columns: Sequence[str], expect: Sequence[str]) -> pd.DataFrame:
    """A copy of a typed frame with the column names and the text columns that `read_frame` gives."""
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    names = spelled([str(name) for name in frame.columns], (*text_columns, *expect))
    frame = _named(frame.reset_index(drop=True).copy(), names, "the table")
    for name in text_columns if text_columns or expect else frame.columns[:1]:
        if name in frame:
            frame[name] = as_text(frame[name])
    return frame


def _lines(text: str, path: Path) -> list[str]:
    """Not `splitlines`, which also splits at characters that a cell may hold."""
    text = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
    check_shape(path, rows=text.count("\n") - 1)
    return text.split("\n")


def _first_records(lines: list[str], delimiter: str) -> Iterator[tuple[slice, list[str]]]:
    """The lines and the cells of each record near the top that is not blank."""
    longest = 64 * limits.MAX_COLUMNS
    reader = csv.reader((line[:longest] + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    start = 0
    with suppress(csv.Error):  # A huge cell. If it is a mistake, reading its row will say so.
        for fields in reader:
            if _filled(fields) and not lines[start].lower().startswith("sep="):
                yield slice(start, reader.line_num), fields
            if (start := reader.line_num) >= HEADER_WITHIN or len(fields) > limits.MAX_COLUMNS:
                return


def _find_header(lines: list[str], known: set[str]) -> _Header | None:
    best_rank = None
    found = None
    for delimiter in _DELIMITERS:
        if not (rows := list(_first_records(lines, delimiter))):
            continue
        width, agree = Counter(len(fields) for _, fields in reversed(rows)).most_common(1)[0]
        full = min(width, np.median([_filled(fields) for _, fields in rows])) - 1
        for place, fields in rows:
            hits = len(known & {column_key(field) for field in set(fields)})
            # A title has fewer cells than the rows below it, even when a spreadsheet pads it with delimiters.
            fits = len(fields) >= width - 1 and _filled(fields) >= max(full, min(2, full + 1))
            rank = (hits, fits, width > 1, agree, -place.start, width)
            if best_rank is None or rank > best_rank:
                best_rank = rank
                found = _Header(hits, delimiter, fields, place)
    return found


def _refuse_data_as_header(
    path: Path, names: list[str], rows: _Rows, delimiter: str, known: set[str]
) -> None:
    """A header's names are unlike the cells below them. The expected names are judged, or else the first."""
    below = [fields for _, fields in _first_records(list(islice(rows.values(), 50)), delimiter)]
    columns = [[row[place].strip() for row in below if place < len(row)] for place in range(len(names))]
    unlike = [
        place
        for place, name in enumerate(names)
        if not has_image_extension(name) and not any(_alike(name, cell) for cell in columns[place])
    ]
    judged = [position for position, name in enumerate(names) if column_key(name) in known] or [0]
    # An id that is a word is like no other, so the rest of its row must tell.
    only_the_id = len(names) > 1 and unlike == judged[:1] and not _ID_NAME.search(names[unlike[0]])
    numbered = len(names) > 3 and all(map(str.isdecimal, names[1:])) and len(set(names)) == len(names)
    if set(unlike).isdisjoint(judged) or (only_the_id and not numbered):
        by_pandas = in_python(", or pass pandas.read_csv(path, names=[...], dtype=str)")
        raise KitError(
            f"'{path}' seems to have no header: its first row ({some(names)}) looks like the rows below it. "
            f"Add a line of column names at the top{by_pandas}."
        )


def _drop_summary(rows: _Rows, delimiter: str) -> None:
    """Leave out last rows such as "Total", where every other row starts with a number or a file's name."""
    firsts = (
        (number, next(filter(str.strip, row.replace('"', "").split(delimiter, 8)), "").strip())
        for number, row in reversed(rows.items())
    )
    last = dict(islice(firsts, 50))
    summary = list(takewhile(lambda number: SUMMARY.fullmatch(last[number]), last))
    others = list(last.values())[len(summary) :]
    if others and all(_DIGITS.search(cell) or has_image_extension(cell) for cell in others):
        for number in summary:
            del rows[number]


def _alike(name: str, cell: str) -> bool:
    """The same word, the same text around other digits, or hashes of one length."""
    hashes = len(name) == len(cell) and _HASH.fullmatch(name) and _HASH.fullmatch(cell)
    return bool(name and (hashes or _DIGITS.sub("0", name) == _DIGITS.sub("0", cell)))


def _filled(fields: list[str]) -> int:
    return sum(1 for field in fields if field.strip())


def spelled(names: list[str], wanted: Sequence[str]) -> list[str]:
    names = [name.replace("\ufeff", "").strip() for name in names]
    present = set(names)
    exact = set(wanted)
    spelling = {column_key(name): name for name in wanted if name not in present}
    return [name if name in exact else spelling.get(column_key(name), name) for name in names]


def _named(frame: pd.DataFrame, names: list[str], where: str) -> pd.DataFrame:
    """Name the columns, without a saved index and without the empty columns of a spreadsheet."""
    kept: dict[str, int] = {}
    for position, name in enumerate(names):
        if _UNNAMED.fullmatch(name):
            column = frame.iloc[:, position]
            if column.isna().all() or (not kept and column.dtype.kind == "i"):
                continue
            name = name or f"Unnamed: {position}"
        if name in kept:
            raise KitError(f"Two columns of {where} are named {name!r}. Rename or remove one.")
        kept[name] = position
    frame = frame.copy(deep=False) if len(kept) == len(names) else frame.iloc[:, list(kept.values())].copy()
    frame.columns = pd.Index(list(kept))
    frame.attrs = {}
    return frame


def _count_cells(line: str, delimiter: str) -> int | None:
    """Much quicker than a CSV parser. None unless every quote that opens also starts a cell and is closed."""
    if '"' in line:
        parts = line.split('"')
        line = '"'.join(parts[::2])
        if len(parts) != 2 * (line.count(delimiter + '"') + line.startswith('"')) + 1:
            return None
    return line.count(delimiter) + 1


def _rows(path: Path, lines: list[str], start: int, delimiter: str, width: int) -> Iterator[tuple[int, str]]:
    """The number and the text of each row that is not blank. pandas would pad a short row in silence."""
    number = start
    blank = delimiter + ' \t\n\xa0"\x1a'
    while number < len(lines):
        row = lines[number]
        used = 1  # Lines of the file.
        if row and _count_cells(row, delimiter) != width:
            if '"' not in row:
                check_shape(path, columns=row.count(delimiter))
            rest = (lines[index] + "\n" for index in range(number, len(lines)))
            reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True)
            try:
                fields = next(reader)
            except csv.Error as error:
                raise KitError(f"'{path}', row {number + 1}: {error}. Look for an unclosed quote.") from error
            used = reader.line_num
            row = "\n".join(lines[number : number + used])
            ragged = len(fields) < width or (len(fields) > width and _filled(fields[width:]))
            if ragged and row.strip(blank):
                raise KitError(
                    f"'{path}', row {number + 1} has {len(fields)} cells where the header has {width}: "
                    f"{row.strip()[:80]!r}. Complete or remove the row, and quote cells that hold "
                    f"{delimiter!r}."
                )
            parts = [line.split(delimiter) for line in row.split("\n") if line.strip()]
            if len(parts) > 1 and row.count('"') % 2 == 0 and all(len(part) == width for part in parts):
                joined = f"makes one row of rows {number + 1} to {number + used}"
                if '"' in map(str.strip, parts[0]):
                    raise KitError(
                        f"'{path}', row {number + 1} has a lone quote as a cell, which {joined}. If it is a "
                        "ditto mark, write the value in its place."
                    )
                raise KitError(
                    f"'{path}', row {number + 1} has a quote that {joined}, although each looks whole. "
                    "Remove stray quotes."
                    + in_python(" If they are meant, pass pandas.read_csv(path, dtype=str).")
                )
        if row.lstrip(blank):
            yield number + 1, row
        number += used


def _body(path: Path, lines: list[str], header: _Header, names: list[str], head: bool) -> _Rows:
    start = header.lines.stop
    delimiter = header.delimiter
    cells = lines[start].count(delimiter) + 1 if start < len(lines) else len(names)
    while len(names) > cells and not names[-1]:
        names.pop()  # Only the header ends with a delimiter.
    check_shape(path, sum(map(bool, lines)) - 1, len(names))
    most = None
    if head:  # A long file's lines end in one that was cut short.
        was_cut = sum(map(len, lines)) > _HEAD_CHARACTERS // 2
        most = min(HEAD_ROWS, len(lines) // 2) if was_cut else HEAD_ROWS
    rows = dict(islice(_rows(path, lines, start, delimiter, len(names)), most))
    if not rows:
        raise KitError(f"'{path}' has no rows below its header ({some(names)}). Check that it is complete.")
    header_text = "\n".join(lines[header.lines])
    if repeated := [number for number, row in rows.items() if row == header_text]:
        raise KitError(f"'{path}', row {repeated[0]} repeats the header. Remove that row.")
    return rows


def _parse(path: Path, rows: _Rows, delimiter: str, width: int, text: list[int]) -> pd.DataFrame:
    columns = range(width)
    body = io.BytesIO()
    body.writelines(f"{row}\n".encode() for row in rows.values())
    body.seek(0)
    try:
        frame = pd.read_csv(
            body,
            sep=delimiter,
            names=columns,
            usecols=columns,
            index_col=False,
            dtype=dict.fromkeys(text, object),
            keep_default_na=False,
            na_values=dict.fromkeys(set(columns).difference(text), MISSING),
            skipinitialspace=True,
            low_memory=False,
            **_EXACT_FLOATS,
        )
        return frame.set_axis(list(rows))
    except ValueError as error:
        remedy = "Look for an unclosed quote."
        raise KitError(f"'{path}' cannot be read as a table ({error}). {remedy}") from error


def _has_at_most_three_decimals(numbers: pd.Series) -> bool:
    return bool((numbers.round(3) == numbers).all())


def _read_numbers(
    frame: pd.DataFrame, columns: dict[int, str], path: Path, rows: _Rows, delimiter: str | None
) -> None:
    """Read 1.250 and 1,250 by the decimal mark that the other columns show.

    A workbook has no delimiter, and its numbers are in no doubt.
    """
    marks = {place: decimal_marks(frame[place]) for place in columns if frame[place].dtype.kind == "O"}
    commas = delimiter == ";" or "," in marks.values()
    # pandas has taken every point for a decimal one. That is in doubt only before exactly three digits.
    floats = [place for place in columns if frame[place].dtype.kind == "f" and frame[place].notna().any()]
    doubted = [place for place in floats if _has_at_most_three_decimals(frame[place].dropna())]
    shown = {*marks.values(), "." if len(doubted) < len(floats) else None}
    grouped = {}
    if delimiter and doubted and (commas or ",." in shown):
        spelled = _parse(path, rows, delimiter, frame.shape[1], doubted)
        points = {place: decimal_marks(spelled[place]) for place in doubted}
        grouped = {place: spelled[place] for place in doubted if points[place] == ",."}
        shown.update(points.values())
    clear = [mark for mark in ",." if delimiter and mark in shown]
    decimal = clear[0] if len(clear) == 1 else None
    for place in marks:
        # With nothing else to go by, semicolons are there because the comma is decimal.
        usual = delimiter == ";" and not clear and frame[place].astype(str).str.contains(",").any()
        frame[place] = as_values(frame[place], columns[place], "," if usual else decimal)
    for place, cells in grouped.items():
        if decimal == "," and delimiter != ",":
            frame[place] = as_values(cells, columns[place], decimal)
        elif commas and decimal != ".":
            example = next(cell for cell in cells.dropna() if "." in cell)
            by_pandas = in_python(", or pass pandas.read_csv(path, sep=..., thousands=...)")
            raise KitError(
                f"{columns[place]}: the point in {example!r} may mark decimals or thousands. Save the table "
                f"without thousands separators{by_pandas}."
            )
