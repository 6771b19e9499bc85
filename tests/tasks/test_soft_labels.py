"""Shares and votes: reading, folds, scores, second stages and plots."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics

import kitlib as kit

NAMES = ["a", "b", "c", "d"]
COLUMNS = [f"pred_{name}" for name in NAMES]


@pytest.fixture(scope="module")
def shares():
    """Most rows have no share above a half."""
    return np.random.default_rng(0).dirichlet([4] * 4, 400)


@pytest.fixture(scope="module")
def table(shares):
    frame = pd.DataFrame(shares, columns=NAMES).assign(id=range(400))
    return kit.make_folds(kit.read_table(frame, "id", NAMES), k=2)


def member(table, shares, seed):
    pred = np.random.default_rng(seed).gamma(200 * shares)
    frame = pd.DataFrame(pred / pred.sum(axis=1, keepdims=True), columns=COLUMNS)
    return pd.concat([table.frame[["id", "fold"]], frame], axis=1)


def test_votes_in_a_file_become_shares(tmp_path):
    (tmp_path / "votes.csv").write_text("id,a,b,c\nx,3,1,0\ny,0,2.0,0\nz,1,0,0\n")
    table = kit.read_table(tmp_path / "votes.csv", "id", list("abc"), task="multiclass")
    assert table.frame[list("abc")].to_numpy().tolist() == [[0.75, 0.25, 0], [0, 1, 0], [1, 0, 0]]
    assert kit.read_table(table.frame, "id", list("abc")).task == "multiclass"


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        ([3, 0, 1], [1, 0, 2], {"task": "multiclass"}, "no votes in row 1"),
        ([3, -1, 1], [1, 4, 2], {"task": "multiclass"}, "no count of votes in row 1"),
        ([3, 0, 1], [1, 4, 2], {}, 'votes, pass task="multiclass"'),
        ([0.2, 1.2, 1], [0.8, 0, 0], {"task": "multiclass"}, "between 0 and 1, unlike row 1"),
        ([0.2, -0.1, 1], None, {"task": "binary"}, "between 0 and 1, unlike row 1"),
        ([0.2, 0.5, 1], [0.8, 0.2, 0], {"task": "multiclass"}, "add up to 1, unlike row 1"),
    ],
)
def test_what_is_no_share_is_refused_by_row(a, b, options, message):
    frame = pd.DataFrame({"id": list("xyz"), "a": a, "b": b})
    with pytest.raises(kit.KitError, match=message):
        kit.read_table(frame, "id", ["a", "b"] if b else "a", **options)


def test_folds_spread_the_largest_share(table, shares):
    counts = pd.crosstab(table.frame["fold"], shares.argmax(axis=1))
    assert (counts.max() - counts.min()).max() <= 1


def test_scores_are_those_of_scipy_and_scikit_learn(table, shares):
    pred = member(table, shares, 1)[COLUMNS].to_numpy()
    hard = shares.argmax(axis=1)
    assert kit.score(shares, pred, "kl") == pytest.approx(stats.entropy(shares, pred, axis=1).mean())
    assert kit.score(shares, shares, "kl") == 0
    assert kit.score(shares, pred, "accuracy") == metrics.accuracy_score(hard, pred.argmax(axis=1))
    assert kit.score(shares, pred) == pytest.approx(metrics.roc_auc_score(hard, pred, multi_class="ovr"))
    y, p = shares[:, 0] * 1.2, pred[:, 0]
    both = metrics.log_loss(np.repeat([1, 0], 400), np.r_[p, p], sample_weight=np.r_[y, 1 - y])
    assert kit.score(y, p, "log_loss") == pytest.approx(both)
    assert kit.score(shares, pred, kit.Metric(lambda y, pred: y.max())) == shares.max()


def test_second_stages_learn_the_shares_and_reports_say_how_labels_were_made_hard(table, shares):
    members = {"one": member(table, shares, 1), "two": member(table, shares, 2)}
    blend = kit.blend(members, table, metric="kl")
    assert blend.score < 0.7 * kit.score(shares, members["one"][COLUMNS], "kl")
    assert "are soft" not in repr(blend)
    # Trees that saw only the largest share would be far too sure.
    assert kit.stack(members, table, metric="kl").score < kit.score(shares, shares * 0 + 0.25, "kl")
    said = " ".join(repr(kit.compare(*members.values(), table=table, metric="accuracy")).split())
    assert "accuracy takes each row's largest share as true" in said


def test_plots_count_every_row(table, shares):
    pytest.importorskip("matplotlib")
    oof = member(table, shares, 1)
    assert sum(int(text.get_text()) for text in kit.plots.confusion(oof, table).axes[0].texts) == 400
    area = kit.score(shares, oof[COLUMNS])
    assert f"mean AUC {area:.4f}" in kit.plots.roc(oof, table).axes[0].get_title()
