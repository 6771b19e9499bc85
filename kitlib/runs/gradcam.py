"""Where a run's models find their evidence: in a picture, and among a case's pictures."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from kitlib._errors import KitError
from kitlib.config.config import shape_of
from kitlib.data.records.records import Records, check_records_suit
from kitlib.data.tables.table import FOLD, take
from kitlib.inputs.example_index import Index, index_of
from kitlib.inputs.readers import Chosen, RecordImages, record_pixels
from kitlib.runs.run import Run

_SHOWN = 6  # Of a bag's images.


def gradcam_of(
    run: Run, records: Records, rows: np.ndarray, fold: int | None
) -> list[tuple[np.ndarray, np.ndarray, int, float]]:
    """For each row: its picture, its map of evidence, and the column and the value that the map explains."""
    found: dict[int, Any] = {}
    for number, model_rows in _by_model(run, records, rows, fold):
        table = take(records.table, model_rows)
        images = as_the_model_sees(run, records, model_rows)[..., :3]
        for place, explained in run._inference.gradcam(table, images, number).items():
            found[model_rows[place]] = images[place], *explained
    return [found[row] for row in rows]


def attention_of(run: Run, records: Records, rows: np.ndarray, fold: int | None) -> dict[int, float]:
    """For every row of these rows' cases, its share of the case's attention."""
    found: dict[int, float] = {}
    for number, model_rows in _by_model(run, records, rows, fold):
        table = take(records.table, model_rows)
        images = Chosen(RecordImages([records]), model_rows)
        shares = run._inference.attention(table, images, number)
        found |= zip(model_rows.tolist(), shares.tolist(), strict=True)
    return found


def masks_of(run: Run, records: Records, rows: np.ndarray, fold: int | None) -> list[np.ndarray]:
    """For each row, the mask that the model draws, from 0 to 1 and in the shape of its input."""
    if not run.config.mask_loss:
        raise KitError(f"The run '{run.name}' has learnt no masks. Train one with `mask_loss`.")
    found: dict[int, np.ndarray] = {}
    for number, model_rows in _by_model(run, records, rows, fold):
        images = Chosen(RecordImages([records]), model_rows)
        coarse = run._inference.masks(take(records.table, model_rows), images, number)
        found |= zip(model_rows.tolist(), coarse, strict=True)
    size = shape_of(run.config)[::-1]
    return [np.asarray(Image.fromarray(found[row]).resize(size, Image.Resampling.BILINEAR)) for row in rows]


def as_the_model_sees(run: Run, records: Records, rows: np.ndarray) -> np.ndarray:
    """These rows' pictures. For a run with `mask_loss`, their stored masks are a fourth channel."""
    pixels = record_pixels([records], run.config, cache=False)
    height, width = shape_of(run.config)
    top, left = (np.subtract(pixels.shape[:2], (height, width)) // 2).tolist()
    return np.stack(pixels.get(rows))[:, top : top + height, left : left + width]


def shown_cases(run: Run, records: Records, rows: np.ndarray, fold: int | None) -> list[dict[int, str]]:
    """For each of these rows' cases, the rows to show, each with its slot or its attention."""
    index = _index(run, records)
    table = records.table
    attention = attention_of(run, records, rows, fold) if run.config.fuse == "attention" else {}

    def caption(row: int) -> str:
        if row in attention:
            return f"attention {attention[row]:.2f}"
        return table.frame[table.slot][row] if table.slot else ""

    cases = []
    for case in dict.fromkeys(index.cases[rows].tolist()):
        case_rows = index.members[index.cases[index.members] == case].tolist()
        shown = sorted(case_rows, key=lambda row: -attention.get(row, 0))[:_SHOWN]
        cases.append({row: caption(row) for row in shown})
    return cases


def _index(run: Run, records: Records) -> Index:
    return index_of(run.config, {"the records' table": records.table}, run._manifest.slots)


def _by_model(
    run: Run, records: Records, rows: np.ndarray, fold: int | None
) -> Iterator[tuple[int, np.ndarray]]:
    """Each fold's number, with the rows that its model is to explain. Cases come whole.

    Without `fold`, a training row goes to the model that did not see it.
    """
    check_records_suit(records, run._manifest.preprocessing, "These records")
    cases = _index(run, records).cases
    rows = np.flatnonzero(np.isin(cases, cases[rows]))
    held_out = run.oof.set_index(run.table.id)[FOLD] if run._has_folds and fold is None else {}
    first = run._usable(list(run._results) if fold is None else [fold])[0]
    folds = np.array([held_out.get(id, first) for id in records.ids[rows]])
    for number in np.unique(folds).tolist():
        yield number, rows[folds == number]
