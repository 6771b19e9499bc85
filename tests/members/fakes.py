"""Runs that need no training: a row's "image" is a number in the `images` dict, and a model adds noise."""

import zlib

import numpy as np
import pandas as pd

from kitlib.data.tables.table import Table, label_matrix, target_columns, task_of
from kitlib.inputs.ancestry import Ancestry
from kitlib.members.base import Effort, Member, Speed
from kitlib.runs.loading import KINDS
from kitlib.scoring.ensemble import pool_cases
from kitlib.scoring.intervals import score_table_rows
from kitlib.scoring.predictions import Output
from kitlib.tasks.metrics import metric_for

CLASSES = {"binary": ("0", "1"), "multiclass": ("bcc", "mel", "nv"), "multilabel": ("ETT - Abnormal", "CVC")}
NUMBERS = {"regression": ("mass",), "ordinal": tuple("01234")}


def make_table(rows=400, task="binary", prefix="im", seed=0, case=False):
    """Patients with four images each, in four folds. Risk rises with age, and `dx` repeats the label."""
    random = np.random.default_rng(seed)
    age = random.uniform(20, 80, rows).round()
    sick = (random.random(rows) < (age / 90) ** 3).astype(int)
    frame = pd.DataFrame(
        {
            "image": [f"{prefix}{row:05}" for row in random.permutation(rows)],
            "patient": [f"{prefix}p{row // 4}" for row in range(rows)],
            "age": age,
            "site": random.choice(["arm", "leg", "head"], rows),
            "dx": np.where(sick, "mel", random.choice(["nv", "bcc"], rows)),
            "fold": np.arange(rows) // 4 % 4,
        }
    )
    if case:  # Two images to a side, which have one label.
        frame["side"] = [f"{prefix}s{row // 2}" for row in range(rows)]
        sick = sick[np.arange(rows) // 2 * 2]
        return Table(frame.assign(target=sick), "image", "target", "patient", CLASSES["binary"], "side")
    if task in NUMBERS:
        frame = frame.assign(mass=age / 4 + random.normal(size=rows), grade=(age - 20).astype(int) // 13)
        target = "mass" if task == "regression" else "grade"
        return Table(frame, "image", target, "patient", NUMBERS[task], kind=task)
    labels = {"binary": {"target": sick}, "multilabel": {"ETT - Abnormal": sick, "CVC": np.roll(sick, 1)}}
    target = {"binary": "target", "multiclass": "dx", "multilabel": CLASSES[task]}[task]
    return Table(frame.assign(**labels.get(task, {})), "image", target, "patient", CLASSES[task])


def make_test(rows=60, task="binary", prefix="te", case=False):
    """A table without labels, and its images."""
    table = make_table(rows, task, prefix, seed=1, case=case)
    frame = table.frame.filter(["image", "patient", "age", "site", "side"])
    return Table(frame, "image", case=table.case), images_of(table)


def images_of(table):
    return dict(zip(table.ids, label_matrix(table), strict=True))


class Pretend(Member):
    """A member whose parts a test can set. It is "saved" in this process alone."""

    kind = "pretend"
    name = table = metric = oof = test = scores = None
    caveats, complete, case_pool = (), True, "mean"
    saved = {}  # noqa: RUF012

    @property
    def checksum(self):
        return str(id(self))

    @property
    def _ancestry(self):
        return Ancestry.of_table(self.name, self.table)

    def _why_unfinished(self):
        return None if self.complete else "It is not complete."

    def _held_out_score(self):
        pred = self.oof[task_of(self.table).columns].to_numpy()
        return score_table_rows(self.table, pred, self.metric, self.case_pool)

    def _describe(self, shelf):
        self.saved[self.checksum] = self
        return {"kind": self.kind, "checksum": self.checksum}

    def _sections(self):
        return [self.name]

    _out_of_fold = _score_table = _test_predictions = _teach = None


KINDS[Pretend.kind] = lambda saved, opener: Pretend.saved[saved["checksum"]]


class FakeRun(Pretend):
    def __init__(self, name, skill=1.0, task="binary", metric="auc", rows=400, case_pool=None):
        self.name, self.skill, self.metric, self.case_pool = name, skill, metric, case_pool or "mean"
        self.table, self.calls = make_table(rows, task, case=bool(case_pool)), []
        labels = self.table.frame[target_columns(self.table)]
        pred = self._model(self.table, images_of(self.table))
        self.oof = pd.concat([pred[["image"]], labels, pred.iloc[:, 1:], self.table.frame["fold"]], axis=1)
        self.test = self._by_case(*make_test(task=task, case=bool(case_pool)))

    def _predict(self, request, done):
        self.calls.append(request)
        pred = self._by_case(request.table, request.images)
        pred.attrs["filled"] = request.table.ids[:1].tolist() if request.on_bad == "fill" else []
        return pred.iloc[::-1]

    def _effort(self, request):
        return Effort(
            min(request.tta or 1, request.most_views or 99), request.most_folds or len(request.folds or [0])
        )

    def _speed(self, request, rows):
        return Speed(0, 3.6, 3.6)

    def files(self, folder):
        paths = folder / f"oof_{self.name}.csv", folder / f"submission_{self.name}.csv"
        self.oof.to_csv(paths[0], index=False)
        names = {column: column.removeprefix("pred_") for column in self.test} | {"pred": "target"}
        self.test.rename(columns=names).to_csv(paths[1], index=False)
        return paths

    def part(self, *folds):
        self.complete, self.oof = False, self.oof[self.oof["fold"].isin(folds)]
        return self

    def _by_case(self, table, images):
        ids, pred = table.ids, self._model(table, images).iloc[:, 1:].to_numpy()
        if table.case:
            ids, pred = pool_cases(table.frame[table.case], pred, self.case_pool)
        output = Output.of(self.table, metric_for(self.metric, task_of(self.table)))
        return output.frame(table.case or table.id, ids, pred)

    def _model(self, table, images):
        columns = task_of(self.table).columns
        seeds = [zlib.crc32(f"{self.name} {id}".encode()) for id in table.ids]
        noise = np.array([np.random.default_rng(seed).normal(size=len(columns)) for seed in seeds])
        labels = np.array([images[id] for id in table.ids])
        if self.table.task in NUMBERS:
            pred = labels + noise / self.skill
        else:
            odds = np.exp(self.skill * labels + noise - 1)
            pred = odds / (odds.sum(axis=1, keepdims=True) if self.table.task == "multiclass" else 1 + odds)
        return pd.concat([table.frame[[table.id]], pd.DataFrame(pred, columns=columns)], axis=1)
