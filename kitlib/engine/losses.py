"""The loss of a batch. It takes JAX arrays inside the step, and NumPy arrays for validation."""

from collections.abc import Mapping, Sequence

from kitlib._functions import calling, mistake
from kitlib.config.blueprint import Head
from kitlib.tasks.kinds import Array


def whole_loss(heads: Sequence[Head], targets: Sequence[Mapping[str, Array]], logits: Array) -> Array:
    total = 0.0
    for head, target in zip(heads, targets, strict=True):
        own = logits[:, : head.task.outputs]
        logits = logits[:, head.task.outputs :]
        total += mean_loss(head, target["labels"], own, target["weights"])
    return total


def mean_loss(head: Head, labels: Array, logits: Array, weights: Array) -> Array:
    task = head.task
    labels = task.smoothed(labels, head.label_smoothing)
    if not callable(head.loss):
        return (task.losses(task.loss_named(head.loss), labels, logits, head.focal_gamma) * weights).mean()
    with calling("loss"):
        losses = head.loss(labels, task.activate(logits))
    if getattr(losses, "shape", None) not in (labels.shape[:1], labels.shape, (len(labels), 1)):
        raise mistake(
            "loss",
            f"function must return one loss per example, of shape {labels.shape[:1]}, but gave shape "
            f"{getattr(losses, 'shape', ())}. Leave the mean to the kit",
        )
    return (losses.reshape(len(labels), -1) * weights).mean()
