"""Which rows of the records make up each example: one image, or all those of a case."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from kitlib._errors import KitError, some
from kitlib.config.config import Config
from kitlib.data.ids import bare_ids
from kitlib.data.tables.labels import class_positions, meaning_of
from kitlib.data.tables.table import Table, case_numbers, check_slots
from kitlib.inputs.keys import id_keys, key

NO_IMAGE = -1


class Index:
    """An example is known by the number of its first row, which stands for it in labels, folds and groups.

    Within a case, rows are in the order of their slots or else their ids, and never in the table's.
    """

    def __init__(
        self,
        ids: np.ndarray,
        cases: np.ndarray | None = None,
        slots: np.ndarray | None = None,
        sequence: np.ndarray | None = None,
    ) -> None:
        """`cases` and `slots` are each row's numbers, from 0. Without `cases`, each row is an example.

        A slot is a fixed place in the example. `sequence` only says in which order a case's rows come.
        """
        self._ids = ids
        self.slots = slots
        self.order = sequence if slots is None else slots
        self.cases = np.arange(len(ids)) if cases is None else cases
        within = []  # What orders the rows of a case. The last counts first.
        if cases is not None:
            within = [ids.astype(str)] if self.order is None else [ids.astype(str), self.order]
        self.members = np.lexsort((*within, self.cases))  # The rows, example by example.
        self.sizes = np.bincount(self.cases)
        self._starts = np.cumsum(self.sizes) - self.sizes
        self.first = self.members[self._starts[self.cases]]  # For each row, that of its example.

    @cached_property
    def keys(self) -> np.ndarray:
        return id_keys(self._ids)

    def examples(self, rows: np.ndarray) -> np.ndarray:
        """Those of these rows that stand for an example."""
        return rows[self.first[rows] == rows]

    def images(self, examples: np.ndarray, width: int, keys: np.ndarray | None = None) -> np.ndarray:
        """The examples' rows as [example, image], padded with NO_IMAGE.

        Where a bag has more than `width` images, its key in `keys` chooses among them at random.
        """
        cases = self.cases[examples, None]
        places = np.arange(max(self.sizes[cases].max(), width))
        real = places < self.sizes[cases]
        rows = np.where(real, self.members.take(self._starts[cases] + places, mode="clip"), NO_IMAGE)
        if self.slots is not None:
            by_slot = np.full_like(rows, NO_IMAGE)
            by_slot[np.nonzero(real)[0], self.slots[rows[real]]] = rows[real]
            return by_slot
        if keys is None or len(places) == width:
            return rows
        order = np.lexsort((key(keys[:, None], "bag", self.keys[rows]), ~real))
        chosen = order[:, :width] if self.order is None else np.sort(order[:, :width])
        return np.take_along_axis(rows, chosen, axis=1)

    def averaged(self, values: np.ndarray) -> np.ndarray:
        """For each row, the mean of its example's known values."""
        if len(self.sizes) == len(values):
            return values
        ordered = pd.DataFrame(values[self.members]).groupby(self.cases[self.members]).mean()
        return ordered.to_numpy(values.dtype)[self.cases].reshape(values.shape)


def slots_of(config: Config, table: Table) -> list[str]:
    """The names of the training table's slots, in the order in which the model joins them."""
    if table.slot is None or not (config.fuse == "concat" or callable(config.fuse)):
        return []
    names = _in_order(table.frame[table.slot])
    # Numbered slots, such as a scan's slices, are a sequence of any length for a layer of the user's.
    are_numbers = not any(isinstance(meaning_of(name), str) for name in names)
    return [] if callable(config.fuse) and (are_numbers or config.images_per_case) else names


def _in_order(slots: pd.Series) -> list[str]:
    by_meaning = {meaning_of(name): name for name in sorted(map(str, slots.unique()))}
    numbers_first = sorted(by_meaning, key=lambda meaning: (isinstance(meaning, str), meaning))
    return [by_meaning[meaning] for meaning in numbers_first]


def index_of(config: Config, tables: Mapping[str, Table], slots: Sequence[str]) -> Index:
    """The index of these tables' rows, in turn. In an external table without cases, each row is a case."""
    ids = np.concatenate([bare_ids(table.ids) for table in tables.values()])
    if config.fuse is None:
        return Index(ids)
    cases = [np.array([-1])]  # So that the first table's cases start at 0.
    places = []
    sequence = []
    for name, table in tables.items():
        if table.case is None and len(cases) == 1:
            raise KitError(f"`fuse` joins the images of a case. Read {name} with case=<its column>.")
        cases.append(cases[-1].max() + 1 + case_numbers(table)[0])
        if config.fuse == "concat" or slots:
            places.append(_slot_numbers(table, name, slots))
        elif callable(config.fuse):
            sequence.append(_sequence_numbers(table))
    by_slot = np.concatenate(places) if places else None
    return Index(ids, np.concatenate(cases[1:]), by_slot, np.concatenate(sequence) if sequence else None)


def _sequence_numbers(table: Table) -> np.ndarray:
    """Each row's rank by its slot. Without slots, the ids decide."""
    if table.slot is None:
        return np.zeros(len(table), int)
    codes, found = pd.factorize(table.frame[table.slot], use_na_sentinel=False)
    return class_positions(found, _in_order(table.frame[table.slot]))[codes]


def _slot_numbers(table: Table, name: str, slots: Sequence[str]) -> np.ndarray:
    if table.slot is None:
        raise KitError(
            f"This `fuse` must know which of a case's images each row is. Read {name} with slot=<that "
            'column>, or pool the images with fuse="mean", "max" or "attention".'
        )
    codes, found = pd.factorize(table.frame[table.slot], use_na_sentinel=False)
    places = class_positions(found, slots)
    if (places < 0).any():
        raise KitError(
            f"There are slots in {name} that training never saw: {some(found[places < 0])}. Rename each to "
            f"one of {some(slots, 12)}, or leave those rows out."
        )
    numbered = table.frame.assign(**{table.slot: places[codes]})  # Two spellings can be one slot.
    check_slots(Table(numbered, table.id, case=table.case, slot=table.slot))
    return places[codes]
