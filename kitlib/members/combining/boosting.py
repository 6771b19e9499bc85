"""Gradient boosting on histograms, for a stack.

It follows scikit-learn's `HistGradientBoosting`, whose trees are private and differ between its versions.
A saved stack has to predict the same wherever it is loaded, so the kit grows trees that it can store.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kitlib._arguments import real_number, whole_number
from kitlib.hardware.clock import keep_time
from kitlib.members.combining.forest import NODE, Forest

_MOST_BINS, _FEWEST_BINS = 255, 32
_ROWS_IN_A_BIN = 20
_LEAST_CURVATURE = 1e-3  # Of a leaf's rows together. Below it, the leaf's value would be wild.
_CATEGORY_DAMPING = 10  # So that a rare category does not sort to either end by chance.
DEEPEST = 8


@dataclass(frozen=True)
class Boosting:
    """The settings have scikit-learn's names and meanings."""

    max_iter: int
    learning_rate: float
    max_depth: int
    l2_regularization: float
    max_features: float
    random_state: int
    min_samples_leaf: int = 20

    def __post_init__(self) -> None:
        for name in ("max_iter", "max_depth", "min_samples_leaf"):
            whole_number(name, getattr(self, name), 1)
        whole_number("random_state", self.random_state, 0)
        real_number("learning_rate", self.learning_rate, "(0, inf)")
        real_number("l2_regularization", self.l2_regularization, "[0, inf)")
        real_number("max_features", self.max_features, "(0, 1]")

    def fit(
        self,
        x: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray,
        *,
        classify: bool,
        categories: int,
        rising: int,
    ) -> Forest:
        """The last `categories` columns hold codes. A higher value in the first `rising` never lowers it."""
        from scipy.special import expit, softmax

        classes = np.unique(y) if classify else np.empty(0, int)
        if classify:
            targets = (y == classes[:, None]).astype(float)[1 if len(classes) == 2 else 0 :]
        else:
            targets = y[None].astype(float)
        means = np.average(targets, axis=1, weights=weights)
        baseline = np.log(means / (1 - means if len(classes) == 2 else 1)) if classify else means

        most = np.clip(len(x) // (_ROWS_IN_A_BIN * len(targets)), _FEWEST_BINS, _MOST_BINS)
        bins = _Bins(x, categories, rising, int(most))
        random = np.random.default_rng(self.random_state)
        raw = np.repeat(baseline[:, None], len(y), axis=1)  # [output, row]
        rounds = []
        for _ in range(self.max_iter):
            keep_time("the stack")
            pred = (expit(raw) if len(classes) == 2 else softmax(raw, axis=0)) if classify else raw
            curvature = pred * (1 - pred) if classify else np.ones_like(raw)
            levels, values, leaves = self._grow(bins, weights * (pred - targets), weights * curvature, random)
            raw = raw + values[leaves]
            rounds.append(bins.trees(levels, values))
        return bins.forest(rounds, baseline, classes)

    def _grow(
        self, bins: "_Bins", slopes: np.ndarray, curvatures: np.ndarray, random: np.random.Generator
    ) -> tuple[list["_Level"], np.ndarray, np.ndarray]:
        """A tree for each output, a level at a time. Gives the levels, the leaves' values, and each row's."""
        outputs, rows = slopes.shape
        at = np.repeat(np.arange(outputs)[:, None], rows, axis=1)  # Each row's node in each tree.
        bounds = np.tile([[-np.inf], [np.inf]], outputs)  # Of each node's value.
        columns = len(bins.codes)
        levels = []
        for _ in range(self.max_depth):
            drawn = random.permutation(columns)[: int(np.ceil(self.max_features * columns))]
            level, bounds, values = self._split(bins, drawn, at, slopes, curvatures, bounds)
            levels.append(level)
            codes = bins.codes.ravel()[level.column[at] * rows + np.arange(rows)]
            at = 2 * at + ~level.goes_left[at, codes]
        return levels, self.learning_rate * values, at

    def _split(
        self,
        bins: "_Bins",
        columns: np.ndarray,
        at: np.ndarray,
        slopes: np.ndarray,
        curvatures: np.ndarray,
        bounds: np.ndarray,
    ) -> tuple["_Level", np.ndarray, np.ndarray]:
        """Each node's best split, and its children's bounds and values. One with none sends all rows left."""
        nodes = np.arange(bounds.shape[1])
        ways = [way for column in columns for way in bins.ways(column, at, slopes, curvatures, len(nodes))]
        # [slope, curvature or count; node; way and cut]
        left = np.stack([way.sums for way in ways], axis=2).cumsum(axis=3).reshape(3, len(nodes), -1)
        whole = left[:, :, bins.count - 1 : bins.count]
        right = whole - left

        def value_and_loss(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            damped = sums[1] + self.l2_regularization + 1e-15
            value = np.clip(-sums[0] / damped, bounds[0][:, None], bounds[1][:, None])
            return value, value * sums[0]

        own_value, own_loss = value_and_loss(whole)
        left_value, left_loss = value_and_loss(left)
        right_value, right_loss = value_and_loss(right)
        must_rise = np.repeat([way.column < bins.rising for way in ways], bins.count)
        allowed = np.minimum(left[2], right[2]) >= self.min_samples_leaf
        allowed &= np.minimum(left[1], right[1]) >= _LEAST_CURVATURE
        allowed &= ~must_rise | (left_value <= right_value)
        gains = np.where(allowed, own_loss - left_loss - right_loss, 0)
        best = gains.argmax(axis=1)
        splits = gains[nodes, best] > 1e-12

        chosen, cut = np.divmod(best, bins.count)
        goes_left = np.stack([way.places for way in ways])[chosen, nodes] <= cut[:, None]
        # Where training had no gap, one goes with most of the rows.
        has_gaps = np.stack([way.gaps for way in ways])[chosen, nodes] > 0
        goes_left[~has_gaps, -1] = (left[2] > right[2])[nodes, best][~has_gaps]
        goes_left[~splits] = True
        level = _Level(np.array([way.column for way in ways])[chosen], goes_left)

        values = np.where(splits, [left_value[nodes, best], right_value[nodes, best]], own_value[:, 0])
        rises = np.flatnonzero(splits & must_rise[best])
        bounds = bounds.repeat(2, axis=1)
        bounds[1, 2 * rises] = bounds[0, 2 * rises + 1] = values[:, rises].mean(axis=0)
        return level, bounds, values.T.ravel()


class _Level(NamedTuple):
    column: np.ndarray  # [node]
    goes_left: np.ndarray  # [node, bin]


class _Way(NamedTuple):
    """An order of a column's bins. A split sends the first few of them left."""

    column: int
    places: np.ndarray  # [node, bin]: where each bin stands in the order.
    sums: np.ndarray  # [slope, curvature or count; node; place]
    gaps: np.ndarray  # [node]: the rows that lack a value.


class _Bins:
    """The matrix, with each value as the number of its bin. The last bin is for gaps."""

    def __init__(self, x: np.ndarray, categories: int, rising: int, most: int) -> None:
        self.rising = rising
        self._numbers = x.shape[1] - categories
        edges = [_edges(column, most) for column in x.T[: self._numbers]]
        codes = np.array([*map(np.searchsorted, edges, x.T), *np.nan_to_num(x.T[self._numbers :])])
        self.count = int(codes.max()) + 2
        self.codes = np.where(np.isnan(x.T), self.count - 1, codes).astype(np.uint8, order="C")
        self._upper_edges = np.full((x.shape[1], self.count), np.inf)
        for column, own in enumerate(edges):
            self._upper_edges[column, : len(own)] = own

    def ways(
        self, column: int, at: np.ndarray, slopes: np.ndarray, curvatures: np.ndarray, nodes: int
    ) -> list[_Way]:
        """Categories go by their mean slope. Numbers go by size, with their gaps last or first."""
        cells = (at * self.count + self.codes[column]).ravel()
        parts = (slopes.ravel(), curvatures.ravel(), None)
        sums = np.array([np.bincount(cells, part, nodes * self.count) for part in parts])
        sums = sums.reshape(3, nodes, self.count)
        gaps = sums[2, :, -1]
        if column >= self._numbers:
            order = np.argsort(sums[0] / (sums[1] + _CATEGORY_DAMPING), axis=1, kind="stable")
            return [_Way(column, order.argsort(axis=1), np.take_along_axis(sums, order[None], 2), gaps)]
        places = np.broadcast_to(np.arange(self.count), (nodes, self.count))
        ways = [_Way(column, places, sums, gaps)]
        if gaps.any():
            ways.append(_Way(column, (places + 1) % self.count, np.roll(sums, 1, axis=2), gaps))
        return ways

    def trees(self, levels: list[_Level], values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One round's nodes, level by level, and the bits of the categories that go left at each."""
        columns, goes_left = map(np.concatenate, zip(*levels, strict=True))
        nodes = np.zeros(len(columns) + len(values), NODE)
        splits, leaves = nodes[: len(columns)], nodes[len(columns) :]
        splits["feature_idx"] = (columns - self._numbers) % len(self.codes)  # Categories come first there.
        splits["is_categorical"] = columns >= self._numbers
        splits["missing_go_to_left"] = goes_left[:, -1]
        last_left = goes_left[:, :-1].sum(axis=1) - 1
        splits["num_threshold"] = np.where(last_left < 0, -np.inf, self._upper_edges[columns, last_left])
        leaves["is_leaf"] = True
        leaves["value"] = values
        bits = np.zeros((len(nodes), 256), bool)
        bits[: len(columns), : self.count] = goes_left
        return nodes, np.packbits(bits, axis=1, bitorder="little")

    def forest(
        self, rounds: list[tuple[np.ndarray, np.ndarray]], baseline: np.ndarray, classes: np.ndarray
    ) -> Forest:
        nodes, bits = map(np.concatenate, zip(*rounds, strict=True))
        size, outputs = len(nodes) // len(rounds), len(baseline)
        numbers = np.arange(len(nodes))
        first_child = numbers + numbers % size + outputs
        children = np.where(nodes["is_leaf"], numbers, [first_child, first_child + 1]).T
        roots = numbers[::size, None] + np.arange(outputs)
        known = np.where(np.arange(256) < self.count - 1, np.arange(256), np.nan)
        categories = np.tile(known, (len(self.codes) - self._numbers, 1))
        order = np.roll(np.arange(len(self.codes)), -self._numbers)
        return Forest(
            nodes, np.ascontiguousarray(children), bits, roots, baseline, order, categories, classes
        )


def _edges(column: np.ndarray, most: int) -> np.ndarray:
    """Between bins of about as many rows each. An edge lies halfway between two values."""
    known = np.sort(column[~np.isnan(column)])
    values = np.unique(known)
    firsts = np.arange(1, len(values))
    if len(values) > most:
        firsts = np.setdiff1d(values.searchsorted(known[len(known) * np.arange(1, most) // most]), [0])
    return (values[firsts - 1] + values[firsts]) / 2
