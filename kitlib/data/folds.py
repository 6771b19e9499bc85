"""Folds that are grouped, stratified and balanced, and the checks that come before any training."""

import dataclasses
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from kitlib._arguments import whole_number
from kitlib._errors import KitError, some, warn
from kitlib.data import limits
from kitlib.data.ids import bare_ids
from kitlib.data.tables.table import (
    FOLD,
    Table,
    case_numbers,
    check_cases,
    check_class_count,
    check_table,
    class_numbers,
    find_column,
    fold_numbers,
    group_keys,
    hard_labels,
    label_matrix,
    linked,
    take,
)

_FOLDS, _SEED = 5, 42
_CANDIDATES = 400
_ROUNDS = 200
_BANDS = 10
# Beyond either, the search of `deal` takes too much time and memory.
_SEARCHED_CLASSES, _SEARCHED_CELLS = 1024, 50_000_000


def make_folds(
    table: Table,
    k: int = _FOLDS,
    seed: int = _SEED,
    *,
    duplicates: pd.DataFrame | None = None,
    shards: str | None = None,
    replace: bool = False,
) -> Table:
    """Add a `fold` column. Each group and case stays in one fold, and the labels are spread evenly.

    So are rows and groups. A regression is spread by the tenths of each target.
    The order of the rows makes no difference. A `fold` column that the table already has is used as it is.

    Args:
        table: A table with labels.
        k: The number of folds, up to 100.
        seed: Another seed deals other folds.
        duplicates: Pairs of ids to keep in one fold, in the first two columns, as in `audit(...).duplicates`.
        shards: A column of shard numbers. Whole shards are then dealt out as the reference notebook does,
            and rows of shard -1 are left out.
        replace: Make new folds even if the table has a `fold` column.

    Returns:
        A new Table, with folds numbered from 0.

    >>> from kitlib import read_table
    >>> frame = pd.DataFrame({"id": range(8), "y": [1, 0, 1, 0, 0, 0, 0, 0], "patient": list("ppqqrrss")})
    >>> make_folds(read_table(frame, "id", "y", "patient"), k=2)  # doctest: +NORMALIZE_WHITESPACE
    Table of 8 rows: id 'id', target 'y' (2 positive), group 'patient' (4 groups)
     fold  rows  groups  positives
        0     4       2          1
        1     4       2          1
    """
    check_table(table)
    k, seed = whole_number("k", k, 2, limits.MAX_FOLDS), whole_number("seed", seed, 0, 2**32 - 1)
    strata = _strata(table)
    if FOLD in table.frame and not replace:
        folds = fold_numbers(table)
        count = len(np.unique(folds[folds >= 0]))
        parted = (
            duplicates is not None and pd.Series(folds).groupby(_units(table, duplicates)).nunique().max() > 1
        )
        if k not in (_FOLDS, count) or seed != _SEED or parted or shards is not None:
            raise KitError(
                f"The table's own 'fold' column, with {count} folds, does not follow `k`, `seed`, "
                "`duplicates` or `shards`. Pass replace=True to make new folds, or leave those out."
            )
        if k != count:
            warn(f"The table's own 'fold' column, with {count} folds, is used as it is.")
    elif shards is not None:
        if duplicates is not None:
            raise KitError("`shards` fixes the folds, so `duplicates` cannot change them. Pass only one.")
        table, folds = _deal_shards(table, shards, k, seed)
        strata = _strata(table)
    else:
        folds = _deal_groups(table, strata, _units(table, duplicates), k, seed)
    _check_classes(table, strata, folds)
    return dataclasses.replace(table, frame=table.frame.assign(**{FOLD: folds}))


def check_folds(table: Table) -> None:
    """Raise unless every fold can be trained for and scored honestly."""
    check_table(table)
    strata, folds = _strata(table), fold_numbers(table)
    _check_classes(table, strata, folds)
    pairs = pd.DataFrame({"group": group_keys(table), FOLD: folds}).drop_duplicates()
    shared = pairs[pairs["group"].duplicated(keep=False)].groupby("group")[FOLD]
    if shared.ngroups:
        examples = some(f"{group} (folds {some(sorted(its))})" for group, its in shared)
        raise KitError(
            f"{shared.ngroups:,} groups of '{table.group}' are in more than one fold, so validation would "
            f"see groups that were trained on: {examples}. Put each in one fold, or call make_folds(table, "
            "replace=True)."
        )


