import numpy as np
import pytest

import kitlib as kit
from kitlib.config import schedule
from tests.support import LINEAR, head_of, relabelled


def history(*scores):
    return [{"epoch": epoch, "val_score": score, "val_loss": score} for epoch, score in enumerate(scores, 1)]


@pytest.mark.parametrize("batch", [32, 256])
def test_the_reference_preset_follows_the_reference_formula(batch):
    peak = 1.25e-6 * batch
    expected = [5e-6 + (peak - 5e-6) * epoch / 5 for epoch in range(6)]
    while len(expected) < 12:
        expected.append(1e-6 + (expected[-1] - 1e-6) * 0.8)
    rates = [schedule.epoch_rates(kit.Config.preset("reference"), batch, 3, epoch) for epoch in range(12)]
    np.testing.assert_allclose(rates, np.repeat(expected, 3).reshape(12, 3), rtol=1e-12)


def test_cosine_warms_up_to_the_literal_peak_and_falls_towards_zero():
    config = kit.Config(epochs=3, warmup_epochs=1, learning_rate=0.4)
    rates = [rate for epoch in range(3) for rate in schedule.epoch_rates(config, 256, 2, epoch)]
    np.testing.assert_allclose(rates, [0.2, 0.4, 0.4, 0.3414, 0.2, 0.0586], atol=1e-4)


def test_plateau_cuts_the_rate_after_each_stretch_without_progress():
    config = kit.Config(schedule="plateau", learning_rate=1, plateau_factor=0.1, plateau_patience=2)
    scores = [0.5, 0.6, 0.6, 0.55, 0.7, 0.6, 0.6]
    rates = [schedule.epoch_rates(config, 8, 1, n, history(*scores[:n]))[0] for n in range(8)]
    np.testing.assert_allclose(rates, [1, 1, 1, 1, 0.1, 0.1, 0.1, 0.01])


def test_monitor_chooses_the_direction_and_epochs_without_validation_do_not_count():
    config, rows = kit.Config(early_stopping=2), history(0.5, None, 0.7, None, 0.6)
    assert (schedule.best_epoch(config, rows), schedule.is_over(config, rows)) == (3, False)
    by_loss = config.replace(monitor="val_loss")
    assert (schedule.best_epoch(by_loss, rows), schedule.is_over(by_loss, rows)) == (1, True)


def test_the_optimizer_gets_the_rates_and_validation_comes_when_asked(fit, train):
    config = LINEAR.replace(schedule="reference", learning_rate=None, epochs=7, validate_every=3)
    epochs = fit(config, train, folds=[0]).history
    np.testing.assert_allclose(
        epochs["learning_rate"], [5e-6, 6e-6, 7e-6, 8e-6, 9e-6, 1e-5, 8.2e-6], rtol=1e-6
    )
    assert epochs.dropna()["epoch"].tolist() == [3, 6, 7]


def test_early_stopping_and_the_best_epoch_act_and_are_flagged(fit, train):
    frame = train.table.frame
    # The folds' labels are opposite, so each epoch makes the validation loss worse.
    opposed = relabelled(train, "opposed", opposed=frame["target"] ^ frame["fold"])
    config = LINEAR.replace(
        schedule="constant", epochs=9, monitor="val_loss", early_stopping=2, best_epoch=True
    )
    stopped = fit(config, opposed)
    assert stopped.history["epoch"].tolist() == [1, 2, 3] * 2
    one_epoch = fit(LINEAR.replace(schedule="constant", epochs=1), opposed)
    np.testing.assert_array_equal(head_of(stopped)[0], head_of(one_epoch)[0])
    assert stopped.oof.equals(one_epoch.oof)
    assert (
        "best_epoch" in repr(stopped) and "early_stopping" in repr(stopped) and "optimistic" in repr(stopped)
    )
    assert "optimistic" not in repr(one_epoch)
