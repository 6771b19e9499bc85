"""All that is needed to build a run's model and steps again, without its data."""

from dataclasses import asdict, dataclass
from typing import Any

from kitlib.training.config import Config
from kitlib.training.targets import Targets


@dataclass(frozen=True)
class Blueprint:
    config: Config
    targets: Targets
    metadata_sizes: dict[str, int]
    architecture: str | None = None  # Keras's JSON for a backbone of the user's own.

    def to_dict(self) -> dict[str, Any]:
        return {
            "config": self.config.to_dict(),
            "targets": {**asdict(self.targets), "classes": list(self.targets.classes)},
            "metadata_sizes": self.metadata_sizes,
            "architecture": self.architecture,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Blueprint":
        targets = Targets(**{**stored["targets"], "classes": tuple(stored["targets"]["classes"])})
        return cls(Config(**stored["config"]), targets, stored["metadata_sizes"], stored["architecture"])
