"""`propose`: which trial to run next. It is a pure function, which knows no data set and touches no disk."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, count, takewhile

from kitlib.config.augment import Augment
from kitlib.config.config import Config, augment_of, shape_of
from kitlib.entry.choices import half_size, sizes_for
from kitlib.entry.costs import Costs
from kitlib.entry.trials import Backbone, Machine, Problem, Result, Trial, best_first
from kitlib.runs.probing.kernel import KERNEL, MOST_EXAMPLES

MARGIN = 1.5  # A trial is begun only if it would still end in time after taking this many times as long.
# Shares of the time left, which one trial may take.
_FOR_A_BACKBONE = 0.2
_FOR_A_SIZE = 0.6
_FOR_A_FIRST_TUNING = (0.05, 0.33, 1)
_FOR_A_SECOND_RATE = 0.5
_FOR_A_MODEL = 0.45
# Shares of all the time, for trials whose main use is to choose others.
_FOR_PROBES = 0.3
_FOR_RANKING = 0.25

_GROWTH = 1.25  # A side that is nearer than this factor to a probed one adds too little.
_EPOCHS = 3  # With fewer, fine-tuning does not catch up with its probe.
_FIRST_EPOCH_SIZE = 4000  # A larger set is ranked on epochs of so many examples.
_MOST_EPOCHS = 12
_FEW_EXAMPLES = 1000  # These bear only a lower rate.
_RATES = (1e-5, 1e-3)
_WORTH_ANOTHER = 1.9  # A backbone gets a further large model if that takes this many times the work.
_MOST_RECIPES = 10  # The best of more would be the luckiest.
_SEEDS = 3
_LEADING = 3  # So many backbones get larger sizes and large models before the others do.


def propose(problem: Problem, results: list[Result], machine: Machine, seconds: float) -> Trial | None:
    """The most promising trial that fits into these seconds and this machine, or None if none is left."""
    search = _Search(problem, results, machine, seconds)
    if not search.probes:
        return next(filter(search.is_open, search.first_probes()), None)
    return next(filter(search.fits, search.wishes()), None)


class _Search:
    """Each method that yields trials is one wish, with the better ways to meet it first."""

    def __init__(self, problem: Problem, results: list[Result], machine: Machine, seconds: float) -> None:
        self.problem = problem
        self.results = results
        self.machine = machine
        self.left = seconds
        self.costs = Costs(problem, results, machine)
        finished = best_first(results)
        self.total = seconds + sum(result.seconds for result in finished)
        self.frozen = [result for result in finished if result.trial.is_probe]
        # Only the linear ones rank the backbones and sizes, and have a head to fine-tune from.
        self.probes = [result for result in self.frozen if not result.trial.estimator]
        self.tunings = [result for result in finished if not result.trial.is_probe]
        self.backbones = self.ranked_backbones()

    def ranked_backbones(self) -> list[Backbone]:
        """By their best probes. Of those within a standard error of the best, the one listed first leads."""
        least = self.probes[0].score - self.probes[0].error if self.probes else 0
        level = [probe.config.backbone for probe in self.probes if probe.score >= least]
        leader = [first.backbone for first in self.problem.firsts if first.backbone in level][:1]
        return list(dict.fromkeys([*leader, *(probe.config.backbone for probe in self.probes)]))

    def wishes(self) -> Iterator[Trial]:
        yield from self.cut_short()
        if not self.tunings:
            yield from self.exploring_probes()
            yield from self.kernel_probes()
            yield from self.first_tunings()
        else:
            # Where more hours were given, there may now be time for these.
            yield from self.within_budget(self.exploring_probes())
            yield from self.kernel_probes()
            yield from self.ranking_trials()
            if any(map(self.beats_its_probe, self.tunings)):
                yield from self.large_models()
            # Fine-tuning goes first only where it has beaten what probes can do.
            if self.tunings[0].ranking_score > max(probe.ranking_score for probe in self.frozen):
                yield from self.more_folds(self.tunings[:1])
                yield from self.large_models(share=1)
                yield from self.other_seeds()
        yield from self.further_probes()
        yield from self.more_folds(self.tunings[: math.ceil(len(self.tunings) / 2)])
        if self.tunings:
            yield from self.large_models(share=1)
            yield from self.other_seeds()
            yield from self.other_recipes()

    # What can be done.

    def fits(self, trial: Trial, share: float = 1) -> bool:
        if not self.is_open(trial) or self.costs.disk(trial) > self.machine.disk:
            return False
        if not trial.is_probe and self.costs.memory(trial.config) > self.machine.memory:
            return False
        return self.costs.seconds(trial) <= self.left * min(share, 1 / MARGIN)

    def is_open(self, trial: Trial) -> bool:
        """Whether it has work left, and no failure speaks against it."""
        return bool(self.costs.folds_left(trial)) and not any(self.bars(r, trial) for r in self.results)

    def bars(self, failed: Result, trial: Trial) -> bool:
        """Whether this result shows that the trial would fail too."""
        config = trial.config
        is_alike = failed.config.backbone == config.backbone and failed.trial.is_probe == trial.is_probe
        if not failed.failure or not is_alike or failed.trial.estimator != trial.estimator:
            return False
        if failed.failure == "memory" and not trial.is_probe:
            return self.costs.activations(config) >= self.costs.activations(failed.config)
        if trial.is_probe:
            return failed.failure == "other" or self.costs.work(config) >= self.costs.work(failed.config)
        if failed.failure == "time":
            return self.costs.seconds(trial) >= self.costs.seconds(failed.trial)
        # One recipe can diverge by itself. If two fail, the backbone cannot be trained here.
        others = [r for r in self.results if r.failure == "other" and r.config.backbone == config.backbone]
        return failed.trial.recipe == trial.recipe or sum(not r.trial.is_probe for r in others) > 1

    def within_budget(self, probes: Iterable[Trial]) -> Iterator[Trial]:
        """Those that keep all probes within their share of the time."""
        budget = _FOR_PROBES * self.total - sum(probe.seconds for probe in self.probes)
        return (trial for trial in probes if self.costs.seconds(trial) <= budget)

    # Probes.

    def first_probes(self) -> Iterator[Trial]:
        """Nothing is measured yet, so each gives up by its own clock."""
        for config in self.problem.firsts:
            half = config.replace(size=half_size(config.backbone, self.problem.shape))
            yield self.probe(config, "the first entry", share=1 if half == config else 0.8)
            yield self.probe(half, "the first entry, at a size that may still fit")
            if any(result.failure == "time" for result in self.results):
                return

    def exploring_probes(self) -> Iterator[Trial]:
        """The other backbones and one larger size. Further sizes leave the time for a first fine-tuning."""
        yield from (trial for trial in self.other_backbones() if self.fits(trial, _FOR_A_BACKBONE))
        if len({probe.config.size for probe in self.probes_of(self.backbones[0])}) == 1:
            larger = self.larger_sizes(self.backbones[0], most=2)
            yield from (trial for trial in larger if self.fits(trial, _FOR_A_SIZE))
        tunings = [trial for trial in self.first_tunings() if self.fits(trial)]
        spare = self.left - MARGIN * min(map(self.costs.seconds, tunings), default=0)
        for backbone in self.backbones[:_LEADING]:
            best = self.probes_of(backbone)[0]
            if self.side(best.config) == max(self.side(probe.config) for probe in self.probes_of(backbone)):
                larger = self.within_budget(self.larger_sizes(backbone, most=2))
                yield from (trial for trial in larger if MARGIN * self.costs.seconds(trial) <= spare)

    def kernel_probes(self) -> Iterator[Trial]:
        """They cost no pass through a network, since they use the features of each backbone's best probe."""
        for backbone in self.backbones[:_LEADING] if self.problem.examples <= MOST_EXAMPLES else ():
            best = self.probes_of(backbone)[0]
            why = f"a kernel model on the features of {best.name}"
            yield Trial(best.config, self.problem.folds, why, estimator=KERNEL)

    def further_probes(self) -> Iterator[Trial]:
        yield from self.larger_sizes(self.backbones[0])
        yield from self.other_backbones()
        for backbone in self.backbones[1:]:
            yield from self.larger_sizes(backbone)
        for backbone in self.backbones:
            yield from self.more_views(backbone)
            yield from self.sizes_in_between(backbone)

    def more_views(self, backbone: Backbone) -> Iterator[Trial]:
        best = self.probes_of(backbone)[0].config
        alike = [probe.config for probe in self.probes_of(backbone) if probe.config.size == best.size]
        for views in (8, 4, 2):
            if max(config.tta for config in alike) < views <= self.problem.views:
                yield self.probe(best.replace(tta=views), "more views of a backbone's best probe")

    def sizes_in_between(self, backbone: Backbone) -> Iterator[Trial]:
        own = self.probes_of(backbone)
        sides = [self.side(probe.config) for probe in own]
        for size in reversed(sizes_for(backbone, self.problem.shape)):
            config = own[0].config.replace(size=size, tta=1)
            if all(not 1 / _GROWTH < self.side(config) / side < _GROWTH for side in sides):
                yield self.probe(config, "a size in between, for the blend")

    def other_backbones(self) -> Iterator[Trial]:
        for config in self.problem.firsts:
            if config.backbone not in self.backbones:
                yield self.probe(config, "to rank the backbones", share=1 / MARGIN)

    def larger_sizes(self, backbone: Backbone, most: float = math.inf) -> Iterator[Trial]:
        """Up to `most` times the largest side so far."""
        top = max((probe.config for probe in self.probes_of(backbone)), key=self.side)
        for size in reversed(sizes_for(backbone, self.problem.shape)):
            config = top.replace(size=size, tta=1)
            if _GROWTH * self.side(top) <= self.side(config) <= most * self.side(top):
                yield self.probe(config, "a larger size")

    def probe(self, config: Config, why: str, share: float = 1) -> Trial:
        return Trial(config, self.problem.folds, why, share=share)

    def probes_of(self, backbone: Backbone) -> list[Result]:
        return [probe for probe in self.probes if probe.config.backbone == backbone]

    @staticmethod
    def side(config: Config) -> int:
        return min(shape_of(config))

    # Fine-tunings.

    def cut_short(self) -> Iterator[Trial]:
        """What an earlier call had begun."""
        last = {result.name: result for result in self.results}
        return (result.trial for result in last.values() if not result.failure)

    def first_tunings(self) -> Iterator[Trial]:
        """From the best probe that is cheap enough for other recipes to follow it."""
        trainable = [probe for probe in self.probes if self.has_room_to_train(probe)]
        best = next(iter(trainable), self.probes[0])
        starts = [
            probe
            for probe in trainable
            if probe.config.backbone == best.config.backbone or probe.score >= best.score - 2 * best.error
        ]
        why = "to see whether fine-tuning beats its probe"
        trials = [self.tuning(self.first_recipe(probe.config), probe.name, why) for probe in starts]
        *shares, whole = _FOR_A_FIRST_TUNING
        for share in shares:
            yield from (trial for trial in trials if self.fits(trial, share))
        yield from (trial for trial in sorted(trials, key=self.costs.seconds) if self.fits(trial, whole))

    def has_room_to_train(self, probe: Result) -> bool:
        """Whether the disk would hold all folds, without which a recipe cannot go far."""
        trial = Trial(self.first_recipe(probe.config), self.problem.folds, "", probe.name)
        return self.costs.disk(trial) <= self.machine.disk

    def first_recipe(self, probe: Config) -> Config:
        """It gently trains the top blocks, starting from the probe's head."""
        problem = self.problem
        on_cpu = self.machine.accelerator == "cpu"
        replicas = self.machine.replicas
        # Many devices take fewer images each, or a short run would have too few steps.
        images = 16 if on_cpu else min(max(64 // replicas, 16), 32)
        batch = min(images // round(problem.width), problem.examples // (4 * replicas))
        has_no_up = problem.views > 2
        flips = {"flip_horizontal": problem.views > 1, "flip_vertical": has_no_up, "transpose": has_no_up}
        recipe = probe.replace(
            freeze_blocks=0.6 if on_cpu else 0.25,
            tta=min(problem.views, 2 if on_cpu else 4),
            batch_size=2 ** int(math.log2(max(batch, 1))),
            optimizer="adamw",
            weight_decay=0.05,
            clip_norm=1.0,
            learning_rate=2e-4 if problem.learnt >= _FEW_EXAMPLES else 1e-4,
            backbone_lr=0.4,
            layer_decay=0.85,
            augment=Augment(contrast=0.1, brightness=0.05).replace(**flips),
            validate_every=_MOST_EPOCHS,
        )
        return self.of_length(recipe, _EPOCHS * min(problem.learnt, _FIRST_EPOCH_SIZE))

    def ranking_trials(self) -> Iterator[Trial]:
        """Other recipes, within their share. If none has beaten its probe, a lower rate is tried anyway."""
        ranked = self.ranked()
        if len(self.tunings) == 1 and not self.beats_its_probe(ranked[0]):
            lower_rate = next(self.other_recipes())
            if self.fits(lower_rate, _FOR_A_SECOND_RATE):
                yield lower_rate
        share_spent = [len(self.problem.ranking_folds) / len(result.folds) for result in ranked]
        spent = sum(result.seconds * min(share, 1) for result, share in zip(ranked, share_spent, strict=True))
        budget = _FOR_RANKING * self.total - spent
        yield from (trial for trial in self.other_recipes() if self.costs.seconds(trial) <= budget)

    def other_recipes(self) -> Iterator[Trial]:
        """The best recipe so far, with one thing changed."""
        ranked = self.ranked()
        best = ranked[0]
        config = best.config
        rate = config.learning_rate or 0
        stronger = augment_of(config).replace(
            rotation=10, zoom=0.1, saturation=0.2, contrast=0.2, dropout=0.3
        )
        changes = {
            "a lower rate": config.replace(learning_rate=max(_rounded(rate / 4), _RATES[0])),
            "twice the length": self.of_length(config, 2 * self.length(config)),
            "a higher rate": config.replace(learning_rate=min(_rounded(rate * 2.5), _RATES[1])),
            "fewer frozen blocks": config.replace(freeze_blocks=0.25 if config.freeze_blocks > 0.25 else 0),
            "stronger augmentation": config.replace(augment=stronger.replace(interpolation="bilinear")),
        }
        if len(ranked) < _MOST_RECIPES:
            # Each kind of change is tried once before any is tried again.
            for change in sorted(changes, key=lambda name: sum(r.trial.why.endswith(name) for r in ranked)):
                yield self.tuning(changes[change], best.trial.start, f"{best.name} with {change}")

    def large_models(self, share: float = _FOR_A_MODEL) -> Iterator[Trial]:
        """The best recipe on all folds, for each backbone as large and as long as the time allows."""
        complete = [result.config for result in self.tunings if result.folds == self.problem.folds]
        backbones = [name for name in self.backbones if self.has_room_to_train(self.probes_of(name)[0])]
        backbones = backbones[: _LEADING if share < 1 else None]
        # Unlike backbones blend best, so those that have no such model yet come first.
        for backbone in sorted(backbones, key=lambda name: any(c.backbone == name for c in complete)):
            so_far = max(
                (self.effort(config) for config in complete if config.backbone == backbone), default=0
            )
            for config, start in self.scaled_up(backbone):
                if self.effort(config) >= _WORTH_ANOTHER * so_far:
                    trial = self.tuning(config, start, "the best recipe, as large as the time allows")
                    if self.fits(whole := replace(trial, folds=self.problem.folds), share):
                        yield whole

    def scaled_up(self, backbone: Backbone) -> list[tuple[Config, str]]:
        """The best recipe at each size and length, with its probe. Those that see every row come first."""
        recipe = self.ranked()[0].config
        longest = max(self.length(recipe), (_EPOCHS + 1) * self.problem.learnt)
        doubled = (2**times * self.length(recipe) for times in count())
        lengths = list(takewhile(lambda length: length <= longest, doubled))
        best, *_ = own = self.probes_of(backbone)
        found = []
        for start in own:
            is_no_worse = start.score >= best.score - 2 * best.error
            if start.config.tta == 1 and (is_no_worse or self.side(start.config) < self.side(best.config)):
                network = {
                    name: getattr(start.config, name) for name in ("backbone", "size", "pool", "precision")
                }
                found += [
                    (self.of_length(recipe.replace(**network), length), start.name) for length in lengths
                ]
        return sorted(
            found, key=lambda pair: (self.length(pair[0]) < self.problem.learnt, -self.effort(pair[0]))
        )

    def more_folds(self, tunings: list[Result]) -> Iterator[Trial]:
        for result in tunings:
            left = [fold for fold in self.problem.folds if fold not in result.folds]
            for more in range(len(left), 0, -1):
                folds = tuple(sorted([*result.folds, *left[:more]]))
                yield replace(result.trial, folds=folds, why="more folds, as it is in the better half")

    def other_seeds(self) -> Iterator[Trial]:
        complete = [result for result in self.tunings if result.folds == self.problem.folds]
        originals = [result for result in complete if result.config.seed == Config.seed]
        for more in range(1, _SEEDS):
            for result in sorted(originals, key=lambda result: -result.score)[:2]:
                config = result.config.replace(seed=Config.seed + more)
                yield replace(result.trial, config=config, why=f"{result.name} with another seed")

    def tuning(self, config: Config, start: str | None, why: str) -> Trial:
        """On the ranking folds, and in passes that are small enough for a device."""
        own = (r for r in self.results if r.failure == "memory" and r.config.backbone == config.backbone)
        too_much = (self.costs.activations(result.config) for result in own if not result.trial.is_probe)
        limit = min(too_much, default=math.inf) / 4
        divisors = [size for size in range(config.batch_size - 1, 0, -1) if config.batch_size % size == 0]
        for size in chain([None], divisors):
            if size != config.micro_batch_size:
                config = config.replace(micro_batch_size=size)
            if self.costs.memory(config) <= self.machine.memory and self.costs.activations(config) <= limit:
                break
        return Trial(config, self.problem.ranking_folds, why, start)

    def ranked(self) -> list[Result]:
        """The recipes that share the first one's probe, and so differ only in what is being ranked."""
        names = {result.name for result in self.tunings}
        first = next(result for result in self.results if result.name in names).trial.start
        return [r for r in self.tunings if r.trial.start == first and r.config.seed == Config.seed]

    def beats_its_probe(self, tuning: Result) -> bool:
        start = next(probe for probe in self.probes if probe.name == tuning.trial.start)
        return tuning.ranking_score > start.ranking_score

    def length(self, config: Config) -> int:
        """The examples that a fold trains on."""
        return config.epochs * (config.epoch_size or self.problem.learnt)

    def of_length(self, config: Config, examples: int) -> Config:
        learnt = self.problem.learnt
        if examples < _EPOCHS * learnt:
            return config.replace(epochs=_EPOCHS, epoch_size=examples // _EPOCHS)
        return config.replace(epochs=min(round(examples / learnt), _MOST_EPOCHS), epoch_size=None)

    def effort(self, config: Config) -> float:
        return self.costs.work(config) * self.length(config)


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")
