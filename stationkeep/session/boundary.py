"""What happens between two inner loops. `Boundary.cross` has the order."""

import contextlib
import time
from collections.abc import Callable, Iterator

from stationkeep.actions.base import Output
from stationkeep.actions.run import Run
from stationkeep.checkpoints.protocols import SaveResult
from stationkeep.checkpoints.registry import Stage
from stationkeep.optimization.adapters import emas_in
from stationkeep.optimization.ema import shown_average
from stationkeep.optimization.ema_config import LIVE
from stationkeep.reporting import values
from stationkeep.session.dispatch import RollBack, agree, run_actions, run_guards, run_guards_early
from stationkeep.session.input_wait import InputWait
from stationkeep.session.parts import Parts
from stationkeep.session.rescue import Rescue
from stationkeep.session.rollback import roll_back
from stationkeep.session.skips import SkipCount
from stationkeep.session.state import EndedLoop, Plan, Requests
from stationkeep.step.protocol import SKIP_LIMIT, TrainResult


class Boundary:
    """Runs the boundaries of one training call.

    Args:
        evaluate: Scores a number of batches, and runs the eval actions.
    """

    def __init__(
        self, parts: Parts, run: Run, plan: Plan, rescue: Rescue, evaluate: Callable[[int], Output]
    ) -> None:
        self._parts, self._run, self._plan = parts, run, plan
        self._rescue, self._evaluate = rescue, evaluate
        self.skips, self.input_wait = SkipCount(parts.log), InputWait(parts)
        self._last_place = self._place()

    def cross(self, ended: EndedLoop | None) -> str | None:
        """Does what is due after a loop, or after a restore. Returns the outcome if the call ends here."""
        with self._rolling_back():
            outcome = self._settle(self._act(ended))
            if outcome is None and self._place() == self._last_place:
                step = self._parts.state.step
                raise RuntimeError(f"The run makes no progress: a loop from step {step} took no step.")
            return outcome
        return None

    def act(self, ended: EndedLoop | None) -> None:
        """Does the first half of `cross`, which saves nothing."""
        with self._rolling_back():
            self._act(ended)

    def evaluate(self) -> None:
        """Makes an evaluation that the plan does not know of, even after a signal."""
        with self._rolling_back():
            self._evaluate(-1)
            self._note_requests()

    def settle(self, *, has_data: bool) -> str | None:
        """Does the second half of `cross`."""
        with self._rolling_back():
            return self._settle(has_data)
        return None

    def _act(self, ended: EndedLoop | None) -> bool:
        """Runs the guards, the other actions and the evaluation. Returns whether the run has data to go on with."""
        has_data = self._run_train_actions(*ended) if ended else True
        if self._parts.state.boundary.evaluation_owed and not agree(self._parts).interrupts:
            self._run_evaluation()  # With the eval actions.
        self._note_requests()
        return has_data

    def _note_requests(self) -> None:
        parts, boundary = self._parts, self._parts.state.boundary
        if (reason := agree(parts).stop) is not None:
            boundary.stopped_short_of, boundary.stop_reason = self._plan.target, reason
            parts.checkpointer.saver.note_change()
        self._rescue.way_back = None

    def _settle(self, has_data: bool) -> str | None:
        """Saves if that is due, and returns the outcome if the call ends here."""
        parts, state = self._parts, self._parts.state
        if obstacle := parts.engine.obstacle_to_saving():
            state.pause_reason = obstacle
            return "paused"
        outcome = state.outcome(self._plan, has_data)
        state.pause_reason = state.requests.pause
        with parts.phases("save"):
            self._save_if_due(outcome)
        return outcome

    @contextlib.contextmanager
    def _rolling_back(self) -> Iterator[None]:
        """Has a rollback take the place of the rest of the block. Any action may ask for one."""
        parts = self._parts
        try:
            yield
        except RollBack as rollback:
            self._rescue.way_back = None
            with parts.phases("rollback"):
                roll_back(parts, self._run, rollback.request, is_divergence=rollback.is_divergence)
            parts.state.adapt_to(self._plan)
        finally:
            parts.state.non_finite = None
            self._last_place = self._place()

    def _place(self) -> tuple[object, ...]:
        state = self._parts.state
        return state.step, self._plan.progress(state.step), dict(vars(state.boundary))

    def _run_train_actions(self, result: TrainResult, rate: float) -> bool:
        """Notes whether an evaluation is due, and returns whether the run has data to go on with."""
        parts, boundary = self._parts, self._parts.state.boundary
        if boundary.loop_start is not None:
            parts.checkpointer.saver.note_change()
            if not result.is_final and parts.team.any(parts.signals.are_pending):
                run_guards_early(parts)
                return True
            has_actions = bool(parts.actions.group("train", guards=False))
            way_back = self._rescue.to_here(Stage.ACTIONS) if has_actions else None
            steps = parts.state.step - boundary.loop_start
            boundary.loop_start = None
            try:
                run_guards(parts)  # A guard that raises has found nothing sound, so there is no way back yet.
                self._require_applied_steps()
                self.skips.add(steps, result.skipped)
                self._rescue.way_back = way_back
                run_actions(parts, "train", result.output, guards=False)
            finally:  # A loop that ends in a rollback or an error is the one that people will look for.
                if result.skipped:
                    parts.log.emit("skip", count=result.skipped)
                metrics = parts.engine.report("train", result.output, rate)
                waited = {} if (share := self.input_wait.share()) is None else {"input_wait": share}
                parts.log.emit("train", metrics=metrics, steps_per_second=rate, **waited)
        boundary.evaluation_owed = self._plan.owes_evaluation(parts.state, result.has_data)
        return result.has_data

    def _require_applied_steps(self) -> None:
        state = self._parts.state
        if state.skipped_in_a_row >= SKIP_LIMIT:
            raise RuntimeError(
                f"{state.skipped_in_a_row} steps in a row were skipped, up to step {state.step}: their "
                "loss or gradients were not finite. Check the data and the learning rate, or add "
                "`actions.Recovery()` to roll back."
            )

    def _run_evaluation(self) -> None:
        self._rescue.way_back = self._rescue.to_here(Stage.EVALUATION)
        with self._parts.phases("evaluation"):
            self._plan.evaluate(self._parts.state, self._evaluate)
        self._parts.checkpointer.saver.note_change()

    def _save_if_due(self, outcome: str | None) -> None:
        state, saver = self._parts.state, self._parts.checkpointer.saver
        is_due = state.requests.save or saver.is_due(state.step)
        state.requests = Requests()
        saver.report_writes()
        if outcome == "completed" and not (is_due or self._plan.save_at_end):
            return saver.report_writes(wait=True)
        if outcome is not None:
            is_due = not saver.is_saved()
        if is_due and (result := self._save()).non_finite:
            state.non_finite = result.non_finite
            run_guards(self._parts, even_if_not_due=True)
            raise RuntimeError(
                f"Step {state.step} was not saved, because {result.refusal}. Earlier checkpoints are intact. "
                "`actions.Recovery()` rolls back in such a case."
            )
        if outcome is not None:
            saver.require_saved()

    def _save(self) -> SaveResult:
        self._parts.engine.loop.before_save()
        return self._parts.checkpointer.saver.save()

    def save_after(self, error: BaseException) -> None:
        """Saves the last sound state, if the input or an action has raised and every worker can go back to it."""
        parts = self._parts
        with contextlib.suppress(Exception, RollBack), parts.team.together():
            has_gone_back = isinstance(error, Exception) and self._rescue.go_back(error)
            if parts.team.any(not has_gone_back) or parts.engine.obstacle_to_saving():
                return
            if self._rescue.needs_guards:
                run_guards_early(parts)
            if parts.state.step not in parts.checkpointer.saver.checkpoint_steps():
                self._save()


def run_evaluation(parts: Parts, steps: int) -> Output:
    """Scores the model, runs the eval actions, and returns the output. That is empty if a signal has come."""
    state = parts.state
    if not state.is_training:
        state.eval_steps = steps
    began = time.perf_counter()
    with parts.phases("evaluation"):
        output = parts.engine.evaluate(steps, interruptible=state.is_training)
    if output is None:
        return {}
    scored = parts.engine.scored_average or parts.engine.swapped_in
    rate = steps / (time.perf_counter() - began) if steps > 0 else None
    run_actions(parts, "eval", output, guards=True)
    if state.is_training and parts.actions.group("eval", guards=True):
        agree(parts)
    run_actions(parts, "eval", output, guards=False)
    output = parts.engine.report("eval", output, rate)
    if state.is_training:
        state.boundary.evaluation_owed = False
        state.boundary.evaluated_at = state.step
        state.boundary.metrics = values.plain(output)
        shown = filter(None, map(shown_average, emas_in(parts.engine.optimizer)))
        state.boundary.scored = scored or next(shown, LIVE)
        parts.log.emit("eval", metrics=output)
        parts.checkpointer.saver.note_change()
    return output
