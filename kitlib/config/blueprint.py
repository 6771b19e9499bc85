"""All that is needed to build a run's model and steps again, without its data."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from kitlib.config.config import Config
from kitlib.tasks.kinds import TASKS, Multiclass, Regression, Task

GRAPH_FORMAT = "kitlib.graph"
_LATER = ("auxiliary_sizes", "slots", "width", "head")  # Which format 1 lacks.


def is_graph(architecture: str | None) -> bool:
    """Whether it is that of a network from PyTorch, and not Keras's own JSON."""
    return str(architecture).startswith(f'{{"format": "{GRAPH_FORMAT}"')


@dataclass(frozen=True)
class Head:
    """Some of the model's outputs, and their loss."""

    task: Task
    share: float | None = None  # An auxiliary head's weight in the whole loss.
    loss: str | Callable[..., Any] = "cross_entropy"
    label_smoothing: float = 0.0
    focal_gamma: float = 0.0


@dataclass(frozen=True)
class Blueprint:
    config: Config
    task: Task
    metadata_sizes: dict[str, int]
    architecture: str | None = None  # Of a backbone that its name does not describe.
    auxiliary_sizes: dict[str, int] = field(default_factory=dict)  # Each head's classes, or 0 for a number.
    slots: list[str] = field(default_factory=list)  # With fuse="concat".
    width: int = 1  # The images of a training example.
    head: str | None = None  # The architecture of the user's own.

    @property
    def heads(self) -> list[Head]:
        """In the order of the model's outputs. The first is the one that is scored."""
        config = self.config
        heads = [Head(self.task, None, config.loss, config.label_smoothing, config.focal_gamma)]
        for name, classes in self.auxiliary_sizes.items():
            task = Multiclass(tuple(map(str, range(classes)))) if classes else Regression((name,))
            heads.append(Head(task, (config.aux_targets or {})[name]))
        return heads

    def to_dict(self) -> dict[str, Any]:
        return {
            "config": self.config.to_dict(),
            "targets": {"task": self.task.name, **asdict(self.task), "classes": list(self.task.classes)},
            "metadata_sizes": self.metadata_sizes,
            "architecture": self.architecture,
            **{name: getattr(self, name) for name in _LATER},
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any], **more: Any) -> Self:
        targets = {**stored["targets"], "classes": tuple(stored["targets"]["classes"])}
        task = TASKS[targets.pop("task")](**targets)
        more |= {name: stored[name] for name in _LATER if name in stored}
        return cls(Config(**stored["config"]), task, stored["metadata_sizes"], stored["architecture"], **more)
