"""`cross_validate` and `fit_all`: one call starts a run, resumes it, or trains a part of it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from kitlib._arguments import local_path
from kitlib._errors import KitError
from kitlib._files import PathLike
from kitlib._functions import argument_count
from kitlib.config.config import Config, check_config, is_steered, precision_on
from kitlib.data.folds import check_folds
from kitlib.data.records.records import Records, check_records, check_records_suit, stored_images
from kitlib.hardware import machine
from kitlib.hardware.batch import global_batch
from kitlib.hardware.clock import Budget, OutOfTime
from kitlib.hardware.devices import current
from kitlib.hardware.hosts import on_leader, say
from kitlib.hardware.memory import explaining_memory
from kitlib.inputs.example_index import index_of
from kitlib.inputs.examples import Examples, chosen_folds
from kitlib.inputs.external import External
from kitlib.inputs.metadata import Encoder
from kitlib.runs.collection import Source, as_folders, publish
from kitlib.runs.duration import length_within, stored_length
from kitlib.runs.run import Run, with_metric
from kitlib.store.folder import RunFolder
from kitlib.store.manifest import Manifest
from kitlib.store.recipe import Recipe, fingerprint
from kitlib.store.resuming import opened
from kitlib.store.saver import Saver

if TYPE_CHECKING:
    from kitlib.engine.start import StartingWeights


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
        overwrite: Replace a run of another recipe or other data in `out`, once this one is finished. Without
            it, that is refused; but other views, another `ensemble`, a `metric` that steered nothing or an
            added test set only predict again from the stored weights.
        callbacks: Functions that get each epoch's row of the history, as a dict, after the epoch.

    Returns:
        The Run. If the time ran out, its `.complete` is False.

    >>> kit.cross_validate(config, train, test, out="runs/tiny").complete  # doctest: +ELLIPSIS
    Out-of-fold auc ...
    True
    """
    check_config(config, auto=True)
    check_records(train, "train")
    check_folds(train.table)
    examples = Examples(config, train, external)
    call = _Call(out, folds, hours, resume_from, tensorboard, profile, overwrite, callbacks)
    return _train(config, examples, test, call)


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
        config, train, test, out, external, hours, resume_from: As for `cross_validate`, but with no folds.
        tensorboard, profile, overwrite, callbacks: The same.

    Returns:
        The Run. It has no score, since no row is held out.

    >>> final = kit.fit_all(config, train, test, out="runs/final")  # doctest: +ELLIPSIS
    All rows: steps_per_epoch = 80 // (2 × 8) = 5...
    """
    check_config(config, auto=True)
    if is_steered(config):
        raise KitError(
            'A fit on all rows has no validation to steer schedule="plateau", early_stopping or best_epoch. '
            "Turn them off, and set `epochs` from a cross-validation."
        )
    examples = Examples(config, train, external, all_rows=True)
    if (examples.labels == examples.labels[0]).all():
        raise KitError("Every training row has the same label, so nothing can be learnt. Check the target.")
    call = _Call(out, None, hours, resume_from, tensorboard, profile, overwrite, callbacks)
    return _train(config, examples, test, call)


class _Call(NamedTuple):
    """The arguments that are no part of the recipe."""

    out: PathLike
    folds: Sequence[int] | None
    hours: float | None
    resume_from: Source | Sequence[Source] | None
    tensorboard: bool
    profile: bool
    overwrite: bool
    callbacks: Any


@explaining_memory("Training")
def _train(config: Config, examples: Examples, test: Records | None, call: _Call) -> Run:
    callbacks = list(call.callbacks) if isinstance(call.callbacks, list | tuple) else [call.callbacks]
    for callback in callbacks:
        argument_count("callbacks", callback)
    budget, wanted = Budget(call.hours), chosen_folds(call.folds, examples.fold_numbers())
    hardware, out = current(), RunFolder(local_path("out", call.out))
    if config.epochs == "auto":
        config = _with_length(config, examples, test, call, wanted, out)
    # These import Keras, which has to come after the hardware is set up.
    from kitlib.engine.loop import Loop
    from kitlib.engine.reporting import Reporter
    from kitlib.engine.start import StartingWeights
    from kitlib.engine.step import TrainingStep
    from kitlib.hardware.mesh import Placement

    start = StartingWeights(config, examples)
    if call.overwrite and start.earlier and start.earlier.home.resolve() == out.home.resolve():
        raise KitError("`weights` is the run that overwrite=True would delete. Choose another `out`.")
    asked = _recipe(config, examples, test, start, wanted)
    on_leader(lambda: start.check(wanted, asked.rows))
    opening = opened(out, asked, as_folders(call.resume_from), hardware.replicas, call.overwrite)
    with ExitStack() as held:

        def open_folder() -> tuple[RunFolder, dict[str, Any]]:
            folder, manifest = held.enter_context(opening)
            return folder, manifest.to_dict()  # As text, since the user's functions need not travel.

        folder, text = on_leader(open_folder)
        kept = Manifest.parse(text)
        sizes = {name: getattr(kept.config, name) for name in ("batch_size", "micro_batch_size")}
        recipe, stored = replace(asked, manifest=kept), folder.folds(kept)
        begun = on_leader(lambda: [n for n, one in stored.items() if n in wanted or one.trained])
        left = on_leader(lambda: [n for n in begun if not stored[n].finished])
        trace, stopped = folder.path / "profile" if call.profile else None, ""
        try:
            if left:
                budget.require()
                blueprint = replace(kept, config=config.replace(**sizes))
                step = TrainingStep(blueprint, kept.precision, Placement(hardware))
                with Saver(folder, recipe, examples.table, budget, call.tensorboard) as saver:
                    reporter = Reporter(examples, callbacks)
                    Loop(step, examples, test, start, saver, budget, reporter, trace).run(left)
        except OutOfTime:
            stopped = f"\r{budget.why_stopped()}\n"
        on_leader(lambda: folder.create(recipe, examples.table))
        folder = folder if stopped else on_leader(folder.settled)
        run = on_leader(lambda: publish(folder, call.tensorboard, config.metric))
    say(stopped + (run := with_metric(run, config.metric))._summary())
    return run


def _with_length(
    config: Config, examples: Examples, test: Records | None, call: _Call, folds: list[int], out: RunFolder
) -> Config:
    folders = [out, *as_folders(call.resume_from)]
    if length := on_leader(lambda: stored_length(config, folders, call.overwrite)):
        return config.replace(**length)
    if call.hours is None:
        raise KitError('epochs="auto" fills the time that there is. Pass `hours`, or a number of epochs.')
    return length_within(config, examples, test, folds, 3600 * call.hours - on_leader(machine.seconds_used))


def _recipe(
    config: Config, examples: Examples, test: Records | None, start: "StartingWeights", wanted: list[int]
) -> Recipe:
    hardware, preprocessing = current(), stored_images(examples.records[0]).preprocessing
    if test is not None:  # So that what the test set lacks fails now, and not in an hour.
        check_records_suit(check_records(test, "test"), preprocessing, "The test records")
        Encoder.fit(examples.metadata, examples.metadata_sizes).encode(test.table.frame)
        index_of(config, {"the test table": test.table}, examples.slots)
    manifest = Manifest(
        **vars(examples.blueprint(config, start.backbone.architecture, start.head)),
        global_batch=global_batch(config.batch_size, hardware.replicas),
        precision=precision_on(config, hardware),
        folds=examples.fold_numbers(),
        preprocessing=preprocessing,
        test_id=None if test is None else test.table.id,
        test_case=None if test is None else test.table.case,
        asked=None if wanted == examples.fold_numbers() else wanted,
        **on_leader(start.checksums),
    )
    rows = fingerprint(examples, test)
    return Recipe(manifest, rows | on_leader(lambda: start.inherited(rows)))
