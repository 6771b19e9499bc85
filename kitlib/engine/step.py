"""The training step and the prediction step. Each is compiled once, ahead of time, for fixed shapes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import jax
import keras
import numpy as np

from kitlib.config.blueprint import Blueprint, Head
from kitlib.config.config import Config, passes_of, precision_on
from kitlib.config.footprint import Footprint
from kitlib.data.tables.table import Table
from kitlib.engine.compile_cache import compilation_cache_in
from kitlib.engine.loss_scale import LossScale, all_finite, unless_skipped
from kitlib.engine.losses import whole_loss
from kitlib.engine.memory.fitting import Attempt, attempt, fitted_prediction, fitted_training
from kitlib.engine.memory.remat import rematerialised
from kitlib.engine.optimizer import Updater
from kitlib.engine.state import TrainState, Weights, split_frozen
from kitlib.hardware.batch import global_batch
from kitlib.hardware.clock import MOST_TIMED_CALLS, seconds_of
from kitlib.hardware.devices import current
from kitlib.hardware.hosts import say
from kitlib.hardware.mesh import Placement, to_host
from kitlib.inputs.augmentation import effects
from kitlib.inputs.batches import blank_batch
from kitlib.inputs.example_index import Index, index_of
from kitlib.inputs.keys import key
from kitlib.models.attention import lowering_for
from kitlib.models.layers import building
from kitlib.models.network import Network
from kitlib.models.training_batch import training_on
from kitlib.tasks.kinds import Array

Batch = Mapping[str, Any]  # As inputs/batches.py makes it.
Inputs = Array | dict[str, Array]  # A model's: images alone, or by name beside the metadata.
# From the features of cases' images, and which are present, to logits and attention.
Join = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
_Forward = tuple[Array, list[Array], list[Array]]  # Logits, non-trainable variables after them, penalties.
_Gradients = tuple[Array, list[Array], list[Array]]  # The loss, the same variables, the others' gradients.
_Tree = TypeVar("_Tree")
_RANDOM_STATE = "seed_generator_state"


class PredictionStep:
    """Any Keras model's outputs for one view of one global batch.

    Of a network that fuses, it gives each image's features, which `joining` then takes case by case.
    """

    def __init__(
        self, model: keras.Model, config: Config, placement: Placement, sizes: dict[str, int], precision: str
    ) -> None:
        self.model = model
        self.config = config
        self.placement = placement
        self.precision = precision
        self.examples = global_batch(config.batch_size, placement.hardware.replicas)
        self.width = 1  # Images in an example.
        self.slots: list[str] = []
        self.bytes_beside = 0  # What a device will hold beside the weights, and does not hold yet.
        self._metadata_sizes = sizes
        self._build_in_float32: Callable[[], PredictionStep] | None = None
        self._for_each_image = model
        self._for_each_case: keras.Model | None = None

    @classmethod
    def of(cls, network: Network, placement: Placement, *, features: bool = False) -> "PredictionStep":
        """For the network's logits, or else for its backbone's pooled features."""
        blueprint = network.blueprint
        model = network.features() if features else network.logits
        sizes = {} if features else blueprint.metadata_sizes
        step = cls(model, blueprint.config, placement, sizes, network.precision)
        if blueprint.config.fuse and not features:
            step.width = blueprint.width
            step.slots = blueprint.slots
            step._for_each_image, step._for_each_case = network.around_fusion()
        if network.precision == "float16":
            step._build_in_float32 = lambda: cls.of(
                Network(blueprint, "float32"), placement, features=features
            )
        return step

    @cached_property
    def in_float32(self) -> "PredictionStep | None":
        """For a batch that overflows float16: a step that takes the same weights."""
        return self._build_in_float32() if self._build_in_float32 else None

    @property
    def batch(self) -> int:
        """In images."""
        return self.examples * self.width

    def index_of(self, table: Table, name: str = "the table") -> Index | None:
        return index_of(self.config, {name: table}, self.slots) if self._for_each_case else None

    def of_part(self, part: keras.Model, weights: Weights) -> Weights:
        """Those of the model's weights that a view of some of its layers has."""
        values = _by_variable(self.model, weights)
        return _for_each_variable(part, lambda variable: values[id(variable)])

    def joining(self, weights: Weights) -> Join:
        own_weights = to_host(self.of_part(self._for_each_case, weights))

        def join(features: np.ndarray, present: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            with self.tracing():
                return jax.device_get(self._join(own_weights, features, present))

        return join

    @cached_property
    def _join(self) -> Callable[[Weights, Array, Array], tuple[Array, Array]]:
        model: keras.Model = self._for_each_case

        def join(weights: Weights, features: Array, present: Array) -> tuple[Array, Array]:
            outputs, _ = model.stateless_call(*weights, [features, present], training=False)
            return outputs

        return jax.jit(join)

    def weights(self) -> Weights:
        """The model's present values, on the host."""
        return _for_each_variable(self.model, _value)

    def place(self, arrays: _Tree) -> _Tree:
        """Send weights, or a whole state, to the devices."""
        return self.placement.place(arrays, self.config.shard)

    def placed_shapes(self, arrays: _Tree) -> _Tree:
        def placed_shape(array: Array) -> jax.ShapeDtypeStruct:
            sharding = self.placement.sharding(array, self.config.shard)
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

        return jax.tree.map(placed_shape, arrays)

    def augmented(self, batch: Batch) -> tuple[Inputs, Array | None]:
        """The model's inputs and, in training with masks, those."""
        example = effects.augmented(effects.unpacked(batch), batch["draws"], self.width)
        images = example["image"]
        if self.placement.hardware.cores_per_replica > 1:
            images = jax.lax.with_sharding_constraint(images, self.placement.by_example_and_height)
        inputs = {"image": images, **batch["metadata"]} if batch["metadata"] else images
        return inputs, example.get("mask")

    @contextmanager
    def tracing(self) -> Iterator[None]:
        # A TPU multiplies float32 in bfloat16, and a newer GPU in TF32, unless it is told otherwise.
        exactly = jax.default_matmul_precision("float32") if self.precision == "float32" else nullcontext()
        with exactly, lowering_for(self.placement.by_example):
            yield

    def lower(self, at_a_time: int | None = None, platform: str | None = None) -> jax.stages.Lowered:
        """Each replica takes its images `at_a_time`, or else all at once."""
        passes = self.config.batch_size * self.width // at_a_time if at_a_time else 1

        def outputs_of(weights: Weights, batch: Batch) -> Array:
            own_weights = self.of_part(self._for_each_image, weights)
            inputs, _ = self.augmented(batch)
            outputs, _ = self._for_each_image.stateless_call(*own_weights, inputs, training=False)
            return outputs.astype("float32")

        def prediction_step(weights: Weights, batch: Batch) -> Array:
            if passes == 1:
                return outputs_of(weights, batch)
            outputs = jax.lax.map(partial(outputs_of, weights), _in_passes(batch, self.batch, passes))
            return outputs.swapaxes(0, 1).reshape(self.batch, *outputs.shape[2:])

        step = jax.jit(prediction_step, out_shardings=self.placement.everywhere)
        with self.tracing():
            traced = step.trace(self.placed_shapes(_variables(self.model)), self.batch_shapes())
            return traced.lower(lowering_platforms=(platform,) if platform else None)

    @cached_property
    def compiled(self) -> jax.stages.Compiled:
        return self.fitted(attempt(self.lower(), self.placement.hardware))

    def fitted(self, first: Attempt) -> jax.stages.Compiled:
        def attempt_with(at_a_time: int) -> Attempt:
            return attempt(self.lower(at_a_time), self.placement.hardware)

        images = self.config.batch_size * self.width
        weights = _bytes_on_a_device(self.placed_shapes(_variables(self.model)))
        return fitted_prediction(first, attempt_with, images, weights, self.bytes_beside)

    def batch_shapes(self, heads: Sequence[Head] = ()) -> Batch:
        """Of a global batch: for prediction, or with `heads` for training."""

        def whole(rows: np.ndarray) -> jax.ShapeDtypeStruct:
            shape = (self.examples * len(rows), *rows.shape[1:])
            return jax.ShapeDtypeStruct(shape, rows.dtype, sharding=self.placement.by_example)

        return jax.tree.map(whole, blank_batch(self.config, self._metadata_sizes, self.width, heads))


class TrainingStep:
    """One update: from a `TrainState`, a batch and a rate, to the next state and the loss."""

    def __init__(self, blueprint: Blueprint, precision: str, placement: Placement) -> None:
        self.config = blueprint.config
        self.task = blueprint.task
        self.heads = blueprint.heads
        self.placement = placement
        self.network = Network(blueprint, precision)
        self.prediction = PredictionStep.of(self.network, placement)
        with building(precision, self.config.seed):
            variables = self.network.logits.trainable_variables
            self.updater = Updater(self.config, variables, self.network.depths())

    @classmethod
    def on_this_machine(cls, blueprint: Blueprint) -> "TrainingStep":
        hardware = current()
        return cls(blueprint, precision_on(blueprint.config, hardware), Placement(hardware))

    @classmethod
    def of_shapes(cls, blueprint: Blueprint, precision: str, placement: Placement) -> "TrainingStep":
        """One whose variables hold no values. It can be measured and lowered, however large it is."""
        built: list[TrainingStep] = []
        jax.eval_shape(lambda: built.append(cls(blueprint, precision, placement)))
        return built[0]

    def initial_state(
        self, fold: int = 0, weights: Weights | None = None, steps_per_epoch: int = 0
    ) -> TrainState:
        """From these weights, or else the model's own. Each fold has its own stream of dropout."""
        trainable, non_trainable = weights or self.prediction.weights()
        salt = np.array([key(fold)[0] >> 33, 0], np.uint32)
        variables = self.network.logits.non_trainable_variables
        salted = [
            value ^ salt if variable.name == _RANDOM_STATE else value
            for variable, value in zip(variables, non_trainable, strict=True)
        ]
        optimizer = [_value(variable) for variable in self.updater.keras.variables]
        return self._state(Weights(trainable, salted), optimizer, steps_per_epoch)

    def state_shapes(self) -> TrainState:
        state = self._state(_variables(self.network.logits), list(self.updater.keras.variables), 0)
        return self.prediction.placed_shapes(state)

    def footprint(self, devices: int) -> Footprint:
        state = self.state_shapes()
        copies = min(passes_of(self.config), 2)  # Several passes also hold their sum.
        gradients = state.weights.trainable * copies
        parts = (state, gradients, state.evaluated())
        return Footprint(self.config, devices, *map(jax.tree.leaves, parts))

    def _state(self, whole: Weights, optimizer: list[Array], steps_per_epoch: int) -> TrainState:
        variables = self.network.logits.non_trainable_variables
        is_frozen = tuple(id(variable) in self.network.frozen for variable in variables)
        frozen, others = split_frozen(whole.non_trainable, is_frozen)
        weights = Weights(whole.trainable, others)
        return TrainState(
            average=weights if self.config.ema else None,
            frozen=frozen,
            optimizer=optimizer,
            tuning=self.updater.tuning(steps_per_epoch),
            weights=weights,
            loss_scale=LossScale.first() if self.prediction.precision == "float16" else None,
            is_frozen=is_frozen,
        )

    def _gradients(
        self, state: TrainState, batch: Batch, config: Config, platform: str, head_only: bool
    ) -> _Gradients:
        """In float16, the loss and the gradients are still multiplied by the loss scale."""
        weights = state.whole(state.weights)

        def forward(weights: Weights, inputs: Inputs, labels: Array, masks: Array | None) -> _Forward:
            with training_on(inputs["present"] if self.config.fuse else None, labels, masks):
                return self._head_forward(weights, inputs) if head_only else self._forward(weights, inputs)

        def loss_of(trainable: list[Array], non_trainable: list[Array], part: Batch) -> tuple[Array, Array]:
            recomputing = partial(rematerialised, forward, on_a_cpu=platform == "cpu")
            run = recomputing if config.remat is True and not head_only else forward
            labels = part["targets"][0]["labels"]
            before = Weights(trainable, non_trainable)
            logits, non_trainable, penalties = run(before, part["inputs"], labels, part["masks"])
            loss = whole_loss(self.heads, part["targets"], logits)
            loss += sum(penalty.sum() for penalty in penalties)
            return loss if state.loss_scale is None else loss * state.loss_scale.factor, non_trainable

        # Mixing pairs images from all over the batch, so it comes before the batch is divided.
        inputs, masks = self.prediction.augmented(batch)
        whole = {"inputs": inputs, "masks": masks, "targets": batch["targets"]}
        differentiated = jax.value_and_grad(loss_of, has_aux=True)
        passes = passes_of(config)
        if passes == 1:
            (loss, non_trainable), gradients = differentiated(*weights, whole)
            return loss, non_trainable, gradients

        def next_pass(carried: tuple[list[Array], list[Array]], part: Batch) -> tuple[Any, Array]:
            non_trainable, totals = carried
            (loss, non_trainable), gradients = differentiated(weights.trainable, non_trainable, part)
            totals = jax.tree.map(lambda total, gradient: total + gradient / passes, totals, gradients)
            return (non_trainable, totals), loss

        parts = _in_passes(whole, self.prediction.examples, passes)
        zeros = jax.tree.map(jax.numpy.zeros_like, weights.trainable)
        (non_trainable, gradients), losses = jax.lax.scan(next_pass, (weights.non_trainable, zeros), parts)
        return losses.mean(), non_trainable, gradients

    def _forward(self, weights: Weights, inputs: Inputs) -> _Forward:
        return self.network.logits.stateless_call(*weights, inputs, training=True, return_losses=True)

    def _head_forward(self, weights: Weights, inputs: Inputs) -> _Forward:
        """With the backbone in evaluation mode, and without its backward pass."""
        model = self.network.logits
        backbone = self.network.trunk
        head = self.network.head()
        metadata = dict(inputs) if isinstance(inputs, dict) else {"image": inputs}
        images = metadata.pop("image")
        backbone_weights = jax.lax.stop_gradient(self.prediction.of_part(backbone, weights))
        features, _ = backbone.stateless_call(*backbone_weights, images, training=False)
        logits, moved, penalties = head.stateless_call(
            *self.prediction.of_part(head, weights),
            jax.tree.leaves([features, metadata]),
            training=True,
            return_losses=True,
        )
        values = _by_variable(model, weights)
        values |= zip(map(id, head.non_trainable_variables), moved, strict=True)
        return logits, [values[id(variable)] for variable in model.non_trainable_variables], penalties

    def _updated(
        self, state: TrainState, non_trainable: list[Array], gradients: list[Array], rate: Array
    ) -> TrainState:
        trainable, optimizer = self.updater.update(state, gradients, rate)
        _, not_frozen = split_frozen(non_trainable, state.is_frozen)
        after = replace(state, weights=Weights(trainable, not_frozen), optimizer=optimizer)
        return after if after.average is None else replace(after, average=self.updater.average(after))

    def _updated_unless_overflowed(
        self, state: TrainState, scale: LossScale, found: _Gradients, rate: Array
    ) -> tuple[TrainState, Array]:
        loss, non_trainable, gradients = found
        gradients = [gradient / scale.factor for gradient in gradients]
        after = self._updated(state, non_trainable, gradients, rate)
        is_finite = all_finite([loss, gradients, after.weights.non_trainable])
        after = unless_skipped(is_finite, after.without_frozen(), state.without_frozen())
        after.optimizer[self.updater.rate_index] = rate  # The history shows it.
        return replace(after, frozen=state.frozen, loss_scale=scale.after(is_finite)), loss / scale.factor

    def lower(self, platform: str | None = None, **memory: Any) -> jax.stages.Lowered:
        """`memory` can give another `remat` or `micro_batch_size`. remat="auto" is lowered as off."""
        config = self.config.replace(**memory) if memory else self.config
        lowered_for = platform or self.placement.hardware.accelerator

        def training_step(state: TrainState, batch: Batch, rate: Array) -> tuple[TrainState, Array]:
            gradients_of = partial(self._gradients, state, batch, config, lowered_for)
            of_the_head = partial(gradients_of, head_only=True)
            of_all = partial(gradients_of, head_only=False)
            if self.config.freeze_epochs:  # Both are in the one program, so the thaw compiles nothing.
                found = jax.lax.cond(self.updater.before_thaw(state), of_the_head, of_all)
            else:
                found = of_all() if self.config.backbone_lr else of_the_head()
            if state.loss_scale is not None:
                return self._updated_unless_overflowed(state, state.loss_scale, found, rate)
            loss, non_trainable, gradients = found
            return self._updated(state, non_trainable, gradients, rate), loss

        state = self.state_shapes()
        batch = self.prediction.batch_shapes(self.heads)
        rate = self.prediction.placed_shapes(np.float32(0))
        layout = jax.tree.map(lambda shape: shape.sharding, (state, rate))
        step = jax.jit(training_step, out_shardings=layout, donate_argnums=0)
        with self.prediction.tracing():
            return step.trace(state, batch, rate).lower(lowering_platforms=(platform,) if platform else None)

    @cached_property
    def compiled(self) -> jax.stages.Compiled:
        return self._fitted(attempt(self.lower(), self.placement.hardware))

    def _fitted(self, first: Attempt) -> jax.stages.Compiled:
        def attempt_with(remat: bool, micro_batch: int) -> Attempt:
            return attempt(self.lower(remat=remat, micro_batch_size=micro_batch), self.placement.hardware)

        state = self.state_shapes()
        held = _bytes_on_a_device(state)
        self.prediction.bytes_beside = held - _bytes_on_a_device(state.evaluated())  # In validation.
        return fitted_training(first, attempt_with, self.config, held)

    def compile(self, cache: Path, meanwhile: Callable[[Callable[[], bool]], object]) -> None:
        """Both steps side by side, once. `meanwhile` is given a function that says whether they are done."""
        if "compiled" in vars(self):
            return
        say("Compiling the steps, once for all folds. A large backbone takes minutes.")
        hardware = self.placement.hardware
        with compilation_cache_in(cache), ThreadPoolExecutor(2) as pool:
            # Tracing holds Python's lock, so only the compiler's own work goes to the threads.
            training = pool.submit(attempt, self.lower(), hardware)
            prediction = pool.submit(attempt, self.prediction.lower(), hardware)
            if hardware.hosts == 1:  # Several hosts each need only some of the images.
                meanwhile(lambda: training.done() and prediction.done())
            self.compiled = self._fitted(training.result())
            self.prediction.compiled = self.prediction.fitted(prediction.result())

    def timed(
        self, state: TrainState, batches: Iterator[Batch], most: int = MOST_TIMED_CALLS
    ) -> tuple[TrainState, float]:
        """The state after some steps at a rate of zero, and the seconds of one, with getting its batch."""
        rate = self.placement.place(np.array(0, np.float32))

        def take_a_step() -> None:
            nonlocal state
            state, loss = self.compiled(state, next(batches), rate)
            loss.block_until_ready()

        seconds = seconds_of(take_a_step, most)
        return state, seconds

    def stored_weights(self, weights: Weights) -> list[np.ndarray]:
        """Host weights in the order of Keras's `model.weights`, which leaves out the random state."""
        model = self.network.logits
        values = _by_variable(model, weights)
        return [values[id(weight)] for weight in model.weights]

    def weights_from(self, stored: list[np.ndarray], source: object) -> Weights:
        """The reverse of `stored_weights`, which leaves the model's own values as they are."""
        model = self.network.logits
        self.network.check_fit(stored, source)
        values = dict(zip(map(id, model.weights), stored, strict=True))
        return _for_each_variable(model, lambda variable: values.get(id(variable), _value(variable)))


def _in_passes(batch: _Tree, examples: int, passes: int) -> _Tree:
    """Each pass takes every so many examples: as many from each replica, and the same on any number."""

    def divided(rows: jax.Array) -> jax.Array:
        by_example = rows.reshape(examples // passes, passes, -1, *rows.shape[1:])
        return by_example.swapaxes(0, 1).reshape(passes, -1, *rows.shape[1:])

    return jax.tree.map(divided, batch)


def _bytes_on_a_device(shapes: object) -> int:
    leaves = jax.tree.leaves(shapes)
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)


def _by_variable(model: keras.Model, weights: Weights) -> dict[int, Array]:
    variables = [*model.trainable_variables, *model.non_trainable_variables]
    return dict(zip(map(id, variables), [*weights.trainable, *weights.non_trainable], strict=True))


def _for_each_variable(model: keras.Model, value_of: Callable[[keras.Variable], Array]) -> Weights:
    return Weights(
        trainable=[value_of(variable) for variable in model.trainable_variables],
        non_trainable=[value_of(variable) for variable in model.non_trainable_variables],
    )


def _variables(model: keras.Model) -> Weights:
    return Weights(list(model.trainable_variables), list(model.non_trainable_variables))


def _value(variable: keras.Variable) -> np.ndarray:
    return np.asarray(variable.value)
