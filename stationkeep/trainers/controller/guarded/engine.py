"""Runs the guarded loop as the inner loop of a runner's own `train`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from stationkeep._compat import runners as compat
from stationkeep._compat.layers import replaced
from stationkeep.actions.base import Output
from stationkeep.actions.run import Rollback
from stationkeep.checkpoints.extras import Extras
from stationkeep.checkpoints.registry import PutBack, Saveable, Stage, StateRegistry
from stationkeep.optimization.adapters import emas_in
from stationkeep.optimization.ema import shown_average
from stationkeep.optimization.variables import Undo
from stationkeep.session.engine import LoopEngine, Watched
from stationkeep.step.discovery import DryRuns
from stationkeep.step.loop import GuardedLoop
from stationkeep.step.protocol import Hooks, Pause, TrainResult
from stationkeep.trainers.controller.engine import RunnerEngine
from stationkeep.trainers.controller.guarded import finding
from stationkeep.trainers.controller.guarded.finding import Unguardable
from stationkeep.trainers.controller.guarded.input import RunnerStream

_OWN_LOOP = "its `train` or `create_train_loop_fn` takes steps without the loop of `StandardTrainer`"


class _CutShort(BaseException):
    """Leaves the runner's `train` ahead of `train_loop_end`, which would reset its metrics."""


@dataclasses.dataclass
class Evaluations(Saveable):
    """The step that a call's evaluations are counted from. It holds until that call's target is reached."""

    target: int = 0
    interval: int | None = None
    origin: int = 0

    def origin_for(self, step: int, target: int, interval: int | None) -> int:
        if interval != self.interval or not self.origin <= step < self.target:
            self.origin = step
        self.target, self.interval = target, interval
        return self.origin

    def save_to(self, extras: Extras) -> None:
        extras.values["evaluations"] = dataclasses.asdict(self)

    def restore_from(self, extras: Extras) -> None:
        vars(self).update(extras.values.get("evaluations", {}))


class _MetricsBeforeLoopEnd(Saveable):
    """The runner's metrics as `train_loop_end` has found them. Only from those can it give its output again."""

    def __init__(self) -> None:
        self.put_back: PutBack | None = None

    def save_to(self, extras: Extras) -> None:
        """Saves nothing, since the metrics are among the run's variables."""

    def restore_from(self, extras: Extras) -> None:
        self.put_back = None

    def snapshot(self) -> PutBack:
        """Hands over the snapshot that the loop has taken, and lets go of it."""
        put_back, self.put_back = self.put_back, None
        return put_back or (lambda: None)


