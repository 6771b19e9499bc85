"""`kit.calibrate`."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit, softmax
from sklearn.linear_model import LogisticRegression

import kitlib as kit

ROWS = 6000
FOLDS = np.arange(ROWS) % 3


def too_sure():
    random = np.random.default_rng(0)
    logits = random.normal(-1, 1.5, ROWS)
    labels = (random.random(ROWS) < expit(logits)).astype(int)
    return pd.DataFrame({"id": range(ROWS), "target": labels, "fold": FOLDS, "pred": expit(2 * logits + 1)})


def test_each_fold_is_rescaled_as_scikit_learn_would_from_the_others():
    rows = too_sure()
    found = kit.calibrate(rows)
    oof = found.oof.astype({"id": int}).sort_values("id")
    x = logit(rows[["pred"]].to_numpy())
    for fold in range(3):
        model = LogisticRegression(C=1e6).fit(x[rows["fold"] != fold], rows["target"][rows["fold"] != fold])
        expected = model.predict_proba(x[rows["fold"] == fold])[:, 1]
        np.testing.assert_allclose(oof["pred"][oof["fold"] == fold], expected, atol=3e-3)
    assert found.metric == "log_loss"
    assert found.score < kit.score(rows["target"], rows["pred"], "log_loss") - 0.03


def test_classes_get_their_temperature_and_their_shares_back():
    random = np.random.default_rng(0)
    logits = random.normal(0, 1.5, (ROWS, 3))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(axis=1)
    table = kit.read_table(pd.DataFrame({"id": range(ROWS), "y": labels, "fold": FOLDS}), "id", "y")
    pred = pd.DataFrame(softmax(logits / 2 + [1, 0, 0], axis=1)).add_prefix("pred_")
    found = kit.calibrate(pd.concat([table.frame[["id", "fold"]], pred], axis=1), table=table)
    slope, first, second, _ = found.scale
    assert (slope, first - second) == pytest.approx((2, -2), abs=0.15)
    np.testing.assert_allclose(found.oof.filter(like="pred_").sum(axis=1), 1)


def test_amounts_are_refused():
    table = kit.read_table(too_sure().assign(target=np.arange(ROWS) / 7), "id", "target", task="regression")
    with pytest.raises(kit.KitError, match="no probabilities to calibrate"):
        kit.calibrate(table.frame[["id", "fold", "pred"]], table=table)
