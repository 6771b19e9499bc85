"""What a later call of `baseline` does to the results and the edits that it finds in `out`."""

import runpy

import pytest

import kitlib as kit
from kitlib.entry import choices
from kitlib.scoring import intervals
from tests.support import painted, relabelled, rows


@pytest.fixture
def first(simulate, monkeypatch, tmp_path):
    simulate(1)
    monkeypatch.setattr(intervals, "RESAMPLES", 20)
    monkeypatch.setattr(choices, "what_to_tune", lambda *arguments: None)
    monkeypatch.setattr(choices, "further_probes", lambda probes, shape: [])
    train = painted(rows(60), tmp_path, noise=60)
    return train, kit.baseline(train, None, tmp_path / "out", backbone="tiny")


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_other_labels_are_refused_and_other_settings_move_the_results_aside(first, tmp_path):
    train, entry = first
    out = tmp_path / "out"
    before = contents(out)
    assert kit.suspects(entry)["image_name"][0] in (out / "report.html").read_text()
    with pytest.raises(kit.KitError, match="other train rows or labels"):
        kit.baseline(
            relabelled(train, target=train.table.frame["target"][::-1].to_numpy()), None, out, backbone="tiny"
        )
    assert contents(out) == before

    assert kit.baseline(train, None, out, "log_loss", backbone="tiny").metric == "log_loss"
    assert kit.load_blend(out / "earlier_1/entry").score == entry.score


def test_an_edited_recipe_stays_and_its_probe_is_not_taken_for_the_entrys(first, tmp_path):
    train, entry = first
    script = tmp_path / "out/recipe.py"
    kit.baseline(train, None, script.parent, backbone="tiny")
    assert not script.with_name("recipe_new.py").exists()

    fewer = (
        "train = kit.open_records(files, kit.read_table(train.table.frame[:40], 'image_name', 'target'))\n"
    )
    edited = script.read_text().replace("config = kit.Config(", fewer + "config = kit.Config(", 1)
    script.write_text(edited)
    runpy.run_path(str(script))
    again = kit.baseline(train, None, script.parent, backbone="tiny")
    assert (len(again.oof), again.score) == (60, entry.score)
    assert script.read_text() == edited
    assert script.with_name("recipe_new.py").exists()
