"""`probe`: a linear or kernel model, or the user's estimator, on a frozen backbone's features."""

import hashlib
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from kitlib._arguments import local_path, real_number
from kitlib._errors import KitError
from kitlib._files import PathLike, lock
from kitlib.config.blueprint import Blueprint
from kitlib.config.config import Config, check_config, corrected_columns, views_of
from kitlib.data.folds import check_folds
from kitlib.data.images.decoding import Preprocessing
from kitlib.data.records.records import Records, check_records, stored_images
from kitlib.data.tables.corrected import label_caveats
from kitlib.data.tables.table import Table, fold_numbers, take, task_of
from kitlib.hardware.clock import ending_by
from kitlib.hardware.devices import current
from kitlib.inputs.ancestry import Ancestry
from kitlib.inputs.examples import Examples
from kitlib.inputs.metadata import Encoder
from kitlib.inputs.readers import Chosen, Images, RecordImages
from kitlib.inputs.targets import class_weights_of
from kitlib.members import saving
from kitlib.members.base import Effort, Request
from kitlib.members.fold_models import FoldModels, unreadable_rows
from kitlib.members.opening import Opener, Saved
from kitlib.members.saving import Shelf
from kitlib.members.second_stage import (
    Estimator,
    Model,
    check_same,
    fit_folds,
    held_out_predictions,
    learner_of,
)
from kitlib.runs.probing.frozen import embedder_of, features_of, kept_features
from kitlib.runs.probing.kernel import KERNEL, KernelModel, Shape, check_examples
from kitlib.runs.probing.linear import LinearModel
from kitlib.runs.probing.matrix import ProbeMatrix
from kitlib.scoring.ensemble import pool_rows
from kitlib.scoring.intervals import interval_note
from kitlib.store.folder import RunFolder
from kitlib.store.probe_heads import ProbeHeads
from kitlib.store.recipe import checksums_expected, fingerprint_of_test
from kitlib.tasks.metrics import metric_for

if TYPE_CHECKING:
    from kitlib.engine.inference import Embedder


