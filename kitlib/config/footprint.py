"""What a training state takes of each device's memory, from its shapes alone."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from kitlib.config.config import Config, passes_of
from kitlib.hardware.memory import GIB, axis_to_split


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
        """The bytes set aside for activations, whose size the shapes do not show.

        That is 2 GiB, halved by remat (which "auto" would turn on) and halved again by micro-batches.
        """
        halvings = bool(self.config.remat) + (passes_of(self.config) > 1)
        return 2 * GIB // 2**halvings

    def on_a_device(self, arrays: list[Any], shard: bool | None = None) -> int:
        """The bytes that one device holds of these arrays. By default, the config says whether to `shard`."""
        shard = self.config.shard if shard is None else shard
        total = 0
        for array in arrays:
            size = size_of([array])
            is_split = shard and axis_to_split(array, self.devices) is not None
            total += size // self.devices if is_split else size
        return total

    def needed(self, shard: bool | None = None) -> int:
        return self.on_a_device([*self.state, *self.gradients], shard)

    def objection(self, limit: int, reserve: int = 0) -> str | None:
        """Why the state cannot fit in `limit` bytes, and what would help. None if it fits."""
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
        spare = f" {reserve / GIB:.2f} GiB are set aside for activations." if reserve else ""
        helpful = [remedy for remedy, helps in remedies.items() if helps]
        return (
            "The weights, their gradients, the optimizer and any moving average take "
            f"{self.needed() / GIB:.2f} GiB of each device's {limit / GIB:.2f}.{spare} Use "
            f"{', or '.join(helpful)}."
        )


def size_of(arrays: list[Any]) -> int:
    return sum(math.prod(array.shape) * np.dtype(array.dtype).itemsize for array in arrays)
