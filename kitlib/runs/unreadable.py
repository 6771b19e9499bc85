"""What `on_bad="fill"` does, for runs and probes alike."""

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some, warn
from kitlib.data.tables.table import Table
from kitlib.inputs.readers import Images
from kitlib.scoring.predictions import filled


def unreadable_rows(table: Table, source: Images, place: object) -> np.ndarray:
    """A mask, once the source has been read."""
    bad = np.isin(np.arange(len(table)), list(getattr(source, "unreadable", ())))
    if bad.all():
        raise KitError(f"None of the {len(table):,} images in '{place}' can be read. Check the ids.")
    return bad


def with_unreadable(frame: pd.DataFrame, table: Table, bad: np.ndarray) -> pd.DataFrame:
    """The predictions for the whole table, from those of its readable rows."""
    if bad.any():
        frame = filled(frame, pd.unique(table.frame[table.case or table.id].to_numpy(object)))
        warn(f"{bad.sum():,} unreadable image(s) got the others' median: {some(table.ids[bad])}.")
    frame.attrs["filled"] = table.ids[bad].tolist()
    return frame
