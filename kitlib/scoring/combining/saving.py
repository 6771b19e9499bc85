"""The format of a saved blend or stack, and finding its runs again on another machine."""

import hashlib
import io
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib._arguments import local_path
from kitlib._errors import KitError, some
from kitlib._files import PathLike, explaining_write_errors, read_json, write_bytes, write_json
from kitlib.data.tables.storing import load_table, table_bytes
from kitlib.data.tables.table import case_table, fold_numbers
from kitlib.scoring.combining.trees import Features, Trees
from kitlib.scoring.ensemble import ENSEMBLES
from kitlib.scoring.members import Model, digest, is_model
from kitlib.scoring.submission import predictions_frame
from kitlib.tasks.metrics import METRICS, Metric

MANIFEST = "blend.json"
_VERSION = 2
_DATA_FILE = re.compile(r"(table|arrays)-[0-9a-f]{16}\.(json|npz)")

Runs = PathLike | Model | Iterable[PathLike | Model] | Mapping[str, PathLike | Model]


def save(ensemble: Any, folder: Path) -> Path:
    """Data files are named by their content and the manifest comes last, so a failed save loses nothing."""
    files: set[str] = set()
    write_json(folder / MANIFEST, "blend", _VERSION, _describe(ensemble, folder, files))
    with explaining_write_errors(folder):
        for path in folder.iterdir():
            if _DATA_FILE.fullmatch(path.name) and path.name not in files:
                path.unlink()
    return folder


def load(
    folder: Path, kinds: Mapping[str, type], load_run: Callable[[Path], Model], runs: Runs | None
) -> Any:
    """A run is recognised by its out-of-fold predictions, so its name and place in `runs` do not matter."""
    if not (folder / MANIFEST).is_file():
        raise KitError(
            f"'{folder}' has no {MANIFEST}. Pass the folder that a blend's or a stack's .save wrote."
        )
    restore = partial(_restore, folder=folder, kinds=kinds, finder=_RunFinder(folder, load_run, runs))
    return read_json(folder / MANIFEST, "blend", _VERSION, restore, "Save the blend again.")


def _describe(ensemble: Any, folder: Path, files: set[str]) -> dict[str, Any]:
    if ensemble.name == "blend":
        values = {"names": list(ensemble.weights.index), "member_scores": ensemble._member_scores}
        arrays = {"weights": ensemble.weights.to_numpy(), "fold_weights": ensemble.fold_weights.to_numpy()}
    else:  # The trees are fitted again from their inputs, since scikit-learn can only pickle them.
        values = {"features": asdict(ensemble._trees.features), "params": ensemble._trees.params}
        arrays = {"inputs": ensemble._trees.inputs}
    arrays["held_out"] = ensemble._held_out
    if (test := ensemble.test) is not None:
        arrays["test_ids"], arrays["test"] = test.iloc[:, 0].to_numpy(dtype=str), test.iloc[:, 1:].to_numpy()
    np.savez_compressed(buffer := io.BytesIO(), **arrays)
    own = {"table": _store(folder, "table.json", table_bytes(ensemble.table))}
    own["arrays"] = _store(folder, "arrays.npz", buffer.getvalue())
    files.update(own.values())
    return {
        "kind": ensemble.name,
        "metric": ensemble.metric if isinstance(ensemble.metric, str) else ensemble.metric.to_dict(),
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
    if hasattr(model, "_models"):
        return _describe(model, folder, files)
    path = Path(model.path).resolve()
    return {
        "kind": "run",
        "digest": digest(model),
        "paths": [os.path.relpath(path, folder.resolve()), str(path)],
    }


def _store(folder: Path, name: str, content: bytes) -> str:
    write_bytes(folder / (name := name.replace(".", f"-{_hash(content)}.")), content)
    return name


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _checked(path: Path) -> Path:
    if not path.is_file() or _hash(path.read_bytes()) not in path.name:
        raise KitError(
            f"'{path}' is missing or damaged. Copy the whole folder again, or save the blend again."
        )
    return path


def _restore(saved: dict[str, Any], folder: Path, kinds: Mapping[str, type], finder: "_RunFinder") -> Any:
    metric = Metric.from_dict(saved["metric"]) if isinstance(saved["metric"], dict) else saved["metric"]
    if saved["method"] not in ENSEMBLES or not (isinstance(metric, Metric) or metric in METRICS):
        raise ValueError(f"metric {metric!r}, method {saved['method']!r}")
    table = load_table(_checked(folder / saved["table"]))
    with np.load(_checked(folder / saved["arrays"]), allow_pickle=False) as stored:
        arrays = dict(stored)
    test = (
        predictions_frame(table, saved["test_id"], arrays["test_ids"].tolist(), arrays["test"])
        if "test" in arrays
        else None
    )
    models: dict[str, Model | None] = {}
    for name, member in saved["members"].items():
        if member["kind"] == "run":
            models[name] = finder.find(name, member["digest"], member["paths"])
        else:
            models[name] = None if member["kind"] == "files" else _restore(member, folder, kinds, finder)
    own: dict[str, Any]
    if saved["kind"] == "blend":
        own = {
            "weights": pd.Series(arrays["weights"], saved["names"], name="weight"),
            "fold_weights": pd.DataFrame(
                arrays["fold_weights"], saved["names"], np.unique(fold_numbers(table))
            ),
            "_member_scores": saved["member_scores"],
        }
    else:
        own = {
            "_trees": Trees(
                case_table(table), arrays["inputs"], Features(**saved["features"]), saved["params"]
            )
        }
    return kinds[saved["kind"]](
        **own,
        table=table,
        metric=metric,
        method=saved["method"],
        scores=pd.DataFrame(saved["scores"])[["model", "score", "low", "high"]],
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
            inside = [] if is_model(hint) else sorted((hint := local_path("runs", hint)).glob("*/run.json"))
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
