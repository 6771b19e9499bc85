"""`load_blend`, which opens every kind of saved member."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from kitlib._arguments import local_path
from kitlib._errors import KitError, some
from kitlib._files import PathLike
from kitlib.data.tables.table import task_of
from kitlib.members import saving
from kitlib.members.base import Member
from kitlib.members.combining.blend import open_blend
from kitlib.members.combining.calibration import open_calibration
from kitlib.members.combining.columns import OwnFeatures
from kitlib.members.combining.stack import open_stack
from kitlib.members.combining.thresholds import open_thresholds
from kitlib.members.opening import Opener, Saved
from kitlib.members.second_stage import Estimator
from kitlib.runs.probing.probe import open_probe
from kitlib.runs.run import Run, open_saved_run
from kitlib.store.folder import MANIFEST, RunFolder

Runs = PathLike | Run | Iterable[PathLike | Run] | Mapping[str, PathLike | Run]
KINDS: dict[str, Callable[[Saved, Opener], Member]] = {
    "probe": open_probe,
    "blend": open_blend,
    "stack": open_stack,
    "tuned member": open_thresholds,
    "calibrated member": open_calibration,
}


def load_blend(
    folder: PathLike,
    estimator: Estimator | Mapping[str, Estimator] = None,
    features: OwnFeatures | Mapping[str, OwnFeatures] | None = None,
    *,
    runs: Runs | None = None,
) -> Member:
    """Load what a member's `.save` stored.

    Args:
        folder: Where it was saved.
        estimator, features: Your own, if it was made with them. No code is stored, so it is fitted again,
            and refused if it then predicts differently. Where its members have different ones, pass a dict
            by their names, in which a saved stack itself is "stack".
        runs: Only for what kitlib 0.2 or earlier saved, which referred to its runs. Where those are now, if
            they have moved: runs, their folders, or folders of them.

    Returns:
        The member that was saved.

    >>> kit.load_blend(run.save("final")).name
    'tiny'
    """
    return _open(local_path("folder", folder), {"estimator": estimator, "features": features}, runs)


def holds_member(folder: Path) -> bool:
    return RunFolder(folder).exists or os.path.isfile(folder / saving.MANIFEST)


def open_member(folder: Path, *, for_scores: bool = False) -> Member:
    """A run, a probe or a saved member. One that is opened `for_scores` needs none of the user's code."""
    return Run(folder) if RunFolder(folder).exists else _open(folder, None if for_scores else {}, None)


def _open(folder: Path, own: Mapping[str, Any] | None, runs: Runs | None) -> Member:
    if not (folder / saving.MANIFEST).is_file():
        is_run = RunFolder(folder).exists
        remedy = "It is a run: use load_run." if is_run else "Pass the folder that a member's .save wrote."
        raise KitError(f"'{folder}' has no {saving.MANIFEST}. {remedy}")
    kinds = KINDS | {"run": partial(_open_run, _RunFinder(folder, runs))}
    return saving.read(folder, Opener(folder, kinds, own).open)


def _open_run(finder: "_RunFinder", saved: Saved, opener: Opener) -> Run:
    return open_saved_run(saved, opener) if "folder" in saved else finder.find(opener.name, saved)


class _RunFinder:
    """Formats 1 to 3 only referred to their runs. A run is known by its predictions, wherever it is now."""

    def __init__(self, folder: Path, runs: Any) -> None:
        self._folder = folder
        if isinstance(runs, Mapping):
            runs = runs.values()
        elif runs is not None and (isinstance(runs, str) or not isinstance(runs, Iterable)):
            runs = [runs]
        self._opened: dict[Path, Run | None] = {}
        self._hints: list[Path] = []
        for hint in runs or ():
            if isinstance(hint, Run):
                self._opened[hint.path] = hint
                self._hints.append(hint.path)
            elif isinstance(hint, str | os.PathLike):
                place = local_path("runs", hint)
                # One level only: Kaggle's inputs are on a slow network disk.
                self._hints += sorted(file.parent for file in place.glob(f"*/{MANIFEST}")) or [place]
            else:
                raise KitError(f"runs= takes runs and folders, not a {type(hint).__name__}.")

    def find(self, name: str, saved: Saved) -> Run:
        own_name = Path(saved["paths"][-1]).name
        # Where it was relative to the blend, where it was, and beside the blend.
        paths = [*saved["paths"], f"../{own_name}"]
        places = [*self._hints, *(Path(os.path.normpath(self._folder.resolve() / path)) for path in paths)]
        tried = {}
        for place in sorted(places, key=lambda place: place.name != own_name):
            try:
                if place not in self._opened:
                    self._opened[place] = Run(place) if (place / MANIFEST).is_file() else None
                run = self._opened[place]
                if run is None:
                    tried[place] = "holds no run"
                elif _digest(run) != saved["digest"]:
                    tried[place] = "is a different run"
                elif run.checksum != saved.get("checksum", run.checksum):
                    tried[place] = "now has other weights, or another tta, tta_views, ensemble or case_pool"
                else:
                    return run
            except KitError as error:
                tried[place] = f"cannot be used ({error})"
        outcomes = some((f"'{place}' {outcome}" for place, outcome in tried.items()), 8)
        raise KitError(
            f"The run '{name}' that '{self._folder}' needs was not found: {outcomes}. Attach it, and say "
            "where it is with runs=[<its folder>]. If it was changed, make the blend again."
        )


def _digest(run: Run) -> str:
    oof = run.oof.sort_values(run.table.id)
    ids = "\n".join(oof[run.table.id].astype(str)).encode()
    return hashlib.sha256(ids + oof[task_of(run.table).columns].to_numpy("<f4").tobytes()).hexdigest()
