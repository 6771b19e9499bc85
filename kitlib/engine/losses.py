"""The loss of a batch. It takes JAX arrays inside the step, and NumPy arrays for validation."""

from kitlib._errors import KitError
from kitlib.config.recipe import Config
from kitlib.tasks.kinds import Array, Task


def mean_loss(config: Config, task: Task, labels: Array, logits: Array, weights: Array) -> Array:
    labels = task.smoothed(labels, config.label_smoothing)
    if not callable(config.loss):
        return (task.losses(config.loss, labels, logits, config.focal_gamma) * weights).mean()
    losses = config.loss(labels, task.activate(logits))
    if getattr(losses, "shape", None) not in (labels.shape[:1], labels.shape, (len(labels), 1)):
        raise KitError(
            f"Your loss function must return one loss per example, of shape {labels.shape[:1]}, "
            f"but gave shape {getattr(losses, 'shape', ())}. Leave the mean to the kit."
        )
    return (losses.reshape(len(labels), -1) * weights).mean()
