"""Folds that are grouped, stratified and balanced, and the checks that come before any training."""

import dataclasses
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import sparse

from kitlib._arguments import whole_number
from kitlib._errors import KitError, in_python, setting, some, warn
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

_FOLDS = 5
_SEED = 42
_CANDIDATES = 400
_ROUNDS = 200
_BANDS = 10
# Beyond either, the search of `deal` takes too much time and memory.
_SEARCHED_CLASSES = 1024
_SEARCHED_CELLS = 50_000_000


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

    Rows and groups are spread evenly too. A regression is spread by the tenths of each target.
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
    k = whole_number("k", k, 2, limits.MAX_FOLDS)
    seed = whole_number("seed", seed, 0, 2**32 - 1)
    strata = strata_of(table)
    if FOLD in table.frame and not replace:
        folds = fold_numbers(table)
        count = len(np.unique(folds[folds >= 0]))
        parts_duplicates = duplicates is not None and spans_folds(_units(table, duplicates), folds)
        if k not in (_FOLDS, count) or seed != _SEED or parts_duplicates or shards is not None:
            asked = in_python("`k`, `seed`, `duplicates` or `shards`", setting("folds", k))
            remedy = in_python("Pass replace=True to make new folds, or leave those out.", "Drop either.")
            raise KitError(
                f"The table's own 'fold' column, with {count} folds, does not follow {asked}. {remedy}"
            )
        if k != count:
            warn(f"The table's own 'fold' column, with {count} folds, is used as it is.")
    elif shards is not None:
        if duplicates is not None:
            raise KitError("Whole shards fix the folds, so duplicates cannot change them. Pass only one.")
        table, folds = _deal_shards(table, shards, k, seed)
        strata = strata_of(table)
    else:
        folds = _deal_groups(table, strata, _units(table, duplicates), k, seed)
    _check_classes(table, strata, folds)
    return dataclasses.replace(table, frame=table.frame.assign(**{FOLD: folds}))


def check_folds(table: Table) -> None:
    """Raise unless every fold can be trained for and scored honestly."""
    check_table(table)
    strata = strata_of(table)
    folds = fold_numbers(table)
    _check_classes(table, strata, folds)
    pairs = pd.DataFrame({"group": group_keys(table), FOLD: folds}).drop_duplicates()
    shared = pairs[pairs["group"].duplicated(keep=False)].groupby("group")[FOLD]
    if shared.ngroups:
        examples = some(f"{group} (folds {some(sorted(its_folds))})" for group, its_folds in shared)
        raise KitError(
            f"{shared.ngroups:,} groups of '{table.group}' are in more than one fold, so validation would "
            f"see groups that were trained on: {examples}. Put each in one fold, or {_new_folds()}."
        )


def _new_folds() -> str:
    return in_python("call make_folds(table, replace=True)", "remove the table's 'fold' column")


def _count(k: object = ...) -> str:
    return setting(in_python("k", "folds"), k)


def spans_folds(units: np.ndarray, folds: np.ndarray) -> bool:
    """Whether any set of rows that should stay together lies in several folds."""
    return bool(pd.Series(folds).groupby(units).nunique().max() > 1)


def strata_of(table: Table) -> sparse.csr_array:
    """A sparse [row, stratum] of what to spread: classes, labels, grades, or bands of a target."""
    check_cases(table)
    check_class_count(table)
    rows = np.arange(len(table))
    width = len(table.classes)
    if table.task == "ordinal" or (table.task == "multiclass" and isinstance(table.target, str)):
        labels = class_numbers(table)
        columns = labels
    elif table.task == "regression":
        labels = label_matrix(table)
        ranks = pd.DataFrame(labels).rank(method="min").to_numpy("int64") - 1
        bands = ranks * _BANDS // len(table)
        rows = rows.repeat(width)
        columns = (bands + _BANDS * np.arange(width)).ravel()
        width *= _BANDS
    else:
        labels = hard_labels(table)
        rows, columns = np.nonzero(labels)
        width = labels.shape[1]
    if (labels == labels[0]).all():
        raise KitError(
            f"Every row has the same label in {table.target!r}, and a single class can be neither learnt nor "
            f"scored. Check {setting('target')} and {setting('positive')}. Shares count as the label that "
            f"they are nearest to: if they are amounts, pass {setting('task', 'regression')}."
        )
    return sparse.csr_array((np.ones(len(rows), "int32"), (rows, columns)), shape=(len(table), width))


def _check_classes(table: Table, strata: sparse.csr_array, folds: np.ndarray) -> None:
    numbers = np.unique(folds[folds >= 0])
    if len(numbers) == 0 or len(np.unique(folds)) == 1:
        raise KitError(
            f"Every row is in fold {folds[0]}, which leaves nothing to "
            f"{'train' if len(numbers) else 'validate'} on. To get new folds, {_new_folds()}."
        )
    if table.case is not None:
        cases, first_rows = case_numbers(table)
        strays = folds != folds[first_rows[cases]]
        split = table.frame[table.case][strays].unique()
        if len(split):
            raise KitError(
                f"Cases of '{table.case}' are in more than one fold: {some(split)}. Put each in one fold, or "
                f"{_new_folds()}."
            )
    if table.task == "binary":
        positive = strata.sum(axis=1) > 0
        for name, rows in (("positives", positive), ("negatives", ~positive)):
            lacking = np.setdiff1d(numbers, folds[rows])
            if len(lacking):
                raise KitError(
                    f"Fold {some(lacking)} has no {name}, so it cannot be scored. "
                    f"Use fewer folds, or {_new_folds()}."
                )


