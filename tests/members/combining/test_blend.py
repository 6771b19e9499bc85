import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from kitlib import KitError, KitWarning, read_table
from kitlib.data.tables.table import label_matrix, take, task_of
from kitlib.members.combining.blend import blend
from kitlib.scoring import intervals as bootstrap
from kitlib.tasks.metrics import score
from tests.members.fakes import FakeRun, make_test


@pytest.fixture
def runs():
    return [FakeRun("a", 1.5), FakeRun("b", 1), FakeRun("harmful", -2)]


@pytest.mark.slow
def test_nine_real_models_blend_and_the_tenth_is_refused(real_data):
    folder = real_data / "siim2020/predictions"
    pairs = [(oof, folder / oof.name.replace("oof", "submission")) for oof in sorted(folder.glob("oof_*"))]
    nine = [pair for pair in pairs if "256_ef6_11" not in pair[0].name]
    result = blend(nine)
    _, in_sample, mean, best = result.scores.score
    assert (round(mean, 4), round(best, 4)) == (0.9414, 0.9342)
    assert mean < 0.944 <= result.score < in_sample == result.in_sample_score
    assert (len(result.oof), len(result.test)) == (32692, 10982)
    with pytest.raises(KitError, match="'oof_256_ef6_11' has 15 folds where 'oof_128_ef4_01' has 5"):
        blend([oof for oof, _ in pairs])


def test_shuffling_the_rows_of_files_changes_nothing(runs, tmp_path):
    pairs = [run.files(tmp_path) for run in runs]
    before = blend(pairs)
    for seed, path in enumerate(np.ravel(pairs)):
        pd.read_csv(path, dtype=str).sample(frac=1, random_state=seed).to_csv(path, index=False)
    after = blend(pairs)
    for part in ("oof", "test", "weights", "scores"):
        assert getattr(after, part).equals(getattr(before, part))


@pytest.mark.slow
def test_noise_looks_good_in_sample_and_not_held_out(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 2)  # No interval is looked at.
    rows = pd.DataFrame({"id": [f"{row:03}" for row in range(600)], "fold": np.arange(600) % 5})
    table = read_table(rows.assign(target=np.arange(600) < 60), id="id", target="target")
    results = []
    for seed in range(50):
        noise = np.random.default_rng(seed).random((30, 600))
        results.append(blend([rows.assign(pred=pred) for pred in noise], table))
    assert np.mean([result.score for result in results]) == pytest.approx(0.5, abs=0.025)
    assert np.mean([result.in_sample_score for result in results]) > 0.6
    assert "interval leaves out the variance of choosing weights" in repr(results[0])


def test_a_folds_labels_have_no_say_in_its_predictions(runs):
    oofs = [run.oof for run in runs]
    flipped = [oof.assign(target=oof.target.where(oof.fold != 2, 1 - oof.target)) for oof in oofs]
    before, after = blend(oofs).oof, blend(flipped).oof
    same = (before.pred == after.pred).groupby(before.fold).all()
    assert same[2] and not same.all()


@pytest.mark.parametrize(
    ("method", "forth", "back"),
    [
        ("rank", lambda pred: (pred.rank() - 0.5) / len(pred), lambda mean: mean),
        ("mean", lambda pred: pred, lambda mean: mean),
        ("logit", lambda pred: np.log(pred / (1 - pred)), lambda mean: 1 / (1 + np.exp(-mean))),
    ],
)
def test_test_and_out_of_fold_rows_get_the_same_transform(runs, method, forth, back):
    result = blend(runs, method=method)
    assert result.weights.sum() == pytest.approx(1) and result.weights["harmful"] == 0
    test = back(sum(result.weights[run.name] * forth(run.test.pred) for run in runs))
    assert result.test.pred.tolist() == pytest.approx(test.tolist())
    for fold, weights in result.fold_weights.items():
        oof = back(sum(weights[run.name] * forth(run.oof.pred[run.oof.fold == fold]) for run in runs))
        assert result.oof.pred[oof.index].tolist() == pytest.approx(oof.tolist())
    assert list(result.oof) == ["image", "target", "pred", "fold"]
    assert result.score == score(result.oof.target, result.oof.pred)


