"""The one list of checks. Every kind of member passes all of it, on every problem.

    @parametrize_with_checks([Subject("a run", problem, make_the_entry)])
    def test_it(subject, check, tmp_path_factory): ...

Each check of each member is a test of its own. A new feature adds its members as subjects, and a new promise
adds a function here, under `@check`.
"""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics

import kitlib as kit
from kitlib.data.tables.table import label_matrix, take
from kitlib.inputs.examples import Examples
from kitlib.members.pool import line_up
from tests.checks.problems import Problem
from tests.support import LINEAR

LEAST = 0.85  # The macro F1 that every member's labels reach on these problems.
OF_LABELS = ("accuracy", "balanced_accuracy", "f1", "macro_f1", "qwk", "micro_f1", "f2")
OF_ORDER = ("auc", "average_precision")


@dataclass(frozen=True)
class Subject:
    """A member that is yet to be made. What it is decides which checks it gets."""

    name: str
    problem: Problem
    make: Callable[[Path], "Entry"]
    predicts: bool = True  # False where it is made of files.
    trained: bool = False  # On real records, with real models.
    scored: bool = True  # False where it held nothing out.
    made: list = field(default_factory=list, compare=False)

    def entry(self, tmp_path_factory):
        if not self.made:
            self.made.append(self.make(tmp_path_factory.mktemp("subject")))
        return self.made[0]


@dataclass
class Entry:
    member: kit.Member
    problem: Problem
    folder: Path
    test: Any = None  # What `predict` takes: records, or for stand-ins a table.
    images: Path | None = None  # The files behind those records.
    train: kit.Records | None = None
    unlabelled: kit.Records | None = None  # Other pictures of the training rows, in the opposite order.
    preprocess: Any = None
    own: dict = field(default_factory=dict)  # For `load_blend`.
    least: float = LEAST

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


CHECKS = {}


def check(applies=lambda subject: True):
    def add(function):
        CHECKS[function] = applies
        return function

    return add


def parametrize_with_checks(subjects):
    pairs = [
        pytest.param(subject, function, id=f"{subject.problem}, {subject.name}: {function.__name__}")
        for subject in subjects
        for function, applies in CHECKS.items()
        if applies(subject)
    ]
    return pytest.mark.parametrize(("subject", "check"), pairs)


@check()
def the_file_scores_what_the_kit_said(entry):
    problem, own = entry.problem, entry.member.metric
    tuned = isinstance(entry.member, kit.Thresholds)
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


@check(lambda subject: subject.scored)
def its_score_is_that_of_its_out_of_fold_predictions(entry):
    member = entry.member
    pool = line_up([member], None).as_scored()
    assert pool.score(pool.predictions[0]) == pytest.approx(member.score)
    if member.metric not in OF_LABELS and not entry.problem.cases:
        oof = member.oof
        y, pred = entry.problem.truth(oof["id"]), oof.filter(regex="^pred").to_numpy(float)
        assert judge(member.metric, entry.problem, y, pred) == pytest.approx(member.score, abs=1e-5)


@check()
def its_test_predictions_are_written_as_it_is(entry):
    shuffled = entry.member.test.sample(frac=1, random_state=0)
    form, file = next(iter(entry.files.items()))
    pd.testing.assert_frame_equal(entry.write(shuffled, form), file)


@check(lambda subject: subject.problem.task == "multiclass")
def its_ranked_guesses_start_with_its_label_and_score_what_the_kit_said(entry):
    file = entry.write(entry.member, "labels", top=2)
    assert file["y"].str.split().str[0].equals(entry.files["labels"]["y"].str.split().str[0])
    y, pred = read_submission(file, entry.problem, "labels", labels=False)
    assert ((pred > 0).sum(axis=1) == 2).all()
    if not isinstance(entry.member, kit.Thresholds):  # Those change the first guess.
        assert judge("map@2", entry.problem, y, pred) == pytest.approx(entry.said("map@2"))


@check(lambda subject: subject.problem.has_labels_form)
def a_frame_that_lost_its_attrs_is_copied_written_alike_or_refused(entry):
    bare = entry.member.test.copy()
    bare.attrs = {}
    try:
        file = entry.write(bare, "labels", top=2 if entry.member.metric == "map@2" else None)
    except kit.KitError as error:
        assert "classes=" in str(error) or "separator=" in str(error)
    else:
        pd.testing.assert_frame_equal(file, entry.files["labels"])


