"""An optimizer update that is about to be applied, as `Action.before_update` sees it."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from stationkeep.optimization.products import times

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices
HOW_TO_SHOW_THE_LOSS = (
    "`train_step` hides it. To supply it, call `tape.gradient(loss, ...)` in the same function as the optimizer, not "
    "`tf.gradients` or a `tf.function` of its own; or call `optimizer.minimize(loss, ..., tape=tape)`."
)


class Update:
    """A finite loss and its gradients: summed over replicas and accumulated batches, and unscaled.

    ```python
    class SkipLarge(actions.Action):
        def __call__(self, output): ...

        def before_update(self, update):
            update.skip_if(update.gradient_norm > 100.0)
    ```

    Attributes:
        name: The optimizer's key where the trainer has a dict of them, and otherwise "".
        variables: What the optimizer will update.
        gradients: One for each variable. Assign another list to change the update.
        skipped: A boolean scalar: whether a rule has skipped the update.
    """

    def __init__(
        self, name: str, loss: tf.Tensor | None, gradients: Sequence[Gradient], variables: Sequence[Any]
    ) -> None:
        self.name = name
        self._loss = loss
        self.variables = list(variables)
        self.gradients = list(gradients)
        self.skipped = tf.constant(False)
        self._measured: tuple[list[Gradient], tf.Tensor] | None = None

    @property
    def loss(self) -> tf.Tensor:
        """The loss, as a float32 scalar. Reading it raises `ValueError` if a custom step hides its loss."""
        if self._loss is None:
            raise ValueError(f"A rule in the step needs the loss. {HOW_TO_SHOW_THE_LOSS}")
        return self._loss

    @loss.setter
    def loss(self, value: tf.Tensor) -> None:
        self._loss = value

    @property
    def gradient_norm(self) -> tf.Tensor:
        """The global norm of `gradients`, in float32."""
        if self._measured is None or list(map(id, self._measured[0])) != list(map(id, self.gradients)):
            self._measured = list(self.gradients), norm_of(self.gradients)
        return self._measured[1]

    def skip_if(self, condition: tf.Tensor) -> None:
        """Skips the whole step if `condition` is true, exactly as a non-finite step is skipped."""
        self.skipped = tf.logical_or(self.skipped, condition)

    def scale_gradients(self, factor: tf.Tensor) -> None:
        """Multiplies every gradient by `factor`. A factor of 0 gives 0 even where a gradient is NaN."""
        self.gradients = [scaled(gradient, factor) for gradient in self.gradients]


def scaled(gradient: Gradient, factor: tf.Tensor) -> Gradient:
    """Returns `gradient * factor`. A factor of 0 gives 0 even where the gradient is NaN."""
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(scaled(gradient.values, factor), gradient.indices, gradient.dense_shape)
    return times(gradient, factor)


def all_finite(values: Sequence[Gradient]) -> tf.Tensor:
    return tf.math.is_finite(total_of(values))


def total_of(values: Sequence[Gradient]) -> tf.Tensor:
    """Returns the sum of all `values`, which shows any NaN or infinity in one pass and with no temporaries."""
    dense = [value.values if isinstance(value, tf.IndexedSlices) else value for value in values]
    wide = [tf.cast(value, tf.float32) if value.dtype == tf.float16 else value for value in dense]
    # The graph optimizer would take seconds to turn a large model's `add_n` into one update for each term.
    return tf.reduce_sum(tf.stack([tf.cast(tf.reduce_sum(value), tf.float32) for value in wide]))


def norm_of(gradients: Sequence[Gradient], dtype: tf.DType = tf.float32) -> tf.Tensor:
    return tf.linalg.global_norm([tf.cast(_summed_values(gradient), dtype) for gradient in gradients])


def _summed_values(gradient: Gradient) -> tf.Tensor:
    return each_row_once(gradient).values if isinstance(gradient, tf.IndexedSlices) else gradient


def each_row_once(gradient: Gradient) -> Gradient:
    """Sums the repeated rows of a sparse gradient, which lists a row once for each lookup."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    rows, positions = tf.unique(gradient.indices)
    summed = tf.math.unsorted_segment_sum(gradient.values, positions, tf.shape(rows)[0])
    return tf.IndexedSlices(summed, rows, gradient.dense_shape)
