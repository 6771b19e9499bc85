"""`baseline`'s folder. Each trial has a folder of its own in it, and `baseline.json` has notes on them."""

import hashlib
import itertools
import re
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import pandas as pd

from kitlib._errors import KitError, setting
from kitlib._files import explaining_write_errors, file_checksum, read_json, write_bytes, write_json
from kitlib.config.config import Config
from kitlib.data.records.records import Records, stored_images
from kitlib.data.tables.storing import load_table, table_bytes
from kitlib.data.tables.table import FOLD, Table, task_of
from kitlib.entry import choices
from kitlib.entry.trials import Problem, Result, Timing, Trial
from kitlib.hardware import machine
from kitlib.hardware.devices import current, device_kind
from kitlib.hardware.hosts import say
from kitlib.inputs.ancestry import conflicting_ids
from kitlib.members import saving
from kitlib.members.base import Member
from kitlib.members.fold_models import FoldModels
from kitlib.members.submission import write_submission
from kitlib.runs.loading import holds_member, open_member
from kitlib.runs.probing.probe import Probe, estimator_of
from kitlib.store.released import config_text
from kitlib.tasks.metrics import Metric

_VERSION = 2
_NOTES = "baseline.json"
REPORT = "report.html"
ENTRY = "entry"
SUBMISSION = "submission.csv"
TRIALS = "trials.csv"


@dataclass
class Note:
    """What a trial's own folder does not say.

    Attributes:
        pictures: A digest of the pictures that it saw.
        folds: Those that it was last asked for.
        seconds: What it has taken, and `ended` when that was, in the seconds of all calls together.
        timing: As measured on `machine`.
    """

    why: str
    pictures: str
    folds: list[int]
    seconds: float = 0
    ended: float = 0
    machine: str = ""
    timing: list[float] | None = None

    def trial_of(self, member: FoldModels, problem: Problem, settings: dict[str, Any]) -> Trial | None:
        """With the user's functions in place of their stored names. None if its settings are other ones."""
        stored = member.config
        first = next((c for c in problem.firsts if stored.replace(backbone=c.backbone) == stored), None)
        if first is None:
            return None
        config = stored.replace(backbone=first.backbone, **settings)
        if config != stored or stored.train_target != first.train_target:
            return None
        if isinstance(member, Probe):
            return Trial(config, problem.folds, self.why, estimator=estimator_of(member))
        start = Path(str(stored.weights)).name
        return Trial(config.replace(weights=first.weights), tuple(self.folds), self.why, start)


