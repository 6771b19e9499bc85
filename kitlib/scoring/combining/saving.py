"""The format of a saved blend, stack, probe or tuned member, and finding its runs on another machine."""

import hashlib
import io
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib._arguments import local_path
from kitlib._errors import KitError, some
from kitlib._files import PathLike, explaining_write_errors, read_json, write_bytes, write_json
from kitlib.data.tables.storing import load_table, table_bytes
from kitlib.data.tables.table import Table, case_table, held_out_parts, task_of
from kitlib.scoring.combining.estimators import check_estimator, check_same, require_again
from kitlib.scoring.combining.forest import Forest
from kitlib.scoring.combining.trees import Features, Trees
from kitlib.scoring.ensemble import ENSEMBLES
from kitlib.scoring.matching import id_index
from kitlib.scoring.members import Model, digest, is_model
from kitlib.scoring.predictions import scale_of, source_of
from kitlib.tasks.formulas import formula_named
from kitlib.tasks.metrics import Metric

MANIFEST = "blend.json"
_VERSION = 3
_CHOSEN = {"blend": "weights", "tuned member": "thresholds"}  # On all rows, and without each fold.
_DATA_FILE = re.compile(r"(table|arrays|frozen)-[0-9a-f]{16}\.(json|npz)")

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


def kind_in(folder: Path) -> str | None:
    """Of the member that is saved there, if any."""
    return read(folder, lambda saved: saved["kind"]) if (folder / MANIFEST).is_file() else None


def read(folder: Path, parse: Callable[[dict[str, Any]], Any]) -> Any:
    return read_json(folder / MANIFEST, "blend", _VERSION, parse, "Save the blend again.")


def load(
    folder: Path,
    kinds: Mapping[str, Any],
    load_run: Callable[[Path], Model],
    runs: Runs | None,
    parts: Mapping[str, Any],
) -> Any:
    """A run is recognised by its out-of-fold predictions and its checksum, wherever it is.

    `parts` holds the user's own "estimator" and "features".
    """
    if not (folder / MANIFEST).is_file():
        raise KitError(f"'{folder}' has no {MANIFEST}. Pass the folder that a member's .save wrote.")
    finder = _RunFinder(folder, load_run, runs)
    restore = partial(_restore, folder=folder, kinds=kinds, finder=finder, parts=parts)
    return read(folder, restore)


def _describe(ensemble: Any, folder: Path, files: set[str]) -> dict[str, Any]:
    def keep(name: str, content: bytes) -> str:
        files.add(name := store(folder, name, content))
        return name

    if hasattr(ensemble, "describe"):  # A probe, which is stored whole.
        return dict(ensemble.describe(keep))
    if key := _CHOSEN.get(ensemble.name):
        values: dict[str, Any] = {"names": list(getattr(ensemble, key).index)}
        values |= {"member_scores": ensemble._member_scores} if key == "weights" else {}
        arrays = {name: getattr(ensemble, name).to_numpy() for name in (key, f"fold_{key}")}
    else:
        trees = ensemble._trees
        own = {"estimator": trees.estimator, "features": trees.function}
        values = {"features": asdict(trees.features), "params": trees.params}
        values["own"] = [name for name, part in own.items() if part is not None]
        values["columns"] = list(trees.training)
        arrays = {"inputs": trees.inputs}
        for fold, forests in trees.models.items() if trees.estimator is None else ():
            values["forests"] = len(forests)
            for number, forest in enumerate(forests):
                arrays |= {f"forest_{fold}_{number}_{name}": one for name, one in forest._asdict().items()}
    arrays["held_out"] = ensemble._held_out
    if ensemble._source is not None:
        arrays["source"] = ensemble._source
    if (test := ensemble.test) is not None:
        arrays["test_ids"], arrays["test"] = test.iloc[:, 0].to_numpy(dtype=str), test.iloc[:, 1:].to_numpy()
        if (source := source_of(test)) is not None and source is not test:
            arrays["test_source"] = source.iloc[:, 1:].to_numpy()
    np.savez_compressed(buffer := io.BytesIO(), **arrays)
    return {
        "kind": ensemble.name,
        "metric": ensemble.metric if isinstance(ensemble.metric, str) else ensemble.metric.to_dict(),
        "method": ensemble.method,
        "table": keep("table.json", table_bytes(ensemble.table)),
        "arrays": keep("arrays.npz", buffer.getvalue()),
        **values,
        "scores": ensemble.scores.to_dict("list"),
        "test_id": None if test is None else test.columns[0],
        "test_scale": scale_of(test),
        "takes": ensemble._takes,
        "notes": ensemble._notes,
        "caveats": ensemble.caveats,
        "members": {name: _refer_to(ensemble, name, folder, files) for name in ensemble._models},
    }


