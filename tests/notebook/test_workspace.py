import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kitlib as kit
from kitlib import __main__ as command
from kitlib.data.records.records import stored_images
from kitlib.hardware import devices as hardware
from kitlib.notebook import places, recipes
from kitlib.scoring.predictions import output_of
from tests.notebook.kaggle_machine import QUICK, SIIM, attach, check_submission, public_records


@pytest.fixture(autouse=True)
def hardware_as_it_was(monkeypatch):
    before = hardware.current()
    yield
    hardware.configure_keras(before)
    hardware._current = before


@pytest.fixture
def data(root, siim):
    return attach(root, SIIM, siim)


def folds_of(records):
    return dict(zip(records.ids, records.table.frame["fold"], strict=True))


def test_real_data_stops_on_a_plain_cpu_unless_that_is_asked_for(data):
    space = kit.workspace()
    with pytest.raises(kit.KitError, match=r'no TPU or GPU.*Settings > Accelerator.*REQUIRE = "cpu"'):
        space.setup()
    with pytest.raises(kit.KitError, match="A TPU is required"):
        space.setup("tpu")
    assert space.setup("cpu").accelerator == space.setup(None).accelerator == "cpu"
    assert space.setup(simulate=2).replicas == 2


@pytest.mark.parametrize(("chips", "simulate"), [(0, 8), (8, None)])
def test_the_demo_simulates_replicas_only_without_an_accelerator(
    root, small_demo, monkeypatch, chips, simulate
):
    asked, found = [], hardware.current()
    monkeypatch.setattr("kitlib.hardware.machine.tpu_chips", lambda: chips)
    monkeypatch.setattr("kitlib.hardware.machine.has_nvidia_gpu", lambda: False)
    monkeypatch.setattr(hardware, "setup", lambda *arguments: asked.append(arguments) or found)
    kit.workspace().setup()
    assert asked == [(None, simulate, 1)]


def test_the_recipe_takes_changes_and_presets(data):
    space = kit.workspace()
    assert space.recipe(epochs=3) == space.recipe().replace(epochs=3)
    assert space.recipe(size=224).backbone == "efficientnet_b0"
    assert space.recipe(preset="reference", epochs=8) == kit.Config.preset("reference", epochs=8)


@pytest.mark.parametrize(("available", "size"), [((), 384), ((256,), 256), ((256, 512), 512), ((1024,), 512)])
def test_the_size_follows_the_records_that_exist(root, available, size):
    assert recipes.default_size("siim-isic-2020", available) == size


@pytest.mark.parametrize("tables", [True, False])
def test_public_records_alone_are_enough(root, siim, tables):
    folder = public_records(attach(root, "datasets/cdeotte/melanoma-32x32"), siim, 32, tables=tables)
    space = kit.workspace()
    assert (space.train_images, space.recipe().size) == (None, 32)
    train, test = space.records()
    assert train.files == [str(file) for file in sorted(folder.glob("train*.tfrec"))]
    labels = pd.read_csv(siim / "train.csv").set_index("image_name")["target"]
    assert train.table.frame["target"].tolist() == labels[train.ids].tolist()
    assert set(folds_of(train).values()) == {0, 1, 2, 3, 4}
    file = space.write_submission(pd.DataFrame({"image_name": test.ids, "pred": 0.25}))
    assert file == root / "working/submission.csv"
    assert pd.read_csv(file).to_dict("list") == {"image_name": list(test.ids), "target": [0.25] * 21}


def test_the_smallest_public_records_that_suffice_are_used_and_other_sets_are_not(root, data, siim):
    for size in (16, 32, 48):
        public_records(attach(root, f"melanoma-{size}"), siim, size)
    public_records(attach(root, "isic2019-20"), siim, 20, parts=["train"])
    public_records(attach(root, "other-competition-20"), siim, 20, prefix="other")
    space = kit.workspace()
    assert "melanoma-32/" in space.records(20, refresh=True)[0].files[0]
    assert "melanoma-32/" in space.records(kit.Config(backbone="tiny", size=16, crop_from=24))[0].files[0]
    assert not (space.folder / "records").exists()
    assert "working/siim-isic-2020/records/64/train/" in space.records(64)[0].files[0]


@pytest.mark.parametrize(
    "part", [".", "siim-isic-2020", "siim-isic-2020/records", "siim-isic-2020/records/16"]
)
def test_records_are_found_in_an_output_and_in_any_published_part_of_it(root, data, tmp_path, part):
    kit.workspace(work=tmp_path / "earlier").records(16)
    folder = attach(root, "datasets/me/earlier", tmp_path / "earlier" / part)
    train, test = kit.workspace().records()
    assert all(file.startswith(str(folder)) for file in train.files + test.files)


