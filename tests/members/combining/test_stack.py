from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_info, threadpool_limits

from kitlib import KitError, load_blend
from kitlib.data.tables.table import Table
from kitlib.members.combining.blend import blend
from kitlib.members.combining.boosting import Boosting
from kitlib.members.combining.columns import Features, cases_of
from kitlib.members.combining.forest import ForestModel
from kitlib.members.combining.stack import stack
from kitlib.members.combining.trees import threads_for
from tests.members.fakes import FakeRun, make_test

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
    assert len(run.calls) == 1 and result.estimate_hours(TEST, IMAGES, 1000) == pytest.approx(1, abs=1e-3)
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
        stack([run], params={"max_iter": 1, "max_leaf_nodes": 4})
        assert (seen, threads()) == ({1}, {2})
    for allowed, used in ((224, 8), (2, 2)):
        with threadpool_limits(allowed, "openmp"), threads_for(1_000_000):
            assert threads() == {used}


@pytest.mark.parametrize("rising", [0, 1])
@pytest.mark.parametrize("classes", [0, 2])
def test_the_trees_are_scikit_learns_where_no_value_is_binned_or_drawn(classes, rising):
    random = np.random.default_rng(0)
    x = random.integers(12, size=(1500, 3)).astype(float)
    y = np.sin(x[:, 0]) + x[:, 0] / 6 - (x[:, 1] > 4) * x[:, 2] / 5 + random.normal(size=1500)
    y, weights = (y > 0).astype(int) if classes else y, random.uniform(0.5, 2, 1500)
    x[(random.random(1500) < 0.3) & (y > 0), 1] = np.nan
    settings = {"max_iter": 8, "learning_rate": 0.3, "max_depth": 3, "l2_regularization": 5.0}
    forest = Boosting(**settings, max_features=1, random_state=0).fit(
        x, y, weights, classify=bool(classes), categories=0, rising=rising
    )
    kind = HistGradientBoostingClassifier if classes else HistGradientBoostingRegressor
    with threads_for(len(x)):
        theirs = kind(**settings, monotonic_cst=[rising, 0, 0]).fit(x, y, weights)
        x[:50, 2] = np.nan  # Training had no gap there.
        expected = theirs.decision_function(x) if classes else theirs.predict(x)
    np.testing.assert_allclose(forest.raw(x)[:, 0], expected, atol=1e-4)


def test_the_trees_split_many_categories_into_sets_and_take_an_unseen_one_for_a_gap():
    random = np.random.default_rng(0)
    x = np.column_stack([random.normal(size=3000), random.integers(40, size=3000)])
    y = (x[:, 1] * 7 % 3).astype(int)
    settings = Boosting(10, 0.5, 2, 1, 1, 0)
    model = ForestModel(settings.fit(x, y, np.ones(3000), classify=True, categories=1, rising=0))
    assert (model.predict_proba(x)[np.arange(3000), y] > 0.95).all()
    unseen, gap = model.predict_proba(np.array([[0, 77], [0, np.nan]]))
    np.testing.assert_array_equal(unseen, gap)


@pytest.mark.parametrize("params", [{}, {"max_leaf_nodes": 5}], ids=["the kit's trees", "scikit-learn's"])
def test_every_kind_of_trees_predicts_the_same_after_saving(run, params, tmp_path):
    made = stack([run], test=TEST, params=QUICK | params)
    hidden = make_test(80, prefix="hidden")
    assert load_blend(made.save(tmp_path)).predict(*hidden).equals(made.predict(*hidden))


def test_a_case_has_its_commonest_category_whatever_the_order_of_its_images():
    frame = pd.DataFrame(
        {
            "id": list("abcdefg"),
            "case": list("xxxyyzz"),
            "site": ["arm", "leg", "leg", "hip", "arm", None, "ear"],
        }
    )
    for rows in (frame, frame.iloc[::-1].reset_index(drop=True)):
        cases = cases_of(Table(rows, "id", case="case")).frame
        assert dict(zip(cases.case, cases.site, strict=True)) == {"x": "leg", "y": "hip", "z": "ear"}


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
    run, linear = FakeRun("a", 0.7), LogisticRegression(max_iter=999)
    made = stack(
        [run], test=TEST, columns=[], relative=False, method="mean", estimator=linear, features=older
    )
    assert made.features == ("a: pred", "old", "both")
    rows = run.table.frame.assign(pred=run.oof["pred"])
    x, out = np.column_stack([rows.pred, rows.age > 60, rows.age * rows.pred]), rows.fold == 0
    expected = LogisticRegression(max_iter=999).fit(x[~out], rows.target[~out]).predict_proba(x[out])[:, 1]
    np.testing.assert_allclose(made.oof["pred"][out], expected, atol=1e-3)

    folder = made.save(tmp_path / "saved")
    loaded = load_blend(folder, estimator=linear, features=older)
    np.testing.assert_allclose(loaded.predict(TEST, IMAGES)["pred"], made.test["pred"])
    with pytest.raises(KitError, match="features="):
        load_blend(folder, estimator=linear)
    for parts in ((LogisticRegression(C=1e-3), older), (linear, lambda frame: frame[["age"]])):
        with pytest.raises(KitError, match="predicts differently"):
            load_blend(folder, estimator=parts[0], features=parts[1])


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
