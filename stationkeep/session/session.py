"""The one outer loop, behind every way in. `Session._advance` has the order at a boundary."""

import contextlib
import dataclasses
import functools
import os
import socket
import time
from collections.abc import Callable, Iterator

from stationkeep.actions.base import Output
from stationkeep.actions.registry import Registry
from stationkeep.actions.run import SKIP_LIMIT, Rollback, Run
from stationkeep.checkpoints.extras import Extras
from stationkeep.checkpoints.protocols import Checkpointer, SaveResult
from stationkeep.distribute.team import team_of
from stationkeep.reporting import values
from stationkeep.reporting.reporter import Sink
from stationkeep.reporting.run_log import RunLog
from stationkeep.session.monitor import Monitor
from stationkeep.session.rescue import Rescue
from stationkeep.session.signals import Signals
from stationkeep.session.skips import SkipCount
from stationkeep.session.state import BoundaryState, Plan, Requests, RunState
from stationkeep.step.protocol import Engine, Hooks, TrainResult
from stationkeep.storage.storage import Storage


class _RollBack(BaseException):
    """Skips the rest of a boundary. It carries no request where an action has gone back by itself."""

    def __init__(self, request: Rollback | None) -> None:
        self.request, self.is_divergence = request, request is None


class Session:
    """Runs an engine's loops, and between them the actions and the checkpointer.

    Args:
        sinks: Opens the places that a training call's events go to.
        refresh: Brings the parts in line with what the user may have edited, before each call and each loop.
    """

    def __init__(
        self,
        engine: Engine,
        checkpointer: Checkpointer,
        storage: Storage,
        actions: Registry,
        log: RunLog,
        sinks: Callable[[Storage], list[Sink]],
        refresh: Callable[[], object] = lambda: None,
        signals: Signals | None = None,
    ) -> None:
        self.engine, self.storage, self.actions, self.log = engine, storage, actions, log
        self._sinks, self._refresh, self._signals = sinks, refresh, signals or Signals()
        self.state, self.team, self.run = RunState(), team_of(engine.strategy), Run(self)
        self.monitor, self._skips = Monitor(engine), SkipCount(log)
        self._phase, self._rescue = self.monitor.phases, Rescue(self.state, engine, actions)
        log.current_step, log.seconds_spent = lambda: self.state.step, self._phase.totals
        self.use(checkpointer)

    def use(self, checkpointer: Checkpointer) -> None:
        self.checkpointer, checkpointer.run_state = checkpointer, self.state
        self.state.boundary = BoundaryState()

    def train(self, plan: Plan) -> str:
        """Trains to the plan's target, and returns the outcome."""
        state, log, outcome = self.state, self.log, None
        self.engine.set_interrupted(False)
        self.monitor.begin_call()
        with self._signals.held(lambda: self.engine.set_interrupted(True)), self._opened(plan):
            state.eval_steps, state.furthest_step, state.replays = plan.eval_steps, 0, 0
            state.last_step, self._skips = plan.last_step, SkipCount(log)
            self.prepare_engine()
            sinks = self._sinks(self.storage) if self.team.is_chief else []
            about = {
                "pid": os.getpid(),
                "host": socket.gethostname(),
                "directory": self.checkpointer.model_dir,
            }
            with log.opened(sinks, target=plan.last_step, **about), self.engine.training():
                try:
                    self.team.meet()
                    # No worker reports success if the chief's last save failed.
                    with self.actions.begun(self.run, lambda: outcome or "failed"), self._saving_on_error():
                        state.adapt_to(plan)
                        with self._phase("save"):
                            self.checkpointer.record_settings()
                            self.checkpointer.save_start()
                        outcome = self._advance(plan)
                        self.actions.save_to(Extras())  # State that cannot be saved fails now, not at a save.
                        while outcome is None:
                            outcome = self._advance(plan)
                except BaseException as error:
                    self.checkpointer.report_writes(wait=True)
                    log.emit("end", outcome="failed", reason=f"{type(error).__name__}: {error}")
                    raise
                self._skips.warn_if_large()
                for number in self._signals.received:
                    log.emit("signal", name=number.name)
                reason = state.pause_reason if outcome == "paused" else state.boundary.stop_reason
                log.emit("end", outcome=outcome, reason=reason)
        return outcome

    def pause(self, reason: str) -> None:
        """Any thread may call it."""
        if not self.state.is_training:
            return self.state.request(pause=reason)
        self._signals.pause_reason = self._signals.pause_reason or reason
        self.engine.set_interrupted(True)

    @contextlib.contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        """Saves the last sound state, if the input or an action has raised and every worker can go back to it."""
        self.team.meet()  # A worker that has failed before this point takes no part in the save.
        try:
            with self.team.together():
                yield
        except BaseException as error:
            with contextlib.suppress(Exception, _RollBack), self.team.together():
                if not self.team.any(not (isinstance(error, Exception) and self._rescue.go_back(error))):
                    if self._rescue.needs_guards:
                        self._run_guards_early()
                    if self.state.step not in self.checkpointer.checkpoint_steps():
                        self._save()
            raise
        finally:
            self._rescue.forget()

    def prepare_engine(self) -> None:
        """Gives it the actions' hooks in the step."""
        traced = (self.actions.hooks(field.name) for field in dataclasses.fields(Hooks))
        self.engine.prepare_training(Hooks(*traced), self.checkpointer.watched_weights)

    def _advance(self, plan: Plan) -> str | None:
        """One inner loop and its boundary. Returns the outcome if the run ends there."""
        state, has_data = self.state, True
        before = state.step, plan.progress(state.step), dataclasses.replace(state.boundary)
        self._refresh()
        if reason := self.engine.outdated_by():  # Nothing is saved: the next engine takes over from memory.
            state.pause_reason = reason
            return "paused"
        try:
            if state.has_steps_left(plan) and not state.boundary.evaluation_owed:
                self._rescue.before_loop()
                result, rate = self._inner_loop(plan)
                has_data = self._run_train_actions(plan, result, rate)  # Guards first.
            if state.boundary.evaluation_owed and not (self._agree().interrupts or self.engine.outdated_by()):
                self._evaluate_at_boundary(plan)  # With the eval actions.
            if (reason := self._agree().stop) is not None:
                state.boundary.stopped_short_of, state.boundary.stop_reason = plan.target, reason
                self.checkpointer.note_change()
            self._rescue.forget()
            if self.engine.outdated_by():
                return None
            outcome, state.pause_reason = state.outcome(plan, has_data), state.requests.pause
            if outcome is None and (state.step, plan.progress(state.step), state.boundary) == before:
                raise RuntimeError(f"The run makes no progress: a loop from step {state.step} took no step.")
            with self._phase("save"):
                self._save_if_due(plan, outcome)
            return outcome
        except _RollBack as rollback:  # From any action, once the workers have agreed.
            self._rescue.forget()
            with self._phase("rollback"):
                self._roll_back(rollback.request, is_divergence=rollback.is_divergence)
            state.adapt_to(plan)
            return None
        finally:
            state.non_finite = None

    def _inner_loop(self, plan: Plan) -> tuple[TrainResult, float]:
        """Returns its result, and its steps per second."""
        for before_loop in self.actions.hooks("before_loop"):
            self.team.meet()
            with self._phase(f"action {type(getattr(before_loop, '__self__', before_loop)).__name__}"):
                before_loop(self.run)
        state, boundary, start = self.state, self.state.boundary, self.state.step
        end_after = lambda step: min(filter(None, (plan.loop_end(step), self.actions.next_due(step))))  # noqa: E731
        # A loop that a signal cut short ends where it would have, which may be here, unless the plan has changed.
        if (end := end_after(start if boundary.loop_start is None else boundary.loop_start)) < start:
            end = end_after(start - 1)
        due = self.actions.hooks_due_at("before_due_step", end)
        self.engine.pause_before(end, functools.partial(self._inside_a_loop, due) if due else None)
        self.team.meet()
        self._rescue.in_loop()
        self.monitor.begin_training_loop()
        with self._phase("step"):
            result = self.engine.train(start, max(0, end - start), is_new_loop=boundary.loop_start is None)
        self._rescue.forget()
        state.step, state.output, state.skipped_in_a_row = result.step, result.output, result.skipped_in_a_row
        state.loss, state.non_finite = result.loss, [] if result.known_finite else None
        for after_due_step in self.actions.hooks_due_at("after_due_step", end):
            after_due_step(self.run)
        if result.step != start:
            boundary.evaluated_at = None  # A step that was set back by hand comes round again.
            boundary.loop_start = start if boundary.loop_start is None else boundary.loop_start
        return result, self.monitor.end_loop(result.step - start)

    def _inside_a_loop(self, hooks: list[Callable[[Run], None]]) -> None:
        self.read_step()
        for hook in hooks:
            hook(self.run)

    def _run_train_actions(self, plan: Plan, result: TrainResult, rate: float) -> bool:
        """Notes whether an evaluation is due, and returns whether the run has data to go on with."""
        state, boundary = self.state, self.state.boundary
        if boundary.loop_start is not None:
            self.checkpointer.note_change()
            if self.engine.is_guarded and not result.is_final and self.team.any(self._signals.are_pending):
                self._run_guards_early()
                return True
            go_back = self._rescue.at_boundary(of_evaluation=False)
            steps, boundary.loop_start = state.step - boundary.loop_start, None
            try:
                self._run_guards()
                self._require_applied_steps()
                self._skips.add(steps, int(result.output.get("skipped_steps", 0)) * self.engine.is_guarded)
                self._rescue.use(go_back)
                self._run_actions("train", result.output, guards=False)
            finally:  # A loop that ends in a rollback or an error is the one that people will look for.
                if self.engine.is_guarded and result.output.get("skipped_steps"):
                    self.log.emit("skip", count=result.output["skipped_steps"])
                metrics = self.engine.report("train", result.output, rate)
                self.log.emit("train", metrics=metrics, steps_per_second=rate)
        boundary.evaluation_owed = plan.owes_evaluation(state, result.has_data)
        return result.has_data

    def _run_guards_early(self) -> None:
        """They see this loop again when it is complete, so only a rollback of theirs counts now."""
        self.actions.save_to(before := Extras())
        self._run_guards()
        self.actions.restore_from(before)
        self.state.requests = self.state.requests.only_interruptions()

    def _require_applied_steps(self) -> None:
        if self.state.skipped_in_a_row >= SKIP_LIMIT:
            raise RuntimeError(
                f"{self.state.skipped_in_a_row} steps in a row were skipped, up to step {self.state.step}: their "
                "loss or gradients were not finite. Check the data and the learning rate, or add "
                "`actions.Recovery()` to roll back."
            )

    def _evaluate_at_boundary(self, plan: Plan) -> None:
        self._rescue.use(self._rescue.at_boundary(of_evaluation=True))
        with self._phase("evaluation"):
            plan.evaluate(self.state, self.evaluate)
        self.checkpointer.note_change()

    def _save_if_due(self, plan: Plan, outcome: str | None) -> None:
        state, checkpointer = self.state, self.checkpointer
        is_due, state.requests = state.requests.save or checkpointer.is_due(state.step), Requests()
        checkpointer.report_writes()
        if outcome is not None:
            if not (is_due or plan.save_at_end or outcome != "completed"):
                return checkpointer.report_writes(wait=True)
            is_due = not checkpointer.is_saved()
        if is_due and (result := self._save()).non_finite:
            state.non_finite = result.non_finite
            self._run_guards(even_if_not_due=True)
            raise RuntimeError(
                f"Step {state.step} was not saved, because {result.refusal}. Earlier checkpoints are intact. "
                "`actions.Recovery()` rolls back in such a case."
            )
        if outcome is not None:
            checkpointer.require_saved()

    def _save(self) -> SaveResult:
        self.engine.check_before_save()
        return self.checkpointer.save()

    def _roll_back(self, request: Rollback | None, *, is_divergence: bool) -> None:
        state, failed_at = self.state, self.state.step
        state.count_rollback(request)
        state.requests, state.non_finite = state.requests.only_interruptions(), None
        tell = self.engine.before_rollback(state.step, self.actions.kept) if is_divergence else lambda: None
        # As under Orbit, the data goes on where an action has gone back. It would meet the same batches for ever.
        own = request or Rollback("an action restored an earlier step", replay=False)

        def adjust() -> None:
            tell()
            culprits = self.engine.culprits(failed_at, self.actions.kept) if own.finds_culprits else None
            state.culprits = len(culprits or ())
            self.engine.skip_batches(
                own if culprits is None else dataclasses.replace(own, replay=True), culprits or []
            )

        if request:
            self.checkpointer.roll_back(own.reason, own.min_steps_back, adjust)
        else:
            adjust()
            self.checkpointer.abandon_later(own.reason)
        self.read_step()
        if state.culprits:
            self.log.emit("left_out", batches=state.culprits * self.engine.batches_per_step)
        for after_rollback in self.actions.hooks("after_rollback"):
            after_rollback(self.run)

    def _run_guards(self, *, even_if_not_due: bool = False) -> None:
        self._run_actions("train", self.state.output, guards=True, even_if_not_due=even_if_not_due)
        try:
            self._agree()
        except _RollBack as rollback:
            rollback.is_divergence = True
            raise

    def _run_actions(
        self, phase: str, output: Output, *, guards: bool, even_if_not_due: bool = False
    ) -> None:
        state = self.state
        for added in self.actions.group(phase, guards=guards):
            self.team.meet()  # Even reading a variable may be a collective.
            if even_if_not_due or added.cadence.is_due(state.step, output, self.team.from_chief):
                state.phase = phase
                with self._phase(f"action {added.name}"):
                    added.action(output)
                state.non_finite = state.non_finite or None  # It may have changed the weights.
                if state.is_training and self.engine.is_before(state.step):
                    raise _RollBack(None)
        state.phase = phase

    def _agree(self) -> Requests:
        """Pools every worker's requests. A rollback ends the boundary here."""
        state = self.state
        if self._signals.are_pending:
            state.request(signalled=self._signals.preempt, pause=self._signals.pause_reason)
        state.requests = state.requests.agreed(self.team)
        if state.requests.rollback:
            raise _RollBack(state.requests.rollback)
        return state.requests

    def evaluate(self, steps: int) -> Output:
        """Scores the model and runs the eval actions."""
        state = self.state
        with (
            self.reading(),
            self.engine.averaged_weights() if state.scores_averages else contextlib.nullcontext(),
        ):
            state.eval_steps, began = state.eval_steps if state.is_training else steps, time.perf_counter()
            self.monitor.begin_loop()
            with self._phase("evaluation"):
                output = self.engine.evaluate(steps, interruptible=state.is_training)
            if output is None:
                return {}
            rate = steps / (time.perf_counter() - began) if steps > 0 else None
            self._run_actions("eval", output, guards=True)
            if state.is_training and self.actions.group("eval", guards=True):
                self._agree()
            self._run_actions("eval", output, guards=False)
            output = self.engine.report("eval", output, rate)
            if state.is_training:
                state.boundary.evaluation_owed, state.boundary.evaluated_at = False, state.step
                state.boundary.metrics = values.plain(output)
                self.log.emit("eval", metrics=output)
                self.checkpointer.note_change()
        return output

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """The context of a call that only evaluates, unless it is part of another."""
        state = self.state
        if state.is_open:
            self._refresh()
            self.team.meet()
            yield
            return
        outcome = lambda: "completed" if state.requests.stop is None else "stopped"  # noqa: E731
        with self._opened(None), self.actions.begun(self.run, outcome):
            self.team.meet()
            yield
            if state.requests.save or state.requests.rollback:
                self.log.warn(
                    "An action asked for a checkpoint or a rollback, which a call that only evaluates ignores."
                )
        self.log.discard_early_events()

    @contextlib.contextmanager
    def _opened(self, plan: Plan | None) -> Iterator[None]:
        """Takes the lock if the call has a plan to train by, builds the actions, and restores."""
        state, training = self.state, plan is not None
        if state.is_open:
            raise RuntimeError("An action cannot start training from inside the run that called it.")
        self._refresh()
        state.is_open, state.is_training, state.requests = True, training, Requests()
        experiment = self.checkpointer.experiment
        if plan is not None:
            experiment.expect(plan.has_steps_left_at)
        try:
            with (
                self._phase("boundary"),
                self.team.together(),
                self.checkpointer.writing() if training else contextlib.nullcontext(),
            ):
                self._require_same_actions()  # It also tells the others if the chief was refused the lock.
                self.read_step()
                self.checkpointer.saveables |= self.engine.saveables(training=training)
                with self._phase("restore"), self.engine.strategy.scope():
                    self.actions.build(self.run)
                    state.scores_averages = self.checkpointer.prepare(training=training)
                self.read_step()
                with contextlib.ExitStack() as stack:
                    stack.callback(experiment.end_call if training else list)
                    yield
        finally:
            state.is_open = state.is_training = False

    def read_step(self) -> None:
        self.state.step = int(self.engine.global_step.numpy())

    def _require_same_actions(self) -> None:
        added = self.team.share([f"{r.name} on {'+'.join(r.phases)}" for r in self.actions.registrations])
        if other := next((index for index, own in enumerate(added) if own != added[0]), None):
            raise ValueError(
                f"Every worker must add the same actions, but the chief has {added[0]} and worker {other} has "
                f"{added[other]}. To act on the chief alone, test `run.is_chief` inside an `Action`."
            )
