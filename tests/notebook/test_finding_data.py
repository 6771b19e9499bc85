import os
import shutil
import sys
import types

import pandas as pd
import pytest

import kitlib as kit
from kitlib.notebook import places
from tests.notebook.kaggle_machine import SIIM, attach, make_isic_2024, public_records


@pytest.mark.parametrize(
    "place", ["siim", SIIM, "datasets/someone/copy", "datasets/organizations/isic/copy", "notebooks/me/copy"]
)
def test_siim_is_found_under_every_layout_and_gets_a_real_recipe(root, siim, place):
    folder = attach(root, place, siim)
    space = kit.workspace()
    assert (space.train_images, space.test_images) == (folder / "jpeg/train", folder / "jpeg/test")
    assert (space.train.id, space.train.target, space.train.group) == ("image_name", "target", "patient_id")
    assert space.folder == root / "working/siim-isic-2020"
    config = space.recipe()
    assert (config.backbone, config.weights, config.size) == ("efficientnet_b3", "auto", 384)
    assert repr(space).startswith("SIIM-ISIC 2020")


def test_the_real_siim_tables_are_recognised(root, real_data):
    attach(root, "competitions").joinpath("siim").symlink_to(real_data / "siim2020")
    space = kit.workspace()
    assert (space.folder.name, len(space.train), len(space.test)) == ("siim-isic-2020", 33_126, 10_982)


def test_no_folder_of_images_is_ever_listed(root, siim, monkeypatch):
    folder, listed = attach(root, SIIM, siim), []
    for name in ("scandir", "listdir"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda path=".", real=real: listed.append(str(path)) or real(path))
    space = kit.workspace()
    space.recipe()
    space.attached("baseline")
    assert str(folder) in listed
    assert not [path for path in listed if path.endswith(("jpeg", "train", "test"))]


def test_the_competition_comes_before_copies_and_external_sets(root, siim):
    copy = attach(root, "datasets/a/jpeg-melanoma-256x256", siim / "jpeg")
    external = attach(root, "datasets/a/jpeg-isic2019-256x256", siim / "jpeg")
    for name in ("train.csv", "test.csv"):
        shutil.copy(siim / name, copy)
    shutil.copy(siim / "train.csv", external)
    assert kit.workspace().train_images == copy / "train"
    folder = attach(root, "zzz-competition", siim)
    assert kit.workspace().train_images == folder / "jpeg/train"


def test_isic_2024_is_scored_by_its_own_metric(root, siim):
    folder = make_isic_2024(attach(root, "competitions/isic-2024-challenge"), siim)
    space = kit.workspace()
    assert (space.train.id, space.train_images) == ("isic_id", folder / "train-image.hdf5")
    assert (space.recipe().metric, space.recipe().size) == ("pauc", 128)
    assert [len(records) for records in space.records(16)] == [60, 21]


def test_two_competitions_need_a_choice(root, siim):
    attach(root, SIIM, siim)
    make_isic_2024(attach(root, "competitions/isic-2024-challenge"), siim)
    with pytest.raises(kit.KitError, match='DATA = "isic-2024-challenge"'):
        kit.workspace()
    assert kit.workspace("isic-2024-challenge").folder.name == "isic-2024"


def test_with_nothing_that_is_data_attached_the_demo_runs_and_says_so(root, small_demo):
    for file in [
        "datasets/me/kitlib/kitlib/__init__.py",
        "weights/efficientnetb0_notop.h5",
        "models/keras/efficientnet/keras/b0/1/config.bin",
        "notebooks/me/empty/__results__.html",
        "notebooks/me/demo/synthetic/data/synthetic.json",
    ]:
        (root / "input" / file).parent.mkdir(parents=True)
        (root / "input" / file).touch()
    space = kit.workspace()
    assert repr(space).startswith("The demo, on synthetic data")
    assert space.recipe().backbone == "tiny"


