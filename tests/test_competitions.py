"""The manual's recipe for each of eight competitions, from its layout to a valid submission."""

import re

import numpy as np
import pandas as pd
import pytest

import kitlib as kit
from tests import competitions
from tests.support import LINEAR, ROOT

PAGE = (ROOT / "docs/another-competition.md").read_text()
BLOCKS = dict(re.findall(r"^```python (\w+)\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))
KIND = competitions.KIND[competitions.TEST]
# Every picture's colour gives its label away, so the right submission is known.
RIGHT = {
    "aptos": lambda found: np.abs(found["diagnosis"] - 2 * KIND).max() <= 1,
    "pawpularity": lambda found: np.abs(found["Pawpularity"] - (10 + 40 * KIND)).max() < 12,
    "csiro": lambda found: (
        np.abs(found["target"] - (2.5 + 9 * np.outer(KIND, range(1, 6))).ravel()).max() < 10
    ),
    "rsna": lambda found: found["cancer"].tolist() == [1, 0],
    "dog_breed": lambda found: found.iloc[:, 1:].idxmax(axis=1).tolist() == ["pug", "akita", "chow"] * 2,
    "isic_2019": lambda found: found.iloc[:, 1:].idxmax(axis=1).tolist() == ["MEL", "NV", "BCC"] * 2,
    "plant_pathology": lambda found: found["labels"].tolist() == ["healthy", "complex rust", "scab"] * 2,
    "flowers": lambda found: found["label"].tolist() == [0, 7, 103] * 2,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RIGHT)
def test_a_recipe_leads_to_a_valid_submission(name, simulate, tmp_path, monkeypatch):
    simulate(1)
    monkeypatch.chdir(tmp_path)
    data = getattr(competitions, name)(tmp_path / "data")
    exec(BLOCKS["common"] + BLOCKS[name], {"kit": kit, "data": data, "config": LINEAR.replace(epochs=12)})
    found, sample = pd.read_csv("submission.csv"), pd.read_csv(data / "sample_submission.csv")
    assert list(found) == list(sample) and found.iloc[:, 0].equals(sample.iloc[:, 0])
    assert found.dtypes.equals(sample.dtypes) or name == "rsna"
    assert RIGHT[name](found), found
