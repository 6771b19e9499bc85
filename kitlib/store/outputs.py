"""Files for people and other tools. The kit never reads them back."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from kitlib._files import atomic
from kitlib._optional import tensorflow
from kitlib.store.fold import FoldFolder
from kitlib.store.folder import RunFolder

HISTORY_COLUMNS = [
    *("fold", "epoch", "step", "learning_rate", "loss", "val_loss", "val_score"),
    *("seconds", "images_per_second", "input_wait"),
]


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    with atomic(path) as partial:
        frame.to_csv(partial, index=False)


def history_frame(folds: Iterable[FoldFolder]) -> pd.DataFrame:
    frame = pd.DataFrame([row for fold in folds for row in fold.history()], columns=HISTORY_COLUMNS)
    return frame.astype({name: int if index < 3 else float for index, name in enumerate(HISTORY_COLUMNS)})


def write_history(folder: RunFolder, tensorboard: bool) -> None:
    history = history_frame(map(folder.fold, folder.manifest().folds))
    write_csv(history, folder.path / "history.csv")
    if tensorboard:
        _write_events(history, folder.path / "tensorboard")


def _write_events(history: pd.DataFrame, folder: Path) -> None:
    """TensorBoard's files, made from the history so that a resumed run logs no epoch twice.

    Written directly, because tf.summary needs the tensorboard package.
    """
    tf = tensorflow()
    protos = tf.compat.v1
    for fold, epochs in history.groupby("fold"):
        events = [protos.Event(file_version="brain.Event:2")]
        for (_, row), seconds in zip(epochs.iterrows(), epochs["seconds"].cumsum(), strict=True):
            scalars = row[HISTORY_COLUMNS[3:]].dropna().items()
            summary = protos.Summary(
                value=[protos.Summary.Value(tag=tag, simple_value=v) for tag, v in scalars]
            )
            events.append(protos.Event(step=int(row["step"]), wall_time=seconds, summary=summary))
        path = folder / f"fold_{fold}" / "events.out.tfevents.kitlib"
        with atomic(path) as partial, tf.io.TFRecordWriter(str(partial)) as writer:
            for event in events:
                writer.write(event.SerializeToString())
