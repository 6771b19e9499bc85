import numpy as np
import pytest

from kitlib.members.compare import compare
from kitlib.tasks.metrics import score
from tests.members.fakes import FakeRun


def test_a_real_difference_is_told_from_noise():
    good, weak, twin = FakeRun("good", 2), FakeRun("weak", 0.5), FakeRun("twin", 2)
    clear = compare(weak, good)
    y = good.oof.target
    assert clear.difference == pytest.approx(score(y, weak.oof.pred) - score(y, good.oof.pred))
    assert clear.low < clear.difference < clear.high < 0
    assert "exceeds the noise: 'good' is better" in clear.verdict
    assert not compare(good, twin).exceeds_noise
    assert "within the noise" in compare(good, twin).verdict


def test_pairing_finds_a_gain_far_smaller_than_either_interval():
    oof = FakeRun("a").oof
    result = compare(oof.assign(pred=oof.pred + 0.01 * oof.target), oof)
    assert result.exceeds_noise
    assert result.difference < np.min(result.scores.high - result.scores.low) / 5


def test_a_model_does_not_differ_from_itself():
    run = FakeRun("a")
    result = compare(run, run)
    assert (result.low, result.high, result.exceeds_noise) == (0, 0, False)
    assert result.scores.model.tolist() == ["a", "a (2)"]


def test_groups_come_from_the_run_or_the_table_and_rows_are_admitted(tmp_path):
    a, b = FakeRun("a"), FakeRun("b")
    files = a.files(tmp_path), b.files(tmp_path)
    assert "resample rows" in repr(compare(*files))
    for grouped in compare(a, files[1]), compare(*files, a.table):
        assert "groups of 'patient'" in repr(grouped)
        assert grouped.low == compare(a, b).low != compare(*files).low


def test_other_folds_and_caveats_are_reported_and_text_is_escaped():
    a, b = FakeRun("<b>a</b>"), FakeRun("b")
    b.caveats = ("The epoch was chosen on the scored rows.",)
    b.oof["fold"] = np.arange(400) % 2
    html = compare(a, b)._repr_html_()
    assert "b: The epoch was chosen" in html and "share their folds" in html
    assert "<b>a</b>" not in html and "&lt;b&gt;a" in html
