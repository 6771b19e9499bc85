"""Oversize input, tried in a process that has little memory and time to spare."""

import gzip
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from kitlib import KitError, open_records, read_table
from kitlib.data import limits
from tests.data.pictures import dicom_file, numbered_set
from tests.data.records.test_foreign import melanoma, write

ROOT = Path(__file__).parents[2]
CHILD = """
import json, resource, sys
from pathlib import Path
import pandas as pd
from kitlib import KitError, demo_data, read_table, write_records
from kitlib.data.images.decoding import decode_image

folder, found = Path(sys.argv[1]), {}
table = read_table(pd.DataFrame({"id": ["a"]}), "id")
used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30,) * 2)
for name, call in json.loads(sys.argv[2]).items():
    try:
        found[name] = str(eval(call))
    except KitError as error:
        found[name] = str(error)
print(json.dumps(found))
"""


def under_a_cap(folder, cases):
    """Each case is a call and what its result or its KitError must say."""
    calls = json.dumps({call: call for call in cases})
    child = subprocess.run(
        [sys.executable, "-c", CHILD, folder, calls], capture_output=True, text=True, timeout=120, cwd=ROOT
    )
    assert child.returncode == 0, child.stderr
    found = json.loads(child.stdout)
    assert {call: said for call, said in found.items() if cases[call] not in said} == {}


@pytest.mark.skipif(sys.platform != "linux", reason="Reads /proc")
def test_oversize_tables_images_and_arguments_are_refused(tmp_path):
    with (tmp_path / "bytes").open("wb") as sparse:
        sparse.truncate(limits.MAX_TABLE_BYTES + 1)
    (tmp_path / "rows").write_bytes(gzip.compress(b"id\n" + b"a\n" * (limits.MAX_ROWS + 1), 1))
    (tmp_path / "columns").write_text("id" + ",a" * 10**6 + "\n1\n")
    (tmp_path / "cells").write_text("id" + "".join(f",a{n}" for n in range(40_000)) + "\n1" * 10_000)
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f8", "fortran_order": False, "shape": (10**5,) * 2}
    )
    (tmp_path / "array").write_bytes(header.getvalue())
    (tmp_path / ("deep" + "/a" * 9)).mkdir(parents=True)
    cases = {
        "read_table(folder / 'bytes', 'id')": "2,147,483,648 bytes",
        "read_table(folder / 'rows', 'id')": "20,000,000 rows",
        "read_table(folder / 'columns', 'id')": "50,000 columns",
        "read_table(folder / 'cells', 'id')": "268,435,456 cells",
        "read_table(folder / 'deep', 'id')": "more than 8 deep",
        "decode_image((folder / 'array').read_bytes())": "160,000,000 pixels",
        "write_records(table, folder, folder / 'out', (8, 10**5))": "from 1 to 4096",
        "write_records(table, folder, folder / 'out', 8, workers=10**6)": "from 1 to 1024",
        "demo_data(folder / 'out', rows=10**9)": "to 1000000",
        "demo_data(folder / 'out', size=10**5)": "to 2048",
    }
    under_a_cap(tmp_path, cases)


@pytest.mark.skipif(sys.platform != "linux", reason="Reads /proc")
def test_a_far_cell_costs_nothing_and_the_extras_formats_have_limits(tmp_path):
    openpyxl = pytest.importorskip("openpyxl")
    pytest.importorskip("pyarrow")
    book = openpyxl.Workbook()
    for row in (["id"], *([f"a{number}"] for number in range(10_000))):
        book.active.append(row)
    for cell in ("XFD1", "XFD200000"):
        book.active[cell].number_format = "0.00"
    book.save(tmp_path / "far.xlsx")
    pd.DataFrame({"id": np.zeros(limits.MAX_ROWS + 1, bool)}).to_parquet(tmp_path / "rows")
    (tmp_path / "scan").write_bytes(
        dicom_file(np.zeros((2, 2), "uint8"), "MONOCHROME2", Rows=60_000, Columns=60_000)
    )
    cases = {
        "read_table(folder / 'far.xlsx', 'id').frame.shape": "(10000, 1)",
        "read_table(folder / 'rows', 'id')": "20,000,000 rows",
        "decode_image((folder / 'scan').read_bytes())": "160,000,000 pixels",
    }
    under_a_cap(tmp_path, cases)


def test_too_many_files_or_records_are_refused(tmp_path, monkeypatch):
    numbered_set(tmp_path / "images/all", 4)
    write(tmp_path / "a.tfrec", melanoma(range(4)))
    monkeypatch.setattr(limits, "MAX_ROWS", 3)
    with pytest.raises(KitError, match="more than 3 files"):
        read_table(tmp_path / "images", "id")
    with pytest.raises(KitError, match="more than 3 records"):
        open_records(tmp_path / "a.tfrec")


def test_the_manual_states_every_limit():
    rows = (ROOT / "docs/limits.md").read_text().splitlines()
    for name in (name for name in vars(limits) if name.startswith("MAX_")):
        value = getattr(limits, name)
        spellings = (f"| {value:,} ", f"| {value / 2**20:g} MiB", f"| {value / 2**30:g} GiB")
        assert any(f"`{name}`" in row and any(one in row for one in spellings) for row in rows), name
