"""Running one trial through the public calls, and measuring it."""

import math
import shutil
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from kitlib._errors import KitError
from kitlib.config.catalog import NoClassToken, is_translated
from kitlib.config.config import shape_of
from kitlib.data.records.records import Records
from kitlib.data.tables.table import FOLD, case_numbers, fold_numbers, label_matrix, take, task_of
from kitlib.entry import choices
from kitlib.entry.costs import Costs
from kitlib.entry.trials import Failure, Machine, Problem, Result, Timing, Trial
from kitlib.hardware import machine
from kitlib.hardware.clock import TooLittleTime, ending_by, seconds_left
from kitlib.hardware.devices import current
from kitlib.hardware.memory import HEADROOM, OutOfMemory, device_memory
from kitlib.members.fold_models import FoldModels
from kitlib.runs.cross_validation import cross_validate
from kitlib.runs.probing.probe import Probe, held_out_by_view, probe, weights_in
from kitlib.runs.run import Run
from kitlib.scoring.intervals import POOLED, score_table_rows
from kitlib.tasks.metrics import Metric, as_metric, sign_of

TURNED_IMAGES = 300
_WORSE = 1.1  # Turned pictures must raise the error by this factor, as well as by more than chance.


def this_machine(out: Path) -> Machine:
    hardware = current()
    on_cpu = hardware.accelerator == "cpu"
    memory = machine.available_memory() / hardware.replicas if on_cpu else device_memory() or math.inf
    disk = shutil.disk_usage(out).free
    return Machine(hardware.accelerator, hardware.replicas, machine.cores(), HEADROOM * memory, disk)


def failure_of(error: KitError) -> Failure:
    if isinstance(error, TooLittleTime):
        return "time"
    return "memory" if isinstance(error, OutOfMemory) else "other"


def run_trial(
    trial: Trial, train: Records, test: Records | None, folder: Path, costs: Costs
) -> tuple[FoldModels, Timing | None]:
    """It ends by the deadline that is set. A fine-tuning then keeps its finished folds, if it has any."""
    began = time.monotonic()
    if is_translated(trial.config.backbone):
        choices.fetch(trial.config)
    translating = time.monotonic() - began
    if trial.is_probe:
        made = _probed(trial, train, test, folder)
        passes = (len(train) + len(test or ())) * trial.config.tta
        seconds = made.seconds
        return made, Timing(translating, seconds["loading"], seconds["features"] / passes, seconds["fitting"])

    began = time.monotonic()
    ends: list[float] = []
    run = fine_tuned(trial, train, test, folder, ends)
    if len(ends) != trial.config.epochs * len(costs.folds_left(trial)) or len(ends) < 2:
        return run, None  # A part of it was done earlier, or not at all.
    an_epoch = min(later - earlier for earlier, later in pairwise(ends))
    loading = max(ends[0] - began - an_epoch, 0)
    return run, Timing(translating, loading, (time.monotonic() - began - loading) / costs.passes(trial), 0)


def _probed(trial: Trial, train: Records, test: Records | None, folder: Path) -> Probe:
    try:
        return probe(trial.config, train, test, folder, trial.estimator)
    except NoClassToken:
        return probe(choices.without_token(trial.config), train, test, folder)


def fine_tuned(trial: Trial, train: Records, test: Records | None, folder: Path, ends: list[float]) -> Run:
    """`ends` gets the time at which each epoch ends."""
    config = trial.config.replace(weights=folder.parent / str(trial.start))
    hours = max(machine.seconds_used() + seconds_left(), 1) / 3600
    callbacks = [lambda row: ends.append(time.monotonic())]
    # A run keeps its own clock, by which it stops cleanly.
    with ending_by(None):
        run = cross_validate(config, train, test, folder, folds=trial.folds, hours=hours, callbacks=callbacks)
        done = finished_folds(run)
        if not done:
            raise TooLittleTime("Its first fold would not end in time. A later call goes on with it.")
        return run if run.has_score else cross_validate(config, train, test, folder, folds=done)


def made_again(trial: Trial, member: FoldModels, train: Records, test: Records | None) -> FoldModels:
    """The same call finds its work done. It checks a run's data, and brings back a metric's function."""
    if isinstance(member, Run):
        return fine_tuned(replace(trial, folds=finished_folds(member)), train, test, member.path, [])
    if isinstance(trial.config.metric, Metric):
        return _probed(trial, train, test, member.path)
    return member


def finished_folds(run: Run) -> tuple[int, ...]:
    return tuple(sorted(set(fold_numbers(run.table).tolist()) - {-1, *run.folds_left}))


def result_of(trial: Trial, member: FoldModels, problem: Problem) -> Result:
    metric = as_metric(member.metric)
    sign = sign_of(metric)
    oof = member.oof
    folds = tuple(sorted(oof[FOLD].unique().tolist()))
    pooled = member.scores.set_index("fold").loc[POOLED]
    error = float(np.nan_to_num(pooled["high"] - pooled["low"])) / 4
    try:
        table = take(member.table, np.isin(fold_numbers(member.table), problem.ranking_folds))
        pred = oof.loc[oof[FOLD].isin(problem.ranking_folds), task_of(table).columns].to_numpy()
        is_whole = len(pred) == len(table)
        ranking = sign * score_table_rows(table, pred, metric, member.case_pool) if is_whole else -math.inf
    except KitError:  # As where those folds hold one class.
        ranking = sign * member.score
    result = Result(trial, member.name, folds, 0, sign * member.score, error, ranking)
    if isinstance(member, Probe):
        # Its config is the one that it could be made with.
        config = trial.config.replace(pool=member.config.pool, precision=member.config.precision)
        return replace(result, trial=replace(trial, config=config), weights=weights_in(member) / 1e6)
    return result


def harmless_views(made: Probe, train: Records) -> int:
    """How many flips leave the labels alone. Pictures have no up if a probe does as well on turned ones."""
    table = made.table
    labels = label_matrix(table)
    cases, first_rows = case_numbers(table)
    scored = np.flatnonzero(fold_numbers(table)[first_rows] >= 0)
    # Unusual labels are drawn more often, or a rare class would have no say.
    rarity = ((labels - labels.mean(axis=0))[first_rows[scored]] ** 2).sum(axis=1, dtype=float) + 1e-9
    count = min(max(TURNED_IMAGES * len(first_rows) // len(table), 1), len(scored))
    drawn = np.random.default_rng(0).choice(scored, count, replace=False, p=rarity / rarity.sum())
    rows = np.flatnonzero(np.isin(cases, drawn))

    upright = made.oof.set_index(table.id).loc[table.ids[rows], task_of(table).columns].to_numpy()
    predictions = np.array([upright, *held_out_by_view(made, train, rows, [1, 2])])
    usual, mirrored, upside_down = ((predictions - labels[rows]) ** 2).sum(axis=2)

    def is_worse(errors: np.ndarray) -> bool:
        rise = errors - usual
        return errors.mean() > _WORSE * usual.mean() and rise.mean() > 2 * rise.std() / math.sqrt(count)

    if is_worse(mirrored):
        return 1
    if is_worse(upside_down):
        return 2
    return 8 if len(set(shape_of(made.config))) == 1 else 4
