from collections import Counter

import numpy as np
import pytest

import kitlib as kit
from kitlib.inputs.batches import Sampler, TrainingBatches
from kitlib.inputs.examples import Examples
from tests.support import LINEAR, TINY, folder_of, table_of

ROWS = np.arange(1000)
POSITIVE = ROWS < 30


def test_an_epoch_is_every_row_once_in_an_order_of_its_own():
    orders = [
        Sampler(kit.Config(seed=seed), fold, ROWS, POSITIVE).order(epoch)
        for seed, fold, epoch in [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 0, 0)]
    ]
    assert all(sorted(order) == ROWS.tolist() for order in orders)
    assert len({tuple(order) for order in orders}) == 4


def test_down_sampling_keeps_the_positives_and_draws_new_negatives():
    sampler = Sampler(kit.Config(positive_share=0.25), 0, ROWS, POSITIVE)
    first, second = set(sampler.order(0)), set(sampler.order(1))
    assert sampler.size == len(first) == 120
    assert set(range(30)) <= first & second and len(first & second) < 55


def test_up_sampling_repeats_the_positives_evenly():
    counts = Counter(Sampler(kit.Config(positive_share=0.5, resample="up"), 0, ROWS, POSITIVE).order(0))
    assert {counts[row] for row in range(30)} == {32, 33} and {counts[row] for row in range(30, 1000)} == {1}


def test_isic_2024_at_one_to_one_has_two_steps_unless_the_epoch_is_given_a_size():
    rows = np.arange(401_059 * 4 // 5)
    config, positive = kit.Config(positive_share=0.5), rows < 393 * 4 // 5
    assert kit.steps_per_epoch(Sampler(config, 0, rows, positive).size, 32, 8) == 2
    order = Sampler(config.replace(epoch_size=6280), 0, rows, positive).order(0)
    assert (len(order), positive[order].sum()) == (6280, 3140) and len(set(order)) > 3400


def test_a_share_below_the_datas_own_is_refused():
    with pytest.raises(kit.KitError, match="already have"):
        Sampler(kit.Config(positive_share=0.01), 0, ROWS, POSITIVE)


def test_the_steps_follow_the_resampled_rows(fit, train):
    positives = train.table.frame.query("fold == 1")["target"].sum()
    run = fit(LINEAR.replace(positive_share=0.5, epochs=1), train, folds=[0])
    assert run.history["step"].tolist() == [2 * positives // 8] != [48 // 8]


def test_the_tables_row_order_changes_no_batch(train):
    shuffled = kit.open_records(folder_of(train), table_of(train.table.frame.sample(frac=1, random_state=0)))
    ids = [
        r.ids[TrainingBatches(TINY, Examples(TINY, r), 0, 8).examples(1)].tolist() for r in (train, shuffled)
    ]
    assert ids[0] == ids[1]
