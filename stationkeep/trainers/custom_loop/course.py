"""Drives the session from inside the user's `for` loops.

A resumed run enters its epoch from the top, and then its pass in the middle. So checkpoints are taken only where a
batch follows, and whatever the user's code does between a restore and that batch is undone.
"""

import contextlib
import math
from typing import Any

from stationkeep.checkpoints.registry import PutBack, Stage, undone
from stationkeep.data.host_stream import END
from stationkeep.trainers.custom_loop.data import INTERRUPTED
from stationkeep.trainers.custom_loop.engine import Scores
from stationkeep.trainers.custom_loop.loop_run import LoopRun
from stationkeep.trainers.custom_loop.steps import Steps
from stationkeep.trainers.custom_loop.updates import RIGHT_FORM, UpdateCheck


class Interrupted(BaseException):
    """Leaves the `with` block once a signal or a pause has been saved."""


class Course:
    """Gives the epochs and the batches of one loop.

    Attributes:
        is_in_step: Whether the user's code has a batch now.
    """

    def __init__(self, run: LoopRun, check: UpdateCheck) -> None:
        self._run, self._check, self.steps = run, check, Steps(run, check)
        self._place, self._data, self._loop = run.state.place, run.state.data, run.engine.loop
        self.is_in_step = self._owes_step_end = False
        self._has_data, self._epoch = True, 0
        self._given: Any = None
        self._restore_at_entry: PutBack | None = None
        self._validating = contextlib.ExitStack()
        # The state between two epochs, until the next one asks for its batches; and the state at the loop's end.
        self._between: PutBack | None = None
        self._at_the_end: PutBack | None = None
        self.is_left_by_an_error = False

    def begin(self) -> None:
        if self._run.resume():
            self.steps.note_opened()

    def next_epoch(self) -> int | None:
        """Returns the epoch to run, or ends the loop and returns None."""
        steps, place = self.steps, self._place
        self._require_no_interruption()
        while True:
            if place.began_at is None:
                steps.go_back()
            if self._has_work():
                break
            self._finish()
            if not steps.put_back:
                self._run.training.close()
                return None
        if steps.put_back:
            steps.put_back()
            self._run.state.tracked.go_to_epoch_start()
        else:
            self._run.state.tracked.note_epoch_start()
        self._epoch, self._restore_at_entry, steps.has_restored_late = place.epoch, steps.put_back, False
        return place.epoch

    @property
    def _is_over(self) -> bool:
        return bool(self._run.session and self._run.session.outcome)

    def _require_no_interruption(self) -> None:
        if self._is_over:  # A bare `except` has caught the first.
            raise Interrupted

    def _has_work(self) -> bool:
        session, plan = self._run.session, self._run.plan
        if session and session.state.boundary.loop_start is not None and not plan.in_epochs:
            return True
        is_stopped = session and session.state.boundary.stopped_short_of is not None
        return self._has_data and not is_stopped and plan.progress(self._loop.step) < plan.target

    def end_epoch(self) -> None:
        steps, place, session = self.steps, self._place, self._run.session
        self._require_no_interruption()
        self._leave_pass()
        self._validating.close()
        # If there was one, the epoch has not asked for its batches.
        if steps.put_back is self._restore_at_entry:
            steps.go_back()
        if steps.put_back or not self._run.plan.in_epochs:
            return
        self._data.end_pass()
        place.epoch += self._has_data
        place.began_at = None
        if session is None:
            self._loop.step = 0
            return
        session.parts.checkpointer.saver.note_change()
        session.state.request(save=self._run.own.checkpoint_interval is None)
        if self._data.can_save_between_epochs and self._run.directory.team.size == 1:
            self._between = session.parts.registry.snapshot(Stage.ANY)

    def begin_pass(self, data: Any) -> None:
        self._given, self._between, place = data, None, self._place
        self.steps.go_back()
        self._run.warn_of_untracked_arrays()
        self._data.begin_pass(data, self._epoch)
        if place.began_at is None:
            place.began_at = self._loop.step
        length = self._data.stream.length()
        place.length = None if length is None or length == math.inf else int(length)
        self._note_pass_end()
        if self._run.session is None:
            self._run.state.hold()

    def _note_pass_end(self) -> None:
        self._run.plan.pass_end = self._loop.step + (self._data.steps_left() or math.inf)

    def next_batch(self) -> Any:
        """Ends the last step, does what is due before the next, and returns its batch or `END`."""
        steps, engine = self.steps, self._run.engine
        if self._end_step():
            steps.end_loop(
                is_final=False, may_save=not self._run.plan.in_epochs or bool(self._data.steps_left())
            )
        while self._is_step_due():
            engine.may_save = True
            batch = self._data.draw()
            engine.may_save = False
            if batch is not END and batch is not INTERRUPTED:
                steps.begin_step(batch)
                self.is_in_step = self._owes_step_end = True
                return batch
            steps.end_loop(is_final=batch is END)
            if batch is END and not steps.put_back:
                self._note_end_of_data()
                break
        if self._run.session and self._run.plan.in_epochs:
            self._validating.enter_context(steps.session.own_evaluation())
        return END

    def _end_step(self) -> bool:
        is_owed, self.is_in_step, self._owes_step_end = self._owes_step_end, False, False
        return is_owed and self.steps.end_step()

    def _leave_pass(self) -> None:
        """Ends the step and the inner loop that a `break` or a caught error has left open."""
        self._data.has_whole_passes &= not self._owes_step_end
        self._end_step()
        self.steps.end_loop(is_final=True)

    def _note_end_of_data(self) -> None:
        if self._run.plan.in_epochs and self._data.position.passes.batch:
            return
        self._has_data = False
        cure = "A generator can be read once: make a new one in each epoch."
        cure = cure if self._run.plan.in_epochs else "To read a dataset again, add `.repeat()`."
        self._run.directory.log.warn(
            f"The data ran out at step {self._loop.step}, which ends the training. {cure}"
        )

    def _is_step_due(self) -> bool:
        """Returns to a restored place in this pass, and saves if that is due. Returns False if the pass is over."""
        steps, place = self.steps, self._place
        while not steps.due:
            if steps.put_back:
                if place.epoch != self._epoch or place.began_at is None or steps.has_restored_late:
                    return False
                self.begin_pass(self._given)
            if self._run.session is None:
                return self._has_work()
            if self._run.engine.shown_averages():
                raise RuntimeError(
                    "The averages are still in the model. Swap them back before the next batch."
                )
            steps.cross(steps.session.act)
            if steps.put_back:
                continue
            if not self._has_work():
                return False
            is_over = not self._settle()
            if is_over and steps.session.state.boundary.loop_start is None:
                self._data.draw()
                self._note_end_of_data()
                return False
            if not steps.put_back:
                self._note_pass_end()
                steps.begin_loop()
            if steps.due and not steps.due.steps:  # A signal has come between the loop and its actions.
                steps.end_loop(is_final=True)
        return True

    def _settle(self) -> bool:
        """Saves if that is due and a batch follows, since the rest of an epoch may need what a step has left."""
        session, state, left = self.steps.session, self._run.state, self._data.steps_left()
        saves = session.state.requests.save or session.state.requests.interrupts
        try:
            if self._run.plan.in_epochs and (left == 0 or (left is None and saves)):
                if left is None:
                    state.hold()
                with session.parts.phases("step"):
                    if self._data.peek() is END:
                        return False
            self.steps.cross(session.settle, may_save=True)
        finally:
            state.release()
        if session.outcome:
            raise Interrupted
        return True

    def report(self, scores: Scores) -> None:
        run, steps = self._run, self.steps
        run.engine.take(scores)
        if self._is_over:
            return self._report_after_the_end()
        if not self.is_in_step:
            self._leave_pass()
        if run.session is None:  # The scores before the first step.
            return run.directory.log.emit("eval", metrics=run.engine.evaluate(-1, interruptible=True))
        steps.end_loop(is_final=True)
        if not steps.put_back:
            steps.cross(run.session.act_on_scores)
            run.engine.swaps_seen.clear()

    def _report_after_the_end(self) -> None:
        """Acts on the scores, and saves the run again as the loop has left it, whatever was loaded since."""
        run, steps, state = self._run, self.steps, self.steps.session.state
        if self._at_the_end is None or state.boundary.evaluated_at == state.step == steps.opened_at:
            return
        as_the_user_has_them, at_the_end = self._loop.variables.snapshot(), self._at_the_end
        with undone(as_the_user_has_them), run.training:
            at_the_end()
            run.open_again()
            as_the_user_has_them()
            steps.cross(steps.session.act_on_scores)
            at_the_end()
            self._finish_or_pause()

    def _finish(self) -> None:
        steps, session = self.steps, self._run.session
        steps.go_back()
        self._between = None
        if session is None:
            return
        with self._run.engine.live_weights():
            steps.cross(session.act)
            if not steps.put_back:
                steps.cross(lambda: session.settle(has_data=self._has_data), may_save=True)
            self._at_the_end = None if steps.put_back else self._loop.variables.snapshot()

    def _finish_or_pause(self) -> None:
        if not self.steps.put_back:
            self._finish()
        if self.steps.put_back:
            reason = f"the loop has ended after a rollback to step {self._loop.step}"
            self._run.directory.log.warn(f"The run is not finished: {reason}. Run it again to go on.")
            self.steps.session.state.request(pause=reason)
            self._finish()

    def close(self) -> None:
        """Ends a loop that has been left early, and without an error that is still on its way."""
        steps, session = self.steps, self._run.session
        self._validating.close()
        if session is None and self._data.position.drawn and not self.is_left_by_an_error:
            raise RuntimeError(
                f"The loop has called no guarded function, so nothing was saved. Write:{RIGHT_FORM}"
            )
        if session is None or self._is_over:
            return
        with self._run.training:
            if self.is_left_by_an_error:  # No checkpoint can hold half a step.
                self._run.engine.may_save = False
                return session.settle()
            if self._place.began_at is not None or self._owes_step_end:
                self.end_epoch()
            if self._has_work() and not steps.put_back:
                session.state.request(stop="the loop was left with `break`")
            self._finish_or_pause()

    def close_after(self, error: BaseException) -> None:
        """Saves the last epoch, if the error has come before the next one's batches."""
        self._validating.close()
        if self._between and isinstance(error, Exception):
            with (
                contextlib.suppress(Exception),
                undone(self.steps.session.parts.registry.snapshot(Stage.ANY)),
            ):
                self._between()
                self.steps.session.state.request(save=True)
                self.steps.cross(self.steps.session.settle, may_save=True)
