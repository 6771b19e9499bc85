"""Projecting how long the work will take, and stopping in time, from what has been timed so far."""

from kitlib._arguments import real_number
from kitlib.hardware import machine
from kitlib.hardware.hosts import on_leader, say

_SAFETY = 1.2


class OutOfTime(Exception):
    """What comes next would not end within `hours`."""


class Budget:
    def __init__(self, hours: float | None) -> None:
        self.hours = None if hours is None else real_number("hours", hours, "(0, inf)")
        self.step_seconds = self.call_seconds = self.save_seconds = 0.0  # Unknown until measured.
        self.to_project: tuple[int, int] | None = None  # All the steps and prediction calls that are to come.

    def timed_step(self, seconds: float) -> None:
        self.step_seconds = seconds
        if work := self.to_project:
            self.to_project = None
            say(
                f"\rProjection from the first timed steps: {work[0]:,} steps of {seconds:.3f} s, and "
                f"prediction, take about {duration(self.seconds(*work))}."
            )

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
