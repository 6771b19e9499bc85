"""All that is needed to build a run's model and steps again, without its data."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from kitlib.config.config import VERSION, Config, stored_config
from kitlib.tasks.kinds import TASKS, Multiclass, Regression, Task

GRAPH_FORMAT = "kitlib.graph"
_LATER = ("auxiliary_sizes", "slots", "width", "head", "fusion")  # The fields that format 1 lacks.


def is_graph(architecture: str | None) -> bool:
    """Whether the architecture is the graph of a network from PyTorch, and not Keras's own JSON."""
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
    architecture: str | None = None  # The backbone's layers, where its name does not describe them.
    auxiliary_sizes: dict[str, int] = field(default_factory=dict)  # Each head's classes, or 0 for a number.
    slots: list[str] = field(default_factory=list)  # The slots that have a fixed place in an example.
    width: int = 1  # The number of images in a training example.
    head: str | None = None  # The architecture of the user's own head.
    fusion: str | None = None  # And that of their own `fuse`.

    @property
    def heads(self) -> list[Head]:
        """The heads, in the order of the model's outputs. The first is the one that is scored."""
        config = self.config
        heads = [Head(self.task, None, config.loss, config.label_smoothing, config.focal_gamma)]
        for name, classes in self.auxiliary_sizes.items():
            task = Multiclass(tuple(map(str, range(classes)))) if classes else Regression((name,))
            heads.append(Head(task, (config.aux_targets or {})[name]))
        return heads

    def to_dict(self) -> dict[str, Any]:
        return {
            "config": self.config.to_dict(),
            "config_version": VERSION,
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
        config = stored_config(stored["config"], stored.get("config_version", 3))
        return cls(config, task, stored["metadata_sizes"], stored["architecture"], **more)
