"""`probe`: a linear model, or the user's estimator, on a frozen backbone's features, fold by fold."""

import hashlib
import io
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from kitlib._arguments import check_choice, local_path, real_number, whole_number
from kitlib._display import Report
from kitlib._errors import KitError
from kitlib._files import PathLike, lock
from kitlib.config.blueprint import Blueprint
from kitlib.config.config import Config, check_config, views_of
from kitlib.data.folds import check_folds
from kitlib.data.images.decoding import Preprocess, Preprocessing
from kitlib.data.records.records import Records, check_records, check_records_suit, stored_images
from kitlib.data.tables.storing import load_table, table_bytes
from kitlib.data.tables.table import FOLD, Table, fold_numbers, group_keys, take, target_columns, task_of
from kitlib.entry.frozen import embedder_of, features_of, kept_features
from kitlib.entry.linear import fit_linear, predict_linear
from kitlib.hardware.devices import current
from kitlib.inputs.example_index import index_of
from kitlib.inputs.examples import Examples, chosen_folds
from kitlib.inputs.metadata import Encoder
from kitlib.inputs.readers import Chosen, opened
from kitlib.inputs.targets import class_weights_of
from kitlib.runs.unreadable import unreadable_rows, with_unreadable
from kitlib.scoring.combining import saving
from kitlib.scoring.combining.estimators import Fitted, check_estimator, check_same, require_again
from kitlib.scoring.ensemble import combine, pool_rows
from kitlib.scoring.intervals import POOLED, fold_scores, interval_note
from kitlib.scoring.predictions import Output
from kitlib.store.folder import RunFolder
from kitlib.store.probe_heads import ProbeHeads
from kitlib.tasks.metrics import Metric, as_setting, metric_for

_METADATA_SCALE = 5  # A few columns stand beside hundreds of features, so they are penalised less.
_TIMED_IMAGES = 256


def probe(
    config: Config,
    train: Records,
    test: Records | None = None,
    out: PathLike = "runs/probe",
    estimator: Any = None,
    *,
    hours: float | None = None,
) -> "Probe":
    """Fit a linear model to a frozen backbone's features and `config.metadata`, for each fold.

    Each fold's penalty is chosen within its own training rows.

    Args:
        config: What `embed` reads of it, and `metadata`, `fuse`, `class_weights`, `train_target`, `metric`,
            `ensemble` and `case_pool`. Nothing is trained by steps, so the other settings have no effect.
        train: The training records, whose table has folds.
        test: Records to predict.
        out: The probe's folder, which `load_blend` opens. A later probe there replaces this one, and uses
            the features that were kept.
        estimator: A scikit-learn estimator, in place of the linear model.
        hours: Give up with a KitError as soon as the features would take longer than this, from the call.

    Returns:
        A member with `.score`, `.scores`, `.oof`, `.test`, `.predict` and `.save`.

    >>> list(kit.probe(config, train, test, out="runs/probe").test)
    ['image_name', 'pred']
    """
    began = time.monotonic()
    deadline = began + 3600 * (math.inf if hours is None else real_number("hours", hours, "(0, inf)"))
    folder = local_path("out", out)
    examples = _checked(config, train, test, folder, estimator)
    embedder, sets = embedder_of(config), [train] if test is None else [train, test]
    with lock(folder):
        weights = saving.store(folder, "frozen.npz", embedder.weights_file())
        features, seconds = kept_features(embedder, weights, sets, folder / "features", deadline)
        embedded = time.monotonic()
        blueprint = examples.blueprint(config, embedder.architecture)
        preprocessing = stored_images(train).preprocessing
        table = replace(train.table, frame=train.table.frame.copy())
        encoders, arrays = _lessons(config, examples, features[0])
        made = Probe(folder.absolute(), blueprint, table, preprocessing, weights, encoders, arrays, {})
        made.fit(features[0], estimator)
        if test is not None:
            made.keep_test(test.table, features[1])
        made.score_folds()
        made.seconds = {"features": seconds, "fitting": time.monotonic() - embedded}
        made.save(folder)
    return made


