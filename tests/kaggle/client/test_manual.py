"""The manual's blocks that are marked `python kaggle` run here, against the loopback server."""

import json
import re
from pathlib import Path

import kitlib
from tests.kaggle.client.samples import (
    FILES,
    NOTEBOOK,
    write,
)


def test_the_code_in_the_manual(site):
    write("notebooks", {"03_train_kfold.ipynb": json.dumps(NOTEBOOK).encode()})
    page = (Path(__file__).parents[3] / "docs" / "kaggle-client.md").read_text(encoding="utf-8")
    assert "```python\n" not in page  # The test of the other pages would run it with no server.
    exec("\n".join(re.findall(r"```python kaggle\n(.*?)```", page, re.DOTALL)), {"kit": kitlib})
    assert site.datasets["alice/melanoma-records"]["versions"] == [FILES, FILES]
    assert (list(site.kernels), len(site.submissions)) == (["alice/melanoma-train"], 2)
