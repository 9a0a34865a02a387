"""`GuardedController`: a `Controller` that also guards the runner's step."""

import inspect
from collections.abc import Iterable
from typing import Any

from stationkeep import _checks
from stationkeep._compat.variables import is_variable
from stationkeep.actions.registry import ActionFn
from stationkeep.actions.saving import SaveWhenDue
from stationkeep.actions.triggers import When
from stationkeep.data.position import kept_of
from stationkeep.session.experiment.experiment import checked_on_change
from stationkeep.session.signals import checked_signals
from stationkeep.trainers.common import get_value
from stationkeep.trainers.controller.controller import Controller
from stationkeep.trainers.controller.guarded.engine import GuardedRunnerEngine
from stationkeep.trainers.controller.guarded.finding import strategy_of_runner
from stationkeep.trainers.controller.guarded.parts import GuardedParts, Guarding
from stationkeep.trainers.controller.parts import ControllerParts


class GuardedController(Controller):
    """A `Controller` that skips the bad steps of a `StandardTrainer`, and saves its position in the data.

    The runner stays as it is, and on healthy data gives what it gives under Orbit. Every action works, and a signal
    ends a long loop at once. A runner that cannot be guarded gets a ValueError that names the cause.

    ```python
    class Runner(sk.StandardTrainer):
        def __init__(self):
            super().__init__(train)
            self.model, self.optimizer, self.step = model, optimizer, utils.create_global_step()

        def train_step(self, iterator):
            x, y = next(iterator)
            with tf.GradientTape() as tape:
                value = loss(y, model(x, training=True))
            weights = model.trainable_variables
            optimizer.apply_gradients(zip(tape.gradient(value, weights), weights))
            self.step.assign_add(1)


    runner = Runner()
    sk.GuardedController(trainer=runner, global_step=runner.step, steps_per_loop=50).train(100)
    ```

    Its methods are `Controller`'s. In Model Garden, pass `controller_cls=sk.GuardedController` to `run_experiment`.

    Args:
        actions: Each runs after the loops or the evaluations, as its own `on` says, and after those in
            `train_actions` and `eval_actions`. The arguments before it are `Controller`'s.
        keep_data: True saves the buffers of a `tf.data` pipeline, rows included, so that a resume need not read up to
            its position again. Only their owner can read those files.
        on_change: What happens if the directory holds another experiment. "raise" refuses, and "restart" sets the
            old run aside. "warn" goes on from it, and "apply" also lets the code's learning rate and optimizer win.
        signals: Those that save and end the call. By default SIGTERM and SIGINT. Another that would kill the
            process, such as SIGUSR1, pauses instead. `()` installs no handlers.
        checkpoint_interval: A trigger, such as `Every(seconds=600)`, for saves besides the manager's own.
    """

    def __init__(
        self,
        *,
        actions: Iterable[ActionFn] = (),
        keep_data: bool = False,
        on_change: str = "raise",
        signals: Iterable[int] | None = None,
        checkpoint_interval: When = None,
        **arguments: Any,
    ) -> None:
        saving: list[Any] = [] if checkpoint_interval is None else [SaveWhenDue(checkpoint_interval)]
        self._guarding = Guarding(
            checked_on_change(on_change), checked_signals(signals), saving, kept_of(keep_data)
        )
        self.actions = _checks.actions(actions)
        trainer, step, manager = map(arguments.get, ("trainer", "global_step", "checkpoint_manager"))
        if arguments.get("strategy") is None and trainer is not None and is_variable(step):
            arguments["strategy"] = strategy_of_runner(trainer, manager and manager.checkpoint, step)
        super().__init__(**arguments)

    _own = list(inspect.signature(__init__).parameters.values())[1:-1]
    __init__.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [*inspect.signature(Controller.__init__).parameters.values(), *_own]
    )
    del _own

    def _make_parts(self) -> ControllerParts:
        return GuardedParts(self, self._guarding)

    def _loop_end(self, step: int) -> int:
        """Returns where the loop from `step` ends. That step may be past, if a signal has cut the loop short."""
        if step == int(self.global_step.numpy()) or not callable(self._steps_per_loop):
            return super()._loop_end(step)
        return step + int(get_value(self._steps_per_loop(step)))

    def _evaluations_origin(self, train_steps: int, eval_interval: int | None) -> int:
        engine = self._session.parts.engine
        assert isinstance(engine, GuardedRunnerEngine)
        return engine.evaluations.origin_for(int(self.global_step.numpy()), train_steps, eval_interval)
