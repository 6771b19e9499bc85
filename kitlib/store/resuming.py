"""Going on from earlier work of the same recipe: resuming, merging, and replacing a run of another."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from kitlib._errors import KitError, some, warn
from kitlib._files import lock
from kitlib.config.settings import functions_in
from kitlib.hardware.hosts import say
from kitlib.store.fold import copy
from kitlib.store.folder import RunFolder
from kitlib.store.manifest import Manifest
from kitlib.store.recipe import PREDICTION, SCORING, VIEWS, Recipe, setting_differences

_REMEDY = "Use the run's own settings and data, choose another `out`, or pass overwrite=True to replace it."


@contextmanager
def opened(
    out: RunFolder, asked: Recipe, earlier: Sequence[RunFolder], replicas: int, overwrite: bool
) -> Iterator[tuple[RunFolder, Manifest]]:
    """Lock `out`, and check the call against all earlier work. Gives the folder to train in and the manifest.

    A run that replaces another is trained in that one's draft.
    """

    accepts = partial(goes_on, asked=asked, replicas=replicas)
    with lock(out.home):
        folder = RunFolder(out.home).settled()
        if overwrite and folder.exists and not accepts(folder):
            say(f"The run in '{folder.path}' has another recipe or other data. It stays until this one ends.")
            folder = folder.draft
            if not accepts(folder):
                folder.clear()
        folder.refuse_strangers_files()
        known = [folder] if folder.exists else []
        for source in earlier:
            if source.home == folder.home:
                continue
            if accepts(source.draft):
                known.append(source.draft)
            elif not overwrite or accepts(source):
                known.append(source)
            else:
                say(f"Not going on from '{source.path}', which has another recipe or other data.")
        for source in known:
            _refuse(source, _differences(source, asked, replicas), "this call", _REMEDY)
        fresh = replace(asked.manifest, stamps=[asked.stamp])
        manifest = _continue(folder, asked, known, replicas) if known else fresh
        yield folder, manifest


def goes_on(folder: RunFolder, asked: Recipe, replicas: int) -> bool:
    """Whether a call with this recipe can go on from the run in the folder."""
    with suppress(KitError):
        return not _differences(folder, asked, replicas)
    return False


def merge(folder: RunFolder, parts: Sequence[RunFolder]) -> None:
    """Copy in the furthest work on each fold, once every part is known to be the same run."""
    first = parts[0].recipe()
    manifest = replace(first.manifest, asked=None)
    folder.refuse_strangers_files()
    others = list(parts[1:])
    if folder.exists:
        others.append(folder)
    for part in others:
        theirs = part.recipe()
        lines = theirs.differences(replace(first, manifest=manifest))
        lines += _changes(theirs.manifest, manifest, PREDICTION)
        _refuse(part, lines, f"the one in '{parts[0].path}'", "Merge only parts of one recipe.")
        manifest = manifest.joined(theirs.manifest)
    folder.create(replace(first, manifest=manifest), parts[0].table())
    _adopt(folder, replace(first, manifest=manifest), parts)


def _differences(folder: RunFolder, asked: Recipe, replicas: int) -> list[str]:
    stored = folder.recipe()
    continued = asked.manifest.continuing(stored.manifest, replicas)
    lines = stored.differences(replace(asked, manifest=continued))
    return [line for line in lines if line != "test: added"]


def _changes(before: Manifest, after: Manifest, names: Sequence[str]) -> list[str]:
    return setting_differences({name: before.settings[name] for name in names}, after.settings)


def _predict_alike(first: Manifest, other: Manifest) -> bool:
    return not _changes(first, other, VIEWS) and bool(first.test_id) == bool(other.test_id)


def _refuse(folder: RunFolder, differences: list[str], other: str, remedy: str) -> None:
    if differences:
        lines = "".join(f"  {line}\n" for line in dict.fromkeys(differences))
        raise KitError(f"'{folder.path}' differs from {other}:\n{lines}Nothing was changed. {remedy}")


def _continue(folder: RunFolder, asked: Recipe, known: list[RunFolder], replicas: int) -> Manifest:
    stored = known[0].manifest()
    manifest = replace(asked.manifest.continuing(stored, replicas), other_metric=stored.other_metric)
    for source in known:
        if source is not known[0]:  # They must also agree with each other, as in the batch that is kept.
            differences = _differences(source, replace(asked, manifest=manifest), replicas)
            _refuse(source, differences, "this call", _REMEDY)
        manifest = manifest.joined(source.manifest())
    if manifest.precision != asked.manifest.precision:
        say(f"Keeping this run's precision, {manifest.precision}.")
    if manifest.global_batch != asked.manifest.global_batch:
        each = f"{manifest.config.batch_size} for each of {replicas} replica(s)"
        say(f"Keeping this run's global batch of {manifest.global_batch}: {each}.")
    if names := sorted({name for name, digest in functions_in(stored.settings) if not digest}):
        warn(
            f"An earlier kitlib stored only the name of {some(names)} in '{known[0].path}', so an edit "
            "since then would go unnoticed. If there was one, choose another `out`."
        )
    recipe = replace(asked, manifest=manifest)
    folder.create(recipe, known[0].table())
    if _changes(stored, manifest, PREDICTION) or not _predict_alike(stored, manifest):
        folder.forget_results()
    if not _predict_alike(stored, manifest):
        say("The stored weights serve this call too, so the finished folds are only predicted again.")
        for fold in folder.folds(stored).values():
            fold.forget_predictions()
    _adopt(folder, recipe, [source for source in known if source is not folder])
    if _changes(stored, manifest, SCORING):
        done = {str(number): len(fold.history()) for number, fold in folder.folds(manifest).items()}
        manifest = replace(manifest, other_metric=done)
        folder.describe(replace(asked, manifest=manifest))
    for fold in folder.folds(manifest).values():
        fold.tidy()
    return manifest


def _adopt(folder: RunFolder, recipe: Recipe, parts: Sequence[RunFolder]) -> None:
    folder.describe(recipe)  # First, so that no file is ever there without its stamp.
    for part in parts:
        stored = part.manifest()
        theirs = part.folds(stored)
        for number, fold in folder.folds(recipe.manifest).items():
            fold.adopt(theirs[number], predictions=_predict_alike(stored, recipe.manifest))
        if part.compiled == folder.compiled:
            continue
        for step in part.compiled.glob("jit_*"):
            with suppress(KitError):  # It only saves time.
                copy(step, folder.compiled / step.name)
