"""Each function returns a matplotlib Figure: end a notebook cell with it, or call its `savefig`."""

from kitlib.plots.scores import correlation, fold_scores, mistakes, roc, weights

__all__ = ["correlation", "fold_scores", "mistakes", "roc", "weights"]
