"""For people who write their own `model.fit`."""

import atexit
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from kitlib._errors import KitError
from kitlib._optional import tensorflow
from kitlib.config.config import Config, check_config, precision_on, shape_of, source_shape, views_of
from kitlib.data.folds import check_folds
from kitlib.data.records.records import Records, check_records, stored_images
from kitlib.data.tables.table import Table, fold_numbers, take, task_of
from kitlib.hardware.batch import global_batch
from kitlib.hardware.devices import current, distribute_keras
from kitlib.hardware.memory import explaining_memory
from kitlib.inputs.augmentation import on_host
from kitlib.inputs.batches import PredictionBatches, TrainingBatches
from kitlib.inputs.examples import ALL_ROWS, Examples, chosen_folds
from kitlib.inputs.pipeline import Fill, check_room, in_parallel, prediction_images, training_fill
from kitlib.inputs.readers import Pixels, record_pixels
from kitlib.scoring.predictions import Output
from kitlib.tasks.metrics import metric_for

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

    from kitlib.config.blueprint import Blueprint

_Pass = Callable[[], Iterator[tuple[np.ndarray, ...]]]  # Gives the batches of one pass over a dataset.
_SECONDS_TO_LEAVE = 0.2


def dataset(
    records: Records, config: Config, fold: int | None = None, training: bool = True
) -> "tf.data.Dataset":
    """The kit's input pipeline, for your own `model.fit`.

    Args:
        records: The records to read.
        config: Gives the size, the batch, the sampling and the augmentation.
        fold: The validation fold. Without it, all rows are used.
        training: True gives the other folds, fully augmented, and each whole pass is the next epoch. False
            gives that fold, in the table's order.

    Returns:
        A `tf.data.Dataset` of global batches, with uint8 images in 0-255: (images, labels) in training, and
        otherwise (images, labels, weights), with weight 0 on the padding.

    >>> kit.dataset(train, config, fold=0).element_spec[0].shape.as_list()
    [16, 16, 16, 3]
    """
    check_config(config)
    rows = _rows_of(records, fold)
    if config.metadata or config.fuse or config.mask_loss:
        raise KitError(
            "kit.dataset gives images alone. Leave out `metadata`, `fuse` and `mask_loss`, or cross_validate."
        )
    hardware = current()
    distribute_keras(hardware)  # keras.backend.clear_session() between folds drops it.
    size = global_batch(config.batch_size, hardware.replicas)
    check_room(size, source_shape(config))
    pixels = record_pixels([records], config)
    if training:
        if fold is not None:
            check_folds(records.table)
        fold = ALL_ROWS if fold is None else fold
        return _training(pixels, TrainingBatches(config, Examples(config, records), fold, hardware.replicas))
    unlabelled = np.zeros((len(records), 1), np.float32)
    labels = Examples(config, records).held_out_labels if records.table.task else unlabelled
    return _evaluation(pixels, PredictionBatches(config, rows, records.ids[rows], size, views=1), labels)


def _training(pixels: Pixels, batches: TrainingBatches) -> "tf.data.Dataset":
    fill = training_fill(batches.config, pixels)
    shape = shape_of(batches.config)
    epoch = 0
    inputs = lru_cache(64)(partial(batches.inputs, metadata={}))

    def with_effects(step: int) -> Fill:
        warp = fill(batches.pictures(step))
        draws = inputs(step)["draws"]

        def warp_and_effects(out: np.ndarray, part: slice) -> None:
            warp(out, part)
            on_host.apply_effects(out, draws, part)

        return warp_and_effects

    def one_pass() -> Iterator[tuple[np.ndarray, ...]]:
        nonlocal epoch
        steps = range(epoch * batches.steps, (epoch + 1) * batches.steps)
        filled = in_parallel(map(with_effects, steps), batches.size, shape)
        for step, images in enumerate(filled, steps.start):
            on_host.mix(images, inputs(step)["draws"])
            if step == steps[-1]:  # Not at the start, so that a look at one batch moves nothing on.
                epoch = steps.stop // batches.steps
            labels = batches.scale.undo(inputs(step)["targets"][0]["labels"])
            yield images, labels.astype(np.float32)

    outputs = batches.targets[0].head.task.outputs
    return _as_dataset(one_pass, batches.steps, batches.size, [(*shape, 3), (outputs,)])


def _evaluation(pixels: Pixels, batches: PredictionBatches, labels: np.ndarray) -> "tf.data.Dataset":
    def one_pass() -> Iterator[tuple[np.ndarray, ...]]:
        for number, images in enumerate(prediction_images(batches, pixels, slice(0, batches.size))):
            yield images, labels[batches.rows(number)], batches.mask(number).astype(np.float32)

    shapes = [(*shape_of(batches.config), 3), labels.shape[1:], ()]
    return _as_dataset(one_pass, batches.count, batches.size, shapes)


def _as_dataset(one_pass: _Pass, count: int, size: int, shapes: list[tuple[int, ...]]) -> "tf.data.Dataset":
    tf = tensorflow()
    types = [tf.uint8, *[tf.float32] * (len(shapes) - 1)]
    signature = tuple(tf.TensorSpec((size, *shape), kind) for shape, kind in zip(shapes, types, strict=True))
    options = tf.data.Options()
    # The kit's threads work ahead already.
    options.autotune.enabled = False
    options.experimental_optimization.inject_prefetch = False
    batches = tf.data.Dataset.from_generator(partial(_exit().until, one_pass), output_signature=signature)
    return batches.apply(tf.data.experimental.assert_cardinality(count)).with_options(options)


