"""What a table file holds, whatever its wrapping: compression, text encodings, .xlsx and Parquet."""

import codecs
import csv
import gzip
import io
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import pandas as pd

from kitlib._errors import KitError, some
from kitlib._optional import require
from kitlib.data import limits

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_SAVE_AGAIN = "Save it as CSV (UTF-8), .xlsx or Parquet."


def unpacked_bytes(path: Path) -> bytes:
    """The file's bytes, out of a gzip or of a zip with one member, as Kaggle serves single files."""
    try:
        _check_bytes(path.stat().st_size, path)
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            with gzip.open(io.BytesIO(data)) as packed:
                data = packed.read(limits.MAX_TABLE_BYTES + 1)
        elif data.startswith(b"PK\x03\x04"):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                _check_bytes(sum(member.file_size for member in archive.infolist()), path)
                names = [name for name in archive.namelist() if not re.search("^__MACOSX/|/$", name)]
                if "[Content_Types].xml" in names:
                    return data
                if len(names) != 1:
                    raise KitError(
                        f"'{path}' is a zip of {some(names)}, not one table. Unpack it. {_SAVE_AGAIN}"
                    )
                with archive.open(names[0]) as member:
                    data = member.read(archive.getinfo(names[0]).file_size + 1)
    except FileNotFoundError as error:
        raise KitError(
            f"'{path}' does not exist. Check the path; the working directory is '{Path.cwd()}'."
        ) from error
    except (OSError, EOFError, RuntimeError, zlib.error, zipfile.BadZipFile) as error:
        raise KitError(f"'{path}' cannot be read ({error}). Check the path, or download it again.") from error
    _check_bytes(len(data), path)
    return data


def _check_bytes(size: int, path: Path) -> None:
    if size > limits.MAX_TABLE_BYTES:
        raise KitError(
            f"'{path}' holds more than {limits.MAX_TABLE_BYTES:,} bytes, the limit for a table. "
            "Read the columns that you need with pandas, and pass the DataFrame."
        )


def decode_text(data: bytes, path: Path, encoding: str | None) -> str:
    encodings = (
        [encoding] if encoding else [name for mark, name in _MARKS.items() if data.startswith(mark)][:1]
    )
    if not encodings and b"\0" in data[:200]:
        encodings = ["utf-16-le" if data[1:200:2].count(0) > data[0:200:2].count(0) else "utf-16-be"]
    for encoding in encodings or ["utf-8", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text
    raise KitError(f"'{path}' is not a table in UTF-8, UTF-16 or Windows-1252, or is damaged. {_SAVE_AGAIN}")


def read_parquet(data: bytes, path: Path) -> pd.DataFrame:
    require("pyarrow", "Reading Parquet")
    try:
        return pd.read_parquet(io.BytesIO(data))
    except (OSError, ValueError) as error:
        raise KitError(f"'{path}' is a damaged Parquet file ({error}). Download or save it again.") from error


def sheets_as_csv(data: bytes, path: Path) -> list[str]:
    """Each visible sheet as CSV text, so that spreadsheets take the same road as text files."""
    openpyxl = require("openpyxl", "Reading .xlsx")
    texts = []
    try:
        for sheet in openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True).worksheets:
            if sheet.sheet_state == "visible":
                sheet.reset_dimensions()  # Some programs state a wrong size, which would cut the table short.
                rows = [[_shown(cell) for cell in row] for row in sheet.iter_rows()]
                width = max(map(len, rows), default=0)
                text = io.StringIO()
                csv.writer(text).writerows(row + [""] * (width - len(row)) for row in rows)
                texts.append(text.getvalue())
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise.
        raise KitError(f"'{path}' cannot be read as a workbook ({error}). {_SAVE_AGAIN}") from error
    return texts


def _shown(cell: Any) -> str:
    if cell.value is None:
        return ""
    if type(cell.value) is int and re.fullmatch("0+", cell.number_format):  # The id 123, shown as 00123.
        return str(cell.value).zfill(len(cell.number_format))
    return " ".join(str(cell.value).splitlines())
