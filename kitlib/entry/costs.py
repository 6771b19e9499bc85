"""What a trial will take in time, memory and disk, from the most similar one that was measured."""

import math
from dataclasses import dataclass
from functools import cached_property

from kitlib.config.config import Config, shape_of
from kitlib.entry.choices import BACKBONES
from kitlib.entry.trials import Backbone, Machine, Problem, Result, Timing, Trial, latest

_SMALL = 22  # Millions of weights. The guesses below are for such a network.
_PIXELS = 224**2
# Until something is measured: the seconds of a pass at that size on one core or device, and the overheads.
_GUESSED_PASS = {"cpu": 0.1, "gpu": 0.002, "tpu": 0.002}
_TRANSLATING = 30
_LOADING = 10
_FITTING_AN_EXAMPLE = 0.005
_STEP_LOADING = 4  # A training step takes this many times as long to build and compile as an embedding.
_CONVNEXT_ON_A_CPU = 1.5  # Its depthwise convolutions do little arithmetic in much time.
_FOLD_SECONDS = 2  # For its files and its scores.
_KEPT_A_PIXEL = 1000  # Bytes, for the backward pass in half precision.
_FEATURES = 3500


@dataclass(frozen=True)
class Costs:
    problem: Problem
    results: list[Result]
    machine: Machine

    def seconds(self, trial: Trial) -> float:
        timing = self.timing(trial)
        overheads = timing.translating + timing.loading + timing.fitting
        return overheads + timing.a_pass * self.passes(trial)

    def timing(self, trial: Trial) -> Timing:
        config = trial.config
        translated = any(result.config.size == config.size for result in self._of(config.backbone))
        translating = 0 if translated else self._translating(config.backbone)
        near = self._nearest(trial)
        if near is None or near.timing is None:
            units = self.machine.cores if self.machine.accelerator == "cpu" else self.machine.replicas
            a_pass = _GUESSED_PASS[self.machine.accelerator] / units * self.work(config)
            loading = _LOADING
            fitting = _FITTING_AN_EXAMPLE * self.problem.examples
        else:
            larger = self._size(config.backbone) / self._size(near.config.backbone)
            a_pass = near.timing.a_pass * self.work(config) / self.work(near.config)
            loading = near.timing.loading * larger**0.5
            fitting = near.timing.fitting * larger**0.75
        if not trial.is_probe:
            loading *= _STEP_LOADING if near is None or near.trial.is_probe else 1
            fitting = _FOLD_SECONDS * len(self.folds_left(trial))
        return Timing(translating, loading, a_pass, fitting)

    def passes(self, trial: Trial) -> float:
        """Of an image through the network. What earlier trials have left on disk is not done again."""
        config = trial.config
        problem = self.problem
        if trial.is_probe:
            alike = [result for result in self._of(config.backbone) if result.config.size == config.size]
            kept = max((result.config.tta for result in alike if result.trial.is_probe), default=0)
            return (problem.images + problem.test_images) * max(config.tta - kept, 0)
        # A block that trains is passed once forward, and takes more than twice that on the way back.
        a_step = 1.1 + 2.3 * (1 - config.freeze_blocks)
        trained = config.epochs * (config.epoch_size or problem.learnt) * problem.width
        held_out = problem.images / len(problem.folds)
        predicted = held_out + config.tta * (held_out + problem.test_images)
        return len(self.folds_left(trial)) * (a_step * trained + predicted)

    def folds_left(self, trial: Trial) -> list[int]:
        done = self._done.get(trial.recipe, ())
        return [fold for fold in trial.folds if fold not in done]

    def work(self, config: Config) -> float:
        """Of one pass, where a small network at 224 px is 1. Attention grows faster than the pixels do."""
        is_slow = self.machine.accelerator == "cpu" and "convnext" in str(config.backbone)
        network = self._size(config.backbone) * (_CONVNEXT_ON_A_CPU if is_slow else 1)
        return network * (math.prod(shape_of(config)) / _PIXELS) ** 1.05

    def activations(self, config: Config) -> float:
        """The bytes that one pass of a training step keeps on a device."""
        images = (config.micro_batch_size or config.batch_size) * math.ceil(self.problem.width)
        a_pixel = _KEPT_A_PIXEL * self._size(config.backbone) ** 0.65
        a_pixel *= 2 if self.machine.accelerator == "cpu" else 1
        # One frozen block's worth is needed on the way forward.
        return images * math.prod(shape_of(config)) * a_pixel * (1.1 - config.freeze_blocks)

    def memory(self, config: Config) -> float:
        """With the weights, and for those that train their gradients and Adam's two moments."""
        return self._bytes(config.backbone) * (1 + 4 * (1 - config.freeze_blocks)) + self.activations(config)

    def disk(self, trial: Trial) -> float:
        """Probes share their weights. The entry copies a run's, and training keeps two checkpoints.

        A kernel probe holds the features of its examples, and so does the entry's copy of it.
        """
        config = trial.config
        if trial.is_probe:
            rows = 2 * self.problem.images if trial.estimator else self.passes(trial)
            features = 4 * _FEATURES * self._size(config.backbone) ** 0.5 * rows
            return features + (0 if self._of(config.backbone) else self._bytes(config.backbone))
        copies = len(self.folds_left(trial)) + len(trial.folds) + 6 * (1 - config.freeze_blocks)
        return copies * self._bytes(config.backbone)

    def _bytes(self, backbone: Backbone) -> float:
        return 4e6 * _SMALL * self._size(backbone)

    def _size(self, backbone: Backbone) -> float:
        """Its weights, where a small network has 1. One that is not known counts as the first one does."""
        if backbone in BACKBONES:
            return BACKBONES[str(backbone)] / _SMALL
        counted = (result.weights for result in (*self._of(backbone), *self._finished) if result.weights)
        return next(counted, _SMALL) / _SMALL

    def _translating(self, backbone: Backbone) -> float:
        """A translation that was found in the cache took no time, and so says nothing of the next."""
        if isinstance(backbone, str) and ":" not in backbone:
            return 0
        measured = [result.timing.translating for result in self._of(backbone) if result.timing]
        guessed = _TRANSLATING * max(self._size(backbone), 1) ** 0.5 if isinstance(backbone, str) else 0
        return max([*measured, guessed])

    def _nearest(self, trial: Trial) -> Result | None:
        """Of the same backbone if there is one, then of the same kind, and then of the most similar work."""

        def distance(result: Result) -> tuple[bool, bool, float]:
            apart = abs(math.log(self.work(result.config) / self.work(trial.config)))
            is_other = result.config.backbone != trial.config.backbone
            is_other_kind = result.trial.is_probe != trial.is_probe
            is_other_kind |= result.trial.estimator != trial.estimator
            return is_other, is_other_kind, apart

        timed = [result for result in reversed(self.results) if result.timing]
        timed = [result for result in timed if result.trial.estimator in (None, trial.estimator)]
        return min((r for r in timed if r.trial.is_probe or not trial.is_probe), key=distance, default=None)

    def _of(self, backbone: Backbone) -> list[Result]:
        return self._by_backbone.get(backbone, [])

    @cached_property
    def _by_backbone(self) -> dict[Backbone, list[Result]]:
        found: dict[Backbone, list[Result]] = {}
        for result in self._finished:
            found.setdefault(result.config.backbone, []).append(result)
        return found

    @cached_property
    def _finished(self) -> list[Result]:
        return latest(self.results)

    @cached_property
    def _done(self) -> dict[str, tuple[int, ...]]:
        return {result.trial.recipe: result.folds for result in self._finished}
