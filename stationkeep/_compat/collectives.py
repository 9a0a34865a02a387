"""Aborts the collective operations of a whole cluster, which only TensorFlow's private eager context can do."""

import contextlib

import tensorflow as tf
from tensorflow.python.eager import context


def abort_everywhere(message: str) -> None:
    """Makes every worker's pending and future collectives raise with `message`, until the workers restart."""
    # The report fails if the cluster knows of an error already, or if its chief is gone.
    with contextlib.suppress(tf.errors.OpError):
        context.context().report_error_to_cluster(tf.errors.ABORTED, message)
    context.context().abort_collective_ops(tf.errors.ABORTED, message)
