"""The one list of checks. Every kind of member passes all of it, on every problem.

    run_checks(member, problem, tmp_path, source=(test_records,))

A new feature adds its members to a caller of `run_checks`, and a new promise adds a function to `CHECKS`.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics

import kitlib as kit
from kitlib.scoring.pool import line_up
from tests.checks.problems import Problem

OF_LABELS = ("accuracy", "balanced_accuracy", "f1", "macro_f1", "qwk", "micro_f1", "f2")
OF_ORDER = ("auc", "average_precision")


@dataclass
class Entry:
    member: Any
    problem: Problem
    folder: Path
    source: tuple | None  # The arguments with which `predict` sees the test set. None for files.
    runs: list | None  # For `load_blend`.
    preprocess: Any
    least: float  # The macro F1 that the member's labels are known to reach.

    def write(self, predictions, form, **options):
        sample = self.problem.samples()[form]
        path = kit.write_submission(predictions, sample, self.folder / "submission.csv", **options)
        return pd.read_csv(path, dtype=str, keep_default_na=False)

    def said(self, metric):
        """The kit's own score of the test predictions, were it given the answers."""
        pool = line_up([self.member.test], self.problem.answers, metric).as_scored()
        return pool.score(pool.predictions[0])

    @cached_property
    def files(self):
        return {form: self.write(self.member, form) for form in self.problem.samples()}


def judge(metric, problem, y, pred):
    """scikit-learn's score. As a competition's judge does, a metric of labels takes nothing but labels."""
    several = problem.task == "multilabel"
    if metric == "kl":
        sides = (np.hstack([1 - one, one]) if y.shape[1] == 1 else one for one in (problem.shares(y), pred))
        return stats.entropy(*sides, axis=1).mean()
    if metric in OF_LABELS:
        assert np.isin(pred, np.unique(y)).all(), "The metric scores labels, and these are none."
    if problem.task == "multiclass" and metric not in OF_ORDER:
        assert np.allclose(pred.sum(axis=1), 1, atol=1e-4)
        y, pred = y.argmax(axis=1), pred.argmax(axis=1) if metric in OF_LABELS else pred
    elif y.shape[1] == 1 or metric == "log_loss":
        y, pred = y.ravel(), pred.ravel()
    return {
        "auc": lambda: metrics.roc_auc_score(y, pred),
        "average_precision": lambda: metrics.average_precision_score(y, pred),
        "log_loss": lambda: metrics.log_loss(y, pred),
        "accuracy": lambda: metrics.accuracy_score(y, pred),
        "balanced_accuracy": lambda: metrics.balanced_accuracy_score(y, pred),
        "macro_f1": lambda: metrics.f1_score(y, pred, average="macro"),
        "f1": lambda: metrics.f1_score(y, pred, average="samples" if several else "binary"),
        "micro_f1": lambda: metrics.f1_score(y, pred, average="micro"),
        "f2": lambda: metrics.fbeta_score(y, pred, beta=2, average="samples" if several else "binary"),
        "map@2": lambda: np.mean([metrics.top_k_accuracy_score(y, pred, k=k) for k in (1, 2)]),
        "pf1": lambda: 2 * (y * pred).sum() / (y + pred).sum(),
        "qwk": lambda: metrics.cohen_kappa_score(y, pred, weights="quadratic"),
        "rmse": lambda: metrics.root_mean_squared_error(y, pred),
        "mae": lambda: metrics.mean_absolute_error(y, pred),
        "r2": lambda: metrics.r2_score(y, pred),
    }[metric]()


def read_submission(file, problem, form, *, labels):
    """The true labels and the file's values, paired by id, as a judge would read them."""
    classes = list(problem.classes)
    if form == "long":
        parts = file["row"].str.split("__", expand=True)
        file = file.assign(id=parts[0], name=parts[1]).pivot(index="id", columns="name", values="y")
    else:
        file = file.set_index(problem.key)
    if "y" not in file:
        pred = file[classes[1:] if problem.task == "binary" else classes].to_numpy(float)
    elif problem.task == "multiclass":  # Of ranked guesses, each counts for less than the one before.
        guesses = [cell.split() for cell in file["y"]]
        pred = np.array(
            [[0.5 ** one.index(name) if name in one else 0 for name in classes] for one in guesses]
        )
        pred /= pred.sum(axis=1, keepdims=True)
    elif problem.task == "multilabel":
        pred = np.array([[name in cell.split() for name in classes] for cell in file["y"]], float)
    elif problem.task == "binary" and labels and (form == "labels" or classes[0].isdigit()):
        pred = np.array([[classes.index(cell)] for cell in file["y"]], float)
    else:
        pred = file[["y"]].to_numpy(float)
    return problem.truth(file.index), pred


