"""The one outer loop, behind both `Controller` and `Trainer`: what happens at a boundary, and in what order."""

import contextlib
import dataclasses
import os
import socket
import time
from collections.abc import Iterator

from stationkeep.actions.base import Output, UnknownMetric
from stationkeep.actions.run import SKIP_LIMIT, Rollback
from stationkeep.actions.triggers import next_multiple
from stationkeep.checkpoints.extras import Extras
from stationkeep.reporting import values
from stationkeep.trainers.loop_base import LoopBase
from stationkeep.trainers.requests import Requests

_REPLAY_LIMIT = 100


@dataclasses.dataclass(frozen=True)
class Plan:
    target: int
    # None never evaluates.
    eval_steps: int | None = None
    eval_interval: int | None = None
    # Evaluations fall on multiples of the interval after this step.
    origin: int = 0
    save_at_end: bool = True

    def next_stop(self, step: int) -> int:
        if self.eval_steps is None or self.eval_interval is None:
            return self.target
        return min(self.target, self.origin + next_multiple(step - self.origin, self.eval_interval))


class _Rewind(BaseException):
    """Skips the rest of a boundary. It carries no request where an action has gone back by itself."""

    def __init__(self, request: Rollback | None) -> None:
        self.request = request


class OuterLoop(LoopBase):
    """Subclasses supply the inner loops."""

    def train(self, plan: Plan) -> str:
        """Trains to the plan's target, and returns the outcome."""
        outcome = None
        self._furthest, self._replays = 0, 0
        self.evaluates = plan.eval_steps is not None
        self.eval_steps = -1 if plan.eval_steps is None else plan.eval_steps
        with self._signals.held(self.interrupt), self._opened(training=True):
            sinks = self.sinks() if self.is_chief else []
            start = {"target": plan.target, "pid": os.getpid(), "host": socket.gethostname()}
            with self.journal.opened(sinks, self.step, **start):
                try:
                    self.team.meet()
                    # No worker reports success if the chief's last save failed.
                    with self.registry.begun(self.run, lambda: outcome or "failed"), self.team.together():
                        self.take_up(plan)
                        outcome = self._advance(plan)
                        self.registry.capture(
                            Extras()
                        )  # State that cannot be saved should not wait for a save.
                        while outcome is None:
                            outcome = self._advance(plan)
                except BaseException as error:
                    if self.keeper:
                        self.keeper.collect(wait=True)
                    self.emit("end", outcome="failed", reason=f"{type(error).__name__}: {error}")
                    raise
                if self._signals.received:
                    self.emit("signal", name=self._signals.received.name)
                self.emit("end", outcome=outcome, reason=self.marks.stop_reason)
        return outcome

    def take_up(self, plan: Plan) -> None:
        """Settles what an earlier call left open."""
        marks = self.marks
        if marks.stopped_short_of is not None and plan.target > marks.stopped_short_of:
            marks.stopped_short_of = marks.stop_reason = None
        marks.evaluation_owed &= plan.eval_steps is not None

    def evaluate(self, steps: int) -> Output:
        """Scores the model and runs the eval actions."""
        with self.reading(), self.scored_weights():
            self.eval_steps, began = self.eval_steps if self.is_training else steps, time.perf_counter()
            output = self.evaluation_loop(steps)
            if output is None:
                return {}
            rate = steps / (time.perf_counter() - began) if steps > 0 else None
            self._act("eval", output, guards=True)
            if self.is_training and self.registry.group("eval", guards=True):
                self._agree()
            self._act("eval", output, guards=False)
            output = self.record(output, rate)
            if self.is_training:
                marks = self.marks
                marks.evaluation_owed, marks.evaluated_at = False, self.step
                marks.metrics = values.plain(output)
                self.emit("eval", metrics=output)
                self._changed()
        return output

    def evaluate_in_loop(self, steps: int) -> None:
        self.evaluate(steps)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Frames a call that only evaluates, unless it is part of another."""
        if self._is_open:
            self.update_actions()
            self.team.meet()
            yield
            return
        with self._opened(training=False), self.registry.begun(self.run, self._reading_outcome):
            self.team.meet()
            yield
            if self.requests.save or self.requests.rollback:
                self.warn(
                    "An action asked for a checkpoint or a rollback, which a call that only evaluates ignores."
                )
        self.journal.forget()

    def _reading_outcome(self) -> str:
        return "completed" if self.requests.stop is None else "stopped"

    @contextlib.contextmanager
    def _opened(self, *, training: bool) -> Iterator[None]:
        if self._is_open:
            raise RuntimeError("An action cannot start training from inside the run that called it.")
        self._is_open, self.is_training, self.requests = True, training, Requests()
        try:
            with self.team.together(), self.writing() if training else contextlib.nullcontext():
                self._require_same_actions()  # It also tells the others if the chief was refused the lock.
                self.step = int(self.global_step.numpy())
                self.prepare()
                self.step = int(self.global_step.numpy())
                yield
        finally:
            self._is_open = self.is_training = False

    def _require_same_actions(self) -> None:
        added = self.team.share([f"{r.name} on {'+'.join(r.phases)}" for r in self.registry.registrations])
        if other := next((index for index, own in enumerate(added) if own != added[0]), None):
            raise ValueError(
                f"Every worker must add the same actions, but the chief has {added[0]} and worker {other} has "
                f"{added[other]}. To act on the chief alone, test `run.is_chief` inside an `Action`."
            )

    def _advance(self, plan: Plan) -> str | None:
        """One inner loop and its boundary. Returns the outcome if the run ends there."""
        before = self.step, dataclasses.replace(self.marks)
        self.update_actions()
        try:
            exhausted = self._has_steps_left(plan) and not self.marks.evaluation_owed and self._train(plan)
            if self.marks.evaluation_owed and not self._agree().signalled:
                self._evaluation_phase()
            outcome = self._outcome(plan, self._agree(), exhausted)
            if outcome is None and (self.step, self.marks) == before:
                raise RuntimeError(f"The run makes no progress: a loop from step {self.step} took no step.")
            self._save_if_due(plan, outcome)
        except _Rewind as rewind:
            self._rewind(rewind.request)
            OuterLoop.take_up(self, plan)  # The checkpoint may be one at which an earlier call was stopped.
            return None
        finally:
            self._spoiled, self.known_finite = [], False
        return outcome

    def _evaluation_phase(self) -> None:
        """A misspelt metric shows only at the first evaluation, which may be hours into the run."""
        self.registry.capture(before := Extras())
        try:
            self.evaluate_in_loop(self.eval_steps)
        except UnknownMetric:
            self.registry.reinstate(before)
            self.save()
            raise

    def _has_steps_left(self, plan: Plan) -> bool:
        marks = self.marks
        return marks.loop_start is not None or (self.step < plan.target and marks.stopped_short_of is None)

    def _train(self, plan: Plan) -> bool:
        """Runs an inner loop, the guards and the train actions. Returns whether the data ran out."""
        for action in self.registry.with_hook("before_loop"):
            self.team.meet()
            action.before_loop(self.run)
        marks, start, began = self.marks, self.step, time.perf_counter()
        # A loop that a signal cut short may have been at its very end.
        after = start - (marks.loop_start is not None)
        end = min(self.loop_end(after), plan.next_stop(after), self.registry.next_due(after) or plan.target)
        self.team.meet()
        loop = self.inner_loop(max(0, end - start))
        rate = (loop.step - start) / (time.perf_counter() - began)
        self.step, self._output = loop.step, loop.output
        if loop.step != start and marks.loop_start is None:
            marks.loop_start = start
        if marks.loop_start is not None:
            self._changed()
            if self.resumes_mid_loop and self.team.any(self._signals.received):
                self._guard_unfinished_loop(loop.output)
                return False
            self._close_loop(loop.output, rate)
        is_due = loop.exhausted or self.step >= plan.next_stop(self.step - 1)
        marks.evaluation_owed = is_due and plan.eval_steps is not None and marks.evaluated_at != self.step > 0
        return loop.exhausted

    def _guard_unfinished_loop(self, output: Output) -> None:
        """The guards see this loop again when it is complete, so only a rollback of theirs counts now."""
        self.registry.capture(before := Extras())
        self._act("train", output, guards=True)
        self._agree()
        self.registry.reinstate(before)
        self.requests = Requests(signalled=True)

    def _close_loop(self, output: Output, rate: float) -> None:
        self.marks.loop_start = None
        try:
            self._act("train", output, guards=True)
            self._agree()
            if self.skipped_in_a_row >= SKIP_LIMIT:
                raise RuntimeError(
                    f"{self.skipped_in_a_row} steps in a row were skipped, up to step {self.step}: their loss or "
                    "gradients were not finite. Check the data and the learning rate, or add `actions.Recovery()` "
                    "to roll back."
                )
            self._act("train", output, guards=False)
        finally:  # A loop that ends in a rollback or an error is the one that people will look for.
            self.phase = "train"
            if self.resumes_mid_loop and output.get("skipped_steps"):
                self.emit("skip", count=output["skipped_steps"])
            self.emit("train", metrics=self.record(output, rate), steps_per_second=rate)

    def _act(self, phase: str, output: Output, *, guards: bool, even_if_not_due: bool = False) -> None:
        for added in self.registry.group(phase, guards=guards):
            self.team.meet()  # Even reading a variable may be a collective.
            if even_if_not_due or added.cadence.is_due(self.step, output, self.team.from_chief):
                self.phase = phase
                added.action(output)
                self.known_finite = False
                if self.is_training and self.went_back():
                    raise _Rewind(None)
        self.phase = phase

    def _agree(self) -> Requests:
        """Pools every worker's requests. A rollback ends the boundary here."""
        if self._signals.received:
            self.requests = dataclasses.replace(self.requests, signalled=True)
        self.requests = self.requests.agreed(self.team)
        if self.requests.rollback:
            raise _Rewind(self.requests.rollback)
        return self.requests

    def _outcome(self, plan: Plan, agreed: Requests, exhausted: bool) -> str | None:
        marks = self.marks
        if agreed.stop is not None:
            marks.stopped_short_of, marks.stop_reason = plan.target, agreed.stop
            self._changed()
        if agreed.signalled and (marks.evaluation_owed or self._has_steps_left(plan)):
            return "preempted"
        if marks.stopped_short_of is not None:
            return "stopped"
        return "completed" if self.step >= plan.target else "data_exhausted" if exhausted else None

    def _save_if_due(self, plan: Plan, outcome: str | None) -> None:
        asked, self.requests = self.requests.save, Requests()
        if self.keeper is None:
            return
        self.keeper.collect()
        is_new = self.keeper.saved_at != self.step
        due = asked or (is_new and self.save_is_due())
        if outcome is not None:
            if not (due or plan.save_at_end or outcome != "completed"):
                return self.keeper.collect(wait=True)
            due = not self.keeper.is_saved()
        if due and (spoiled := self.save()):
            self._spoiled = spoiled
            self._act("train", self._output, guards=True, even_if_not_due=True)
            self._agree()
            raise RuntimeError(
                f"Step {self.step} was not saved, because these are not finite: {'; '.join(spoiled[:8])}. Earlier "
                "checkpoints are intact. `actions.Recovery()` rolls back in such a case."
            )
        if outcome is not None:
            self.keeper.require_saved()

    def _changed(self) -> None:
        if self.keeper:
            self.keeper.saved_at = None

    def _count_replay(self, request: Rollback | None) -> None:
        """A rollback that leaves batches out makes progress through the data. One that replays may never."""
        is_replay = request is None or (request.replay and not request.skip_batches)
        self._replays = self._replays + 1 if is_replay and self.step <= self._furthest else 0
        self._furthest = max(self._furthest, self.step)
        if self._replays >= _REPLAY_LIMIT:
            raise RuntimeError(
                f"The run makes no progress: it has gone back {_REPLAY_LIMIT} times without getting past step "
                f"{self._furthest}{f' ({request.reason})' if request else ''}."
            )

    def _rewind(self, request: Rollback | None) -> None:
        self._count_replay(request)
        self.requests = Requests(signalled=self.requests.signalled)
        if self.keeper and request:
            self.keeper.roll_back(request, self.skip_batches)
        elif self.keeper:
            self.keeper.abandon_later(self.step, "an action restored an earlier step")
        elif request:
            raise RuntimeError(
                f"A rollback was requested ({request.reason}), which needs a `checkpoint_manager`."
            )
        self.step = int(self.global_step.numpy())
        for action in self.registry.with_hook("after_rollback"):
            action.after_rollback(self.run)
