"""The training step and the prediction step. Each is compiled once, ahead of time, for fixed shapes."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import jax
import keras
import numpy as np

from kitlib._errors import KitError
from kitlib.config.blueprint import Blueprint
from kitlib.config.recipe import Config, passes_of, shape_of
from kitlib.engine.compile_cache import compile_once
from kitlib.engine.losses import auxiliary_loss, mean_loss
from kitlib.engine.optimizer import Updater
from kitlib.engine.remat import rematerialised
from kitlib.hardware.batch import global_batch
from kitlib.hardware.mesh import Placement
from kitlib.inputs.augmentation import effects
from kitlib.inputs.batches import training_draws, view_draws
from kitlib.inputs.keys import key
from kitlib.inputs.targets import Scale, auxiliary_labels
from kitlib.models.layers import building
from kitlib.models.network import Network

Weights = tuple[list[Any], list[Any]]  # Keras's trainable and non-trainable variables.
State = dict[str, Any]
_RANDOM_STATE = "seed_generator_state"


class PredictionStep:
    """Any Keras model's outputs for one view of one global batch."""

    def __init__(
        self,
        model: keras.Model,
        config: Config,
        placement: Placement,
        metadata_sizes: Mapping[str, int],
        precision: str,
    ) -> None:
        self.model, self.config, self.placement, self.precision = model, config, placement, precision
        self.batch = global_batch(config.batch_size, placement.hardware.replicas)
        self._metadata_sizes = metadata_sizes

    def weights(self) -> Weights:
        """The model's present values, on the host."""
        return _values(self.model.trainable_variables), _values(self.model.non_trainable_variables)

    def inputs(self, batch: Mapping[str, Any]) -> Any:
        images = effects.apply(batch["images"], batch["draws"])
        if self.placement.hardware.cores_per_replica > 1:
            images = jax.lax.with_sharding_constraint(images, self.placement.by_example_and_height)
        return {"image": images, **batch["metadata"]} if batch["metadata"] else images

    def lower(self) -> jax.stages.Lowered:
        def prediction_step(weights: Weights, batch: Mapping[str, Any]) -> Any:
            return self.model.stateless_call(*weights, self.inputs(batch), training=False)[0].astype(
                "float32"
            )

        draws = view_draws(self.config, np.zeros(1, np.uint64), 0, random=False)
        step = jax.jit(prediction_step, out_shardings=self.placement.everywhere)
        with _multiplying_in(self.precision):
            return step.lower(
                _shapes(self.weights(), self.placement.everywhere), self.batch_shapes(draws=draws)
            )

    @cached_property
    def compiled(self) -> jax.stages.Compiled:
        with explaining_memory(self.config):
            return compile_once(self.lower(), self.placement.hardware)

    def batch_shapes(self, **one_row: Any) -> Any:
        """Of a global batch, from one row of whatever it holds beside the images and the metadata."""
        categories = sum(size > 0 for size in self._metadata_sizes.values())
        widths = {
            "categories": (categories, np.int32),
            "numbers": (2 * (len(self._metadata_sizes) - categories), np.float32),
        }
        metadata = {name: np.empty((1, width), dtype) for name, (width, dtype) in widths.items() if width}
        images = np.empty((1, *shape_of(self.config), 3), np.uint8)
        return jax.tree.map(
            lambda row: jax.ShapeDtypeStruct(
                (self.batch, *row.shape[1:]), row.dtype, sharding=self.placement.by_example
            ),
            {"images": images, "metadata": metadata, **one_row},
        )