class Journal:
    """It refuses a folder of other data as it opens it, and overwrites nothing that it could not make again.

    Attributes:
        notes: By the names of the trials' folders.
        entries: The time and the score of each entry so far.
        ended_call: The hours and the backbones of the last call, if that came to its end.
        has_own_entry: Whether the entry that is there comes from the trials that this call goes on with.
    """

    def __init__(self, out: Path, train: Records, test: Records | None, metric: Metric) -> None:
        self.out = out.absolute()
        self._began = time.monotonic()
        self._sets = {"train": train} if test is None else {"train": train, "test": test}
        files = {name: self._table_file(name) for name in self._sets}
        self._stored = {name: load_table(file) for name, file in files.items() if file.is_file()}
        self._refuse_other_data(metric)
        self._pictures = _digest(self._checksums(name) for name in self._sets)
        self._machine = f"{current().replicas} × {device_kind(current())}, {machine.cores()} cores"
        self.notes: dict[str, Note] = {}
        self.entries: list[tuple[float, float]] = []
        self.ended_call: list[Any] | None = None
        self._published: str | None = None
        self._combined: list[str] = []  # The trials that there were when the entry was made.
        if (out / _NOTES).is_file():
            read_json(out / _NOTES, "baseline", _VERSION, self._parse)
        self._before = max((note.ended for note in self.notes.values()), default=0)
        self.has_own_entry = self._published == self._digest_of_entry()

    @property
    def earlier_folds(self) -> pd.Series | None:
        """By id, if the last call had these rows."""
        stored = self._stored.get("train")
        if stored is None or set(stored.ids) != set(self._sets["train"].ids):
            return None
        return pd.Series(stored.frame[FOLD].to_numpy(), stored.ids)

    @property
    def seconds(self) -> float:
        """Of all calls together."""
        return self._before + time.monotonic() - self._began

    def earlier_trials(self) -> Iterator[tuple[FoldModels, Note]]:
        """Those that saw these pictures, in their order."""
        for name, note in list(self.notes.items()):
            if note.pictures == self._pictures and holds_member(self.out / name):
                try:
                    member = open_member(self.out / name, for_scores=True)
                except KitError as error:
                    say(f"{name} is left out. {error}")
                    continue
                if isinstance(member, FoldModels):
                    yield member, note

    def timing_of(self, note: Note) -> Timing | None:
        return Timing(*note.timing) if note.timing and note.machine == self._machine else None

    def use_folds_of(self, train: Records) -> None:
        """The same records, whose folds were made after the journal was opened."""
        self._sets["train"] = train

    def go_on_with(self, names: set[str]) -> None:
        """With these earlier trials. If the entry was chosen among others too, it is kept."""
        if not names.issuperset(self._combined):
            self.has_own_entry = False
            self.entries = []
            self.ended_call = None
            self._before = max((self.notes[name].ended for name in names), default=0)

    def begin(self, trial: Trial, results: list[Result]) -> Path:
        """The folder of the trial's recipe. A new recipe gets a name that no other has."""
        known = [result.name for result in results if result.trial.recipe == trial.recipe]
        name = known[0] if known else self._free_name(trial, {result.name for result in results})
        if not known:
            self.notes.pop(name, None)
        note = self.notes.setdefault(name, Note(trial.why, self._pictures, []))
        note.folds = list(trial.folds)
        self.ended_call = None
        self.write()
        return self.out / name

    def end(self, name: str, seconds: float, timing: Timing | None) -> Note:
        note = self.notes[name]
        note.seconds += seconds
        note.ended = self.seconds
        if timing:
            note.machine = self._machine
            note.timing = list(timing)
        self.write()
        return note

    def publish(self, entry: Member, score: float, trials: list[str], sample: Any) -> None:
        if not self.has_own_entry:
            self._set_aside()
            self.has_own_entry = True
        if sample is not None:
            write_submission(entry, sample, self.out / SUBMISSION)
        for name, records in self._sets.items():
            if name not in self._stored or not same_rows(self._stored[name], records.table):
                write_bytes(self._table_file(name), table_bytes(records.table))
                self._stored[name] = records.table
        entry.save(self.out / ENTRY)
        self._published = self._digest_of_entry()
        self._combined = trials
        if not self.entries or self.entries[-1][1] != score:
            self.entries.append((self.seconds, score))
        self.write()

    def write(self) -> None:
        content = {
            "trials": {name: asdict(note) for name, note in self.notes.items()},
            "entries": self.entries,
            "published": self._published,
            "combined": self._combined,
            "ended_call": self.ended_call,
        }
        write_json(self.out / _NOTES, "baseline", _VERSION, content)

    def _parse(self, stored: dict[str, Any]) -> None:
        if stored["version"] == 1:
            self.notes = self._notes_of_version_1(stored)
            return
        self.notes = {name: Note(**note) for name, note in stored["trials"].items()}
        self.entries = [(seconds, score) for seconds, score in stored["entries"]]
        self.ended_call = stored["ended_call"]
        self._published = stored["published"]
        self._combined = stored["combined"]

    def _notes_of_version_1(self, stored: dict[str, Any]) -> dict[str, Note]:
        """Its key is a digest of the first probe's config, the stored tables and the pictures."""
        names = [_probe_name(stage["size"], stage["tta"]) for stage in stored["finished"]]
        probes = [open_member(self.out / name, for_scores=True) for name in names[:1] if self._holds(name)]
        if not probes or not isinstance(probes[0], Probe) or self._stored.keys() != self._sets.keys():
            return {}
        first = probes[0].config
        shape = stored_images(self._sets["train"]).preprocessing.shape
        data = [self._table_file(name).read_bytes() + self._checksums(name) for name in self._sets]
        usual = first.replace(size=choices.sizes_for(first.backbone, shape)[0])
        keys = [_digest([config_text(config).encode(), *data]) for config in (first, usual)]
        pictures = self._pictures if stored["key"] in keys else ""
        folds = {name: list[int]() for name in names}
        if stored["tuning"]:
            folds["fine_tuned"] = stored["tuning"]["folds"]
        return {name: Note("a stage of an earlier release", pictures, asked) for name, asked in folds.items()}

    def _refuse_other_data(self, metric: Metric) -> None:
        for name, stored in self._stored.items() if (self.out / ENTRY).exists() else ():
            if not _same_ids_and_labels(choices.as_grades(stored, metric), self._sets[name].table):
                raise KitError(
                    f"'{self.out}' holds an entry that was made from other {name} rows or labels. Choose "
                    f"another {setting('out')}, or delete that folder."
                )

    def _set_aside(self) -> None:
        """An entry that the user made, or that is of trials which this call cannot use."""
        files = [self.out / name for name in (ENTRY, SUBMISSION, REPORT, TRIALS)]
        if not any(file.exists() for file in files):
            return
        folders = (self.out / f"earlier_{number}" for number in itertools.count(1))
        aside = next(folder for folder in folders if not folder.exists())
        with explaining_write_errors(aside):
            aside.mkdir()
            for file in filter(Path.exists, files):
                file.rename(aside / file.name)
        say(f"The entry that was there does not come from these trials, so it was moved to '{aside}'.")

    def _free_name(self, trial: Trial, in_use: set[str]) -> str:
        """A probe that was killed left only features, which do no harm to the next of that name."""
        stem = _probe_name(trial.config.size, trial.config.tta) if trial.is_probe else "fine_tuned"
        if trial.estimator:
            stem = stem.replace("probe", trial.estimator)
        numbered = (f"{stem}_{number}" for number in itertools.count(2))
        names = [stem, f"{stem}_{_short_name(trial.config)}"] if trial.is_probe else [stem]
        free = (name for name in itertools.chain(names, numbered) if name not in in_use)
        return next(name for name in free if not self._holds(name))

    def _holds(self, name: str) -> bool:
        return holds_member(self.out / name)

    def _table_file(self, name: str) -> Path:
        return self.out / f"{name}_table.json"

    def _checksums(self, name: str) -> bytes:
        return stored_images(self._sets[name]).checksums.tobytes()

    def _digest_of_entry(self) -> str:
        files = (self.out / ENTRY / saving.MANIFEST, self.out / SUBMISSION)
        return " ".join(file_checksum(file) for file in files if file.is_file())


def same_rows(stored: Table, table: Table) -> bool:
    roles = [field.name for field in fields(Table) if field.name not in ("frame", "layout")]
    same_roles = all(getattr(stored, role) == getattr(table, role) for role in roles)
    return same_roles and stored.frame.to_csv(index=False) == table.frame.to_csv(index=False)


def _same_ids_and_labels(stored: Table, table: Table) -> bool:
    if set(stored.ids) != set(table.ids):
        return False
    if stored.task is None or table.task is None:
        return True
    return task_of(stored) == task_of(table) and not len(conflicting_ids(stored, table))


def _digest(parts: Any) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def _probe_name(size: Any, views: int) -> str:
    sides = size if isinstance(size, int) else "x".join(map(str, size))
    return f"probe_{sides}px" + (f"_{views}views" if views > 1 else "")


def _short_name(config: Config) -> str:
    """As "dinov2_base" for "transformers:facebook/dinov2-base"."""
    last = re.split(r"[:/]", choices.name_of(config.backbone).rstrip("/"))[-1]
    return re.sub(r"[^a-z0-9]+", "_", last.partition(".")[0].lower()).strip("_")[:40]