def _refer_to(ensemble: Any, name: str, folder: Path, files: set[str]) -> dict[str, Any]:
    if (model := ensemble._models[name]) is None:
        return {"kind": "files"}
    if hasattr(model, "_models") or hasattr(model, "describe"):
        return _describe(model, folder, files)
    path = Path(model.path).resolve()
    paths = [os.path.relpath(path, folder.resolve()), str(path)]
    return {"kind": "run", "digest": digest(model), "checksum": ensemble._checksums[name], "paths": paths}


def store(folder: Path, name: str, content: bytes) -> str:
    """Under a name that holds its checksum, so that what several members share is there once."""
    path = folder / name.replace(".", f"-{_hash(content)}.")
    if not (path.is_file() and path.read_bytes() == content):
        write_bytes(path, content)
    return path.name


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def checked(path: Path) -> Path:
    if not path.is_file() or _hash(path.read_bytes()) not in path.name:
        raise KitError(f"'{path}' is missing or damaged. Copy the whole folder, or save the blend again.")
    return path


def _restore(
    saved: dict[str, Any],
    folder: Path,
    kinds: Mapping[str, Any],
    finder: "_RunFinder",
    parts: Mapping[str, Any],
) -> Any:
    if saved["kind"] == "probe":
        return kinds["probe"].restore(saved, folder, parts["estimator"])
    metric = Metric.from_dict(saved["metric"]) if isinstance(saved["metric"], dict) else saved["metric"]
    if saved["method"] not in ENSEMBLES or not (isinstance(metric, Metric) or formula_named(metric)):
        raise ValueError(f"metric {metric!r}, method {saved['method']!r}")
    table = load_table(checked(folder / saved["table"]))
    with np.load(checked(folder / saved["arrays"]), allow_pickle=False) as stored:
        arrays = dict(stored)
    models: dict[str, Any] = dict.fromkeys(saved["members"])
    for name, member in saved["members"].items():
        if member["kind"] == "run":
            models[name] = finder.find(name, member)
        elif member["kind"] != "files":
            models[name] = _restore(member, folder, kinds, finder, parts)
    own: dict[str, Any] = {"_member_scores": saved["member_scores"]} if saved["kind"] == "blend" else {}
    folds = np.unique(held_out_parts(case_table(table)))
    if key := _CHOSEN.get(saved["kind"]):
        own[key] = pd.Series(arrays[key], saved["names"], name=key.removesuffix("s"))
        own[f"fold_{key}"] = pd.DataFrame(arrays[f"fold_{key}"], saved["names"], folds)
    else:
        features = Features(**saved["features"])
        forests: dict[int, list[Forest]] = {}
        for fold, number in product(folds, range(saved.get("forests", 0))):
            nodes = (arrays[f"forest_{fold}_{number}_{name}"] for name in Forest._fields)
            forests.setdefault(fold, []).append(Forest(*nodes))
        given = {name: require_again(name, parts[name], "stack") for name in saved.get("own", ())}
        stored_parts = case_table(table), arrays["inputs"], features, saved["params"], forests
        trees = own["_trees"] = Trees(*stored_parts, given.get("estimator"), given.get("features"))
        if "estimator" in given:
            check_estimator(given["estimator"], task_of(table))
        if given:
            same_columns = list(trees.training) == saved["columns"]
            check_same(trees.held_out if same_columns else np.empty(0), arrays["held_out"], "stack")
    ensemble = kinds[saved["kind"]](
        **own,
        table=table,
        metric=metric,
        method=saved["method"],
        scores=pd.DataFrame(saved["scores"])[["model", "score", "low", "high"]],
        test=None,
        caveats=tuple(saved["caveats"]),
        _held_out=arrays["held_out"],
        _source=arrays.get("source"),
        _models=models,
        _checksums={name: model.checksum for name, model in models.items() if hasattr(model, "checksum")},
        _takes=tuple(saved.get("takes", ["rank"])),
        _notes=tuple(saved["notes"]),
    )
    if "test" not in arrays:
        return ensemble
    output = ensemble._output()
    output = replace(output, scale=saved.get("test_scale", output.scale))
    ids = arrays["test_ids"].tolist()
    test = output.frame(saved["test_id"], ids, arrays["test"], arrays.get("test_source"))
    if "takes" not in saved and saved["kind"] == "blend":
        test = _made_again(ensemble, test, folder)
    return replace(ensemble, test=test)


