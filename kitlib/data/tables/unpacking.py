"""What a table file holds, whatever its wrapping: compression, text encodings, .xlsx and Parquet."""

import csv
import gzip
import io
import re
import zipfile
import zlib
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from kitlib._errors import KitError, some, warn
from kitlib._optional import require
from kitlib.data import limits

HEADER_WITHIN = 100  # Rows from the top.
# Given every encoding to choose from, the detector misreads short files. Ids and numbers look like noise to
# it, so it judges the header alone, and leniently. What it offers still fits the whole file.
_DETECTION = {
    "cp_isolation": ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be", "cp1252"],
    "steps": 1,
    "chunk_size": 32,
    "threshold": 1.5,
    "preemptive_behaviour": False,
}
# Western words have an accent or two. Another alphabet, read as Windows-1252, has many, or signs for letters.
_NOT_WESTERN = re.compile(r"[À-ÿ]{3}|[^\0-\x7f]{4}|[a-z][³¹¿¾¼][a-z]")
_SAVE = "Save it as CSV (UTF-8), .xlsx or Parquet."


def unpacked_bytes(path: Path) -> bytes:
    """The file's bytes, out of a gzip or of a zip with one member, as Kaggle serves single files."""
    try:
        _check_bytes(path.stat().st_size, path)
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            with gzip.open(io.BytesIO(data)) as packed:
                unpacked = io.BytesIO()
                while unpacked.write(packed.read(2**24)):
                    _check_bytes(unpacked.tell(), path)
                data = unpacked.getvalue()
        elif data.startswith(b"PK\x03\x04"):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                _check_bytes(sum(member.file_size for member in archive.infolist()), path)
                names = [name for name in archive.namelist() if not re.search("^__MACOSX/|/$", name)]
                if "[Content_Types].xml" in names:
                    return data
                if len(names) != 1:
                    raise KitError(f"'{path}' is a zip of {some(names)}, not one table. Unpack it. {_SAVE}")
                with archive.open(names[0]) as member:
                    data = member.read(archive.getinfo(names[0]).file_size + 1)
    except FileNotFoundError as error:
        remedy = f"Check the path; the working directory is '{Path.cwd()}'."
        raise KitError(f"'{path}' does not exist. {remedy}") from error
    except (OSError, EOFError, RuntimeError, zlib.error, zipfile.BadZipFile) as error:
        raise KitError(f"'{path}' cannot be read ({error}). Check the path, or download it again.") from error
    return data


def _check_bytes(size: int, path: Path) -> None:
    _check(size, limits.MAX_TABLE_BYTES, "bytes", path)


def check_shape(path: Path, rows: int = 0, columns: int = 0) -> None:
    _check(rows, limits.MAX_ROWS, "rows", path)
    _check(columns, limits.MAX_COLUMNS, "columns", path)
    _check(rows * columns, limits.MAX_TABLE_CELLS, "cells", path)


def _check(found: int, limit: int, unit: str, path: Path) -> None:
    if found > limit:
        raise KitError(
            f"'{path}' holds more than {limit:,} {unit}, the limit for a table. "
            "Read the part that you need with pandas, and pass the DataFrame."
        )


def decode_text(data: bytes, path: Path, encoding: str | None) -> str:
    advice = 'Name its encoding, as in read_table(..., encoding="cp1251").'
    guess = None
    if encoding is None:
        detector = require("charset_normalizer", "Reading a table")
        match = max(detector.from_bytes(data, **_DETECTION), key=_preference, default=None)
        if match is None:
            raise KitError(f"'{path}' is not a table in UTF-8, UTF-16 or Windows-1252. {advice} Or: {_SAVE}")
        text = str(match)
        if not match.bom and "utf_8" not in match.could_be_from_charset:
            guess = match.encoding
    else:
        try:
            text = data.decode(encoding)
        except (LookupError, TypeError, UnicodeError) as error:
            raise KitError(f"'{path}' cannot be read with {encoding=} ({error}). {advice}") from error
    if (nul := text.find("\0")) >= 0:
        line = text.count("\n", 0, nul) + 1
        raise KitError(f"'{path}' is not a table, or is damaged: line {line} holds a NUL character. {_SAVE}")
    if guess == "cp1252" and (odd := _NOT_WESTERN.search(text)):
        raise KitError(
            f"'{path}' is not UTF-8, and as Windows-1252 it holds {odd[0]!r}. {advice} Or: {_SAVE}"
        )
    if guess:
        warn(
            f"'{path}' is not UTF-8 and does not state its encoding, so it is read as {guess}, which is a "
            f"guess. Confirm it with read_table(..., encoding={guess!r}), or name another."
        )
    return text.removeprefix("\ufeff")


def _preference(match: Any) -> tuple[bool, ...]:
    """The detector's own first choice would take sound UTF-8 with a '€' for Windows-1252."""
    return match.bom, "utf_8" in match.could_be_from_charset, "cp1252" in match.could_be_from_charset


def read_parquet(data: bytes, path: Path) -> pd.DataFrame:
    parquet = require("pyarrow.parquet", "Reading Parquet")
    try:
        stated = parquet.read_metadata(io.BytesIO(data))
        check_shape(path, stated.num_rows, stated.num_columns)
        _check_bytes(sum(stated.row_group(n).total_byte_size for n in range(stated.num_row_groups)), path)
        return pd.read_parquet(io.BytesIO(data))
    except (OSError, ValueError) as error:
        raise KitError(f"'{path}' is a damaged Parquet file ({error}). Download or save it again.") from error


def sheets_as_csv(data: bytes, path: Path) -> list[str]:
    """Each visible sheet as CSV text, so that spreadsheets take the same road as text files."""
    openpyxl = require("openpyxl", "Reading .xlsx")
    try:
        sheets = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True).worksheets
        return [_sheet_as_csv(sheet, path) for sheet in sheets if sheet.sheet_state == "visible"]
    except (KitError, MemoryError):
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise.
        raise KitError(f"'{path}' cannot be read as a workbook ({error}). {_SAVE}") from error


def _sheet_as_csv(sheet: Any, path: Path) -> str:
    """Only the columns that are filled near the top, where the header is: a far cell then costs nothing."""
    sheet.reset_dimensions()  # Some programs state a wrong size, which would cut the table short.
    top = islice(sheet.iter_rows(values_only=True), HEADER_WITHIN)
    used = sorted({column for row in top for column, value in enumerate(row) if value is not None})
    if not used:
        return ""
    text, previous, filled = io.StringIO(), None, 0
    writer = csv.writer(text, lineterminator="\n")
    for number, row in enumerate(sheet.iter_rows(max_col=used[-1] + 1), 1):
        # openpyxl gives one and the same object for every row that the file leaves out.
        writer.writerow(() if row is previous else [_shown(row[column]) for column in used])
        filled, previous = filled + (row is not previous), row
        check_shape(path, filled, len(used))
        _check(number, limits.MAX_ROWS, "rows", path)
        _check_bytes(text.tell(), path)
    return text.getvalue().rstrip("\n")


def _shown(cell: Any) -> str:
    if cell.value is None:
        return ""
    if type(cell.value) is int and re.fullmatch("0+", cell.number_format):  # The id 123, shown as 00123.
        return str(cell.value).zfill(len(cell.number_format))
    return " ".join(str(cell.value).splitlines())
