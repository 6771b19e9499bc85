"""Where a run's models find their evidence: in a picture, and among a case's pictures."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kitlib.data.records.records import Records, check_records_suit
from kitlib.data.tables.table import FOLD, take
from kitlib.inputs.batches import PredictionBatches
from kitlib.inputs.example_index import Index, index_of
from kitlib.inputs.pipeline import prediction_images
from kitlib.inputs.readers import Chosen, RecordImages, record_pixels
from kitlib.runs.run import Run

_SHOWN = 6  # Of a bag's images.


def gradcam_of(
    run: Run, records: Records, rows: np.ndarray, fold: int | None
) -> list[tuple[np.ndarray, np.ndarray, int, float]]:
    """For each row: its picture, its map of evidence, and the column and the value that the map explains."""
    found: dict[int, Any] = {}
    for number, own in _by_model(run, records, rows, fold):
        table, pixels = take(records.table, own), record_pixels([records], run.config, cache=False)
        batch = PredictionBatches(run.config, own, table.ids, len(own), views=1)
        (images,) = prediction_images(batch, pixels, slice(0, len(own)))
        for place, explained in run._inference.gradcam(table, images, number).items():
            found[own[place]] = images[place], *explained
    return [found[row] for row in rows]


def attention_of(run: Run, records: Records, rows: np.ndarray, fold: int | None) -> dict[int, float]:
    """For every row of these rows' cases, its share of the case's attention."""
    found: dict[int, float] = {}
    for number, own in _by_model(run, records, rows, fold):
        shares = run._inference.attention(
            take(records.table, own), Chosen(RecordImages([records]), own), number
        )
        found |= zip(own.tolist(), shares.tolist(), strict=True)
    return found


def shown_cases(run: Run, records: Records, rows: np.ndarray, fold: int | None) -> list[dict[int, str]]:
    """For each of these rows' cases, the rows to show, each with its slot or its attention."""
    index, table = _index(run, records), records.table
    attention = attention_of(run, records, rows, fold) if run.config.fuse == "attention" else {}
    notes = {row: f"attention {share:.2f}" for row, share in attention.items()}
    cases = []
    for case in dict.fromkeys(index.cases[rows].tolist()):
        own = index.members[index.cases[index.members] == case].tolist()
        own = sorted(own, key=lambda row: -attention.get(row, 0))[:_SHOWN]
        cases.append(
            {row: notes.get(row) or (table.frame[table.slot][row] if table.slot else "") for row in own}
        )
    return cases


def _index(run: Run, records: Records) -> Index:
    return index_of(run.config, {"the records' table": records.table}, run._manifest.slots)


def _by_model(
    run: Run, records: Records, rows: np.ndarray, fold: int | None
) -> Iterator[tuple[int, np.ndarray]]:
    """These rows' whole examples. Without `fold`, a training row goes to the model that did not see it."""
    check_records_suit(records, run._manifest.preprocessing, "These records")
    cases = _index(run, records).cases
    rows = np.flatnonzero(np.isin(cases, cases[rows]))
    held_out = run.oof.set_index(run.table.id)[FOLD] if run._has_folds and fold is None else {}
    first = run._usable(list(run._results) if fold is None else [fold])[0]
    folds = np.array([held_out.get(id, first) for id in records.ids[rows]])
    for number in np.unique(folds).tolist():
        yield number, rows[folds == number]
