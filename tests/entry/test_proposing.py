"""`propose`, played through machines that exist only as numbers."""

import itertools
import math
import random
from dataclasses import replace
from typing import NamedTuple

import pytest

import kitlib as kit
from kitlib.config.config import augment_of, shape_of
from kitlib.entry import choices
from kitlib.entry.costs import Costs
from kitlib.entry.proposing import propose
from kitlib.entry.trials import Machine, Problem, Result, Timing, Trial, latest

GIB = 2**30
SMALL, BASE, CONVNEXT, _, LARGE = choices.BACKBONES


class World(NamedTuple):
    machine: Machine
    side: int  # Of the records.
    flops: float  # Of all devices together.
    decoded: float  # Images a second.
    compiling: float


WORLDS = {
    "2 cores": World(Machine("cpu", 1, 2, 16 * GIB, 50 * GIB), 224, 3e11, 3000, 6),
    "two T4s": World(Machine("gpu", 2, 4, 10 * GIB, 19 * GIB), 448, 3e13, 1200, 25),
    "a v5e-8": World(Machine("tpu", 8, 96, 14 * GIB, 19 * GIB), 448, 5e14, 12000, 30),
}
# The multiplications for one image of 224 px, and the values that training keeps for each pixel.
NETWORKS = dict(
    zip(choices.BACKBONES, [(6e9, 400), (23e9, 800), (4.5e9, 450), (15e9, 1000), (81e9, 2100)], strict=True)
)


