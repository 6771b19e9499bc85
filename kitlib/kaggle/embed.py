"""Carrying kitlib inside a notebook, because Kaggle takes one code file and a beginner has only that."""

import base64
import bz2
import copy
import json
from typing import Any

from kitlib._files import PACKAGE

TAG = "kitlib-embedded"

_CELL = """\
# @title kitlib, packed into this notebook. Run this cell; there is nothing in it to edit.
def _unpack_kitlib(packed):
    import base64
    import bz2
    import json
    import os
    import pathlib
    import sys
    import tempfile

    folder = tempfile.mkdtemp(prefix="kitlib-")
    for name, text in json.loads(bz2.decompress(base64.b85decode(packed))).items():
        path = pathlib.Path(folder, "kitlib", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    sys.path.insert(0, folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))


_unpack_kitlib("{packed}")  # fmt: skip  # noqa: E501"""


def package_files() -> dict[str, str]:
    """The text of each file of the package, by its path inside it."""
    paths = [*PACKAGE.rglob("*.py"), PACKAGE / "py.typed"]
    names = sorted(path.relative_to(PACKAGE).as_posix() for path in paths)
    visible = [name for name in names if "/." not in f"/{name}"]  # Not editors' checkpoints.
    return {name: (PACKAGE / name).read_text(encoding="utf-8") for name in visible}


def embedding_cell() -> str:
    """The source of a code cell that makes this kitlib importable, also in child processes.

    The same source files always give the same text, so a committed notebook can be compared with it.
    """
    # bzip2 has one frozen implementation, whereas zlib's bytes differ between builds of Python.
    packed = bz2.compress(json.dumps(package_files()).encode("ascii"))
    # Base 85 is a sixteenth shorter than base 64, and has no quote or backslash either.
    return _CELL.format(packed=base64.b85encode(packed).decode("ascii"))


def embed(notebook: dict[str, Any]) -> dict[str, Any]:
    """A copy of the notebook's JSON with kitlib in its first cell, no outputs and no pinned image."""
    notebook = copy.deepcopy(notebook)
    # Kaggle, Colab and Jupyter each have their own way to fold a cell.
    folded = {"_kg_hide-input": True, "cellView": "form", "jupyter": {"source_hidden": True}}
    first: dict[str, Any] = {
        "cell_type": "code",
        "execution_count": None,
        "metadata": {**folded, "tags": [TAG]},
        "outputs": [],
        "source": embedding_cell().splitlines(keepends=True),
    }
    if notebook.get("nbformat_minor", 0) >= 5:  # Older formats forbid a cell id.
        first["id"] = TAG
    cells = [cell for cell in notebook["cells"] if TAG not in cell.get("metadata", {}).get("tags", ())]
    for cell in cells:
        if cell["cell_type"] == "code":
            cell.update(outputs=[], execution_count=None)
            cell.get("metadata", {}).pop("execution", None)
    notebook["cells"] = [dict(sorted(first.items())), *cells]

    metadata = notebook.setdefault("metadata", {})
    metadata.pop("widgets", None)  # The saved state of progress bars is output too.
    # A pinned image silently replaces the TPU one.
    for holder in (metadata, metadata.get("kaggle", {})):
        for key in [key for key in holder if key.lower().startswith("docker")]:
            del holder[key]
    return notebook
