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


def named(*names):
    return np.array(names)[KIND].tolist()


# Every picture's colour gives its label away, so the right submission is known.
RIGHT = {
    "aptos": lambda found: np.abs(found["diagnosis"] - 2 * KIND).max() <= 1,
    "pawpularity": lambda found: np.abs(found["Pawpularity"] - (10 + 40 * KIND)).max() < 12,
    "csiro": lambda found: (
        np.abs(found["target"] - (2.5 + 9 * np.outer(KIND, range(1, 6))).ravel()).max() < 10
    ),
    "rsna": lambda found: found["cancer"].tolist() == [1, 0, 0, 1],
    "dog_breed": lambda found: found.iloc[:, 1:].idxmax(axis=1).tolist() == named("pug", "akita", "chow"),
    "isic_2019": lambda found: found.iloc[:, 1:].idxmax(axis=1).tolist() == named("MEL", "NV", "BCC"),
    "plant_pathology": lambda found: found["labels"].tolist() == named("healthy", "complex rust", "scab"),
    "flowers": lambda found: found["label"].tolist() == named(0, 7, 103),
}
# Out of fold, in each recipe's own metric. Labels that were paired with other pictures would score by chance.
GOOD = {
    "aptos": lambda qwk: qwk > 0.9,
    "pawpularity": lambda rmse: rmse < 8,
    "csiro": lambda r2: r2 > 0.9,
    "rsna": lambda pf1: pf1 > 0.8,
    "dog_breed": lambda log_loss: log_loss < 0.4,
    "isic_2019": lambda accuracy: accuracy > 0.95,
    "plant_pathology": lambda f1: f1 > 0.95,
    "flowers": lambda f1: f1 > 0.95,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RIGHT)
@pytest.mark.program
def test_a_recipe_leads_to_a_valid_submission(name, simulate, tmp_path, monkeypatch):
    simulate(1)
    monkeypatch.chdir(tmp_path)
    data = getattr(competitions, name)(tmp_path / "data")
    sample = pd.read_csv(data / "sample_submission.csv", dtype=str).sample(frac=1, random_state=0)
    sample.to_csv(data / "sample_submission.csv", index=False)  # In another order than any table's.
    order = sample.index
    names = {"kit": kit, "data": data, "config": LINEAR.replace(epochs=12)}
    exec(BLOCKS["common"] + BLOCKS[name], names)
    found, sample = pd.read_csv("submission.csv"), pd.read_csv(data / "sample_submission.csv")
    assert list(found) == list(sample) and found.iloc[:, 0].equals(sample.iloc[:, 0])
    assert found.dtypes.equals(sample.dtypes) or name == "rsna"
    assert GOOD[name](names["run"].score), names["run"].score
    found = found.set_axis(order).sort_index()
    assert RIGHT[name](found), found
    assert not any(RIGHT[name](found.iloc[np.roll(found.index, by)]) for by in range(1, len(found)))
