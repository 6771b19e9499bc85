"""`recipe.py`: the entry as a program for the user to fork, from the tables to the submission."""

import hashlib
import itertools
import json
import os
import warnings
from contextlib import suppress
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from kitlib._errors import KitError
from kitlib._files import write_bytes
from kitlib._functions import function_name
from kitlib.config.augment import Augment
from kitlib.config.config import Config
from kitlib.data.records.records import Records
from kitlib.data.tables.reading import read_table
from kitlib.data.tables.table import Table, label_matrix, task_of
from kitlib.entry.combining import Entry
from kitlib.entry.journal import ENTRY, SUBMISSION
from kitlib.entry.trials import Result
from kitlib.tasks.metrics import Metric

SCRIPT = "recipe.py"
_NEWER_SCRIPT = "recipe_new.py"
_SIGNATURE = b"\n# If you edit this file, baseline leaves it alone. Its checksum was "
_HEADER = '''"""The calls behind this entry, for you to edit and run. Kept features are used again."""

import dataclasses
from pathlib import Path

import kitlib as kit

here = Path(__file__).parent
NAME = "mine"  # It starts the name of each model's folder. Take another for each new recipe.
members = {}
'''


class Script:
    def __init__(self, out: Path, train: Records, test: Records | None, sample: Any) -> None:
        self._out = out
        self._sets = {"train": train} if test is None else {"train": train, "test": test}
        self._sample = sample

    def write(self, entry: Entry, results: list[Result], all_folds: tuple[int, ...]) -> None:
        """`results` come best first. It goes beside the file that is there, if the user has edited that."""
        tunings = [result for result in results if not result.trial.is_probe]
        wanted = [result for result in tunings if result.name in entry.weights] or tunings[:1]
        needed = {*entry.weights, *(result.trial.start for result in wanted)}
        wanted[:0] = [result for result in results if result.trial.is_probe and result.name in needed]
        lines = [*self._opening]
        for result in wanted:
            if not result.trial.is_probe and result.name not in entry.weights:
                lines.append("# The best fine-tuning recipe that was found. It did not improve the entry.")
            lines += self._trial_lines(result, all_folds)
        lines += [*entry.calls, "print(entry)", f"entry.save(here / {ENTRY!r})", *self._closing]

        file = self._out / SCRIPT
        if _is_edited(file):
            names = itertools.chain([_NEWER_SCRIPT], (f"recipe_new_{n}.py" for n in itertools.count(2)))
            file = next(self._out / name for name in names if not _is_edited(self._out / name))
        write_bytes(file, _signed("\n".join([*lines, ""]).encode()))

    @cached_property
    def _opening(self) -> list[str]:
        lines = [_HEADER]
        for name, records in self._sets.items():
            lines += self._table_lines(name, records.table)
            files = "".join(f"    {self._path(file)},\n" for file in records.files)
            lines += [f"files = [\n{files}]", f"{name} = kit.open_records(files, table)\n"]
        lines.append("# For larger pictures than these records hold, use kit.write_records.\n")
        return lines

    @cached_property
    def _closing(self) -> list[str]:
        sample = self._sample
        if sample is None:
            return []
        if isinstance(sample, pd.DataFrame):
            sample = self._kept("sample", sample)
        return [f"kit.write_submission(entry, {self._path(sample)}, here / {SUBMISSION!r})"]

    def _table_lines(self, name: str, table: Table) -> list[str]:
        """It is read from a CSV file that the user can edit, unless that would change a cell or a class."""
        frame, roles = _as_typed(table)
        file = self._kept(f"recipe_{name}", frame)
        with suppress(KitError), warnings.catch_warnings(action="ignore"):
            if _reads_alike(read_table(file, **roles), table):
                arguments = "".join(f"    {role}={_code(value)},\n" for role, value in roles.items())
                lines = [f"table = kit.read_table(\n    {self._path(file)},\n{arguments})"]
                if table.layout:
                    lines.append("# How the folder was read, for `python -m kitlib predict`.")
                    lines.append(f"table = dataclasses.replace(table, layout={_code(dict(table.layout))})")
                return lines
        return [f"table = here / '{name}_table.json'"]

    def _trial_lines(self, result: Result, all_folds: tuple[int, ...]) -> list[str]:
        trial = result.trial
        settings = {field.name: getattr(trial.config, field.name) for field in fields(Config)}
        changed = {name: _code(value) for name, value in settings.items() if value != getattr(Config, name)}
        arguments = f'config, {", ".join(self._sets)}, out=here / f"{{NAME}}_{result.name}"'
        estimator = f", estimator={trial.estimator!r}" if trial.estimator else ""
        call = f"kit.probe({arguments}{estimator})"
        if not trial.is_probe:
            changed["weights"] = f"members[{trial.start!r}]"
            folds = "" if result.folds == all_folds else f", folds={list(result.folds)}"
            call = f"kit.cross_validate({arguments}{folds})"
        config = "".join(f"    {name}={text},\n" for name, text in changed.items())
        return [f"config = kit.Config(\n{config})", f"members[{result.name!r}] = {call}\n"]

    def _kept(self, stem: str, frame: pd.DataFrame) -> Path:
        """A CSV file of the frame. One that holds anything else stays, since the user may have edited it."""
        content = frame.to_csv(index=False, lineterminator="\n").encode()
        files = (self._out / f"{stem}{f'_{n}' if n > 1 else ''}.csv" for n in itertools.count(1))
        file = next(file for file in files if not file.exists() or file.read_bytes() == content)
        write_bytes(file, content)
        return file

    def _path(self, path: str | os.PathLike) -> str:
        return f"here / {os.path.relpath(Path(path).expanduser().resolve(), self._out.resolve())!r}"


def _as_typed(table: Table) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The cells with the labels' own names, and the arguments with which `read_table` reads them."""
    names = ("id", "target", "group", "case", "slot", "weight", "separator", "task")
    roles = {name: getattr(table, name) for name in names if getattr(table, name) is not None}
    frame = table.frame
    if isinstance(table.target, tuple):
        roles["target"] = list(table.target)
    elif table.task == "binary" and table.classes != ("0", "1"):
        frame = frame.assign(**{str(table.target): frame[table.target].map(dict(enumerate(table.classes)))})
        roles["positive"] = table.classes[1]
    elif table.task in ("multiclass", "ordinal", "multilabel"):
        roles["classes"] = list(table.classes)
    return frame, roles


def _reads_alike(read: Table, table: Table) -> bool:
    is_labelled = table.target is not None
    if is_labelled and (task_of(read) != task_of(table) or (label_matrix(read) != label_matrix(table)).any()):
        return False
    return read.frame.to_csv(index=False) == table.frame.to_csv(index=False)


def _is_edited(file: Path) -> bool:
    return file.is_file() and (found := file.read_bytes()) != _signed(found.rpartition(_SIGNATURE)[0])


def _signed(script: bytes) -> bytes:
    return script + _SIGNATURE + hashlib.sha256(script).hexdigest()[:16].encode() + b"\n"


def _code(value: Any) -> str:
    """The user's own function goes by its name, for them to define or import."""
    if isinstance(value, Metric):
        return f"kit.Metric({value.name}, higher_is_better={value.higher_is_better})"
    if isinstance(value, Augment):
        return f"kit.{value!r}"
    # Through JSON, since NumPy's strings and numbers show themselves as calls.
    return function_name(value) if callable(value) else repr(json.loads(json.dumps(value)))