def _checked(config: Config, train: Records, test: Records | None, folder: Path, estimator: Any) -> Examples:
    check_config(config, auto=True)
    check_folds(check_records(train, "train").table)
    if config.head or config.fuse == "attention":
        raise KitError('A probe trains no layers. Drop `head`, and use fuse="concat", "mean" or "max".')
    if current().hosts > 1:
        raise KitError("A probe runs on one host. Leave out setup's `hosts`.")
    if RunFolder(folder).exists or saving.kind_in(folder) not in (None, Probe.kind):
        raise KitError(f"'{folder}' holds a run or a blend. Choose another `out`.")
    examples = Examples(config, train)
    class_weights_of(examples.task, config.class_weights)
    if estimator is not None:
        check_estimator(estimator, examples.task)
    if test is not None:
        check_records_suit(
            check_records(test, "test"), stored_images(train).preprocessing, "The test records"
        )
        Encoder.fit(examples.metadata, examples.metadata_sizes).encode(test.table.frame)
        index_of(config, {"the test table": test.table}, examples.slots)
    return examples


def _lessons(
    config: Config, examples: Examples, features: np.ndarray
) -> tuple[dict[int, Encoder], dict[str, np.ndarray]]:
    """The labels, and each fold's training examples, their weights and the scale of their columns."""
    task, labels = examples.task, examples.labels_for(0)[0]
    by_class = class_weights_of(task, config.class_weights)
    encoders, arrays = {}, {"labels": labels}
    for fold in examples.fold_numbers():
        rows = examples.training_rows(fold)
        encoders[fold] = Encoder.fit(examples.metadata.iloc[rows], examples.metadata_sizes)
        deviation = features[rows].std(axis=0)
        deviation += 1e-3 * deviation.mean() or 1  # A feature that hardly moves is not blown up.
        arrays[f"scale_{fold}"] = np.stack([features[rows].mean(axis=0), deviation])
        rows = arrays[f"rows_{fold}"] = examples.index.examples(rows)
        weights = examples.weights_for(fold)[:, None] * task.loss_weights(labels, rows, by_class)
        arrays[f"weights_{fold}"] = weights[rows]
    return encoders, arrays


