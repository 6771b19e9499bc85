"""The real `kaggle` client is driven through `kitlib.kaggle` against a loopback server."""

import json

import pytest

from tests.kaggle.client.samples import FILES, NOTEBOOK, RUN, SIIM, assert_no_credentials, read, write
from tests.kaggle.server import loopback_kaggle


@pytest.fixture
def site(tmp_path, monkeypatch, capfd):
    """Kaggle with one competition and one public dataset. Afterwards, no credential may be anywhere."""
    monkeypatch.chdir(tmp_path)
    write("run", RUN)
    write(
        ".", {"submission.csv": b"image_name,target\nb,0.5\n", "train.ipynb": json.dumps(NOTEBOOK).encode()}
    )
    with loopback_kaggle(tmp_path, monkeypatch) as site:
        site.competitions[SIIM] = dict(FILES)
        site.add_dataset("cdeotte/melanoma-256x256", dict(FILES))
        yield site
    written = [content for name, content in read(tmp_path, True).items() if not name.startswith("home/")]
    assert_no_credentials("".join([*capfd.readouterr(), *map(repr, written)]))


@pytest.fixture
def signed_out(site, monkeypatch):
    monkeypatch.delenv("KAGGLE_USERNAME")
    monkeypatch.delenv("KAGGLE_KEY")
