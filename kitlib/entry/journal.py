"""What `baseline` leaves in its folder: the stages begun, the best entry, and the calls behind it."""

import hashlib
import itertools
import tempfile
from dataclasses import fields
from pathlib import Path
from typing import Any

import pandas as pd

from kitlib._errors import KitError, setting
from kitlib._files import explaining_write_errors, read_json, write_bytes, write_csv, write_json
from kitlib._functions import function_name
from kitlib.config.augment import Augment
from kitlib.config.config import Config
from kitlib.data.records.records import Records, stored_images
from kitlib.data.tables.storing import load_table, save_table
from kitlib.data.tables.table import Table, task_of
from kitlib.entry.combining import Entry
from kitlib.hardware.hosts import say
from kitlib.inputs.ancestry import conflicting_ids
from kitlib.members.submission import write_submission
from kitlib.runs.probing.probe import Probe
from kitlib.runs.run import Run
from kitlib.store.released import config_text
from kitlib.tasks.metrics import Metric

_VERSION = 1
_STAGES = "baseline.json"
SCRIPT = "recipe.py"
_NEWER_SCRIPT = "recipe_new.py"
_SIGNATURE = b"\n# If you edit this file, baseline leaves it alone. Its checksum was "
REPORT = "report.html"
ENTRY = "entry"
SUBMISSION = "submission.csv"
FINE_TUNED = "fine_tuned"
_HEADER = '''"""The calls behind this entry. Edit them and run this file: kept features are used again."""

from pathlib import Path

import kitlib as kit

out = Path({out!r})
'''


def name_of(config: Config) -> str:
    size = config.size if isinstance(config.size, int) else "x".join(map(str, config.size))
    return f"probe_{size}px" + (f"_{config.tta}views" if config.tta > 1 else "")


