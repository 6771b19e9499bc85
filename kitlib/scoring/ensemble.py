"""Averaging predictions as they are, as ranks or as logits, and pooling the images of a case."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from kitlib._arguments import check_choice
from kitlib._errors import KitError
from kitlib.data.tables.table import Table, case_numbers
from kitlib.tasks.formulas import are_probabilities
from kitlib.tasks.kinds import sums_to_one

ENSEMBLES = ("mean", "rank", "logit")
CASE_POOLS = ("mean", "max")
_EDGE = 1e-15


def combine(
    predictions: Sequence[np.ndarray], method: str = "mean", weights: ArrayLike | None = None
) -> np.ndarray:
    """The weighted average of [n, k] predictions for the same rows. The weights need not sum to 1.

    >>> combine([np.array([[0.1], [0.2]]), np.array([[0.9], [0.3]])], "rank", [3, 1]).tolist()
    [[0.375], [0.625]]
    """
    check_choice("method", method, ENSEMBLES)
    shares = np.ones(len(predictions)) if weights is None else np.asarray(weights, dtype="float64")
    if shares.shape != (len(predictions),) or not 0 < shares.sum() < np.inf or (shares < 0).any():
        raise KitError(
            f"{len(predictions)} predictions cannot be averaged with the weights {shares.tolist()}. "
            "Give each a weight of 0 or more, and at least one a weight above 0."
        )
    average = np.average([transform(pred, method) for pred in predictions], axis=0, weights=shares)
    return restore(average, method, one_class=all(map(sums_to_one, predictions)))


def pool_cases(cases: ArrayLike, pred: np.ndarray, how: str) -> tuple[np.ndarray, np.ndarray]:
    """The cases in the order that they appear, and one row of predictions for each.

    >>> ids, pooled = pool_cases(["b", "a", "b"], np.array([[0.25], [0.5], [0.75]]), "max")
    >>> ids.tolist(), pooled.tolist()
    (['b', 'a'], [[0.75], [0.5]])
    """
    check_choice("case_pool", how, CASE_POOLS)
    numbers, ids = pd.factorize(np.asarray(cases, dtype=object))
    pooled = np.full((len(ids), pred.shape[1]), -np.inf if how == "max" else 0.0)
    (np.maximum if how == "max" else np.add).at(pooled, numbers, pred)  # Unlike pandas, this keeps NaN.
    if how == "mean":
        return ids, pooled / np.bincount(numbers)[:, None]
    if sums_to_one(pred):  # Each class may have its maximum in another image.
        pooled = pooled / pooled.sum(axis=1, keepdims=True)
    return ids, pooled


def pool_rows(table: Table, pred: np.ndarray, how: str) -> np.ndarray:
    """From predictions for the table's rows to those for the rows of its `case_table`."""
    return pred if table.case is None else pool_cases(case_numbers(table)[0], pred, how)[1]


def transform(pred: np.ndarray, method: str, folds: np.ndarray | None = None) -> np.ndarray:
    """Predictions on the scale where `method` averages them."""
    pred = np.asarray(pred, dtype="float64")
    if method == "rank":
        return ranks(pred, folds)
    if method == "mean":
        return pred
    if not are_probabilities(pred):
        raise KitError(
            f"A logit mean needs probabilities, but the predictions run from {pred.min():g} to "
            f'{pred.max():g}. Use "rank" or "mean".'
        )
    pred = pred.clip(_EDGE, 1 - _EDGE)
    return np.log(pred) - np.log1p(-pred)


def restore(average: np.ndarray, method: str, *, one_class: bool) -> np.ndarray:
    """Turn a mean of logits back into probabilities, which sum to 1 if a row has `one_class`."""
    if method != "logit":
        return average
    pred = 1 / (1 + np.exp(-average))
    return pred / pred.sum(axis=-1, keepdims=True) if one_class else pred


def ranks(pred: np.ndarray, folds: np.ndarray | None = None) -> np.ndarray:
    """The share of its column (in its fold) that each value beats, with ties counting half.

    The mean is 0.5 for any number of rows, so folds and test sets of any size share one scale.
    """
    by_fold = pd.DataFrame(pred).groupby(np.zeros(len(pred)) if folds is None else folds)
    return ((by_fold.rank() - 0.5) / by_fold.transform("count")).to_numpy().reshape(pred.shape)