@dataclass(eq=False, repr=False)
class Probe(Report):
    """Made by `probe`. `seconds` says how long its "features" and its "fitting" took."""

    kind: ClassVar[str] = "probe"
    complete: ClassVar[bool] = True
    caveats: ClassVar[tuple[str, ...]] = ()

    path: Path
    _blueprint: Blueprint
    table: Table
    _preprocessing: Preprocessing
    _weights: str  # The file of the frozen ones, in `path`.
    _encoders: dict[int, Encoder]
    _arrays: dict[str, np.ndarray]
    seconds: dict[str, float]

    def __post_init__(self) -> None:
        self.config, self.name = self._blueprint.config, self.path.name
        self.case_pool = self.config.case_pool
        self._metric = metric_for(self.config.metric, task_of(self.table))
        self.metric: str | Metric = as_setting(self._metric)
        self.scores = pd.DataFrame()
        self._fitted: dict[int, Fitted] = {}  # The user's estimator.
        self._test_id: str | None = None

    @property
    def folder(self) -> Path:
        """Its `path`, if that still holds this probe. `Config(weights=probe)` reads it."""
        heads = ProbeHeads.of(self.path)
        own = (name for name in self._arrays if name.startswith("kernel"))
        if heads is None or not all(
            np.array_equal(heads.arrays.get(one, ()), self._arrays[one]) for one in own
        ):
            raise KitError(f"'{self.path}' does not hold this probe alone. Save it, and load it from there.")
        return self.path

    @property
    def score(self) -> float:
        """The metric over the out-of-fold predictions."""
        return float(self.scores.set_index("fold")["score"][POOLED])

    @property
    def oof(self) -> pd.DataFrame:
        """Each row's prediction by the model that was not fitted on it."""
        table, columns = self.table, task_of(self.table).columns
        frame = table.frame[[table.id, *target_columns(table)]]
        pred = dict(zip(columns, self._arrays["held_out"].T, strict=True))
        frame = frame.assign(**pred, **{FOLD: fold_numbers(table)})
        return Output.of(table, self._metric).attach(frame[frame[FOLD] >= 0].reset_index(drop=True))

    @property
    def test(self) -> pd.DataFrame | None:
        """The folds' test predictions, combined as `config.ensemble` says. None if there are none."""
        if self._test_id is None:
            return None
        return self._combined(self._test_id, self._arrays["test_ids"].astype(object), self._arrays["test"])

    @cached_property
    def checksum(self) -> str:
        """Of the frozen weights, and of what the fitted models predict."""
        content = repr((self._weights, self.config.ensemble)).encode() + self._arrays["held_out"].tobytes()
        return hashlib.sha256(content).hexdigest()[:16]

    def predict(
        self,
        table: Table | Records,
        images: PathLike | None = None,
        *,
        folds: list[int] | None = None,
        tta: int | None = None,
        on_bad: str = "raise",
        preprocess: Preprocess | None = None,
    ) -> pd.DataFrame:
        """Predict new images, as `Run.predict` does. Each passes the backbone once, for all folds."""
        check_choice("on_bad", on_bad, ("raise", "fill"))
        chosen, views = chosen_folds(folds, list(self._encoders)), views_of(self.config, tta)
        with opened(table, images, self._preprocessing, preprocess, fill=on_bad == "fill") as (table, source):
            self._encoders[chosen[0]].encode(table.frame)  # So that a missing column shows at once.
            features = features_of(self._embedder, table, source, views)
        bad = unreadable_rows(table, source, images)
        frame = self._combined(*self._by_fold(take(table, ~bad), features[~bad], chosen))
        return with_unreadable(frame, table, bad)

    def estimate_hours(
        self,
        table: Table | Records,
        images: PathLike | None,
        rows: int,
        *,
        folds: list[int] | None = None,
        tta: int | None = None,
        preprocess: Preprocess | None = None,
    ) -> float:
        """How long `predict` would take here for `rows` images. Fewer `folds` save next to nothing."""
        rows, views = whole_number("rows", rows, 1), views_of(self.config, tta)
        with opened(table, images, self._preprocessing, preprocess, fill=True) as (table, source):
            places = np.arange(max(_TIMED_IMAGES, self.config.batch_size * current().replicas)) % len(table)
            self._embedder.compile()
            began = time.monotonic()
            features_of(self._embedder, take(table, places), Chosen(source, places), views)
        return (time.monotonic() - began) / len(places) * rows / 3600

    def save(self, folder: PathLike) -> Path:
        """Store this for `load_blend`, with the frozen weights. Gives that folder."""
        return saving.save(self, local_path("folder", folder))

    def fit(self, features: np.ndarray, estimator: Any) -> None:
        """Each fold's model and held-out predictions, from the features of the table's rows."""
        table, task = self.table, self._blueprint.task
        held_out = np.zeros((len(table), task_of(table).outputs))
        for fold in self._encoders:
            rows, scored = self._arrays[f"rows_{fold}"], fold_numbers(table) == fold
            x, places = self._matrix(table, features, fold)
            data = x[places[rows]], self._arrays["labels"][rows], self._arrays[f"weights_{fold}"]
            if estimator is None:
                self._arrays[f"coefficients_{fold}"] = fit_linear(task, *data, group_keys(table)[rows])
                self._keep_head(fold, data[0].mean(axis=0))
            else:
                self._fitted[fold] = Fitted.fit(estimator, task, *data)
            held_out[scored] = self._predicted(fold, x[places[scored]])
        self._arrays["held_out"] = held_out
        if estimator is not None:
            self._arrays["features"] = features

    def keep_test(self, table: Table, features: np.ndarray) -> None:
        self._test_id, ids, self._arrays["test"] = self._by_fold(table, features, list(self._encoders))
        self._arrays["test_ids"] = ids.astype(str)

    def score_folds(self) -> None:
        self.scores = fold_scores(self.table, self.oof, self._metric, self.case_pool)

    def describe(self, store: Callable[[str, bytes], str]) -> dict[str, Any]:
        """For a blend's manifest. `store` keeps a file beside that, and gives its name."""
        buffer = io.BytesIO()
        np.savez_compressed(buffer, **self._arrays)  # type: ignore[arg-type]
        return {
            "kind": self.kind,
            "name": self.name,
            **self._blueprint.to_dict(),
            "preprocessing": asdict(self._preprocessing),
            "table": store("table.json", table_bytes(self.table)),
            "arrays": store("arrays.npz", buffer.getvalue()),
            "frozen": store("frozen.npz", saving.checked(self.path / self._weights).read_bytes()),
            "encoders": {str(fold): asdict(encoder) for fold, encoder in self._encoders.items()},
            "scores": self.scores.astype(object).where(self.scores.notna(), None).to_dict("list"),
            "test_id": self._test_id,
            "seconds": self.seconds,
        }

    @classmethod
    def restore(cls, saved: dict[str, Any], folder: Path, estimator: Any) -> "Probe":
        with np.load(saving.checked(folder / saved["arrays"]), allow_pickle=False) as stored:
            arrays = dict(stored)
        probe = cls(
            folder.absolute(),
            Blueprint.from_dict(saved),
            load_table(saving.checked(folder / saved["table"])),
            Preprocessing(**saved["preprocessing"]),
            saving.checked(folder / saved["frozen"]).name,
            {int(fold): Encoder(**one) for fold, one in saved["encoders"].items()},
            dict(arrays),
            saved["seconds"],
        )
        probe.name, probe._test_id = saved["name"], saved["test_id"]
        probe.scores = pd.DataFrame(saved["scores"]).astype(dict.fromkeys(("score", "low", "high"), float))
        if "features" in arrays:
            require_again("estimator", estimator, cls.kind)
            check_estimator(estimator, probe._blueprint.task)
            probe.fit(arrays["features"], estimator)
            check_same(probe._arrays["held_out"], arrays["held_out"], cls.kind)
        return probe

    @cached_property
    def _embedder(self) -> Any:
        stored = saving.checked(self.path / self._weights)
        return embedder_of(self.config, self._blueprint.architecture, stored)

    def _matrix(self, table: Table, features: np.ndarray, fold: int) -> tuple[np.ndarray, np.ndarray]:
        """[example, column], and each row's example. A missing slot has zeros, which are the mean."""
        (mean, deviation), encoder = self._arrays[f"scale_{fold}"], self._encoders[fold]
        encoded = encoder.encode(table.frame)
        columns = [encoded["numbers"]] if encoder.scales else []
        for place, known in enumerate(encoder.categories.values()):
            columns.append(encoded["categories"][:, [place]] == 1 + np.arange(len(known)))
        x = np.hstack(
            [(features - mean) / deviation, *(_METADATA_SCALE * one for one in columns)], dtype="f4"
        )
        index = index_of(self.config, {"the table": table}, self._blueprint.slots)
        if index.slots is not None:
            by_slot = np.zeros((len(index.sizes), len(self._blueprint.slots), x.shape[1] + 1), np.float32)
            by_slot[index.cases, index.slots] = np.pad(x, [(0, 0), (0, 1)], constant_values=1)
            x = by_slot.reshape(len(by_slot), -1)
        elif self.config.fuse:
            x = pd.DataFrame(x).groupby(index.cases).agg(self.config.fuse).to_numpy(np.float32)
        return x, index.cases

    def _keep_head(self, fold: int, centre: np.ndarray) -> None:
        """The model on raw features, with the metadata at its mean: each slot's slopes and offset, then the
        intercept."""
        coefficients, (mean, deviation) = self._arrays[f"coefficients_{fold}"], self._arrays[f"scale_{fold}"]
        slots, count = len(self._blueprint.slots) or 1, len(mean)
        by_slot, centre = (
            coefficients[:-1].reshape(slots, -1, coefficients.shape[1]),
            centre.reshape(slots, -1),
        )
        if self._blueprint.slots:
            centre = centre / centre[:, -1:].clip(min=1e-9)  # Of the cases that have the slot.
        slopes = self._arrays[f"kernel_{fold}"] = by_slot[:, :count] / deviation[:, None]
        offsets = np.einsum("sc,sco->so", centre[:, count:], by_slot[:, count:]) - mean @ slopes
        self._arrays[f"offsets_{fold}"] = np.vstack([offsets, coefficients[-1]])

    def _predicted(self, fold: int, x: np.ndarray) -> np.ndarray:
        task = self._blueprint.task
        if self._fitted:
            return task.scored(self._fitted[fold].predict(x))
        return task.scored(predict_linear(task, self._arrays[f"coefficients_{fold}"], x))

    def _by_fold(self, table: Table, features: np.ndarray, folds: list[int]) -> tuple[str, Any, np.ndarray]:
        """The column of the ids or cases, its values, and [fold, row, output]."""
        parts = []
        for fold in folds:
            x, places = self._matrix(table, features, fold)
            parts.append(pool_rows(table, self._predicted(fold, x)[places], self.case_pool))
        column = table.case or table.id
        return column, pd.unique(table.frame[column].to_numpy(object)), np.stack(parts)

    def _combined(self, column: str, ids: np.ndarray, parts: np.ndarray) -> pd.DataFrame:
        output = Output.of(self.table, self._metric, self.config.ensemble)
        return output.frame(column, ids, combine(list(parts), self.config.ensemble), parts.mean(axis=0))

    def _sections(self) -> list[str | pd.DataFrame]:
        title = f"Probe '{self.name}': out-of-fold {self._metric.title} {self.score:.4f}"
        return [title, self.scores.rename(columns={"score": self._metric.name}), interval_note(self.table)]
