"""The arguments of one call of a guarded function: the tensors among them, and what a trace depends on."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat import runners as compat
from stationkeep._compat.variables import is_variable
from stationkeep.data.stream import Stream
from stationkeep.distribute.replicas import Replicas, Shards, rows_in

_ITERATORS = (tf.data.Iterator, tf.distribute.DistributedIterator)


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufcSU"


def is_data(leaf: Any) -> bool:
    """Returns whether a `tf.function` would take it as a tensor, and not be traced for its value."""
    is_composite = isinstance(leaf, tf.__internal__.CompositeTensor) and not is_variable(leaf)
    return isinstance(leaf, tf.Tensor) or is_array(leaf) or is_composite


def _as_tensor(leaf: Any) -> Any:
    return tf.convert_to_tensor(leaf) if is_array(leaf) else leaf


def _identity(leaf: Any) -> Any:
    try:
        hash(leaf)
    except TypeError:
        return id(leaf)
    return type(leaf), leaf


def _key_of(value: Any, flat: list[tf.Tensor]) -> Any:
    """Returns what a trace depends on, and adds the value's tensors to `flat` in the order of `tf.nest.flatten`."""
    if isinstance(value, tf.Tensor):
        flat.append(value)
        return value.dtype, value.shape
    if isinstance(value, tuple | list):
        return type(value), *[_key_of(each, flat) for each in value]
    if isinstance(value, dict):
        return dict, *[(name, _key_of(value[name], flat)) for name in sorted(value)]
    if tf.nest.is_nested(value):
        return type(value), _key_of(tf.nest.flatten(value), flat)
    if not is_data(value):
        return _identity(value)
    flat += tf.nest.flatten(tensor := _as_tensor(value), expand_composites=True)
    return tf.type_spec_from_value(tensor)


@dataclasses.dataclass(eq=False)
class Arguments:
    """What a function is called with.

    Attributes:
        specs: The types of the data in them, where those are not simply the data's own.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    specs: list[Any] | None = None

    def key_and_tensors(self) -> tuple[Hashable, list[tf.Tensor]]:
        """Returns a key that is equal for calls which can share a trace, and the tensors to call that trace with."""
        flat: list[tf.Tensor] = []
        return _key_of((self.args, self.kwargs) if self.kwargs else self.args, flat), flat

    def key_without_shapes(self) -> Hashable:
        return _key_of(self.mapped(lambda leaf: is_data(leaf) or leaf), [])

    def mapped(self, function: Callable[[Any], Any]) -> Any:
        """Returns the pair of `args` and `kwargs`, with each leaf passed through `function`."""
        return tf.nest.map_structure(function, (self.args, self.kwargs))

    def data(self) -> list[Any]:
        """Returns the tensors and arrays, as they were given."""
        return list(filter(is_data, tf.nest.flatten((self.args, self.kwargs))))

    def data_specs(self) -> list[Any]:
        if any(isinstance(leaf, _ITERATORS) for leaf in tf.nest.flatten((self.args, self.kwargs))):
            raise TypeError(
                "A guarded function was given an iterator, whose position no checkpoint would hold. Pass it the "
                "batch: `for batch in loop.batches(dataset): train_step(batch)`."
            )
        return self.specs or [tf.type_spec_from_value(_as_tensor(leaf)) for leaf in self.data()]

    def with_data(self, data: Sequence[Any]) -> "Arguments":
        given = iter(data)
        args, kwargs = self.mapped(lambda leaf: next(given) if is_data(leaf) else leaf)
        return Arguments(args, kwargs, self.specs)


@dataclasses.dataclass(eq=False)
class Invocation:
    """A call that has been made. As the key of a dict, it goes with its data through a diagnosis.

    Attributes:
        run: Calls the function with other data in its arguments.
        prefix: Stands before the names of its data in a diagnosis.
    """

    run: Callable[[Arguments, list[Any]], Any]
    arguments: Arguments
    replicas: Replicas
    prefix: str

    def shards(self) -> Shards:
        """Returns the data as each replica has it, without the other arguments."""
        replicas, args, kwargs = self.replicas, self.arguments.args, self.arguments.kwargs
        values = [*args, *(kwargs[name] for name in sorted(kwargs))]
        with_data = tuple(value for value in values if any(map(is_data, tf.nest.flatten(value))))

        def on_replica(index: int) -> Any:
            def own(leaf: Any) -> Any:
                parts = replicas.local_parts(_as_tensor(leaf)) if is_data(leaf) else [None]
                return parts[index % len(parts)]

            return tf.nest.map_structure(own, with_data[0] if len(with_data) == 1 else with_data)

        return replicas.split({self: list(map(on_replica, range(len(replicas.ids))))})

    def repeat(self, by_replica: list[Any]) -> Any:
        """Makes the call again, with other data in the form that `shards` has."""
        flat = ([leaf for leaf in tf.nest.flatten(batch) if leaf is not None] for batch in by_replica)

        def joined(given: Any, *parts: Any) -> Any:
            if isinstance(given, tf.distribute.DistributedValues):
                return compat.per_replica(list(parts), self.replicas.strategy)
            return parts[0]

        return self.run(self.arguments, list(map(joined, self.arguments.data(), *flat)))


class ArgumentStream(Stream):
    """Stands for the training data in a diagnosis, whose batches are what `Invocation.shards` gives."""

    name = "data"
    element_spec = ()

    def __init__(self, replicas: Replicas) -> None:
        self.replicas = replicas

    def pieces(self, shards: Shards) -> list[tuple[str, int, int, int, Any]]:
        [(invocation, by_replica)] = shards.batches[0].items()
        own = zip(self.replicas.ids, by_replica, strict=True)
        return [(invocation.prefix, 0, replica, _rows_in(batch), batch) for replica, batch in own]


def _rows_in(batch: Any) -> int:
    with contextlib.suppress(StopIteration):  # A generator's step may take no data.
        return int(rows_in(batch))
    return 0
