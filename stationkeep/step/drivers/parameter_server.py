"""Training under `ParameterServerStrategy`: the chief hands out batches, and workers take steps at once."""

import collections
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from stationkeep._compat import parameter_servers as compat
from stationkeep._compat.tracing import traced
from stationkeep.data.stream import Stream
from stationkeep.distribute.replicas import Replicas, Shards, when
from stationkeep.step.drivers.in_process import Driver, UseBatch

# How far the chief reads ahead of the oldest step that has not ended. A signal waits for these steps.
_STEPS_PER_WORKER = 4


class CoordinatedDriver(Driver):
    """Keeps the data position and the counts on the chief, so a worker holds nothing that its death could lose.

    The chief also evaluates, which scores each row exactly once.
    """

    can_replay = can_snapshot = False

    def __init__(
        self, replicas: Replicas, run_eagerly: bool, jit_compile: bool, accumulation_steps: int
    ) -> None:
        super().__init__(replicas)
        strategy = replicas.strategy
        _refuse(
            {
                "`run_eagerly`": run_eagerly and "workers run only graphs",
                "`jit_compile`": jit_compile and "XLA cannot reach variables in another process",
                "`accumulation_steps`": accumulation_steps > 1 and "use a larger batch",
                "a `variable_partitioner`": compat.partitions_variables(strategy)
                and "averages and masks need whole variables",
                "several GPUs on a worker": self.replicas.count > 1 and "start a worker for each",
            }
        )
        self._coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
        self._window = _STEPS_PER_WORKER * compat.count_workers(strategy)
        self._under_way: collections.deque[Any] = collections.deque()
        self._step = self._applied = 0

    def check(self, stream: Stream) -> None:
        if compat.predates_the_cluster(stream.dataset):
            raise ValueError(
                f"`{stream.name}` was made before the ParameterServerStrategy, on a device that is gone since. "
                "Build the strategy first, or pass a function that returns the dataset."
            )

    def dry_run(self) -> contextlib.AbstractContextManager[Any]:
        return compat.as_if_scheduled(self.replicas.strategy)

    def on_batch(self, use: UseBatch, stream: Stream) -> UseBatch:
        run = self._traced(lambda batch: use(self.replicas.split(batch)), stream.dataset.element_spec)
        return lambda shards: run(shards.batches[0])

    def _traced(self, function: Any, *signature: Any) -> Any:
        with self.dry_run():
            return traced(function, *signature)

    def train_step(
        self, take: UseBatch, stream: Stream, guarded: Any, metrics: Iterable[tf.Variable]
    ) -> UseBatch:
        self._guarded, self._adapter = guarded, guarded.calls[0].adapter
        _refuse(
            {
                "several `apply_gradients` calls in a step": len(guarded.calls) > 1
                and "undoing the first would undo other workers' updates too",
                "a dynamic loss scale": self._adapter.loss_scale.variable is not None
                and "another worker could change it between a step's scaling and unscaling",
            }
        )
        on_worker = self._isolated(take, stream.dataset.element_spec, set(map(id, metrics)))

        def hand_out(shards: Shards) -> tf.Tensor:
            if len(self._under_way) >= self._window:
                self._count_oldest()
            step = tf.constant(self._step + len(self._under_way), tf.int64)
            self._under_way.append(self._coordinator.schedule(on_worker, (shards.batches[0], step)))
            return tf.constant(0)  # The sums will tell.

        return hand_out

    def _isolated(self, take: UseBatch, batch_spec: Any, totals: set[int]) -> Any:
        """Returns a function that runs the step on private copies of what its forward pass changes, and gives its sums.

        On the shared ones, other workers would read a bad step's NaN before it was undone, and undoing
        it would wipe out their good steps.
        """
        guarded, global_step, sums = self._guarded, self._guarded.global_step, self._guarded.sums
        step = self._traced(lambda batch: take(self.replicas.split(batch)), batch_spec)
        state = compat.written_by(step, guarded.state)

        def on_worker(batch: Any, number: tf.Tensor) -> tf.Tensor:
            before = [tf.zeros(v.shape, v.dtype) if id(v) in totals else v.read_value() for v in state]
            _, counts, *after = compat.call_on_copies(
                step, batch, [global_step, sums.variable, *state], [number, sums.zeros(), *before]
            )
            for variable, old, new in zip(state, before, after, strict=True):
                if id(variable) in totals or variable.dtype.is_integer:  # Such as a seed's counter.
                    variable.assign_add(new - old)
                else:
                    # Not the difference: several workers' could add up to a negative variance.
                    _assign_if(sums.has_applied(counts), variable, new)
            return counts

        return self._traced(on_worker, batch_spec, tf.TensorSpec([], tf.int64))

    def _count_oldest(self) -> None:
        self._step += 1
        try:
            counts = self._under_way.popleft().get()
        except (tf.errors.UnavailableError, tf.errors.AbortedError):
            # The worker died after the step, with its report. A server's death is raised by `join`.
            self._applied += 1
            return
        self._guarded.sums.merge(counts)
        self._applied += int(self._guarded.sums.has_applied(counts))

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        global_step, iterations = self._guarded.global_step, self._adapter.iterations
        self._step, self._applied = int(global_step.numpy()), int(iterations.numpy())
        try:
            yield
        finally:
            try:
                self._coordinator.join()  # It raises a step's own error, where `get` may say "cancelled".
                while self._under_way:
                    self._count_oldest()
            finally:
                self._under_way.clear()
            global_step.assign(self._step)
            iterations.assign(self._applied)  # Keras 3 loses increments, and a repeated step adds one.


def _assign_if(condition: tf.Tensor, variable: tf.Variable, value: tf.Tensor) -> None:
    when(condition, lambda: variable.assign(value))


def _refuse(obstacles: dict[str, Any]) -> None:
    for what, reason in obstacles.items():
        if reason:
            raise ValueError(f"`Trainer` cannot use {what} under ParameterServerStrategy: {reason}.")
