"""From probes and a fine-tuned run to one entry. Each step is kept only if it helps out of fold."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from kitlib._errors import KitError
from kitlib.data.tables.table import Table
from kitlib.entry.probing import Probe
from kitlib.hardware.clock import duration
from kitlib.hardware.hosts import say
from kitlib.runs.run import Run
from kitlib.scoring.combining.blend import blend
from kitlib.scoring.combining.combined import Thresholds
from kitlib.scoring.combining.stack import stack
from kitlib.scoring.compare import compare
from kitlib.scoring.intervals import POOLED
from kitlib.scoring.thresholds import tune_thresholds
from kitlib.tasks.metrics import as_metric, reads, sign_of

_ROUNDS = 5  # Finer weights would follow the noise.
# With more classes, these would take a time that cannot be foreseen.
_MOST_STACKED, _MOST_THRESHOLDS = 20, 100
# For these, the likeliest class is the best guess in theory. For others, the usual cut has no such claim.
_SUITED_BY_THE_LIKELIEST = ("accuracy", "balanced_accuracy")


class Entry(NamedTuple):
    member: Any
    used: list[Any]  # Probes and runs.
    calls: tuple[str, ...]  # Lines of Python that make `entry` from those, which go by their names.

    @classmethod
    def of(cls, member: Any) -> "Entry":
        return cls(member, [member], (f"entry = {member.name}",))


def of_probes(probes: list[Probe], test: Table | None) -> Entry:
    """The best of them or their blend, and then a stack with the table."""
    table, sign = probes[0].table, sign_of(as_metric(probes[0].metric))
    entry = Entry.of(max(probes, key=lambda one: sign * one.score))
    if len(probes) > 1:
        call = f"entry = kit.blend([{', '.join(one.name for one in probes)}], rounds={_ROUNDS})"
        entry = _better(entry, lambda: Entry(blend(probes, rounds=_ROUNDS), list(probes), (call,)))
    columns = list(probes[0].config.metadata)
    relative = test is not None and table.group in test.frame and table.group != table.case
    if (columns or relative) and len(table.classes) <= _MOST_STACKED:
        call = f"kit.stack([entry], test=test.table, {columns=}, {relative=})"
        entry = _then(entry, call, lambda one: stack([one], test=test, columns=columns, relative=relative))
    return entry


def joined(entry: Entry, other: Any) -> Entry:
    """The better of the two, or their mean. One fold, which is all that a run may have, cannot weigh them."""
    best = Entry.of(other) if helps(other, entry.member) else entry
    calls = (*entry.calls, f"entry = kit.blend([entry, {other.name}], weights='equal')")
    return _better(
        best, lambda: Entry(blend([entry.member, other], weights="equal"), [*entry.used, other], calls)
    )


def finished(entry: Entry) -> Entry:
    """With thresholds where the metric needs them, and in a form that can be saved."""
    member, metric = entry.member, as_metric(entry.member.metric)
    is_cut = reads(metric) == "decisions" or metric.name == "pf1"
    if is_cut and len(member.table.classes) <= _MOST_THRESHOLDS and not isinstance(member, Thresholds):
        errors = 1 if metric.name in _SUITED_BY_THE_LIKELIEST else 0
        entry = _then(entry, "kit.tune_thresholds(entry)", tune_thresholds, errors)
    if isinstance(entry.member, Run):
        calls = (*entry.calls, "entry = kit.blend([entry], method='mean')")
        return Entry(blend([member], method="mean"), entry.used, calls)
    return entry


def helps(new: Any, old: Any, errors: float = 0) -> bool:
    """By more than this many standard errors, on the rows that both have held out."""
    found = compare(new, old)
    error = (found.high - found.low) / 4 if errors else 0
    return sign_of(as_metric(found.metric)) * found.difference > errors * error


def scored(member: Any) -> str:
    by_fold = isinstance(member, Probe | Run)
    row = member.scores.set_index("fold").loc[POOLED] if by_fold else member.scores.iloc[0]
    interval = f"95% interval {row['low']:.4f} to {row['high']:.4f}, on {len(member.oof):,} images"
    return f"held-out {as_metric(member.metric).name} {member.score:.4f} ({interval})"


def _then(entry: Entry, call: str, stage: Callable[[Any], Any], errors: float = 1) -> Entry:
    """A fitted stage, if it gains `errors` standard errors. Each lucky one would add to the flattery."""
    calls = (*entry.calls, f"entry = {call}")
    return _better(entry, lambda: Entry(stage(entry.member), entry.used, calls), errors)


def _better(best: Entry, stage: Callable[[], Entry], errors: float = 0) -> Entry:
    began = time.monotonic()
    try:
        found = stage()
    except KitError as error:  # As where one fold holds all rows of a class.
        say(f"A stage is left out. {error}")
        return best
    kept, took = helps(found.member, best.member, errors), duration(time.monotonic() - began)
    say(f"{found.member.name}: {scored(found.member)}, in {took}. {'Kept' if kept else 'Not kept'}.")
    return found if kept else best
