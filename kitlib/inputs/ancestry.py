"""What a member's models have seen. Whatever builds on a member asks this first.

A run that starts from a member, a student of its pseudo-labels and a second stage are its heirs. An heir's
score is honest only if each fold builds on models that never saw the rows which that fold scores.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some
from kitlib.data.ids import bare_ids
from kitlib.data.tables.table import FOLD, Table, fold_numbers, group_keys, label_matrix, task_of
from kitlib.inputs.keys import id_keys
from kitlib.scoring.matching import spelled_as

ALL_ROWS = -1  # The "fold" of a final fit: like rows in fold -1, nothing is validated on.
ID, GROUP, IMAGE = range(3)  # The columns of `marks`.


@dataclass(frozen=True, eq=False)
class Ancestry:
    """One member's account of the rows that it knows.

    Attributes:
        name: The member's name, for messages.
        table: Its training table, with the target that it learnt.
        marks: For each row that it knows, a number for the row's id, its group and its image.
        held_out_by: For each of those rows, the fold whose model never saw it, or ALL_ROWS.
        caveats: Why its score may be too high, its ancestors' reasons included.
        parents: The accounts of the members that it combines.
    """

    name: str
    table: Table
    marks: np.ndarray
    held_out_by: np.ndarray
    caveats: tuple[str, ...] = ()
    parents: tuple["Ancestry", ...] = ()

    @classmethod
    def of_table(
        cls, name: str, table: Table, images: np.ndarray | None = None, folds: np.ndarray | None = None
    ) -> Self:
        """Of a member that knows the rows of its table. `images` are their checksums, if those are known."""
        ids = id_keys(bare_ids(table.ids))
        images = ids if images is None else np.asarray(images, np.uint64)
        if folds is None:
            folds = fold_numbers(table) if FOLD in table.frame else np.full(len(table), ALL_ROWS)
        return cls(name, table, np.column_stack([ids, id_keys(group_keys(table)), images]), folds)

    def lineage(self) -> Iterator["Ancestry"]:
        """This account, and those of all the members behind it."""
        yield self
        for parent in self.parents:
            yield from parent.lineage()

    def check_folds(self, heir: "Ancestry", folds: Iterable[int], role: str) -> None:
        """Refuse an heir of which one of these folds would score rows that it learnt from this member.

        `role` says how the heir uses it, as in "The pseudo-labels come from".
        """
        for fold in set(folds) - {ALL_ROWS}:
            scored = np.flatnonzero(heir.held_out_by == fold)
            for ancestor in self.lineage():
                seen = scored[ancestor._has_seen(heir.marks[scored], fold)]
                if len(seen):
                    raise KitError(
                        f"{role} '{self.name}', which has other folds than {heir.name}. Its models have seen "
                        f"the id, the group or the image of {len(seen):,} rows that fold {fold} would now "
                        f"score ({some(heir.table.ids[seen], 3)}). Use its .table, or train it again on "
                        "these folds. If only the names coincide, rename these."
                    )

    def check_target(self, heir: "Ancestry", role: str) -> None:
        """Refuse an heir whose labels are of another target, though their classes have the same names."""
        differing = conflicting_ids(self.table, heir.table)
        if len(differing):
            raise KitError(
                f"{role} '{self.name}', which learnt {self.table.target!r}, while {heir.name} learns "
                f"{heir.table.target!r}. They have conflicting labels for {len(differing):,} ids: "
                f"{some(differing)}. Train both on the same target."
            )

    def knows(self, ids: np.ndarray, images: np.ndarray) -> np.ndarray:
        """A mask of the rows whose id or image is in the training table of any member behind this one."""
        keys = id_keys(bare_ids(ids))
        known = np.zeros(len(ids), bool)
        for ancestor in self.lineage():
            own = ancestor.marks[: len(ancestor.table)]
            known |= np.isin(keys, own[:, ID]) | np.isin(np.asarray(images, np.uint64), own[:, IMAGE])
        return known

    def _has_seen(self, marks: np.ndarray, fold: int) -> np.ndarray:
        held_out = self.held_out_by == fold
        # External rows of a held-out group were left out with it, so a held-out id needs no further look.
        is_held_out = np.isin(marks[:, ID], self.marks[held_out, ID])
        return ~is_held_out & np.isin(marks, self.marks[~held_out]).any(axis=1)


def handed_down(name: str, caveats: Iterable[str]) -> list[str]:
    """A member's caveats, as its heirs carry them."""
    return [f"{name}: {caveat}" for caveat in caveats]


def conflicting_ids(first: Table, second: Table) -> np.ndarray:
    """The ids that both tables hold under other labels. Their targets must have the same classes."""
    places = np.arange(len(first))
    if not np.array_equal(first.ids, second.ids):
        places = pd.Index(bare_ids(second.ids)).get_indexer(bare_ids(first.ids))
    shared = places >= 0
    labels = label_matrix(first)[shared]
    others = label_matrix(second)[places[shared]]
    columns = task_of(first).columns
    others = others[:, pd.Index(spelled_as(task_of(second).columns, columns)).get_indexer(columns)]
    return first.ids[shared][~np.isclose(labels, others, atol=0).all(axis=1)]
