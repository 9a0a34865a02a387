"""Implements a strategy whose single replica spans a DTensor mesh.

`tf.distribute` defines a strategy by private methods, so a new one has to override them.
"""

import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stationkeep._compat.layers import keras_of
from stationkeep._compat.mesh import graphs as mesh_graphs
from stationkeep._compat.mesh import values as mesh_values
from stationkeep._compat.mesh.variable import MeshVariable
from stationkeep._compat.variables import HOST

dtensor = tf.experimental.dtensor


class MeshStrategy(tf.distribute.Strategy):
    # tf_keras allows mixed_float16 only if this is not None, and `Model.summary` fails if it is true.
    _mesh = False


class MeshExtended(tf.distribute.StrategyExtended):
    """Runs one replica on a mesh. Values are global, so every reduction across replicas is the identity.

    Args:
        strategy: The strategy that owns this object.
        mesh: Where variables live and steps run.
        choose_layout: Gives a new variable's layout from its path and shape.
        distribute_dataset: Wraps a dataset so that its batches arrive on the mesh.
    """

    _num_replicas_in_sync = 1
    experimental_between_graph = False
    experimental_should_init = should_checkpoint = should_save_summary = True

    def __init__(
        self, strategy: MeshStrategy, mesh: Any, choose_layout: Callable, distribute_dataset: Callable
    ) -> None:
        super().__init__(strategy)
        self.mesh = mesh
        self._choose_layout = choose_layout
        self._distribute_dataset = distribute_dataset
        with tf.init_scope():
            self._anchor = MeshVariable(mesh_values.replicated(0.0, mesh), trainable=False)

    @property
    def worker_devices(self) -> tuple[str, ...]:
        return tuple(self.mesh.local_devices())

    @property
    def parameter_devices(self) -> tuple[str, ...]:
        return self.worker_devices

    def variable_created_in_scope(self, v: Any) -> bool:
        variable = _unwrapped(v)
        return isinstance(variable, MeshVariable) and variable.layout.mesh == self.mesh

    def value_container(self, value: Any) -> Any:
        return value

    def _create_variable(self, next_creator: Callable, **kwargs: Any) -> MeshVariable:
        for unknown in ("use_resource", "expected_shape", "experimental_enable_variable_lifting"):
            kwargs.pop(unknown, None)
        like = _unwrapped(kwargs.pop("colocate_with", None))
        initial = kwargs.pop("initial_value")
        path = _path(kwargs.get("name"), initial)
        if tf.is_symbolic_tensor(initial):
            initial = tf.get_static_value(initial)
            if initial is None:
                raise ValueError(
                    f"The initial value of {path!r} is computed inside a tf.function, which a mesh does not "
                    "allow. Pass a callable, or create the variable beforehand."
                )
        with tf.init_scope():
            # The initializer runs once, on the host: a mesh has no stateful random numbers, and every
            # copy must be the same.
            with tf.device(HOST):
                initial = _unwrapped(initial() if callable(initial) else initial)
                if isinstance(initial, MeshVariable) and like is None:
                    like = initial
                value = mesh_values.to_host(tf.convert_to_tensor(initial, kwargs.get("dtype")))
            if like is None:
                layout = self._choose_layout(path, value.shape)
            elif self.variable_created_in_scope(like) and like.shape == value.shape:
                layout = like.layout
            else:
                layout = dtensor.Layout.replicated(self.mesh, value.shape.rank)
            return MeshVariable(mesh_values.to_mesh(value, layout), **kwargs)

    def call_for_each_replica(self, fn: Callable, args: tuple = (), kwargs: dict | None = None) -> Any:
        with tf.distribute.ReplicaContext(self._container_strategy(), 0), mesh_graphs.explaining_failures():
            results = self._call_on_mesh(fn, args, kwargs or {})
        if tf.inside_function():
            mesh_graphs.bind_to_mesh(tf.compat.v1.get_default_graph(), self._anchor)
        return results

    def _update(self, var: Any, fn: Callable, args: tuple, kwargs: dict, group: bool) -> Any:
        variable = _unwrapped(var)
        is_split = isinstance(variable, MeshVariable) and not variable.layout.is_fully_replicated()
        if is_split and getattr(fn, "__module__", "").endswith("optimizers.legacy.optimizer_v2"):
            raise ValueError(  # Their fused kernels make DTensor abort the process.
                f"A legacy optimizer cannot update {variable.name!r}, which `layouts` splits. "
                "Use one from `tf_keras.optimizers` or `keras.optimizers`."
            )
        args, kwargs = tf.nest.map_structure(_dense, (args, kwargs))
        result = self._call_on_mesh(fn, (var, *args), kwargs)
        return result if group else (result,)

    def _call_on_mesh(self, fn: Callable, args: tuple, kwargs: dict) -> Any:
        def lift(leaf: Any) -> Any:
            is_ordinary = isinstance(leaf, tf.__internal__.EagerTensor) and not mesh_values.is_on_mesh(leaf)
            if not is_ordinary:
                return leaf
            with tf.init_scope():
                return mesh_values.replicated(leaf, self.mesh)

        args, kwargs = tf.nest.map_structure(lift, (args, kwargs))
        with mesh_values.running_on(self.mesh):
            return fn(*args, **kwargs)

    def _experimental_distribute_dataset(self, dataset: tf.data.Dataset, options: Any) -> Any:
        return self._distribute_dataset(dataset)

    def _distribute_datasets_from_function(self, dataset_fn: Callable, options: Any) -> Any:
        return self._distribute_dataset(dataset_fn(tf.distribute.InputContext()))

    def _experimental_distribute_values_from_function(self, value_fn: Callable) -> Any:
        return value_fn(tf.distribute.experimental.ValueContext())

    def _reduce_to(self, reduce_op: Any, value: Any, destinations: Any, options: Any) -> Any:
        return value

    def _replica_ctx_all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        return tf.nest.map_structure(_dense, value)

    def _gather_to_implementation(self, value: Any, destinations: Any, axis: int, options: Any) -> Any:
        return value

    def _local_results(self, value: Any) -> tuple:
        return (value,)

    def _get_local_replica_id(self, replica_id_in_sync_group: Any) -> int:
        return 0

    def _in_multi_worker_mode(self) -> bool:
        return False

    def _use_merge_call(self) -> bool:
        return False


def _path(name: str | None, initial_value: Any) -> str:
    """Returns a new variable's name, prefixed with the names of its layers, as in "model/dense/kernel"."""
    # Keras 3 may create a variable after its layer's name scope has closed. Its initializer knows the owner.
    if inspect.isfunction(initial_value) and str(initial_value.__module__).startswith("keras."):
        owner: Any = inspect.getclosurevars(initial_value).nonlocals.get("self")
        if keras_of(owner, "Variable"):
            return owner.path
    return f"{tf.get_current_name_scope()}/{name or 'Variable'}".lstrip("/")


def _unwrapped(variable: Any) -> Any:
    """Returns the `MeshVariable` inside an AutoCastVariable or a Keras 3 variable, and any other value unchanged."""
    inner = getattr(variable, "_variable", getattr(variable, "_value", None))
    return inner if isinstance(inner, MeshVariable) else variable


def _dense(value: Any) -> Any:
    """Converts a sparse gradient, such as an embedding's, to a dense one, since a mesh cannot apply it."""
    return tf.convert_to_tensor(value) if isinstance(value, tf.IndexedSlices) else value
