"""One update: Keras's optimizer, then the backbone's own rates, the weight bounds and the moving average."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import keras
import numpy as np

from kitlib._functions import calling, mistake
from kitlib.config.config import Config
from kitlib.engine.state import TrainState, Tuning, Weights
from kitlib.tasks.kinds import Array

_ADAMW_DECAY = 0.01


class Updater:
    def __init__(
        self, config: Config, variables: Sequence[keras.Variable], depths: Sequence[int | None]
    ) -> None:
        """`depths` counts the backbone's blocks above each variable, and is None for those of the head."""
        self._config = config
        self._depths = depths
        self._is_kernel = [_is_kernel(variable) for variable in variables]
        self.keras = _keras_optimizer(config)
        if config.clip_norm:
            self.keras.global_clipnorm = config.clip_norm
        if not hasattr(self.keras, "_exclude_from_weight_decay"):  # The user's own choice stands.
            others = [variable for variable in variables if not _is_kernel(variable)]
            self.keras.exclude_from_weight_decay(var_list=others)
        self.keras.build(variables)
        names = [variable.name for variable in self.keras.variables]
        if "learning_rate" not in names:
            raise mistake("optimizer", "has a schedule of its own. Give that as Config(schedule=...)")
        self.count_index = names.index("iteration")
        self.rate_index = names.index("learning_rate")

    def tuning(self, steps_per_epoch: int) -> Tuning | None:
        """None where the backbone trains just as the head does."""
        config = self._config
        if config.backbone_lr == config.layer_decay == 1 and not config.freeze_epochs:
            return None
        factors = [config.backbone_lr * config.layer_decay ** (depth or 0) for depth in self._depths]
        frozen_steps = config.freeze_epochs * steps_per_epoch
        return Tuning(np.array(factors, np.float32), np.array(frozen_steps, np.int32))

    def before_thaw(self, state: TrainState) -> Array:
        return state.tuning is not None and state.optimizer[self.count_index] < state.tuning.frozen_steps

    def update(
        self, state: TrainState, gradients: list[Array], rate: Array
    ) -> tuple[list[Array], list[Array]]:
        """The trainable weights and the optimizer's variables after one step."""
        weights = state.weights.trainable
        optimizer = list(state.optimizer)
        optimizer[self.rate_index] = rate
        moved, optimizer_after = self.keras.stateless_apply(optimizer, gradients, weights)
        if state.tuning is None:
            return self._bounded(moved), optimizer_after

        # The backbone counts its steps from the thaw, or Adam's first ones would be several times too long.
        count = optimizer[self.count_index]
        optimizer[self.count_index] = count - jnp.minimum(count, state.tuning.frozen_steps).astype(
            count.dtype
        )
        thawed, _ = self.keras.stateless_apply(optimizer, gradients, weights)
        factors = jnp.where(self.before_thaw(state), 0, state.tuning.factors)
        backbone = [index for index, depth in enumerate(self._depths) if depth is not None]
        for index in backbone:  # An update is in proportion to the rate, and so is the decay.
            moved[index] = weights[index] + factors[index] * (thawed[index] - weights[index])
        moved = self._bounded(moved)
        for index in backbone:
            moved[index] = jnp.where(factors[index] > 0, moved[index], weights[index])
        return moved, optimizer_after

    def _bounded(self, weights: list[Array]) -> list[Array]:
        low = self._config.clip_weight_min
        high = self._config.clip_weight_max
        if low is None and high is None:
            return weights
        pairs = zip(weights, self._is_kernel, strict=True)
        return [jnp.clip(weight, low, high) if is_kernel else weight for weight, is_kernel in pairs]

    def average(self, state: TrainState) -> Weights:
        """The state's average, moved towards its weights."""
        # The decay starts low, or a short run's average would still be its initial weights.
        count = state.optimizer[self.count_index]
        decay = jnp.minimum(self._config.ema or 0.0, (1 + count) / (10 + count))

        def blend(old: jax.Array, new: jax.Array) -> jax.Array:
            return old + (1 - decay) * (new - old) if jnp.issubdtype(new.dtype, jnp.floating) else new

        return jax.tree.map(blend, state.average, state.weights)


def _is_kernel(variable: keras.Variable) -> bool:
    return "kernel" in variable.name or variable.name == "embeddings"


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
