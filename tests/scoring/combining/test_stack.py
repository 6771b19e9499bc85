from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_info, threadpool_limits

from kitlib import KitError
from kitlib.data.tables.table import Table
from kitlib.scoring.combining.blend import blend
from kitlib.scoring.combining.combined import load_ensemble
from kitlib.scoring.combining.forest import Forest
from kitlib.scoring.combining.stack import stack
from kitlib.scoring.combining.trees import Features, _threads_for
from tests.scoring.fakes import FakeRun, load_fake, make_test

QUICK = {"max_iter": 15, "learning_rate": 0.3}
TEST, IMAGES = make_test()


def changed(table, **columns):
    return replace(table, frame=table.frame.assign(**columns))


@pytest.fixture(scope="module")
def run():
    return FakeRun("a", 0.7)


@pytest.fixture(scope="module")
def stacked(run):
    return stack([run], test=TEST, params=QUICK)


def test_the_table_adds_what_the_images_lack(stacked):
    assert stacked.score > stacked.scores.score.iloc[-1] + 0.1
    assert list(stacked.oof) == ["image", "target", "pred", "fold"]
    assert "had trained on this fold" in repr(stacked)


def test_labels_and_training_only_columns_are_never_features(stacked):
    assert {"age", "site", "age: z in group", "a: pred: z in group"} <= set(stacked.features)
    assert not [name for name in stacked.features if name.startswith(("dx", "target", "fold", "patient"))]
    assert "dx (exists in training only)" in repr(stacked)


@pytest.mark.parametrize(
    ("column", "test", "reason"),
    [
        ("target", changed(TEST, target=0), "is the label"),
        ("fold", changed(TEST, fold=0), "identifies"),
        ("dx", TEST, "training only"),
        ("dx", changed(TEST, dx=np.nan), "training only"),
        ("dx", changed(TEST, dx="nv"), "gives the label away"),
        ("age", None, "pass test="),
        ("weight", TEST, "not in the training table"),
    ],
)
def test_such_columns_are_refused_when_asked_for(run, column, test, reason):
    with pytest.raises(KitError, match=f"'{column}'.*{reason}"):
        stack([run], test=test, columns=[column])


def test_a_folds_labels_have_no_say_in_its_predictions(run):
    flipped = run.oof.assign(target=run.oof.target.where(run.oof.fold != 2, 1 - run.oof.target))
    before, after = (stack([oof], params=QUICK).oof for oof in (run.oof, flipped))
    assert (before.pred == after.pred).groupby(before.fold).all().tolist() == [False, False, True, False]


def test_patient_features_worked_out_by_hand():
    frame = pd.DataFrame({"id": list("abcde"), "p": ["x", "x", "x", None, None], "age": [1, 2, 3, "NA", 5]})
    table = Table(frame.assign(site=["arm", "leg", "new", None, "arm"]), "id")
    built = Features(["s"], ["age"], {"site": ["arm", "leg"]}, "p").build(table, [np.c_[[1.0, 3, 5, 7, 9]]])
    expected = {
        "s": [1, 3, 5, 7, 9],
        "age": [1, 2, 3, np.nan, 5],
        "images in the group": [3, 3, 3, 1, 1],
        "s: group mean": [3, 3, 3, 7, 9],
        "s: below group maximum": [-4, -2, 0, 0, 0],
        "s: z in group": [-1, 0, 1, np.nan, np.nan],
        "age: z in group": [-1, 0, 1, np.nan, np.nan],
        "site": [0, 1, np.nan, np.nan, 0],
    }
    pd.testing.assert_frame_equal(built, pd.DataFrame(expected, dtype=float))


def test_predict_works_out_patient_features_afresh(stacked):
    pd.testing.assert_frame_equal(stacked.predict(TEST, IMAGES), stacked.test)
    regrouped = stacked.predict(changed(TEST, patient=np.roll(TEST.frame.patient, 2)), IMAGES)
    assert not np.allclose(regrouped.pred, stacked.test.pred)


def test_a_missing_column_is_found_before_any_image_is_predicted():
    run = FakeRun("a")
    stacked = stack([run], test=TEST, params=QUICK)
    with pytest.raises(KitError, match="needs the columns age"):
        stacked.predict(Table(TEST.frame.drop(columns="age"), "image"), IMAGES)
    assert run.calls == []


def test_a_stack_is_a_member_and_its_runs_predict_once():
    run = FakeRun("a", 2)
    result = blend([run, stack([run], test=TEST, params=QUICK)])
    assert (result.weights > 0).all()
    pd.testing.assert_frame_equal(result.predict(TEST, IMAGES), result.test)
    assert len(run.calls) == 1 and result.estimate_hours(TEST, IMAGES, 1000) == 1
    assert "stack: A stack's score can be a little too high" in repr(result)


def test_empty_columns_lone_patients_and_a_class_in_one_fold_only():
    oof = FakeRun("a", 3, "multiclass").oof
    oof = oof.assign(dx=oof.dx.where((oof.dx != "mel") | (oof.fold == 0), "nv"))
    table = Table(oof[["image"]].assign(patient=oof.image, age=np.nan), "image", group="patient")
    result = stack([oof], table, test=TEST, params={"max_iter": 3}).oof
    assert (result.pred_mel[result.fold == 0] == 0).all()
    assert np.allclose(result.filter(like="pred_").sum(axis=1), 1)


