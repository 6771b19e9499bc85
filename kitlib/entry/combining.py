"""From the trials' members to one entry, which is finished for the metric."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from kitlib._errors import KitError
from kitlib.data.tables.table import Table, task_of
from kitlib.entry.trials import Result, best_first
from kitlib.hardware.clock import TooLittleTime, ending_by, keep_time
from kitlib.hardware.hosts import say
from kitlib.members.base import Member
from kitlib.members.combining.blend import Blend, blend
from kitlib.members.combining.calibration import calibrate
from kitlib.members.combining.stack import stack
from kitlib.members.combining.thresholds import tune_thresholds
from kitlib.members.compare import compare
from kitlib.members.fold_models import FoldModels
from kitlib.scoring.intervals import POOLED
from kitlib.tasks.metrics import as_metric, reads, sign_of

_ROUNDS = 6  # Finer weights would follow the noise, and a hidden test set would meet too many models.
_ROUNDS_ON_A_PART = 4
_SPOILT = 4  # Standard errors below its probe, from which a fine-tuning stays out of the entry.
_REST = "all folds"
_MOST_CELLS = 2e8  # Of all the members' predictions, which a blend holds several times.
# With more classes, each would have too few rows for its own trees or its own threshold.
_MOST_STACKED = 20
_MOST_THRESHOLDS = 100
# For these, the likeliest class is the best guess in theory. For others, the usual cut has no such claim.
_SUITED_BY_THE_LIKELIEST = ("accuracy", "balanced_accuracy")


class Entry(NamedTuple):
    member: Member
    weights: dict[str, float]  # Of the probes and runs in it, by their names.
    calls: tuple[str, ...]  # Lines of Python that make `entry` from `members`, which has those by name.
    on_all_rows: float | None = None  # What its score should be there, if it is scored on some folds alone.

    @classmethod
    def of(cls, member: Member) -> "Entry":
        return cls(member, {member.name: 1}, (f"entry = members[{member.name!r}]",))


def worth_combining(results: list[Result]) -> list[Result]:
    """The finished trials that may join the entry, best first."""
    finished = best_first(results)
    probes = [result for result in finished if result.trial.is_probe]
    widest = [probe for probe in probes if not any(_adds_views(other, probe) for other in probes)]
    starts = {probe.name: probe for probe in probes}
    tunings = [result for result in finished if not result.trial.is_probe]
    return widest + [tuning for tuning in tunings if not _spoils(tuning, starts[str(tuning.trial.start)])]


def _adds_views(probe: Result, to: Result) -> bool:
    if probe.trial.estimator != to.trial.estimator:
        return False
    return probe.config.tta > to.config.tta and probe.config.replace(tta=to.config.tta) == to.config


def _spoils(tuning: Result, probe: Result) -> bool:
    """Where the metric cannot tell blends apart, as at a perfect AUC, such a run would get weight."""
    least = probe.ranking_score - _SPOILT * max(tuning.error, probe.error)
    return math.isfinite(tuning.ranking_score) and tuning.ranking_score < least


def best_of(members: list[FoldModels], test: Table | None, stack_seconds: float) -> Entry:
    """`members` come best first. Those that have only some folds join last, and are judged on those."""
    whole = [member for member in members if member.complete]
    cells = len(whole[0].table) * task_of(whole[0].table).outputs
    uncut = _blended(whole[: max(int(_MOST_CELLS / cells), 1)])
    with ending_by(time.monotonic() + stack_seconds):
        uncut = _stacked(uncut, list(map(str, whole[0].config.metadata)), test)
    entry = finished(uncut)
    parts = [member for member in members if not member.complete]
    if not parts:
        return entry
    most_rows = max(len(member.oof) for member in parts)
    both = _with_parts(uncut, [member for member in parts if len(member.oof) == most_rows])
    if both is uncut:
        return entry
    both = finished(both)
    # Thresholds from a few folds can lose what the runs gained.
    if entry is not uncut and not helps(both.member, entry.member):
        return entry
    # Some folds are easier than others, so only the gain on them carries over.
    return both._replace(on_all_rows=entry.member.score + compare(both.member, entry.member).difference)


def _blended(members: list[FoldModels]) -> Entry:
    """Even where one member scores better: that score was picked among many, and a blend's is held out."""
    if len(members) == 1:
        return Entry.of(members[0])
    try:
        found = blend(list(members), rounds=_ROUNDS)
    except KitError as error:  # As where one fold holds all rows of a class.
        _leave_out("The blend", error)
        return Entry.of(members[0])
    weights = _weights(found)
    listed = "".join(f"    {name!r},\n" for name in weights)
    call = f"entry = kit.blend({{name: members[name] for name in names}}, rounds={_ROUNDS})"
    return Entry(found, weights, (f"names = [\n{listed}]", call))


