"""`list_runs`: the members of a folder in order of merit, each with its distance from the best."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib._arguments import local_path
from kitlib._errors import KitError, warn
from kitlib._files import PathLike
from kitlib.data.tables.table import FOLD
from kitlib.members.base import Member, holds_rows_out
from kitlib.members.compare import compare, score_table
from kitlib.members.fold_models import FoldModels
from kitlib.members.pool import folds_text, line_up
from kitlib.runs.loading import holds_member, open_member
from kitlib.runs.run import Run
from kitlib.scoring.intervals import POOLED
from kitlib.tasks.metrics import Metric, as_metric, can_score, sign_of

_UNKNOWN = (np.nan, np.nan, np.nan)
_COLUMNS = ["run", "metric", "score", "low", "high", "note", "folds", "difference"]
_COLUMNS += ["difference_low", "difference_high"]


def list_runs(folder: PathLike, metric: str | Metric | None = None) -> pd.DataFrame:
    """See what has been tried, as a leaderboard.

    Args:
        folder: The folder that holds the folders of runs, probes and saved members.
        metric: Score every member with this. By default each has its own, and each metric its own best.

    Returns:
        A row for each member, best first: its `score` on its finished `folds`, its `difference` from the best
        on the folds that both have, the 95% intervals of both, and the settings in which they differ. Members
        of fewer folds than the best follow it, even where their difference is in their favour.

    >>> kit.list_runs("runs")["run"].tolist()
    ['tiny']
    """
    members = {}
    for place in sorted(filter(Path.is_dir, local_path("folder", folder).glob("*"))):
        try:
            if holds_member(place):
                member = open_member(place, for_scores=True)
                _ = holds_rows_out(member) and member.oof  # Damaged predictions show only when they are read.
                members[place.name] = member
        except Exception as error:  # Whatever is wrong with one folder, the others are still of use.
            warn(f"Leaving out '{place.name}': {error}")
    if not members:
        raise KitError(f"There are no runs in '{folder}'. Give the folder that holds the `out` folders.")
    board = leaderboard(members, metric)
    settings = pd.DataFrame([_settings(members[name]) for name in board["run"]])
    with_config = settings.loc[[isinstance(members[name], FoldModels) for name in board["run"]]]
    differing = [name for name in settings if name != "metric" and with_config[name].map(repr).nunique() > 1]
    return board.join(settings[differing])


@dataclass(eq=False)
class _Standing:
    name: str
    member: Member
    metric: Metric
    notes: list[str]
    folds: list[int] = field(default_factory=list)  # Those that are scored.
    score: tuple[float, ...] = _UNKNOWN  # With the ends of its interval.
    difference: tuple[float, ...] = _UNKNOWN

    def merit(self, value: float, folds: int = 0) -> tuple[bool, int, float]:
        """Sorts the best first."""
        return bool(np.isnan(value)), -folds, -sign_of(self.metric) * float(np.nan_to_num(value))

    def row(self) -> list[object]:
        note = "; ".join(filter(None, self.notes))
        folds = ", ".join(map(str, self.folds))
        return [self.name, self.metric.name, *self.score, note, folds, *self.difference]


def leaderboard(members: dict[str, Member], metric: str | Metric | None) -> pd.DataFrame:
    """A row for each member. One that cannot be scored says why in `note`."""
    standings = [_standing(name, member, metric) for name, member in members.items()]
    ordered = []
    for used in sorted(dict.fromkeys(standing.metric for standing in standings), key=str):
        rivals = [standing for standing in standings if standing.metric == used]
        # A score on fewer folds is a score on other rows, so it cannot make a member the best.
        best = min(rivals, key=lambda rival: rival.merit(rival.score[0], len(rival.folds)))
        for rival in rivals:
            if rival.folds:
                _set_against(rival, best, metric)
        whole = [rival for rival in rivals if rival.folds == best.folds]
        others = [rival for rival in rivals if rival.folds != best.folds]
        ordered += sorted(whole, key=lambda rival: rival.merit(rival.score[0]))
        ordered += sorted(others, key=lambda rival: rival.merit(rival.difference[0]))
    return pd.DataFrame([standing.row() for standing in ordered], columns=_COLUMNS)


def _standing(name: str, member: Member, metric: str | Metric | None) -> _Standing:
    standing = _Standing(
        name, member, as_metric(member.metric if metric is None else metric), [_state(member)]
    )
    folds = sorted(set(member.oof[FOLD])) if holds_rows_out(member) else []
    if not folds:
        return standing
    try:
        if can_score(standing.metric):
            pool = line_up({name: member}, None, metric, allow_parts=True).as_scored()
            standing.metric = pool.metric
            scores = score_table(pool, [name], pool.predictions)[0]
        else:  # The user's own function is not at hand, so the stored scores serve.
            scores = member.scores
            if FOLD in scores and len(folds) > 1:
                scores = scores[scores[FOLD] == POOLED]
    except KitError as error:
        standing.notes.append(f"not scored: {error}")
        return standing
    standing.folds = folds
    if len(scores):
        standing.score = tuple(scores[["score", "low", "high"]].iloc[0])
    return standing


def _set_against(rival: _Standing, best: _Standing, metric: str | Metric | None) -> None:
    if rival is best:
        rival.difference = (0.0, 0.0, 0.0)
    elif not can_score(rival.metric):
        if rival.folds == best.folds:
            rival.difference = (rival.score[0] - best.score[0], np.nan, np.nan)
        rival.notes.append("pass metric= for the difference's interval")
    else:
        try:
            result = compare(rival.member, best.member, metric=metric)
        except KitError as error:
            rival.notes.append(f"not compared with '{best.name}': {str(error).partition('. ')[0]}")
            return
        rival.difference = (result.difference, result.low, result.high)
        shared = [fold for fold in rival.folds if fold in best.folds]
        if shared != best.folds:
            rival.notes.append(f"compared on {folds_text(shared)}")


def _state(member: Member) -> str:
    if isinstance(member, Run) and not member.complete:
        return f"not complete: {len(member.folds_left)} fold(s) left"
    if not holds_rows_out(member):
        return "a fit on all rows"
    return "may be optimistic: see its caveats" if member.caveats else ""


def _settings(member: Member) -> dict[str, object]:
    settings = member.config.to_dict() if isinstance(member, FoldModels) else {}
    return settings | ({"global_batch": member._manifest.global_batch} if isinstance(member, Run) else {})
