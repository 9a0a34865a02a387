"""Reaches into a `StandardTrainer`, Orbit's or ours, and into the distributed datasets that it reads.

A runner keeps its options, loop and iterators private, and a distributed dataset its per-host datasets.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import input_lib

from stationkeep._compat.patches import wrapped_on

# A runner keeps its loop and its iterators in these attributes, and makes them again if they are None.
LOOP = "_train_loop_fn"
ITERATORS = "_train_iter"


def standard_base(runner: Any) -> Any:
    """Returns the `StandardTrainer` class that a runner derives from, or None.

    The class is recognized by name, because importing Orbit would take seconds.
    """
    named = (cls for cls in reversed(type(runner).__mro__) if cls.__name__ == "StandardTrainer")
    return next((cls for cls in named if "create_train_loop_fn" in vars(cls)), None)


def options_of(runner: Any) -> Any:
    return runner._train_options


def evaluates_in_python(evaluator: Any) -> bool:
    return hasattr(evaluator, "_eval_options") and not evaluator._eval_options.use_tf_while_loop


def base_loop_replaced(runner: Any, create: Callable[[], Any]) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which a runner gets its loop from `create`, also through an override's `super()`."""
    return wrapped_on(runner, "create_train_loop_fn", lambda *_: create(), standard_base(runner))


def worker_datasets(data: Any) -> tuple[list[tf.data.Dataset], tf.data.Dataset]:
    """Returns a distributed dataset's per-host datasets, which yield one replica's batches, and their source."""
    if hasattr(data, "_cloned_datasets"):
        return data._cloned_datasets, getattr(data, "_original_dataset", data._cloned_datasets[0])
    return data._datasets, data._datasets[0]


def takes_partial_steps(data: Any) -> bool:
    """Returns whether a replica whose data has ended gets empty batches for as long as another has data."""
    return bool(data._enable_get_next_as_optional)


def empty_batch(spec: Any) -> Any:
    return input_lib._dummy_tensor_fn(spec)


def per_replica(batches: list[Any], strategy: tf.distribute.Strategy) -> Any:
    """Combines one batch for each replica into the value that a distributed iterator would return."""
    return input_lib._create_per_replica(batches, strategy)


def specs_by_replica(spec: Any) -> tuple[Any, ...]:
    """Returns each replica's spec from that of a per-replica value, and nothing from any other."""
    return getattr(spec, "_value_specs", ())
