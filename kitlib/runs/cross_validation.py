"""`cross_validate` and `fit_all`: one call starts a run, resumes it, or trains a part of it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from kitlib._arguments import local_path
from kitlib._errors import KitError
from kitlib._files import PathLike
from kitlib._functions import argument_count
from kitlib.config.recipe import Config, check_config, precision_on
from kitlib.data.folds import check_folds
from kitlib.data.records.records import Records, check_records, stored_images
from kitlib.hardware.batch import global_batch
from kitlib.hardware.clock import Budget, OutOfTime
from kitlib.hardware.devices import current
from kitlib.hardware.hosts import on_leader, say
from kitlib.inputs.examples import ALL_ROWS, Examples, check_records_suit, chosen_folds
from kitlib.inputs.external import External
from kitlib.inputs.metadata import Encoder
from kitlib.runs.collection import Source, as_folders, publish
from kitlib.runs.run import Run, with_metric
from kitlib.store.folder import RunFolder
from kitlib.store.manifest import Manifest, fingerprint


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
    overwrite: bool = False,
    callbacks: Sequence[Callable[[dict[str, Any]], object]] = (),
) -> Run:
    """Train a model for each fold, predict that fold and `test` with it, and keep it all in `out`.

    Args:
        config: The recipe.
        train: The training records, whose table has folds.
        test: Records to predict with each model.
        out: The run's folder. The same call again resumes the run in it.
        external: Records, or `External`s, that join the training rows.
        folds: Train only these. By default, all.
        hours: Stop cleanly before the machine has run this long.
        resume_from: Earlier outputs of this run to copy in first. They may be read-only.
        tensorboard: Write TensorBoard's logs into `out`.
        profile: Write a JAX trace of the first steps into `out`.
        overwrite: Replace a run of another recipe or other data in `out`. Without it, that is refused; but
            other views, another `ensemble`, a `metric` that steered nothing or an added test set only predict
            again from the stored weights.
        callbacks: Functions that get each epoch's row of the history, as a dict, after the epoch.

    Returns:
        The Run. If the time ran out, its `.complete` is False.

    >>> kit.cross_validate(config, train, test, out="runs/tiny").complete  # doctest: +ELLIPSIS
    Out-of-fold auc ...
    True
    """
    check_config(config)
    check_records(train, "train")
    check_folds(train.table)
    examples = Examples(config, train, external)
    return _train(
        config,
        examples,
        test,
        out,
        folds,
        Budget(hours),
        resume_from,
        tensorboard,
        profile,
        overwrite,
        callbacks,
    )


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
    overwrite: bool = False,
    callbacks: Sequence[Callable[[dict[str, Any]], object]] = (),
) -> Run:
    """Train one model on every row, as `cross_validate` trains a fold.

    Args:
        config: The recipe.
        train: The training records.
        test: Records to predict with each model.
        out: The run's folder. The same call again resumes the run in it.
        external: Records, or `External`s, that join the training rows.
        hours: Stop cleanly before the machine has run this long.
        resume_from: Earlier outputs of this run to copy in first. They may be read-only.
        tensorboard: Write TensorBoard's logs into `out`.
        profile: Write a JAX trace of the first steps into `out`.
        overwrite: Replace a run of another recipe or other data in `out`. Without it, that is refused; but
            other views, another `ensemble`, a `metric` that steered nothing or an added test set only predict
            again from the stored weights.
        callbacks: Functions that get each epoch's row of the history, as a dict, after the epoch.

    Returns:
        The Run. It has no score, since no row is held out.

    >>> final = kit.fit_all(config, train, test, out="runs/final")  # doctest: +ELLIPSIS
    All rows: steps_per_epoch = 80 // (2 × 8) = 5...
    """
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
    return _train(
        config,
        examples,
        test,
        out,
        None,
        Budget(hours),
        resume_from,
        tensorboard,
        profile,
        overwrite,
        callbacks,
    )


def _train(
    config: Config,
    examples: Examples,
    test: Records | None,
    out: PathLike,
    folds: Sequence[int] | None,
    budget: Budget,
    resume_from: Source | Sequence[Source] | None,
    tensorboard: bool,
    profile: bool,
    overwrite: bool,
    callbacks: Any,
) -> Run:
    callbacks = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]
    for callback in callbacks:
        argument_count("callbacks", callback)
    hardware = current()
    # These import Keras, which has to come after the hardware is set up.
    from kitlib.engine.loop import Loop
    from kitlib.engine.start import StartingWeights

    preprocessing = stored_images(examples.records[0]).preprocessing
    if test is not None:  # So that metadata which the test set lacks fails now, and not in an hour.
        check_records_suit(check_records(test, "test"), preprocessing, "The test records")
        Encoder.fit(examples.metadata, examples.metadata_sizes).encode(test.table.frame)
    folder, start = RunFolder(local_path("out", out)), StartingWeights(config, examples)
    data = fingerprint(examples, test)
    if overwrite and start.lies_in(folder):
        raise KitError("`weights` is the run that overwrite=True would delete. Choose another `out`.")
    wanted = chosen_folds(folds, examples.fold_numbers())
    asked = Manifest(
        **vars(examples.blueprint(config, start.backbone.architecture)),
        global_batch=global_batch(config.batch_size, hardware.replicas),
        precision=precision_on(config, hardware),
        folds=examples.fold_numbers(),
        preprocessing=preprocessing,
        test_id=None if test is None else test.table.id,
        test_case=None if test is None else test.table.case,
        weights_digest=on_leader(start.digest),
        asked=None if wanted == examples.fold_numbers() else wanted,
    )
    with ExitStack() as held:
        opening = folder.opened(asked, data, as_folders(resume_from), hardware.replicas, overwrite)
        # As text, since the user's functions need not travel between hosts.
        kept = Manifest.parse(on_leader(lambda: held.enter_context(opening).to_dict()))
        sizes = {name: getattr(kept.config, name) for name in ("batch_size", "micro_batch_size")}
        manifest = replace(kept, config=config.replace(**sizes))
        stored, _ = folder.folds(manifest), manifest.settings
        left = on_leader(
            lambda: [n for n, one in stored.items() if not one.finished and (n in wanted or one.trained)]
        )
        on_leader(lambda: start.check(left))
        trace, stopped = folder.path / "profile" if profile else None, ""
        try:
            if left:
                Loop(manifest, examples, test, start, folder, budget, callbacks, tensorboard, trace).run(left)
        except OutOfTime:
            stopped = f"\r{budget.why_stopped()}\n"
        on_leader(lambda: folder.create(manifest, examples.table, data))
        run = on_leader(lambda: publish(folder, tensorboard, config.metric))
    say(stopped + (run := with_metric(run, config.metric))._summary())
    return run
