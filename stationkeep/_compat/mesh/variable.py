"""Defines a DTensor variable that takes ordinary tensors and writes ordinary checkpoints.

A new kind of variable needs TensorFlow's private base class, and its private methods for saving.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable
from tensorflow.python.training.saving.saveable_object import SaveableObject, SaveSpec

from stationkeep._compat.mesh import values as mesh_values
from stationkeep._compat.variables import HOST

# The checkpoint format fixes this: every variable's key ends in "/.ATTRIBUTES/VARIABLE_VALUE".
_VALUE_KEY = "VARIABLE_VALUE"


class MeshVariable(BaseResourceVariable):
    """Acts as a DTensor in a step or a `tf.function`, and as an ordinary, whole tensor in other eager code.

    Only `read_value()` always gives a DTensor, because `dtensor.fetch_layout` relies on that.
    """

    def __init__(self, initial_value: tf.Tensor, **kwargs: Any) -> None:
        # A subclass of DVariable would not do: eager operations read its handle without calling `value`.
        source = tf.experimental.dtensor.DVariable(initial_value, **kwargs)
        self._source = source
        self.layout = source.layout
        public = ("trainable", "shape", "dtype", "handle", "constraint", "synchronization", "aggregation")
        name = source.name.removesuffix(":0")
        super().__init__(
            **{field: getattr(source, field) for field in public},
            name=name,
            unique_id=source._unique_id,
            handle_name=name,
            distribute_strategy=source._distribute_strategy,
        )

    def __deepcopy__(self, memo: dict) -> "MeshVariable":
        name = self.name.removesuffix(":0")
        fields = {"trainable": self.trainable, "constraint": self.constraint, "name": name}
        return MeshVariable(self.read_value(), distribute_strategy=self._distribute_strategy, **fields)

    @property
    def device(self) -> str:
        return HOST if mesh_values.running_on_host() else super().device

    def value(self) -> tf.Tensor:
        on_mesh = super().value()
        if not mesh_values.running_on_host():
            return on_mesh
        with record.stop_recording():
            whole = mesh_values.to_host(on_mesh)
        record.record_operation("ReadVariableOp", [whole], [self.handle], lambda gradient: [gradient])
        return whole

    def read_value(self) -> tf.Tensor:
        value = super().read_value()
        if not tf.executing_eagerly():
            return value
        result = tf.identity(value)
        result._numpy = lambda: mesh_values.to_host(value).numpy()  # DTensor's refuses a split tensor.
        return result

    def sparse_read(self, indices: Any, name: str | None = None) -> tf.Tensor:
        # A mesh cannot apply sparse updates. The gradient of a reshape is dense.
        return tf.gather(tf.reshape(self.value(), self.shape), indices, name=name)

    def gather_nd(self, indices: Any, name: str | None = None) -> tf.Tensor:
        return tf.gather_nd(tf.reshape(self.value(), self.shape), indices, name=name)

    def assign(self, value: Any, *args: Any, **kwargs: Any) -> Any:
        return super().assign(self._like_self(value), *args, **kwargs)

    def assign_add(self, delta: Any, *args: Any, **kwargs: Any) -> Any:
        return super().assign_add(self._like_self(delta), *args, **kwargs)

    def assign_sub(self, delta: Any, *args: Any, **kwargs: Any) -> Any:
        return super().assign_sub(self._like_self(delta), *args, **kwargs)

    def _like_self(self, value: Any) -> tf.Tensor:
        if isinstance(value, MeshVariable) and value.layout == self.layout:
            value = value.read_value()
        value = tf.convert_to_tensor(value, self.dtype)
        if not self.shape.is_compatible_with(value.shape):
            raise ValueError(f"Variable {self.name!r} has shape {self.shape}. Received shape {value.shape}.")
        if tf.executing_eagerly() and mesh_values.is_on_mesh(value):
            layout = tf.experimental.dtensor.fetch_layout(value)
            if layout == self.layout:
                return value
            if layout.mesh != self.layout.mesh:
                value = mesh_values.to_host(value)
        return mesh_values.to_mesh(value, self.layout)

    def _lazy_read(self, op: Any) -> Any:
        unread = super()._lazy_read(op)
        return self if tf.executing_eagerly() else unread

    def _whole(self) -> tf.Tensor:
        if tf.executing_eagerly():
            return mesh_values.to_host(self.read_value())
        return self.read_value()

    # TensorFlow and Keras 3 save through the next two methods, tf_keras's mixed precision through the third.
    def _serialize_to_tensors(self) -> dict[str, SaveSpec]:
        return {_VALUE_KEY: _save_spec(self, "")}

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> Any:
        return self.assign(restored_tensors[_VALUE_KEY], read_value=False)

    def _gather_saveables_for_checkpoint(self) -> dict[str, Callable]:
        return {_VALUE_KEY: functools.partial(_Saveable, self)}


def _save_spec(variable: MeshVariable, name: str) -> SaveSpec:
    return SaveSpec(variable._whole, "", name, dtype=variable.dtype, device=HOST)


class _Saveable(SaveableObject):
    def __init__(self, variable: MeshVariable, name: str) -> None:
        super().__init__(variable, [_save_spec(variable, name)], name)

    def restore(self, restored_tensors: list[tf.Tensor], restored_shapes: Any) -> Any:
        return self.op.assign(restored_tensors[0], read_value=False)