def _made_again(blend: Any, test: pd.DataFrame, folder: Path) -> pd.DataFrame:
    """Formats 1 and 2 hold no checksums, so only their test predictions can show that a run has changed."""
    frames = {name: model and model.test for name, model in blend._models.items()}
    ids = id_index(test.iloc[:, 0], "the blend")
    if any(one is None or set(id_index(one.iloc[:, 0], "a member")) != set(ids) for one in frames.values()):
        return test
    again = blend._apply(Table(test, test.columns[0]), frames)
    if not np.allclose(again.iloc[:, 1:], test.iloc[:, 1:], atol=1e-6):
        raise KitError(
            f"The members of '{folder}' no longer give its test predictions, so one of {some(frames)} has "
            "changed. Pass the runs as they were with runs=, or make the blend again."
        )
    return again


class _RunFinder:
    def __init__(self, folder: Path, load_run: Callable[[Path], Model], runs: Any) -> None:
        self.folder, self.load_run = folder, load_run
        if isinstance(runs, Mapping):
            runs = runs.values()
        elif runs is not None and (isinstance(runs, str) or not isinstance(runs, Iterable)):
            runs = [runs]
        self.opened: dict[Path, Any] = {}
        self.hints: list[Path] = []
        for hint in runs or ():
            if is_model(hint):
                self.opened[hint.path] = hint
                self.hints.append(hint.path)
            elif isinstance(hint, str | os.PathLike):
                # One level only: Kaggle's inputs are on a slow network disk.
                inside = sorted((place := local_path("runs", hint)).glob("*/run.json"))
                self.hints += [file.parent for file in inside] or [place]
            else:
                raise KitError(f"runs= takes runs and folders, not a {type(hint).__name__}.")

    def find(self, name: str, saved: dict[str, Any]) -> Model:
        own_name, tried = Path(saved["paths"][-1]).name, {}
        # Where it was relative to the blend, where it was, and beside the blend.
        paths = [*saved["paths"], f"../{own_name}"]
        places = [*self.hints, *(Path(os.path.normpath(self.folder.resolve() / path)) for path in paths)]
        for place in sorted(places, key=lambda place: place.name != own_name):
            try:
                if place not in self.opened:
                    self.opened[place] = self.load_run(place) if (place / "run.json").is_file() else None
                if (run := self.opened[place]) is None:
                    tried[place] = "holds no run"
                elif digest(run) != saved["digest"]:
                    tried[place] = "is a different run"
                elif run.checksum != saved.get("checksum", run.checksum):
                    tried[place] = "now has other weights, or another tta, tta_views, ensemble or case_pool"
                else:
                    return run
            except KitError as error:
                tried[place] = f"cannot be used ({error})"
        outcomes = some((f"'{place}' {outcome}" for place, outcome in tried.items()), 8)
        raise KitError(
            f"The run '{name}' that '{self.folder}' needs was not found: {outcomes}. Attach it, and say "
            "where it is with runs=[<its folder>]. If it was changed, make the blend again."
        )
