"""Each function returns a matplotlib Figure: end a notebook cell with it, or call its `savefig`."""

from kitlib.plots.data import duplicates, folds, samples
from kitlib.plots.scores import correlation, fold_scores, mistakes, roc, weights
from kitlib.plots.training import augmentations, diagnosis, history, schedule

__all__ = [
    "augmentations",
    "correlation",
    "diagnosis",
    "duplicates",
    "fold_scores",
    "folds",
    "history",
    "mistakes",
    "roc",
    "samples",
    "schedule",
    "weights",
]
