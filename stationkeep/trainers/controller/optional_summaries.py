"""Compiles one function twice, so that steps which record no summaries do not pay for them."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf


class OptionalSummariesFunction:
    """Offers `function` as two `tf.function`s: `with_summaries` and `without_summaries`.

    On a TPU, a summary op stalls the device at every step, even at those where it records nothing. The
    second program holds no such ops. A subclass's `__call__` chooses between the two, and the subclass can
    decorate functions and methods alike. `tf_function_kwargs` go to both `tf.function`s.

    ```pycon
    >>> recording = OptionalSummariesFunction(tf.summary.should_record_summaries)
    >>> with tf.summary.create_file_writer("logs").as_default():
    ...     bool(recording.with_summaries()), bool(recording.without_summaries())
    (True, False)
    ```
    """

    def __init__(self, function: Callable[..., Any], **tf_function_kwargs: Any) -> None:
        @functools.wraps(function)
        def muted(*args: Any, **kwargs: Any) -> Any:
            with tf.summary.record_if(False):
                return function(*args, **kwargs)

        self.with_summaries = tf.function(function, **tf_function_kwargs)
        self.without_summaries = tf.function(muted, **tf_function_kwargs)

    def __get__(self, instance: Any, owner: type | None) -> "OptionalSummariesFunction":
        if instance is None:
            return self
        # A `tf.function` keeps its traces per instance, so binding anew at each access traces nothing.
        bound = copy.copy(self)
        for program in ("with_summaries", "without_summaries"):
            setattr(bound, program, getattr(self, program).__get__(instance, owner))
        return bound