def test_refresh_applies_new_options_to_own_records(data):
    space = kit.workspace()
    before = stored_images(space.records(16)[0]).read([0])
    assert stored_images(space.records(16, quality=20)[0]).read([0]) == before
    assert stored_images(space.records(16, refresh=True, quality=20)[0]).read([0]) != before


def test_no_images_and_no_records_is_explained(data):
    for name in ("jpeg", "train", "test"):
        shutil.rmtree(data / name)
    with pytest.raises(kit.KitError, match="no images to train on"):
        kit.workspace().records()


def test_kept_folds_reach_the_next_notebook_and_its_output(root, data):
    first = kit.workspace(work=root / "input/first")
    first.keep_folds(kit.make_folds(first.train, k=3, seed=7))
    kept = folds_of(first.records(16)[0])
    assert set(kept.values()) == {0, 1, 2}
    assert folds_of(kit.workspace(work=root / "input/second").records(16)[0]) == kept
    shutil.rmtree(root / "input/first")
    assert folds_of(kit.workspace().records(16)[0]) == kept


def test_rival_folds_are_reported(root, data):
    for seed in (1, 2):
        space = kit.workspace(work=root / f"input/seed-{seed}")
        space.keep_folds(kit.make_folds(space.train, seed=seed))
    with pytest.warns(kit.KitWarning, match="seed-2.*differ from those in.*seed-1"):
        kit.workspace().records(16)


def test_folds_kept_for_other_groups_or_rows_are_not_used(data):
    space = kit.workspace(group="image_name")
    space.keep_folds(kit.make_folds(space.train, k=2))
    assert len(set(folds_of(kit.workspace().records(16)[0]).values())) == 5
    space = kit.workspace()
    space.keep_folds(
        kit.make_folds(kit.read_table(space.train.frame[1:], "image_name", "target", "patient_id"))
    )
    with pytest.warns(kit.KitWarning, match="lack 1 rows"):
        assert len(folds_of(space.records(16)[0])) == 60


def test_the_tables_own_folds_come_first(data):
    space = kit.workspace()
    space.records(16)
    own = kit.make_folds(space.train, k=2).frame
    own.to_csv(data / "train.csv", index=False)
    assert folds_of(kit.workspace().records(16)[0]) == dict(zip(own["image_name"], own["fold"], strict=True))


def test_real_data_with_no_run_says_what_to_attach(data):
    with pytest.raises(kit.KitError, match="Run notebook 03 first"):
        kit.workspace().runs()


@pytest.mark.slow
def test_parts_merge_and_unreadable_test_images_are_filled(root, data, capsys):
    broken = sorted((data / "jpeg/test").iterdir())[0]
    broken.write_bytes(b"no picture")
    warnings.simplefilter("ignore", kit.KitWarning)
    for fold in (0, 1):
        space = kit.workspace(work=root / f"input/part-{fold}")
        space.keep_folds(kit.make_folds(space.train, k=2))
        records = space.records(16, on_bad="skip")
        kit.cross_validate(space.recipe(**QUICK), *records, space.folder / "runs/quick", folds=[fold])
        if fold == 0:
            capsys.readouterr()
            assert kit.workspace().runs() == []
            assert (
                "Left out: The run 'quick' is not complete: it was not asked for fold(s) 1"
                in capsys.readouterr().out
            )

    space = kit.workspace()
    assert [folder.parts[-4] for folder in space.attached("quick")] == ["part-0", "part-1"]
    assert space.attached("other") == []
    with pytest.raises(kit.KitError, match="No run 'other' was found, only quick"):
        space.runs(["quick", "other"])
    (run,) = space.runs()
    assert run.complete and run.path == space.folder / "runs/quick"
    predictions = space.predict(run)
    assert predictions.attrs["filled"] == [broken.stem]
    assert output_of(predictions) == output_of(run.oof) is not None
    check_submission(space.write_submission(predictions), data / "sample_submission.csv")
    with pytest.raises(kit.KitError, match=broken.stem):
        space.predict(run, on_bad="raise")


