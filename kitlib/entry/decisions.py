"""What `baseline` makes of the tables: groups, folds, inputs and what to train on, and how it says so."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from kitlib._errors import KitError, setting, some
from kitlib.data.folds import check_folds, make_folds
from kitlib.data.tables.table import FOLD, Table, case_table, fold_numbers, label_matrix, task_of
from kitlib.inputs.metadata import as_word
from kitlib.leaks.columns import GROUP, INPUT, NEITHER, Reading, other_columns, read_columns, without_suspects
from kitlib.leaks.report import Audit
from kitlib.tasks.metrics import Metric, as_setting

_MOST_FINER_CLASSES = 12
_SHOWN = 12


@dataclass(frozen=True)
class Decisions:
    """All that follows from the tables and the metric, before any picture is read."""

    train: Table
    metric: Metric
    folds: int
    reading: Reading
    settings: dict[str, Any]  # For a Config.

    @classmethod
    def of(
        cls, train: Table, test: Table | None, metric: Metric, folds: int, reading: Reading | None = None
    ) -> Self:
        """`reading` is that of these tables' columns, if the caller has it already."""
        if test is not None and (train.case is None) != (test.case is None):
            scored, submitted = ("cases", "single images") if train.case else ("single images", "cases")
            raise KitError(
                f"The score would be of {scored}, and the submission of {submitted}. Read both tables with "
                f"{setting('case', train.case or test.case)}, or neither. To only keep a case's images in "
                f"one fold, use {setting('group')}."
            )
        if FOLD in train.frame:
            check_folds(train)
        reading = without_suspects(reading or read_columns(train, test, other_columns(train), folds), train)
        by_slot = train.slot and (test is None or test.slot)
        by_class = metric.name in ("macro_f1", "balanced_accuracy") and not task_of(train).scaled
        settings = {
            "metric": as_setting(metric),
            "metadata": [name for name in reading.used_as(INPUT) if name != train.slot],
            "fuse": ("concat" if by_slot else "mean") if train.case else None,
            "class_weights": "balanced" if by_class else None,
            **({} if by_class else _finer_target(train, test)),
        }
        return cls(train, metric, folds, reading, settings)

    @property
    def groups(self) -> list[str]:
        """The columns whose values each stay in one fold."""
        return list(dict.fromkeys([*filter(None, [self.train.group]), *self.reading.groups.kept]))

    @property
    def rare_examples(self) -> float:
        """Of the rarer class of two or, where the metric counts all classes alike, of a rather rare one."""
        task = task_of(self.train)
        by_class = self.settings["class_weights"] or self.metric.name in ("auc", "average_precision")
        if task.scaled or not (by_class or task.name == "binary"):
            return math.inf
        labels = label_matrix(case_table(self.train))
        counts = task.true_and_chosen(labels, labels)[0].sum(axis=0)
        return float(np.quantile(counts, 0.25, method="lower"))

    def with_folds(self, table: Table, report: Audit, earlier: pd.Series | None = None) -> Table:
        """The records' table, with folds that keep groups and copies together. Its own folds stay.

        `earlier` has the fold of each id in an earlier call. Those stay too if they are as sound, since
        another version of the kit may deal other folds, and no finished trial would then count.
        """
        if FOLD in table.frame:
            return table
        pairs = [_copies_in_training(report)[["id_a", "id_b"]]]
        if self.groups:
            ids = pd.Series(self.train.ids)
            links = pd.DataFrame(
                {"id_a": ids, "id_b": ids.groupby(self.reading.groups.units).transform("first")}
            )
            pairs.append(links)
        table = replace(table, group=next(iter(self.groups), None))
        if earlier is not None and earlier.nunique() == self.folds:
            sides = pd.concat(pairs).apply(lambda ids: ids.map(earlier)).dropna()
            if (sides["id_a"] == sides["id_b"]).all():
                return replace(table, frame=table.frame.assign(**{FOLD: earlier[table.ids].to_numpy()}))
        together = pd.concat(pairs if len(self.groups) > 1 else pairs[:1])
        return make_folds(table, self.folds, duplicates=together if len(together) else None)

    def caveats(self, report: Audit | None = None) -> list[str]:
        """The leaks that could not be mended."""
        if FOLD in self.train.frame:
            cause = "the table's own folds"
            remedy = "Remove the table's 'fold' column, to get folds that keep them together."
        else:
            cause = f"any {self.folds} even folds"
            remedy = f"To keep them together, pass {setting('group')} and fewer {setting('folds')}."
        split = [f"rows of one {name!r}, which share their labels" for name in self.reading.groups.split]
        if report is not None and (crossing := _copies_in_training(report)["crosses"].sum()):
            split.append(f"{crossing:,} pairs of copies of a picture")
        return [f"The score may be too high, as {cause} set apart {rows}. {remedy}" for rows in split]

    def lines(self) -> list[str]:
        train = self.train
        scored = f"each {train.case!r}" if train.case else "each image"
        lines = [
            f"Task: {_task(train)}. Metric: {self.metric.name}, for {scored}.",
            f"Folds: {self._folds()}",
            f"Columns beside the images: {some(self.settings['metadata'], 20) or 'none'}.",
            f"Trains: {self._learnt()}.",
        ]
        by_reason: dict[str, list[str]] = {}
        for name in self.reading.used_as(NEITHER):
            by_reason.setdefault(self.reading.columns[name].reason, []).append(name)
        left_out = (f"{some(names, _SHOWN)} ({reason})" for reason, names in by_reason.items())
        if by_reason:
            lines.append(f"Left out: {some(left_out, _SHOWN)}.")
        return [*lines, *self.caveats()]

    def _folds(self) -> str:
        count = str(self.folds)
        if FOLD in self.train.frame:
            count = f"the table's own {len(np.setdiff1d(fold_numbers(self.train), -1))}"
        if not self.groups:
            return (
                f"{count}, with no group. If rows belong together, name their column with {setting('group')}."
            )
        found = self.reading.used_as(GROUP)
        named = (
            f"{name!r}, which {self.reading.columns[name].reason}" if name in found else repr(name)
            for name in self.groups
        )
        return f"{count}, grouped by {'; and by '.join(named)}."

    def _learnt(self) -> str:
        settings = self.settings
        parts = ["probes on frozen backbones, and then the backbones themselves if there is time"]
        if finer := settings.get("train_target"):
            parts.append(f"on the classes of {finer!r}, of which {settings['positive_class']!r} is scored")
        if settings["fuse"]:
            joined = f"side by side, by {self.train.slot!r}" if settings["fuse"] == "concat" else "averaged"
            parts.append(f"with a case's images {joined}")
        if settings["class_weights"]:
            parts.append("with all classes weighted alike")
        return "; ".join(parts)


