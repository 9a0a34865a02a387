"""Gives a user's loss or metric its labels in a form that it can compare with the predictions.

`model.fit` always gives labels of shape (N,) the shape (N, 1) of the predictions. That would break a function
which drops the predictions' last axis itself, so the function is tried out first.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stationkeep._compat.layers import is_built_in
from stationkeep._compat.tracing import noting_shapes, with_autograph

# No other axis is likely to have this length.
_ROWS = 1009
Form = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


class LabelShapes:
    def __init__(self) -> None:
        self._chosen: dict[Any, Form] = {}

    def fitted(self, owner: Any, compare: Callable[[Any, Any], Any], y: Any, prediction: Any) -> Any:
        """Returns the labels `y` in a shape and dtype that suit `compare`, which belongs to `owner`.

        `y` is unchanged unless `compare` would fail on it, or would broadcast every row against every other row.
        """
        if not all(isinstance(each, tf.Tensor) and each.shape.rank for each in (y, prediction)):
            return y
        if is_built_in(owner):
            # Given labels of rank 1, tf_keras's own classes would average over the rows instead of the outputs.
            is_vector = (y.shape.rank, prediction.shape[1:]) == (1, [1])
            return y[:, tf.newaxis] if is_vector else y
        forms = [_as_given]
        longer, shorter = sorted((y.shape, prediction.shape), key=len, reverse=True)
        if len(longer) == len(shorter) + 1 and longer[-1] == 1:
            forms.append(_with_same_rank)
        if y.dtype != prediction.dtype and y.dtype.is_numeric and prediction.dtype.is_floating:
            forms += [lambda y, p, form=form: tf.cast(form(y, p), p.dtype) for form in forms]
        if len(forms) == 1:
            return y
        key = id(owner), y.dtype, y.shape.rank, prediction.shape.rank
        if key not in self._chosen:
            self._chosen[key] = next((f for f in forms if _works(compare, f, y, prediction)), _as_given)
        return self._chosen[key](y, prediction)


def _as_given(y: tf.Tensor, prediction: tf.Tensor) -> tf.Tensor:
    return y


def _with_same_rank(y: tf.Tensor, prediction: tf.Tensor) -> tf.Tensor:
    return y[..., tf.newaxis] if y.shape.rank < prediction.shape.rank else tf.squeeze(y, -1)


def _works(compare: Callable[[Any, Any], Any], form: Form, y: tf.Tensor, prediction: tf.Tensor) -> bool:
    sizes = [[3 if size is None else size for size in each.shape[1:]] for each in (y, prediction)]

    def attempt() -> None:
        labels = tf.zeros([_ROWS, *sizes[0]], y.dtype)
        predicted = tf.zeros([_ROWS, *sizes[1]], prediction.dtype)
        with_autograph(compare)(form(labels, predicted), predicted)

    try:
        with noting_shapes() as shapes:
            if tf.executing_eagerly():
                attempt()
            else:
                tf.function(attempt, autograph=False).get_concrete_function()
    except Exception:  # If no form works, the real call reports the error.
        return False
    return all(shape.count(_ROWS) < 2 for shape in shapes)
