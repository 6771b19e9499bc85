"""The stages of `baseline`. Each is a public call, made only if it is expected to end in time."""

import time
from dataclasses import dataclass, field

from kitlib._errors import KitError, setting
from kitlib.config.config import Config
from kitlib.data.records.records import Records, stored_images
from kitlib.data.tables.table import FOLD
from kitlib.entry import choices
from kitlib.entry.combining import Entry, finished, helps, joined, of_probes, scored
from kitlib.entry.journal import FINE_TUNED, Journal, name_of
from kitlib.hardware import machine
from kitlib.hardware.clock import duration
from kitlib.hardware.hosts import say
from kitlib.inputs.examples import Examples
from kitlib.members.base import Member
from kitlib.members.combining.caveats import with_caveats
from kitlib.members.saving import kind_in
from kitlib.runs.cross_validation import cross_validate
from kitlib.runs.duration import length_within
from kitlib.runs.loading import load_blend
from kitlib.runs.probing.frozen import TooLittleTime
from kitlib.runs.probing.probe import Probe, probe
from kitlib.runs.run import Run
from kitlib.tasks.metrics import Metric

_FIRST_SHARE = 0.75  # Of the time left, for the first features. The rest is for a fit that is not yet timed.
_SPARE_SECONDS = 5


@dataclass
class Stages:
    train: Records
    test: Records | None
    journal: Journal
    deadline: float
    probes: list[Probe] = field(default_factory=list)
    run: Run | None = None
    entry: Member | None = None
    caveats: list[str] = field(default_factory=list)  # For the entry to carry.
    # By the number of probes: their entry before and after its thresholds.
    _of_probes: dict[int, tuple[Entry, Entry]] = field(default_factory=dict)
    _refused: list[Config] = field(default_factory=list)
    _closing: float = 0.0  # The seconds that a stage needs after its images: a fit, a blend and their files.

    @property
    def left(self) -> float:
        return self.deadline - self._closing - time.monotonic()

    def reopen(self) -> None:
        """What an earlier call finished."""
        for config in self.journal.finished:
            folder = self.journal.out / name_of(config)
            found = load_blend(folder) if kind_in(folder) else None
            # An edited recipe.py leaves another probe there, and a metric's function is not stored.
            is_as_left = isinstance(found, Probe) and found.config == config and self.journal.is_own(found)
            if not isinstance(found, Probe) or not is_as_left or isinstance(config.metric, Metric):
                found = probe(config, self.train, self.test, folder)
            say(f"{found.name}: {scored(found)}, from an earlier call.")
            self.probes.append(found)
        if self.journal.tuning and self.journal.tuning["finished"]:
            self.fine_tune()

    def first_probe(self, config: Config) -> None:
        """At half the size, if there is no time for the usual one."""
        shape = stored_images(self.train).preprocessing.shape
        half = config.replace(size=choices.size_at(config.backbone, shape, 2))
        try:
            self._probe(config, _FIRST_SHARE * self.left)
        except TooLittleTime:
            if half == config:
                raise
            say(f"{name_of(config)} would not end in time.")
            self._probe(half, _FIRST_SHARE * self.left)

    def next_probe(self, options: list[Config], share: float = 1) -> bool:
        """The one that a kill cut short, or else the first that fits into this share of the time left."""
        begun = [config for config in self.journal.begun if config in options]
        for config in [*begun, *options]:
            fits = config in begun or choices.projected(self.probes[-1], config) <= share * self.left
            if fits and config not in self._refused:
                try:
                    self._probe(config, self.left)
                    return True
                except KitError as error:  # The entry so far stands.
                    say(f"{name_of(config)} is left out. {error}")
                    self._refused.append(config)
                    self.journal.end(finished=False)
        return False

    def fine_tune(self) -> bool:
        began = time.monotonic()
        journal = self.journal
        try:
            if self.run or not (journal.tuning or self._plan_tuning()):
                return False
            start = next(made for made in self.probes if made.name == journal.tuning["start"])
            config = choices.tuning_config(start, **journal.tuning["length"])
            hours = max(machine.seconds_used() + self.left, 1) / 3600
            out = journal.out / FINE_TUNED
            folds = journal.tuning["folds"]
            run = cross_validate(config, self.train, self.test, out, folds=folds, hours=hours)
        except KitError as error:
            say(f"Fine-tuning is left out. {error}")
            return False
        if run.has_score:
            self.run = run
            journal.tune(finished=True)
            say(f"{run.name}: {scored(run)}, in {duration(time.monotonic() - began)}.")
        elif 0 < len(done := run.oof[FOLD].unique().tolist()) < len(folds):  # The clock stopped it.
            journal.tune(folds=done)
            return self.fine_tune()
        return self.run is not None

    def publish_the_best(self) -> None:
        """Combine what there is, and put it on disk. A run may have only some folds, so it joins last."""
        began = time.monotonic()
        count = len(self.probes)
        if count not in self._of_probes:
            found = of_probes(self.probes, None if self.test is None else self.test.table)
            self._of_probes[count] = found, finished(found)
        uncut, entry = self._of_probes[count]
        both = joined(uncut, self.run) if self.run else uncut
        if both is not uncut:
            tuned = finished(both)
            entry = tuned if helps(tuned.member, entry.member) else entry
        entry = entry._replace(member=with_caveats(entry.member, self.caveats))
        self.entry = entry.member
        self.journal.publish(entry, self.probes)
        self._closing = 1.5 * self.probes[-1].seconds["fitting"] + 2 * (time.monotonic() - began)
        self._closing += _SPARE_SECONDS

    def _probe(self, config: Config, seconds: float) -> None:
        if seconds <= 0:
            raise TooLittleTime(f"There is too little time for a probe. Raise {setting('hours')}.")
        began = time.monotonic()
        out = self.journal.out / name_of(config)
        self.journal.begin(config)
        found = probe(config, self.train, self.test, out, hours=seconds / 3600)
        self.probes.append(found)
        self.journal.end(finished=True)
        say(f"{found.name}: {scored(found)}, in {duration(time.monotonic() - began)}.")

    def _plan_tuning(self) -> bool:
        """As epochs="auto" would, but for no more than helps."""
        if not (plan := choices.what_to_tune(self.probes, len(self.test or ()), self.left)):
            return False
        start, folds = plan
        config = choices.tuning_config(start)
        examples = Examples(config, self.train)
        config = length_within(config, examples, self.test, folds, self.left, choices.MOST_EPOCHS)
        length = {"epochs": config.epochs, "epoch_size": config.epoch_size}
        self.journal.tune(start=start.name, folds=folds, length=length, finished=False)
        return True
