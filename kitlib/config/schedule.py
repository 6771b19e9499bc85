"""The learning rate, and what a fold's validation history says to do next.

All are pure functions of the history, so a resumed fold needs no other state. `higher` says whether a
higher score is better.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from kitlib._functions import calling, mistake
from kitlib.config.config import Config
from kitlib.hardware.batch import RATE_PER_EXAMPLE

History = Sequence[Mapping[str, Any]]
_REFERENCE_START = 5e-6
_REFERENCE_FLOOR = 1e-6
_REFERENCE_DECAY = 0.8
_REFERENCE_RAMP = 5


def peak_rate(config: Config, global_batch: int) -> float:
    return config.learning_rate or RATE_PER_EXAMPLE * global_batch


def epoch_rates(
    config: Config, global_batch: int, steps: int, epoch: int, history: History = (), higher: bool = True
) -> list[float]:
    """The rate of each step of `epoch`, which counts from 0."""
    if callable(config.schedule):
        return [_users_rate(config.schedule, epoch + step / steps) for step in range(steps)]
    peak = peak_rate(config, global_batch)
    if config.schedule == "reference":
        return [_reference_rate(config, peak, epoch)] * steps
    warmup_epochs = config.warmup_epochs
    if warmup_epochs is None:
        warmup_epochs = min(1, config.epochs / 4) if config.schedule == "cosine" else 0
    warmup = int(warmup_epochs * steps)
    total = config.epochs * steps
    if config.schedule == "plateau":
        waits = (stale for _, stale in _staleness(config, history, higher) if stale)
        cuts = sum(stale % config.plateau_patience == 0 for stale in waits)
        peak *= config.plateau_factor**cuts

    def share(step: int) -> float:
        if step < warmup:
            return (step + 1) / warmup
        cosine = (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2
        return cosine if config.schedule == "cosine" else 1.0

    return [peak * share(step) for step in range(epoch * steps, (epoch + 1) * steps)]


def _users_rate(schedule: Callable[[float], Any], epoch: float) -> float:
    with calling("schedule"):
        rate = float(schedule(epoch))
    if not 0 <= rate < math.inf:
        raise mistake("schedule", f"function gave the rate {rate} for epoch {epoch:g}")
    return rate


def _reference_rate(config: Config, peak: float, epoch: int) -> float:
    ramp = _REFERENCE_RAMP if config.warmup_epochs is None else config.warmup_epochs
    start = min(_REFERENCE_START, peak)
    floor = min(_REFERENCE_FLOOR, peak)
    if epoch < ramp:
        return start + (peak - start) * epoch / ramp
    return floor + (peak - floor) * _REFERENCE_DECAY ** (epoch - ramp)


def validates(config: Config, epoch: int) -> bool:
    return (epoch + 1) % config.validate_every == 0 or epoch + 1 == config.epochs


def best_epoch(config: Config, history: History, higher: bool = True) -> int | None:
    """The `epoch` of the best validation so far; the earliest, in a tie."""
    return max((epoch for epoch, stale in _staleness(config, history, higher) if stale == 0), default=None)


def is_over(config: Config, history: History, higher: bool = True) -> bool:
    longest = max((stale for _, stale in _staleness(config, history, higher)), default=0)
    return len(history) >= config.epochs or longest >= (config.early_stopping or math.inf)


def _staleness(config: Config, history: History, higher: bool = True) -> Iterator[tuple[int, int]]:
    """For each validated epoch, how many validations ago the best one was."""
    sign = 1 if config.monitor == "val_score" and higher else -1
    best = -math.inf
    stale = 0
    for row in history:
        if row[config.monitor] is not None:
            value = sign * row[config.monitor]
            if value > best:
                best = value
                stale = 0
            else:
                stale += 1
            yield row["epoch"], stale
