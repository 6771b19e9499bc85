"""What the search tried and found: `trials.csv`, and its parts of `report.html`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import pandas as pd

from kitlib._errors import some
from kitlib.config.config import shape_of
from kitlib.entry.choices import name_of
from kitlib.entry.combining import Entry
from kitlib.entry.journal import Journal
from kitlib.entry.trials import Result, latest
from kitlib.plots.page import score_over_time
from kitlib.tasks.metrics import as_metric, sign_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def table_of_trials(
    results: list[Result], entry: Entry, journal: Journal, errors: Mapping[str, str]
) -> pd.DataFrame:
    """A row for each trial, in the order in which they began. One that failed has no score, and says why."""
    sign = sign_of(as_metric(entry.member.metric))
    finished = {result.name: result for result in latest(results)}
    rows = []
    for name, result in ({result.name: result for result in results} | finished).items():
        config = result.config
        note = journal.notes[name]
        rows.append(
            {
                "trial": name,
                "backbone": name_of(config.backbone),
                "folds": " ".join(map(str, result.folds)),
                "score": sign * result.score if result.folds else None,
                "seconds": round(note.seconds),
                "weight": entry.weights.get(name, 0.0),
                "why": note.why,
                "size": " × ".join(map(str, dict.fromkeys(shape_of(config)))),
                "views": config.tta,
                "stopped": errors.get(name, ""),
            }
        )
    return pd.DataFrame(rows)


def progress_plot(trials: pd.DataFrame, entry: Entry, journal: Journal) -> "Figure":
    scored = trials.dropna(subset="score")
    points = [
        (journal.notes[name].ended, score)
        for name, score in zip(scored["trial"], scored["score"], strict=True)
    ]
    return score_over_time(points, journal.entries, as_metric(entry.member.metric).title)


def how_much_was_chosen(results: list[Result], entry: Entry) -> str:
    finished = latest(results)
    if len(finished) == 1:
        return "It comes from a single trial, so no choice among models flatters its score."
    text = f"It holds {some(entry.weights, 8)}, of {len(finished)} trials. "
    if entry.member.kind in ("probe", "run"):
        return text + "That one was picked on the rows that score it, so the score may be too high."
    text += "Each part of the rows is scored with weights that were chosen without it."
    if entry.on_all_rows is not None:
        text += (
            f" Only some folds could be scored. Expect about {entry.on_all_rows:.4f} on all rows, which "
            "is the score of the trials that have all folds, plus what the others gain on theirs."
        )
    recipes = sum(not result.trial.is_probe for result in finished)
    if recipes > 1:
        text += (
            f" The {recipes} fine-tuning recipes were ranked on some of these rows, which flatters a little."
        )
    return text
