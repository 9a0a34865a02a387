"""Builds a distribution strategy from its name, with Model Garden's arguments."""

import contextlib
import warnings
from typing import Any

import tensorflow as tf

from stationkeep import _checks
from stationkeep._compat.variables import HOST
from stationkeep.distribute import cluster, devices, tpu

_NAMES = ("off", "one_device", "mirrored", "multi_worker_mirrored", "parameter_server", "tpu")
_MIRRORED_REDUCERS = {
    "nccl": tf.distribute.NcclAllReduce,
    "hierarchical_copy": tf.distribute.HierarchicalCopyAllReduce,
}
_COLLECTIVES = {
    "ring": tf.distribute.experimental.CommunicationImplementation.RING,
    "nccl": tf.distribute.experimental.CommunicationImplementation.NCCL,
}


def get_distribution_strategy(
    distribution_strategy: str = "mirrored",
    num_gpus: int = 0,
    all_reduce_alg: str | None = None,
    num_packs: int = 1,
    tpu_address: str | None = None,
    *,
    num_cores_per_replica: int = 1,
    enable_spmd: bool = False,
    **kwargs: Any,
) -> tf.distribute.Strategy:
    """Builds one of TensorFlow's strategies.

    ```pycon
    >>> get_distribution_strategy("one_device").num_replicas_in_sync
    1
    ```

    Args:
        distribution_strategy: "off", "one_device", "mirrored", "multi_worker_mirrored", "parameter_server"
            or "tpu", in any case. The two cluster strategies read TF_CONFIG.
        num_gpus: How many GPUs to use; 0 means one CPU device. A cluster uses every GPU that it sees.
        all_reduce_alg: "nccl" or "hierarchical_copy" when mirrored, "ring" or "nccl" across workers.
            None lets TensorFlow choose.
        num_packs: How many packs a mirrored `all_reduce_alg` gathers the gradients into.
        tpu_address: The TPU's name or address; "" or "local" for one attached to this host.
        num_cores_per_replica: How many TPU cores share one replica of the model.
        enable_spmd: Whether XLA partitions a replica over those cores.
        **kwargs: Accepted because Model Garden accepts them; a warning names those ignored.
    """
    if isinstance(num_gpus, int) and num_gpus < 0:
        raise ValueError(f"`num_gpus` can not be negative. Received: {num_gpus}")
    num_gpus = _checks.integer("num_gpus", num_gpus, minimum=0)
    name = _strategy_name(distribution_strategy)
    if name == "off" and num_gpus > 1:
        raise ValueError(f'When {num_gpus} GPUs are specified, "off" cannot use them. Choose "mirrored".')
    if name == "one_device" and num_gpus > 1:
        raise ValueError(f'`OneDeviceStrategy` can not be used with {num_gpus} GPUs. Choose "mirrored".')

    if kwargs.get("default_shard_dim") == -1:  # Every Model Garden runtime config passes this default.
        del kwargs["default_shard_dim"]
    if name != "tpu" and num_cores_per_replica != 1:
        kwargs["num_cores_per_replica"] = num_cores_per_replica
    if name != "tpu" and enable_spmd:
        kwargs["enable_spmd"] = enable_spmd
    if kwargs:
        warnings.warn(f"The {name!r} strategy ignores {', '.join(sorted(kwargs))}.", stacklevel=2)
    # A parameter-server chief needs no GPU of its own.
    if name not in ("tpu", "parameter_server"):
        found = devices.count_gpus()
        if num_gpus > found:
            warnings.warn(
                f"`num_gpus` is {num_gpus}, but TensorFlow sees {found}. "
                "It silently runs an absent GPU's work on another device.",
                stacklevel=2,
            )

    local = [f"/device:GPU:{index}" for index in range(num_gpus)] or [HOST]
    match name:
        case "off":
            return tf.distribute.get_strategy()
        case "one_device":
            return tf.distribute.OneDeviceStrategy(local[0])
        case "mirrored":
            reducer = _algorithm(name, all_reduce_alg, _MIRRORED_REDUCERS)
            packs = _checks.integer("num_packs", num_packs, minimum=0)
            return tf.distribute.MirroredStrategy(local, reducer(num_packs=packs) if reducer else None)
        case "multi_worker_mirrored":
            return _multi_worker_strategy(_algorithm(name, all_reduce_alg, _COLLECTIVES))
        case "parameter_server":
            return _parameter_server_strategy()
        case _:
            return tpu.build_strategy(tpu_address, num_cores_per_replica, enable_spmd)


def get_strategy_scope(strategy: tf.distribute.Strategy | None) -> contextlib.AbstractContextManager:
    """Returns the strategy's scope, or a context that does nothing if `strategy` is None.

    ```pycon
    >>> with get_strategy_scope(None):
    ...     tf.distribute.has_strategy()
    False
    ```
    """
    return contextlib.nullcontext() if strategy is None else strategy.scope()


def _strategy_name(value: Any) -> str:
    if not isinstance(value, str):
        hint = " If you meant to pass the string 'off', quote it: YAML reads a bare off as False."
        raise ValueError(
            f"distribution_strategy must be a string but got: {value!r}.{hint if value is False else ''}"
        )
    name = value.strip().lower()
    if name not in _NAMES:
        raise ValueError(f"Unrecognized Distribution Strategy: {value!r}. Choose from {', '.join(_NAMES)}.")
    return name


def _algorithm(strategy: str, name: str | None, choices: dict[str, Any]) -> Any:
    if name not in (None, *choices):
        raise ValueError(
            f"When used with `{strategy}`, valid values for all_reduce_alg are None, "
            f"{' and '.join(map(repr, choices))}. Received: {name!r}"
        )
    return None if name is None else choices[name]


def _multi_worker_strategy(implementation: Any) -> tf.distribute.Strategy:
    config = cluster.tidy_tf_config()
    if "ps" in config.get("cluster", ()):
        raise ValueError('`TF_CONFIG.cluster.ps` has no use in "multi_worker_mirrored". Remove that job.')
    # A strategy built from the experimental class passes `isinstance` for the stable class too.
    return tf.distribute.experimental.MultiWorkerMirroredStrategy(
        implementation or tf.distribute.experimental.CommunicationImplementation.AUTO
    )


def _parameter_server_strategy() -> tf.distribute.Strategy:
    config = cluster.tidy_tf_config()
    for job in ("worker", "ps"):
        if job not in config.get("cluster", ()):
            raise ValueError(f'"parameter_server" needs at least one host in `TF_CONFIG.cluster.{job}`.')
    if config["task"]["type"] in ("worker", "ps"):
        raise ValueError(
            'Only the chief builds the "parameter_server" strategy; the others run a `tf.distribute.Server`. '
            f"`TF_CONFIG.task.type` is {config['task']['type']!r}."
        )
    return tf.distribute.ParameterServerStrategy(tf.distribute.cluster_resolver.TFConfigClusterResolver())
