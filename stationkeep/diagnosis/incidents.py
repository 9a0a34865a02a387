"""Turns a guarded engine's skips and rollbacks into incidents that an action can have diagnosed."""

import contextlib
import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat.variables import copies, plain
from stationkeep.actions.incident import Diagnosis, Incident
from stationkeep.actions.run import SKIP_LIMIT
from stationkeep.diagnosis.examiner import Examiner
from stationkeep.diagnosis.onset import Measured, onset, outliers
from stationkeep.diagnosis.probe import name_of
from stationkeep.diagnosis.recent import RecentBatches
from stationkeep.distribute.replicas import Shards
from stationkeep.optimization.update import Update, norm_of, total_of
from stationkeep.optimization.variables import Undo
from stationkeep.step.guarded_step import GuardedStep
from stationkeep.step.protocol import TrainResult
from stationkeep.step.setup import Setup

_STEPS_BETWEEN_SAMPLES, _NORMS_LOGGED = 50, 8
# From a further rule in the step, a context in which steps are taken and then undone. It yields None if they cannot.
Rehearsal = Callable[[Callable[[Update], None]], contextlib.AbstractContextManager[Any]]
Keeping = Callable[[], contextlib.AbstractContextManager[Any]]


class Incidents:
    """Construct it in the strategy's scope.

    Args:
        rows_in_arrays: Tells which rows of the user's arrays are at some positions of the last batch.
    """

    def __init__(
        self,
        setup: Setup,
        guarded: GuardedStep,
        variables: list[tf.Variable],
        layers: list[Any],
        rows_in_arrays: Callable[[list[int]], list[int]],
    ) -> None:
        self._rows_in_arrays = rows_in_arrays
        self._setup, self._guarded, self._examiner = (
            setup,
            guarded,
            Examiner(setup, guarded, variables, layers),
        )
        self.recent = RecentBatches(setup.accumulation_steps)
        self._trained = list({id(v): v for call in guarded.calls for v in call.variables}.values())
        # For the step that was last skipped: whether its sums were finite, and whether this worker's terms were.
        self._was_finite = tf.Variable([True, True], trainable=False, name="was_finite")
        self._measures = tf.Variable(tf.zeros([1 + len(self._trained)], tf.float64), trainable=False)
        # An applied step's data, to compare a spike with.
        self._healthy: list[Shards] | None = None
        self._sampled_at = 0

    @property
    def lacks_a_sample(self) -> bool:
        return self._healthy is None

    def note_refusal(self, is_finite: tf.Tensor, is_finite_here: tf.Tensor) -> None:
        """In the graph, and only in the branch of a skip."""
        self._was_finite.assign(self._was_finite.read_value() & tf.stack([is_finite, is_finite_here]))

    def after_steps(self, result: TrainResult) -> Incident | None:
        """The loop has paused, at the latest after a skipped step."""
        step = result.step
        if not result.skipped_in_a_row:
            if self._healthy is None or abs(step - self._sampled_at) >= _STEPS_BETWEEN_SAMPLES:
                self._healthy, self._sampled_at = self.recent.read(), step
            return None
        was_finite, was_finite_here = copies(self._was_finite)[0].numpy().tolist()
        self._was_finite.assign([True, True])

        def diagnose() -> Diagnosis | None:
            if was_finite:
                return self._examiner.why_a_spike(step, self.recent.read(), self._healthy)
            if where := self._examiner.non_finite_variable():
                return Diagnosis(step - result.skipped_in_a_row, "update", where)
            return self._examiner.why_not_finite(step, self.recent.read(), was_finite_here)

        return Incident("skip", step, lambda: self._located(diagnose()))

    def _located(self, found: Diagnosis | None) -> Diagnosis | None:
        if found and (rows := self._rows_in_arrays(found.rows)):
            found.details["array_rows"] = rows
        return found

    def before_rollback(self, step: int, rehearsal: Rehearsal, keeping_actions: Keeping) -> Incident:
        """Takes note of the failed state. Its `diagnose` is for when the checkpoint has been restored."""
        # An action that has restored a checkpoint by itself has left nothing to compare with.
        failed = self._fingerprint() if int(self._setup.global_step.numpy()) == step else None
        rehearsing = functools.partial(self._rehearsing, rehearsal, keeping_actions)
        return Incident("rollback", step, lambda: self._why_it_diverged(step, failed, rehearsing))

    @contextlib.contextmanager
    def _rehearsing(self, rehearsal: Rehearsal, keeping_actions: Keeping) -> Iterator[Any]:
        with keeping_actions(), self._examiner.leaving_no_trace(), rehearsal(self._measure) as take:
            yield take

    def losses_on_last_batch(
        self, weights: list[tuple[tf.Variable, tf.Tensor]]
    ) -> tuple[float, float] | None:
        """Returns its loss with these values, and with the present ones. None if the step cannot be run again."""
        examiner, shards = self._examiner, self.recent.read()
        if not (shards and all(call.has_loss for call in self._guarded.calls)):
            return None
        try:
            now = examiner.replay(batch := examiner.batch(shards)).loss
            with Undo(variable for variable, _ in weights).restoring():
                for variable, value in weights:
                    for copy in copies(variable):
                        copy.assign(value)
                before = examiner.replay(batch).loss
        except (RuntimeError, ValueError):
            return None
        return (before, now) if math.isfinite(before) else None

    def culprits(
        self, end: int, rehearsal: Rehearsal, keeping_actions: Keeping, drawn: Callable[[], int]
    ) -> list[int] | None:
        """Returns what is `drawn` after each step up to `end` that is out of line. None if the data is gone.

        Each step is undone, so that a ruinous rate, or an earlier culprit, puts no blame on the batches after it.
        """
        steps = {}
        with self._rehearsing(rehearsal, keeping_actions) as take:
            if take is None:
                return None
            for _ in range(end - int(self._setup.global_step.numpy())):
                with self._examiner.leaving_no_trace():
                    result, measured = self._measured(take)
                if result.interrupted or not result.has_data:
                    break
                if not result.skipped_in_a_row:
                    steps[drawn()] = measured
        return outliers(steps)

    def _fingerprint(self) -> float:
        return float(total_of([tf.abs(copies(plain(variable))[0]) for variable in self._trained]))

    def _measure(self, update: Update) -> None:
        """The last of the rules in a rehearsed step."""
        own = {
            id(v): norm_of([g], tf.float64) for v, g in zip(update.variables, update.gradients, strict=True)
        }
        has_loss = all(call.has_loss for call in self._guarded.calls)
        loss = tf.cast(update.loss if has_loss else 0.0, tf.float64)
        zero = tf.zeros([], tf.float64)
        self._measures.assign_add(tf.stack([loss, *(own.get(id(v), zero) for v in self._trained)]))

    def _measured(self, take: Any) -> tuple[TrainResult, Measured]:
        self._measures.assign(tf.zeros_like(self._measures))
        result = take(1)
        loss, *norms = copies(self._measures)[0].numpy().tolist()
        return result, Measured(result.step, loss, dict(zip(map(name_of, self._trained), norms, strict=True)))

    def _why_it_diverged(self, end: int, failed: float | None, rehearsing: Any) -> Diagnosis | None:
        examiner, start, steps, broken = self._examiner, int(self._setup.global_step.numpy()), [], None
        with rehearsing() as take:
            if take is None:
                raise RuntimeError(
                    "The steps before the rollback cannot be replayed, since their data is gone."
                )
            for _ in range(end - start):
                result, measured = self._measured(take)
                if result.interrupted:
                    return None
                if not result.skipped_in_a_row and result.has_data:
                    steps.append(measured)
                if broken := examiner.non_finite_variable():
                    break
                if result.skipped_in_a_row >= SKIP_LIMIT or not result.has_data:
                    break
            recurs = (
                broken
                or failed is None
                or not examiner.team.any(not math.isclose(self._fingerprint(), failed, rel_tol=1e-3))
            )
        if not steps:
            return None  # Each of them was skipped, and is an incident of its own.
        first, usual, is_leap = onset(steps, self._healthy_measures(start))
        is_update = broken and (first is steps[-1] or not is_leap)
        if not (is_leap or recurs):
            workers = " or ".join(f"worker {index}" for index in range(examiner.team.size))
            return Diagnosis(end, "transient", workers, details={"from_step": start})
        if not (is_leap or broken) and result.skipped_in_a_row >= SKIP_LIMIT:
            return None
        first = steps[-1] if is_update else first
        with rehearsing() as take:
            take(first.step - 1 - start)
            with examiner.leaving_no_trace():
                take(1)  # Only to learn its batch.
            norms = {
                name: statistics.median(each.norms.get(name, 0) for each in usual) for name in first.norms
            }
            found = examiner.why_a_spike(first.step, self.recent.read(), self._healthy, norms)
            self._located(found)
        earlier = [each.norm for each in steps if each.step < first.step][-_NORMS_LOGGED:]
        found = dataclasses.replace(found, cause="update", where=broken, details={}) if is_update else found
        found.details["earlier_gradient_norms"] = earlier
        return found

    def _healthy_measures(self, step: int) -> Measured | None:
        """What the restored weights make of a healthy batch, since the very first step may be the one."""
        if self._healthy is None:
            return None
        replay = self._examiner.replay(self._examiner.batch(self._healthy))
        is_sound = replay.finding is None and np.isfinite(replay.loss)
        return Measured(step, replay.loss, replay.norms) if is_sound else None
