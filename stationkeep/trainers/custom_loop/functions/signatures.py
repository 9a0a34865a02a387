"""Stores how a function was called, without the data, so that a resume can trace it before the loop's first batch."""

import base64
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.struct_pb2 import StructuredValue

from stationkeep._compat import runners as compat
from stationkeep.trainers.custom_loop.functions.arguments import Arguments, is_array, is_data
from stationkeep.trainers.custom_loop.functions.scope import Names

PLAIN = (type(None), bool, int, float, str)
# A string that starts with this stands for the object of that name.
_NAMED = "\0"
# More Python values than this are a batch, and not settings.
_MOST_SETTINGS = 16


def stored(function: str, arguments: Arguments, names: Names, batch: Any) -> dict[str, Any]:
    """Returns the JSON form of a call's arguments. It holds no value of `batch`, which the call was made for."""
    specs, rows = iter(arguments.data_specs()), set(map(id, tf.nest.flatten(batch)))
    leaves = tf.nest.flatten((arguments.args, arguments.kwargs))
    are_settings = sum(type(leaf) in PLAIN for leaf in leaves) <= _MOST_SETTINGS

    def describe(leaf: Any) -> Any:
        if is_data(leaf):
            return next(specs)
        if type(leaf) in PLAIN and (id(leaf) in rows or not are_settings):
            return type(leaf)()
        # By its name, an edit of a rate or a weight shows. Small integers are shared, and so have no name.
        if (type(leaf) not in PLAIN or type(leaf) is float) and (name := names.name_of(leaf)):
            return _NAMED + name
        if type(leaf) in PLAIN:
            return leaf
        raise LookupError(
            f"`{function}` is given a {type(leaf).__name__} that no variable held when the loop began, so a resumed "
            f"run could not find it. Make it before the loop, or bind it: `loop.guard(functools.partial({function}, "
            "...))`."
        )

    encoded = tf.__internal__.saved_model.encode_structure(arguments.mapped(describe)).SerializeToString(
        deterministic=True
    )
    return {"arguments": base64.b64encode(encoded).decode(), "arrays": list(map(is_array, arguments.data()))}


def stand_ins(record: dict[str, Any], names: Names, strategy: tf.distribute.Strategy) -> Arguments:
    """Returns arguments like those that were `stored`, with zeros for their data."""
    structure = tf.__internal__.saved_model.decode_proto(
        StructuredValue.FromString(base64.b64decode(record["arguments"]))
    )
    specs, are_arrays = [], iter(record["arrays"])

    def made(leaf: Any) -> Any:
        if isinstance(leaf, tf.TypeSpec):
            specs.append(leaf)
            zeros = _zeros(leaf, strategy)
            return np.asarray(zeros, str if leaf.dtype == tf.string else None) if next(are_arrays) else zeros
        if not (isinstance(leaf, str) and leaf.startswith(_NAMED)):
            return leaf
        if (name := leaf.removeprefix(_NAMED)) not in names.values:
            raise NameError(f"It was given `{name}`, which the script does not have now.")
        return names.values[name]

    args, kwargs = tf.nest.map_structure(made, structure)
    return Arguments(args, kwargs, specs)


def _zeros(spec: Any, strategy: tf.distribute.Strategy) -> Any:
    if isinstance(spec, tf.TensorSpec):
        return tf.zeros([size or 1 for size in spec.shape] if spec.shape else [], spec.dtype)
    if parts := compat.specs_by_replica(spec):
        return compat.per_replica(
            [_zeros(parts[0], strategy)] * len(strategy.extended.worker_devices), strategy
        )
    return compat.empty_batch(spec)