def the_file_scores_what_the_kit_said(entry):
    problem, own = entry.problem, entry.member.metric
    tuned = hasattr(entry.member, "thresholds")
    for form, file in entry.files.items():
        metric = "macro_f1" if form == "labels" and own not in (*OF_LABELS, "map@2") else own
        y, pred = read_submission(file, problem, form, labels=tuned or metric in OF_LABELS)
        found = judge(metric, problem, y, pred)
        if metric != own and problem.target == "label lists":  # Every cell gets a label, which no score cut.
            assert pred.any(axis=1).all()
        else:
            assert found == pytest.approx(entry.said(metric), abs=1e-5), form
        if metric in OF_LABELS:
            assert judge("macro_f1", problem, y, pred) >= entry.least, form


def its_score_is_that_of_its_out_of_fold_predictions(entry):
    member = entry.member
    pool = line_up([member], None).as_scored()
    assert pool.score(pool.predictions[0]) == pytest.approx(member.score)
    if member.metric not in OF_LABELS and not entry.problem.cases:
        oof = member.oof
        y, pred = entry.problem.truth(oof["id"]), oof.filter(regex="^pred").to_numpy(float)
        assert judge(member.metric, entry.problem, y, pred) == pytest.approx(member.score, abs=1e-5)


def its_test_predictions_are_written_as_it_is(entry):
    shuffled = entry.member.test.sample(frac=1, random_state=0)
    form, file = next(iter(entry.files.items()))
    pd.testing.assert_frame_equal(entry.write(shuffled, form), file)


def its_ranked_guesses_start_with_its_label_and_score_what_the_kit_said(entry):
    if entry.problem.task == "multiclass":
        file = entry.write(entry.member, "labels", top=2)
        assert file["y"].str.split().str[0].equals(entry.files["labels"]["y"].str.split().str[0])
        y, pred = read_submission(file, entry.problem, "labels", labels=False)
        assert ((pred > 0).sum(axis=1) == 2).all()
        if not hasattr(entry.member, "thresholds"):  # Those change the first guess.
            assert judge("map@2", entry.problem, y, pred) == pytest.approx(entry.said("map@2"))


def a_frame_that_lost_its_attrs_is_copied_written_alike_or_refused(entry):
    bare = entry.member.test.copy()
    bare.attrs = {}
    if "labels" in entry.files:
        try:
            file = entry.write(bare, "labels", top=2 if entry.member.metric == "map@2" else None)
        except kit.KitError as error:
            assert "classes=" in str(error) or "separator=" in str(error)
        else:
            pd.testing.assert_frame_equal(file, entry.files["labels"])


def it_serves_as_a_member_where_probabilities_are_needed(entry):
    if entry.problem.task != "regression":
        again = kit.blend([entry.member], metric="macro_f1", weights="equal")
        assert again.score >= entry.least
        y, pred = entry.problem.truth(again.test.iloc[:, 0]), again.test.iloc[:, 1:].to_numpy()
        if entry.least:  # Ranks have a mean of 0.5, whatever the share of a class.
            assert pred.mean(axis=0) == pytest.approx(y.mean(axis=0), abs=0.17)


def it_predicts_its_test_set_again_also_after_saving(entry):
    member = entry.member
    if hasattr(member, "save"):
        member = kit.load_blend(member.save(entry.folder / "saved"), runs=entry.runs)
        assert type(member) is type(entry.member) and repr(member) == repr(entry.member)
        for part in ("oof", "test"):
            loaded, original = getattr(member, part), getattr(entry.member, part)
            pd.testing.assert_frame_equal(loaded.filter(regex="^pred"), original.filter(regex="^pred"))
            assert loaded.attrs == original.attrs
    if entry.source is not None:
        options = {"preprocess": entry.preprocess} if entry.preprocess else {}
        predicted, form = member.predict(*entry.source, **options), next(iter(entry.files))
        pd.testing.assert_frame_equal(predicted, member.test, atol=1e-4, check_dtype=False)
        if form == "labels":
            pd.testing.assert_frame_equal(entry.write(predicted, form), entry.files[form])


CHECKS = [
    the_file_scores_what_the_kit_said,
    its_score_is_that_of_its_out_of_fold_predictions,
    its_test_predictions_are_written_as_it_is,
    its_ranked_guesses_start_with_its_label_and_score_what_the_kit_said,
    a_frame_that_lost_its_attrs_is_copied_written_alike_or_refused,
    it_serves_as_a_member_where_probabilities_are_needed,
    it_predicts_its_test_set_again_also_after_saving,
]


def run_checks(member, problem, folder, *, source=None, runs=None, preprocess=None, least=0.0):
    """Check a run, a blend, a stack or a tuned member that has a built-in metric. See `Entry`."""
    entry = Entry(member, problem, Path(folder), source, runs, preprocess, least)
    for check in CHECKS:
        check(entry)