class Journal:
    """Its `finished` and `begun` probes and its `tuning` are of calls with the same data and first config."""

    def __init__(self, out: Path, first: Config, train: Records, test: Records | None, sample: Any) -> None:
        self.out = out.absolute()
        self._sample = sample
        self._sets = {"train": train} if test is None else {"train": train, "test": test}
        self._refuse_other_data()
        digest = hashlib.sha256(config_text(first).encode())
        tables = {}
        for name, records in self._sets.items():
            file = out / f"{name}_table.json"
            # The same table has other bytes under another pandas, so one that is stored stays.
            if file.is_file() and _same_rows(load_table(file), records.table):
                tables[file] = file.read_bytes()
            else:
                tables[file] = _as_stored(records.table)
            digest.update(tables[file] + stored_images(records).checksums.tobytes())
        self._key = digest.hexdigest()[:16]
        self.finished: list[Config] = []
        self.begun: list[Config] = []
        self.tuning: dict[str, Any] = {}

        def parse(stored: dict[str, Any]) -> None:
            if stored["key"] == self._key:
                self.finished = [first.replace(**stage) for stage in stored["finished"]]
                self.begun = [first.replace(**stage) for stage in stored["begun"]]
                self.tuning = stored["tuning"]
            elif stored["finished"]:
                self._set_aside()

        if (out / _STAGES).is_file():
            read_json(out / _STAGES, "baseline", _VERSION, parse)
        for file, stored_table in tables.items():
            write_bytes(file, stored_table)

    def begin(self, config: Config) -> None:
        self.begun = [config]
        self._write()

    def end(self, *, finished: bool) -> None:
        self.finished += self.begun if finished else []
        self.begun = []
        self._write()

    def tune(self, **facts: Any) -> None:
        self.tuning |= facts
        self._write()

    def publish(self, entry: Entry, probes: list[Probe]) -> None:
        if self._sample is not None:
            write_submission(entry.member, self._sample, self.out / SUBMISSION)
        entry.member.save(self.out / ENTRY)
        self._write_script(self._script(entry, probes))

    def is_own(self, probe: Probe) -> bool:
        """Whether it learnt from these rows. An edited recipe.py can leave one of others in its place."""
        return _same_rows(probe.table, self._sets["train"].table)

    def _refuse_other_data(self) -> None:
        if not (self.out / ENTRY).exists():
            return
        for name, records in self._sets.items():
            file = self.out / f"{name}_table.json"
            if file.is_file() and not _same_ids_and_labels(load_table(file), records.table):
                raise KitError(
                    f"'{self.out}' holds an entry that was made from other {name} rows or labels. Choose "
                    f"another {setting('out')}, or delete that folder."
                )

    def _set_aside(self) -> None:
        """The results of other settings or pictures, whose names this call would use again."""
        folders = (self.out / f"earlier_{number}" for number in itertools.count(1))
        aside = next(folder for folder in folders if not folder.exists())
        names = ("probe_*", "*_table.json", FINE_TUNED, ENTRY, SUBMISSION, SCRIPT, REPORT, _STAGES)
        with explaining_write_errors(aside):
            aside.mkdir()
            for path in [path for name in names for path in self.out.glob(name)]:
                path.rename(aside / path.name)
        say(f"The settings or the pictures have changed, so the earlier results were moved to '{aside}'.")

    def _write_script(self, text: str) -> None:
        """Beside the one that is there, if the user has edited that."""
        file = self.out / SCRIPT
        if file.is_file() and (found := file.read_bytes()) != _signed(found.rpartition(_SIGNATURE)[0]):
            file = self.out / _NEWER_SCRIPT
        write_bytes(file, _signed(text.encode()))

    def _write(self) -> None:
        def listed(configs: list[Config]) -> list[dict[str, object]]:
            return [{"size": config.size, "tta": config.tta} for config in configs]

        stages = {"finished": listed(self.finished), "begun": listed(self.begun)}
        content = {"key": self._key, **stages, "tuning": self.tuning}
        write_json(self.out / _STAGES, "baseline", _VERSION, content)

    def _script(self, entry: Entry, probes: list[Probe]) -> str:
        lines = [_HEADER.format(out=str(self.out))]
        for name, records in self._sets.items():
            files = "".join(f"    {str(Path(file).absolute())!r},\n" for file in records.files)
            lines += [
                f"files = [\n{files}]",
                f"{name} = kit.open_records(files, out / '{name}_table.json')\n",
            ]
        start = self.tuning.get("start")
        tuned = [member for member in entry.used if isinstance(member, Run)]
        sets = ", ".join(self._sets)
        for probe in probes:
            if probe in entry.used or (tuned and probe.name == start):
                lines += _config_lines(probe.config)
                lines.append(f"{probe.name} = kit.probe(config, {sets}, out=out / {probe.name!r})\n")
        for run in tuned:
            lines += _config_lines(run.config, weights=str(start))
            options = f"out=out / {run.name!r}, folds={self.tuning['folds']}, overwrite=True"
            lines.append(f"{run.name} = kit.cross_validate(config, {sets}, {options})\n")
        lines += [*entry.calls, "print(entry)", f"entry.save(out / {ENTRY!r})"]
        sample = self._sample
        if sample is not None:
            if isinstance(sample, pd.DataFrame):
                write_csv(sample, self.out / "sample.csv")
                sample = self.out / "sample.csv"
            place = str(Path(sample).expanduser().absolute())
            lines.append(f"kit.write_submission(entry, {place!r}, out / {SUBMISSION!r})")
        return "\n".join(lines) + "\n"


def _signed(script: bytes) -> bytes:
    return script + _SIGNATURE + hashlib.sha256(script).hexdigest()[:16].encode() + b"\n"


def _as_stored(table: Table) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        save_table(table, file := Path(folder) / "table.json")
        return file.read_bytes()


def _same_ids_and_labels(stored: Table, table: Table) -> bool:
    if set(stored.ids) != set(table.ids):
        return False
    if stored.task is None or table.task is None:
        return True
    return task_of(stored) == task_of(table) and not len(conflicting_ids(stored, table))


def _same_rows(stored: Table, table: Table) -> bool:
    roles = [field.name for field in fields(Table) if field.name not in ("frame", "layout")]
    same_roles = all(getattr(stored, role) == getattr(table, role) for role in roles)
    return same_roles and stored.frame.to_csv(index=False) == table.frame.to_csv(index=False)


def _config_lines(config: Config, **code: str) -> list[str]:
    """The call that makes this config. `code` is written in place of some of its values."""
    settings = {field.name: getattr(config, field.name) for field in fields(Config)}
    changed = {name: _code(value) for name, value in settings.items() if value != getattr(Config, name)}
    return ["config = kit.Config(", *(f"    {name}={text}," for name, text in (changed | code).items()), ")"]


def _code(value: Any) -> str:
    """The user's own function goes by its name, for them to define or import."""
    if isinstance(value, Metric):
        return f"kit.Metric({value.name}, higher_is_better={value.higher_is_better})"
    if isinstance(value, Augment):
        return f"kit.{value!r}"
    return function_name(value) if callable(value) else repr(value)
