"""Follows a guarded loop, and tells the actions' `on_incident` of each skipped step and each divergence."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from stationkeep._compat.variables import copies
from stationkeep.actions.incident import Diagnosis, Incident
from stationkeep.checkpoints.protocols import SavedWeights
from stationkeep.checkpoints.registry import StateRegistry
from stationkeep.diagnosis.rehearsals import Rehearsals
from stationkeep.step.protocol import Observer, TrainResult

_STEPS_BETWEEN_SAMPLES = 50


class Diagnoser:
    """Gives a loop an `Observer`, once an action has asked for incidents or for the last batch.

    Args:
        loop: Unless its `can_replay` is False, it needs a `GuardedLoop`'s variables, position, observer and rehearsals.

    Attributes:
        keeps_last_batch: Set it ahead of `prepare`, if `losses_on_last_batch` or `culprits` will be needed.
    """

    def __init__(
        self,
        loop: Any,
        strategy: tf.distribute.Strategy,
        registry: StateRegistry,
        warn: Callable[[str], None],
    ) -> None:
        self._loop, self._strategy, self._registry, self._warn = loop, strategy, registry, warn
        self.keeps_last_batch = False
        self._hooks: Sequence[Callable[[Incident], None]] = ()
        self._rehearsals: Any = None
        self._sampled_at = 0

    def prepare(self, hooks: Sequence[Callable[[Incident], None]]) -> None:
        """Takes the actions' `on_incident` hooks, before the loop is prepared."""
        loop = self._loop
        if not loop.can_replay:
            if hooks:
                strategy = type(self._strategy).__name__
                self._warn(f"No step can be diagnosed under {strategy}, which cannot run one eagerly.")
            return
        self._hooks = hooks
        is_outdated = self._rehearsals is None or self._rehearsals.variables is not loop.variables
        if (hooks or self.keeps_last_batch) and is_outdated:
            with self._strategy.scope():
                self._rehearsals = Rehearsals(loop, self._registry)
                # For the step that was last skipped: whether its sums were finite, and this worker's terms.
                self._was_finite = tf.Variable([True, True], trainable=False, name="was_finite")
        if hooks:
            keep = self._rehearsals.recent.keep
            loop.observer = Observer(keep, self._note_skip, self._after_steps, self._lacks_a_sample)
        elif self._rehearsals:
            loop.observer = Observer(self._rehearsals.recent.keep)

    def _lacks_a_sample(self) -> bool:
        return self._rehearsals.healthy is None

    def _note_skip(self, is_finite: tf.Tensor, is_finite_here: tf.Tensor) -> None:
        self._was_finite.assign(self._was_finite.read_value() & tf.stack([is_finite, is_finite_here]))

    def _after_steps(self, result: TrainResult) -> None:
        """Reports the last step if it was skipped. Otherwise it keeps that step's batch now and then."""
        if result.skipped_in_a_row:
            was_finite, was_finite_here = copies(self._was_finite)[0].numpy().tolist()
            self._was_finite.assign([True, True])
            diagnose = functools.partial(self._why_skipped, result, was_finite, was_finite_here)
            self._tell(Incident("skip", result.step, diagnose))
        elif self._lacks_a_sample() or abs(result.step - self._sampled_at) >= _STEPS_BETWEEN_SAMPLES:
            self._rehearsals.healthy = self._rehearsals.recent.read()
            self._sampled_at = result.step

    def _why_skipped(self, result: TrainResult, was_finite: bool, was_finite_here: bool) -> Diagnosis | None:
        rehearsals, examiner = self._rehearsals, self._rehearsals.examiner
        if was_finite:
            found = examiner.why_a_spike(result.step, rehearsals.recent.read(), rehearsals.healthy)
        elif where := examiner.non_finite_variable():
            found = Diagnosis(result.step - result.skipped_in_a_row, "update", where)
        else:
            found = examiner.why_not_finite(result.step, rehearsals.recent.read(), was_finite_here)
        return found and rehearsals.with_array_rows(found)

    def _tell(self, incident: Incident) -> None:
        for hook in self._hooks:
            hook(incident)

    def note_divergence(self, step: int) -> Callable[[], None] | None:
        """Looks at the failed state. Returns a function that reports it, for when the checkpoint is restored."""
        if not self._hooks:
            return None
        # An action that has restored a checkpoint by itself has left nothing to compare with.
        is_failed_state = int(self._loop.setup.global_step.numpy()) == step
        failed = self._rehearsals.fingerprint() if is_failed_state else None
        diagnose = functools.partial(self._rehearsals.why_it_diverged, step, failed)
        return functools.partial(self._tell, Incident("rollback", step, diagnose))

    def culprits(self, end: int) -> list[range] | None:
        """Returns the batches of each step up to `end` that is out of line, or None if that cannot be told."""
        return self._rehearsals and self._rehearsals.culprits(end)

    def losses_on_last_batch(self, weights: SavedWeights) -> tuple[float, float] | None:
        """Returns the last batch's loss with these weights and with the present ones, or None if it cannot."""
        return self._rehearsals and self._rehearsals.losses_on_last_batch(weights)
