import io

import numpy as np
import pytest
from PIL import Image
from scipy.stats import spearmanr
from sklearn.metrics import confusion_matrix

import kitlib as kit
from kitlib import plots
from kitlib.data.tables.table import take
from kitlib.scoring.intervals import fold_scores
from tests.members.fakes import CLASSES, FakeRun, make_test


@pytest.fixture(scope="module")
def runs():
    return [FakeRun("a", 1.5), FakeRun("b", 1), FakeRun("harmful", -2)]


@pytest.fixture(scope="module")
def records(runs, tmp_path_factory):
    """The picture of row n is the grey 4n. Only 60 rows have one, and they are stored in reverse."""
    folder, table = tmp_path_factory.mktemp("pictures"), runs[0].table
    for row in range(60):
        Image.new("L", (8, 8), 4 * row).save(folder / f"{table.ids[row]}.png")
    return kit.write_records(take(table, np.arange(60)[::-1]), folder, folder / "records", 8)


def labels(ticks):
    return [tick.get_text() for tick in ticks]


def test_roc_draws_the_curve_and_shades_the_partial_area(runs):
    (axis,) = plots.roc(runs[0]).axes
    auc, pauc = (kit.score(runs[0].oof.target, runs[0].oof.pred, metric) for metric in ("auc", "pauc"))
    fpr, tpr = axis.lines[-1].get_data()
    assert np.trapezoid(tpr, fpr) == pytest.approx(auc)
    x, y = axis.collections[0].get_paths()[0].vertices.T
    assert abs(np.trapezoid(y, x)) == pytest.approx(pauc)
    assert f"AUC {auc:.4f}, pAUC {pauc:.4f}" in axis.get_title()


@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_roc_names_a_curve_for_each_class(task):
    (legend,) = plots.roc(FakeRun("a", task=task)).legends
    assert [label.split("  ")[1] for label in labels(legend.texts)] == list(CLASSES[task])


def test_fold_scores_draws_each_score_within_its_interval(runs):
    (axis,) = plots.fold_scores(runs[0], metric="pauc").axes
    expected = fold_scores(runs[0].table, runs[0].oof, "pauc")
    drawn = [line.get_xdata() for line in axis.lines if line.get_linestyle() != ":"]
    assert np.array_equal(drawn[::2], expected[["low", "high"]])
    assert np.ravel(drawn[1::2]).tolist() == expected.score.tolist()
    assert labels(axis.get_yticklabels())[3:5] == ["fold 3", "pooled"]
    assert axis.get_xlabel() == "pAUC, with 95% intervals over patient"


def test_fold_scores_needs_folds_and_marks_one_with_a_single_class(runs):
    oof = runs[0].oof
    assert "one class" in labels(plots.fold_scores(oof.query("fold != 2 or target == 0")).axes[0].texts)
    with pytest.raises(kit.KitError, match="'predictions' has no 'fold' column"):
        plots.fold_scores(oof.drop(columns="fold"))


def test_correlation_is_spearmans_and_matches_rows_by_id(runs):
    a, b = (run.oof.drop(columns="fold") for run in runs[:2])
    axis = plots.correlation({"a": a, "b": b.iloc[::-1]}).axes[0]
    assert axis.images[0].get_array()[0, 1] == pytest.approx(spearmanr(a.pred, b.pred)[0])
    assert labels(axis.get_yticklabels()) == ["a", "b"]


def test_weights_are_sorted_and_have_a_dot_for_each_fold(runs):
    blend = kit.blend(runs[::-1])
    (axis,) = plots.weights(blend).axes
    assert labels(axis.get_yticklabels()) == ["a", "b", "harmful"]
    assert [bar.get_width() for bar in axis.patches] == blend.weights[::-1].tolist()
    assert axis.collections[0].get_offsets()[:, 0].tolist() == np.ravel(blend.fold_weights[::-1]).tolist()


