"""The inner loop that evaluates. It puts back the variables that it is told to, such as seeds and statistics."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from stationkeep._compat import variable_use
from stationkeep._compat.variables import copies
from stationkeep.distribute.replicas import Shards
from stationkeep.optimization.update import scaled
from stationkeep.optimization.variables import Undo
from stationkeep.step.sums import PackedResults, packed_integers
from stationkeep.step.variables import RunVariables

# Keys of the packed results that no metric's name can clash with.
_STEP, _STOPPED, _SUMS = range(3)


class Scored(NamedTuple):
    output: dict[str, Any]
    batches: int
    interrupted: bool


class Evaluator:
    """Scores the setup's evaluation data with the step's `evaluate`.

    Args:
        undone: The variables that each call of the loop puts back.
    """

    def __init__(
        self, variables: RunVariables, undone: list[tf.Variable], warn: Callable[[str], None]
    ) -> None:
        self._variables, self._undone, self._warn = variables, undone, warn
        self._seeds = _EvaluationSeeds(variables.of_step)
        self._loop: _EvalLoop | None = None
        self._traced_for = variables.constants.version

    @contextlib.contextmanager
    def one_pass(self, steps: int) -> Iterator[Callable[..., Scored]]:
        """Yields `score(batches, interruptible=...)`, which goes on through the data. A count of -1 is all of it."""
        setup = self._variables.traced.setup
        stream = setup.required_eval_stream(steps)
        if self._traced_for != self._variables.constants.version:
            self._loop, self._traced_for = None, self._variables.constants.version
        with (
            stream.evaluation_pass(self._warn, is_whole=steps == -1) as iterator,
            self._seeds.put_back(is_new=self._loop is None) as read_seeds,
        ):
            with setup.replicas.strategy.scope():
                self._loop = self._loop or _EvalLoop(self._variables, self._undone)
            read_seeds()
            yield functools.partial(self._loop, iterator)


class _EvalLoop:
    def __init__(self, variables: RunVariables, undone: list[tf.Variable]) -> None:
        self._setup, self._step = variables.traced.setup, variables.traced.step
        self._undo = Undo(undone)
        self._state = variables.of_step
        self._stream = self._setup.required_eval_stream(1)
        self._use = self._setup.driver.on_batch(self._score, self._stream)
        self._packer = PackedResults()
        signature = tf.data.IteratorSpec(self._stream.dataset.element_spec), tf.TensorSpec([2], tf.int64)
        self._run = self._setup.driver.loop(self._loop, *signature)

    def __call__(self, iterator: tf.data.Iterator, steps: int, *, interruptible: bool) -> Scored:
        packed = self._run(iterator, packed_integers(steps, interruptible))
        results = self._packer.unpack(packed.numpy().tolist())
        rows, total = results.pop(_SUMS)
        batches, stopped = int(results.pop(_STEP)), bool(results.pop(_STOPPED))
        return Scored({"validation_loss": total / (rows or 1), **results}, batches, stopped)

    def _loop(self, iterator: tf.data.Iterator, arguments: tf.Tensor) -> tf.Tensor:
        steps, interruptible = tf.unstack(arguments)
        before = self._undo.read()
        nothing = tf.zeros([2], tf.float64)
        self._use_saved_statistics()
        self._step.reset_metrics()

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
        """Gives every replica the BatchNorm statistics that a checkpoint holds, so that an export scores the same."""
        replicas = self._stream.replicas
        if replicas.count == 1:
            return
        for variable in self._undo.variables:
            if variable.dtype.is_floating and variable.aggregation != tf.VariableAggregation.SUM:
                value = replicas.saved_value(variable)
                for copy in copies(variable):
                    copy.assign(value)

    def _score(self, shards: Shards) -> tf.Tensor:
        """Returns the number of the batch's rows, and the sum of their losses."""
        replicas = self._stream.replicas

        def on_replica(batch: Any, share: Any) -> tf.Tensor:
            with self._setup.scope.entered(share):
                loss = self._step.evaluate(batch)
            return loss if share is None else scaled(loss, share)

        loss = replicas.one_copy(replicas.summed([replicas.run(on_replica, shards, self._state)])[0])
        return tf.cast(tf.stack([1.0, loss]), tf.float64) * tf.cast(shards.total_rows, tf.float64)


class _EvaluationSeeds:
    """Resets the generators that only evaluation draws from, so that a resumed run gets the same numbers."""

    def __init__(self, known: Iterable[tf.Variable]) -> None:
        self._known = {id(copy) for variable in known for copy in copies(variable)}
        self._seeds: list[tf.Variable] = []

    @contextlib.contextmanager
    def put_back(self, *, is_new: bool) -> Iterator[Callable[[], None]]:
        """Puts them back after an evaluation, and looks for them if it `is_new`. Call the result before it runs."""
        with contextlib.ExitStack() as stack:

            def read() -> None:
                with tf.init_scope():
                    for seed in filter(variable_use.has_value, self._seeds):
                        stack.callback(seed.assign, seed.read_value())

            def note(variable: tf.Variable) -> None:
                if variable_use.is_seed(variable) and id(variable) not in self._known:
                    self._known.add(id(variable))
                    self._seeds.append(variable)
                    read()

            with variable_use.noting_use(note) if is_new else contextlib.nullcontext():
                yield read
