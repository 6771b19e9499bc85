import numpy as np
import pytest

import kitlib as kit
from kitlib.config.blueprint import Blueprint
from kitlib.engine import losses
from kitlib.inputs.targets import class_weights_of
from kitlib.tasks.kinds import Binary, Multiclass
from tests.support import LINEAR, head_of

BINARY, THREE = Binary(("0", "1")), Multiclass(("a", "b", "c"))
LABELS, P = np.array([[1.0], [0.0]]), np.array([[0.8], [0.4]])


def mean_loss(config, task, *arrays):
    return losses.mean_loss(Blueprint(config, task, {}).heads[0], *arrays)


def binary_loss(weights=1.0, **settings):
    return mean_loss(kit.Config(**settings), BINARY, LABELS, np.log(P / (1 - P)), weights)


def test_the_binary_losses_by_hand():
    assert binary_loss() == pytest.approx(-np.log(0.8 * 0.6) / 2)
    assert binary_loss(np.array([[3], [1]])) == pytest.approx(-np.log(0.8**3 * 0.6) / 2)
    assert binary_loss(label_smoothing=0.2) == pytest.approx(
        -(0.9 * np.log(0.8 * 0.6) + 0.1 * np.log(0.2 * 0.4)) / 2
    )
    assert binary_loss(loss="focal", focal_gamma=3) == pytest.approx(
        -(0.2**3 * np.log(0.8) + 0.4**3 * np.log(0.6)) / 2
    )


def test_the_softmax_loss_by_hand():
    p, config = np.array([[0.5, 0.3, 0.2]]), kit.Config(label_smoothing=0.3)
    expected = -np.log(p[0]) @ [0.1, 0.8, 0.1]
    assert mean_loss(config, THREE, np.array([[0, 1.0, 0]]), np.log(p) + 500, 1.0) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("targets", "labels", "weights", "expected"),
    [
        (BINARY, [[1], [0], [0], [0]], "balanced", [2, 2 / 3, 2 / 3, 2 / 3]),
        (BINARY, [[1], [0], [0.5]], {1: 5}, [5, 1, 3]),
        (THREE, np.eye(3)[[0, 0, 1, 2]], "balanced", [2 / 3, 2 / 3, 4 / 3, 4 / 3]),
        (THREE, np.eye(3), {"b": 4}, [1, 4, 1]),
    ],
)
def test_class_weights(targets, labels, weights, expected):
    found = targets.loss_weights(
        np.array(labels, float),
        np.arange(len(labels)),
        class_weights_of(targets, kit.Config(class_weights=weights).class_weights),
    )
    np.testing.assert_allclose(found[:, 0], expected, rtol=1e-6)


def test_weights_for_an_unknown_class_are_refused():
    with pytest.raises(kit.KitError, match="a, b, c"):
        class_weights_of(THREE, {"z": 2})


def test_a_class_with_no_weight_is_not_learnt(fit, train):
    run = fit(LINEAR.replace(class_weights={0: 0}, epochs=4), train, folds=[0])
    assert run.oof.query("target == 0")["pred"].mean() > 0.5
    assert head_of(run)[1] > 1


def test_a_loss_of_the_users_own_is_the_one_that_is_minimised(fit, train):
    run = fit(LINEAR.replace(loss=lambda y, p: (1 - y - p) ** 2, epochs=4), train)
    assert run.score < 0.05


def test_a_loss_that_takes_the_mean_itself_is_refused(fit, train):
    with pytest.raises(kit.KitError, match="one loss per example"):
        fit(LINEAR.replace(loss=lambda y, p: ((y - p) ** 2).mean()), train)


def test_a_nan_loss_stops_the_run(fit, train):
    with pytest.raises(kit.KitError, match=r"loss became nan at step 1 of fold 0, epoch 1.*learning_rate"):
        fit(LINEAR.replace(loss=lambda y, p: (-p) ** 0.5), train)
