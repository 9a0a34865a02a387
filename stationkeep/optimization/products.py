"""Products for gradients and masks, in which a factor of 0 turns even a NaN into 0."""

from typing import Any

import tensorflow as tf


def times(value: Any, factor: Any) -> tf.Tensor:
    """Returns `value * factor`, with a positive 0 wherever the factor is 0."""
    factor = tf.cast(factor, value.dtype)
    if value.dtype == tf.bfloat16:  # A GPU has no `MulNoNan` for it.
        return tf.where(tf.equal(factor, 0), tf.zeros([], value.dtype), value * factor)
    return tf.math.multiply_no_nan(value, factor)  # Quicker than `tf.where` and than XLA.


def hold_at_zero(weight: tf.Variable, mask: Any) -> None:
    weight.assign(times(weight, mask), read_value=False)
