"""The inner loop that trains. In a graph, it is traced once, and costs the host one call and one read."""

from collections.abc import Callable

import tensorflow as tf

from stationkeep._compat.variables import HOST
from stationkeep.distribute.replicas import on_host, when
from stationkeep.step.protocol import SKIP_LIMIT, NextStep, TrainResult
from stationkeep.step.setup import Setup
from stationkeep.step.sums import LoopSums, PackedResults, packed_integers

# Keys of the packed results that no metric's name can clash with.
_STEP, _HAS_DATA, _STOPPED, _FINITE, _SUMS = range(5)


class TrainLoop:
    """Takes steps until the count, the data, a signal or a run of skipped steps ends it.

    Args:
        reset_metrics: Is traced into the start of a new loop.
        results: Is traced into the end, and gives the metrics.
        are_finite: Checks the weights at the end, so that `Recovery` need not read them again.
        pauses_at_a_skip: Also returns after each skipped step.
    """

    def __init__(
        self,
        setup: Setup,
        step: NextStep,
        reset_metrics: Callable[[], None],
        results: Callable[[], dict[str, tf.Tensor]],
        sums: LoopSums,
        are_finite: Callable[[], tf.Tensor],
        *,
        pauses_at_a_skip: bool,
    ) -> None:
        self._setup, self._step, self._sums = setup, step, sums
        self._reset_metrics, self._results, self._are_finite = reset_metrics, results, are_finite
        self._pauses_at_a_skip = pauses_at_a_skip
        self._packer = PackedResults()
        self._run = setup.driver.loop(self._loop, tf.TensorSpec([2], tf.int64))

    def __call__(self, steps: int, *, is_new: bool) -> TrainResult:
        """Takes up to `steps` steps. Unless the loop `is_new`, they add to the sums of the last call."""
        packed = self._run(packed_integers(min(steps, tf.int32.max), is_new))
        results = self._packer.unpack(packed.numpy().tolist())
        own = {key: results.pop(key) for key in (_STEP, _HAS_DATA, _STOPPED, _FINITE, _SUMS)}
        means, skipped, in_a_row = self._sums.unpack(own[_SUMS])
        return TrainResult(
            output={**means, **results, "skipped_steps": skipped},
            step=int(own[_STEP]),
            skipped=skipped,
            skipped_in_a_row=in_a_row,
            has_data=bool(own[_HAS_DATA]),
            interrupted=bool(own[_STOPPED]),
            known_finite=bool(own[_FINITE]),
            loss=means.get("training_loss"),
        )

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