def test_without_a_test_table_only_scores_are_used(run):
    grouped, alone = stack([run], params=QUICK), stack([run], relative=False, params=QUICK)
    assert grouped.test is None and "pass test=" in repr(grouped)
    assert alone.features == ("a: pred",) and len(alone.test) == 60


@pytest.mark.parametrize("params", [{"trees": 3}, {"max_iter": -1}, {"loss": print}])
def test_bad_params_are_explained(run, params):
    with pytest.raises(KitError, match="params="):
        stack([run], params=params)


def test_a_small_table_is_fitted_on_one_thread_and_the_setting_is_put_back(run, monkeypatch):
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "openmp"}

    seen, fit = set(), HistGradientBoostingClassifier.fit
    monkeypatch.setattr(
        HistGradientBoostingClassifier, "fit", lambda *args: seen.update(threads()) or fit(*args)
    )
    with threadpool_limits(2, "openmp"):
        stack([run], params={"max_iter": 1})
        assert (seen, threads()) == ({1}, {2})
    for allowed, used in ((224, 8), (2, 2)):
        with threadpool_limits(allowed, "openmp"), _threads_for(1_000_000):
            assert threads() == {used}


@pytest.mark.parametrize("classes", [2, 3])
def test_a_forest_predicts_as_scikit_learn_does_with_gaps_and_unseen_categories(classes):
    random = np.random.default_rng(0)
    x = np.column_stack([random.normal(size=900), 3 * random.integers(40, size=900)])
    y = ((x[:, 0] > 0) + x[:, 1] // 3) % classes
    x[random.random(x.shape) < 0.1] = np.nan
    with _threads_for(len(x)):
        model = HistGradientBoostingClassifier(max_iter=5, categorical_features=[1]).fit(x, y)
        x[:50, 1] += 1
        np.testing.assert_allclose(Forest.of(model).raw(x).squeeze(), model.decision_function(x), atol=1e-12)


def test_class_weights_go_by_the_classes_names():
    run = FakeRun("a")

    def mean(weights):
        return stack([run], params={"max_iter": 3, "class_weight": weights}).oof["pred"].mean()

    assert mean({np.int64(1): 10}) > 2 * mean({0: 1, 1: 1}) == 2 * mean(None)
    with pytest.raises(KitError, match="class_weight names 2"):
        mean({2: 10})


def older(frame):
    assert "target" not in frame and "fold" not in frame
    return frame.assign(old=frame["age"] > 60, both=frame["age"] * frame["a: pred"]).sort_values("age")


def test_an_estimator_gets_the_scores_and_own_features_and_is_fitted_again_on_loading(tmp_path):
    run, linear = FakeRun("a", 0.7).save(tmp_path / "a"), LogisticRegression(max_iter=999)
    made = stack(
        [run], test=TEST, columns=[], relative=False, method="mean", estimator=linear, features=older
    )
    assert made.features == ("a: pred", "old", "both")
    rows = run.table.frame.assign(pred=run.oof["pred"])
    x, out = np.column_stack([rows.pred, rows.age > 60, rows.age * rows.pred]), rows.fold == 0
    expected = LogisticRegression(max_iter=999).fit(x[~out], rows.target[~out]).predict_proba(x[out])[:, 1]
    np.testing.assert_allclose(made.oof["pred"][out], expected, atol=1e-3)

    folder = made.save(tmp_path / "saved")
    loaded = load_ensemble(folder, load_fake, estimator=linear, features=older)
    np.testing.assert_allclose(loaded.predict(TEST, IMAGES)["pred"], made.test["pred"])
    with pytest.raises(KitError, match="features="):
        load_ensemble(folder, load_fake, estimator=linear)
    for parts in ((LogisticRegression(C=1e-3), older), (linear, lambda frame: frame[["age"]])):
        with pytest.raises(KitError, match="predicts differently"):
            load_ensemble(folder, load_fake, estimator=parts[0], features=parts[1])


@pytest.mark.parametrize("task", ["multiclass", "multilabel", "ordinal"])
def test_an_estimator_takes_every_task_with_gaps_and_categories(task):
    run, test = FakeRun("a", 4, task), make_test(task=task)[0]
    table = changed(run.table, age=run.table.frame["age"].where(lambda age: age > 25))
    estimator = Ridge() if task == "ordinal" else make_pipeline(StandardScaler(), LogisticRegression())
    made = stack([run], table, test=test, estimator=estimator)
    assert made.score > 0.9 and len(made.test) == len(test)


def test_own_features_reach_the_trees_and_mistakes_are_named(run):
    made = stack([run], test=TEST, params=QUICK, features=lambda frame: (frame["age"] // 10).rename("decade"))
    assert made.features[-2:] == ("decade", "site")
    for features in (lambda frame: frame[["dx"]], lambda frame: frame[["age"]].head(3), 3):
        with pytest.raises(KitError, match="Your `features`"):
            stack([run], test=TEST, params=QUICK, features=features)
    with pytest.raises(KitError, match="built-in trees"):
        stack([run], estimator=LogisticRegression(), params=QUICK)
