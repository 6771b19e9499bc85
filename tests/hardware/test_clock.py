import pytest

from kitlib.hardware import clock


@pytest.mark.parametrize(
    ("durations", "most", "median"),
    [([50, 1, 9, 2], 3, 2), ([50, *[1] * 7], 200, 1), ([50, *[0.25] * 12], 200, 0.25)],
    ids=["at most", "a few slow calls", "more quick calls"],
)
def test_the_timer_leaves_out_the_first_call_and_takes_the_median(durations, most, median, monkeypatch):
    spent = []
    monkeypatch.setattr(clock.time, "perf_counter", lambda: sum(spent))
    assert clock.seconds_of(lambda: spent.append(durations[len(spent)]), most) == median
    assert spent == durations
