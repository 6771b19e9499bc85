import copy

import numpy as np
import pandas as pd
import pytest

import kitlib as kit

CONFIG = kit.Config(backbone="tiny", size=16, batch_size=1, epochs=2, learning_rate=0.01, augment="none")


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    folder = kit.demo_data(tmp_path_factory.mktemp("demo"), rows=60, test_rows=1, size=16)
    table = kit.make_folds(kit.read_table(folder / "train.csv", "image_name", "target", "patient_id"), k=2)
    return kit.write_records(table, folder / "jpeg/train", folder / "records", 16)


@pytest.fixture(scope="module")
def half(train, tmp_path_factory):
    kit.setup(simulate=8)
    return kit.cross_validate(CONFIG, train, out=tmp_path_factory.mktemp("runs") / "half", folds=[0])


def grid(figure):
    return np.array([axis.images[0].get_array() for axis in figure.axes], float).reshape(-1, 6, 16, 16, 3)


def test_each_row_of_augmentations_is_one_picture_as_the_config_changes_it(train):
    plain = grid(kit.plots.augmentations(CONFIG, train))
    # The stored picture is decoded by Pillow and the draws by TensorFlow.
    assert np.abs(plain - plain[:, :1]).mean(axis=(2, 3, 4)).max() < 3
    flipped = grid(kit.plots.augmentations(CONFIG.replace(augment=kit.Augment(flip_vertical=True)), train))
    same, mirrored = ((flipped == one)[:, 1:].all(axis=(2, 3, 4)) for one in (plain, plain[:, :, ::-1]))
    assert (same ^ mirrored).all() and same.any() and mirrored.any()
    turned = grid(kit.plots.augmentations(CONFIG.replace(augment=kit.Augment(rotation=180)), train))
    assert len(np.unique(turned[0].reshape(6, -1), axis=0)) == 6


def test_the_schedule_has_a_rate_for_each_step_of_the_given_replicas(train):
    rows = (train.table.frame["fold"] != 0).sum()
    figure = kit.plots.schedule(CONFIG.replace(batch_size=2), train, replicas=2)
    rates = figure.axes[0].patches[0].get_data().values
    assert (len(rates), rates.max()) == (2 * (rows // 4), 0.01)
    assert f"{rows} // (2 × 2) = {rows // 4} steps" in figure.get_suptitle()


@pytest.mark.slow
def test_the_schedule_is_the_one_that_the_optimizer_followed(train, half):
    rates = kit.plots.schedule(CONFIG, train, replicas=8).axes[0].patches[0].get_data().values
    np.testing.assert_allclose(rates[half.history["step"] - 1], half.history["learning_rate"], rtol=1e-5)


@pytest.mark.slow
def test_history_draws_a_run_that_is_not_complete(half, monkeypatch):
    figure = kit.plots.history(half)
    for axis, column in zip(figure.axes, ["loss", "val_loss", "val_score", "learning_rate"], strict=True):
        (line,) = axis.lines
        assert list(line.get_ydata()) == half.history[column].tolist()
    assert figure.get_suptitle() == "half"  # It did all that it was asked.
    with monkeypatch.context() as patch:
        patch.setattr(type(half), "folds_left", [0, 1])
        assert kit.plots.history(half).get_suptitle() == "half: not complete"

    unstarted = copy.copy(half)
    unstarted.history = half.history[:0]
    figure = kit.plots.history(unstarted)
    assert figure._repr_png_() and "no epoch has ended" in figure.get_suptitle()


def test_diagnosis_marks_the_slowest_of_the_stages_that_run_side_by_side():
    speeds = pd.Series(
        {"read": 9e4, "decode": 50, "augment": 3e3, "input": 900, "transfer": 2e4, "compute": 400}
    )
    axis = kit.plots.diagnosis(speeds).axes[0]
    assert [bar.get_width() for bar in axis.patches] == speeds.tolist()
    assert axis.get_title() == "The bottleneck is compute"
    colours = [bar.get_facecolor() for bar in axis.patches]
    assert colours.count(colours[-1]) == 1


def test_wrong_arguments_are_explained(train):
    for plot, arguments, message in [
        (kit.plots.augmentations, [train, CONFIG], "arguments' order"),
        (kit.plots.schedule, [CONFIG, train.table], "must be Records"),
        (kit.plots.history, [train], "plots a Run"),
        (kit.plots.diagnosis, [pd.Series({"read": 1.0})], "that diagnose"),
    ]:
        with pytest.raises(kit.KitError, match=message):
            plot(*arguments)


def test_a_backbone_shows_each_size_of_feature_map_with_its_weights(simulate):
    simulate(1)
    (axis,) = kit.plots.backbone(kit.Config(backbone="tiny", size=32)).axes
    labels = [label.get_text() for label in axis.get_yticklabels()]
    assert labels == ["32 × 32 × 3", "16 × 16 × 16", "8 × 8 × 32", "4 × 4 × 64", "2 × 2 × 128", "128"]
    assert axis.patches[1].get_width() == 3 * 3 * 3 * 16 + 4 * 16
