"""`list_runs`: the runs of a folder side by side."""

import pandas as pd

from kitlib._arguments import local_path
from kitlib._errors import KitError, warn
from kitlib._files import PathLike
from kitlib.runs.run import Run
from kitlib.scoring.ranking import leaderboard
from kitlib.store.folder import MANIFEST
from kitlib.tasks.metrics import Metric


def list_runs(folder: PathLike, metric: str | Metric | None = None) -> pd.DataFrame:
    """See what has been tried, as a leaderboard.

    Args:
        folder: The folder that holds the runs' `out` folders.
        metric: Score every run with this. By default each has its own, and each metric its own best run.

    Returns:
        A row for each run, best first: its `score` on its finished `folds`, its `difference` from the best on
        the folds that both have, the 95% intervals of both, and the settings in which the runs differ. Runs
        of fewer folds than the best follow it, even where their difference is in their favour.

    >>> kit.list_runs("runs")["run"].tolist()
    ['tiny']
    """
    runs, settings = [], {}
    for manifest in sorted(local_path("folder", folder).glob(f"*/{MANIFEST}")):
        try:
            run = Run(manifest.parent)
            settings[run.name] = {**run.config.to_dict(), "global_batch": run._manifest.global_batch}
            _ = run._has_folds and run.oof  # Damaged predictions show only when they are read.
            runs.append(run)
        except Exception as error:  # Whatever is wrong with one folder, the others are still of use.
            warn(f"Leaving out '{manifest.parent.name}': {error}")
    if not runs:
        raise KitError(f"There are no runs in '{folder}'. Give the folder that holds the `out` folders.")
    board = leaderboard(runs, metric)
    notes = board["note"].items()
    board["note"] = ["; ".join(filter(None, [_state(runs[place]), note])) for place, note in notes]
    every = pd.DataFrame([settings[run.name] for run in runs])
    differing = every.loc[:, every.map(repr).nunique() > 1].drop(columns="metric", errors="ignore")
    return board.join(differing).reset_index(drop=True)


def _state(run: Run) -> str:
    if not run.complete:
        return f"not complete: {len(run.folds_left)} fold(s) left"
    if not run._has_folds:
        return "a fit on all rows"
    return "chosen on the scored rows" if run.caveats else ""
