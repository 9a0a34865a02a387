"""Where an inner loop runs. The loops and the step are the same under every strategy; this part is not."""

import contextlib
import copy
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from stationkeep._compat.layers import replaced
from stationkeep._compat.mesh import values as mesh_values
from stationkeep._compat.tracing import direct_call, traced
from stationkeep.data.stream import Stream
from stationkeep.distribute.mesh_input import put_batch
from stationkeep.distribute.replicas import Replicas, Shards
from stationkeep.optimization.variables import Undo, compiled

UseBatch = Callable[[Shards], Any]


class Driver:
    """Runs everything as plain Python, which is what `run_eagerly` asks for."""

    # Whether a step can be run again, eagerly, where it ran before.
    can_replay = True
    # Whether the variables are this process's own, on devices with the memory for a snapshot of them all.
    can_snapshot = True

    def __init__(self, replicas: Replicas) -> None:
        self.replicas = replicas

    def check(self, stream: Stream) -> None:
        """Refuses data that this driver cannot read."""

    def dry_run(self) -> contextlib.AbstractContextManager[Any]:
        """Returns the context in which a step is traced for its dry run."""
        return contextlib.nullcontext()

    def loop(self, loop: Callable[..., tf.Tensor], *signature: Any) -> Callable[..., tf.Tensor]:
        """Makes a whole inner loop ready to call."""

        def in_scope(*args: Any) -> tf.Tensor:
            with self.replicas.strategy.scope():
                return loop(*args)

        return in_scope

    def call(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Makes a part of a step, which uses the model's variables, ready for a loop to call."""
        return function

    def read(self, undo: Undo) -> list[Any]:
        """Reads the variables of `undo`, as arguments for a `call` that may put them back."""
        return undo.read()

    def on_batch(self, use: UseBatch, stream: Stream) -> UseBatch:
        """Makes a part of a step that takes one of the stream's batches ready for a loop to call."""
        return use

    def train_step(
        self, take: UseBatch, stream: Stream, guarded: Any, metrics: Iterable[tf.Variable]
    ) -> UseBatch:
        """Makes a `GuardedStep` ready for a loop to call. The step may still be under way when the call returns."""
        return self.on_batch(take, stream)

    def draw_and_step(self, next_step: Callable[..., Any]) -> Callable[..., Any]:
        """Makes the body of the training loop, which draws a batch and takes a step, ready for it to call."""
        return next_step

    def stepping(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context for the training steps of one loop. All have ended when it is left."""
        return contextlib.nullcontext()


class GraphDriver(Driver):
    """Traces a whole loop into one graph, which the host calls once."""

    def loop(self, loop: Callable[..., tf.Tensor], *signature: Any) -> Callable[..., tf.Tensor]:
        function = traced(loop, *signature)
        if len(signature) > 1:
            return function
        call = direct_call(function)
        return lambda arguments: call(arguments)[0]


class TpuDriver(GraphDriver):
    """Makes a whole step one replicated computation, since a TPU cannot start one inside another."""

    can_replay = can_snapshot = False

    def check(self, stream: Stream) -> None:
        if not stream.is_drawn_ahead:
            raise ValueError(f"A TPU cannot draw from `{stream.name}` in a loop or a branch of the step.")

    def call(self, function: Callable[..., Any]) -> Callable[..., Any]:
        run = self._on_each_core(function)
        return lambda *args: self.replicas.one_copy(run(*args))

    def read(self, undo: Undo) -> list[Any]:
        return self._on_each_core(undo.read)()

    def on_batch(self, use: UseBatch, stream: Stream) -> UseBatch:
        def on_cores(shards: Shards) -> Any:
            self.check(stream)
            own = [(each.batches, each.rows, each.total_rows) for each in stream.by_replica(shards)]
            leaves = list(zip(*(tf.nest.flatten(each, expand_composites=True) for each in own), strict=True))

            def on_core(given: dict[int, tf.Tensor]) -> Any:
                flat = [given.get(index) for index in range(len(leaves))]
                return use(Shards(*tf.nest.pack_sequence_as(own[0], flat, expand_composites=True)))

            with tf.control_dependencies(shards.drawn):
                given = {
                    i: tf.nest.map_structure(tf.identity, x) for i, x in enumerate(leaves) if x[0] is not None
                }
            return self.call(on_core)({index: self.replicas.spread(each) for index, each in given.items()})

        return on_cores

    def _on_each_core(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Has each core run `function` in cross-replica context, in which `strategy.run` stays on that core."""
        strategy = self.replicas.strategy

        @tf.autograph.experimental.do_not_convert
        def on_core(*args: Any) -> Any:
            replica = tf.distribute.get_replica_context()

            def run(fn: Callable[..., Any], args: Any = (), kwargs: Any = None, options: Any = None) -> Any:
                with copy.copy(replica):  # It holds what its exit puts back, so it cannot be entered twice.
                    return fn(*args, **(kwargs or {}))

            with replaced(strategy, run=run):
                return replica.merge_call(lambda _: function(*args))

        return lambda *args: strategy.run(on_core, args)


class MeshDriver(Driver):
    """Reads each batch on the host, since a function on a mesh cannot, and makes one call for each step."""

    can_replay = can_snapshot = False

    def call(self, function: Callable[..., Any]) -> Callable[..., Any]:
        strategy = self.replicas.strategy

        @tf.autograph.experimental.do_not_convert
        def across_replicas(*args: Any) -> Any:
            return tf.distribute.get_replica_context().merge_call(lambda _: function(*args))

        run = compiled(lambda *args: strategy.run(across_replicas, args))

        def lifted(value: Any) -> Any:
            return value if value is None or mesh_values.is_on_mesh(value) else strategy.replicate(value)

        return lambda *args: tf.nest.map_structure(
            mesh_values.to_host, run(*tf.nest.map_structure(lifted, args))
        )

    def on_batch(self, use: UseBatch, stream: Stream) -> UseBatch:
        run = self.call(lambda batch: use(self.replicas.split(batch)))
        return lambda shards: run(put_batch(shards.batches[0], self.replicas.strategy.mesh))
