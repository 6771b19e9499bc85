"""`python -m kitlib predict`: from a saved member and a competition's folder to a submission."""

import argparse
import tempfile
from pathlib import Path

from kitlib._arguments import local_path, real_number
from kitlib._errors import KitError
from kitlib.hardware import machine
from kitlib.notebook.shipping import layout_of, open_saved
from kitlib.notebook.workspace import workspace

_LEAST_SECONDS = 1e-3


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("saved", help="a run, a probe, a saved member, or the --out of baseline")
    command.add_argument("folder", help="the competition's folder, with the test set to predict")
    command.add_argument("--out", default="submission.csv", metavar="FILE", help="the submission to write")
    command.add_argument(
        "--hours", type=float, help="drop views, folds and members so as to end in this time"
    )
    command.add_argument("--code", metavar="FILE", help="a Python file with your own functions and layers")
    command.add_argument(
        "--on-bad",
        choices=("fill", "raise"),
        default="fill",
        help="what to do with a damaged image (default: fill)",
    )


def predict_folder(given: argparse.Namespace) -> None:
    """The calls that notebook 04 makes."""
    began = machine.seconds_used()
    if not local_path("folder", given.folder).is_dir():
        raise KitError(f"'{given.folder}' is no folder. Give the one that holds the test set.")
    member, preprocess = open_saved(given.saved, given.code)
    with tempfile.TemporaryDirectory() as work:
        space = workspace(Path(given.folder), work, **layout_of(member))
        space.submission = local_path("--out", given.out)
        hours = None
        if given.hours is not None:
            seconds = 3600 * real_number("--hours", given.hours, "(0, inf)") - (
                machine.seconds_used() - began
            )
            hours = max(seconds, _LEAST_SECONDS) / 3600
        space.write_submission(space.predict(member, on_bad=given.on_bad, preprocess=preprocess, hours=hours))
