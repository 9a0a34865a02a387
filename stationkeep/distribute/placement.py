"""Model parallelism by placement: saying which device holds a variable or runs an operation."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from stationkeep import _checks
from stationkeep._compat import logical_devices
from stationkeep._compat.mesh import values as mesh_values
from stationkeep._compat.variables import HOST
from stationkeep.distribute import devices as device_lists
from stationkeep.distribute.spmd import SPMDStrategy


class LogicalDeviceStrategy(tf.distribute.MirroredStrategy):
    """A MirroredStrategy whose replicas each own a row of devices, chosen with `logical_device`.

    ```pycon
    >>> strategy = LogicalDeviceStrategy([["/cpu:0", "/cpu:1"], ["/cpu:2", "/cpu:3"]])
    >>> with strategy.scope(), logical_device(1):
    ...     weight = tf.Variable(1.0)  # Its copies are on CPUs 1 and 3.
    ```
    """

    def __init__(self, devices: Sequence[Sequence[Any]]) -> None:
        is_grid = isinstance(devices, list | tuple) and all(isinstance(row, list | tuple) for row in devices)
        if not is_grid or len({len(row) for row in devices}) != 1:
            raise ValueError(
                "`devices` must be a list of equally long rows, one for each replica, such as "
                f'[["/cpu:0", "/cpu:1"], ["/cpu:2", "/cpu:3"]]. Received: {devices!r}'
            )
        names = device_lists.existing_devices("devices", [device for row in devices for device in row])
        width = len(devices[0])
        rows = [names[start : start + width] for start in range(0, len(names), width)]
        logical_devices.init_with_rows(self, rows)


def logical_device(index: int) -> contextlib.AbstractContextManager:
    """Puts variables (in the strategy's scope) and operations (in a step) on the replica's `index`-th device.

    This works under `LogicalDeviceStrategy` and `TPUStrategy`. Elsewhere a replica has one device, so an
    index above 0 only warns, and a partitioned model can still be run, exported or debugged.
    """
    index = _checks.integer("index", index, minimum=0)
    if scope := logical_devices.scope_of_device(tf.distribute.get_strategy(), index):
        return scope
    if index > 0:
        warnings.warn(
            f"logical_device({index}) places nothing outside a LogicalDeviceStrategy or TPUStrategy.",
            stacklevel=2,
        )
    return contextlib.nullcontext()


def outside_compilation(fn: Callable, *args: Any) -> Any:
    """Returns `fn(*args)` from inside a step, running its TensorFlow operations on the host.

    A compiled `SPMDStrategy` step has no host: there `fn` gets replicated values, and cannot call back
    into Python.

    ```pycon
    >>> int(outside_compilation(tf.add, 1, 2))
    3
    ```
    """
    strategy = tf.distribute.get_strategy()
    if isinstance(strategy, tf.distribute.TPUStrategy):
        return tf.compat.v1.tpu.outside_compilation(fn, *args)
    if isinstance(strategy, SPMDStrategy):
        return _call_on_whole_values(strategy, fn, args)
    with tf.device(HOST):
        return fn(*args)


def _call_on_whole_values(strategy: SPMDStrategy, fn: Callable, args: tuple) -> Any:
    with tf.device(HOST) if tf.executing_eagerly() else contextlib.nullcontext():
        results = fn(*strategy.gather(args, axis=0))
    if mesh_values.running_on_host():
        return results
    # In a graph, this keeps the layouts of later operations from spreading back into `fn`.
    return tf.nest.map_structure(lambda x: strategy.replicate(x) if isinstance(x, tf.Tensor) else x, results)
