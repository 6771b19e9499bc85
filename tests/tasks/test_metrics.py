import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, f1_score, roc_auc_score

from kitlib import KitError
from kitlib.tasks.kinds import Multiclass
from kitlib.tasks.metrics import score, score_matrix


def organisers_pauc(y, pred):
    """scikit-learn's standardised partial area of the mirrored curve, with the standardising undone."""
    standardised = roc_auc_score(1 - y, -pred, max_fpr=0.2)
    return 0.02 + (0.2 - 0.02) * (standardised - 0.5) / 0.5


@pytest.mark.parametrize("decimals", [0, 1, 12])
@pytest.mark.parametrize("rows", [2, 7, 5000])
def test_areas_equal_scikit_learns_with_and_without_ties(rows, decimals):
    for seed in range(5):
        random = np.random.default_rng(seed)
        y = np.r_[0, 1, random.random(rows - 2) < 0.2]
        pred = (y + random.normal(size=rows)).round(decimals)
        assert score(y, pred) == pytest.approx(roc_auc_score(y, pred), abs=1e-12)
        assert score(y, pred, "pauc") == pytest.approx(organisers_pauc(y, pred), abs=1e-12)


def test_pauc_runs_from_chance_to_perfect():
    y = np.arange(50) % 2
    assert [score(y, pred, "pauc") for pred in (-y, 0 * y, y)] == pytest.approx([0, 0.02, 0.2])


def test_a_real_models_scores(real_data):
    oof = pd.read_csv(real_data / "siim2020/predictions/oof_768_ef5_01.csv")
    assert round(score(oof.target, oof.pred), 6) == 0.933236
    assert round(score(oof.target, oof.pred, "pauc"), 6) == 0.151603
    assert score(oof.target, oof.pred) == pytest.approx(roc_auc_score(oof.target, oof.pred), abs=1e-12)


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
def test_every_task_matches_scikit_learn(task):
    random = np.random.default_rng(0)
    pred = random.dirichlet(np.ones(3), 300)
    if task == "multiclass":
        y, chosen = random.integers(3, size=300), pred.argmax(axis=1)
    else:
        pred = pred[:, 0] if task == "binary" else pred
        y, chosen = (random.random(pred.shape) < pred).astype(int), pred > 0.5
    assert score(y, pred) == pytest.approx(roc_auc_score(y, pred, multi_class="ovr"), abs=1e-12)
    assert score(y, pred, "accuracy") == pytest.approx(accuracy_score(y, chosen))
    assert score(y, pred, "macro_f1") == pytest.approx(f1_score(y, chosen, average="macro"))


def test_a_fold_that_lacks_a_class_is_scored_on_the_others():
    y = np.eye(3)[[0, 0, 1, 1]]
    assert (
        score_matrix(y, y, "auc", Multiclass(tuple("abc")))
        == score_matrix(y, y, "macro_f1", Multiclass(tuple("abc")))
        == 1
    )


@pytest.mark.parametrize(
    ("y", "pred", "metric", "message"),
    [
        ([0, 0], [0.1, 0.2], "auc", "single class"),
        ([1, 1], [0.1, 0.2], "pauc", "single class"),
        ([[0, 1], [1, 1]], [[0.1, 0.2], [0.3, 0.4]], "auc", "single class in column 1"),
        ([0, 1], [0.1, np.nan], "auc", "NaN"),
        ([0, 1], [0.1], "auc", "one prediction per label"),
        ([0, 2], [0.1, 0.2], "auc", "0 and 1"),
        (["a", "b"], [0.1, 0.2], "auc", "numbers"),
        ([0, 3], [[0.1, 0.9], [0.2, 0.8]], "accuracy", "class numbers"),
        ([], [], "auc", "shape"),
        ([0, 1], [0.1, 0.2], "roc", "'pauc'"),
        (pd.Series([0, 1]), pd.Series([0.9, 0.1], [1, 0]), "auc", "different orders"),
    ],
)
def test_bad_input_is_explained(y, pred, metric, message):
    with pytest.raises(KitError, match=message):
        score(y, pred, metric)