@pytest.mark.slow
def test_the_demo_command_and_a_lone_notebook_04_train_the_same_run(
    root, siim, small_demo, monkeypatch, capsys
):
    monkeypatch.setattr(recipes, "_DEMO", QUICK)
    monkeypatch.setitem(recipes._SIZES, "synthetic", 16)
    command.main(["demo", "--work", "here"])
    file = root / "working/here/submission.csv"
    assert capsys.readouterr().out.splitlines()[-1] == f"Wrote 9 rows of the synthetic demo data to {file}"
    submission = check_submission(file, places.scratch() / "synthetic/sample_submission.csv")

    assert sum(path.is_file() for path in file.parent.rglob("*")) < 45
    (run,) = kit.workspace().runs()
    assert run.path == root / "working/synthetic/runs/baseline"
    expected = run.test.set_index("image_name")["pred"][submission["image_name"]]
    assert submission["target"].tolist() == pytest.approx(expected.tolist(), abs=1e-6)

    published = attach(root, "published-demo", run.path.parent.parent)
    assert kit.workspace().attached("baseline") == [published / "runs/baseline"]
    attach(root, SIIM, siim)
    assert kit.workspace().attached("baseline") == []


def test_the_demo_command_reports_bad_input_in_one_line(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match=r"KitError: .*could not be written"):
        command.main(["demo", "--work", str(tmp_path / "file")])


def test_choices_travel_with_an_output(root, siim):
    theirs = attach(root, "competitions/leaves", siim)
    for name in ("train.csv", "test.csv"):
        pd.read_csv(theirs / name).drop(columns="anatom_site_general_challenge").to_csv(
            theirs / name, index=False
        )
    layout = {"id": "image_name", "target": "diagnosis", "task": "multiclass", "metric": "macro_f1"}
    kit.workspace("leaves", root / "input/notebooks/me/02", **layout).keep_choices(size=(24, 16), fit="pad")
    attach(root, "datasets/me/a-rival", theirs)
    space = kit.workspace()
    assert (space.name, space.train.target, space.metric, space.size) == (
        "leaves",
        "diagnosis",
        "macro_f1",
        (24, 16),
    )
    assert stored_images(space.records()[0]).preprocessing.fit == "pad"
    assert (space.folder / "choices.json").is_file() and kit.workspace(metric="accuracy").metric == "accuracy"


def test_choices_name_the_data_on_your_own_machine(tmp_path, siim, monkeypatch):
    monkeypatch.setenv("KITLIB_KAGGLE_ROOT", str(tmp_path / "absent"))
    kit.workspace(siim, tmp_path, group="sex").keep_choices()
    assert kit.workspace("auto", tmp_path).train.group == "sex"


def test_the_recipe_says_what_it_chose_for_unknown_data(root, siim, capsys):
    theirs = attach(root, "competitions/ages", siim)
    pd.read_csv(siim / "test.csv")[["image_name"]].to_csv(theirs / "test.csv", index=False)
    config = kit.workspace(id="image_name", target="target", task="regression").recipe()
    assert (config.metric, config.label_smoothing) == ("rmse", 0)
    assert "metric rmse, augment='reference' and 8 views" in capsys.readouterr().out


def test_an_output_that_came_back_as_a_zip_is_read(root, data, tmp_path):
    first = kit.workspace(work=tmp_path / "earlier")
    first.keep_folds(kit.make_folds(first.train, k=3))
    kept = folds_of(first.records(16)[0])
    archive = shutil.make_archive(
        attach(root, "notebooks/me/records") / "_output_", "zip", tmp_path / "earlier"
    )
    space = kit.workspace()
    assert folds_of(space.records()[0]) == kept and not (space.folder / "records").exists()
    Path(archive).write_bytes(b"cut short")
    with pytest.raises(kit.KitError, match=r"_output_\.zip' is damaged"):
        kit.workspace()


def test_the_metric_tells_the_task_and_the_test_records_take_the_training_scale(tmp_path):
    for part, count in (("train", 30), ("test", 2)):
        (tmp_path / "data" / part).mkdir(parents=True)
        ids = [f"{part}{number}" for number in range(count)]
        pd.DataFrame({"id": ids, "y": range(count)}).to_csv(tmp_path / f"data/{part}.csv", index=False)
        for number, id in enumerate(ids):
            np.save(tmp_path / f"data/{part}/{id}.npy", np.full((8, 8), 100 * number, "uint16"))
    spaces = [
        kit.workspace(tmp_path / "data", tmp_path / "work", id="id", target="y", metric=metric)
        for metric in ("map@5", "qwk", "mae")
    ]
    assert [space.train.task for space in spaces] == ["multiclass", "ordinal", "regression"]
    assert [stored_images(one).preprocessing.value_range for one in spaces[2].records(8)] == [(0, 4095)] * 2
