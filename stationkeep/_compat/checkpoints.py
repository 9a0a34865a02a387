"""Reads and extends `tf.train.Checkpoint` and `tf.train.CheckpointManager`.

No public call lists a checkpoint's keys and values without writing them, adds a child to an object without
setting an attribute, or returns a manager's settings.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph
from tensorflow.python.checkpoint import save_util
from tensorflow.python.training.saving.saveable_object import SaveSpec

from stationkeep._compat.layers import keras_of
from stationkeep._compat.variables import is_variable

__all__ = ["GRAPH_KEY", "TrackableObjectGraph"]

GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
Trackable = tf.__internal__.tracking.Trackable


def is_trackable(value: Any) -> bool:
    return isinstance(value, Trackable)


def as_trackable(value: Any) -> Any:
    """Returns `value` in a form that a checkpoint can hold, or None if `value` holds no state.

    A list, tuple or dict becomes a node with one child for each item that has state.
    """
    if keras_of(value, "Layer") or is_variable(value) or isinstance(value, tf.Module | tf.random.Generator):
        return value
    if not isinstance(value, list | tuple | Mapping):
        return None
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    converted = {str(key): as_trackable(item) for key, item in items}
    children = {name: child for name, child in converted.items() if child is not None}
    if not children:
        return None
    node = Trackable()
    for name, child in children.items():
        node._track_trackable(child, name)
    return node


def checkpoint_of_nodes(graph: TrackableObjectGraph, objects: Mapping[int, Any]) -> tf.train.Checkpoint:
    """Returns a checkpoint that holds only `objects`, each in the place of its node in a saved graph."""
    places, queue = {0: objects[0] if 0 in objects else Trackable()}, [0]
    for node in queue:
        for child in () if node in objects else graph.nodes[node].children:
            if child.node_id not in places:
                places[child.node_id] = objects[child.node_id] if child.node_id in objects else Trackable()
                places[node]._track_trackable(places[child.node_id], child.local_name)
                queue.append(child.node_id)
    return tf.train.Checkpoint(places[0])


def _track_containers(layer: Any) -> None:
    """Adds a Keras 3 layer's lists and dicts to TensorFlow's checkpoints, which Keras silently fails to do."""
    for name in set(layer._tracked):
        if name == "_layers" and getattr(layer, "_functional", None) is not None:
            continue  # A built Sequential is already reachable.
        value = getattr(layer, name, None)
        node = None if is_trackable(value) else as_trackable(value)
        if node is not None:
            layer._track_trackable(node, name, overwrite=True)


def reachable(root: Any, avoiding: Callable[[Any], bool] = lambda _: False) -> dict[str, Any]:
    """Returns every object that a checkpoint of `root` holds, keyed by its shortest path.

    On the way, it attaches the state that Keras 3 leaves out of checkpoints.
    """
    paths = {"": root}
    seen = {id(root)}
    queue = [("", root)]
    for path, node in queue:
        if keras_of(node, "Layer") == "keras":
            _track_containers(node)
        elif keras_of(node, "MultiOptimizer"):  # Keras leaves the state of its parts out, too.
            for index, part in enumerate(node.optimizers):
                node._track_trackable(part, f"optimizer-{index}", overwrite=True)
        for name, child in tf.train.TrackableView.children(node).items():
            if id(child) not in seen and not avoiding(child):
                seen.add(id(child))
                child_path = f"{path}/{name}".lstrip("/")
                paths[child_path] = child
                queue.append((child_path, child))
    return paths


def describe(checkpoint: tf.train.Checkpoint) -> tuple[TrackableObjectGraph, list[Any], dict[str, Any]]:
    """Returns a checkpoint's object graph, the object of each node, and the unread value of each key."""
    view = checkpoint._saver._graph_view
    reachable(view.root)
    nodes, _ = save_util._gather_trackable_data(view, None)
    by_object, _, registered_savers, graph = save_util.serialize_graph_view(view)
    if registered_savers:
        raise ValueError(f"Objects that write their own files cannot be saved: {sorted(registered_savers)}")
    values = {key: value for values in by_object.values() for key, value in values.items()}
    return graph, [node.trackable for node in nodes], values


def read_slices(value: Any) -> Iterator[tuple[str, tf.Tensor]]:
    """Reads a value that `describe` returned, and yields each slice's specification and tensor."""
    for specification, part in (value if isinstance(value, dict) else {"": value}).items():
        tensor = part.tensor if isinstance(part, SaveSpec) else part
        if tensor is not None:
            yield specification, tf.convert_to_tensor(tensor() if callable(tensor) else tensor)


def override_methods(manager: tf.train.CheckpointManager, methods: type) -> None:
    """Changes a manager's class in place, so that `methods` override those of `CheckpointManager`.

    The methods of a user's subclass still come first, and reach `methods` through `super()`.
    """
    if not isinstance(manager, methods):
        base = type(manager)
        bases = (methods,) if base is tf.train.CheckpointManager else (base, methods)
        manager.__class__ = type(base.__name__, bases, {})


class ManagerFields:
    """Exposes a `CheckpointManager`'s settings and the step of its last save."""

    def __init__(self, manager: tf.train.CheckpointManager) -> None:
        self._manager = manager
        self.name: str = os.path.basename(manager._checkpoint_prefix)
        self.max_to_keep: int | None = manager._max_to_keep
        self.keep_every_n_hours: float | None = manager._keep_checkpoint_every_n_hours
        self.init_fn: Callable[[], object] | None = manager._init_fn
        self.step_counter: tf.Variable | None = getattr(manager, "_step_counter", None)

    @property
    def last_saved_step(self) -> int | None:
        return getattr(self._manager, "_last_checkpoint_step", None)

    @last_saved_step.setter
    def last_saved_step(self, step: int | None) -> None:
        self._manager._last_checkpoint_step = step
