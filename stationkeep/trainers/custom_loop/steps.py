"""Makes the guarded calls, and counts their steps into the session's inner loops."""

from collections.abc import Callable, Hashable
from typing import Any

from stationkeep.checkpoints.registry import PutBack, Stage
from stationkeep.session.inner_loops import NextLoop
from stationkeep.session.session import Session
from stationkeep.step.protocol import SKIP_LIMIT
from stationkeep.trainers.custom_loop.functions.arguments import Arguments
from stationkeep.trainers.custom_loop.functions.function import Form, UserFunction
from stationkeep.trainers.custom_loop.loop_run import LoopRun
from stationkeep.trainers.custom_loop.updates import UpdateCheck


class Steps:
    """Counts the steps into inner loops, and crosses the boundaries between those.

    Attributes:
        put_back: After a restore, it returns to the restored state. Nothing counts until it has been used.
        has_restored_late: The run was restored only at a call, so the epoch's first lines have not seen its state.
    """

    def __init__(self, run: LoopRun, check: UpdateCheck) -> None:
        self._run, self._check, self._loop = run, check, run.engine.loop
        self.put_back: PutBack | None = None
        self.due: NextLoop | None = None
        self.opened_at = self._end = 0
        self._is_counted = self.has_restored_late = False
        self._batch: Any = None
        self._forms: dict[Hashable, Form] = {}
        self._form_count = 0

    @property
    def session(self) -> Session:
        assert self._run.session is not None
        return self._run.session

    def note_opened(self) -> None:
        self._form_count = len(self._run.step.forms)
        self._check.start_counting()
        self.opened_at = self.session.state.step
        if self._run.has_restored:
            self._note_restore()

    def _note_restore(self) -> None:
        self._loop.step, self.due = self.session.state.step, None
        self.put_back = self.session.parts.registry.snapshot(Stage.ANY)

    def go_back(self) -> None:
        put_back, self.put_back = self.put_back, None
        if put_back:
            put_back()
            self._check.start_counting()

    def cross(self, stage: Callable[[], None], *, may_save: bool = False) -> None:
        """Runs a stage of a boundary, which may roll back. After an error, `may_save` stays as it is."""
        engine, rollbacks = self._run.engine, len(self.session.run.rollbacks)
        self._check.require_no_others()
        engine.may_save = may_save
        stage()
        engine.may_save = False
        self._check.start_counting()
        if len(self.session.run.rollbacks) > rollbacks:
            self._note_restore()

    def begin_loop(self) -> None:
        if due := self.session.begin_loop():
            self._run.warn_of_untracked_numbers()
            self.due, self._end = due, due.step + due.steps
            if due.is_new_loop:
                self._loop.start_loop()

    def end_loop(self, *, is_final: bool, may_save: bool = False) -> None:
        """Ends any inner loop that is under way, and runs its actions. Unless it `is_final`, a signal defers them."""
        if self._run.session is None or self.put_back:
            return
        due, self.due = self.due, None
        with self._run.engine.live_weights():
            if due:
                self.session.end_loop(self._loop.end_loop(is_final=is_final))
                self.cross(self.session.act, may_save=may_save)
            elif self.session.state.step != self._loop.step:  # The step in which the run was told to stop.
                self._loop.end_loop(is_final=True)
                self.session.parts.read_step()

    def begin_step(self, batch: Any) -> None:
        self._batch, self._is_counted = batch, False
        self._loop.begin_step(batch)

    def _count_step(self) -> None:
        loop, self._is_counted = self._loop, True
        if self.put_back:
            return
        if self._run.session is not None:
            if self.due is None:
                self.begin_loop()
            if not loop.step:  # An action may have loaded weights.
                loop.variables.optimizers.start_from_weights()
            if self.due and self.due.pause and self.due.pause.step == loop.step + 1:
                loop.setup.global_step.assign(loop.step)
                self.due.pause.free_steps(loop.step)
            self._run.engine.swaps_seen.clear()
        loop.step += 1

    def call(self, function: UserFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run, check, arguments = self._run, self._check, function.arguments(args, kwargs)
        key, data = function.key_and_tensors(arguments)
        if (form := self._forms.get(key)) is None:
            if run.session is None:
                self._open_at(function, arguments)
            form = self._forms[key] = run.step.form_of(function, arguments, self._batch)
        if run.engine.shown_averages():
            raise RuntimeError(
                "A step cannot train while the averages are in the model. Swap them back first."
            )
        if not self._is_counted:
            self._count_step()
        if len(run.step.forms) > self._form_count:
            self._extend()
        check.count(form)
        check.running = function
        try:
            return self._loop.call(key, form, arguments, data)
        finally:
            check.running = None

    def _open_at(self, function: UserFunction, arguments: Arguments) -> None:
        taken, self._loop.step = self._loop.step, 0
        self._run.open_at(function, arguments, self._batch)
        self.note_opened()
        self.has_restored_late = self.put_back is not None
        if not self.put_back:
            self.begin_loop()
            self._loop.step = taken

    def _extend(self) -> None:
        self._form_count = len(self._run.step.forms)
        if self._run.extend():
            self.session.state.request(save=True)
            self._end = self._loop.step

    def end_step(self) -> bool:
        """Returns whether the inner loop has to end after this step."""
        loop, run = self._loop, self._run
        if not self._is_counted:
            self._count_step()
        if run.session is None:
            self._check.require_no_others()
        if run.session is None or self.put_back:
            return False
        run.note_first_step_over()
        loop.end_step()
        is_over = self.due is None or loop.step >= self._end or loop.skipped_in_a_row >= SKIP_LIMIT
        return run.directory.team.any(loop.is_interrupted) or is_over
