"""What a later call of `baseline` does to the results and the edits that it finds in `out`."""

import runpy

import pandas as pd
import pytest

import kitlib as kit
from kitlib.entry import decisions, running
from kitlib.scoring import intervals
from tests.support import mean_colour, painted, play, relabelled, rows


@pytest.fixture
def first(simulate, monkeypatch, tmp_path):
    simulate(1)
    monkeypatch.setattr(intervals, "RESAMPLES", 20)
    play(monkeypatch)
    train = painted(rows(60).drop(columns="fold"), tmp_path, noise=60)

    def call(records=train, **options):
        return kit.baseline(records, None, tmp_path / "out", backbone=mean_colour, folds=2, **options)

    return train, call(), call


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_other_labels_are_refused_and_other_settings_overwrite_nothing(first, tmp_path):
    train, entry, call = first
    out = tmp_path / "out"
    before = contents(out)
    assert kit.suspects(entry)["image_name"][0] in (out / "report.html").read_text()
    with pytest.raises(kit.KitError, match="other train rows or labels"):
        call(relabelled(train, target=train.table.frame["target"][::-1].to_numpy()))
    assert contents(out) == before

    probe = contents(out / "probe_16px")
    assert call(metric="log_loss").metric == "log_loss"
    assert kit.load_blend(out / "earlier_1/entry").score == entry.score
    assert contents(out / "probe_16px") == probe
    call(metric="log_loss", hours=2)
    assert not (out / "earlier_2").exists()


def test_other_pictures_are_probed_anew(first, tmp_path):
    _, entry, call = first
    other = painted(rows(60).drop(columns="fold"), tmp_path / "other", noise=0)
    assert call(other).name != entry.name
    assert kit.load_blend(tmp_path / "out/earlier_1/entry").score == entry.score


def test_the_same_call_tries_nothing_new_and_other_hours_go_on(first, tmp_path, monkeypatch):
    _, entry, call = first
    made = []
    monkeypatch.setattr(running, "probe", lambda *given: made.append(given[0].tta) or kit.probe(*given))
    monkeypatch.setattr(decisions, "make_folds", None)  # Another version might deal other folds.
    play(monkeypatch, {"tta": 2})
    assert (call().score, made) == (entry.score, [])
    call(hours=2)
    assert made == [2]
    assert pd.read_csv(tmp_path / "out/trials.csv")["trial"].tolist() == ["probe_16px", "probe_16px_2views"]
    assert not (tmp_path / "out/earlier_1").exists()


def test_an_edited_recipe_its_table_and_its_entry_stay(first, tmp_path):
    _, entry, call = first
    script = tmp_path / "out/recipe.py"
    call()
    assert not script.with_name("recipe_new.py").exists()

    table = script.with_name("recipe_train.csv")
    pd.read_csv(table)[:40].to_csv(table, index=False)
    edited = script.read_text().replace('"mine"', '"fewer"')
    script.write_text(edited)
    runpy.run_path(str(script), {"mean_colour": mean_colour})
    again = call()
    assert (len(again.oof), again.score) == (60, entry.score)
    assert script.read_text() == edited and len(pd.read_csv(table)) == 40
    assert len(kit.load_blend(tmp_path / "out/earlier_1/entry").oof) == 40
    assert "recipe_train_2.csv" in script.with_name("recipe_new.py").read_text()