def test_mistakes_shows_the_right_picture_for_the_worst_of_both_classes(runs, records):
    oof = runs[0].oof[:60].sort_values("pred")
    worst = [*oof.index[oof.target == 1][:2], *oof.index[oof.target == 0][::-1][:2]]
    axes = plots.mistakes(runs[0], records, count=4).axes
    assert [round(axis.images[0].get_array().mean() / 4) for axis in axes] == worst
    assert [axis.get_title().split("\n")[:2] for axis in axes] == [
        [oof.image[row], f"label {oof.target[row]}"] for row in worst
    ]


@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_mistakes_name_the_class(records, task):
    (axis,) = plots.mistakes(FakeRun("a", task=task), records, count=1).axes
    assert any(name in axis.get_title() for name in CLASSES[task])


def test_bad_arguments(runs, records):
    with pytest.raises(kit.KitError, match="plots a Blend"):
        plots.weights(runs[0])
    with pytest.raises(kit.KitError, match="must be Records"):
        plots.mistakes(runs[0], make_test()[0])
    with pytest.raises(kit.KitError, match="count=0"):
        plots.mistakes(runs[0], records, count=0)
    with pytest.raises(kit.KitError, match="hold no image"):
        plots.mistakes(runs[0].oof[60:], records)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("plot", ["roc", "fold_scores", "correlation", "weights", "mistakes"])
def test_awkward_names_are_drawn_as_they_are_and_nothing_is_clipped(plot, records):
    members = [FakeRun(r"$\bad$ " + name * 80) for name in "Wm"]
    arguments = {"correlation": [members], "mistakes": [members[0], records]}.get(plot, [members[0]])
    figure = getattr(plots, plot)(*([kit.blend(members)] if plot == "weights" else arguments))
    assert Image.open(io.BytesIO(figure._repr_png_())).width == round(100 * figure.get_figwidth())
    drawn = figure.get_tightbbox()
    assert (drawn.min >= 0).all() and (drawn.max <= figure.get_size_inches()).all()


@pytest.mark.parametrize("task", ["binary", "multiclass", "ordinal"])
def test_confusion_counts_as_scikit_learn_does(task):
    oof = (run := FakeRun("a", task=task).part(0, 1)).oof
    if task == "multiclass":
        chosen = oof.filter(like="pred_").idxmax(axis=1).str.removeprefix("pred_")
    else:
        chosen = oof.pred.round().clip(0, 4)
    counts = confusion_matrix(oof[run.table.target], chosen)
    figure = plots.confusion(run)
    assert labels(figure.axes[0].texts) == [str(count) for count in counts[counts > 0]]
    assert figure.get_suptitle() == "a, folds 0, 1"


def test_confusion_of_several_labels_has_a_row_for_each():
    run = FakeRun("a", task="multilabel")
    (_, alarms), (missed, found) = confusion_matrix(run.oof.CVC, run.oof.pred_CVC > 0.5)
    assert labels(plots.confusion(run).axes[0].texts)[3:] == [str(found), str(missed), str(alarms)]


@pytest.mark.parametrize("task", ["regression", "ordinal"])
def test_numbers_are_plotted_against_the_truth_and_their_worst_are_shown(task, records):
    run = FakeRun("a", task=task)
    y, pred = run.oof[run.table.target], run.oof.pred
    x, drawn = plots.predicted(run).axes[0].collections[0].get_offsets().T
    assert drawn.tolist() == pred.tolist() and np.abs(np.array(x) - y).max() <= (
        0.2 if task == "ordinal" else 1e-5
    )
    worst = (y - pred)[:60].abs().idxmax()
    assert plots.mistakes(run, records, count=1).axes[0].get_title().startswith(run.oof.image[worst])
    assert "(lower is better)" in plots.fold_scores(run, metric="mae").axes[0].get_xlabel()
    assert len(plots.folds(run.table).axes) == 3
    shown = plots.samples(kit.open_records(records.files, take(run.table, np.arange(60))), count=5).axes
    values = [float(axis.get_title().split()[-1]) for axis in shown]
    assert values == sorted(set(values), reverse=True)


def test_a_plot_that_does_not_suit_the_task_names_one_that_does(runs):
    numbers = FakeRun("a", task="regression")
    for plot, run in ((plots.roc, numbers), (plots.confusion, numbers), (plots.predicted, runs[0])):
        with pytest.raises(kit.KitError, match=r"Use plots\."):
            plot(run)
