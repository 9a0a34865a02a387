"""Saves when a cloud scheduler gives notice that it will take the machine away."""

from typing import Any

import tensorflow as tf


class SaveCheckpointIfPreempted:
    """Saves a checkpoint at the end of a loop if TensorFlow's preemption handler has had notice.

    Constructing this starts `tf.distribute.experimental.PreemptionCheckpointHandler`, which contacts the
    cloud's metadata address. A notice that comes as SIGTERM needs no action: `Controller` saves on that.

    Args:
        cluster_resolver: Describes the cluster to watch.
        checkpoint_manager: Writes the checkpoint.
        checkpoint_number: The variable that numbers the checkpoint, usually the global step.
        keep_running_after_save: Train on until the machine goes. By default the process exits once saved.
    """

    def __init__(
        self,
        cluster_resolver: tf.distribute.cluster_resolver.ClusterResolver,
        checkpoint_manager: tf.train.CheckpointManager,
        checkpoint_number: tf.Variable | None = None,
        keep_running_after_save: bool | None = False,
    ) -> None:
        experimental = tf.distribute.experimental
        on_notice = experimental.TerminationConfig(exit_fn=_stay if keep_running_after_save else None)
        self._handler = experimental.PreemptionCheckpointHandler(
            cluster_resolver, checkpoint_manager, termination_config=on_notice
        )
        # The manager's interval must not veto the last save that this machine will make.
        self._save_arguments = {"checkpoint_number": checkpoint_number, "check_interval": False}

    def __call__(self, _: Any) -> None:
        self._handler.save_checkpoint_if_preempted(**self._save_arguments)


def _stay() -> None:
    """Does nothing, so that the handler does not exit the process after its save."""