def _units(table: Table, duplicates: pd.DataFrame | None) -> np.ndarray:
    """Number the sets of rows that stay together, in the order of their first ids and not of the rows."""
    ids = bare_ids(table.ids)
    units = pd.factorize(group_keys(table))[0]
    if duplicates is not None:
        if not isinstance(duplicates, pd.DataFrame) or duplicates.shape[1] < 2:
            raise KitError("`duplicates` must be a DataFrame that starts with two columns of ids.")
        index = pd.Index(ids)
        sides = [bare_ids(map(str, duplicates.iloc[:, side])) for side in (0, 1)]
        rows = np.array([index.get_indexer(side) for side in sides])
        sets = duplicates.reindex(columns=["set_a", "set_b"]).to_numpy(object).T
        rows[sets == "test"] = -1  # A test image may have the name of another image in this table.
        # An audit names the set of each id, and may have found copies in other sets alone.
        if rows.size and (rows < 0).all() and "set_a" not in duplicates:
            raise KitError(
                "No id in `duplicates` is in this table. Spell them as its ids, or leave them out."
            )
        # Ids from outside the table are nodes too: two copies of one test image are copies of each other.
        paired_ids = duplicates.iloc[:, :2].to_numpy().T.ravel()
        outside = pd.factorize(paired_ids)[0].reshape(rows.shape)
        ends = np.where(rows >= 0, units[rows], len(ids) + outside)
        units = linked(ends[0], ends[1], len(ids) + rows.size)[units]
    order = np.argsort(ids, kind="stable")
    return pd.factorize(units[order])[0][np.argsort(order)]


def _deal_groups(table: Table, strata: sparse.csr_array, units: np.ndarray, k: int, seed: int) -> np.ndarray:
    sizes = np.bincount(units)
    if len(sizes) < k:
        raise KitError(f"{_count(k)} needs {k} groups, and the table has {len(sizes)}. Lower it.")
    rows_of_unit = sparse.csr_array((np.ones(len(units), "int32"), (units, np.arange(len(units)))))
    per_class = rows_of_unit @ strata
    if table.task != "binary":
        rare = np.flatnonzero((per_class > 0).sum(axis=0) < k)
        if len(rare) and table.task != "regression":
            names = some(table.classes[position] for position in rare)
            warn(
                f"Fewer than {k} groups have {names}, so some folds have none. "
                f"Merge rare classes, or lower {_count(k)}."
            )
        if strata.shape[1] > _SEARCHED_CLASSES or len(sizes) * strata.shape[1] > _SEARCHED_CELLS:
            return _deal_in_turn(per_class, sizes, k, seed)[units]
        counts = np.column_stack([per_class.toarray(), sizes, np.ones_like(sizes)])
        return deal(counts, k, seed)[units]

    positives = per_class.toarray()[:, 0]
    groups_with = {"positives": positives > 0, "negatives": positives < sizes}
    for name, groups in groups_with.items():
        if groups.sum() < k:
            raise KitError(
                f"Only {groups.sum()} groups have {name}, so with {_count(k)} there would be a fold with no "
                f"{name}. Lower it, or add data."
            )
    counts = np.column_stack([positives, sizes - positives, sizes, np.ones_like(sizes)])
    folds = deal(counts, k, seed)
    if any(len(np.unique(folds[groups])) < k for groups in groups_with.values()):
        _cover(folds, groups_with["positives"], groups_with["negatives"], sizes, k)
    return folds[units]


def _deal_in_turn(per_class: sparse.csr_array, sizes: np.ndarray, k: int, seed: int) -> np.ndarray:
    """For very many classes: each group, largest first, goes to the fold that has least of its classes."""
    totals = np.maximum(per_class.sum(axis=0), 1)
    held = np.zeros((k, len(totals)))
    rows = np.zeros(k)
    folds = np.empty(len(sizes), "int64")
    order = np.random.default_rng(seed).permutation(len(sizes))
    for group in order[np.argsort(-sizes[order], kind="stable")]:
        own = slice(*per_class.indptr[group : group + 2])
        classes = per_class.indices[own]
        counts = per_class.data[own]
        crowding = (held[:, classes] @ (counts / totals[classes])).round(9)
        fold = np.lexsort((rows, crowding))[0]  # In a tie, the fold with the fewest rows.
        folds[group] = fold
        held[fold, classes] += counts
        rows[fold] += sizes[group]
    return folds


def _cover(folds: np.ndarray, positive: np.ndarray, negative: np.ndarray, sizes: np.ndarray, k: int) -> None:
    """With few and uneven groups, the most even folds can lack a class. Give every fold both."""
    by_size = np.argsort(sizes, kind="stable")
    mixed = by_size[(positive & negative)[by_size]][:k]
    folds[mixed] = np.arange(len(mixed))
    for pure in (~negative, ~positive):
        smallest = by_size[pure[by_size]][: k - len(mixed)]
        folds[smallest] = np.arange(len(mixed), k)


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
    shuffled = np.random.RandomState(seed).permutation(len(numbers))
    for fold, chosen in enumerate(np.array_split(shuffled, k)):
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
        improved = [_exchange(held, kinds, a, b, rng) for a, b in combinations(range(k), 2)]
        if not any(improved):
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
    of_giving = ((give + gap) * give).sum(axis=1)
    of_getting = ((get - gap) * get).sum(axis=1)
    change = of_giving[:, None] + of_getting - 2 * give @ get.T
    # Rounded, so that the last bits of another machine's arithmetic do not break ties differently.
    best = np.unravel_index(np.argmin(change.round(10)), change.shape)
    if change[best] > -1e-9:
        return False
    for offer, choice, source, destination in zip(offers, best, (a, b), (b, a), strict=True):
        if choice < len(offer):
            held[source, offer[choice]] -= 1
            held[destination, offer[choice]] += 1
    return True
