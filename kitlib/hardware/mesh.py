"""Where arrays live: weights on every device, batches split over the replicas."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kitlib.hardware.devices import Hardware


class Placement:
    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        grid = np.array(hardware._devices).reshape(hardware.replicas, hardware.cores_per_replica)
        mesh = Mesh(grid, ("replica", "core"))
        self.everywhere = NamedSharding(mesh, PartitionSpec())
        self.by_example = NamedSharding(mesh, PartitionSpec("replica"))
        self.by_example_and_height = NamedSharding(mesh, PartitionSpec("replica", "core"))

    def own_rows(self, batch: int) -> slice:
        """The part of a global batch that this host reads."""
        share = batch // self.hardware.hosts
        start = share * jax.process_index()
        return slice(start, start + share)

    def replicate(self, arrays: Any) -> Any:
        def place(array: np.ndarray) -> jax.Array:
            return jax.make_array_from_callback(array.shape, self.everywhere, lambda _: np.asarray(array))

        return jax.tree.map(place, arrays)

    def split(self, own_rows: Any) -> Any:
        """Send this host's rows of a batch to its devices."""
        return jax.tree.map(
            lambda rows: jax.make_array_from_process_local_data(self.by_example, rows), own_rows
        )


def to_host(replicated: Any) -> Any:
    """Read-only arrays that outlive the devices' own. All transfers start before the first is waited for."""
    return jax.device_get(jax.tree.map(lambda array: array.addressable_data(0), replicated))
