"""Losses from logits. They take JAX arrays inside the step, and NumPy arrays for validation."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kitlib._errors import KitError
from kitlib.training.config import Config
from kitlib.training.targets import Targets

Array = Any


def probabilities(logits: Array, softmax: bool) -> Array:
    return logits.__array_namespace__().exp(_log_probabilities(logits, softmax))


def mean_loss(config: Config, softmax: bool, labels: Array, logits: Array, weights: Array) -> Array:
    """`weights` has a column for each sigmoid output, or one column for a softmax."""
    xp = logits.__array_namespace__()
    smoothing = config.label_smoothing
    labels = labels * (1 - smoothing) + smoothing / (labels.shape[1] if softmax else 2)
    if callable(config.loss):
        losses = config.loss(labels, probabilities(logits, softmax))
        if getattr(losses, "shape", None) not in (labels.shape[:1], labels.shape, (len(labels), 1)):
            raise KitError(
                f"Your loss function must return one loss per example, of shape {labels.shape[:1]}, "
                f"but gave shape {getattr(losses, 'shape', ())}. Leave the mean to the kit."
            )
        return (losses.reshape(len(labels), -1) * weights).mean()

    def surprise(label: Array, logit: Array) -> Array:
        log_p = _log_probabilities(logit, softmax)
        if config.loss == "focal":
            # The floor keeps the gradient finite for a gamma below 1.
            log_p = log_p * xp.maximum(-xp.expm1(log_p), 1e-12) ** config.focal_gamma
        return -label * log_p

    losses = surprise(labels, logits)
    losses = losses.sum(axis=1, keepdims=True) if softmax else losses + surprise(1 - labels, -logits)
    return (losses * weights).mean()


def _log_probabilities(logits: Array, softmax: bool) -> Array:
    xp = logits.__array_namespace__()
    if not softmax:
        return -xp.logaddexp(0, -logits)
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(axis=1, keepdims=True))


def loss_weights(config: Config, targets: Targets, labels: np.ndarray, epoch: np.ndarray) -> np.ndarray:
    """Each example's weights for `mean_loss`. "balanced" evens out the classes of the rows in `epoch`."""
    share = labels[epoch].mean(axis=0).clip(1e-9, 1 - 1e-9)
    if config.class_weights == "balanced":
        absent, present = 0.5 / (1 - share), 1 / ((len(share) if targets.softmax else 2) * share)
    else:
        absent, present = _named_weights(
            targets, config.class_weights if isinstance(config.class_weights, Mapping) else {}
        )
    if targets.softmax:
        return (labels @ present[:, None]).astype(np.float32)
    return (labels * present + (1 - labels) * absent).astype(np.float32)


def _named_weights(targets: Targets, named: Mapping[str, float]) -> tuple[np.ndarray, np.ndarray]:
    if targets.task == "binary":
        named = {targets.classes[int(name)] if name in ("0", "1") else name: w for name, w in named.items()}
    if unknown := [name for name in named if name not in targets.classes]:
        raise KitError(f"class_weights names {unknown}, but the classes are: {', '.join(targets.classes)}.")
    weights = np.array([named.get(name, 1.0) for name in targets.classes])
    return (weights[:1], weights[1:]) if targets.task == "binary" else (np.ones_like(weights), weights)
