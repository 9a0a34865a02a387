"""What a session and a diagnosis need of a loop that runs in the user's Python."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from stationkeep.checkpoints.registry import Stage, StateRegistry
from stationkeep.data.host_stream import END
from stationkeep.optimization.update import Update
from stationkeep.session.engine import Loop
from stationkeep.step.cautions import Cautions
from stationkeep.step.discovery import TracedStep
from stationkeep.step.hook_effects import HookEffects
from stationkeep.step.protocol import Hooks, Observer, TrainResult
from stationkeep.step.setup import Setup
from stationkeep.step.variables import RunVariables
from stationkeep.trainers.custom_loop.data import INTERRUPTED, LoopData
from stationkeep.trainers.custom_loop.functions.arguments import Arguments, Invocation
from stationkeep.trainers.custom_loop.functions.function import Form
from stationkeep.trainers.custom_loop.functions.guards import Guards
from stationkeep.trainers.custom_loop.functions.results import result_of
from stationkeep.trainers.custom_loop.functions.step import UserStep


class _Step(NamedTuple):
    batch: Any
    calls: list[tuple[Form, Arguments]]


class HostLoop(Loop):
    """Takes one guarded call at a time. A step is all the calls that the loop makes for one batch.

    Attributes:
        step: The steps so far. The variable follows it at each call, and at the end of a loop.
        skipped_in_a_row: The most that one form has been skipped in a row, as of the present step's calls.
    """

    can_replay = can_snapshot = True

    def __init__(self, setup: Setup, user_step: UserStep, data: LoopData) -> None:
        self.setup, self._user_step, self._data = setup, user_step, data
        self.position, self.observer = data.position, Observer()
        self.step = self.skipped_in_a_row = 0
        self.is_interrupted = False
        self._training: contextlib.ExitStack | None = None
        self._now, self._last = _Step(None, []), _Step(None, [])
        self._is_uniform = True
        self._rehearsal: tuple[Any, Guards] | None = None

    def build(self, traced: TracedStep, registry: StateRegistry, cautions: Cautions) -> None:
        """Builds the optimizers and registers the variables, again whenever the step has gained a form."""
        if self._training:
            self._training.close()
        self._cautions = cautions
        with self.setup.replicas.strategy.scope():
            self.variables = RunVariables(traced, cautions.warn)
        registry.register("variables", self.variables)
        registry.register("tables", self.variables.untouched, Stage.NONE)
        if self._training:
            self._training.enter_context(self.variables.untouched.training())

    def prepare(self, hooks: Hooks) -> None:
        untouched = self.variables.untouched
        self._cautions.before_training()
        effects = HookEffects(hooks, self.variables.traced.calls, untouched.tables)
        with self.setup.replicas.strategy.scope():
            untouched.choose(effects)
        find_xla = functools.partial(self._cautions.compiler_for, effects)
        self._guards = Guards(self.variables, hooks, untouched.shortcuts(), self.observer.on_skip, find_xla)
        self._rehearsal = None

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        with contextlib.ExitStack() as self._training:
            self._training.enter_context(self.variables.untouched.training())
            yield

    def before_save(self) -> None:
        if any(function.options for function in self._user_step.functions):
            self._cautions.before_save()

    def pulse(self) -> tuple[int, int]:
        return self._data.pulse, self.position.replay.progress

    def set_interrupted(self, value: bool) -> None:
        self.is_interrupted = value
        self.setup.interrupted.assign(value)

    def begin_step(self, batch: Any) -> None:
        if self._now.calls:
            forms, earlier = ([form for form, _ in each.calls] for each in (self._now, self._last))
            self._is_uniform &= forms == earlier or not earlier
            self._last = self._now
        self._now, self.skipped_in_a_row = _Step(batch, []), 0

    def call(self, key: Hashable, form: Form, arguments: Arguments, data: list[Any]) -> Any:
        """Makes a guarded call, and returns what the function has returned."""
        untouched, shortcuts = self.variables.untouched, self._guards.shortcuts
        step = tf.convert_to_tensor(self.step, tf.int64)
        self.variables.snapshots.move_to_host()
        if not (shortcuts.blends or shortcuts.around_update):
            skipped, returned = self._guards.of(key, form, arguments)(step, arguments, data)
        else:
            if not untouched.still_hold(shortcuts):
                self._guards = dataclasses.replace(self._guards, shortcuts=untouched.shortcuts())
            with untouched.stepping():
                skipped, returned = self._guards.of(key, form, arguments)(step, arguments, data)
        self._now.calls.append((form, arguments))
        if skipped.numpy():
            in_a_row = int(form.sums.skipped_in_a_row())
            is_first, self.skipped_in_a_row = not self.skipped_in_a_row, max(self.skipped_in_a_row, in_a_row)
            if is_first and form.calls:
                self._show(self._now.calls[-1:], TrainResult({}, self.step, 1, in_a_row))
        return returned

    def end_step(self) -> None:
        if self.observer.wants_one_step and self.observer.wants_one_step() and not self.skipped_in_a_row:
            self._show(self._now.calls, TrainResult({}, self.step))

    def _show(self, calls: list[tuple[Form, Arguments]], result: TrainResult | None) -> None:
        """Shows the observer the data of the calls that update, and then how their step has ended."""
        updating = [(form.function, arguments) for form, arguments in calls if form.calls]
        for number, (function, arguments) in enumerate(updating if self.observer.on_batch else ()):
            prefix = f"{function.name}/" if len(self._user_step.functions) > 1 else ""
            shards = Invocation(function.repeat, arguments, self.setup.replicas, prefix).shards()
            self.observer.on_batch(shards, number)  # type: ignore[misc]
        if updating and result and self.observer.after_steps:
            self.observer.after_steps(result)

    def start_loop(self) -> None:
        for form in self._user_step.forms:
            form.sums.start_loop()

    def end_loop(self, *, is_final: bool) -> TrainResult:
        self.setup.global_step.assign(self.step)
        result = result_of(self._user_step.forms, self.setup, self.step)
        self._show(self._latest.calls, None if result.skipped_in_a_row else result)
        return dataclasses.replace(result, is_final=is_final, interrupted=self.is_interrupted)

    def recover_from_input(self) -> TrainResult | None:
        return self.end_loop(is_final=False) if self._data.has_failed else None

    @property
    def _latest(self) -> _Step:
        return self._now if self._now.calls else self._last

    def _shared_with_batch(self) -> tuple[bool, bool]:
        """Returns whether all data of the last step's calls was part of its batch, and whether all of that was used."""
        batch, calls = self._latest
        leaves, given = (
            set(map(id, tf.nest.flatten(batch))),
            {id(x) for _, each in calls for x in each.data()},
        )
        return given <= leaves, leaves <= given

    @property
    def rehearses_exactly(self) -> bool:
        return self._is_uniform and self._data.has_whole_passes and self._shared_with_batch()[0]

    def obstacle_to_rehearsal(self) -> str | None:
        if not (self._data.is_at_position and self.position.can_return):
            return "their data is gone"
        return (
            None if any(self._shared_with_batch()) else "the loop changes each batch before it passes it on"
        )

    def rehearse(self, steps: int, rule: Callable[[Update], None]) -> TrainResult:
        """Makes the last step's calls for further batches, with a further rule, for a caller that will undo them."""
        if self._rehearsal is None or self._rehearsal[0] != rule:
            real = self._guards.hooks
            hooks = dataclasses.replace(real, before_update=[*real.before_update, rule])
            self._rehearsal = rule, dataclasses.replace(self._guards, hooks=hooks, on_skip=None)
        step, (model_batch, model_calls) = int(self.setup.global_step.numpy()), self._latest
        places = {id(leaf): index for index, leaf in enumerate(tf.nest.flatten(model_batch))}
        self.variables.snapshots.move_to_host()
        batch, end, is_skipped = None, step + steps, False
        with (
            self.position.passes.repeating(),
            self.variables.untouched.stepping(),
            self._user_step.repeating(),
        ):
            while step < end and (batch := self._data.draw()) is not END and batch is not INTERRUPTED:
                step, leaves, calls, is_skipped = step + 1, tf.nest.flatten(batch), [], False
                for form, given in model_calls:
                    own = given.with_data(
                        [leaves[places[id(x)]] if id(x) in places else x for x in given.data()]
                    )
                    key, data = form.function.key_and_tensors(own)
                    guard = self._rehearsal[1].of(key, form, own)
                    is_skipped |= bool(guard(tf.constant(step, tf.int64), own, data)[0])
                    calls.append((form, own))
                self._show(calls, None)
        in_a_row = result_of(self._user_step.forms, self.setup, step).skipped_in_a_row if is_skipped else 0
        return TrainResult({}, step, 0, in_a_row, has_data=batch is not END, interrupted=batch is INTERRUPTED)
