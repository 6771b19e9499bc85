"""`baseline`: a loop over trials, which spends a fixed time."""

import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib._arguments import local_path, whole_number
from kitlib._errors import KitError, some
from kitlib._files import PathLike, lock, write_csv
from kitlib.config.config import Config
from kitlib.data import limits
from kitlib.data.records.opening import open_records
from kitlib.data.records.records import Records, check_records, stored_images
from kitlib.data.tables.table import FOLD, case_table, fold_numbers
from kitlib.entry import choices, overview, running
from kitlib.entry.combining import Entry, best_of, scored, worth_combining
from kitlib.entry.costs import Costs
from kitlib.entry.decisions import Decisions, findings
from kitlib.entry.journal import ENTRY, REPORT, SUBMISSION, TRIALS, Journal, Note, same_rows
from kitlib.entry.proposing import propose
from kitlib.entry.script import SCRIPT, Script
from kitlib.entry.trials import Backbone, Problem, Result, Trial, best_first
from kitlib.hardware.clock import TooLittleTime, duration, ending_by, keep_time, seconds_left
from kitlib.hardware.hosts import say
from kitlib.leaks.report import Audit, audit
from kitlib.members.base import Member
from kitlib.members.combining.caveats import with_caveats
from kitlib.members.fold_models import FoldModels
from kitlib.plots.page import Parts, Section, write_page
from kitlib.runs.probing.probe import Probe
from kitlib.runs.run import Run
from kitlib.tasks.metrics import Metric

_REPORT_SECONDS = 4
_FOR_A_STACK = 0.03  # Of the hours, each time that the trials are combined.
_BETWEEN_ENTRIES = 4  # Trials run for this many times as long as it takes to combine them.
_VIEWS = {
    1: "Flipping a picture changes its label, or there was no time to find out, so none is flipped.",
    2: "The pictures have an up, so they are only mirrored.",
}


def baseline(
    train: Records,
    test: Records | None,
    out: PathLike,
    metric: str | Metric | None = None,
    hours: float = 1,
    backbone: Backbone | Sequence[Backbone] | None = None,
    sample: pd.DataFrame | PathLike | None = None,
    folds: int = 5,
) -> Member:
    """Make the best entry that the time allows, from pretrained backbones and the table's safe columns.

    Cheap trials choose the dear ones. Probes rank the backbones and the sizes, one fold ranks the recipes for
    fine-tuning, and the best of those go on to all folds. The entry is their blend, finished for the metric.

    Args:
        train, test: The records, which limit the size. Folds are made if the table has none.
        out: It gets the saved `entry`, `trials.csv`, `report.html`, and `recipe.py` for you to fork.
        metric: By default, the task's own.
        hours: It ends within this time from the call. The same call again finishes what a kill cut short, and
            a call with other hours goes on from the trials that are there.
        backbone: One as in `Config`, or a list to choose among and blend. By default, DINOv2s and ConvNeXts.
            One that cannot be had is left out, as long as another remains.
        sample: The sample submission. With it, `out/submission.csv` is always the best entry so far.
        folds: How many folds to make, if the table has none.

    Returns:
        The entry. Its `.caveats` name any leak that could not be mended.

    >>> entry = kit.baseline(train, test, "runs/baseline", hours=0.5)  # doctest: +SKIP
    """
    with ending_by(choices.deadline_after(hours)):
        out = local_path("out", out)
        folds = whole_number("folds", folds, 2, limits.MAX_FOLDS)
        chosen = choices.metric_of(metric, check_records(train, "train").table)
        if (graded := choices.as_grades(train.table, chosen)) is not train.table:
            train = open_records(train.files, graded)
        test_table = None if test is None else check_records(test, "test").table
        decisions = Decisions.of(train.table, test_table, chosen, folds)
        if sample is not None:
            choices.check_sample(sample, train.table, check_records(test, "test").table, chosen)
        backbones = choices.backbones_of(backbone)
        choices.check_time(backbones, len(train) + len(test or ()))
        say("\n".join(decisions.lines()))
        return search(Call(train, test, out, decisions, hours, backbones, sample))


@dataclass(frozen=True)
class Call:
    """The arguments, once they are checked."""

    train: Records
    test: Records | None
    out: Path
    decisions: Decisions
    hours: float
    backbones: list[Backbone]
    sample: pd.DataFrame | PathLike | None


