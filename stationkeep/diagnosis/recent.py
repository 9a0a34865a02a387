"""Keeps hold of the last step's batches. A variable shares a tensor's memory, so nothing is copied."""

import functools
from typing import Any

import tensorflow as tf

from stationkeep._compat.variables import host_variable
from stationkeep.distribute.replicas import Shards


class RecentBatches:
    """Holds the `slots` batches that make a step."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._count = host_variable(1)
        self._variables: list[list[tf.Variable]] = []
        # The batches of an eager step, which need no variables.
        self._held: list[Shards] = []

    def keep(self, shards: Shards, slot: Any) -> None:
        """Holds on to a batch, which has the number `slot` within its step."""
        if tf.executing_eagerly():
            self._held[int(slot) :] = [shards]
            return
        value = [shards.batches, shards.rows, shards.total_rows]
        self._specs = tf.nest.map_structure(
            lambda x: None if x is None else tf.type_spec_from_value(x), value
        )
        parts = tf.nest.flatten(value, expand_composites=True)
        self._is_given = [part is not None for part in parts]
        parts = [part for part in parts if part is not None]
        with tf.init_scope():
            self._variables = self._variables or [
                [host_variable(tf.zeros([], part.dtype), shape=tf.TensorShape(None)) for part in parts]
                for _ in range(self._slots)
            ]

        def assign(variables: list[tf.Variable]) -> tf.Tensor:
            for variable, part in zip(variables, parts, strict=True):
                variable.assign(part, read_value=False)
            return tf.constant(0)

        if self._slots == 1:
            assign(self._variables[0])
        else:
            tf.switch_case(slot, [functools.partial(assign, variables) for variables in self._variables])
            self._count.assign(slot + 1)

    def read(self) -> list[Shards]:
        if not self._variables:
            return list(self._held)
        found = []
        for variables in self._variables[: int(self._count.numpy())]:
            values = (variable.read_value() for variable in variables)
            parts = [next(values) if is_given else None for is_given in self._is_given]
            found.append(Shards(*tf.nest.pack_sequence_as(self._specs, parts, expand_composites=True)))
        return found
