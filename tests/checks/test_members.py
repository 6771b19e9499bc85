"""The list of checks, over tasks, cases, kinds of member and metrics."""

import os

import pytest

from kitlib.scoring import intervals
from tests.checks.checks import run_checks
from tests.checks.members import KINDS, exists, make
from tests.checks.problems import PROBLEMS, TARGETS


def combinations():
    """Each kind meets each target, while metrics and cases take turns. KITLIB_ALL_CHECKS=1 runs them all."""
    for row, target in enumerate(TARGETS):
        for column, kind in enumerate(KINDS):
            possible = [
                pytest.param(problem, kind, metric, id=f"{problem}, {kind}, {metric}")
                for problem in PROBLEMS
                for metric in problem.metrics
                if problem.target == target and exists(kind, problem, metric)
            ]
            turn = (3 * row + 7 * column) % max(len(possible), 1)
            yield from possible if os.environ.get("KITLIB_ALL_CHECKS") else possible[turn : turn + 1]


@pytest.mark.parametrize(("problem", "kind", "metric"), list(combinations()))
def test_a_member_passes_every_check(problem, kind, metric, tmp_path, monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 2)  # No interval is looked at.
    member, runs = make(kind, problem, metric)
    source = None if kind in ("files", "other images") else (problem.test,)
    run_checks(member, problem, tmp_path, source=source, runs=runs, least=0.85)
