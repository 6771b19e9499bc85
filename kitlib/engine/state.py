"""The values that a training step reads and gives anew."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax

from kitlib.engine.loss_scale import LossScale
from kitlib.tasks.kinds import Array


class Weights(NamedTuple):
    """The values of a Keras model's variables, in Keras's order."""

    trainable: list[Array]
    non_trainable: list[Array]


class Tuning(NamedTuple):
    """What sets the backbone apart from the head. Like the rate, it is an input of the step."""

    factors: Array  # Of the learning rate, for each trainable variable.
    frozen_steps: Array  # Before the backbone thaws.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TrainState:
    """A checkpoint stores the leaves in order, so the order of the fields is part of its format.

    The weights of frozen blocks never change. They are held once, in `frozen`, and `weights` and `average`
    leave them out. `is_frozen` says where they belong among the model's non-trainable variables.
    """

    average: Weights | None  # The moving average, with `ema`.
    frozen: list[Array]
    optimizer: list[Array]
    tuning: Tuning | None
    weights: Weights
    loss_scale: LossScale | None  # In float16.
    is_frozen: tuple[bool, ...] = field(metadata={"static": True})

    @property
    def kept(self) -> Weights:
        """The weights that are validated and kept, without the frozen ones."""
        return self.weights if self.average is None else self.average

    def evaluated(self) -> Weights:
        """The same, as the whole model takes them."""
        return self.whole(self.kept)

    def whole(self, weights: Weights) -> Weights:
        """These weights, with the frozen ones in their places."""
        frozen = iter(self.frozen)
        others = iter(weights.non_trainable)
        non_trainable = [next(frozen if is_frozen else others) for is_frozen in self.is_frozen]
        return Weights(weights.trainable, non_trainable)

    def without_frozen(self) -> "TrainState":
        return replace(self, frozen=[])

    def only_frozen(self) -> "TrainState":
        return replace(self, average=None, optimizer=[], weights=Weights([], []))


def split_frozen(non_trainable: list[Array], is_frozen: tuple[bool, ...]) -> tuple[list[Array], list[Array]]:
    """The frozen values, and the others."""
    pairs = list(zip(non_trainable, is_frozen, strict=True))
    return [value for value, frozen in pairs if frozen], [value for value, frozen in pairs if not frozen]
