"""`pmap` and its collectives, on MirroredStrategy's replica threads."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep.distribute import devices as device_lists


class _Mapping(threading.local):
    """The `pmap` call that the current thread is tracing. `active` is true only in a replica's own thread."""

    active = False
    axis_name: Hashable = None


_mapping = _Mapping()


class ShardedArray(tf.experimental.ExtensionType):
    """A result of `pmap`: `x[i]` is the slice on the i-th device. It converts to an array or a tensor."""

    shards: tuple[tf.Tensor, ...]

    @property
    def shape(self) -> tf.TensorShape:
        return tf.TensorShape([len(self)]).concatenate(self.shards[0].shape)

    @property
    def dtype(self) -> tf.DType:
        return self.shards[0].dtype

    def __len__(self) -> int:
        return len(self.shards)

    def __getitem__(self, index: Any) -> tf.Tensor:
        return self.shards[index] if isinstance(index, int | np.integer) else tf.stack(self.shards)[index]

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(tf.stack(self.shards), dtype, name=name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def numpy(self) -> np.ndarray:
        return tf.stack(self.shards).numpy()


def pmap(f: Callable, axis_name: Hashable = None, devices: Sequence[Any] | None = None) -> Callable:
    """Maps `f` over the leading axis of its arguments, one slice on each device.

    ```pycon
    >>> share = pmap(lambda x: x / psum(x), devices=["/cpu:0", "/cpu:1"])
    >>> share(tf.constant([1.0, 3.0])).numpy().tolist()
    [0.25, 0.75]
    ```

    Args:
        f: A function of nested tensors. It is traced as by `tf.function`.
        axis_name: The name that `psum` and `pmean` must give inside `f`.
        devices: Where to run. The default is every TPU core, or else every GPU, or else every CPU device.

    Returns:
        A function whose every result is indexed by device, and stays there if it is passed back in.
    """
    _refuse_nesting()
    if devices is None:
        devices = device_lists.tpu_devices() or device_lists.gpu_devices() or device_lists.device_names("CPU")
    names = device_lists.existing_devices("devices", devices)
    strategy = tf.distribute.MirroredStrategy(names, tf.distribute.ReductionToOneDevice())

    def on_one_device(slices: list) -> Any:
        args, kwargs = slices[int(tf.get_static_value(_replica().replica_id_in_sync_group))]
        _mapping.active = True
        _mapping.axis_name = axis_name
        try:
            # The identity pins each result to this device, and keeps the replicas' results distinct.
            return _map_leaves(tf.identity, f(*args, **kwargs))
        finally:
            _mapping.active = False

    @tf.function
    def on_all_devices(slices: list) -> Any:
        results = strategy.run(lambda: on_one_device(slices))
        return _map_leaves(lambda leaf: ShardedArray(strategy.experimental_local_results(leaf)), results)

    @functools.wraps(f, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        _refuse_nesting()
        sharded = _map_leaves(lambda leaf: _shard(leaf, names), (args, kwargs))
        return on_all_devices([_map_leaves(lambda leaf, i=i: leaf[i], sharded) for i in range(len(names))])

    return mapped


def psum(x: Any, axis_name: Hashable = None) -> Any:
    """Sums each leaf of `x` over the devices of the surrounding `pmap`. Every device gets the sum."""
    if not _mapping.active:
        raise ValueError("`psum` and `pmean` work only inside a function that `pmap` is mapping.")
    if axis_name != _mapping.axis_name:
        raise ValueError(
            f"axis_name ({axis_name}) is not equal to that of the surrounding pmap ({_mapping.axis_name})"
        )
    return _map_leaves(_sum_over_devices, x)


def pmean(x: Any, axis_name: Hashable = None) -> Any:
    """Averages each leaf of `x` over the devices of the surrounding `pmap`. The mean of integers is a float."""
    return _map_leaves(lambda total: total / _replica().num_replicas_in_sync, psum(x, axis_name))


_replica = tf.distribute.get_replica_context


def _refuse_nesting() -> None:
    if _mapping.active:
        raise ValueError("Nested pmap is not supported")


def _map_leaves(fn: Callable, structure: Any) -> Any:
    return tf.nest.map_structure(lambda leaf: None if leaf is None else fn(leaf), structure)


def _shard(leaf: Any, devices: list[str]) -> ShardedArray:
    value = leaf if isinstance(leaf, ShardedArray) else tf.convert_to_tensor(leaf)
    if value.shape.rank == 0 or value.shape[0] not in (len(devices), None):
        raise ValueError(
            f"The leading axis of each argument must be {len(devices)}, the number of devices. "
            f"Received shape {value.shape}. (A list is a structure of arguments, not an array.)"
        )
    slices = value.shards if isinstance(value, ShardedArray) else tf.unstack(value, len(devices))
    return ShardedArray(tuple(map(_move, slices, devices)))


def _move(tensor: tf.Tensor, device: str) -> tf.Tensor:
    if tensor.device.endswith(device):
        return tensor
    with tf.device(device):
        return tf.identity(tensor)


def _sum_over_devices(value: Any) -> tf.Tensor:
    # TensorFlow's `all_reduce` fails on mixed dtypes, on one device and under an outer tape.
    value = tf.identity(tf.convert_to_tensor(value))
    total = _replica().merge_call(
        lambda strategy, values: tf.add_n(list(strategy.experimental_local_results(values))), args=(value,)
    )
    return _with_gradient(value, total) if value.dtype.is_floating or value.dtype.is_complex else total


@tf.custom_gradient
def _with_gradient(value: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    def backward(upstream: tf.Tensor) -> tuple:
        # A tape inside `f` did not record the sum, which ran in another thread. A tape around `pmap` did.
        return (_sum_over_devices(upstream), None) if _mapping.active else (None, upstream)

    return tf.identity(total), backward
