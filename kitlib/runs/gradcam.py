"""Where a run's models find their evidence in a picture."""

from typing import Any

import numpy as np

from kitlib.data.records.records import Records
from kitlib.data.tables.table import FOLD, take
from kitlib.inputs.batches import PredictionBatches
from kitlib.inputs.examples import check_records_suit
from kitlib.inputs.pipeline import prediction_images
from kitlib.inputs.readers import record_pixels
from kitlib.runs.run import Run


def gradcam_of(
    run: Run, records: Records, rows: np.ndarray, fold: int | None
) -> list[tuple[np.ndarray, np.ndarray, int, float]]:
    """For each row: its picture, its map of evidence, and the column and the value that the map explains.

    Without `fold`, a training row is shown to the model that did not train on it.
    """
    table, config = take(records.table, rows), run.config
    check_records_suit(records, run._manifest.preprocessing, "These records")
    held_out = (
        dict(zip(run.oof.iloc[:, 0], run.oof[FOLD], strict=True)) if run._has_folds and fold is None else {}
    )
    first = run._usable(list(run._results) if fold is None else [fold])[0]
    folds = np.array([held_out.get(id, first) for id in table.ids])
    batch = PredictionBatches(config, rows, table.ids, len(rows), views=1)
    (images,) = prediction_images(batch, record_pixels([records], config, cache=False), slice(0, len(rows)))
    found: dict[int, Any] = {}
    for number in np.unique(folds).tolist():
        own = np.flatnonzero(folds == number)
        found |= dict(
            zip(
                own.tolist(),
                zip(images[own], *run._inference.gradcam(take(table, own), images[own], number), strict=True),
                strict=True,
            )
        )
    return [found[place] for place in range(len(rows))]