@check(lambda subject: subject.problem.task != "regression")
def it_serves_as_a_member_where_probabilities_are_needed(entry):
    again = kit.blend([entry.member], metric="macro_f1", weights="equal")
    assert again.has_score == entry.member.has_score
    assert not again.has_score or again.score >= entry.least
    y, pred = entry.problem.truth(again.test.iloc[:, 0]), again.test.iloc[:, 1:].to_numpy()
    # Ranks have a mean of 0.5, whatever the share of a class.
    assert pred.mean(axis=0) == pytest.approx(y.mean(axis=0), abs=0.17)


@check(lambda subject: not subject.scored)
def it_says_why_it_has_no_score(entry):
    member = entry.member
    for use in (
        lambda: member.score,
        lambda: member.oof,
        lambda: kit.blend([member]),
        lambda: kit.stack([member]),
    ):
        with pytest.raises(kit.KitError, match=r"fit on all rows|held no rows out"):
            use()


@check()
def it_is_the_same_and_is_listed_after_saving_and_moving(entry):
    original = entry.member
    (entry.folder / "attached").mkdir()
    moved = shutil.move(original.save(entry.folder / "saved"), entry.folder / "attached" / "final")
    loaded = kit.load_blend(moved, **entry.own)
    assert type(loaded) is type(original) and repr(loaded) == repr(original)
    assert (loaded.name, loaded.caveats, loaded.checksum) == (
        original.name,
        original.caveats,
        original.checksum,
    )
    for part in ("oof", "test") if original.has_score else ("test",):
        ours, theirs = getattr(loaded, part), getattr(original, part)
        pd.testing.assert_frame_equal(ours.filter(regex="^pred"), theirs.filter(regex="^pred"))
        assert ours.attrs == theirs.attrs
    board = kit.list_runs(entry.folder / "attached")
    assert board["run"].tolist() == ["final"]
    assert board["score"][0] == pytest.approx(original.score if original.has_score else np.nan, nan_ok=True)


@check(lambda subject: subject.predicts)
def saved_it_predicts_its_test_set_by_every_road_and_in_any_order(entry):
    saved = entry.member.save(entry.folder / "alone")
    member = kit.load_blend(saved, **entry.own)
    assert all(saved in Path(part.path).parents or Path(part.path) == saved for part in with_weights(member))
    predicted, form = member.predict(entry.test), next(iter(entry.files))
    pd.testing.assert_frame_equal(predicted, entry.member.test, atol=1e-4, check_dtype=False)
    if form == "labels":
        pd.testing.assert_frame_equal(entry.write(predicted, form), entry.files[form])
    table = getattr(entry.test, "table", entry.test)
    backwards = take(table, np.arange(len(table))[::-1])
    from_files = member.predict(backwards, entry.images, preprocess=entry.preprocess)
    pd.testing.assert_frame_equal(from_files[::-1].reset_index(drop=True), predicted, atol=1e-4)


def with_weights(member):
    return [part for part in member._ready_for(member.table) if hasattr(part, "path")]


def student_of(entry, table):
    """What a run on this table would train on, once it has asked the member's ancestry."""
    train = kit.open_records(entry.train.files, table)
    return Examples(LINEAR, train, [entry.member.pseudo_labels(entry.unlabelled)])


@check(lambda subject: subject.trained and subject.scored)
def it_teaches_each_fold_the_true_labels_and_hands_its_caveats_down(entry):
    examples = student_of(entry, entry.train.table)
    truth = entry.problem.truth(entry.train.ids[::-1])
    for fold in examples.fold_numbers():
        taught = examples.labels_for(fold)[0][examples.source == 1]
        assert np.corrcoef(taught.ravel(), truth.ravel())[0, 1] > 0.9
    assert examples.teachers[1].ancestry.caveats == entry.member.caveats


@check(lambda subject: subject.trained)
def it_does_not_teach_a_fold_that_its_models_have_seen(entry):
    table = entry.train.table
    moved = table.frame.assign(
        fold=np.roll(table.frame["fold"], 2) if entry.member.has_score else table.frame["fold"]
    )
    with pytest.raises(kit.KitError, match=f"'{entry.member.name}', which has other folds"):
        student_of(entry, replace(table, frame=moved))


@check(lambda subject: subject.trained)
def it_does_not_teach_a_student_of_another_target(entry):
    table = entry.train.table
    columns = list(np.atleast_1d(table.target))
    other = table.frame.assign(**{name: np.roll(table.frame[name], 4) for name in columns})
    assert (label_matrix(replace(table, frame=other)) != label_matrix(table)).any()
    with pytest.raises(kit.KitError, match="conflicting labels"):
        student_of(entry, replace(table, frame=other))
