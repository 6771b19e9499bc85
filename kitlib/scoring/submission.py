"""Writing predictions in the shape of a competition's sample submission."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib._arguments import local_path
from kitlib._errors import KitError, some
from kitlib._files import PathLike, write_csv
from kitlib.data.tables.parsing import read_frame
from kitlib.scoring.matching import finite_values, id_index, positions, pred_columns_in
from kitlib.tasks.kinds import Multiclass, guess_task


def write_submission(
    predictions: pd.DataFrame | PathLike,
    sample: pd.DataFrame | PathLike,
    out: PathLike,
    *,
    classes: Sequence[object] | None = None,
) -> Path:
    """Write predictions with the sample submission's columns and row order.

    Ids match with or without an image extension. `pred` fills the sample's one value column, and
    `pred_<name>` its column `<name>`. Several classes and one value column give the likeliest class.

    Args:
        predictions: A `.test`, what `.predict` gives, or a file of either.
        sample: The competition's sample submission.
        out: The file to write.
        classes: `(negative, positive)`, where a binary competition wants labels, or a column for each class.

    Returns:
        The path of the file.

    >>> import tempfile
    >>> predictions = pd.DataFrame({"image": ["b", "a"], "pred_0": [0.9, 0.2], "pred_1": [0.1, 0.8]})
    >>> sample = pd.DataFrame({"image": ["a.jpg", "b.jpg"], "label": 0})
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_submission(predictions, sample, f"{folder}/submission.csv").read_text().split()
    ['image,label', 'a.jpg,1', 'b.jpg,0']
    """
    predictions = _frame(predictions, "predictions")
    own_id = predictions.columns[0]
    sample = _frame(sample, "sample", own_id)
    sample_id = own_id if own_id in sample else sample.columns[0]
    own_id = sample_id if sample_id in predictions else own_id
    wanted, held = id_index(sample[sample_id], "the sample"), id_index(predictions[own_id], "the predictions")
    rows = positions(wanted, held, "the predictions", "Predict every row of the test table.")
    positions(held, wanted, "the sample", "Check that it is this test set's sample, or drop those rows.")

    targets = [column for column in sample.columns if column != sample_id]
    columns = pred_columns_in(predictions) or [column for column in targets if column in predictions]
    if not columns:
        raise KitError(
            f"The predictions need a column 'pred', or 'pred_<name>' columns, but have "
            f"{some(predictions.columns, 12)}. Pass a run's or a blend's .test."
        )
    values = finite_values(predictions, columns, held, "the predictions")[rows]
    names = [str(column).removeprefix("pred_") for column in columns]
    task = guess_task(names, values)
    if classes is not None and len(columns) == 1:
        if isinstance(classes, str) or len(classes) != 2:
            raise KitError(f"classes={classes!r} is not valid. Pass two labels: (negative, positive).")
        task, values = Multiclass(tuple(map(str, classes))), np.hstack([1 - values, values])

    submission = sample.copy()
    for target, column in zip(targets, task.submission(sample[targets], values), strict=True):
        submission[target] = column
    write_csv(submission, out := local_path("out", out))
    return out


def _frame(source: object, name: str, id: str | None = None) -> pd.DataFrame:
    if isinstance(source, str | os.PathLike):
        frame = read_frame(source)
        source = read_frame(source, text_columns=(id,)) if id and id in frame.columns[1:] else frame
    if source is None and name == "predictions":
        raise KitError("There are no test predictions. Train with test records, or call .predict first.")
    if not isinstance(source, pd.DataFrame):
        hint = " Pass its .test." if hasattr(source, "test") else ""
        raise KitError(f"{name} must be a DataFrame or a path, not a {type(source).__name__}.{hint}")
    if source.shape[1] < 2:
        raise KitError(f"The {name} must have an id column and values, not only {list(source.columns)}.")
    return source
