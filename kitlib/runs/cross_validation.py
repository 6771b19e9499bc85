"""`cross_validate` and `fit_all`: one call starts a run, resumes it, or trains a part of it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from kitlib._arguments import local_path
from kitlib._errors import KitError
from kitlib._files import PathLike
from kitlib._functions import argument_count
from kitlib.config.config import Config, check_config, corrected_columns, is_steered, precision_on
from kitlib.data.folds import check_folds
from kitlib.data.records.records import Records, check_records, stored_images
from kitlib.data.tables.corrected import label_caveats
from kitlib.hardware import machine
from kitlib.hardware.batch import global_batch
from kitlib.hardware.clock import Budget, OutOfTime
from kitlib.hardware.devices import current
from kitlib.hardware.hosts import on_leader, say
from kitlib.hardware.memory import explaining_memory
from kitlib.inputs.ancestry import handed_down
from kitlib.inputs.examples import Examples, chosen_folds
from kitlib.inputs.external import External
from kitlib.runs.collection import Source, as_folders, publish
from kitlib.runs.duration import length_within
from kitlib.runs.run import Run, with_metric
from kitlib.store.folder import RunFolder
from kitlib.store.manifest import Manifest
from kitlib.store.recipe import Recipe, fingerprint
from kitlib.store.resuming import goes_on, opened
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
    budget = Budget(call.hours)
    wanted = chosen_folds(call.folds, examples.fold_numbers())
    hardware = current()
    out = RunFolder(local_path("out", call.out))
    examples.check_test(config, test)
    # These import Keras, which has to come after the hardware is set up.
    from kitlib.engine.loop import Loop
    from kitlib.engine.reporting import Reporter
    from kitlib.engine.start import StartingWeights
    from kitlib.engine.step import TrainingStep
    from kitlib.hardware.mesh import Placement

    start = StartingWeights(config, examples)
    if call.overwrite and start.earlier and start.earlier.home.resolve() == out.home.resolve():
        raise KitError("`weights` is the run that overwrite=True would delete. Choose another `out`.")
    on_leader(lambda: start.check(wanted))
    asked = _recipe(config, examples, test, start, wanted)
    if config.epochs == "auto":
        earlier = on_leader(lambda: _earlier_length(asked, out, call))
        config = (
            config.replace(**earlier) if earlier else _measured_length(config, examples, test, wanted, call)
        )
        asked = _with_config(asked, config)
    opening = opened(out, asked, as_folders(call.resume_from), hardware.replicas, call.overwrite)
    with ExitStack() as held:

        def open_folder() -> tuple[RunFolder, dict[str, Any]]:
            folder, manifest = held.enter_context(opening)
            return folder, manifest.to_dict()  # As text, since the user's functions need not travel.

        folder, text = on_leader(open_folder)
        kept = Manifest.parse(text)
        sizes = {name: getattr(kept.config, name) for name in ("batch_size", "micro_batch_size")}
        recipe = replace(asked, manifest=kept)
        stored = folder.folds(kept)
        begun = on_leader(lambda: [fold for fold in stored if fold in wanted or stored[fold].trained])
        left = on_leader(lambda: [fold for fold in begun if not stored[fold].finished])
        trace = folder.path / "profile" if call.profile else None
        stopped = ""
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
    run = with_metric(run, config.metric)
    say(stopped + run._summary())
    return run


def _earlier_length(asked: Recipe, out: RunFolder, call: _Call) -> dict[str, Any] | None:
    """The settings that epochs="auto" chose for the run that this call goes on from, if there is one."""
    config = asked.manifest.config
    for whole in (out, *as_folders(call.resume_from)):
        for folder in (whole.draft, whole):
            if not (folder.exists and folder.manifest().auto_length):
                continue
            stored = folder.manifest().config
            length = {"epochs": stored.epochs, "epoch_size": config.epoch_size or stored.epoch_size}
            if not call.overwrite:  # Any other difference is refused later, by its name.
                return length
            with suppress(KitError):  # Other settings may not suit so few epochs.
                if goes_on(folder, _with_config(asked, config.replace(**length)), current().replicas):
                    return length
    return None


def _measured_length(
    config: Config, examples: Examples, test: Records | None, folds: list[int], call: _Call
) -> Config:
    if call.hours is None:
        raise KitError('epochs="auto" fills the time that there is. Pass `hours`, or a number of epochs.')
    return length_within(config, examples, test, folds, 3600 * call.hours - on_leader(machine.seconds_used))


def _with_config(recipe: Recipe, config: Config) -> Recipe:
    return replace(recipe, manifest=replace(recipe.manifest, config=config))


def _recipe(
    config: Config, examples: Examples, test: Records | None, start: "StartingWeights", wanted: list[int]
) -> Recipe:
    hardware = current()
    parents = [teacher.ancestry for teacher in examples.teachers.values()]
    if starts_from := on_leader(lambda: start.ancestry):
        parents.append(starts_from)
    caveats = [caveat for parent in parents for caveat in handed_down(parent.name, parent.caveats)]
    caveats += label_caveats(examples.table, corrected_columns(config))
    checksums, weights_digest = on_leader(start.checksums)
    manifest = Manifest(
        **vars(start.blueprint(config)),
        global_batch=global_batch(config.batch_size, hardware.replicas),
        precision=precision_on(config, hardware),
        folds=examples.fold_numbers(),
        preprocessing=stored_images(examples.records[0]).preprocessing,
        test_id=None if test is None else test.table.id,
        test_case=None if test is None else test.table.case,
        asked=None if wanted == examples.fold_numbers() else wanted,
        start=checksums,
        weights_digest=weights_digest,
        auto_length=config.epochs == "auto",
        inherited_caveats=list(dict.fromkeys(caveats)),
    )
    return Recipe(manifest, fingerprint(examples, test, parents))
