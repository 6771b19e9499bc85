"""Finding the records, folds and runs that earlier notebooks left, here or in attached outputs.

The work on one data set is a folder of choices.json, folds.json, records/<size>/{train,test}, runs/<name> and
first_entry.
"""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib._errors import KitError, warn
from kitlib._files import read_json, write_json
from kitlib.config.catalog import as_shape
from kitlib.config.config import Size
from kitlib.data.ids import bare_ids
from kitlib.data.records.index import MANIFEST, UNFINISHED, RecordIndex, has_manifest
from kitlib.data.records.opening import open_any
from kitlib.data.records.records import stored_images
from kitlib.data.tables.table import FOLD, Table, fold_numbers
from kitlib.entry.journal import ENTRY
from kitlib.members.base import Member, without_test
from kitlib.members.pool import line_up
from kitlib.members.saving import kind_in
from kitlib.notebook.layouts import record_files, record_places
from kitlib.notebook.places import subfolders
from kitlib.runs.collection import merge_runs
from kitlib.runs.loading import holds_member, load_blend, open_member
from kitlib.runs.probing.probe import Probe
from kitlib.runs.run import Run, why_incomplete
from kitlib.store.folder import RunFolder

FOLDS = "folds.json"
CHOICES = "choices.json"
BASELINE = "first_entry"
PACKED = "member"  # In what `Workspace.pack` gathers.
_VERSION = 1


@dataclass(frozen=True)
class RecordPair:
    """A training and a test set of one size, each as `open_records` takes it."""

    folder: Path
    size: Size
    train: Path | list[Path]
    test: Path | list[Path]

    @property
    def shape(self) -> tuple[int, int]:
        return as_shape(self.size)


def find_records(bases: Sequence[Path], test: Table) -> list[RecordPair]:
    """The kit's own and public records that hold images of `test`, in the order of `bases`."""
    wanted = set(bare_ids(test.ids))
    found = []
    for base in bases:
        inside = (*subfolders(base / "records"), *subfolders(base))
        sized = (folder for folder in inside if re.fullmatch(r"\d+(x\d+)?", folder.name))
        for folder in (*sized, *record_places(base)):
            try:
                pair, ids = _peek(folder)
            except KitError as error:
                warn(f"The records in '{folder}' are not used. {error}")
                continue
            if pair and not wanted.isdisjoint(bare_ids(ids)):
                found.append(pair)
    return found


def _peek(folder: Path) -> tuple[RecordPair | None, list[str]]:
    """The pair in this folder, if there is one, and some of its test ids."""
    train = folder / "train"
    test = folder / "test"
    if all(has_manifest(part) and not os.path.exists(part / UNFINISHED) for part in (train, test)):
        manifest = RecordIndex.load(test / MANIFEST)
        ids = [id for shard in manifest.shards for id in shard.ids]
        return RecordPair(folder, manifest.preprocessing.size, train, test), ids
    train_files, test_files = (record_files(folder, part) for part in ("train", "test"))
    if train_files and test_files:
        first = open_any(test_files[0], None, guess=True)
        size = stored_images(first).preprocessing.size
        return RecordPair(folder, size, train_files, test_files), list(first.ids)
    return None, []


@dataclass(frozen=True)
class Choices:
    """What an earlier notebook was told: where the data of this `name` is, its layout, and its records."""

    name: str
    data: str
    layout: dict[str, Any]
    records: dict[str, Any]

    def save(self, folder: Path) -> None:
        plain = json.loads(json.dumps(vars(self), default=_as_json))
        write_json(folder / CHOICES, "choices", _VERSION, plain)


def find_choices(roots: Sequence[Path]) -> list[tuple[Choices, Path]]:
    """Those in these work folders or parts of one. Within each, the latest come first."""
    files = []
    for root in roots:
        found = (place / CHOICES for place in (root, *subfolders(root)[:20]))
        files += sorted(filter(os.path.isfile, found), key=os.path.getmtime, reverse=True)

    def parse(stored: dict[str, Any]) -> Choices:
        return Choices(stored["name"], stored["data"], dict(stored["layout"]), dict(stored["records"]))

    remedy = "Delete it, or run notebook 02 again."
    return [(read_json(file, "choices", _VERSION, parse, remedy), file) for file in files]


