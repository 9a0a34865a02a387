"""A strategy that runs one program over a mesh of devices, built on DTensor."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat import group_keys
from stationkeep._compat.mesh import strategy as mesh_strategy
from stationkeep._compat.mesh import values as mesh_values
from stationkeep._compat.variables import is_variable
from stationkeep.distribute import layouts as layout_rules
from stationkeep.distribute import mesh_input


class SPMDStrategy(mesh_strategy.MeshStrategy):
    """Splits variables and batches over a mesh. A step sees whole tensors, as it would on one device.

    ```pycon
    >>> strategy = SPMDStrategy({"batch": 2, "model": 2}, layouts={"kernel": [None, "model"]})
    >>> with strategy.scope():
    ...     kernel = tf.Variable(tf.ones([3, 4]), name="kernel")  # Each device holds 3 by 2 of it.
    >>> float(strategy.run(lambda x: tf.reduce_sum(x @ kernel), args=(tf.ones([2, 3]),)))
    24.0
    ```

    Args:
        mesh: The size of each named axis, or a `dtensor.Mesh`. Batches are split along the axis "batch".
        layouts: Maps a regular expression to a mesh axis, or None, for each dimension of a variable. The
            first one found in the variable's path, such as "dense/kernel", wins. Other variables are
            replicated.
    """

    def __init__(
        self, mesh: Mapping[str, int] | Any, layouts: Mapping[str, Sequence[str | None]] | None = None
    ) -> None:
        mesh = layout_rules.as_mesh(mesh)
        self._rules = layout_rules.LayoutRules(mesh, {} if layouts is None else layouts)
        mesh_values.disable_faulty_optimization()
        devices = mesh.local_devices()
        if len(devices) > 1:
            group_keys.pass_over_mirrored_key(*devices[:2])
        distribute_dataset = functools.partial(mesh_input.MeshDataset, mesh=mesh)
        super().__init__(mesh_strategy.MeshExtended(self, mesh, self._rules.choose, distribute_dataset))

    @property
    def mesh(self) -> Any:
        """The `dtensor.Mesh` that the strategy runs on."""
        return self.extended.mesh

    def run(self, fn: Callable, args: Sequence = (), kwargs: dict | None = None, options: Any = None) -> Any:
        """Calls `fn` once on the mesh, and returns its results unsharded, so that they convert to NumPy."""
        args, kwargs = tf.nest.map_structure(
            lambda leaf: self.replicate(leaf) if isinstance(leaf, np.ndarray) else leaf, (args, kwargs)
        )
        results = super().run(fn, args, kwargs, options)
        self._rules.warn_of_unused()
        return tf.nest.map_structure(self._whole, results)

    def replicate(self, x: Any) -> Any:
        """Copies each tensor or array of `x` to every device, as an argument for a `tf.function`."""
        return tf.nest.map_structure(
            lambda leaf: None if leaf is None else mesh_values.replicated(leaf, self.mesh), x
        )

    def reduce(self, reduce_op: Any, value: Any, axis: Any) -> Any:
        """Returns `value` unsharded, and summed or averaged along `axis` unless `axis` is None.

        There is only one replica, so nothing is reduced across replicas.
        """
        name = tf.distribute.ReduceOp(reduce_op.upper() if isinstance(reduce_op, str) else reduce_op).name
        along = tf.reduce_sum if name == "SUM" else tf.reduce_mean
        return tf.nest.map_structure(lambda x: self._whole(x if axis is None else along(x, axis)), value)

    def gather(self, value: Any, axis: int) -> Any:
        """Returns `value` unsharded. There is only one replica, so nothing is concatenated."""
        return tf.nest.map_structure(self._whole, value)

    def experimental_split_to_logical_devices(self, tensor: Any, partition_dimensions: Sequence[int]) -> Any:
        """Splits each dimension of `tensor` into the given number of parts, along a mesh axis of that size."""
        tensor = tf.convert_to_tensor(tensor)
        layout = layout_rules.partition_layout(self.mesh, tensor.shape, partition_dimensions)
        return mesh_values.to_mesh(tensor, layout)

    def experimental_replicate_to_logical_devices(self, tensor: Any) -> Any:
        """Undoes a split of `tensor`. Only its rows stay split, along the batch axis."""
        return mesh_input.put_batch(tensor, self.mesh)

    def experimental_assign_to_logical_device(self, tensor: Any, logical_device_id: int) -> Any:
        """Raises `ValueError`, because every operation runs on the whole mesh."""
        raise ValueError(
            f"Cannot assign a tensor to logical device {logical_device_id} in SPMD mode, where every "
            "operation runs on the whole mesh. Split it with `experimental_split_to_logical_devices`, or "
            "use LogicalDeviceStrategy."
        )

    def _put_batch(self, batch: Any) -> Any:
        """Puts one host batch on the mesh: split on the batch axis if that divides, else replicated."""
        return mesh_input.put_batch(batch, self.mesh)

    def _whole(self, value: Any) -> Any:
        if not isinstance(value, tf.Tensor | tf.IndexedSlices) and not is_variable(value):
            return value
        tensor = tf.convert_to_tensor(value)
        return mesh_values.to_host(tensor) if tf.executing_eagerly() else self.replicate(tensor)
