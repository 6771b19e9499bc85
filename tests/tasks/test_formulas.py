"""Each metric against scikit-learn or a formula of its own."""

import json

import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn import metrics as sk

from kitlib import KitError, KitWarning, Metric, score
from kitlib.tasks.formulas import FORMULAS
from kitlib.tasks.kinds import TASKS, Binary, Multiclass, Ordinal, Regression
from kitlib.tasks.metrics import metric_for, score_each, score_matrix
from tests.tasks.test_metrics import organisers_pauc


def example(task, seed):
    """Labels and predictions as scikit-learn takes them, and the labels that the predictions stand for."""
    random = np.random.default_rng(seed)
    n, k = int(random.integers(12, 200)), int(random.integers(3, 6))
    y = np.r_[np.arange(k), random.integers(k, size=n - k)]
    if task == "regression":
        y = random.normal(1000, 3, (n, k - 2)).squeeze()
        return y, y + random.normal(size=y.shape), None
    if task == "ordinal":
        pred = y + random.normal(size=n)
        return y, pred, pred.round().clip(0, k - 1)
    if task == "multiclass":
        pred = random.dirichlet(np.ones(k), n)
        return y, pred, pred.argmax(axis=1)
    pred = random.uniform(0.06, 0.94, (n, k)).round(1 + seed % 3)
    y = np.r_[np.eye(k), random.random((n - k, k)) < pred[k:] ** 2].astype(int)
    y, pred = (y[:, 0], pred[:, 0]) if task == "binary" else (y, pred)
    return y, pred, (pred > 0.5).astype(int)


def expected(metric, task, y, pred, chosen):
    hot = np.eye(pred.shape[1], dtype=int)[y] if task == "multiclass" else y
    columns = list(zip(hot.reshape(len(y), -1).T, pred.reshape(len(y), -1).T, strict=True))
    by_column = {
        "auc": sk.roc_auc_score,
        "pauc": organisers_pauc,
        "average_precision": sk.average_precision_score,
    }
    by_column |= {"rmse": sk.root_mean_squared_error, "mae": sk.mean_absolute_error, "r2": sk.r2_score}
    by_column["spearman"] = lambda y, pred: spearmanr(y, pred).statistic
    by_column["rmsle"] = lambda y, pred: sk.root_mean_squared_log_error(y, pred.clip(0))
    if metric in ("log_loss", "kl") and task == "multiclass":
        return sk.log_loss(y, pred)
    if metric in (by_column := by_column | {"log_loss": sk.log_loss, "kl": sk.log_loss}):
        return np.mean([by_column[metric](*both) for both in columns])
    if metric == "pf1":  # As the organisers define it.
        precision, recall = pred[y == 1].sum() / pred.sum(), pred[y == 1].sum() / y.sum()
        return 2 * precision * recall / (precision + recall)
    return {
        "accuracy": lambda: sk.accuracy_score(y, chosen),
        "balanced_accuracy": lambda: sk.balanced_accuracy_score(y, chosen),
        "macro_f1": lambda: sk.f1_score(y, chosen, average="macro"),
        "f1": lambda: sk.f1_score(y, chosen, average="binary" if y.ndim == 1 else "samples", zero_division=1),
        "micro_f1": lambda: sk.f1_score(y, chosen, average="micro"),
        "f2": lambda: sk.fbeta_score(
            y, chosen, beta=2, average="binary" if y.ndim == 1 else "samples", zero_division=1
        ),
        "mcc": lambda: sk.matthews_corrcoef(y, chosen),
        "qwk": lambda: sk.cohen_kappa_score(y, chosen, weights="quadratic"),
    }[metric]()


@pytest.mark.parametrize(("metric", "task"), [(name, t) for name, one in FORMULAS.items() for t in one.tasks])
def test_each_metric_equals_its_reference(metric, task):
    for seed in range(6):
        y, pred, chosen = example(task, seed)
        right = expected(metric, task, y, pred, chosen)
        assert score(y, pred, metric, task) == pytest.approx(right, abs=1e-9)
        matrix = pred.reshape(len(y), -1)
        labels = np.eye(matrix.shape[1])[y] if task == "multiclass" else y.reshape(matrix.shape).astype(float)
        count = {"binary": 2, "ordinal": int(y.max()) + 1}.get(task, matrix.shape[1])
        kind = TASKS[task](tuple(map(str, range(count))))
        assert score_each(labels, matrix[None], metric_for(metric, kind), kind) == pytest.approx(
            [right], abs=1e-9
        )


def test_one_hot_labels_are_scored_as_the_task_says_or_the_predictions_show():
    y, pred = np.eye(3), np.eye(3) * 0.3 + 0.1
    assert [score(y, pred, "macro_f1", task) for task in ("multiclass", "multilabel")] == [1, 0]
    assert score(y, pred / 0.6, "macro_f1") == 1
    with pytest.raises(KitError, match="task="):
        score(y, pred, "macro_f1")