@pytest.fixture
def leaves(root, siim):
    """Another competition, with no test table beside its sample submission."""
    folder = attach(root, "competitions/leaves")
    names = {"image_name": "leaf", "target": "sick", "patient_id": "tree"}
    pd.read_csv(siim / "train.csv")[list(names)].rename(columns=names).to_csv(
        folder / "train.csv", index=False
    )
    sample = pd.read_csv(siim / "sample_submission.csv").rename(columns=names)
    sample.to_csv(folder / "sample_submission.csv", index=False)
    shutil.copytree(siim / "jpeg/train", folder / "train_images")
    shutil.copytree(siim / "jpeg/test", folder / "unseen")
    return folder


def test_data_that_is_not_recognised_names_the_settings_and_they_suffice(leaves):
    with pytest.raises(kit.KitError, match=r'not recognised.*unseen.*"test_images" in LAYOUT'):
        kit.workspace()

    space = kit.workspace(test_images="unseen")
    assert (space.train.id, space.train.target, space.train.group) == ("leaf", "sick", "tree")
    assert (space.folder.name, space.test_images) == ("leaves", leaves / "unseen")
    assert (len(space.test), space.recipe().backbone) == (21, "efficientnet_b0")


def test_the_demo_can_be_asked_for_whatever_is_attached(leaves, small_demo):
    assert kit.workspace("demo", id="leaf").train.id == "image_name"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"label": "sick"}, "Choose from: 'id', .*'target'"),
        ({"train": "labels.csv"}, "labels.csv' does not exist.*holds: sample_submission.csv"),
        ({"data": "leafs"}, "is no folder. Attached: leaves"),
        ({"work": "drive"}, "is for Colab"),
    ],
)
def test_wrong_settings_are_explained(leaves, arguments, message):
    with pytest.raises(kit.KitError, match=message):
        kit.workspace(**arguments)


def test_a_layout_with_nothing_attached_does_not_become_the_demo(root):
    with pytest.raises(kit.KitError, match="none is attached"):
        kit.workspace(id="leaf", target="sick")


def test_earlier_work_without_its_data_does_not_become_the_demo(root, siim):
    kit.workspace(siim, root / "input/notebooks/me/records").records(16)
    with pytest.raises(kit.KitError, match="Attach the competition too"):
        kit.workspace()


@pytest.fixture
def colab(tmp_path, monkeypatch):
    monkeypatch.delenv("KAGGLE_KERNEL_RUN_TYPE", raising=False)
    monkeypatch.setenv("COLAB_RELEASE_TAG", "release")
    monkeypatch.setenv("KITLIB_KAGGLE_ROOT", str(tmp_path / "absent"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(places, "DRIVE", tmp_path / "drive")
    drive = types.SimpleNamespace(mount=lambda point: os.makedirs(f"{point}/MyDrive"))
    monkeypatch.setitem(sys.modules, "google.colab.drive", drive)
    return tmp_path


def test_colab_works_on_drive_and_trains_b0_from_downloaded_records(colab, siim, monkeypatch):
    def download(source, out):
        assert source == "cdeotte/melanoma-256x256"
        return public_records(out, siim, 256, tables=True)

    monkeypatch.setattr(kit.kaggle, "download", download)
    space = kit.workspace("kaggle:cdeotte/melanoma-256x256", "drive")
    config = space.recipe()
    assert (config.backbone, config.size) == ("efficientnet_b0", 256)
    assert space.records(config)[0].files[0].startswith(str(colab / "kitlib-work/downloads"))
    assert (colab / "drive/MyDrive/kitlib/siim-isic-2020/folds.json").is_file()


def test_colab_gets_the_small_recipe_from_photos_too_and_mounts_drive_once(colab, siim):
    kit.workspace(siim, "drive")
    config = kit.workspace(siim, "drive").recipe()
    assert (config.backbone, config.size) == ("efficientnet_b0", 256)


def test_records_are_not_written_to_drive(colab, siim):
    space = kit.workspace(siim, "drive")
    files = space.records(16)[0].files
    assert files[0].startswith(str(colab / "kitlib-work")) and not list(places.DRIVE.rglob("*.tfrec"))
    assert kit.workspace(siim, "drive").records()[0].files == files
