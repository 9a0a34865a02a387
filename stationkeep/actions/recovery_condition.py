"""Model Garden's condition and action for restoring a checkpoint when the loss diverges. `Recovery` does more."""

import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep import _checks


class RecoveryCondition:
    """A condition for `RecoveryAction` that is true when the output's `training_loss` is NaN or over a bound.

    Args:
        global_step: The step counter.
        loss_upper_bound: The highest loss that is not a divergence.
        recovery_begin_steps: The bound applies from this step on. A NaN counts at any step.
        recovery_max_trials: How many times it may be true in this process. One more raises RuntimeError.

    ```pycon
    >>> diverged = RecoveryCondition(tf.Variable(0), loss_upper_bound=10.0)
    >>> [diverged({"training_loss": loss}) for loss in (2.0, 50.0, float("nan"))]
    [False, True, True]
    ```
    """

    def __init__(
        self,
        global_step: tf.Variable,
        loss_upper_bound: float,
        recovery_begin_steps: int = 0,
        recovery_max_trials: int = 3,
    ) -> None:
        self.global_step = global_step
        self.loss_upper_bound = _checks.number("loss_upper_bound", loss_upper_bound)
        self.recovery_begin_steps = _checks.integer("recovery_begin_steps", recovery_begin_steps, minimum=0)
        self.recovery_max_trials = _checks.integer("recovery_max_trials", recovery_max_trials, minimum=0)
        self.recover_counter = 0

    def __call__(self, outputs: dict[str, Any]) -> bool:
        if "training_loss" not in outputs:
            if outputs.get("skipped_steps"):  # `Trainer` applied no step in this loop, so none did harm.
                return False
            raise KeyError(
                f"`RecoveryCondition` needs 'training_loss' in the output. It has: {list(outputs)}"
            )
        # In the loss's own precision, a loss that equals the bound is not over it.
        loss = np.asarray(outputs["training_loss"])
        step = int(self.global_step.numpy())
        if np.isnan(loss).any():
            fault = "is NaN"
        elif step >= self.recovery_begin_steps and (loss > self.loss_upper_bound).any():
            fault = f"is {float(loss.max()):g}, over `loss_upper_bound={self.loss_upper_bound:g}`"
        else:
            return False
        self.recover_counter += 1
        if self.recover_counter > self.recovery_max_trials:
            raise RuntimeError(
                f"The training loss at step {step} {fault}, and no recovery is left "
                f"(`recovery_max_trials={self.recovery_max_trials}`)."
            )
        return True


class RecoveryAction:
    """Restores the newest checkpoint of `checkpoint_manager`, and warns that it did.

    Use it in a train action:

    ```python
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(model=model), "runs/garden", max_to_keep=3)
    diverged = actions.RecoveryCondition(optimizer.iterations, loss_upper_bound=10.0)
    recover = actions.ConditionalAction(diverged, actions.RecoveryAction(manager))
    ```
    """

    def __init__(self, checkpoint_manager: tf.train.CheckpointManager) -> None:
        if not hasattr(checkpoint_manager, "restore_or_initialize"):
            raise TypeError(
                f"`checkpoint_manager` must be a `tf.train.CheckpointManager`. Received: {checkpoint_manager!r}"
            )
        self.checkpoint_manager = checkpoint_manager

    def __call__(self, _: Any) -> None:
        restored = self.checkpoint_manager.restore_or_initialize()
        if restored:
            message = f"Training went back to {restored}."
        else:
            message = (
                f"There is no checkpoint in {self.checkpoint_manager.directory} to go back to. Training goes "
                "on with the same weights, unless the manager's `init_fn` has reset them."
            )
        warnings.warn(message, stacklevel=2)
