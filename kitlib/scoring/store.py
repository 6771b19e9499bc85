"""Saving blends and stacks, and finding their runs again on another machine."""

import hashlib
import io
import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some
from kitlib._files import PathLike, atomic, explaining_write_errors, read_json, write_json
from kitlib.data.table import prediction_columns
from kitlib.data.table_store import load_table, save_table
from kitlib.scoring.blend import Blend
from kitlib.scoring.combined import Combined
from kitlib.scoring.members import Model, digest, is_model
from kitlib.scoring.stack import Stack

MANIFEST = "blend.json"
_VERSION = 1
_DATA_FILE = re.compile(r"(table|arrays)-[0-9a-f]{16}\.(json|npz)")

Runs = PathLike | Model | Iterable[PathLike | Model] | Mapping[str, PathLike | Model]


def save_ensemble(ensemble: Combined, folder: Path) -> Path:
    """Data files are named by their content and the manifest comes last, so a failed save loses nothing."""
    files: set[str] = set()
    write_json(folder / MANIFEST, "blend", _VERSION, _describe(ensemble, folder, files))
    with explaining_write_errors(folder):
        for path in folder.iterdir():
            if _DATA_FILE.fullmatch(path.name) and path.name not in files:
                path.unlink()
    return folder


def load_ensemble(
    folder: PathLike, load_run: Callable[[Path], Model], *, runs: Runs | None = None
) -> Blend | Stack:
    """Load what `.save` stored. `runs` says where its runs are now: runs, their folders, or folders of them.

    A run is recognised by its out-of-fold predictions, so its name and its place in `runs` do not matter.
    """
    folder = Path(folder)
    if not (folder / MANIFEST).is_file():
        raise KitError(
            f"'{folder}' has no {MANIFEST}. Pass the folder that a blend's or a stack's .save wrote."
        )
    document = read_json(folder / MANIFEST, "blend", _VERSION)
    try:
        return _restore(document, folder, _RunFinder(folder, load_run, runs))
    except (KeyError, TypeError) as error:
        raise KitError(f"'{folder / MANIFEST}' is damaged ({error!r}). Save the blend again.") from error


def _describe(ensemble: Combined, folder: Path, files: set[str]) -> dict[str, Any]:
    values, arrays = ensemble._state()
    arrays["held_out"] = ensemble._held_out
    if (test := ensemble.test) is not None:
        arrays["test_ids"], arrays["test"] = test.iloc[:, 0].to_numpy(dtype=str), test.iloc[:, 1:].to_numpy()
    buffer, incoming = io.BytesIO(), folder / ".incoming"
    np.savez_compressed(buffer, **arrays)  # type: ignore[arg-type]
    save_table(ensemble.table, incoming)
    table = incoming.read_bytes()
    incoming.unlink()
    own = {
        "table": _file_name("table", table, "json"),
        "arrays": _file_name("arrays", buffer.getvalue(), "npz"),
    }
    for name, content in zip(own.values(), (table, buffer.getvalue()), strict=True):
        with atomic(folder / name) as partial:
            partial.write_bytes(content)
        files.add(name)
    return {
        "kind": ensemble.name,
        "metric": ensemble.metric,
        "method": ensemble.method,
        **own,
        **values,
        "scores": ensemble.scores.to_dict("list"),
        "test_id": None if test is None else test.columns[0],
        "notes": ensemble._notes,
        "caveats": ensemble.caveats,
        "members": {name: _refer_to(model, folder, files) for name, model in ensemble._models.items()},
    }


def _refer_to(model: Any, folder: Path, files: set[str]) -> dict[str, Any]:
    if model is None:
        return {"kind": "files"}
    if isinstance(model, Combined):
        return _describe(model, folder, files)
    path = Path(model.path).resolve()
    return {
        "kind": "run",
        "digest": digest(model),
        "paths": [os.path.relpath(path, folder.resolve()), str(path)],
    }


