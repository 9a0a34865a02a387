"""A trainer's `loss` argument, as one function that gives a replica's mean loss."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stationkeep._compat.layers import keras_of, mask_of, per_replica_loss
from stationkeep._compat.tracing import with_autograph
from stationkeep.trainers.trainer.scoring import outputs
from stationkeep.trainers.trainer.scoring.label_shapes import LabelShapes


class Objective:
    """A trainer's loss. `objective(y, prediction, sample_weight=None)` returns a float32 scalar in any strategy.

    Args:
        share: A function that returns this replica's fraction of the step's rows, or None for a single replica.
    """

    def __init__(self, loss: Any, model: Any, keras: Any, share: Callable[[], tf.Tensor | None]) -> None:
        self._model = model
        self._share = share
        self._labels = LabelShapes()
        self._loss = tf.nest.map_structure(lambda item: _resolved(item, keras), loss)

    @tf.autograph.experimental.do_not_convert
    def __call__(self, y: Any, prediction: Any, sample_weight: Any = None) -> tf.Tensor:
        is_own_function = callable(self._loss) and not keras_of(self._loss, "Loss")
        if is_own_function:  # It may combine several outputs, or need no labels.
            return self._one(self._loss, y, prediction, sample_weight)
        lined_up = outputs.lined_up(self._model, self._loss, "losses", y, prediction, sample_weight)
        return tf.add_n([self._one(*arguments) for arguments in lined_up.values()])

    def _one(self, loss: Any, y: Any, prediction: Any, weight: Any) -> tf.Tensor:
        if keras_of(loss, "Loss"):
            y = self._labels.fitted(loss, per_replica_loss(loss), y, prediction)
            losses = with_autograph(per_replica_loss(loss))(y, prediction, weight)
            value = tf.reduce_mean(tf.cast(losses, tf.float32))
            share = self._share()
            # Replicas' losses are averaged, and a sum has to stay the sum over all rows.
            if loss.reduction == "sum" and share is not None:
                return tf.math.divide_no_nan(value, share)
            return value
        mask = mask_of(prediction)
        prediction = tf.nest.map_structure(_at_least_float32, prediction)
        y = self._labels.fitted(loss, loss, y, prediction)
        values = tf.cast(with_autograph(loss)(y, prediction), tf.float32)
        if weight is not None:
            if values.shape.rank == 0 or not outputs.is_single(weight):
                raise ValueError(
                    "The data has sample weights, so a `loss` function must return one value per example, to be "
                    f"multiplied by one tensor of weights. It returned the shape {values.shape}."
                )
            values = outputs.product(values, weight)
        # A function that has reduced over the positions has handled the padding itself.
        if mask is None or (values.shape.rank or 0) < mask.shape.rank:
            return tf.reduce_mean(values)
        kept = tf.reduce_mean(tf.cast(mask, tf.float32))
        return tf.math.divide_no_nan(tf.reduce_mean(outputs.product(values, mask)), kept)


def _resolved(loss: Any, keras: Any) -> Any:
    """Turns Keras's own loss names and functions into `Loss` objects, which align shapes and apply masks."""
    if isinstance(loss, type) or not (loss is None or isinstance(loss, str) or callable(loss)):
        raise TypeError(f"`loss` must be a Keras loss object or a `fn(y, prediction)`. Received: {loss!r}")
    function = keras.losses.get(loss) if isinstance(loss, str) else loss
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    if keras_of(function, "Loss") or package not in ("keras", "tf_keras"):
        return function

    class Named(keras.losses.Loss):
        def call(self, y_true: Any, y_pred: Any) -> Any:
            y_pred = _at_least_float32(y_pred)  # Casting the labels to 16 bits would round class numbers.
            y_true = tf.cast(y_true, y_pred.dtype)
            if y_pred.shape[-1] == 1:
                y_true = outputs.with_rank(y_true, y_pred.shape.rank)
            return function(y_true, y_pred)

    return Named()


def _at_least_float32(value: Any) -> Any:
    return tf.cast(value, tf.float32) if getattr(value, "dtype", None) in (tf.float16, tf.bfloat16) else value
