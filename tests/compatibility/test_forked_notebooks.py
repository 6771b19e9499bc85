"""People have forked the released notebooks, and those run on whatever kitlib they find."""

import pandas as pd
import pytest

import kitlib as kit
from tests.compatibility.released import RELEASE
from tests.notebook.kaggle_machine import QUICK, check_submission
from tools import notebook_files as files

pytest.importorskip("nbclient")
pytest.importorskip("ipykernel")
from tools.run_notebooks import run_notebooks


@pytest.mark.slow
@pytest.mark.notebook
@pytest.mark.parametrize("release", ["release_1", "release_3"])
def test_the_released_notebooks_run_to_a_submission(release, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "NOTEBOOKS", RELEASE.with_name(release) / "notebooks")
    data = kit.demo_data(tmp_path / "data", rows=60, test_rows=21, size=16)
    config = {**QUICK, "augment": "reference"}
    settings = {"DATA": data, "WORK": tmp_path, "SIZE": 16, "K": 2, "CONFIG": config, "HOURS": None}
    run_notebooks(tmp_path, settings)
    check_submission(tmp_path / "submission.csv", data / "sample_submission.csv")
    assert pd.read_csv(tmp_path / "submission.csv")["target"].nunique() > 1
