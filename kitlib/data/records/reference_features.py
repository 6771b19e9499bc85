"""The features that the kit's records carry for the reference notebook's parser. The kit reads the table."""

import numpy as np
import pandas as pd

from kitlib.data.tables.table import Table, group_keys, label_matrix

_CODED = ("sex", "anatom_site_general_challenge", "diagnosis")


def integer_features(table: Table) -> dict[str, np.ndarray]:
    """The parser wants every one of them, so what the table lacks is -1."""
    frame, unknown = table.frame, np.full(len(table), -1)
    features = {name: _codes(frame[name]) if name in frame else unknown for name in (*_CODED, "patient_id")}
    if table.group is not None:
        keys = pd.Series(group_keys(table))
        features["patient_id"] = _codes(keys.mask(keys.str.startswith("\x1f")))
    features["age_approx"] = unknown
    if "age_approx" in frame:
        ages = pd.to_numeric(frame["age_approx"], errors="coerce").to_numpy(dtype="float64", na_value=np.nan)
        features["age_approx"] = np.where(np.abs(ages) < 2**31, ages, -1)
    if table.task is not None:
        labels = label_matrix(table)
        if table.task == "multilabel":
            features |= dict(zip(table.classes, labels.T >= 0.5, strict=True))
        else:
            features["target"] = labels[:, 0] >= 0.5 if table.task == "binary" else labels.argmax(axis=1)
    return {name: values.astype("int64") for name, values in features.items()}


def _codes(column: pd.Series) -> np.ndarray:
    return np.asarray(pd.factorize(column.astype(object).map(str, na_action="ignore"), sort=True)[0])
