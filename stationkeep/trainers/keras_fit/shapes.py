"""Chooses the shapes that a step is traced for, where the data does not declare them.

Keras 3 traces its step for the batch at hand. A compiled loop has one trace for all batches, so it is traced for the
loosest shapes that the step accepts.
"""

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from stationkeep.data.stream import Stream

# A shape for each dense part of a batch, and None for each other part.
Shapes = list[tf.TensorShape | None]
# Takes an axis, its size in the first batch and the rank, and returns whether to treat that size as fixed.
_Rule = Callable[[int, int, int], bool]
_RULES: list[_Rule] = [
    lambda axis, size, rank: axis > 0 and size == 1,  # A loss lines up its labels by such an axis.
    lambda axis, size, rank: axis > 0 and (size == 1 or axis == rank - 1),
    lambda axis, size, rank: axis > 0,
    lambda axis, size, rank: True,
]


def _declared(stream: Stream) -> Shapes:
    specs = tf.nest.flatten(stream.element_spec)
    return [spec.shape if isinstance(spec, tf.TensorSpec) else None for spec in specs]


def _by_rule(stream: Stream, batch: Any, rule: _Rule) -> Shapes:
    found: Shapes = []
    for declared, part in zip(_declared(stream), tf.nest.flatten(batch), strict=True):
        shape = None if declared is None else declared.merge_with(_fixed(part.shape, rule))
        is_split = stream.replicas.count > 1 and shape is not None and shape.rank
        found.append(tf.TensorShape([None, *shape[1:]]) if is_split else shape)  # type: ignore[index]
    return found


def to_build_on(stream: Stream) -> Shapes:
    """Returns the first batch's shapes if the declared ones leave the number of features open, or else `[]`."""
    specs = (each for each in tf.nest.flatten(stream.element_spec) if isinstance(each, tf.TensorSpec))
    is_open = any(s.shape.rank is None or (s.dtype.is_floating and None in s.shape[1:][-1:]) for s in specs)
    return _by_rule(stream, stream.first_batch(), _RULES[2]) if is_open else []


def candidates(stream: Stream) -> Iterator[Shapes]:
    """Yields ever stricter shapes to trace for. It reads a batch only if the declared shapes are not enough."""
    declared = _declared(stream)
    tried = [repr(declared)]
    if all(shape is None or shape.rank is not None for shape in declared):
        yield []
    batch = stream.first_batch()
    for shapes in (_by_rule(stream, batch, rule) for rule in _RULES):
        if repr(shapes) not in tried:
            tried.append(repr(shapes))
            yield shapes


def _fixed(shape: tf.TensorShape, rule: _Rule) -> list[int | None]:
    return [size if rule(axis, size, len(shape)) else None for axis, size in enumerate(shape)]


def with_shapes(batch: Any, shapes: Shapes) -> Any:
    """Returns the batch with `shapes` set on its parts. A batch that does not fit raises when the step runs."""
    if not shapes:
        return batch
    parts = zip(tf.nest.flatten(batch), shapes, strict=True)
    return tf.nest.pack_sequence_as(
        batch, [x if shape is None else tf.ensure_shape(x, shape) for x, shape in parts]
    )
