"""The two inner loops. In a graph, each is traced once, and is one call and one read from the host."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from stationkeep._compat.variables import HOST, copies
from stationkeep.actions.base import Output
from stationkeep.actions.run import SKIP_LIMIT
from stationkeep.distribute.replicas import Shards, on_host, when
from stationkeep.optimization.update import scaled
from stationkeep.optimization.variables import Undo
from stationkeep.step.protocol import TrainResult
from stationkeep.step.setup import Setup
from stationkeep.step.step import Step
from stationkeep.step.sums import LoopSums, PackedResults
from stationkeep.step.variables import StepVariables

Results = Callable[[], dict[str, tf.Tensor]]
# Takes one step, given this worker's stop flag. Returns (1 if skipped, whether there was data, any worker's stop flag).
NextStep = Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor, tf.Tensor]]
# Keys of the packed results that no metric's name can clash with.
_STEP, _HAS_DATA, _STOPPED, _FINITE, _SUMS = range(5)


@functools.lru_cache(maxsize=256)
def _loop_arguments(*numbers: int) -> tf.Tensor:
    return tf.constant(numbers, tf.int64)


class TrainLoop:
    """Takes steps until the count, the data, a signal or a run of skipped steps ends it.

    Args:
        are_finite: Checks the weights at the end, so that `Recovery` need not read them again.
        pauses_at_a_skip: Also returns after each skipped step.
    """

    def __init__(
        self,
        setup: Setup,
        step: NextStep,
        reset_metrics: Callable[[], None],
        results: Results,
        sums: LoopSums,
        are_finite: Callable[[], tf.Tensor],
        *,
        pauses_at_a_skip: bool,
    ) -> None:
        self._pauses_at_a_skip = pauses_at_a_skip
        self._step, self._reset_metrics, self._results = step, reset_metrics, results
        self._setup, self._sums, self._are_finite, self._packer = setup, sums, are_finite, PackedResults()
        self._run = setup.driver.loop(self._loop, tf.TensorSpec([2], tf.int64))

    def __call__(self, steps: int, *, is_new: bool) -> TrainResult:
        results = self._packer.unpack(
            self._run(_loop_arguments(min(steps, tf.int32.max), is_new)).numpy().tolist()
        )
        step, flags = (
            int(results.pop(_STEP)),
            [bool(results.pop(key)) for key in (_HAS_DATA, _STOPPED, _FINITE)],
        )
        means, skipped, in_a_row = self._sums.unpack(results.pop(_SUMS))
        has_data, interrupted, known_finite = flags
        output, loss = {**means, **results, "skipped_steps": skipped}, means.get("training_loss")
        return TrainResult(output, step, in_a_row, has_data, interrupted, known_finite, loss=loss)

    def _start_loop(self) -> None:
        self._sums.start_loop()
        self._reset_metrics()

    def _loop(self, arguments: tf.Tensor) -> tf.Tensor:
        steps, is_new = tf.unstack(*on_host(arguments))
        when(is_new > 0, self._start_loop)

        def may_go_on(
            done: tf.Tensor, has_data: tf.Tensor, stopped: tf.Tensor, in_a_row: tf.Tensor
        ) -> tf.Tensor:
            with tf.device(HOST):
                # A new loop always tries one step, or a second `fit` after that limit could never move.
                goes_on = (done < steps) & (has_data > stopped) & ((in_a_row < SKIP_LIMIT) | (done < is_new))
                return goes_on & ((in_a_row < 1) | (done < 1)) if self._pauses_at_a_skip else goes_on

        def step(done: tf.Tensor, _: tf.Tensor, __: tf.Tensor, in_a_row: tf.Tensor) -> list[tf.Tensor]:
            skipped, has_data, stopped = self._step(self._setup.interrupted.read_value())
            # A graph counts by itself, so as not to wait for the sums. Workers' steps show only in those.
            in_a_row = self._sums.skipped_in_a_row() if tf.executing_eagerly() else (in_a_row + 1) * skipped
            return on_host(done + 1, has_data, stopped, in_a_row)

        state = on_host(0, True, False, self._sums.skipped_in_a_row())
        with self._setup.driver.stepping():
            _, has_data, stopped, _ = tf.while_loop(may_go_on, step, state, parallel_iterations=1)
        own = {
            _STEP: tf.convert_to_tensor(self._setup.global_step),
            _SUMS: tf.convert_to_tensor(self._sums.variable),
            _FINITE: self._are_finite(),
        }
        return self._packer.pack({**own, _HAS_DATA: has_data, _STOPPED: stopped, **self._results()})


class Scored(NamedTuple):
    output: Output
    batches: int
    interrupted: bool


class EvalLoop:
    """Scores batches, and leaves seeds, statistics and metrics as it found them."""

    def __init__(
        self, setup: Setup, step: Step, reset_metrics: Callable[[], None], variables: StepVariables
    ) -> None:
        self._setup, self._step, self._reset_metrics = setup, step, reset_metrics
        self._undo, self._state = Undo(variables.eval), variables.train
        self._stream = stream = setup.required_eval_stream(1)
        self._use, self._packer = setup.driver.on_batch(self._score, stream), PackedResults()
        signature = tf.data.IteratorSpec(stream.dataset.element_spec), tf.TensorSpec([2], tf.int64)
        self._run = setup.driver.loop(self._loop, *signature)

    def __call__(self, iterator: tf.data.Iterator, steps: int, *, interruptible: bool) -> Scored:
        results = self._packer.unpack(
            self._run(iterator, _loop_arguments(steps, interruptible)).numpy().tolist()
        )
        (rows, total), batches, stopped = (results.pop(key) for key in (_SUMS, _STEP, _STOPPED))
        return Scored({"validation_loss": total / (rows or 1), **results}, int(batches), bool(stopped))

    def _loop(self, iterator: tf.data.Iterator, arguments: tf.Tensor) -> tf.Tensor:
        steps, interruptible = tf.unstack(arguments)
        before, nothing = self._undo.read(), tf.zeros([2], tf.float64)
        self._use_saved_statistics()
        self._reset_metrics()

        def may_go_on(done: tf.Tensor, has_data: tf.Tensor, stopped: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
            return ((done < steps) | (steps < 0)) & has_data & ~stopped

        def step(done: tf.Tensor, _: tf.Tensor, __: tf.Tensor, sums: tf.Tensor) -> list[tf.Tensor]:
            stop = self._setup.interrupted.read_value() & (interruptible > 0)
            added, has_data, stopped = self._stream.with_next_batch(iterator, stop, self._use, nothing)
            return [done + tf.cast(has_data, tf.int64), has_data, stopped, sums + added]

        state = [tf.constant(0, tf.int64), tf.constant(True), tf.constant(False), nothing]
        done, _, stopped, sums = tf.while_loop(may_go_on, step, state, parallel_iterations=1)
        packed = self._packer.pack(
            {_STEP: done, _STOPPED: stopped, _SUMS: sums, **self._step.results("eval")}
        )
        self._undo.restore(before)
        return packed

    def _use_saved_statistics(self) -> None:
        """Each replica has BatchNorm statistics of its own. What is scored has to be what an export holds."""
        replicas = self._stream.replicas
        for variable in self._undo.variables if replicas.count > 1 else ():
            if variable.dtype.is_floating and variable.aggregation != tf.VariableAggregation.SUM:
                value = replicas.saved_value(variable)
                for copy in copies(variable):
                    copy.assign(value)

    def _score(self, shards: Shards) -> tf.Tensor:
        """The batch's rows, and its loss times that."""
        replicas = self._stream.replicas

        def on_replica(batch: Any, share: Any) -> tf.Tensor:
            with self._setup.scope.entered(share):
                loss = self._step.evaluate(batch)
            return loss if share is None else scaled(loss, share)

        loss = replicas.one_copy(replicas.summed([replicas.run(on_replica, shards, self._state)])[0])
        return tf.cast(tf.stack([1.0, loss]), tf.float64) * tf.cast(shards.total_rows, tf.float64)
