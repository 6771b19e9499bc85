"""For people who write their own `model.fit`."""

import itertools
from typing import Any

import numpy as np
import pandas as pd

from kitlib._errors import KitError
from kitlib._optional import tensorflow
from kitlib.data.folds import check_folds
from kitlib.data.records import Records, check_records
from kitlib.data.table import fold_numbers
from kitlib.runtime.batch import global_batch
from kitlib.runtime.hardware import current, distribute_keras
from kitlib.training.augment import effects
from kitlib.training.batches import PredictionBatches, TrainingBatches
from kitlib.training.config import Config, check_config
from kitlib.training.examples import ALL_ROWS, Examples, chosen_folds
from kitlib.training.images import RecordImages
from kitlib.training.pipeline import Pipeline


def dataset(records: Records, config: Config, fold: int | None = None, training: bool = True) -> Any:
    """A `tf.data.Dataset` of global batches, with uint8 images in 0-255.

    In training: the other folds, fully augmented, as (images, labels). Each pass is the next epoch.
    Otherwise that fold in the table's order, as (images, labels, weights), with weight 0 on the padding.
    Without `fold`, all rows.
    """
    check_config(config)
    rows = _rows_of(records, fold)
    if config.metadata:
        raise KitError("kit.dataset gives images alone. Use config.replace(metadata=()), or cross_validate.")
    hardware = current()
    distribute_keras(hardware)  # keras.backend.clear_session() between folds drops it.
    size = global_batch(config.batch_size, hardware.replicas)
    pipeline = Pipeline(config, RecordImages([records]), slice(0, size))
    if training:
        if fold is not None:
            check_folds(records.table)
        batches = TrainingBatches(
            config, Examples(config, records), ALL_ROWS if fold is None else fold, hardware.replicas
        )
        return _training(pipeline, batches)
    labels = (
        np.zeros((len(records), 1), np.float32)
        if records.table.target is None
        else Examples(config, records).labels
    )
    return _evaluation(pipeline, PredictionBatches(config, rows, records.ids, size, views=1), labels)


def _training(pipeline: Pipeline, batches: TrainingBatches) -> Any:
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

    steps = tf.data.Dataset.range(1).flat_map(pipeline.as_is(steps_of_next_epoch))
    finished = pipeline.map(pipeline.training(batches, steps), finish)
    return finished.apply(tf.data.experimental.assert_cardinality(batches.steps))


def _evaluation(pipeline: Pipeline, batches: PredictionBatches, labels: np.ndarray) -> Any:
    tf, numbers = tensorflow(), range(batches.count)
    padded = tf.constant(np.stack([labels[batches.rows(number)] for number in numbers]))
    weights = tf.constant(np.stack([batches.mask(number) for number in numbers]), tf.float32)
    finished = pipeline.map(
        pipeline.prediction(batches), lambda number, images: (images, padded[number], weights[number])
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
    """Any Keras model's predictions for `records`, or for one `fold` of them, keyed by id.

    The model gets float32 images in 0-255. `config` sets their size, the batch and the views; without it,
    the size is the model's. A model from `run.model(fold)` brings its own config and metadata.
    """
    rows, hardware = _rows_of(records, fold), current()
    import keras

    from kitlib.runtime.mesh import Placement
    from kitlib.training.predictor import Predictor
    from kitlib.training.steps import PredictionStep

    if not isinstance(model, keras.Model) or not model.built:
        raise KitError("`model` must be a Keras model that is built. Give it a keras.Input, or call it once.")
    origin = getattr(model, "_kitlib_origin", None)
    if config is None:
        shape = getattr(model, "input_shape", None)
        size = (shape[1] if isinstance(shape, tuple) else None) or records._preprocessing.size
        config = origin.config if origin else Config(backbone="tiny", size=size)
    check_config(config)
    step = PredictionStep(model, config, Placement(hardware), origin.metadata_sizes if origin else {})
    metadata = origin.encoder.encode(records.table.frame) if origin else {}
    views = config.tta if tta is None else config.replace(tta=tta).tta
    predictor = Predictor(step, RecordImages([records], cache=False), rows, records.ids, views)
    outputs = predictor.predict([(step.placement.replicate(step.weights()), metadata)])[0]
    outputs = origin.targets.scored(outputs) if origin else outputs
    names = origin.targets.classes if origin else records.table.classes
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
