import json
import re
import sys

import pytest

from tools import notebook_files as files, standalone

nbformat = pytest.importorskip("nbformat")


def code_cells(notebook):
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


@pytest.mark.parametrize("name", files.NAMES)
def test_each_notebook_starts_alike_and_is_stored_with_the_demos_outputs(name):
    notebook, first = files.read(name), files.read("01_setup")
    nbformat.validate(notebook)
    bootstrap, settings, *_ = cells = code_cells(notebook)
    assert files.source(bootstrap) == files.source(files.tagged(first, "bootstrap"))
    assert files.tags(settings) == ["parameters"]
    assert list(files.settings(notebook).items())[:3] == list(files.settings(first).items())[:3]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert any(kind.startswith("image/") for output in outputs for kind in output.get("data", ()))
    assert not [one for one in outputs if one["output_type"] == "error" or one.get("name") == "stderr"]
    text = json.dumps([one.get("text") or one["data"]["text/plain"] for one in outputs])
    assert not re.search(r"[ '\"]/\w+/", text) and len(json.dumps(notebook)) < 600_000


@pytest.mark.parametrize("name", files.NAMES)
def test_run_all_uploads_nothing_and_every_setting_is_used(name):
    notebook = files.read(name)
    code = "\n".join(map(files.source, code_cells(notebook)[2:]))
    assert "kaggle" not in code
    assert [setting for setting in files.settings(notebook) if setting not in code] == []


def test_the_standalone_notebook_has_every_setting_and_step_once():
    notebook = json.loads(standalone.generate())
    nbformat.validate(notebook)
    parts = [files.read(name) for name in files.NAMES]
    assert set(files.settings(notebook)) == {name for part in parts for name in files.settings(part)}
    steps = dict.fromkeys(files.source(cell) for part in parts for cell in code_cells(part)[2:])
    assert [files.source(cell) for cell in code_cells(notebook)[3:]] == list(steps)
    assert files.settings(notebook)["REQUIRE"].endswith('REQUIRE = "auto"')


def test_check_fails_until_the_standalone_notebook_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "NOTEBOOKS", tmp_path)
    monkeypatch.setattr(standalone, "generate", lambda: "new")
    (tmp_path / "kitlib_standalone.ipynb").write_text("old")
    monkeypatch.setattr(sys, "argv", ["standalone", "--check"])
    with pytest.raises(SystemExit, match="not current"):
        standalone.main()
    for arguments in ([], ["--check"]):
        monkeypatch.setattr(sys, "argv", ["standalone", *arguments])
        standalone.main()
    assert (tmp_path / "kitlib_standalone.ipynb").read_text() == "new"


def test_the_notebooks_make_the_calls_that_the_readme_teaches():
    code = "".join(files.source(cell) for name in files.NAMES for cell in code_cells(files.read(name)))
    example = re.search(r"```python\n(.*?)```", (files.ROOT / "README.md").read_text(), re.DOTALL)[1]
    taught = set(re.findall(r"kit\.[\w.]+\(", example)) - {"kit.demo_data("}
    assert len(taught) >= 7 and [call for call in taught if call not in code] == []
