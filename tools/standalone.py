"""Generate notebooks/kitlib_standalone.ipynb: the four notebooks in one, with kitlib inside."""

import json

from kitlib.kaggle.embed import embed
from tools import notebook_files as files
from tools.generated import renew

NAME = "kitlib_standalone"
_ONCE = ("bootstrap", "parameters", "separate")
_INTRODUCTION = """\
# From pictures to a submission, on a TPU

Choose a TPU for this session, switch the internet on, and **run all**. There is nothing to edit or upload.

- With SIIM-ISIC 2020 or ISIC 2024 attached, it trains a 5-fold EfficientNet and writes a submission.
- With nothing attached, it runs the same job as a demo on synthetic pictures, which takes minutes on a CPU.

This is kitlib's four notebooks in one, with the library packed into the first cell."""


def generate() -> str:
    """The notebook's text. The same sources give the same bytes."""
    notebooks = [files.read(name) for name in files.NAMES]
    settings: dict[str, str] = {}
    for notebook in notebooks:  # Of two defaults the later wins, so a missing TPU stops the first cells.
        settings |= files.settings(notebook)
    first = notebooks[0]
    cells = [
        {"cell_type": "markdown", "id": "introduction", "metadata": {}, "source": _lines(_INTRODUCTION)},
        files.tagged(first, "bootstrap"),
        {**files.tagged(first, "parameters"), "source": _lines("\n".join(settings.values()))},
    ]
    for notebook in notebooks:
        dropped = {*_ONCE, *(["shared"] if notebook is not first else [])}
        cells += [cell for cell in notebook["cells"] if dropped.isdisjoint(files.tags(cell))]
    joined = embed({**first, "cells": cells})
    packed, introduction, *rest = joined["cells"]
    joined["cells"] = [introduction, packed, *rest]
    return json.dumps(joined, indent=1, ensure_ascii=False, sort_keys=True) + "\n"


def _lines(text: str) -> list[str]:
    return text.splitlines(keepends=True)


def main() -> None:
    renew(files.NOTEBOOKS / f"{NAME}.ipynb", generate(), "standalone")


if __name__ == "__main__":
    main()
