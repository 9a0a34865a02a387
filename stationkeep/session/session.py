"""The one session behind every way in. It is driven from outside: begin, advance, boundary, end."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterator

from stationkeep.actions.base import Output
from stationkeep.actions.run import Run
from stationkeep.checkpoints.extras import Extras
from stationkeep.reporting.reporter import Sink
from stationkeep.session.boundary import Boundary, run_evaluation
from stationkeep.session.inner_loops import InnerLoops, NextLoop
from stationkeep.session.monitor import Monitor
from stationkeep.session.parts import Parts
from stationkeep.session.rescue import Rescue
from stationkeep.session.state import EndedLoop, Plan, Requests
from stationkeep.session.supervision import Supervision
from stationkeep.step.protocol import TrainResult


class Session:
    """Restores a run, and between its loops runs the actions, evaluates, saves and rolls back.

    `train` shows how to drive it. A caller that takes the steps by itself calls `begin_loop` and `end_loop` in place of
    `advance`. One that can be saved only at some boundaries calls `act` at each, and `settle` at those.

    Args:
        sinks: Opens the places that a training call's events go to.
        refresh: Brings the parts in line with what the user may have edited, before each call and each loop.

    Attributes:
        outcome: How the training call has ended, or None while it goes on.
    """

    def __init__(
        self, parts: Parts, sinks: Callable[[], list[Sink]], refresh: Callable[[], object] = lambda: None
    ) -> None:
        self.parts, self.state = parts, parts.state
        self._sinks, self._refresh = sinks, refresh
        self._monitor = Monitor(parts)
        self.run = Run(parts, self._monitor)
        self.outcome: str | None = None
        self._supervision = Supervision(parts, self.run, lambda: self.outcome)
        self._ended: EndedLoop | None = None

    def train(self, plan: Plan) -> str:
        """Trains to the plan's target, and returns the outcome."""
        with self.training(plan):
            while self.outcome is None:
                self.advance()
                self.boundary()
            return self.outcome

    @contextlib.contextmanager
    def training(self, plan: Plan) -> Iterator[None]:
        """Begins a training call, and ends it when the block is left. That takes an `outcome`, or an error."""
        parts, state, log = self.parts, self.state, self.parts.log
        loop = parts.engine.loop
        loop.set_interrupted(False)
        self._monitor.begin_call()
        self.outcome = self._ended = None
        with parts.signals.held(lambda: loop.set_interrupted(True)), self._opened(plan):
            state.begin_training(plan)
            parts.prepare_training()
            sinks = self._sinks() if parts.team.is_chief else []
            about = {
                "pid": os.getpid(),
                "host": socket.gethostname(),
                "directory": parts.checkpointer.model_dir,
            }
            with log.opened(sinks, target=plan.last_step, **about), loop.training():
                try:
                    parts.team.meet()
                    # No worker reports success if the chief's last save failed.
                    with parts.actions.begun(self.run, lambda: self.outcome or "failed"), self._looping(plan):
                        yield
                except BaseException as error:
                    parts.checkpointer.saver.report_writes(wait=True)
                    log.emit("end", outcome="failed", reason=f"{type(error).__name__}: {error}")
                    raise
                self._boundary.skips.warn_if_large()
                for number in parts.signals.received:
                    log.emit("signal", name=number.name)
                reason = state.pause_reason if self.outcome == "paused" else state.boundary.stop_reason
                log.emit("end", outcome=self.outcome, reason=reason)

    @contextlib.contextmanager
    def _looping(self, plan: Plan) -> Iterator[None]:
        """Saves the start of the run before the block, and the last sound state after an error in it."""
        parts, rescue = self.parts, Rescue(self.parts)
        self.state.adapt_to(plan)
        self._supervision.begin_training(plan)
        self._loops = InnerLoops(parts, self.run, plan, rescue, self._monitor)
        self._boundary = Boundary(parts, self.run, plan, rescue, self.evaluate)
        self._is_state_checked = False
        parts.team.meet()  # A worker that has failed before this point takes no part in the save.
        try:
            with parts.team.together(), self._boundary.input_wait.measuring():
                with parts.phases("save"):
                    parts.checkpointer.saver.begin_training()
                yield
                if self.outcome is None:
                    raise RuntimeError("The training call was left before a boundary had ended it.")
        except BaseException as error:
            self._loops.stop_clock()
            self._boundary.save_after(error)
            raise
        finally:
            rescue.way_back = None

    def advance(self) -> None:
        """Has the engine take the steps up to the next boundary."""
        if due := self.begin_loop():
            engine = self.parts.engine
            self.end_loop(engine.train(due.step, due.steps, is_new_loop=due.is_new_loop, pause=due.pause))

    def begin_loop(self) -> NextLoop | None:
        """Returns the steps that are due before the next boundary, or None if that comes at once."""
        self._refresh()
        return self._loops.begin()

    def end_loop(self, result: TrainResult) -> None:
        self._ended = self._loops.end(result)

    def boundary(self) -> None:
        """Runs the actions, evaluates, and saves or rolls back, as far as each is due. It may set `outcome`."""
        ended, self._ended = self._ended, None
        self.outcome = self._boundary.cross(ended)
        self._supervision.note_checkpoints()
        self._check_state()

    def act(self) -> None:
        """Runs the actions that are due, or rolls back. What they request waits for `settle`."""
        ended, self._ended = self._ended, None
        self._boundary.act(ended)
        self._check_state()

    def act_on_scores(self) -> None:
        """Runs the eval actions on the engine's scores now, and rolls back if one of them asks for it."""
        self._boundary.evaluate()

    def settle(self, *, has_data: bool = True) -> None:
        """Saves if that is due. It may set `outcome`, or roll back."""
        self._loops.stop_clock()
        self.outcome = self._boundary.settle(has_data=has_data)
        self._supervision.note_checkpoints()

    def own_evaluation(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context for an evaluation that the caller makes, whose batches the session cannot see."""
        self._monitor.begin_loop()
        return self.parts.phases("evaluation")

    def _check_state(self) -> None:
        """Has the actions' state fail at the first boundary if it cannot be saved, and not at the first save."""
        if not self._is_state_checked:
            self._is_state_checked = True
            self.parts.actions.states.save_to(Extras())

    def evaluate(self, steps: int) -> Output:
        """Scores the model and runs the eval actions."""
        with self.reading(), contextlib.ExitStack() as stack:
            if self.state.scores_averages:
                stack.enter_context(self.parts.engine.averaged_weights())
            self._monitor.begin_loop()
            return run_evaluation(self.parts, steps)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Begins and ends a call that only evaluates, unless it is part of another call."""
        parts, state = self.parts, self.state
        if state.is_open:
            self._refresh()
            parts.team.meet()
            yield
            return

        def outcome() -> str:
            return "completed" if state.requests.stop is None else "stopped"

        with self._opened(None), parts.actions.begun(self.run, outcome):
            parts.team.meet()
            yield
            if state.requests.save or state.requests.rollback:
                parts.log.warn(
                    "An action asked for a checkpoint or a rollback, which a call that only evaluates ignores."
                )
        parts.log.discard_early_events()

    @contextlib.contextmanager
    def _opened(self, plan: Plan | None) -> Iterator[None]:
        """Takes the lock if the call has a plan to train by, builds the actions, and restores."""
        parts, state = self.parts, self.state
        training = plan is not None
        if state.is_open:
            raise RuntimeError("An action cannot start training from inside the run that called it.")
        self._refresh()
        checkpointer = parts.checkpointer
        state.is_open, state.is_training = True, training
        state.requests = Requests()
        if plan is not None:
            checkpointer.experiment.expect(plan.has_steps_left_at)
        lock = checkpointer.saver.writing() if training else contextlib.nullcontext()
        try:
            with (
                self._supervision.call(),
                parts.phases("boundary"),
                parts.team.together(),
                lock,
                contextlib.ExitStack() as stack,
            ):
                self._require_same_actions()  # It also tells the others if the chief was refused the lock.
                parts.read_step()
                parts.engine.before_restore(training=training)
                with parts.phases("restore"), parts.engine.strategy.scope():
                    parts.actions.build(self.run)
                    state.scores_averages = checkpointer.restorer.prepare(training=training)
                parts.read_step()
                if training:
                    stack.callback(checkpointer.experiment.end_call)
                yield
        finally:
            state.is_open = state.is_training = False

    def _require_same_actions(self) -> None:
        own = [f"{added.name} on {'+'.join(added.phases)}" for added in self.parts.actions.registrations]
        chiefs, *others = self.parts.team.share(own)
        for worker, other in enumerate(others, 1):
            if other != chiefs:
                raise ValueError(
                    f"Every worker must add the same actions, but the chief has {chiefs} and worker {worker} has "
                    f"{other}. To act on the chief alone, test `run.is_chief` inside an `Action`."
                )
