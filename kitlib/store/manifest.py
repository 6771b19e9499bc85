"""What a run's run.json says of it."""

from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import pandas as pd

from kitlib._errors import KitError
from kitlib.config.blueprint import Blueprint, is_graph
from kitlib.config.config import passes_of
from kitlib.data.images.decoding import Preprocessing


@dataclass(frozen=True, kw_only=True)
class Manifest(Blueprint):
    global_batch: int
    precision: str
    folds: list[int]
    preprocessing: Preprocessing
    test_id: str | None
    test_case: str | None
    asked: list[int] | None  # The folds that the last call was limited to.
    start: dict[str, str] | None  # Checksums of local starting weights. None in formats 1 and 2.
    weights_digest: str | None  # What those formats had in their place.
    auto_length: bool  # Whether epochs="auto" chose its epochs.
    inherited_caveats: list[str]  # From the members that it starts from or is taught by, or its labels.
    stamps: list[str] = field(default_factory=list)  # Its folds' files carry one of these.
    other_metric: dict[str, int] = field(default_factory=dict)  # Each fold's epochs under an earlier metric.

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Taken once, before training can change anything that a function of the user's reads."""
        return self.config.to_dict()

    def to_dict(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in _OWN} | {"preprocessing": asdict(self.preprocessing)}
        return {**super().to_dict(), "config": self.settings, **own}

    @classmethod
    def parse(cls, stored: dict[str, Any]) -> "Manifest":
        own = {name: stored[name] for name in _OWN}
        return cls.from_dict(stored, **own | {"preprocessing": Preprocessing(**stored["preprocessing"])})

    def continuing(self, stored: "Manifest", replicas: int) -> "Manifest":
        """On other hardware, keep the run's global batch and precision, since its results depend on them."""
        kept = replace(self, auto_length=self.auto_length or stored.auto_length)
        if is_graph(self.architecture) and is_graph(stored.architecture):  # Another PyTorch exports another.
            kept = replace(kept, architecture=stored.architecture)
        ours, theirs = (pd.to_numeric(pd.Series(run.task.classes), errors="coerce") for run in (self, stored))
        if self.task.name == stored.task.name and ours.notna().all() and ours.equals(theirs):
            kept = replace(kept, task=stored.task)  # Format 1 wrote the class 01 as 1.
        if self.config.precision == stored.config.precision:
            kept = replace(kept, precision=stored.precision)
        if self.config.batch_size != stored.config.batch_size or self.global_batch == stored.global_batch:
            return kept
        batch_size, remainder = divmod(stored.global_batch, replicas)
        passes = passes_of(self.config)
        if remainder or batch_size % passes:
            in_passes = f" in {passes} passes" if passes > 1 else ""
            raise KitError(
                f"This run has a global batch of {stored.global_batch}, which {replicas} replicas cannot "
                f"share{in_passes}. Resume it on a number of replicas that "
                "divides it, or start a new run in another `out`."
            )
        micro = self.config.micro_batch_size and batch_size // passes
        config = self.config.replace(batch_size=batch_size, micro_batch_size=micro)
        return replace(kept, config=config, global_batch=stored.global_batch)

    def joined(self, other: "Manifest") -> "Manifest":
        """Once it holds the other's folds too."""
        start = None if self.start is None else (other.start or {}) | self.start
        return replace(self, start=start, stamps=list(dict.fromkeys([*self.stamps, *other.stamps])))


_OWN = [own.name for own in fields(Manifest)[len(fields(Blueprint)) :]]
