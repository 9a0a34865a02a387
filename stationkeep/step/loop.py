"""The one guarded loop. A way in hands it a traced step with its data, and the registry of state."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stationkeep.checkpoints.registry import Stage, StateRegistry
from stationkeep.data.position import Kept, Position
from stationkeep.data.replay import Replay
from stationkeep.optimization.update import Update
from stationkeep.step.accumulation import Accumulation
from stationkeep.step.cautions import Cautions
from stationkeep.step.discovery import TracedStep
from stationkeep.step.guard import GuardedStep
from stationkeep.step.hook_effects import HookEffects
from stationkeep.step.protocol import SKIP_LIMIT, Hooks, Observer, Pause, TrainResult
from stationkeep.step.setup import Setup
from stationkeep.step.traced_loop import TracedLoop
from stationkeep.step.variables import RunVariables


class GuardedLoop:
    """Takes steps, skips and undoes those that are not finite, and keeps its place in the data.

    Constructing it builds the optimizers, and registers the variables and the position as parts of the run's state.

    Args:
        is_resumable: False spares the warnings of what would make a resume inexact.
        kept: What checkpoints hold of the training data.
        checkpoint: The user's own. Whatever it lacks is saved beside it.
        position: An earlier loop's place in the same data, to go on from.

    Attributes:
        position: It is None if the run has no training data.
        observer: Follows the steps from the next `prepare` on.
    """

    # Whether a rehearsal of steps that were sound ends where they did.
    rehearses_exactly = True

    def __init__(
        self,
        traced: TracedStep,
        registry: StateRegistry,
        warn: Callable[[str], None],
        *,
        is_resumable: bool,
        kept: Kept = "place",
        checkpoint: tf.train.Checkpoint | None = None,
        position: Position | None = None,
    ) -> None:
        self.setup = setup = traced.setup
        self.cautions = Cautions(traced, warn, is_resumable=is_resumable)
        self._accumulation = None
        with setup.replicas.strategy.scope():
            self.variables = RunVariables(traced, warn, checkpoint)
            self.guarded = _guarded(self.variables)
            if setup.accumulation_steps > 1:
                reported = len(traced.dry_runs.reported)
                self._accumulation = Accumulation(self.guarded, setup.accumulation_steps, reported)
        self.position: Any = position or _position_in(setup, kept, warn if is_resumable else lambda _: None)
        self.observer = Observer()
        self.batches_per_step = setup.accumulation_steps
        self.can_replay, self.can_snapshot = setup.driver.can_replay, setup.driver.can_snapshot
        self._loop: Any = None
        self._rehearsal: TracedLoop | None = None
        self._prepared_for: tuple[Any, ...] = ()
        # The step at which the call of the inner loop began that is under way, or has failed.
        self._call_began: int | None = None
        registry.register("variables", self.variables)
        if self.position is not None:
            registry.register("input", self.position, Stage.STEPS)
        # A snapshot of the variables covers the tables too.
        registry.register("tables", self.variables.untouched, Stage.NONE)

    def prepare(self, hooks: Hooks, watched: Callable[[], list[tf.Variable]]) -> None:
        """Sets the hooks for the coming steps. `watched` gives the weights that a loop checks at its end."""
        variables, strategy = self.variables, self.setup.replicas.strategy
        self.position.warn_if_inexact()
        self.cautions.before_training()
        variables.constants.look()
        self.setup.pulse.has_failed_draw()  # An evaluation's may have failed.
        wanted = hooks, self.observer, variables.constants.version
        if wanted == self._prepared_for and not self._loop.has_new_rates():
            return
        effects = HookEffects(hooks, self.guarded.calls, variables.untouched.tables)
        with strategy.scope():
            variables.untouched.choose(effects)
        # Under a strategy, reading a weight may take communication that only a guard should pay for.
        is_plain = strategy is tf.distribute.get_strategy() and not tf.distribute.has_strategy()
        self._loop = TracedLoop(
            variables.traced,
            dataclasses.replace(self.guarded, hooks=hooks),
            self._accumulation,
            variables.untouched,
            self.observer,
            watched() if is_plain else [],
            functools.partial(self.cautions.compiler_for, effects),
        )
        self._rehearsal, self._prepared_for = None, wanted

    def trace(self) -> None:
        """Traces the loop now, so that its errors come before anything is written. Otherwise `train` does."""
        self._loop.trace()

    def forget_traces(self) -> None:
        """Has the loop traced again, as it must be for other data."""
        self._rehearsal = None
        if self._loop:
            self._loop.forget()

    def train(self, step: int, steps: int, *, is_new_loop: bool, pause: Pause | None = None) -> TrainResult:
        """Takes up to `steps` steps after `step`. Unless it `is_new_loop`, they add to the last call's output."""
        return self._take_steps(self._loop, step, steps, is_new_loop, pause)

    def obstacle_to_rehearsal(self) -> str | None:
        return None if self.position.can_return else "their data is gone"

    def rehearse(self, steps: int, rule: Callable[[Update], None]) -> TrainResult:
        """Takes steps with a further rule, for a caller that will undo them.

        They have a trace of their own, so that the real loop's random ops stay where they are.
        """
        real = self._loop.guarded.hooks
        hooks = dataclasses.replace(real, before_update=[*real.before_update, rule])
        if self._rehearsal is None or self._rehearsal.guarded.hooks != hooks:
            guarded = dataclasses.replace(self.guarded, hooks=hooks)
            observer = Observer(on_batch=self._loop.observer.on_batch)
            self._rehearsal = dataclasses.replace(self._loop, guarded=guarded, observer=observer)
        with self.position.passes.repeating():
            return self._take_steps(self._rehearsal, int(self.setup.global_step.numpy()), steps, True, None)

    def _take_steps(
        self, loop: TracedLoop, step: int, steps: int, is_new: bool, pause: Pause | None
    ) -> TrainResult:
        position, end = self.position, step + steps
        self.variables.snapshots.move_to_host()
        if step == 0 and steps:  # A callback or an action may have loaded weights.
            self.variables.optimizers.start_from_weights()
        while True:  # In pieces, where batches are left out on the way, or the host has something to do.
            if not position.arrive():
                return dataclasses.replace(self._call(loop, step, 0, is_new), interrupted=True)
            result = self._call(loop, step, self._piece_size(loop, step, end, pause), is_new)
            if loop.observer.after_steps and result.step > step:
                loop.observer.after_steps(result)
            if not result.has_data and not position.drawn:
                raise self.setup.required_train_stream().empty_error()
            has_data = result.has_data or position.passes.go_on()
            is_stuck = result.step == step and result.has_data
            has_to_end = result.interrupted or not has_data or result.skipped_in_a_row >= SKIP_LIMIT
            if is_stuck or has_to_end or result.step >= end:
                break
            step, is_new = result.step, False
        loss = result.loss if all(call.has_loss for call in self.guarded.calls) else None
        return dataclasses.replace(result, has_data=has_data, loss=loss)

    def _piece_size(self, loop: TracedLoop, step: int, end: int, pause: Pause | None) -> int:
        """Returns how many steps the next call of the inner loop may take."""
        size: float = end - step
        if (batches := self.position.batches_before_gap()) is not None:
            size = min(size, math.ceil(batches / self.batches_per_step))
        if size and pause:
            size = min(size, pause.free_steps(step))
        # An observer may need a step that was applied, to compare one that a rule skips with.
        if (
            loop.guarded.hooks.before_update
            and loop.observer.wants_one_step
            and loop.observer.wants_one_step()
        ):
            size = min(size, 1)
        return int(size)

    def _call(self, loop: TracedLoop, step: int, steps: int, is_new: bool) -> TrainResult:
        self._call_began = step
        try:
            result = loop(steps, is_new=is_new)
        except BaseException:
            self.position.lose_place()
            raise
        self._call_began = None
        self.position.advance((result.step - step) * self.batches_per_step)
        return result

    def recover_from_input(self) -> TrainResult | None:
        """After an error in `train`, returns the result of the steps so far if the input has raised it."""
        began = self._call_began if self.setup.pulse.has_failed_draw() else None
        if self._accumulation:
            self._accumulation.abandon_step(undoes=began is not None)
        if began is None:
            return None
        result = self._loop(0, is_new=False)
        self.position.advance((result.step - began) * self.batches_per_step)
        return result

    def training(self) -> contextlib.AbstractContextManager[Any]:
        """Returns the context for all loops and boundaries of a training call."""
        return self.variables.untouched.training()

    def before_save(self) -> None:
        self.cautions.before_save()

    def pulse(self) -> tuple[int, int]:
        """Returns the counts of the data's `Pulse` and `Replay`. Any thread may call it."""
        return self.setup.pulse.read(), self.position.replay.progress if self.position else 0

    def set_interrupted(self, value: bool) -> None:
        self.setup.interrupted.assign(value)


def _guarded(variables: RunVariables) -> GuardedStep:
    traced, setup = variables.traced, variables.traced.setup
    return GuardedStep(
        step=traced.step.train,
        calls=traced.calls,
        state=variables.of_step,
        undo=variables.undo_step,
        scope=setup.scope,
        replicas=setup.replicas,
        global_step=setup.global_step,
        counting=traced.dry_runs.counting,
        sums=variables.sums,
    )


def _position_in(setup: Setup, kept: Kept, warn: Callable[[str], None]) -> Position | None:
    if setup.train_stream is None:
        return None
    models = tf.nest.flatten(setup.model)
    owner = models[0] if models else setup.global_step
    return Position(setup.train_stream, owner, Replay(setup.interrupted), warn, kept)
