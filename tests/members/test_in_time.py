"""What is dropped to end in time. A fake run takes 3.6 s for each image, view and fold."""

import numpy as np
import pytest

import kitlib as kit
from kitlib.members.base import Effort, Request
from kitlib.members.in_time import predict_in_time
from tests.members.fakes import FakeRun, make_test

TABLE, IMAGES = make_test(100)
A_PASS = 0.1 * 1.25  # In hours, with the margin.


class Run(FakeRun):
    def _effort(self, request):
        return Effort(request.most_views or 8, request.most_folds or 4)


def predicted(member, passes, hidden_rows=None):
    return predict_in_time(member, Request(TABLE, IMAGES), passes * A_PASS + 0.01, hidden_rows)


@pytest.fixture
def runs():
    return {name: Run(name) for name in ("heavy", "light", "middle")}


@pytest.mark.parametrize(
    ("passes", "views", "folds", "used"),
    [
        (96, None, None, 3),
        (95, 4, None, 3),
        (12, 1, None, 3),
        (11, 1, 3, 3),
        (3, 1, 1, 3),
        (2, 1, 1, 2),
        (1, 1, 1, 1),
    ],
)
def test_views_go_first_then_folds_then_the_lightest_members(runs, passes, views, folds, used, capsys):
    weights = {"heavy": 5, "middle": 3, "light": 2}
    found = predicted(kit.blend(runs, method="mean", weights=weights), passes)
    kept = list(weights)[:used]
    assert {name for name, run in runs.items() if run.calls} == set(kept)
    assert {(call.most_views, call.most_folds) for name in kept for call in runs[name].calls} == {
        (views, folds)
    }
    alone = [runs[name]._by_case(TABLE, IMAGES)["pred"] for name in kept]
    np.testing.assert_allclose(found["pred"], np.average(alone, axis=0, weights=[weights[n] for n in kept]))
    said = capsys.readouterr().out
    assert ("drops" in said) == (passes < 96) and ("'light'" in said) == (used < 3)


def test_a_stack_goes_with_the_first_run_that_it_needs_and_thresholds_stay(runs):
    stack = kit.stack(runs, relative=False, params={"max_iter": 2})
    blend = kit.blend(
        {"heavy": runs["heavy"], "stack": stack}, method="mean", weights={"heavy": 1, "stack": 9}
    )
    found = predicted(kit.tune_thresholds(blend, "f1"), 1)
    assert [name for name, run in runs.items() if run.calls] == ["heavy"] and set(found["pred"]) == {0, 1}


@pytest.mark.parametrize("hidden_rows", [None, 1000])
def test_what_cannot_end_in_time_is_refused_before_any_prediction(runs, hidden_rows):
    with pytest.raises(kit.KitError, match="too little time"):
        predicted(kit.blend(runs, weights="equal"), 5 if hidden_rows else 0.5, hidden_rows)
    assert not any(run.calls for run in runs.values())
