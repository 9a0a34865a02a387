"""Takes the steps before a rollback again, and undoes them, to find where a divergence began."""

import contextlib
import dataclasses
import math
import statistics
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from stationkeep._compat.variables import copies, plain
from stationkeep.actions.incident import Diagnosis
from stationkeep.checkpoints.protocols import SavedWeights
from stationkeep.checkpoints.registry import Stage, StateRegistry, undone
from stationkeep.diagnosis.examiner import Examiner
from stationkeep.diagnosis.onset import Measured, onset, outliers
from stationkeep.diagnosis.probe import name_of
from stationkeep.diagnosis.recent import RecentBatches
from stationkeep.distribute.replicas import Shards
from stationkeep.optimization.update import Update, norm_of, total_of
from stationkeep.optimization.variables import Undo
from stationkeep.step.loop import GuardedLoop
from stationkeep.step.protocol import SKIP_LIMIT, TrainResult

_NORMS_LOGGED = 8


class Rehearsals:
    """Measures steps that are then undone. Construct it in the strategy's scope.

    Attributes:
        healthy: The data of a step that was applied, to compare a spike with.
    """

    def __init__(self, loop: GuardedLoop, registry: StateRegistry) -> None:
        self._loop, self._registry = loop, registry
        self.variables = loop.variables
        self.examiner = Examiner(loop.variables)
        self.recent = RecentBatches(loop.batches_per_step)
        self.healthy: list[Shards] | None = None
        calls = loop.variables.traced.calls
        self._has_loss = all(call.has_loss for call in calls)
        self._trained = list({id(v): v for call in calls for v in call.variables}.values())
        # A step's loss, and then the norm of each trained variable's gradient.
        self._measures = tf.Variable(tf.zeros([1 + len(self._trained)], tf.float64), trainable=False)

    @property
    def _step(self) -> int:
        return int(self._loop.setup.global_step.numpy())

    def _obstacle(self) -> str | None:
        return next(filter(None, self.examiner.team.share(self._loop.obstacle_to_rehearsal())), None)

    @contextlib.contextmanager
    def _undoing_steps(self) -> Iterator[None]:
        with self.examiner.quietly(), undone(self._registry.snapshot(Stage.STEPS)):
            yield

    def _measure(self, update: Update) -> None:
        """Notes an update's loss and gradient norms. It is the last of the rules in a rehearsed step."""
        pairs = zip(update.variables, update.gradients, strict=True)
        norms = {id(variable): norm_of([gradient], tf.float64) for variable, gradient in pairs}
        loss = tf.cast(update.loss if self._has_loss else 0.0, tf.float64)
        zero = tf.zeros([], tf.float64)
        self._measures.assign_add(tf.stack([loss, *(norms.get(id(v), zero) for v in self._trained)]))

    def _take_step(self) -> tuple[TrainResult, Measured]:
        self._measures.assign(tf.zeros_like(self._measures))
        result = self._loop.rehearse(1, self._measure)
        loss, *norms = copies(self._measures)[0].numpy().tolist()
        return result, Measured(result.step, loss, dict(zip(map(name_of, self._trained), norms, strict=True)))

    def fingerprint(self) -> float:
        """Returns one number for the trained weights, to tell whether a rehearsal ends as the run did."""
        return float(total_of([tf.abs(copies(plain(variable))[0]) for variable in self._trained]))

    def with_array_rows(self, found: Diagnosis) -> Diagnosis:
        """Adds which rows of the user's arrays the diagnosis blames, if the data is arrays."""
        if rows := self._loop.position.rows_in_arrays(found.rows):
            found.details["array_rows"] = rows
        return found

    def losses_on_last_batch(self, weights: SavedWeights) -> tuple[float, float] | None:
        """Returns the last batch's loss with these weights and with the present ones, or None if it cannot."""
        shards = self.recent.read()
        if not (shards and self._has_loss):
            return None
        try:
            batch = self.examiner.batch(shards)
            now = self.examiner.replay(batch).loss
            with Undo(variable for variable, _ in weights).restoring():
                for variable, value in weights:
                    for copy in copies(variable):
                        copy.assign(value)
                before = self.examiner.replay(batch).loss
        except (RuntimeError, ValueError):
            return None
        return (before, now) if math.isfinite(before) else None

    def culprits(self, end: int) -> list[range] | None:
        """Returns the batches of each step up to `end` that is out of line, or None if they cannot be replayed.

        Each step is undone, so that a ruinous rate, or an earlier culprit, puts no blame on the batches after it.
        """
        if self._obstacle():
            return None
        try:
            return self._culprits(end)
        except tf.errors.ResourceExhaustedError:
            if self.examiner.team.size > 1:  # The others are waiting in a collective.
                raise
            return None

    def _culprits(self, end: int) -> list[range]:
        by_last_batch = {}
        with self._undoing_steps():
            for _ in range(end - self._step):
                with self.examiner.leaving_no_trace():
                    result, measured = self._take_step()
                if result.interrupted or not result.has_data:
                    break
                if not result.skipped_in_a_row:
                    by_last_batch[self._loop.position.drawn] = measured
        return [range(drawn - self._loop.batches_per_step, drawn) for drawn in outliers(by_last_batch)]

    def why_it_diverged(self, end: int, failed: float | None) -> Diagnosis | None:
        """Diagnoses the steps from the restored one to `end`, after which the weights had the fingerprint `failed`."""
        if obstacle := self._obstacle():
            raise RuntimeError(f"The steps before the rollback cannot be replayed, since {obstacle}.")
        team, start = self.examiner.team, self._step
        steps, broken = [], None
        with self._undoing_steps():
            for _ in range(end - start):
                result, measured = self._take_step()
                if result.interrupted:
                    return None
                if not result.skipped_in_a_row and result.has_data:
                    steps.append(measured)
                broken = self.examiner.non_finite_variable()
                if broken or result.skipped_in_a_row >= SKIP_LIMIT or not result.has_data:
                    break
            recurs = True
            is_comparable = self._loop.rehearses_exactly and not self._loop.setup.has_noisy_kernels()
            if not broken and failed is not None and is_comparable:
                recurs = not team.any(not math.isclose(self.fingerprint(), failed, rel_tol=1e-3))
        if not steps:
            return None  # Each of them was skipped, and is an incident of its own.
        first, usual, is_leap = onset(steps, self._healthy_measures(start))
        is_update = broken and (first is steps[-1] or not is_leap)
        if not (is_leap or recurs):
            workers = " or ".join(f"worker {index}" for index in range(team.size))
            return Diagnosis(end, "transient", workers, details={"from_step": start})
        if not (is_leap or broken) and result.skipped_in_a_row >= SKIP_LIMIT:
            return None
        first = steps[-1] if is_update else first
        found = self._why_a_spike(first, usual)
        if is_update:
            found = dataclasses.replace(found, cause="update", where=broken, details={})
        earlier = [each.norm for each in steps if each.step < first.step]
        found.details["earlier_gradient_norms"] = earlier[-_NORMS_LOGGED:]
        return found

    def _why_a_spike(self, spike: Measured, usual: list[Measured]) -> Diagnosis:
        with self._undoing_steps():
            self._loop.rehearse(spike.step - 1 - self._step, self._measure)
            with self.examiner.leaving_no_trace():
                self._take_step()  # Only to learn its batch.
            norms = {
                name: statistics.median(each.norms.get(name, 0) for each in usual) for name in spike.norms
            }
            found = self.examiner.why_a_spike(spike.step, self.recent.read(), self.healthy, norms)
            return self.with_array_rows(found)

    def _healthy_measures(self, step: int) -> Measured | None:
        """Measures a healthy batch with the restored weights, since the very first step may be the bad one."""
        if self.healthy is None:
            return None
        replay = self.examiner.replay(self.examiner.batch(self.healthy))
        is_sound = replay.finding is None and np.isfinite(replay.loss)
        return Measured(step, replay.loss, replay.norms) if is_sound else None