def _strata(table: Table) -> Any:
    """A sparse [row, stratum] of what to spread: classes, labels, grades, or bands of a target."""
    check_cases(table)
    check_class_count(table)
    rows, width = np.arange(len(table)), len(table.classes)
    if table.task == "ordinal" or (table.task == "multiclass" and isinstance(table.target, str)):
        labels = columns = class_numbers(table)
    elif table.task == "regression":
        labels = label_matrix(table)
        bands = (pd.DataFrame(labels).rank(method="min").to_numpy("int64") - 1) * _BANDS // len(table)
        rows, columns, width = rows.repeat(width), (bands + _BANDS * np.arange(width)).ravel(), width * _BANDS
    else:
        labels = hard_labels(table)
        (rows, columns), width = np.nonzero(labels), labels.shape[1]
    if (labels == labels[0]).all():
        raise KitError(
            f"Every row has the same label in {table.target!r}, and a single class can be neither learnt nor "
            "scored. Check the `target` column and `positive`. Shares count as the label that they are "
            'nearest to: if they are amounts, pass task="regression".'
        )
    return sparse.csr_array((np.ones(len(rows), "int32"), (rows, columns)), shape=(len(table), width))


def _check_classes(table: Table, strata: Any, folds: np.ndarray) -> None:
    numbers = np.unique(folds[folds >= 0])
    if len(numbers) == 0 or len(np.unique(folds)) == 1:
        raise KitError(
            f"Every row is in fold {folds[0]}, which leaves nothing to "
            f"{'train' if len(numbers) else 'validate'} on. Call make_folds(table, replace=True)."
        )
    if table.case is not None:
        cases, first = case_numbers(table)
        if len(split := table.frame[table.case][folds != folds[first[cases]]].unique()):
            raise KitError(
                f"Cases of '{table.case}' are in more than one fold: {some(split)}. Put each in one fold, or "
                "call make_folds(table, replace=True)."
            )
    if table.task == "binary":
        positive = strata.sum(axis=1) > 0
        for name, rows in (("positives", positive), ("negatives", ~positive)):
            if len(lacking := np.setdiff1d(numbers, folds[rows])):
                raise KitError(
                    f"Fold {some(lacking)} has no {name}, so it cannot be scored. "
                    "Use fewer folds, or call make_folds(table, replace=True)."
                )


def _units(table: Table, duplicates: pd.DataFrame | None) -> np.ndarray:
    """Number the sets of rows that stay together. By their least id, so that row order does not matter."""
    ids = bare_ids(table.ids)
    units = pd.factorize(group_keys(table))[0]
    if duplicates is not None:
        if not isinstance(duplicates, pd.DataFrame) or duplicates.shape[1] < 2:
            raise KitError("`duplicates` must be a DataFrame that starts with two columns of ids.")
        index = pd.Index(ids)
        rows = np.array([index.get_indexer(bare_ids(map(str, duplicates.iloc[:, side]))) for side in (0, 1)])
        # An audit names the set of each id, and may have found copies in other sets alone.
        if rows.size and (rows < 0).all() and "set_a" not in duplicates:
            raise KitError(
                "No id in `duplicates` is in this table. Spell them as its ids, or leave them out."
            )
        # Ids from outside the table are nodes too: two copies of one test image are copies of each other.
        outside = pd.factorize(duplicates.iloc[:, :2].to_numpy().T.ravel())[0].reshape(rows.shape)
        ends = np.where(rows >= 0, units[rows], len(ids) + outside)
        units = linked(ends[0], ends[1], len(ids) + rows.size)[units]
    order = np.argsort(ids, kind="stable")
    return pd.factorize(units[order])[0][np.argsort(order)]


def _deal_groups(table: Table, strata: Any, units: np.ndarray, k: int, seed: int) -> np.ndarray:
    sizes = np.bincount(units)
    if len(sizes) < k:
        raise KitError(f"k={k} folds need {k} groups, and the table has {len(sizes)}. Lower k.")
    per_class = sparse.csr_array((np.ones(len(units), "int32"), (units, np.arange(len(units))))) @ strata
    if table.task != "binary":
        rare = np.flatnonzero((per_class > 0).sum(axis=0) < k)
        if len(rare) and table.task != "regression":
            warn(
                f"Fewer than {k} groups have {some(table.classes[one] for one in rare)}, so some folds have "
                "none. Merge rare classes, or lower k."
            )
        if strata.shape[1] > _SEARCHED_CLASSES or len(sizes) * strata.shape[1] > _SEARCHED_CELLS:
            return _deal_in_turn(per_class, sizes, k, seed)[units]
        return deal(np.column_stack([per_class.toarray(), sizes, np.ones_like(sizes)]), k, seed)[units]

    positives = per_class.toarray()[:, 0]
    has = {"positives": positives > 0, "negatives": positives < sizes}
    for name, groups in has.items():
        if groups.sum() < k:
            raise KitError(
                f"Only {groups.sum()} groups have {name}, so with k={k} there would be a fold with no "
                f"{name}. Lower k, or add data."
            )
    folds = deal(np.column_stack([positives, sizes - positives, sizes, np.ones_like(sizes)]), k, seed)
    if any(len(np.unique(folds[groups])) < k for groups in has.values()):
        _cover(folds, has["positives"], has["negatives"], sizes, k)
    return folds[units]


