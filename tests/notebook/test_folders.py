"""The command on competitions' folders as they are downloaded."""

import shlex
import shutil

import numpy as np
import pandas as pd
import pytest

import kitlib as kit
from kitlib.__main__ import main
from kitlib.notebook import layouts, settings
from tests import competitions
from tests.competitions import IDS, ROWS, TEST, TRAIN, fill, labelled, split
from tests.support import ROOT
from tests.test_competitions import KIND, RIGHT, named


def column(*labels):
    return lambda found: found.iloc[:, -1].tolist() == named(*labels)


def probabilities(found):
    return (found.iloc[:, -1] > 0.5).tolist() == named(False, True, False)


def by_lesion(found):
    return found.iloc[:, 1:].idxmax(axis=1).tolist() == found["lesion_id"].str.rstrip("0123456789").tolist()


# The flags, and the test of the submission. Beside --metric, the flags say what no file can.
LAYOUTS = {
    "aptos": ("--metric qwk", RIGHT["aptos"]),
    "pawpularity": ("", RIGHT["pawpularity"]),
    "csiro": ("--metric r2", RIGHT["csiro"]),
    "rsna": ("--metric pf1", lambda found: (found["cancer"] > 0.5).tolist() == [True, False, False, True]),
    "milk10k_by_class": ("--metric macro_f1 --slot image_type", by_lesion),
    "dog_breed": ("", RIGHT["dog_breed"]),
    "isic_2019": ("--metric balanced_accuracy", RIGHT["isic_2019"]),
    "plant_pathology": ("--metric f1", RIGHT["plant_pathology"]),
    "flowers": ("--metric macro_f1", RIGHT["flowers"]),
    "siim": ("", probabilities),
    "isic_2024": ("", probabilities),
    "cassava": ("", column(0, 3, 4)),
    "ranzcr": ("", probabilities),
    "invasive_species": ("", probabilities),
    "iwildcam_2019": ("--metric macro_f1", column(0, 11, 19)),
    "seedlings": ("--metric micro_f1", column("Maize", "Sugar beet", "Fat Hen")),
    "dogs_vs_cats": ("--metric log_loss --positive dog", probabilities),
    "imet": ("--metric f2", column("13", "13 147", "147 616 813")),
    "seti": ("--bands 0 2 4", probabilities),
    "iwildcam_2020": ("", column(2, 7, 30)),
    "herbarium_2022": ("--metric macro_f1", column(2, 7, 30)),
    "one_zip": ("", probabilities),
    "retinopathy": ("--metric qwk", column(0, 1, 2)),
    "paths_as_ids": ("", column("ash", "elm", "oak")),
}


def command(folder, flags=""):
    main(
        [
            "baseline",
            str(folder),
            "--backbone",
            "tiny",
            "--out",
            str(folder.parent / "out"),
            *shlex.split(flags),
        ]
    )
    return None if "--dry-run" in flags else pd.read_csv(folder.parent / "out/submission.csv")


def refusal(folder, flags=""):
    with pytest.raises(SystemExit, match="KitError") as error:
        command(folder, flags)
    assert not list(folder.parent.glob("out/**/submission.csv"))
    return str(error.value)


def tables_only(folder, train, sample, **others):
    """A folder whose pictures are never read."""
    for part in ("train", "test"):
        (folder / part).mkdir(parents=True)
    return fill(folder, [], train=train, sample_submission=sample, **others)


@pytest.mark.slow
@pytest.mark.program
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_folder_as_downloaded_gives_the_right_submission(name, one_small_probe, tmp_path):
    flags, is_right = LAYOUTS[name]
    folder = getattr(competitions, name)(tmp_path / "data")
    found = command(folder, flags)
    sample = pd.read_csv(next(folder.glob("[sS]ample*"))).filter(regex="^(?!Unnamed)")
    assert list(found) == list(sample) and found.iloc[:, 0].equals(sample.iloc[:, 0])
    assert is_right(found), found


