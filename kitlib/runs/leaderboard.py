"""`list_runs`: the runs of a folder side by side."""

import pandas as pd

from kitlib._arguments import local_path
from kitlib._errors import KitError, warn
from kitlib._files import PathLike
from kitlib.runs.run import Run
from kitlib.scoring.intervals import POOLED
from kitlib.store.folder import MANIFEST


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
