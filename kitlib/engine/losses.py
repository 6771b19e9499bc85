"""The loss of a batch. It takes JAX arrays inside the step, and NumPy arrays for validation."""

from collections.abc import Mapping

from kitlib._functions import calling, mistake
from kitlib.config.blueprint import Blueprint
from kitlib.config.recipe import Config
from kitlib.tasks.kinds import Array, Multiclass, Task


def mean_loss(config: Config, task: Task, labels: Array, logits: Array, weights: Array) -> Array:
    labels = task.smoothed(labels, config.label_smoothing)
    if not callable(config.loss):
        return (
            task.losses(task.loss_named(config.loss), labels, logits, config.focal_gamma) * weights
        ).mean()
    with calling("loss"):
        losses = config.loss(labels, task.activate(logits))
    if getattr(losses, "shape", None) not in (labels.shape[:1], labels.shape, (len(labels), 1)):
        raise mistake(
            "loss",
            f"function must return one loss per example, of shape {labels.shape[:1]}, but gave shape "
            f"{getattr(losses, 'shape', ())}. Leave the mean to the kit",
        )
    return (losses.reshape(len(labels), -1) * weights).mean()


def auxiliary_loss(
    blueprint: Blueprint, labels: Mapping[str, Array], logits: Array, whole: Mapping[str, Array] | None = None
) -> Array:
    """Each head's weight times its mean loss over the rows whose value is known.

    A micro-batch is given the labels of the `whole` batch too, so that the mean over the passes is that.
    """
    total, start = 0.0, 0
    for name, classes in blueprint.auxiliary_sizes.items():
        own, start = logits[:, start : start + (classes or 1)], start + (classes or 1)
        wanted, known = labels[name][:, :-1], labels[name][:, -1:]
        if classes:  # Unknown rows are all zero, and so add nothing.
            losses = Multiclass(()).losses("cross_entropy", wanted, own, 0)
        else:
            losses = known * (own - wanted / known.clip(min=1e-6)) ** 2
        all_known = (whole or labels)[name][:, -1]
        count = all_known.sum().clip(min=1) * (len(known) / len(all_known))
        total += (blueprint.config.aux_targets or {})[name] * losses.sum() / count
    return total
