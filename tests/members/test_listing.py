import shutil

import pytest

import kitlib as kit
from tests.compatibility.released import RELEASE


def test_stored_runs_make_a_leaderboard_whatever_lies_among_them(tmp_path):
    folder = shutil.copytree(RELEASE / "runs", tmp_path / "runs")
    (folder / "classes/run.json").write_text("[" * 100_000)
    shutil.copytree(folder / "metadata", folder / "cut")
    (folder / "cut/table.json").write_text('{"format": "kitlib.table", "version": 1}')
    with pytest.warns(kit.KitWarning, match="Leaving out '(classes|cut)'"):
        board = kit.list_runs(folder, "log_loss").set_index("run")
    assert set(board.index[:2]) == {"metadata", "own_backbone"} and board.index[2:].tolist() == ["stopped"]
    assert board.score.iloc[0] < board.score.iloc[1] and "backbone" in board
    runs = [kit.load_run(folder / name) for name in ("stopped", board.index[0])]
    assert board.difference["stopped"] == kit.compare(*runs, metric="log_loss").difference
    assert board.note["stopped"].endswith("compared on fold 0")
