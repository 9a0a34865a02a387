"""Opens the session of a custom loop, which learns what it computes only as the loop runs."""

import contextlib
import functools
import types
from typing import Any

import tensorflow as tf

from stationkeep._compat.checkpoints import as_trackable
from stationkeep._compat.layers import layers_in, replaced
from stationkeep._compat.variables import copies, is_variable, plain
from stationkeep.checkpoints.extras import Extras
from stationkeep.checkpoints.objects import provenance
from stationkeep.checkpoints.objects.graph import variables_by_path
from stationkeep.checkpoints.registry import PutBack, Saveable, Stage, undone
from stationkeep.optimization.adapters import rate_holders_in
from stationkeep.optimization.variables import Undo, distinct
from stationkeep.session.experiment.part import Part
from stationkeep.session.session import Session
from stationkeep.step.cautions import Cautions
from stationkeep.step.discovery import TracedStep
from stationkeep.step.setup import Setup
from stationkeep.trainers.custom_loop.carried import CarriedNumbers
from stationkeep.trainers.custom_loop.data import LoopData
from stationkeep.trainers.custom_loop.engine import CustomEngine, LoopPlan
from stationkeep.trainers.custom_loop.functions.arguments import Arguments
from stationkeep.trainers.custom_loop.functions.function import LOSS, UserFunction
from stationkeep.trainers.custom_loop.functions.scope import Names
from stationkeep.trainers.custom_loop.functions.step import UserStep, trace_name
from stationkeep.trainers.custom_loop.host_loop import HostLoop
from stationkeep.trainers.custom_loop.state import PLACE, LoopState
from stationkeep.trainers.custom_loop.tracked import Tracked
from stationkeep.trainers.model_dir import ModelDir
from stationkeep.trainers.protection import Protection

_KEY = "loop_calls"
_SMALL = range(1, 1025)


