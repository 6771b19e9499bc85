import json

import pandas as pd
import pytest

from kitlib import KitError, load_blend
from kitlib.members import saving as store
from kitlib.members.combining.blend import blend
from kitlib.members.combining.stack import stack
from tests.members.fakes import FakeRun, make_test

HIDDEN = make_test(80, prefix="hidden")


@pytest.fixture
def runs(tmp_path):
    skills = {"a": 2, "b": 1.5, "unused": -2}
    return [FakeRun(name, skill) for name, skill in skills.items()]


def make(kind, runs):
    if kind == "blend":
        return blend(runs)
    stacked = stack(runs[:2], test=make_test()[0], params={"max_iter": 10, "learning_rate": 0.3})
    return stacked if kind == "stack" else blend([stacked, *runs])


@pytest.mark.parametrize("kind", ["blend", "stack", "blend of a stack"])
def test_round_trip_after_the_whole_folder_has_moved(kind, runs, tmp_path):
    original = make(kind, runs)
    assert ("stack" in original._models) == (kind == "blend of a stack")
    original.save(tmp_path / "work/final")
    loaded = load_blend((tmp_path / "work").rename(tmp_path / "input") / "final")
    assert type(loaded) is type(original) and repr(loaded) == repr(original)
    for part in ("oof", "test"):
        pd.testing.assert_frame_equal(getattr(loaded, part), getattr(original, part), check_exact=True)
    pd.testing.assert_frame_equal(loaded.predict(*HIDDEN), original.predict(*HIDDEN), check_exact=True)


def test_saving_again_replaces_only_its_own_files_and_a_failure_loses_nothing(runs, tmp_path, monkeypatch):
    first, second = blend(runs), blend(runs, method="mean")
    folder = first.save(tmp_path / "final")
    (folder / "table-of-mine.json").write_text("mine")

    def fail(*arguments):
        raise KitError("The disk is full")

    with monkeypatch.context() as patch, pytest.raises(KitError, match="disk is full"):
        patch.setattr(store, "write_json", fail)
        second.save(folder)
    assert load_blend(folder).oof.equals(first.oof)
    assert load_blend(second.save(folder)).oof.equals(second.oof)
    assert len(list(folder.iterdir())) == 4 and (folder / "table-of-mine.json").exists()


@pytest.mark.parametrize("pattern", ["blend.json", "table-*", "arrays-*"])
def test_damage_is_named(runs, tmp_path, pattern):
    (path,) = blend(runs).save(tmp_path / "final").glob(pattern)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(KitError, match=path.name):
        load_blend(path.parent)
    path.unlink()
    with pytest.raises(KitError, match=path.name):
        load_blend(path.parent)


def test_stored_trees_are_used_and_others_that_grow_differently_are_refused(runs, tmp_path):
    made = make("stack", runs)
    manifest = made.save(tmp_path / "final") / "blend.json"
    saved = json.loads(manifest.read_text())
    saved["params"]["random_state"] += 1
    manifest.write_text(json.dumps(saved))
    assert load_blend(manifest.parent).predict(*HIDDEN).equals(made.predict(*HIDDEN))
    del saved["forests"]
    manifest.write_text(json.dumps(saved))
    with pytest.raises(KitError, match="version of scikit-learn"):
        load_blend(manifest.parent).predict(*HIDDEN)