@pytest.mark.parametrize("name", ["statoil", "alaska2"])
def test_a_folder_without_training_images_is_refused(name, tmp_path):
    assert "--train-images" in refusal(getattr(competitions, name)(tmp_path / "data"))


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("ranzcr", ["grouped by 'PatientID'", "multilabel, with 2 labels", "so it is auc"]),
        (
            "rsna",
            ["for each 'prediction_id'", "grouped by 'patient_id'", "laterality (gives the label away)"],
        ),
        ("iwildcam_2020", ["grouped by 'location'", "so it is accuracy", "file_name (is text that differs"]),
        ("dog_breed", ["so it is log_loss", "images: none."]),
        ("csiro", ["regression of Dry_Clover_g, ", "target_name 'target_name'"]),
    ],
)
def test_a_dry_run_says_what_was_decided_and_touches_no_picture(name, said, tmp_path, capsys):
    folder = getattr(competitions, name)(tmp_path / "data")
    for file in (*folder.rglob("*.jpg"), *folder.rglob("*.png")):
        file.write_bytes(b"")
    command(folder, "--dry-run")
    printed = capsys.readouterr().out
    assert [words for words in said if words not in printed] == []
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("name", ["csiro", "rsna", "milk10k", "herbarium_2022", "dogs_vs_cats", "dog_breed"])
def test_the_notebooks_read_a_folder_as_the_command_does(name, tmp_path):
    given = {"positive": "dog"} if name == "dogs_vs_cats" else {}
    space = kit.workspace(getattr(competitions, name)(tmp_path / "data"), tmp_path / "work", **given)
    for source, columns, table in (
        (space.train_source, space.columns, space.train),
        (space.test_source, space.test_columns, space.test),
    ):
        again = kit.read_table(source, **columns)
        pd.testing.assert_frame_equal(again.frame, table.frame, check_dtype=False)
        assert (again.target, again.group, again.case) == (table.target, table.group, table.case)
    if name == "dog_breed":  # The sample's fillers are no data.
        assert list(space.test.frame) == ["id"]


@pytest.mark.parametrize(("name", "rows"), [("rsna", 3), ("milk10k", 3), ("csiro", 5), ("aptos", 1)])
def test_a_stub_of_the_test_set_is_read_alike(name, rows, tmp_path):
    folder = getattr(competitions, name)(tmp_path / "data")
    whole = layouts.read_layout(folder, {})
    for file in ("test.csv", "sample_submission.csv"):
        pd.read_csv(folder / file)[:rows].to_csv(folder / file, index=False)
    assert layouts.read_layout(folder, {}) == whole


@pytest.mark.parametrize(
    ("labels", "filler", "readings"),
    [
        ({"y": ["cat", "dog"] * 30}, 0.5, ["--positive cat", "--positive dog"]),
        ({"y": range(ROWS)}, 0, ["--task multiclass", "--task ordinal", "--task regression"]),
        ({"a": [0, 1] * 30, "b": [0, 1, 1] * 20}, 0, ["--target a", "--target b"]),
        ({"y": ["a b", "a c", "b c", "a b c"] * 15}, "a b", ["--separator ' '", "--task multiclass"]),
    ],
)
def test_two_readings_are_refused_with_a_command_line_for_each(labels, filler, readings, tmp_path):
    train = pd.DataFrame({"id": IDS[TRAIN], **labels})
    folder = tables_only(tmp_path / "my data", train, pd.DataFrame({"id": IDS[TEST], "y": filler}))
    lines = refusal(folder, "--dry-run").splitlines()[1:]
    assert sorted(line.partition("--dry-run ")[2] for line in lines) == readings
    for line in lines:
        main(shlex.split(line)[3:])
    with pytest.raises(kit.KitError, match=r'"\w+": ".*" in LAYOUT or "'):
        _ = kit.workspace(folder, tmp_path).train


@pytest.mark.parametrize(
    ("labels", "filler", "task", "classes", "metric"),
    [
        (["cat", "dog"] * 30, "cat", "binary", ("cat", "dog"), "accuracy"),
        ([1, -1] * 30, 0.5, "binary", ("-1", "1"), "auc"),
        ([1, 2, 3] * 20, 2.5, "regression", ("y",), "rmse"),
        (["a", "b", "a b"] * 20, "a", "multilabel", ("a", "b"), "f1"),
        (["a", "b", "c"] * 20, "c a", "multiclass", ("a", "b", "c"), "map@2"),
        (["a", "b", "c"] * 20, "c|a|b", "multiclass", ("a", "b", "c"), "map@3"),
        (["a", "b", "c"] * 20, "no label", "multiclass", ("a", "b", "c"), "accuracy"),
        (["x", "y", "z"] * 20, 0.5, "binary", ("other", "y"), "auc"),
    ],
)
def test_the_sample_settles_the_task_and_the_metric(labels, filler, task, classes, metric, tmp_path):
    train = pd.DataFrame({"id": IDS[TRAIN], "y": labels})
    space = kit.workspace(
        tables_only(tmp_path, train, pd.DataFrame({"id": IDS[TEST], "y": filler})), tmp_path
    )
    assert (space.train.task, space.train.classes, space.metric) == (task, classes, metric)