def _as_json(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else np.asarray(value).tolist()


def save_folds(table: Table, folder: Path) -> None:
    folds = dict(zip(table.ids, fold_numbers(table).tolist(), strict=True))
    write_json(folder / FOLDS, "folds", _VERSION, {"roles": _roles(table), "folds": folds})


def with_saved_folds(table: Table, bases: Sequence[Path]) -> tuple[Table, Path] | None:
    """The table with the first saved folds that cover it, and their file."""
    found = []
    for file in (base / FOLDS for base in bases):
        if not os.path.isfile(file):
            continue
        roles, by_id = read_json(file, "folds", _VERSION, itemgetter("roles", "folds"))
        folds = pd.Series(table.ids).map(by_id if roles == _roles(table) else {})
        if folds.notna().all():
            found.append((folds.astype("int64").to_numpy(), file))
        elif folds.notna().any():
            warn(f"The folds in '{file}' lack {folds.isna().sum():,} rows of the table, and are not used.")
    if not found:
        return None
    (folds, file), *others = found
    for other, other_file in others:
        if (other != folds).any():
            warn(f"The folds in '{other_file}' differ from those in '{file}', and are not used.")
    return replace(table, frame=table.frame.assign(**{FOLD: folds})), file


def _roles(table: Table) -> list[object]:
    target = list(table.target) if isinstance(table.target, tuple) else table.target
    return [table.id, target, table.group, *filter(None, [table.case])]


def run_folders(bases: Sequence[Path]) -> list[Path]:
    """A run that was published by itself is an input of its own."""
    return [folder for folder in member_folders(bases) if RunFolder(folder).exists]


def member_folders(bases: Sequence[Path]) -> list[Path]:
    """Of runs, probes and saved members."""
    places = (folder for base in bases for folder in (*subfolders(base / "runs"), base))
    packed = (base / PACKED for base in bases)
    return list(filter(holds_member, [*places, *packed]))


def complete_members(folders: Sequence[Path], out: Path, *, named: bool) -> list[Member]:
    """Each once, with a run's parts merged under `out`. Says why any other is left out.

    Those that have no score count only where the user has `named` them, or where there are no others.
    """
    parts_of: dict[tuple[str, str], list[Run]] = {}
    saved: dict[tuple[str, str], Member] = {}
    for folder in folders:
        if RunFolder(folder).exists:
            part = Run(folder)
            parts_of.setdefault((part.name, part.config.to_json()), []).append(part)
        elif named or folder.name == PACKED or kind_in(folder) in (Run.kind, Probe.kind):
            try:
                member = open_member(folder)
            except KitError as error:
                print(f"Left out: {error}")
            else:
                saved.setdefault((member.name, member.checksum), member)
    runs = [_whole_run(parts, out / name) for (name, _), parts in parts_of.items()]
    known = {(run.name, run.checksum) for run in runs}
    members: list[Member] = []
    for member in (*runs, *(member for key, member in saved.items() if key not in known)):
        if isinstance(member, Run) and not member.complete:
            print(f"Left out: {why_incomplete(member)}")
        else:
            members.append(member)
    scored = [member for member in members if member.has_score]
    if named or not scored:
        return members
    for member in members:
        if not member.has_score:
            print(
                f"Left out: '{member.name}' is a fit on all rows, with no score. To use it, name it in RUNS."
            )
    return scored


def _whole_run(parts: list[Run], out: Path) -> Run:
    run = next((part for part in parts if part.complete), parts[0])
    if run.complete or len(parts) == 1:
        return run
    try:
        return merge_runs([part for part in parts if part.path != out], out)
    except KitError as error:
        warn(f"The parts of '{run.name}' could not be merged. {error}")
        return run


def entry_folders(bases: Sequence[Path]) -> list[Path]:
    """What `baseline` saved: from notebook 03, or in the command's `out`, which may be an input itself."""
    outs = (folder for base in bases for folder in (base / BASELINE, base, *subfolders(base)[:20]))
    return list(dict.fromkeys(out / ENTRY for out in outs if holds_member(out / ENTRY)))


def find_entry(bases: Sequence[Path], train: Table | None, beside: Member | None) -> Member | None:
    """The first that was trained on this table, and can be scored `beside` this member."""
    for folder in entry_folders(bases):
        try:
            entry = load_blend(folder)
            line_up([entry, *filter(None, [beside])], train)
        except KitError as error:
            print(f"Left out: the entry in '{folder}'. {error}")
        else:
            return entry
    return None


def predicts(predictions: pd.DataFrame, test: Table) -> bool:
    return set(bare_ids(predictions.iloc[:, 0])) == set(bare_ids(test.frame[test.case or test.id]))


def for_test(member: Member, test: Table) -> Member:
    """A code competition swaps the test set, and a stack must not line up the stub's rows with it."""
    stored = member.test
    return member if stored is None or predicts(stored, test) else without_test(member)
