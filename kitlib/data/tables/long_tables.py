"""A long table, with a row for each image and target, as one with a row for each image."""

import pandas as pd

from kitlib._errors import KitError, some
from kitlib.data.tables.cells import rows_of


def widened(
    frame: pd.DataFrame, id: str, target_name: str, targets: list[str], where: str
) -> tuple[pd.DataFrame, list[str]]:
    """The rows, and the names of their target columns. `targets` names the column of values, if there is one.

    Columns that differ among the rows of an image are left out.
    """
    twice = frame.duplicated([id, target_name])
    if twice.any():
        raise KitError(
            f"In {where}, an image has the same {target_name!r} again in {rows_of(frame[id], twice)}. Keep "
            "one row for each image and target."
        )
    others = frame.drop(columns=[target_name, *targets])
    differing = others.groupby(id).nunique().max() > 1
    wide = others.drop(columns=differing.index[differing]).drop_duplicates(id)
    if not targets:
        return wide, []
    values = frame.pivot(index=id, columns=target_name, values=targets[0])
    if taken := [name for name in values if name in wide]:
        raise KitError(f"In {where}, {some(taken)} names both a target and a column. Rename one.")
    lacking = values.isna()
    if lacking.any(axis=None):
        raise KitError(
            f"In {where}, {some(values.index[lacking.any(axis=1)])} has no value for "
            f"{some(values.columns[lacking.any()])}. Give every image every target, or remove its rows."
        )
    return wide.join(values, on=id), list(values)
