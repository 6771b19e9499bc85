"""Publishing private datasets."""

from pathlib import Path

import pytest

from kitlib import KitError, kaggle
from kitlib.kaggle.embed import package_files
from tests.kaggle.client.samples import RUN, free_disk, read, write


def test_a_folder_arrives_whole_as_a_private_dataset_and_then_as_a_new_version(site):
    write("run", {".run.json.partial": b"half", ".git/config": b"private"})
    before = read("run", hidden=True), Path("run").stat().st_mtime_ns
    assert kaggle.publish("run", "my-run-1") == "alice/my-run-1"
    assert (read("run", hidden=True), Path("run").stat().st_mtime_ns) == before
    write("run", {"fold_1/model.keras": b"more"})
    kaggle.publish("run", "my-run-1", notes="Second fold")

    versions = [RUN, {**RUN, "fold_1/model.keras": b"more"}]
    assert site.datasets["alice/my-run-1"] == {
        "private": True,
        "versions": versions,
        "notes": ["Second fold"],
    }
    assert read(kaggle.download("alice/my-run-1", "back")) == versions[1]
    assert not list(Path("temp").glob("kitlib-*"))


def test_links_are_followed_and_a_broken_one_is_named(site):
    write("elsewhere", {"shard.tfrec": b"pixels"})
    Path("run/records").symlink_to("../elsewhere")
    Path("run/fold_0/up").symlink_to("..")
    kaggle.publish("run", "my-run-1")
    assert site.datasets["alice/my-run-1"]["versions"] == [{**RUN, "records/shard.tfrec": b"pixels"}]
    Path("run/gone").symlink_to("nowhere")
    with pytest.raises(KitError, match="gone' cannot be read"):
        kaggle.publish("run", "my-run-1")


def test_kitlib_is_published_as_an_importable_folder(site):
    assert kaggle.publish_kitlib() == "alice/kitlib"
    (files,) = site.datasets["alice/kitlib"]["versions"]
    assert set(files) == {f"kitlib/{name}" for name in package_files()}
    assert files["kitlib/kaggle/__init__.py"] == Path(kaggle.__file__).read_bytes()


def test_nothing_is_sent_to_a_public_dataset_from_a_full_disk_or_with_credentials(site, monkeypatch):
    site.add_dataset("alice/public-run", {})
    with pytest.raises(KitError, match="is public"):
        kaggle.publish("run", "public-run")
    free_disk(monkeypatch, 3)
    with pytest.raises(KitError, match="TMPDIR"):
        kaggle.publish("run", "my-run-1")
    write("run", {"fold_0/kaggle.json": b"{}"})
    with pytest.raises(KitError, match="looks like your Kaggle credentials"):
        kaggle.publish("run", "my-run-1")
    assert site.blobs == {}
