"""What a training state takes of each device's memory, from its shapes alone."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from kitlib.config.config import Config, passes_of
from kitlib.hardware.memory import axis_to_split

GIB = 2**30


@dataclass(frozen=True)
class Footprint:
    """The lists hold anything with a shape and a dtype. `weights` are a part of `state`."""

    config: Config
    devices: int
    state: list[Any]
    gradients: list[Any]
    weights: list[Any]

    @property
    def reserve(self) -> int:
        """For activations, which shapes do not show: 2 GiB, halved by remat and again by micro-batches."""
        halvings = self.config.remat + (passes_of(self.config) > 1)
        return 2 * GIB // 2**halvings

    def on_a_device(self, arrays: list[Any], shard: bool | None = None) -> int:
        shard = self.config.shard if shard is None else shard
        is_split = (shard and axis_to_split(one, self.devices) is not None for one in arrays)
        parts = zip(arrays, is_split, strict=True)
        return sum(size_of([one]) // (self.devices if split else 1) for one, split in parts)

    def needed(self, shard: bool | None = None) -> int:
        return self.on_a_device([*self.state, *self.gradients], shard)

    def objection(self, limit: int, reserve: int = 0) -> str | None:
        """Why it cannot fit in so many bytes, and what would help."""
        if self.needed() + reserve <= limit:
            return None
        can_shard = self.devices > 1 and not self.config.shard
        frozen = self.on_a_device(self.weights) + reserve
        frozen_and_sharded = self.on_a_device(self.weights, shard=True) + reserve
        shard_helps = can_shard and self.needed(shard=True) + reserve <= limit
        remedies = {
            "shard=True": shard_helps,
            "a larger freeze_blocks": frozen < limit,
            "shard=True with freeze_blocks": can_shard and not shard_helps and frozen_and_sharded < limit,
            "remat=True": self.needed() < limit and not self.config.remat,
            "micro_batch_size": self.needed() < limit and passes_of(self.config) == 1,
            "a smaller backbone": True,
        }
        spare = f" {reserve / GIB:.2f} GiB are set aside for activations." * bool(reserve)
        return (
            "The weights, their gradients, the optimizer and any moving average take "
            f"{self.needed() / GIB:.2f} GiB of each device's {limit / GIB:.2f}.{spare} Use "
            f"{', or '.join(remedy for remedy, helps in remedies.items() if helps)}."
        )


def size_of(arrays: list[Any]) -> int:
    return sum(math.prod(one.shape) * np.dtype(one.dtype).itemsize for one in arrays)
