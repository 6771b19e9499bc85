"""Dealing groups into folds so that every count is as even as it can be."""

from itertools import combinations

import numpy as np

_CANDIDATES = 400
_ROUNDS = 200


def deal(counts: np.ndarray, k: int, seed: int) -> np.ndarray:
    """A fold for each row of `counts`, which says how much of each thing a group holds.

    Minimises the chi-square distance from even folds, so a rare class weighs more than a row.
    """
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(counts))
    counts = np.ascontiguousarray(counts[order], dtype="int32")
    whole_rows = counts.view(f"V{counts.itemsize * counts.shape[1]}").ravel()
    _, first, kind_of, copies = np.unique(
        whole_rows, return_index=True, return_inverse=True, return_counts=True
    )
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
    folds[order[np.argsort(kind_of, kind="stable")]] = np.repeat(
        np.tile(np.arange(k), len(kinds)), held.T.ravel()
    )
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
