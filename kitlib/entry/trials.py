"""The values that the search passes around. They are plain, so that a test can make them up."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from kitlib.config.config import Config

Backbone = str | Callable
Failure = Literal["memory", "time", "other"]
_LEAST_RANKED = 300  # Examples in the folds that rank the recipes, so that their score can choose.
_LEAST_RARE = 30  # Of a rare class, likewise.


@dataclass(frozen=True)
class Problem:
    """All that the search knows of the data.

    Attributes:
        firsts: The first probe's config for each backbone, in the order in which to try them.
        shape: Of the records, which limits the size.
        images, test_images: The rows of the two tables.
        examples: What a model learns from and is scored on: the cases, or else the images.
        folds: The table's.
        rare: The examples of a rare class, if the metric depends on such classes.
        views: How many of the flips leave the labels as they are: 1, 2 if only a mirror does, or all.
    """

    firsts: tuple[Config, ...]
    shape: tuple[int, int]
    images: int
    test_images: int
    examples: int
    folds: tuple[int, ...]
    rare: float = math.inf
    views: int = 1

    @property
    def ranking_folds(self) -> tuple[int, ...]:
        """The first fold, or as many as a small set or a rare class needs."""
        share = max(_LEAST_RANKED / self.examples, _LEAST_RARE / max(self.rare, 1))
        return self.folds[: math.ceil(share * len(self.folds))]

    @property
    def learnt(self) -> int:
        """The examples that one fold's model learns from."""
        return self.examples - self.examples // len(self.folds)

    @property
    def width(self) -> float:
        """The images of an example."""
        return self.images / self.examples


class Machine(NamedTuple):
    accelerator: str
    replicas: int
    cores: int
    memory: float  # The bytes that a step may take on one device.
    disk: float  # The bytes that are free.


@dataclass(frozen=True)
class Trial:
    """A recipe and its folds. A probe has no `start`, and a fine-tuning starts from the probe of that name.

    `share` is how much of the time left it may take before it gives up. `estimator` is as `probe` takes it.
    """

    config: Config
    folds: tuple[int, ...]
    why: str
    start: str | None = None
    share: float = 1
    estimator: str | None = None

    @property
    def is_probe(self) -> bool:
        return self.start is None

    @cached_property
    def recipe(self) -> str:
        """What makes two trials the same one. How a batch is split to fit a device does not."""
        settings = {name: value for name, value in vars(self.config).items() if name != "micro_batch_size"}
        return repr((self.is_probe, self.estimator, settings))


class Timing(NamedTuple):
    """A trial's seconds on this machine."""

    translating: float
    loading: float  # Building the model, and compiling it.
    a_pass: float  # Of one image, forward through the network. A step of training counts as several.
    fitting: float


@dataclass(frozen=True)
class Result:
    """How a trial went. Scores have the sign that makes a higher one better.

    Attributes:
        name: Of its folder.
        folds: Those that are finished, by this trial and earlier ones of its recipe.
        seconds: What those took.
        score, error: Over those folds, and its standard error.
        ranking_score: Over the ranking folds alone.
        weights: The millions of weights in its backbone, for a probe.
        timing: None if it ran on another machine.
    """

    trial: Trial
    name: str
    folds: tuple[int, ...] = ()
    seconds: float = 0
    score: float = -math.inf
    error: float = 0
    ranking_score: float = -math.inf
    weights: float | None = None
    timing: Timing | None = None
    failure: Failure | None = None

    @property
    def config(self) -> Config:
        return self.trial.config


def latest(results: list[Result]) -> list[Result]:
    """The furthest result of each recipe that has a finished fold."""
    return list({result.name: result for result in results if result.folds}.values())


def best_first(results: list[Result]) -> list[Result]:
    """Probes by their scores, and then fine-tunings by those on the folds that they share."""
    return sorted(latest(results), key=lambda r: (0, -r.score) if r.trial.is_probe else (1, -r.ranking_score))