class LoopRun(Saveable):
    """The parts of one loop. Checkpoints record how its functions were called, and what its data was named.

    A stored run is opened from that record, before the loop's first line. A new one is opened at its first call.

    Args:
        frame: The one that has asked for the loop.
        cleanup: Is closed when the `with` block ends.

    Attributes:
        training: Closing it ends the session's training call.
    """

    def __init__(
        self,
        setup: Setup,
        own: Protection,
        directory: ModelDir,
        functions: list[UserFunction],
        tracked: Tracked,
        frame: types.FrameType,
        target: int,
        *,
        in_epochs: bool,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._setup, self.own, self.directory = setup, own, directory
        given = {
            "the model": setup.model,
            "the optimizer": setup.optimizer,
            **tracked.trackables,
            **tracked.values,
        }
        given |= {f"weight {index}": each for index, each in enumerate(setup.trainable_variables())}
        self._names = names = Names(frame, given)
        self._carried = cleanup.enter_context(contextlib.closing(CarriedNumbers(frame)))
        data = LoopData(setup, own, directory, names, list(tracked.generators.values()), in_epochs=in_epochs)
        self.state = LoopState(data, tracked)
        cleanup.callback(self.state.data.close)
        is_kept = directory.path is not None
        self.step = UserStep(setup, functions, tracked, names, is_kept=is_kept)
        self.engine = CustomEngine(HostLoop(setup, self.step, self.state.data), cleanup)
        self.plan = LoopPlan(target, self.state.place, in_epochs)
        self.session: Session | None = None
        self.training = cleanup.enter_context(contextlib.ExitStack())
        self._record: dict[str, Any] = {"forms": [], "outer": [], "data": None, "earliest_step": 0}
        self._settings = self._settings_in_variables()
        self._before_the_loop = [self._settings.snapshot(), tracked.snapshot()]
        self._before_the_first_step: list[PutBack] = []

    def _settings_in_variables(self) -> Undo:
        """Returns the variables that the loop may assign before its first step, such as a learning rate."""
        holders = as_trackable([self._setup.model, self.state.tracked.trackables])
        held = variables_by_path(tf.train.Checkpoint(holders=holders)).values()
        rates = (adapter.learning_rate.variable for adapter in rate_holders_in(self._setup.optimizer))
        outer = (value for function in self.step.functions for value in function.outer.read().values())
        found = distinct(filter(is_variable, [*held, *rates, *outer, *self._names.values.values()]))
        return Undo(variable for variable in found if not (variable.trainable and variable.shape.rank))

    def resume(self) -> bool:
        """Opens the session if the directory has a checkpoint, and returns whether it has."""
        values = self.directory.saved_values(or_the_start=self._is_a_second_try)
        if _KEY not in values:
            return False
        self._record = values[_KEY]
        try:
            for record in self._record["forms"]:
                self.step.learn_again(record)
        except Exception:  # It has been edited, or needs real data. The loop's first call will tell which.
            self.step.forget()
            if self.own.on_change != "restart":
                self.state.place.epoch = min(values[PLACE]["epoch"], max(0, self.plan.target - 1))
            return False
        self._open()
        return True

    @functools.cached_property
    def _is_a_second_try(self) -> bool:
        """Whether the model and its optimizer are as an earlier `with` block on this directory has left them."""
        weights = distinct(self._setup.trainable_variables())
        built = (adapter for adapter in self._setup.adapters.values() if adapter.is_built)
        has_trained = any(copies(adapter.iterations)[0].numpy() for adapter in built)
        return has_trained and any(self.directory.path in provenance.records_of(each) for each in weights)

    def open_at(self, function: UserFunction, arguments: Arguments, batch: Any) -> None:
        """Opens the session at the loop's first call."""
        stored = [] if self.own.on_change == "restart" else self._record["forms"]
        for record in stored:
            if record["function"] == self.step.functions.index(function):
                self.step.form_of(function, arguments, batch)
            elif record["function"] < len(self.step.functions):
                self.step.learn_again(record)
        self.step.form_of(function, arguments, batch)
        if self.directory.path is not None and not stored:
            self._record["outer"] = list(map(self.step.loop_variables, self.step.functions))
            self._record["data"] = self.state.data.name_in_script()
        self._open()
        if len(self.step.functions) > 1:
            self._before_the_first_step = self._snapshots()

    def _traced(self) -> tuple[TracedStep, Cautions]:
        setup, warn = self._setup, self.directory.log.warn
        wants_xla = any(function.wants_xla for function in self.step.functions)
        if wants_xla and not setup.is_on_one_device:
            warn("`jit_compile` is left out, since XLA cannot compile a guarded step across replicas.")
        setup.jit_compile = setup.compiles_whole_step = wants_xla and setup.is_on_one_device
        if not any(form.has_loss or LOSS in form.dry_runs.reported for form in self.step.forms):
            warn(
                "The guard checks the gradients, but not the loss. Return the loss from the guarded function."
            )
        traced = self.step.traced()
        return traced, Cautions(traced, warn, is_resumable=self.directory.path is not None)

    def _open(self) -> None:
        directory, loop = self.directory, self.engine.loop
        with directory.team.together():
            traced, cautions = self._traced()
            self._describe(traced)
            directory.registry.register("loop", self.state, Stage.STEPS)
            directory.registry.register("calls", self, Stage.NONE)
            self._build(traced, cautions)
            session = directory.session(self.engine, loop.variables)
        directory.policy.restorer.earliest_step = lambda: self._record["earliest_step"]
        directory.ending = self._ending
        # A try that has failed before its first checkpoint has left its steps in the model.
        directory.policy.restorer.needs_restore = self._is_a_second_try and bool(self._record["forms"])
        self.training.enter_context(session.training(self.plan))
        self.session = session

    def open_again(self) -> None:
        """Opens the session once more after the loop has ended, with what is in memory."""
        assert self.session is not None
        self.directory.policy.instead_of_restore = self.directory.policy.restorer.refresh
        self.directory.ending = None
        self.training.enter_context(self.session.training(self.plan))

    def _build(self, traced: TracedStep, cautions: Cautions) -> None:
        """Builds the loop, and tracks the small variables that the step only reads, such as a loss's weight."""
        loop, tracked = self.engine.loop, self.state.tracked
        loop.build(traced, self.directory.registry, cautions)
        known = set(map(id, loop.variables.all))
        others = (variable for variable in distinct(traced.dry_runs.used) if id(variable) not in known)
        tracked.add_variables("read by the step", [v for v in others if v.shape.num_elements() in _SMALL])
        if not any(function.options for function in self.step.functions):
            tracked.layers = layers_in(tf.nest.flatten(self._setup.model))

    def warn_of_untracked_arrays(self) -> None:
        for name in self._names.arrays_changed_in_place() if self.directory.path else ():
            self.directory.log.warn(
                f"The loop changes the array `{name}` in place, which a resumed run cannot repeat. "
                "Give it to `loop.track`."
            )

    def warn_of_untracked_numbers(self) -> None:
        for name in self._carried.newly_changed() if self.directory.path else ():
            self.directory.log.warn(
                f"The loop changes `{name}`, which a resumed run will have at its first value again. Keep it in a "
                "dict, and call `loop.track(state=that_dict)`."
            )

    def _describe(self, traced: TracedStep) -> None:
        """Describes the experiment as it was before the loop, which is when a resume will see it."""
        # Of any other number in a variable, it is not known what it was then.
        known = set(map(id, self._settings.variables))
        used = [each for each in traced.dry_runs.used if each.shape.rank or id(plain(each)) in known]
        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(traced.dry_runs, used=used))
            stack.enter_context(self._settings.restoring())
            stack.enter_context(undone(self.state.tracked.snapshot()))
            while self._before_the_loop:
                self._before_the_loop.pop()()
            for function, values in zip(self.step.functions, self._record["outer"], strict=False):
                stack.enter_context(function.outer.bound(values))
            self.directory.describe(traced, self._data)

    def _data(self) -> Part:
        part = Part.of("what the loop counts", "epochs" if self.plan.in_epochs else "steps")
        part |= Part() if self.own.seed is None else Part.of("seed", self.own.seed)
        try:
            return part | self.state.data.describe(self._names.values[self._record["data"]])
        except (KeyError, TypeError):  # The name has gone, or stands for something else now.
            self._record["data"] = None
            return part

    def _ending(self, step: int) -> str:
        where = f"after epoch {self.state.place.epoch}" if self.plan.in_epochs else f"at step {step}"
        is_compared = self._record["data"] or not self.plan.in_epochs
        return (
            where if is_compared else f"{where}, on data that the loop makes and that could not be compared"
        )

    def _snapshots(self) -> list[PutBack]:
        return [self.engine.loop.variables.snapshot(), self.directory.actions.states.snapshot()]

    def note_first_step_over(self) -> None:
        self.state.release()
        self._before_the_first_step = []

    @property
    def has_restored(self) -> bool:
        """Whether the session has begun with a checkpoint."""
        return self.state.data.is_waiting

    def extend(self) -> bool:
        """Has the session keep the step's newest form. Returns whether a checkpoint has to follow soon."""
        assert self.session is not None
        loop, parts = self.engine.loop, self.session.parts
        known = {*map(id, loop.variables.all), id(self.step.forms[-1].sums.variable)}
        traced, cautions = self._traced()
        self._build(traced, cautions)
        self.directory.extend(loop.variables, trace_name(len(self.step.forms) - 1))
        parts.prepare_training()
        # The start is saved again, so that a rollback can still return to it.
        if self._before_the_first_step:
            with contextlib.ExitStack() as stack:
                for put_back in self._snapshots():
                    stack.callback(put_back)
                for put_back in self._before_the_first_step:
                    put_back()
                self._before_the_first_step = self._snapshots()
                parts.checkpointer.saver.begin_training()
            return False
        if set(map(id, loop.variables.all)) <= known | {id(loop.variables.sums.variable)}:
            return False
        self._record["earliest_step"] = loop.step  # Earlier checkpoints lack the new variables.
        return True

    def save_to(self, extras: Extras) -> None:
        extras.values[_KEY] = self._record | {"forms": [form.record for form in self.step.forms]}

    def restore_from(self, extras: Extras) -> None:
        """Restores nothing. The record was read before the session began, and no rollback goes back on it."""