def _file_name(role: str, content: bytes, extension: str) -> str:
    return f"{role}-{hashlib.sha256(content).hexdigest()[:16]}.{extension}"


def _checked(path: Path) -> Path:
    role, extension = path.name.partition("-")[0], path.suffix[1:]
    if not path.is_file() or _file_name(role, path.read_bytes(), extension) != path.name:
        raise KitError(
            f"'{path}' is missing or damaged. Copy the whole folder again, or save the blend again."
        )
    return path


def _restore(saved: dict[str, Any], folder: Path, finder: "_RunFinder") -> Blend | Stack:
    table = load_table(_checked(folder / saved["table"]))
    with np.load(_checked(folder / saved["arrays"]), allow_pickle=False) as stored:
        arrays = dict(stored)
    test = None
    if "test" in arrays:
        test = pd.DataFrame(arrays["test"], columns=prediction_columns(table))
        test.insert(0, saved["test_id"], arrays["test_ids"].tolist())
    models: dict[str, Model | None] = {}
    for name, member in saved["members"].items():
        if member["kind"] == "run":
            models[name] = finder.find(name, member["digest"], member["paths"])
        else:
            models[name] = None if member["kind"] == "files" else _restore(member, folder, finder)
    kinds: dict[str, type[Blend] | type[Stack]] = {Blend.name: Blend, Stack.name: Stack}
    return kinds[saved["kind"]]._restore(
        saved,
        arrays,
        table=table,
        metric=saved["metric"],
        method=saved["method"],
        scores=pd.DataFrame(saved["scores"]),
        test=test,
        caveats=tuple(saved["caveats"]),
        _held_out=arrays["held_out"],
        _models=models,
        _notes=tuple(saved["notes"]),
    )


class _RunFinder:
    def __init__(self, folder: Path, load_run: Callable[[Path], Model], runs: Any) -> None:
        self.folder, self.load_run = folder, load_run
        if isinstance(runs, Mapping):
            runs = runs.values()
        elif runs is not None and (isinstance(runs, str) or not isinstance(runs, Iterable)):
            runs = [runs]
        self.hints = [] if runs is None else list(runs)
        if wrong := [one for one in self.hints if not (is_model(one) or isinstance(one, str | os.PathLike))]:
            raise KitError(f"runs= takes runs and folders, not a {type(wrong[0]).__name__}.")
        self.found: dict[str, Model] = {}
        self.seen: dict[str, str] = {}

    def find(self, name: str, wanted: str, paths: list[str]) -> Model:
        # Where it was relative to the blend, where it was, and beside the blend.
        places = [self.folder.resolve() / path for path in [*paths, f"../{Path(paths[-1]).name}"]]
        for candidate in [*self.hinted, *(Path(os.path.normpath(place)) for place in places)]:
            if wanted not in self.found:
                self.inspect(candidate)
        if wanted in self.found:
            return self.found[wanted]
        tried = some((f"'{place}' {outcome}" for place, outcome in self.seen.items()), 8)
        raise KitError(
            f"The run '{name}' that '{self.folder}' needs was not found: {tried}. Attach it, and say "
            "where it is with runs=[<its folder>]. If it was trained again, make the blend again."
        )

    @cached_property
    def hinted(self) -> list[Any]:
        candidates = []
        for hint in self.hints:
            # One level only: Kaggle's inputs are on a slow network disk.
            inside = [] if is_model(hint) else sorted(Path(hint).glob("*/run.json"))
            candidates += [file.parent for file in inside] or [hint]
        return candidates

    def inspect(self, candidate: Any) -> None:
        place = str(candidate.path if is_model(candidate) else candidate)
        if place in self.seen:
            return
        if not is_model(candidate) and not (Path(place) / "run.json").is_file():
            self.seen[place] = "holds no run"
            return
        try:
            run = candidate if is_model(candidate) else self.load_run(Path(place))
            self.found.setdefault(digest(run), run)
            self.seen[place] = "is a different run"
        except KitError as error:
            self.seen[place] = f"cannot be used ({error})"
