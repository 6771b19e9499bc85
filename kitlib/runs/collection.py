"""Several run folders: merging the parts of one run, listing different runs, and loading their blends."""

import os
from collections.abc import Sequence

import pandas as pd

from kitlib._arguments import as_list, local_path
from kitlib._errors import KitError, warn
from kitlib._files import PathLike, lock, write_csv
from kitlib.runs.run import Run
from kitlib.scoring.combining.combined import Blend, Stack, load_ensemble
from kitlib.scoring.combining.saving import Runs
from kitlib.scoring.intervals import POOLED
from kitlib.store.folder import MANIFEST, RunFolder, write_history

Source = Run | PathLike


def merge_runs(parts: Sequence[Source], out: PathLike) -> Run:
    """Join parts that were trained with `folds=[...]` into one run.

    Args:
        parts: Runs or their folders. They must agree in all but their folds.
        out: The folder of the whole run.

    Returns:
        The Run.

    >>> kit.merge_runs(["runs/tiny"], "runs/merged").complete
    True
    """
    folders, merged = as_folders(parts), RunFolder(out)
    if not folders:
        raise KitError("There are no parts to merge. Pass a list of runs or run folders.")
    with lock(merged.path):
        merged.adopt(folders)
        return publish(merged)


def load_blend(folder: PathLike, *, runs: Runs | None = None) -> Blend | Stack:
    """Load what a blend's or a stack's `.save` stored.

    Args:
        folder: Where it was saved.
        runs: Where its runs are now, if they have moved: runs, their folders, or folders of them.

    Returns:
        The Blend or the Stack.

    >>> kit.load_blend(kit.blend([run]).save("final")).name
    'blend'
    """
    return load_ensemble(folder, Run, runs=runs)


def list_runs(folder: PathLike) -> pd.DataFrame:
    """See what has been tried.

    Args:
        folder: The folder that holds the runs' `out` folders.

    Returns:
        A row for each run, best first: its score, and the settings in which the runs differ.

    >>> kit.list_runs("runs")["run"].tolist()
    ['tiny']
    """
    runs = []
    for manifest in sorted(local_path("folder", folder).glob(f"*/{MANIFEST}")):
        try:
            runs.append(Run(manifest.parent))
        except KitError as error:
            warn(f"Leaving out '{manifest.parent.name}': {error}")
    if not runs:
        raise KitError(f"There are no runs in '{folder}'. Give the folder that holds the `out` folders.")
    settings = pd.DataFrame(
        [{**run.config.to_dict(), "global_batch": run._manifest.global_batch} for run in runs]
    )
    differing = settings.loc[:, settings.map(repr).nunique() > 1].drop(columns="metric", errors="ignore")
    table = pd.DataFrame(map(_listed, runs)).join(differing)
    return table.sort_values(["metric", "score"], ascending=[True, False], ignore_index=True)


def _listed(run: Run) -> dict[str, object]:
    row: dict[str, object] = {
        "run": run.name,
        "metric": run.metric,
        **dict.fromkeys(("score", "low", "high"), float("nan")),
    }
    if not run.complete:
        return {**row, "note": f"not complete: {len(run.folds_left)} fold(s) left"}
    if not run._has_folds:
        return {**row, "note": "a fit on all rows"}
    pooled = run.scores.set_index("fold").loc[POOLED, ["score", "low", "high"]]
    return {**row, **pooled.to_dict(), "note": "chosen on the scored rows" if run.caveats else ""}


def as_folders(sources: Source | Sequence[Source] | None) -> list[RunFolder]:
    listed = as_list(sources or (), Run | str | os.PathLike)
    return [RunFolder(source.path if isinstance(source, Run) else source) for source in listed]


def publish(folder: RunFolder, tensorboard: bool = False) -> Run:
    """Write the CSV files. A part gets no oof.csv or test.csv, which could be taken for the whole run's."""
    write_history(folder, tensorboard)
    run = Run(folder.path)
    if run.complete:
        folder.drop_compiled()
        if run._has_folds:
            write_csv(run.oof, folder.path / "oof.csv")
        if (test := run.test) is not None:
            write_csv(test, folder.path / "test.csv")
    return run
