import numpy as np
import pytest

from kitlib import KitError
from kitlib.scoring.ensemble import combine, ranks

A, B = np.array([[0.1], [0.5], [0.5]]), np.array([[0.9], [0.2], [0.8]])


@pytest.mark.parametrize(
    ("method", "weights", "expected"),
    [
        ("mean", None, [0.5, 0.35, 0.65]),
        ("mean", [3, 1], [0.3, 0.425, 0.575]),
        ("rank", None, [1 / 2, 5 / 12, 7 / 12]),
        ("rank", [0, 0.9], [5 / 6, 1 / 6, 1 / 2]),
        ("logit", None, [1 / 2, 1 / 3, 2 / 3]),
    ],
)
def test_averages_worked_out_by_hand(method, weights, expected):
    assert combine([A, B], method, weights)[:, 0] == pytest.approx(expected)


def test_logits_survive_certainty_and_keep_classes_summing_to_one():
    assert combine([np.float32([[0], [1]])] * 2, "logit")[:, 0] == pytest.approx([0, 1])
    assert combine(
        [np.array([[0.7, 0.2, 0.1]]), np.array([[0.1, 0.1, 0.8]])], "logit"
    ).sum() == pytest.approx(1)


def test_ranks_are_taken_within_folds_of_any_size():
    assert ranks(np.array([[1.0], [9], [2], [5]]), np.array([0, 1, 0, 2]))[:, 0].tolist() == [
        0.25,
        0.5,
        0.75,
        0.5,
    ]


@pytest.mark.parametrize("weights", [[1], [0, 0], [2, -1], [1, np.nan]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(KitError, match="weight"):
        combine([A, B], "mean", weights)


def test_logits_need_probabilities():
    with pytest.raises(KitError, match="needs probabilities"):
        combine([A, B * 3], "logit")
