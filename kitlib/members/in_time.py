"""Predicting a test set as a code competition's hidden run must: from the files, and within its time."""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import pandas as pd

from kitlib._errors import KitError, some
from kitlib.hardware.clock import duration
from kitlib.hardware.hosts import say
from kitlib.members.base import Member, Request, Speeds

_SAFETY = 1.25
_CLOSING_SECONDS = 2  # For combining the members and writing the file,
_CLOSING_SECONDS_A_ROW = 1e-4  # and this for each row.


@dataclass(frozen=True)
class Plan:
    """What is left of a member, and how much each of its runs and probes does."""

    member: Member
    request: Request
    dropped: tuple[str, ...] = ()  # The names of runs and probes.

    def losses(self) -> str:
        """What it gives up, in words."""
        views = self.request.most_views
        folds = self.request.most_folds
        losses = [
            f"all but {views} view(s)" if views else "",
            f"all but {folds} fold(s) of each run" if folds else "",
            some(map(repr, self.dropped), 20),
        ]
        return "; ".join(filter(None, losses))


def predict_in_time(
    member: Member, request: Request, hours: float | None, hidden_rows: int | None
) -> pd.DataFrame:
    """`hidden_rows` is the size of a test set that this one only stands for."""
    deadline = time.monotonic() + 3600 * (hours or math.inf)
    rows = len(request.table)
    with member._opened(request, again=True) as request:
        stored = {}
        for model in member._image_models():
            if (predictions := model._stored_predictions(member._request_for(model, request))) is not None:
                stored[model._key] = predictions
        if stored:
            say(
                f"{len(stored)} model(s) predicted these very pixels in training, and give those predictions."
            )
        plan = Plan(member, request)
        is_projected = hidden_rows is not None and hidden_rows > rows
        if is_projected or (hours and len(stored) < len(member._image_models())):
            speeds = member._speeds(request)
            left = deadline - time.monotonic()
            if hidden_rows and is_projected:
                _project(plan, speeds, hidden_rows, left)
            plan = _fitting(plan, speeds, rows, left, stored)
        if plan.losses():
            say(f"To end within {duration(3600 * (hours or 0))}, this drops {plan.losses()}.")
        return plan.member._predict_opened(plan.request, stored)


def _project(whole: Plan, speeds: Speeds, rows: int, left: float) -> None:
    """Raises in the visible run what the hidden one would."""
    seconds = speeds.seconds(whole.member, whole.request, rows)
    say(f"Projection: {rows:,} hidden images would take about {duration(seconds)} here.")
    if losses := _fitting(whole, speeds, rows, left, {}).losses():
        say(f"To end in time, the hidden run would drop {losses}.")


def _fitting(whole: Plan, speeds: Speeds, rows: int, left: float, stored: Mapping[str, object]) -> Plan:
    """The fullest plan that ends in time. Models whose predictions are `stored` cost nothing."""
    closing = _CLOSING_SECONDS + _CLOSING_SECONDS_A_ROW * rows
    for plan in _ever_smaller(whole, stored):
        needed = _SAFETY * speeds.seconds(plan.member, plan.request, rows, stored) + closing
        if needed <= left:
            return plan
    raise KitError(
        f"There is too little time: {rows:,} images take about {duration(needed)} even with one view, one "
        f"fold and as few members as can be, and {duration(max(left, 0))} is left. Allow more hours, or use "
        "a smaller model or a faster machine."
    )


def _ever_smaller(plan: Plan, stored: Mapping[str, object]) -> Iterator[Plan]:
    """Views go first, since they add least. Then go folds, and last the members of least weight."""
    yield plan
    models = [model for model in plan.member._image_models() if model._key not in stored]
    efforts = [model._effort(plan.member._request_for(model, plan.request)) for model in models]
    views = max((effort.views for effort in efforts), default=1)
    while views > 1:
        views //= 2
        plan = replace(plan, request=replace(plan.request, most_views=views))
        yield plan
    for folds in range(max((effort.folds for effort in efforts), default=1) - 1, 0, -1):
        plan = replace(plan, request=replace(plan.request, most_folds=folds))
        yield plan
    shares = plan.member._shares()
    for model in sorted(models, key=lambda model: shares[model._key]):
        if lighter := plan.member._without(model):
            kept = {part._key for part in lighter._image_models()}
            dropped = [part.name for part in plan.member._image_models() if part._key not in kept]
            plan = Plan(lighter, plan.request, (*plan.dropped, *dropped))
            yield plan
