"""Feeds a mesh from an ordinary dataset.

A function on a mesh cannot read a plain iterator, and DTensor's own drops partial batches and breaks once
exhausted. So the host reads each batch, and an iterator given to a `tf.function` hands one over per call.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from stationkeep._compat.mesh import values as mesh_values
from stationkeep.distribute import layouts

_ONE_BATCH_A_CALL = (
    "Under SPMDStrategy a tf.function gets one batch a call, from an iterator passed to it as an argument. "
    "Loop over the steps in Python: in Keras, leave `steps_per_execution` at 1, and in an Orbit runner, "
    "set `use_tf_while_loop=False`."
)


def put_batch(batch: Any, mesh: Any) -> Any:
    """Puts a nest of host tensors on the mesh: split on the batch axis if that divides, else replicated."""

    def put(leaf: Any) -> Any:
        if leaf is None:
            return None
        if isinstance(leaf, tf.RaggedTensor | tf.SparseTensor):
            raise ValueError(f"SPMDStrategy takes dense batches only. Received a {type(leaf).__name__}.")
        tensor = tf.convert_to_tensor(leaf)
        return mesh_values.to_mesh(tensor, layouts.batch_layout(mesh, tensor.shape))

    return tf.nest.map_structure(put, batch)


class MeshDataset(tf.distribute.DistributedDataset):
    def __init__(self, dataset: tf.data.Dataset, mesh: Any) -> None:
        self._dataset = dataset
        self._mesh = mesh

    @property
    def element_spec(self) -> Any:
        return self._dataset.element_spec

    @property
    def cardinality(self) -> tf.Tensor:
        return self._dataset.cardinality()

    def __iter__(self) -> "MeshIterator":
        if not tf.executing_eagerly():
            raise ValueError(_ONE_BATCH_A_CALL)
        return MeshIterator((put_batch(batch, self._mesh) for batch in self._dataset), self.element_spec)


class MeshIterator:
    """An iterator over batches on a mesh, usable only in the graph (or the eager code) that created it."""

    def __init__(self, batches: Iterator, element_spec: Any) -> None:
        self.element_spec = element_spec
        self._batches = batches
        self._graph = _current_graph()
        self._ahead: list = []

    def __iter__(self) -> "MeshIterator":
        return self

    def __next__(self) -> Any:
        self._peek()
        return self._ahead.pop()

    def get_next(self) -> Any:
        self._peek_or_out_of_range()
        return next(self)

    def _peek(self) -> Any:
        # In a loop's body, or captured by a function, one batch would silently serve for every step.
        if _current_graph() is not self._graph:
            raise ValueError(_ONE_BATCH_A_CALL)
        if not self._ahead:
            self._ahead.append(next(self._batches))
        return self._ahead[0]

    def _peek_or_out_of_range(self) -> Any:
        try:
            return self._peek()
        except StopIteration:
            raise tf.errors.OutOfRangeError(None, None, "End of sequence") from None

    def _hand_over(self) -> Any:
        return next(self)

    def __tf_tracing_type__(self, context: Any) -> "_NextBatch":
        leaves = tf.nest.flatten(self._peek_or_out_of_range())
        specs = tuple(None if leaf is None else tf.TensorSpec(leaf.shape, leaf.dtype) for leaf in leaves)
        return _NextBatch(specs, repr(self.element_spec), self.element_spec)


class _Argument(MeshIterator):
    """The stand-in for an iterator while a function is traced. TensorFlow flattens it to find the inputs."""

    def __init__(self, batch: Any, element_spec: Any) -> None:
        super().__init__(_only(batch), element_spec)
        self._batch = batch

    def _hand_over(self) -> Any:
        # TensorFlow also unpacks the argument once before the graph has inputs. That must not use up the batch.
        return next(self) if tf.compat.v1.get_default_graph().inputs else self._batch

    def __tf_flatten__(self) -> tuple:
        return self, (self._batch,)

    @classmethod
    def __tf_unflatten__(cls, original: "_Argument", components: tuple) -> "_Argument":
        return original


@dataclasses.dataclass(frozen=True)
class _NextBatch(tf.types.experimental.TraceType):
    """The trace type of an iterator: a `tf.function` sees the tensors of the next batch, with exact shapes."""

    specs: tuple
    structure: str
    element_spec: Any = dataclasses.field(compare=False)

    def is_subtype_of(self, other: Any) -> bool:
        return self == other

    def most_specific_common_supertype(self, others: Sequence[Any]) -> "_NextBatch | None":
        return self if all(self == other for other in others) else None

    def placeholder_value(self, placeholder_context: Any) -> MeshIterator:
        leaves = [spec and spec.placeholder_value(placeholder_context) for spec in self.specs]
        return _Argument(tf.nest.pack_sequence_as(self.element_spec, leaves), self.element_spec)

    def flatten(self) -> list:
        return [spec for spec in self.specs if spec is not None]

    def to_tensors(self, value: MeshIterator) -> list:
        return [leaf for leaf in tf.nest.flatten(value._hand_over()) if leaf is not None]


def _only(batch: Any) -> Iterator:
    yield batch
    raise ValueError(_ONE_BATCH_A_CALL)


def _current_graph() -> tf.Graph | None:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
