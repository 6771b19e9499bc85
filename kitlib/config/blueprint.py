"""All that is needed to build a run's model and steps again, without its data."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

from kitlib.config.recipe import Config
from kitlib.tasks.kinds import TASKS, Task

GRAPH_FORMAT = "kitlib.graph"


def is_graph(architecture: str | None) -> bool:
    """Whether it is that of a network from PyTorch, and not Keras's own JSON."""
    return str(architecture).startswith(f'{{"format": "{GRAPH_FORMAT}"')


@dataclass(frozen=True)
class Blueprint:
    config: Config
    task: Task
    metadata_sizes: dict[str, int]
    architecture: str | None = None  # Of a backbone that its name does not describe.
    auxiliary_sizes: dict[str, int] = field(default_factory=dict)  # Each head's classes, or 0 for a number.

    def to_dict(self) -> dict[str, Any]:
        return {
            "config": self.config.to_dict(),
            "targets": {"task": self.task.name, **asdict(self.task), "classes": list(self.task.classes)},
            "metadata_sizes": self.metadata_sizes,
            "architecture": self.architecture,
            "auxiliary_sizes": self.auxiliary_sizes,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any], **more: Any) -> Self:
        targets = {**stored["targets"], "classes": tuple(stored["targets"]["classes"])}
        task = TASKS[targets.pop("task")](**targets)
        return cls(
            Config(**stored["config"]),
            task,
            stored["metadata_sizes"],
            stored["architecture"],
            stored.get("auxiliary_sizes", {}),
            **more,
        )
