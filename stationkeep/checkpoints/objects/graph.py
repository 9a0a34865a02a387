"""Walks the live objects of a checkpoint, and takes snapshots of their values."""

import dataclasses
import functools
from collections.abc import Collection, Iterator
from typing import Any

import tensorflow as tf

from stationkeep._compat import checkpoints as compat
from stationkeep._compat.layers import keras_of, layers_in, learned_weights
from stationkeep._compat.mesh.values import to_host
from stationkeep._compat.variables import HOST, is_undistributed, is_variable, plain
from stationkeep.checkpoints.files import bundles
from stationkeep.checkpoints.objects.layer_constants import LayerConstants
from stationkeep.optimization.adapters import adapt, is_optimizer
from stationkeep.optimization.batch_statistics import AveragedStatistics

Snapshot = dict[bundles.Key, tf.Tensor]
# The names of edges that this package adds to an optimizer's node. TensorFlow ignores them.
SLOT_OWNER, OPTIMIZER_CLASS = "_slot_owner-", "_optimizer_class-"
_LOCAL_HOST = f"/job:localhost/replica:0/task:0{HOST}"
_VALUE_SUFFIX = "/.ATTRIBUTES/"


@dataclasses.dataclass(frozen=True)
class Value:
    """A node of the object graph that holds data."""

    node: int
    keys: tuple[str, ...]
    # A variable's name, such as "dense/kernel". It is empty for other objects.
    name: str
    variable: tf.Variable | None = None

    @property
    def path(self) -> str:
        return self.keys[0].partition(_VALUE_SUFFIX)[0]

    def __str__(self) -> str:
        # Keras 3's shortest path to a weight is through its optimizer's lists, which would only mislead.
        if self.name and self.path.startswith("optimizer/"):
            return self.name
        return f"{self.path} ({self.name})" if self.name else self.path


def values_of(graph: compat.TrackableObjectGraph) -> dict[int, Value]:
    values = {}
    for node, proto in enumerate(graph.nodes):
        if proto.attributes:
            keys = tuple(attribute.checkpoint_key for attribute in proto.attributes)
            values[node] = Value(node, keys, short_name(proto.attributes[0].full_name))
    return values


def reached_from(graph: compat.TrackableObjectGraph, start: int, avoiding: Collection[int]) -> set[int]:
    reached, queue = {start}, [start]
    for node in queue:
        children = {c.node_id for c in graph.nodes[node].children if c.node_id not in avoiding} - reached
        reached |= children
        queue += children
    return reached


def short_name(name: str) -> str:
    """Returns a variable's name as `layer/variable`."""
    return "/".join(name.partition(":")[0].split("/")[-2:])


def read(variable: tf.Variable) -> tf.Tensor:
    """Returns a variable's value on the host. Later updates leave it intact, since variables copy on write."""
    # A model has thousands of variables, and each eager operation saved on them shortens the stall.
    value = variable.value() if is_undistributed(variable) else to_host(variable.read_value())
    if value.device == _LOCAL_HOST:
        return value
    with tf.device(HOST):
        return tf.identity(value)


