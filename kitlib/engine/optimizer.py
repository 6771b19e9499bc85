"""One update: Keras's optimizer, then the weight bounds and the moving average."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras

from kitlib.config.recipe import Config

_ADAMW_DECAY = 0.01


class Updater:
    def __init__(self, config: Config, variables: Sequence[keras.Variable]) -> None:
        self._config = config
        self._is_kernel = [
            "kernel" in variable.name or variable.name == "embeddings" for variable in variables
        ]
        shared = {"global_clipnorm": config.clip_norm, "weight_decay": config.weight_decay or None}
        if config.optimizer == "sgd":
            self.keras = keras.optimizers.SGD(momentum=config.momentum, **shared)
        elif config.optimizer == "adamw" and config.weight_decay is None:
            self.keras = keras.optimizers.AdamW(weight_decay=_ADAMW_DECAY, global_clipnorm=config.clip_norm)
        else:
            self.keras = keras.optimizers.Adam(**shared)  # Keras's weight_decay is the decoupled one.
        others = [variable for variable, kernel in zip(variables, self._is_kernel, strict=True) if not kernel]
        self.keras.exclude_from_weight_decay(var_list=others)
        self.keras.build(variables)
        positions = {id(variable): index for index, variable in enumerate(self.keras.variables)}
        self.count_index = positions[id(self.keras.iterations)]
        self.rate_index = positions[id(self.keras.learning_rate)]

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
