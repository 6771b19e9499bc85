"""The training step and the prediction step. Each is compiled once, ahead of time, for fixed shapes."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import keras
import numpy as np

from kitlib.config.blueprint import Blueprint, Head
from kitlib.config.config import Config, passes_of
from kitlib.config.footprint import Footprint
from kitlib.data.tables.table import Table
from kitlib.engine.cases import Join
from kitlib.engine.compile_cache import compilation_cache_in, compile_once
from kitlib.engine.losses import whole_loss
from kitlib.engine.optimizer import Updater
from kitlib.engine.remat import rematerialised
from kitlib.hardware.batch import global_batch
from kitlib.hardware.hosts import say
from kitlib.hardware.mesh import Placement, to_host
from kitlib.inputs.augmentation import effects
from kitlib.inputs.batches import blank_batch
from kitlib.inputs.example_index import Index, index_of
from kitlib.inputs.keys import key
from kitlib.models.layers import building
from kitlib.models.network import Network
from kitlib.models.training_batch import training_on

Weights = tuple[list[Any], list[Any]]  # Keras's trainable and non-trainable variables.
State = dict[str, Any]
_RANDOM_STATE = "seed_generator_state"


class PredictionStep:
    """Any Keras model's outputs for one view of one global batch.

    Of a network that fuses, it gives each image's features, which `joining` then takes case by case.
    """

    def __init__(
        self, model: keras.Model, config: Config, placement: Placement, sizes: dict[str, int], precision: str
    ) -> None:
        self.model, self.config, self.placement, self.precision = model, config, placement, precision
        self.examples = global_batch(config.batch_size, placement.hardware.replicas)
        self.width, self._metadata_sizes = 1, sizes
        self.slots: list[str] = []
        self._part, self._joining = model, None

    @classmethod
    def of(cls, network: Network, placement: Placement, precision: str) -> "PredictionStep":
        blueprint = network.blueprint
        step = cls(network.logits, blueprint.config, placement, blueprint.metadata_sizes, precision)
        if blueprint.config.fuse:
            step.width, step.slots = blueprint.width, blueprint.slots
            step._part, step._joining = network.around_fusion()
        return step

    @property
    def batch(self) -> int:
        """In images."""
        return self.examples * self.width

    def index_of(self, table: Table, name: str = "the table") -> Index | None:
        return index_of(self.config, {name: table}, self.slots) if self._joining else None

    def of_part(self, part: keras.Model, weights: Weights) -> Weights:
        """Those of the model's weights that a view of some of its layers has."""
        values = _by_variable(self.model, weights)
        groups = (part.trainable_variables, part.non_trainable_variables)
        trainable, fixed = ([values[id(one)] for one in group] for group in groups)
        return trainable, fixed

    def joining(self, weights: Weights) -> Join:
        own = to_host(self.of_part(self._joining, weights))

        def join(features: np.ndarray, present: np.ndarray) -> Any:
            with _multiplying_in(self.precision):
                return jax.device_get(self._join(own, features, present))

        return join

    @cached_property
    def _join(self) -> Any:
        model: keras.Model = self._joining
        return jax.jit(lambda own, *inputs: model.stateless_call(*own, list(inputs), training=False)[0])

    def weights(self) -> Weights:
        """The model's present values, on the host."""
        return _values(self.model.trainable_variables), _values(self.model.non_trainable_variables)

    def place(self, arrays: Any) -> Any:
        """Send weights, or a whole state, to the devices."""
        return self.placement.place(arrays, self.config.shard)

    def placed_shapes(self, arrays: Any) -> Any:
        def shape(one: Any) -> jax.ShapeDtypeStruct:
            sharding = self.placement.sharding(one, self.config.shard)
            return jax.ShapeDtypeStruct(one.shape, one.dtype, sharding=sharding)

        return jax.tree.map(shape, arrays)

    def inputs(self, batch: Mapping[str, Any]) -> Any:
        images = effects.apply(batch["images"], batch["draws"], self.width)
        if self.placement.hardware.cores_per_replica > 1:
            images = jax.lax.with_sharding_constraint(images, self.placement.by_example_and_height)
        return {"image": images, **batch["metadata"]} if batch["metadata"] else images

    def lower(self) -> jax.stages.Lowered:
        def prediction_step(weights: Weights, batch: Mapping[str, Any]) -> Any:
            own = self.of_part(self._part, weights)
            outputs, _ = self._part.stateless_call(*own, self.inputs(batch), training=False)
            return outputs.astype("float32")

        step = jax.jit(prediction_step, out_shardings=self.placement.everywhere)
        with _multiplying_in(self.precision):
            return step.lower(self.placed_shapes(_variables(self.model)), self.batch_shapes())

    @cached_property
    def compiled(self) -> jax.stages.Compiled:
        return compile_once(self.lower(), self.placement.hardware)

    def batch_shapes(self, heads: Sequence[Head] = ()) -> Any:
        """Of a global batch: for prediction, or with `heads` for training."""

        def whole(rows: np.ndarray) -> jax.ShapeDtypeStruct:
            shape = (self.examples * len(rows), *rows.shape[1:])
            return jax.ShapeDtypeStruct(shape, rows.dtype, sharding=self.placement.by_example)

        return jax.tree.map(whole, blank_batch(self.config, self._metadata_sizes, self.width, heads))