class GuardedRunnerEngine(LoopEngine):
    """Calls the runner's `train` as Orbit would, with the guarded loop in place of its inner one.

    Args:
        runners: Makes the calls of the trainer and the evaluator.
    """

    interruptible = ("step",)

    def __init__(
        self,
        controller: Any,
        runners: RunnerEngine,
        loop: GuardedLoop,
        registry: StateRegistry,
        warn: Callable[[str], None],
    ) -> None:
        super().__init__(loop)
        self._controller, self._runner, self._runners, self._warn = (
            controller,
            controller.trainer,
            runners,
            warn,
        )
        self.model = self.model or None
        loop.can_snapshot = True  # Even on a TPU, since an evaluator that fails may have swapped the weights.
        runners.optimizer, runners.on_eval_batch = self.optimizer, loop.setup.pulse.note_batch
        self.evaluations, self._metrics = Evaluations(), _MetricsBeforeLoopEnd()
        registry.register("evaluations", self.evaluations, Stage.NONE)
        registry.register("metrics before the loop's end", self._metrics, Stage.ACTIONS)
        self._swap = _LoopSwap(self._runner, loop, self._metrics, self._follow_dataset)
        self._use_stream()

    def _use_stream(self) -> None:
        stream = self.loop.setup.train_stream
        assert isinstance(stream, RunnerStream)
        self._stream = stream
        vars(self._runner)[compat.ITERATORS] = stream.iterators  # Out of sight of a checkpoint that holds it.
        self.loop.forget_traces()

    def _follow_dataset(self) -> None:
        """Takes up another dataset that the runner has been given, or starts its own again if it asks to."""
        is_same = self._runner.train_dataset is self._stream.datasets
        if is_same and vars(self._runner)[compat.ITERATORS] is not None:
            return
        setup = self.loop.setup
        with self.strategy.scope():
            setup.train_stream = finding.stream_of(self._runner, setup)
            DryRuns(setup).run(self.loop.guarded.step, "train")  # To count its draws.
            self.loop.position.use(setup.train_stream)
            self.loop.position.warn_if_inexact()
            self._use_stream()

    def before_restore(self, *, training: bool) -> None:
        if self._controller.trainer is not self._runner:
            raise ValueError(
                "The `trainer` of a `GuardedController` cannot be replaced. Make a new controller."
            )
        self._follow_dataset()
        if training:
            self.loop.variables.require_same_trainable()

    def prepare_training(self, hooks: Hooks, watched: Watched) -> None:
        """Leaves the tracing for later. As in Orbit, it follows `train_loop_begin`, under the summary writer."""
        self.loop.variables.optimizers.start_from_weights()  # The manager's `init_fn` may have loaded some.
        self.loop.prepare(hooks, watched)

    def train(self, step: int, steps: int, *, is_new_loop: bool, pause: Pause | None) -> TrainResult:
        has_one_summary = compat.options_of(self._runner).use_tpu_summary_optimization
        first_step_only = self.loop.variables.sums.is_at_start if has_one_summary else None
        results = self._swap.results = []
        try:
            with self._swap.active(is_new_loop, pause):
                output = self._runners.call_trainer(steps, first_step_only)
        except _CutShort:  # Only the guards get this output.
            output = results[-1].output
        if not results:
            raise Unguardable(_OWN_LOOP)
        result = results[-1]
        output = {} if output is None else output
        if result.skipped:
            output = {**output, "skipped_steps": result.skipped}
        if not result.has_data:
            self._warn(f"`train_dataset` ran out at step {result.step}, which ends the training.")
        return dataclasses.replace(result, output=output, is_final=not result.interrupted)

    def leave_out(self, request: Rollback, culprits: list[range]) -> None:
        if not self._stream.is_drawn_ahead and (request.skip_batches or not request.replay):
            self._warn(
                "`train_step` draws batches in a loop or a branch, so a rollback cannot count them. It leaves out one "
                "for each step and each `next` in the code."
            )
        super().leave_out(request, culprits)

    def evaluate(self, steps: int, *, interruptible: bool) -> Output:
        is_chosen = any(map(shown_average, emas_in(self.optimizer)))  # By an action, within an evaluation.
        output = self._runners.evaluate(steps, interruptible=interruptible)
        if not is_chosen:
            self.scored_average = self._runners.swapped_in
        return output

    def averaged_weights(self) -> contextlib.AbstractContextManager[Any]:
        """Changes nothing, since the evaluator chooses the weights that it scores, as under Orbit."""
        return contextlib.nullcontext()

    def report(self, phase: str, output: Output, rate: float | None) -> Output:
        self._metrics.put_back = None
        return self._runners.report(phase, output, rate)

    def is_before(self, step: int) -> bool:
        return self._runners.is_before(step)


class _LoopSwap:
    """Puts the guarded loop where a `StandardTrainer` looks for its own, during one call of its `train`.

    Attributes:
        results: Those of each call that the runner has made of the loop.
    """

    def __init__(
        self, runner: Any, loop: GuardedLoop, metrics: _MetricsBeforeLoopEnd, after_begin: Callable[[], None]
    ) -> None:
        self._runner, self._loop, self._metrics, self._after_begin = runner, loop, metrics, after_begin
        self._state = Undo(loop.variables.of_step)
        self._loop_fn = None
        self.results: list[TrainResult] = []

    @contextlib.contextmanager
    def active(self, is_new_loop: bool, pause: Pause | None) -> Iterator[None]:
        runner, own_begin = self._runner, self._runner.train_loop_begin
        self._is_new_loop, self._pause = is_new_loop, pause
        self._metrics.put_back = None

        def begin() -> None:
            # A loop that goes on keeps the metrics that it has so far.
            with contextlib.nullcontext() if self._is_new_loop else self._state.restoring():
                own_begin()
            self._after_begin()

        def create() -> Callable[..., None]:
            self._loop.forget_traces()
            return self._take_steps

        with (
            compat.base_loop_replaced(runner, create),
            replaced(runner, train_loop_begin=begin, **{compat.LOOP: self._loop_fn}),
            contextlib.ExitStack() as self._traps,
        ):
            self._traps.enter_context(replaced(runner, train_step=_refuse))
            try:
                yield
            finally:
                self._loop_fn = vars(runner).get(compat.LOOP)

    def _take_steps(self, iterator: Any, num_steps: tf.Tensor) -> None:
        if not tf.executing_eagerly():
            raise Unguardable(
                "its `train` or `create_train_loop_fn` puts the loop in a `tf.function` of its own"
            )
        self._traps.close()
        step = int(self._loop.setup.global_step.numpy())
        result = self._loop.train(step, int(num_steps), is_new_loop=self._is_new_loop, pause=self._pause)
        self.results.append(result)
        self._is_new_loop = False
        self._metrics.put_back = self._state.snapshot()
        self._traps.enter_context(replaced(self._runner, train_step=_refuse))
        if result.interrupted:
            raise _CutShort


def _refuse(*args: Any, **kwargs: Any) -> None:
    raise Unguardable(_OWN_LOOP)
