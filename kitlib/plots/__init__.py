"""Each function returns a matplotlib Figure: end a notebook cell with it, or call its `savefig`."""

from kitlib.plots.data import duplicates, folds, samples
from kitlib.plots.scores import confusion, correlation, fold_scores, mistakes, predicted, roc, weights
from kitlib.plots.training import augmentations, backbone, diagnosis, gradcam, history, masks, schedule

__all__ = [name for name, value in list(globals().items()) if callable(value)]
