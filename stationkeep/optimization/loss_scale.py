"""An optimizer's loss scale, which may be dynamic, fixed or absent."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from stationkeep._compat import optimizers as compat
from stationkeep.optimization.nesting import Nesting


class LossScale:
    """Scales a loss and unscales its gradients. Without a loss scale, it changes nothing."""

    def __init__(self, nesting: Nesting) -> None:
        self._core, self._scaler = nesting.core, nesting.scaler

    @property
    def dynamic(self) -> compat.DynamicScale | None:
        return None if self._scaler is None else compat.dynamic_scale(self._scaler)

    @property
    def _scale(self) -> Any:
        if self._scaler is None:
            return getattr(self._core, "loss_scale_factor", None)  # Keras 3's fixed scale.
        dynamic = self.dynamic
        return dynamic.scale if dynamic else self._scaler.initial_scale

    @property
    def is_used(self) -> bool:
        return self._scale is not None

    @property
    def variable(self) -> tf.Variable | None:
        """The variable that holds a dynamic scale, or None."""
        dynamic = self.dynamic
        return dynamic.scale if dynamic else None

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        return loss * tf.cast(self._scale, loss.dtype) if self.is_used else loss

    def unscale_gradients(self, grads: Iterable[Any]) -> list[Any]:
        """Divides the gradients by the loss scale. Each may be dense, `tf.IndexedSlices` or None."""
        if not self.is_used:
            return list(grads)
        inverse = 1 / tf.cast(self._scale, tf.float32)

        def unscale(grad: Any) -> Any:
            if isinstance(grad, tf.IndexedSlices):
                return tf.IndexedSlices(unscale(grad.values), grad.indices, grad.dense_shape)
            return None if grad is None else grad * tf.cast(inverse, grad.dtype)

        return [unscale(grad) for grad in grads]

    def update(self, finite: Any, may_be_overflow: Any = True) -> None:
        """Halves the loss scale after an overflow, and doubles it after many finite steps.

        Call it in cross-replica context.

        Args:
            may_be_overflow: Whether overflow can explain a non-finite step. If not, that step changes neither
                the scale nor the count of finite steps.
        """
        dynamic = self.dynamic
        if not dynamic:
            return
        scale = dynamic.scale.read_value()
        good_steps = dynamic.good_steps.read_value() + 1
        due = good_steps >= dynamic.growth_steps
        grown = tf.where(due & tf.math.is_finite(scale * 2), scale * 2, scale)
        lowered = tf.where(may_be_overflow, tf.maximum(scale / 2, dynamic.minimum), scale)
        dynamic.scale.assign(tf.where(finite, grown, lowered))
        zero = tf.zeros_like(good_steps)
        after_a_skip = tf.where(may_be_overflow, zero, good_steps - 1)
        dynamic.good_steps.assign(tf.where(finite, tf.where(due, zero, good_steps), after_a_skip))
