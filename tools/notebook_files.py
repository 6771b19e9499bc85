"""The four notebooks as JSON, and their settings."""

import ast
import json
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
NOTEBOOKS = ROOT / "notebooks"
NAMES = ("01_setup", "02_tfrecords", "03_train_kfold", "04_inference")
Json = dict[str, Any]


def read(name: str) -> Json:
    return json.loads((NOTEBOOKS / f"{name}.ipynb").read_text(encoding="utf-8"))


def source(cell: Json) -> str:
    return "".join(cell["source"])


def tags(cell: Json) -> list[str]:
    return cell["metadata"].get("tags", [])


def tagged(notebook: Json, tag: str) -> Json:
    (cell,) = (cell for cell in notebook["cells"] if tag in tags(cell))
    return cell


def settings(notebook: Json) -> dict[str, str]:
    """The text of each setting in the settings cell, with the comment above it."""
    text = source(tagged(notebook, "parameters"))
    lines, found, start = text.splitlines(), {}, 0
    for assignment in ast.parse(text).body:
        found[assignment.targets[0].id] = "\n".join(lines[start : assignment.end_lineno]).strip()
        start = assignment.end_lineno
    return found
