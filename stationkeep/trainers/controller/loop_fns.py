"""Builders that turn a `step_fn(iterator)` into a loop of steps, run by Python or inside a graph."""

import itertools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stationkeep import _checks
from stationkeep.trainers.common import get_value
from stationkeep.trainers.controller.optional_summaries import OptionalSummariesFunction

StepFn = Callable[[Any], Any]
ReduceFn = Callable[[Any, Any], Any]


def create_loop_fn(step_fn: StepFn) -> Callable[..., Any]:
    """Returns a Python loop, `loop(iterator, num_steps, state=None, reduce_fn=None)`.

    It takes `num_steps` steps, or fewer if the data ends first; -1 means all of the data. It folds each
    step's result into the state, as `state = reduce_fn(state, result)`, and returns the last state.

    ```pycon
    >>> loop = create_loop_fn(next)
    >>> loop(iter([1, 2, 3]), -1, state=0, reduce_fn=lambda total, x: total + x)
    6
    ```
    """

    def loop(iterator: Any, num_steps: Any, state: Any = None, reduce_fn: ReduceFn | None = None) -> Any:
        limit = _checks.integer("num_steps", get_value(num_steps), minimum=-1)
        try:
            # Remote devices may run ahead of Python in here, and report the data's end only on the way out.
            with tf.experimental.async_scope():
                for _ in itertools.count() if limit == -1 else range(limit):
                    result = step_fn(iterator)
                    if reduce_fn is not None:
                        state = reduce_fn(state, result)
        except (tf.errors.OutOfRangeError, StopIteration):
            tf.experimental.async_clear_error()
        return state

    return loop


def create_tf_while_loop_fn(step_fn: StepFn) -> Callable[..., None]:
    """Returns `loop(iterator, num_steps)`, which `tf.function` compiles into a single `tf.while_loop`.

    `num_steps` is a tensor. If the data ends first, the loop raises `tf.errors.OutOfRangeError`.

    ```pycon
    >>> total = tf.Variable(0)
    >>> loop = tf.function(create_tf_while_loop_fn(lambda iterator: total.assign_add(next(iterator))))
    >>> loop(iter(tf.data.Dataset.from_tensor_slices([1, 2, 3])), tf.constant(2))
    >>> int(total)
    3
    ```
    """
    fold = create_tf_while_loop_fn_with_state(step_fn)

    def loop(iterator: Any, num_steps: tf.Tensor) -> None:
        fold(iterator, num_steps, (), lambda nothing, _: nothing)

    return loop


def create_tf_while_loop_fn_with_state(step_fn: StepFn) -> Callable[..., Any]:
    """Returns `loop(iterator, num_steps, state, reduce_fn)`, which compiles into a single `tf.while_loop`.

    It works like the loop of `create_tf_while_loop_fn`, and also folds each step's result into the state, which is
    a nest of tensors. Each tensor keeps its dtype and rank, and may grow along any axis.
    """

    def loop(iterator: Any, num_steps: tf.Tensor, state: Any, reduce_fn: ReduceFn) -> Any:
        if not tf.is_tensor(num_steps):
            raise ValueError(
                "`num_steps` must be a tensor such as `tf.constant(100)`, or each new count would compile "
                f"the loop again. Received: {num_steps!r}"
            )

        def advance(done: tf.Tensor, so_far: Any) -> tuple[tf.Tensor, Any]:
            # The loop's own name scope would put "while/" before the tag of every summary.
            with tf.name_scope(""):
                return done + 1, reduce_fn(so_far, step_fn(iterator))

        start = (tf.zeros_like(num_steps), tf.nest.map_structure(_as_loop_value, state))
        shapes = tf.nest.map_structure(_any_size, start)
        return tf.while_loop(lambda done, _: done < num_steps, advance, start, shapes)[1]

    return loop


def _as_loop_value(value: Any) -> Any:
    return value if tf.is_tensor(value) or isinstance(value, tf.TensorArray) else tf.convert_to_tensor(value)


def _any_size(value: Any) -> tf.TensorShape | None:
    """Returns a shape invariant that fixes only a tensor's rank, or None (the default) for any other value."""
    if not isinstance(value, tf.Tensor) or value.shape.rank is None:
        return None
    return tf.TensorShape([None] * value.shape.rank)


class LoopFnWithSummaries(OptionalSummariesFunction):
    """Wraps a `loop(iterator, num_steps)` so that only its first step can record summaries.

    The other steps run in a program without summary ops, which is much faster on a TPU.
    """

    def __call__(self, iterator: Any, num_steps: tf.Tensor) -> Any:
        recorded = tf.minimum(num_steps, int(bool(tf.summary.should_record_summaries())))
        parts = (self.with_summaries, recorded), (self.without_summaries, num_steps - recorded)
        result = None
        for program, steps in parts:
            if steps > 0:
                result = program(iterator, steps)
        return result
