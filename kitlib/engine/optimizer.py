"""One update: Keras's optimizer, then the weight bounds and the moving average."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras

from kitlib._functions import calling, mistake
from kitlib.config.recipe import Config

_ADAMW_DECAY = 0.01


class Updater:
    def __init__(self, config: Config, variables: Sequence[keras.Variable]) -> None:
        self._config = config
        self._is_kernel = [
            "kernel" in variable.name or variable.name == "embeddings" for variable in variables
        ]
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

    def update(
        self, state: list[Any], gradients: list[Any], weights: list[Any], rate: Any
    ) -> tuple[list[Any], list[Any]]:
        state = [rate if index == self.rate_index else value for index, value in enumerate(state)]
        weights, state = self.keras.stateless_apply(state, gradients, weights)
        low, high = self._config.clip_weight_min, self._config.clip_weight_max
        if low is not None or high is not None:
            weights = [
                jnp.clip(w, low, high) if kernel else w
                for w, kernel in zip(weights, self._is_kernel, strict=True)
            ]
        return weights, state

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