class TrainingStep:
    """One update. The state holds "weights", "optimizer" and, where they are used, "average" and "tuning"."""

    def __init__(self, blueprint: Blueprint, precision: str, placement: Placement) -> None:
        self.config, self.task, self.placement = blueprint.config, blueprint.task, placement
        self.blueprint, self.network = blueprint, Network(blueprint, precision)
        self.prediction = PredictionStep(
            self.network.logits, self.config, placement, blueprint.metadata_sizes, precision
        )
        with building(precision, self.config.seed):
            self.updater = Updater(
                self.config, self.network.logits.trainable_variables, self.network.depths()
            )

    def initial_state(self, fold: int = 0, weights: Weights | None = None, steps_per_epoch: int = 0) -> State:
        """From these weights, or else the model's own. Each fold has its own stream of dropout."""
        trainable, fixed = weights or self.prediction.weights()
        salt = np.array([key(fold)[0] >> 33, 0], np.uint32)
        names = (variable.name for variable in self.network.logits.non_trainable_variables)
        fixed = [
            value ^ salt if name == _RANDOM_STATE else value for name, value in zip(names, fixed, strict=True)
        ]
        state: State = {"weights": (trainable, fixed), "optimizer": _values(self.updater.keras.variables)}
        if tuning := self.updater.tuning(steps_per_epoch):
            state["tuning"] = tuning
        return {**state, "average": state["weights"]} if self.config.ema else state

    def _gradients(self, weights: Weights, batch: Mapping[str, Any], frozen: bool) -> tuple[Any, Any, Any]:
        """The batch's loss, the non-trainable variables after it, and the gradients of the others."""
        forward = self._frozen_forward if frozen else self._forward
        if self.config.remat and not frozen:
            forward = partial(rematerialised, forward)

        def loss_of(trainable: list[Any], fixed: list[Any], part: Mapping[str, Any]) -> tuple[Any, list[Any]]:
            logits, fixed, penalties = forward((trainable, fixed), part["inputs"])
            main, auxiliary = logits[:, : self.task.outputs], logits[:, self.task.outputs :]
            loss = mean_loss(self.config, self.task, part["labels"], main, part["weights"])
            loss += auxiliary_loss(self.blueprint, part["auxiliary"], auxiliary, batch["auxiliary"])
            return loss + sum(penalty.sum() for penalty in penalties), fixed

        # Mixing pairs images from all over the batch, so it comes before the batch is divided.
        whole = {name: batch[name] for name in ("labels", "weights", "auxiliary")}
        whole["inputs"] = self.prediction.inputs(batch)
        differentiated, passes = jax.value_and_grad(loss_of, has_aux=True), passes_of(self.config)
        if passes == 1:
            (loss, fixed), gradients = differentiated(*weights, whole)
            return loss, fixed, gradients

        def one_pass(so_far: Any, part: Mapping[str, Any]) -> tuple[Any, Any]:
            (loss, fixed), gradients = differentiated(weights[0], so_far[0], part)
            return (fixed, jax.tree.map(lambda total, one: total + one / passes, so_far[1], gradients)), loss

        # A pass takes every so many rows: as many from each replica, and the same on any number of them.
        parts = jax.tree.map(lambda rows: rows.reshape(-1, passes, *rows.shape[1:]).swapaxes(0, 1), whole)
        start = weights[1], jax.tree.map(jax.numpy.zeros_like, weights[0])
        (fixed, gradients), losses = jax.lax.scan(one_pass, start, parts)
        return losses.mean(), fixed, gradients

    def _forward(self, weights: Weights, inputs: Any) -> Any:
        """The logits, the non-trainable variables after them, and the layers' penalties."""
        return self.network.logits.stateless_call(*weights, inputs, training=True, return_losses=True)

    def _frozen_forward(self, weights: Weights, inputs: Any) -> Any:
        """The same, with the backbone in evaluation mode and without its backward pass."""
        model, backbone, head = self.network.logits, self.network.backbone, self.network.head()
        variables = [*model.trainable_variables, *model.non_trainable_variables]
        values = dict(zip(map(id, variables), [*weights[0], *weights[1]], strict=True))

        def own(part: keras.Model) -> list[list[Any]]:
            groups = (part.trainable_variables, part.non_trainable_variables)
            return [[values[id(one)] for one in group] for group in groups]

        metadata = dict(inputs) if isinstance(inputs, dict) else {"image": inputs}
        still = jax.lax.stop_gradient(own(backbone))
        features, _ = backbone.stateless_call(*still, metadata.pop("image"), training=False)
        inputs = jax.tree.leaves([features, metadata])
        logits, moved, penalties = head.stateless_call(*own(head), inputs, training=True, return_losses=True)
        values |= zip(map(id, head.non_trainable_variables), moved, strict=True)
        return logits, [values[id(one)] for one in model.non_trainable_variables], penalties

    def lower(self) -> jax.stages.Lowered:
        def training_step(state: State, batch: Mapping[str, Any], rate: Any) -> tuple[State, Any]:
            tuning = state.get("tuning", {})
            frozen, free = (partial(self._gradients, state["weights"], batch, one) for one in (True, False))
            if self.config.freeze_epochs:  # Both are in the one program, so the thaw compiles nothing.
                found = jax.lax.cond(self.updater.is_frozen(state["optimizer"], tuning), frozen, free)
            else:
                found = free() if self.config.backbone_lr else frozen()
            loss, fixed, gradients = found
            trainable, optimizer = self.updater.update(
                state["optimizer"], gradients, state["weights"][0], rate, tuning
            )
            after = {**state, "weights": (trainable, fixed), "optimizer": optimizer}
            if "average" in state:
                after["average"] = self.updater.average(state["average"], after["weights"], optimizer)
            return after, loss

        everywhere, labels = self.placement.everywhere, np.zeros((1, self.task.outputs), np.float32)
        heads = self.blueprint.auxiliary_sizes.items()
        batch = self.prediction.batch_shapes(
            draws=training_draws(self.config, np.zeros(1, np.uint64))[0],
            labels=labels,
            weights=self.task.loss_weights(labels, np.arange(1), None),
            auxiliary={name: auxiliary_labels(classes, np.zeros(1), Scale()) for name, classes in heads},
        )
        step = jax.jit(training_step, out_shardings=everywhere, donate_argnums=0)
        with _multiplying_in(self.prediction.precision):
            return step.lower(
                _shapes(self.initial_state(), everywhere), batch, _shapes(np.float32(0), everywhere)
            )

    @cached_property
    def compiled(self) -> jax.stages.Compiled:
        with explaining_memory(self.config):
            return compile_once(self.lower(), self.placement.hardware)

    def compile(self, meanwhile: Callable[[Callable[[], bool]], object]) -> None:
        """Both steps side by side. `meanwhile` is given a function that says whether they are done."""
        hardware = self.placement.hardware
        with explaining_memory(self.config), ThreadPoolExecutor(2) as pool:
            # Tracing holds Python's lock, so only the compiler's own work goes to the threads.
            jobs = [pool.submit(compile_once, step.lower(), hardware) for step in (self, self.prediction)]
            meanwhile(lambda: all(job.done() for job in jobs))
            self.compiled, self.prediction.compiled = (job.result() for job in jobs)

    def stored_weights(self, weights: Weights) -> list[np.ndarray]:
        """Host weights in the order of Keras's `model.weights`, which leaves out the random state."""
        model = self.network.logits
        variables = [*model.trainable_variables, *model.non_trainable_variables]
        values = dict(zip(map(id, variables), [*weights[0], *weights[1]], strict=True))
        return [values[id(weight)] for weight in model.weights]

    def weights_from(self, stored: list[np.ndarray], source: object) -> Weights:
        """The reverse of `stored_weights`, which leaves the model's own values as they are."""
        model = self.network.logits
        self.network.check_fit(stored, source)
        values = dict(zip(map(id, model.weights), stored, strict=True))
        groups = (model.trainable_variables, model.non_trainable_variables)
        trainable, fixed = ([values.get(id(one), np.asarray(one.value)) for one in group] for group in groups)
        return trainable, fixed


def _multiplying_in(precision: str) -> Any:
    """A TPU multiplies float32 in bfloat16 unless it is told otherwise."""
    return jax.default_matmul_precision("float32") if precision == "float32" else nullcontext()


def _values(variables: list[keras.Variable]) -> list[np.ndarray]:
    return [np.asarray(variable.value) for variable in variables]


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
            "Lower either, set micro_batch_size or remat=True, or use setup(cores_per_replica=2). "
            "kit.preflight finds a size that fits, without a TPU."
        ) from error
