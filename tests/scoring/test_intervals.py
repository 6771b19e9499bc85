import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

from kitlib.data.tables.table import label_matrix, task_of
from kitlib.scoring.intervals import fold_scores, interval, resampled_scores
from kitlib.tasks.formulas import FORMULAS
from kitlib.tasks.kinds import Binary
from kitlib.tasks.metrics import score_matrix
from tests.members.fakes import FakeRun


def test_scores_per_fold_pooled_and_ranked():
    run = FakeRun("a")
    oof = run.oof.assign(pred=run.oof.pred + run.oof.fold)  # Folds that are calibrated differently.
    scores = fold_scores(run.table, oof, "auc")
    assert scores.fold.tolist() == ["0", "1", "2", "3", "pooled", "pooled, ranked within folds"]
    expected = [roc_auc_score(rows.target, rows.pred) for _, rows in oof.groupby("fold")]
    expected += [roc_auc_score(oof.target, pred) for pred in (oof.pred, oof.groupby("fold").pred.rank())]
    assert scores.score.tolist() == pytest.approx(expected)
    assert scores.score[5] > scores.score[4] + 0.1
    assert ((scores.low < scores.score) & (scores.score < scores.high)).all()
    assert scores.equals(fold_scores(run.table, oof.sample(frac=1, random_state=0), "auc"))


def test_only_the_folds_given_are_scored_and_one_class_shows_as_nan():
    run = FakeRun("a")
    oof = run.oof.query("fold == 0 or (fold == 2 and target == 0)")
    scores = fold_scores(run.table, oof, "pauc").set_index("fold").score
    assert scores.isna().to_dict() == {"0": False, "2": True, "pooled": False, scores.index[-1]: False}


@pytest.mark.parametrize(
    ("task", "metric"), [(task, name) for name, formula in FORMULAS.items() for task in formula.tasks]
)
def test_a_resample_scores_as_the_rows_of_the_drawn_groups_do(task, metric):
    run = FakeRun("a", task=task, rows=120)
    y, pred = label_matrix(run.table), run.oof[task_of(run.table).columns].to_numpy().round(1)
    groups = np.arange(120) // 4
    (samples,) = resampled_scores(y, [pred], groups, metric, task_of(run.table))
    for sample, drawn in zip(samples, np.random.default_rng(0).integers(30, size=(3, 30)), strict=False):
        rows = np.concatenate([np.flatnonzero(groups == group) for group in drawn])
        assert sample == pytest.approx(score_matrix(y[rows], pred[rows], metric, task_of(run.table)))


@pytest.mark.slow
def test_intervals_cover_the_true_auc_when_patients_are_correlated():
    """Scores are N(1.2, 1) against N(0, 1), and 70% of their variance is the patient's."""
    truth, patients = norm.cdf(1.2 / np.sqrt(2)), np.arange(800) // 8

    def covers(seed, groups):
        random = np.random.default_rng(seed)
        y = (random.random(800) < random.beta(0.5, 1.5, 100)[patients])[:, None]
        noise = np.sqrt(0.7) * random.normal(size=100)[patients] + np.sqrt(0.3) * random.normal(size=800)
        (samples,) = resampled_scores(y, [1.2 * y + noise[:, None]], groups, "auc", Binary(("0", "1")))
        low, high = interval(samples)
        return low <= truth <= high

    assert 0.90 <= np.mean([covers(seed, patients) for seed in range(200)]) <= 0.99
    assert np.mean([covers(seed, np.arange(800)) for seed in range(50)]) < 0.90  # Rows alone will not do.