def _stacked(entry: Entry, columns: list[str], test: Table | None) -> Entry:
    table = entry.member.table
    relative = test is not None and table.group in test.frame and table.group != table.case
    if not (columns or relative) or len(table.classes) > _MOST_STACKED:
        return entry
    given = "" if test is None else "test=test.table, "
    call = f"kit.stack([entry], {given}{columns=}, {relative=})"
    try:
        return _then(entry, call, lambda best: stack([best], test=test, columns=columns, relative=relative))
    except TooLittleTime:
        return entry


def _with_parts(entry: Entry, parts: list[FoldModels]) -> Entry:
    """A blend on the rows that all of them hold out, or the entry itself if the parts get no weight."""
    try:
        found = blend({_REST: entry.member} | {part.name: part for part in parts}, rounds=_ROUNDS_ON_A_PART)
    except KitError as error:
        _leave_out(f"The blend with {parts[0].name}", error)
        return entry
    shares = _weights(found)
    rest = shares.pop(_REST, 0)
    if not shares:
        return entry
    weights = {name: weight * rest for name, weight in entry.weights.items() if rest} | shares
    listed = ", ".join(
        [f"{_REST!r}: entry", *(f"{name!r}: members[{name!r}]" for name in shares)][not rest :]
    )
    call = f"entry = kit.blend({{{listed}}}, rounds={_ROUNDS_ON_A_PART})"
    return Entry(found, weights, (*(entry.calls if rest else ()), call))


def best_with(entry: Member, other: Member) -> Member:
    """The better of the two, or their mean. They need not share their folds, so no weights are chosen."""
    best = other if helps(other, entry) else entry
    with suppress(KitError):
        mean = blend([entry, other], weights="equal")
        say(f"Their {mean.name}: {scored(mean)}.")
        best = mean if helps(mean, best) else best
    return finished(Entry.of(best)).member


def finished(entry: Entry) -> Entry:
    """With thresholds, or calibrated, where the metric gains from that."""
    member = entry.member
    metric = as_metric(member.metric)
    if member.kind in ("tuned member", "calibrated member"):
        return entry
    if reads(metric) == "decisions" or metric.name == "pf1":
        if len(member.table.classes) > _MOST_THRESHOLDS:
            return entry
        errors = 1 if metric.name in _SUITED_BY_THE_LIKELIEST else 0
        return _then(entry, "kit.tune_thresholds(entry)", tune_thresholds, errors)
    if metric.name in ("log_loss", "kl"):
        return _then(entry, "kit.calibrate(entry)", calibrate, 0)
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


def _leave_out(step: str, error: KitError) -> None:
    keep_time("combining the trials")  # If it failed for want of time, so would all that follows.
    say(f"{step} is left out. {error}")


def _weights(found: Blend) -> dict[str, float]:
    return {str(name): weight for name, weight in found.weights.items() if weight}


def _then(entry: Entry, call: str, stage: Callable[[Member], Member], errors: float = 1) -> Entry:
    """A fitted stage, if it gains `errors` standard errors. Each lucky one would add to the flattery."""
    keep_time("combining the trials")
    try:
        found = stage(entry.member)
        is_kept = helps(found, entry.member, errors)
    except KitError as error:  # As where one fold holds all rows of a class.
        _leave_out("A step", error)
        return entry
    return Entry(found, entry.weights, (*entry.calls, f"entry = {call}")) if is_kept else entry
