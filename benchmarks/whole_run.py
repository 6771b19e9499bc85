"""A whole 5-fold run beside a plain Keras loop in the reference's style, with the same model and recipe.

Both run on one CPU device, so input and compute share the cores. That is not so on a TPU.
"""

import time

import numpy as np

import kitlib as kit
from benchmarks import WORK, ham10000, reference_pipeline as reference
from kitlib.config.schedule import epoch_rates

ROWS, TEST_ROWS = 2000, 500
CONFIG = kit.Config.preset(
    "reference", backbone="tiny", weights=None, size=96, epochs=4, warmup_epochs=1, learning_rate=3e-3
)


def plain_keras(folds: list[kit.Records], test: kit.Records) -> float:
    """A new model for each fold, `fit` with validation, the best epoch's weights, then 11 random views."""
    import keras

    from kitlib.models.backbones import built_in

    size, batch = CONFIG.size, CONFIG.batch_size

    def views(model: keras.Model, records: kit.Records) -> np.ndarray:
        stream = reference.batches(records.files, size, 4 * batch, augment=True, repeat=True, shuffle=False)
        count = CONFIG.tta * len(records)
        outputs = model.predict(
            stream.map(lambda images, _: images), steps=-(-count // (4 * batch)), verbose=0
        )
        return outputs[:count].reshape(CONFIG.tta, -1).mean(axis=0)

    labels, predictions, best = [], [], str(WORK / "whole_run" / "best.weights.h5")
    for held_out in folds:
        keras.backend.clear_session()
        others = [fold for fold in folds if fold is not held_out]
        layers = [keras.layers.Rescaling(255), built_in("tiny").build(size), keras.layers.Dense(1, "sigmoid")]
        model = keras.Sequential([keras.Input((size, size, 3)), *layers])
        model.compile("adam", keras.losses.BinaryCrossentropy(label_smoothing=0.05), metrics=["AUC"])
        files = [file for fold in others for file in fold.files]
        validation = reference.batches(
            held_out.files, size, batch, augment=False, repeat=False, shuffle=False
        )
        model.fit(
            reference.batches(files, size, batch, augment=True, repeat=True, shuffle=True),
            epochs=CONFIG.epochs,
            steps_per_epoch=sum(map(len, others)) // batch,
            validation_data=validation,
            callbacks=[
                keras.callbacks.LearningRateScheduler(lambda epoch: epoch_rates(CONFIG, batch, 1, epoch)[0]),
                keras.callbacks.ModelCheckpoint(best, save_best_only=True, save_weights_only=True),
            ],
            verbose=0,
        )
        model.load_weights(best)
        predictions.append(views(model, held_out))
        labels += [label for _, label in validation]
        views(model, test)
    return kit.score(np.concatenate(labels), np.concatenate(predictions))


def main() -> None:
    kit.setup(simulate=1)
    out, frame = (
        ham10000.empty_folder("whole_run"),
        ham10000.table().frame.sample(ROWS + TEST_ROWS, random_state=0),
    )

    def write(name: str, rows: object) -> kit.Records:
        table = kit.read_table(rows, "image_name", "target", "lesion_id")
        return kit.write_records(table, ham10000.DATA / "train", out / name, CONFIG.size)

    train, test = write("train", frame[:ROWS]), write("test", frame[ROWS:])
    folds = [write(f"fold{number}", rows) for number, rows in train.table.frame.groupby("fold")]
    ways = {
        "kit": lambda: kit.cross_validate(CONFIG, train, test, out=out / "run").score,
        "plain Keras": lambda: plain_keras(folds, test),
    }
    seconds = {}
    for name, way in ways.items():
        began = time.perf_counter()
        score = way()
        seconds[name] = time.perf_counter() - began
        print(f"== {name}: {seconds[name]:.0f} s, out-of-fold AUC {score:.3f}")
    print(f"== The kit is {seconds['plain Keras'] / seconds['kit']:.2f}× as fast.")


if __name__ == "__main__":
    main()