def test_grades_in_words_need_their_order(tmp_path, capsys):
    rows = labelled("id", "grade", ("none", "mild", "severe"))
    folder = tables_only(tmp_path / "data", rows[TRAIN], rows[TEST])
    assert "lowest up in --classes, with --task ordinal" in refusal(folder, "--metric qwk")
    command(folder, "--metric qwk --classes none mild severe --task ordinal --dry-run")
    assert "3 grades (none, mild, severe)" in capsys.readouterr().out


def test_a_case_that_training_cannot_have_is_refused(tmp_path):
    rows = labelled("id", "y")
    test = rows[TEST][["id"]].assign(visit=np.arange(len(KIND)) // 2)
    folder = tables_only(tmp_path / "data", rows[TRAIN], pd.DataFrame({"visit": range(6), "y": 0}), test=test)
    assert "each 'visit', which the training table lacks" in refusal(folder)


@pytest.mark.slow
@pytest.mark.program
def test_unreadable_images_are_skipped_in_training_and_filled_in_the_submission(one_small_probe, tmp_path):
    rows = labelled("id", "y")
    folder = fill(tmp_path / "data", split("train", "test"), train=rows[TRAIN], sample_submission=rows[TEST])
    for path in split("train", "test")[ROWS - 1 : ROWS + 1]:
        (folder / path).write_text("<html>Not found</html>")
    assert "--on-bad skip" in refusal(folder)
    found = command(folder, "--on-bad skip --folds 3")
    assert (found["y"] > 0.5).tolist()[1:] == named(False, True, False)[1:] and found["y"].notna().all()
    assert set(kit.load_blend(tmp_path / "out/entry").oof["fold"]) == {0, 1, 2}


@pytest.mark.slow
@pytest.mark.program
def test_the_encoding_reaches_the_sample_but_not_the_kit_s_own_files(one_small_probe, tmp_path):
    folder = competitions.seedlings(tmp_path / "data")
    (folder / "train/Maize").rename(folder / "train/Maïs")
    sample = pd.read_csv(folder / "sample_submission.csv").assign(species="Maïs")
    sample.to_csv(folder / "sample_submission.csv", index=False, encoding="cp1252")
    assert "--encoding" in refusal(folder)
    found = command(folder, "--metric accuracy --encoding cp1252")
    assert column("Maïs", "Sugar beet", "Fat Hen")(found)

    main(["predict", str(tmp_path / "out"), str(folder), "--out", str(tmp_path / "again.csv")])
    space = kit.workspace(folder, tmp_path / "work", encoding="cp1252")
    for file in (tmp_path / "again.csv", space.write_submission(tmp_path / "out/submission.csv")):
        pd.testing.assert_frame_equal(pd.read_csv(file), found)


def test_a_folder_of_classes_needs_no_sample(tmp_path):
    folder = competitions.seedlings(tmp_path / "data")
    (folder / "sample_submission.csv").unlink()
    shutil.move(folder / "train", tmp_path / "train")
    shutil.move(tmp_path / "train", folder / "train/train")
    space = kit.workspace(folder, tmp_path / "work")
    assert (space.train.classes, len(space.test)) == (("Fat Hen", "Maize", "Sugar beet"), len(KIND))


def test_every_setting_is_a_flag_and_is_in_the_manual(capsys):
    with pytest.raises(SystemExit):
        main(["baseline", "--help"])
    flags = {word for word in capsys.readouterr().out.split() if word.startswith("--")}
    assert set(map(settings.as_flag, settings.SETTINGS)) <= flags
    page = (ROOT / "docs/baseline.md").read_text()
    assert [flag for flag in flags - {"--help"} if f"`{flag}`" not in page] == []
