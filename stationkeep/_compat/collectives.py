"""Ending the collective operations of a whole cluster."""

import contextlib

import tensorflow as tf
from tensorflow.python.eager import context


def abort_everywhere(message: str) -> None:
    """Makes each worker's collectives, waiting or to come, raise with `message`. Only a restart undoes it."""
    # The report fails if the cluster knows of an error already, or if its chief is gone.
    with contextlib.suppress(tf.errors.OpError):
        context.context().report_error_to_cluster(tf.errors.ABORTED, message)
    context.context().abort_collective_ops(tf.errors.ABORTED, message)
