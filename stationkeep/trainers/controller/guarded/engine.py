"""The guarded engine, as the inner loop of a runner's own `train`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from stationkeep._compat import runners as compat
from stationkeep._compat.layers import replaced
from stationkeep.actions.base import Output
from stationkeep.actions.run import Rollback
from stationkeep.checkpoints.extras import Extras, Saveable
from stationkeep.data.position import Kept
from stationkeep.optimization.adapters import emas_in
from stationkeep.optimization.ema import shown_average
from stationkeep.optimization.variables import Undo
from stationkeep.step.discovery import DryRuns
from stationkeep.step.drivers.drivers import Driver
from stationkeep.step.guarded_engine import GuardedEngine
from stationkeep.step.inner_loops import NextStep
from stationkeep.step.protocol import Hooks, TrainResult
from stationkeep.step.step import TracedStep
from stationkeep.trainers.controller.engine import RunnerEngine
from stationkeep.trainers.controller.guarded import finding
from stationkeep.trainers.controller.guarded.input import RunnerStream
from stationkeep.trainers.controller.guarded.step import RunnerStep, Unguardable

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


class GuardedRunnerEngine(GuardedEngine):
    """`runners` makes the calls that Orbit would. Construct it in the strategy's scope."""

    _step: RunnerStep
    interrupts_evaluations = False

    def __init__(
        self,
        controller: Any,
        runners: RunnerEngine,
        warn: Callable[[str], None],
        on_traced: Callable[[TracedStep], None],
        kept: Kept,
    ) -> None:
        self._controller, self._runner, self._runners = controller, controller.trainer, runners
        manager = controller.checkpoint_manager
        checkpoint = manager and manager.checkpoint
        models = finding.models_of(self._runner, checkpoint)
        model = finding.main_model(runners.model, models)
        setup = finding.setup_of(self._runner, checkpoint, model, runners.strategy, runners.global_step)
        self._is_stepwise = not (setup.run_eagerly or compat.options_of(self._runner).use_tf_while_loop)
        if self._is_stepwise:
            setup.driver = Driver(setup.replicas)
        super().__init__(
            setup, RunnerStep(self._runner, setup, models), warn,
            is_resumable=manager is not None, kept="nothing" if manager is None else kept,
            checkpoint=checkpoint or tf.train.Checkpoint(), on_traced=on_traced,
        )  # fmt: skip
        self.model, runners.optimizer = model or None, self.optimizer
        self.evaluations, self._loop_fn, self._state = Evaluations(), None, Undo(self._variables.train)
        self._before_loop_end: Callable[[], None] | None = None
        self._use_stream()

    def _use_stream(self) -> None:
        stream = self._setup.train_stream
        assert isinstance(stream, RunnerStream)
        # Out of sight of a checkpoint that holds the runner.
        vars(self._runner)[compat.ITERATORS], self._stream, self._train_loop = stream.iterators, stream, None

    def _follow_dataset(self) -> None:
        """A runner may be given another dataset at any time, or start its own again."""
        if (
            self._runner.train_dataset is not self._stream.datasets
            or vars(self._runner)[compat.ITERATORS] is None
        ):
            with self.strategy.scope():
                self._setup.train_stream = finding.stream_of(self._runner, self._setup)
                DryRuns(self._setup).run(self._step.train, "train")  # To count its draws.
                self._position.use(self._setup.train_stream)
                self._use_stream()

    def saveables(self, *, training: bool) -> dict[str, Saveable]:
        if self._controller.trainer is not self._runner:
            raise ValueError(
                "The `trainer` of a `GuardedController` cannot be replaced. Make a new controller."
            )
        self._follow_dataset()
        return {**super().saveables(training=training), "evaluations": self.evaluations}

    def skip_batches(self, request: Rollback, culprits: list[range]) -> None:
        if not self._stream.is_drawn_ahead and (request.skip_batches or not request.replay):
            self._warn(
                "`train_step` draws batches in a loop or a branch, so a rollback cannot count them. It leaves out one "
                "for each step and each `next` in the code."
            )
        super().skip_batches(request, culprits)

    def pulse(self) -> int:
        return super().pulse() + 2 * self._runners.evaluated

    def sound_state(self, *, of_evaluation: bool) -> Callable[[], None] | None:
        """A loop's actions can get its output again only from the metrics that `train_loop_end` has reset."""
        variables, (metrics, self._before_loop_end) = (
            self._everything.snapshot(),
            (self._before_loop_end, None),
        )

        def put_back() -> None:
            variables()
            if metrics and not of_evaluation:
                metrics()

        return put_back

    def prepare_training(self, hooks: Hooks, watched: Callable[[], list[tf.Variable]]) -> None:
        self.start_averages(even_the_users=False)  # The manager's `init_fn` has run since they were made.
        super().prepare_training(hooks, watched)

    def _prepare_loop(self) -> None:
        """As in Orbit, the step is traced after the first `train_loop_begin`, and under the summary writer."""
        self._train_loop = None

    def _next_step(self) -> NextStep:
        step = super()._next_step()
        return tf.function(step, autograph=False) if self._is_stepwise else step

    def _train_results(self) -> dict[str, tf.Tensor]:
        return {}

    def train(self, step: int, steps: int, *, is_new_loop: bool) -> TrainResult:
        self._results: list[TrainResult] = []
        self._is_new_loop, self._before_loop_end = is_new_loop, None
        try:
            with self._as_its_loop():
                output = self._runners.call_trainer(steps, first_step_only=self._first_step_only())
        except _CutShort:  # Only the guards get this one.
            output = self._results[-1].output
        if not self._results:
            raise Unguardable(_OWN_LOOP)
        result, output = self._results[-1], {} if output is None else output
        if skipped := result.output["skipped_steps"]:
            output = {**output, "skipped_steps": skipped}
        if not result.has_data:
            self._warn(f"`train_dataset` ran out at step {result.step}, which ends the training.")
        return dataclasses.replace(result, output=output, is_final=not result.interrupted)

    def _first_step_only(self) -> Callable[[], tf.Tensor] | None:
        is_chosen = compat.options_of(self._runner).use_tpu_summary_optimization
        return self._guarded.sums.is_at_start if is_chosen else None

    @contextlib.contextmanager
    def _as_its_loop(self) -> Iterator[None]:
        runner, own_begin = self._runner, self._runner.train_loop_begin

        def begin() -> None:
            # A loop that goes on keeps the metrics that it has so far.
            with contextlib.nullcontext() if self._is_new_loop else self._state.restoring():
                own_begin()
            self._follow_dataset()

        def create() -> Callable[..., None]:
            self._train_loop = None
            return self._loop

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

    def _loop(self, iterator: Any, num_steps: tf.Tensor) -> None:
        if not tf.executing_eagerly():
            raise Unguardable(
                "its `train` or `create_train_loop_fn` puts the loop in a `tf.function` of its own"
            )
        self._traps.close()
        step = int(self.global_step.numpy())
        self._results.append(result := super().train(step, int(num_steps), is_new_loop=self._is_new_loop))
        self._is_new_loop, self._before_loop_end = False, self._state.snapshot()
        self._traps.enter_context(replaced(self._runner, train_step=_refuse))
        if result.interrupted:
            raise _CutShort

    def evaluate(self, steps: int, *, interruptible: bool) -> Output:
        is_chosen = any(map(shown_average, emas_in(self.optimizer)))  # By an action, within an evaluation.
        output = self._runners.evaluate(steps, interruptible=interruptible)
        self.scored_average = self.scored_average if is_chosen else self._runners.swapped_in
        return output

    def averaged_weights(self) -> contextlib.AbstractContextManager[Any]:
        """As under Orbit, the evaluator chooses which weights it scores."""
        return contextlib.nullcontext()

    def report(self, phase: str, output: Output, rate: float | None) -> Output:
        return self._runners.report(phase, output, rate)

    def is_before(self, step: int) -> bool:
        return self._runners.is_before(step)


def _refuse(*args: Any, **kwargs: Any) -> None:
    raise Unguardable(_OWN_LOOP)
