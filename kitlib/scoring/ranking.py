"""Runs in order of merit, each with its distance from the best."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from kitlib._errors import KitError
from kitlib.data.tables.table import FOLD
from kitlib.scoring.compare import compare, score_table
from kitlib.scoring.intervals import POOLED
from kitlib.scoring.pool import folds_text, line_up
from kitlib.tasks.metrics import Metric, as_metric, can_score, sign_of

_SCORE = ["score", "low", "high"]
_DIFFERENCE = ["difference", "difference_low", "difference_high"]


def leaderboard(runs: Sequence[Any], metric: str | Metric | None) -> pd.DataFrame:
    """A row for each run, indexed by its place in `runs`. A run that cannot be scored says why in `note`."""
    rows = [_own_row(run, metric) for run in runs]
    order: list[int] = []
    for used in sorted(dict.fromkeys(row["used"] for row in rows), key=str):
        places = [place for place, row in enumerate(rows) if row["used"] == used]
        # A score on fewer folds is a score on other rows, so it cannot make a run the best.
        best = min(places, key=lambda place: _merit(rows[place], "score", len(rows[place]["finished"])))
        for place in (place for place in places if rows[place]["finished"]):
            rows[place] |= _against(runs[place], runs[best], rows[place], rows[best], metric)
        whole = [place for place in places if rows[place]["finished"] == rows[best]["finished"]]
        order += sorted(whole, key=lambda place: _merit(rows[place], "score", 0))
        order += sorted(set(places) - set(whole), key=lambda one: (_merit(rows[one], "difference", 0), one))
    columns = ["run", "metric", *_SCORE, "note", "folds", *_DIFFERENCE]
    return pd.DataFrame(rows, columns=columns).iloc[order]


def _merit(row: dict[str, Any], column: str, folds: int) -> tuple[bool, int, float]:
    value = row.get(column, np.nan)
    return bool(np.isnan(value)), -folds, -sign_of(row["used"]) * float(np.nan_to_num(value))


def _own_row(run: Any, metric: str | Metric | None) -> dict[str, Any]:
    used = as_metric(run.metric if metric is None else metric)
    row = {"run": run.name, "metric": used.name, "used": used, "note": "", "folds": "", "finished": []}
    try:
        finished = sorted(set(run.oof[FOLD]))
    except KitError:  # A fit on all rows.
        finished = []
    if not finished:
        return row
    try:
        if can_score(used):
            pool = line_up([run], None, metric, allow_parts=True)
            used, scores = pool.metric, score_table(pool, [run.name], pool.predictions)[0]
        else:
            scores = run.scores
            scores = scores if len(finished) == 1 else scores[scores[FOLD] == POOLED]
    except KitError as error:
        return row | {"note": f"not scored: {error}"}
    found = scores[_SCORE].iloc[0].to_dict() if len(scores) else {}
    folds = ", ".join(map(str, finished))
    return row | found | {"metric": used.name, "used": used, "folds": folds, "finished": finished}


def _against(run: Any, best: Any, row: dict[str, Any], top: dict[str, Any], metric: Any) -> dict[str, Any]:
    if run is best:
        return dict.fromkeys(_DIFFERENCE, 0.0)
    if not can_score(row["used"]) and not can_score(top["used"]):
        same = row["finished"] == top["finished"]
        difference = row.get("score", np.nan) - top.get("score", np.nan) if same else np.nan
        return {"difference": difference, "note": "pass metric= for the difference's interval"}
    try:
        result = compare(run, best, metric=metric)
    except KitError as error:
        return {"note": f"not compared with '{best.name}': {str(error).partition('. ')[0]}"}
    found = dict(zip(_DIFFERENCE, (result.difference, result.low, result.high), strict=True))
    shared = [fold for fold in row["finished"] if fold in top["finished"]]
    return found | {"note": "" if shared == top["finished"] else f"compared on {folds_text(shared)}"}
