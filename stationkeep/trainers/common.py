"""Small helpers for writing a runner."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import tensorflow as tf


def create_global_step() -> tf.Variable:
    """Returns an int64 step counter at 0. When all replicas add 1 to it, it goes up by 1.

    ```pycon
    >>> int(create_global_step().assign_add(1))
    1
    ```
    """
    once_per_step = tf.VariableAggregation.ONLY_FIRST_REPLICA
    return tf.Variable(0, name="global_step", dtype=tf.int64, aggregation=once_per_step, trainable=False)


def get_value(x: Any) -> Any:
    """Returns a tensor's or variable's NumPy value, and anything else as it is.

    ```pycon
    >>> print(get_value(tf.constant(2)), get_value("two"))
    2 two
    ```
    """
    return x.numpy() if tf.is_tensor(x) else x


def make_distributed_dataset(
    strategy: tf.distribute.Strategy | None,
    dataset_or_fn: tf.data.Dataset | Callable[..., tf.data.Dataset],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Spreads input over the replicas of `strategy`, or of the current strategy if it is None.

    A dataset's batches are split between the replicas. A function is called once per worker, with `args`
    and `kwargs`, and each batch of its dataset goes whole to one replica. If the function has a parameter
    named `input_context`, that receives the worker's `tf.distribute.InputContext`. The keyword
    `input_options` goes to the strategy instead of the function.

    ```pycon
    >>> data = make_distributed_dataset(None, tf.data.Dataset.range, 3)
    >>> [int(x) for x in data]
    [0, 1, 2]
    ```
    """
    strategy = strategy or tf.distribute.get_strategy()
    options = kwargs.pop("input_options", None)
    if isinstance(dataset_or_fn, tf.data.Dataset):
        if args or kwargs:
            warnings.warn(
                f"`dataset_or_fn` is a dataset, so these arguments are not used: {[*args, *kwargs]!r}",
                stacklevel=2,
            )
        return strategy.experimental_distribute_dataset(dataset_or_fn, options)
    if not callable(dataset_or_fn):
        raise ValueError(
            "`dataset_or_fn` must be a `tf.data.Dataset` or a function that returns one. "
            f"Received: {dataset_or_fn!r}"
        )
    wants_context = "input_context" in inspect.signature(dataset_or_fn).parameters

    def build(context: tf.distribute.InputContext) -> tf.data.Dataset:
        return dataset_or_fn(*args, **(kwargs | {"input_context": context} if wants_context else kwargs))

    return strategy.distribute_datasets_from_function(build, options)
