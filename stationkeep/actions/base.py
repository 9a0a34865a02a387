"""The base class of actions that need more than the output."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import tensorflow as tf

    from stationkeep.actions.incident import Incident
    from stationkeep.actions.run import Run
    from stationkeep.actions.triggers import When
    from stationkeep.optimization.update import Update

Output = dict[str, Any]


class NoRun(AttributeError, RuntimeError):
    """An action asked for its `run` outside this package's loops. `hasattr(action, "run")` is then False."""


class UnknownMetric(ValueError):
    """An action was given a name that the output lacks. The training so far is sound, and is saved."""


class Action:
    """Something done between inner loops. A subclass defines `__call__`, and need not call `super().__init__()`.

    ```python
    class StopAbove(actions.Action):
        on = "eval"

        def __call__(self, output):
            if output["accuracy"] > 0.9:
                self.run.request_stop("good enough")
    ```

    Attributes:
        on: "train", "eval", or a tuple of both: which output it receives.
        when: `Every`, `At`, a predicate on the output, or a list of which any may be due. None is always.
        rewinds: False lets `state` survive a rollback.
        guard: True runs it before the others, so that they never see a diverged model.
        nested_actions: Actions that this one calls itself. They get a `run`, their hooks and saved state.
        changes_training: Whether its settings are part of the experiment, so that a resume compares them. With
            None they are if its code assigns to the model or the optimizer, skips updates or stops the run.
    """

    on: str | tuple[str, ...] = "train"
    when: "When" = None
    rewinds: bool = True
    guard: bool = False
    changes_training: bool | None = None
    nested_actions: Sequence[Callable[[Output], Any]] = ()

    @functools.cached_property
    def state(self) -> dict[str, Any]:
        """JSON values, variables and arrays, which are saved, restored and rolled back with the model."""
        return {}

    @functools.cached_property
    def run(self) -> "Run":
        """The handle on the run. It is set before `build`."""
        raise NoRun(
            f"`{type(self).__name__}` needs the `run` handle, which only `stationkeep.Trainer`, "
            "`stationkeep.Controller`, `GuardedController`, `CustomLoop` and `fit` offer, from `build` on. "
            "Register it with one of them."
        )

    def __call__(self, output: Output) -> Any:
        """Acts on a loop's output, to which it may add entries. The return value is ignored."""
        raise NotImplementedError(f"`{type(self).__name__}` must define `__call__(self, output)`.")

    def build(self, run: "Run") -> None:
        """Runs once, in the strategy's scope, before the restore and any tracing. Create variables here."""

    def begin(self, run: "Run") -> None:
        """Runs once per `fit` or other outer loop, after the restore."""

    def before_loop(self, run: "Run") -> None:
        """Runs before each inner loop, whatever `when` says, with the live weights in the model."""

    def before_due_step(self, run: "Run") -> None:
        """Runs inside a loop, before its last step, if the action may be due after that step."""

    def after_due_step(self, run: "Run") -> None:
        """Runs after that loop, ahead of every action."""

    def on_incident(self, incident: "Incident") -> None:
        """Runs inside a loop after each skipped step, and within a guard's rollback. It may call `diagnose()`."""

    def after_rollback(self, run: "Run") -> None:
        """Runs when a rollback has restored an earlier step."""

    def before_update(self, update: "Update") -> None:
        """Is traced into the step, in cross-replica context, to skip a finite update or change it."""

    def after_update(self, step: "tf.Tensor") -> None:
        """Is traced into the step after each applied update, in cross-replica context. `step` starts at 1."""

    def end(self, outcome: str) -> None:
        """Always runs, in reverse order, with the outcome of `Result` or "failed"."""
