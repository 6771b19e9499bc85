"""For every kind of target: wrong labels are the first suspects, and corrected ones are what is learnt."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import kitlib as kit
from kitlib.data.tables.corrected import corrected_labels, label_caveats
from kitlib.data.tables.table import label_matrix, target_columns
from tests.checks.members import StandIn
from tests.checks.pictures import both_sets
from tests.checks.problems import TARGETS, Problem
from tests.support import LINEAR

WRONG = [0, 9, 34, 63]
DONORS = [7, 2, 0, 0]  # Rows of another label.
BINARY = Problem("binary words")


def spoiled(table):
    """With some wrong labels, and the right ones in columns of their own."""
    targets = target_columns(table)
    frame = table.frame.join(table.frame[targets].add_prefix("clean_"))
    for name in targets:
        frame.loc[WRONG, name] = frame.loc[DONORS, name].to_numpy()
    clean = [f"clean_{name}" for name in targets]
    return replace(table, frame=frame), clean[0] if len(clean) == 1 else clean[::-1]


@pytest.mark.parametrize("target", TARGETS)
def test_wrong_labels_are_the_first_suspects(target):
    problem = Problem(target)
    table, _ = spoiled(problem.train)
    sure = problem.shares(problem.truth(table.ids)) if problem.task == "binary" else None
    oof = StandIn("a", problem, problem.metrics[0]).files()[0].filter(regex="^(id|fold|pred)")
    found = kit.suspects(oof if sure is None else oof.assign(pred=sure), table)
    assert found.columns.tolist() == ["id", "label", "predicted", "doubt"]
    assert found["doubt"].is_monotonic_decreasing
    assert set(found["id"][:4]) == set(table.ids[WRONG])
    assert (found["label"] != found["predicted"])[:4].all()


def test_suspects_speak_in_the_tables_terms():
    rows = pd.DataFrame({"id": list("abcd"), "y": ["cat", "dog", "eel", "cat"], "fold": [0, 0, 1, 1]})
    shares = {
        "pred_cat": [0.8, 0.1, 0.7, 0.5],
        "pred_dog": [0.1, 0.9, 0.1, 0.3],
        "pred_eel": [0.1, 0, 0.2, 0.2],
    }
    found = kit.suspects(rows[["id", "fold"]].assign(**shares), kit.read_table(rows, "id", "y"))
    assert found.iloc[0].tolist() == ["c", "eel", "cat", pytest.approx(0.8)]
    assert found["id"].tolist() == list("cdab")


@pytest.mark.parametrize("target", TARGETS)
def test_corrected_labels_are_learnt_and_the_originals_scored(target, simulate, tmp_path):
    simulate(1)
    problem = Problem(target)
    train, _ = both_sets(problem, tmp_path)
    table, clean = spoiled(train.table)
    records = kit.open_records(train.files, table)
    config = LINEAR.replace(metric=problem.metrics[0])
    fit = kit.probe if target != "multiclass" else kit.cross_validate
    on_clean = fit(config, train, out=tmp_path / "clean")
    corrected = fit(config.replace(train_target=clean), records, out=tmp_path / "corrected")
    np.testing.assert_allclose(corrected.oof.filter(like="pred"), on_clean.oof.filter(like="pred"), atol=1e-5)
    assert corrected.score != on_clean.score
    assert corrected.caveats == ()
    assert set(kit.suspects(corrected)["id"][:4]) == set(table.ids[WRONG])
    if fit is kit.cross_validate:
        assert (corrected.history["val_loss"] != on_clean.history["val_loss"]).all()
        assert kit.load_run(tmp_path / "corrected").config.train_target == clean


def with_column(table, **columns):
    return replace(table, frame=table.frame.assign(**columns))


def test_a_corrected_column_as_people_fill_it():
    truth = label_matrix(BINARY.train)
    words = pd.Series(np.where(truth[:, 0], "Malignant ", "benign"))
    for cells in (words, truth[:, 0], truth[:, 0] > 0, words.where(words.index > 50)):
        np.testing.assert_array_equal(corrected_labels(with_column(BINARY.train, new=cells), ["new"]), truth)
    with pytest.raises(kit.KitError, match="no binary label like the target's for train_image_3, but"):
        corrected_labels(with_column(BINARY.train, new=words.mask(words.index == 3, "unsure")), ["new"])
    with pytest.raises(kit.KitError, match="a column for each of: mould, rust, scab"):
        corrected_labels(Problem("label columns").train, ["rust"])


def test_labels_that_look_like_a_models_bring_a_caveat(simulate, tmp_path):
    truth = label_matrix(BINARY.train)[:, 0]
    blended = 0.7 * truth + 0.3 * np.random.default_rng(0).random(len(truth))
    table = with_column(BINARY.train, smooth=0.05 + 0.9 * truth, soft=blended, oof_label=np.roll(truth, 1))
    assert label_caveats(table, ["smooth"]) == []
    assert "named as predictions" in label_caveats(table, ["oof_label"])[0]
    assert "kit.suspects" in label_caveats(with_column(table, doubt=0), ["smooth"])[0]

    simulate(1)
    train, _ = both_sets(BINARY, tmp_path)
    records = kit.open_records(train.files, table)
    for fit in (kit.probe, kit.cross_validate):
        member = fit(LINEAR.replace(train_target="soft"), records, out=tmp_path / fit.__name__)
        assert any("out-of-fold" in caveat for caveat in kit.blend([member]).caveats)
