"""The fold loop: one call starts a run, resumes it, or trains a part of it."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np

from kitlib._errors import KitError
from kitlib._files import PathLike
from kitlib.data.folds import check_folds
from kitlib.data.records import Records, check_records
from kitlib.runtime.batch import global_batch
from kitlib.runtime.hardware import Hardware, current
from kitlib.runtime.hosts import on_leader, say
from kitlib.training.batches import TrainingBatches
from kitlib.training.budget import Budget, OutOfTime
from kitlib.training.config import Config, check_config
from kitlib.training.examples import ALL_ROWS, Examples, chosen_folds, fold_name
from kitlib.training.external import External
from kitlib.training.metadata import Encoder
from kitlib.training.run import Run
from kitlib.training.runs import Source, as_folders, publish
from kitlib.training.schedule import peak_rate
from kitlib.training.store.fold import Checkpoint, FoldFolder
from kitlib.training.store.folder import RunFolder
from kitlib.training.store.lock import lock
from kitlib.training.store.manifest import Manifest, fingerprint
from kitlib.training.store.outputs import write_history


def cross_validate(
    config: Config,
    train: Records,
    test: Records | None = None,
    out: PathLike = "runs/run",
    external: Sequence[Records | External] = (),
    folds: Sequence[int] | None = None,
    hours: float | None = None,
    resume_from: Source | Sequence[Source] | None = None,
    *,
    tensorboard: bool = False,
    profile: bool = False,
) -> Run:
    """Train a model for each fold, predict that fold and `test` with it, and keep it all in `out`.

    The same call again resumes. `resume_from` first copies in earlier outputs, which may be read-only.
    `folds` trains only those. `hours` stops cleanly before the machine has run that long.
    `external` records join the training rows. `tensorboard` and `profile` write logs and a JAX trace.
    """
    check_config(config)
    check_records(train, "train")
    check_folds(train.table)
    job = _Job(config, Examples(config, train, external), test, out, Budget(hours), tensorboard)
    return job.run(folds, resume_from, profile)


def fit_all(
    config: Config,
    train: Records,
    test: Records | None = None,
    out: PathLike = "runs/all_rows",
    external: Sequence[Records | External] = (),
    *,
    hours: float | None = None,
    resume_from: Source | Sequence[Source] | None = None,
    tensorboard: bool = False,
    profile: bool = False,
) -> Run:
    """Train one model on every row, as `cross_validate` trains a fold. It has no score: none is held out."""
    check_config(config)
    if config.schedule == "plateau" or config.early_stopping or config.best_epoch:
        raise KitError(
            'A fit on all rows has no validation to steer schedule="plateau", early_stopping or best_epoch. '
            "Turn them off, and set `epochs` from a cross-validation."
        )
    examples = Examples(config, train, external)
    if (examples.labels == examples.labels[0]).all():
        raise KitError(
            "Every training row has the same label, so there is nothing to learn. Check the target column."
        )
    examples.folds = np.full_like(examples.folds, ALL_ROWS)
    return _Job(config, examples, test, out, Budget(hours), tensorboard).run(None, resume_from, profile)


class _Job:
    def __init__(
        self,
        config: Config,
        examples: Examples,
        test: Records | None,
        out: PathLike,
        budget: Budget,
        tensorboard: bool,
    ) -> None:
        self.hardware = current()
        # These import Keras, which has to come after the hardware is set up.
        from kitlib.training.model import draft_blueprint
        from kitlib.training.start import Start

        if test is not None:
            check_records(test, "test")
            Encoder.fit(examples.metadata, examples.metadata_sizes).encode(
                test.table.frame
            )  # Fail now, not in an hour.
        self.examples, self.test, self.budget, self.tensorboard = examples, test, budget, tensorboard
        self.folder = RunFolder(out)
        blueprint, own_weights = draft_blueprint(config, examples)
        self.start = Start(config, examples, own_weights)
        self.fingerprint = fingerprint(examples, test)
        self.manifest = Manifest(
            blueprint,
            global_batch(config.batch_size, self.hardware.replicas),
            config._precision_on(self.hardware),
            examples.fold_numbers(),
            examples.records[0]._preprocessing,
            None if test is None else test.table.id,
            on_leader(self.start.digest),
        )

    def run(
        self, folds: Sequence[int] | None, resume_from: Source | Sequence[Source] | None, profile: bool
    ) -> Run:
        wanted = chosen_folds(folds, self.manifest.folds)
        with ExitStack() as held:
            on_leader(lambda: bool(held.enter_context(lock(self.folder.path))))
            self.manifest = on_leader(lambda: self._open(as_folders(resume_from)))
            left = on_leader(lambda: [fold for fold in wanted if not self.folder.fold(fold).finished])
            on_leader(lambda: self.start.check(left))
            try:
                self._train(left, profile)
            except OutOfTime:
                say(f"\rStopping here: what comes next would not end within hours={self.budget.hours:g}.")
            on_leader(self._create)
            run = on_leader(lambda: publish(self.folder, self.tensorboard))
        say(run._summary())
        return run

    def _open(self, earlier: list[RunFolder]) -> Manifest:
        """Check this call against all earlier work, and only then copy that work in."""
        manifest = self.manifest
        if known := [
            folder for folder in (self.folder, *earlier) if folder.exists or folder is not self.folder
        ]:
            manifest = _as_stored(manifest, known[0].manifest(), self.hardware)
        for folder in (self.folder, *earlier):
            folder.check_accepts(manifest, self.fingerprint, "this call")
        self.folder.adopt([folder for folder in earlier if folder.path != self.folder.path])
        for fold in manifest.folds:
            self.folder.fold(fold).tidy()
        return manifest

    def _create(self) -> None:
        # Only once there is work to keep, so that a call which fails at the start binds `out` to nothing.
        self.folder.create(self.manifest, self.examples.table, self.fingerprint)

    def _train(self, folds: list[int], profile: bool) -> None:
        from kitlib.runtime.mesh import Placement
        from kitlib.training.steps import TrainingStep
        from kitlib.training.store.compiled import compilation_cache_in
        from kitlib.training.trainer import Trainer

        if not folds:
            return
        blueprint, replicas = self.manifest.blueprint, self.hardware.replicas
        plans = [TrainingBatches(blueprint.config, self.examples, fold, replicas) for fold in folds]
        self.budget.require()
        done = on_leader(lambda: [len(self.folder.fold(fold).history()) for fold in folds])
        work = np.sum(
            [plan.work(epochs, len(self.test or ())) for plan, epochs in zip(plans, done, strict=True)],
            axis=0,
        )
        step = TrainingStep(blueprint, self.manifest.precision, Placement(self.hardware))
        self.start.load_shared(step.network)
        trace = self.folder.path / "profile" if profile else None
        trainer = Trainer(
            step, self.examples, self.test, self.start, self.budget, int(work[0]), int(work[1]), trace
        )
        for batches in plans:
            stored = self.folder.fold(batches.fold)
            say(self._announce(batches))
            self.budget.require()
            with compilation_cache_in(self.folder.compiled):
                result = trainer.train(
                    batches, on_leader(stored.load_checkpoint), partial(self._save, stored)
                )
            on_leader(partial(stored.finish, *result))

    def _save(self, stored: FoldFolder, checkpoint: Checkpoint) -> None:
        def write() -> None:
            self._create()
            stored.save_checkpoint(checkpoint)
            write_history(self.folder, self.tensorboard)

        on_leader(write)

    def _announce(self, batches: TrainingBatches) -> str:
        config = batches.config
        rule = "" if config.learning_rate else f" (1.25e-6 × {batches.size})"
        return "\n  ".join(
            [
                f"{fold_name(batches.fold).capitalize()}: steps_per_epoch = {batches.epoch_size} // "
                f"({config.batch_size} × {self.hardware.replicas}) = {batches.steps}, "
                f"peak learning rate {peak_rate(config, batches.size):.3g}{rule}",
                *self.examples.describe_external(batches.training_rows),
            ]
        )


def _as_stored(manifest: Manifest, stored: Manifest, hardware: Hardware) -> Manifest:
    """On other hardware, keep the run's global batch and precision, since its results depend on them."""
    config, before = manifest.blueprint.config, stored.blueprint.config
    if config.precision == before.precision and manifest.precision != stored.precision:
        say(f"Keeping this run's precision, {stored.precision}.")
        manifest = replace(manifest, precision=stored.precision)
    if config.batch_size != before.batch_size or manifest.global_batch == stored.global_batch:
        return manifest
    batch_size, remainder = divmod(stored.global_batch, hardware.replicas)
    if remainder:
        raise KitError(
            f"This run has a global batch of {stored.global_batch}, which {hardware.replicas} replicas "
            "cannot share. Resume it on a number of replicas that divides it, or start a new run in another "
            "`out`."
        )
    say(
        f"Keeping this run's global batch of {stored.global_batch}: "
        f"{batch_size} for each of {hardware.replicas} replica(s)."
    )
    blueprint = replace(manifest.blueprint, config=config.replace(batch_size=batch_size))
    return replace(manifest, blueprint=blueprint, global_batch=stored.global_batch)
