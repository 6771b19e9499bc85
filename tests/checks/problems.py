"""Small competitions, one for each kind of target, whose test labels the kit never sees.

To train on one, draw each image from `problem.signal(table)`, and give `cross_validate` the records of
`problem.train` and `problem.test`.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

import kitlib as kit

ROWS = 96
_CLASS_METRICS = ("auc", "accuracy", "log_loss", "macro_f1", "balanced_accuracy", "micro_f1")
_BINARY_METRICS = (*_CLASS_METRICS, "f1", "pf1", "average_precision", "f2")
_LABEL_METRICS = ("auc", "f1", "log_loss", "macro_f1", "accuracy", "f2", "micro_f1")
# The task, the classes, the arguments of read_table, and the metrics.
TARGETS = {
    "binary 0/1": ("binary", ("0", "1"), {}, _BINARY_METRICS),
    "binary 1/2": ("binary", ("1", "2"), {"positive": 2}, _BINARY_METRICS),
    "binary words": ("binary", ("benign", "malignant"), {}, _BINARY_METRICS),
    "multiclass": ("multiclass", ("bcc", "mel", "nv"), {}, (*_CLASS_METRICS, "qwk", "map@2")),
    "label columns": ("multilabel", ("mould", "rust", "scab"), {}, _LABEL_METRICS),
    "label lists": ("multilabel", ("mould", "rust", "scab"), {"separator": " "}, _LABEL_METRICS),
    "votes": ("multiclass", ("bcc", "mel", "nv"), {"task": "multiclass"}, ("kl", "auc", "macro_f1", "qwk")),
    "binary shares": ("binary", ("0", "1"), {}, ("kl", "auc", "f1", "accuracy")),
    "ordinal": ("ordinal", ("1", "2", "3"), {"task": "ordinal"}, ("qwk", "rmse", "accuracy", "mae")),
    "regression": ("regression", ("y",), {"task": "regression"}, ("rmse", "r2", "mae")),
}


@dataclass(frozen=True)
class Problem:
    """With `cases`, two images make a case. The classes are uneven, so that a cut at the median is wrong."""

    target: str
    cases: bool = False

    def __post_init__(self):
        parts = zip(("task", "classes", "options", "metrics"), TARGETS[self.target], strict=True)
        vars(self).update(parts)

    def __str__(self):
        return self.target + " by case" * self.cases

    @property
    def key(self):
        """The id column of a submission."""
        return "case" if self.cases else "id"

    @property
    def has_labels_form(self):
        """Whether one of its samples has room for nothing but labels."""
        return self.target in ("binary words", "multiclass", "label lists", "votes")

    @cached_property
    def train(self):
        return self._read(self._rows("train"), "id", **self._roles)

    @cached_property
    def test(self):
        rows = self._rows("test").drop(columns="fold")
        return kit.read_table(rows, "id", **self._roles)

    @property
    def _roles(self):
        return {"case": "case", "slot": "view"} if self.cases else {}

    @cached_property
    def answers(self):
        """The test labels, with a row for each row of a submission. Only checks may read them."""
        return self._read(self._rows("test").drop_duplicates("case")[[self.key]], self.key)

    def truth(self, ids):
        """[row, output] for images or cases: 0 and 1, grades or amounts."""
        numbers = np.array([int(id.rpartition("_")[2]) for id in ids])
        numbers //= np.array([2 if self.cases and "image" in id else 1 for id in ids])
        # The test set's labels are in another order, so that pairing rows by position fails.
        kinds = np.array([0, 0, 1, 0, 0, 2, 0, 3])[(numbers + [3 * ("test" in id) for id in ids]) % 8]
        by_kind = {
            "binary": [[0], [1], [0], [1]],
            "multiclass": [[0, 0, 1], [0, 1, 0], [1, 0, 0], [0, 1, 0]],
            "multilabel": [[0, 0, 1], [1, 1, 0], [1, 0, 1], [0, 1, 0]],
            "ordinal": [[1], [2], [3], [3]],
            "regression": [[1.5], [2.5], [4.25], [7]],
        }
        return np.array(by_kind[self.task], float)[kinds]

    def shares(self, y):
        """The soft labels that the table holds for these true ones."""
        return (1 + 17 * y) / 20 if self.target == "votes" else 0.05 + 0.9 * y

    def signal(self, table):
        """[row, output] between 0 and 1: what a picture of each row has to show."""
        return self.truth(table.ids) / {"ordinal": 3, "regression": 7}.get(self.task, 1)

    def samples(self):
        """The forms of sample submission by name. Those named "labels" have room for nothing else."""
        ids = self.answers.frame[[self.key]].iloc[::-1]
        one_label, columns = ids.assign(y=self.classes[0]), ids.assign(**dict.fromkeys(self.classes, 0.5))
        if self.task == "binary":
            words = self.target == "binary words"
            return {
                "labels" if words else "integers": one_label,
                "columns": columns,
                "one": ids.assign(y=0.5),
            }
        if self.task in ("ordinal", "regression"):
            return {"integers": ids.assign(y=1), "one": ids.assign(y=0.5)}
        if self.target == "label columns":
            joined = [f"{id}__{name}" for id in ids[self.key] for name in self.classes]
            return {"columns": columns, "long": pd.DataFrame({"row": joined, "y": 0.5})}
        return {"labels": one_label, "columns": columns}

    def _rows(self, part):
        images = np.arange(ROWS)
        cases = images // 2 if self.cases else images
        rows = {
            "id": [f"{part}_image_{one}" for one in images],
            "case": [f"{part}_case_{one}" for one in cases],
            **({"view": np.where(images % 2, "left", "right")} if self.cases else {}),
            "fold": cases // 8 % 2,
        }
        return pd.DataFrame(rows)

    def _read(self, rows, id, **roles):
        y, names = self.truth(rows[id]), np.array(self.classes)
        if self.target in ("label columns", "votes"):
            columns = dict(zip(names, (1 + 17 * y if self.target == "votes" else y).T, strict=True))
            return kit.read_table(rows.assign(**columns), id, list(names), **self.options, **roles)
        if self.target == "binary shares":
            cells = self.shares(y[:, 0])
        elif self.task == "binary":
            cells = names[y[:, 0].astype(int)]
        elif self.task in ("multiclass", "multilabel"):
            cells = [" ".join(names[row > 0]) for row in y]
        else:
            cells = y[:, 0]
        return kit.read_table(rows.assign(y=cells), id, "y", **self.options, **roles)


PROBLEMS = [Problem(target, cases) for target in TARGETS for cases in (False, True)]