def _deal_in_turn(per_class: Any, sizes: np.ndarray, k: int, seed: int) -> np.ndarray:
    """For very many classes: each group, largest first, goes to the fold that has least of its classes."""
    totals = np.maximum(per_class.sum(axis=0), 1)
    held, rows, folds = np.zeros((k, len(totals))), np.zeros(k), np.empty(len(sizes), "int64")
    order = np.random.default_rng(seed).permutation(len(sizes))
    for group in order[np.argsort(-sizes[order], kind="stable")]:
        own = slice(*per_class.indptr[group : group + 2])
        classes, counts = per_class.indices[own], per_class.data[own]
        folds[group] = fold = np.lexsort((rows, (held[:, classes] @ (counts / totals[classes])).round(9)))[0]
        held[fold, classes] += counts
        rows[fold] += sizes[group]
    return folds


def _cover(folds: np.ndarray, positive: np.ndarray, negative: np.ndarray, sizes: np.ndarray, k: int) -> None:
    """With few and uneven groups, the most even folds can lack a class. Give every fold both."""
    by_size = np.argsort(sizes, kind="stable")
    mixed = by_size[(positive & negative)[by_size]][:k]
    folds[mixed] = np.arange(len(mixed))
    for pure in (~negative, ~positive):
        folds[by_size[pure[by_size]][: k - len(mixed)]] = np.arange(len(mixed), k)


def _deal_shards(table: Table, column: str, k: int, seed: int) -> tuple[Table, np.ndarray]:
    shards = table.frame[find_column(table.frame.columns, column, "the table")]
    if shards.dtype.kind not in "iuf" or (shards % 1 != 0).any():
        raise KitError(f"shards={column!r} must name a column with a whole number in every row.")
    used = (shards >= 0).to_numpy()
    numbers, positions = np.unique(shards[used], return_inverse=True)
    if len(numbers) < k:
        raise KitError(f"k={k} folds need {k} shards, and '{column}' has {len(numbers)}. Lower k.")
    if not used.all():
        left = table.ids[~used]
        warn(f"{len(left):,} rows are in no shard ('{column}' is -1) and are left out: {some(left)}.")
    # The reference notebook's split: scikit-learn's KFold(k, shuffle=True, random_state=seed).
    fold_of = np.empty(len(numbers), "int64")
    for fold, chosen in enumerate(np.array_split(np.random.RandomState(seed).permutation(len(numbers)), k)):
        fold_of[chosen] = fold
    return take(table, used), fold_of[positions]


def deal(counts: np.ndarray, k: int, seed: int) -> np.ndarray:
    """A fold for each row of `counts`, which says how much of each thing a group holds.

    Minimises the chi-square distance from even folds, so a rare class weighs more than a row.
    """
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(counts))
    counts = np.ascontiguousarray(counts[order], dtype="int32")
    whole_rows = counts.view(f"V{counts.itemsize * counts.shape[1]}").ravel()
    _, first, kind_of, copies = np.unique_all(whole_rows)
    kinds = counts[first] / np.sqrt(np.maximum(counts.sum(axis=0), 1))

    # Groups with equal counts are interchangeable, so only how many of each kind a fold holds is searched.
    held = np.tile(copies // k, (k, 1))
    totals = held @ kinds
    weight = np.linalg.norm(kinds, axis=1) * rng.uniform(0.8, 1.2, len(kinds))
    for kind in np.argsort(-weight, kind="stable"):
        for _ in range(copies[kind] % k):
            fold = np.argmin((totals @ kinds[kind]).round(9))
            held[fold, kind] += 1
            totals[fold] += kinds[kind]
    for _ in range(_ROUNDS):
        if not sum(_exchange(held, kinds, a, b, rng) for a, b in combinations(range(k), 2)):
            break

    folds = np.empty(len(counts), "int64")
    fold_of_each_kind = np.tile(np.arange(k), len(kinds))
    folds[order[np.argsort(kind_of, kind="stable")]] = np.repeat(fold_of_each_kind, held.T.ravel())
    return folds


def _exchange(held: np.ndarray, kinds: np.ndarray, a: int, b: int, rng: np.random.Generator) -> bool:
    """Make the best move or swap between two folds, if there is one that helps."""
    offers = [rng.permutation(np.flatnonzero(held[fold]))[:_CANDIDATES] for fold in (a, b)]
    nothing = np.zeros((1, kinds.shape[1]))
    give, get = (np.vstack([kinds[offer], nothing]) for offer in offers)
    gap = (held[b] - held[a]) @ kinds
    change = ((give + gap) * give).sum(axis=1)[:, None] + ((get - gap) * get).sum(axis=1) - 2 * give @ get.T
    # Rounded, so that the last bits of another machine's arithmetic do not break ties differently.
    best = np.unravel_index(np.argmin(change.round(10)), change.shape)
    if change[best] > -1e-9:
        return False
    for offer, choice, source, destination in zip(offers, best, (a, b), (b, a), strict=True):
        if choice < len(offer):
            held[source, offer[choice]] -= 1
            held[destination, offer[choice]] += 1
    return True
