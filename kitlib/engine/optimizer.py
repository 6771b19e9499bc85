"""One update: Keras's optimizer, then the backbone's own rates, the weight bounds and the moving average."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from kitlib._functions import calling, mistake
from kitlib.config.config import Config

_ADAMW_DECAY = 0.01


class Updater:
    def __init__(
        self, config: Config, variables: Sequence[keras.Variable], depths: Sequence[int | None]
    ) -> None:
        """`depths` counts the backbone's blocks above each variable, and is None for those of the head."""
        self._config, self._depths = config, depths
        self._is_kernel = ["kernel" in one.name or one.name == "embeddings" for one in variables]
        self.keras = _keras_optimizer(config)
        if config.clip_norm:
            self.keras.global_clipnorm = config.clip_norm
        if not hasattr(self.keras, "_exclude_from_weight_decay"):  # The user's own choice stands.
            others = [one for one, kernel in zip(variables, self._is_kernel, strict=True) if not kernel]
            self.keras.exclude_from_weight_decay(var_list=others)
        self.keras.build(variables)
        names = [variable.name for variable in self.keras.variables]
        if "learning_rate" not in names:
            raise mistake("optimizer", "has a schedule of its own. Give that as Config(schedule=...)")
        self.count_index, self.rate_index = names.index("iteration"), names.index("learning_rate")

    def tuning(self, steps_per_epoch: int) -> dict[str, np.ndarray]:
        """What sets the backbone apart from the head, if anything. Like the rate, it is an input."""
        config = self._config
        if config.backbone_lr == config.layer_decay == 1 and not config.freeze_epochs:
            return {}
        factors = [config.backbone_lr * config.layer_decay ** (depth or 0) for depth in self._depths]
        frozen_steps = np.array(config.freeze_epochs * steps_per_epoch, np.int32)
        return {"factors": np.array(factors, np.float32), "frozen_steps": frozen_steps}

    def is_frozen(self, state: list[Any], tuning: Mapping[str, Any]) -> Any:
        return state[self.count_index] < tuning["frozen_steps"]

    def update(
        self, state: list[Any], gradients: list[Any], weights: list[Any], rate: Any, tuning: Mapping[str, Any]
    ) -> tuple[list[Any], list[Any]]:
        state = [rate if index == self.rate_index else value for index, value in enumerate(state)]
        moved, after = self.keras.stateless_apply(state, gradients, weights)
        if not tuning:
            return self._bounded(moved), after
        # The backbone counts its steps from the thaw, or Adam's first ones would be several times too long.
        count = state[self.count_index]
        state[self.count_index] = count - jnp.minimum(count, tuning["frozen_steps"]).astype(count.dtype)
        thawed, _ = self.keras.stateless_apply(state, gradients, weights)
        factors = jnp.where(count < tuning["frozen_steps"], 0, tuning["factors"])
        backbone = [index for index, depth in enumerate(self._depths) if depth is not None]
        for index in backbone:  # An update is in proportion to the rate, and so is the decay.
            moved[index] = weights[index] + factors[index] * (thawed[index] - weights[index])
        moved = self._bounded(moved)
        for index in backbone:
            moved[index] = jnp.where(factors[index] > 0, moved[index], weights[index])
        return moved, after

    def _bounded(self, weights: list[Any]) -> list[Any]:
        low, high = self._config.clip_weight_min, self._config.clip_weight_max
        if low is None and high is None:
            return weights
        return [jnp.clip(one, low, high) if self._is_kernel[n] else one for n, one in enumerate(weights)]

    def average(self, averaged: Any, weights: Any, state: list[Any]) -> Any:
        # The decay starts low, or a short run's average would still be its initial weights.
        count = state[self.count_index]
        decay = jnp.minimum(self._config.ema or 0.0, (1 + count) / (10 + count))

        def blend(old: jax.Array, new: jax.Array) -> jax.Array:
            return old + (1 - decay) * (new - old) if jnp.issubdtype(new.dtype, jnp.floating) else new

        return jax.tree.map(blend, averaged, weights)


def _keras_optimizer(config: Config) -> keras.Optimizer:
    if callable(config.optimizer):
        with calling("optimizer"):
            own = config.optimizer()
        if not isinstance(own, keras.Optimizer) or own.built:
            raise mistake("optimizer", f"function must return a new Keras optimizer, but gave {own!r}")
        return own
    if config.optimizer == "sgd":
        return keras.optimizers.SGD(momentum=config.momentum, weight_decay=config.weight_decay or None)
    if config.optimizer == "adamw" and config.weight_decay is None:
        return keras.optimizers.AdamW(weight_decay=_ADAMW_DECAY)
    return keras.optimizers.Adam(weight_decay=config.weight_decay or None)  # Keras's is the decoupled one.
