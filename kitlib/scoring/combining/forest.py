"""Boosted trees as plain arrays, which predict the same under any scikit-learn and hold no code."""

from typing import Any, NamedTuple

import numpy as np
from numpy.lib.recfunctions import repack_fields

_STEPS_AT_ONCE = 2**16
_FIELDS = ("feature_idx", "num_threshold", "missing_go_to_left", "is_leaf", "is_categorical", "value")


class Forest(NamedTuple):
    nodes: np.ndarray  # Of all the trees, with `_FIELDS`.
    children: np.ndarray  # [node, left or right]. A leaf is its own child.
    left_categories: np.ndarray  # [node, byte]: a bit for each category that goes left.
    roots: np.ndarray  # [round, output]
    baseline: np.ndarray
    order: np.ndarray  # The columns as the trees number them, with the categorical ones first.
    categories: np.ndarray  # Of each of those, sorted and padded with NaN.
    classes: np.ndarray  # Empty for amounts.

    @classmethod
    def of(cls, model: Any) -> "Forest":
        """From a fitted `HistGradientBoostingClassifier` or `Regressor`."""
        trees = [tree for one_round in model._predictors for tree in one_round]
        sizes = [len(tree.nodes) for tree in trees]
        roots, nodes = np.cumsum([0, *sizes[:-1]]), np.concatenate([tree.nodes for tree in trees])
        children = np.column_stack([nodes["left"], nodes["right"]]) + roots.repeat(sizes)[:, None]
        children = np.where(nodes["is_leaf"][:, None], np.arange(len(nodes))[:, None], children)
        bits = np.zeros((len(nodes), 8), "<u4")
        for root, tree in zip(roots, trees, strict=True):
            splits = np.flatnonzero(tree.nodes["is_categorical"])
            bits[root + splits] = tree.raw_left_cat_bitsets[tree.nodes["bitset_idx"][splits]]
        categorical = np.zeros(model.n_features_in_, bool)
        if model.is_categorical_ is not None:
            categorical = model.is_categorical_
        categories = np.full((categorical.sum(), 256), np.nan)
        for number, row in enumerate(categories):
            known = model._preprocessor.named_transformers_["encoder"].categories_[number]
            row[: len(known)] = known
        return cls(
            repack_fields(nodes[list(_FIELDS)]),
            children,
            bits.view("uint8"),
            roots.reshape(len(model._predictors), -1),
            np.ravel(model._baseline_prediction),
            np.argsort(~categorical, kind="stable"),
            categories,
            getattr(model, "classes_", np.empty(0, int)),
        )

    def raw(self, x: np.ndarray) -> np.ndarray:
        """[row, output], before any sigmoid or softmax. An unseen category counts as missing."""
        x = np.ascontiguousarray(x[:, self.order])
        for column, known in zip(x.T, self.categories, strict=False):
            codes = known.searchsorted(column).clip(max=255)
            column[:] = np.where(known[codes] == column, codes, np.nan)
        step = max(_STEPS_AT_ONCE // self.roots.size, 1)
        fields = [np.ascontiguousarray(self.nodes[name]) for name in _FIELDS]
        return self.baseline + np.vstack(
            [self._sums(x[at : at + step], *fields) for at in range(0, len(x), step)]
        )

    def _sums(self, x: np.ndarray, *fields: np.ndarray) -> np.ndarray:
        feature, threshold, missing_left, leaf, categorical, value = fields
        at, starts = np.tile(self.roots.ravel(), (len(x), 1)), np.arange(len(x))[:, None] * x.shape[1]
        while not leaf[at].all():
            cells = x.ravel()[starts + feature[at]]
            left, missing = cells <= threshold[at], np.isnan(cells)
            if len(self.categories):
                coded = categorical[at].astype(bool) & ~missing
                codes = cells[coded].astype(int)
                left[coded] = self.left_categories[at[coded], codes // 8] >> codes % 8 & 1
            left[missing] = missing_left[at[missing]]
            at = self.children.ravel()[2 * at + ~left]
        return value[at].reshape(len(x), *self.roots.shape).sum(axis=1)