class LiveGraph:
    """The object graph of a `tf.train.Checkpoint`. It stays valid until variables are added or removed."""

    def __init__(self, checkpoint: tf.train.Checkpoint) -> None:
        self.proto, self.objects, self._unread = compat.describe(checkpoint)
        for node, item in zip(self.proto.nodes, self.objects, strict=True):
            if is_variable(item) and hasattr(item, "path"):
                node.attributes[0].full_name = item.path
        self.values = values_of(self.proto)
        for node, item in enumerate(self.objects):
            if node in self.values and is_variable(item):
                self.values[node] = dataclasses.replace(self.values[node], variable=plain(item))
        self.optimizers = {node: item for node, item in enumerate(self.objects) if is_optimizer(item)}
        self.optimizer_nodes = self._owned_by(self.optimizers)
        self.metric_nodes = self._owned_by(
            {n for n, item in enumerate(self.objects) if keras_of(item, "Metric")}
        )
        self._describe_optimizers()
        self.constants = LayerConstants(self.objects)
        self._serialized = tf.constant(self.proto.SerializeToString())

    def _owned_by(self, owners: Collection[int]) -> set[int]:
        """Returns the nodes that the root reaches only through `owners`, and the owners' slots."""
        reached = reached_from(self.proto, 0, avoiding=owners)
        slots = {s.slot_variable_node_id: n for n, p in enumerate(self.proto.nodes) for s in p.slot_variables}
        return {
            node
            for node in range(len(self.objects))
            if (slots[node] in owners if node in slots else node not in reached)
        }

    def _describe_optimizers(self) -> None:
        """Records each optimizer's class, and the owners of slots that restore by position, to detect reordering."""
        nodes = {id(value.variable): node for node, value in self.values.items()}
        variables = [value.variable for value in self.values.values() if value.variable is not None]
        for node, optimizer in self.optimizers.items():
            adapter, edges = adapt(optimizer), self.proto.nodes[node].children
            if adapter.ema is not None:  # The optimizer inside has a node of its own.
                continue
            edges.add(node_id=node, local_name=f"{OPTIMIZER_CLASS}{adapter.class_name}")
            # Other slots are tied to their variables already, and a restore creates them in another order.
            owners = adapter.slot_owners(variables) if adapter.restores_by_position else ()
            for position, (_, variable) in enumerate(owners):
                if id(variable) in nodes:
                    edges.add(node_id=nodes[id(variable)], local_name=f"{SLOT_OWNER}{position}")

    @property
    def only_variables(self) -> bool:
        """Returns whether all values are variables. Only then is a later `snapshot` up to date.

        Other objects were read once, when the graph was built.
        """
        return all(value.variable is not None for value in self.values.values())

    def snapshot(self) -> Snapshot:
        tensors: Snapshot = {compat.GRAPH_KEY: self._serialized}
        tensors.update(self.constants.read().items())
        for value in self.values.values():
            if value.variable is not None:
                tensors[value.keys[0]] = read(value.variable)
                continue
            for key in value.keys:
                tensors.update(self._read_object(key))
        return tensors

    def _read_object(self, prefix: str) -> Iterator[tuple[bundles.Key, tf.Tensor]]:
        # An iterator's or a table's tensors have keys that extend the one in the graph.
        for key, unread in self._unread.items():
            if key.startswith(prefix):
                for specification, tensor in compat.read_slices(unread):
                    yield ((key, specification) if specification else key), tensor

    def weights(self) -> list[Value]:
        """Returns the floating-point variables, including slots and averages, except for the metrics' variables."""
        return [
            value
            for node, value in self.values.items()
            if value.variable is not None
            and value.variable.dtype.is_floating
            and node not in self.metric_nodes
        ]

    @functools.cached_property
    def frozen_keys(self) -> set[str]:
        """Returns the checkpoint keys of the weights that are not trainable, and of their averages."""
        layers = layers_in(self.objects)
        frozen = {
            id(plain(weight)) for layer in layers if not layer.trainable for weight in learned_weights(layer)
        }
        frozen |= {
            id(plain(item))
            for node, item in enumerate(self.objects)
            if is_variable(item) and not item.trainable and node not in self.optimizer_nodes
        }
        pairs = (pair for optimizer in self.optimizers.values() for pair in adapt(optimizer).averages.pairs())
        frozen |= {id(average) for weight, average in pairs if id(weight) in frozen}
        return {value.keys[0] for value in self.values.values() if id(value.variable) in frozen}

    def averaged_statistics(self) -> list[AveragedStatistics]:
        """Returns the BatchNorm statistics of each average that the optimizers keep."""
        return [
            each.statistics
            for optimizer in self.optimizers.values()
            for each in adapt(optimizer).averages.ours
        ]

    def non_finite(self, snapshot: Snapshot) -> list[Value]:
        return [value for value in self.weights() if not bundles.is_finite(snapshot[value.keys[0]])]


def variables_by_path(root: Any) -> dict[str, Any]:
    """Returns the variables under `root` by their attribute path, which contains no automatic layer names."""
    return {path: item for path, item in compat.reachable(root, is_optimizer).items() if is_variable(item)}
