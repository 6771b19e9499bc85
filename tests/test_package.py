import os
import sys
import tomllib
from types import SimpleNamespace
from unittest.mock import patch

import pytest

import kitlib as kit
from kitlib import _optional
from tests.support import ROOT, painted, python, rows, table_of

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_requirements_are_the_dependencies_and_the_extra_local():
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    listed = [line for line in lines if line and not line.startswith("#")]
    assert sorted(listed) == sorted(PROJECT["dependencies"] + PROJECT["optional-dependencies"]["local"])
    assert not [
        name for name in PROJECT["dependencies"] if name.startswith(("tensorflow", "kaggle", "efficientnet"))
    ]


def test_importing_loads_nothing_heavy():
    loaded = set(python("-c", "import sys, kitlib; print(*sys.modules)").split())
    assert not loaded & {"tensorflow", "jax", "keras", "kaggle", "sklearn", "matplotlib.pyplot"}


def test_a_missing_package_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(kit.KitError, match="pip install tensorflow-cpu"):
        _optional.tensorflow()


def test_a_tensorflow_that_is_too_old_for_numpy_names_the_remedy(tmp_path, monkeypatch):
    # What TensorFlow does to np.issubdtype, which is built in from NumPy 2.6 on.
    (tmp_path / "tensorflow.py").write_text("len._tf_api_names = ()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tensorflow", raising=False)
    with pytest.raises(kit.KitError, match=r'pip install "numpy<2\.6"'):
        _optional.tensorflow()


@pytest.mark.parametrize(("version", "loaded"), [("2.20.0", True), ("2.22.1", False)])
def test_triton_keeps_its_own_llvm_beside_a_tensorflow_that_shows_its(version, loaded, tmp_path, monkeypatch):
    (tmp_path / "triton.py").write_text("import sys\nflags = sys.getdlopenflags()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(_optional.metadata, "distributions", lambda name: [SimpleNamespace(version=version)])
    before = sys.getdlopenflags()
    with patch.dict(sys.modules, tensorflow=sys):
        sys.modules.pop("triton", None)
        _optional.keep_triton_from_tensorflow.__wrapped__()
        flags = getattr(sys.modules.get("triton"), "flags", None)
    assert flags == (before | getattr(os, "RTLD_DEEPBIND", 0) if loaded else None)
    assert sys.getdlopenflags() == before


def test_a_warning_points_at_the_users_line(tmp_path):
    records = painted(rows(4), tmp_path)
    with pytest.warns(kit.KitWarning) as caught:
        kit.open_records(records.files, table_of(rows(6)), "skip")
    assert [warning.filename for warning in caught] == [__file__]
