"""Where arrays live: weights on every device or sharded, batches split over the replicas."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kitlib.hardware.devices import Hardware
from kitlib.hardware.memory import axis_to_split


class Placement:
    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        grid = np.array(hardware._devices).reshape(hardware.replicas, hardware.cores_per_replica)
        mesh = Mesh(grid, ("replica", "core"))
        self._mesh = mesh
        self.everywhere = NamedSharding(mesh, PartitionSpec())
        self.by_example = NamedSharding(mesh, PartitionSpec("replica"))
        self.by_example_and_height = NamedSharding(mesh, PartitionSpec("replica", "core"))

    def own_rows(self, batch: int) -> slice:
        """The part of a global batch that this host reads."""
        share = batch // self.hardware.hosts
        start = share * jax.process_index()
        return slice(start, start + share)

    def sharding(self, array: Any, shard: bool) -> NamedSharding:
        """How one array of the state is laid out over the devices."""
        axis = axis_to_split(array, self._mesh.size) if shard else None
        if axis is None:
            return NamedSharding(self._mesh, PartitionSpec())
        whole_axes = [None] * axis
        return NamedSharding(self._mesh, PartitionSpec(*whole_axes, self._mesh.axis_names))

    def place(self, arrays: Any, shard: bool = False) -> Any:
        """Send arrays from the host to the devices. With `shard`, each device gets only its own part."""

        def send(array: np.ndarray) -> jax.Array:
            sharding = self.sharding(array, shard)
            return jax.make_array_from_callback(array.shape, sharding, lambda part: np.asarray(array[part]))

        return jax.tree.map(send, arrays)

    def split(self, own_rows: Any) -> Any:
        """Send this host's rows of a batch to its devices."""
        return jax.tree.map(partial(jax.make_array_from_process_local_data, self.by_example), own_rows)


def to_host(arrays: Any) -> Any:
    """Read-only arrays that outlive the devices' own. All transfers start before the first is waited for.

    Every host must call it, if the arrays are sharded.
    """

    def readable(array: jax.Array) -> jax.Array | np.ndarray:
        if array.is_fully_replicated:
            return array.addressable_data(0)
        if array.is_fully_addressable:
            return array
        whole = NamedSharding(array.sharding.mesh, PartitionSpec())  # type: ignore[attr-defined]
        return np.asarray(jax.device_put(array, whole).addressable_data(0))  # One array at a time.

    return jax.device_get(jax.tree.map(readable, arrays))
