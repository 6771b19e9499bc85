"""For people who write their own `model.fit`."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from kitlib._errors import KitError
from kitlib._optional import tensorflow
from kitlib.config.recipe import Config, check_config, views_of
from kitlib.data.folds import check_folds
from kitlib.data.records.records import Records, check_records, stored_images
from kitlib.data.tables.table import fold_numbers
from kitlib.hardware.batch import global_batch
from kitlib.hardware.devices import current, distribute_keras
from kitlib.inputs.augmentation import effects
from kitlib.inputs.batches import PredictionBatches, TrainingBatches
from kitlib.inputs.examples import ALL_ROWS, Examples, chosen_folds
from kitlib.inputs.pipeline import as_is, parallel_map, prediction_images, training_images
from kitlib.inputs.readers import RecordImages


def dataset(records: Records, config: Config, fold: int | None = None, training: bool = True) -> Any:
    """The kit's input pipeline, for your own `model.fit`.

    Args:
        records: The records to read.
        config: Gives the size, the batch, the sampling and the augmentation.
        fold: The validation fold. Without it, all rows are used.
        training: True gives the other folds, fully augmented, and each pass is the next epoch. False gives
            that fold, in the table's order.

    Returns:
        A `tf.data.Dataset` of global batches, with uint8 images in 0-255: (images, labels) in training, and
        otherwise (images, labels, weights), with weight 0 on the padding.

    >>> kit.dataset(train, config, fold=0).element_spec[0].shape.as_list()
    [16, 16, 16, 3]
    """
    check_config(config)
    rows = _rows_of(records, fold)
    if config.metadata:
        raise KitError("kit.dataset gives images alone. Use config.replace(metadata=()), or cross_validate.")
    hardware = current()
    distribute_keras(hardware)  # keras.backend.clear_session() between folds drops it.
    size = global_batch(config.batch_size, hardware.replicas)
    images = RecordImages([records])
    if training:
        if fold is not None:
            check_folds(records.table)
        batches = TrainingBatches(
            config, Examples(config, records), ALL_ROWS if fold is None else fold, hardware.replicas
        )
        return _training(images, batches)
    labels = (
        np.zeros((len(records), 1), np.float32)
        if records.table.target is None
        else Examples(config, records).labels
    )
    return _evaluation(images, PredictionBatches(config, rows, records.ids, size, views=1), labels)


def _training(source: RecordImages, batches: TrainingBatches) -> Any:
    tf, epochs = tensorflow(), itertools.count()

    def steps_of_next_epoch(_: Any) -> Any:
        first = tf.ensure_shape(
            tf.numpy_function(lambda: np.int64(next(epochs) * batches.steps), [], tf.int64), []
        )
        return tf.data.Dataset.range(first, first + batches.steps)

    def augmented(step: np.ndarray, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inputs = batches.inputs(int(step), {})
        return np.rint(effects.apply(images, inputs["draws"])).astype(np.uint8), inputs["labels"]

    def finish(step: Any, images: Any) -> tuple[Any, Any]:
        changed, labels = tf.numpy_function(augmented, [step, images], [tf.uint8, tf.float32])
        return tf.ensure_shape(changed, images.shape), tf.ensure_shape(
            labels, [batches.size, batches.outputs]
        )

    steps = tf.data.Dataset.range(1).flat_map(as_is(steps_of_next_epoch))
    warped = training_images(
        batches.config, source, slice(0, batches.size), steps, batches.rows, batches.keys
    )
    finished = parallel_map(warped, finish)
    return finished.apply(tf.data.experimental.assert_cardinality(batches.steps))


def _evaluation(source: RecordImages, batches: PredictionBatches, labels: np.ndarray) -> Any:
    tf, numbers = tensorflow(), range(batches.count)
    padded = tf.constant(np.stack([labels[batches.rows(number)] for number in numbers]))
    weights = tf.constant(np.stack([batches.mask(number) for number in numbers]), tf.float32)
    finished = parallel_map(
        prediction_images(batches, source, slice(0, batches.size)),
        lambda number, images: (images, padded[number], weights[number]),
    )
    return finished.apply(tf.data.experimental.assert_cardinality(batches.count))


def predict(
    model: Any,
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
        The id and the predictions.

    >>> list(kit.predict(run.model(0), train, fold=0))
    ['image_name', 'pred']
    """
    rows, hardware = _rows_of(records, fold), current()
    import keras

    from kitlib.engine.inference import origin_of
    from kitlib.engine.prediction import Predictor
    from kitlib.engine.step import PredictionStep
    from kitlib.hardware.mesh import Placement

    if not isinstance(model, keras.Model) or not model.built:
        raise KitError("`model` must be a Keras model that is built. Give it a keras.Input, or call it once.")
    origin, encoder = origin_of(model) or (None, None)
    if config is None:
        shape = getattr(model, "input_shape", None)
        size = (shape[1] if isinstance(shape, tuple) else None) or stored_images(records).preprocessing.size
        config = origin.config if origin else Config(backbone="tiny", size=size)
    check_config(config)
    step = PredictionStep(model, config, Placement(hardware), origin.metadata_sizes if origin else {})
    metadata = encoder.encode(records.table.frame) if encoder else {}
    predictor = Predictor(
        step, RecordImages([records], cache=False), rows, records.ids, views_of(config, tta)
    )
    outputs = predictor.predict([(step.placement.replicate(step.weights()), metadata)])[0]
    outputs = origin.task.scored(outputs) if origin else outputs
    names: Sequence[object] = origin.task.classes if origin else records.table.classes
    names = names if len(names) == outputs.shape[1] else range(outputs.shape[1])
    columns = ["pred"] if outputs.shape[1] == 1 else [f"pred_{name}" for name in names]
    return pd.DataFrame({records.table.id: records.ids[rows], **dict(zip(columns, outputs.T, strict=True))})


def _rows_of(records: Records, fold: int | None) -> np.ndarray:
    check_records(records, "records")
    if fold is None:
        return np.arange(len(records))
    folds = fold_numbers(records.table)
    chosen_folds([fold], sorted(set(folds.tolist()) - {ALL_ROWS}))
    return np.flatnonzero(folds == fold)
