"""Every count of training, prediction and the plots is refused at once above its limit."""

import json
from dataclasses import fields

import pytest

import kitlib as kit
from kitlib.store.released import migrated
from tests.compatibility.released import RELEASE
from tests.support import TINY

HUGE = 10**13


@pytest.mark.parametrize("settings", [kit.Config, kit.Augment])
def test_every_whole_number_among_the_settings(settings):
    names = [one.name for one in fields(settings) if one.type in (int, int | None)]
    assert names
    for name in names:
        with pytest.raises(kit.KitError, match=f"{name}={HUGE}"):
            settings(**{name: HUGE})


def test_the_counts_of_calls(run, train):
    calls = [
        lambda: kit.setup(cores_per_replica=HUGE),
        lambda: kit.diagnose(TINY, train, batches=HUGE),
        lambda: run.predict(train, tta=HUGE),
        lambda: run.estimate_hours(train, None, rows=HUGE),
        lambda: kit.plots.samples(train, count=HUGE),
        lambda: kit.plots.mistakes(run, train, count=HUGE),
        lambda: kit.plots.augmentations(TINY, train, count=HUGE),
        lambda: kit.plots.gradcam(run, train, count=HUGE),
        lambda: kit.plots.schedule(TINY, train, replicas=HUGE),
    ]
    for call in calls:
        with pytest.raises(kit.KitError, match=f"={HUGE} is not valid. Give a whole number from 1 to"):
            call()
    with pytest.raises(kit.KitError, match="too many to draw"):
        kit.plots.schedule(TINY.replace(epochs=100_000, epoch_size=100_000), train, replicas=1)


def test_a_stored_wait_longer_than_any_run_still_opens():
    assert kit.Config.from_json(json.dumps({"version": 2, "early_stopping": HUGE})).early_stopping == 100_000
    stored = json.loads((RELEASE / "runs/own_backbone/run.json").read_text())
    stored["config"]["validate_every"] = HUGE
    assert kit.Config(**migrated(stored)["config"]).validate_every == 100_000