def problem_of(rows, side, backbones=tuple(choices.BACKBONES), views=8):
    firsts = (kit.Config(backbone=name, size=choices.sizes_for(name, (side, side))[0]) for name in backbones)
    return Problem(tuple(firsts), (side, side), rows, rows // 4, rows, (0, 1, 2, 3, 4), views=views)


def real_memory(config, world):
    value = 4 if world.machine.accelerator == "cpu" else 2
    pixels = math.prod(shape_of(config)) * (config.micro_batch_size or config.batch_size)
    trained = 1 - config.freeze_blocks
    weights = 4e6 * choices.BACKBONES[config.backbone]
    return weights * (1 + 3 * trained) + value * NETWORKS[config.backbone][1] * pixels * (trained + 0.1)


def real_timing(trial, world):
    """Unlike the planner, this knows that an accelerator can be waiting for the host."""
    multiplications = NETWORKS[trial.config.backbone][0] * math.prod(shape_of(trial.config)) / 224**2
    waiting = 1 / world.decoded / (1 if trial.is_probe else 3)
    return max(2 * multiplications / world.flops, waiting), world.compiling * (1 if trial.is_probe else 3)


def score_of(trial, tuning_gain):
    """Larger is better, and the best rate is below the first one."""
    config = trial.config
    score = (
        0.7
        + 0.02 * math.log(choices.BACKBONES[config.backbone])
        + 0.03 * math.log(min(shape_of(config)) / 112)
    )
    score += 0.001 * math.log(config.tta)
    if trial.is_probe:
        return score
    return (
        score
        + tuning_gain
        - 0.004 * abs(math.log(config.learning_rate / 3e-5))
        + 0.001 * math.log(config.epochs)
    )


def played(
    problem, world, seconds, *, seed=0, physical=True, tuning_gain=0.03, results=(), fails=lambda trial: None
):
    """The results, the seconds left and the machine. Costs are off by up to a half."""
    results = list(results)
    draw = random.Random(seed)
    machine = world.machine
    while trial := propose(problem, results, machine, seconds):
        costs = Costs(problem, list(results), machine)
        expected = costs.timing(trial)
        if physical or not latest(results):
            a_pass, loading = real_timing(trial, world)
            fitting = 0.002 * problem.examples if trial.is_probe else 0
            expected = Timing(expected.translating, loading, a_pass, fitting)
        factor = draw.choice([0.5, 1.5, draw.uniform(0.5, 1.5)])
        timing = Timing(*(factor * part for part in expected))
        needed = timing.translating + timing.loading + timing.fitting + timing.a_pass * costs.passes(trial)
        earlier = [result for result in results if result.trial.recipe == trial.recipe]
        name = earlier[0].name if earlier else f"trial_{len(results)}"
        failure = fails(trial)
        # Each trial has a clock. Only the first may need it where the costs are as wrong as is allowed.
        if needed > trial.share * seconds + 1e-6 and (physical or not latest(results)):
            failure = "time"
        if failure:
            seconds -= min(timing.translating + timing.loading + 10, trial.share * seconds)
            results.append(Result(trial, name, failure=failure))
            continue
        seconds -= needed
        spent = needed + max((result.seconds for result in earlier), default=0)
        score = score_of(trial, tuning_gain)
        results.append(Result(trial, name, trial.folds, spent, score, 0.004, score, timing=timing))
        is_first = all(result.config.backbone != trial.config.backbone for result in latest(results[:-1]))
        copies = is_first if trial.is_probe else len(costs.folds_left(trial))
        stored = 4e6 * choices.BACKBONES[trial.config.backbone] * copies
        machine = machine._replace(disk=machine.disk - stored)
        assert machine.disk > 0 and len(results) < 200
    return results, seconds, machine


def could_still_run(problem, results, machine, seconds):
    """Of the trials that are always worth a try: any probe, and one more fold of the best recipe."""
    finished = latest(results)
    trials = []
    for first in problem.firsts:
        sizes = choices.sizes_for(first.backbone, problem.shape)
        is_probed = any(result.config.backbone == first.backbone for result in finished)
        sides = [result.config.size for result in finished if result.config.backbone == first.backbone]
        sizes = [size for size in sizes if all(not 0.8 < size / side < 1.25 for side in sides)]
        trials += [
            Trial(first.replace(size=size), problem.folds, "") for size in sizes[: None if is_probed else 1]
        ]
    tunings = [result for result in finished if not result.trial.is_probe]
    if tunings:
        best = max(tunings, key=lambda result: result.ranking_score)
        trials.append(replace(best.trial, folds=problem.folds[: len(best.folds) + 1]))
    costs = Costs(problem, results, machine)
    failed = {result.config.backbone for result in results if result.failure}
    return [
        trial
        for trial in trials
        if costs.folds_left(trial)
        and trial.config.backbone not in failed
        and 1.5 * costs.seconds(trial) <= seconds
        and costs.disk(trial) <= machine.disk
    ]


@pytest.mark.parametrize("physical", [False, True])
@pytest.mark.parametrize("name", WORLDS)
def test_no_plan_is_late_or_too_large_and_each_uses_its_time(name, physical):
    world = WORLDS[name]
    used_enough = 0
    grid = list(itertools.product([500, 8_000, 60_000, 400_000], [600, 3600, 9 * 3600]))
    for seed, (rows, seconds) in enumerate(grid):
        problem = problem_of(rows, world.side)
        gain = [0.03, -0.01][seed % 2]
        results, left, machine = played(
            problem, world, seconds, seed=seed, physical=physical, tuning_gain=gain
        )
        assert left >= -1e-6
        for result in results:
            assert result.trial.is_probe or real_memory(result.config, world) <= world.machine.memory
        used_enough += left <= 0.2 * seconds
        if left > 0.2 * seconds and latest(results):
            assert not could_still_run(problem, results, machine, left), (rows, seconds)
    assert used_enough >= len(grid) // 2


def kernel_of(result):
    return replace(result, trial=replace(result.trial, estimator="kernel"), name=f"kernel_{result.name}")


@pytest.mark.parametrize(("rows", "count"), [(3000, 3), (60_000, 0)])
def test_the_leading_backbones_best_features_get_a_kernel_model_before_any_fine_tuning(rows, count):
    results, _, _ = played(problem_of(rows, 448), WORLDS["two T4s"], 9 * 3600)
    early = list(itertools.takewhile(lambda result: result.trial.is_probe, results))
    kernels = [result for result in early if result.trial.estimator]
    assert len({kernel.config.backbone for kernel in kernels}) == len(kernels) == count
    for kernel in kernels:
        own = [r for r in early if r.config.backbone == kernel.config.backbone and not r.trial.estimator]
        assert kernel.config == max(own, key=lambda result: result.score).config
    starts = {result.trial.start for result in results}
    assert not any(result.name in starts for result in results if result.trial.estimator)


def test_a_kernel_model_that_fails_is_tried_once_and_bars_nothing_else():
    problem, world = problem_of(2000, 224, [SMALL]), WORLDS["2 cores"]
    results, _, _ = played(problem, world, 3 * 3600, fails=lambda trial: trial.estimator and "other")
    (failed,) = [place for place, result in enumerate(results) if result.trial.estimator]
    assert {result.trial.is_probe for result in results[failed + 1 :]} == {True, False}


def test_nine_hours_buy_large_backbones_and_pictures_on_all_folds_and_unlike_models():
    results, left, _ = played(problem_of(30_000, 448), WORLDS["two T4s"], 9 * 3600)
    tunings = [result for result in latest(results) if not result.trial.is_probe]
    whole = [result.config for result in tunings if len(result.folds) == 5]
    assert left < 0.2 * 9 * 3600
    assert len({config.backbone for config in whole}) > 1
    assert any(choices.BACKBONES[config.backbone] > 80 and config.size >= 224 for config in whole)
    assert len({result.config.learning_rate for result in tunings}) > 1
    assert whole[0].learning_rate < tunings[0].config.learning_rate


def test_with_time_to_spare_it_varies_all_that_winners_vary():
    world = WORLDS["a v5e-8"]
    roomy = world._replace(machine=world.machine._replace(disk=500 * GIB))
    results, _, _ = played(problem_of(3000, 448), roomy, 9 * 3600)
    configs = [result.config for result in results if not result.trial.is_probe]
    for setting in ("backbone", "size", "freeze_blocks", "learning_rate", "augment", "epochs", "seed"):
        assert len({repr(getattr(config, setting)) for config in configs}) > 1, setting


@pytest.mark.parametrize(("views", "flips"), [(1, (False, False)), (2, (True, False)), (8, (True, True))])
def test_pictures_are_flipped_only_as_their_labels_allow(views, flips):
    results, _, _ = played(problem_of(2000, 224, [SMALL], views), WORLDS["2 cores"], 9 * 3600)
    augments = [augment_of(result.config) for result in results if not result.trial.is_probe]
    assert {(augment.flip_horizontal, augment.flip_vertical) for augment in augments} == {flips}
    assert max(result.config.tta for result in results) == views


@pytest.mark.parametrize(
    ("tuned", "then"),
    [([0.79], "a lower rate"), ([0.79, 0.78], "a larger size"), ([0.79, 0.85], "more folds")],
)
def test_fine_tuning_goes_on_only_where_it_beats_the_probes(tuned, then):
    """There is time for one more fold or one larger probe, and the share for ranking is spent."""
    problem, machine = problem_of(8000, 224, [SMALL]), WORLDS["2 cores"].machine
    timing = Timing(0, 0, 0.01, 0)
    results = []
    for size, score in ((112, 0.8), (168, 0.8)):
        probe = Trial(problem.firsts[0].replace(size=size), problem.folds, "")
        results.append(Result(probe, f"probe_{size}", probe.folds, 1500, score, 0.01, score, timing=timing))
    results.append(kernel_of(results[0]))
    for score in tuned:
        trial = propose(problem, results, machine, 900)
        results.append(Result(trial, str(score), trial.folds, 2000, score, 0.01, score, timing=timing))
    assert then in propose(problem, results, machine, 900).why


@pytest.mark.parametrize(("lead", "enlarged"), [(0.004, SMALL), (0.02, CONVNEXT)])
def test_a_later_backbone_takes_the_larger_size_only_with_a_lead_beyond_the_noise(lead, enlarged):
    problem, machine = problem_of(8000, 224, [SMALL, CONVNEXT]), WORLDS["2 cores"].machine
    results = []
    for config, score in zip(problem.firsts, (0.7, 0.7 + lead), strict=True):
        probe = Trial(config, problem.folds, "")
        timing = Timing(0, 0, 0.015, 0)
        results.append(Result(probe, str(config), probe.folds, 200, score, 0.01, score, timing=timing))
    larger = propose(problem, results, machine, 1400).config
    assert (larger.backbone, larger.size) == (enlarged, 224)


def test_the_last_minutes_go_to_the_best_backbone_before_a_weaker_one():
    problem, machine = problem_of(8000, 224, [SMALL, CONVNEXT]), WORLDS["2 cores"].machine
    small, convnext = problem.firsts
    results = []
    for config, score in ((small, 0.7), (small.replace(size=224), 0.8), (convnext, 0.7)):
        timing = Timing(0, 0, 0.07 * Costs(problem, [], machine).work(config), 0)
        probe = Trial(config, problem.folds, "")
        results.append(Result(probe, str(config), probe.folds, 400, score, 0.01, score, timing=timing))
    results += map(kernel_of, results[1:])
    last = propose(problem, results, machine, 680).config
    assert (last.backbone, last.size) == (SMALL, 168)


def test_more_hours_go_on_from_the_results_and_repeat_none():
    problem, world = problem_of(8000, 224), WORLDS["2 cores"]
    first, _, _ = played(problem, world, 1800)
    both, left, _ = played(problem, world, 3600, results=first)
    assert left < 0.2 * 3600
    assert len({(result.trial.recipe, result.folds) for result in both}) == len(both) > len(first)
    assert max(result.score for result in both) > max(result.score for result in first)


def test_a_trial_that_runs_out_of_memory_is_made_smaller_or_left_out():
    def fails(trial):
        config = trial.config
        if trial.is_probe:
            return "memory" if config.size > 300 else None
        return "memory" if (config.micro_batch_size or config.batch_size) > 8 else None

    results, _, _ = played(problem_of(8000, 448, [SMALL]), WORLDS["two T4s"], 3600, fails=fails)
    tunings = [result.config for result in latest(results) if not result.trial.is_probe]
    assert (tunings[0].batch_size, tunings[0].micro_batch_size) == (32, 8)
    assert sum(result.failure == "memory" for result in results) <= 3


def test_a_backbone_that_cannot_be_had_is_tried_once():
    def fails(trial):
        return "other" if trial.config.backbone in (SMALL, LARGE) else None

    results, _, _ = played(problem_of(2000, 448), WORLDS["two T4s"], 9 * 3600, fails=fails)
    assert [result.config.backbone for result in results if result.failure] == [SMALL, LARGE]
    assert results[1].config.backbone == BASE and CONVNEXT in {result.config.backbone for result in results}


def test_a_first_probe_that_would_be_late_is_halved_and_no_larger_backbone_follows():
    results, _, _ = played(problem_of(400_000, 224), WORLDS["2 cores"], 600)
    assert [(result.config.backbone, result.config.size) for result in results] == [(SMALL, 112), (SMALL, 56)]


def test_sizes_keep_the_records_shape_and_suit_the_patches():
    assert choices.sizes_for(SMALL, (224, 448)) == [(112, 224), (168, 336), (196, 392), (224, 448)]
    assert choices.sizes_for(CONVNEXT, (224, 224)) == [128, 192, 224]
    assert choices.sizes_for("tiny", (20, 20)) == [20]
