import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import kitlib as kit


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The demo data, with the first training picture copied into the test set."""
    folder = kit.demo_data(tmp_path_factory.mktemp("demo"), rows=60, test_rows=4, size=32)
    table = kit.make_folds(kit.read_table(folder / "train.csv", "image_name", "target", "patient_id"), k=3)
    unseen = kit.read_table(folder / "test.csv", "image_name")
    shutil.copy(folder / f"jpeg/train/{table.ids[0]}.jpg", folder / f"jpeg/test/{unseen.ids[2]}.jpg")
    train = kit.write_records(table, folder / "jpeg/train", folder / "records/train", 32)
    return folder, train, kit.write_records(unseen, folder / "jpeg/test", folder / "records/test", 32)


def pictures(figure):
    assert figure._repr_png_().startswith(b"\x89PNG")
    return [(axis.get_title().split("\n"), axis.images[0].get_array()) for axis in figure.axes if axis.images]


@pytest.mark.parametrize("stored", [True, False])
def test_samples_pair_each_picture_with_its_id_and_label_and_show_the_rare_class(data, stored):
    folder, train, _ = data
    figure = kit.plots.samples(train) if stored else kit.plots.samples(train.table, folder / "jpeg/train")
    labels = train.table.frame.set_index("image_name")["target"]
    shown = pictures(figure)
    assert [label for (_, label), _ in shown] == ["target: 1"] * 6 + ["target: 0"] * 6
    for (id, label), picture in shown:
        assert label == f"target: {labels[id]}"
        original = np.asarray(Image.open(folder / f"jpeg/train/{id}.jpg"), float)
        assert np.abs(picture - original).mean() < 2
    assert "synthetic" in figure.get_suptitle()


def test_samples_of_a_small_unlabelled_set(data):
    assert sorted(id for (id,), _ in pictures(kit.plots.samples(data[2]))) == sorted(data[2].ids)


def test_one_missing_picture_does_not_stop_the_samples(data):
    table = kit.read_table(pd.DataFrame({"id": [data[1].ids[0], "gone"]}), "id")
    with pytest.warns(kit.KitWarning, match="gone.*missing"):
        assert len(pictures(kit.plots.samples(table, data[0] / "jpeg/train"))) == 2


def test_folds_shows_the_tables_counts(data):
    table = data[1].table
    by_fold = table.frame.groupby("fold")
    heights = [[bar.get_height() for bar in axis.patches] for axis in kit.plots.folds(table).axes]
    expected = [by_fold.size(), by_fold["patient_id"].nunique(), by_fold["target"].sum()]
    assert heights == [counts.tolist() for counts in expected]


def test_folds_of_several_classes_shows_each_ones_share():
    frame = pd.DataFrame({"id": range(12), "kind": list("aabbbbcccccc"), "fold": [0, 1, 0, 1, 1, 1] * 2})
    lines = kit.plots.folds(kit.read_table(frame, "id", "kind")).axes[-1].lines
    np.testing.assert_allclose([line.get_ydata() for line in lines], [[50, 50], [25, 75], [100 / 3, 200 / 3]])


def test_duplicates_shows_both_pictures_of_a_pair(data):
    _, train, test = data
    report = kit.audit(train, test)
    (first, a), (second, b) = pictures(kit.plots.duplicates(report, train, test))
    assert first == ["pair 1: train", train.ids[0], "same bytes"]
    assert second == ["pair 1: test", test.ids[2], "a leak"]
    np.testing.assert_array_equal(a, b)
    with pytest.raises(kit.KitError, match="same records as to audit"):
        kit.plots.duplicates(report, train)


def test_no_duplicates_is_said_in_words(data):
    figure = kit.plots.duplicates(kit.audit(data[1]), data[1])
    assert "no duplicate" in figure.axes[0].texts[0].get_text()


def test_wrong_arguments_are_explained(data):
    _, train, test = data
    for plot, arguments, message in [
        (kit.plots.samples, [train.table], "the place of its images"),
        (kit.plots.folds, [test.table], "make_folds"),
        (kit.plots.folds, [train], r"Pass its `.table`"),
        (kit.plots.duplicates, [train, train], "what audit"),
    ]:
        with pytest.raises(kit.KitError, match=message):
            plot(*arguments)
