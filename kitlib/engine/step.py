"""The training step and the prediction step. Each is compiled once, ahead of time, for fixed shapes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import jax
import keras
import numpy as np

from kitlib._errors import KitError
from kitlib.config.blueprint import Blueprint
from kitlib.config.recipe import Config
from kitlib.engine.optimizer import Updater
from kitlib.hardware.batch import global_batch
from kitlib.hardware.hosts import say
from kitlib.hardware.mesh import Placement
from kitlib.inputs.augmentation import effects
from kitlib.inputs.batches import training_draws, view_draws
from kitlib.models.layers import building
from kitlib.models.network import Network
from kitlib.tasks.kinds import Array, Task

Weights = tuple[list[Any], list[Any]]  # Keras's trainable and non-trainable variables.
State = dict[str, Any]


class PredictionStep:
    """Any Keras model's outputs for one view of one global batch."""

    def __init__(
        self, model: keras.Model, config: Config, placement: Placement, metadata_sizes: Mapping[str, int]
    ) -> None:
        self.model, self.config, self.placement = model, config, placement
        self.batch = global_batch(config.batch_size, placement.hardware.replicas)
        self._metadata_sizes = metadata_sizes

    def weights(self) -> Weights:
        """The model's present values, on the host."""
        return _values(self.model.trainable_variables), _values(self.model.non_trainable_variables)

    def forward(self, weights: Weights, batch: Mapping[str, Any], training: bool) -> tuple[Any, list[Any]]:
        images = effects.apply(batch["images"], batch["draws"])
        if self.placement.hardware.cores_per_replica > 1:
            images = jax.lax.with_sharding_constraint(images, self.placement.by_example_and_height)
        inputs = {"image": images, **batch["metadata"]} if batch["metadata"] else images
        if not training:
            return self.model.stateless_call(*weights, inputs, training=False)
        outputs, moved, penalties = self.model.stateless_call(
            *weights, inputs, training=True, return_losses=True
        )
        return (outputs, sum(penalty.sum() for penalty in penalties)), moved

    def lower(self) -> jax.stages.Lowered:
        def prediction_step(weights: Weights, batch: Mapping[str, Any]) -> Any:
            return self.forward(weights, batch, training=False)[0].astype("float32")

        draws = view_draws(self.config, np.zeros(self.batch, np.uint64), 0, random=False)
        step = jax.jit(prediction_step, out_shardings=self.placement.everywhere)
        return step.lower(_shapes(self.weights(), self.placement.everywhere), self.batch_shapes(draws=draws))

    @cached_property
    def compiled(self) -> jax.stages.Compiled:
        with explaining_memory(self.config):
            return self.lower().compile()

    def batch_shapes(self, **extra: Any) -> Any:
        categories = sum(size > 0 for size in self._metadata_sizes.values())
        widths = {
            "categories": (categories, np.int32),
            "numbers": (2 * (len(self._metadata_sizes) - categories), np.float32),
        }
        metadata = {
            name: np.empty((self.batch, width), dtype) for name, (width, dtype) in widths.items() if width
        }
        images = np.empty((self.batch, self.config.size, self.config.size, 3), np.uint8)
        return _shapes({"images": images, "metadata": metadata, **extra}, self.placement.by_example)


class TrainingStep:
    """One update. The state holds "weights", "optimizer" and, with a moving average, "average"."""

    def __init__(self, blueprint: Blueprint, precision: str, placement: Placement) -> None:
        self.config, self.task, self.placement = blueprint.config, blueprint.task, placement
        self.network = Network(blueprint, precision)
        self.prediction = PredictionStep(
            self.network.logits, self.config, placement, blueprint.metadata_sizes
        )
        with building(precision, self.config.seed):
            self.updater = Updater(self.config, self.network.logits.trainable_variables)

    def initial_state(self) -> State:
        weights = self.prediction.weights()
        state = {"weights": weights, "optimizer": _values(self.updater.keras.variables)}
        return {**state, "average": weights} if self.config.ema else state

    def lower(self) -> jax.stages.Lowered:
        def loss_of(
            trainable: list[Any], fixed: list[Any], batch: Mapping[str, Any]
        ) -> tuple[Any, list[Any]]:
            (logits, penalty), fixed = self.prediction.forward((trainable, fixed), batch, training=True)
            return mean_loss(
                self.config, self.task, batch["labels"], logits, batch["weights"]
            ) + penalty, fixed

        def training_step(state: State, batch: Mapping[str, Any], rate: Any) -> tuple[State, Any]:
            (loss, fixed), gradients = jax.value_and_grad(loss_of, has_aux=True)(*state["weights"], batch)
            trainable, optimizer = self.updater.update(
                state["optimizer"], gradients, state["weights"][0], rate
            )
            after = {"weights": (trainable, fixed), "optimizer": optimizer}
            if "average" in state:
                after["average"] = self.updater.average(state["average"], after["weights"], optimizer)
            return after, loss

        size, everywhere = self.prediction.batch, self.placement.everywhere
        labels = np.zeros((size, self.task.outputs), np.float32)
        batch = self.prediction.batch_shapes(
            draws=training_draws(self.config, np.zeros(size, np.uint64))[0],
            labels=labels,
            weights=self.task.loss_weights(labels, np.arange(size), None),
        )
        step = jax.jit(training_step, out_shardings=everywhere, donate_argnums=0)
        return step.lower(
            _shapes(self.initial_state(), everywhere), batch, _shapes(np.float32(0), everywhere)
        )

    @cached_property
    def compiled(self) -> jax.stages.Compiled:
        with explaining_memory(self.config):
            return self.lower().compile()

    def compile(self) -> None:
        """Both steps, before any is timed."""
        if "compiled" not in vars(self):
            say("Compiling the steps, once for all folds. A large backbone takes minutes.")
            _ = self.compiled, self.prediction.compiled

    def stored_weights(self, weights: Weights) -> list[np.ndarray]:
        """Host weights in the order of Keras's `model.weights`, which leaves out the random state."""
        model = self.network.logits
        variables = [*model.trainable_variables, *model.non_trainable_variables]
        values = dict(zip(map(id, variables), [*weights[0], *weights[1]], strict=True))
        return [values[id(weight)] for weight in model.weights]


def _values(variables: list[keras.Variable]) -> list[np.ndarray]:
    return [np.array(variable.value) for variable in variables]


def _shapes(arrays: Any, sharding: jax.sharding.Sharding) -> Any:
    return jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding), arrays
    )


@contextmanager
def explaining_memory(config: Config) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise KitError(
            f"batch_size={config.batch_size} at {config.size} px does not fit in a device's memory. "
            "Lower either, or use setup(cores_per_replica=2). kit.preflight finds a size that fits, without "
            "a TPU."
        ) from error


def mean_loss(config: Config, task: Task, labels: Array, logits: Array, weights: Array) -> Array:
    """It takes JAX arrays inside the step, and NumPy arrays for validation."""
    labels = task.smoothed(labels, config.label_smoothing)
    if not callable(config.loss):
        return (task.losses(config.loss, labels, logits, config.focal_gamma) * weights).mean()
    losses = config.loss(labels, task.activate(logits))
    if getattr(losses, "shape", None) not in (labels.shape[:1], labels.shape, (len(labels), 1)):
        raise KitError(
            f"Your loss function must return one loss per example, of shape {labels.shape[:1]}, "
            f"but gave shape {getattr(losses, 'shape', ())}. Leave the mean to the kit."
        )
    return (losses.reshape(len(labels), -1) * weights).mean()
