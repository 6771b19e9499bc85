"""From probes and a fine-tuned run to one entry. Each step is kept only if it helps out of fold."""

import time
from collections.abc import Callable
from typing import NamedTuple

from kitlib._errors import KitError
from kitlib.data.tables.table import Table
from kitlib.hardware.clock import duration
from kitlib.hardware.hosts import say
from kitlib.members.base import Member
from kitlib.members.combining.blend import blend
from kitlib.members.combining.stack import stack
from kitlib.members.combining.thresholds import Thresholds, tune_thresholds
from kitlib.members.compare import compare
from kitlib.members.fold_models import FoldModels
from kitlib.runs.probing.probe import Probe
from kitlib.scoring.intervals import POOLED
from kitlib.tasks.metrics import as_metric, reads, sign_of

_ROUNDS = 5  # Finer weights would follow the noise.
# With more classes, these would take a time that cannot be foreseen.
_MOST_STACKED = 20
_MOST_THRESHOLDS = 100
# For these, the likeliest class is the best guess in theory. For others, the usual cut has no such claim.
_SUITED_BY_THE_LIKELIEST = ("accuracy", "balanced_accuracy")


class Entry(NamedTuple):
    member: Member
    used: list[Member]  # Probes and runs.
    calls: tuple[str, ...]  # Lines of Python that make `entry` from those, which go by their names.

    @classmethod
    def of(cls, member: Member) -> "Entry":
        return cls(member, [member], (f"entry = {member.name}",))


def of_probes(probes: list[Probe], test: Table | None) -> Entry:
    """The best of them or their blend, and then a stack with the table."""
    table = probes[0].table
    sign = sign_of(as_metric(probes[0].metric))
    entry = Entry.of(max(probes, key=lambda probe: sign * probe.score))
    if len(probes) > 1:
        call = f"entry = kit.blend([{', '.join(probe.name for probe in probes)}], rounds={_ROUNDS})"
        entry = _better(entry, lambda: Entry(blend(probes, rounds=_ROUNDS), list(probes), (call,)))
    columns = list(probes[0].config.metadata)
    relative = test is not None and table.group in test.frame and table.group != table.case
    if (columns or relative) and len(table.classes) <= _MOST_STACKED:
        call = f"kit.stack([entry], test=test.table, {columns=}, {relative=})"
        entry = _then(entry, call, lambda best: stack([best], test=test, columns=columns, relative=relative))
    return entry


def joined(entry: Entry, other: Member) -> Entry:
    """The better of the two, or their mean. One fold, which is all that a run may have, cannot weigh them."""
    best = Entry.of(other) if helps(other, entry.member) else entry
    calls = (*entry.calls, f"entry = kit.blend([entry, {other.name}], weights='equal')")
    return _better(
        best, lambda: Entry(blend([entry.member, other], weights="equal"), [*entry.used, other], calls)
    )


def finished(entry: Entry) -> Entry:
    """With thresholds where the metric needs them."""
    member = entry.member
    metric = as_metric(member.metric)
    is_cut = reads(metric) == "decisions" or metric.name == "pf1"
    if is_cut and len(member.table.classes) <= _MOST_THRESHOLDS and not isinstance(member, Thresholds):
        errors = 1 if metric.name in _SUITED_BY_THE_LIKELIEST else 0
        entry = _then(entry, "kit.tune_thresholds(entry)", tune_thresholds, errors)
    return entry


def helps(new: Member, old: Member, errors: float = 0) -> bool:
    """By more than this many standard errors, on the rows that both have held out."""
    found = compare(new, old)
    error = (found.high - found.low) / 4 if errors else 0
    return sign_of(as_metric(found.metric)) * found.difference > errors * error


def scored(member: Member) -> str:
    by_fold = isinstance(member, FoldModels)
    row = member.scores.set_index("fold").loc[POOLED] if by_fold else member.scores.iloc[0]
    interval = f"95% interval {row['low']:.4f} to {row['high']:.4f}, on {len(member.oof):,} images"
    return f"held-out {as_metric(member.metric).name} {member.score:.4f} ({interval})"


def _then(entry: Entry, call: str, stage: Callable[[Member], Member], errors: float = 1) -> Entry:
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
    kept = helps(found.member, best.member, errors)
    took = duration(time.monotonic() - began)
    say(f"{found.member.name}: {scored(found.member)}, in {took}. {'Kept' if kept else 'Not kept'}.")
    return found if kept else best
