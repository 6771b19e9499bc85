"""What a table file holds, whatever its wrapping: compression, text encodings, .xlsx, Parquet and JSON."""

import csv
import gzip
import io
import json
import re
import zipfile
import zlib
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from kitlib._errors import KitError, in_python, setting, some
from kitlib._optional import require
from kitlib.data import limits

HEADER_WITHIN = 100  # Rows from the top.
COCO_LABEL = "category_id"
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
            + in_python("Read the part that you need with pandas, and pass the DataFrame.", "Save a part.")
        )


def decode_text(data: bytes, path: Path, encoding: str | None) -> str:
    """Unicode's encodings show which they are. Others do not, and a guess among them garbles words."""
    try:
        return _as_table_text(data.decode(encoding or json.detect_encoding(data)), path)
    except (LookupError, TypeError, UnicodeError) as error:
        tried = f"with {setting('encoding', encoding)}" if encoding else "as Unicode"
        raise KitError(
            f"'{path}' is not a table that can be read {tried} ({error}). Name its encoding: Excel "
            f"saves Western text with {setting('encoding', 'cp1252')}, and Cyrillic with cp1251. Or: {_SAVE}"
        ) from error


def _as_table_text(text: str, path: Path) -> str:
    """Drop a byte-order mark, and refuse a NUL, at which pandas would cut a cell short."""
    if (nul := text.find("\0")) >= 0:
        line = text.count("\n", 0, nul) + 1
        raise KitError(f"'{path}' is not a table, or is damaged: line {line} holds a NUL character. {_SAVE}")
    return text.removeprefix("\ufeff")


def read_parquet(data: bytes, path: Path) -> pd.DataFrame:
    parquet = require("pyarrow.parquet", "Reading Parquet")
    try:
        stated = parquet.read_metadata(io.BytesIO(data))
        check_shape(path, stated.num_rows, stated.num_columns)
        groups = map(stated.row_group, range(stated.num_row_groups))
        _check_bytes(sum(group.total_byte_size for group in groups), path)
        return pd.read_parquet(io.BytesIO(data))
    except (OSError, ValueError) as error:
        raise KitError(f"'{path}' is a damaged Parquet file ({error}). Download or save it again.") from error


def read_json_rows(data: bytes, path: Path) -> pd.DataFrame:
    """A list of rows; or COCO's `images`, each with the `category_id` of its `annotations`."""
    try:
        content = json.loads(data)
        is_coco = isinstance(content, dict)
        frame = pd.DataFrame(content["images"] if is_coco else content)
        check_shape(path, *frame.shape)
        if not (is_coco and content.get("annotations")):
            return frame
        labels = pd.DataFrame(content["annotations"])[["image_id", COCO_LABEL]].drop_duplicates()
        ids = frame["id" if "id" in frame else "image_id"]
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise KitError(f"'{path}' is neither a list of rows nor COCO's JSON ({error!r}). {_SAVE}") from error
    by_image = labels.set_index("image_id")[COCO_LABEL]
    if not by_image.index.is_unique:
        by_image = by_image.groupby(level=0).agg(list)
    return frame.assign(**{COCO_LABEL: ids.map(by_image)})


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
    text = io.StringIO()
    previous = None
    filled = 0
    writer = csv.writer(text, lineterminator="\n")
    for number, row in enumerate(sheet.iter_rows(max_col=used[-1] + 1), 1):
        # openpyxl gives one and the same object for every row that the file leaves out.
        writer.writerow(() if row is previous else [_shown(row[column]) for column in used])
        filled += row is not previous
        previous = row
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
