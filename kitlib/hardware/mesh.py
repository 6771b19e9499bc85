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
        mesh = self._mesh = Mesh(grid, ("replica", "core"))
        self.everywhere = NamedSharding(mesh, PartitionSpec())
        self.by_example = NamedSharding(mesh, PartitionSpec("replica"))
        self.by_example_and_height = NamedSharding(mesh, PartitionSpec("replica", "core"))

    def own_rows(self, batch: int) -> slice:
        """The part of a global batch that this host reads."""
        share = batch // self.hardware.hosts
        start = share * jax.process_index()
        return slice(start, start + share)

    def sharding(self, array: Any, shard: bool) -> NamedSharding:
        """Of one array of the state."""
        axis = axis_to_split(array, self._mesh.size) if shard else None
        spec = () if axis is None else (*[None] * axis, self._mesh.axis_names)
        return NamedSharding(self._mesh, PartitionSpec(*spec))

    def place(self, arrays: Any, shard: bool = False) -> Any:
        """From the host. With `shard`, each device is sent only its own part."""

        def one(array: np.ndarray) -> jax.Array:
            sharding = self.sharding(array, shard)
            return jax.make_array_from_callback(array.shape, sharding, lambda part: np.asarray(array[part]))

        return jax.tree.map(one, arrays)

    def split(self, own_rows: Any) -> Any:
        """Send this host's rows of a batch to its devices."""
        return jax.tree.map(partial(jax.make_array_from_process_local_data, self.by_example), own_rows)


def to_host(arrays: Any) -> Any:
    """Read-only arrays that outlive the devices' own. All transfers start before the first is waited for.

    Every host must call it, if the arrays are sharded.
    """

    def readable(array: jax.Array) -> Any:
        if array.is_fully_replicated:
            return array.addressable_data(0)
        if array.is_fully_addressable:
            return array
        whole = NamedSharding(array.sharding.mesh, PartitionSpec())  # type: ignore[attr-defined]
        return np.asarray(jax.device_put(array, whole).addressable_data(0))  # One array at a time.

    return jax.device_get(jax.tree.map(readable, arrays))
