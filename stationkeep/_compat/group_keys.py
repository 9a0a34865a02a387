"""Keeps apart the collectives of strategies that share a process.

Every MirroredStrategy calls its devices group 1, and DTensor numbers its groups from 0. Once one key has
stood for two sets of devices, TensorFlow aborts every collective until the process ends. Neither has a public
setting for its keys.
"""

import functools
import itertools

import tensorflow as tf

from stationkeep._compat.mesh import values as mesh_values

dtensor = tf.experimental.dtensor
_MIRRORED_KEY = 1
_unused_keys = itertools.count(0x534C0000, 16)


def give_own_keys(strategy: tf.distribute.Strategy) -> None:
    """Moves a MirroredStrategy to a group of its own. Functions that are traced already keep the old one."""
    extended = strategy.extended
    if isinstance(strategy, tf.distribute.MirroredStrategy) and extended._collective_key_base == 0:
        is_default = extended._cross_device_ops is extended._collective_ops
        extended._collective_key_base = next(_unused_keys)
        extended._collective_ops = extended._make_collective_ops_with_fallbacks()
        if is_default:
            extended._cross_device_ops = extended._collective_ops


@functools.cache
def pass_over_mirrored_key(*pair: str) -> None:
    """Makes DTensor use up its group keys as far as MirroredStrategy's, so that no real mesh gets that key.

    The keys are spent on a pair of devices, in all-reduces that are compiled and never run.
    """

    def sum_if(wanted: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        return tf.cond(wanted, lambda: tf.reduce_sum(rows), lambda: tf.constant(0.0))

    for key in range(_MIRRORED_KEY + 1):
        mesh = dtensor.create_mesh({f"unused_{key}": len(pair)}, devices=list(pair))
        rows = mesh_values.to_mesh(tf.zeros(len(pair)), dtensor.Layout(mesh.dim_names, mesh))
        tf.function(sum_if, autograph=False)(mesh_values.replicated(False, mesh), rows)
