"""Writing predictions in the shape of a competition's sample submission."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some, warn
from kitlib._files import PathLike, atomic
from kitlib.data.table_files import read_frame
from kitlib.scoring.ensemble import sums_to_one
from kitlib.scoring.matching import finite_values, id_index, positions, pred_columns_in


def write_submission(
    predictions: pd.DataFrame | PathLike,
    sample: pd.DataFrame | PathLike,
    out: PathLike,
    *,
    classes: Sequence[object] | None = None,
) -> Path:
    """Write `predictions` (a `.test`, or what `.predict` gives) with the sample's columns and row order.

    Ids match with or without an image extension. `pred` fills the sample's one value column, and
    `pred_<name>` its column `<name>`. Several classes and one value column give the likeliest class.
    Where a binary competition wants labels, or a column per class, pass `classes=(negative, positive)`.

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
    if classes is not None and len(columns) == 1:
        if isinstance(classes, str) or len(classes) != 2:
            raise KitError(f"classes={classes!r} is not valid. Pass two labels: (negative, positive).")
        names, values = [str(name) for name in classes], np.hstack([1 - values, values])

    submission = sample.copy()
    for target, column in zip(targets, _fill(sample[targets], names, values), strict=True):
        submission[target] = column
    with atomic(out) as partial:
        submission.to_csv(partial, index=False, lineterminator="\n")
    return Path(out)


def _fill(placeholders: pd.DataFrame, names: list[str], values: np.ndarray) -> list[np.ndarray]:
    """The values of each of the sample's columns."""
    targets = [str(column) for column in placeholders.columns]
    if set(targets) <= set(names):
        return [values[:, names.index(target)] for target in targets]
    if len(targets) > 1:
        raise KitError(
            f"The sample has the columns {some(targets, 12)}, but the predictions are for {some(names, 12)}. "
            "Name them pred_<column>, or for a binary target pass classes=(negative, positive)."
        )
    examples = placeholders.iloc[:, 0].dropna()
    holds_words = pd.to_numeric(examples, errors="coerce").isna().any()
    if len(names) == 1:
        if holds_words:
            raise KitError(
                f"The sample's '{targets[0]}' holds labels such as {examples.iloc[0]!r}, but the predictions "
                "are probabilities. Name the labels with classes=(negative, positive)."
            )
        return [values[:, 0]]
    if not sums_to_one(values):
        warn(
            "The predictions of a row do not sum to 1, so they may be ranks or separate labels. The largest "
            "was written as the row's one class. For class labels, average probabilities and not ranks."
        )
    if len(examples) and not holds_words and pd.to_numeric(pd.Series(names), errors="coerce").isna().any():
        warn(
            f"The sample's '{targets[0]}' holds numbers, but the classes written are {some(names)}. "
            "If it wants one class's probability, rename that column of the predictions to 'pred'."
        )
    return [np.array(names, dtype=object)[values.argmax(axis=1)]]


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
