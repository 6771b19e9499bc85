"""A Table in one JSON file, which gives back the same roles, types and values."""

import base64
import zlib
from typing import Any

import numpy as np
import pandas as pd

from kitlib._errors import KitError
from kitlib._files import PathLike, json_bytes, read_json, write_bytes
from kitlib.data.tables.table import Table, check_table
from kitlib.tasks.kinds import TASKS

VERSION = 3
_SINCE = {"case": 2, "separator": 2, "kind": 2, "slot": 3, "weight": 3}  # The version that added each role.


def save_table(table: Table, path: PathLike) -> None:
    write_bytes(path, table_bytes(table))


def table_bytes(table: Table) -> bytes:
    check_table(table)
    columns = [{"name": str(name), **_encode(column)} for name, column in table.frame.items()]
    roles: dict[str, object] = {
        "id": table.id,
        "target": table.target,
        "group": table.group,
        "classes": table.classes,
    }
    roles |= {name: getattr(table, name) for name in _SINCE}
    if table.layout is not None:
        roles["layout"] = table.layout
    return json_bytes("table", VERSION, {**roles, "rows": len(table), "columns": columns})


def load_table(path: PathLike) -> Table:
    return read_json(path, "table", VERSION, _parse_table)


def _parse_table(stored: dict[str, Any]) -> Table:
    frame = pd.DataFrame({column["name"]: _decode(column) for column in stored["columns"]})
    target = tuple(stored["target"]) if isinstance(stored["target"], list) else stored["target"]
    if len(frame) != stored["rows"]:
        raise ValueError(f"{len(frame)} of {stored['rows']} rows")
    later = {name: stored[name] for name, since in _SINCE.items() if stored["version"] >= since}
    if later.get("kind") not in (None, *TASKS):
        raise ValueError(f"no task is named {later['kind']!r}")
    later["layout"] = stored.get("layout")
    table = Table(frame, stored["id"], target, stored["group"], tuple(stored["classes"]), **later)
    try:
        return check_table(table)
    except KitError as error:  # Its advice is for an edited frame, and would not name the file.
        raise ValueError(str(error).partition(". ")[0]) from error


def pack(values: np.ndarray) -> dict[str, str]:
    """An array as JSON: exact, and many times smaller and quicker than a list of numbers."""
    data = zlib.compress(values.tobytes(), 1)
    return {"dtype": values.dtype.str, "data": base64.b64encode(data).decode()}


def unpack(packed: dict[str, str]) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(packed["data"])), packed["dtype"]).copy()


def _encode(column: pd.Series) -> dict[str, Any]:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biufmM":
        return {"array": pack(column.to_numpy())}
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes = column.cat.codes.to_numpy()
        values = column.cat.categories
    else:
        try:
            codes, values = pd.factorize(column)
        except TypeError:  # Cells such as lists, which are kept as text.
            codes, values = pd.factorize(column.map(str, na_action="ignore"))
    plain = [value.item() if isinstance(value, np.generic) else value for value in values.tolist()]
    return {
        "type": "ordered" if getattr(column.dtype, "ordered", False) else str(column.dtype),
        "values": [value if isinstance(value, str | int | float) else str(value) for value in plain],
        "codes": pack(codes.astype("int32")),
    }


def _decode(column: dict[str, Any]) -> pd.Series:
    if "array" in column:
        return pd.Series(unpack(column["array"]))
    codes = unpack(column["codes"])
    kind = column["type"]
    if kind in ("category", "ordered"):
        return pd.Series(pd.Categorical.from_codes(codes, column["values"], ordered=kind == "ordered"))
    values = np.array([*column["values"], np.nan], dtype=object)[codes]
    if kind in ("object", "string", "boolean") or kind.startswith(("Int", "UInt", "Float")):
        return pd.Series(values, dtype=object).astype(kind)
    return pd.Series(values).infer_objects()  # Text, in the type that this version of pandas uses for it.
