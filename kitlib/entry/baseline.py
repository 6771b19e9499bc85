"""`baseline`: the recipe that spends a fixed time."""

import time
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from kitlib._arguments import local_path, whole_number
from kitlib._errors import some
from kitlib._files import PathLike, lock, write_bytes
from kitlib.data import limits
from kitlib.data.records.opening import open_records
from kitlib.data.records.records import Records, check_records, stored_images
from kitlib.data.tables.table import FOLD
from kitlib.entry import choices
from kitlib.entry.combining import scored
from kitlib.entry.decisions import Decisions, findings
from kitlib.entry.journal import ENTRY, REPORT, SCRIPT, SUBMISSION, Journal
from kitlib.entry.stages import Stages
from kitlib.hardware.hosts import say
from kitlib.leaks.report import audit
from kitlib.members.base import Member
from kitlib.plots.page import Section, page
from kitlib.tasks.metrics import Metric

_REPORT_SECONDS = 10


def baseline(
    train: Records,
    test: Records | None,
    out: PathLike,
    metric: str | Metric | None = None,
    hours: float = 1,
    backbone: str | Callable | None = None,
    sample: pd.DataFrame | PathLike | None = None,
    folds: int = 5,
) -> Member:
    """Make the best entry that the time allows, from a pretrained backbone and the table's safe columns.

    It probes at a small size first. What time is left goes to a larger size, to fine-tuning the top blocks,
    and to more views. After each stage it blends and tunes thresholds, and keeps what helps out of fold.

    Args:
        train, test: The records, which limit the size. Folds are made if the table has none.
        out: It gets the saved `entry`, and `recipe.py` with the calls behind it. The same call resumes.
        metric: By default, the task's own.
        hours: It ends within this time from the call.
        backbone: As in `Config`. By default, a DINOv2 that suits the machine and the time.
        sample: The sample submission. With it, `out/submission.csv` is always the best entry so far.
        folds: How many folds to make, if the table has none.

    Returns:
        The member that scores best out of fold. Its `.caveats` name any leak that could not be mended.

    >>> entry = kit.baseline(train, test, "runs/baseline", hours=0.5)  # doctest: +SKIP
    """
    deadline = choices.deadline_after(hours)
    out = local_path("out", out)
    folds = whole_number("folds", folds, 2, limits.MAX_FOLDS)
    chosen = choices.metric_of(metric, check_records(train, "train").table)
    test_table = None if test is None else check_records(test, "test").table
    decisions = Decisions.of(train.table, test_table, chosen, folds)
    if sample is not None:
        choices.check_sample(sample, train.table, check_records(test, "test").table, chosen)
    backbone = backbone or choices.default_backbone(hours)
    choices.check_time(backbone, len(train) + len(test or ()), deadline)
    say("\n".join(decisions.lines()))
    return search(train, test, out, decisions, deadline, backbone, sample)


def search(
    train: Records,
    test: Records | None,
    out: Path,
    decisions: Decisions,
    deadline: float,
    backbone: str | Callable,
    sample: pd.DataFrame | PathLike | None,
) -> Member:
    """The work of `baseline`, once its input is checked and its decisions are told."""
    shape = stored_images(train).preprocessing.shape
    first = choices.first_config(backbone, shape).replace(**decisions.settings)
    report = audit(train, test)
    say(findings(report, has_own_folds=FOLD in train.table.frame))
    if FOLD not in train.table.frame:
        train = open_records(train.files, decisions.with_folds(train.table, report))
    caveats = decisions.caveats(report)

    with lock(out):
        stages = Stages(train, test, Journal(out, first, train, test, sample), deadline, caveats=caveats)
        stages.reopen()
        if not stages.probes:
            stages.first_probe(first)
        stages.publish_the_best()
        untouched = len(stages.probes) == 1 and not stages.journal.tuning
        if untouched and stages.next_probe(choices.larger_sizes(stages.probes[0], shape), share=0.5):
            stages.publish_the_best()
        if stages.fine_tune():
            stages.publish_the_best()
        while stages.next_probe(choices.further_probes(stages.probes, shape)):
            stages.publish_the_best()
    entry = stages.entry
    assert entry is not None
    files = [*([] if sample is None else [SUBMISSION]), ENTRY, SCRIPT]
    if time.monotonic() + _REPORT_SECONDS < deadline:
        told = {"Decisions": Section("What was decided", list(decisions.lines())), "The audit": report}
        write_bytes(out / REPORT, page(entry, train, told).encode())
        files.append(REPORT)
    else:  # An earlier one would be of another entry.
        (out / REPORT).unlink(missing_ok=True)
    say(f"The entry is '{entry.name}': {scored(entry)}. '{out}' has {some(files)}.")
    for caveat in caveats:
        say(caveat)
    return entry