class TrainingStep:
    """One update. The state holds "weights", "optimizer" and, where they are used, "average" and "tuning".

    Weights of frozen blocks are in "frozen" alone, and None stands in their place among the others.
    """

    def __init__(self, blueprint: Blueprint, precision: str, placement: Placement) -> None:
        self.config, self.task, self.placement = blueprint.config, blueprint.task, placement
        self.heads, self.network = blueprint.heads, Network(blueprint, precision)
        self.prediction = PredictionStep.of(self.network, placement, precision)
        with building(precision, self.config.seed):
            variables = self.network.logits.trainable_variables
            self.updater = Updater(self.config, variables, self.network.depths())

    @classmethod
    def of_shapes(cls, blueprint: Blueprint, precision: str, placement: Placement) -> "TrainingStep":
        """One whose variables hold no values. It can be measured and lowered, however large it is."""
        built: list[TrainingStep] = []
        jax.eval_shape(lambda: built.append(cls(blueprint, precision, placement)))
        return built[0]

    def initial_state(self, fold: int = 0, weights: Weights | None = None, steps_per_epoch: int = 0) -> State:
        """From these weights, or else the model's own. Each fold has its own stream of dropout."""
        trainable, fixed = weights or self.prediction.weights()
        salt = np.array([key(fold)[0] >> 33, 0], np.uint32)
        is_random = [one.name == _RANDOM_STATE for one in self.network.logits.non_trainable_variables]
        fixed = [value ^ salt if is_random[place] else value for place, value in enumerate(fixed)]
        return self._state((trainable, fixed), _values(self.updater.keras.variables), steps_per_epoch)

    def state_shapes(self) -> State:
        state = self._state(_variables(self.network.logits), list(self.updater.keras.variables), 0)
        return self.prediction.placed_shapes(state)

    def footprint(self, devices: int) -> Footprint:
        state = self.state_shapes()
        gradients = state["weights"][0] * min(passes_of(self.config), 2)  # Passes also hold their sum.
        parts = (state, gradients, evaluated(state))
        return Footprint(self.config, devices, *map(jax.tree.leaves, parts))

    def _state(self, weights: Weights, optimizer: list[Any], steps_per_epoch: int) -> State:
        state: State = {"weights": (weights[0], self._only(weights[1], frozen=False)), "optimizer": optimizer}
        if self.network.frozen:
            state["frozen"] = self._only(weights[1], frozen=True)
        if tuning := self.updater.tuning(steps_per_epoch):
            state["tuning"] = tuning
        return {**state, "average": state["weights"]} if self.config.ema else state

    def _only(self, fixed: list[Any], *, frozen: bool) -> list[Any]:
        pairs = zip(self.network.logits.non_trainable_variables, fixed, strict=True)
        return [value if (id(one) in self.network.frozen) == frozen else None for one, value in pairs]

    def _gradients(self, weights: Weights, batch: Mapping[str, Any], frozen: bool) -> tuple[Any, Any, Any]:
        """The batch's loss, the non-trainable variables after it, and the gradients of the others."""

        def forward(weights: Weights, inputs: Any, labels: Any) -> Any:
            with training_on(inputs["present"] if self.config.fuse else None, labels):
                return (self._frozen_forward if frozen else self._forward)(weights, inputs)

        def loss_of(trainable: list[Any], fixed: list[Any], part: Mapping[str, Any]) -> tuple[Any, list[Any]]:
            run = partial(rematerialised, forward) if self.config.remat and not frozen else forward
            logits, fixed, penalties = run((trainable, fixed), part["inputs"], part["targets"][0]["labels"])
            loss = whole_loss(self.heads, part["targets"], logits)
            return loss + sum(penalty.sum() for penalty in penalties), fixed

        # Mixing pairs images from all over the batch, so it comes before the batch is divided.
        whole = {"inputs": self.prediction.inputs(batch), "targets": batch["targets"]}
        differentiated, passes = jax.value_and_grad(loss_of, has_aux=True), passes_of(self.config)
        if passes == 1:
            (loss, fixed), gradients = differentiated(*weights, whole)
            return loss, fixed, gradients

        def one_pass(so_far: Any, part: Mapping[str, Any]) -> tuple[Any, Any]:
            (loss, fixed), gradients = differentiated(weights[0], so_far[0], part)
            return (fixed, jax.tree.map(lambda total, one: total + one / passes, so_far[1], gradients)), loss

        def in_passes(rows: jax.Array) -> jax.Array:
            """Each takes every so many examples: as many from each replica, and the same on any number."""
            by_example = rows.reshape(self.prediction.examples // passes, passes, -1, *rows.shape[1:])
            return by_example.swapaxes(0, 1).reshape(passes, -1, *rows.shape[1:])

        parts = jax.tree.map(in_passes, whole)
        start = weights[1], jax.tree.map(jax.numpy.zeros_like, weights[0])
        (fixed, gradients), losses = jax.lax.scan(one_pass, start, parts)
        return losses.mean(), fixed, gradients

    def _forward(self, weights: Weights, inputs: Any) -> Any:
        """The logits, the non-trainable variables after them, and the layers' penalties."""
        return self.network.logits.stateless_call(*weights, inputs, training=True, return_losses=True)

    def _frozen_forward(self, weights: Weights, inputs: Any) -> Any:
        """The same, with the backbone in evaluation mode and without its backward pass."""
        model, backbone, head = self.network.logits, self.network.backbone, self.network.head()
        values, own = _by_variable(model, weights), partial(self.prediction.of_part, weights=weights)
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
            before = with_frozen(state["weights"], state)
            frozen, free = (partial(self._gradients, before, batch, one) for one in (True, False))
            if self.config.freeze_epochs:  # Both are in the one program, so the thaw compiles nothing.
                found = jax.lax.cond(self.updater.is_frozen(state["optimizer"], tuning), frozen, free)
            else:
                found = free() if self.config.backbone_lr else frozen()
            loss, fixed, gradients = found
            weights = state["weights"][0]
            trainable, optimizer = self.updater.update(state["optimizer"], gradients, weights, rate, tuning)
            after = {**state, "weights": (trainable, self._only(fixed, frozen=False)), "optimizer": optimizer}
            if "average" in state:
                after["average"] = self.updater.average(state["average"], after["weights"], optimizer)
            return after, loss

        state, batch = self.state_shapes(), self.prediction.batch_shapes(self.heads)
        rate = self.prediction.placed_shapes(np.float32(0))
        layout = jax.tree.map(lambda one: one.sharding, (state, rate))
        step = jax.jit(training_step, out_shardings=layout, donate_argnums=0)
        with _multiplying_in(self.prediction.precision):
            return step.lower(state, batch, rate)

    @cached_property
    def compiled(self) -> jax.stages.Compiled:
        return compile_once(self.lower(), self.placement.hardware)

    def compile(self, cache: Path, meanwhile: Callable[[Callable[[], bool]], object]) -> None:
        """Both steps side by side, once. `meanwhile` is given a function that says whether they are done."""
        if "compiled" in vars(self):
            return
        say("Compiling the steps, once for all folds. A large backbone takes minutes.")
        hardware = self.placement.hardware
        with compilation_cache_in(cache), ThreadPoolExecutor(2) as pool:
            # Tracing holds Python's lock, so only the compiler's own work goes to the threads.
            jobs = [pool.submit(compile_once, step.lower(), hardware) for step in (self, self.prediction)]
            if hardware.hosts == 1:  # Several hosts each need only some of the images.
                meanwhile(lambda: all(job.done() for job in jobs))
            self.compiled, self.prediction.compiled = (job.result() for job in jobs)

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
        groups = (model.trainable_variables, model.non_trainable_variables)
        trainable, fixed = ([values.get(id(one), np.asarray(one.value)) for one in group] for group in groups)
        return trainable, fixed


def kept(state: State) -> Weights:
    """The weights that are validated and kept, without the frozen ones."""
    return state["average" if "average" in state else "weights"]


def with_frozen(weights: Weights, state: State) -> Weights:
    pairs = zip(weights[1], state.get("frozen", weights[1]), strict=True)
    return weights[0], [frozen if own is None else own for own, frozen in pairs]


def evaluated(state: State) -> Weights:
    return with_frozen(kept(state), state)


def changing(state: State) -> State:
    return {name: part for name, part in state.items() if name != "frozen"}


def _multiplying_in(precision: str) -> Any:
    """A TPU multiplies float32 in bfloat16 unless it is told otherwise."""
    return jax.default_matmul_precision("float32") if precision == "float32" else nullcontext()


def _by_variable(model: keras.Model, weights: Weights) -> dict[int, Any]:
    variables = [*model.trainable_variables, *model.non_trainable_variables]
    return dict(zip(map(id, variables), [*weights[0], *weights[1]], strict=True))


def _values(variables: list[keras.Variable]) -> list[np.ndarray]:
    return [np.asarray(variable.value) for variable in variables]


def _variables(model: keras.Model) -> Weights:
    return list(model.trainable_variables), list(model.non_trainable_variables)