@pytest.mark.parametrize(
    ("task", "metric"), [("multiclass", "accuracy"), ("multiclass", "auc"), ("multilabel", "auc")]
)
def test_several_classes_or_labels_from_runs_and_files(task, metric, tmp_path):
    runs = [FakeRun(name, 1.5, task, metric) for name in "abc"]
    result, columns = blend(runs), task_of(runs[0].table).columns
    assert result.score == score(label_matrix(runs[0].table), result.oof[columns], metric, task)
    assert result.score > result.scores.score.iloc[-1]
    assert np.allclose(result.test[columns].sum(axis=1), 1) == (task == "multiclass")
    runs[1].oof = runs[1].oof[["image", *runs[1].oof.columns[:0:-1]]]  # Columns are matched by name.
    from_files = blend([run.files(tmp_path) for run in runs], metric=metric)
    pd.testing.assert_frame_equal(from_files.test, result.test.sort_values("image", ignore_index=True))


def test_predict_passes_options_skips_unused_runs_and_keeps_the_tables_order(runs):
    result, (table, images) = blend(runs), make_test()
    pd.testing.assert_frame_equal(result.predict(table, images, tta=2), result.test)
    assert [[call.tta for call in run.calls] for run in runs] == [[2], [2], []]
    assert result.predict(table, images, on_bad="fill").attrs["filled"] == table.ids[:1].tolist()
    assert result.estimate_hours(table, images, 500, tta=3) == pytest.approx(2 * 1.5, abs=1e-3)


def test_ranking_a_stub_is_valid_and_says_so(runs):
    table, images = make_test()
    with pytest.warns(KitWarning, match="ranks the 3 rows"):
        pred = blend(runs).predict(take(table, np.arange(3)), images).pred
    assert pred.between(0, 1).all() and pred.mean() == pytest.approx(0.5)


def test_files_cannot_predict_and_a_missing_submission_is_explained(runs):
    result = blend({"mine": runs[0], "theirs": (runs[1].oof, None)})
    assert result.test is None and "no test predictions from 'theirs'" in repr(result)
    with pytest.raises(KitError, match="'theirs' came as files"):
        result.predict(*make_test())


def test_test_predictions_on_another_scale_are_reported(runs):
    runs[0].test["pred"] += 0.5
    assert "'a' are on another scale" in repr(blend(runs, method="mean"))
    assert "another scale" not in repr(blend(runs))


def test_members_that_the_metric_cannot_tell_apart_share_the_weight(runs):
    assert blend([runs[0], runs[0]]).weights.to_dict() == {"a": 0.5, "a (2)": 0.5}


def test_the_report_shows_all_four_scores_and_escapes_names(runs):
    runs[1].caveats = ("Its epoch was chosen.",)
    html = blend({"<i>": runs[0], "b": runs[1]})._repr_html_()
    for text in ("held out", "in sample", "plain mean", "best member: &lt;i&gt;", "b: Its epoch was chosen."):
        assert text in html
    assert "<i>" not in html


@pytest.mark.parametrize(
    "options", [{"rounds": 0}, {"method": "max"}, {"method": "rank", "metric": "accuracy"}]
)
def test_bad_settings(runs, options):
    with pytest.raises(KitError, match=next(iter(options))):
        blend(runs, **options)


def test_blending_files_imports_neither_tensorflow_nor_jax(runs, tmp_path):
    pairs = [tuple(map(str, run.files(tmp_path))) for run in runs]
    code = f"""
import sys
from kitlib.members.combining.blend import blend
from kitlib.members.submission import write_submission
write_submission(blend({pairs}).test, {pairs[0][1]!r}, {str(tmp_path / "out.csv")!r})
assert not {{"tensorflow", "jax", "keras"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert len(pd.read_csv(tmp_path / "out.csv")) == 60
