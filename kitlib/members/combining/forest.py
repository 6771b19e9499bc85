"""Boosted trees as plain arrays, which hold no code and predict the same on any machine."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_STEPS_AT_ONCE = 2**16
NODE = np.dtype(
    [
        ("feature_idx", "<i8"),
        ("num_threshold", "<f8"),
        ("missing_go_to_left", "u1"),
        ("is_leaf", "u1"),
        ("is_categorical", "u1"),
        ("value", "<f8"),
    ]
)


class Forest(NamedTuple):
    nodes: np.ndarray  # Of all the trees, as `NODE`.
    children: np.ndarray  # [node, left or right]. A leaf is its own child.
    left_categories: np.ndarray  # [node, byte]: a bit for each category that goes left.
    roots: np.ndarray  # [round, output]
    baseline: np.ndarray
    order: np.ndarray  # The columns as the trees number them, with the categorical ones first.
    categories: np.ndarray  # Of each of those, sorted and padded with NaN.
    classes: np.ndarray  # Empty for amounts.

    def raw(self, x: np.ndarray) -> np.ndarray:
        """[row, output], before any sigmoid or softmax. An unseen category counts as missing."""
        x = np.ascontiguousarray(x[:, self.order])
        for column, known in zip(x.T, self.categories, strict=False):
            codes = known.searchsorted(column).clip(max=255)
            column[:] = np.where(known[codes] == column, codes, np.nan)
        step = max(_STEPS_AT_ONCE // self.roots.size, 1)
        fields = [np.ascontiguousarray(self.nodes[name]) for name in NODE.names or ()]
        sums = [self._sums(x[start : start + step], *fields) for start in range(0, len(x), step)]
        return self.baseline + np.vstack(sums)

    def _sums(self, x: np.ndarray, *fields: np.ndarray) -> np.ndarray:
        """All rows walk down all trees at once."""
        feature, threshold, missing_left, is_leaf, is_categorical, value = fields
        at = np.tile(self.roots.ravel(), (len(x), 1))
        row_starts = np.arange(len(x))[:, None] * x.shape[1]
        while not is_leaf[at].all():
            cells = x.ravel()[row_starts + feature[at]]
            goes_left = cells <= threshold[at]
            missing = np.isnan(cells)
            if len(self.categories):
                coded = is_categorical[at].astype(bool) & ~missing
                codes = cells[coded].astype(int)
                goes_left[coded] = self.left_categories[at[coded], codes // 8] >> codes % 8 & 1
            goes_left[missing] = missing_left[at[missing]]
            at = self.children.ravel()[2 * at + ~goes_left]
        return value[at].reshape(len(x), *self.roots.shape).sum(axis=1)


@dataclass(frozen=True)
class ForestModel:
    """A forest that answers as a scikit-learn model does."""

    forest: Forest
    logarithmic: bool = False  # Whether the trees add up to the logarithm of an amount.

    @property
    def classes_(self) -> np.ndarray:
        return self.forest.classes

    def predict(self, x: np.ndarray) -> np.ndarray:
        raw = self.forest.raw(x)[:, 0]
        return np.exp(raw) if self.logarithmic else raw

    def predict_proba(self, x: np.ndarray) -> np.ndarray:
        from scipy.special import softmax

        raw = self.forest.raw(x)
        if len(self.classes_) == 2:
            raw = np.hstack([np.zeros_like(raw), raw])
        return softmax(raw, axis=1)