def search(call: Call) -> Member:
    """The work of `baseline`, within the deadline that is set."""
    shape = stored_images(call.train).preprocessing.shape
    firsts = choices.first_configs(call.backbones, shape, len(call.train) + len(call.test or ()))
    with lock(call.out):
        journal = Journal(call.out, call.train, call.test, call.decisions.metric)
        report = audit(call.train, call.test)
        say(findings(report, has_own_folds=FOLD in call.train.table.frame))
        if FOLD not in call.train.table.frame:
            table = call.decisions.with_folds(call.train.table, report, journal.earlier_folds)
            call = replace(call, train=open_records(call.train.files, table))
            journal.use_folds_of(call.train)
        return _Search(call, firsts, journal, report).run()


class _Search:
    def __init__(self, call: Call, firsts: list[Config], journal: Journal, report: Audit) -> None:
        self.call = call
        self.journal = journal
        self.report = report
        self.caveats = call.decisions.caveats(report)
        self.script = Script(journal.out, call.train, call.test, call.sample)
        table = call.train.table
        self.problem = Problem(
            firsts=tuple(config.replace(**call.decisions.settings) for config in firsts),
            shape=stored_images(call.train).preprocessing.shape,
            images=len(table),
            test_images=len(call.test or ()),
            examples=len(case_table(table)),
            folds=tuple(np.setdiff1d(fold_numbers(table), -1).tolist()),
            rare=call.decisions.rare_examples,
        )
        self.results: list[Result] = []
        self.members: dict[str, FoldModels] = {}
        self.errors: dict[str, KitError] = {}
        self.entry: Entry | None = None
        self.unpublished = 0.0  # The seconds of the trials that the entry does not know of.
        self.closing = 0.0  # The seconds that it last took to combine and store them.

    def run(self) -> Member:
        journal = self.journal
        self.take_up()
        asked = [self.call.hours, [choices.name_of(config.backbone) for config in self.problem.firsts]]
        if self.members and journal.ended_call == asked:
            say("This call has ended before, so nothing new is tried. Give it other hours to go on.")
            self.publish()
        else:
            while not self.members and (trial := self.next_trial()):
                self.attempt(trial)
            self.publish()
            if self.next_trial():
                self.find_views()
            while trial := self.next_trial():
                self.attempt(trial)
                if self.unpublished >= _BETWEEN_ENTRIES * self.closing:
                    self.publish()
            if self.unpublished:
                self.publish()
            journal.ended_call = asked
            journal.write()
        return self.close()

    def spare_seconds(self) -> float:
        """What a trial may take. More members take longer to combine."""
        return seconds_left() - (2 * self.closing + _REPORT_SECONDS + 1 if self.entry else 0)

    def next_trial(self) -> Trial | None:
        machine = running.this_machine(self.journal.out)
        return propose(self.problem, self.results, machine, self.spare_seconds())

    def costs(self) -> Costs:
        return Costs(self.problem, list(self.results), running.this_machine(self.journal.out))

    def attempt(self, trial: Trial) -> None:
        began = time.monotonic()
        folder = self.journal.begin(trial, self.results)
        name = folder.name
        say(f"{name}: {choices.name_of(trial.config.backbone)} at {trial.config.size} px, {trial.why}.")
        try:
            with ending_by(began + trial.share * self.spare_seconds()):
                member, timing = running.run_trial(
                    trial, self.call.train, self.call.test, folder, self.costs()
                )
        except KitError as error:
            failure = running.failure_of(error)
            say(f"{name} is {'stopped' if name in self.members else 'left out'}. {error}")
            self.errors[name] = error
            self.journal.end(name, time.monotonic() - began, None)
            self.results.append(Result(trial, name, failure=failure))
            if failure == "memory" and not trial.is_probe and name not in self.members:
                shutil.rmtree(folder, ignore_errors=True)  # It would resume with the batch that did not fit.
            return
        seconds = time.monotonic() - began
        self.errors.pop(name, None)
        self.unpublished += seconds
        self.add(trial, member, self.journal.end(name, seconds, timing))
        if self.results[-1].folds != trial.folds:  # The clock stopped it.
            self.results.append(Result(trial, name, failure="time"))
        say(f"{name}: {scored(member)}, in {duration(seconds)}.")

    def add(self, trial: Trial, member: FoldModels, note: Note) -> None:
        with ending_by(None):  # A trial that has ended counts.
            result = running.result_of(trial, member, self.problem)
        self.results.append(replace(result, seconds=note.seconds, timing=self.journal.timing_of(note)))
        self.members[member.name] = member

    def take_up(self) -> None:
        """The trials of earlier calls that had these rows, settings and backbones."""
        train = self.call.train
        for member, note in self.journal.earlier_trials():
            keep_time("opening the earlier trials")
            if not same_rows(member.table, train.table):
                continue
            trial = note.trial_of(member, self.problem, self.call.decisions.settings)
            if trial is None or not (trial.is_probe or isinstance(self.members.get(str(trial.start)), Probe)):
                continue
            if isinstance(member, Run) and not running.finished_folds(member):
                self.results.append(Result(trial, member.name, seconds=note.seconds))
                continue
            try:
                self.add(trial, running.made_again(trial, member, train, self.call.test), note)
            except TooLittleTime:
                raise
            except KitError as error:
                say(f"{member.name} is left out. {error}")
                continue
            say(f"{member.name}: {scored(self.members[member.name])}, from an earlier call.")
        self.journal.go_on_with({result.name for result in self.results})

    def find_views(self) -> None:
        first = next(result for result in self.results if result.folds)
        made = self.members[first.name]
        timing = self.costs().timing(first.trial)
        needed = timing.loading + 2 * running.TURNED_IMAGES * timing.a_pass
        if isinstance(made, Probe) and needed < self.spare_seconds() / 4:
            with suppress(KitError):
                self.problem = replace(self.problem, views=running.harmless_views(made, self.call.train))

    def publish(self) -> None:
        """Combine what there is, and put it on disk. If the time runs out, the entry so far stands."""
        if not self.members:
            raise self.why_nothing_ran()
        members = [self.members[result.name] for result in worth_combining(self.results)]
        if self.entry is None and not self.journal.has_own_entry:
            self.store(Entry.of(next(member for member in members if member.complete)))
        began = time.monotonic()
        left = max(seconds_left() - 2 * _REPORT_SECONDS, seconds_left() / 2)  # The rest is for the files.
        test = None if self.call.test is None else self.call.test.table
        try:
            with ending_by(began + left):
                entry = best_of(members, test, min(_FOR_A_STACK * 3600 * self.call.hours, left / 2))
        except TooLittleTime as error:
            if self.entry is None:
                raise
            say(f"The entry stays as it is. {error}")
        else:
            self.store(entry)
            say(f"The entry so far: {scored(entry.member)}.")
        self.unpublished = 0
        self.closing = time.monotonic() - began

    def store(self, entry: Entry) -> None:
        with ending_by(None):  # Half-written results would be worse than late ones.
            self.entry = entry._replace(member=with_caveats(entry.member, self.caveats))
            score = entry.member.score if entry.on_all_rows is None else entry.on_all_rows
            self.journal.publish(self.entry.member, score, list(self.members), self.call.sample)
            self.script.write(self.entry, best_first(self.results), self.problem.folds)
            write_csv(self.trials(self.entry), self.journal.out / TRIALS)

    def trials(self, entry: Entry) -> pd.DataFrame:
        errors = {name: str(error) for name, error in self.errors.items()}
        return overview.table_of_trials(self.results, entry, self.journal, errors)

    def why_nothing_ran(self) -> KitError:
        errors = list(self.errors.values())
        if len(errors) == 1 or isinstance(errors[-1], TooLittleTime):
            return errors[-1]
        return KitError("\n".join(["No trial could be run.", *map(str, errors)]))

    def close(self) -> Member:
        entry = self.entry
        assert entry is not None
        out = self.journal.out
        trials = self.trials(entry)
        write_csv(trials, out / TRIALS)  # With those that failed since the entry was stored.
        chosen = overview.how_much_was_chosen(self.results, entry)
        files = [*([] if self.call.sample is None else [SUBMISSION]), ENTRY, SCRIPT, TRIALS]
        (out / REPORT).unlink(missing_ok=True)  # It would be of another entry.
        if seconds_left() > _REPORT_SECONDS:
            views = _VIEWS.get(self.problem.views, "The pictures have no up, so all flips are used.")
            parts: Parts = {
                "Decisions": Section("What was decided", [*self.call.decisions.lines(), views]),
                "The audit": self.report,
                "The score against time": overview.progress_plot(trials, entry, self.journal),
                "The trials": Section("What the entry was chosen from", [chosen, trials]),
            }
            write_page(entry.member, out / REPORT, self.call.train, parts)
            files.append(REPORT)
        say(f"The entry is '{entry.member.name}': {scored(entry.member)}. {chosen}")
        say("\n".join([f"'{out}' has {some(files)}.", *self.caveats]))
        return entry.member
