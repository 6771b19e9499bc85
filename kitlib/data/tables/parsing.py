"""The one reader of tables as people save them: CSV in its many dialects, .xlsx and Parquet."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib._arguments import local_path
from kitlib._errors import KitError, some, warn
from kitlib._files import PathLike
from kitlib.data.tables.cells import MISSING, as_text, as_values
from kitlib.data.tables.table import column_key
from kitlib.data.tables.unpacking import decode_text, read_parquet, sheets_as_csv, unpacked_bytes

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 100
_UNNAMED = re.compile(r"(Unnamed: \d+(\.\d+)?)?")
# From 3.1, pandas reads every float exactly, and warns about this option.
_OLD_PANDAS = tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1)
_EXACT_FLOATS = {"float_precision": "round_trip"} if _OLD_PANDAS else {}


def read_frame(
    path: PathLike,
    *,
    text_columns: Sequence[str] = (),
    expect: Sequence[str] = (),
    encoding: str | None = None,
) -> pd.DataFrame:
    """Read a table file. The format is told by the content.

    `text_columns` stay text. They and `expect` help to find the header, and are spelled in the result as
    they are here. With neither, the first named column stays text.
    """
    return read_numbered(path, text_columns=text_columns, expect=expect, encoding=encoding).reset_index(
        drop=True
    )


def read_numbered(
    path: PathLike, *, text_columns: Sequence[str], expect: Sequence[str], encoding: str | None = None
) -> pd.DataFrame:
    """`read_frame`, indexed by the row numbers that an editor or a spreadsheet shows."""
    path = local_path("source", path)
    data = unpacked_bytes(path)
    if data.startswith(b"PAR1"):
        frame = read_parquet(data, path)
        return tidy_frame(frame, text_columns, expect).set_axis(np.arange(1, len(frame) + 1))
    known = {column_key(name) for name in (*text_columns, *expect)}
    texts = (
        sheets_as_csv(data, path) if data.startswith(b"PK\x03\x04") else [decode_text(data, path, encoding)]
    )
    del data
    sheets = [_lines(text) for text in texts]
    del texts
    headers = [(header, lines) for lines in sheets if (header := _find_header(lines, known))]
    if not headers:
        raise KitError(f"'{path}' is empty. Check the path, or save the table again.")
    (hits, delimiter, names, start), lines = max(headers, key=lambda found: found[0][0])
    if sum(header[0] == hits for header, _ in headers) > 1:
        warn(f"'{path}' has several sheets with these columns. Only the first of them is read.")

    names = _spelled(names, (*text_columns, *expect))
    if not known:
        text_columns = [name for name in names if not _UNNAMED.fullmatch(name)][:1]
    frame = _parse(path, lines, start, delimiter, names, text_columns)
    for position, name in enumerate(names):
        if frame[position].dtype.kind == "O":
            column, where = frame[position], f"'{path}', column {name!r}"
            frame[position] = (
                as_text(column) if name in text_columns else as_values(column, where, delimiter == ";")
            )
    return _named(frame, names, f"'{path}'")


def tidy_frame(frame: pd.DataFrame, text_columns: Sequence[str], expect: Sequence[str]) -> pd.DataFrame:
    """A copy of a typed frame with the column names and the text columns that `read_frame` gives."""
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    names = _spelled([str(name) for name in frame.columns], (*text_columns, *expect))
    frame = _named(frame.reset_index(drop=True).copy(), names, "the table")
    for name in text_columns if text_columns or expect else frame.columns[:1]:
        if name in frame:
            frame[name] = as_text(frame[name])
    return frame


def _lines(text: str) -> list[str]:
    """Not `splitlines`, which also splits at characters that a cell may hold."""
    return (text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text).split("\n")


def _find_header(lines: list[str], known: set[str]) -> tuple[int, str, list[str], int] | None:
    """How many known names the header has, the delimiter, the names, and the first line after them."""
    best, found = None, None
    for delimiter in _DELIMITERS:
        rows = []
        for number, line in enumerate(islice(lines, _HEADER_WITHIN)):
            fields = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
            if _filled(fields) and not line.lower().startswith("sep="):
                rows.append((number, fields))
        if not rows:
            continue
        width, agree = Counter(len(fields) for _, fields in reversed(rows)).most_common(1)[0]
        full = min(width, np.median([_filled(fields) for _, fields in rows])) - 1
        for number, fields in rows:
            hits = len(known & {column_key(field) for field in fields})
            # A title has fewer cells than the rows below it, even when a spreadsheet pads it with delimiters.
            fits = len(fields) >= width - 1 and _filled(fields) >= max(full, min(2, full + 1))
            rank = (hits, fits, width > 1, agree, -number, width)
            if best is None or rank > best:
                best, found = rank, (hits, delimiter, fields, number + 1)
    return found


def _filled(fields: list[str]) -> int:
    return sum(1 for field in fields if field.strip())


def _spelled(names: list[str], wanted: Sequence[str]) -> list[str]:
    names = [name.replace("\ufeff", "").strip() for name in names]
    spelling = {column_key(name): name for name in wanted if name not in names}
    return [name if name in wanted else spelling.get(column_key(name), name) for name in names]


def _named(frame: pd.DataFrame, names: list[str], where: str) -> pd.DataFrame:
    """Name the columns, without a saved index and without the empty columns of a spreadsheet."""
    kept: dict[str, pd.Series] = {}
    for position, name in enumerate(names):
        column = frame.iloc[:, position]
        if _UNNAMED.fullmatch(name):
            if column.isna().all() or (not kept and column.dtype.kind == "i"):
                continue
            name = name or f"Unnamed: {position}"
        if name in kept:
            raise KitError(f"Two columns of {where} are named {name!r}. Rename or remove one.")
        kept[name] = column
    return pd.DataFrame(kept, index=frame.index, copy=False)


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
    number, blank = start, delimiter + ' \t\n\xa0"\x1a'
    while number < len(lines):
        row, used = lines[number], 1
        if _count_cells(row, delimiter) != width:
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
        if row.lstrip(blank):
            yield number + 1, row
        number += used


def _parse(
    path: Path, lines: list[str], start: int, delimiter: str, names: list[str], text_columns: Sequence[str]
) -> pd.DataFrame:
    while (
        len(names) > 1
        and not names[-1]
        and start < len(lines)
        and lines[start].count(delimiter) < len(names) - 1
    ):
        names.pop()  # Only the header ends with a delimiter.
    rows = dict(_rows(path, lines, start, delimiter, len(names)))
    if not rows:
        raise KitError(
            f"'{path}' has no rows below its header ({some(names)}). Check that it is the whole table."
        )
    if repeated := [number for number, row in rows.items() if row == lines[start - 1]]:
        raise KitError(f"'{path}', row {repeated[0]} repeats the header. Remove that row.")
    columns = range(len(names))
    text = [position for position in columns if names[position] in text_columns]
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
            na_values={position: MISSING for position in columns if position not in text},
            skipinitialspace=True,
            low_memory=False,
            **_EXACT_FLOATS,
        )
        return frame.set_axis(list(rows))
    except ValueError as error:
        raise KitError(
            f"'{path}' cannot be read as a table ({error}). Look for an unclosed quote."
        ) from error
