"""Connects to a TPU, and divides its cores among replicas."""

import math

import tensorflow as tf

from stationkeep import _checks


def is_tpu(strategy: tf.distribute.Strategy) -> bool:
    return isinstance(strategy, tf.distribute.TPUStrategy | tf.distribute.experimental.TPUStrategy)


def build_strategy(address: str | None, cores_per_replica: int, enable_spmd: bool) -> tf.distribute.Strategy:
    # Given None, a resolver would ask the cloud's metadata service for a TPU.
    if not isinstance(address, str):
        raise ValueError(
            'The "tpu" strategy needs `tpu_address`: the TPU\'s name or address, or "local" for one attached '
            f"to this host. Received: {address!r}"
        )
    cores = _checks.integer("num_cores_per_replica", cores_per_replica, minimum=1)
    address = address.strip()
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=address)
    if address not in ("", "local"):
        tf.config.experimental_connect_to_cluster(resolver)
    topology = tf.tpu.experimental.initialize_tpu_system(resolver)
    assignment = None  # TPUStrategy's default is a replica on each core.
    if cores > 1:
        assignment = tf.tpu.experimental.DeviceAssignment.build(
            topology,
            computation_shape=_replica_block([int(size) for size in topology.mesh_shape], cores),
            num_replicas=topology.num_tasks * topology.num_tpus_per_task // cores,
        )
    return tf.distribute.TPUStrategy(
        resolver, experimental_device_assignment=assignment, experimental_spmd_xla_partitioning=enable_spmd
    )


def _replica_block(mesh: list[int], cores: int) -> list[int]:
    """Returns a compact (x, y, z, core) block of `cores` cores that tiles the mesh, using whole chips first."""
    block = [1, 1, 1, math.gcd(cores, mesh[3])]
    while (missing := cores // math.prod(block)) > 1:
        factor = next(n for n in range(2, missing + 1) if missing % n == 0)
        roomy = [axis for axis in range(3) if mesh[axis] % (block[axis] * factor) == 0]
        if not roomy:
            raise ValueError(
                f"`num_cores_per_replica` must divide the TPU's {math.prod(mesh)} cores. Received: {cores}"
            )
        block[min(roomy, key=block.__getitem__)] *= factor
    return block
