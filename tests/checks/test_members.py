"""The list of checks, over tasks, cases, kinds of member and metrics."""

import os
from functools import partial

from kitlib.scoring import intervals
from tests.checks.checks import Entry, Subject, parametrize_with_checks
from tests.checks.members import KINDS, exists, make
from tests.checks.problems import PROBLEMS, TARGETS


def made(kind, problem, metric, folder):
    return Entry(make(kind, problem, metric), problem, folder, test=problem.test)


def subjects():
    """Each kind meets each target, while metrics and cases take turns. KITLIB_ALL_CHECKS=1 runs them all."""
    for row, target in enumerate(TARGETS):
        for column, kind in enumerate(KINDS):
            possible = [
                Subject(
                    f"{kind}, {metric}",
                    problem,
                    partial(made, kind, problem, metric),
                    "files" not in kind and "images" not in kind,
                )
                for problem in PROBLEMS
                for metric in problem.metrics
                if problem.target == target and exists(kind, problem, metric)
            ]
            turn = (3 * row + 7 * column) % max(len(possible), 1)
            yield from possible if os.environ.get("KITLIB_ALL_CHECKS") else possible[turn : turn + 1]


@parametrize_with_checks(subjects())
def test_a_member(subject, check, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 2)  # No interval is looked at.
    check(subject.entry(tmp_path_factory))