def findings(report: Audit, has_own_folds: bool) -> str:
    """What the audit found among the pictures, and what becomes of it."""
    pairs = report.duplicates
    found = []
    if within := len(_copies_in_training(report)):
        mended = "" if has_own_folds else ", each kept in one fold"
        found.append(f"pairs of copies in training{mended}: {within:,}")
    if conflicts := pairs["conflict"].sum():
        found.append(f"of those, with different labels: {conflicts:,}")
    if across := (pairs["set_a"] != pairs["set_b"]).sum():
        found.append(f"pairs of copies across training and test, which do not raise the score: {across:,}")
    if shared := report.shared_groups["places"].str.contains("test").sum():
        found.append(f"groups that the test set has too, which can make the score too low: {shared:,}")
    return f"The audit found {'; '.join(found) or 'no copies of a picture'}."


def _copies_in_training(report: Audit) -> pd.DataFrame:
    return report.duplicates.query("set_a == 'train' and set_b == 'train'")


def _task(table: Table) -> str:
    names = some(table.classes, _SHOWN)
    if table.task == "binary":
        return f"binary, with {table.classes[1]!r} as the positive class"
    what = {"multiclass": "classes", "multilabel": "labels", "ordinal": "grades"}.get(str(table.task))
    return f"{table.task}, with {len(table.classes):,} {what} ({names})" if what else f"regression of {names}"


def _finer_target(train: Table, test: Table | None) -> dict[str, str]:
    """The settings to learn a training column that divides the negatives, as a diagnosis does."""
    if train.task != "binary" or test is None:
        return {}
    labels = label_matrix(train)[:, 0]
    for name in other_columns(train):
        if name in test.frame and test.frame[name].notna().any():
            continue
        cells = train.frame[name]
        positive = cells.iloc[labels.argmax()]
        is_finer = np.isscalar(positive) and cells.notna().all() and ((cells == positive) == labels).all()
        if is_finer and 2 < cells.nunique() <= _MOST_FINER_CLASSES:
            return {"train_target": name, "positive_class": as_word(positive)}
    return {}
