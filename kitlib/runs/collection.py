"""Several run folders: merging the parts of one run."""

import os
from collections.abc import Sequence

from kitlib._arguments import as_list, local_path
from kitlib._errors import KitError
from kitlib._files import PathLike, lock, write_csv
from kitlib.runs.run import Run, with_metric
from kitlib.store.folder import RunFolder
from kitlib.store.resuming import merge
from kitlib.tasks.metrics import Metric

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
    folders = as_folders(parts)
    merged = RunFolder(local_path("out", out))
    if not folders:
        raise KitError("There are no parts to merge. Pass a list of runs or run folders.")
    with lock(merged.home):
        merged = RunFolder(merged.home).settled()
        merge(merged, folders)
        return publish(merged)


def as_folders(sources: Source | Sequence[Source] | None) -> list[RunFolder]:
    listed = as_list(sources or (), Run | str | os.PathLike)
    return [RunFolder(source.folder if isinstance(source, Run) else source) for source in listed]


def publish(folder: RunFolder, tensorboard: bool = False, metric: str | Metric | None = None) -> Run:
    """Write the CSV files. A part gets no oof.csv or test.csv, which could be taken for the whole run's."""
    folder.write_history(folder.manifest(), tensorboard)
    run = Run(folder.path)
    if isinstance(metric, Metric) and run._has_folds and run._results:
        with_metric(run, metric)._keep_scores(folder)
    if run.complete:
        if run._has_folds:
            write_csv(run.oof, folder.path / "oof.csv")
        if (test := run.test) is not None:
            write_csv(test, folder.path / "test.csv")
    return run
