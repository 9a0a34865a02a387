"""Warns of what a step's model, operations and hooks will do to a run."""

from collections.abc import Callable

import tensorflow as tf

from stationkeep._compat import layers
from stationkeep.step.discovery import TracedStep
from stationkeep.step.drivers.xla import Compiler
from stationkeep.step.hook_effects import HookEffects


class Cautions:
    """Gives each warning when it applies.

    Args:
        is_resumable: False spares the warning of what would make a resume inexact.
    """

    def __init__(self, traced: TracedStep, warn: Callable[[str], None], *, is_resumable: bool) -> None:
        self._setup, self.warn, self._is_resumable = traced.setup, warn, is_resumable
        self._random_ops = traced.dry_runs.random_ops if is_resumable else set()
        self._trainable: set[int] | None = None
        dtypes = {layer.compute_dtype for layer in layers.layers_in(tf.nest.flatten(self._setup.model))}
        has_loss_scale = any(adapter.loss_scale.is_used for adapter in self._setup.adapters.values())
        if "float16" in dtypes and not has_loss_scale:
            warn("The model computes in float16, where small gradients vanish. Use a `LossScaleOptimizer`.")

    def before_training(self) -> None:
        if self._trainable is None:
            self._trainable = self._setup.trainable_ids()
        if self._is_resumable and self._setup.has_noisy_kernels() and self._setup.global_step.numpy():
            self.warn(
                "The restored state is exact, but the steps from here on may differ from an unbroken run's, since a "
                "GPU's sums vary in their last bits. `tf.config.experimental.enable_op_determinism()` makes them equal."
            )
        if not self._random_ops:
            return
        cure = "Draw from a `tf.random.Generator` that is an attribute of the model"
        if self._setup.keras.__name__.startswith("tf_keras"):
            cure += (
                ". For dropout and other built-in layers, call "
                "`tf_keras.backend.experimental.enable_tf_random_generator()` before building the model"
            )
        self.warn(
            "A resumed run will not repeat an unbroken one bit for bit, because the step uses random ops "
            f"whose state cannot be saved ({', '.join(sorted(self._random_ops))}). {cure}."
        )

    def before_save(self) -> None:
        if self._trainable not in (None, self._setup.trainable_ids()):
            self.warn(
                "Layers have been frozen or unfrozen, which has no effect on a step that is traced already."
            )

    def compiler_for(self, effects: HookEffects) -> Compiler | None:
        """Returns what compiles the whole step with XLA, unless that is not asked for or the hooks prevent it."""
        if not self._setup.compiles_whole_step:
            return None
        if ops := effects.beyond_xla():
            self.warn(
                f"`jit_compile` cannot take in the whole step, since an action's hook or the learning rate uses "
                f"{', '.join(ops)}. Move that to an action's `__call__`."
            )
            return None
        return Compiler(self._setup.global_step.device)
