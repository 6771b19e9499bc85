import copy
import json
import os
import subprocess
import sys

import pytest

from kitlib.kaggle import embed as embedding
from kitlib.kaggle.embed import TAG, embed, embedding_cell, package_files


def executed_notebook(minor=5):
    code = {
        "cell_type": "code",
        "execution_count": 3,
        "metadata": {"execution": {"iopub.status.busy": "2020-08-17T00:00:00Z"}, "tags": ["settings"]},
        "outputs": [{"output_type": "stream", "name": "stdout", "text": "8\n"}],
        "source": "print(8)",
    }
    cells = [{"cell_type": "markdown", "metadata": {}, "source": "# Title"}, code]
    if minor >= 5:
        cells = [{**cell, "id": f"cell-{index}"} for index, cell in enumerate(cells)]
    metadata = {"kaggle": {"accelerator": "tpuV5e8", "dockerImageVersionId": 31090}, "widgets": {}}
    return {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": minor}


@pytest.fixture
def small_package(tmp_path, monkeypatch):
    package = tmp_path / "kitlib"
    for name in ("__init__.py", "py.typed", "data/b.py", "data/a.py", "data/.ipynb_checkpoints/a.py"):
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_bytes(f"# {name} × 2\n".encode())
    monkeypatch.setattr(embedding, "PACKAGE", package)
    return package


def test_the_cell_makes_kitlib_importable_here_and_in_child_processes(tmp_path):
    files = package_files()
    script = tmp_path / "notebook.py"
    script.write_text(
        f"{embedding_cell()}\n"
        "import importlib.util, subprocess, sys\n"
        "print(importlib.util.find_spec('kitlib').origin, flush=True)\n"
        "child = 'import importlib.util as u, os; print(u.find_spec(\"kitlib\").origin)'\n"
        "subprocess.run([sys.executable, '-S', '-c', child], check=True)\n"
    )
    # Without site-packages, the cell is the only place that kitlib can come from.
    environment = {**os.environ, "TMPDIR": str(tmp_path), "PYTHONPATH": ""}
    output = subprocess.check_output([sys.executable, "-S", script], cwd=tmp_path, env=environment, text=True)

    (package,) = tmp_path.glob("kitlib-*/kitlib")
    assert output.splitlines() == [str(package / "__init__.py")] * 2
    unpacked = {path.relative_to(package).as_posix(): path for path in package.rglob("*") if path.is_file()}
    assert {name: path.read_text(encoding="utf-8") for name, path in unpacked.items()} == files
    assert {"kaggle/embed.py", "py.typed"} <= set(files)


def test_the_cell_depends_on_the_sources_and_on_nothing_else(small_package):
    assert list(package_files()) == ["__init__.py", "data/a.py", "data/b.py", "py.typed"]
    before = embedding_cell()
    source = small_package / "data" / "a.py"
    source.write_bytes(source.read_bytes().replace(b"\n", b"\r\n"))
    (small_package / "data" / "a.pyc").write_bytes(b"\0")
    assert embedding_cell() == before
    source.write_text("changed = True\n")
    assert embedding_cell() != before


@pytest.mark.parametrize("minor", [4, 5])
def test_embed_puts_the_cell_first_and_strips_outputs_and_the_pinned_image(minor, small_package):
    original = executed_notebook(minor)
    untouched = copy.deepcopy(original)
    notebook = embed(original)

    first, title, code = notebook["cells"]
    assert "".join(first["source"]) == embedding_cell()
    assert first["metadata"]["tags"] == [TAG]
    assert title == original["cells"][0]
    assert (code["outputs"], code["execution_count"], code["metadata"]) == ([], None, {"tags": ["settings"]})
    assert notebook["metadata"] == {"kaggle": {"accelerator": "tpuV5e8"}}
    assert original == untouched
    pytest.importorskip("nbformat").validate(notebook)


def test_embedding_again_replaces_the_earlier_cell(small_package):
    old = embed(executed_notebook())
    (small_package / "new.py").write_text("new = True\n")
    assert embed(old) == embed(executed_notebook()) != old


def test_the_notebook_is_far_below_kaggles_limit_of_one_megabyte():
    assert len(json.dumps(embed(executed_notebook()), indent=1)) < 450_000
