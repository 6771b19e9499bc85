"""Timing work, projecting how long the rest will take, and stopping in time."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from kitlib._arguments import real_number
from kitlib._errors import KitError, setting
from kitlib.hardware import machine
from kitlib.hardware.hosts import on_leader, say

CHECKED_EVERY = 16  # Steps or prediction calls between looks at the clock.
MOST_TIMED_CALLS = 200
_LEAST_TIMED_CALLS = 7
_TIMED_SECONDS = 3
_SAFETY = 1.2
_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)


class TooLittleTime(KitError):
    """The work would not end by its deadline."""


@contextmanager
def ending_by(deadline: float | None) -> Iterator[None]:
    """Within this, `keep_time` gives up at this monotonic time, or at an earlier one that is set already.

    None lifts the deadline, for work that must not be cut short.
    """
    token = _deadline.set(math.inf if deadline is None else min(deadline, _deadline.get()))
    try:
        yield
    finally:
        _deadline.reset(token)


def seconds_left() -> float:
    return _deadline.get() - time.monotonic()


def keep_time(work: str) -> None:
    """Every loop that can be long calls this in each round."""
    if seconds_left() <= 0:
        raise TooLittleTime(f"There is too little time for {work}. Raise {setting('hours')}.")


def seconds_of(work: Callable[[], object], most: int = MOST_TIMED_CALLS) -> float:
    """The median time of a call of `work`, after one call that warms it up.

    It times a few calls, more if they are quick, and never more than `most`. Every host makes the same
    number of calls, so `work` may be a step that they take together. Each gets its own median.
    """
    work()
    seconds: list[float] = []
    while len(seconds) < most:
        if len(seconds) >= _LEAST_TIMED_CALLS and on_leader(lambda: sum(seconds) >= _TIMED_SECONDS):
            break
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


class OutOfTime(Exception):
    """What comes next would not end within `hours`."""


class Budget:
    def __init__(self, hours: float | None) -> None:
        self.hours = None if hours is None else real_number("hours", hours, "(0, inf)")
        self.step_seconds = self.call_seconds = self.save_seconds = 0.0  # Unknown until measured.
        self._to_project: list[int] = []

    def expect(self, work: Iterable[tuple[int, int]]) -> None:
        """Each fold's steps and prediction calls, to project the time from once a step is timed."""
        self._to_project = list(map(sum, zip(*work, strict=True)))

    def recall_step(self, seconds: float) -> None:
        """From an earlier session, until one is timed here."""
        self.step_seconds = self.step_seconds or seconds

    def timed_step(self, seconds: float, steps: int = 0, calls: int = 0) -> None:
        """`steps` and `calls` are left before the next save."""
        self.step_seconds = seconds
        if work := self._to_project:
            self._to_project = []
            say(
                f"\rProjection from the first timed steps: {work[0]:,} steps of {seconds:.3f} s, and "
                f"prediction, take about {duration(self.seconds(*work))}."
            )
        if steps:
            self.require(steps, calls)

    def timing_calls(self, calls: int) -> Callable[[int], None]:
        """What to tell how many of these prediction calls are done."""
        began = time.perf_counter()

        def on_call(done: int) -> None:
            self.call_seconds = (time.perf_counter() - began) / done
            if done % CHECKED_EVERY == 0:
                self.require(calls=calls - done)

        return on_call

    def timed_write(self, seconds: float) -> None:
        """One write may be under way when the last is asked for."""
        self.save_seconds = max(self.save_seconds, 2 * seconds)

    def seconds(self, steps: int = 0, calls: int = 0) -> float:
        """For these training steps and prediction calls, and for saving their result."""
        # Until one is timed, a prediction is taken to cost a third of a step: a pass forward, and none back.
        call_seconds = self.call_seconds or self.step_seconds / 3
        return steps * self.step_seconds + calls * call_seconds + self.save_seconds

    def require(self, steps: int = 0, calls: int = 0) -> None:
        if self.hours is None:
            return
        limit = self.hours * 3600
        if on_leader(lambda: machine.seconds_used() + _SAFETY * self.seconds(steps, calls) >= limit):
            raise OutOfTime

    def why_stopped(self) -> str:
        used = on_leader(machine.seconds_used)
        start = "this process" if machine.platform() == "local" else "this machine"
        return (
            f"Stopping here: what comes next would not end within hours={self.hours:g}, which counts from "
            f"the start of {start}, {duration(used)} ago. Go on in a new session, or raise `hours`."
        )


def duration(seconds: float) -> str:
    """
    >>> duration(42), duration(400), duration(30_000)
    ('42 s', '7 min', '8.3 hours')
    """
    if seconds < 100:
        return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 3600 else f"{seconds / 3600:.1f} hours"