class _Exit:
    """Gets TensorFlow's threads out of Python before it closes.

    A thread that is inside by then never returns, and its iterator would wait for it for ever. One that
    comes later is turned away by TensorFlow itself.
    """

    def __init__(self) -> None:
        self._closing = False
        self._threads_at_work: set[int] = set()
        atexit.register(self._close)

    def until(self, one_pass: _Pass) -> Iterator[tuple[np.ndarray, ...]]:
        """The pass's batches, until Python closes."""
        batches = one_pass()
        while not self._closing:
            self._threads_at_work.add(threading.get_ident())
            try:
                batch = next(batches, None)
            finally:
                self._threads_at_work.discard(threading.get_ident())
            if batch is None:
                return
            yield batch

    def _close(self) -> None:
        self._closing = True
        while self._threads_at_work:
            time.sleep(0.01)
        time.sleep(_SECONDS_TO_LEAVE)  # They still hand over their last batch, and then end the pass.


_exit = cache(_Exit)


@explaining_memory("Prediction")
def predict(
    model: "keras.Model",
    records: Records,
    config: Config | None = None,
    *,
    fold: int | None = None,
    tta: int | None = None,
) -> pd.DataFrame:
    """Predict with any Keras model, on all replicas and keyed by id.

    Args:
        model: It gets float32 images in 0-255. One from `run.model(fold)` brings its config and metadata.
        records: The records to predict.
        config: Gives the size, the batch and the views. Without it, the size is the model's.
        fold: Predict only this fold's rows.
        tta: The number of views. By default, the config's.

    Returns:
        The id and the predictions. Where the task is known, they carry it, as `run.predict`'s do.

    >>> list(kit.predict(run.model(0), train, fold=0))
    ['image_name', 'pred']
    """
    rows = _rows_of(records, fold)
    hardware = current()
    import keras

    from kitlib.engine.inference import origin_of
    from kitlib.engine.prediction import Predictor
    from kitlib.engine.step import PredictionStep
    from kitlib.hardware.mesh import Placement

    if not isinstance(model, keras.Model) or not model.built:
        raise KitError("`model` must be a Keras model that is built. Give it a keras.Input, or call it once.")
    origin, encoder = origin_of(model) or (None, None)
    if config is None:
        config = origin.config if origin else Config(backbone="tiny", size=_size_for(model, records))
    check_config(config)
    if config.fuse or (origin and origin.config.fuse):
        raise KitError(
            "kit.predict goes image by image. With `fuse`, use run.predict(records, folds=[fold])."
        )
    sizes = origin.metadata_sizes if origin else {}
    step = PredictionStep(model, config, Placement(hardware), sizes, precision_on(config, hardware))
    metadata = encoder.encode(records.table.frame.iloc[rows]) if encoder else {}
    pixels = record_pixels([records], config, cache=False)
    predictor = Predictor(step, pixels, rows, take(records.table, rows), views_of(config, tta))
    outputs = predictor.predict([(step.place(step.weights()), metadata)])[0]
    outputs = origin.task.scored(outputs) if origin else outputs
    names: Sequence[object] = origin.task.classes if origin else records.table.classes
    names = names if len(names) == outputs.shape[1] else range(outputs.shape[1])
    columns = ["pred"] if outputs.shape[1] == 1 else [f"pred_{name}" for name in names]
    frame = pd.DataFrame({records.table.id: records.ids[rows], **dict(zip(columns, outputs.T, strict=True))})
    output = (
        _output_of_run(origin, records.table) if origin else _output_of_table(records.table, outputs, config)
    )
    return output.attach(frame) if output and output.task.columns == columns else frame


def _size_for(model: "keras.Model", records: Records) -> int | tuple[int, int]:
    """The model's own, or the records' if it takes any."""
    shape = getattr(model, "input_shape", None)
    if isinstance(shape, tuple) and len(shape) >= 3 and all(shape[1:3]):
        return shape[1], shape[2]
    return stored_images(records).preprocessing.size


def _output_of_run(origin: "Blueprint", table: Table) -> Output | None:
    task = origin.task
    if task.positive_class is not None:  # It was scored on a binary target, whose classes only a table names.
        if table.task != "binary":
            return None
        task = task_of(table)
    metric = metric_for(origin.config.metric, task)
    if table.task and task_of(table) == task:  # The table also knows how a row's labels are joined.
        return Output.of(table, metric)
    return Output(task, "amount" if task.scaled else "probability", metric)


def _output_of_table(table: Table, outputs: np.ndarray, config: Config) -> Output | None:
    """None without a target, or where the model gives something else, such as logits or features."""
    if not table.task:
        return None
    task = task_of(table)
    are_shares = ((outputs >= 0) & (outputs <= 1)).all()
    add_up = not task.exclusive or np.allclose(outputs.sum(axis=1), 1, atol=0.02)
    if not task.scaled and not (are_shares and add_up):
        return None
    return Output.of(table, metric_for(config.metric, task))


def _rows_of(records: Records, fold: int | None) -> np.ndarray:
    check_records(records, "records")
    if fold is None:
        return np.arange(len(records))
    folds = fold_numbers(records.table)
    chosen_folds([fold], sorted(set(folds.tolist()) - {ALL_ROWS}))
    return np.flatnonzero(folds == fold)
