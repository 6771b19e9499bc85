"""`baseline`: the recipe that spends a fixed time."""

from typing import Any

from kitlib._arguments import local_path
from kitlib._errors import some
from kitlib._files import PathLike, lock
from kitlib.config.config import Config
from kitlib.data.folds import check_folds, make_folds
from kitlib.data.records.opening import open_records
from kitlib.data.records.records import Records, check_records, stored_images
from kitlib.data.tables.table import FOLD, task_of
from kitlib.entry import choices
from kitlib.entry.combining import scored
from kitlib.entry.journal import ENTRY, SCRIPT, SUBMISSION, Journal
from kitlib.entry.other_columns import finer_target, safe_columns, with_likely_group
from kitlib.entry.stages import Stages
from kitlib.hardware.hosts import say
from kitlib.leaks.report import audit
from kitlib.tasks.metrics import Metric, as_setting


def baseline(
    train: Records,
    test: Records | None,
    out: PathLike,
    metric: str | Metric | None = None,
    hours: float = 1,
    backbone: Any = None,
    sample: Any = None,
) -> Any:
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

    Returns:
        A probe, a blend or a tuned member, with `.score`, `.test`, `.predict` and `.save`.

    >>> entry = kit.baseline(train, test, "runs/baseline", hours=0.5)  # doctest: +SKIP
    """
    deadline, out = choices.deadline_after(hours), local_path("out", out)
    chosen = choices.metric_of(metric, check_records(train, "train").table)
    if sample is not None:
        choices.check_sample(sample, train.table, check_records(test, "test").table, chosen)
    if FOLD in train.table.frame:
        check_folds(train.table)
    shape = stored_images(train).preprocessing.shape
    backbone = backbone or choices.default_backbone(hours)
    choices.check_time(backbone, len(train) + len(test or ()), deadline)
    first = choices.first_config(backbone, shape)
    train, first = _audited(train, test, first, chosen)

    with lock(out):
        stages = Stages(train, test, Journal(out, first, train, test, sample), deadline)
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
    files = [*([] if sample is None else [SUBMISSION]), ENTRY, SCRIPT]
    say(f"The entry is '{entry.name}': {scored(entry)}. '{out}' has {some(files)}.")
    return entry


def _audited(train: Records, test: Records | None, first: Config, metric: Metric) -> tuple[Records, Config]:
    """The records with folds, and the config with all that the table and the metric decide."""
    report, test_table = audit(train, test), None if test is None else test.table
    say(repr(report))
    table = train.table if FOLD in train.table.frame else with_likely_group(train.table, test_table)
    if table.group != train.table.group:
        say(f"No value of '{table.group}' is in both tables, so the rows of each stay in one fold.")
    if FOLD not in table.frame:
        own = report.duplicates.query("set_a == 'train' and set_b == 'train'")
        train = open_records(train.files, make_folds(table, duplicates=own if len(own) else None))
    columns = safe_columns(table, test_table, report)
    say(f"Columns beside the images: {some(columns, 20) or 'none'}.")
    by_case = table.case and (test is None or test.table.case)
    by_slot = table.slot and (test is None or test.table.slot)
    by_class = metric.name in ("macro_f1", "balanced_accuracy") and not task_of(table).scaled
    return train, first.replace(
        metric=as_setting(metric),
        metadata=columns,
        fuse=("concat" if by_slot else "mean") if by_case else None,
        class_weights="balanced" if by_class else None,
        **({} if by_class else finer_target(table, report)),
    )
