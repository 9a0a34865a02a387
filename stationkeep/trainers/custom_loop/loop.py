"""`CustomLoop`: a training loop of your own, under every protection."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, TypeVar

import tensorflow as tf

from stationkeep import _checks
from stationkeep._compat.layers import strategy_of_model
from stationkeep.actions.registry import ActionFn
from stationkeep.actions.triggers import When
from stationkeep.data.host_stream import END
from stationkeep.data.position import kept_of
from stationkeep.data.stream import Data
from stationkeep.distribute.replicas import UnsplitReplicas
from stationkeep.distribute.spmd import SPMDStrategy
from stationkeep.distribute.team import team_of
from stationkeep.distribute.tpu import is_tpu
from stationkeep.reporting.progress import Progress
from stationkeep.step.setup import Setup
from stationkeep.storage import paths
from stationkeep.trainers.common import create_global_step
from stationkeep.trainers.custom_loop.course import Course, Interrupted
from stationkeep.trainers.custom_loop.functions.arguments import ArgumentStream
from stationkeep.trainers.custom_loop.functions.function import UserFunction
from stationkeep.trainers.custom_loop.leaving import is_leaving_on_purpose
from stationkeep.trainers.custom_loop.loop_run import LoopRun
from stationkeep.trainers.custom_loop.tracked import Tracked
from stationkeep.trainers.custom_loop.updates import RIGHT_FORM, UpdateCheck
from stationkeep.trainers.model_dir import ModelDir
from stationkeep.trainers.protection import Protection
from stationkeep.trainers.result import Result

Function = TypeVar("Function", bound=Callable[..., Any])
T = TypeVar("T")
_UNGUARDED = "_stationkeep_unguarded"


class CustomLoop:
    """Protects a `for` loop of your own: it skips bad steps, rolls back a divergence and resumes exactly.

    ```python
    @tf.function
    def train_step(x, y):
        with tf.GradientTape() as tape:
            value = loss(y, model(x, training=True))
        weights = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(value, weights), weights))
        return value


    with sk.CustomLoop(model, optimizer, model_dir="runs/loop") as loop:  # Run it again, and it resumes.
        train_step = loop.guard(train_step)
        for epoch in loop.epochs(2):
            for x, y in loop.batches(train.take(10)):
                train_step(x, y)
    ```

    A signal or a pause saves, and leaves the `with` block.

    Args:
        model: A Keras model or a `tf.Module`, or a list or dict of them.
        optimizer: A Keras optimizer, or a list or dict of them.
        model_dir: Where the run is kept. With None, nothing outlasts the `with` block.
        verbose: 0 prints nothing but warnings. The other arguments are those of `fit`.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        *,
        model_dir: paths.PathLike | None = None,
        actions: Iterable[ActionFn] = (),
        default_actions: bool = True,
        seed: int | None = None,
        checkpoint_interval: int | When = None,
        max_to_keep: int | None = 5,
        keep_data: bool = False,
        on_change: str = "raise",
        signals: Iterable[int] | None = None,
        verbose: int | str = "auto",
    ) -> None:
        self._own = own = Protection(
            model_dir,
            actions,
            default_actions,
            seed,
            checkpoint_interval,
            max_to_keep,
            keep_data,
            on_change,
            signals,
        )
        kept_of(keep_data)
        self._setup = _setup(list(model) if isinstance(model, tuple) else model, optimizer)
        self._directory = ModelDir(
            model_dir,
            self._setup.model,
            team_of(self._setup.replicas.strategy),
            signals=signals,
            on_change=on_change,
            max_to_keep=own.max_to_keep,
            display=lambda: [Progress(is_kept=model_dir is not None)] if verbose else [],
        )
        own.add_actions(self._directory.actions, can_replay=True)
        self._tracked = Tracked(self._directory.team.index)
        self._functions: list[UserFunction] = []
        self._stage: Literal["new", "open", "closed"] = "new"
        self._run: LoopRun | None = None
        self._result: Result | None = None
        self._late_error: BaseException | None = None
        # Whether an epoch is under way that has not asked for its batches, and which pass may be read.
        self._may_read, self._pass = False, object()

    def __enter__(self) -> "CustomLoop":
        if self._stage != "new":
            raise RuntimeError(
                "A `CustomLoop` serves one `with` block. Make a new one, and it goes on from there."
            )
        self._stage, self._cleanup = "open", contextlib.ExitStack()
        self._check = UpdateCheck(self._setup.adapters, self._cleanup)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: types.TracebackType | None) -> bool:
        self._stage, self._check.is_users_turn = "closed", False
        error = error or self._late_error
        try:
            with self._cleanup:
                if self._run and error is None:
                    self._course.close()
                elif self._run and error:
                    self._course.close_after(error)
                if error and not isinstance(error, Interrupted):
                    raise error
                self._check.require_no_others()
        finally:
            session = self._run and self._run.session
            if session and session.outcome:
                self._result = self._directory.result(session)
            elif error is None and not session:
                self._result = Result("completed", 0, {}, [])
            self._directory.remove_if_temporary()
        return True

    @property
    def result(self) -> Result:
        """How the run has ended, once the `with` block is over."""
        if self._result is None:
            raise RuntimeError("`loop.result` is there once the `with` block has ended without an error.")
        return self._result

    @property
    def step(self) -> int:
        """The run's steps so far, across restarts. A batch counts from its first guarded call."""
        return self._run.engine.loop.step if self._run else 0

    def guard(self, step: Function) -> Function:
        """Returns the function under the guard. It returns what it did before, also from a call that is undone.

        Its loss is the scalar that it returns, or `"loss"` in a dict, whose other scalars join the train output.
        Without a `tf.function` around it, it stays eager.
        """
        # A script that runs twice in one process has guarded it before.
        step = getattr(step, _UNGUARDED, step)
        if not callable(step):
            raise TypeError(f"`loop.guard` takes the function, and not its result. Received: {step!r}")
        function = next((each for each in self._functions if each.given == step), None)
        if function is None:
            self._require_no_loop_yet("guard")
            self._functions.append(function := UserFunction(step, self._setup))

        @tf.autograph.experimental.do_not_convert
        @functools.wraps(step, updated=())
        def guarded(*args: Any, **kwargs: Any) -> Any:
            is_in_step = self._stage == "open" and self._run and self._course.is_in_step
            if (
                not (is_in_step and self._check.is_users_turn and tf.executing_eagerly())
                or _is_on_a_replica()
            ):
                raise RuntimeError(self._why_not_now(function.name))
            return self._as_ours(self._course.steps.call, function, args, kwargs)

        setattr(guarded, _UNGUARDED, step)
        return guarded

    def _why_not_now(self, name: str) -> str:
        if self._stage != "open":
            return f"The guarded `{name}` was called outside its `with` block. Write:{RIGHT_FORM}"
        if self._check.is_users_turn and tf.executing_eagerly() and not _is_on_a_replica():
            return (
                f"The guarded `{name}` was called outside `loop.batches` and `loop.steps`. Write:{RIGHT_FORM}"
            )
        return (
            f"The guarded `{name}` was called from a `tf.function`, `strategy.run`, an action or another guarded "
            "function. Guard only the outermost function, and call it from the loop itself."
        )

    def track(self, **state: Any) -> None:
        """Saves, restores and rolls back further state, in place. Call it before the loop.

        Args:
            **state: Variables, layers, metrics and other trackables; NumPy's or Python's random generators; arrays;
                and dicts or lists of Python and NumPy values.
        """
        self._require_no_loop_yet("track")
        for name, value in state.items():
            self._tracked.add(name, value)

    def epochs(self, n: int) -> Iterator[int]:
        """Yields the epochs up to `n`, from the one that the run is in. After a rollback, an epoch may come again."""
        self._begin(_checks.integer("n", n, minimum=0), in_epochs=True)
        return self._epochs()

    def batches(self, data: Data) -> Iterator[Any]:
        """Yields an epoch's batches, from where the run is. Outside `epochs`, they are the run's only epoch.

        Args:
            data: A dataset, which may be distributed, or a function of an `InputContext` that returns one; a
                `PyDataset` or a `Sequence`; or a generator or a list of batches. It may differ between epochs.
        """
        if self._run is None:
            self._begin(1, in_epochs=True)
            return (batch for _ in self._epochs() for batch in self._batches(data))
        if not self._may_read or self._stage != "open":
            raise RuntimeError(
                "`loop.batches` is for the training data, once in each epoch of `loop.epochs`, and cannot be nested. "
                f"Iterate over validation data directly, and join datasets with `zip` or `concatenate`.{RIGHT_FORM}"
            )
        return self._batches(data)

    def steps(self, n: int, data: Data) -> Iterator[Any]:
        """Yields batches until the run has taken `n` steps. `data` is as for `batches`."""
        self._begin(_checks.integer("n", n, minimum=0), in_epochs=False)
        return (batch for _ in self._epochs() for batch in self._batches(data))

    def report(self, scores: Any = None, /, **metrics: Any) -> None:
        """Logs an evaluation, and runs the eval actions on it.

        Args:
            scores: A dict of further metrics, or a function that returns one.
            **metrics: Numbers, or functions that return one. A function is called with the averages in the model,
                and lets an action score other weights too.
        """
        if self._stage != "open" or not self._check.is_users_turn or not tf.executing_eagerly():
            raise RuntimeError("Call `loop.report` from the loop itself, inside the `with` block.")
        if self._run is None:
            raise RuntimeError(
                "Call `loop.report` once the loop has begun, which is when the run is restored."
            )
        if self._late_error:
            raise self._late_error
        self._as_ours(self._course.report, ({} if scores is None else {None: scores}) | metrics)

    def _require_no_loop_yet(self, method: str) -> None:
        if self._run is not None or self._stage == "closed":
            raise RuntimeError(
                f"Call `loop.{method}` before the loop begins, which is when the run is restored."
            )

    def _begin(self, target: int, *, in_epochs: bool) -> None:
        if self._stage != "open":
            raise RuntimeError(f"A `CustomLoop` has to be used in a `with` block. Write:{RIGHT_FORM}")
        if self._run is not None:
            raise RuntimeError(
                "A `with` block runs one loop. Give a second phase a `CustomLoop` and a `model_dir` of its own. To "
                "validate between steps, write `if loop.step % 100 == 0: loop.report(...)`."
            )
        self._run = LoopRun(
            self._setup,
            self._own,
            self._directory,
            self._functions,
            self._tracked,
            sys._getframe(2),
            target,
            in_epochs=in_epochs,
            cleanup=self._cleanup,
        )
        self._course = Course(self._run, self._check)
        self._as_ours(self._course.begin)

    def _as_ours(self, call: Callable[..., T], *args: Any) -> T:
        self._check.is_users_turn = False
        try:
            return call(*args)
        finally:
            self._check.is_users_turn = self._stage == "open"

    def _epochs(self) -> Iterator[int]:
        while self._stage == "open" and (epoch := self._as_ours(self._course.next_epoch)) is not None:
            self._may_read = True
            try:
                yield epoch
            except GeneratorExit:
                return self._note_left()
            self._may_read, self._pass = False, object()
            self._as_ours(self._course.end_epoch)

    def _note_left(self) -> None:
        """Ends the run at a `break`, before the code after the loop can change the model or fail."""
        self._may_read, self._pass, self._course.is_in_step = False, object(), False
        self._course.is_left_by_an_error = not is_leaving_on_purpose()
        if self._stage == "open" and not self._course.is_left_by_an_error:
            try:
                self._as_ours(self._course.close)
            except BaseException as error:  # Python drops what a generator raises as it is freed.
                self._late_error = error

    def _batches(self, data: Data) -> Iterator[Any]:
        self._may_read = False
        self._as_ours(self._course.begin_pass, data)
        return self._read(self._pass)

    def _read(self, own: object) -> Iterator[Any]:
        try:
            while own is self._pass and self._stage == "open":
                if (batch := self._as_ours(self._course.next_batch)) is END:
                    return
                yield batch
            raise RuntimeError(
                "These batches were for an epoch that has ended. Call `loop.batches` in each epoch."
            )
        finally:
            self._course.is_in_step &= own is not self._pass


def _is_on_a_replica() -> bool:
    return tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()


def _setup(model: Any, optimizer: Any) -> Setup:
    if isinstance(optimizer, list | tuple):
        optimizer = {str(index): each for index, each in enumerate(optimizer)}
    if isinstance(optimizer, Mapping) and len(optimizer) == 1:
        [optimizer] = optimizer.values()
    strategy = strategy_of_model(model)
    if is_tpu(strategy) or isinstance(strategy, tf.distribute.ParameterServerStrategy | SPMDStrategy):
        raise ValueError(
            f"`CustomLoop` cannot guard a step under {type(strategy).__name__}. Use `sk.Trainer`."
        )
    with strategy.scope():
        setup = Setup(model, optimizer, UnsplitReplicas(strategy), create_global_step())
    setup.train_stream = ArgumentStream(setup.replicas)
    return setup
