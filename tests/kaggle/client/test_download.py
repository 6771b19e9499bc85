"""Downloading competitions, datasets and single files."""

import random
from pathlib import Path

import pytest

from kitlib import KitError, kaggle
from tests.kaggle.client.samples import FILES, SIIM, free_disk, read


@pytest.mark.parametrize("source", [SIIM, "cdeotte/melanoma-256x256"])
@pytest.mark.parametrize("files", [None, list(FILES), "jpeg/train/a b.jpg"])
def test_downloads_arrive_unpacked_under_their_own_paths(source, files, site):
    assert kaggle.download(source, "out", files=files) == Path("out")
    assert read("out") == ({files: FILES[files]} if isinstance(files, str) else FILES)
    assert [path.name for path in Path("out").glob(".*")] == [".kitlib-downloads.json"]


def test_only_a_public_dataset_needs_no_credentials(site, signed_out):
    assert read(kaggle.download("cdeotte/melanoma-256x256", "out")) == FILES
    site.add_dataset("alice/private", FILES, private=True)
    with pytest.raises(KitError, match="credentials are missing"):
        kaggle.download("alice/private", "other")


def test_unknown_names_are_explained(site):
    for source, files in [("nobody/nothing", None), ("no-competition", None), (SIIM, "absent.csv")]:
        with pytest.raises(KitError, match=f"download {files or source}.*Check the names"):
            kaggle.download(source, "out", files=files)


def test_a_download_is_repeated_only_if_asked_for_or_incomplete(site):
    kaggle.download(SIIM, "out")
    site.competitions[SIIM]["train.csv"] = b"newer"
    kaggle.download(SIIM, "out")
    kaggle.download(SIIM, "out", files="train.csv")
    assert (len(site.calls), read("out")) == (1, FILES)
    assert read(kaggle.download(SIIM, "out", refresh=True))["train.csv"] == b"newer"
    Path("out/jpeg/test/b.jpg").unlink()
    assert read(kaggle.download(SIIM, "out")) == site.competitions[SIIM]
    kaggle.download("cdeotte/melanoma-256x256", "out", files="train.csv")
    assert read(kaggle.download(SIIM, "out")) == site.competitions[SIIM]


def test_the_free_disk_is_checked_before_downloading_and_before_unpacking(site, monkeypatch):
    site.competitions[SIIM] = {"noise": random.Random(0).randbytes(1_000_000)}
    free_disk(monkeypatch, 1_500_000)
    with pytest.raises(KitError, match=r"Downloading .* needs about 2\.0 MB.* 1\.5 MB free"):
        kaggle.download(SIIM, "out")
    assert read("out", hidden=True) == {}
    site.competitions[SIIM] = {"zeros": bytes(3_000_000)}
    with pytest.raises(KitError, match=r"Unpacking .* needs about 3\.0 MB"):
        kaggle.download(SIIM, "out")
    assert read("out") == {}
    free_disk(monkeypatch, 4_000_000)
    assert read(kaggle.download(SIIM, "out")) == site.competitions[SIIM]


@pytest.mark.parametrize("changed", [False, True])
def test_an_interrupted_download_resumes_unless_the_data_changed(changed, site):
    site.competitions[SIIM] = {"noise": random.Random(0).randbytes(3 << 20)}
    site.cut_downloads_at = 2 << 20
    with pytest.raises(KitError, match="connection to Kaggle failed"):
        kaggle.download(SIIM, "out")
    assert read("out") == {}
    site.cut_downloads_at = None
    if changed:
        site.competitions[SIIM] = {"noise": random.Random(1).randbytes(3 << 20)}
    assert read(kaggle.download(SIIM, "out")) == site.competitions[SIIM]
    assert site.ranges[-1] == (0 if changed else 2 << 20)


def test_a_damaged_archive_is_dropped_and_leaves_no_files(site):
    site.damage = lambda content: content[:1500] + b"\0\0\0\0" + content[1504:]
    with pytest.raises(KitError, match="arrived damaged"):
        kaggle.download(SIIM, "out")
    assert read("out", hidden=True) == {}


def test_an_archive_cannot_write_outside_the_folder(site):
    site.competitions[SIIM] = {"../../../escaped.txt": b"x"}
    kaggle.download(SIIM, "a/b/out")
    assert list(Path().rglob("escaped.txt")) == [Path("a/b/out/escaped.txt")]