def test_mean_average_precision_of_ranked_guesses():
    pred = [[0.4, 0.3, 0.2, 0.1]] * 4
    assert [score([0, 1, 2, 3], pred, f"map@{k}") for k in (1, 3, 9)] == pytest.approx(
        [1 / 4, 11 / 24, 25 / 48]
    )
    assert score([[1, 0, 1, 0], [0, 1, 1, 1]], pred[:2], "map@3") == pytest.approx((5 / 6 + 7 / 18) / 2)
    for name in ("map@0", "map@", "map@1001", "map@2.5"):
        with pytest.raises(KitError, match="k from 1 to 1000"):
            score([0, 1, 2, 3], pred, name)


def test_a_class_left_out_of_a_mean_is_named():
    with pytest.warns(KitWarning, match="balanced accuracy leaves out 2"):
        assert score([0, 1], [[0.6, 0.3, 0.1], [0.1, 0.3, 0.6]], "balanced_accuracy") == 0.5


def test_auc_stands_for_the_tasks_default_and_an_unsuitable_metric_is_refused():
    found = [metric_for("auc", task(("0", "1"))) for task in (Binary, Regression, Ordinal)]
    assert [(one.name, one.higher_is_better) for one in found] == [
        ("auc", True),
        ("rmse", False),
        ("qwk", True),
    ]
    with pytest.raises(
        KitError, match=r".rmse. does not suit a target that is binary.*'pf1'.*task=.regression"
    ):
        metric_for("rmse", Binary(("0", "1")))


def test_a_users_function_gets_what_scikit_learns_expect_and_cannot_spoil_it():
    y, pred, _ = example("multiclass", 0)
    assert score(y, pred, Metric(sk.log_loss, False)) == pytest.approx(sk.log_loss(y, pred))
    pred = np.array([0.2, 0.7])
    assert score([0, 1], pred, Metric(lambda y, pred: pred.fill(0) or y.sum())) == 1 and pred[0] == 0.2


def test_a_stored_metric_equals_its_original_and_asks_for_the_function():
    metric = Metric(lambda y, pred: 1, higher_is_better=False)
    stored = Metric.from_dict(json.loads(json.dumps(metric.to_dict())))
    assert stored == metric != Metric(lambda y, pred: 2, higher_is_better=False)
    with pytest.raises(KitError, match=r"pass metric=kit\.Metric"):
        score([0, 1], [0, 1], stored)


@pytest.mark.parametrize(
    ("metric", "task", "message"),
    [
        (Metric(lambda y, pred: np.nan), None, "gave nan"),
        (Metric(lambda y: 1), None, r"failed.*TypeError.*function\(y, pred\)"),
        (Metric(lambda y, pred: pred), None, "one finite number"),
        (sk.f1_score, None, r"kit\.Metric\(function"),
        ("log_loss", None, "needs probabilities"),
        ("auc", "multiclass", "does not suit a pred of 1 column"),
        ("auc", "classes", "task='classes' is not valid"),
    ],
)
def test_bad_metrics_are_explained(metric, task, message):
    with pytest.raises(KitError, match=message):
        score([0, 1], [0.1, 2], metric, task)


def test_a_score_that_is_not_defined_is_refused():
    with pytest.raises(KitError, match="not defined"):
        score_matrix(np.ones((3, 1)), np.zeros((3, 1)), "r2", Regression(("y",)))


@pytest.mark.parametrize(("loss", "right"), [("mse", [0.25, 9]), ("mae", [0.5, 3]), ("huber", [0.125, 2.5])])
def test_the_losses_of_numbers_by_hand(loss, right):
    found = Regression(("a", "b")).losses(loss, np.array([[1.0, 1]]), np.array([[1.5, -2]]), 2)
    assert found.tolist() == [right]


def test_a_loss_must_suit_the_task():
    assert Ordinal(("0", "1")).loss_named("cross_entropy") == "mse"
    for task, loss in ((Binary, "mse"), (Regression, "focal")):
        with pytest.raises(KitError, match="does not suit"):
            task(("0", "1")).loss_named(loss)


def test_grades_keep_their_units_and_round_to_the_nearest():
    pred = np.array([[-3], [1.4], [1.6], [3.6], [99]])
    assert Ordinal(("1", "2", "5")).decisions(pred)[:, 0].tolist() == [1, 1, 2, 5, 5]
    assert Ordinal(("mild", "bad", "worse")).decisions(pred)[:, 0].tolist() == [0, 1, 2, 2, 2]


@pytest.mark.parametrize("task", [Binary(("0", "1")), Multiclass(("a", "b"))])
def test_a_class_that_an_epoch_lacks_weighs_as_if_it_had_one_row(task):
    rare = np.arange(101) == 100
    labels = np.eye(2)[rare.astype(int)] if task.exclusive else rare[:, None].astype(float)
    assert task.loss_weights(labels, np.arange(100), "balanced")[[0, 100], 0] == pytest.approx([50 / 99, 50])