def probe(
    config: Config,
    train: Records,
    test: Records | None = None,
    out: PathLike = "runs/probe",
    estimator: Estimator = None,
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
            the features that were kept there or by the probes beside it.
        estimator: In place of the linear model: a scikit-learn estimator, or "kernel" for kernel ridge
            regression, which takes at most 15,000 examples.
        hours: Give up with a KitError as soon as it is clear that the probe will take longer than this.

    Returns:
        The Probe, which is a member as a run is.

    >>> list(kit.probe(config, train, test, out="runs/probe").test)
    ['image_name', 'pred']
    """
    began = time.monotonic()
    deadline = began + 3600 * (math.inf if hours is None else real_number("hours", hours, "(0, inf)"))
    folder = local_path("out", out)
    examples = _checked(config, train, test, folder)
    fit = _fitting(estimator, examples)
    sets = [train] if test is None else [train, test]
    with ending_by(deadline), ExitStack() as held:
        embedder = embedder_of(config)
        held.enter_context(lock(folder))
        frozen = Shelf(folder).put("frozen.npz", embedder.weights_file())
        features, seconds, new_seconds = kept_features(embedder, frozen, sets, folder)
        embedded = time.monotonic()
        matrix = ProbeMatrix.of(examples.blueprint(config, embedder.architecture), examples, features[0])
        made = Probe(
            folder.absolute(), folder.absolute().name, matrix, stored_images(train).preprocessing, frozen
        )
        made._fit(fit(matrix), stored_images(train).checksums)
        if test is not None:
            made._keep_test(test, features[1])
        made.seconds = {
            "loading": embedded - began - new_seconds,
            "features": seconds,
            "fitting": time.monotonic() - embedded,
        }
        made.save(folder)
    return made


def _checked(config: Config, train: Records, test: Records | None, folder: Path) -> Examples:
    check_config(config, auto=True)
    check_folds(check_records(train, "train").table)
    if config.head or config.fuse == "attention" or callable(config.fuse):
        raise KitError('A probe trains no layers. Drop `head`, and use fuse="concat", "mean" or "max".')
    if current().hosts > 1:
        raise KitError("A probe runs on one host. Leave out setup's `hosts`.")
    if RunFolder(folder).exists or saving.kind_in(folder) not in (None, Probe.kind):
        raise KitError(f"'{folder}' holds a run or a blend. Choose another `out`.")
    examples = Examples(config, train)
    class_weights_of(examples.task, config.class_weights)
    examples.check_test(config, test)
    return examples


def _fitting(estimator: Estimator, examples: Examples) -> Callable[[ProbeMatrix], dict[int, Model]]:
    if not isinstance(estimator, str) or estimator != KERNEL:
        learner = LinearModel.fit if estimator is None else learner_of(estimator, examples.task)
        return partial(fit_folds, learner=learner)
    check_examples(len(examples.index.sizes))
    return lambda matrix: {fold: KernelModel.fit(partial(matrix.lesson, fold)) for fold in matrix.encoders}


class Probe(FoldModels):
    """Made by `probe`. `seconds` says how long its "loading", its "features" and its "fitting" took.

    >>> kit.probe(config, train, out="runs/probe").name
    'probe'
    """

    kind = "probe"

    def __init__(
        self, path: Path, name: str, matrix: ProbeMatrix, preprocessing: Preprocessing, frozen: str
    ) -> None:
        self.path = path
        self.seconds: dict[str, float] = {}
        self._name = name
        self._table = replace(matrix.table, frame=matrix.table.frame.copy())
        self._blueprint = matrix.blueprint
        self._metric = metric_for(self.config.metric, task_of(self.table))
        self._preprocessing = preprocessing
        self._frozen = frozen  # The file of the backbone's weights, in `path`.
        self._matrix = matrix
        self._arrays = matrix.arrays  # All that is saved.
        self._models: dict[int, Model] = {}
        self._test_column: str | None = None
        self._embedders: dict[object, Embedder] = {}

    @property
    def folder(self) -> Path:
        """Its `path`, if that still holds this probe. `Config(weights=probe)` reads it."""
        heads = ProbeHeads.of(self.path)
        kernels = {name: array for name, array in self._arrays.items() if name.startswith("kernel")}
        if heads is None or not all(np.array_equal(heads.arrays.get(n, ()), kernels[n]) for n in kernels):
            raise KitError(f"'{self.path}' does not hold this probe alone. Save it, and load it from there.")
        return self.path

    @property
    def caveats(self) -> tuple[str, ...]:
        return tuple(label_caveats(self.table, corrected_columns(self.config)))

    @cached_property
    def checksum(self) -> str:
        settings = repr((self._frozen, self.config.ensemble, self.case_pool))
        return hashlib.sha256(settings.encode() + self._arrays["held_out"].tobytes()).hexdigest()[:16]

    @cached_property
    def _ancestry(self) -> Ancestry:
        own = Ancestry.of_table(self.name, self.table, self._arrays.get("images"))
        return replace(own, caveats=self.caveats)

    @property
    def _finished(self) -> list[int]:
        return list(self._matrix.encoders)

    @property
    def _has_test(self) -> bool:
        return self._test_column is not None

    def _stored_test(self) -> tuple[str, np.ndarray, np.ndarray]:
        return str(self._test_column), self._arrays["test_ids"].astype(object), self._arrays["test"]

    def _stored_held_out(self) -> np.ndarray:
        return self._arrays["held_out"]

    def _fit(self, models: dict[int, Model], images: np.ndarray) -> None:
        self._models = models
        self._arrays["held_out"] = self._learnt_task.scored(held_out_predictions(self._matrix, self._models))
        self._arrays["images"] = images
        for fold, model in self._models.items():
            if isinstance(model, LinearModel):
                head = self._matrix.columns(fold).on_raw_features(model.coefficients, model.centre)
                self._arrays[f"kernel_{fold}"], self._arrays[f"offsets_{fold}"] = head
                self._arrays[f"coefficients_{fold}"] = model.coefficients
                continue
            # A kernel model compares with them, and the user's estimator is fitted again on loading.
            self._arrays["features"] = self._matrix.features
            if isinstance(model, KernelModel):
                self._arrays[f"coefficients_{fold}"] = model.coefficients
                self._arrays[f"shape_{fold}"] = np.array(model.shape)
        self._matrix = replace(self._matrix, features=np.empty(0))
        self._saved_scores = self._all_scores

    def _test_checksums(self, table: Table) -> np.ndarray | None:
        return checksums_expected(self._arrays, table, self._blueprint)

    def _effort(self, request: Request) -> Effort:
        return super()._effort(request)._replace(folds=1)

    def _chosen(self, request: Request) -> tuple[list[int], Request]:
        return super()._chosen(replace(request, most_folds=None))  # Fewer would save no time.

    def _keep_test(self, test: Records, features: np.ndarray) -> None:
        table = test.table
        metadata = list(self._blueprint.metadata_sizes)
        self._arrays |= fingerprint_of_test(
            table, stored_images(test).checksums, metadata, self._blueprint.slots
        )
        by_fold = map(self._learnt_task.scored, self._outputs(table, features, self._finished))
        self._test_column = table.case or table.id
        self._arrays["test"] = np.stack([pool_rows(table, pred, self.case_pool) for pred in by_fold])
        self._arrays["test_ids"] = pd.unique(table.frame[self._test_column].to_numpy(object)).astype(str)

    def _outputs(self, table: Table, features: np.ndarray, folds: list[int]) -> np.ndarray:
        by_fold = []
        for fold in folds:
            x, examples = self._matrix.columns(fold).build(table, features)
            by_fold.append(self._models[fold].predict(x)[examples])
        return np.stack(by_fold)

    def _predictor(self, table: Table, folds: list[int], request: Request) -> Callable[[Images], np.ndarray]:
        """Each image passes the backbone once, for all folds."""
        views = views_of(self.config, request.tta)
        self._matrix.encoders[folds[0]].encode(table.frame)  # So that a missing column shows at once.
        embedder = self._embedder(request.precision)

        def predict(source: Images) -> np.ndarray:
            features = features_of(embedder, table, source, range(views))
            readable = ~unreadable_rows(table, source)
            outputs = np.zeros((len(folds), len(table), self._learnt_task.outputs))
            if readable.any():
                outputs[:, readable] = self._outputs(take(table, readable), features[readable], folds)
            return outputs

        return predict

    def _embedder(self, precision: str | None) -> "Embedder":
        key = (current(), precision)
        if key not in self._embedders:
            config = self.config.replace(precision=precision or self.config.precision)
            frozen = saving.checked(self.path / self._frozen)
            self._embedders[key] = embedder_of(config, self._blueprint.architecture, frozen)
        return self._embedders[key]

    def _describe(self, shelf: Shelf) -> Saved:
        scores = self._all_scores
        return {
            "kind": self.kind,
            "name": self.name,
            **self._blueprint.to_dict(),
            "preprocessing": asdict(self._preprocessing),
            "table": shelf.put_table(self.table),
            "arrays": shelf.put_arrays(self._arrays),
            "frozen": shelf.put("frozen.npz", saving.checked(self.path / self._frozen).read_bytes()),
            "encoders": {str(fold): asdict(encoder) for fold, encoder in self._matrix.encoders.items()},
            "scores": scores.astype(object).where(scores.notna(), None).to_dict("list"),
            "test_id": self._test_column,
            "seconds": self.seconds,
        }

    def _sections(self) -> list[str | pd.DataFrame]:
        title = f"Probe '{self.name}': out-of-fold {self._metric.title} {self.score:.4f}"
        return [title, self.scores.rename(columns={"score": self._metric.name}), interval_note(self.table)]


def estimator_of(made: Probe) -> str | None:
    """As `probe` takes it, for the kit's own models."""
    return KERNEL if f"shape_{made._finished[0]}" in made._arrays else None


def weights_in(made: Probe) -> float:
    """The number of its backbone's weights."""
    return (made.path / made._frozen).stat().st_size / np.float32().nbytes


def held_out_by_view(made: Probe, train: Records, rows: np.ndarray, views: list[int]) -> np.ndarray:
    """[view, row, output]: what it predicts for these training rows in each flip, each by its own fold."""
    table = take(made.table, rows)
    folds = fold_numbers(table)
    source = Chosen(RecordImages([train]), rows)
    embedder = made._embedder(None)
    made._embedders.clear()  # Or its weights would stay on the devices.
    found = np.zeros((len(views), len(rows), task_of(table).outputs))
    for place, view in enumerate(views):
        features = features_of(embedder, table, source, range(view, view + 1))
        for fold in np.unique(folds).tolist():
            own = folds == fold
            (outputs,) = made._outputs(take(table, own), features[own], [fold])
            found[place, own] = made._matrix.blueprint.task.scored(outputs)
    return found


def open_probe(saved: Saved, opener: Opener) -> Probe:
    folder = opener.folder
    arrays = saving.arrays_in(folder, saved)
    blueprint = Blueprint.from_dict(saved)
    encoders = {int(fold): Encoder(**stored) for fold, stored in saved["encoders"].items()}
    features = arrays.get("features", np.empty(0))
    matrix = ProbeMatrix(blueprint, saving.table_in(folder, saved), features, encoders, arrays)
    frozen = saving.checked(folder / saved["frozen"]).name
    opened = Probe(folder.absolute(), saved["name"], matrix, Preprocessing(**saved["preprocessing"]), frozen)
    opened.seconds = saved["seconds"]
    opened._test_column = saved["test_id"]
    opened._saved_scores = pd.DataFrame(saved["scores"]).astype(
        dict.fromkeys(("score", "low", "high"), float)
    )
    task = blueprint.task
    if "features" not in arrays:
        opened._models = {fold: LinearModel(task, arrays[f"coefficients_{fold}"]) for fold in encoders}
    elif estimator_of(opened) == KERNEL:
        for fold in encoders:
            fitted = arrays[f"coefficients_{fold}"], Shape(*arrays[f"shape_{fold}"].tolist())
            opened._models[fold] = KernelModel(task, partial(matrix.lesson, fold), *fitted)
    elif opener.own is not None:
        opened._models = fit_folds(matrix, learner_of(opener.own_part("estimator", saved), task))
        check_same(task.scored(held_out_predictions(matrix, opened._models)), arrays["held_out"], Probe.kind)
    return opened
