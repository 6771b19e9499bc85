"""Every kind of member, made from runs that need no training."""

import zlib

import numpy as np

import kitlib as kit
from kitlib.data.tables.table import task_of
from kitlib.scoring.ensemble import combine, pool_cases
from kitlib.scoring.predictions import Output
from kitlib.tasks.metrics import as_metric
from tests.checks.checks import OF_LABELS, OF_ORDER
from tests.members.fakes import Pretend


class StandIn(Pretend):
    """A run whose model sees the label through noise: nearly always right, and never sure."""

    def __init__(self, name, problem, metric, ensemble="mean"):
        self.name, self.problem, self.metric, self.ensemble = name, problem, metric, ensemble
        self.table = problem.train
        pred = self._model(self.table)
        self.oof = Output.of(self.table, as_metric(metric)).frame("id", self.table.ids, pred)
        self.oof["fold"] = self.table.frame["fold"]
        self.test = self.predict(problem.test)

    def _predict(self, request, done):
        table = request.table
        ids, pred = pool_cases(table.frame[self.problem.key], self._model(table), "mean")
        output = Output.of(self.table, as_metric(self.metric), self.ensemble)
        return output.frame(self.problem.key, ids, combine([pred], self.ensemble), pred)

    def files(self, rows=slice(None)):
        pair = self.oof.iloc[rows].copy(), self.test.copy()
        for frame in pair:
            frame.attrs = {}
        return pair

    def _model(self, table):
        y, task = self.problem.truth(table.ids), task_of(self.table)
        random = np.random.default_rng(zlib.crc32(f"{self.name} {min(table.ids)}".encode()))
        numbers = [int(id.rpartition("_")[2]) for id in table.ids]
        noise = random.normal(size=(max(numbers) + 1, y.shape[1]))[numbers]
        if task.scaled:
            return y + 0.2 * noise
        return task.activate((3.5 if task.exclusive else 5) * y - 2.5 + noise)


KINDS = (
    "run",
    "ranked run",
    "files",
    "other images",
    "mean",
    "logit",
    "rank",
    "nested",
    "stack",
    "tuned",
    "calibrated",
)
_TREES = {"max_iter": 4, "learning_rate": 0.7, "min_samples_leaf": 2, "l2_regularization": 0.1}


def exists(kind, problem, metric):
    """Whether the kit offers this kind of member for the problem and the metric."""
    numbers = problem.task in ("ordinal", "regression")
    return {
        "ranked run": not numbers,
        "logit": not numbers,
        "other images": problem.cases,
        "rank": metric in OF_ORDER,
        "calibrated": not numbers,
        "tuned": metric in (*OF_LABELS, "pf1"),
    }.get(kind, True)


def make(kind, problem, metric):
    numbers = problem.task in ("ordinal", "regression")
    a, b = StandIn("a", problem, metric), StandIn("b", problem, metric)
    ranked = b if numbers else StandIn("b", problem, metric, "rank")

    def ranks():
        return kit.blend([a, ranked], metric="auc", method=None if numbers else "rank", rounds=3)

    def from_files(rows_of_a, rows_of_b):
        return kit.blend([a.files(rows_of_a), b.files(rows_of_b)], problem.train, metric=metric, rounds=3)

    build = {
        "run": lambda: a,
        "ranked run": lambda: ranked,
        "files": lambda: from_files(slice(None), slice(None)),
        "other images": lambda: from_files(slice(0, None, 2), slice(1, None, 2)),
        "mean": lambda: kit.blend([a, ranked], method="mean", weights="equal"),
        "logit": lambda: kit.blend([a, ranked], method="logit", rounds=3),
        "rank": ranks,
        "nested": lambda: kit.blend([ranks(), b], metric=metric, weights="equal"),
        "stack": lambda: kit.stack([ranks(), a], metric=metric, params=_TREES),
        "calibrated": lambda: kit.calibrate(ranks(), metric),
        "tuned": lambda: kit.tune_thresholds(ranks(), metric),
    }
    return build[kind]()
